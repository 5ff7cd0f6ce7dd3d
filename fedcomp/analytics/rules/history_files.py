"""A site's history on its disk: index.json, and a file of hashes for each entry."""

from __future__ import annotations

import contextlib
import fcntl
import json
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.rules.traces import FileColumn, Roll, Trace
from fedcomp.core.errors import FormatError
from fedcomp.core.files import replacing

_FORMAT, _VERSION = "fedcomp history", 1
_PRIVATE = 0o600
# A tag is two words of so many hexadecimal digits. The first starts the study's fingerprint.
DIGITS = 12


@attrs.frozen
class Recorded:
    """A column, under the study's `name` for it. Unless it `is_summed`, it only made groups."""

    name: str
    column: FileColumn
    is_summed: bool
    digest: str


@attrs.frozen(kw_only=True)
class Entry:
    """At most one set of patients for each column. A run makes as many entries as that takes.

    It `is_finished` once this site has come to the results, which shows that all had recorded it.
    `data` is None if the patients are not known.
    """

    sites: tuple[str, ...] = attrs.field(converter=tuple[str, ...])
    data: str | None
    id: FileColumn | None
    columns: tuple[Recorded, ...]
    is_finished: bool = False


def _entry(fields: dict[str, Any]) -> Entry:
    columns = (Recorded(**{**c, "column": FileColumn(**c["column"])}) for c in fields["columns"])
    patient = fields["id"] and FileColumn(**fields["id"])
    return Entry(**{**fields, "id": patient, "columns": tuple(columns)})


class HistoryFiles:
    """`entries` are by tag, as they were when last read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "index.json"
        self.salt, self.entries = secrets.token_bytes(32), dict[str, Entry]()
        folder.mkdir(0o700, exist_ok=True)
        with self.changing():
            pass

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Reads the entries, and writes them back, while no other process can."""
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if exists := self._index.exists():
                self._read()
            before = dict(self.entries)
            yield
            if not exists or self.entries != before:
                self._write()

    def _read(self) -> None:
        try:
            stored = json.loads(self._index.read_bytes())
            if (stored["format"], stored["version"]) != (_FORMAT, _VERSION):
                raise ValueError
            self.salt = bytes.fromhex(stored["salt"])
            self.entries = {tag: _entry(fields) for tag, fields in stored["entries"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise FormatError(
                f"{self._index} is damaged, or is not of version {_VERSION}. Restore its folder."
            ) from None

    def _write(self) -> None:
        entries = {tag: attrs.asdict(entry) for tag, entry in self.entries.items()}
        stored = {"format": _FORMAT, "version": _VERSION, "salt": self.salt.hex()}
        with replacing(self._index, _PRIVATE) as file:
            file.write(json.dumps({**stored, "entries": entries}).encode() + b"\n")

    def has_study(self, fingerprint: str) -> bool:
        return any(tag.startswith(fingerprint[:DIGITS]) for tag in self.entries)

    def add(self, tag: str, entry: Entry, traces: Sequence[Trace]) -> None:
        """Belongs inside `changing`. There is a trace for each column, or none at all."""
        if traces:
            roll = traces[0].roll
            arrays: dict[str, Any] = {f"column{n}": each.hashes for n, each in enumerate(traces)}
            with replacing(self._folder / f"{tag}.npz", _PRIVATE) as file:
                np.savez(file, lines=roll.lines, patients=roll.patients, **arrays)
        self.entries[tag] = entry

    def traces(self, tag: str, places: Sequence[int]) -> Mapping[int, Trace]:
        """Those of some of an entry's columns, or none if they are unknown or lost."""
        entry = self.entries[tag]
        if entry.data is None or not places:
            return {}
        try:
            with (self._folder / f"{tag}.npz").open("rb") as file, np.load(file) as arrays:
                roll = Roll(entry.data, entry.id, arrays["lines"], arrays["patients"])
                return {
                    place: Trace(roll, arrays[f"column{place}"], entry.columns[place].digest)
                    for place in set(places)
                }
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
            return {}
