"""Poisson's model of counts."""

from __future__ import annotations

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
from fedcomp.analytics.study.variables import Holds
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

# Pearson's dispersion over which the model's own errors are clearly too small.
_OVERDISPERSED = 1.5


class Poisson(Family):
    name = "poisson"
    ratio_of = "rate"
    has_mean = True
    outcome_holds = Holds.COUNT

    def check(self, outcome_name: str) -> None:
        if self.outcome.negatives:
            raise InvalidValueError(
                f"A {self.name} model needs counts, and {outcome_name} can be negative."
            )

    @property
    def size(self) -> float:
        return self.outcome.count * self.outcome.mean

    @property
    def start(self) -> float:
        return float(algebra.log(np.array(self.outcome.mean))) - (self.mean_offset or 0.0)

    @property
    def events(self) -> int:
        return round(self.outcome.count * self.outcome.mean)

    @property
    def effect(self) -> str | None:
        return "risk" if self.outcome.is_binary and self.mean_offset is None else None

    def means(self, rows: ModelRows, at: Array) -> tuple[Array, Array]:
        mean = np.exp(self.predictor(rows, at))
        return mean, mean

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        count, log_mean = rows.outcome, self.predictor(rows, at)
        mean = np.exp(log_mean)
        residual = count - mean
        half_deviance = count * (np.log(np.where(count > 0, count, 1.0)) - log_mean) - residual
        pearson = rows.weights @ np.where(residual == -mean, mean, residual**2 / mean)
        return of_one_predictor(rows, residual, mean, half_deviance, [pearson])

    def measures(self, totals: Totals, setting: Setting) -> dict[str, float | None]:
        dispersion = float(totals.summaries[0]) / totals.dof
        if dispersion > _OVERDISPERSED and not totals.has_robust_errors:
            advice = "Its errors hold only if they are robust ones, such as HC0."
            setting.note(METHOD, "The counts vary more than a Poisson model allows.", advice)
        return {"deviance": 2 * totals.loss, "dispersion": dispersion}
