"""Counts that know which patients they are about."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Self

import attrs
import numpy as np

from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, has


class Count(int):
    """The number of rows, `among` some patients, that meet all of `conditions` and `ranges`.

    `conditions` are the analyst's, and `ranges` are bins that fedcomp chose. In a result, it is
    published only if the rules allow. Of two that cannot both be, the one that `gives_way` more is
    hidden.
    """

    patients: int
    among: Patients
    conditions: tuple[Node, ...]
    ranges: tuple[Node, ...]
    gives_way: int = 0

    def __new__(
        cls,
        rows: int,
        patients: int,
        among: Patients,
        conditions: Sequence[Node] = (),
        ranges: Sequence[Node] = (),
    ) -> Self:
        count = super().__new__(cls, rows)
        count.patients, count.among, count.ranges = int(patients), among, tuple(ranges)
        count.conditions = tuple(each for each in conditions if each != EVERYONE)
        return count


def tally(bins: Array, size: int, ids: Array | None) -> tuple[Array, Array]:
    """The rows and the patients in each bin."""
    rows = np.bincount(bins, minlength=size)
    if ids is None:
        return rows, rows
    return rows, np.bincount(np.unique(ids.astype(np.int64) * size + bins) % size, minlength=size)


@attrs.frozen(eq=False)
class Counts(Query[list[list[Count]]]):
    """For each group, the rows that meet each condition."""

    reveals = "numbers of patients in groups and categories, small ones included"

    conditions: Collection[Node] = (EVERYONE,)
    groups: Collection[Node] = (EVERYONE,)

    def at_site(self, rows: Rows) -> Sequence[Array]:
        counts = np.zeros((len(self.groups), len(self.conditions), 2), np.int64)
        members, ids = [rows.meet(group) for group in self.groups], rows.ids
        for place, condition in enumerate(self.conditions):
            meets = rows.meet(condition)
            for index, member in enumerate(members):
                both = meets & member
                counts[index, place] = np.count_nonzero(both)
                if ids is not None:
                    counts[index, place, 1] = len(np.unique(ids[both]))
        return [counts]

    def decode(self, totals: Sequence[Array]) -> list[list[Count]]:
        return [
            [
                Count(rows, patients, self.among, (group, condition))
                for condition, (rows, patients) in zip(self.conditions, line, strict=True)
            ]
            for group, line in zip(self.groups, totals[0].tolist(), strict=True)
        ]


@attrs.frozen(eq=False)
class Tabulation(Query[list[list[Count]]]):
    """For each group, the rows under the first of `edges`, then from each edge up to the next."""

    reveals = Counts.reveals

    node: Node
    edges: Sequence[float]
    groups: Collection[Node] = (EVERYONE,)
    are_levels: bool = False

    @classmethod
    def of_levels(
        cls, among: Patients, node: Node, levels: int, groups: Sequence[Node] = (EVERYONE,)
    ) -> Tabulation:
        """For a column whose values are 0, 1 and so on."""
        return cls(among, node, [level + 0.5 for level in range(levels - 1)], groups, True)

    def at_site(self, rows: Rows) -> Sequence[Array]:
        values, ids = rows.values(self.node), rows.ids
        bins, is_present = np.searchsorted(self.edges, values, side="right"), ~np.isnan(values)
        members = (rows.meet(group) & is_present for group in self.groups)
        size = len(self.edges) + 1
        return [np.array([tally(bins[m], size, None if ids is None else ids[m]) for m in members])]

    def decode(self, totals: Sequence[Array]) -> list[list[Count]]:
        present = has(self.node)
        lows: list[Node] = [EVERYONE, *(call(">=", self.node, e) for e in self.edges)]
        highs: list[Node] = [*(call("<", self.node, edge) for edge in self.edges), EVERYONE]
        bins = list(zip(lows, highs, strict=True))

        def count(rows: int, patients: int, group: Node, ends: tuple[Node, Node]) -> Count:
            if self.are_levels:
                return Count(rows, patients, self.among, (group, *ends), [present])
            return Count(rows, patients, self.among, (group,), [present, *ends])

        return [
            [count(n, few, group, ends) for n, few, ends in zip(rows, patients, bins, strict=True)]
            for group, (rows, patients) in zip(self.groups, totals[0].tolist(), strict=True)
        ]


def level_sizes(
    among: Patients, category: Variable, group: Node = EVERYONE, codes: int = 0
) -> Steps[list[Count]]:
    """Refuses a category that has rows at a level which no site has named.

    A number has no levels, and is counted at so many `codes` from 0.
    """
    count = len(category.levels or ()) or codes
    query = Tabulation.of_levels(among, category.node, count + 1, [group])
    [[*sizes, unnamed]] = yield from ask(query)
    if unnamed:
        raise category.unnamed_level_error()
    return sizes


@attrs.frozen(eq=False)
class VariesWithinPatients(Query[bool]):
    reveals = "whether a patient's rows differ in what is described"

    nodes: Sequence[Node]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if (ids := rows.ids) is None:
            return [np.array(0)]
        _, first, patient = np.unique(ids, return_index=True, return_inverse=True)
        columns = map(rows.values, self.nodes)
        are_same = (np.array_equal(v, v[first][patient], equal_nan=True) for v in columns)
        return [np.array(int(not all(are_same)))]

    def decode(self, totals: Sequence[Array]) -> bool:
        return bool(totals[0])
