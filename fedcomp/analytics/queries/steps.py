"""A query, and the generators that ask them.

Code that needs totals does no I/O. It yields a list of queries, and is sent their answers:

    counts = yield from ask(Counts(patients, conditions))
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import attrs

from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.core.values import Array

T = TypeVar("T")
_K = TypeVar("_K")


@attrs.frozen(eq=False)
class Query(abc.ABC, Generic[T]):
    """Something that each site works out from its rows `among` some patients, to be added up.

    `reveals` says, for the review, what the sites learn from the totals.
    """

    reveals: ClassVar[str]

    among: Patients

    @abc.abstractmethod
    def at_site(self, rows: Rows) -> Sequence[Any]:
        """Returns arrays of integers or floats, in shapes that do not depend on the rows.

        There may be no rows. Floats are summed in steps of 2**-90, and should be scaled to be near
        1. If one is over 2**64 or not finite, at any site, all the query's floats total NaN.
        """

    @abc.abstractmethod
    def decode(self, totals: Sequence[Array]) -> T:
        """Every site must get the same bits from this, so it uses only `algebra`."""


Steps: TypeAlias = Generator[list[Any], list[Any], T]


def ask(query: Query[T]) -> Steps[T]:
    answers: list[T] = yield [query]
    return answers[0]


def ask_all(queries: Iterable[Query[T]]) -> Steps[list[T]]:
    listed = list(queries)
    return (yield listed) if listed else []


def done(value: T) -> Steps[T]:
    return value
    yield


def relayed(task: Steps[T], relay: Callable[[list[Any]], Steps[list[Any]]]) -> Steps[T]:
    """Runs a task, with `relay` to get the answers to each list of its queries."""
    answers: Any = None
    while True:
        try:
            queries = task.send(answers)
        except StopIteration as end:
            result: T = end.value
            return result
        answers = yield from relay(queries)


def together(tasks: Iterable[Steps[Any]]) -> Steps[list[Any]]:
    """Runs them side by side, so that they share their sums. Returns their results in order."""
    running = dict(enumerate(tasks))
    results: list[Any] = [None] * len(running)
    answers: dict[int, Any] = dict.fromkeys(running)
    while True:
        asked = {}
        for index, given in answers.items():
            try:
                asked[index] = running[index].send(given)
            except StopIteration as end:
                results[index] = end.value
        if not asked:
            return results
        received = iter((yield [query for queries in asked.values() for query in queries]))
        answers = {index: [next(received) for _ in queries] for index, queries in asked.items()}


def each(tasks: Mapping[_K, Steps[T]]) -> Steps[dict[_K, T]]:
    """`together`, by key."""
    return dict(zip(tasks, (yield from together(tasks.values())), strict=True))
