"""Life tables of weights, and the sums over the rows that give their errors.

The weight of those who leave at one time is often one patient's. So the sites open weights only
over *runs* of enough patients, and take each row to have its run's mean.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.survival.life import Life
from fedcomp.analytics.models.course import CENSORED, ENTERED, EVENT, Course, share
from fedcomp.analytics.models.likelihood import RowWeights
from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

_MOST_RUNS = 1000


@attrs.frozen(eq=False)
class Stays:
    """One site's rows of a group. `entry` and `exit` are places among the edges."""

    kind: Array
    entry: Array
    exit: Array
    time: Array
    weights: Array

    def errors(self, life: Life, jumps: Array, drift: Array) -> tuple[Array, Array]:
        """For a weight of 1: all the drift that came before each row's entry, and its error."""
        through = np.cumsum(drift, axis=0)
        halfway = through - drift * life.halves[:, None]
        at_exit = np.array([*(jumps - through), -halfway])[self.kind, self.exit]
        return halfway[self.entry], at_exit + halfway[self.entry]


@attrs.frozen(eq=False)
class Group:
    among: Patients
    condition: Node
    course: Course
    edges: Array
    weights: RowWeights | None

    def at_site(self, rows: Rows) -> Stays:
        def find() -> Stays:
            course, members = self.course, rows.meet(self.condition)
            time = rows.values(course.time)[members]
            entry = (
                rows.values(course.entry)[members] if course.entry else np.full(len(time), -np.inf)
            )
            weights = self.weights.at_site(rows)[members] if self.weights else np.ones(len(time))
            places = (np.searchsorted(self.edges, each) for each in (entry, time))
            return Stays(
                course.kinds_at_site(rows)[members], next(places), next(places), time, weights
            )

        return rows.cached(self, find)


@attrs.frozen(eq=False)
class RunWeights(Query[Array]):
    reveals = "sums of weights over runs of patients who enter or leave follow-up in turn"

    group: Group
    run_of: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        stays = self.group.at_site(rows)
        runs = np.append(self.run_of[stays.kind, stays.exit], self.run_of[ENTERED, stays.entry])
        sums = np.bincount(runs, np.tile(stays.weights, 2), self.run_of.max() + 1)
        return [sums.astype(np.float64)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class CurveErrors(Query[Sequence[Array]]):
    """The sums of the rows' errors and of their squares, at some `places` among the edges.

    The first can be solved for the weight of one who was censored between two runs. So it is zero
    unless some enter late, where the runs' means alone are too far off.
    """

    reveals = (
        "the variances of a weighted curve, and with late entry the curve itself, at the end of "
        "each run of events"
    )

    group: Group
    life: Life
    places: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        stays, life = self.group.at_site(rows), self.life
        drift = life.drift(life.jumps)
        entered, left = stays.errors(life, life.jumps, drift)
        # A third part marks the rows that are still at risk, whose errors go on drifting.
        entered, left = (np.insert(e, 2, mark, axis=1) for e, mark in ((entered, 1), (left, 0)))
        factors = np.array([np.ones(len(drift)), life.spared])
        factors = np.vstack([factors, -np.sum(np.cumsum(drift, axis=0).T * factors, axis=0)])

        def summed(*parts: int) -> Array:
            early, late = (
                np.prod(stays.weights[:, None] * e[:, [*parts]], axis=1) for e in (entered, left)
            )
            changes = np.bincount(stays.entry, early, len(drift))
            changes = changes + np.bincount(stays.exit, late - early, len(drift))
            return np.asarray((np.cumsum(changes) * factors[[*parts]].prod(axis=0))[self.places])

        missed, squares = (
            np.sum([summed(*parts) for parts in np.ndindex(shape)], axis=0)
            for shape in ((3,), (3, 3))
        )
        return [missed if self.group.course.entry else np.zeros_like(missed), squares]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals[0], np.maximum(totals[1], 0)


@attrs.frozen(eq=False)
class Errors(Query[Sequence[Array]]):
    """The sum of the rows' errors, which is what the life table missed, and of their products.

    An event's jump grows by its interval's `slopes`, for each unit of time past the middle.
    """

    reveals = "sums of each patient's influence on a restricted mean or on a test of curves"

    group: Group
    life: Life
    jumps: Array
    drift: Array
    slopes: Array | None = None

    def at_site(self, rows: Rows) -> Sequence[Array]:
        stays = self.group.at_site(rows)
        _, errors = stays.errors(self.life, self.jumps, self.drift)
        if self.slopes is not None:
            late = (stays.time - self.life.middles[stays.exit]) * self.slopes[stays.exit]
            errors = errors + np.where(stays.kind == CENSORED, 0, late)[:, None]
        errors = errors * stays.weights[:, None]
        return [errors.sum(axis=0), errors.T @ errors]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def runs(counts: Array, cuts: Array, limits: Limits) -> Array:
    """Numbers each interval's run. One ends at each of the places in `cuts`, if none is thin."""
    section_of = np.searchsorted(cuts, np.arange(len(counts)))
    spans = limits.join_thin(np.bincount(section_of, counts).astype(np.int64).tolist())
    joined = np.repeat(np.arange(len(spans)), [*map(len, spans)])[section_of]
    least = 1 if limits.are_off else max(limits.min_cell, int(counts.sum()) // _MOST_RUNS)
    return times.grouped(joined, counts, least)


def weigh(group: Group, counts: Array, cuts: Array, limits: Limits) -> Steps[Array]:
    """Turns counts of rows into sums of weights."""
    run_of = np.array([runs(each, cuts, limits) for each in counts])
    run_of += np.cumsum([0, *(run_of[:-1, -1] + 1)])[:, None]
    if limits.is_thin(int(counts[CENSORED].sum())):
        kind, place = np.argwhere(counts[EVENT:CENSORED])[-1]
        run_of[CENSORED] = run_of[kind, place]
    sums = yield from ask(RunWeights(group.among, group, run_of))
    return np.asarray(counts * share(sums, np.bincount(run_of.ravel(), counts.ravel()))[run_of])


def corrected(group: Group, life: Life, events: Array, run_of: Array) -> Steps[tuple[Array, Array]]:
    """`life.spared`, with late entry corrected to the first order, and its robust variance.

    Both are summed at the end of each run. Within it, the correction follows the count of `events`,
    and the variance follows Greenwood's.
    """
    places = np.flatnonzero(np.diff(run_of, append=-1))
    missed, found = yield from ask(CurveErrors(group.among, group, life, places))
    so_far = np.cumsum(events)
    knots, firsts = np.unique(np.append(0, so_far[places]), return_index=True)
    missed, above = np.append(0, missed)[firsts], np.searchsorted(knots, so_far)
    below = np.maximum(above - 1, 0)
    way = share(so_far - knots[below], knots[above] - knots[below])
    spared = life.spared - (1 - way) * missed[below] - way * missed[above]
    variance = life.variance * share(found, life.variance[places])[run_of]
    return np.minimum.accumulate(np.clip(spared, 0, 1)), variance
