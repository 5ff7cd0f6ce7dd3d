"""The grid of whole steps on which a range's values lie."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.core.values import Array

_FLOAT64_COUNTS = 2.0**52  # Up to here, dividing by any step finds the right multiple.
_INT64_COUNTS = 2**61


@attrs.frozen(eq=False)
class Grid:
    """Each value is `k * step` for a whole k, with `|k| <= reach` and `0 <= k - first <= span`.

    Arrays broadcast to the tensor's shape. `first` is None where k can outgrow 64 bits.
    """

    step: Array
    first: Array | None
    span: int
    reach: int

    def least_radix(self, capacity: int) -> int | None:
        """The least base in which `capacity` digits `k - first` add up with no carry.

        None if the values are too wide to be digits.
        """
        return None if self.first is None else max(2, capacity * self.span + 1)

    def least_product(self, capacity: int) -> int:
        """The least product of moduli whose residues give back a sum of `capacity` values."""
        # One bit for the sign, and one that `wide.from_residues` needs to spare.
        return max(2, 4 * capacity * self.reach + 1)


def grid_of(bounds: Range) -> Grid:
    return _shared_grid(bounds) if bounds.is_uniform else _new_grid(bounds)


@functools.lru_cache(maxsize=64)
def _shared_grid(bounds: Range) -> Grid:
    """A model's many tensors often have one range."""
    return _new_grid(bounds)


def _new_grid(bounds: Range) -> Grid:
    return _float_grid(bounds) if bounds.dtype.kind == "f" else _integer_grid(bounds)


def is_power_of_two(step: Array) -> Array:
    return np.asarray(np.frexp(step)[0] == 0.5)


def exponent_of(step: Array) -> Array:
    """Returns floor(log2(step))."""
    return np.asarray(np.frexp(step)[1] - 1)


def _integer_grid(bounds: Range) -> Grid:
    dtype: Any = np.int64 if bounds.dtype.kind == "i" else np.uint64
    step = np.where(bounds.step < 2.0**63, bounds.step, 1).astype(dtype)
    low, high, steps = np.atleast_1d(bounds.low.astype(dtype), bounds.high.astype(dtype), step)
    first, last = low // steps, high // steps
    span = int((last.view(np.uint64) - first.view(np.uint64)).max())
    return Grid(step, first, span, max(-int(first.min()), int(last.max())))


def _float_grid(bounds: Range) -> Grid:
    info = np.finfo(bounds.dtype)
    low, high = bounds.low.astype(np.float64), bounds.high.astype(np.float64)
    farthest = np.maximum(np.abs(low), np.abs(high))
    nearest = np.maximum(np.maximum(low, -high), 0.0)

    def spacing_at(size: Array) -> Array:
        exponent = exponent_of(np.maximum(size, float(info.smallest_normal)))
        return np.asarray(np.ldexp(1.0, exponent - info.nmant))

    with np.errstate(all="ignore"):
        step = bounds.step
        # Too many steps to count by division: take the floats exactly as they are instead.
        if np.any(~is_power_of_two(step) & (farthest / step > _FLOAT64_COUNTS)) or np.any(
            farthest / step > _INT64_COUNTS
        ):
            step = np.where(is_power_of_two(step), step, spacing_at(step / 2))
        # Far from zero, floats are sparser than a fine step.
        step = np.where(is_power_of_two(step), np.maximum(step, spacing_at(nearest)), step)
        if (step == step.flat[0]).all():  # Arrays of ends have spread it out, and noise needs one.
            step = np.asarray(step.flat[0])
        if np.any(farthest / step > _INT64_COUNTS):
            reach = 2 ** int(
                np.where(farthest > 0, exponent_of(farthest) + 1 - exponent_of(step), 0).max()
            )
            return Grid(step, None, 2 * reach, reach)
        first, last = (np.asarray(np.rint(end / step), np.int64) for end in (low, high))
    return Grid(step, first, int((last - first).max()), max(-int(first.min()), int(last.max())))
