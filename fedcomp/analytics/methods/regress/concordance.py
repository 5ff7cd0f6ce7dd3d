"""Harrell's concordance: how often the first of two rows to have the event had the higher risk.

Pairs are counted in a table of times by risks. Each site compares its own rows in a fine table.
Pairs across sites come from a coarse one that the sites open, and what the coarse table misses is
taken to be what it misses within the sites.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.models.pooled_baseline import PooledLikelihood
from fedcomp.analytics.models.risk_sets import Pieces, Stays, after, before
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.grids import even_bins
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.values import Array

# The most groups of times, and the most cells, of a site's own table and of one that is opened.
_FINE_TIMES, _FINE_CELLS = 2**10, 2**21
_OPENED_TIMES, _OPENED_CELLS = 2**7, 2**15
# Risks that differ by less are tied.
_DECIMALS = 9


@attrs.frozen(eq=False)
class _Groups:
    """Of pieces. Each ends with one that has events, or with its stratum."""

    of_piece: Array
    strata: Array

    @classmethod
    def of(cls, pieces: Pieces, most: int | None = None) -> _Groups:
        has_events = pieces.events > 0
        earlier: Array = np.cumsum(has_events) - has_events
        if most and has_events.sum() > most:
            earlier = (np.cumsum(pieces.events) - pieces.events) * most // pieces.events.sum()
        is_first = (np.diff(earlier, prepend=-1) > 0) | (np.diff(pieces.strata, prepend=-1) != 0)
        return cls(np.cumsum(is_first) - 1, pieces.strata[is_first])

    def table(self, stays: Stays, is_event: Array, bin_of: Array, bins: int) -> Array:
        """The events, those who leave less those who enter, and any who had a competing event."""

        def count(piece_of: Array, chosen: Array | slice) -> Array:
            cells = (self.of_piece[piece_of] * bins + bin_of)[chosen]
            return np.bincount(cells, minlength=len(self.strata) * bins).reshape(-1, bins)

        net = count(stays.piece_of, slice(None))
        if stays.entry_of is not None:
            net -= count(stays.entry_of, slice(None))
        kept = [] if stays.is_kept is None else [count(stays.piece_of, stays.is_kept)]
        return np.array([count(stays.piece_of, is_event), net, *kept])

    def pairs(self, table: Array) -> Array:
        """Those in the right order less those in the wrong one, and all that can be compared."""
        events, at_risk = table[0], after(self.strata, table[1])
        for kept in table[2:]:
            at_risk += before(self.strata, kept) + kept
        through = np.cumsum(at_risk, axis=1)
        lead = 2 * through - at_risk - through[:, -1:]
        # Whole numbers, whose sums are exact in any order.
        return np.array(
            [np.sum(events * each.astype(np.int64)) for each in (lead, through[:, -1:])]
        )


@attrs.frozen(eq=False)
class Pairs(Query[float | None]):
    """For one baseline, the opened table has `groups` of times, and risks cut at `edges`."""

    reveals = "how many pairs a model puts in order, and patients by groups of time and of risk"

    point: Point
    groups: _Groups | None = None
    edges: Array = attrs.field(factory=lambda: np.zeros(0))

    def at_site(self, rows: Rows) -> Sequence[Array]:
        likelihood, scores = self.point.likelihood, self.point.predictor(rows).round(_DECIMALS)
        pooled = likelihood.stays(rows) if isinstance(likelihood, PooledLikelihood) else None
        is_event, stays = self.point.outcome(rows) > 0, pooled
        # Pooled pieces that are as fine as the table save sorting the rows.
        if stays is None or np.count_nonzero(stays.pieces.events) < 4 * _FINE_TIMES:
            stays = Stays.within_site(likelihood.rows(rows))
        every, fine = (_Groups.of(stays.pieces, most) for most in (None, _FINE_TIMES))
        distinct, ranks = np.unique(scores, return_inverse=True)
        bins = max(min(len(distinct), _FINE_CELLS // max(len(fine.strata), 1)), 1)
        bin_of = ranks * bins // max(len(distinct), 1)
        # Pairs that even the fine table cannot tell apart count as ties.
        lead, _ = fine.pairs(fine.table(stays, is_event, bin_of, bins))
        _, count = every.pairs(every.table(stays, is_event, 0 * ranks, 1))
        if self.groups is None or pooled is None:
            return [np.array([lead, count], np.float64)]
        bin_of = np.searchsorted(self.edges, scores)
        table = self.groups.table(pooled, is_event, bin_of, len(self.edges) + 1)
        return [np.array([lead, count, *self.groups.pairs(table)], np.float64), table]

    def decode(self, totals: Sequence[Array]) -> float | None:
        lead, count, *coarse = totals[0].tolist()
        if not count > 0:
            return None
        somers: float = lead / count
        if self.groups and coarse[1] > 0:
            all_lead, all_count = self.groups.pairs(totals[1]).tolist()
            somers += all_lead / all_count - coarse[0] / coarse[1]
        return min(max((1 + somers) / 2, 0.0), 1.0)


def measure(bound: Bound, fitted: Fitted) -> Steps[float | None]:
    """Rows count equally, whatever their weights."""
    likelihood, at = fitted.likelihood, fitted.fit.at
    if not isinstance(likelihood, PooledLikelihood):
        return ask(Pairs(bound.patients, fitted.point))
    limits, pieces = bound.limits, likelihood.cells.pieces
    strata = len(np.unique(pieces.strata))
    side = max(math.isqrt(bound.size.patients // (limits.bin_size * strata)), 2)
    groups = _Groups.of(
        pieces, _OPENED_TIMES if limits.are_off else min(side * strata, _OPENED_TIMES)
    )
    most = _OPENED_CELLS // len(groups.strata)
    bins = min(8 * bound.size, most) if limits.are_off else min(side, _OPENED_TIMES)
    # In an orthonormal basis, the coefficients give the scores' SD, about a mean of 0.
    quartile = 0.64 * math.sqrt(algebra.dot(at, at) + (0.25 if likelihood.offset else 0))
    edges = even_bins(1e-7, quartile, quartile, bins)
    return ask(Pairs(bound.patients, fitted.point, groups, edges))
