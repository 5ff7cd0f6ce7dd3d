"""One worker process, as the site sees it."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core import errors, link
from fedcomp.core.cancellation import cancelled_by
from fedcomp.core.errors import ExecutionError
from fedcomp.core.formatting import format_bytes
from fedcomp.core.values import Array
from fedcomp.deployment.trust.code import Module
from fedcomp.deployment.trust.passphrases import PASSPHRASE_FILE

_STOP_SECONDS, _EXIT_SECONDS = 2.0, 0.5
# The environment is in a process's memory, where a graph may find it, and often holds passwords.
_SETTINGS_FOR_GRAPHS = (
    *("PATH", "HOME", "TMPDIR", "LANG", "LD_LIBRARY_PATH", "PYTHONHOME"),
    *("FEDCOMP_HOME", "XDG_DATA_HOME"),  # They say where Concrete is.
)
_PREFIXES_FOR_GRAPHS = ("LC_", "TF_", "OMP_", "MKL_", "OPENBLAS_", "CUDA_")


class Template:
    """The site's end of a template process. It ends with this process."""

    def __init__(self, *, for_graphs: bool) -> None:
        self._for_graphs = for_graphs
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self._close)

    def environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if name != PASSPHRASE_FILE
            if not self._for_graphs
            or name in _SETTINGS_FOR_GRAPHS
            or name.startswith(_PREFIXES_FOR_GRAPHS)
        }

    def fork(self, channel: socket.socket, leash: socket.socket, imports: Sequence[str]) -> None:
        """The template keeps `imports`, so only the first worker that needs one waits for it."""
        if self._for_graphs:
            imports = [*imports, "fedcomp.local.tensorflow.running"]
        with self._lock:
            if self._running and self._running[0].poll() is not None:
                self._running[1].close()
                self._running = None
            self._running = self._running or self._start()
            control = self._running[1]
            socket.send_fds(control, [b"+"], [channel.fileno(), leash.fileno()])
            with cancelled_by(threading.Event()):  # Half a request would spoil the next.
                link.send(control, imports)

    def _close(self) -> None:
        if self._running:
            popen, control = self._running
            control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may still be importing.
                popen.wait(_EXIT_SECONDS)
            popen.kill()
            popen.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", f"{__package__}.template", str(theirs.fileno())]
        with theirs:
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**self.environment(), "PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,
            )
        return popen, ours


PLAIN, FOR_GRAPHS = Template(for_graphs=False), Template(for_graphs=True)


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def read_array(channel: socket.socket, size: int) -> Array:
    """Reads straight into the memory that a decoded tensor will share."""
    link.read_into(channel, (buffer := np.empty(size, np.uint8)).data)
    return buffer


class Memory:
    """A site's `max_memory`, and how much of it is taken by what its workers have sent it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def exceeded(self) -> ExecutionError:
        return ExecutionError(
            f"The call needs more memory than max_memory, which is {format_bytes(self.limit)}."
        )

    def admit(self, size: int) -> None:
        with self._lock:
            if size and size + sum(buffer.nbytes for buffer in self._held.values()) > self.limit:
                raise self.exceeded()

    def hold(self, buffers: Sequence[Array]) -> None:
        with self._lock:
            self._held.update({id(buffer): buffer for buffer in buffers})


class WorkerProcess:
    """One thread uses it at a time, and any may `stop` it. Cancelling a request stops it too."""

    def __init__(
        self,
        template: Template,
        memory: Memory,
        modules: Mapping[str, Module],
        imports: Sequence[str] = (),
    ) -> None:
        self._memory = memory
        (self._channel, channel), (self._leash, leash) = socket.socketpair(), socket.socketpair()
        self._channel.settimeout(link.POLL_SECONDS)
        self._finalizer = weakref.finalize(self, _stop, self._channel, self._leash)
        with channel, leash:
            template.fork(channel, leash, imports)
        self._settings: dict[str, Any] | None = {
            "max_memory": memory.limit,
            "environment": template.environment(),
            "folder": os.getcwd(),
            "path": _import_path(),
            "modules": {name: attrs.astuple(module) for name, module in modules.items()},
        }

    @property
    def is_running(self) -> bool:
        """An idle worker says nothing, so anything to read is its end."""
        if not self._finalizer.alive:
            return False
        self._channel.setblocking(False)
        try:
            self._channel.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            self._channel.settimeout(link.POLL_SECONDS)
        return False

    def stop(self) -> None:
        self._finalizer()

    def ask(
        self, command: str, blobs: Sequence[link.Blob] = (), **arguments: Any
    ) -> tuple[Any, list[Array]]:
        if settings := self._settings:
            self._settings = None
            self.ask("start", **settings)
        try:
            with contextlib.suppress(ConnectionError):  # It may have said why it hung up.
                link.send(self._channel, [command, arguments], blobs)
            header, buffers = link.receive(self._channel, read_array, self._memory.admit)
        except (OSError, EOFError):
            how = self._finalizer() or "it was stopped"
            raise ExecutionError(link.ended_unexpectedly("The worker process", how)) from None
        except BaseException:
            self.stop()  # It may be deep in native code, and its reply would come out of turn.
            raise
        if header.get("error") == "MemoryError":
            self.stop()
            raise self._memory.exceeded()
        if "error" in header:
            kind = getattr(errors, header["error"], None)
            is_ours = isinstance(kind, type) and issubclass(kind, errors.FedcompError)
            raise (kind if kind and is_ours else ExecutionError)(str(header["message"]))
        self._memory.hold(buffers)
        return header["result"], buffers


def _stop(channel: socket.socket, leash: socket.socket) -> str:
    """Returns, once the worker is gone, how it ended."""
    with channel, leash:
        try:
            leash.settimeout(_STOP_SECONDS)
            leash.shutdown(socket.SHUT_WR)
            status = int(leash.recv(16))
        except (OSError, ValueError):
            return "with no exit status"
    return link.how_it_ended(status)
