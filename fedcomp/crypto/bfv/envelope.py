"""The header and checksum around every message of an encrypted sum."""

from __future__ import annotations

import enum
import hashlib
import io
import itertools
import struct
from collections.abc import Iterable

import attrs

from fedcomp.core.errors import CryptoError

_MAGIC = b"FCBFV"
_VERSION = 1
_HEADER = struct.Struct("<5sBHQ32s32s32s")
_CHECKSUM_BYTES = 32
OVERHEAD = _HEADER.size + _CHECKSUM_BYTES
UNUSED = bytes(32)


class Kind(enum.IntEnum):
    PUBLIC_KEY = 1
    UPLOAD = 2
    MASKED_SUM = 3
    OPENED_SUM = 4

    @property
    def noun(self) -> str:
        return self.name.lower().replace("_", " ")


@attrs.frozen
class Header:
    kind: Kind
    contributors: int
    layout_digest: bytes
    key_id: bytes = UNUSED
    mask_id: bytes = UNUSED


def wrap(header: Header, body: Iterable[bytes], size: int = 0) -> bytes:
    """Given a generator and the message's `size`, it holds the message once and never moves it."""
    message, checksum = io.BytesIO(bytes(size)), hashlib.sha256()
    for part in itertools.chain([_HEADER.pack(_MAGIC, _VERSION, *attrs.astuple(header))], body):
        checksum.update(part)
        message.write(part)
    message.write(checksum.digest())
    message.truncate()
    return message.getvalue()


def unwrap(data: bytes, kind: Kind) -> tuple[Header, memoryview]:
    """SEAL can miss a flipped bit and decrypt to a wrong number, so the checksum comes first."""
    view = memoryview(data)
    if len(view) < OVERHEAD or view[: len(_MAGIC)] != _MAGIC:
        raise CryptoError(f"The {kind.noun} is cut short, or is not part of an encrypted sum.")
    _, version, found, *rest = _HEADER.unpack_from(view)
    if version != _VERSION:
        raise CryptoError(
            f"The {kind.noun} has format version {version}, not {_VERSION}. "
            "Run the same release of fedcomp at every party."
        )
    if hashlib.sha256(view[:-_CHECKSUM_BYTES]).digest() != bytes(view[-_CHECKSUM_BYTES:]):
        raise CryptoError(f"The {kind.noun} is damaged or cut short: its checksum is wrong.")
    if found != kind:
        raise CryptoError(f"Another kind of message came in place of the {kind.noun}.")
    return Header(kind, *rest), view[_HEADER.size : -_CHECKSUM_BYTES]


def split(body: memoryview, sizes: list[int], kind: Kind) -> list[memoryview]:
    if len(body) != sum(sizes):
        raise CryptoError(f"The {kind.noun} holds {len(body)} bytes, not {sum(sizes)}.")
    parts, start = [], 0
    for size in sizes:
        parts.append(body[start : start + size])
        start += size
    return parts
