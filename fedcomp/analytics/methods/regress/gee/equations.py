"""Liang and Zeger's estimating equations, with the moment estimates of R's geepack."""

from __future__ import annotations

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.grouped import Grouping
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import (
    Contributions,
    Derivatives,
    Family,
    ModelRows,
    Point,
    Step,
    weighted_products,
    with_extras,
)
from fedcomp.analytics.models.newton import Fit
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

MAX_STEPS = 30
# With clusters of unequal sizes, the moment estimate can be over 1.
MOST_CORRELATION = 0.9999
# The squared length of the last step in standard errors.
_CONVERGED = 1e-12
# The earlier steps from which the next is extrapolated.
_MEMORY = 4


@attrs.frozen(eq=False)
class Exchangeable(Family):
    """The `plain` family's equations. Its extra is the correlation, which they take as known.

    They are the gradient of no loss. The summaries are the sum of the squared residuals, that of
    their products within the clusters, and the number of those products.
    """

    plain: Family = attrs.field(kw_only=True)
    grouping: Grouping = attrs.field(kw_only=True)

    @property
    def extras(self) -> int:
        return 1

    @property
    def size(self) -> float:
        return self.plain.size

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        cluster_of, sizes = self.grouping.numbered(rows.source)
        correlation, unit = at[-1], self.plain.unit
        mean, slope = self.plain.means(rows, at[:-1])
        # The links are canonical, so the variance is in proportion to the slope.
        sd = np.sqrt(slope / unit)
        residual = np.where(sd > 0, (rows.outcome - mean) / (sd * unit), 0.0)
        totals, *terms = (
            np.bincount(cluster_of, column, len(sizes)) for column in (residual, *(rows.z.T * sd))
        )
        # But for a factor, the inverse of the correlations is the identity less this in each cell.
        inflation = 1 + (sizes - 1) * correlation
        shared = np.where(inflation > 0, correlation / inflation, np.nan)
        pull = sd * (residual - (shared * totals)[cluster_of])
        hessian = weighted_products(rows.z, sd * sd) - weighted_products(np.array(terms).T, shared)
        squares = residual @ residual
        summaries = [squares, totals @ totals - squares, float(sizes @ (sizes - 1))]
        found = Derivatives(
            hessian, pull @ rows.z, 0.0, lambda: rows.z * pull[:, None], summaries=summaries
        )
        nothing = np.zeros((len(pull), 1))
        return with_extras(rows, found, nothing, nothing, np.zeros((1, 1)))


class EquationStep(Contributions):
    reveals = (
        "the sums of each step of estimating equations, which can together be solved for the size "
        "and means of a cluster whose size few others share"
    )


def _extrapolated(points: list[Array], moves: list[Array]) -> Array:
    """Anderson's acceleration: mixes the last steps, so that their moves nearly cancel."""
    while len(moves) > 1:
        changes = np.array([moves[-1] - move for move in moves[:-1]])
        sizes = np.maximum(algebra.lengths(changes), 1e-300)
        changes = changes / sizes[:, None]
        gram = algebra.product(changes, changes.T)
        if algebra.inverse_root(gram - 1e-6 * np.eye(len(gram))) is not None:
            root = algebra.inverse_root(gram)
            assert root is not None
            shares = algebra.solve(root, algebra.product(changes, moves[-1])) / sizes
            ends = np.array(points) + np.array(moves)
            return np.asarray(ends[-1] - algebra.product((ends[-1] - ends[:-1]).T, shares))
        points, moves = points[1:], moves[1:]
    return np.asarray(points[0] + moves[0])


def _scoring(step: Step, rows: int) -> tuple[Array, Array, float] | None:
    """Fisher's move, with that to the new correlation; a root of the inverse Hessian; the scale."""
    squares, products, pairs = step.summaries.tolist()
    if (root := algebra.inverse_root(step.hessian[:-1, :-1])) is None or not squares > 0:
        return None
    move = algebra.solve(root, step.gradient[:-1])
    correlation = products * rows / (pairs * squares * step.point.likelihood.family.size)
    return (
        np.append(move, min(correlation, MOST_CORRELATION) - step.point.at[-1]),
        root,
        squares / rows,
    )


def solve(fitted: Fitted, grouping: Grouping) -> Steps[Fit]:
    """Starts from the fit under independence. The last of its parameters is the correlation."""
    plain, rows = fitted.likelihood, fitted.family.outcome.count
    family = Exchangeable(plain.family.outcome, None, plain=plain.family, grouping=grouping)
    likelihood, at = attrs.evolve(plain, family=family), np.append(fitted.fit.at, 0.0)
    points, moves = list[Array](), list[Array]()
    for steps in range(fitted.fit.steps + 1, fitted.fit.steps + MAX_STEPS):
        step = yield from ask(EquationStep(plain.among, Point(likelihood, at)))
        if step is None or (found := _scoring(step, rows)) is None:
            if not points:
                break
            at = (at + points[-1]) / 2
            continue
        move, root, scale = found
        gain = algebra.dot(move[:-1], step.gradient[:-1]) / scale
        if gain < _CONVERGED and abs(move[-1]) < 1e-7:
            root = np.pad(root / np.sqrt(family.size), (0, 1))
            return attrs.evolve(fitted.fit, last=step, at=at + move, root=root, steps=steps)
        points, moves = [*points[-_MEMORY:], at], [*moves[-_MEMORY:], move]
        at = _extrapolated(points, moves)
        at[-1] = min(at[-1], MOST_CORRELATION)
    is_negative = bool(points) and points[-1][-1] < 0
    cause = ": its correlation is more negative than the largest cluster allows"
    raise InvalidValueError(
        f"The exchangeable model for {grouping.name} did not converge"
        f"{cause if is_negative else ''}. Use --gee independence."
    )
