"""Finds a derived column that, with the columns that it is made of, sets one patient apart.

A patient's leverage is 1 if some combination of the columns is zero for everyone else. The sums
of those columns then give that patient's values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.queries.basis import Basis, rough_basis
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, ask_all, together
from fedcomp.analytics.rules.limits import MOST_LEVERAGE, Limits
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Call, Node, call, to_text
from fedcomp.expressions.sources import EVERYONE, columns_in, is_source, sources_of

# In a smaller group, an ordinary patient's leverage can be that high by chance.
PATIENTS_A_PART = 8


@attrs.frozen(eq=False)
class StandsApart(Query[bool]):
    """`basis` is orthonormal over the `count` rows of the group."""

    reveals = "whether any one patient stands apart from all the others"

    basis: Basis
    count: int
    group: Node = EVERYONE

    def at_site(self, rows: Rows) -> Sequence[Array]:
        z = rows.cached(self.basis, lambda: self.basis.at_site(rows))
        leverage = np.einsum("ij,ij->i", z, z)[rows.meet(self.group)] / self.count
        return [np.array(int(np.any(leverage >= MOST_LEVERAGE)))]

    def decode(self, totals: Sequence[Array]) -> bool:
        return bool(totals[0])


def is_plain(node: Node) -> bool:
    """One column in other units, or its logarithm or root, sets nobody further apart."""
    if is_source(node):
        return True
    if not isinstance(node, Call):
        return False
    varying = [argument for argument in node.arguments if sources_of(argument)]
    if len(varying) != 1 or (node.function == "/" and varying[0] is not node.arguments[0]):
        return False
    is_gentle = node.function in ("+", "-", "*", "/", "neg", "log", "log2", "log10", "sqrt")
    return is_gentle and is_plain(varying[0])


def parts_of(node: Node) -> Iterator[Node]:
    """The expression, each step in working it out, and its inputs."""
    if sources_of(node):
        yield node
    if isinstance(node, Call) and not is_plain(node):
        for argument in node.arguments:
            yield from parts_of(argument)


def derived_numbers(variables: Iterable[Variable]) -> list[Variable]:
    return [each for each in variables if each.levels is None and not is_plain(each.node)]


def differences_from_twins(
    variables: Iterable[Variable], summed: Sequence[Variable], first_names: Mapping[str, str]
) -> Iterator[Variable]:
    """Two names for one measurement are checked as if their difference were a derived column."""

    def numbers(listed: Iterable[Variable]) -> Iterator[tuple[Variable, str]]:
        for each in dict.fromkeys(listed):
            if (
                each.levels is None
                and is_plain(each.node)
                and len(own := columns_in(each.node)) == 1
            ):
                yield each, min(own)

    twins = {first for name, first in first_names.items() if name != first}
    others = (
        [(b, name) for b, name in numbers(summed) if first_names[name] in twins] if twins else []
    )
    for a, column in numbers(variables) if others else ():
        for b, other in others:
            if column != other and first_names[column] == first_names[other]:
                name = " less ".join(sorted((a.name, b.name)))
                yield Variable(name, name, value=call("-", *sorted((a.node, b.node), key=to_text)))


def _sharing_inputs(variables: Sequence[Variable]) -> list[list[Variable]]:
    families: list[list[Variable]] = []
    for variable in variables:
        inputs = columns_in(variable.node)
        kin = [f for f in families if any(inputs & columns_in(other.node) for other in f)]
        others = [family for family in families if family not in kin]
        families = [*others, [*(member for family in kin for member in family), variable]]
    return families


def check_derived(
    limits: Limits,
    among: Patients,
    variables: Sequence[Variable],
    groups: Sequence[Node],
    elsewhere: Sequence[Variable],
) -> Steps[None]:
    """Raises if `variables` set a patient apart, among all or in one of the `groups`.

    The study's other derived columns, `elsewhere`, count too if they have the same inputs.
    """

    def check(family: list[Variable], group: Node) -> Steps[None]:
        inputs = frozenset().union(*(columns_in(each.node) for each in family))
        alike = [each for each in elsewhere if columns_in(each.node) <= inputs]
        nodes = list(dict.fromkeys(p for each in (*family, *alike) for p in parts_of(each.node)))
        profiles, [[count]] = yield from together(
            [ask_all(Moments(among, node) for node in nodes), ask(Counts(among, [group]))]
        )
        if group != EVERYONE and count < PATIENTS_A_PART * len(nodes):
            return
        plain = Basis.standardising(nodes, profiles)
        basis = yield from rough_basis(among, plain, int(count), group)
        if (yield from ask(StandsApart(among, basis, int(count), group))):
            raise WithheldError(
                f"{' and '.join(each.name for each in family)}, with what it is made of, sets one "
                "patient apart from all the others, so it could give that patient's values."
            )

    families = [] if limits.are_off else _sharing_inputs(derived_numbers(variables))
    yield from together(check(f, group) for f in families for group in (EVERYONE, *groups))
