"""The times at which each group is counted, and those at which its figures may be published."""

from __future__ import annotations

import functools
from collections.abc import Collection

import attrs
import numpy as np

from fedcomp.analytics.models.course import COMPETING, ENTERED, EVENT, Course
from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.search import Bins, with_points_just_under
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call

_TICKS, _CURVE_POINTS = 11, 203


@attrs.frozen
class Sizes:
    rows: Count
    events: Count
    competing: Count | None = None

    @property
    def listed(self) -> list[Count]:
        return [each for each in (self.rows, self.events, self.competing) if each is not None]


@attrs.frozen(eq=False, slots=False)
class Timeline:
    """The pooled `bins` of a `course`. `time` and `entry` are as the study wrote them."""

    limits: Limits
    course: Course
    time: Node
    entry: Node | None
    bins: Bins
    asked: Collection[float]

    @functools.cached_property
    def is_binned(self) -> bool:
        return times.are_binned(self.time, self.entry, self.limits.min_cell)

    @functools.cached_property
    def _horizon(self) -> float:
        """Not the last time, which is one patient's."""
        bins = self.bins
        ends = np.where(self.is_binned & ~bins.is_one_value, bins.low, bins.high)
        return max(float(ends[np.cumsum(bins.rows[::-1])[::-1] >= self.limits.min_cell][-1]), 0.0)

    def _round_times(self, count: int) -> Array:
        grid = np.array(cover(0, self._horizon or 1.0, count))
        return np.union1d(grid[grid <= self._horizon], [*self.asked])

    @functools.cached_property
    def _candidates(self) -> Array:
        """The times that a curve may have."""
        if self.limits.are_off:
            return np.union1d(self.bins.high[self.bins.counts[0] > 0], [0, *self.asked])
        if not self.is_binned:
            return self._round_times(_CURVE_POINTS)
        ends = self.bins.high[self.bins.high <= self._horizon]
        return np.union1d(ends[:: len(ends) // _CURVE_POINTS + 1], [0, *self.asked])

    @functools.cached_property
    def edges(self) -> Array:
        ticks, points = self._round_times(_TICKS), self._candidates
        if self.is_binned:  # Two cut points that are close would give away a time.
            marks = [np.nextafter(ticks, -np.inf), points]
        else:
            marks = [with_points_just_under(np.append(ticks, points))]
        return np.union1d(np.append(self.bins.low, self.bins.high), np.concatenate(marks))

    def places(self, at: Collection[float] | Array) -> Array:
        return np.searchsorted(self.edges, [*at])

    def _followed(self, counts: Array, at: Array) -> tuple[Array, Array]:
        """How many have entered by each time, and how many have not left before it."""
        gone = np.cumsum(counts[:ENTERED].sum(axis=0))
        entered = np.cumsum(counts[ENTERED])[np.searchsorted(self.edges, at, "right") - 1]
        return entered, gone[-1] - gone[self.places(np.nextafter(at, -np.inf))]

    def at_risk(self, counts: Array, at: Array) -> Array:
        entered, staying = self._followed(counts, at)
        return np.asarray(entered + staying - counts[ENTERED].sum())

    def is_known(self, counts: Array, at: Array) -> Array:
        """A curve is known while some are left, or for good if the last all had an event."""
        leaving = counts[:ENTERED, np.flatnonzero(counts[:ENTERED].any(axis=0))[-1:]]
        has_ended = leaving.any() and not leaving[-1].any()
        return np.asarray((self._followed(counts, at)[1] > 0) | has_ended)

    def points(self, sizes: Sizes, counts: Array) -> list[dict[float, list[Count]]]:
        """The times of the incidence, and of the survival, with the counts that each gives away.

        The two together give the competing event's incidence, so it too must move in large steps.
        """
        at = self._candidates[self.is_known(counts, self._candidates)]
        needs: dict[float, list[Count]] = {time: [] for time in at.tolist()}
        found = []
        for kind, total in zip((EVENT, COMPETING), sizes.listed[1:], strict=False):
            at = np.array([*needs])
            so_far = np.cumsum(counts[kind])[self.places(at)]
            # The last entry stands for the end of follow-up, which the total gives.
            is_shown = self.limits.curve_points(
                np.append(so_far, total),
                np.append(self.at_risk(counts, at), 0),
                np.append(np.isin(at, [*self.asked]), False),
            )[:-1]
            shown = zip(at[is_shown].tolist(), so_far[is_shown].tolist(), strict=True)
            needs = {t: [*needs[t], self._so_far(sizes.rows, total, t, n)] for t, n in shown}
            found.append(needs)
        return [found[0], found[-1]]

    def _so_far(self, size: Count, total: Count, time: float, rows: int) -> Count:
        if rows in (0, total):
            return total if rows else size
        count = Count(rows, rows, total.among, total.conditions, [call("<=", self.time, time)])
        count.gives_way = int(time not in self.asked)
        return count

    def numbers_at_risk(self, size: Count, counts: Array) -> dict[float, int]:
        """With delayed entry, it could be put with the numbers who have entered, or have left."""

        def count(rows: int, *ranges: Node) -> Count:
            found = Count(rows, rows, size.among, size.conditions, ranges)
            found.gives_way = 2
            return size if rows == size else found

        ticks, found = self._round_times(_TICKS), dict[float, int]()
        for time, *pair in zip(ticks.tolist(), *self._followed(counts, ticks), strict=True):
            (entered, staying), stays = map(int, pair), call(">=", self.time, time)
            found[time] = later = count(staying, stays)
            if self.entry and entered < size:
                has_entered = call("<=", self.entry, time)
                both = count(entered + staying - size, has_entered, stays)
                found[time] = about(both, later, count(entered, has_entered))
        return found
