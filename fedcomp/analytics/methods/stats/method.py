"""`stats`: Table 1."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.stats import document
from fedcomp.analytics.methods.stats.results import Summary
from fedcomp.analytics.methods.stats.summary import Request, summarise
from fedcomp.analytics.queries.steps import Steps
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Name
from fedcomp.tables.spelling import name_key

# Columns times groups.
MAX_CELLS = 4000


@attrs.frozen(kw_only=True)
class Stats(Method[Summary]):
    kind: ClassVar[str] = "stats"
    result_type: ClassVar[type] = Summary
    for_a_report: ClassVar[dict[str, Any]] = {"histograms": True}
    methods_sentence = staticmethod(document.methods_sentence)
    document = staticmethod(document.document)

    columns: tuple[str, ...] | None = options.names("only these (default: all)", None, parsed=True)
    by: str | None = options.expression(
        "compare the groups of a column, or of a condition: 'num>0'", "COLUMN"
    )
    smd: bool = options.switch("add standardised differences to --by")
    histograms: bool = options.switch("add them to the JSON")
    correlations: bool = options.switch("add Pearson's r of each pair")
    tests: bool = options.switch("leave the p-values out of the table", True, cosmetic=True)
    centre: str = options.text(
        "what the table shows of a number (default: both)",
        default="both",
        choices=lambda: ("both", "mean", "median"),
        cosmetic=True,
    )

    def declare(self, scope: Scope) -> Declaration:
        if self.smd and self.by is None:
            raise InvalidValueError("Standardised differences are between the groups of --by.")
        by = None if self.by is None else scope.variable(self.by, "by", is_category=True)
        in_by = {name_key(variable.name) for variable in scope.variables}
        scope.expect(map(Name, self.columns or ()), everything=self.columns is None)
        if self.columns is None:
            chosen = [each for each in scope.describable() if name_key(each.name) not in in_by]
        else:
            chosen = list(dict.fromkeys(map(scope.column, self.columns)))
        if not chosen:
            raise InvalidValueError("There is no column of numbers or categories to describe.")
        if len(chosen) * (1 + len(by.groups() if by else ())) > MAX_CELLS:
            raise InvalidValueError(
                f"Columns times groups come to more than {MAX_CELLS:,}. Choose with --columns."
            )
        return Declaration(
            words="describes columns, by counts, means and quartiles",
            queries=self._request(by).queries,
            describes=chosen,
            groups_by=[by] if by else [],
            meaning=[variable.name for variable in chosen],
        )

    def _request(self, by: Variable | None) -> Request:
        return Request(by, self.smd, self.histograms, self.correlations)

    def run(self, bound: Bound) -> Steps[Summary]:
        by = next(iter(bound.declaration.groups_by), None)
        return summarise(bound, bound.described, self._request(by))
