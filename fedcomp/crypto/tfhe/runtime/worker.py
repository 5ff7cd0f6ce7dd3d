"""The process that Concrete runs in.

Once imported, Concrete changes how a process exits and handles signals, and it can crash or hang
on bad input. So it is kept in a child that can be killed, and that holds nothing irreplaceable.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import ExecutionError
from fedcomp.core.extras import require_extra
from fedcomp.crypto.tfhe.runtime import engine

_POLL_SECONDS = 0.05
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
    blobs: Sequence[bytes] = ()


class _Process:
    def __init__(self) -> None:
        require_extra("tfhe", "concrete", "Computing on encrypted values")
        self.owner = os.getpid()
        self.residents: dict[str, int] = {}  # Sizes, the least recently used first.
        scratch = os.path.join(tempfile.gettempdir(), f"fedcomp-{secrets.token_hex(12)}")
        self._channel, theirs = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        environment = {
            "OMP_WAIT_POLICY": "passive",  # Idle threads would otherwise spin.
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        with theirs, their_lifeline:
            fds = (theirs.fileno(), their_lifeline.fileno())
            try:
                # Without -P, our mlir.py beside the script would hide Concrete's package.
                self.popen = subprocess.Popen(
                    [sys.executable, "-P", engine.__file__, *map(str, fds), scratch],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=fds,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                self._channel.close()
                lifeline.close()
                raise ExecutionError(f"Concrete's process could not start: {error}") from None
        self._channel.settimeout(_POLL_SECONDS)
        self.stop = weakref.finalize(
            self, _stop, self.owner, self.popen, (self._channel, lifeline), scratch
        )

    def request(
        self, command: str, arguments: Mapping[str, Any], blobs: Sequence[bytes]
    ) -> engine.Reply:
        try:
            engine.send(self._write, [command, arguments], blobs)
            header, results = engine.receive(self._read)
        except (OSError, EOFError):
            self.stop()
            code = self.popen.returncode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ExecutionError(
                f"The process that runs Concrete ended unexpectedly ({how}). "
                "It may have run out of memory. The next call starts a new one."
            ) from None
        except BaseException:
            self.stop()  # It may be deep in native code, and its reply would come out of turn.
            raise
        if "error" in header:
            raise ConcreteError(f"Concrete failed. {header['error']}")
        return header["result"], results

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            raise_if_cancelled()
            with contextlib.suppress(TimeoutError):
                left = left[self._channel.send(left, getattr(socket, "MSG_NOSIGNAL", 0)) :]

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        left = memoryview(data)
        while left:
            raise_if_cancelled()
            with contextlib.suppress(TimeoutError):
                if not (count := self._channel.recv_into(left)):
                    raise EOFError
                left = left[count:]
        return bytes(data)


def _stop(
    owner: int, popen: subprocess.Popen[bytes], sockets: Sequence[socket.socket], scratch: str
) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's worker alone.
        if popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(popen.pid, signal.SIGKILL)  # The group includes a running linker.
            popen.wait()
        shutil.rmtree(scratch, ignore_errors=True)
    for each in sockets:
        each.close()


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

    def call(self, command: str, blobs: Sequence[bytes] = (), **arguments: Any) -> engine.Reply:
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
        if process and process.owner == os.getpid() and process.stop.alive:
            return process if process.popen.poll() is None else None
        return None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        raise_if_cancelled()
        while not self._lock.acquire(timeout=_POLL_SECONDS):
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
