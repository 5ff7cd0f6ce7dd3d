"""One site's share of Cox's partial likelihood, given the sums over the risk sets.

Rows are in *pieces*, in the order in which they leave follow-up. A risk set is a piece, with all
the later ones of its stratum. By Efron's method, each of a piece's events finds a larger share of
that piece gone. A row that enters late is taken out again at the piece where it enters.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import attrs
import numpy as np

from fedcomp.analytics.models.course import CENSORED, COMPETING, EVENT, share
from fedcomp.analytics.models.likelihood import Derivatives, ModelRows, weighted_products
from fedcomp.core.values import Array

TIES = ("efron", "breslow")


@attrs.frozen(eq=False, slots=False)
class Pieces:
    """Each one's stratum, time and number of events, which may be at once, as Breslow's are."""

    strata: Array
    times: Array
    events: Array
    are_at_once: Array

    @functools.cached_property
    def of_event(self) -> Array:
        return np.repeat(np.arange(len(self.events)), self.events)

    @functools.cached_property
    def still_there(self) -> Array:
        """For each event, the share of its piece that has not left."""
        place = (
            np.arange(len(self.of_event)) - (np.cumsum(self.events) - self.events)[self.of_event]
        )
        gone = place / self.events[self.of_event]
        return np.where(self.are_at_once[self.of_event], 1.0, 1 - gone)

    def over_events(self, values: Array) -> Array:
        return np.bincount(self.of_event, values, len(self.events))


def _spans(strata: Array) -> list[tuple[int, int]]:
    ends = [0, *(np.flatnonzero(np.diff(strata)) + 1), len(strata)]
    return [(start, end) for start, end in itertools.pairwise(ends) if start < end]


def before(strata: Array, values: Array) -> Array:
    """For each piece, the sum over the earlier ones of its stratum."""
    sums = np.zeros(values.shape)
    for start, end in _spans(strata):
        np.cumsum(values[start : end - 1], axis=0, out=sums[start + 1 : end])
    return sums


def after(strata: Array, values: Array) -> Array:
    sums = np.zeros(values.shape)
    for start, end in _spans(strata):
        np.cumsum(values[start + 1 : end][::-1], axis=0, out=sums[start : end - 1][::-1])
    return sums


def chance_uncensored(strata: Array, leaving: Array, censored: Array) -> Array:
    """Kaplan and Meier's estimate, at the start of each piece. The censored leave it last."""
    later = after(strata, leaving)
    kept, chances = share(later, later + censored), np.ones(len(strata))
    for start, end in _spans(strata):
        np.cumprod(kept[start : end - 1], out=chances[start + 1 : end])
    return chances


def sums_by(group_of: Array, count: int, risk: Array, z: Array) -> Array:
    """Of the risk, and of the risk times each of the terms."""
    columns = itertools.chain([risk], (risk * term for term in z.T))
    return np.array([np.bincount(group_of, each, count) for each in columns], np.float64).T


@attrs.frozen(eq=False)
class RiskTable:
    """By piece: its events' weight, and `sums_by` of those who leave in it and who are left."""

    event_weight: Array
    leaving: Array
    later: Array

    def keeping(self, strata: Array, uncensored: Array, competing: Array) -> RiskTable:
        """In Fine and Gray's model, one who had the competing event stays until censored.

        That time is unknown, so their weight falls with the chance of being `uncensored`. The sums
        of the `competing` rows have been divided by that chance at their own time.
        """
        here, earlier = (uncensored[:, None] * v for v in (competing, before(strata, competing)))
        return RiskTable(self.event_weight, self.leaving - here, self.later + here + earlier)


@attrs.frozen(eq=False)
class Stays:
    """The pieces where one site's rows leave and enter, and which had the competing event."""

    pieces: Pieces
    piece_of: Array
    entry_of: Array | None = None
    is_kept: Array | None = None
    uncensored: Array | None = None

    @classmethod
    def within_site(cls, rows: ModelRows) -> Stays:
        return rows.source.cached(rows.follow_up, lambda: _in_order(rows))

    def net_sums(self, risk: Array, z: Array) -> Array:
        sums = sums_by(self.piece_of, len(self.pieces.events), risk, z)
        return sums if self.entry_of is None else sums - sums_by(self.entry_of, len(sums), risk, z)

    @property
    def kept_weights(self) -> Array:
        assert self.is_kept is not None and self.uncensored is not None
        return np.asarray(self.is_kept / self.uncensored[self.piece_of])

    def table(self, rows: ModelRows, risk: Array) -> RiskTable:
        strata, sums = self.pieces.strata, self.net_sums(risk, rows.z)
        weight = np.bincount(self.piece_of, rows.weights * rows.outcome, len(strata))
        table = RiskTable(weight, sums, after(strata, sums))
        if self.uncensored is None:
            return table
        competing = sums_by(self.piece_of, len(strata), risk * self.kept_weights, rows.z)
        return table.keeping(strata, self.uncensored, competing)

    def over_stay(self, whole: Array, partly: Array) -> Array:
        """Adds up, for each row, `whole` for the pieces it outlasts and `partly` for its own."""
        strata = self.pieces.strata
        through: Array = before(strata, whole) + partly
        found: Array = through[self.piece_of]
        if self.entry_of is not None:
            found -= through[self.entry_of]
        if self.uncensored is not None:
            faded = (whole.T * self.uncensored).T
            rest: Array = after(strata, faded) + faded - (partly.T * self.uncensored).T
            found += (rest[self.piece_of].T * self.kept_weights).T
        return np.asarray(found)


def _in_order(rows: ModelRows) -> Stays:
    """Whoever is censored at the time of an event was at risk of it, and so leaves later."""
    follow_up, source, count = rows.follow_up, rows.source, len(rows.outcome)
    assert follow_up is not None
    course, stratum = follow_up.course, source.values(follow_up.stratum)
    kinds = course.kinds_at_site(source)
    keys = np.array([kinds != EVENT, source.values(course.time), stratum])
    if course.entry:
        keys = np.hstack([keys, [np.ones(count), source.values(course.entry), stratum]])
    keys = keys[:, order := np.lexsort(keys)]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    places = np.empty(len(order), np.intp)
    places[order] = np.cumsum(is_first) - 1
    piece_of, (_, times, strata) = places[:count], keys[:, is_first]
    events = np.bincount(piece_of[kinds == EVENT], minlength=len(times))
    pieces = Pieces(strata, times, events, np.full(len(events), follow_up.ties == "breslow"))
    if not course.competing:
        return Stays(pieces, piece_of, places[count:] if course.entry else None)
    censored = np.bincount(piece_of[kinds == CENSORED], minlength=len(times))
    chances = chance_uncensored(strata, np.bincount(piece_of, minlength=len(times)), censored)
    return Stays(pieces, piece_of, None, kinds == COMPETING, chances)


@attrs.frozen(eq=False, kw_only=True)
class OfRiskSets(Derivatives):
    """`weighed` gives them again, with each piece's events counting by some factor."""

    stays: Stays
    weighed: Callable[[Array], Derivatives]


def partial_likelihood(
    rows: ModelRows, predictor: Array, stays: Stays, pooled: RiskTable | None = None
) -> OfRiskSets:
    """The risk sets are the site's own, unless the `pooled` sums are given.

    Each row is taken about the risk sets' means. So if the sums are a little off, the gradient is
    off only by the product of two such errors.
    """
    z, pieces, piece_of = rows.z, stays.pieces, stays.piece_of
    at, there, count = pieces.of_event, pieces.still_there, np.maximum(pieces.events, 1)
    risk, events = rows.weights * np.exp(predictor), rows.weights * rows.outcome
    here = stays.table(rows, risk)
    sums = pooled or here
    total, total_here = (there * each.leaving[at, 0] + each.later[at, 0] for each in (sums, here))
    hazard = (sums.event_weight / count)[at] / total
    # Only the pieces that have events matter from here on.
    busy, place = np.flatnonzero(pieces.events), (np.cumsum(pieces.events > 0) - 1)[at]
    leaving, later = sums.leaving[busy, 1:], sums.later[busy, 1:]
    leaving_here, later_here = here.leaving[busy, 1:], here.later[busy, 1:]

    def means_times(factor: Array) -> Array:
        """By piece, the sum over its events of `factor` times the risk set's mean of the terms."""
        near, far = (np.bincount(place, factor * each / total, len(busy)) for each in (there, 1))
        return np.asarray(near[:, None] * leaving + far[:, None] * later)

    def spread_out(values: Array) -> Array:
        by_piece = np.zeros((len(count), z.shape[1]))
        by_piece[busy] = values
        return by_piece

    def weighed(factors: Array) -> Derivatives:
        rate, seen = hazard * factors[at], events * factors[piece_of]
        expected = risk * stays.over_stay(*map(pieces.over_events, (rate, rate * there)))
        drifts, due = (means_times(rate), means_times(rate * there)), rate * total_here
        cross = later_here.T @ drifts[0] + leaving_here.T @ drifts[1]
        squares = leaving.T @ means_times(due * there / total) + later.T @ means_times(due / total)
        weight = (here.event_weight * factors / count)[at]

        def scores() -> Array:
            mean = spread_out(means_times(1 / count[at]))[piece_of]
            drift = stays.over_stay(*map(spread_out, drifts))
            pulls = (seen - expected)[:, None] * z - seen[:, None] * mean
            return np.asarray(pulls + risk[:, None] * drift)

        return Derivatives(
            hessian=weighted_products(z, expected) - cross - cross.T + squares,
            gradient=(seen - expected) @ z + means_times(due - weight).sum(axis=0),
            loss=float(weight @ np.log(total) - seen @ predictor),
            scores=scores,
        )

    plain = attrs.asdict(weighed(np.ones(len(count))), recurse=False)
    return OfRiskSets(**plain, stays=stays, weighed=weighed)
