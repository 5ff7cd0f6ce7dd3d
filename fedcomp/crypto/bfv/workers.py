"""Processes that share the work of encrypting, which threads cannot: SEAL holds the GIL."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.crypto.bfv import engine
from fedcomp.crypto.processes import POLL_SECONDS, Process

# The parent's share of the work is over a tenth, so it could not keep more of them busy.
_MAX_PROCESSES = 12
# Encrypting this many coefficients takes about as long as starting two processes.
_WORTH_STARTING = 2**18
_RECENT_SECONDS = 1.0
# With its defaults, glibc maps and unmaps pages for each saved ciphertext.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**25)}


class Job(NamedTuple):
    arguments: Mapping[str, Any]
    blobs: Sequence[bytes]


def _default_size() -> int:
    if os.name != "posix":
        return 0
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, _MAX_PROCESSES) if cores > 1 else 0


class Workers:
    """At most `size` processes, by default one for each core. Threads can share them.

    Each starts when first needed, and again after `close`, a crash or a cancellation.
    """

    def __init__(self, size: int | None = None) -> None:
        self._size = _default_size() if size is None else size
        self._changed = threading.Condition()
        self._started: list[Process] = []
        self._idle: list[Process] = []
        self._since, self._asked = 0.0, 0

    @property
    def pids(self) -> list[int]:
        with self._changed:
            return [process.popen.pid for process in self._started if process.is_running]

    def are_worth(self, coefficients: int) -> bool:
        """Many small uploads in quick succession, as in a simulation, count as one large one."""
        with self._changed:
            if time.monotonic() > self._since + _RECENT_SECONDS:
                self._since, self._asked = time.monotonic(), 0
            self._asked += coefficients
            return self._size > 0 and (self._asked >= _WORTH_STARTING or bool(self.pids))

    def encrypt(self, jobs: Iterable[Job]) -> Generator[list[bytes], None, None]:
        """Yields each job's ciphertexts in turn, while the processes work on the next jobs."""
        busy: collections.deque[Process] = collections.deque()
        try:
            for job in jobs:
                done = None
                # Waiting while holding a process could deadlock with another thread.
                if process := self._borrow(wait=not busy):
                    busy.append(process)
                else:
                    done = busy[0].receive()[1]
                    busy.rotate(-1)
                busy[-1].send("encrypt", job.arguments, job.blobs)
                if done is not None:
                    yield done
            while busy:
                done = busy[0].receive()[1]
                self._give_back(busy.popleft())
                yield done
        finally:
            for process in busy:  # Its reply must never reach the next borrower.
                process.stop()
                self._give_back(process)

    def close(self) -> None:
        """Ends the processes at once. A call that is waiting for one gets an ExecutionError."""
        with self._changed:
            started, self._started, self._idle, self._asked = self._started, [], [], 0
            self._changed.notify_all()
        for process in started:
            process.stop()

    def _borrow(self, *, wait: bool) -> Process | None:
        with self._changed:
            while True:
                raise_if_cancelled()
                self._started = [process for process in self._started if process.is_running]
                self._idle = [process for process in self._idle if process in self._started]
                if self._idle:
                    return self._idle.pop()
                if len(self._started) < self._size:
                    self._started.append(Process(engine.__file__, "SEAL", _ENVIRONMENT))
                    return self._started[-1]
                if not wait:
                    return None
                self._changed.wait(POLL_SECONDS)

    def _give_back(self, process: Process) -> None:
        with self._changed:
            self._idle.append(process)
            self._changed.notify()
