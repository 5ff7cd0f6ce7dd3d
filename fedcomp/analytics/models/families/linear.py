"""Least squares."""

from __future__ import annotations

import math

import numpy as np

from fedcomp.analytics.models.likelihood import (
    Derivatives,
    Family,
    ModelRows,
    Totals,
    of_one_predictor,
)
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.moments import Profile
from fedcomp.core.values import Array

# Residuals with under this share of the outcome's variance are rounding.
_EXACT = 1e-24


class Linear(Family):
    """It is fitted to the standardised outcome."""

    name = "linear"
    has_variance = has_mean = True

    @classmethod
    def suits(cls, outcome: Profile) -> int:
        return 1

    @property
    def start(self) -> float:
        return self.outcome.mean - (self.mean_offset or 0.0)

    @property
    def unit(self) -> float:
        return self.outcome.std

    def means(self, rows: ModelRows, at: Array) -> tuple[Array, Array]:
        return self.unit * (rows.z @ at) + rows.offset + self.start, np.full(len(rows.z), self.unit)

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        outcome = (rows.outcome - rows.offset - self.start) / self.unit
        residual, weights = outcome - rows.z @ at, rows.weights
        totals = [float(weights @ outcome**power) for power in range(3)]
        return of_one_predictor(rows, residual, np.ones(len(outcome)), residual**2 / 2, totals)

    def variance(self, loss: float, dof: float) -> float:
        return 2 * loss / dof if 2 * loss > _EXACT * dof else 0.0

    def lr_statistic(self, loss: float, null_loss: float) -> float | None:
        if not self.variance(loss, self.size):
            return None
        return self.size * float(algebra.log(np.array(null_loss / loss)))

    def measures(self, totals: Totals, setting: Setting) -> dict[str, float | None]:
        weight, first, second = totals.summaries.tolist()
        if not (variance := self.variance(totals.loss, totals.dof)):
            setting.note(METHOD, "The terms fit the label exactly, so there is no error to test.")
        spread = second - first * first / weight
        return {
            "dof": totals.dof,
            "r_squared": 1 - variance * totals.dof / spread if spread > 0 else None,
            "residual_std": math.sqrt(variance) * self.unit,
        }
