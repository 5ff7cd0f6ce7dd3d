"""The header and checksum around every message of an encrypted sum."""

from __future__ import annotations

import enum
import io
import itertools
import struct
from collections.abc import Iterable

import attrs
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcomp.core.errors import CryptoError

_MAGIC = b"FCBFV"
_VERSION = 1
_HEADER = struct.Struct("<5sBHQ32s32s32s")
_CHECKSUM_BYTES = 16
_CHECKSUM_CHUNK = 2**24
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


class _Checksum:
    """GMAC under a public key of zeros: a 128-bit check for damage, and quicker than a hash."""

    def __init__(self) -> None:
        self._gmac = Cipher(algorithms.AES(bytes(16)), modes.GCM(bytes(12))).encryptor()

    def update(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHECKSUM_CHUNK):
            self._gmac.authenticate_additional_data(view[start : start + _CHECKSUM_CHUNK])

    def digest(self) -> bytes:
        self._gmac.finalize()
        return self._gmac.tag


def wrap(header: Header, body: Iterable[bytes], size: int = 0) -> bytes:
    """Given a generator and the message's `size`, it holds the message once and never moves it."""
    message, checksum = io.BytesIO(bytes(size)), _Checksum()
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
    checksum = _Checksum()
    checksum.update(view[:-_CHECKSUM_BYTES])
    if checksum.digest() != bytes(view[-_CHECKSUM_BYTES:]):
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
