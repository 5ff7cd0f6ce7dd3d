"""What `survival` gives. A figure that is suppressed or undefined is None."""

from __future__ import annotations

from typing import Self

import attrs

from fedcomp.analytics.methods.inference import Test


@attrs.frozen
class Point:
    time: float
    survival: float
    low: float
    high: float


@attrs.frozen
class AtRisk:
    time: float
    rows: int | None


@attrs.frozen(kw_only=True)
class Curve:
    """A median of None in a curve that is not suppressed was not reached."""

    rows: int | None
    events: int | None
    median: float | None
    median_low: float | None
    median_high: float | None
    at: dict[str, float | None]
    at_low: dict[str, float | None]
    at_high: dict[str, float | None]
    curve: list[Point] | None
    at_risk: list[AtRisk] | None
    suppressed: bool = False

    def derive(self) -> Self:
        points = self.curve and [point for point in self.curve if point]
        return attrs.evolve(self, curve=points, suppressed=points is None)


@attrs.frozen(kw_only=True)
class Curves:
    """Unless it is `exact`, times were so many that close ones count as tied."""

    time: str
    time_label: str
    event: str
    event_label: str
    by: str | None
    by_label: str | None
    groups: dict[str, Curve]
    logrank: Test | None
    exact: bool
