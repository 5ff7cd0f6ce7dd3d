"""Where a site's tables are kept: each in a file, a database or a DataFrame."""

from __future__ import annotations

import abc
import hashlib
import math
import os
import stat
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcomp.core import structural
from fedcomp.core.errors import FormatError, InvalidValueError, TypeMismatchError
from fedcomp.core.formatting import counted
from fedcomp.tables import limits
from fedcomp.tables.database import SQLITE_START, Database, Rows, is_url
from fedcomp.tables.formats import read_file
from fedcomp.tables.frames import from_frame
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import name_key
from fedcomp.tables.statistical import catalog_of
from fedcomp.tables.table import Table

# A database does not say when it changed. It is asked again after this many times as long as it
# took to answer, so a small table is always fresh and a large one is not fetched for every round.
_PATIENCE = 10
_NO_TABLES = (".sas7bcat", ".toml", ".md")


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


class Stores:
    """A site's tables, by name. `main` has its patients. Any other is opened when it is used."""

    def __init__(self, data: Any, main: str | None, site: str) -> None:
        self._site, self._where = site, site
        self._opened: dict[str, Store] = {}
        self._others: dict[str, list[Any]] = {}
        if isinstance(data, Mapping):
            named = list(data.items())
        elif isinstance(data, (str, os.PathLike)) and not is_url(data) and Path(data).is_dir():
            files = (f for f in sorted(Path(data).iterdir()) if f.suffix not in _NO_TABLES)
            named = [(file.name.partition(".")[0], file) for file in files if file.is_file()]
            self._where = str(data)
        else:
            self.main = open_store(data, f"{site}'s data")
            return
        for name, table in named:
            if name:
                self._others.setdefault(name_key(name), []).append(table)
        if main is None and len(self._others) != 1:
            raise InvalidValueError(
                f"{self._where} has {counted(len(self._others), 'table')}. Name the one with the "
                'patients in the study file, as in data = "patients" under [study].'
            )
        main = main or next(iter(self._others))
        self.main = open_store(self._only(main), f"{site}'s {main}")
        del self._others[name_key(main)]

    @property
    def names(self) -> list[str]:
        return list(self._others)

    def _only(self, name: str) -> Any:
        if len(found := self._others.get(name_key(name), [])) > 1:
            raise FormatError(f"{self._where} has {len(found)} files that could be {name!r}.")
        if not found:
            raise FormatError(
                f"{self._where} has no table {name!r}. In a site's folder it is a file such as "
                f"{name}.csv, and a deployed site registers it with --data {name}=FILE."
            )
        return found[0]

    def other(self, name: str) -> Store:
        if (key := name_key(name)) not in self._opened:
            self._opened[key] = open_store(self._only(name), f"{self._site}'s {name}", is_long=True)
        return self._opened[key]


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
