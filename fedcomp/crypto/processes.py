"""A worker process, as its parent sees it: started fresh, never forked, and easy to kill."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcomp.core import link
from fedcomp.core.errors import ExecutionError
from fedcomp.crypto import child

# Takes `child` from beside the user's packages, which another Python must not otherwise see.
_LAUNCHER = """
import runpy, sys
sys.path.append(sys.argv.pop())
import fedcomp.crypto.child
sys.path.pop()
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


class Process:
    """Runs `script`, which calls `child.serve`. One thread uses it at a time; any may `stop` it.

    `library` names it in errors. What the script's engine raises comes back as a `failure`.
    The user's environment overrides `defaults`. Given another environment's `python`, the script
    can import that environment's packages and `child`, and nothing else.
    """

    def __init__(
        self,
        script: str,
        library: str,
        defaults: Mapping[str, str],
        failure: type[ExecutionError] = ExecutionError,
        python: str | None = None,
    ) -> None:
        self._library, self._failure, self._owner = library, failure, os.getpid()
        scratch = os.path.join(tempfile.gettempdir(), f"fedcomp-{secrets.token_hex(12)}")
        self._channel, theirs = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        environment = {
            **defaults,
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [*sys.path, _package_root()])),
        }
        with theirs, their_lifeline:
            fds = (theirs.fileno(), their_lifeline.fileno())
            arguments = [*map(str, fds), scratch]
            # Without -P, a file beside the script, such as our mlir.py, would hide a package.
            command = [sys.executable, "-P", script, *arguments]
            if python:
                command = [python, "-I", "-c", _LAUNCHER, *arguments, script, _package_root()]
            try:
                self.popen = subprocess.Popen(
                    command,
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
                raise ExecutionError(f"{library}'s process could not start: {error}") from None
        self._channel.settimeout(link.POLL_SECONDS)
        self.stop = weakref.finalize(
            self, _stop, self._owner, self.popen, (self._channel, lifeline), scratch
        )

    @property
    def is_running(self) -> bool:
        return self._owner == os.getpid() and self.stop.alive and self.popen.poll() is None

    @property
    def has_reply(self) -> bool:
        """Tells whether `receive` would have something to read, or a crash to report."""
        if self._owner != os.getpid():
            return False
        poll = select.poll()
        try:
            poll.register(self._channel, select.POLLIN)
        except ValueError:  # It was stopped.
            return True
        return bool(poll.poll(0))

    def request(
        self, command: str, arguments: Mapping[str, Any], blobs: Sequence[link.Blob]
    ) -> child.Reply:
        self.send(command, arguments, blobs)
        return self.receive()

    def send(self, command: str, arguments: Mapping[str, Any], blobs: Sequence[link.Blob]) -> None:
        with self._stopped_on_error():
            link.send(self._channel, [command, arguments], blobs)

    def receive(self) -> child.Reply:
        with self._stopped_on_error():
            header, results = link.receive(self._channel, link.read_bytes)
        if "error" in header:
            raise self._failure(f"{self._library} failed. {header['error']}")
        return header["result"], results

    @contextlib.contextmanager
    def _stopped_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            self.stop()
            how = link.how_it_ended(self.popen.returncode or 0)
            message = link.ended_unexpectedly(f"The process that runs {self._library}", how)
            raise ExecutionError(message) from None
        except BaseException:
            self.stop()  # It may be deep in native code, and its reply would come out of turn.
            raise


def _package_root() -> str:
    """The script imports `child`, even if the parent has left the folder where it found fedcomp."""
    return os.path.dirname(os.path.dirname(os.path.dirname(child.__file__)))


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
