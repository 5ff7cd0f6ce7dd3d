"""The pooled times of events and of censoring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.queries.grids import cover
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.search import Bins, Times, search, with_points_just_under
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import is_composite
from fedcomp.tables.spelling import LARGEST

_DIGITS = 10
_DECADES = [0.0, *(float(f"1e{power}") for power in range(-_DIGITS, 16))]
# Ninety cut points in each of the likeliest decades save a round.
_START = [*_DECADES, *(float(f"{n}e{power}") for power in range(-2, 4) for n in range(10, 100))]
_COARSE_START = [0.0, *(float(f"{n}e{power}") for power in range(-_DIGITS, 16) for n in (1, 2, 5))]
# Of a search for bins: the most rounds, about the most bins, and the cut points that seek a tie.
_ROUNDS, _MOST_BINS, _TIE_POINTS = 7, 2000, 103


def tied(time: Node) -> Node:
    """Times that differ only by round-off, as 60.3 - 60 and 0.3 do, become the same."""
    places = call("-", _DIGITS - 1, call("floor", call("log10", call("abs", time))))
    return call("coalesce", call("round", time, call("min", places, _DIGITS)), time)


@attrs.frozen(eq=False)
class Variety(Query[Array]):
    """Up to each edge from the last: the rows, each site's different values, and sites with two."""

    reveals = "how many of the times in a bin are tied, where they are made from several columns"

    nodes: Sequence[Node]
    edges: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        def merge() -> tuple[Array, Array]:
            values = np.sort(np.concatenate([*map(rows.in_order, self.nodes)]), kind="stable")
            return values, values[np.diff(values, prepend=-np.inf) > 0]

        found = rows.cached(("variety", *self.nodes), merge)
        sizes, distinct = (np.diff(np.searchsorted(each, self.edges, "right")) for each in found)
        return [np.array([sizes, distinct, distinct > 1])]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


def are_binned(time: Node, entry: Node | None, min_cell: int) -> bool:
    """A time that is made from several columns can identify its patient."""
    return min_cell > 1 and any(map(is_composite, filter(None, [time, entry])))


def queries_for(time: Node, entry: Node | None = None) -> list[type[Query[Any]]]:
    return [Times, Variety] if are_binned(time, entry, 2) else [Times]


def find_times(
    among: Patients,
    time: Node,
    event: Node,
    entry: Node | None = None,
    *,
    each_exactly: bool,
    min_cell: int,
) -> Steps[Bins]:
    """Finds the order of the events and the censored rows. Its counts have the events first.

    If they `are_binned`, it finds only bins of about twice `min_cell` times, of entry or of exit.
    """
    kinds = (event, call("not", event))
    if are_binned(time, entry, min_cell):
        return _find_bins(among, [time, *filter(None, [entry])], kinds, min_cell)

    def is_wanted(bins: Bins) -> Array:
        return np.asarray((bins.counts[0] > 0) & (each_exactly | (bins.rows > 1)))

    return search(Times, among, time, kinds, _START, is_wanted)


def _find_bins(
    among: Patients, nodes: Sequence[Node], kinds: tuple[Node, ...], min_cell: int
) -> Steps[Bins]:
    """Cuts only crowded bins, and closes in on a value only if it seems that many share it."""
    points = [-LARGEST, LARGEST, *_COARSE_START]
    for _ in range(_ROUNDS):
        edges = np.unique(points)
        through, variety = yield from together(
            [ask(Times(among, nodes[0], edges, kinds)), ask(Variety(among, nodes, edges))]
        )
        (rows, distinct, varied), is_used = variety[:, variety[0] > 0], variety[0] > 0
        bins = Bins(edges[:-1][is_used], edges[1:][is_used], np.diff(through)[:, is_used])
        size = max(2 * min_cell, int(rows.sum()) // _MOST_BINS)
        has_ties = (rows >= min_cell) & (2 * distinct <= rows)
        is_split = (has_ties | (2 * rows >= 3 * size)) & ~bins.is_one_value
        if not is_split.any():
            break
        points = [*bins.low, *bins.high]
        for index in np.flatnonzero(is_split):
            low, high = float(bins.low[index]), float(bins.high[index])
            if has_ties[index] and not varied[index]:
                grid = [*with_points_just_under(cover(low, high, _TIE_POINTS))]
            else:
                grid = cover(low, high, 3 + max(3, int(distinct[index]) // size))
            if has_ties[index]:
                grid += [*with_points_just_under([high])]
            points += [point for point in grid if low < point < high]
    return bins


def count_kinds(
    among: Patients, time: Node, kinds: Sequence[Node], groups: Sequence[Node], edges: Array
) -> Steps[Array]:
    """The rows at or under each edge: by group, then kind, and then edge."""
    parts = tuple(call("and", group, kind) for group in groups for kind in kinds)
    through = yield from ask(Times(among, time, edges, parts))
    return through.reshape(len(groups), len(kinds), -1)


def grouped(strata: Array, sizes: Array, least: int) -> Array:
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
