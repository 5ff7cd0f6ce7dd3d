"""Range rules for ops on integers and bools, in exact arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.local.tensor.analysis import structure
from fedcomp.local.tensor.analysis.domains import (
    Domain,
    Floats,
    Integers,
    exact,
    fold,
    least,
    most,
    specials_in,
    whole,
)
from fedcomp.local.tensor.analysis.structure import Rule, Site


def _spanning(site: Site, points: Sequence[Any], step: Any = 1) -> Integers:
    return Integers.of(site.dtype, least(*points), most(*points), step)


def _nearest(x: Integers, *targets: int) -> list[Any]:
    """The ends of `x`, and its nearest point to each target."""
    return [x.low, x.high, *(least(most(x.low, target), x.high) for target in targets)]


def _cast(site: Site, x: Integers) -> Domain:
    if site.dtype.kind == "b":
        return structure.truth(x)
    if site.dtype.kind != "f":
        return Integers.of(site.dtype, x.low, x.high, x.step)
    low, high = (end.astype(x.dtype).astype(site.dtype) for end in (x.low, x.high))
    specials = specials_in(low) | specials_in(high)
    return Floats.of(site.dtype, low, high, specials, x.step & -x.step, x.step, drift=1)


def _products(x: Integers, y: Integers) -> Integers:
    """Before any wrapping around."""
    corners = [a * b for a in _ends(x) for b in _ends(y)]
    return Integers(x.dtype, least(*corners), most(*corners), x.step * y.step)


def _ends(x: Integers) -> list[Any]:
    return [x.low] if np.all(x.low == x.high) else [x.low, x.high]


def _multiply(site: Site, x: Integers, y: Integers) -> Integers:
    if site.is_square:
        return _spanning(site, [a * a for a in _nearest(x, 0)], x.step * x.step)
    return Integers.of(site.dtype, *_products(x, y).parts())


def _floor_divide(site: Site, x: Integers, y: Integers) -> Integers:
    # NumPy gives 0 for a division by zero.
    points = [a // (b + (b == 0)) * (b != 0) for a in _ends(x) for b in _nearest(y, -1, 0, 1)]
    return _spanning(site, points)


def _remainder(site: Site, x: Integers, y: Integers) -> Integers:
    low, high = least(y.low + 1, 0), most(y.high - 1, 0)
    high = np.where((x.low >= 0) & (y.low >= 0), least(high, x.high), high)
    return Integers.of(site.dtype, low, high, np.gcd(x.step, y.step))


def _power(site: Site, x: Integers, y: Integers) -> Domain:
    if x.reach.max() > 1 and y.high.max() > 64:
        return whole(site.dtype)
    # A negative exponent is an error. An odd and an even one give opposite extremes.
    low, high = most(y.low, 0), most(y.high, 0)
    exponents = [low, least(low + 1, high), most(high - 1, low), high]
    return _spanning(site, [a**b for a in _nearest(x, 0) for b in exponents])


def _all_ones(x: Integers, y: Integers) -> Any:
    """The least 2**n - 1 such that both operands fit n bits and a sign."""
    widest = most(x.high, y.high, ~x.low, ~y.low)
    return np.frompyfunc(lambda number: (1 << number.bit_length()) - 1, 1, 1)(widest)


def _bitwise_and(site: Site, x: Integers, y: Integers) -> Integers:
    ones = _all_ones(x, y)
    high = least(np.where(x.low >= 0, x.high, ones), np.where(y.low >= 0, y.high, ones))
    return Integers.of(site.dtype, ~ones * ((x.low < 0) & (y.low < 0)), high)


def _bitwise_or(site: Site, x: Integers, y: Integers) -> Integers:
    ones = _all_ones(x, y)
    return Integers.of(site.dtype, ~ones * ((x.low < 0) | (y.low < 0)), ones)


def _invert(site: Site, x: Integers) -> Integers:
    ones = -1 if site.dtype.kind == "i" else whole(site.dtype).high
    return Integers.of(site.dtype, ones - x.high, ones - x.low)


def _shift(site: Site, x: Integers, y: Integers) -> Domain:
    if y.low.min() < 0:
        return whole(site.dtype)
    counts = [least(end, 64) for end in (y.low, y.high)]
    if site.op.name == "right_shift":
        return _spanning(site, [a >> count for a in _ends(x) for count in counts])
    return _spanning(site, [a << count for a in _ends(x) for count in counts], x.step << counts[0])


def _total(x: Integers, sizes: dict[int, int | None], *, partial: bool = False) -> Integers:
    # Wrapping around on the way does no harm to a total that fits.
    low, high, step = x.parts()
    if partial or None in sizes.values():  # Then any of the terms may be missing.
        low, high = least(low, 0), most(high, 0)
    low, high = structure.total(low, sizes), structure.total(high, sizes)
    return Integers.of(x.dtype, low, high, fold(np.gcd, step, tuple(sizes)))


def _sum(site: Site, x: Integers) -> Domain:
    result = _total(x, {axis: site.shape()[axis] for axis in site.axes()})
    return structure.without_axes(result, len(site.shape()), site.axes())


def _cumsum(site: Site, x: Integers) -> Integers:
    return _total(x, {axis: site.shape()[axis] for axis in site.axes()}, partial=True)


def _matmul(site: Site, x: Integers, y: Integers) -> Domain:
    x, y, terms = structure.factors(site, x, y)
    return structure.from_factors(site, _total(_products(x, y), {-2: terms}))


def _prod(site: Site, x: Integers) -> Domain:
    count = structure.count_of([site.shape()[axis] for axis in site.axes()])
    reach = max(x.reach.max(), 1) ** min(count, 65)
    return Integers.of(site.dtype, 0 if x.low.min() >= 0 else -reach, reach)


def _extreme(site: Site, x: Integers, y: Integers) -> Integers:
    pick = least if site.op.name == "minimum" else most
    return attrs.evolve(x.join(y), low=pick(x.low, y.low), high=pick(x.high, y.high))


RULES: dict[str, Rule] = {
    "cast": _cast,
    "negative": lambda site, x: _spanning(site, [-x.high, -x.low], x.step),
    "abs": lambda site, x: _spanning(site, [abs(a) for a in _nearest(x, 0)], x.step),
    "sign": lambda site, x: _spanning(site, [exact(a > 0) - exact(a < 0) for a in _ends(x)]),
    "add": lambda site, x, y: Integers.of(
        site.dtype, x.low + y.low, x.high + y.high, np.gcd(x.step, y.step)
    ),
    "subtract": lambda site, x, y: Integers.of(
        site.dtype, x.low - y.high, x.high - y.low, np.gcd(x.step, y.step)
    ),
    "multiply": _multiply,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "power": _power,
    "minimum": _extreme,
    "maximum": _extreme,
    "invert": _invert,
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise_or,
    "bitwise_xor": _bitwise_or,
    "left_shift": _shift,
    "right_shift": _shift,
    "sum": _sum,
    "cumsum": _cumsum,
    "prod": _prod,
    "matmul": _matmul,
}
