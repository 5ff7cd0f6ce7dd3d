"""Cox's model with one baseline for all sites, which opens sums over the pooled risk sets.

The sites know the order of all the times, but two neighbouring risk sets often differ by one
patient. So they open sums only over *cells* of enough patients, and take each of a cell's pieces to
hold a share in proportion to its rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.models.likelihood import Contributions, Derivatives, Likelihood, Point, Step
from fedcomp.analytics.models.risk_sets import (
    EVENT_WEIGHT,
    RISK,
    Pieces,
    partial_likelihood,
    sums_by,
)
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import RULE, WithheldError
from fedcomp.analytics.queries import algebra, times
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import call

MAX_STRATA = 32
_MOST_CELLS = 1000
# In standard errors.
_MOST_ERROR = 0.1
_EXACT_INSTEAD = "Add strata(site) to the formula, which is exact, and opens no risk set."


@attrs.frozen(eq=False, kw_only=True)
class PooledLikelihood(Likelihood):
    """`piece_in` is by stratum, then by the bin that ends at each of `edges`, and then by event."""

    edges: Array
    piece_in: Array
    pieces: Pieces
    piece_rows: Array
    cell_of: Array
    is_exact: bool

    @property
    def cells(self) -> int:
        return int(self.cell_of[-1]) + 1

    @property
    def time_groups(self) -> int | None:
        return None if self.is_exact else self.cells

    def piece_of(self, rows: Rows) -> Array:
        def find() -> Array:
            assert self.follow_up is not None
            nodes = self.follow_up.stratum, self.follow_up.time, self.outcome
            stratum, time, event = map(rows.values, nodes)
            bins = np.searchsorted(self.edges, time)
            return np.asarray(self.piece_in[stratum.astype(np.intp), bins, event.astype(np.intp)])

        return rows.cached((self.follow_up, "pieces"), find)

    def evaluate(self, at: Array) -> Steps[Step | None]:
        sums = yield from ask(RiskSums(self.among, self, at))
        if not (sums[:, RISK] > 0).all():
            return None
        return (yield from ask(Contributions(self.among, _GivenSums(self, at, self.cell_of, sums))))

    def check_fit(self, step: Step, root: Array) -> Steps[None]:
        """Takes one step of the fit with cells twice as large, to see how far that moves it."""
        if self.is_exact:
            return
        point = step.point
        assert isinstance(point, _GivenSums)
        is_first = np.diff(self.cell_of, prepend=-1) > 0
        pair_of = _grouped(self.pieces.strata[is_first], np.ones(self.cells, np.int64), 2)
        sums = np.array([np.bincount(pair_of, column) for column in point.sums.T]).T
        coarse = _GivenSums(self, point.at, pair_of[self.cell_of], sums)
        found = yield from ask(Contributions(self.among, coarse))
        in_units = algebra.product(self.reported.matrix, root)
        gradient = found.gradient if found else np.full(len(root), np.inf)
        moves = algebra.product(in_units, algebra.product(root.T, gradient * self.family.size))
        is_near = np.abs(moves) <= _MOST_ERROR * algebra.lengths(in_units)
        if pair_of[-1] + 1 == self.cells or not is_near[1:].all() or self._has_cliff(point.sums):
            raise WithheldError(
                "With the times in groups, so that no sum describes a few patients, the fit could "
                f"be over {_MOST_ERROR} standard errors from the exact one. {_EXACT_INSTEAD}"
            )

    def _has_cliff(self, sums: Array) -> bool:
        """If a few of many rows hold most of the risk, the order within their cell matters."""
        rows, strata = np.bincount(self.cell_of, self.piece_rows), self.pieces.strata
        cells = Pieces(strata[np.diff(self.cell_of, prepend=-1) > 0], rows, rows)
        holds_most = sums[:, RISK] > 9 * cells.after(sums[:, RISK])
        return bool((holds_most & (9 * rows < cells.after(rows))).any())


@attrs.frozen(eq=False)
class _GivenSums(Point):
    cell_of: Array
    sums: Array

    def derivatives(self, rows: Rows) -> Derivatives:
        pooled = self.likelihood
        assert isinstance(pooled, PooledLikelihood)

        def shares(sizes: Array) -> Array:
            return np.asarray(sizes / np.maximum(np.bincount(self.cell_of, sizes), 1)[self.cell_of])

        sums = self.sums[self.cell_of] * shares(pooled.piece_rows)[:, None]
        sums[:, EVENT_WEIGHT] = self.sums[self.cell_of, EVENT_WEIGHT] * shares(pooled.pieces.events)
        own = pooled.rows(rows)
        predictor = pooled.family.predictor(own, self.at)
        return partial_likelihood(own, predictor, pooled.piece_of(rows), pooled.pieces, sums)


@attrs.frozen(eq=False)
class RiskSums(Query[Array]):
    reveals = "sums of a model's terms over groups of patients who leave follow-up together"

    pooled: PooledLikelihood
    at: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        pooled, own = self.pooled, self.pooled.rows(rows)
        cell_of = pooled.cell_of[pooled.piece_of(rows)]
        return [sums_by(cell_of, pooled.cells, own, pooled.family.predictor(own, self.at))]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class CellSizes(Query[Array]):
    reveals = "the number of patients in each group of times"

    pooled: PooledLikelihood

    def at_site(self, rows: Rows) -> Sequence[Array]:
        cells, cell_of = self.pooled.cells, self.pooled.cell_of[self.pooled.piece_of(rows)]
        if (ids := rows.ids) is not None:
            cell_of = np.unique(ids.astype(np.int64) * cells + cell_of) % cells
        return [np.bincount(cell_of, minlength=cells)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


def _grouped(strata: Array, sizes: Array, least: int) -> Array:
    """Numbers runs of at least that size within each stratum. What is left joins the last."""
    group_of, first = np.zeros(len(sizes), np.intp), 0
    for stratum in np.unique(strata):
        members, size, group = np.flatnonzero(strata == stratum), 0, first
        for index in members.tolist():
            group_of[index], size = group, size + sizes[index]
            if size >= least:
                group, size = group + 1, 0
        group_of[members] = np.minimum(group_of[members], max(group - 1, first))
        first = max(group, first + 1)
    return group_of


def with_one_baseline(likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
    follow_up, limits, among = likelihood.follow_up, setting.limits, likelihood.among
    assert follow_up is not None
    if follow_up.strata > MAX_STRATA:
        raise InvalidValueError(f"Without strata(site), a model has at most {MAX_STRATA} strata.")
    time, event = follow_up.time, likelihood.outcome
    bins = yield from times.find_times(among, time, event, each_exactly=False)
    counts = bins.counts[None]
    if follow_up.strata > 1:
        strata = [call("==", follow_up.stratum, index) for index in range(follow_up.strata)]
        through = yield from times.count_through(among, time, event, strata, bins.high)
        counts = np.diff(through, axis=-1, prepend=0)
    # A bin of one time is two pieces, its events and then the censored. Any other is one.
    events, censored, is_tie = counts[:, 0], counts[:, 1], bins.is_one_value
    rows = np.stack([events + censored * ~is_tie, censored * is_tie], axis=-1)
    is_used = rows > 0
    number = np.cumsum(is_used).reshape(rows.shape) - 1
    stratum_of, bin_of, _ = np.nonzero(is_used)
    pieces = Pieces(
        stratum_of,
        np.stack([events, 0 * events], axis=-1)[is_used],
        is_tie[bin_of] & (follow_up.ties == "breslow"),
    )
    least = 1 if limits.are_off else max(limits.min_cell, setting.size // _MOST_CELLS)
    # The sum of the weights of a cell's events is opened too, and would be one patient's weight.
    sizes = pieces.events if likelihood.weights and not limits.are_off else rows[is_used]
    pooled = PooledLikelihood(
        **attrs.asdict(likelihood, recurse=False),
        edges=bins.high,
        piece_in=np.stack([np.where(is_tie, number[..., 1], number[..., 0]), number[..., 0]], -1),
        pieces=pieces,
        piece_rows=rows[is_used],
        cell_of=_grouped(stratum_of, sizes, least),
        is_exact=False,
    )
    pooled = yield from _of_enough_patients(pooled, setting)
    is_alone = np.bincount(pooled.cell_of)[pooled.cell_of] == 1
    is_resolved = is_alone & (is_tie[bin_of] | (pooled.piece_rows == 1))
    if is_resolved[pieces.events > 0].all():
        return attrs.evolve(pooled, is_exact=True)
    setting.note(
        RULE,
        f"The fit is approximate: the times are in {pooled.cells:,} groups, so that no sum over a "
        "risk set describes a few patients or is too large to send.",
        "strata(site) is exact, and opens no risk set.",
    )
    return pooled


def _of_enough_patients(pooled: PooledLikelihood, setting: Setting) -> Steps[PooledLikelihood]:
    while True:
        patients = np.bincount(pooled.cell_of, pooled.piece_rows).astype(np.int64)
        if setting.has_repeats:
            patients = yield from ask(CellSizes(pooled.among, pooled))
        if not any(map(setting.limits.is_thin, patients.tolist())):
            return pooled
        strata = pooled.pieces.strata[np.diff(pooled.cell_of, prepend=-1) > 0]
        joined = _grouped(strata, patients, setting.limits.min_cell)
        if joined[-1] + 1 == pooled.cells:
            raise WithheldError(f"A stratum has {setting.limits.few}. {_EXACT_INSTEAD}")
        pooled = attrs.evolve(pooled, cell_of=joined[pooled.cell_of])
