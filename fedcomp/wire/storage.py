"""Computations, plans, types and values in files. docs/format.md describes the format."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable
from typing import Any

from fedcomp.core.errors import FormatError, TypeMismatchError
from fedcomp.local.python import trust


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Writes a computation, a plan, a type, or nested containers of tensors.

    If it fails, a file that was at `path` is left whole.
    """
    from fedcomp.wire import documents  # Protobuf would slow every start-up.

    if not isinstance(path, (str, os.PathLike)):
        raise TypeMismatchError(
            f"save takes an object and then a path, not a {type(path).__name__}."
        )
    data = documents.encode(obj)
    try:
        _replace(os.path.realpath(path), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def load(path: str | os.PathLike[str], *, allow_python: Iterable[str] = ()) -> Any:
    """Reads what `save` wrote, or raises FormatError. It runs no code from the file.

    A loaded computation calls only Python functions that their module decorates with
    `python_computation`, and those whose `module:function` is in `allow_python`.
    """
    from fedcomp.wire import documents, envelope

    try:
        with open(os.fspath(path), "rb") as file:
            start, status = file.read(envelope.HEADER_BYTES), os.fstat(file.fileno())
            header = envelope.read_header(start)
            if not stat.S_ISREG(status.st_mode):
                raise FormatError("Only a regular file can be loaded. Copy it to one first.")
            header.check_length(status.st_size)
            file.seek(0)
            data = file.read(status.st_size)
        found = documents.decode(data)
    except FormatError as error:
        raise FormatError(f"Cannot load {os.fspath(path)}. {error.message}") from None
    trust([allow_python] if isinstance(allow_python, str) else allow_python)
    return found


def _replace(target: str, data: bytes) -> None:
    mode = os.stat(target).st_mode if os.path.exists(target) else None
    if mode is not None and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        # Renaming over a device or a pipe would destroy it.
        with open(target, "wb") as stream:
            stream.write(data)
        return
    draft = os.path.join(os.path.dirname(target), f".fedcomp-{secrets.token_hex(8)}.tmp")
    permissions = 0o666 if mode is None else stat.S_IMODE(mode)
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, permissions)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            os.chmod(draft, permissions)  # The umask may have narrowed them.
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
