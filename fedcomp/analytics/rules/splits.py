"""A model's terms split its patients, and its figures give each part's sums.

So `age >= 85` in one model and `age > 85` in another describe those who are 85, as two sets would.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.steps import Steps, ask_all
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, columns_in


@attrs.frozen(eq=False)
class Split:
    """A derived condition or category, on each side of which an analysis sums some `columns`."""

    analysis: str
    variable: Variable
    among: Patients
    columns: frozenset[str]
    is_term: bool

    @property
    def where(self) -> Node:
        return self.among.selections[0].where if self.among.selections else EVERYONE

    @property
    def sides(self) -> list[Node]:
        """Each level, and each with all those after it."""
        node, count = self.variable.node, len(self.variable.levels or ())
        if self.variable.levels is None:
            return [node]
        inner = (call("==", node, level) for level in range(1, count - 1))
        return [*(call(">=", node, level) for level in range(1, count)), *inner]


def _comparable(splits: Sequence[Split], first: Mapping[str, str]) -> Iterator[tuple[Split, Split]]:
    """Where neither is a term, the gate sees their counts, and hides only the groups."""
    inputs = {each: {first[name] for name in columns_in(each.variable.node)} for each in splits}
    summed = {each: {first[name] for name in each.columns} - inputs[each] for each in splits}
    for a, b in itertools.combinations(splits, 2):
        is_kin = inputs[a] & inputs[b] and a.variable.node != b.variable.node
        if is_kin and (a.is_term or b.is_term) and a.where == b.where and summed[a] & summed[b]:
            yield a, b


def conflicts(
    splits: Sequence[Split], first_names: Mapping[str, str], limits: Limits
) -> Steps[dict[str, str]]:
    """Says why each analysis is withheld. The earlier of two splits has precedence."""
    pairs = [] if limits.are_off else [*_comparable(splits, first_names)]
    tables = yield from ask_all(
        Counts(a.among & b.among, _both_ways(a.sides), _both_ways(b.sides)) for a, b in pairs
    )
    withheld: dict[str, str] = {}
    for (a, b), table in zip(pairs, tables, strict=True):
        sizes = [[count.patients for count in line] for line in table]
        corners = itertools.product(range(0, len(sizes), 2), range(0, len(sizes[0]), 2))
        squares = ([line[j : j + 2] for line in sizes[i : i + 2]] for i, j in corners)
        if a.analysis not in withheld and any(_nearly_agree(s, limits) for s in squares):
            where = "" if a.analysis == b.analysis else f", in {a.analysis},"
            withheld.setdefault(
                b.analysis,
                f"{b.variable.name} and {a.variable.name}{where} split the patients alike but for "
                f"{limits.few}. Their difference would describe those few.",
            )
    return withheld


def _both_ways(sides: Sequence[Node]) -> list[Node]:
    return [each for side in sides for each in (side, call("not", side))]


def _nearly_agree(square: Sequence[Sequence[int]], limits: Limits) -> bool:
    """A side that is thin by itself has no sums of its own."""
    (both, one), (other, neither) = square
    if not all(map(limits.is_enough, (both + one, both + other, neither + one, neither + other))):
        return False
    return limits.is_thin(one + other) or limits.is_thin(both + neither)
