"""What the analysis knows about one tensor: more than a `Range`, to which it converts.

Each array here is a "part". It broadcasts to the tensor, so that equal bounds are stored once,
and it has at least one axis, because NumPy would turn a 0-d array of Python ints into int64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.core.types import DType
from fedcomp.core.values import Array

NON_FINITE = frozenset({"-inf", "inf", "nan"})
# The grain and step of an element that can only be zero, which is a multiple of everything.
_ANY_GRAIN = 2.0**1023
# How many roundings may part an element from a multiple before "a few ulps" stops being true.
_MAX_DRIFT = 6


def _compact(part: Any, dtype: Any) -> Array:
    array: Array = np.atleast_1d(np.asarray(part, dtype))
    if array.size > 1 and np.all(array == array.flat[0]):
        array = array.flat[:1]
    if array.size == 1:
        array = array.reshape(1)
    return array


def exact(part: Any) -> Array:
    """Converts to Python ints, which do not overflow."""
    array: Array = np.atleast_1d(part)
    if array.dtype.kind == "f":
        return np.frompyfunc(int, 1, 1)(array)  # type: ignore[no-any-return]
    return (array.astype(np.uint8) if array.dtype.kind == "b" else array).astype(object)


def limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def least(*parts: Any) -> Any:
    return functools.reduce(np.minimum, parts)


def most(*parts: Any) -> Any:
    return functools.reduce(np.maximum, parts)


def is_power_of_two(part: Array) -> Any:
    return np.frexp(part)[0] == 0.5


def _to_range(low: Array, high: Array, step: Array) -> Range:
    def trimmed(part: Array) -> Array:
        ones = next((axis for axis, size in enumerate(part.shape) if size != 1), part.ndim)
        return part.reshape(part.shape[ones:])

    return Range(trimmed(low), trimmed(high), trimmed(_compact(step, np.float64)))


@attrs.frozen(eq=False)
class Integers:
    """Integers or bools in `[low, high]` that are multiples of `step`; of 0, if only 0 is."""

    dtype: DType
    low: Array
    high: Array
    step: Array

    @classmethod
    def of(cls, dtype: DType, low: Any, high: Any, step: Any = 1) -> Integers:
        """Takes the bounds of a true result, which the dtype may wrap around."""
        low, high, step = (_compact(part, object) for part in (low, high, step))
        smallest, largest = (np.array([end], object) for end in limits(dtype))
        wraps = (low < smallest) | (high > largest)
        if wraps.any():
            low, high = np.where(wraps, smallest, low), np.where(wraps, largest, high)
            step = np.where(wraps, np.gcd(step, largest - smallest + 1), step)
        elif (known := low == high).any():
            step = np.where(known, abs(low), step)
        return cls(dtype, *(_compact(part, object) for part in (low, high, step)))

    @property
    def reach(self) -> Any:
        return most(abs(self.low), abs(self.high))

    def parts(self) -> tuple[Array, ...]:
        return self.low, self.high, self.step

    def combine(self, function: Callable[..., Any], *others: Integers) -> Integers:
        """Rearranges elements: `function` gets the same part of each domain."""
        groups = zip(self.parts(), *(other.parts() for other in others), strict=True)
        return Integers(self.dtype, *(_compact(function(*group), object) for group in groups))

    def join(self, other: Integers) -> Integers:
        low, high = least(self.low, other.low), most(self.high, other.high)
        return Integers.of(self.dtype, low, high, np.gcd(self.step, other.step))

    def merge(self, axes: tuple[int, ...] | None = None) -> Integers:
        """Joins along axes that are counted from the end, and keeps them with size 1."""
        ufuncs: list[np.ufunc] = [np.minimum, np.maximum, np.gcd]
        return Integers.of(self.dtype, *map(fold, ufuncs, self.parts(), [axes] * 3))

    def to_range(self) -> Range:
        # Of a step that float64 cannot hold, its power of two remains.
        step = np.where(self.step > 2**53, self.step & -self.step, most(self.step, 1))
        return _to_range(self.low.astype(self.dtype), self.high.astype(self.dtype), step)


@attrs.frozen(eq=False)
class Floats:
    """Floats that are among `specials`, or else in `[low, high]`.

    A finite one is exactly a multiple of the power of two `grain`. It is also a multiple of
    `step`, but only up to the relative error of `drift` roundings, which a sum does not keep.
    """

    dtype: DType
    low: Array
    high: Array
    grain: Array
    step: Array
    specials: frozenset[str]
    drift: int

    @classmethod
    def of(
        cls,
        dtype: DType,
        low: Any,
        high: Any,
        specials: frozenset[str],
        grain: Any = 0.0,
        step: Any = 0.0,
        drift: int = 0,
    ) -> Floats:
        """Adds what the dtype's precision implies. A grain or step of 0 means none is known."""
        info = np.finfo(dtype)
        low, high = (_compact(np.clip(end, info.min, info.max), dtype) for end in (low, high))
        grain, step = (_compact(part, np.float64) for part in (grain, step))
        # Among subnormals, rounding errors are not relative.
        holds = (step >= float(info.tiny)) & (step < _ANY_GRAIN) & (drift <= _MAX_DRIFT)
        step = np.where(holds, step, 0.0)
        nearest = most(np.maximum(low, -high).astype(np.float64), 0.9 * step, float(info.tiny))
        spacing = np.ldexp(1.0, np.frexp(nearest)[1] - 1 - info.nmant)
        grain = least(most(grain, spacing), _ANY_GRAIN)
        if (zero := (low == 0) & (high == 0)).any():
            grain = np.where(zero, _ANY_GRAIN, grain)
        inexact = (step > grain) & ~is_power_of_two(step)
        grain, step = (_compact(part, float) for part in (grain, np.where(inexact, step, grain)))
        return cls(dtype, low, high, grain, step, specials, drift if inexact.any() else 0)

    @property
    def reach(self) -> Any:
        return most(abs(self.low), abs(self.high)).astype(np.float64)

    def parts(self) -> tuple[Array, ...]:
        return self.low, self.high, self.grain, self.step

    def combine(self, function: Callable[..., Any], *others: Floats) -> Floats:
        """Rearranges elements: `function` gets the same part of each domain."""
        groups = zip(self.parts(), *(other.parts() for other in others), strict=True)
        low, high, grain, step = (_compact(function(*group), group[0].dtype) for group in groups)
        specials = self.specials.union(*(other.specials for other in others))
        drift = max(each.drift for each in (self, *others))
        return Floats(self.dtype, low, high, grain, step, specials, drift)

    def join(self, other: Floats) -> Floats:
        step = least(self.step, other.step)
        misfit = self._misfit(most(self.step, other.step), step)
        return Floats.of(
            self.dtype,
            least(self.low, other.low),
            most(self.high, other.high),
            self.specials | other.specials,
            least(self.grain, other.grain),
            *self._joined_step(step, misfit, max(self.drift, other.drift)),
        )

    def merge(self, axes: tuple[int, ...] | None = None) -> Floats:
        """Joins along axes that are counted from the end, and keeps them with size 1."""
        ufuncs: list[np.ufunc] = [np.minimum, np.maximum, np.minimum, np.minimum]
        low, high, grain, step = map(fold, ufuncs, self.parts(), [axes] * 4)
        misfit = fold(np.maximum, self._misfit(self.step, step), axes)
        joined = self._joined_step(step, misfit, self.drift)
        return Floats.of(self.dtype, low, high, self.specials, grain, *joined)

    def _misfit(self, coarse: Array, fine: Array) -> Any:
        """How far `coarse` is from a multiple of `fine`, in the dtype's epsilons."""
        ratio = np.where(coarse == _ANY_GRAIN, 1.0, coarse / fine)
        return abs(ratio - np.rint(ratio)) / ratio / float(np.finfo(self.dtype).eps)

    @staticmethod
    def _joined_step(step: Array, misfit: Array, drift: int) -> tuple[Array, int]:
        fits = misfit <= 1
        return np.where(fits, step, 0.0), drift + bool(np.any(fits & (misfit > 0)))

    def to_range(self) -> Range:
        low, high = self.low + 0, self.high + 0  # -0.0 would have another digest than 0.0.
        return _to_range(low, high, np.where(self.step == _ANY_GRAIN, 1.0, self.step))


Domain: TypeAlias = Any  # Integers or Floats; operands of one op are mostly of the same one.


def fold(ufunc: np.ufunc, part: Array, axes: tuple[int, ...] | None) -> Array:
    for axis in range(-part.ndim, 0) if axes is None else axes:
        if -axis <= part.ndim and part.shape[axis] > 1:
            part = ufunc.reduce(part, axis, keepdims=True)
    return part


def from_range(given: Range, finite: bool) -> Domain:
    if given.dtype.kind != "f":
        return Integers.of(given.dtype, exact(given.low), exact(given.high), exact(given.step))
    grain = np.where(is_power_of_two(given.step), given.step, 0.0)
    specials = frozenset() if finite else NON_FINITE
    return Floats.of(given.dtype, given.low, given.high, specials, grain, given.step, drift=1)


def whole(dtype: DType) -> Domain:
    return from_range(Range.of_dtype(dtype), finite=False)


def constant(value: Array) -> Domain:
    value = _compact(value, value.dtype)
    if value.dtype.kind != "f":
        return Integers.of(value.dtype, exact(value), exact(value))
    finite = np.isfinite(value)
    point = np.where(finite, value, value[finite][:1] if finite.any() else np.zeros(1, value.dtype))
    fraction, exponent = np.frexp(point.astype(np.float64))
    digits = np.ldexp(fraction, 53).astype(np.int64)
    grain = np.ldexp((digits & -digits).astype(np.float64), exponent - 53)
    return Floats.of(value.dtype, point, point, specials_in(value), grain, abs(point))


def specials_in(values: Array) -> frozenset[str]:
    if np.isfinite(values).all():
        return frozenset()
    found = {"-inf": values == -math.inf, "inf": values == math.inf, "nan": np.isnan(values)}
    return frozenset(name for name, where in found.items() if where.any())
