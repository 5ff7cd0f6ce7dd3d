"""Functions of one encrypted integer, which NumPy itself evaluates, and so are exact."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, ExecutionError
from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering import fixed, gadgets, noise
from fedcomp.crypto.tfhe.lowering.clear import (
    HIDDEN,
    INDEX,
    PUBLIC,
    Expr,
    call,
    constant,
    function_of_index,
)
from fedcomp.crypto.tfhe.lowering.integers import Integer, at_client, at_server, linear, literal
from fedcomp.crypto.tfhe.lowering.plain import (
    Grid,
    Plain,
    Span,
    is_power_of_two,
    rounding,
    rounding_grid,
    step_grid,
)
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, spend

# The most values of an index that are ever listed. Past this, a step is found by bisection.
MAX_LISTED = 1 << 20
CHEAP_CODE = 256
_MAX_JUMPS = 32
_FEWEST_TABLE_BITS = 4
COARSE_TOLERANCE = 0.01  # Of the spread of the values.

MAY_NOT_BE_FINITE = "its result may be NaN or infinite within the bounds"


class Shape(enum.IntEnum):
    """What is known of a curve whatever the server's values are."""

    STEP = 0  # It changes at most once.
    MONOTONE = 1  # It never falls, or never rises.
    ANY = 2


@attrs.frozen(eq=False)
class Curve:
    """What NumPy would compute is within `error` of `value` at `index`.

    A MONOTONE curve lies within `ends` over the index's whole interval, reachable or not.
    `spacing` is the least gap between neighbouring values, if they are sure to stay apart, and
    `gaps` the most such gaps between a value and zero. Opening the index then tells no more than
    opening the value. `clients` marks a sum, whose value and error are stated for that many clients
    and shrink in proportion with fewer.
    """

    index: Integer
    value: Expr
    dtype: DType
    shape: Shape = Shape.ANY
    ends: tuple[Any, Any] = (-math.inf, math.inf)
    error: float = 0.0
    spacing: float = 0.0
    gaps: float = 0.0
    clients: int = 0

    @property
    def is_constant(self) -> bool:
        return self.value.reads | INDEX.reads == INDEX.reads

    @property
    def is_cheap(self) -> bool:
        """Tells whether a table costs at most one bootstrap, or a few kilobytes of upload."""
        coded = self.index.code is not None
        return self.index.size <= (CHEAP_CODE if coded else gadgets.BOOTSTRAP_SIZE)

    @property
    def is_public(self) -> bool:
        """Tells whether whoever opens a result can evaluate the curve."""
        return not self.value.reads & (HIDDEN | PUBLIC)

    def table(self) -> Expr:
        low, size = self.index.low, self.index.size
        if size > MAX_LISTED:
            raise Refusal(f"it needs a table over an encrypted value with {size:,} possible values")
        spend(1 + size // 1024)
        return call(lambda f: f(np.arange(size) + low), function_of_index(self.value))


def multiples(index: Integer, scale: Any, dtype: DType, error: float = 0.0) -> Curve:
    """The curve `index * scale`."""
    whole = 1 if dtype.kind == "f" else scale
    if not -(2**63) <= index.low * whole <= index.high * whole < 2**63:
        raise Refusal("an encrypted value does not fit an int64")
    factor = float(scale) if dtype.kind == "f" else int(scale) if index.reach else 0
    value = call(lambda k: (k * factor).astype(dtype), INDEX)
    with np.errstate(all="ignore"):
        low, high = (np.array([index.low, index.high]) * factor).astype(dtype).tolist()
    return Curve(index, value, dtype, Shape.MONOTONE, (low, high), error, float(scale), index.reach)


def of_fixed(x: fixed.Fixed, dtype: DType) -> Curve:
    error = x.error and x.error + 2 * rounding(dtype, x.reach)
    return multiples(x.number, x.scale, dtype, error)


def of_rounded_client_value(plain: Plain, grid: Grid) -> Curve:
    """For a float that `Bounds` rounded to a step such as 0.1, and that has not changed since."""
    step, dtype = plain.span.step, plain.dtype

    def position(value: Any) -> int:
        k = int(grid.positions(fixed.check_finite(value)))
        if dtype.type(k * step) != value or not grid.low <= k <= grid.high:
            raise BoundsError(f"A value is not rounded to its step of {step:g}. Apply its bounds.")
        return k

    return multiples(at_client(call(position, plain.expr), grid.low, grid.high), step, dtype)


def of_any_client_float(plain: Plain) -> Curve:
    """Numbers the floats in order. That is a wide index, but one that any comparison can use."""
    dtype = plain.dtype
    signed = np.dtype(f"i{dtype.itemsize}")

    def rank(value: Any) -> int:
        bits = int(np.abs(dtype.type(value)).view(signed))
        return -bits if value < 0 else bits

    def checked_rank(value: Any) -> int:
        if not low <= rank(value) <= high:
            raise BoundsError("A value worked out for the circuit is NaN, infinite or too large.")
        return rank(value)

    def unrank(k: Any) -> Any:
        return np.copysign(np.abs(k).astype(signed).view(dtype), k).astype(dtype)

    low, high = rank(plain.span.low), rank(plain.span.high)
    index = at_client(call(checked_rank, plain.expr), low, high)
    ends = (plain.span.low, plain.span.high)
    return Curve(index, call(unrank, INDEX), dtype, Shape.MONOTONE, ends)


def on_shared_index(curves: Sequence[Curve]) -> list[Curve]:
    """Packs the indices into one, so that any function of the curves is again a curve."""
    strides: dict[Integer, int] = {}
    stride = 1
    for index in dict.fromkeys(curve.index for curve in curves):
        strides[index], stride = stride, stride * index.size
    shared = linear((stride, index - index.low) for index, stride in strides.items())
    gadgets.note_flags(shared, list(strides))

    def moved(curve: Curve) -> Curve:
        stride, size = strides[curve.index], curve.index.size
        value = call(lambda table, k: table[k // stride % size], curve.table(), INDEX)
        return Curve(shared, value, curve.dtype, error=curve.error)

    return [moved(curve) for curve in curves]


def narrowed(curve: Curve) -> Curve:
    """Moves a curve with few jumps onto the count of jumps passed, where that is cheaper."""
    index = curve.index
    if index.size <= 2:
        return curve
    if curve.shape is Shape.STEP:
        found = call(_step_finder(index), function_of_index(curve.value))
        threshold = at_server(call(lambda f: f[0], found), index.low, index.high + 1)
        passed = gadgets.at_least(index, threshold)
        levels = call(lambda f: f[1], found)
    elif curve.is_constant and not curve.is_cheap and index.size <= MAX_LISTED:
        table = curve.table().value
        jumps = _jumps(table)
        if len(jumps) > min(_MAX_JUMPS, index.size // 16):
            return curve
        passed = linear((1, gadgets.at_least(index, literal(index.low + j))) for j in jumps)
        levels = constant(table[[0, *jumps]])
    else:
        return curve
    value = call(lambda values, k: values[k], levels, INDEX)
    shape = Shape.STEP if passed.size <= 2 else Shape.ANY
    return Curve(passed, value, curve.dtype, shape, error=curve.error)


def _jumps(table: Any) -> list[int]:
    same = (table[1:] == table[:-1]) | ((table[1:] != table[1:]) & (table[:-1] != table[:-1]))
    return (np.flatnonzero(~same) + 1).tolist()  # type: ignore[no-any-return]


def _step_finder(index: Integer) -> Callable[[Callable[[Any], Any]], tuple[int, Any]]:
    def find(function: Callable[[Any], Any]) -> tuple[int, Any]:
        """Returns the first index past the step, and the values before and after it."""
        levels = function(np.array([index.low, index.high]))
        if index.size <= MAX_LISTED:
            # NumPy's exp and its like may be out of order by a last digit, so look at every value.
            jumps = _jumps(function(np.arange(index.size) + index.low))
            if len(jumps) > 1:
                raise ExecutionError(
                    "A threshold lies where float rounding puts a function's values out of order, "
                    "so the circuit cannot match NumPy. Move it slightly, or use a larger step."
                )
            return (index.low + jumps[0] if jumps else index.high + 1), levels
        if not _jumps(levels):
            return index.high + 1, levels
        before, after = index.low, index.high
        while after - before > 1:
            middle = (before + after) // 2
            changed = _jumps(function(np.array([index.low, middle])))
            before, after = (before, middle) if changed else (middle, after)
        return after, levels

    return find


def coarsened(curve: Curve) -> Curve:
    """Drops low bits of an index that is too wide for a table, if the floats barely change."""
    index = curve.index
    listed = curve.is_constant and gadgets.MAX_TABLE < index.size <= MAX_LISTED
    if not listed or curve.dtype.kind != "f" or not np.isfinite(table := curve.table().value).all():
        return curve
    halves = table.astype(np.float64) / 2
    spread = 2 * float(np.ptp(halves))
    for width in range(6, gadgets.MAX_TABLE.bit_length()):
        bits = (index.size - 1).bit_length() - width
        runs = np.pad(halves, (0, -index.size % (1 << bits)), "edge").reshape(-1, 1 << bits)
        error = float(np.ptp(runs, axis=1).max())
        if error <= COARSE_TOLERANCE * spread:
            middles = (runs.min(1) + runs.max(1)).astype(curve.dtype)
            error += curve.error + 2 * rounding(curve.dtype, float(np.abs(table).max()))
            _, top = gadgets.split(index - index.low, bits)
            return Curve(top, call(middles.__getitem__, INDEX), curve.dtype, error=error)
    return curve


def to_fixed(curve: Curve, span: Span, summed_clients: int) -> fixed.Fixed:
    """Looks the curve up. Floats with no usable step are rounded, and the error says how much."""
    if curve.shape is not Shape.STEP or curve.index.size > gadgets.BOOTSTRAP_SIZE:
        curve = coarsened(narrowed(curve))
    dtype, table = curve.dtype, curve.table()
    bits = 16 if curve.index.code is not None else table_bits(curve.index, summed_clients)
    if table.reads:
        if not span.finite:
            raise Refusal(MAY_NOT_BE_FINITE)
        grid = step_grid(span, dtype, 1 << bits) if not curve.error else None
        grid = grid or rounding_grid(span, dtype, bits)
    else:
        grid = _grid_of_entries(table.value, span, bits)
    if max(-grid.low, grid.high) >= 2**61:
        raise Refusal(f"its result could be any {dtype}")

    def positions(entries: Any) -> Any:
        # The span holds wherever the index can really be, and the other entries are never read.
        found = grid.positions(np.nan_to_num(entries))
        if dtype.kind == "f":
            return np.clip(found, grid.low, grid.high).astype(np.int64)
        return np.clip(found.astype(np.int64), grid.low, grid.high)

    number = gadgets.lookup(curve.index, call(positions, table), grid.low, grid.high)
    return fixed.Fixed(number, grid.scale, grid.error + curve.error)


def table_bits(index: Integer, clients: int) -> int:
    """The bits for a bootstrapped float that leave room for its sum, and for the sum's noise."""
    bootstraps = clients * (1 if index.size <= gadgets.BOOTSTRAP_SIZE else -(-index.size // 8))
    growth = noise.worst([[noise.Source(1, bootstraps, 0, 1)]], None).bootstrapped
    room = noise.MAX_BOOTSTRAPPED_BITS - clients.bit_length() - (growth - 1).bit_length()
    return max(_FEWEST_TABLE_BITS, min(fixed.ROUNDED_BITS, room))


def _grid_of_entries(entries: Any, span: Span, bits: int) -> Grid:
    dtype = entries.dtype
    if dtype.kind != "f":
        return Grid(Fraction(1), int(entries.min()), int(entries.max()), 0.0)
    if not np.isfinite(entries).all():
        raise Refusal(MAY_NOT_BE_FINITE)
    wide = entries.astype(np.float64)
    low, high = float(wide.min()), float(wide.max())
    mantissas, exponents = np.frexp(wide[wide != 0])
    digits = np.ldexp(mantissas, 53).astype(np.int64)
    finest = float(np.ldexp(digits & -digits, exponents - 53).min()) if digits.size else 1.0
    grids = (step_grid(Span(low, high, step), dtype, 1 << bits) for step in (finest, span.step))
    for grid in (*filter(None, grids), None):
        chosen = grid or rounding_grid(Span(low, high, 0), dtype, bits)
        miss = float(np.abs(chosen.positions(wide) * float(chosen.scale) - wide).max())
        if not is_power_of_two(chosen.scale):
            miss += 2 * rounding(wide.dtype, max(-low, high))
        if miss <= chosen.error:
            break
    return attrs.evolve(chosen, error=miss)
