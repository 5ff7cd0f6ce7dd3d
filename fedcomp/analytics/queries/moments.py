"""A column's mean and SD in one sum, which loses no digits whatever the column's size."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries import words
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.sorting import present
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE

CODES = 11
# Sums are whole numbers of 2**-_PLACES. Values are at most 1e100, and rows at most 2**40.
_PLACES = 560
_SUM_WORDS, _SQUARE_WORDS = 18, 36
# So that a small site whose few patients are the exceptions does not hide the usual value.
_LEAST_VOTE = 5


@attrs.frozen(eq=False)
class Profile:
    """`codes` counts the values that are exactly 0, 1, ... 10.

    If most of the values are the same, `usual` is that one, and `at_usual` at least have it.
    """

    count: int
    mean: float
    std: float
    codes: Array
    negatives: int
    usual: float | None = None
    at_usual: int = 0

    @property
    def is_coded(self) -> bool:
        return int(self.codes.sum()) == self.count

    @property
    def is_binary(self) -> bool:
        return int(self.codes[:2].sum()) == self.count

    @property
    def exceptions(self) -> int:
        """At most how many values are not the usual one."""
        return self.count - self.at_usual

    @classmethod
    def of_flag(cls, ones: int, count: int) -> Profile:
        codes = np.array([count - ones, ones, *[0] * (CODES - 2)])
        variance = ones * (count - ones) / (count * max(count - 1, 1))
        return cls(count, ones / count, math.sqrt(variance), codes, 0, *_commonest(codes))


def _fixed(value: float, places: int) -> int:
    top, bottom = value.as_integer_ratio()
    return (top << places) // bottom


def _commonest(codes: Array) -> tuple[float, int]:
    return float(np.argmax(codes)), int(codes.max())


def _vote(values: Array, middle: float) -> Array:
    """A site's rows that have its usual value, and as many times each byte of that value."""
    rows = int(np.count_nonzero(values == middle))
    parts = np.array([middle + 0.0], "<f8").view(np.uint8).tolist()
    if rows < _LEAST_VOTE or 2 * rows <= len(values):
        rows = 0
    return np.array([rows * part for part in (1, *parts)])


def _usual(count: int, codes: Array, votes: Array) -> tuple[float | None, int]:
    if 2 * codes.max() >= count:
        return _commonest(codes)
    if 2 * votes[0] < count or (votes[1:] % votes[0]).any():
        return None, 0
    value = float((votes[1:] // votes[0]).astype(np.uint8).view("<f8")[0])
    return (value, int(votes[0])) if math.isfinite(value) else (None, 0)


def _nearest_to_mean(values: Array) -> float:
    apart = values - np.mean(values)
    return float(values[np.argmin(np.abs(apart, out=apart))])


def _exact_sums(values: Array, middle: float) -> tuple[int, int]:
    """The sum and the sum of squares, taken about a central value so that nothing cancels."""
    apart = values - middle
    centre, first = _fixed(middle, _PLACES), _fixed(float(np.sum(apart)), _PLACES)
    second = _fixed(float(np.sum(np.square(apart, out=apart))), 2 * _PLACES)
    return len(values) * centre + first, second + 2 * centre * first + len(values) * centre**2


@attrs.frozen(eq=False)
class Moments(Query[Profile]):
    """Over the rows of a `group` that have a value. `will_search` keeps them sorted for later."""

    reveals = "sums and sums of squares of single columns"

    node: Node
    group: Node = EVERYONE
    will_search: bool = False

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if self.will_search:
            values = rows.in_order(self.node, self.group)
        else:
            values = rows.values(self.node)
            values = present(values if self.group == EVERYONE else values[rows.meet(self.group)])
        small = values[(values >= 0) & (values < CODES)]
        codes = np.bincount(small[small == np.rint(small)].astype(np.intp), minlength=CODES)
        # One of the values, so that a constant column and whole numbers give exact sums.
        middle = _nearest_to_mean(values) if len(values) else 0.0
        first, second = _exact_sums(values, middle)
        sums = words.from_integer(first, _SUM_WORDS) + words.from_integer(second, _SQUARE_WORDS)
        sizes = np.array([len(values), np.count_nonzero(values < 0)])
        return [sizes, codes, np.array(sums), _vote(values, middle)]

    def decode(self, totals: Sequence[Array]) -> Profile:
        (count, negatives), sums = totals[0].tolist(), totals[2].tolist()
        first, second = words.to_integer(sums[:_SUM_WORDS]), words.to_integer(sums[_SUM_WORDS:])
        mean = first / (count << _PLACES) if count else math.nan
        std = math.nan
        if count > 1:
            variance = max(count * second - first * first, 0) // (count * (count - 1))
            std = math.isqrt(variance) / (1 << _PLACES)
        return Profile(count, mean, std, totals[1], negatives, *_usual(count, totals[1], totals[3]))
