"""A sum's lanes as one message: a masked upload, a masked total, or a key holder's release."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedcomp.core.errors import CryptoError
from fedcomp.core.memory import zeroed_array
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import Lane, Packing
from fedcomp.crypto.envelope import Envelope, Gmac, MessageKind, split_body
from fedcomp.crypto.masks import streams

_ALIGNMENT = 8
_HELD_BYTES = 2**24


class Kind(MessageKind):
    MASKED = 1, "masked upload"
    RELEASE = 2, "key holder's release"


class _Header(NamedTuple):
    contributors: int
    packing: bytes


_ENVELOPE = Envelope(
    scheme="masks",
    magic=b"FCMASK",
    version=1,
    header_type=_Header,
    header_struct=struct.Struct("<Q32s"),
    checksum=Gmac,
)


@attrs.frozen(eq=False, slots=False)
class Shape:
    """How many words each lane of a packing has in a message.

    Those past the lane's used slots are masked too, and must come out zero. Without them, masks
    that do not cancel would give a wrong number rather than an error.
    """

    packing: Packing
    words: tuple[int, ...]

    @classmethod
    def of(cls, packing: Packing) -> Shape:
        counts = []
        for lane in packing.lanes:
            to_align = _ALIGNMENT // lane.dtype.itemsize
            counts.append(-(-(lane.slots + lane.zero_words) // to_align) * to_align)
        return cls(packing, tuple(counts))

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.packing.lanes

    @functools.cached_property
    def lane_bytes(self) -> list[int]:
        return [n * lane.dtype.itemsize for lane, n in zip(self.lanes, self.words, strict=True)]

    @property
    def message_bytes(self) -> int:
        return _ENVELOPE.overhead + sum(self.lane_bytes)

    def zeros(self) -> list[Array]:
        return [zeroed_array(n, lane.dtype) for lane, n in zip(self.lanes, self.words, strict=True)]

    def rows_in(self, kind: Kind, body: memoryview) -> list[Array]:
        pairs = zip(self.lanes, split_body(kind, body, self.lane_bytes), strict=True)
        return [np.frombuffer(part, lane.dtype.newbyteorder("<")) for lane, part in pairs]

    def read(self, kind: Kind, message: bytes) -> tuple[int, list[Array]]:
        """Returns its contributors, and its rows as read-only views."""
        found = _ENVELOPE.unwrap(kind, message)
        contributors, packing = found.header
        if packing != self.packing.digest:
            raise CryptoError(f"The {kind.noun} was made for other types, bounds or cohort size.")
        if not 1 <= contributors <= self.packing.capacity:
            raise CryptoError(f"The {kind.noun} claims {contributors} contributors.")
        rows = self.rows_in(kind, found.body)
        for lane, row in zip(self.lanes, rows, strict=True):
            if lane.modulus & (lane.modulus - 1) and int(row.max(initial=0)) >= lane.modulus:
                raise CryptoError(f"The {kind.noun} has a word that is not below its modulus.")
        return contributors, rows


class Vector:
    """A message that is being worked on. It starts as zeros, and is never copied."""

    def __init__(self, shape: Shape, kind: Kind) -> None:
        self._shape, self._kind = shape, kind
        self._draft = _ENVELOPE.draft(sum(shape.lane_bytes))
        self.rows = shape.rows_in(kind, self._draft.body())

    def add_masks(self, seeds: Sequence[bytes]) -> None:
        streams.add_masks(self._shape.lanes, self.rows, seeds)

    def add(self, rows: Sequence[Array]) -> None:
        streams.add_rows(self._shape.lanes, self.rows, rows)

    def subtract(self, rows: Sequence[Array]) -> None:
        """`rows` may be shorter, as those of `encode` are."""
        starts = [row[: other.size] for row, other in zip(self.rows, rows, strict=True)]
        streams.subtract_rows(self._shape.lanes, starts, rows)

    def finish(self, contributors: int) -> bytes:
        self.rows = []
        return self._draft.finish(self._kind, _Header(contributors, self._shape.packing.digest))


def fold_releases(shape: Shape, releases: Sequence[bytes]) -> Sequence[bytes]:
    """Adds them up once they take much memory. Until then, subtracting each costs less."""
    if len(releases) < 2 or sum(map(len, releases)) <= _HELD_BYTES:
        return releases
    total, counts = Vector(shape, Kind.RELEASE), set()
    for release in releases:
        contributors, rows = shape.read(Kind.RELEASE, release)
        total.add(rows)
        counts.add(contributors)
    if len(counts) != 1:
        raise CryptoError("The key holders released masks for different cohorts.")
    return [total.finish(counts.pop())]


def subtract_releases(
    shape: Shape, rows: Sequence[Array], contributors: int, releases: Sequence[bytes]
) -> None:
    """Takes the masks off the rows of a total, in place, or raises if they do not cancel."""
    for release in releases:
        count, masks = shape.read(Kind.RELEASE, release)
        if count != contributors:
            raise CryptoError(
                f"A key holder released the masks of {count} clients, for a sum of {contributors}."
            )
        streams.subtract_rows(shape.lanes, rows, masks)
    if any(row[lane.slots :].any() for lane, row in zip(shape.lanes, rows, strict=True)):
        raise CryptoError(
            "The masks do not cancel: a key holder's release is not that of these uploads."
        )
