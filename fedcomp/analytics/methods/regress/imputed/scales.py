"""The two kinds of imputation model, as a site works them out.

Arrays run by imputation, then by equation, and last by row.
"""

from __future__ import annotations

from typing import Final

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.findings.imputed import (
    LINEAR,
    LOCAL_RESIDUALS,
    LOGISTIC,
    MULTINOMIAL,
)
from fedcomp.core.values import Array

# As Morris, White and Royston advise (BMC Medical Research Methodology 14, 2014).
_DONORS = 10
# With fewer recorded values, too few lie near each prediction to lend their residuals.
LEAST_DONORS = 50
_SIDES: Final = ("left", "right")


@attrs.frozen(eq=False)
class Numbers:
    """A linear model, of the standard deviations by which a value is over the mean."""

    mean: float
    std: float
    low: float
    high: float
    is_whole: bool
    borrows_residuals: bool

    equations = 1

    @property
    def start(self) -> float:
        return self.mean

    @property
    def name(self) -> str:
        return LOCAL_RESIDUALS if self.borrows_residuals else LINEAR

    def responses(self, values: Array) -> Array:
        return np.asarray((values[None] - self.mean) / (self.std or 1.0))

    def expected(self, predictor: Array) -> Array:
        return predictor

    def curvature(self, expected: Array, one: int, other: int) -> Array:
        return np.broadcast_to(1.0, expected[:, one].shape)

    def draw(self, predictor: Array, spread: Array, random: np.random.Generator) -> Array:
        return self._in_range((predictor + spread * random.standard_normal(predictor.shape))[:, 0])

    def draw_nearby(
        self, predictor: Array, fitted: Array, recorded: Array, random: np.random.Generator
    ) -> Array:
        """Adds the residual of one of the `recorded` rows whose `fitted` values are nearest."""
        found, responses = predictor[:, 0].copy(), self.responses(recorded)[0]
        for values, means in zip(found, fitted[:, 0], strict=True):
            order = np.argsort(means, kind="stable")
            ranked = means[order]
            places = np.searchsorted(ranked, values) - _DONORS // 2
            places = np.clip(places, 0, len(order) - _DONORS)
            places += random.integers(_DONORS, size=len(values))
            # Where the predictors are categories, many rows tie, and any of them can give it.
            ties = (np.searchsorted(ranked, ranked[places], side) for side in _SIDES)
            values += (responses - means)[order[random.integers(*ties)]]
        return self._in_range(found)

    def _in_range(self, standard: Array) -> Array:
        values = self.mean + self.std * standard
        return np.clip(np.rint(values) if self.is_whole else values, self.low, self.high)


@attrs.frozen(eq=False)
class Levels:
    """A multinomial logistic model, with an equation for each of the `codes` but the first.

    `places` has, for each value that a row can have, the place in `codes` that it counts as.
    """

    codes: Array
    places: Array
    start: float

    @property
    def equations(self) -> int:
        return len(self.codes) - 1

    @property
    def name(self) -> str:
        return MULTINOMIAL if self.equations > 1 else LOGISTIC

    def responses(self, values: Array) -> Array:
        places = self.places[np.nan_to_num(values).astype(np.intp)]
        return np.asarray(1.0 * (places == np.arange(1, len(self.codes))[:, None]))

    def expected(self, predictor: Array) -> Array:
        odds = np.exp(np.minimum(predictor, 300))
        return np.asarray(odds / (1 + odds.sum(axis=1, keepdims=True)))

    def curvature(self, expected: Array, one: int, other: int) -> Array:
        return np.asarray(expected[:, one] * ((one == other) - expected[:, other]))

    def draw(self, predictor: Array, spread: Array, random: np.random.Generator) -> Array:
        uniform = random.random((len(predictor), 1, predictor.shape[-1]))
        passed = np.sum(np.cumsum(self.expected(predictor), axis=1) <= uniform, axis=1)
        return np.asarray(self.codes[(passed + 1) % len(self.codes)])
