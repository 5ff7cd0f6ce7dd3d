"""A client's norm over all its tensors, and clipping to a limit on it. All this can be traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# For differential privacy, the limit on the norm is about 2**GRID_BITS whole steps.
GRID_BITS = 20
# Covers the float64 rounding of the norm and of the scaling, for any model that fits in memory.
_MARGIN = 1 - 2.0**-20


class Norm(NamedTuple):
    """The norm is `unit * size`, which may overflow. `scaled` has the tensors divided by `unit`."""

    unit: Any
    size: Any
    scaled: list[Any]

    @property
    def value(self) -> Any:
        return self.unit * self.size


def extremes_of(tensors: Sequence[Any]) -> tuple[Any, Any]:
    """The least and the greatest element, as float64. Both are 0 if there is none."""
    filled = [x for x in tensors if 0 not in x.shape] or [np.zeros(())]
    least = functools.reduce(np.minimum, (x.min().astype(np.float64) for x in filled))
    return least, functools.reduce(np.maximum, (x.max().astype(np.float64) for x in filled))


def as_float32(norm: Any) -> Any:
    """An estimate of the norms counts NaN as too large."""
    return np.where(np.isnan(norm), np.inf, norm).astype(np.float32)


def norm_of(tensors: Sequence[Any], order: float = 2) -> Norm:
    """If a tensor has NaN or infinity, so has `unit`."""
    wide = [x.astype(np.float64) for x in tensors]
    least, most = extremes_of(wide)
    largest = np.maximum(most, -least)
    # A power of two, so that dividing by it is exact, and a norm equal to the limit is not over it.
    unit = np.where(largest > 2.0**400, 2.0**600, np.where(largest < 2.0**-400, 2.0**-600, 1.0))
    unit = np.where(np.isfinite(largest), unit, largest)
    scaled = [x / unit for x in wide]
    if order == math.inf:
        return Norm(unit, largest / unit, scaled)
    if order == 1:
        return Norm(unit, sum((np.abs(x).sum() for x in scaled), np.float64(0)), scaled)
    return Norm(unit, np.sqrt(sum((x.ravel() @ x.ravel() for x in scaled), np.float64(0))), scaled)


def clipped(norm: Norm, limit: Any, step: Any = 1.0) -> list[Any]:
    """The tensors in float64 and in units of `step`, scaled down if their norm is over `limit`."""
    factor = np.where(norm.value > limit, limit / norm.size, norm.unit) / step
    return [x * factor for x in norm.scaled]


def clipped_steps(norm: Norm, limit: Any, step: Any) -> list[Any]:
    """As `clipped`, in whole steps, whose exact L2 norm is sure to be within the limit.

    Tensors with NaN or infinity give NaN.
    """
    # Toward zero: rounding to the nearest step could take the norm past the limit again.
    return [np.trunc(x) for x in clipped(norm, limit * _MARGIN, step)]
