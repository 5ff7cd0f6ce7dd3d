"""The process that Concrete runs in.

Once imported, Concrete changes how a process exits and handles signals, and it can crash or hang
on bad input. So it is kept in a child that can be killed, and that holds nothing irreplaceable.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import ExecutionError
from fedcomp.core.link import POLL_SECONDS
from fedcomp.crypto.child import Blob, Reply
from fedcomp.crypto.processes import Process
from fedcomp.crypto.tfhe.runtime import engine, environment

MAX_RESIDENTS = 32
# Evaluation keys take about six times their stored size once expanded.
_MAX_RESIDENT_BYTES = 1 << 29


class ConcreteError(ExecutionError):
    """Concrete raised, and its process lives on."""


@attrs.frozen(eq=False, repr=False)
class Resident:
    """Something that the worker keeps between requests, and the request that puts it there.

    The name must identify the content. Any process that lacks it is sent it again.
    """

    name: str
    command: str
    arguments: Mapping[str, Any] = attrs.field(factory=dict)
    blobs: Sequence[Blob] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """For Dask, which cannot move a memoryview."""
        return Resident, (self.name, self.command, self.arguments, list(map(bytes, self.blobs)))


class _Process(Process):
    def __init__(self) -> None:
        defaults = {"OMP_WAIT_POLICY": "passive"}  # Idle threads would otherwise spin.
        python = environment.python_for_worker()
        super().__init__(engine.__file__, "Concrete", defaults, ConcreteError, python)
        self.residents: dict[str, int] = {}  # Sizes, the least recently used first.


class Worker:
    """Starts its process when first used, and again after `close`, a crash or a cancellation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None

    @property
    def pid(self) -> int | None:
        process = self._running()
        return process.popen.pid if process else None

    def close(self) -> None:
        """Ends the process at once. A call that is waiting for it gets an ExecutionError."""
        if process := self._process:
            process.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, command: str, blobs: Sequence[Blob] = (), **arguments: Any) -> Reply:
        """Runs a method of the engine. A Resident among the arguments is passed by name."""
        needed = {key: value for key, value in arguments.items() if isinstance(value, Resident)}
        names = {key: resident.name for key, resident in needed.items()}
        with self._turn():
            process = self._running()
            if process is None:
                self.close()
                process = self._process = _Process()
            for resident in needed.values():
                _install(process, resident, keep=list(names.values()))
            return process.request(command, arguments | names, blobs)

    def drop(self, resident: Resident) -> None:
        with self._turn():
            process = self._running()
            if process and process.residents.pop(resident.name, None) is not None:
                process.request("drop", {"name": resident.name}, ())

    def _running(self) -> _Process | None:
        process = self._process
        return process if process and process.is_running else None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        raise_if_cancelled()
        while not self._lock.acquire(timeout=POLL_SECONDS):
            raise_if_cancelled()
        try:
            yield
        finally:
            self._lock.release()


def _install(process: _Process, resident: Resident, keep: list[str]) -> None:
    residents = process.residents
    size = residents.pop(resident.name, None)
    if size is None:
        size = sum(map(len, resident.blobs))
        for name in [name for name in residents if name not in keep]:
            room = _MAX_RESIDENT_BYTES - sum(residents.values())
            if len(residents) >= MAX_RESIDENTS or size > room:
                del residents[name]
                process.request("drop", {"name": name}, ())
        process.request(
            resident.command, {"name": resident.name, **resident.arguments}, resident.blobs
        )
    residents[resident.name] = size
