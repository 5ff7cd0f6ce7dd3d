"""The wrapper around every key and ciphertext that leaves a party.

Concrete hangs on truncated keys, and turns a wrong key or a flipped bit into a wrong number. The
digest here catches damage. It is no signature: who sent a message is the transport's business.
"""

from __future__ import annotations

import enum
import hashlib
import struct
from typing import NamedTuple

from fedcomp.core.errors import CryptoError

KEY_ID_BYTES = 16
_MAGIC = b"FCT\x01"
_HEADER = struct.Struct(f"<4sB{KEY_ID_BYTES}sI")
OVERHEAD = _HEADER.size + hashlib.sha256().digest_size


class Kind(enum.Enum):
    EVALUATION_KEYS = 1
    UPLOAD = 2
    RESULT = 3


_NAMES = {
    Kind.EVALUATION_KEYS: "set of evaluation keys",
    Kind.UPLOAD: "upload",
    Kind.RESULT: "result",
}


class Contents(NamedTuple):
    key_id: bytes
    contributors: int
    digest: bytes
    payload: bytes


def seal(kind: Kind, key_id: bytes, payload: bytes, contributors: int = 0) -> bytes:
    header = _HEADER.pack(_MAGIC, kind.value, key_id, contributors)
    return b"".join([header, _digest(header, payload), payload])


def unseal(kind: Kind, data: bytes, key_id: bytes | None = None) -> Contents:
    header, digest, payload = data[: _HEADER.size], data[_HEADER.size : OVERHEAD], data[OVERHEAD:]
    if digest != _digest(header, payload):
        raise damaged(kind)
    magic, found, their_key, contributors = _HEADER.unpack(header)
    if magic != _MAGIC or found != kind.value:
        raise CryptoError(f"These bytes are not a TFHE {_NAMES[kind]} of this version.")
    if key_id is not None and their_key != key_id:
        raise CryptoError(f"The {_NAMES[kind]} is under another key, or for another circuit.")
    return Contents(their_key, contributors, digest, payload)


def damaged(kind: Kind) -> CryptoError:
    return CryptoError(f"The {_NAMES[kind]} is damaged or incomplete.")


def check_framing(kind: Kind, message: bytes) -> bytes:
    """A Cap'n Proto message starts with its segments' sizes, and its reader waits for them all."""
    segments = int.from_bytes(message[:4], "little") + 1
    table = (4 * segments + 11) // 8 * 8
    if segments > 512 or len(message) < table:
        raise damaged(kind)
    if table + 8 * sum(struct.unpack_from(f"<{segments}I", message, 4)) != len(message):
        raise damaged(kind)
    return message


def _digest(header: bytes, payload: bytes) -> bytes:
    hasher = hashlib.sha256(header)
    hasher.update(payload)
    return hasher.digest()
