"""Asks any task's queries of rows whose missing values have been filled in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import attrs

from fedcomp.analytics.queries.rows import Filling, Patients, Rows
from fedcomp.analytics.queries.search import Below
from fedcomp.analytics.queries.steps import Query, Steps, T, ask_all, relayed, together
from fedcomp.core.values import Array
from fedcomp.expressions.sources import columns_in


@attrs.frozen(eq=False)
class OnFilled(Query[T]):
    """The driver permits it if it permits the `query`."""

    query: Query[T]
    filling: Filling

    def at_site(self, rows: Rows) -> Sequence[Any]:
        filled = rows.filled(self.filling)
        if self.query.among != self.among:
            filled = filled.subset(rows.are_among(self.query.among))
        return self.query.at_site(filled)

    def decode(self, totals: Sequence[Array]) -> T:
        return self.query.decode(totals)


def on_filled(task: Steps[T], among: Patients, filling: Filling) -> Steps[T]:
    return relayed(task, lambda queries: ask_all(OnFilled(among, q, filling) for q in queries))


def side_by_side(tasks: Iterable[Steps[T]], changed: frozenset[str]) -> Steps[list[T]]:
    """Takes tasks `on_filled` rows, which differ only in the `changed` columns.

    A search of other columns, as for the times of events, is long, and is made once for them all.
    """

    def key(asked: OnFilled[Any]) -> Hashable:
        query = asked.query
        if not isinstance(query, Below):
            return asked
        nodes = (query.node, *query.groups)
        if any(columns_in(node) & changed for node in nodes):
            return asked
        return type(query), query.among, nodes, query.edges.tobytes()

    def once_each(queries: list[OnFilled[Any]]) -> Steps[list[Any]]:
        keys = [*map(key, queries)]
        distinct = dict(zip(keys, queries, strict=True))
        answers = dict(zip(distinct, (yield from ask_all(distinct.values())), strict=True))
        return [answers[each] for each in keys]

    return relayed(together(tasks), once_each)
