"""When each row enters and leaves follow-up, and why: the checks, and the pooled counts."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.search import Bins
from fedcomp.analytics.queries.steps import Steps, ask, done, together
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE

# What can happen to a row at a time, as places in a table of counts.
EVENT, COMPETING, CENSORED, ENTERED = range(4)


@attrs.frozen(cache_hash=True)
class Course:
    """A row is at risk after its `entry`, up to and with its `time`."""

    time: Node
    event: Node
    entry: Node | None = None
    competing: Node | None = None

    @classmethod
    def of(
        cls, time: Variable, event: Variable, entry: Variable | None, competing: Variable | None
    ) -> Course:
        start = times.tied(entry.node) if entry else None
        return cls(times.tied(time.node), event.node, start, competing.node if competing else None)

    @property
    def either(self) -> Node:
        return call("or", self.event, self.competing) if self.competing else self.event

    def find(self, among: Patients, min_cell: int, *, each_exactly: bool = False) -> Steps[Bins]:
        """Takes a competing event for an event, whose place among the others matters too."""
        is_exact = each_exactly or self.entry is not None
        return times.find_times(
            among, self.time, self.either, self.entry, each_exactly=is_exact, min_cell=min_cell
        )

    def count(self, among: Patients, groups: Sequence[Node], edges: Array) -> Steps[Array]:
        """By group, by what happens, and then up to each edge from the last.

        Without an `entry`, all enter by the first edge, which comes before every time.
        """
        kinds = [self.event, *filter(None, [self.competing]), call("not", self.either)]
        entering = self.entry and times.count_kinds(among, self.entry, [EVERYONE], groups, edges)
        left, entered = yield from together(
            [times.count_kinds(among, self.time, kinds, groups, edges), entering or done(None)]
        )
        if not self.competing:
            left = np.insert(left, COMPETING, 0, axis=1)
        if entered is None:
            entered = np.repeat(left[..., -1:].sum(axis=1, keepdims=True), len(edges), axis=-1)
        return np.diff(np.concatenate([left, entered], axis=1), axis=-1, prepend=0)

    def tabulate(
        self, among: Patients, groups: Sequence[Node], min_cell: int
    ) -> Steps[tuple[Array, Array]]:
        """Edges that put the events in order, and the `count` between them."""
        bins = yield from self.find(among, min_cell)
        edges = np.union1d(bins.low, bins.high)
        if self.entry or self.competing or len(groups) > 1:
            return edges, (yield from self.count(among, groups, edges))
        counts = np.zeros((1, ENTERED + 1, len(edges)), np.int64)
        counts[0, [[EVENT], [CENSORED]], np.searchsorted(edges, bins.high)] = bins.counts
        counts[0, ENTERED, 0] = bins.counts.sum()
        return edges, counts

    def kinds_at_site(self, rows: Rows) -> Array:
        kinds = np.where(rows.meet(self.event), EVENT, CENSORED)
        return np.where(rows.meet(self.competing), COMPETING, kinds) if self.competing else kinds


def share(part: Array | float, whole: Array) -> Array:
    """Zero where there is no whole."""
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), 0.0)


def are_wide(edges: Array) -> Array:
    """Whether more than one time lies up to each edge from the last."""
    return np.append(False, np.nextafter(edges[1:], -np.inf) > edges[:-1])


def roles(
    time: Variable, event: Variable, entry: Variable | None, competing: Variable | None
) -> dict[Node, Holds | tuple[float, ...]]:
    """What a rehearsal has to make of them."""
    found: dict[Node, Holds | tuple[float, ...]] = {time.node: Holds.TIME, event.node: Holds.FLAG}
    if entry:
        found |= {entry.node: Holds.TIME, call("<", entry.node, time.node): (1.0,)}
    if competing:
        found |= {competing.node: Holds.FLAG, call("and", event.node, competing.node): (0.0,)}
    return found


def check(
    among: Patients,
    time: Variable,
    event: Variable,
    entry: Variable | None,
    competing: Variable | None,
) -> Steps[None]:
    course = Course.of(time, event, entry, competing)
    faults: dict[Node, str] = {}
    for variable in filter(None, [time, entry]):
        is_negative = call("<", times.tied(variable.node), 0)
        faults[is_negative] = f"{variable.name} has negative values, so it is no time."
    if entry and course.entry:
        faults[call(">=", course.entry, course.time)] = (
            f"In some rows {entry.name} is not before {time.name}, so they are never at risk. "
            "Mend them, or leave them out with `where`."
        )
    if competing:
        faults[call("not", call("in", competing.node, 0, 1))] = (
            f"The competing event is 0 or 1, and {competing.name} has other values. Give a "
            f"condition, such as '{competing.name}==2'."
        )
        faults[call("and", event.node, competing.node)] = (
            f"Some rows meet both {event.name} and {competing.name}. A competing event is one "
            "that came first, so leave the others out of its condition."
        )
    [counts] = yield from ask(Counts(among, faults))
    for count, cause in zip(counts, faults.values(), strict=True):
        if count:
            raise InvalidValueError(cause)
