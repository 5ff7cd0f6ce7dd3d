"""Processes that share the work of encrypting, which threads cannot: SEAL holds the GIL."""

from __future__ import annotations

import os
import threading
import time
import weakref

from fedcomp.crypto.bfv import engine
from fedcomp.crypto.processes import Process

# The parent's share of the work is over a tenth, so it could not keep more of them busy.
_MAX_PROCESSES = 12
# Encrypting this many coefficients takes a little longer than starting a process.
_WORTH_STARTING = 2**18
_RECENT_SECONDS = 1.0
# With its defaults, glibc maps and unmaps pages for each saved ciphertext.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**25)}


def _default_size() -> int:
    """One fewer than the cores, since the parent encrypts too."""
    if os.name != "posix":
        return 0
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores - 1, _MAX_PROCESSES)


class Workers:
    """At most `size` processes, which threads can share.

    They start when first needed, and again after `close`, a crash or a cancellation.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = _default_size() if size is None else size
        self.closings = 0
        self._reset()
        _every.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._started: list[Process] = []
        self._waking: list[Process] = []
        self._idle: list[Process] = []
        self._since, self._asked = 0.0, 0

    @property
    def pids(self) -> list[int]:
        return [process.popen.pid for process in [*self._started] if process.is_running]

    def are_worth(self, coefficients: int) -> bool:
        """Many small uploads in quick succession, as in a simulation, count as one large one."""
        with self._lock:
            if time.monotonic() > self._since + _RECENT_SECONDS:
                self._since, self._asked = time.monotonic(), 0
            self._asked += coefficients
            return self.size > 0 and (self._asked >= _WORTH_STARTING or bool(self.pids))

    def borrow(self, closings: int | None = None) -> Process | None:
        """Returns an idle process, if there is one now. Starts one that is lacking.

        Work that gives the `closings` at its start gets none, and starts none, after a `close`.
        """
        with self._lock:
            if closings not in (None, self.closings):
                return None
            for process in [each for each in self._waking if each.has_reply]:
                self._waking.remove(process)
                process.receive()
                self._idle.append(process)
            while self._idle:
                if (process := self._idle.pop()).is_running:
                    return process
            self._started = [process for process in self._started if process.is_running]
            if len(self._started) < self.size:
                process = Process(engine.__file__, "SEAL", _ENVIRONMENT)
                process.send("wake", {}, ())
                self._started.append(process)
                self._waking.append(process)
            return None

    def give_back(self, process: Process) -> None:
        with self._lock:
            self._idle.append(process)

    def close(self) -> None:
        """Ends the processes at once. A call that is waiting for one gets an ExecutionError."""
        with self._lock:
            started, self._started, self._asked = self._started, [], 0
            self.closings += 1
            self._waking, self._idle = [], []
        for process in started:
            process.stop()


_every: weakref.WeakSet[Workers] = weakref.WeakSet()


def _leave_to_the_parent() -> None:
    """A forked child starts its own processes, and a lock may have been held at the fork."""
    for workers in _every:
        workers._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
