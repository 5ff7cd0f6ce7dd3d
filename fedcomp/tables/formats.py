"""Tells a file's format by its first bytes, and hands it to that format's reader."""

from __future__ import annotations

import bz2
import functools
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcomp.core.errors import FormatError
from fedcomp.tables import limits
from fedcomp.tables.delimited import read_delimited
from fedcomp.tables.parquet import read_parquet
from fedcomp.tables.schema import Schema
from fedcomp.tables.statistical import package_of, read_statistical
from fedcomp.tables.table import Table
from fedcomp.tables.workbooks import read_workbook

_COMPRESSED: Mapping[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_file(
    path: Path, sheet: str | None, schema: Schema, only: Callable[[str], bool] | None = None
) -> Iterator[Table]:
    """Yields the whole table, or with `only`, parts in which just those columns will be read.

    `sheet` is the operator's choice, as in FILE#SHEET.
    """
    with path.open("rb") as file:
        start = file.read(512)
    most = limits.WHOLE if only is None else limits.IN_PARTS
    packed = attrs.evolve(most, text_bytes=most.unpacked_bytes)
    unpack = next(
        (opener for magic, opener in _COMPRESSED.items() if start.startswith(magic)), None
    )
    try:
        members = _members(path) if start.startswith(_ZIP) else {}
        if kind := _workbook_kind(start, list(members)):
            size = sum(members.values())
            limits.require_at_most(path, size, limits.WHOLE.unpacked_bytes, "unpacked bytes")
            yield read_workbook(path, kind, sheet, schema)
        elif sheet is not None:
            raise FormatError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
        elif start.startswith(_ZIP):
            yield from _read_zipped(path, list(members), schema, packed)
        elif unpack:
            yield from read_delimited(functools.partial(unpack, path), str(path), schema, packed)
        elif start.startswith(b"PAR1"):
            yield from read_parquet(path, schema, only)
        elif package := package_of(start):
            yield read_statistical(path, package, schema, only)
        else:
            yield from read_delimited(lambda: path.open("rb"), str(path), schema, most)
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError) as e:
        if getattr(e, "errno", None) or not (unpack or start.startswith((_ZIP, _OLD_OFFICE))):
            raise
        raise FormatError(
            f"{path} is not an xlsx workbook or a compressed file that can be unpacked. It is "
            "damaged, or has a password."
        ) from None


def _members(path: Path) -> dict[str, int]:
    """With their sizes. `zipfile` stops at a declared size, so a false one gains nothing."""
    with zipfile.ZipFile(path) as archive:
        return {item.filename: item.file_size for item in archive.infolist() if not item.is_dir()}


def _workbook_kind(start: bytes, members: list[str]) -> str | None:
    if start.startswith(_OLD_OFFICE):
        return "xls"
    return "xlsx" if "xl/workbook.xml" in members else "ods" if "content.xml" in members else None


def _read_zipped(
    path: Path, members: list[str], schema: Schema, most: limits.Size
) -> Iterator[Table]:
    files = [name for name in members if not name.startswith(("__MACOSX/", "."))]
    if len(files) != 1:
        raise FormatError(
            f"{path} is not an xlsx or ods workbook, nor an archive of a single text file."
        )
    with zipfile.ZipFile(path) as archive:
        yield from read_delimited(lambda: archive.open(files[0]), str(path), schema, most)
