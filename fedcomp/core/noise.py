"""Noise for differential privacy: draws from the discrete Gaussian, many at a time.

The distribution is that of Canonne, Kamath and Steinke, "The Discrete Gaussian for Differential
Privacy" (NeurIPS 2020). It is sampled by rejection from a table with a piecewise constant hat,
cells of equal area and immediate acceptance: UNU.RAN's method TABL, which it credits to Ahrens,
adapted to whole numbers. Cover the curve with cells, draw a point in one, and keep it if it lies
under the curve. Most cells are wholly under it, and need no arithmetic.

A float decides about a point only if its rounding cannot matter. Exact arithmetic decides the rest,
so rounding has no effect on the distribution.
"""

from __future__ import annotations

import decimal
import functools
import math
import secrets
import ssl
from fractions import Fraction

import numpy as np
from numpy.typing import DTypeLike

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.memory import zeroed_array
from fedcomp.core.values import Array

# No draw is more scales than this from zero. What is cut off has a chance under 2**-100.
TAIL = 12
# Up to here, a draw is exact in float64, and a cell and a place in it fit one 64-bit word.
MAX_SCALE = 2.0**48
_CELL_BITS, _HEIGHT_BITS = 16, 32
# In heights of a cell. The curve in float64, and a point's height in 32 bits, are far nearer.
_DOUBT = 2.0**-24
_BATCH = 2**17  # Enough to share the cost of redrawing, and few enough for the processor's cache.


def discrete_gaussian(scale: float, count: int, dtype: DTypeLike = np.int64) -> Array:
    """Whole numbers, with the chance of `k` proportional to `exp(-k**2 / (2 * scale**2))`."""
    if not 0 <= scale <= MAX_SCALE:
        raise InvalidValueError("The scale of a discrete Gaussian is from 0 to 2**48.")
    draws = zeroed_array(count, dtype)
    for start in range(0, count if scale else 0, _BATCH):
        raise_if_cancelled()
        draws[start : start + _BATCH] = _grid(float(scale)).draw(min(_BATCH, count - start))
    return draws


class _Grid:
    """A cell is `width` whole numbers wide and 1 high. The curve is `peak` high at zero."""

    def __init__(self, scale: float) -> None:
        self.scale, self.reach = scale, math.ceil(TAIL * scale)
        self.width = 2 ** max(0, math.floor(math.log2(scale)) - 5)
        firsts = np.arange(-self.reach // self.width, self.reach // self.width + 1) * self.width
        # Zero starts a column, so in each the curve is highest at one end and lowest at the other.
        lows, highs = np.sort([self._density(firsts), self._density(firsts + self.width - 1)], 0)
        self.peak = math.floor((2**_CELL_BITS - 2 * firsts.size) / highs.sum())
        under = np.floor(np.maximum(lows * self.peak - _DOUBT, 0)).astype(np.int64)
        crossed = np.ceil(highs * self.peak + _DOUBT).astype(np.int64) - under
        spare = 2**_CELL_BITS - under.sum() - crossed.sum()
        # First come the cells under the curve, then those that it may cross, then spares above it.
        self.sure = int(under.sum())
        self.firsts = np.repeat([*firsts, *firsts, 0], [*under, *crossed, spare])
        floors = [low + np.arange(count) for low, count in zip(under, crossed, strict=True)]
        self.floors = np.concatenate([*floors, np.full(spare, self.peak + 1)])

    def _density(self, points: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            return np.asarray(np.exp(-0.5 * np.square(points / self.scale)))

    def draw(self, count: int) -> Array:
        words = _random_words(count)
        cells = words & (2**_CELL_BITS - 1)
        points = words >> _CELL_BITS
        points &= self.width - 1
        points += self.firsts.take(cells)
        unsure = np.flatnonzero(cells >= self.sure)
        is_kept = self._is_under(points[unsure], self.floors[cells[unsure] - self.sure])
        if (rejected := unsure[~is_kept]).size:
            points[rejected] = self.draw(rejected.size)
        return np.asarray(points)

    def _is_under(self, points: Array, floors: Array) -> Array:
        heights = floors << _HEIGHT_BITS | _random_words(points.size) & (2**_HEIGHT_BITS - 1)
        gaps = self._density(points) * self.peak - heights / 2**_HEIGHT_BITS
        is_under = gaps > 0
        for index in np.flatnonzero(np.abs(gaps) < _DOUBT):
            is_under[index] = self._is_exactly_under(int(points[index]), int(heights[index]))
        return np.asarray(is_under & (np.abs(points) <= self.reach))

    def _is_exactly_under(self, point: int, height: int) -> bool:
        """`height` has only the leading bits of a real number. More are drawn until it is clear."""
        exponent, bits = (point / Fraction(self.scale)) ** 2 / 2, _HEIGHT_BITS
        while True:
            # With a decimal digit for each bit, the curve is off by far less than `error`.
            digits, error = decimal.Context(prec=bits, Emin=-bits, traps=[]), Fraction(1, 2**bits)
            density = digits.exp(digits.divide(-exponent.numerator, exponent.denominator))
            curve = Fraction(density) * self.peak * 2**bits
            if height + 1 <= curve - error or height >= curve + error:
                return bool(height < curve)
            height = height << _HEIGHT_BITS | secrets.randbits(_HEIGHT_BITS)
            bits += _HEIGHT_BITS


_grid = functools.lru_cache(maxsize=8)(_Grid)


def _random_words(count: int) -> Array:
    """From OpenSSL's secure generator, which is many times quicker than `os.urandom`."""
    return np.frombuffer(ssl.RAND_bytes(8 * count), np.int64)
