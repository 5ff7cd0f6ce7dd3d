"""Puts all the queries that are ready into one vector of whole numbers, and answers them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcomp.analytics.engine.summing import LARGEST_WORD
from fedcomp.analytics.queries import words
from fedcomp.analytics.queries.filling import OnFilled
from fedcomp.analytics.queries.rows import Patients, Rows, SiteTable, UndeclaredError
from fedcomp.analytics.queries.steps import Query, Steps, relayed
from fedcomp.core.errors import FedcompError, InvalidValueError
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array

_T = TypeVar("_T")
# A query's first two words count the sites at which it failed, and at which it overflowed.
_FLAGS = 2
# Above the count of failures, a site may add its number.
_SITE_SHIFT = 16


@attrs.frozen(eq=False)
class Permit:
    """What a task may read and ask. None is anything, for the rules' own tasks.

    With `names_sites`, a failure says where it was, as no total has been opened that could aim it.
    """

    task: str
    columns: frozenset[str]
    queries: Collection[type[Query[Any]]] | None = None
    sets: Collection[Patients] | None = None
    names_sites: bool = False

    def check(self, query: Query[Any]) -> None:
        if isinstance(query, OnFilled):
            self.check(query.query)
        elif self.queries is not None and type(query) not in self.queries:
            raise UndeclaredError(f"The analysis did not declare the query {type(query).__name__}.")
        if self.sets is not None and attrs.evolve(query.among, once=False) not in self.sets:
            raise UndeclaredError("The analysis asked about other patients than it declared.")


@attrs.frozen(eq=False)
class Asked:
    query: Query[Any]
    permit: Permit = attrs.field(eq=False)


def digest_of_batch(batch: Sequence[Asked]) -> bytes:
    """Two sites with the same digest are about to answer the same questions."""
    known: dict[int, tuple[Any, bytes]] = {}

    def digest(value: Any) -> bytes:
        if value is None or isinstance(value, (str, bytes, int, float, np.ndarray, np.generic)):
            return digest_of(value)
        if id(value) not in known:
            if attrs.has(type(value)):
                parts = [digest(getattr(value, f.name)) for f in attrs.fields(type(value)) if f.eq]
            elif isinstance(value, Collection):
                parts = [*map(digest, value.items() if isinstance(value, Mapping) else value)]
            else:
                parts = []
            parts = sorted(parts) if isinstance(value, (set, frozenset)) else parts
            known[id(value)] = value, digest_of((type(value).__name__, b"".join(parts)))
        return known[id(value)][1]

    return digest(batch)


class SiteFailedError(InvalidValueError):
    """A site could not work out its share. `site` is its place among the sites, if that is told."""

    def __init__(self, message: str, site: int | None = None) -> None:
        super().__init__(message)
        self.site = site


def under(permit: Permit, task: Steps[_T]) -> Steps[_T]:
    """Holds a task to its permit."""

    def permitted(queries: list[Query[Any]]) -> Steps[list[Any]]:
        for query in queries:
            permit.check(query)
        answers = yield [Asked(query, permit) for query in queries]
        if failures := [answer for answer in answers if isinstance(answer, SiteFailedError)]:
            raise failures[0]
        return answers

    return relayed(task, permitted)


Layout = list[list[tuple[tuple[int, ...], bool]]]


class Contributor:
    """Works out one site's shares. `failures` has each task's first error, which stays here."""

    def __init__(self, table: SiteTable, place: int) -> None:
        self.table, self._place = table, place
        self.failures: dict[str, Exception] = {}
        self._rows: dict[tuple[Permit, Patients], Rows] = {}

    def share(self, batch: Sequence[Asked]) -> tuple[Array, Layout]:
        """The layout has the shape of each query's arrays, and whether they are of floats."""
        at_work = {asked.permit for asked in batch}
        self._rows = {key: rows for key, rows in self._rows.items() if key[0] in at_work}
        parts, layout = [], []
        for asked in batch:
            arrays, failure = self._work_out(asked)
            layout.append([(array.shape, array.dtype.kind == "f") for array in arrays])
            is_too_large = not all(map(_fits, arrays))
            parts.append(np.array([failure, is_too_large]))
            parts += [_to_words(np.zeros_like(a) if is_too_large else a) for a in arrays]
        return np.concatenate(parts), layout

    def _work_out(self, asked: Asked) -> tuple[list[Array], int]:
        query, permit = asked.query, asked.permit
        with np.errstate(all="ignore"):
            try:
                if (key := (permit, query.among)) not in self._rows:
                    marked = self.table.marks(query.among)
                    self._rows[key] = Rows(self.table, marked, permit.columns)
                return [*map(np.asarray, query.at_site(self._rows[key]))], 0
            except MemoryError:
                raise
            except Exception as error:
                self.failures.setdefault(permit.task, error)
            nobody = Rows(self.table, np.zeros(0, np.bool_), None)
            arrays = [*map(np.zeros_like, query.at_site(nobody))]
        return arrays, 1 + (self._place << _SITE_SHIFT if permit.names_sites else 0)


def _fits(array: Array) -> bool:
    limit = words.LARGEST_FLOAT if array.dtype.kind == "f" else LARGEST_WORD
    return not array.size or bool(-limit <= array.min() and array.max() <= limit)


def _to_words(array: Array) -> Array:
    if array.dtype.kind == "f":
        return words.from_floats(array.astype(np.float64))
    return array.astype(np.int64).reshape(-1)


def answers_to(batch: Sequence[Asked], layout: Layout, total: Array) -> list[Any]:
    answers, start = [], 0

    def take(count: int) -> Array:
        nonlocal start
        start += count
        return total[start - count : start]

    for asked, shapes in zip(batch, layout, strict=True):
        failure, overflows = take(_FLAGS).tolist()
        arrays = []
        for shape, is_float in shapes:
            own = take(math.prod(shape) * (words.WORDS_A_FLOAT if is_float else 1))
            if is_float:
                own = words.to_floats(own) + (math.nan if overflows else 0.0)
            arrays.append(own.reshape(shape).copy())
        if failure or (overflows and not any(is_float for _, is_float in shapes)):
            place, count = divmod(failure, 1 << _SITE_SHIFT)
            is_told = count == 1 and asked.permit.names_sites
            answers.append(SiteFailedError("", place if is_told else None))
        else:
            answers.append(asked.query.decode(arrays))
    return answers


def attempt(task: Callable[[], Steps[_T]]) -> Steps[_T | Exception]:
    """One analysis's failure does not stop the others."""
    try:
        return (yield from task())
    except (FedcompError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        return error
