"""A tensor to be summed: its values as whole numbers of steps, and summed steps as values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, ResultOverflowError, TypeMismatchError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import Structural
from fedcomp.core.types import DType, TensorType, to_dtype
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import wide
from fedcomp.crypto.encoding.grid import Grid, exponent_of, grid_of, is_power_of_two

MANTISSA_BITS = 53
_INT64 = np.dtype(np.int64)


@attrs.frozen(eq=False, slots=False)
class Field(Structural):
    """One tensor of a sum. `label` names it in errors.

    Approved plans hold its digest, which covers the name of this class and the order of its fields.
    """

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
        return grid_of(self.range)

    @functools.cached_property
    def is_counted_in_ones(self) -> bool:
        """Each value is its own number of steps."""
        return self.type.dtype.kind != "f" and bool((self.grid.step == 1).all())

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

    @property
    def largest_integer(self) -> int:
        """No number that `to_integers` gives is further from zero."""
        return self.grid.reach

    def to_integers(self, values: Array) -> list[int]:
        """Checks the values, and returns each as a whole number of steps, in row-major order.

        The numbers have signs, and none is farther from zero than `grid.reach`.
        """
        values = np.asarray(values)
        self.check(values)
        values, step = values.reshape(-1), self.flat(self.grid.step)
        with np.errstate(over="ignore", under="ignore"):
            if self.grid.first is not None:
                return list(count_steps(self, values, step).tolist())
            mantissas, shifts = count_wide_steps(self, values, step)
        return list(map(operator.lshift, mantissas.tolist(), shifts.tolist()))

    def from_integers(self, totals: Iterable[int]) -> Array:
        """Turns sums of what `to_integers` gave into a tensor of `result_dtype`, rounding once."""
        counts = [operator.index(total) for total in totals]
        if len(counts) != self.type.size:
            raise TypeMismatchError(
                f"The sum of {self.label} takes {self.type.size:,} totals, not {len(counts):,}."
            )
        steps = self.flat(self.grid.step).tolist()
        if self.result_dtype.kind == "f":
            with np.errstate(over="ignore", under="ignore"):
                rounded = wide.round_to(wide.products_of(counts, steps), self.result_dtype)
                result = rounded.astype(self.result_dtype)
            if not np.isfinite(result).all():
                raise overflow_error(self)
        else:
            sums, limits = list(map(operator.mul, counts, steps)), Range.of_dtype(self.result_dtype)
            if min(sums, default=0) < int(limits.low) or max(sums, default=0) > int(limits.high):
                raise overflow_error(self)
            result = np.array(sums, self.result_dtype)
        return result.reshape(self.type.static_shape)


def count_steps(field: Field, values: Array, step: Array, dtype: DType = _INT64) -> Array:
    """Returns each value's number of steps, for a grid on which that fits 64 bits.

    Floats' counts are given as `dtype`.
    """
    if field.is_counted_in_ones:
        return values.astype(step.dtype)
    if values.dtype.kind != "f":
        counts, remainders = np.divmod(values.astype(step.dtype), step)
        if remainders.any():
            raise _off_step_error(field)
        return np.asarray(counts)
    values = values.astype(step.dtype, copy=False)
    counts = values / step
    np.rint(counts, out=counts)
    missed = counts * step != values
    if missed.any() and is_power_of_two(np.broadcast_to(step, missed.shape)[missed]).any():
        raise _off_step_error(field)
    return np.asarray(counts.astype(dtype))


def count_wide_steps(field: Field, values: Array, step: Array) -> tuple[Array, Array]:
    """Returns each float's number of steps as `mantissa * 2**shift`. Steps are powers of two."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    mantissas = np.ldexp(fractions, MANTISSA_BITS).astype(np.int64)
    shifts = np.where(mantissas == 0, 0, exponents - MANTISSA_BITS - exponent_of(step))
    spare = np.clip(-shifts, 0, MANTISSA_BITS + 1)
    kept = mantissas >> spare
    if np.any(kept << spare != mantissas):
        raise _off_step_error(field)
    return kept, np.maximum(shifts, 0).astype(np.intp)


def scale_steps(field: Field, counts: wide.Scaled, step: Array) -> Array:
    """Returns `counts * step`, in a dtype whose cast to the result's is the only rounding left."""
    negative, magnitude, exponent = counts
    if field.result_dtype.kind == "f":
        step = step.astype(np.float64)
        scaled = wide.Scaled(negative, magnitude, exponent + exponent_of(step))
        rounded, exact = wide.round_to(scaled, field.result_dtype), is_power_of_two(step)
        if exact.all():
            return rounded
        nearest = wide.round_to(counts, np.dtype(np.float64))
        return np.where(exact, rounded, nearest * step)
    limits, step = Range.of_dtype(field.result_dtype), step.astype(np.uint64)
    most = np.where(negative, np.uint64(-int(limits.low)), np.uint64(int(limits.high)))
    if exponent.any() or np.any(magnitude > most // step):
        raise overflow_error(field)
    magnitude = magnitude * step
    return np.where(negative, -magnitude, magnitude).astype(field.result_dtype)


def _off_step_error(field: Field) -> BoundsError:
    return BoundsError(
        f"{field.label} lies between the steps of its range, {field.range}. "
        "Round it with fc.bounded."
    )


def overflow_error(field: Field) -> ResultOverflowError:
    return ResultOverflowError(
        f"The sum of {field.label} does not fit {field.result_dtype}. Sum it in a wider dtype."
    )
