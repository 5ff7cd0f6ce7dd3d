"""The frame of a document: a header, a protobuf table, and the tensors' bytes.

Tensors stay outside the protobuf, which would copy them and cannot pass 2 GB.
"""

from __future__ import annotations

import enum
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from fedcomp.core.errors import FormatError
from fedcomp.wire import limits

Bytes: TypeAlias = bytes | bytearray | memoryview

MAGIC = b"\x89FEDCOMP"
ALIGNMENT = 16

_FIELDS = struct.Struct("<8sHHQQ")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size


class Kind(enum.IntEnum):
    COMPUTATION = 1
    PLAN = 2
    TYPE = 3
    VALUE = 4
    LEAF = 5

    @property
    def version(self) -> int:
        """The version that this release writes. It reads every earlier one too."""
        return 2 if self is Kind.PLAN else 1


@attrs.frozen
class Header:
    kind: Kind
    table_bytes: int
    data_bytes: int

    def __attrs_post_init__(self) -> None:
        limits.require_at_most(self.table_bytes, limits.MAX_TABLE_BYTES, "a table's bytes")
        limits.require_at_most(self.data_bytes, limits.MAX_DATA_BYTES, "the bytes of tensors")

    @property
    def data_start(self) -> int:
        return HEADER_BYTES + self.table_bytes + padding(self.table_bytes)

    def check_length(self, length: int) -> None:
        declared = self.data_start + self.data_bytes
        if length != declared:
            fault = "is cut short" if length < declared else "has bytes after its end"
            raise FormatError(f"The document {fault}: it has {length:,} bytes, not {declared:,}.")


def padding(length: int) -> int:
    return -length % ALIGNMENT


def read_header(start: Bytes) -> Header:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise FormatError("This is not a fedcomp document. Those are written by fedcomp.save.")
    if len(start) < HEADER_BYTES:
        raise FormatError(f"The document is cut short: it has only {len(start)} bytes.")
    _, version, kind, table_bytes, data_bytes = _FIELDS.unpack_from(start)
    newest = Kind(kind).version if kind in list(Kind) else max(each.version for each in Kind)
    if version > newest:
        raise FormatError(
            f"The document is in format version {version}, and this release reads up to version "
            f"{newest}. Upgrade fedcomp."
        )
    if version < 1 or kind not in list(Kind):
        raise FormatError("The document's header is damaged.")
    return Header(Kind(kind), table_bytes, data_bytes)


def wrap(kind: Kind, table: bytes, data: Sequence[Any]) -> bytes:
    """`data` is flat byte buffers, each of which is copied once."""
    return b"".join(pieces(kind, table, data))


def pieces(kind: Kind, table: bytes, data: Sequence[Any]) -> list[Any]:
    """What `wrap` joins."""
    header = Header(kind, len(table), sum(map(len, data)))
    fields = _FIELDS.pack(MAGIC, kind.version, kind, header.table_bytes, header.data_bytes)
    body = [table, bytes(padding(len(table))), *data]
    return [fields, _checksum([fields, *body]), *body]


def unwrap(document: Bytes) -> tuple[Kind, memoryview, memoryview]:
    """Returns a whole and undamaged document's kind, table and data, copying nothing."""
    view = memoryview(document).toreadonly().cast("B")
    header = read_header(view)
    header.check_length(len(view))
    if _checksum([view[: _FIELDS.size], view[HEADER_BYTES:]]) != view[_FIELDS.size : HEADER_BYTES]:
        raise FormatError("The document is damaged: its checksum does not match.")
    return header.kind, view[HEADER_BYTES:][: header.table_bytes], view[header.data_start :]


def _checksum(parts: Iterable[Any]) -> bytes:
    """Finds accidents only. Anyone can compute it, so the readers trust nothing behind it."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _CHECKSUM.pack(checksum)
