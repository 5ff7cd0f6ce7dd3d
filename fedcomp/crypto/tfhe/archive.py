"""The zip that a server half is saved in.

Concrete's own archive holds native code or a pickle, so we neither write nor read one. Ours holds
the tensor programs as JSON and the evaluation keys. Compiling again takes under a second.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import tempfile
import zipfile
import zlib
from typing import Any

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import FormatError
from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType, to_dtype
from fedcomp.crypto.tfhe.circuit import Circuit
from fedcomp.crypto.tfhe.compile import lower
from fedcomp.crypto.tfhe.spec import CircuitSpec, Operand
from fedcomp.local.tensor import Op, TensorProgram

VERSION = 1
_MANIFEST, _KEYS = "circuit.json", "evaluation.keys"
_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (CircuitSpec, Operand, TensorProgram, Op, TensorType, Range, Bounds, Location)
}


def write(path: str | os.PathLike[str], circuit: Circuit, evaluation_keys: bytes | None) -> None:
    manifest = {
        "version": VERSION,
        "digest": circuit.digest.hex(),
        "capacity": circuit.capacity,
        "max_key_bytes": circuit.max_key_bytes,
        "spec": _encode(circuit.spec),
    }
    # An earlier archive at this path stays whole until the new one is.
    handle, draft = tempfile.mkstemp(".part", dir=os.path.dirname(os.path.abspath(path)))
    try:
        with os.fdopen(handle, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(manifest))
            if evaluation_keys is not None:
                archive.writestr(_KEYS, evaluation_keys)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def read(path: str | os.PathLike[str]) -> tuple[Circuit, bytes | None]:
    problem = f"{os.fspath(path)} is not a saved circuit, or is damaged."
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Stored members cannot unpack to more than the file's own size.
                if any(info.compress_type != zipfile.ZIP_STORED for info in archive.infolist()):
                    raise ValueError
                manifest = json.loads(archive.read(_MANIFEST))
                keys = archive.read(_KEYS) if _KEYS in archive.namelist() else None
            if manifest["version"] != VERSION:
                problem = f"{os.fspath(path)} was saved in a format that this fedcomp cannot read."
                raise ValueError
            spec, digest = _decode(manifest["spec"]), manifest["digest"]
            capacity, limit = int(manifest["capacity"]), int(manifest["max_key_bytes"])
            if not isinstance(spec, CircuitSpec):
                raise ValueError
        except (
            *(zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError),
            *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
        ):
            raise FormatError(problem) from None
    circuit = lower(spec, capacity, max_key_bytes=limit)
    if circuit.digest.hex() != digest:
        raise FormatError(f"{os.fspath(path)} is damaged, or from another version of fedcomp.")
    return circuit, keys


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": value.str}
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            items = [base64.b64encode(item).decode() for item in value.flat]
            return {"strings": items, "shape": value.shape}
        data = base64.b64encode(value.tobytes()).decode()
        return {"array": data, "dtype": value.dtype.str, "shape": value.shape}
    if attrs.has(type(value)):
        fields = [field.name for field in attrs.fields(type(value)) if field.init]
        encoded = {name: _encode(getattr(value, name)) for name in fields}
        return {"class": type(value).__name__, "fields": encoded}
    return value


def _decode(value: Any) -> Any:
    match value:
        case list():
            return tuple(_decode(item) for item in value)
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**{key: _decode(item) for key, item in fields.items()})
        case {"array": data, "dtype": dtype, "shape": shape}:
            return np.frombuffer(base64.b64decode(data), to_dtype(str(dtype))).reshape(shape)
        case {"strings": items, "shape": shape}:
            array = np.array([base64.b64decode(item) for item in items], object).reshape(shape)
            array.flags.writeable = False
            return array
        case {"dtype": dtype}:
            return to_dtype(str(dtype))
    return value
