"""Cox's model with one baseline for all sites, which opens sums over the pooled risk sets.

The sites know the order of all the times, but two neighbouring risk sets often differ by one
patient. So they open only the risk set at the start of each *cell*, in which enough patients leave.
Within a cell, the risk set's means are taken to move evenly from one end to the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.models.course import CENSORED, COMPETING, ENTERED, EVENT, are_wide, share
from fedcomp.analytics.models.likelihood import Contributions, Derivatives, Likelihood, Point, Step
from fedcomp.analytics.models.risk_sets import (
    Pieces,
    RiskTable,
    Stays,
    after,
    chance_uncensored,
    partial_likelihood,
    sums_by,
)
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import RULE, WithheldError
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.queries.times import grouped
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call

MAX_STRATA = 32
_MOST_CELLS = 1000
# In standard errors.
_MOST_ERROR = 0.1
# In simulated cohorts, about 1 in 20 of the fits that pass this are further off than that.
_MOST_TYPICAL_ERROR = 0.08
# With late entry, all of a stratum's rows stand for its first risk set only if it has no other.
_LAST_RESORT = 1e-9
_EXACT_INSTEAD = "Add strata(site) to the formula, which is exact, and opens no risk set."


def _firsts(group_of: Array) -> Array:
    return np.flatnonzero(np.diff(group_of, prepend=-1))


def _next_in(strata: Array, values: Array) -> Array:
    """Zero for the last of each stratum."""
    return np.asarray((np.roll(values, -1, axis=0).T * (np.diff(strata, append=-1) == 0)).T)


@attrs.frozen(eq=False, slots=False)
class Cells:
    """`counts` are by what happens to a row, and by piece.

    Those who had the competing event are summed over runs of whole cells, `run_of` each cell.
    """

    pieces: Pieces
    counts: Array
    cell_of: Array
    run_of: Array

    def __len__(self) -> int:
        return len(self.run_of)

    @functools.cached_property
    def strata(self) -> Array:
        return np.asarray(self.pieces.strata[_firsts(self.cell_of)])

    @functools.cached_property
    def leaving(self) -> Array:
        return np.asarray(self.counts[:ENTERED].sum(axis=0))

    @functools.cached_property
    def uncensored(self) -> Array:
        return chance_uncensored(self.pieces.strata, self.leaving, self.counts[CENSORED])

    @functools.cached_property
    def _left(self) -> tuple[Array, Array]:
        """The rows at risk before each piece, and after it."""
        net = self.leaving - self.counts[ENTERED]
        later = after(self.pieces.strata, net)
        return later + net, later

    @property
    def at_risk(self) -> Array:
        return np.asarray(self._left[0][_firsts(self.cell_of)])

    def disorder(self, is_wide: Array) -> float:
        """The standard errors by which a fit typically moves, if those pieces are shuffled.

        A row's share of its piece's hazard is then uniform, and each pair's order a toss of a coin.
        """
        events, others = self.pieces.events, np.maximum(self.leaving - 1, 0)
        each = 2 / (self._left[0] + self._left[1] + 1)
        variance = others * events * each * each * (events / 12 + 1 / 2)
        return math.sqrt(algebra.total(variance[is_wide]) / int(events.sum()))

    def added(self, by_piece: Array) -> Array:
        return np.bincount(self.cell_of, by_piece)

    def joined(self, group_of: Array) -> Cells:
        return Cells(self.pieces, self.counts, group_of[self.cell_of], np.unique(group_of))

    def ends(self, starts: Array) -> tuple[Array, Array]:
        """The risk sets at both ends of each cell, with their numbers of rows as a last column."""
        sums = np.column_stack([starts, self.at_risk])
        if self.counts[ENTERED].any():
            firsts = _firsts(self.strata)
            sums[firsts, -1] = np.add.reduceat(self.added(self.leaving), firsts)
            sums[firsts] *= _LAST_RESORT
        return sums, _next_in(self.strata, sums)

    @functools.cached_property
    def _ways(self) -> tuple[Array, Array]:
        """The share of its cell's rows that have entered or left before each piece, and after."""
        cell_of, moved = self.cell_of, self.leaving + self.counts[ENTERED]
        so_far = np.cumsum(moved) - (np.cumsum(moved) - moved)[_firsts(cell_of)][cell_of]
        whole = self.added(moved)[cell_of]
        return (so_far - moved) / whole, so_far / whole

    def doubts(self, sums: _Sums) -> Array:
        """By cell: the variance of a row's being at risk, over the squared risk at each event."""
        table, (way, _) = self.table(sums), self._ways
        risk = table.leaving[:, 0] + table.later[:, 0]
        return self.added(share(share(table.event_weight * way * (1 - way), risk), risk))

    def table(self, sums: _Sums) -> RiskTable:
        cell_of, events = self.cell_of, self.pieces.events
        first, last = (each[cell_of] for each in self.ends(sums.starts))

        def risk_sets(rows: Array, way: Array) -> Array:
            mixed = (1 - way[:, None]) * first + way[:, None] * last
            return np.asarray(mixed[:, :-1] * share(rows, mixed[:, -1])[:, None])

        later = risk_sets(self._left[1], self._ways[1])
        leaving = risk_sets(np.maximum(self._left[0], events), self._ways[0]) - later
        weight = share(sums.event_weight, self.added(events))[cell_of] * events
        if not sums.competing.size:
            return RiskTable(weight, leaving, later)
        kept, run_of = share(self.counts[COMPETING], self.uncensored), self.run_of[cell_of]
        competing = sums.competing[run_of] * share(kept, np.bincount(run_of, kept)[run_of])[:, None]
        table = RiskTable(weight, leaving, later)
        return table.keeping(self.pieces.strata, self.uncensored, competing)


@attrs.frozen(eq=False)
class _Sums:
    """By cell, and `competing` by run. For a stratum's first cell, `starts` has all its rows."""

    event_weight: Array
    starts: Array
    competing: Array


@attrs.frozen(eq=False, kw_only=True)
class PooledLikelihood(Likelihood):
    """`piece_in` is by stratum, then by the interval up to each of `edges`, and then by event.

    `counts` are those of all the strata in each interval.
    """

    edges: Array
    counts: Array
    piece_in: Array
    cells: Cells
    is_exact: bool
    is_replicate: bool

    @property
    def time_groups(self) -> int | None:
        return None if self.is_exact else len(self.cells)

    def stays(self, rows: Rows) -> Stays:
        assert self.follow_up is not None
        course, stratum = self.follow_up.course, self.follow_up.stratum

        def find() -> Stays:
            kinds, strata = course.kinds_at_site(rows), rows.values(stratum).astype(np.intp)

            def piece_at(time: Node, is_event: Array | int) -> Array:
                places = np.searchsorted(self.edges, rows.values(time))
                return np.asarray(self.piece_in[strata, places, is_event])

            stays = Stays(self.cells.pieces, piece_at(course.time, 1 * (kinds == EVENT)))
            if course.competing:
                chances = self.cells.uncensored
                return attrs.evolve(stays, is_kept=kinds == COMPETING, uncensored=chances)
            return attrs.evolve(stays, entry_of=piece_at(course.entry, 0) if course.entry else None)

        return rows.cached((self.follow_up, "pooled"), find)

    def evaluate(self, at: Array) -> Steps[Step | None]:
        sums = yield from ask(RiskSums(self.among, self, at))
        if not (sums.starts[self.cells.at_risk > 0, 0] > 0).all():
            return None
        return (yield from ask(Contributions(self.among, _GivenSums(self, at, self.cells, sums))))

    def check_fit(self, step: Step, root: Array) -> Steps[None]:
        """Finds how far the order within the cells typically moves such a fit, and how far one
        step with cells twice as large moves this one. Either can be small by chance.
        """
        if self.is_exact:
            return
        point, cells = step.point, self.cells
        assert isinstance(point, _GivenSums)
        # If a few of many rows hold most of the risk, the order within their cell matters.
        first, last = cells.ends(point.sums.starts)
        if ((first[:, 0] > 10 * last[:, 0]) & (9 * first[:, -1] < 10 * last[:, -1])).any():
            raise _too_far()
        if self.is_replicate:  # Their mean is typically as near as the first, unlike the worst.
            return
        coarse = _GivenSums(self, point.at, *_in_pairs(cells, point.sums))
        in_units = algebra.product(self.reported.matrix, root)
        errors = algebra.lengths(in_units)
        found, typical = yield from together(
            [
                ask(Contributions(self.among, coarse)),
                ask(TypicalErrors(self.among, point, algebra.product(root, in_units.T))),
            ]
        )
        gradient = found.gradient if found else np.full(len(root), np.inf)
        moves = algebra.product(in_units, algebra.product(root.T, gradient * self.family.size))
        is_near = np.abs(moves) <= _MOST_ERROR * errors
        is_near &= typical <= _MOST_TYPICAL_ERROR * errors
        if len(coarse.cells) == len(cells) or not is_near[1:].all():
            raise _too_far()


def _too_far() -> WithheldError:
    return WithheldError(
        "With the times in groups, so that no sum describes a few patients, the fit could be over "
        f"{_MOST_ERROR} standard errors from the exact one. {_EXACT_INSTEAD}"
    )


def _in_pairs(cells: Cells, sums: _Sums) -> tuple[Cells, _Sums]:
    pair_of = grouped(cells.strata, np.ones(len(cells), np.int64), 2)
    pairs, firsts, competing = cells.joined(pair_of), _firsts(pair_of), sums.competing
    if competing.size:  # A run ends only where a pair does, and then every other one.
        starts = np.flatnonzero(np.isin(firsts, _firsts(cells.run_of)))
        joined = grouped(pairs.strata[starts], np.ones(len(starts), np.int64), 2)
        starts = starts[_firsts(joined)]
        run_of = np.searchsorted(starts, np.arange(len(pairs)), "right") - 1
        into = run_of[pair_of[_firsts(cells.run_of)]]
        competing = np.array([np.bincount(into, column) for column in competing.T]).T
        pairs = attrs.evolve(pairs, run_of=run_of)
    return pairs, _Sums(np.bincount(pair_of, sums.event_weight), sums.starts[firsts], competing)


@attrs.frozen(eq=False)
class _GivenSums(Point):
    cells: Cells
    sums: _Sums

    def derivatives(self, rows: Rows) -> Derivatives:
        pooled = self.likelihood
        assert isinstance(pooled, PooledLikelihood)
        design = pooled.rows(rows)
        predictor = pooled.family.predictor(design, self.at)
        return partial_likelihood(
            design, predictor, pooled.stays(rows), self.cells.table(self.sums)
        )


@attrs.frozen(eq=False)
class RiskSums(Query[_Sums]):
    reveals = "sums of a model's terms over groups of patients who leave follow-up together"

    pooled: PooledLikelihood
    at: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        design, stays, cells = self.pooled.rows(rows), self.pooled.stays(rows), self.pooled.cells
        risk = design.weights * np.exp(self.pooled.family.predictor(design, self.at))
        cell_of, z, competing = cells.cell_of[stays.piece_of], design.z, np.zeros(0)
        leaving = sums_by(cell_of, len(cells), risk, z)
        starts: Array = leaving + after(cells.strata, leaving)
        if stays.entry_of is not None:
            entering = sums_by(cells.cell_of[stays.entry_of], len(cells), risk, z)
            to_come = entering + after(cells.strata, entering)
            to_come[_firsts(cells.strata)] = 0
            starts -= to_come
        if stays.is_kept is not None:
            runs = int(cells.run_of[-1]) + 1
            competing = sums_by(cells.run_of[cell_of], runs, risk * stays.kept_weights, z)
        weight = np.bincount(cell_of, design.weights * design.outcome, len(cells))
        return [weight.astype(np.float64), starts, competing]

    def decode(self, totals: Sequence[Array]) -> _Sums:
        return _Sums(*totals)


@attrs.frozen(eq=False)
class TypicalErrors(Query[Array]):
    """Of each term. A column of `pulls` says how far the gradient moves that term.

    At each event, the gradient is off by the error of the risk set's total times that of its mean.
    Both come from not knowing which of a cell's rows are still there, so their variances are sums
    over the rows, and the root of their product is about the most that is typical.
    """

    reveals = "how much the predicted risks vary within the groups of times, over all the groups"

    point: _GivenSums
    pulls: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        pooled, cells, sums = self.point.likelihood, self.point.cells, self.point.sums
        assert isinstance(pooled, PooledLikelihood)
        design, stays = pooled.rows(rows), pooled.stays(rows)
        risk = design.weights * np.exp(pooled.family.predictor(design, self.point.at))
        (first, last), doubts = cells.ends(sums.starts), cells.doubts(sums)
        both = first + last
        # Unless some enter, the two ends differ by just the cell's rows, whose mean risk is known.
        typical = both if stays.entry_of is not None else first - last
        usual, means = share(typical[:, 0], typical[:, -1]), share(both[:, 1:-1].T, both[:, 0]).T
        variances = np.zeros(1 + self.pulls.shape[1])
        for piece_of in (stays.piece_of, stays.entry_of):
            if piece_of is not None:
                cell_of = cells.cell_of[piece_of]
                terms = risk[:, None] * ((design.z - means[cell_of]) @ self.pulls)
                variances += doubts[cell_of] @ np.column_stack([risk - usual[cell_of], terms]) ** 2
        return [variances]

    def decode(self, totals: Sequence[Array]) -> Array:
        return np.asarray(np.sqrt(totals[0][0] * totals[0][1:]))


@attrs.frozen(eq=False)
class CellSizes(Query[Array]):
    """With late entry, a patient counts only if at risk when the cell starts, and never after it.

    Those who go on in another row would cancel out, in the difference of two risk sets.
    """

    reveals = "the number of patients in each group of times"

    pooled: PooledLikelihood

    def at_site(self, rows: Rows) -> Sequence[Array]:
        cells, stays = self.pooled.cells, self.pooled.stays(rows)
        cell_of, count = cells.cell_of[stays.piece_of], len(cells)
        ids = np.arange(len(rows)) if rows.ids is None else rows.ids.astype(np.int64)
        if stays.entry_of is None:
            return [np.bincount(np.unique(ids * count + cell_of) % count, minlength=count)]
        whose, patient = np.unique(ids * MAX_STRATA + cells.strata[cell_of], return_inverse=True)
        first, last = np.full(len(whose), count), np.zeros(len(whose), np.intp)
        np.minimum.at(first, patient, cells.cell_of[stays.entry_of])
        np.maximum.at(last, patient, cell_of)
        was_there = (first < last) | np.isin(last, _firsts(cells.strata))
        return [np.bincount(last[was_there], minlength=count)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


def with_one_baseline(likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
    follow_up, limits, among = likelihood.follow_up, setting.limits, likelihood.among
    assert follow_up is not None
    if follow_up.strata > MAX_STRATA:
        raise InvalidValueError(f"Without strata(site), a model has at most {MAX_STRATA} strata.")
    strata = [call("==", follow_up.stratum, index) for index in range(follow_up.strata)]
    edges, counts = yield from follow_up.course.tabulate(among, strata, limits.min_cell)
    # An interval of one time is two pieces, its events and then all else. Any other is one.
    is_tie = ~are_wide(edges)
    is_second = is_tie & (np.arange(ENTERED + 1) != EVENT)[:, None]
    halves = np.stack([counts * ~is_second, counts * is_second], axis=-1).swapaxes(0, 1)
    halves[ENTERED] *= follow_up.course.entry is not None
    is_used = halves.any(axis=0)
    number = np.cumsum(is_used).reshape(is_used.shape) - 1
    (stratum_of, place, _), rows = np.nonzero(is_used), halves[:, is_used]
    at_once = is_tie[place] & (follow_up.ties == "breslow")
    pieces = Pieces(stratum_of, edges[place], rows[EVENT], at_once)
    cells = Cells(pieces, rows, np.arange(len(place)), np.arange(len(place)))
    if cells.disorder(~is_tie[place]) > _MOST_ERROR:
        raise _too_far()
    if not limits.are_off:
        # The sum of the weights of a cell's events is opened too, and would be one patient's.
        sizes = pieces.events if likelihood.weights else cells.leaving
        least = max(limits.min_cell, setting.size // _MOST_CELLS)
        cells = cells.joined(grouped(stratum_of, sizes, least))
    pooled = PooledLikelihood(
        **attrs.asdict(likelihood, recurse=False),
        edges=edges,
        counts=counts.sum(axis=0),
        piece_in=np.stack([np.where(is_tie, number[..., 1], number[..., 0]), number[..., 0]], -1),
        cells=cells,
        is_exact=False,
        is_replicate=setting.is_replicate,
    )
    if not limits.are_off:
        cells = yield from _of_enough_patients(pooled, setting)
    if follow_up.course.competing and not limits.are_off:
        cells = _with_runs(cells, setting)
    pooled, run_of = attrs.evolve(pooled, cells=cells), cells.run_of[cells.cell_of]
    is_resolved = is_tie[place] | (rows.sum(axis=0) == 1)
    is_resolved &= np.bincount(run_of)[run_of] == 1
    if is_resolved[rows[:CENSORED].any(axis=0)].all():
        return attrs.evolve(pooled, is_exact=True)
    setting.note(
        RULE,
        f"The fit is approximate: the times are in {len(cells):,} groups, so that no sum over a "
        "risk set describes a few patients or is too large to send.",
        "strata(site) is exact, and opens no risk set.",
    )
    return pooled


def _of_enough_patients(pooled: PooledLikelihood, setting: Setting) -> Steps[Cells]:
    cells, least = pooled.cells, setting.limits.min_cell
    while True:
        patients = cells.added(cells.leaving)
        if setting.has_repeats or cells.counts[ENTERED].any():
            patients = yield from ask(CellSizes(pooled.among, attrs.evolve(pooled, cells=cells)))
        is_first = np.diff(cells.strata, prepend=-1) > 0
        patients = np.where(is_first, patients, np.minimum(patients, cells.at_risk))
        if patients.min() >= least:
            return cells
        joined = cells.joined(grouped(cells.strata, patients, least))
        if len(joined) == len(cells):
            raise WithheldError(f"A stratum has {setting.limits.few}. {_EXACT_INSTEAD}")
        cells = joined


def _with_runs(cells: Cells, setting: Setting) -> Cells:
    """A run's sums, taken from its cells', give those of the others who left in it."""
    competing = cells.added(cells.counts[COMPETING]).astype(np.int64)
    kinds = np.array([competing, cells.added(cells.leaving).astype(np.int64) - competing])
    lengths: list[int] = []
    for stratum in np.unique(cells.strata):
        inside = kinds[:, cells.strata == stratum]
        if any(map(setting.limits.is_thin, inside.sum(axis=1).tolist())):
            raise WithheldError(
                f"In a stratum, {setting.limits.few} had the competing event, or did not. "
                f"{_EXACT_INSTEAD}"
            )
        lengths += map(len, setting.limits.join_thin(*inside.tolist()))
    return attrs.evolve(cells, run_of=np.repeat(np.arange(len(lengths)), lengths))
