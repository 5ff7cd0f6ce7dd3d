"""The negative binomial model of counts, whose variance is mean + mean ** 2 / theta."""

from __future__ import annotations

import math

import attrs
import numpy as np

from fedcomp.analytics.models.families.poisson import Poisson
from fedcomp.analytics.models.likelihood import (
    Derivatives,
    Family,
    ModelRows,
    Totals,
    of_one_predictor,
    with_extras,
)
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array

# A score for overdispersion under this many standard errors is none.
_NO_EXCESS = 1e-4
_HALF_LOG_2PI = 0.9189385332046727
# From here on, Stirling's series has every digit.
_LARGE = 30.0


def _remainders(x: Array) -> Array:
    """Log-gamma, digamma and trigamma, less their leading terms, which cancel if theta is large."""
    from scipy import special

    distinct, place = np.unique(x, return_inverse=True)
    low, r = np.minimum(distinct, _LARGE), 1 / np.maximum(distinct, _LARGE)
    square = r * r
    exact = [
        special.gammaln(low) - (low - 0.5) * np.log(low) + low - _HALF_LOG_2PI,
        special.digamma(low) - np.log(low),
        special.polygamma(1, low) - 1 / low,
    ]
    series = [
        r * np.polyval([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], square),
        square * np.polyval([1 / 240, -1 / 252, 1 / 120, -1 / 12], square) - r / 2,
        square * (0.5 + r * np.polyval([-1 / 30, 1 / 42, -1 / 30, 1 / 6], square)),
    ]
    return np.where(distinct < _LARGE, exact, series)[:, place]


@attrs.frozen(eq=False)
class NegativeBinomial(Poisson):
    """It is fitted in stages: as Poisson's, then with theta, and then once more for its errors.

    The extra parameter, times `stride`, is the log of theta over `theta`. As in R's glm.nb, the
    errors come from the `expected` information.
    """

    name = "negbin"
    title = "Negative binomial"

    theta: float | None = None
    stride: float = 1.0
    expected: bool = False

    @property
    def extras(self) -> int:
        return int(self.theta is not None)

    @property
    def size(self) -> float:
        return super().size / (1 + self.outcome.mean / (self.theta or math.inf))

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        count, log_mean, weights = rows.outcome, self.predictor(rows, at), rows.weights
        mean, positive = np.exp(log_mean), np.where(count > 0, count, 1.0)
        residual, log_count = count - mean, np.log(positive)
        loss = count * (log_count - log_mean)
        loss += (count > 0) * (_HALF_LOG_2PI + log_count / 2 + _remainders(positive)[0])
        if self.theta is None:
            excess = [weights @ (residual**2 - count), weights @ mean**2]
            return of_one_predictor(rows, residual, mean, loss - residual, excess)
        theta = self.theta * np.exp(self.stride * at[-1])
        rest = _remainders(count + theta) - _remainders(np.array([theta]))
        gap, share = residual / (mean + theta), mean / (mean + theta)
        log_gap = np.log1p(gap)
        loss += np.log1p(count / theta) / 2 - (count + theta) * log_gap - rest[0]
        pull = theta * (log_gap - gap + rest[1])
        bend = -pull - theta**2 * (gap**2 / (count + theta) + rest[2])
        observed = 0.0 if self.expected else theta * share * gap
        return with_extras(
            rows,
            of_one_predictor(rows, theta * gap, theta * share + observed, loss),
            self.stride * pull[:, None],
            -self.stride * np.broadcast_to(observed, len(count))[:, None],
            np.array([[self.stride**2 * (weights @ bend)]]),
        )

    def _theta_at(self, extras: Array) -> float:
        return float((self.theta or math.inf) * algebra.exp(self.stride * extras)[0])

    def next_stage(self, summaries: Array, extras: Array) -> Family | None:
        if self.theta is not None:
            final = attrs.evolve(self, theta=self._theta_at(extras), expected=True)
            return None if self.expected else final
        excess, squares = summaries.tolist()
        if (score := excess / math.sqrt(2 * squares)) < _NO_EXCESS:
            return None
        wider = attrs.evolve(self, theta=squares / excess)
        # Near the boundary the likelihood is almost flat in log theta, which is no separation.
        return attrs.evolve(wider, stride=max(1.0, math.sqrt(wider.size) / score))

    def measures(self, totals: Totals, setting: Setting) -> dict[str, float | None]:
        theta = error = None
        if self.theta is None:
            setting.note(
                METHOD,
                "The counts vary no more than a Poisson model allows, so theta is infinite, and "
                "this is the Poisson fit.",
            )
        else:
            theta = self._theta_at(totals.extras)
            error = theta * self.stride * float(algebra.lengths(totals.spread)[-1])
        return {"theta": theta, "theta_se": error, "log_likelihood": -totals.loss}
