"""What a site keeps of a sum: a salted hash of each patient's id with their value in a column."""

from __future__ import annotations

import functools
import hashlib
import hmac

import attrs
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array
from fedcomp.tables.columns import Reader
from fedcomp.tables.spelling import name_key
from fedcomp.tables.table import Table

# Stands for a column in which all rows are alike, so that only their number can differ.
ANY_ROW = ""
_ORDERING_COLUMNS = 20


@attrs.frozen
class FileColumn:
    """A column as the file has it. A schema can name columns by position, and then it has no
    `header`. One that is absent, or comes from another table, has no `position`.
    """

    header: str | None
    position: int | None

    def is_same(self, other: FileColumn) -> bool:
        if self.header is not None and other.header is not None:
            return self.header == other.header
        return self.position is not None and self.position == other.position


def file_column(reader: Reader, name: str) -> FileColumn:
    if name == ANY_ROW or reader.is_absent(name):
        return FileColumn(None, None)
    if link := reader.schema.link(name):
        return FileColumn(link.describe(), None)
    column = reader.column(name)
    header = None if reader.schema.names else name_key(column.name)
    return FileColumn(header, reader.table.columns.index(column))


def numbers_as_written(reader: Reader, name: str) -> Array:
    """With no scale and no code for missing. A cell that is no number is NaN."""
    column = reader.column(name)
    if column.numbers is not None:
        return column.numbers.astype(np.float64)
    return np.asarray(reader.table.numbers_in(column)[column.cells.codes])


def _cells(reader: Reader, name: str) -> Array:
    """Eight bytes for each cell, which no schema changes."""
    if name == ANY_ROW:
        return np.zeros(len(reader.table), np.uint64)
    numbers, column = numbers_as_written(reader, name), reader.column(name)
    cells = np.where(np.isnan(numbers), 0, (numbers + 0.0).view(np.uint64) + np.uint64(1))
    if column.numbers is None:
        codes, levels = column.cells.codes, column.cells.levels(None)
        texts, places = np.zeros(len(levels), np.uint64), np.unique(codes[np.isnan(numbers)])
        for place, text in zip(places, levels.gather(places).to_list(), strict=True):
            if text:
                texts[place] = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
        cells = cells + texts[codes]
    return np.asarray(cells, np.uint64)


def _order_of(table: Table) -> bytes:
    """A database's digest stays the same when its rows come in another order."""
    columns = table.columns[:_ORDERING_COLUMNS] if table.is_typed else ()
    return digest_of(tuple(column.read().hash().to_numpy() for column in columns))


@attrs.frozen(eq=False, repr=False, slots=False)
class Roll:
    """A file's rows. `data` is a hash of the file, and `patients` of each row's id, or its line."""

    data: str
    id: FileColumn | None
    lines: Array
    patients: Array

    @functools.cached_property
    def distinct(self) -> tuple[Array, Array, Array]:
        """The patients, each row's place among them, and each one's number of rows."""
        return np.unique(self.patients, return_inverse=True, return_counts=True)

    def patients_at(self, lines: Array) -> int:
        is_listed = np.isin(self.lines, lines)
        return len(np.unique(self.patients[is_listed])) + len(lines) - np.count_nonzero(is_listed)


@attrs.frozen(eq=False, repr=False)
class Trace:
    """`hashes` has 0 for a row that was not summed. `digest` is of the summed values, in order."""

    roll: Roll
    hashes: Array
    digest: str

    def by_patient(self) -> tuple[Array, Array]:
        patients, places, _ = self.roll.distinct
        sums = np.zeros(len(patients), np.uint64)
        np.add.at(sums, places, self.hashes.astype(np.uint64))
        return patients[sums > 0], sums[sums > 0]


class Tracer:
    """`data` is the digest of the data set that `reader` reads."""

    def __init__(self, reader: Reader, data: bytes, salt: bytes) -> None:
        self.reader, self._salt = reader, salt
        name, lines = reader.schema.id, np.asarray(reader.table.lines, np.int64)
        ids = _cells(reader, name) if name else lines.astype(np.uint64)
        self.roll = Roll(
            self._hash(data + (reader.schema.sheet or "").encode() + _order_of(reader.table)),
            file_column(reader, name) if name else None,
            lines,
            self._hash_pairs(b"patient", np.zeros_like(ids), ids),
        )

    def trace(self, name: str, marked: Array) -> Trace:
        cells = _cells(self.reader, name)
        hashes = self._hash_pairs(b"cell", self.roll.patients, cells).astype(np.uint32) | 1
        return Trace(self.roll, hashes * marked, self._hash(cells[marked].astype("<u8").tobytes()))

    def _hash(self, content: bytes) -> str:
        return hmac.digest(self._salt, b"content" + content, "sha256").hex()

    def _hash_pairs(self, purpose: bytes, first: Array, second: Array) -> Array:
        """AES on one block is a keyed hash of it, and takes a whole column in one call."""
        cipher = Cipher(algorithms.AES(hmac.digest(self._salt, purpose, "sha256")), modes.ECB())
        blocks = np.column_stack([first, second]).astype("<u8").tobytes()
        return np.frombuffer(cipher.encryptor().update(blocks), "<u8")[::2].copy()


@attrs.frozen
class Change:
    """The patients who are in only one of two sums, and those whose values differ.

    If it `is_unsure`, there are at least so many.
    """

    members: int = 0
    values: int = 0
    is_unsure: bool = False


def change_between(old: Trace, new: Trace) -> Change:
    before, now = old.roll, new.roll
    if before.data == now.data:
        lines = np.setxor1d(before.lines[old.hashes > 0], now.lines[new.hashes > 0])
        # Under another `id`, one patient's rows could pass for several patients.
        return Change(min(before.patients_at(lines), now.patients_at(lines)))
    if _share_patients(before, now):
        (first, old_sums), (second, new_sums) = old.by_patient(), new.by_patient()
        both, here, there = np.intersect1d(first, second, assume_unique=True, return_indices=True)
        values = int(np.count_nonzero(old_sums[here] != new_sums[there]))
        return Change(len(first) + len(second) - 2 * len(both), values)
    if old.digest == new.digest:
        return Change()
    rows = abs(int(np.count_nonzero(old.hashes)) - int(np.count_nonzero(new.hashes)))
    most_rows = max(int(roll.distinct[2].max(initial=1)) for roll in (before, now))
    return Change(rows // most_rows, is_unsure=True)


def _share_patients(before: Roll, now: Roll) -> bool:
    """With no id in common, the patients may only have been given new ones."""
    is_same_id = before.id is not None and now.id is not None and before.id.is_same(now.id)
    return is_same_id and bool(np.isin(now.distinct[0], before.distinct[0]).any())
