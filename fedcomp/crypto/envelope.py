"""The header and checksum around every key and ciphertext that leaves a party.

SEAL and Concrete can turn a flipped bit into a wrong number, and Concrete hangs on truncated keys,
so nothing reaches them before its checksum has passed. A checksum catches damage. It is no
signature: who sent a message is the transport's business.

A message is the scheme's magic, one byte each for the version and the kind, the scheme's header,
a checksum of all the rest, and the body.
"""

from __future__ import annotations

import enum
import functools
import io
import struct
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

import attrs
from cryptography.hazmat.primitives.ciphers import AEADEncryptionContext, Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcomp.core.errors import CryptoError
from fedcomp.core.memory import finished_bytes, zeroed_stream

HeaderT = TypeVar("HeaderT", bound=tuple[Any, ...])

_GMAC_CHUNK = 2**24  # The library limits the size of one update.
_GMAC_KEY, _GMAC_NONCE = bytes(16), bytes(12)
_GMAC_AT_ONCE, _SHORT = AESGCM(_GMAC_KEY), 2**14


class MessageKind(enum.Enum):
    """The base of a scheme's kinds of message. A member is its byte, and its name in errors."""

    def __init__(self, code: int, noun: str) -> None:
        self.code, self.noun = code, noun


class Checksum(Protocol):
    """The part of a `hashlib` hash that an envelope uses."""

    @property
    def digest_size(self) -> int: ...

    def update(self, data: bytes | memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class Gmac:
    """GMAC under a public key of zeros: a 128-bit check for damage, and quicker than a hash."""

    digest_size = 16

    def __init__(self) -> None:
        # A short message is checked in one call, since starting a stream costs more than that.
        self._start = b""
        self._stream: AEADEncryptionContext | None = None

    def update(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data).cast("B")
        if not self._stream:
            if len(self._start) + len(view) <= _SHORT:
                self._start += view
                return
            self._stream = Cipher(algorithms.AES(_GMAC_KEY), modes.GCM(_GMAC_NONCE)).encryptor()
            self._stream.authenticate_additional_data(self._start)
        for start in range(0, len(view), _GMAC_CHUNK):
            self._stream.authenticate_additional_data(view[start : start + _GMAC_CHUNK])

    def digest(self) -> bytes:
        if not self._stream:
            return _GMAC_AT_ONCE.encrypt(_GMAC_NONCE, b"", self._start)
        self._stream.finalize()
        return self._stream.tag


@attrs.frozen
class Unwrapped(Generic[HeaderT]):
    """A checked message. `body` is a view of the bytes that were given."""

    header: HeaderT
    checksum: bytes
    body: memoryview = attrs.field(repr=False)


@attrs.frozen(kw_only=True, slots=False)
class Envelope(Generic[HeaderT]):
    """One scheme's format. Its header is a named tuple, stored as `header_struct` says."""

    scheme: str
    magic: bytes
    version: int
    header_type: Callable[..., HeaderT]
    header_struct: struct.Struct
    checksum: Callable[[], Checksum]

    @functools.cached_property
    def overhead(self) -> int:
        """The bytes before the body."""
        return self._checksum_start + self.checksum().digest_size

    def wrap(
        self,
        kind: MessageKind,
        header: HeaderT,
        body: Iterable[bytes | memoryview],
        body_bytes: int = 0,
    ) -> bytes:
        """Given a generator and the body's size, it holds the message once and never moves it."""
        start, checksum = self._start(kind, header), self.checksum()
        overhead = len(start) + checksum.digest_size
        checksum.update(start)
        message = io.BytesIO(bytes(overhead + body_bytes))
        message.seek(overhead)
        for part in body:
            checksum.update(part)
            message.write(part)
        message.truncate()
        message.seek(0)
        message.write(start + checksum.digest())
        return message.getvalue()

    def draft(self, body_bytes: int) -> Draft[HeaderT]:
        return Draft(self, body_bytes)

    def unwrap(self, kind: MessageKind, data: bytes | memoryview) -> Unwrapped[HeaderT]:
        view, checksum = memoryview(data), self.checksum()
        body_start = self._checksum_start + checksum.digest_size
        if len(view) < body_start:
            raise damaged(kind)
        if view[: len(self.magic)] != self.magic:
            raise CryptoError(f"The {kind.noun} is damaged, or is not a {self.scheme} message.")
        # The version comes first, since another version may keep its checksum elsewhere.
        version, code = view[len(self.magic) : self._header_start]
        if version != self.version:
            raise CryptoError(
                f"The {kind.noun} is damaged, or has format version {version}, not {self.version}. "
                "Run the same release of fedcomp at every party."
            )
        checksum.update(view[: self._checksum_start])
        checksum.update(view[body_start:])
        stated = bytes(view[self._checksum_start : body_start])
        if checksum.digest() != stated:
            raise damaged(kind)
        if code != kind.code:
            raise CryptoError(f"Another kind of message came in place of the {kind.noun}.")
        header = self.header_type(*self.header_struct.unpack_from(view, self._header_start))
        return Unwrapped(header, stated, view[body_start:])

    def _start(self, kind: MessageKind, header: HeaderT) -> bytes:
        return self.magic + bytes([self.version, kind.code]) + self.header_struct.pack(*header)

    @property
    def _header_start(self) -> int:
        return len(self.magic) + 2

    @property
    def _checksum_start(self) -> int:
        return self._header_start + self.header_struct.size


class Draft(Generic[HeaderT]):
    """A message whose body starts as zeros, and is worked on where it lies."""

    def __init__(self, envelope: Envelope[HeaderT], body_bytes: int) -> None:
        self._envelope, self._message = envelope, zeroed_stream(envelope.overhead + body_bytes)

    def body(self) -> memoryview:
        return self._message.getbuffer()[self._envelope.overhead :]

    def finish(self, kind: MessageKind, header: HeaderT) -> bytes:
        """It copies the message only if a view of the body is still in use."""
        start, checksum = self._envelope._start(kind, header), self._envelope.checksum()
        checksum.update(start)
        checksum.update(self.body())
        self._message.getbuffer()[: self._envelope.overhead] = start + checksum.digest()
        return finished_bytes(self._message)


def damaged(kind: MessageKind) -> CryptoError:
    return CryptoError(f"The {kind.noun} is damaged or incomplete.")


def split_body(kind: MessageKind, body: memoryview, sizes: list[int]) -> list[memoryview]:
    """Cuts a body into views of these sizes, which must use it up."""
    if len(body) != sum(sizes):
        raise CryptoError(f"The {kind.noun} holds {len(body)} bytes, not {sum(sizes)}.")
    parts, start = [], 0
    for size in sizes:
        parts.append(body[start : start + size])
        start += size
    return parts
