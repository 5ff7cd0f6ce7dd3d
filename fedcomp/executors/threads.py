"""The threads that keep event loops free: a pool for blocking work, and fedcomp's own loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

from fedcomp.core.cancellation import cancelled_by

_T = TypeVar("_T")
# A job returns the function that reports its outcome, to be called once its thread is idle again.
_Inbox: TypeAlias = "queue.SimpleQueue[Callable[[], Callable[[], None]] | None]"
_IDLE_SECONDS = 10.0
_GRACE_SECONDS = 3.0


class ThreadPool:
    """Starts a thread whenever none is idle, so that a hung job never holds up another.

    The standard pool would also wait for a hung job when the interpreter exits.
    """

    def __init__(self, initializer: Callable[[], None] = lambda: None) -> None:
        self._initializer = initializer
        self._lock = threading.Lock()
        self._idle: list[_Inbox] = []
        self._threads: set[threading.Thread] = set()
        self._pid = os.getpid()

    async def run(self, function: Callable[[], _T]) -> _T:
        """If cancelled, returns at once; `function` stops at its next `raise_if_cancelled`."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def settle(outcome: tuple[Any, BaseException | None]) -> None:
            if not future.done():
                future.set_result(outcome)

        def job() -> Callable[[], None]:
            outcome: tuple[Any, BaseException | None]
            try:
                with cancelled_by(cancelled):
                    outcome = (function(), None)
            except BaseException as error:
                outcome = (None, error)

            def report() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(settle, outcome)

            return report

        self._take_idle().put(job)
        try:
            value, error = await future
        except asyncio.CancelledError:
            cancelled.set()
            raise
        if error is None:
            return value  # type: ignore[no-any-return]
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            # These would stop the event loop, or be swallowed by it.
            raise RuntimeError(f"A computation raised {type(error).__name__}.") from error
        raise error

    def _take_idle(self) -> _Inbox:
        with self._lock:
            if self._pid != os.getpid():  # Threads do not survive a fork.
                self._pid, self._idle, self._threads = os.getpid(), [], set()
            if self._idle:
                return self._idle.pop()
            inbox: _Inbox = queue.SimpleQueue()
            thread = threading.Thread(target=self._serve, args=[inbox], name="fedcomp", daemon=True)
            self._threads.add(thread)
            thread.start()
            return inbox

    def _serve(self, inbox: _Inbox) -> None:
        self._initializer()
        me, stay = threading.current_thread(), True
        while stay:
            try:
                job = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        break
                continue
            if job is None:
                break
            report = job()
            with self._lock:
                stay = me in self._threads
                if stay:
                    self._idle.append(inbox)
            report()
            del job, report
        with self._lock:
            self._threads.discard(me)

    def close(self) -> None:
        """Ends the threads, and gives cancelled jobs a moment to notice."""
        with self._lock:
            idle, threads, self._idle, self._threads = self._idle, self._threads, [], set()
        for inbox in idle:
            inbox.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))


_loop_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def background_loop() -> asyncio.AbstractEventLoop:
    """The loop that every call runs on, so that a plain call works inside the user's own loop."""
    with _loop_lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="fedcomp-loop", daemon=True).start()
        return _loops[os.getpid()]


def run_blocking(work: Coroutine[Any, Any, _T]) -> _T:
    """Runs `work` on the background loop. Ctrl-C cancels it, and lets it clean up."""
    unwound = threading.Event()

    async def watched() -> _T:
        try:
            return await work
        finally:
            unwound.set()

    future = asyncio.run_coroutine_threadsafe(watched(), background_loop())
    try:
        return future.result()
    except BaseException:
        if future.cancel():
            unwound.wait(_GRACE_SECONDS)
        raise


async def run_async(work: Coroutine[Any, Any, _T]) -> _T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))
