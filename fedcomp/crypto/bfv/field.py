"""A tensor to be summed, and the grid of whole steps on which its values lie."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, TypeMismatchError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import Structural
from fedcomp.core.types import DType, TensorType, to_dtype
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


@attrs.frozen(eq=False, slots=False)
class Field(Structural):
    """One tensor of a sum. `label` names it in errors."""

    type: TensorType
    range: Range
    result_dtype: DType = attrs.field(converter=to_dtype)
    label: str = attrs.field(eq=False)

    def __attrs_post_init__(self) -> None:
        dtype = self.type.dtype
        if not self.range.fits(dtype, self.type.static_shape):
            raise TypeMismatchError(f"The range of {self.label} does not describe {self.type}.")
        if self.result_dtype.kind not in ("f" if dtype.kind == "f" else "biuf"):
            raise TypeMismatchError(f"A sum of {dtype} cannot be given as {self.result_dtype}.")

    @functools.cached_property
    def grid(self) -> Grid:
        if self.type.size == 0:
            return Grid(np.ones(()), np.zeros((), np.int64), 0, 0)
        return _float_grid(self.range) if self.type.dtype.kind == "f" else _integer_grid(self.range)

    def check(self, values: Array) -> None:
        if values.dtype != self.type.dtype or values.shape != self.type.shape:
            found = TensorType(values.dtype, values.shape)
            raise TypeMismatchError(f"{self.label} must be {self.type}, not {found}.")
        low, high = self.range.low, self.range.high
        if values.size and low.ndim == high.ndim == 0:
            inside = low <= values.min() and values.max() <= high  # NaN fails both.
        else:
            inside = np.all((values >= low) & (values <= high))
        if not inside:
            if not np.isfinite(values).all():
                raise BoundsError(f"{self.label} is NaN or infinite, so it cannot be encrypted.")
            raise BoundsError(f"{self.label} is outside its range, {self.range}. Widen its bounds.")

    def flat(self, part: Array) -> Array:
        """Lines up one of the grid's arrays with the flattened tensor, copying no scalar."""
        if part.size == 1:
            return np.broadcast_to(part.reshape(()), (self.type.size,))
        return np.broadcast_to(part, self.type.static_shape).reshape(-1)


def is_power_of_two(step: Array) -> Array:
    return np.asarray(np.frexp(step)[0] == 0.5)


def exponent_of(step: Array) -> Array:
    """Returns floor(log2(step))."""
    return np.asarray(np.frexp(step)[1] - 1)


def _integer_grid(whole: Range) -> Grid:
    dtype: Any = np.int64 if whole.dtype.kind == "i" else np.uint64
    step = np.where(whole.step < 2.0**63, whole.step, 1).astype(dtype)
    low, high, steps = np.atleast_1d(whole.low.astype(dtype), whole.high.astype(dtype), step)
    first, last = low // steps, high // steps
    span = int((last.view(np.uint64) - first.view(np.uint64)).max())
    return Grid(step, first, span, max(-int(first.min()), int(last.max())))


def _float_grid(whole: Range) -> Grid:
    info = np.finfo(whole.dtype)
    low, high = whole.low.astype(np.float64), whole.high.astype(np.float64)
    farthest = np.maximum(np.abs(low), np.abs(high))
    nearest = np.maximum(np.maximum(low, -high), 0.0)

    def spacing_at(size: Array) -> Array:
        exponent = exponent_of(np.maximum(size, float(info.smallest_normal)))
        return np.asarray(np.ldexp(1.0, exponent - info.nmant))

    with np.errstate(all="ignore"):
        step = whole.step
        # Too many steps to count by division: take the floats exactly as they are instead.
        if np.any(~is_power_of_two(step) & (farthest / step > _FLOAT64_COUNTS)) or np.any(
            farthest / step > _INT64_COUNTS
        ):
            step = np.where(is_power_of_two(step), step, spacing_at(step / 2))
        # Far from zero, floats are sparser than a fine step.
        step = np.where(is_power_of_two(step), np.maximum(step, spacing_at(nearest)), step)
        if np.any(farthest / step > _INT64_COUNTS):
            reach = 2 ** int(
                np.where(farthest > 0, exponent_of(farthest) + 1 - exponent_of(step), 0).max()
            )
            return Grid(step, None, 2 * reach, reach)
        first, last = (np.asarray(np.rint(end / step), np.int64) for end in (low, high))
    return Grid(step, first, int((last - first).max()), max(-int(first.min()), int(last.max())))
