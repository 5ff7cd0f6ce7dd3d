"""Kaplan and Meier's estimate at the times that may be published, and the log-rank test."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import NORMAL_FACTOR, Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.survival.results import AtRisk, Curve, Point
from fedcomp.analytics.notices import RULE
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.search import Bins, significant, with_points_just_under
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call, number_text

_TICKS, _CURVE_POINTS = 11, 203


def _at_risk(counts: Array) -> Array:
    leaving = counts.sum(axis=-2)
    return np.asarray(leaving[..., ::-1].cumsum(axis=-1)[..., ::-1], np.float64)


def _kaplan_meier(events: Array, risk: Array) -> Array:
    """The survival before the first event and after each, and Greenwood's log-log interval."""
    survival = np.cumprod([1.0, *(1 - events / risk)])
    variance = np.cumsum([0.0, *(events / (risk * np.maximum(risk - events, 1)))])
    is_inside = (survival > 0) & (survival < 1)
    log = algebra.log(np.where(is_inside, survival, 0.5))
    power = algebra.exp(NORMAL_FACTOR * np.sqrt(variance) / -log)
    ends = (np.where(is_inside, algebra.exp(log * each), survival) for each in (power, 1 / power))
    return np.array([survival, *ends])


def _median(times: Array, survival: Array) -> float | None:
    """Where the curve is flat at a half, the middle of that stretch, as in R and SAS."""
    reached, passed = (np.flatnonzero(survival < 0.5 + gap) for gap in (1e-12, -1e-12))
    if not len(reached):
        return None
    first = float(times[reached[0]])
    return first + (float(times[passed[0]]) - first) / 2 if len(passed) else first


@attrs.frozen(eq=False, slots=False)
class Timeline:
    """The pooled `bins` of a `time`. `asked` maps the times in `at` to the same, less round-off."""

    bound: Bound
    time: Node
    bins: Bins
    asked: Mapping[float, float]

    @functools.cached_property
    def _horizon(self) -> float:
        """Not the last time, which is one patient's."""
        left = np.cumsum(self.bins.rows[::-1])[::-1]
        return float(self.bins.high[left >= self.bound.limits.min_cell][-1])

    def _round_times(self, count: int) -> list[float]:
        times = (time for time in cover(0, self._horizon or 1.0, count) if time <= self._horizon)
        return sorted({*times, *self.asked.values()})

    @functools.cached_property
    def _candidates(self) -> Array:
        """The times that a curve may have."""
        if self.bound.limits.are_off:
            return np.union1d(self.bins.high[self.bins.counts[0] > 0], [0, *self.asked.values()])
        return np.array(self._round_times(_CURVE_POINTS))

    @functools.cached_property
    def edges(self) -> Array:
        """Where each group's rows are to be counted."""
        marks = with_points_just_under([*self._candidates, *self._round_times(_TICKS)])
        return np.union1d(self.bins.high, marks)

    def _at(self, through: Array, times: Array) -> Array:
        return through[..., np.searchsorted(self.edges, times)]

    def in_bins(self, through: Array) -> Array:
        return np.diff(self._at(through, self.bins.high), axis=-1, prepend=0)

    def _left_at(self, size: int, through: Array, times: Array) -> Array:
        return np.asarray(size - self._at(through, np.nextafter(times, -np.inf)).sum(axis=0))

    def curve(self, size: Count, events: Count, through: Array) -> Curve:
        limits, keys = self.bound.limits, [number_text(time) for time in self.asked]
        blank = dict.fromkeys(keys)
        medians: list[float | None] = [None] * 3
        points: dict[float, list[float]] = {}
        curve = at_risk = None
        if not (limits.is_thin(size) or limits.is_thin(events)):
            counts = self.in_bins(through)
            has_events = counts[0] > 0
            estimates = _kaplan_meier(counts[0, has_events], _at_risk(counts)[has_events])
            times = np.array([0.0, *self.bins.high[has_events]])
            medians = [about(self._published(_median(times, each)), size) for each in estimates]
            steps = np.cumsum([0, *counts[0, has_events]])
            shown = self._points(size, events, through, steps, estimates)
            points = {time: [about(x, size, count) for x in own] for time, own, count in shown}
            falls = [next(same) for _, same in itertools.groupby(shown, lambda point: point[1][0])]
            curve = about([about(Point(time, *own), count) for time, own, count in falls], size)
            at_risk = about(self._numbers_at_risk(size, through), size)
        at, at_low, at_high = (
            {
                **blank,
                **{
                    number_text(t): points[tied][i]
                    for t, tied in self.asked.items()
                    if tied in points
                },
            }
            for i in range(3)
        )
        return Curve(
            rows=size,
            events=about(events, size),
            median=medians[0],
            median_low=medians[1],
            median_high=medians[2],
            at=at,
            at_low=at_low,
            at_high=at_high,
            curve=curve,
            at_risk=at_risk,
        )

    def _published(self, time: float | None) -> float | None:
        if time is None or not (digits := self.bound.limits.digits_of(self.time)):
            return time
        self.bound.note(
            RULE, f"Median times keep {digits} digits: they are made from several columns."
        )
        return significant(time, digits)

    def _points(
        self, size: Count, events: Count, through: Array, steps: Array, estimates: Array
    ) -> list[tuple[float, list[float], Count]]:
        """Each has the count of the events so far, which its survival gives away."""
        times, limits = self._candidates, self.bound.limits
        so_far, left = self._at(through[0], times), self._left_at(size, through, times)
        is_asked = np.isin(times, [*self.asked.values()])
        is_known = (left > 0) | (estimates[0, -1] == 0)
        is_shown = limits.curve_points(so_far, left, is_asked & is_known) & is_known
        if (is_asked & is_known & ~is_shown).any():
            text = (
                f"Survival is not given at a time where it would show the events of {limits.few}."
            )
            self.bound.note(RULE, text)
        found: list[tuple[float, list[float], Count]] = []
        for time, count in zip(times[is_shown].tolist(), so_far[is_shown].tolist(), strict=True):
            until = [call("<=", self.time, time)]
            given = Count(count, count, events.among, events.conditions, until)
            given.gives_way = int(time not in self.asked.values())
            step = np.searchsorted(steps, count, side="right") - 1
            if not found or time in self.asked.values() or estimates[0, step] < found[-1][1][0]:
                needs = size if not count else events if count == events else given
                found.append((time, estimates[:, step].tolist(), needs))
        return found

    def _numbers_at_risk(self, size: Count, through: Array) -> list[AtRisk]:
        ticks = self._round_times(_TICKS)
        left = self._left_at(size, through, np.array(ticks)).tolist()

        def count(time: float, rows: int) -> Count:
            later = Count(rows, rows, size.among, size.conditions, [call(">=", self.time, time)])
            later.gives_way = 2
            return size if rows == size else later

        return [AtRisk(time, count(time, rows)) for time, rows in zip(ticks, left, strict=True)]


def logrank(counts: Array) -> Test | None:
    """`counts` are by group, then events or censored, and then time."""
    events, risk = counts[:, 0], _at_risk(counts)
    all_events, all_risk = events.sum(axis=0), _at_risk(counts.sum(axis=0))
    shares = risk / all_risk
    spread = all_events * (all_risk - all_events) / np.maximum(all_risk - 1, 1)
    covariance = np.array(
        [
            [algebra.dot(mine * spread, (i == j) - theirs) for j, theirs in enumerate(shares)]
            for i, mine in enumerate(shares)
        ]
    )
    excess = events.sum(axis=1) - np.array([algebra.dot(own, all_events) for own in shares])
    statistic, dof = algebra.distance(excess, covariance)
    return Test(statistic=statistic, dof=dof) if dof else None
