"""Tables from DataFrames, workbooks, Parquet and text."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedcomp.core.errors import FormatError, MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.tables.delimited import read_delimited
from fedcomp.tables.layout import find_layout
from fedcomp.tables.spelling import proven_mark, tidy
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
    require_extra("files", "openpyxl", "Reading xlsx")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # They are about styles and other things left unread.
            sheets = pd.read_excel(
                file, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
    except Exception:  # A damaged workbook raises whatever its zip or XML reader does.
        raise FormatError(f"{path} is not an xlsx workbook, or is damaged.") from None
    filled = [name for name, frame in sheets.items() if not frame.empty]
    if not filled:
        raise FormatError(f"{path} is empty.")
    if sheet not in filled and (sheet is not None or len(filled) > 1):
        raise FormatError(
            f"{path} has the sheets {', '.join(map(repr, filled))}. "
            f"Choose one, as in '{path}#{filled[0]}'."
        )
    frame = sheets[sheet or filled[0]]
    rows = ([str(cell) for cell in row] for row in frame.itertuples(index=False))
    layout = find_layout(enumerate(rows, 1), names, str(path), "row")
    body = frame.iloc[layout.skipped :][layout.kept].iloc[:, list(layout.names)]
    table = from_frame(body.set_axis(list(layout.names.values()), axis=1), str(path), (), decimal)
    return Table(str(path), table.columns, layout.lines, table.mark, "row")
