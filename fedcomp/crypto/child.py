"""A worker process's side of its link to the parent. It imports no native code but its own."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from fedcomp.core import link

Blob: TypeAlias = bytes | memoryview
Reply: TypeAlias = tuple[Any, list[bytes]]


def serve(make_engine: Callable[[str], object]) -> NoReturn:
    """Answers each request with the method that it names. The engine gets a scratch path."""
    import resource  # The parent imports this file too, and may be on Windows.

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold secrets.
        die_with_parent(int(sys.argv[2]))
        channel = socket.socket(fileno=int(sys.argv[1]))
        engine = None
        while True:
            (command, arguments), blobs = link.receive(channel, link.read_bytes)
            try:
                engine = engine or make_engine(sys.argv[3])
                result, blobs = getattr(engine, command)(blobs, **arguments)
                header = {"result": result}
            except Exception as error:
                header, blobs = {"error": f"{type(error).__name__}: {str(error)[:400]}"}, []
            link.send(channel, header, blobs)
            del blobs
    finally:
        os._exit(1)  # Skips Concrete's exit hook, which can hang and always reports success.


def die_with_parent(lifeline: int) -> None:
    """The parent never writes to the lifeline, so it becomes readable only when it is closed."""
    import fcntl

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    # On Linux, SIGIO ends the process even while native code holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()
