"""Tables from DataFrames, workbooks, Parquet and text."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcomp.core.errors import FormatError, MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.tables.delimited import read_delimited
from fedcomp.tables.layout import find_layout
from fedcomp.tables.spelling import is_number, proven_mark, tidy
from fedcomp.tables.table import Table, column_of


def read_file(path: Path, sheet: str | None, names: Sequence[str], decimal: str | None) -> Table:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04":
        return _read_workbook(path, sheet, names, decimal)
    if sheet is not None:
        raise FormatError(f"{path} is not an xlsx workbook, so it has no sheet {sheet!r}.")
    if start == b"PAR1":
        return from_frame(_read_parquet(path), str(path), names, decimal)
    return read_delimited(path, names, decimal)


def from_frame(
    frame: pd.DataFrame, origin: str, names: Sequence[str], decimal: str | None
) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    own = [tidy(str(name)) for name in frame.columns]
    if len(names) == len(own) and own == [str(index) for index in range(len(own))]:
        own = list(names)
    columns = [column_of(name, frame.iloc[:, index]) for index, name in enumerate(own)]
    texts = [cell for cell in frame.head(200).to_numpy(object).flat if isinstance(cell, str)]
    marks = set(filter(None, map(proven_mark, texts)))
    mark = decimal or (marks.pop() if len(marks) == 1 else None)
    return Table(origin, columns, np.arange(1, len(frame) + 1), mark, "row")


def _read_parquet(path: Path) -> pd.DataFrame:
    require_extra("files", "pyarrow", "Reading Parquet")
    try:
        return pd.read_parquet(path, engine="pyarrow")
    except ImportError:
        # pyarrow 26 and later install beside NumPy 1.26, and then refuse to import.
        raise MissingExtraError(
            'The installed pyarrow does not work with this NumPy. Run: pip install "pyarrow<26"'
        ) from None
    except (ValueError, OSError, NotImplementedError):
        raise FormatError(f"{path} is a damaged Parquet file.") from None


def _read_workbook(
    path: Path, sheet: str | None, names: Sequence[str], decimal: str | None
) -> Table:
    sheets = _sheets(path, values=True)
    sheet = _choose_sheet(path, sheets, sheet)
    rows = sheets[sheet]
    if any(None in row for row in rows):
        # A program that writes formulas leaves their values out, and they would pass for missing.
        written = _sheets(path, values=False)[sheet]
        for number, (row, formulas) in enumerate(zip(rows, written, strict=True), 1):
            if any(v is None and f is not None for v, f in zip(row, formulas, strict=True)):
                raise FormatError(
                    f"{path}, row {number}: a formula has no saved value. Open and save the file "
                    "in a spreadsheet program, or save it as CSV."
                )
    texts = (["" if cell is None else str(cell) for cell in row] for row in rows)
    layout = find_layout(enumerate(texts, 1), names, str(path), "row")
    body = pd.DataFrame(rows, dtype=object).iloc[layout.skipped :][layout.kept]
    body = body.iloc[:, list(layout.names)].set_axis(list(layout.names.values()), axis=1)
    table = from_frame(body, str(path), (), decimal)
    return Table(str(path), table.columns, layout.lines, table.mark, "row")


def _sheets(path: Path, values: bool) -> dict[str, list[list[Any]]]:
    """Reads cells with pandas' engine itself, as pandas would make every error a missing cell."""
    require_extra("files", "openpyxl", "Reading xlsx")
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # They are about styles and other things left unread.
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=values).worksheets:
                sheet.reset_dimensions()  # Some programs save a wrong size.
                rows = [[_cell_value(cell) for cell in row] for row in sheet.iter_rows()]
                width = max(map(len, rows), default=0)
                sheets[sheet.title] = [row + [None] * (width - len(row)) for row in rows]
    except Exception:  # A damaged workbook raises whatever its zip or XML reader does.
        raise FormatError(f"{path} is not an xlsx workbook, or is damaged.") from None
    return sheets


def _cell_value(cell: Any) -> Any:
    """A formula whose saved value is the empty text does have a value."""
    return "" if cell.value is None and cell.data_type == "str" else cell.value


def _choose_sheet(path: Path, sheets: dict[str, list[list[Any]]], wanted: str | None) -> str:
    def has_numbers(rows: list[list[Any]]) -> bool:
        return sum(any(is_number(tidy(str(cell))) for cell in row) for row in rows[:50]) > 1

    filled = [name for name, rows in sheets.items() if any(map(any, rows))]
    if not filled:
        raise FormatError(f"{path} is empty.")
    # A sheet with no rows of numbers, beside one that has them, holds notes.
    likely = (
        [wanted] if wanted else [name for name in filled if has_numbers(sheets[name])] or filled
    )
    if len(likely) > 1 or likely[0] not in filled:
        raise FormatError(
            f"{path} has the sheets {', '.join(map(repr, filled))}. "
            f"Choose one, as in '{path}#{filled[0]}'."
        )
    return likely[0]
