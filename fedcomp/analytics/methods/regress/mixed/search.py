"""Newton's method within a trust region, since the loss is not convex in a model's variances."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.mixed.effects import RandomDesign
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.steps import Steps
from fedcomp.core.values import Array

MAX_STEPS = 40
# The squared length, in standard errors, of a step that is not worth another sum.
_CONVERGED = 1e-11
_LEAST_RIDGE, _WIDEST = 1e-9, 2.0


@attrs.frozen(eq=False)
class Trial:
    """The `gradient` points to where the loss falls. `root` is that of the coefficients'
    covariance, and `variance` the residual one, if the `coefficients` were profiled out.
    """

    design: RandomDesign
    at: Array
    loss: float
    gradient: Array
    hessian: Array
    coefficients: Array | None = None
    root: Array | None = None
    variance: float = 1.0


@attrs.frozen(eq=False)
class Optimum:
    """`root @ root.T` is the inverse of the Hessian. If it is None, the search did not settle."""

    trial: Trial
    root: Array | None
    steps: int


def _length(move: Array) -> float:
    return math.sqrt(algebra.dot(move, move))


def _step(trial: Trial, radius: float) -> tuple[Array, Array | None]:
    """The best move that keeps the variances within the radius, and a root if it is Newton's."""
    fixed = len(trial.at) - len(trial.design.scales)
    # Laplace's approximation need not even be convex in the coefficients.
    if algebra.inverse_root(trial.hessian[:fixed, :fixed]) is None:
        fixed = 0
    of_variances = np.diag(1.0 * (np.arange(len(trial.at)) >= fixed))

    def with_ridge(ridge: float) -> tuple[Array, Array] | None:
        if (root := algebra.inverse_root(trial.hessian + ridge * of_variances)) is None:
            return None
        move = algebra.solve(root, trial.gradient)
        return (move, root) if _length(move[fixed:]) <= radius else None

    if newton := with_ridge(_LEAST_RIDGE):
        return newton
    low, high, best = _LEAST_RIDGE, 1e18, np.zeros(len(trial.at))
    for _ in range(40):
        middle = math.sqrt(low * high)
        if not (found := with_ridge(middle)):
            low = middle
            continue
        high, best = middle, found[0]
        if _length(best[fixed:]) > 0.9 * radius:
            break
    return best, None


def minimise(
    evaluate: Callable[[RandomDesign, Array], Steps[Trial | None]],
    design: RandomDesign,
    coefficients: Array,
    size: float,
) -> Steps[Optimum | None]:
    """Starts from the `coefficients`, if it has any. A loss's rounding grows with `size`."""
    if (best := (yield from evaluate(design, np.append(coefficients, design.start)))) is None:
        return None
    radius, stride, steps = 1.0, 1.0, 1
    while True:
        move, root = _step(best, radius)
        if root is not None and algebra.dot(move, best.gradient) < _CONVERGED:
            return Optimum(best, root, steps)
        if steps == MAX_STEPS or not move.any():
            return Optimum(best, None, steps)
        trial = yield from evaluate(*best.design.pivoted(best.at + stride * move))
        steps += 1
        if trial is None or trial.loss > best.loss + 1e-12 * (size + abs(best.loss)):
            stride = stride / 3
        else:
            radius = min(2 * radius, _WIDEST) if stride == 1 else max(radius * stride, 0.25)
            best, stride = trial, 1.0
