"""What `survival` gives. A figure that is suppressed or undefined is None."""

from __future__ import annotations

from typing import Self

import attrs

from fedcomp.analytics.encoding import inline, optional
from fedcomp.analytics.methods.inference import Estimate, Test
from fedcomp.analytics.methods.regress.results import Weighting


@attrs.frozen
class Point:
    time: float
    survival: float
    low: float
    high: float


@attrs.frozen
class Rise:
    time: float
    incidence: float
    low: float
    high: float


@attrs.frozen
class Incidence:
    """Of the event, where so many rows had the `competing` one."""

    competing: int | None
    incidence: dict[str, float | None]
    incidence_low: dict[str, float | None]
    incidence_high: dict[str, float | None]
    incidence_se: dict[str, float | None]
    incidence_curve: list[Rise] | None

    def derive(self) -> Self:
        points = self.incidence_curve
        return attrs.evolve(self, incidence_curve=points and [*filter(None, points)])


@attrs.frozen
class RestrictedMean:
    """`rmst_difference` is from the first group that has rows."""

    rmst: float | None
    rmst_se: float | None
    rmst_low: float | None = None
    rmst_high: float | None = None
    rmst_difference: Estimate | None = optional()

    def derive(self) -> Self:
        estimate = Estimate(coef=self.rmst, se=self.rmst_se).derive()
        return attrs.evolve(self, rmst_low=estimate.low, rmst_high=estimate.high)


@attrs.frozen
class AtRisk:
    time: float
    rows: int | None


@attrs.frozen(kw_only=True)
class Curve:
    """A median of None in a curve that is not suppressed was not reached.

    With a competing event, survival is being free of both.
    """

    rows: int | None
    events: int | None
    median: float | None
    median_low: float | None
    median_high: float | None
    at: dict[str, float | None]
    at_low: dict[str, float | None]
    at_high: dict[str, float | None]
    at_se: dict[str, float | None] | None = optional()
    curve: list[Point] | None
    at_risk: list[AtRisk] | None
    suppressed: bool = False
    causes: Incidence | None = inline()
    mean: RestrictedMean | None = inline()

    def derive(self) -> Self:
        points = self.curve and [point for point in self.curve if point]
        return attrs.evolve(self, curve=points, suppressed=points is None)


@attrs.frozen(kw_only=True)
class Curves:
    """Unless it is `exact`, close times or their weights were taken together."""

    time: str
    time_label: str
    event: str
    event_label: str
    by: str | None
    by_label: str | None
    groups: dict[str, Curve]
    logrank: Test | None
    exact: bool
    entry: str | None = optional()
    entry_label: str | None = optional()
    competing: str | None = optional()
    competing_label: str | None = optional()
    rmst_time: float | None = optional()
    weights: str | None = optional()
    iptw: Weighting | None = optional()
