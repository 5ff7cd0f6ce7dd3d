"""Sets of patients, and the rows that one site has of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import attrs
import numpy as np

from fedcomp.analytics.queries.sorting import present_in_order
from fedcomp.core.errors import InvalidValueError, PrivacyError
from fedcomp.core.sources import Notice
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array
from fedcomp.expressions import evaluation
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Name, Node
from fedcomp.expressions.sources import EVERYONE, columns_in, replaced, sources_of
from fedcomp.tables.columns import Reader
from fedcomp.tables.spelling import LARGEST
from fedcomp.tables.view import check_cells, rows_of

_T = TypeVar("_T")
# Over all the filled-in copies of a set that keep what they have worked out.
_MOST_FILLED_ROWS = 2**21


@attrs.frozen(cache_hash=True)
class Selection:
    """The rows that meet `where`, and have a value for each of `needs`."""

    where: Node = EVERYONE
    needs: tuple[Node, ...] = ()


@attrs.frozen(cache_hash=True)
class Patients:
    """The rows that meet the study's criteria, and are in all of the `selections`.

    A site that has fewer than its min_rows of a selection holds them back, unless the set is
    `in_full`, as for counting what is held back. With `once`, a patient has only their first row.
    """

    selections: tuple[Selection, ...] = ()
    in_full: bool = False
    once: bool = False

    def __and__(self, other: Patients) -> Patients:
        both = dict.fromkeys([*self.selections, *other.selections])
        return attrs.evolve(self, selections=tuple(both))


INCLUDED = Patients()


class SiteTable:
    """One site's table, for one run. `doubts` are for its own operator.

    `secret` seeds its random draws. It lasts as long as the data, so that a rerun repeats them.
    """

    def __init__(
        self,
        reader: Reader,
        site: str,
        criteria: Sequence[Node],
        *,
        min_rows: int = 1,
        unlisted: frozenset[str] = frozenset(),
        secret: bytes = b"",
    ) -> None:
        self.secret = secret
        self.reader, self.site, self.min_rows = reader, site, min_rows
        self.doubts: list[Notice] = []
        self.criteria = criteria
        columns = rows_of(reader, site, unlisted)
        self._columns = attrs.evolve(columns, levels=functools.cache(columns.levels))
        self.values = functools.lru_cache(16)(self._values)
        self._selected = functools.lru_cache(64)(self._select)

    def _values(self, node: Node) -> Array:
        values = evaluation.evaluate(node, self._columns)
        if not isinstance(node, Name) and np.any(np.abs(values) > LARGEST):
            raise InvalidValueError(f"An expression gives a number over {LARGEST:g}.")
        return values

    @functools.cached_property
    def flow(self) -> list[Array]:
        """Marks all the rows, and then those that each criterion leaves."""
        steps = [np.ones(self._columns.count, np.bool_)]
        for criterion in self.criteria:
            steps.append(steps[-1] & is_true(self.values(criterion)))
        return steps

    def _select(self, selection: Selection) -> Array:
        marked: Array = self.flow[-1].copy()
        if selection.where != EVERYONE:
            marked &= is_true(self.values(selection.where))
        for node in selection.needs:
            marked &= ~np.isnan(self.values(node))
        return marked

    def marks(self, patients: Patients) -> Array:
        marked = self.flow[-1]
        for selection in patients.selections:
            own = self._selected(selection)
            is_held_back = not patients.in_full and np.count_nonzero(own) < self.min_rows
            marked = np.zeros_like(marked) if is_held_back else marked & own
        if patients.once and self.ids is not None:
            rows = np.flatnonzero(marked)
            marked = np.zeros_like(marked)
            marked[rows[np.unique(self.ids[rows], return_index=True)[1]]] = True
        return marked

    def identifiers(self, name: str, marked: Array) -> Array:
        """A number for each of a column's values."""
        codes = self.reader.levels(name, allow_unlisted=True).codes
        if (is_lacking := (codes < 0) & marked).any():
            cause = "no value, so the row belongs to no patient or cluster. Fill it in."
            raise self.reader.table.fault(self.reader.column(name), is_lacking, cause)
        return codes

    @functools.cached_property
    def ids(self) -> Array | None:
        """Each row's patient, or None if no patient has two rows."""
        if (name := self.reader.schema.id) is None:
            return None
        codes = self.identifiers(name, self.flow[-1])
        named = codes[codes >= 0]
        return codes if len(named) and np.bincount(named).max() > 1 else None

    def size(self, marked: Array) -> tuple[int, int]:
        """The numbers of rows and of patients."""
        rows = int(np.count_nonzero(marked))
        return rows, rows if self.ids is None or not rows else len(np.unique(self.ids[marked]))


class UndeclaredError(PrivacyError):
    """A method asked for something that the review of its study did not show."""


@functools.lru_cache(2**12)
def _in_terms_of(node: Node, parts: tuple[Node, ...]) -> tuple[Node, tuple[Node, ...]]:
    inputs = (*parts, *sources_of(node))
    return replaced(node, {each: Name(str(place)) for place, each in enumerate(inputs)}), inputs


def worked_out(
    node: Node, parts: tuple[Node, ...], read: Callable[[Node], Array], count: int
) -> Array:
    """Has `read` give the values of the `parts`, and of any column outside them."""
    body, inputs = _in_terms_of(node, parts)

    def numbers(place: str) -> Array:
        return read(inputs[int(place)])

    return evaluation.evaluate(body, evaluation.Rows(count, "", numbers, numbers))


class Filling(Protocol):
    def at_site(self, rows: Rows) -> Mapping[Node, Array]:
        """Some columns or expressions, with values in place of those that the rows lack."""


class Rows:
    """Some of a site's rows, of which only the `permitted` columns can be read.

    Where the table failed, nothing at all is `marked`, and then no column is ever read. What is
    `given` stands in for the table's values, in every expression that it is a part of.
    """

    def __init__(
        self,
        table: SiteTable,
        marked: Array,
        permitted: frozenset[str] | None,
        given: Mapping[Node, Array] = {},
    ) -> None:
        self.table, self.marked, self._permitted, self._given = table, marked, permitted, given
        self._count = int(np.count_nonzero(marked))
        self._cache: dict[Hashable, Any] = {}
        self._filled: dict[Filling, Rows] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def site(self) -> str:
        return self.table.site

    def _check(self, columns: frozenset[str]) -> None:
        if self._permitted is not None and not columns <= self._permitted:
            raise UndeclaredError(f"The analysis did not declare {min(columns - self._permitted)}.")

    def _own(self, values: Array) -> Array:
        return values if self._count == len(values) else values[self.marked]

    def values(self, node: Node) -> Array:
        """A number for each row, or NaN if it is missing. A category gives its level's index."""
        self._check(columns_in(node))
        if self._given:
            return worked_out(node, (*self._given,), self._read, self._count)
        return self._read(node)

    def _read(self, node: Node) -> Array:
        if node in self._given:
            return self._given[node]
        return self._own(self.table.values(node)) if len(self.marked) else np.zeros(0)

    def filled(self, filling: Filling) -> Rows:
        """In a large table only the first few are kept, and the latest."""
        if filling not in self._filled:
            if len(self._filled) * self._count > _MOST_FILLED_ROWS:
                # What it has cached points back at it, and would wait for the garbage collector.
                self._filled.popitem()[1]._cache.clear()
            given = filling.at_site(self)
            self._filled[filling] = Rows(self.table, self.marked, self._permitted, given)
        return self._filled[filling]

    def meet(self, condition: Node) -> Array:
        if condition == EVERYONE:
            return np.ones(self._count, np.bool_)
        return np.asarray(is_true(self.values(condition)))

    def are_among(self, patients: Patients) -> Array:
        return self._own(self.table.marks(patients)) if len(self.marked) else self.marked

    def subset(self, is_kept: Array) -> Rows:
        marked = self.marked.copy()
        marked[self.marked] = is_kept
        given = {node: values[is_kept] for node, values in self._given.items()}
        return Rows(self.table, marked, self._permitted, given)

    def matrix(self, nodes: Sequence[Node]) -> Array:
        check_cells(self._count, len(nodes))
        matrix = np.empty((self._count, len(nodes)), order="F")
        for index, node in enumerate(nodes):
            matrix[:, index] = self.values(node)
        return matrix

    def in_order(self, node: Node, group: Node = EVERYONE) -> Array:
        """The values that a group has, from the least."""

        def sort() -> Array:
            values = self.values(node)
            return present_in_order(values if group == EVERYONE else values[self.meet(group)])

        return self.cached(("in order", node, group), sort)

    def identifiers(self, column: str) -> Array:
        self._check(frozenset([column]))
        if not len(self.marked):
            return np.zeros(0, np.int64)
        return self._own(self.table.identifiers(column, self.marked))

    @property
    def ids(self) -> Array | None:
        """Each row's patient, or None if no patient has two rows."""
        return None if not self._count or self.table.ids is None else self._own(self.table.ids)

    def draws(self, *purpose: str | int) -> np.random.Generator:
        """The same in every run, or the analyst could average them away."""
        seed = digest_of((self.table.secret, self.site, np.packbits(self.marked), purpose))
        return np.random.default_rng(int.from_bytes(seed))

    def folds(self, count: int) -> Array:
        """Each row's fold. Their sizes are as near as can be, and a patient is in only one."""
        ids = np.arange(self._count) if self.ids is None else self.ids
        patients, of_row = np.unique(ids, return_inverse=True)
        draws = self.draws("folds", count)
        # The first fold is drawn too, or each site's spare patients would all fall in the same.
        folds: Array = (draws.permutation(len(patients)) + draws.integers(count)) % count
        return folds[of_row]

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Keeps what later queries of the analysis will need again."""
        if key not in self._cache:
            self._cache[key] = make()
        found: _T = self._cache[key]
        return found
