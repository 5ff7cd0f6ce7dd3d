"""Rubin's rules, and tests that combine imputations, in arithmetic that has the same bits anywhere.

Each takes the degrees of freedom that there would be if no value were missing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array


def mean(values: Array) -> Array:
    """Over the imputations, which come first."""
    return np.asarray(values[0] + functools.reduce(np.add, values - values[0]) / len(values))


def between(estimates: Array) -> Array:
    """The covariance that the missing values add to the mean of some vectors of estimates."""
    count, apart = len(estimates), estimates - mean(estimates)
    return np.asarray(algebra.product(apart.T, apart) * ((1 + 1 / count) / (count - 1)))


def _dof(inverse: float, share: float, complete: float) -> float:
    """Barnard and Rubin (1999). `inverse` is one over the degrees of freedom in a large sample."""
    observed = (complete + 1) / (complete + 3) * complete * (1 - share)
    return observed / (1 + inverse * observed)


@attrs.frozen
class Pooled:
    value: float
    se: float
    dof: float
    fmi: float


def pool(values: Array, errors: Array, complete: float) -> Pooled:
    added = float(between(values[:, None])[0, 0])
    variance = float(mean(errors * errors)) + added
    share = added / variance if variance else 0.0
    dof = _dof(share * share / (len(values) - 1), share, complete)
    return Pooled(
        float(mean(values)), math.sqrt(variance), dof, share + (1 - share) * 2 / (dof + 3)
    )


def joint_test(estimates: Array, within: Array, complete: float) -> Test | None:
    """That all are zero, by D1 of Li, Raghunathan and Rubin (1991)."""
    (count, size), centre = estimates.shape, mean(estimates)
    if not (size and np.isfinite(centre).all() and np.isfinite(within).all()):
        return None
    root = algebra.independent_root(within)
    if root.shape[1] < size:
        return None
    standard = algebra.product(estimates, root)
    increase = algebra.total(np.diag(between(standard))) / size
    statistic = algebra.dot(mean(standard), mean(standard)) / (size * (1 + increase))
    share, freedom = increase / (1 + increase), size * (count - 1)
    if freedom > 4:
        square, other = increase * increase, increase + 1 - 2 / freedom
        inverse = square / (4 * square + (freedom - 4) * other * other)
    else:
        inverse = 2 * share * share / (freedom * (1 + 1 / size))
    return Test(name="F", statistic=statistic, dof=size, dof_below=_dof(inverse, share, complete))


def combined_test(tests: Sequence[Test], complete: float) -> Test | None:
    """From the statistics alone, by D2 of Li, Meng, Raghunathan and Rubin (1991)."""
    count, size = len(tests), tests[0].dof
    if any(test.dof != size or test.statistic is None for test in tests):
        return None
    squares = np.array(
        [(t.statistic or 0) * (size if t.dof_below else 1) for t in tests], np.float64
    )
    increase = float(between(np.sqrt(squares)[:, None])[0, 0])
    statistic = (float(mean(squares)) / size - (count + 1) / (count - 1) * increase) / (
        1 + increase
    )
    share, power = (
        increase / (1 + increase),
        algebra.exp(3 / count * algebra.log(np.array(1.0 * size))),
    )
    dof = _dof(float(power) * share * share / (count - 1), share, tests[0].dof_below or complete)
    return Test(name="F", statistic=max(statistic, 0.0), dof=size, dof_below=dof)
