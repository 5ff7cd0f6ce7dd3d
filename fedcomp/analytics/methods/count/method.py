"""`count`: the rows that meet a condition."""

from __future__ import annotations

from typing import ClassVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.count import document
from fedcomp.analytics.methods.count.results import Counted
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.analytics.study.scope import Scope
from fedcomp.core.errors import InvalidValueError


@attrs.frozen(kw_only=True)
class CountRows(Method[Counted]):
    """Here `where` is what is counted, among the rows for which it is true or false."""

    kind: ClassVar[str] = "count"
    result_type: ClassVar[type] = Counted
    reads_where: ClassVar[bool] = True
    methods_sentence = staticmethod(document.methods_sentence)
    document = staticmethod(document.document)

    where: str = options.expression("such as 'age>=65'", "CONDITION", required=True)
    hide_threshold: bool = options.switch("keep the threshold and the operator from the sites")
    grid: tuple[float, float, float] | None = options.number_range(
        "the public thresholds that the hidden one is among (default: the schema's bounds and "
        "step, or else round numbers about the pooled mean)"
    )

    def __attrs_post_init__(self) -> None:
        if self.grid and not self.hide_threshold:
            raise InvalidValueError("A grid is only for --hide-threshold.")

    def declare(self, scope: Scope) -> Declaration:
        if self.hide_threshold:
            raise InvalidValueError(
                "The sites are sent a study's analyses, so none of them hides a threshold. Use "
                "`fedcomp count --hide-threshold`."
            )
        if not (condition := scope.variable(self.where, "where")).is_condition:
            raise InvalidValueError(f"{self.where!r} is no condition. Write one like 'age>=65'.")
        return Declaration(
            words="counts the rows that meet a condition",
            queries=[Counts],
            needs=[condition],
            only_counts=True,
        )

    def run(self, bound: Bound) -> Steps[Counted]:
        [condition] = bound.declaration.needs
        [[count]] = yield from ask(Counts(bound.patients, [condition.node]))
        return Counted(where=condition.name, count=count)
