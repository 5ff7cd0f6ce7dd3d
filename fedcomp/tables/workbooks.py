"""Reads xlsx, xls and ods workbooks."""

from __future__ import annotations

import datetime
import functools
from pathlib import Path
from typing import Any

import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.extras import require_extra
from fedcomp.core.formatting import counted
from fedcomp.core.sources import Notice
from fedcomp.tables import limits
from fedcomp.tables.layout import SAMPLE_ROWS, Layout
from fedcomp.tables.schema import Schema
from fedcomp.tables.series import from_values
from fedcomp.tables.sheet_scans import Scan, scan
from fedcomp.tables.spelling import is_number, tidy
from fedcomp.tables.table import Column, Table, marks_among

_Rows = list[list[Any]]


def read_workbook(path: Path, kind: str, pinned: str | None, schema: Schema) -> Table:
    """`pinned` is the operator's choice of sheet. A schema can choose only a visible one."""
    require_extra("files", "python_calamine", "Reading a workbook")
    import python_calamine as calamine

    if pinned and schema.sheet not in (None, pinned):
        raise FormatError(f"{path} is given with the sheet {pinned!r}, but the schema has another.")
    wanted = pinned or schema.sheet
    try:
        scans = scan(path, kind)  # First, as it holds the sheets to the limits.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
            visible = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
            offered = [s.name for s in sheets] if pinned else visible
            if wanted and wanted not in offered:
                raise _choose_one(path, visible)
            names = [wanted] if wanted else visible
            for name in names:
                scans[name].require_size(path)
            loaded = {name: book.get_sheet_by_name(name) for name in names}
            starts = {name: sheet.to_python(nrows=50) for name, sheet in loaded.items()}
            name, notices = _choose_sheet(path, starts)
            rows = loaded[name].to_python(skip_empty_area=False)
            merged = scans[name].merged or loaded[name].merged_cell_ranges or []
    except calamine.CalamineError:
        raise FormatError(
            f"{path} is not an {kind} workbook, is damaged, or has a password."
        ) from None
    if hidden := [repr(s.name) for s in sheets if s.name not in (*visible, name)]:
        notices.append(Notice(f"{path}: hidden sheets are not read: {', '.join(hidden)}."))
    notices += _restore(path, rows, scans[name]) + _fill_merged(path, rows, merged)
    head = [(line, _shown(row)) for line, row in enumerate(rows[:SAMPLE_ROWS], 1)]
    layout = Layout(head, schema, str(path), "row", limits.WHOLE)
    below = range(layout.first_line, len(rows) + 1)
    lines = [line for line in below if layout.fit(line, _shown(rows[line - 1]))]
    marks = marks_among(cell for line in lines[:200] for cell in rows[line - 1])
    mark = schema.decimal or (marks.pop() if len(marks) == 1 else None)

    @functools.cache
    def read(index: int) -> Any:
        return from_values([_value(rows[line - 1][index]) for line in lines])

    columns = [Column(name, functools.partial(read, i), mark) for i, name in layout.names.items()]
    return layout.finish(Table(str(path), columns, np.array(lines, np.int64), mark, "row", notices))


def _shown(row: list[Any]) -> list[str]:
    """Every number is saved as a float, and a column may be named 2021."""
    cells = (int(c) if type(c) is float and c.is_integer() else c and _value(c) for c in row)
    return [str(cell).replace("\n", " ") for cell in cells]


def _value(cell: Any) -> Any:
    """Calamine drops the time at midnight. Schemas list such a cell as 2020-01-01 00:00:00."""
    if type(cell) is datetime.date:
        return datetime.datetime.combine(cell, datetime.time())
    return None if cell == "" else cell


def _choose_one(path: Path, names: list[str]) -> FormatError:
    return FormatError(
        f"{path} has the sheets {', '.join(map(repr, names))}. Choose one, as in "
        f"'{path}#{names[0] if names else 'NAME'}', or with `sheet` in a schema."
    )


def _choose_sheet(path: Path, starts: dict[str, _Rows]) -> tuple[str, list[Notice]]:
    def has_numbers(rows: _Rows) -> bool:
        return sum(any(is_number(tidy(str(cell))) for cell in row) for row in rows) > 1

    def is_table(rows: _Rows) -> bool:
        return sum(sum(cell != "" for cell in row) > 1 for row in rows) > 5

    filled = [name for name, rows in starts.items() if rows]
    if not filled:
        raise FormatError(f"{path} is empty.")
    # A sheet with no rows of numbers, beside one that has them, holds notes.
    likely = [name for name in filled if has_numbers(starts[name])] or filled
    if len(likely) > 1:
        raise _choose_one(path, filled)
    notices = [Notice(f"{path}: the sheet {likely[0]!r} is read.")]
    for name in filled:
        if name != likely[0]:
            text = f"{path}: the sheet {name!r} has no numbers, and is taken for notes. "
            text += f"To settle that, write '{path}#{likely[0]}', or give `sheet` in a schema."
            notices.append(Notice(text, is_warning=is_table(starts[name])))
    return likely[0], notices


def _restore(path: Path, rows: _Rows, found: Scan) -> list[Notice]:
    """Calamine gives an error or an uncalculated formula as an empty cell, or as 0."""
    if found.uncalculated is not None:
        raise FormatError(
            f"{path}, row {found.uncalculated + 1}: a formula has no saved value, as the formulas "
            "were never calculated. Recalculate and save the file in a spreadsheet program."
        )
    height = max([len(rows), *(row + 1 for row, _ in found.errors)])
    width = max([*map(len, rows[:1]), *(column + 1 for _, column in found.errors)])
    rows += [[] for _ in range(height - len(rows))]
    for cells in rows:
        cells += [""] * (width - len(cells))
    for (row, column), text in found.errors.items():
        rows[row][column] = text
    text = f"{path}: {counted(found.hidden_rows, 'hidden or filtered row')} read like the others."
    return [Notice(text)] if found.hidden_rows else []


def _fill_merged(path: Path, rows: _Rows, merged: list[Any]) -> list[Notice]:
    """A cell that is merged down a column belongs to each of the rows beside it."""
    filled = 0
    for (top, left), (bottom, _) in merged:
        if top < len(rows) and left < len(rows[top]):
            # A row with nothing of its own only makes the one above it taller.
            beside = [row for row in rows[top + 1 : bottom + 1] if any(c != "" for c in row)]
            for row in beside:
                row[left] = rows[top][left]
            filled += bool(beside)
    text = f"{path}: the value of {counted(filled, 'merged cell')} is given to each row it spans."
    return [Notice(text)] if filled else []
