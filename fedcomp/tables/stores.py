"""Where one table is kept: in a file, a database or a DataFrame."""

from __future__ import annotations

import abc
import hashlib
import math
import os
import stat
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from fedcomp.core import structural
from fedcomp.core.errors import FormatError, InvalidValueError, TypeMismatchError
from fedcomp.tables import limits
from fedcomp.tables.database import SQLITE_START, Database, Rows, is_url
from fedcomp.tables.formats import read_file
from fedcomp.tables.frames import from_frame
from fedcomp.tables.schema import Schema
from fedcomp.tables.statistical import catalog_of
from fedcomp.tables.table import Table

# A database does not say when it changed. It is asked again after this many times as long as it
# took to answer, so a small table is always fresh and a large one is not fetched for every round.
_PATIENCE = 10


class Store(abc.ABC):
    @abc.abstractmethod
    def stamp(self) -> Hashable:
        """Changes when the table does."""

    @abc.abstractmethod
    def read(self, schema: Schema, only: Callable[[str], bool] | None = None) -> Iterator[Table]:
        """Yields the whole table, or with `only`, parts in which just those columns are read."""

    def digest(self) -> bytes:
        """Of the content, at the last stamp."""
        raise InvalidValueError("Only a table in a file or a database can be approved for a study.")


def open_store(data: Any, origin: str, is_long: bool = False) -> Store:
    """`origin` names a DataFrame in messages. A table that `is_long` is never held whole."""
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        return FrameStore(data.copy(), origin)
    if not isinstance(data, (str, os.PathLike)):
        raise TypeMismatchError(
            f"A site's data is a path or a DataFrame, not a {type(data).__name__}."
        )
    if is_url(data):
        return DatabaseStore(Database(str(data)), is_long)
    path, sheet = Path(data), None
    file, _, name = str(data).rpartition("#")
    if not path.exists() and file and Path(file).exists():
        path, sheet = Path(file), name
    stamp_of(path)
    with path.open("rb") as opened:
        if opened.read(len(SQLITE_START)) == SQLITE_START:
            return DatabaseStore(Database(f"{path}#{sheet or ''}", is_file=True), is_long)
    return FileStore(path, sheet)


def stamp_of(path: Path) -> Hashable:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidValueError(f"{path} is not a regular file.")
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FrameStore(Store):
    def __init__(self, frame: Any, origin: str) -> None:
        self._frame, self._origin = frame, origin

    def stamp(self) -> Hashable:
        return None

    def read(self, schema: Schema, only: Callable[[str], bool] | None = None) -> Iterator[Table]:
        yield from_frame(self._frame, self._origin, schema)


class FileStore(Store):
    def __init__(self, path: Path, sheet: str | None) -> None:
        self.path, self._sheet = path, sheet
        self._stamp: Hashable = None
        self._digest: tuple[Hashable, bytes] | None = None

    def stamp(self) -> Hashable:
        self._stamp = stamp_of(self.path), (catalog := catalog_of(self.path)) and stamp_of(catalog)
        return self._stamp

    def read(self, schema: Schema, only: Callable[[str], bool] | None = None) -> Iterator[Table]:
        before = self._stamp
        yield from read_file(self.path, self._sheet, schema, only)
        if self.stamp() != before:
            raise FormatError(f"{self.path} changed while it was being read.")

    def digest(self) -> bytes:
        if self._digest is None or self._digest[0] != self._stamp:
            contents = []
            for path in filter(None, [self.path, catalog_of(self.path)]):
                with path.open("rb") as file:
                    contents.append(hashlib.file_digest(file, "sha256").digest())
            self._digest = self._stamp, structural.digest_of((*contents, self._sheet))
        return self._digest[1]


class DatabaseStore(Store):
    def __init__(self, database: Database, is_long: bool) -> None:
        self._database, self._most = database, limits.IN_PARTS if is_long else limits.WHOLE
        self._held: Rows | None = None
        self._total, self._fresh_until = 0, -math.inf

    def stamp(self) -> Hashable:
        if (start := time.monotonic()) > self._fresh_until:
            total = 0
            for rows in self._database.fetch(self._most):
                total += rows.digest()
                self._held = rows if not rows.start else None
            self._total = total
            self._fresh_until = start + (1 + _PATIENCE) * (time.monotonic() - start)
        return self._total

    def read(self, schema: Schema, only: Callable[[str], bool] | None = None) -> Iterator[Table]:
        if self._held is not None:
            yield self._held.table(schema)
            return
        total = 0
        for rows in self._database.fetch(self._most):
            total += rows.digest()
            yield rows.table(schema)
        if total != self._total:
            self._fresh_until = -math.inf
            raise FormatError(f"{self._database.origin} changed while it was being read.")

    def digest(self) -> bytes:
        return structural.digest_of(hex(self._total))
