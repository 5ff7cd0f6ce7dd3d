"""Elementwise operations on fixed-point numbers, for operands too wide for a table."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import attrs

from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering import fixed, gadgets
from fedcomp.crypto.tfhe.lowering.compose import Scalar
from fedcomp.crypto.tfhe.lowering.fixed import Fixed
from fedcomp.crypto.tfhe.lowering.integers import literal
from fedcomp.crypto.tfhe.lowering.plain import Span, is_power_of_two, plain_constant
from fedcomp.crypto.tfhe.lowering.refusal import Refusal

NO_RULE = (
    "it needs a table, and its encrypted operands have more than "
    f"{gadgets.MAX_TABLE:,} possible values between them"
)
_ONLY_BY_TABLE = frozenset(
    {"sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos", "arctan"}
)
_MAX_POWER = 8


def has_rule(op: Scalar) -> bool:
    return op.name not in _ONLY_BY_TABLE


def is_linear(op: Scalar, encrypted: Sequence[bool]) -> bool:
    """Tells whether the fixed-point rule needs no bootstrap."""
    if op.name in ("multiply", "divide"):
        return not encrypted[1] or (op.name == "multiply" and not encrypted[0])
    if op.name == "cast":
        return op.dtype.kind == "f"
    if op.name == "where":
        return not encrypted[0]
    return op.name in ("add", "subtract", "negative", "invert")


def apply(op: Scalar, args: Sequence[Fixed], operand_dtype: DType, may_wrap: bool) -> Fixed:
    """Returns what the operation gives in its dtype, rounding or wrapping included."""
    dtype = op.dtype
    a, b = args[0], args[-1]
    match op.name:
        case "minimum":
            return -fixed.maximum(-a, -b, dtype)
        case "maximum":
            return fixed.maximum(a, b, dtype)
        case "where":
            return fixed.select(a.whole(), args[1], b, dtype)
        case "less" | "less_equal" | "equal" | "not_equal":
            return _compare(op.name, fixed.add([b, -a], operand_dtype))
        case "isnan" | "isfinite":
            return fixed.of_number(int(op.name == "isfinite"))
        case "sign":
            return fixed.add([_compare("less", a), -_compare("less", -a)], dtype)
        case "floor" | "ceil" | "rint" | "trunc":
            return fixed.round_to(a, Fraction(1), op.name)
        case "bounded":
            return _bounded(op, a)
    return fixed.settle(_over_the_reals(op, a, b), dtype, may_wrap=may_wrap)


def _over_the_reals(op: Scalar, a: Fixed, b: Fixed) -> Fixed:
    dtype = op.dtype
    match op.name:
        case "negative":
            return -a
        case "add" | "subtract":
            return fixed.add([a, b if op.name == "add" else -b], dtype)
        case "multiply":
            return fixed.multiply(a, b)
        case "divide":
            divisor = b.low
            if abs(divisor) <= 2 * b.error:
                raise Refusal("it divides by zero")
            return fixed.multiply(
                a, fixed.of_number(1 / divisor, 2 * b.error / float(divisor) ** 2)
            )
        case "cast":
            return a if dtype.kind == "f" else fixed.round_to(a, Fraction(1), "trunc")
        case "abs":
            number = gadgets.positive_part(a.number) * 2 - a.number
            return attrs.evolve(a, number=number.within(0, a.number.reach))
        case "invert":
            whole = Span.of_dtype(dtype)
            return Fixed(literal(int(whole.low + whole.high)) - a.whole())
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return _bitwise(op.name, a, b)
    if b.low != b.high or b.error:
        raise Refusal(NO_RULE)
    return _with_constant(op, a, b.low)


def _with_constant(op: Scalar, a: Fixed, constant: Fraction) -> Fixed:
    name, dtype = op.name, op.dtype
    if name == "power":
        if constant not in (range(_MAX_POWER + 1) if dtype.kind != "f" else [2]):
            raise Refusal(NO_RULE)
        result = a if constant else fixed.of_number(1)
        for _ in range(int(constant) - 1):
            result = fixed.multiply(result, a)
        return result
    if name in ("left_shift", "right_shift"):
        if not 0 <= constant < 8 * dtype.itemsize:
            raise Refusal(f"it shifts by more bits than {dtype} has")
        constant = Fraction(2) ** int(constant)
        if name == "left_shift":
            return fixed.multiply(a, fixed.of_number(constant))
    if not constant:
        raise Refusal("it divides by zero")
    scaled = fixed.multiply(a, fixed.of_number(1 / constant))
    quotient = fixed.round_to(scaled, Fraction(1), "floor")
    if name != "remainder":
        return quotient
    left = fixed.add([a, fixed.multiply(quotient, fixed.of_number(-constant))], dtype)
    ends = sorted([Fraction(0), constant - left.scale * (1 if constant > 0 else -1)])
    return fixed.exact(left).within(ends[0], ends[1], 0.0)


def _compare(name: str, gap: Fixed) -> Fixed:
    """`gap` is the right side less the left."""
    if gap.low > gap.error or gap.high < -gap.error:
        holds = name == "not_equal" or (name != "equal" and gap.low > 0)
        return fixed.of_number(int(holds))
    number = fixed.exact(gap).number
    if name in ("less", "less_equal"):
        return Fixed(gadgets.at_least(number, literal(int(name == "less"))))
    equal = gadgets.is_zero(number)
    return Fixed(equal if name == "equal" else literal(1) - equal)


def _bitwise(name: str, a: Fixed, b: Fixed) -> Fixed:
    x, y = a.whole(), b.whole()
    both = fixed.bitwise_and(x, y)
    result = both if name == "bitwise_and" else x + y - both * (1 if name == "bitwise_or" else 2)
    limit = 1 << max(x.high, y.high, ~x.low, ~y.low).bit_length()
    return Fixed(result.within(-limit if min(x.low, y.low) < 0 else 0, limit - 1))


def _bounded(op: Scalar, x: Fixed) -> Fixed:
    assert op.bounds is not None
    dtype = op.dtype
    if op.bounds.clip:
        ends = attrs.evolve(op.bounds, step=None).range_for(dtype)
        low, high = (fixed.of_plain(plain_constant(end, dtype)) for end in (ends.low, ends.high))
        x = -fixed.maximum(-fixed.maximum(x, low, dtype), -high, dtype)
    if op.bounds.step is None:
        return x
    step = Fraction(op.bounds.step.item())
    if dtype.kind == "f" and not is_power_of_two(step):
        raise Refusal("a wide encrypted value can be rounded only to a power of two")
    return fixed.settle(fixed.round_to(x, step, "rint"), dtype, may_wrap=False)
