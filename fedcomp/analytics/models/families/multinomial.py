"""The multinomial logistic model, which compares each level of an outcome with the first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from fedcomp.analytics.models.likelihood import Derivatives, Family, ModelRows, weighted_products
from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array


class Multinomial(Family):
    name = "multinomial"
    title = "Multinomial logistic"
    ratio_of = "odds"
    has_levels = True
    takes_offset = False

    @property
    def equations(self) -> Sequence[str | None]:
        return [*self.levels][1:]

    @property
    def starts(self) -> Array:
        first, *others = self.levels.values()
        return algebra.log(np.array(others) / first)

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        from scipy.special import log_softmax

        z, weights, count = rows.z, rows.weights, len(self.equations)
        predictors = np.zeros((len(z), count + 1))
        predictors[:, 1:] = z @ at.reshape(count, -1).T + self.starts
        logs = log_softmax(predictors, axis=1)
        is_own = rows.outcome[:, None] == np.arange(count + 1)
        # In terms of its `misses`, no chance near 1 loses its digits.
        chances = np.exp(logs)
        misses = (chances @ (1 - np.eye(count + 1)))[:, 1:]
        chances = chances[:, 1:]
        pulls = weights[:, None] * np.where(is_own[:, 1:], misses, -chances)
        hessian = np.zeros((count, z.shape[1]) * 2)
        for one, other in itertools.combinations_with_replacement(range(count), 2):
            curvature = chances[:, one] * (misses[:, one] if one == other else -chances[:, other])
            block = weighted_products(z, weights * curvature)
            hessian[one, :, other] = hessian[other, :, one] = block
        return Derivatives(
            hessian=hessian.reshape(len(at), len(at)),
            gradient=(pulls.T @ z).reshape(-1),
            loss=-float(weights @ logs[is_own]),
            scores=lambda: (pulls[:, :, None] * z[:, None]).reshape(len(z), len(at)),
        )
