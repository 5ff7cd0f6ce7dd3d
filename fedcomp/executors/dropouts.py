"""Tells the caller which clients a result leaves out."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping, Sequence

from fedcomp.core.errors import DropoutWarning

# The list is emptied when its block ends, for the tasks that were started in it and outlive it.
_collecting: contextvars.ContextVar[Sequence[dict[str, str]]] = contextvars.ContextVar(
    "dropouts", default=()
)


@contextlib.contextmanager
def collect_dropouts() -> Iterator[dict[str, str]]:
    """In place of a DropoutWarning, gives each client left out of the block's calls, and why.

    Unlike catching warnings, it sees only the calls of this thread or task.
    """
    lost: dict[str, str] = {}
    token = _collecting.set(holder := [lost])
    try:
        yield lost
    finally:
        holder.clear()
        _collecting.reset(token)


def report_dropouts(reasons: Mapping[str, str], stacklevel: int) -> None:
    if holder := [*_collecting.get()]:
        holder[0].update(reasons)
    elif reasons:
        message = f"The result leaves out {', '.join(reasons)}. {' '.join(reasons.values())}"
        warnings.warn(DropoutWarning(message, tuple(reasons)), stacklevel=stacklevel + 1)
