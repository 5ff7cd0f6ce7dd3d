"""Each column overall and by group, with tests between the groups."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.stats import correlations, group_tests, numbers
from fedcomp.analytics.methods.stats.results import (
    Column,
    Difference,
    Entry,
    Group,
    Histogram,
    Level,
    Numbers,
    Summary,
)
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries.counts import Count, Counts, Tabulation, VariesWithinPatients
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.search import Below, NearQuantiles
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, each, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, has

OTHER = "(other)"


@attrs.frozen
class Request:
    by: Variable | None
    smd: bool = False
    histograms: bool = False
    correlations: bool = False

    @property
    def queries(self) -> list[type[Query[Any]]]:
        kinds: list[type[Query[Any]]] = [Counts, VariesWithinPatients, Tabulation, Moments]
        kinds.append(NearQuantiles)
        if self.by or self.histograms:
            kinds.append(Below)
        if self.by:
            kinds.append(group_tests.RankSums)
        if self.correlations:
            kinds += [correlations.PairCounts, correlations.PairSums]
        return kinds


def summarise(
    bound: Bound, columns: Mapping[Variable, Count | None], request: Request
) -> Steps[Summary]:
    """`columns` has the count of each column's values, or None if it is not to be described."""
    by, once = request.by, (yield from _counts_patients_once(bound, [*columns], request.by))
    groups = by.groups() if by else {}
    members = (EVERYONE, *groups.values())
    sizes = [bound.size]
    if by or once:
        [sizes] = yield from ask(Counts(attrs.evolve(bound.patients, once=once), members))
    if by and sum(sizes[1:]) != sizes[0]:
        raise by.unnamed_level_error()
    table = _Table(bound, request, members, sizes, [*groups])
    described = yield from each({each: table.column(each, n) for each, n in columns.items()})
    pairs = None
    if request.correlations:
        profiled = {variable: own for variable, (_, own) in described.items() if own}
        pairs = yield from correlations.correlate(bound, sizes[0], profiled)
    return Summary(
        columns={variable.name: column for variable, (column, _) in described.items()},
        by=by.name if by else None,
        by_label=by.label if by else None,
        groups={name: Group(size) for name, size in zip(groups, sizes[1:], strict=True)} or None,
        correlations=pairs,
        each_patient_once=once,
    )


def _counts_patients_once(
    bound: Bound, columns: list[Variable], by: Variable | None
) -> Steps[bool]:
    if not bound.has_repeats:
        return False
    nodes = [variable.node for variable in (*columns, *([by] if by else []))]
    if not (yield from ask(VariesWithinPatients(bound.patients, nodes))):
        bound.note(METHOD, "Some patients have several rows. Each patient is counted once.")
        return True
    if by:
        raise InvalidValueError(
            "Some patients have several rows that differ in these columns, so the groups would "
            "count them several times, and the tests would be wrong. Choose one row for each "
            "patient with `where`, or describe only what is the same in all of a patient's rows."
        )
    bound.note(METHOD, "Some patients have several rows, and the figures are of rows.")
    return False


@attrs.frozen(eq=False)
class _Table:
    """`members` and `sizes` have all the rows first, and then each group."""

    bound: Bound
    request: Request
    members: tuple[Node, ...]
    sizes: Sequence[Count]
    groups: Sequence[str]

    def column(
        self, variable: Variable, size: Count | None
    ) -> Steps[tuple[Column, numbers.Described | None]]:
        is_number, described = variable.levels is None, None
        extras: dict[str, Any] = {"tests": [] if self.groups else None}
        if size is None:
            blank = Numbers() if is_number else None
            levels = {level: Level(None, None) for level in variable.levels or ()} or None
            entry = Entry(count=None, missing=None, withheld=None, numbers=blank, levels=levels)
            return self._column(variable, [entry] * len(self.sizes), **extras), None
        among = attrs.evolve(size.among, once=self.sizes[0].among.once)
        counting: list[Steps[Any]] = [ask(Counts(among, self.members)), self._blanks(variable)]
        if variable.levels:
            count = len(variable.levels) + variable.is_open
            counting.append(ask(Tabulation.of_levels(among, variable.node, count, self.members)))
        else:
            counting.append(numbers.overall(self.bound, among, variable, size))
        [counts], blanks, found = yield from together(counting)
        # If no row lacks a value, the set does not say so, and the levels would not add up to it.
        counts = [Count(n, n.patients, among, n.conditions, [has(variable.node)]) for n in counts]
        entries = [*map(_entry, self.sizes, counts, blanks)]
        tabulated, names = found, [*(variable.levels or ("0", "1"))]
        if is_number:
            tabulated = None
            if found is not None:
                described = yield from numbers.describe(
                    self.bound, variable, self.members, self.sizes, counts, found
                )
                tabulated = described.codes if found.is_binary else None
                extras |= yield from self._beyond_numbers(described, found.is_binary)
            figures = described.numbers() if described else [Numbers()] * len(entries)
            entries = [attrs.evolve(e, numbers=n) for e, n in zip(entries, figures, strict=True)]
        if tabulated is not None:
            if variable.is_open and tabulated[0][-1]:
                names.append(OTHER if OTHER not in names else f"{OTHER} (rare)")
            levels_of = (
                _levels(names, *own) for own in zip(self.sizes, counts, tabulated, strict=True)
            )
            entries = [
                attrs.evolve(e, levels=own) for e, own in zip(entries, levels_of, strict=True)
            ]
            extras |= self._between_shares(tabulated)
        return self._column(variable, entries, **extras), described

    def _blanks(self, variable: Variable) -> Steps[Sequence[int | None]]:
        """Tells the values that sites hold back under their min_rows from missing ones."""
        if variable not in self.bound.held_back:
            return [None] * len(self.sizes)
        query = Counts(self.sizes[0].among, [call("missing", variable.node)], self.members)
        return [int(count) for [count] in (yield from ask(query))]

    def _beyond_numbers(
        self, described: numbers.Described, is_binary: bool
    ) -> Steps[dict[str, Any]]:
        has_groups = bool(self.groups) and described.has_every_group and not is_binary
        tests, histogram = yield from together(
            [
                group_tests.of_numbers(self.bound, described) if has_groups else done([]),
                numbers.histogram(self.bound, described) if self.request.histograms else done(None),
            ]
        )
        extras: dict[str, Any] = {"histogram": histogram}
        if has_groups:
            needs = [*itertools.chain(*described.needs)]
            # Degrees of freedom give the number of values.
            extras["tests"] = [about(test, *needs, described.counts[0]) for test in tests if test]
            extras["smd"] = about(group_tests.difference_of_means(described.in_groups), *needs)
        return extras

    def _between_shares(self, tabulated: Sequence[Sequence[Count]]) -> dict[str, Any]:
        if not self.groups:
            return {}
        needs = [*self.sizes, *itertools.chain(*tabulated)]
        test = group_tests.of_shares(tabulated[1:])
        smd = group_tests.difference_of_shares(tabulated[1:])
        return {"tests": [about(test, *needs)] if test else [], "smd": about(smd, *needs)}

    def _column(
        self,
        variable: Variable,
        entries: list[Entry],
        tests: Any,
        smd: Any = None,
        histogram: Any = None,
    ) -> Column:
        has_shape = self.request.histograms and variable.levels is None
        return Column(
            type="number" if variable.levels is None else "category",
            label=variable.label,
            overall=entries[0],
            difference=Difference(smd) if self.request.smd else None,
            groups=dict(zip(self.groups, entries[1:], strict=True)) or None,
            tests=tests,
            shape=Histogram(histogram) if has_shape else None,
        )


def _entry(size: Count, count: Count, blanks: int | None) -> Entry:
    missing = size - count if blanks is None else blanks
    return Entry(
        count=about(count, size),
        missing=about(missing, size, count),
        withheld=about(size - count - missing, size, count),
    )


def _levels(
    names: list[str], size: Count, count: Count, cells: Sequence[Count]
) -> dict[str, Level]:
    return {
        name: Level(
            about(cell, size), about(100 * cell / count if count else None, size, count, cell)
        )
        for name, cell in zip(names, cells, strict=False)
    }
