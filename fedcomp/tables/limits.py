"""How large a table may be. Each reader checks these before it holds the table in memory."""

from __future__ import annotations

import attrs

from fedcomp.core.errors import FormatError


@attrs.frozen
class Size:
    rows: int
    cells: int
    text_bytes: int
    unpacked_bytes: int


WHOLE = Size(10_000_000, 2**28, 2**32, 2**30)
# A table that columns are derived from is read in parts, and never held.
IN_PARTS = Size(10**9, 2**36, 2**38, 2**38)
PART_ROWS, PART_CELLS = 2**20, 2**23

MAX_COLUMNS = 5000
MAX_LINE_BYTES = 2**22
# Excel's own limit.
MAX_SHEET_ROWS = 2**20
# A sheet is held as a full rectangle, from A1 to its last value, at 32 bytes a cell.
MAX_SHEET_CELLS = 2**24


def require_at_most(origin: object, count: int, most: int, what: str) -> None:
    if count > most:
        raise FormatError(f"{origin} has more than the {most:,} {what} that can be read.")


def require_shape(origin: object, rows: int, columns: int, most: Size = WHOLE) -> None:
    require_at_most(origin, columns, MAX_COLUMNS, "columns")
    require_at_most(origin, rows, most.rows, "rows")
    require_at_most(origin, rows * columns, most.cells, "cells")
