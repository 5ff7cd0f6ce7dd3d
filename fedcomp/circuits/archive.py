"""The zip that holds a circuit's specs or, with its evaluation keys, a saved server.

Concrete's own archive holds native code or a pickle, so we neither write nor read one. Ours holds
the computation, and compiling it again takes about a second.
"""

from __future__ import annotations

import io
import json
import zipfile
from typing import IO

from fedcomp.circuits.blueprint import Blueprint
from fedcomp.core.errors import FormatError, TypeMismatchError
from fedcomp.language.computation import ConcreteComputation
from fedcomp.wire import documents

VERSION = 1
_MANIFEST, _COMPUTATION, _KEYS = "circuit.json", "computation.fc", "evaluation.keys"
_DAMAGE = (
    *(zipfile.BadZipFile, OSError, EOFError, RuntimeError),
    *(ValueError, TypeError, LookupError, ArithmeticError),
)


def write(file: IO[bytes], blueprint: Blueprint, evaluation_keys: bytes | None = None) -> None:
    manifest = {"version": VERSION, "max_clients": blueprint.max_clients}
    members = {
        _MANIFEST: json.dumps(manifest).encode(),
        _COMPUTATION: documents.encode(blueprint.compiled),
        _KEYS: evaluation_keys,
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(zipfile.ZipInfo(name), content)  # With no date, so bytes repeat.


def read(file: IO[bytes], what: str) -> tuple[Blueprint, bytes | None]:
    problem = f"{what} is not a fedcomp circuit, or is damaged."
    try:
        with zipfile.ZipFile(file) as archive:
            # Stored members cannot unpack to more than the file's own size.
            if any(info.compress_type != zipfile.ZIP_STORED for info in archive.infolist()):
                problem = f"{what} is compressed, so it is not a circuit as fedcomp wrote it."
                raise ValueError
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["version"] != VERSION:
                problem = f"{what} has a newer format than this fedcomp reads. Upgrade fedcomp."
                raise ValueError
            max_clients, document = manifest["max_clients"], archive.read(_COMPUTATION)
            keys = archive.read(_KEYS) if _KEYS in archive.namelist() else None
    except _DAMAGE:
        raise FormatError(problem) from None
    compiled = documents.decode(document)
    if not isinstance(compiled, ConcreteComputation):
        raise FormatError(problem)
    return Blueprint(compiled, max_clients), keys


def to_specs(blueprint: Blueprint) -> bytes:
    file = io.BytesIO()
    write(file, blueprint)
    return file.getvalue()


def from_specs(client_specs: bytes) -> Blueprint:
    return read(io.BytesIO(as_bytes(client_specs, "client_specs")), "client_specs")[0]


def as_bytes(value: bytes, what: str) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeMismatchError(f"Expected bytes for {what}, not a {type(value).__name__}.")
    return bytes(value)
