"""The logistic model of an outcome that is 0 or 1."""

from __future__ import annotations

import numpy as np

from fedcomp.analytics.models.likelihood import Derivatives, Family, ModelRows, of_one_predictor
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.moments import Profile
from fedcomp.core.values import Array


class Logistic(Family):
    name = "logistic"
    ratio_of = "odds"
    needs_binary = gives_odds = has_mean = True

    @classmethod
    def suits(cls, outcome: Profile) -> int:
        return 2 if outcome.is_binary else 0

    @property
    def start(self) -> float:
        odds = np.array(self.outcome.mean / (1 - self.outcome.mean))
        return float(algebra.log(odds)) - (self.mean_offset or 0.0)

    def means(self, rows: ModelRows, at: Array) -> tuple[Array, Array]:
        risk = 1 / (1 + np.exp(-self.predictor(rows, at)))
        return risk, risk * (1 - risk)

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        sign = 2 * rows.outcome - 1
        margin = sign * self.predictor(rows, at)
        # In terms of this, no chance near 1 loses its digits.
        small = np.exp(-np.abs(margin))
        miss = np.where(margin > 0, small, 1.0) / (1 + small)
        loss = np.log1p(small) - np.minimum(margin, 0)
        return of_one_predictor(rows, sign * miss, small / (1 + small) ** 2, loss)
