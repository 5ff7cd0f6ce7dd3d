"""Where two analyses sum a column, their sets of patients are equal or differ by enough."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np

from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import INCLUDED, Patients, Rows, Selection, SiteTable
from fedcomp.analytics.queries.steps import Query, Steps, ask, ask_all, together
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, columns_in


@attrs.frozen
class Within:
    """The `groups` in which an analysis gives sums that another could give too.

    Of a model that shows no table, only the sums of its `outcome` follow from another model's,
    unless each of the two `is_solvable` for all its columns' sums. With `only_outcome`, no other
    column's sums follow from a table's either.
    """

    groups: tuple[Node, ...] = ()
    outcome: frozenset[str] | None = None
    is_table: bool = False
    is_solvable: bool = False
    only_outcome: bool = False


@attrs.frozen(eq=False)
class Use:
    """An analysis's sums of some of the files' `columns`. `subject` names what it describes.

    With `only_groups`, the columns split the patients into groups or clusters. A table also sums
    them within each of its `groups`, which could nearly be the set of one that `is_subgroup`.
    A patient may lack what is `imputed`.
    """

    analysis: str
    subject: str | None
    columns: frozenset[str]
    among: Patients
    is_primary: bool = False
    only_groups: bool = False
    groups: tuple[Node, ...] = ()
    is_subgroup: bool = False
    within: Within = Within()
    imputed: tuple[Node, ...] = ()


@attrs.frozen
class Conflicts:
    """Why each analysis is `withheld`, and whether the flow chart's numbers are too."""

    withheld: dict[str, str] = attrs.Factory(dict)
    hides_flow: bool = False
    is_overridden: bool = False


class History(Protocol):
    """What a site remembers of the sets that earlier studies summed."""

    def survey(self) -> Steps[None]:
        """Comes first, beside the study's first counts."""

    def check(self, uses: Sequence[Use], limits: Limits) -> Steps[Conflicts]:
        """Records the uses of the analyses that do not conflict."""

    def finish(self) -> None:
        """Comes after the last sum, and before anything is signed."""


@attrs.frozen
class Difference:
    """`by_choice` says whether any of the patients fails a `where`, and not only lacks a value."""

    patients: int
    first_has_more: bool
    second_has_more: bool
    by_choice: bool


@attrs.frozen
class _Set:
    """A group is no selection, which a site would hold back if it had under its min_rows of it."""

    among: Patients
    group: Node

    def marks(self, table: SiteTable) -> Array:
        return table.marks(self.among) & self._in_group(table)

    def chosen(self, table: SiteTable) -> Array:
        """With those who lack a value, or are held back."""
        wheres = tuple(Selection(each.where) for each in self.among.selections)
        return table.marks(Patients(wheres, in_full=True)) & self._in_group(table)

    def _in_group(self, table: SiteTable) -> Array:
        return table.marks(Patients((Selection(self.group),), in_full=True))

    def is_same(self, other: _Set) -> bool:
        return self.group == other.group and {*self.among.selections} == {*other.among.selections}


@attrs.frozen(eq=False)
class Differs(Query[Difference]):
    reveals = "the numbers of patients by whom two analyses differ"

    first: _Set
    second: _Set

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if not len(rows):
            return [np.zeros(4, np.int64)]
        table = rows.table
        first, second = self.first.marks(table), self.second.marks(table)
        differs, chosen = first ^ second, self.first.chosen(table) & self.second.chosen(table)
        flags = ((differs & each).any() for each in (first, second, ~chosen))
        return [np.array([table.size(differs)[1], *flags], np.int64)]

    def decode(self, totals: Sequence[Array]) -> Difference:
        patients, *flags = totals[0].tolist()
        return Difference(patients, *map(bool, flags))


@attrs.frozen(eq=False)
class Settled:
    """`because` has, for each use that lost patients, the analyses that it now agrees with.

    `not_imputed` has what so few of a use's patients lacked that they are left out instead.
    """

    among: dict[Use, Patients]
    because: dict[Use, list[str]]
    withheld: dict[str, str]
    not_imputed: dict[Use, list[Node]] = attrs.Factory(dict)


def _sharing_a_column(uses: Sequence[Use], names: Mapping[str, str]) -> list[tuple[Use, Use]]:
    """The first of each pair has precedence."""
    by_column: dict[str, list[Use]] = collections.defaultdict(list)
    for use in sorted(uses, key=lambda use: not use.is_primary):
        for column in sorted({names[each] for each in use.columns}):
            by_column[column].append(use)
    pairs = (pair for each in by_column.values() for pair in itertools.combinations(each, 2))
    return list(dict.fromkeys(pairs))


@attrs.frozen
class _Part:
    """All of a use's patients, or one `group` of them."""

    use: Use
    group: Node = EVERYONE

    def matching(self, other: Patients) -> Patients:
        """What the use must add to its set, for this part to lose those whom `other` lacks."""
        if self.group == EVERYONE:
            return other
        needs = dict.fromkeys(node for each in other.selections for node in each.needs)
        # Missing just where the node is, within the group.
        known = (call("or", call("<", node, 0), call(">=", node, 0)) for node in needs)
        outside = call("not", self.group)
        return Patients((Selection(needs=tuple(call("or", outside, each) for each in known)),))


def _compared(first: Use, second: Use, names: Mapping[str, str]) -> Iterator[tuple[_Part, _Part]]:
    yield _Part(first), _Part(second)
    if first.analysis != second.analysis:
        if second.is_subgroup:
            groups = dict.fromkeys([*first.groups, *first.within.groups])
            yield from ((_Part(first, group), _Part(second)) for group in groups)
        if first.is_subgroup:
            groups = dict.fromkeys([*second.groups, *second.within.groups])
            yield from ((_Part(first), _Part(second, group)) for group in groups)
    summed = _shared(first, second, names)
    are_solvable = first.within.is_solvable and second.within.is_solvable
    if first.within.outcome is not None and second.within.outcome is not None and not are_solvable:
        summed &= first.within.outcome | second.within.outcome
    for within in (first.within, second.within):
        if within.only_outcome and within.outcome:
            summed &= within.outcome
    for group in first.within.groups:
        if group in second.within.groups and summed - {names[c] for c in columns_in(group)}:
            yield _Part(first, group), _Part(second, group)


def _shared(first: Use, second: Use, names: Mapping[str, str]) -> set[str]:
    return {names[c] for c in first.columns} & {names[c] for c in second.columns}


@attrs.frozen
class _Conflict:
    """The `first` has precedence."""

    first: _Part
    second: _Part
    difference: Difference

    @property
    def uses(self) -> tuple[Use, Use]:
        return self.first.use, self.second.use

    @property
    def is_of_wholes(self) -> bool:
        return self.first.group == self.second.group == EVERYONE

    @property
    def is_left_to_the_gate(self) -> bool:
        """One group holds the other, so the thin count between them hides just that group."""
        difference, are_tables = self.difference, all(use.within.is_table for use in self.uses)
        is_nested = difference.first_has_more != difference.second_has_more
        is_one_group = self.first.group == self.second.group != EVERYONE
        return are_tables and is_one_group and is_nested and difference.by_choice

    @property
    def is_beyond_repair(self) -> bool:
        (first, second), difference = self.uses, self.difference
        if first.analysis == second.analysis:
            return False
        # A primary analysis loses nobody, so the other must have all its patients, or more.
        is_fixed = second.is_primary or (first.is_primary and difference.first_has_more)
        return difference.by_choice or is_fixed

    def reason(self, names: Mapping[str, str], limits: Limits) -> str:
        first, second = self.uses
        shared = _shared(first, second, names)
        grouping = {names[c] for p in (self.first, self.second) for c in columns_in(p.group)}
        where = f" in a group of {min(grouping)}" if grouping else ""
        return (
            f"Its patients differ from those of {first.analysis} by {limits.few}{where}, and both "
            f"sum {min(shared - grouping or shared)}. Their difference would describe those few."
        )

    def repair(self, settled: Settled) -> None:
        first, second = self.uses
        of_first, of_second = settled.among[first], settled.among[second]
        # Wholes that are spelled alike need no further count.
        if self.difference.second_has_more or self.is_of_wholes:
            settled.among[second] = of_second & self.second.matching(of_first)
            settled.because.setdefault(second, []).append(first.analysis)
        if self.difference.first_has_more:
            settled.among[first] = of_first & self.first.matching(of_second)
            settled.because.setdefault(first, []).append(second.analysis)


def settle(uses: Sequence[Use], names: Mapping[str, str], limits: Limits) -> Steps[Settled]:
    """Leaves a few patients who lack a value out of both sets, or else withholds the later one.

    Columns that have the same one of the `names` count as one.
    """
    known: dict[tuple[_Set, _Set], Difference] = {}

    def without(left_out: set[str]) -> Steps[tuple[Settled, _Conflict | None]]:
        """The others start again, so that none loses patients for the sake of those `left_out`."""
        rest = [use for use in uses if use.analysis not in left_out]
        settled = Settled({use: use.among for use in rest}, {}, {})
        sharing = [] if limits.are_off else _sharing_a_column(rest, names)
        pairs = [pair for both in sharing for pair in _compared(*both, names)]
        while conflicts := (yield from _conflicts(pairs, settled, known, limits)):
            worst = next((each for each in conflicts if each.is_beyond_repair), None)
            if worst := worst or _repair(conflicts, settled):
                return settled, worst
        return settled, None

    withheld: dict[str, str] = {}
    while True:
        settled, worst = yield from without({*withheld})
        if worst is None:
            return attrs.evolve(settled, withheld=withheld)
        first, second = worst.uses
        analysis, reason = second.analysis, worst.reason(names, limits)
        # It may conflict only because it gave up patients to a later one, which then goes instead.
        for later in _later_causes(second, settled):
            _, other = yield from without({*withheld, later})
            if other is None or other.second.use.analysis != second.analysis:
                analysis = later
                reason = (
                    f"Its patients differ from those of {second.analysis} by {limits.few}, in all "
                    f"or in a group. Leaving them out would set {second.analysis} as near to "
                    f"{first.analysis}, and either difference would describe those few."
                )
                break
        if worst.is_beyond_repair and not (second.is_primary or worst.difference.by_choice):
            reason += f" If {first.analysis} were not primary, they could be left out of it too."
        withheld[analysis] = reason


def _later_causes(use: Use, settled: Settled) -> list[str]:
    """The analyses after this use's, from the last, to which it has lost patients."""
    order = [*dict.fromkeys(each.analysis for each in settled.among if not each.is_primary)]
    later = itertools.takewhile(lambda name: name != use.analysis, reversed(order))
    return [name for name in later if name in settled.because.get(use, ())]


def _repair(conflicts: Sequence[_Conflict], settled: Settled) -> _Conflict | None:
    """Gives one back if nothing helps, as when a site holds back a group's few complete rows."""
    before = dict(settled.among)
    made_equal = {each.uses for each in conflicts if each.is_of_wholes}
    for conflict in conflicts:
        if conflict.is_of_wholes or conflict.uses not in made_equal:
            conflict.repair(settled)
    return conflicts[0] if settled.among == before else None


def _leave_out_few_gaps(use: Use, settled: Settled, limits: Limits) -> Steps[None]:
    """If only a few patients' values are imputed, the imputations differ in just those patients."""
    gaps = [call("missing", node) for node in use.imputed]
    while gaps and not limits.are_off:
        [counts] = yield from ask(Counts(settled.among[use], gaps))
        if not (few := tuple(itertools.compress(use.imputed, map(limits.is_thin, counts)))):
            return
        settled.among[use] &= Patients((Selection(needs=few),))
        settled.not_imputed.setdefault(use, []).extend(few)


def _conflicts(
    pairs: Sequence[tuple[_Part, _Part]],
    settled: Settled,
    known: dict[tuple[_Set, _Set], Difference],
    limits: Limits,
) -> Steps[list[_Conflict]]:
    yield from together(_leave_out_few_gaps(use, settled, limits) for use in settled.among)
    sets = [
        (_Set(settled.among[a.use], a.group), _Set(settled.among[b.use], b.group)) for a, b in pairs
    ]
    unknown = [(a, b) for a, b in dict.fromkeys(sets) if (a, b) not in known and not a.is_same(b)]
    found = yield from ask_all(Differs(INCLUDED, *pair) for pair in unknown)
    known |= zip(unknown, found, strict=True)
    thin = (
        _Conflict(*parts, known[pair])
        for parts, pair in zip(pairs, sets, strict=True)
        if pair in known and limits.is_thin(known[pair].patients)
    )
    return [each for each in thin if not each.is_left_to_the_gate]
