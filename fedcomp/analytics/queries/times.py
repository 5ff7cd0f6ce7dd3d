"""The pooled times of events and of censoring."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.search import Bins, Times, search
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call

_DIGITS = 10
# Ninety cut points in each of the likeliest decades save a round.
_START = [0.0, *(float(f"1e{power}") for power in range(-_DIGITS, 16))]
_START += [float(f"{digits}e{power}") for power in range(-2, 4) for digits in range(10, 100)]


def tied(time: Node) -> Node:
    """Times that differ only by round-off, as 60.3 - 60 and 0.3 do, become the same."""
    places = call("-", _DIGITS - 1, call("floor", call("log10", call("abs", time))))
    return call("coalesce", call("round", time, call("min", places, _DIGITS)), time)


def find_times(among: Patients, time: Node, event: Node, *, each_exactly: bool) -> Steps[Bins]:
    """Finds the order of the events and the censored rows. Its counts have the events first."""

    def is_wanted(bins: Bins) -> Array:
        return np.asarray((bins.counts[0] > 0) & (each_exactly | (bins.rows > 1)))

    return search(Times, among, time, [event, call("not", event)], _START, is_wanted)


def count_through(
    among: Patients, time: Node, event: Node, groups: Sequence[Node], edges: Array
) -> Steps[Array]:
    """The rows at or under each edge: by group, then events or censored, and then edge."""
    parts = tuple(
        call("and", group, own) for group in groups for own in (event, call("not", event))
    )
    through = yield from ask(Times(among, time, edges, parts))
    return through.reshape(len(groups), 2, -1)
