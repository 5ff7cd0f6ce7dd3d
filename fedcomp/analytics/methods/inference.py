"""Estimates and tests. The sites sign the statistics, and the analyst derives the rest."""

from __future__ import annotations

import math
from typing import Self

import attrs
import numpy as np

from fedcomp.analytics.encoding import inline, optional, signed_only

CONFIDENCE = 0.95
NORMAL_FACTOR = 1.959963984540054


@attrs.frozen(kw_only=True)
class Estimate:
    """With `dof` the interval and test are Student's, and otherwise the normal ones.

    If `ratio_of` is "odds", say, then `ratios` has odds_ratio, odds_low and odds_high. After
    imputation, `fmi` is the fraction of missing information.
    """

    coef: float | None
    se: float | None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    fmi: float | None = optional()
    dof: float | None = signed_only()
    ratio_of: str | None = signed_only()
    ratios: dict[str, float | None] = inline(attrs.Factory(dict))

    def derive(self) -> Self:
        from scipy import special

        coef, se = (math.nan if each is None else each for each in (self.coef, self.se))
        size = abs(coef) / se if se else math.nan
        if self.dof is None:
            factor, p = NORMAL_FACTOR, 2 * special.ndtr(-size)
        else:
            factor = special.stdtrit(self.dof, (1 + CONFIDENCE) / 2)
            p = 2 * special.stdtr(self.dof, -size)
        figures = {"ratio": coef, "low": coef - factor * se, "high": coef + factor * se}
        with np.errstate(over="ignore"):
            ratios = {f"{self.ratio_of}_{key}": np.exp(value) for key, value in figures.items()}
        return attrs.evolve(
            self,
            low=figures["low"],
            high=figures["high"],
            p=p,
            ratios=ratios if self.ratio_of else {},
        )


@attrs.frozen(kw_only=True)
class Test:
    """A test of a chi-squared statistic on `dof` degrees of freedom, or with `dof_below`, of F."""

    name: str | None = optional()
    statistic: float | None
    dof: int
    p: float | None = None
    dof_below: float | None = signed_only()

    def derive(self) -> Self:
        from scipy import special

        if self.statistic is None:
            return self
        if self.dof_below is None:
            return attrs.evolve(self, p=special.chdtrc(self.dof, self.statistic))
        return attrs.evolve(self, p=special.fdtrc(self.dof, self.dof_below, self.statistic))
