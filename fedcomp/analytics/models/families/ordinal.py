"""The proportional-odds model of an outcome whose levels are in order."""

from __future__ import annotations

import numpy as np

from fedcomp.analytics.models.likelihood import (
    Derivatives,
    Family,
    ModelRows,
    Totals,
    of_one_predictor,
    with_extras,
)
from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array


class Ordinal(Family):
    """As in R's polr, the log odds of a level or a lower one are its threshold less the predictor.

    The intercept moves all the thresholds, and an extra parameter moves each but the first.
    """

    name = "ordinal"
    title = "Ordinal logistic"
    ratio_of = "odds"
    has_levels = is_ordered = True

    @property
    def extras(self) -> int:
        return len(self.levels) - 2

    @property
    def start(self) -> float:
        return -(self.mean_offset or 0.0)

    def _cuts(self, extras: Array) -> Array:
        through = np.cumsum([*self.levels.values()])
        odds = through[:-1] / (through[-1] - through[:-1])
        return np.asarray(algebra.log(odds) + np.append(0, extras))

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        from scipy.special import expit, log_expit

        level, predictor = rows.outcome.astype(np.intp), self.predictor(rows, at)
        cuts = np.array([-np.inf, *self._cuts(at[rows.z.shape[1] :]), np.inf])
        low, high = cuts[level] - predictor, cuts[level + 1] - predictor
        # A level's chance is expit(high) * expit(-low) * (1 - exp(-width)), with nothing to cancel.
        # If the thresholds cross, the loss is NaN, and the step is halved.
        width = np.diff(cuts)
        loss = -log_expit(high) - log_expit(-low) - np.log(-np.expm1(-width))[level]
        under, over, widening = expit(low), expit(-high), 1 / np.expm1(width)[level]
        at_low, at_high = under * expit(-low), over * expit(high)
        is_low, is_high = (np.eye(len(cuts))[:, 2:-1][level + end] for end in (0, 1))
        both = is_high - is_low

        def products(marks: Array, factor: Array) -> Array:
            return np.asarray((marks.T * (rows.weights * factor)) @ marks)

        return with_extras(
            rows,
            of_one_predictor(rows, under - over, at_low + at_high, loss),
            is_high * over[:, None] - is_low * under[:, None] + both * widening[:, None],
            -is_high * at_high[:, None] - is_low * at_low[:, None],
            products(is_high, at_high)
            + products(is_low, at_low)
            + products(both, widening * (1 + widening)),
        )

    def thresholds(self, totals: Totals) -> tuple[Array, Array]:
        spread = np.vstack([0 * totals.spread[0], totals.spread[1:]]) - totals.spread[0]
        return self._cuts(totals.extras) - totals.intercept, algebra.lengths(spread)
