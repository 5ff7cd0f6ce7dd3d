"""The linear mixed model. Its coefficients and residual variance follow from the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.mixed.effects import Precision, RandomDesign, differences
from fedcomp.analytics.methods.regress.mixed.search import Trial
from fedcomp.analytics.models.likelihood import Likelihood
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array

STEPS_REVEAL = (
    "the sums of each step of a mixed model, which give no group's own effect, but can together be "
    "solved for the size and means of a group whose size few others share, as each site's is when "
    "the groups are a few sites"
)


@attrs.frozen(eq=False)
class LinearStep(Query[Trial | None]):
    """Sums the products of the design and the outcome, weighted by the inverse of the rows'
    covariance, and half the log of its determinant, with two derivatives of each.

    `dof` is the rows, less the coefficients if the likelihood `is_restricted` (REML).
    """

    reveals = STEPS_REVEAL

    likelihood: Likelihood
    design: RandomDesign
    is_restricted: bool
    dof: int
    at: Array

    def _by_group(self, rows: Rows) -> tuple[Array, Array, Array]:
        model, family = self.likelihood.rows(rows), self.likelihood.family
        outcome = (model.outcome - model.offset - family.start) / family.unit
        [block] = self.design.blocks(rows, whole=True)
        columns = np.column_stack([model.z, outcome])[block.places]
        return block.products(block.z), block.products(columns), columns.T @ columns

    def _with_gradient(self, rows: Rows, at: Array) -> Array:
        """A row for the values, and one for each parameter: the products, then the determinant."""
        key = self.likelihood, self.design.levels
        information, cross, plain = rows.cached(key, lambda: self._by_group(rows))
        factor, (left, right) = self.design.factor(at), self.design.entries
        precision = Precision(self.design, factor, information)
        pulls, loaded = factor.T @ cross, information @ factor
        modes = precision.solve(pulls)
        products: Array = plain - np.tensordot(pulls, modes, ([0, 1], [0, 1]))
        rest: Array = cross - loaded @ modes
        rates = self.design.rates(at)
        halves = np.array([rest[:, j].T @ modes[:, k] for j, k in zip(left, right, strict=True)])
        matrices = np.array([products, *(-rates[:, None, None] * (halves + halves.swapaxes(1, 2)))])
        traces = (loaded @ precision.covariances()).sum(axis=0)[left, right]
        determinants = np.append(precision.half_log_determinant(), rates * traces)
        if self.likelihood.site_intercepts:
            if self.is_restricted:
                determinants[0] += np.log(products[0, 0]) / 2
                determinants[1:] += matrices[1:, 0, 0] / products[0, 0] / 2
            others = np.vstack([-products[0, 1:] / products[0, 0], np.eye(len(products) - 1)])
            matrices = others.T @ matrices @ others
        return np.column_stack([matrices.reshape(len(matrices), -1), determinants])

    def at_site(self, rows: Rows) -> Sequence[Array]:
        count, width = len(self.at), (self.likelihood.coefficients + 1) ** 2 + 1
        if not len(rows):
            return [np.zeros((1 + count, width)), np.zeros((count, count, width))]
        here = self._with_gradient(rows, self.at)
        return [here, differences(lambda at: self._with_gradient(rows, at)[1:], self.at, here[1:])]

    def decode(self, totals: Sequence[Array]) -> Trial | None:
        (values, *firsts), seconds = totals
        count, width = len(self.at), self.likelihood.coefficients + 1
        products = values[:-1].reshape(width, width)
        # The last column of this root is the residual's, over the root of its sum of squares.
        if (whole := algebra.inverse_root(products)) is None:
            return None
        root, last = whole[:-1, :-1], whole[-1, -1]
        weights = np.append(np.full(width - 1, self.is_restricted / 2), self.dof / 2)
        # The loss is half the log determinant, and the weighted logs of the products' pivots.
        loss = values[-1] - 2 * algebra.dot(weights, algebra.log(np.diag(whole)))
        by_product = np.append(algebra.product(whole * weights, whole.T), 1)
        turned = [
            algebra.product(whole.T, algebra.product(first[:-1].reshape(width, width), whole))
            for first in firsts
        ]
        places = np.arange(width)
        by_pair, hessian = weights[np.maximum.outer(places, places)], np.zeros((count, count))
        for j, k in itertools.combinations_with_replacement(range(count), 2):
            bend = algebra.total((by_pair * turned[j] * turned[k]).ravel())
            hessian[j, k] = hessian[k, j] = algebra.dot(by_product, seconds[j, k]) - bend
        gradient = np.array([-algebra.dot(by_product, first) for first in firsts])
        variance = 1 / (last * last * self.dof)
        coefficients, spread = -whole[:-1, -1] / last, root * math.sqrt(variance)
        return Trial(self.design, self.at, loss, gradient, hessian, coefficients, spread, variance)
