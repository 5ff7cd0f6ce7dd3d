"""Lets blocking work in a thread notice that the call it serves was cancelled."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

_flag: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "fedcomp_cancelled", default=None
)


class Cancelled(BaseException):
    """Unwinds work whose result nobody waits for any more."""


@contextlib.contextmanager
def cancelled_by(flag: threading.Event) -> Iterator[None]:
    token = _flag.set(flag)
    try:
        yield
    finally:
        _flag.reset(token)


def raise_if_cancelled() -> None:
    """Call this several times a second from any long loop or wait."""
    flag = _flag.get()
    if flag is not None and flag.is_set():
        raise Cancelled
