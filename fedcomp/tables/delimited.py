"""Reads delimited text. pandas takes the values; `csv` checks each row's length, which it won't."""

from __future__ import annotations

import codecs
import collections
import csv
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcomp.core.errors import FormatError
from fedcomp.tables.layout import SAMPLE_ROWS, Layout, Record, find_layout
from fedcomp.tables.spelling import MISSING, is_number
from fedcomp.tables.table import Cells, Column, Table

# A tie goes to the first: commas also turn up in numbers and in prose.
_SEPARATORS = "\t;|,"
_MISSING_SPELLINGS = sorted({*MISSING, *map(str.upper, MISSING), "NaN"})
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_delimited(path: Path, names: Sequence[str], decimal: str | None) -> Table:
    for encoding in _encodings(path):
        try:
            return _read(path, encoding, names, decimal)
        except UnicodeError:
            continue
    raise _not_text(path)


def _not_text(path: Path) -> FormatError:
    return FormatError(
        f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, xlsx or Parquet."
    )


def _encodings(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = file.read(1024)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return [encoding]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return ["utf-8", "cp1252"]


def _separator(lines: list[str], names: Sequence[str]) -> str:
    filled = [line.strip() for line in lines if line.strip()]
    is_one_column = len(names) == 1 or (not names and filled and "," not in filled[0])
    if is_one_column and all(re.fullmatch(r"[-+]?\d+,\d+|[^,;\t|]*", line) for line in filled):
        return ";" if any(re.match(r"[-+]?\d+,", line) for line in filled) else ","

    def agreeing_rows(separator: str) -> int:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        lengths = collections.Counter(len(row) for row in rows if len(row) > 1)
        # A true separator also splits a row of names, which decimal commas do not.
        has_names = any(len(row) > 1 and all(map(_is_name, row)) for row in rows[:30])
        return max(lengths.values(), default=0) + has_names + lengths[len(names)]

    best = max(_SEPARATORS, key=agreeing_rows)
    return best if agreeing_rows(best) else ","


def _is_name(cell: str) -> bool:
    return not any(map(is_number, re.split(r"[\t;|]", cell)))


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[Record]:
    def checked() -> Iterator[str]:
        for text in lines:
            if "\0" in text:  # pandas would silently end the cell there.
                raise _not_text(path)
            yield text

    reader = csv.reader(checked(), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise FormatError(
            f"{path}, line {line}: a quotation mark is not closed, or a cell is too long."
        ) from None


def _read(path: Path, encoding: str, names: Sequence[str], decimal: str | None) -> Table:
    with path.open(encoding=encoding) as file:
        head = list(itertools.islice(file, SAMPLE_ROWS))
        separator = _separator(head, names)
        records = _records(path, itertools.chain(head, file), separator)
        layout = find_layout(records, names, str(path), "line")
    mark = decimal or (min(layout.marks) if len(layout.marks) == 1 else None)
    # With no proof either way, 1.234 is a fraction only among commas. 1,234 is unclear.
    quick_mark = mark or ("." if separator == "," and not layout.marks else None)
    parse = functools.partial(_parse, path, encoding, separator, layout)
    frame = parse(list(layout.names), decimal=quick_mark or ".", na_values=_MISSING_SPELLINGS)
    kinds = "iuf" if quick_mark else "iu"
    numbers = {i: frame[i].to_numpy() for i in layout.names if frame[i].dtype.kind in kinds}
    others = [index for index in layout.names if index not in numbers]
    texts = parse(others, dtype=str, na_filter=False) if others else pd.DataFrame()
    cells = {index: Cells.of(texts[index]) for index in others}

    def read_cells(index: int) -> Cells:
        return cells.get(index) or Cells.of(parse([index], dtype=str, na_filter=False)[index])

    columns = [
        Column(name, numbers.get(index), functools.partial(read_cells, index))
        for index, name in layout.names.items()
    ]
    return Table(str(path), columns, layout.lines, mark)


class _Padded:
    """Starts a stream with a full row, as pandas takes the table's width from the first."""

    def __init__(self, first: str, file: Any) -> None:
        self._first, self._file = first, file

    def read(self, size: int = -1) -> str:
        first, self._first = self._first, ""
        return first or self._file.read(size)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain([self.read()], self._file)


def _parse(
    path: Path, encoding: str, separator: str, layout: Layout, columns: list[int], **options: Any
) -> pd.DataFrame:
    if not len(layout.lines):
        return pd.DataFrame({index: np.empty(0) for index in columns})
    with path.open(encoding=encoding) as file, warnings.catch_warnings():
        # A column of mixed types is read again as text.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        for _ in range(layout.first_line - 1):
            file.readline()
        stream: Any = _Padded(separator.join("0" * layout.width) + "\n", file)
        try:
            frame: pd.DataFrame = pd.read_csv(
                stream,
                sep=separator,
                header=None,
                usecols=columns,
                skiprows=lambda index: 0 < index <= len(layout.kept) and not layout.kept[index - 1],
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                # The default can be a bit off, which would move a value across a threshold.
                float_precision="round_trip",
                **options,
            ).iloc[1:]
        except ValueError:
            frame = pd.DataFrame()
    if len(frame) != len(layout.lines):
        raise FormatError(f"{path} changed while it was read, or its quotation marks are damaged.")
    return frame
