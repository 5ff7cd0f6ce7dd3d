"""An append-only log, one JSON object a line, in which each line holds the hash of the last."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fedcomp.core.errors import ExecutionError, FormatError
from fedcomp.deployment.trust import files
from fedcomp.deployment.trust.certificates import now

Entry: TypeAlias = dict[str, Any]

_START = hashlib.sha256(b"fedcomp audit log 1").hexdigest()


class LogFullError(ExecutionError):
    """Only part of an entry could be written."""


def read_log(path: Path) -> Iterator[tuple[Entry, str, int]]:
    """Yields each entry, its hash and where it ends, and raises where the chain is broken.

    A last line with no end was never completed, so what it announced was never done.
    """
    previous, end = _START, 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                entry = None
            if not isinstance(entry, dict) or entry.get("previous") != previous:
                raise FormatError(
                    f"{path} was changed at line {number} or just before it. Keep it as evidence; "
                    "to start a new log, move it out of the kit."
                )
            previous, end = hashlib.sha256(line).hexdigest(), end + len(line)
            yield entry, previous, end


class AuditLog:
    """Holding it open also locks the kit, so that a party runs once."""

    def __init__(self, path: Path, replay: Callable[[Entry], None] = lambda entry: None) -> None:
        """`replay` is given each entry that the log already has."""
        self.head, self._end = _START, 0
        self._lock = threading.Lock()
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, files.PRIVATE)
        try:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ExecutionError(f"Another process is running with {path.parent}.") from None
            for entry, head, end in read_log(path):
                self.head, self._end = head, end
                replay(entry)
        except BaseException:
            self.close()
            raise

    def append(self, event: str, **details: Any) -> None:
        """Returns once the entry is on disk. Call it before doing what it records."""
        self.append_all(event, [details])

    def append_all(self, event: str, each: Sequence[Entry]) -> None:
        """Writes all of the entries or none."""
        with self._lock:
            if self._file < 0:
                raise ExecutionError("The audit log is closed.")
            time, head, lines = now().isoformat(timespec="milliseconds"), self.head, b""
            for details in each:
                entry = {"time": time, "event": event, **details, "previous": head}
                line = f"{json.dumps(entry)}\n".encode()
                head, lines = hashlib.sha256(line).hexdigest(), lines + line
            size = os.fstat(self._file)
            if size.st_nlink == 0 or size.st_size < self._end:
                raise ExecutionError("The audit log was deleted or cut short while in use.")
            if size.st_size > self._end:  # Half a line, from a crash.
                os.ftruncate(self._file, self._end)
            try:
                if os.write(self._file, lines) != len(lines):
                    raise LogFullError("The audit log cannot be written. Is its disk full?")
                os.fsync(self._file)
            except (OSError, ExecutionError):
                # After a restart, a line left here would count as something that was done.
                with contextlib.suppress(OSError):
                    os.ftruncate(self._file, self._end)
                raise
            self.head, self._end = head, self._end + len(lines)

    def close(self) -> None:
        with self._lock:
            if self._file >= 0:
                os.close(self._file)
                self._file = -1
