"""`check`: reads every column, so that the sites compare themselves in each."""

from __future__ import annotations

from typing import ClassVar

import attrs

from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.analytics.report import Context, Document, Table
from fedcomp.analytics.study.scope import Scope
from fedcomp.expressions.nodes import call


@attrs.frozen
class Named:
    """For each category, the levels that the sites have named, if those are all of them."""

    levels: dict[str, list[str]]


@attrs.frozen(kw_only=True)
class Check(Method[Named]):
    kind: ClassVar[str] = "check"
    result_type: ClassVar[type] = Named

    def declare(self, scope: Scope) -> Declaration:
        scope.expect([], everything=True)
        columns = [variable for variable in scope.describable() if variable.value is None]
        return Declaration(
            words="compares the sites' columns",
            queries=[Counts],
            describes=columns,
            only_counts=True,
        )

    def run(self, bound: Bound) -> Steps[Named]:
        named = [variable for variable in bound.declaration.describes if variable.is_open]
        others = [call("==", each.node, len(each.levels or ())) for each in named]
        [counts] = yield from ask(Counts(bound.patients, others))
        pairs = zip(named, counts, strict=True)
        return Named({each.name: list(each.levels or ()) for each, count in pairs if not count})

    @staticmethod
    def document(result: Named, context: Context) -> Document:
        rows = [[name, ", ".join(levels)] for name, levels in result.levels.items()]
        return Document([Table("Categories", ["Column", "Levels"], rows)])
