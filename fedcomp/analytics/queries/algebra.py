"""Arithmetic that gives the same bits on every machine, for all that follows from totals.

It uses only + - * / and square roots, element by element and in a fixed order, and math.fsum,
which rounds once. BLAS, LAPACK, libm and NumPy's reductions differ in their last digits.
"""

from __future__ import annotations

import math

import numpy as np

from fedcomp.core.values import Array

_LOG_2 = 0.6931471805599453
# A direction with under this share of its variance to itself is taken for rounding.
_DEPENDENT = 1e-10


def total(values: Array) -> float:
    return math.fsum(values.tolist())


def dot(left: Array, right: Array) -> float:
    return total(left * right)


def product(left: Array, right: Array) -> Array:
    """A matrix times a matrix or a vector."""
    result = np.zeros((len(left), *right.shape[1:]))
    for index in range(len(right)):
        result = result + np.multiply.outer(left[:, index], right[index])
    return result


def lengths(rows: Array) -> Array:
    """Scales each row first, so that nothing overflows for a column in tiny units."""
    sizes = [max(map(abs, row.tolist()), default=0.0) or 1.0 for row in rows]
    pairs = zip(rows, sizes, strict=True)
    return np.array([size * math.sqrt(dot(row / size, row / size)) for row, size in pairs])


def inverse_root(matrix: Array) -> Array | None:
    """The upper triangle R with R @ R.T the inverse. None unless `matrix` is positive definite."""
    rest, root = matrix.copy(), np.eye(len(matrix))
    for index in range(len(matrix)):
        if not rest[index, index] > 0:
            return None
        eliminate(rest, root, index)
    return root


def eliminate(rest: Array, root: Array, index: int) -> None:
    """One step of Cholesky's method, in place: takes a column out of all the later ones."""
    size, later = math.sqrt(rest[index, index]), slice(index + 1, None)
    shares = rest[index, later] / size
    root[:, index] /= size
    root[:, later] -= np.multiply.outer(root[:, index], shares)
    rest[later, later] -= np.multiply.outer(shares, shares)


def independent_root(matrix: Array) -> Array:
    """As `inverse_root`, over the columns that those before them do not determine."""
    rest, root, kept = matrix.copy(), np.eye(len(matrix)), []
    for index in range(len(matrix)):
        if rest[index, index] > _DEPENDENT * matrix[index, index] > 0:
            eliminate(rest, root, index)
            kept.append(index)
    return root[:, kept]


def root_of(matrix: Array) -> Array:
    """R with R @ R.T the matrix, which may be singular."""
    return product(matrix, independent_root(matrix))


def distance(vector: Array, covariance: Array) -> tuple[float, int]:
    """Mahalanobis's squared distance, and the rank of the covariance."""
    standard = product(independent_root(covariance).T, vector)
    return dot(standard, standard), len(standard)


def solve(root: Array, right: Array) -> Array:
    """Takes the `inverse_root` of the system's matrix."""
    return product(root, product(root.T, right))


def log(values: Array) -> Array:
    """Takes positive numbers. Sums the series of 2 atanh((m - 1) / (m + 1)) for the mantissa m."""
    mantissa, exponent = np.frexp(values)
    is_low = mantissa < 0.7
    mantissa, exponent = np.where(is_low, 2 * mantissa, mantissa), exponent - is_low
    ratio, series = (mantissa - 1) / (mantissa + 1), 0.0
    for odd in range(23, 0, -2):
        series = series * (ratio * ratio) + 1 / odd
    return np.asarray(2 * ratio * series + exponent * _LOG_2)


def exp(values: Array) -> Array:
    """Takes numbers from -700 to 700, and clips others."""
    clipped = np.clip(values, -700, 700)
    halvings = np.rint(clipped / _LOG_2)
    rest, series = clipped - halvings * _LOG_2, 1.0
    for order in range(16, 0, -1):
        series = 1 + series * rest / order
    return np.asarray(np.ldexp(series, halvings.astype(np.int32)))
