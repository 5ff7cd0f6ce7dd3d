"""A kind of analysis from outside fedcomp: Mantel and Haenszel's common odds ratio.

A study file lists it under `[study] methods`, and so does each site's policy. Then:

    [analyses.preterm]
    kind = "mantel_haenszel"
    outcome = "preterm == Yes"
    exposure = "Group == T"
    strata = "Clinic"
"""

import math
from typing import ClassVar, Self

import attrs

from fedcomp.analytics import (
    Bound,
    Counts,
    Declaration,
    Method,
    Scope,
    Steps,
    about,
    ask,
    options,
)
from fedcomp.analytics.report import Context, Document, Table, fixed
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import call


@attrs.frozen
class CommonOdds:
    """`se` is of the ratio's logarithm. A figure that the rules hide is None."""

    exposure: str
    odds_ratio: float | None
    se: float | None
    low: float | None = None
    high: float | None = None

    def derive(self) -> Self:
        """Runs at the analyst's, because `exp` can differ in its last digit between the sites."""
        if self.odds_ratio is None or self.se is None:
            return self
        factor = math.exp(1.959964 * self.se)
        return attrs.evolve(self, low=self.odds_ratio / factor, high=self.odds_ratio * factor)


@attrs.frozen(kw_only=True)
class MantelHaenszel(Method[CommonOdds]):
    kind: ClassVar[str] = "mantel_haenszel"
    result_type: ClassVar[type] = CommonOdds

    outcome: str = options.expression("a condition", required=True)
    exposure: str = options.expression("a condition", required=True)
    strata: str = options.expression("a category", required=True)

    def declare(self, scope: Scope) -> Declaration:
        conditions = [scope.variable(text).as_event() for text in (self.outcome, self.exposure)]
        if not all(each.is_condition for each in conditions):
            raise InvalidValueError("The outcome and the exposure are conditions, as in 'x == 1'.")
        return Declaration(
            words="estimates an odds ratio within strata, by Mantel and Haenszel's method",
            queries=[Counts],
            needs=conditions,
            groups_by=[scope.variable(self.strata, is_category=True)],
            only_counts=True,
        )

    def run(self, bound: Bound) -> Steps[CommonOdds]:
        (outcome, exposure), [strata] = bound.declaration.needs, bound.declaration.groups_by
        cells = [
            call("and", exposed, ill)
            for exposed in (exposure.node, call("not", exposure.node))
            for ill in (outcome.node, call("not", outcome.node))
        ]
        tables = yield from ask(Counts(bound.patients, cells, strata.groups().values()))
        [crude] = yield from ask(Counts(bound.patients, cells))
        if sum(map(sum, tables)) != bound.size:
            raise strata.unnamed_level_error()
        parts = [
            (a * d / n, b * c / n, (a + d) / n) for a, b, c, d in tables if (n := a + b + c + d)
        ]
        agree, differ = (math.fsum(part[side] for part in parts) for side in (0, 1))
        if not (agree and differ):
            raise InvalidValueError("The odds ratio is 0 or infinite.")
        # Robins, Breslow and Greenland (1986).
        variance = math.fsum(
            (r / agree + s / differ) * (p / agree + (1 - p) / differ) / 2 for r, s, p in parts
        )
        # With a single stratum, these figures and the totals would give all four cells away.
        ratio, se = (about(x, bound.size, *crude) for x in (agree / differ, math.sqrt(variance)))
        return CommonOdds(exposure.name, ratio, se)

    @staticmethod
    def document(result: CommonOdds, context: Context) -> Document:
        figures = [fixed(each, 2) for each in (result.odds_ratio, result.low, result.high)]
        header = ["Exposure", "Odds ratio", "95% CI, from", "To"]
        rows = [[context.label(result.exposure), *figures]]
        return Document([Table("Mantel-Haenszel odds ratio", header, rows)])
