"""What `count` gives."""

from __future__ import annotations

from typing import Self

import attrs

from fedcomp.analytics.encoding import optional


@attrs.frozen
class Grid:
    """The public thresholds among which a hidden one lies."""

    low: float
    high: float
    points: int


@attrs.frozen(kw_only=True)
class Counted:
    where: str
    count: int | None
    suppressed: bool = False
    grid: Grid | None = optional()

    def derive(self) -> Self:
        return attrs.evolve(self, suppressed=self.count is None)
