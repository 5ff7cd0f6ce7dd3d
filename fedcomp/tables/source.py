"""The data sources that a site registers: a table, or NumPy's arrays."""

from __future__ import annotations

import json
import os
import threading
import zipfile
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcomp.core import structural
from fedcomp.core.errors import (
    DropoutError,
    FormatError,
    InvalidValueError,
    PrivacyError,
    TypeMismatchError,
)
from fedcomp.core.sources import DataSource, Notice
from fedcomp.core.types import TensorType, Type, leaf_types, tensor_types
from fedcomp.core.values import Array, Leaf
from fedcomp.tables import plain
from fedcomp.tables.columns import TEXT, Reader
from fedcomp.tables.joining import Joiner
from fedcomp.tables.permitted import Permission, by_position, not_listed
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import is_number, tidy
from fedcomp.tables.stores import FileStore, Stores, stamp_of
from fedcomp.tables.strays import check_rows
from fedcomp.tables.table import Table
from fedcomp.tables.view import VERSION, View, parse_view

if TYPE_CHECKING:
    import pandas as pd

_ONE_CELL_BYTES = 64


def open_source(
    data: str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any],
    *,
    main: str | None = None,
    site: str = "site",
    min_rows: int = 1,
    columns: Sequence[str] | None = None,
) -> DataSource:
    """Returns a site's data set: a file, a database's table as URL#TABLE, or a DataFrame.

    Several tables are a folder, or a mapping from their names. `main` names that of the patients.

    A file is parsed when it is first read, and again when it changes; a DataFrame is copied.
    With fewer than `min_rows` usable rows, the site stays out of a call. With `columns`, nothing
    can read any other column or array.
    """
    if type(min_rows) is not int or min_rows < 1:
        raise InvalidValueError("`min_rows` is a whole number, at least 1.")
    stores = Stores(data, main, site)
    if isinstance(store := stores.main, FileStore) and store.path.suffix.lower() in (
        ".npy",
        ".npz",
    ):
        return ArraySource(store, site, min_rows, columns)
    return TableSource(stores, site, min_rows, columns)


def _require_rows(rows: int, site: str, min_rows: int) -> None:
    if rows < min_rows:
        raise DropoutError(f"{site} has fewer usable rows than its min_rows of {min_rows}.")


class TableSource(DataSource):
    def __init__(
        self,
        stores: Stores,
        site: str,
        min_rows: int,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.site, self.min_rows = site, min_rows
        self._stores, self._store, self._columns = stores, stores.main, columns
        self._joiner = Joiner(stores.other, columns)
        self._lock = threading.Lock()
        self._stamp: Hashable = None
        self._table: tuple[Hashable, Table] | None = None
        self._last_reader: tuple[str, Reader] | None = None
        # Its warnings come up as its columns are read, after it is handed out.
        self._lent: Reader | None = None
        self._warnings: dict[Notice, None] = {}
        # An analysis asks for the same view round after round.
        self._answer: tuple[Hashable, list[Leaf]] | None = None

    def _notice_changes(self) -> None:
        if (stamp := self._store.stamp()) != self._stamp:
            self._stamp = stamp
            self._table = self._last_reader = self._answer = None
        if self._last_reader is not None and not self._joiner.is_current():
            self._last_reader = self._answer = None

    def _parsed(self, schema: Schema) -> Table:
        if self._columns is None or not schema.names:
            return self._parsed_as(schema)
        if schema.names == ("value",) and self._is_bare_number():
            return self._parsed_as(schema)
        table = self._parsed_as(Schema({**schema.document, "names": []}))
        if not all(map(table.similar, schema.names)):
            raise by_position(table.origin)
        return table

    def _parsed_as(self, schema: Schema) -> Table:
        options = (schema.names, schema.decimal, schema.encoding, schema.sheet, schema.rows)
        if self._table is None or self._table[0] != options:
            self._table = self._last_reader = None
            [table] = self._store.read(schema)
            self._table = options, table
        return self._table[1]

    def _reader(self, schema: Schema, is_study: bool = True) -> Reader:
        key = json.dumps([schema.document, is_study])
        if self._last_reader is None or self._last_reader[0] != key:
            self._last_reader = None
            table = self._parsed(schema)
            self._joiner = Joiner(self._stores.other, self._columns)
            reader = Reader(table, schema, Permission(self._columns), self._joiner)
            refusals, doubts = self.check_rows(table, schema)
            if faults := [*table.faults, *refusals]:
                raise FormatError(faults[0])
            reader.notices |= dict.fromkeys([*table.notices_of.get(None, ()), *doubts])
            if is_study:
                reader.note_repeated_patients()
            self._last_reader = key, reader
        return self._last_reader[1]

    def reader(self, schema: Schema) -> Reader:
        """Returns the data as they are now: the same object, until they or the schema change."""
        with self._lock:
            self._notice_changes()
            self._lent = self._reader(schema.at(self.site))
            return self._lent

    def check_rows(self, table: Table, schema: Schema) -> tuple[list[str], list[Notice]]:
        if self._columns is not None:
            # This looks at every column, so a schema's codes could test guesses of any cell.
            schema = Schema({"rows": schema.rows} if schema.rows else {})
        return check_rows(table, schema)

    def table(self, schema: Schema) -> Table:
        """Returns the table with its faults, for the site's own operator."""
        with self._lock:
            self._notice_changes()
            is_bare = not schema.names and self._is_bare_number()
            return self._parsed(Schema({"names": ["value"]}) if is_bare else schema)

    def own_reader(self, schema: Schema) -> Reader:
        """For the site's own operator too: no policy limits it, and no fault is raised yet."""
        return Reader(self.table(schema), schema, join=Joiner(self._stores.other, None))

    def read(self, spec: Type, view: str) -> list[Leaf]:
        with self._lock:
            self._notice_changes()
            if self._answer is None or self._answer[0] != (spec, view):
                self._answer = None
                leaves = self._read_view(spec, parse_view(view)) if view else self._read_plain(spec)
                self._answer = (spec, view), _read_only(leaves)
            self._keep_warnings()
            return list(self._answer[1])

    def fingerprint(self) -> bytes:
        """The main table's digest, followed by one for all the others if there are any."""
        with self._lock:
            self._notice_changes()
            others = {name: self._stores.other(name) for name in sorted(self._stores.names)}
            for store in others.values():
                store.stamp()
            digests = tuple((name, store.digest()) for name, store in others.items())
            return self._store.digest() + (structural.digest_of(digests) if digests else b"")

    def _keep_warnings(self) -> None:
        if self._last_reader is not None:
            self._warnings |= {n: None for n in self._last_reader[1].notices if n.is_warning}

    def take_warnings(self) -> list[Notice]:
        # With no lock, as another call may hold it for a whole parse.
        lent, self._lent = self._lent, None
        if lent is not None:
            self._warnings |= {notice: None for notice in list(lent.notices) if notice.is_warning}
        taken = list(self._warnings)
        for notice in taken:
            self._warnings.pop(notice, None)
        return taken

    def _read_plain(self, spec: Type) -> list[Leaf]:
        schema = Schema({"names": ["value"]} if self._is_bare_number() else {})
        reader = self._reader(schema, is_study=False)
        # A table of one cell is a site's own figure, such as a reading, and not a list of people.
        is_one_cell = len(reader.table) == len(reader.table.columns) == 1
        if not (
            is_one_cell and [getattr(leaf, "shape", None) for leaf in leaf_types(spec)] == [()]
        ):
            _require_rows(len(reader.table), self.site, self.min_rows)
        from_table = plain.from_table(reader)

        def fetch(name: str | None, tensor: TensorType) -> Array:
            # Serving only the permitted columns would silently move them to other positions.
            if name is None and len(reader.names()) < len(reader.table.columns):
                raise PrivacyError(
                    f"The call reads all of {reader.table.origin}, which has columns that are not "
                    "in the policy's `columns`. Read columns by name."
                )
            return from_table(name, tensor)

        return plain.serve(spec, fetch, reader.table.origin)

    def _is_bare_number(self) -> bool:
        store = self._store
        if not isinstance(store, FileStore) or store.path.stat().st_size > _ONE_CELL_BYTES:
            return False
        text = tidy(store.path.read_text("utf-8", "replace"))
        return " " not in text and "," not in text and is_number(text)

    def _read_view(self, spec: Type, view: View) -> list[Leaf]:
        if len(tensors := tensor_types(leaf_types(spec), "A view")) != 1:
            raise TypeMismatchError(f"A view gives one matrix, which does not match {spec}.")
        matrix = view.matrix(self._reader(view.schema.at(self.site)), self.site)
        _require_rows(len(matrix), self.site, self.min_rows)
        return [plain.cast(matrix, tensors[0], "The view's matrix")]

    def describe(self, view: str) -> str:
        request = parse_view(view)
        with self._lock:
            self._notice_changes()
            reader = self._reader(request.schema.at(self.site))
            if len(reader.table) < self.min_rows:
                columns = None
            elif request.names_only:
                asked = request.columns
                names = reader.names() if asked is None else filter(reader.has, asked)
                columns = [{"name": name, "type": TEXT} for name in names]
            else:
                columns = reader.describe(request.columns, self.min_rows)
            self._keep_warnings()
        return json.dumps({"version": VERSION, "columns": columns})


def _read_only(leaves: list[Leaf]) -> list[Leaf]:
    """Keeps a computation from changing what the next call reads."""
    for leaf in leaves:
        if isinstance(leaf, list):
            _read_only(leaf)
        else:
            leaf.setflags(write=False)
    return leaves


class ArraySource(DataSource):
    def __init__(
        self, store: FileStore, site: str, min_rows: int, columns: Sequence[str] | None = None
    ) -> None:
        self._path, self._site, self._min_rows = store.path, site, min_rows
        self._store, self._columns = store, columns
        self._loaded: tuple[Hashable, dict[str, Array]] | None = None

    def read(self, spec: Type, view: str) -> list[Leaf]:
        if view:
            raise InvalidValueError(f"{self._path} holds arrays, and this analysis needs a table.")
        loaded, stamp = self._loaded, stamp_of(self._path)
        if loaded is None or loaded[0] != stamp:
            loaded = self._loaded = stamp, self.load()
        arrays = loaded[1]

        def fetch(name: str | None, _: TensorType) -> Array:
            if name is None and len(arrays) == 1:
                name = next(iter(arrays))
            if name is None or name not in arrays:
                keys = ", ".join(filter(None, arrays)) or "one array with no name"
                raise TypeMismatchError(f"{self._path} cannot be read as {spec}. It has: {keys}.")
            if self._columns is not None and (not name or name not in self._columns):
                raise not_listed(name or self._path.name)
            if arrays[name].ndim:
                _require_rows(len(arrays[name]), self._site, self._min_rows)
            return arrays[name]

        return _read_only(plain.serve(spec, fetch, str(self._path)))

    def fingerprint(self) -> bytes:
        self._store.stamp()
        return self._store.digest()

    def load(self) -> dict[str, Array]:
        try:
            with self._path.open("rb") as file:
                loaded = np.load(file, allow_pickle=False)
                arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            pass
        raise FormatError(
            f"{self._path} is not a NumPy file of plain arrays. Pickled objects are never loaded."
        )
