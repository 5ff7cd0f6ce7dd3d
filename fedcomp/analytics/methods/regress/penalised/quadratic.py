"""Minimises many quadratics at once, each with a lasso's penalty.

An array's last axis runs through the problems. Like `algebra`, this works element by element and
adds in a fixed order, so it gives the same bits on every machine.
"""

from __future__ import annotations

import numpy as np

from fedcomp.core.values import Array

# A term stays at zero unless its gradient passes its penalty by more than rounding.
_ROUNDING = 1e-13
_LEAST_PIVOT = 1e-14
_ROUNDS_A_TERM = 10


def dots(left: Array, right: Array) -> Array:
    return np.asarray(sum(left * right))


def times(matrices: Array, vectors: Array) -> Array:
    """The matrices are symmetric."""
    return np.asarray(sum(row * each for row, each in zip(matrices, vectors, strict=True)))


def _solved(matrices: Array, right: Array, is_free: Array) -> Array:
    """By Gauss's elimination. What is not free is zero."""
    solution, used = np.zeros_like(right), np.flatnonzero(is_free.any(axis=1))
    is_free = is_free[used]
    rest, right = matrices[np.ix_(used, used)] * (is_free * is_free[:, None]), right[used] * is_free
    for term in range(len(used)):
        later = slice(term + 1, None)
        pivot = np.maximum(rest[term, term], _LEAST_PIVOT)
        shares = rest[term, later] / pivot
        rest[later, later] -= shares * rest[term, later][:, None]
        right[later] -= shares * right[term]
        rest[term, later], right[term] = shares, right[term] / pivot
    for term in reversed(range(len(used))):
        right[:term] -= rest[:term, term] * right[term]
    solution[used] = right
    return solution


def _swept(hessian: Array, pull: Array, lasso: Array, at: Array) -> Array:
    """One pass of coordinate descent, which brings in the terms that should not be zero."""
    at, gradient = at.copy(), pull - times(hessian, at)
    for term in range(len(at)):
        alone = gradient[term] + hessian[term, term] * at[term]
        shrunk = (alone - np.clip(alone, -lasso[term], lasso[term])) / hessian[term, term]
        gradient -= hessian[term] * (shrunk - at[term])
        at[term] = shrunk
    return at


def _with_signs_kept(hessian: Array, pull: Array, lasso: Array, at: Array) -> tuple[Array, Array]:
    """Goes to the least point that has these signs, or as far as a term reaches zero.

    Also says which problems got all the way.
    """
    target = _solved(hessian, pull - lasso * np.sign(at), (at != 0) | (lasso == 0))
    crosses = (lasso > 0) & (at * target < 0)
    reach = np.divide(at, at - target, out=np.ones_like(at), where=crosses)
    first, arrives = reach.min(axis=0), ~crosses.any(axis=0)
    stopped = np.where(crosses & (reach == first), 0.0, at + first * (target - at))
    return np.where(arrives, target, stopped), arrives


def minimise(hessian: Array, pull: Array, lasso: Array, start: Array) -> Array:
    """The least point of b'Hb / 2 - pull'b + lasso'|b|.

    Coordinate descent alone crawls where terms are correlated, so it only picks the signs.
    """
    at, going = start.copy(), np.arange(start.shape[1])
    needs_terms = np.zeros(len(going), np.bool_)
    for _ in range(_ROUNDS_A_TERM * len(at)):
        if len(lacking := going[needs_terms]):
            parts = (each[..., lacking] for each in (hessian, pull, lasso, at))
            at[:, lacking] = _swept(*parts)
        matrices, pulls, lassos = (each[..., going] for each in (hessian, pull, lasso))
        found, arrives = _with_signs_kept(matrices, pulls, lassos, at[:, going])
        excess = np.abs(pulls - times(matrices, found)) - lassos
        needs_terms = arrives & ((found == 0) & (excess > _ROUNDING)).any(axis=0)
        at[:, going], is_going = found, needs_terms | ~arrives
        going, needs_terms = going[is_going], needs_terms[is_going]
        if not len(going):
            break
    return at
