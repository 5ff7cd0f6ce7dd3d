"""The one gate that every figure passes on its way out of the sites."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.rules.figures import Figure
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.rules.regions import EMPTY, Domain, Region, Space, overlap
from fedcomp.analytics.rules.subtraction import Auditor, Size
from fedcomp.core.errors import PrivacyError
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import has, is_composite, replaced

_T = TypeVar("_T")


@attrs.frozen(eq=False)
class Facts:
    """What the totals showed of the data, by which more counts are known to be the same.

    `rewrites` spell some expressions in others' terms. No row of a `complete` set's `where` lacks
    a value, and in a `held_back` set some site is under its min_rows.
    """

    domains: Mapping[Node, Domain]
    rewrites: Mapping[Node, Node]
    complete: frozenset[Patients]
    held_back: frozenset[Patients]


def _parts(value: Any) -> Iterable[Any]:
    if attrs.has(type(value)):
        return attrs.astuple(value, recurse=False)
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def counts_in(value: Any, is_marked: bool = False) -> Iterator[Count]:
    """Those that a result shows or gives away. Raises if a number says nothing of its patients."""
    if isinstance(value, Count):
        yield value
    elif isinstance(value, Figure):
        yield from value.counts
        yield from counts_in(value.value, True)
    elif isinstance(value, np.ndarray) or (
        isinstance(value, numbers.Number) and not isinstance(value, bool) and not is_marked
    ):
        raise PrivacyError(
            "A result holds a number that does not say which patients it is about. Mark it with "
            "about(), and give arrays as lists."
        )
    else:
        for part in _parts(value):
            yield from counts_in(part, is_marked)


class Gate:
    """Is told all of a study's counts, and then judges them in the order of their importance.

    A reader knows that the `empty` sets are so, without being shown their counts.
    """

    def __init__(
        self, limits: Limits, counts: Sequence[Count], facts: Facts, empty: Sequence[Count] = ()
    ) -> None:
        self._facts, self._verdicts = facts, dict[Region, bool]()
        self._auditor: Auditor | None = None
        if limits.are_off:
            return
        self._has_values = functools.cache(self._find_has_values)
        counts = list({id(count): count for count in counts}.values())
        conditions = [self._conditions(count) for count in counts]
        implied = [self._has_values(count.among) for count in counts]
        of_empty = [self._conditions(count) for count in empty]
        every = dict.fromkeys(c for own in (*conditions, *implied, *of_empty) for c in own)
        self._space = Space(every, facts.domains)
        self._regions = {
            id(count): self._region(count, own)
            for count, own in zip(counts, conditions, strict=True)
        }
        sizes, hidden = dict[Region, Size](), []
        for count in counts:
            wheres = (selection.where for selection in count.among.selections)
            pointed = frozenset(filter(is_composite, (*wheres, *count.conditions)))
            sizes.setdefault(self._regions[id(count)], Size(int(count), count.patients, pointed))
            # A zero would tell that the patient at whom a condition aims does not meet it.
            if limits.is_thin(count) or (not count and _is_pointed(count)):
                hidden.append(self._regions[id(count)])
        same = dict.fromkeys(
            (self._regions[id(count)], self._region(count, [*own, *more]))
            for count, own, more in zip(counts, conditions, implied, strict=True)
            if count.among in facts.complete
        )
        same |= dict.fromkeys((region, EMPTY) for region in map(self._region, empty, of_empty))
        self._auditor = Auditor(self._space, sizes, hidden, same, limits)

    def _find_has_values(self, among: Patients) -> list[Node]:
        needs = (node for selection in among.selections for node in selection.needs)
        return [replaced(has(node), self._facts.rewrites) for node in needs]

    def _conditions(self, count: Count) -> list[Node]:
        among, rewrites = count.among, self._facts.rewrites
        chosen = [*(each.where for each in among.selections), *count.conditions, *count.ranges]
        needs = [] if among in self._facts.complete else self._has_values(among)
        return [*(replaced(condition, rewrites) for condition in chosen), *needs]

    def _region(self, count: Count, conditions: Sequence[Node]) -> Region:
        region, among = self._space.region(conditions), count.among
        if attrs.evolve(among, once=False) in self._facts.held_back:
            region = overlap(region, self._space.opaque(frozenset(among.selections)))
        return overlap(region, self._space.opaque("once")) if among.once else region

    def allows(self, count: Count) -> bool:
        """The first time, this decides. What is allowed earlier can keep a later count hidden."""
        if self._auditor is None:
            return True
        if (region := self._regions[id(count)]) not in self._verdicts:
            self._verdicts[region] = self._auditor.publish(region)
        return self._verdicts[region]

    def judge(self, counts: Iterable[Count]) -> bool:
        """Totals come before their parts, and large parts before small. Says if all are allowed."""
        if self._auditor is None:
            return True

        def rank(count: Count) -> tuple[int, int, bool, int]:
            return count.gives_way, len(count.conditions) + len(count.ranges), count > 0, -count

        verdicts = [self.allows(count) for count in sorted(counts, key=rank)]
        return all(verdicts)

    def passed(self, value: _T) -> _T:
        """The result with plain numbers, and None in place of whatever is hidden."""
        made: Any = value
        if isinstance(made, Count):
            made = int(made) if self.allows(made) else None
        elif isinstance(made, Figure):
            made = self.passed(made.value) if all(map(self.allows, made.counts)) else None
        elif attrs.has(type(made)):
            parts = attrs.asdict(made, recurse=False)
            made = attrs.evolve(made, **{name: self.passed(part) for name, part in parts.items()})
        elif isinstance(made, Mapping):
            made = {key: self.passed(part) for key, part in made.items()}
        elif isinstance(made, list):
            made = [*map(self.passed, made)]
        elif isinstance(made, tuple):
            made = tuple(map(self.passed, made))
        passed: _T = made
        return passed


def _is_pointed(count: Count) -> bool:
    return any(map(is_composite, count.conditions))
