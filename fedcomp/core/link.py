"""Messages between a process and its worker: JSON and byte strings, and never a pickle.

It imports only the standard library, so that a worker loads no native code but its own.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from fedcomp.core.cancellation import raise_if_cancelled

Blob: TypeAlias = bytes | memoryview | list[Any]  # A list has its pieces, which are never joined.
_Buffer = TypeVar("_Buffer")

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
    channel: socket.socket,
    read: Callable[[socket.socket, int], _Buffer],
    admit: Callable[[int], None] = lambda size: None,
) -> tuple[Any, list[_Buffer]]:
    """`admit` is told the size of the blobs before memory is taken for them, and may raise."""
    [length] = _LENGTH.unpack(read_bytes(channel, _LENGTH.size))
    if length > _MAX_HEADER_BYTES:
        raise ConnectionError("A message between a process and its worker has too long a header.")
    header, sizes = json.loads(read_bytes(channel, length))
    admit(sum(map(abs, sizes)))
    return header, [read(channel, size) for size in sizes]


def read_into(channel: socket.socket, left: memoryview) -> None:
    while left:
        raise_if_cancelled()
        with contextlib.suppress(TimeoutError):
            if not (count := channel.recv_into(left)):
                raise EOFError
            left = left[count:]


def read_bytes(channel: socket.socket, size: int) -> bytes:
    read_into(channel, memoryview(buffer := bytearray(size)))
    return bytes(buffer)


def how_it_ended(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def ended_unexpectedly(process: str, how: str) -> str:
    return (
        f"{process} ended unexpectedly ({how}). It may have run out of memory. The next call "
        "starts a new one."
    )
