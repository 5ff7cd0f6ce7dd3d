"""Cut points. A round one is the very float that reading its decimals from a file gives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from fedcomp.analytics.queries import algebra
from fedcomp.core.values import Array


def round_step(width: float, intervals: int, digits: Sequence[int] = (1, 2, 5)) -> Fraction:
    """The least `digit * 10**k` that cuts `width` into at most so many intervals."""
    # In whole numbers: a search asks thousands of times, and Fractions are slow.
    top, bottom = float(width or 1).as_integer_ratio()
    bottom *= intervals
    start = Decimal(top).adjusted() - Decimal(bottom).adjusted() - 1
    scales = ((10 ** max(k, 0), 10 ** max(-k, 0)) for k in itertools.count(start))
    steps = ((digit * up, down) for up, down in scales for digit in digits)
    return next(Fraction(up, down) for up, down in steps if up * bottom >= top * down)


def multiples(low: float, high: float, step: Fraction) -> list[float]:
    """The multiples of `step` that just cover the range: at most 3 more than fit in it."""
    top, bottom = step.as_integer_ratio()

    def steps_in(value: float) -> int:
        over, under = value.as_integer_ratio()
        return over * bottom // (under * top)

    tops = range(steps_in(float(low)) * top, (1 - steps_in(-float(high))) * top, top)
    return [*dict.fromkeys([each / bottom for each in tops])]


def cover(low: float, high: float, points: int, digits: Sequence[int] = (1, 2, 5)) -> list[float]:
    return multiples(low, high, round_step(high - low, points - 3, digits))


def two_digit_numbers(usual: float) -> list[float]:
    """Zero, and the 720 numbers of two significant digits in the eight decades about `usual`."""
    middle = Decimal(usual).adjusted()
    powers = range(middle - 5, middle + 3)
    return [0.0, *(float(f"{digits}e{power}") for power in powers for digits in range(10, 100))]


def even_bins(centre: float, below: float, above: float, bins: int) -> Array:
    """Cuts a bell-shaped distribution, whose quartiles lie so far from its centre, about evenly."""
    shares = np.arange(1, bins) / bins
    spread = algebra.log(shares / (1 - shares)) / algebra.log(np.array(3.0))
    return np.asarray(np.unique(centre + spread * np.where(spread < 0, below, above)))
