"""Files of arrays: written atomically, and read without pickles or trust in their headers."""

from __future__ import annotations

import contextlib
import fcntl
import io
import json
import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

import fedcomp as fc
from fedcomp.core import files as core_files
from fedcomp.core.errors import MissingFileError
from fedcomp.learning.arrays import Array, Arrays

PathLike: TypeAlias = str | os.PathLike[str]

MANIFEST = "fedcomp.json"
VERSION = 1
# NumPy's own limit is too small for a record that names every weight of a large model.
MAX_HEADER_BYTES = 2**19
_ENTRY = b"PK\x01\x02"
_DAMAGE = (
    EOFError,
    NotImplementedError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def replacing(path: Path, mode: int | None = None) -> contextlib.AbstractContextManager[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return core_files.replacing(path, mode)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Waits until no other process or thread is in this block for the same file.

    Without `wait`, it raises BlockingIOError instead.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def write_archive(
    path: Path,
    form: str,
    fields: Mapping[str, Any],
    arrays: Mapping[str, Array],
    mode: int | None = None,
) -> None:
    """Writes an .npz with a manifest. np.savez would take an array named "file" for its own."""
    manifest = json.dumps(
        {"format": form, "version": VERSION, "arrays": list(arrays), **fields}, allow_nan=False
    )
    with replacing(path, mode) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, manifest)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(
    path: Path, form: str, *, plain_too: bool = False
) -> tuple[dict[str, Any], Arrays]:
    """Returns the manifest and the arrays. With `plain_too`, any .npz will do."""
    with reading(path) as file, zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        manifest = json.loads(archive.read(MANIFEST)) if MANIFEST in names else None
        if manifest is not None or not plain_too:
            check_manifest(path, manifest, form)
        arrays = {
            name.removesuffix(".npy"): _parse_array(path, archive.read(name))
            for name in names
            if name != MANIFEST
        }
        if len(arrays) + (MANIFEST in names) != len(names):
            raise ValueError("two arrays have one name")
        # A zip file's checksums cover its members, but not the list of them. There, a damaged
        # length makes one entry swallow those that follow.
        if any(_ENTRY in member.comment + member.extra for member in archive.infolist()):
            raise ValueError("an array is missing")
        if manifest is not None and list(arrays) != manifest.get("arrays"):
            raise ValueError("an array is missing")
    return manifest or {}, arrays


def read_array(path: Path) -> Array:
    with reading(path) as file:
        return _parse_array(path, file.read())


def check_manifest(path: Path, manifest: Any, form: str) -> None:
    found = manifest.get("format") if isinstance(manifest, dict) else None
    if found != form:
        instead = f", but a {found!r}" if found else ""
        raise fc.FormatError(f"{path} is not a {form}{instead}.")
    if manifest.get("version") != VERSION:
        raise fc.FormatError(
            f"{path} has format version {manifest.get('version')!r}, and this fedcomp reads "
            f"version {VERSION}. Upgrade fedcomp."
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    with path.open("rb") as file:
        try:
            yield file
        except fc.FedcompError:
            raise
        except (*_DAMAGE, OSError) as error:  # A damaged offset makes `seek` raise OSError.
            raise fc.FormatError(
                f"{path} is damaged, or is not what its ending says ({type(error).__name__}). "
                "Restore it from a copy."
            ) from None


def _parse_array(path: Path, data: bytes) -> Array:
    """np.load would allocate whatever the header claims before it looked at the data."""
    stream, npy = io.BytesIO(data), np.lib.format
    version = npy.read_magic(stream)  # type: ignore[no-untyped-call]
    read_header: Any = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream, max_header_size=MAX_HEADER_BYTES)
    if dtype.hasobject:
        raise fc.FormatError(
            f"{path} holds pickled objects, which could run code, so it is not read. "
            "Save the weights with fedcomp.learning.save_model or np.savez(path, **weights)."
        )
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError("the data is not as long as the header says")
    load: Any = np.load
    array: Array = load(io.BytesIO(data), allow_pickle=False, max_header_size=MAX_HEADER_BYTES)
    return array
