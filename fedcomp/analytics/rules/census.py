"""The counts that the rules need before anything else is summed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

_CODES = (0, 1, 2)


@attrs.frozen(eq=False)
class Extent:
    """`complete` counts the rows that sites hold back too, and `with_several` the sites that have
    more than one patient, as a single patient does not stand for a site.
    """

    size: Count
    complete: Count
    sites: list[str]
    with_several: int


@attrs.frozen(eq=False)
class HowMany(Query[Extent]):
    reveals = "the number of patients in each analysis, and which sites have any"

    sites: tuple[str, ...]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        sizes, is_here = np.zeros(5, np.int64), np.array(self.sites) == rows.site
        if len(rows.marked):
            sizes[:2] = rows.table.size(rows.marked)
            sizes[2:4] = rows.table.size(rows.table.marks(self._in_full))
            sizes[4] = sizes[1] > 1
        return [sizes, is_here & (len(rows) > 0)]

    @property
    def _in_full(self) -> Patients:
        return attrs.evolve(self.among, in_full=True)

    def decode(self, totals: Sequence[Array]) -> Extent:
        rows, patients, all_rows, all_patients, with_several = totals[0].tolist()
        sites = [site for site, has_rows in zip(self.sites, totals[1], strict=True) if has_rows]
        complete = Count(all_rows, all_patients, self._in_full)
        return Extent(Count(rows, patients, self.among), complete, sites, with_several)


@attrs.frozen
class Gaps:
    """Of a column, among the study's patients. It `follows_inputs` if it is missing in just the
    rows in which one of the columns that it is made from is. `codes` are those of 0, 1 and 2 that
    it has, with None for any other value.
    """

    missing: int
    present: int
    sites: int
    follows_inputs: bool
    codes: frozenset[int | None]
    rows: int


@attrs.frozen(eq=False)
class WhatIsMissing(Query[Gaps]):
    reveals = "the number of missing values in each column, and whether it holds only codes"

    node: Node
    inputs: tuple[Node, ...]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        values, lacks_input = rows.values(self.node), np.zeros(len(rows), np.bool_)
        is_missing = np.isnan(values)
        for each in self.inputs:
            lacks_input |= np.isnan(rows.values(each))
        missing, ids = np.count_nonzero(is_missing), rows.ids
        present = len(rows) - missing if ids is None else len(np.unique(ids[~is_missing]))
        coded = [np.count_nonzero(values == code) for code in _CODES]
        return [
            np.array([missing, present, present > 0, (is_missing != lacks_input).any(), len(rows)]),
            np.array([*coded, len(rows) - missing - sum(coded)]) > 0,
        ]

    def decode(self, totals: Sequence[Array]) -> Gaps:
        missing, present, sites, departures, rows = totals[0].tolist()
        codes = frozenset(itertools.compress([*_CODES, None], totals[1]))
        return Gaps(missing, present, sites, not departures, codes, rows)


@attrs.frozen(eq=False)
class Flow(Query[list[tuple[int, int]]]):
    """The rows and the patients in all, and then after each criterion."""

    reveals = "the number of patients that each criterion leaves"

    criteria: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if not len(rows.marked):
            return [np.zeros((self.criteria + 1, 2), np.int64)]
        return [np.array([rows.table.size(marked) for marked in rows.table.flow])]

    def decode(self, totals: Sequence[Array]) -> list[tuple[int, int]]:
        return [(rows, patients) for rows, patients in totals[0].tolist()]
