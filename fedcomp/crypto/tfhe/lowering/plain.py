"""One element that some party knows in the clear, and the grid that it lies on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering.clear import Expr, constant
from fedcomp.crypto.tfhe.lowering.refusal import Refusal

# How far a float may be from a multiple of a step such as 0.1, in units of its last place.
OFF_STEP_ULPS = 16


@attrs.frozen
class Span:
    """One element's Range, in Python numbers. A step of zero means that none is known.

    Unless `finite`, the element may also be NaN or infinite.
    """

    low: float
    high: float
    step: float
    finite: bool = True

    @classmethod
    def of_dtype(cls, dtype: DType) -> Span:
        if dtype.kind == "f":
            return cls(float(np.finfo(dtype).min), float(np.finfo(dtype).max), 0)
        if dtype.kind == "b":
            return cls(0, 1, 1)
        return cls(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 1)

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def holds(self, low: float | Fraction, high: float | Fraction) -> bool:
        return self.low <= low and high <= self.high


def hull(spans: Sequence[Span], dtype: DType) -> Span:
    steps = {span.step for span in spans if span.reach} or {1}
    if dtype.kind != "f":
        step: float = math.gcd(*map(int, steps))
    else:
        step = min(steps) if len(steps) == 1 or all(map(is_power_of_two, steps)) else 0
    low, high = min(span.low for span in spans), max(span.high for span in spans)
    return Span(low, high, step, all(span.finite for span in spans))


@attrs.frozen(eq=False)
class Plain:
    """`expr` gives a NumPy scalar of `dtype`."""

    expr: Expr
    dtype: DType
    span: Span
    is_cohort: bool = False

    @property
    def is_constant(self) -> bool:
        return not self.expr.reads


def plain_constant(value: Any, dtype: DType) -> Plain:
    scalar = dtype.type(value)
    number = to_number(scalar)
    if dtype.kind != "f":
        return Plain(constant(scalar), dtype, Span(number, number, abs(number) or 1))
    if not math.isfinite(number):
        return Plain(constant(scalar), dtype, Span(-math.inf, math.inf, 0, finite=False))
    step = 1 / number.as_integer_ratio()[1]
    return Plain(constant(scalar), dtype, Span(number, number, step))


def to_number(scalar: Any) -> Any:
    return float(scalar) if scalar.dtype.kind == "f" else int(scalar)


def is_power_of_two(number: float | Fraction) -> bool:
    top, bottom = number.as_integer_ratio()
    return top.bit_count() == bottom.bit_count() == 1 and top > 0


def rounding(dtype: DType, reach: float) -> float:
    """At least a unit in the last place of any float up to `reach`."""
    floats = np.finfo(dtype)
    return float(floats.eps) * reach + float(floats.smallest_subnormal)


def simplest_fraction(number: float, dtype: DType) -> Fraction:
    """Reads float32(0.1) as a tenth, so that it shares a unit with other decimals."""
    exact = Fraction(number)
    near = exact.limit_denominator(1000)
    close = near and abs(near - exact) <= rounding(dtype, abs(number)) / 2
    return near if close and exact.numerator.bit_length() > 11 else exact


@attrs.frozen
class Grid:
    """Every value is within `error` of `k * scale`, for some k in `[low, high]`."""

    scale: Fraction
    low: int
    high: int
    error: float

    def positions(self, values: Any) -> Any:
        """Each value's k, still in the values' own dtype if that is an integer."""
        values = np.asarray(values)
        if values.dtype.kind == "f":
            return np.rint(values.astype(np.float64) / float(self.scale))
        return values if self.scale == 1 else values // values.dtype.type(int(self.scale))


def step_grid(span: Span, dtype: DType, max_steps: int) -> Grid | None:
    """The multiples of the span's own step, if it has one and they are not too many."""
    if dtype.kind != "f":
        usable = span.step <= min(span.reach, Span.of_dtype(dtype).high, 2**53)
        step = int(span.step) if usable else 1
        return Grid(Fraction(step), -(-int(span.low) // step), int(span.high) // step, 0.0)
    if not (span.step and span.high - span.low <= max_steps * span.step):
        return None
    if span.reach > 2**52 * span.step:
        return None
    low, high = round(span.low / span.step), round(span.high / span.step)
    if is_power_of_two(span.step):
        return Grid(Fraction(span.step), low, high, 0.0)
    scale = simplest_fraction(span.step, np.dtype(np.float64))
    return Grid(scale, low, high, (OFF_STEP_ULPS + 2) * rounding(dtype, span.reach))


def rounding_grid(span: Span, dtype: DType, bits: int) -> Grid:
    """About `2 ** bits` equal steps, for floats that have no usable step of their own."""
    if not span.reach < Span.of_dtype(dtype).high / 2:
        raise Refusal(f"a {dtype} that it reads has no finite bounds")
    wanted = max((span.high - span.low) / 2**bits, rounding(np.dtype(np.float64), span.reach))
    step = 2.0 ** math.ceil(math.log2(wanted))
    return Grid(Fraction(step), round(span.low / step), round(span.high / step), step / 2)
