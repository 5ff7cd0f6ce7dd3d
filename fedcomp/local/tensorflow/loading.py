"""Imports TensorFlow quietly, and refuses a release that would crash."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedcomp.core.errors import MissingExtraError
from fedcomp.core.extras import require_extra

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_NOISE = re.compile(
    rb"I\d{4} [\d:.]+ +\d+ \S+:\d+\] "
    rb"|WARNING: All log messages before absl::InitializeLog"
    rb"|To enable the following instructions: "
)


def import_tensorflow() -> Any:
    """Leaves logging alone if the user has imported TensorFlow or chosen its log level."""
    if sys.modules.get("tensorflow") is not None:
        module = importlib.import_module("tensorflow")
    else:
        require_extra("tensorflow", "tensorflow", "A tf_computation")
        with contextlib.nullcontext() if _LOG_LEVEL in os.environ else _quietly():
            module = importlib.import_module("tensorflow")
    if _release(module.__version__) >= (2, 22) and _release(np.__version__) < (2, 0):
        raise MissingExtraError(
            f"TensorFlow {module.__version__} crashes beside NumPy {np.__version__}.\n"
            'Run: pip install "tensorflow-cpu>=2.21,<2.22"'
        )
    return module


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    # Errors only: TensorFlow's warnings repeat each failure, with the values that caused it.
    os.environ[_LOG_LEVEL] = "2"
    try:
        with _filtered_stderr():
            yield
    finally:
        del os.environ[_LOG_LEVEL]


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Holds back descriptor 2, since some native code logs before it has read the log level."""
    with contextlib.ExitStack() as stack:
        try:
            terminal = stack.enter_context(open(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
        except OSError:
            held = None
        if held is None:
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.writelines(line for line in held if not _NOISE.match(line))
