"""Messages between a site and a worker: JSON, and leaves in the wire format. Never a pickle."""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import FormatError
from fedcomp.core.values import Array

Blob: TypeAlias = bytes | list[Any]  # A list has its pieces, which are never joined.

POLL_SECONDS = 0.05
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 2**28


def send(channel: socket.socket, header: Any, blobs: Sequence[Blob] = ()) -> None:
    pieces = [blob if isinstance(blob, list) else [blob] for blob in blobs]
    text = json.dumps([header, [sum(map(len, each)) for each in pieces]]).encode()
    for part in itertools.chain([_LENGTH.pack(len(text)) + text], *pieces):
        left = memoryview(part)
        while left:
            raise_if_cancelled()
            with contextlib.suppress(TimeoutError):
                left = left[channel.send(left, getattr(socket, "MSG_NOSIGNAL", 0)) :]


def receive(
    channel: socket.socket, admit: Callable[[int], None] = lambda size: None
) -> tuple[Any, list[Array]]:
    """`admit` is told the size of the blobs before memory is taken for them, and may raise."""
    [length] = _LENGTH.unpack(_read(channel, _LENGTH.size).data)
    if length > _MAX_HEADER_BYTES:
        raise FormatError("A message between a site and its worker has too long a header.")
    header, sizes = json.loads(_read(channel, length).tobytes())
    admit(sum(map(abs, sizes)))
    return header, [_read(channel, size) for size in sizes]


def _read(channel: socket.socket, size: int) -> Array:
    """Reads straight into the memory that a decoded tensor will share."""
    buffer = np.empty(size, np.uint8)
    left = buffer.data
    while left:
        raise_if_cancelled()
        with contextlib.suppress(TimeoutError):
            if not (count := channel.recv_into(left)):
                raise EOFError
            left = left[count:]
    return buffer
