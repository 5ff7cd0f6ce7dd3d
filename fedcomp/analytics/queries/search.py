"""Finds where pooled values lie, by counting them under cut points that close in."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries import words
from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.spelling import LARGEST

# Past so many bins to split at once, only those with a larger share of the rows are split.
MAX_BINS = 5000
_FEWEST_POINTS, _MOST_POINTS, _POINTS_A_ROUND = 13, 103, 2**14


def with_points_just_under(points: Sequence[float] | Array) -> Array:
    """Two cut points this close tell how many values equal the second."""
    given = np.asarray(points, np.float64)
    return np.union1d(given, np.nextafter(given, -np.inf))


@attrs.frozen(eq=False)
class Below(Query[Array]):
    """For each group, the number of values at or under each of the `edges`.

    The sum is shorter if it is told the `most` values that a group has, over all the sites.
    """

    reveals = "numbers of values of one column under cut points"

    node: Node
    edges: Array
    groups: tuple[Node, ...] = (EVERYONE,)
    most: int | None = None

    def at_site(self, rows: Rows) -> Sequence[Array]:
        columns = (rows.in_order(self.node, group) for group in self.groups)
        counts = np.array([each.searchsorted(self.edges, side="right") for each in columns])
        return [words.from_counts(counts, self.most)]

    def decode(self, totals: Sequence[Array]) -> Array:
        shape = len(self.groups), len(self.edges)
        return words.to_counts(totals[0], self.most, math.prod(shape)).reshape(shape)


class NearQuantiles(Below):
    reveals = "numbers of values of one column under cut points that close in on its quantiles"


class Times(Below):
    reveals = "the times of events and of censoring, by group"


@attrs.frozen(eq=False)
class Bins:
    """Each holds the values over `low`, up to and with `high`. No bin is empty.

    `counts` has a row for each group.
    """

    low: Array
    high: Array
    counts: Array

    @property
    def rows(self) -> Array:
        return np.asarray(self.counts.sum(axis=0))

    @property
    def is_one_value(self) -> Array:
        return np.asarray(np.nextafter(self.high, -np.inf) == self.low)


def search(
    kind: type[Below],
    among: Patients,
    node: Node,
    groups: Sequence[Node],
    start: Sequence[float],
    is_wanted: Callable[[Bins], Array],
    rows_apart: int = 0,
    most_values: int | None = None,
) -> Steps[Bins]:
    """Splits the bins that `is_wanted` marks, until it marks none. No bin straddles a `start`.

    Cut points are decimals, so a value that is written with few digits is hit exactly. A bin of
    many times `rows_apart` rows gets no more of them than put so many rows between two.
    `most_values` is the number that the largest group has, if that is known.
    """
    known, through = np.zeros(0), np.zeros((len(groups), 0), np.int64)
    points = [-LARGEST, LARGEST, *start]
    while True:
        edges = with_points_just_under(points)
        edges = edges[known.searchsorted(edges) == known.searchsorted(edges, side="right")]
        counts = yield from ask(kind(among, node, edges, tuple(groups), most_values))
        known, places = np.unique(np.concatenate([known, edges]), return_index=True)
        through = np.hstack([through, counts])[:, places]
        if most_values is not None and most_values != through.max():
            raise ValueError("A search was told another number of values than there are.")
        most_values = int(through.max())
        inside = np.diff(through, axis=1)
        is_used = inside.any(axis=0)
        bins = Bins(known[:-1][is_used], known[1:][is_used], inside[:, is_used])
        is_an_end = np.append(is_used, False) | np.append(False, is_used)
        known, through = known[is_an_end], through[:, is_an_end]
        is_split = is_wanted(bins) & ~bins.is_one_value
        if np.count_nonzero(is_split) > MAX_BINS:
            is_split &= bins.rows * MAX_BINS > bins.rows.sum()
        if not is_split.any():
            return bins
        most = min(_POINTS_A_ROUND // int(np.count_nonzero(is_split)), _MOST_POINTS)
        points = []
        split = (part[is_split].tolist() for part in (bins.low, bins.high, bins.rows))
        for low, high, rows in zip(*split, strict=True):
            size = min(most, rows // rows_apart) if 0 < rows_apart < rows else most
            grid = cover(low, high, max(size, _FEWEST_POINTS))
            points += grid[bisect.bisect(grid, low) : bisect.bisect(grid, high)]


@attrs.frozen
class Quantiles:
    """Interpolated as NumPy and R do by default. Each is off by at most `error`."""

    values: list[float]
    error: float


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def quantiles(
    among: Patients,
    node: Node,
    group: Node,
    profile: Profile,
    shares: Sequence[float],
    *,
    tolerance: float,
    digits: int | None,
    rows_apart: int,
) -> Steps[Quantiles]:
    """Searches until it knows each to a `tolerance` of the distance between the outer two, or else
    to so many significant `digits`.
    """
    count, mean, std = profile.count, profile.mean, profile.std
    places = [(count - 1) * share for share in shares]
    ranks = [rounded(place) for place in places for rounded in (math.floor, math.ceil)]
    fractions = np.array(places) % 1

    def brackets(bins: Bins) -> tuple[Array, Array, Array]:
        holding = np.searchsorted(np.cumsum(bins.rows), ranks, side="right")
        return (
            holding,
            np.where(bins.is_one_value, bins.high, bins.low)[holding],
            bins.high[holding],
        )

    def between(values: Array) -> list[float]:
        return list((values[0::2] + (values[1::2] - values[0::2]) * fractions).tolist())

    def is_wanted(bins: Bins) -> Array:
        holding, low, high = brackets(bins)
        is_wide = high - low > tolerance * max(low[-2] - high[1], 0)
        if digits:
            ends = zip(between(low), between(high), strict=True)
            is_wide &= np.repeat(
                [significant(a, digits) != significant(b, digits) for a, b in ends], 2
            )
        return np.asarray(np.bincount(holding[is_wide], minlength=len(bins.low)) > 0)

    # By Cantelli's inequality, no quantile lies further from the mean than this.
    tail = min(shares[0], 1 - shares[-1])
    reach = 1.2 * std * math.sqrt((1 - tail) / tail) + 2 * math.ulp(mean) if std else 0.0
    size = min(max(count // rows_apart, _FEWEST_POINTS), _MOST_POINTS)
    start = cover(mean - reach, mean + reach, size) if reach else [mean]
    bins = yield from search(
        NearQuantiles, among, node, [group], start, is_wanted, rows_apart, count
    )
    _, low, high = brackets(bins)
    values = between(low + (high - low) / 2)
    if not digits:
        return Quantiles(values, float(np.max(high - low)) / 2)
    # Half a unit of the last digit, and never the true error, which would give the lost digits.
    error = max(
        float(f"5e{int(f'{value:.{digits - 1}e}'.split('e')[1]) - digits}") for value in values
    )
    return Quantiles([significant(value, digits) for value in values], error)
