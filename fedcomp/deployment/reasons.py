"""An error as one of a party's own logs records it."""

from __future__ import annotations

import traceback

from fedcomp.core.errors import FedcompError

_REASON_LENGTH = 2000


def reason_for(error: BaseException) -> str:
    if isinstance(error, FedcompError):
        return error.message[:_REASON_LENGTH]
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"[:_REASON_LENGTH]
    return f"{place_of(error)}: {error}"[:_REASON_LENGTH]


def place_of(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}"
