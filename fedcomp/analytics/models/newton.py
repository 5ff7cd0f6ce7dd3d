"""Newton's method on sums of gradients and Hessians, for any family of models."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.models.likelihood import Likelihood, Step
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.steps import Steps
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

MAX_STEPS = 80
# Under separation the least curvature shrinks by a factor of e a step. Sums resolve 1e-14.
_FLAT = 1e-11
# The squared length of the last step in standard errors, for an exact and an approximate fit.
_CONVERGED, _NEARLY_CONVERGED = 1e-16, 1e-7
# With more information than this, rounding hides a step that short.
_MOST_INFORMATION = 1e9
# A step that gains less than this is rounding.
_NO_GAIN = 1e-28
# An estimate that runs away takes the same step each time, so it is given several at once.
_SAME_STEP, _STRIDE = 0.05, 4
# So many steps that had to be halved mean that the sums overflow where the fit is heading.
_MOST_HALVED = 24


class NotConvergedError(InvalidValueError):
    """The `terms` were moving most. They are numbered within their equations."""

    def __init__(self, terms: Sequence[int], names: str = "") -> None:
        self.terms = terms
        super().__init__(
            f"The fit did not converge: the estimate of {names or 'a parameter'} was still moving. "
            "A term that predicts the outcome perfectly does that, and so do extreme values. Drop "
            "the term, or merge its levels."
        )


@attrs.frozen(eq=False)
class Fit:
    """`root @ root.T` is the inverse of the Hessian. Terms in `is_lost` have no estimate.

    Terms are numbered through the equations, each of which begins with its intercept.
    `last` is the last step that was summed, and `at` and `loss` are one step further on.
    """

    last: Step
    at: Array
    root: Array
    loss: float
    first_loss: float
    steps: int
    is_lost: Array
    separating: tuple[int, ...] = ()
    was_flat_at_first: bool = False


def _damped_root(hessian: Array, ridge: float) -> tuple[Array, float]:
    """Adds to the diagonal until it is positive definite, as Levenberg did."""
    while (root := algebra.inverse_root(hessian + ridge * np.eye(len(hessian)))) is None:
        ridge = 10 * max(ridge, _FLAT)
    return root, ridge


def maximise(likelihood: Likelihood, start: Array | None = None) -> Steps[Fit]:
    family, is_exact = likelihood.family, likelihood.time_groups is None
    count, size = likelihood.parameters, family.size
    at, move, runaway = np.zeros(count) if start is None else start, *np.zeros((2, count))
    best, first, flat_since, halved, heading = math.inf, 0.0, 0, 0, move
    for steps in range(1, MAX_STEPS + 1):
        step = yield from likelihood.evaluate(at + move)
        if step is None and steps == 1:
            raise InvalidValueError("The offsets or weights are too extreme to fit the model.")
        # An approximate gradient is not quite that of the approximate loss.
        if step is None or step.loss > best + (1e-11 * (1 + abs(best)) if is_exact else 1 / size):
            if (halved := halved + 1) > _MOST_HALVED:
                break
            move = move / 2
            continue
        at, best, first = at + move, step.loss, step.loss * size if steps == 1 else first
        is_curved = algebra.inverse_root(step.hessian - _FLAT * np.eye(count)) is not None
        root, ridge = _damped_root(step.hessian, 0.0 if is_curved else _FLAT)
        is_flat = ridge == _FLAT
        if is_flat and not flat_since:
            flat_since, runaway = steps, move
        move = algebra.solve(root, step.gradient)
        if ridge > _FLAT:  # Where the loss is not convex, the length of the step means nothing.
            move = move / max(1.0, math.sqrt(algebra.dot(move, move)))
        enough = (_CONVERGED if is_exact else _NEARLY_CONVERGED) / min(size, _MOST_INFORMATION)
        # The flat directions never settle, so only the others are waited for.
        stiff = _damped_root(step.hessian, 1e4 * _FLAT)[0] if is_flat else root
        gain = algebra.dot(step.gradient, algebra.solve(stiff, step.gradient))
        enough = max(enough * family.variance(best, 1), 1e-14 if is_flat else _NO_GAIN)
        # Under separation a long step gains little, well before the curvature is gone.
        has_slowed = is_curved and (is_exact or algebra.dot(move, move) < 1e-4)
        if (is_flat or has_slowed) and gain < enough:
            terms = len(likelihood.basis.standard) * len(family.equations)
            is_lost, causes = np.zeros(terms, np.bool_), tuple[int, ...]()
            if is_flat:
                is_lost, causes = _separation(likelihood, step.hessian, runaway)
            loss = max(best - gain / 2, min(best, 0.0)) * size
            root = root / math.sqrt(size)
            return Fit(step, at + move, root, loss, first, steps, is_lost, causes, flat_since == 1)
        turn, length = algebra.lengths(np.array([move - heading, move]))
        heading = move
        if is_curved and turn < _SAME_STEP * length:
            move = move * _STRIDE
    width = len(likelihood.basis.standard)
    is_slope = np.arange(width * len(family.equations)) % width > 0
    raise NotConvergedError(
        sorted({term % width for term in _fastest(likelihood, heading, is_slope)})
    )


def _fastest(likelihood: Likelihood, move: Array, is_suspect: Array) -> tuple[int, ...]:
    whitening = likelihood.for_each_equation(likelihood.reported.whitening)
    growth = np.where(is_suspect, np.abs(algebra.product(whitening, move)), 0.0)
    return tuple(np.flatnonzero(is_suspect & (growth >= max(growth.tolist()) / 5)).tolist())


def _separation(
    likelihood: Likelihood, hessian: Array, move: Array
) -> tuple[Array, tuple[int, ...]]:
    """The likelihood is flat in some directions. Terms that have no part in those converge."""
    basis = likelihood.reported
    to_units = likelihood.for_each_equation(basis.to_units)
    root = _damped_root(hessian / (1e4 * _FLAT), 1.0)[0]
    # The inverse of that matrix keeps the flat directions, and all but removes the others.
    flat = to_units.T
    for _ in range(3):
        flat = algebra.solve(root, flat)
    is_lost = algebra.lengths(flat.T) > 1e-4 * algebra.lengths(to_units)
    is_suspect = is_lost & (np.arange(len(is_lost)) % len(basis.standard) > 0)
    return is_lost, _fastest(likelihood, move, is_suspect)
