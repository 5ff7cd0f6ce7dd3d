"""Where two analyses sum a column, their sets of patients are equal or differ by enough."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np

from fedcomp.analytics.queries.rows import INCLUDED, Patients, Rows, Selection
from fedcomp.analytics.queries.steps import Query, Steps, ask_all
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call


@attrs.frozen(eq=False)
class Use:
    """An analysis's sums of some of the files' `columns`. `subject` names what it describes.

    With `only_groups`, the columns split the patients into groups or clusters. A table also sums
    them within each of its `groups`, which could nearly be the set of one that `is_subgroup`.
    """

    analysis: str
    subject: str | None
    columns: frozenset[str]
    among: Patients
    is_primary: bool = False
    only_groups: bool = False
    groups: tuple[Node, ...] = ()
    is_subgroup: bool = False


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
    by_choice: bool


@attrs.frozen(eq=False)
class Differs(Query[Difference]):
    reveals = "the numbers of patients by whom two analyses differ"

    first: Patients
    second: Patients

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if not len(rows):
            return [np.zeros(3, np.int64)]
        table, selections = rows.table, (self.first & self.second).selections
        first, second = table.marks(self.first), table.marks(self.second)
        chosen = table.marks(Patients(tuple(Selection(s.where) for s in selections), in_full=True))
        differs = first ^ second
        flags = (first & differs).any(), (differs & ~chosen).any()
        return [np.array([table.size(differs)[1], *flags], np.int64)]

    def decode(self, totals: Sequence[Array]) -> Difference:
        patients, first_has_more, by_choice = totals[0].tolist()
        return Difference(patients, first_has_more > 0, by_choice > 0)


@attrs.frozen(eq=False)
class Settled:
    """`because` has, for each use that lost patients, the analyses that it now agrees with."""

    among: dict[Use, Patients]
    because: dict[Use, list[str]]
    withheld: dict[str, str]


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
    group: Node | None = None

    def within(self, among: Patients) -> Patients:
        return among if self.group is None else among & Patients((Selection(self.group),))

    def matching(self, other: Patients) -> Patients:
        """What the use must add to its set, for this part to lose those whom `other` lacks."""
        if self.group is None:
            return other
        needs = dict.fromkeys(node for each in other.selections for node in each.needs)
        # Missing just where the node is, within the group.
        known = (call("or", call("<", node, 0), call(">=", node, 0)) for node in needs)
        outside = call("not", self.group)
        return Patients((Selection(needs=tuple(call("or", outside, each) for each in known)),))


def _compared(first: Use, second: Use) -> Iterator[tuple[_Part, _Part]]:
    yield _Part(first), _Part(second)
    if second.is_subgroup and first.analysis != second.analysis:
        yield from ((_Part(first, group), _Part(second)) for group in first.groups)
    if first.is_subgroup and first.analysis != second.analysis:
        yield from ((_Part(first), _Part(second, group)) for group in second.groups)


def settle(uses: Sequence[Use], names: Mapping[str, str], limits: Limits) -> Steps[Settled]:
    """Leaves a few patients who lack a value out of both sets, or else withholds the later one.

    Columns that have the same one of the `names` count as one.
    """
    settled = Settled({use: use.among for use in uses}, {}, {})
    sharing = [] if limits.are_off else _sharing_a_column(uses, names)
    pairs = [pair for both in sharing for pair in _compared(*both)]
    known: dict[tuple[Patients, Patients], Difference] = {}
    while True:
        sets = [(a.within(settled.among[a.use]), b.within(settled.among[b.use])) for a, b in pairs]
        differing = [(a, b) for a, b in sets if {*a.selections} != {*b.selections}]
        unknown = [pair for pair in dict.fromkeys(differing) if pair not in known]
        found = yield from ask_all(Differs(INCLUDED, *pair) for pair in unknown)
        known |= zip(unknown, found, strict=True)
        conflicts = [
            (first, second, known[pair])
            for (first, second), pair in zip(pairs, sets, strict=True)
            if pair in known and limits.is_thin(known[pair].patients)
        ]
        if not conflicts:
            return settled
        uses_of = ((a.use, b.use, difference) for a, b, difference in conflicts)
        if beyond_repair := [each for each in uses_of if _is_beyond_repair(*each)]:
            first, second, _ = beyond_repair[0]
            shared = {names[c] for c in first.columns} & {names[c] for c in second.columns}
            reason = (
                f"Its patients differ from those of {first.analysis} by {limits.few}, and both sum "
                f"{min(shared)}. Their difference would describe those few."
            )
            # The others start again, so that none loses patients for this one's sake.
            rest = yield from settle(
                [u for u in uses if u.analysis != second.analysis], names, limits
            )
            return attrs.evolve(rest, withheld={second.analysis: reason, **rest.withheld})
        for a, b, difference in conflicts:
            of_a, of_b = settled.among[a.use], settled.among[b.use]
            settled.among[b.use] = of_b & b.matching(of_a)
            settled.because.setdefault(b.use, []).append(a.use.analysis)
            if difference.first_has_more:
                settled.among[a.use] = of_a & a.matching(of_b)
                settled.because.setdefault(a.use, []).append(b.use.analysis)


def _is_beyond_repair(first: Use, second: Use, difference: Difference) -> bool:
    if first.analysis == second.analysis:
        return False
    # A primary analysis loses nobody, so the other must have all its patients, and may lose more.
    is_fixed = second.is_primary or (first.is_primary and difference.first_has_more)
    return difference.by_choice or is_fixed
