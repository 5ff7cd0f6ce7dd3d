"""Range rules for ops on floats.

IEEE 754 rounding never swaps the order of two numbers. So running an op, in its own dtype, at the
ends of each stretch on which it is monotonic gives exact bounds, underflow and overflow included.
Rounding also takes a multiple of a power of two to another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.types import DType
from fedcomp.core.values import Array
from fedcomp.local.tensor.analysis import structure
from fedcomp.local.tensor.analysis.domains import (
    NON_FINITE,
    Domain,
    Floats,
    Integers,
    exact,
    fold,
    is_power_of_two,
    least,
    limits,
    most,
    specials_in,
    whole,
)
from fedcomp.local.tensor.analysis.structure import Rule, Site
from fedcomp.local.tensor.ops import OPS

# Library functions are not correctly rounded. This allows an error of 8 ulps, both at an end and
# at the value.
_LIBRARY_ULPS = 16
_POLES = {"log": 0.0, "log2": 0.0, "log10": 0.0, "log1p": -1.0}


def _points(x: Floats, *targets: Any) -> list[Array]:
    """The ends of `x`, its nearest point to each target, and its special values."""
    ends = [x.low]
    if not np.all(x.low == x.high):
        inner = (np.atleast_1d(np.asarray(target, x.dtype)) for target in targets)
        ends += [x.high, *(least(most(x.low, target), x.high) for target in inner)]
    return ends + [np.array([float(name)], x.dtype) for name in sorted(x.specials)]


def _image(
    function: Callable[..., Any], *points: Sequence[Array], pole: float | None = None
) -> tuple[Array, Array, frozenset[str]]:
    """Bounds the finite results. `pole` is a last operand at which an infinity is no overflow."""
    low: Any = None
    high: Any = None
    specials: frozenset[str] = frozenset()
    for operands in itertools.product(*points):
        result = function(*operands)
        if found := specials_in(result):
            specials |= found
            overflow = np.isinf(result) & all(np.isfinite(each).all() for each in operands)
            if pole is not None:
                overflow = overflow & (operands[-1] != pole)
            largest = np.copysign(np.finfo(result.dtype).max, result)
            result = np.where(np.isfinite(result), result, np.where(overflow, largest, np.nan))
        low = result if low is None else np.fmin(low, result)
        high = result if high is None else np.fmax(high, result)
    return np.where(np.isnan(low), 0, low), np.where(np.isnan(high), 0, high), specials


def _padded(dtype: DType, low: Array, high: Array, specials: frozenset[str]) -> Floats:
    """Allows for a library function's error, which changes no sign."""
    info = np.finfo(dtype)
    low, high, tiny = low.astype(np.float64), high.astype(np.float64), 2 * float(info.tiny)
    slack = _LIBRARY_ULPS * float(info.eps)
    low = np.where(abs(low) < tiny, -2 * tiny * (low < 0), low - slack * abs(low))
    high = np.where(abs(high) < tiny, 2 * tiny * (high >= 0), high + slack * abs(high))
    return Floats.of(dtype, low, high, specials | _overflows(dtype, low, high))


def _overflows(dtype: DType, low: Array, high: Array) -> frozenset[str]:
    largest = float(np.finfo(dtype).max)
    found = {"-inf": np.any(low < -largest), "inf": np.any(high > largest)}
    return frozenset(name for name, occurs in found.items() if occurs)


def _function(site: Site) -> Callable[..., Any]:
    return OPS[site.op.name].evaluate


def _cast(site: Site, x: Floats) -> Domain:
    if site.dtype.kind == "b":
        return structure.truth(x)
    if site.dtype.kind == "f":
        image = _image(lambda a: a.astype(site.dtype), _points(x))
        # A widened value keeps the narrow dtype's rounding, and so is no longer near a multiple.
        step = 0.0 if site.dtype > x.dtype else x.step
        return Floats.of(site.dtype, *image, x.grain, step, x.drift + (site.dtype < x.dtype))
    low, high = exact(x.low), exact(x.high)
    smallest, largest = limits(site.dtype)
    if x.specials or low.min() < smallest or high.max() > largest:
        return whole(site.dtype)
    return Integers.of(site.dtype, low, high, exact(most(x.grain, 1.0)))


def _keeps_step(site: Site, x: Floats) -> Floats:
    return Floats.of(site.dtype, *_image(_function(site), _points(x, 0)), x.grain, x.step, x.drift)


def _whole_number(site: Site, x: Floats) -> Floats:
    grain = 1.0 if site.op.name == "sign" else most(x.grain, 1.0)
    return Floats.of(site.dtype, *_image(_function(site), _points(x)), grain)


def _increasing(site: Site, x: Floats) -> Floats:
    pole = _POLES.get(site.op.name)
    edges = [] if pole is None else [pole, np.nextafter(*np.array([pole, 1], x.dtype))]
    result = _padded(site.dtype, *_image(_function(site), _points(x, *edges), pole=pole))
    if site.op.name != "tanh":
        return result
    return Floats.of(site.dtype, most(result.low, -1), least(result.high, 1), result.specials)


def _wave(site: Site, x: Floats) -> Floats:
    one = np.ones(1, site.dtype)
    return _padded(site.dtype, -one, one, frozenset({"nan"} if x.specials else ()))


def _test(site: Site, x: Floats) -> Integers:
    outcomes = [int(each) for a in _points(x) for each in np.unique(_function(site)(a))]
    return Integers.of(site.dtype, min(outcomes), max(outcomes))


def _add(site: Site, x: Floats, y: Floats) -> Floats:
    image = _image(_function(site), _points(x), _points(y))
    return Floats.of(site.dtype, *image, least(x.grain, y.grain))


def _extreme(site: Site, x: Floats, y: Floats) -> Floats:
    both = x.join(y)
    image = _image(_function(site), _points(x), _points(y))
    return Floats.of(site.dtype, *image, both.grain, both.step, both.drift)


def _scaled_step(step: Array, x: Floats, y: Floats) -> Any:
    # The grain is exact, so it is the better choice for a float too fine to count in steps.
    for each in (x, y):
        step = np.where((each.step < 1) & (each.reach > 2.0**52 * each.step), 0.0, step)
    # A power of two would claim exactness, though 3 * 0.1 * 10 is not 3.
    inexact = (x.step != x.grain) | (y.step != y.grain)
    return np.where(inexact & is_power_of_two(step), np.nextafter(step, math.inf), step)


def _multiply(site: Site, x: Floats, y: Floats) -> Floats:
    if site.is_square:
        image = _image(np.square, _points(x, 0))
    else:  # An infinity times zero is NaN.
        image = _image(np.multiply, _points(x, 0), _points(y, 0))
    step = _scaled_step(x.step * y.step, x, y)
    return Floats.of(site.dtype, *image, x.grain * y.grain, step, x.drift + y.drift + 1)


def _quotients(x: Floats, y: Floats) -> tuple[Array, Array, frozenset[str]]:
    smallest = least(y.grain, float(np.finfo(y.dtype).max))
    divisors = _points(y, -smallest, 0, smallest)
    low, high, specials = _image(np.divide, _points(x, 0), divisors, pole=0)
    if np.any((y.low <= 0) & (y.high >= 0)):
        specials = NON_FINITE  # Zero may have either sign.
    return low, high, specials


def _divide(site: Site, x: Floats, y: Floats) -> Floats:
    known = (y.low == y.high) & (y.low != 0)
    grain = np.where(known & is_power_of_two(y.reach), x.grain / y.reach, 0.0)
    step = _scaled_step(np.where(known, x.step / y.reach, 0.0), x, y)
    return Floats.of(site.dtype, *_quotients(x, y), grain, step, x.drift + 1)


def _floor_divide(site: Site, x: Floats, y: Floats) -> Floats:
    # It is the floor of the true quotient, which may be just under the rounded one.
    ratio = _padded(site.dtype, *_quotients(x, y))
    signed = bool(x.low.min() < 0 or y.low.min() < 0 or y.specials)
    low = np.floor(ratio.low) - signed * (ratio.low == 0).astype(site.dtype)
    specials = NON_FINITE if ratio.specials else ratio.specials
    return Floats.of(site.dtype, low, np.ceil(ratio.high), specials, 1.0)


def _remainder(site: Site, x: Floats, y: Floats) -> Floats:
    low, high = least(y.low, 0), most(y.high, 0)
    if y.specials:  # x % inf is x.
        low, high = least(low, x.low), most(high, x.high)
    regular = not (x.specials or y.specials or np.any((y.low <= 0) & (y.high >= 0)))
    specials = frozenset() if regular else NON_FINITE
    return Floats.of(site.dtype, low, high, specials, least(x.grain, y.grain))


def _power(site: Site, x: Floats, y: Floats) -> Floats:
    smallest = least(x.grain, float(np.finfo(x.dtype).max))
    bases = [abs(a) for a in _points(x, -1, -smallest, 0, smallest, 1)]
    image = _image(lambda b, a: np.power(a, b), _points(y, 0), bases, pole=0)
    result = _padded(site.dtype, *image)
    low = -result.high if x.low.min() < 0 else result.low
    irregular = result.specials or x.specials or y.specials
    roots = x.low.min() < 0 and y.grain.min() < 1
    specials = NON_FINITE if irregular or roots else frozenset()
    return Floats.of(site.dtype, low, result.high, specials)


def _total(x: Floats, sizes: dict[int, int | None], *, partial: bool = False) -> Floats:
    """Bounds a sum taken in any order. `x` may be exact products, which are not yet rounded."""
    info, axes = np.finfo(x.dtype), tuple(sizes)
    low, high = x.low.astype(np.float64), x.high.astype(np.float64)
    if partial or None in sizes.values():  # Then any of the terms may be missing.
        low, high = least(low, 0.0), most(high, 0.0)
    count = float(structure.count_of(list(sizes.values())))
    grain = fold(np.minimum, x.grain, axes)
    magnitude = structure.total(most(abs(low), abs(high)), sizes)
    smallest = float(info.smallest_subnormal)
    is_exact = (magnitude / grain < 2.0 ** (info.nmant + 1)) & (grain >= smallest)
    # The error is at most n * u * sum(|x|) for any n and order (Jeannerod and Rump, "Improved
    # error bounds for inner products in floating-point arithmetic", 2013). The rest allows for
    # float16 going through float32, for this function's own rounding, and for underflow.
    slack = np.where(is_exact, 0.0, 0.51 * (count + 1) * float(info.eps) + (count + 4) * 2.0**-51)
    lost = np.where(is_exact, 0.0, 2 * count * smallest)
    top = structure.total(most(high + slack * abs(high), low + slack * abs(low)), sizes) + lost
    bottom = structure.total(least(high - slack * abs(high), low - slack * abs(low)), sizes) - lost
    specials = x.specials | ({"nan"} if {"inf", "-inf"} <= x.specials else set())
    if (overflows := ~(magnitude * (1 + slack) <= float(info.max))).any():
        specials = NON_FINITE
        top, bottom = np.where(overflows, math.inf, top), np.where(overflows, -math.inf, bottom)
    bottom = np.where(fold(np.minimum, low, axes) >= 0, most(bottom, 0.0), bottom)
    top = np.where(fold(np.maximum, high, axes) <= 0, least(top, 0.0), top)
    return Floats.of(x.dtype, bottom, top, specials, grain)


def _sum(site: Site, x: Floats) -> Domain:
    result = _total(x, {axis: site.shape()[axis] for axis in site.axes()})
    return structure.without_axes(result, len(site.shape()), site.axes())


def _cumsum(site: Site, x: Floats) -> Floats:
    return _total(x, {axis: site.shape()[axis] for axis in site.axes()}, partial=True)


def _matmul(site: Site, x: Floats, y: Floats) -> Domain:
    # A fused multiply-add does not round its product, so neither do we.
    x, y, terms = structure.factors(site, x, y)
    corners = [a.astype(np.float64) * b for a in (x.low, x.high) for b in (y.low, y.high)]
    products = attrs.evolve(
        x,
        low=least(*corners),
        high=most(*corners),
        grain=x.grain * y.grain,
        specials=NON_FINITE if x.specials or y.specials else frozenset(),
    )
    return structure.from_factors(site, _total(products, {-2: terms}))


def _prod(site: Site, x: Floats) -> Floats:
    count = float(structure.count_of([site.shape()[axis] for axis in site.axes()]))
    reach = x.reach.max(keepdims=True)
    high = np.where(reach <= 1, 1.0, (reach * (1 + 4 * float(np.finfo(x.dtype).eps))) ** count)
    low = 0.0 if x.low.min() >= 0 else -high
    specials = NON_FINITE if x.specials or _overflows(x.dtype, -high, high) else frozenset()
    return Floats.of(site.dtype, low, high, specials, min(x.grain.min(), 1.0) ** count)


RULES: dict[str, Rule] = {
    "cast": _cast,
    **dict.fromkeys(["negative", "abs"], _keeps_step),
    **dict.fromkeys(["sign", "floor", "ceil", "rint", "trunc"], _whole_number),
    "sqrt": lambda site, x: Floats.of(site.dtype, *_image(np.sqrt, _points(x, 0))),
    **dict.fromkeys(["exp", "expm1", "tanh", "arctan", *_POLES], _increasing),
    **dict.fromkeys(["sin", "cos"], _wave),
    **dict.fromkeys(["isnan", "isfinite"], _test),
    **dict.fromkeys(["add", "subtract"], _add),
    **dict.fromkeys(["minimum", "maximum"], _extreme),
    "multiply": _multiply,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "power": _power,
    "sum": _sum,
    "cumsum": _cumsum,
    "prod": _prod,
    "matmul": _matmul,
}
