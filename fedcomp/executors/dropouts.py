"""Tells the caller which clients a result leaves out."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping

from fedcomp.core.errors import DropoutWarning

_collected: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar(
    "dropouts", default=None
)


@contextlib.contextmanager
def collect_dropouts() -> Iterator[dict[str, str]]:
    """In place of a DropoutWarning, gives each client left out of the block's calls, and why.

    Unlike catching warnings, it sees only the calls of this thread or task.
    """
    lost: dict[str, str] = {}
    token = _collected.set(lost)
    try:
        yield lost
    finally:
        _collected.reset(token)


def report_dropouts(reasons: Mapping[str, str], stacklevel: int) -> None:
    if (lost := _collected.get()) is not None:
        lost.update(reasons)
    elif reasons:
        message = f"The result leaves out {', '.join(reasons)}. {' '.join(reasons.values())}"
        warnings.warn(DropoutWarning(message, tuple(reasons)), stacklevel=stacklevel + 1)
