"""A value's declared range and resolution."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, InvalidValueError, TypeMismatchError
from fedcomp.core.ranges import Range, broadcasts_to, counting_dtype
from fedcomp.core.structural import Structural, frozen_array
from fedcomp.core.types import DType, TensorType, Type
from fedcomp.core.values import Array

# Beyond this, float64 cannot count steps one by one.
_MAX_STEPS_FROM_ZERO = 2.0**52
_WIDEN = "Widen the bounds, or pass clip=True to clip it."
_CHUNK = 2**16  # Rounding so many at a time keeps the temporaries in the processor's cache.


def _to_numbers(value: Any) -> Array:
    """Integers stay exact; equal numbers get equal digests whichever way they were written."""
    array = np.asarray(value)
    if array.dtype == object and all(type(item) is int for item in array.flat):
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InvalidValueError("Bounds takes finite numbers, or arrays of them.")
    if array.dtype.kind != "f" and array.size and np.abs(array.astype(np.float64)).max() >= 2**53:
        return frozen_array(array)
    return frozen_array(array.astype(np.float64) + 0.0)


def _to_step(value: Any) -> Array | None:
    return None if value is None else frozen_array(_to_numbers(value), np.float64)


@attrs.frozen(eq=False, slots=False, repr=False)
class Bounds(Structural):
    """The range `[low, high]` and the resolution `step` of a value, as scalars or arrays.

    A value is rounded to the nearest multiple of `step`, ties to even. With no step, integers
    have step 1 and floats are not rounded. Outside the range is an error, unless `clip`.
    """

    low: Array = attrs.field(converter=_to_numbers)
    high: Array = attrs.field(converter=_to_numbers)
    step: Array | None = attrs.field(default=None, converter=_to_step, kw_only=True)
    clip: bool = attrs.field(default=False, converter=bool, kw_only=True)

    def __attrs_post_init__(self) -> None:
        try:
            np.broadcast_shapes(*(part.shape for part in self._parts()))
        except ValueError:
            raise InvalidValueError("The low, high and step of Bounds differ in shape.") from None
        if np.any(self.low > self.high):
            raise InvalidValueError(f"{self} has a low above its high.")
        if self.step is None:
            return
        if np.any(self.step <= 0):
            raise InvalidValueError(f"{self} needs a positive step.")
        reach = np.maximum(np.abs(self.low.astype(float)), np.abs(self.high.astype(float)))
        if np.any((reach / _MAX_STEPS_FROM_ZERO > self.step) & (self.step != 1)):
            raise InvalidValueError(
                f"{self} reaches more than 2**52 steps from zero. Use a larger step, or none."
            )

    def _parts(self) -> list[Array]:
        return [self.low, self.high] if self.step is None else [self.low, self.high, self.step]

    def check_type(self, spec: Type) -> None:
        """Raises unless these bounds can describe a tensor of type `spec`."""
        if not isinstance(spec, TensorType) or spec.dtype.kind not in "biuf":
            raise TypeMismatchError(f"Bounds apply to tensors of real numbers, not to {spec}.")
        fitting = (broadcasts_to(part.shape, spec.shape or ()) for part in self._parts())
        if not (self.is_uniform or all(fitting)):
            raise TypeMismatchError(f"The arrays in {self} do not match the shape of {spec}.")
        if spec.dtype.kind != "f" and self.step is not None and np.any(self.step % 1):
            raise TypeMismatchError(f"{spec} holds integers, so {self} needs a whole step.")
        if spec.dtype.kind != "f" and self.step is not None and np.any(self.step != 1):
            reach = max(np.abs(end.astype(float)).max(initial=0) for end in self._ends(spec.dtype))
            if reach > _MAX_STEPS_FROM_ZERO:
                raise TypeMismatchError(f"Beyond 2**52, integers can only have step 1: {self}.")
        self.range_for(spec.dtype)

    def range_for(self, dtype: DType) -> Range:
        """Returns the range of what `apply` gives."""
        if dtype not in self._ranges:
            low, high = self._ends(dtype)
            finest = Range.of_dtype(dtype).step
            step = finest if self.step is None else np.maximum(self.step, finest)
            self._ranges[dtype] = Range(self._round(low), self._round(high), step)
        return self._ranges[dtype]

    @functools.cached_property
    def _ranges(self) -> dict[DType, Range]:
        """One Bounds often covers thousands of tensors."""
        return {}

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Tells whether the bounds are scalars, and so the same for every element."""
        return all(part.ndim == 0 for part in self._parts())

    def apply(self, values: Array, what: str = "A value", advice: str = _WIDEN) -> Array:
        """Checks, clips and rounds. Applying the same bounds again changes nothing."""
        return self.limit(values, what, advice).rounded()

    def limit(self, values: Array, what: str = "A value", advice: str = _WIDEN) -> Unrounded:
        """Checks and clips."""
        low, high = self._ends(values.dtype)
        if values.size and low.ndim == high.ndim == 0:
            inside = bool(low <= values.min() and values.max() <= high)
        else:
            inside = bool(np.all((values >= low) & (values <= high)))
        if not inside:
            if not np.isfinite(values).all():
                raise BoundsError(f"{what} is NaN or infinite, which no bounds allow.")
            # An end that is off the step can round to just outside the range.
            rounded_end = (values == self._round(low)) | (values == self._round(high))
            if not (self.clip or np.all((values >= low) & (values <= high) | rounded_end)):
                raise BoundsError(f"{what} is outside {self}. {advice}")
            values = np.asarray(np.minimum(np.maximum(values, low), high))
        return Unrounded(values, self)

    def _ends(self, dtype: DType) -> tuple[Array, Array]:
        if dtype not in self._known_ends:
            self._known_ends[dtype] = self._find_ends(dtype)
        return self._known_ends[dtype]

    @functools.cached_property
    def _known_ends(self) -> dict[DType, tuple[Array, Array]]:
        return {}

    def _find_ends(self, dtype: DType) -> tuple[Array, Array]:
        """The ends in `dtype`, so that float32(0.1) counts as within a high of 0.1."""
        whole = Range.of_dtype(dtype)
        if dtype.kind == "f":
            low, high = self.low.astype(np.float64), self.high.astype(np.float64)
            least, most = float(whole.low), float(whole.high)
        else:
            low, high = -(-self.low.astype(object) // 1), self.high.astype(object) // 1
            low, high = (np.vectorize(int, otypes=[object])(end) for end in (low, high))
            least, most = int(whole.low), int(whole.high)
        if np.any(low > most) or np.any(high < least) or np.any(low > high):
            raise TypeMismatchError(f"No {dtype} lies within {self}.")
        return (
            np.asarray(np.where(low < least, np.array(least, low.dtype), low), dtype),
            np.asarray(np.where(high > most, np.array(most, high.dtype), high), dtype),
        )

    def _round(self, values: Array) -> Array:
        if self.step is None or (values.dtype.kind != "f" and np.all(self.step == 1)):
            return values
        step = self.step.astype(counting_dtype(values.dtype, self.step), copy=False)
        if step.ndim == 0 and values.size > _CHUNK and values.flags.c_contiguous:
            # In chunks, which stay in the processor's cache from the first step to the last.
            rounded, flat = np.empty(values.size, values.dtype), values.reshape(-1)
            for start in range(0, flat.size, _CHUNK):
                chunk = slice(start, start + _CHUNK)
                if step.dtype == values.dtype:
                    _nearest_multiples(flat[chunk], step, rounded[chunk])
                else:
                    rounded[chunk] = self._fitted(_nearest_multiples(flat[chunk], step), flat.dtype)
            return self._fitted(rounded, values.dtype).reshape(values.shape)
        return self._fitted(_nearest_multiples(values, step), values.dtype)

    def _fitted(self, multiples: Array, dtype: DType) -> Array:
        whole = Range.of_dtype(dtype)
        if multiples.size and (
            multiples.min() < float(whole.low) or multiples.max() > float(whole.high)
        ):
            raise TypeMismatchError(f"Rounding to the step of {self} overflows {dtype}.")
        return multiples.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        def show(part: Array) -> str:
            if part.ndim:
                return np.array2string(part, threshold=6, separator=", ").replace("\n", "")
            return repr(part.item()).removesuffix(".0")

        step = "" if self.step is None else f", step={show(self.step)}"
        return f"Bounds({show(self.low)}, {show(self.high)}{step}{', clip=True' * self.clip})"


@attrs.frozen(eq=False, repr=False)
class Unrounded:
    """Values within their bounds. An upload rounds them as it encodes, which saves a copy."""

    values: Array
    bounds: Bounds

    def rounded(self) -> Array:
        return self.bounds._round(self.values) if self.values.size else self.values


def _nearest_multiples(values: Array, step: Array, out: Array | None = None) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        multiples = np.asarray(np.divide(values, step, out=out, dtype=step.dtype))
        np.rint(multiples, out=multiples)
        multiples *= step
    multiples += 0.0  # Turns -0.0 into 0.0, which is all that an encrypted zero can be.
    return multiples
