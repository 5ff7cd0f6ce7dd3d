"""A fixed, smooth function of a score that has too many possible values for a table.

The score is clipped to the window outside which the function is nearly flat, as a sigmoid is
beyond 5 or so. Then it loses its low bits, and a short table gives the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering import curves, fixed, gadgets
from fedcomp.crypto.tfhe.lowering.compose import NEARLY_MONOTONE, Scalar
from fedcomp.crypto.tfhe.lowering.fixed import Fixed
from fedcomp.crypto.tfhe.lowering.integers import Integer, literal
from fedcomp.crypto.tfhe.lowering.plain import rounding
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, spend

_MONOTONE = NEARLY_MONOTONE | {
    *("sqrt", "negative", "add", "subtract", "multiply", "divide", "cast", "minimum", "maximum")
}
_CONTINUOUS = _MONOTONE | {"sin", "cos", "power", "abs"}
_NEED_A_TABLE = NEARLY_MONOTONE | {"sqrt", "sin", "cos"}
_SAMPLES = 2**14  # Only to place the window. The error comes from every value, or from the edges.
_ULPS = 16
_TINY = 2.0**-200


@attrs.frozen(eq=False)
class Smooth:
    """`function` of `score`, which NumPy has as a float of `dtype`."""

    score: Fixed
    dtype: DType
    function: Callable[[Any], Any] = np.asarray
    is_monotone: bool = True

    @property
    def is_started(self) -> bool:
        return self.function is not np.asarray

    @property
    def can_be_listed(self) -> bool:
        return not self.score.error and self.score.number.size <= curves.MAX_LISTED

    def at(self, steps: Any, shift: float = 0.0) -> Any:
        with np.errstate(all="ignore"):
            scores = (steps * float(self.score.scale) + shift).astype(self.dtype)
            return fixed.check_finite(self.function(scores)).astype(np.float64)


def extended(op: Scalar, args: Sequence[Smooth | Any]) -> Smooth | None:
    """After `op`, whose other operands are constants. None if it needs no table, or has none."""
    parts = [arg for arg in args if isinstance(arg, Smooth)]
    first = parts[0]
    if op.dtype.kind != "f" or any(part.score is not first.score for part in parts):
        return None
    is_wide = first.score.error or first.score.number.size > gadgets.MAX_TABLE
    needs_table = op.name in _NEED_A_TABLE or (op.name == "divide" and args[1] is first)
    is_started = any(part.is_started for part in parts)
    if not (op.name in _CONTINUOUS if is_started else needs_table and is_wide):
        return None
    is_monotone = len(parts) == 1 and first.is_monotone and op.name in _MONOTONE
    if not (is_monotone or first.can_be_listed):
        return None

    def function(scores: Any) -> Any:
        return op(*(arg.function(scores) if isinstance(arg, Smooth) else arg for arg in args))

    return Smooth(first.score, first.dtype, function, is_monotone)


def to_fixed(smooth: Smooth, dtype: DType, summed_clients: int) -> Fixed:
    number = smooth.score.number
    if number.reach > 2**52:
        raise Refusal("its operand is too wide")
    start, end = _window(smooth)
    for width in range(gadgets.BOOTSTRAP_BITS + 1, gadgets.MAX_TABLE.bit_length()):
        dropped = max((end - start).bit_length() - width, 0)
        first = max((start + end + 1 - (1 << width + dropped)) // 2, number.low)
        edges = first + (np.arange(1 << width) << dropped)
        edges = np.concatenate([[number.low], edges[1:][edges[1:] <= number.high]])
        lows, highs = _extremes(smooth, edges)
        error = float((highs / 2 - lows / 2).max())
        if error <= curves.COARSE_TOLERANCE * float(highs.max() - lows.min()):
            break
    else:
        raise Refusal(
            f"it changes too fast for a table of {gadgets.MAX_TABLE:,} entries, over an encrypted "
            f"value that has {number.size:,} possible values"
        )
    error += _ULPS * rounding(dtype, float(np.abs([lows, highs]).max()))
    index = _clipped(gadgets.split(number - first, dropped)[1], width, len(edges))
    middles = lows / 2 + highs / 2
    # Rounding can add a step, and the fewest bits must still fit one bootstrap, to be refreshed.
    steps = 2 ** curves.table_bits(index, summed_clients) - 2
    fraction, exponent = math.frexp(max(np.ptp(middles), error, _TINY) / steps)
    scale = math.ldexp(math.ceil(16 * fraction) / 16, exponent)
    entries = np.rint(middles / scale).astype(np.int64)
    error += float(np.abs(entries * scale - middles).max())
    found = gadgets.tabulate(index, entries.__getitem__)
    return Fixed(gadgets.refreshed(found), Fraction(scale), error)


def _window(smooth: Smooth) -> tuple[int, int]:
    """The scores before the first and after the last are all close to one value."""
    low, high = smooth.score.number.low, smooth.score.number.high
    values = smooth.at(np.linspace(low, high, _SAMPLES))
    ends, tolerance = values[[0, -1]], curves.COARSE_TOLERANCE * float(np.ptp(values))
    for _ in range(3):  # Each pass looks closer, since the samples may miss most of the window.
        steps = np.linspace(low, high, _SAMPLES)
        has_left, has_arrived = np.abs(smooth.at(steps) - ends[:, None]) > tolerance
        if has_left.any() and has_arrived.any():
            first, last = has_left.argmax() - 1, _SAMPLES - has_arrived[::-1].argmax()
            low, high = math.floor(steps[max(first, 0)]), math.ceil(steps[min(last, _SAMPLES - 1)])
    return low, high


def _extremes(smooth: Smooth, edges: Any) -> tuple[Any, Any]:
    """The least and greatest that NumPy can give, from each edge up to the next."""
    score = smooth.score
    if smooth.is_monotone:
        slack = score.error and score.error + 2 * rounding(smooth.dtype, score.reach)
        lasts = np.append(edges[1:] - 1, score.number.high)
        before, after = smooth.at(edges, -slack), smooth.at(lasts, slack)
        return np.minimum(before, after), np.maximum(before, after)
    spend(1 + score.number.size // 1024)
    values = smooth.at(np.arange(score.number.low, score.number.high + 1))
    starts = edges - score.number.low
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _clipped(x: Integer, width: int, size: int) -> Integer:
    """Limits `x` to a table of `size` entries. If it can pass the last, there are `2 ** width`."""
    if x.low < 0 or x.high >= size:
        is_above = gadgets.at_least(x, literal(1 << width))
        is_inside = (gadgets.at_least(x, literal(0)) - is_above).within(0, 1)
        x = gadgets.multiply(is_inside, gadgets.split(x, width)[0]) + is_above * (size - 1)
    return x.within(0, size - 1)
