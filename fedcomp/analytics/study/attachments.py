"""Files that a study names, such as a model. They travel in its document, under `attached`."""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcomp.core.errors import FormatError, InvalidValueError
from fedcomp.tables import documents as check

KEY = "attached"
# An analysis's option that ends so names a file.
_SUFFIXES = (".onnx", ".json")
# As text, this fits in one message and in an approval.
MAX_PACKED, MAX_BYTES = 8 * 2**20, 128 * 2**20
_TOO_LARGE = (
    f"is too large. A study's files have at most {MAX_BYTES >> 20} MB, and {MAX_PACKED >> 20} MB "
    "once compressed."
)


def pack(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES or len(packed := zlib.compress(content)) > MAX_PACKED:
        raise InvalidValueError(f"{name} {_TOO_LARGE}")
    return base64.b64encode(packed).decode()


@functools.lru_cache(4)
def _unpack(text: str, name: str) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        content = unpacker.decompress(base64.b64decode(text, validate=True), MAX_BYTES + 1)
    except (ValueError, zlib.error):
        content = b""
    if len(content) > MAX_BYTES:
        raise InvalidValueError(f"{name} {_TOO_LARGE}")
    if not unpacker.eof:
        raise FormatError(f"The study's copy of {name} is damaged.")
    return content


def content_of(document: Mapping[str, Any], name: str) -> bytes:
    """Never reads the disk, since the document may be another party's."""
    if not isinstance(text := check.mapping(document.get(KEY, {}), KEY).get(name), str):
        ends = " or ".join(_SUFFIXES)
        raise InvalidValueError(f"{name} is not attached. Name a file that ends in {ends}.")
    return _unpack(text, name)


def attach(document: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The document with just the files that its analyses name. New ones are read from `folder`."""
    known, attached = check.mapping(document.get(KEY, {}), KEY), {}
    for table in check.mapping(document.get("analyses", {}), "analyses").values():
        for name in check.mapping(table, "An analysis").values():
            if isinstance(name, str) and name.lower().endswith(_SUFFIXES):
                attached[name] = known[name] if name in known else read(folder / name)
    if sum(len(str(text)) for text in attached.values()) > MAX_PACKED * 4 // 3 + 4:
        raise InvalidValueError(f"What the study attaches {_TOO_LARGE}")
    rest = {key: value for key, value in document.items() if key != KEY}
    return {**rest, KEY: attached} if attached else rest


def read(path: Path) -> str:
    """Gives it packed."""
    if not path.is_file():
        raise InvalidValueError(f"There is no file {path}.")
    with path.open("rb") as file:
        return pack(file.read(MAX_BYTES + 1), str(path))
