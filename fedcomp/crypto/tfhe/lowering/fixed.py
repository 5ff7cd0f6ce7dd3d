"""Fixed-point numbers: the form in which encrypted values are added and multiplied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError
from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering import gadgets
from fedcomp.crypto.tfhe.lowering.clear import CLIENT, call
from fedcomp.crypto.tfhe.lowering.integers import (
    Integer,
    at_client,
    at_server,
    common_divisor,
    linear,
    literal,
    twos,
)
from fedcomp.crypto.tfhe.lowering.plain import (
    Grid,
    Plain,
    Span,
    is_power_of_two,
    rounding,
    rounding_grid,
    simplest_fraction,
    step_grid,
    to_number,
)
from fedcomp.crypto.tfhe.lowering.refusal import Refusal

# A float with no step is rounded to this many bits of its range.
ROUNDED_BITS = 12
MAX_FLOAT_STEPS = 1 << 24
_MAX_WRAPPED_BITS = 16

APPROXIMATE_DECISION = (
    "it decides on a value that is only approximate under encryption, so it could decide "
    "otherwise than NumPy. Floats stay exact when their steps are powers of two, such as 0.125"
)


@attrs.frozen(eq=False)
class Fixed:
    """What NumPy would compute is within `error` of `number * scale`. The scale is positive."""

    number: Integer
    scale: Fraction = Fraction(1)
    error: float = 0.0

    @property
    def low(self) -> Fraction:
        return self.number.low * self.scale

    @property
    def high(self) -> Fraction:
        return self.number.high * self.scale

    @property
    def reach(self) -> float:
        reach = self.number.reach * self.scale
        return (float(reach) if reach < 2**1023 else math.inf) + self.error

    def __neg__(self) -> Fixed:
        return Fixed(self.number * -1, self.scale, self.error)

    def within(self, low: Fraction, high: Fraction, error: float) -> Fixed:
        """For a caller who has proved where `number * scale` lies, and a better error."""
        number = self.number.within(math.floor(low / self.scale), math.ceil(high / self.scale))
        return Fixed(number, self.scale, error)

    def whole(self) -> Integer:
        """The value of an integer or a bool."""
        return self.number if self.scale == 1 else linear([(self.scale, self.number)])


def of_number(value: int | Fraction, error: float = 0.0) -> Fixed:
    return Fixed(literal((value > 0) - (value < 0)), abs(Fraction(value)) or Fraction(1), error)


def of_plain(plain: Plain) -> Fixed:
    dtype = plain.dtype
    if plain.is_constant:
        value = to_number(plain.expr.value)
        if not math.isfinite(value):
            raise Refusal("it reads a constant that is NaN or infinite")
        near = simplest_fraction(value, dtype) if dtype.kind == "f" else value
        return of_number(near, float(abs(near - Fraction(value))))
    grid = step_grid(plain.span, dtype, MAX_FLOAT_STEPS)
    grid = grid or rounding_grid(plain.span, dtype, ROUNDED_BITS)
    return Fixed(position_on(grid, plain), grid.scale, grid.error)


def position_on(grid: Grid, plain: Plain) -> Integer:
    def position(value: Any) -> int:
        check_finite(value)
        k = int(grid.positions(value))
        if not grid.low <= k <= grid.high:
            raise BoundsError("A value worked out for the circuit is outside its bounds.")
        return k

    if grid.low == grid.high:
        return literal(grid.low)
    make = at_client if plain.expr.reads & CLIENT else at_server
    return make(call(position, plain.expr), grid.low, grid.high)


def check_finite(values: Any) -> Any:
    if not np.isfinite(values).all():
        raise BoundsError("A value worked out for the circuit is NaN or infinite.")
    return values


def add(parts: Sequence[Fixed], dtype: DType) -> Fixed:
    """The sum over the reals, before `dtype` rounds or wraps it."""
    error = sum(part.error for part in parts)
    parts = [part for part in parts if part.number.reach]
    if not parts:
        return of_number(0, error)
    unit = common_divisor(part.scale for part in parts)
    spread = sum((part.number.size - 1) * part.scale for part in parts)
    if dtype.kind == "f" and spread > MAX_FLOAT_STEPS * unit:
        unit = _coarser_unit(parts, unit, spread / 2 ** (ROUNDED_BITS + 2))
        error += float(_misfit(parts, unit))
    return Fixed(linear((round(part.scale / unit), part.number) for part in parts), unit, error)


def _coarser_unit(parts: Sequence[Fixed], finest: Fraction, tolerance: Fraction) -> Fraction:
    unit = max(parts, key=lambda part: part.number.size).scale
    while unit > finest and _misfit(parts, unit) > tolerance:
        unit /= 2
    return max(unit, finest)


def _misfit(parts: Sequence[Fixed], unit: Fraction) -> Fraction:
    misses = (abs(p.scale - round(p.scale / unit) * unit) * p.number.reach for p in parts)
    return sum(misses, Fraction(0))


def multiply(a: Fixed, b: Fixed) -> Fixed:
    error = (a.error and a.error * b.reach) + (b.error and b.error * a.reach)
    return Fixed(gadgets.multiply(a.number, b.number), a.scale * b.scale, error)


def maximum(a: Fixed, b: Fixed, dtype: DType) -> Fixed:
    if a.low >= b.high or b.low >= a.high:
        return attrs.evolve(a if a.low >= b.high else b, error=max(a.error, b.error))
    gap = add([a, -b], dtype)
    result = add([b, attrs.evolve(gap, number=gadgets.positive_part(gap.number))], dtype)
    return _as_choice(result, a, b, max(a.low, b.low))


def select(flag: Integer, a: Fixed, b: Fixed, dtype: DType) -> Fixed:
    """`a` where the flag is 1, and `b` where it is 0."""
    gap = add([a, -b], dtype)
    result = add([b, attrs.evolve(gap, number=gadgets.multiply(flag, gap.number))], dtype)
    return _as_choice(result, a, b, min(a.low, b.low))


def _as_choice(result: Fixed, a: Fixed, b: Fixed, low: Fraction) -> Fixed:
    """The result is `a` or `b`, but for any coarser unit that the two sums took."""
    drift = max(0.0, result.error * (1 + 1e-9) - a.error - 2 * b.error)
    slack = Fraction(drift)
    return result.within(low - slack, max(a.high, b.high) + slack, max(a.error, b.error) + drift)


def exact(x: Fixed) -> Fixed:
    if x.error:
        raise Refusal(APPROXIMATE_DECISION)
    return x


def round_to(x: Fixed, unit: Fraction, mode: str) -> Fixed:
    """Rounds to a multiple of `unit`, as the NumPy function named `mode` does to a whole one."""
    if (exact(x).scale / unit).denominator == 1:
        return x
    if mode == "ceil":
        return -round_to(-x, unit, "floor")
    ratio = x.scale / unit
    if ratio.denominator.bit_count() != 1:
        raise Refusal("a wide encrypted value can be divided only by a power of two")
    number, base = x.number * ratio.numerator, ratio.denominator
    bits = base.bit_length() - 1
    if mode == "trunc":
        number += (literal(1) - gadgets.at_least(number, literal(0))) * (base - 1)
    digit, rest = gadgets.split(number, bits)
    if mode == "rint":
        odd, _ = gadgets.split(rest, 1)
        rest += gadgets.at_least(digit + odd, literal(base // 2 + 1))
    return Fixed(rest, unit)


def bitwise_and(a: Integer, b: Integer) -> Integer:
    if max(a.reach, b.reach) >= 2**62:
        raise Refusal("its operands are too wide")
    if a.size * b.size <= gadgets.BOOTSTRAP_SIZE:
        pair = (a - a.low) * b.size + (b - b.low)
        return gadgets.tabulate(pair, lambda k: (k // b.size + a.low) & (k % b.size + b.low))
    (a_digit, a_rest), (b_digit, b_rest) = gadgets.split(a, 2), gadgets.split(b, 2)
    return bitwise_and(a_digit, b_digit) + bitwise_and(a_rest, b_rest) * 4


def is_representable(unit: Fraction, reach: float, dtype: DType) -> bool:
    """Tells whether every multiple of `unit` up to `reach` is a float of `dtype`."""
    floats = np.finfo(dtype)
    if not is_power_of_two(unit.denominator) or twos(unit) < floats.minexp - floats.nmant:
        return False
    return Fraction(reach) <= Fraction(2) ** (twos(unit) + floats.nmant + 1)


def settle(
    x: Fixed, dtype: DType, *, may_wrap: bool = True, addends: Sequence[Fixed] = ()
) -> Fixed:
    """Does to a real result what `dtype` does. NumPy adds `addends` up in an order of its own."""
    whole = Span.of_dtype(dtype)
    if dtype.kind != "f":
        if whole.holds(x.low, x.high):
            return x
        bits = 8 * dtype.itemsize
        if not may_wrap or bits > _MAX_WRAPPED_BITS:
            raise Refusal(f"its result may overflow {dtype}")
        return Fixed(gadgets.split(x.whole() - int(whole.low), bits)[0] + int(whole.low))
    reach = max(x.reach, sum(part.reach for part in addends))
    roundings = max(1, len(addends))
    if not reach <= whole.high or roundings * rounding(dtype, 1) > 1:
        raise Refusal(f"its result may overflow {dtype}")
    if not x.error and is_representable(x.scale, reach, dtype):
        return x
    return Fixed(x.number, x.scale, x.error + roundings * rounding(dtype, reach))
