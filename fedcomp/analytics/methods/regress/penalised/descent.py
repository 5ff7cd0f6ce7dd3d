"""Proximal Newton's method for many strengths at once, so that they share their sums.

An array's last axis runs through the strengths.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.penalised.quadratic import dots, minimise, times
from fedcomp.analytics.queries.steps import Steps
from fedcomp.core.values import Array

# The squared length of the last step, by the curvature of the mean loss.
SETTLED = 1e-12
# It keeps a flat direction where it is, and does not move the solution.
_DAMPING = 1e-10


@attrs.frozen(eq=False)
class Slopes:
    """The `gradient` points to where the `loss` falls. A loss that overflowed is NaN."""

    loss: Array
    gradient: Array
    hessian: Array | None = None


@attrs.frozen(eq=False)
class Fits:
    """Coefficients, with the weights of their sizes and half squares in the penalty.

    `gain` is the squared length of the last of the `steps` that led to them.
    """

    at: Array
    hessian: Array
    lasso: Array
    ridge: Array
    gain: Array = np.zeros(0)
    steps: Array = np.zeros(0)

    def first(self, count: int) -> Fits:
        return Fits(*(each[..., :count] for each in attrs.astuple(self, recurse=False)))


def leading(are_true: Array) -> int:
    """How many come before the first that is false."""
    return int(np.argmin([*are_true, False]))


def _learned(hessian: Array, move: Array, change: Array) -> Array:
    """The update of Broyden, Fletcher, Goldfarb and Shanno, from the `change` in the gradient."""
    expected = times(hessian, move)
    seen, due = dots(change, move), dots(expected, move)
    is_curved = (seen > 1e-6 * due) & (due > 0)
    added, removed = (
        vector / np.sqrt(np.where(is_curved, size, np.inf))
        for vector, size in ((change, seen), (expected, due))
    )
    return np.asarray(hessian + added * added[:, None] - removed * removed[:, None])


def descend(evaluate: Callable[[Array], Steps[Slopes]], start: Fits, most: int) -> Steps[Fits]:
    """If `evaluate` gives no Hessians, those of the `start` learn from its gradients."""
    at, hessian = start.at.copy(), start.hessian.copy()
    move, gradient = np.zeros((2, *at.shape))
    best, gain = np.full((2, at.shape[1]), np.inf)
    steps = np.zeros(len(gain), np.int64)
    for _ in range(most):
        if not len(going := np.flatnonzero(gain > SETTLED)):
            break
        trial = at[:, going] + move[:, going]
        found = yield from evaluate(trial)
        steps[going] += 1
        lasso, ridge = start.lasso[:, going], start.ridge[:, going]
        objective = found.loss + dots(np.abs(trial), lasso + ridge * np.abs(trial) / 2)
        is_better = objective <= best[going] + 1e-11 * (1 + np.abs(best[going]))
        move[:, going[~is_better]] /= 2
        if not len(moved := going[is_better]):
            continue
        here, slope = trial[:, is_better], found.gradient[:, is_better]
        if found.hessian is None:
            curved = _learned(hessian[..., moved], move[:, moved], gradient[:, moved] - slope)
        else:
            curved = found.hessian[..., is_better]
        at[:, moved], best[moved] = here, objective[is_better]
        gradient[:, moved], hessian[..., moved] = slope, curved
        pull = slope + times(curved, here) + _DAMPING * here
        curved[np.diag_indices(len(at))] += ridge[:, is_better] + _DAMPING
        move[:, moved] = step = minimise(curved, pull, lasso[:, is_better], here) - here
        gain[moved] = np.nan_to_num(dots(step, times(curved, step)), nan=np.inf)
    return attrs.evolve(start, at=at + move, hessian=hessian, gain=gain, steps=steps)
