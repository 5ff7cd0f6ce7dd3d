"""Reads Parquet through pyarrow, as Polars' own reader loses the order of a category's levels."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError, MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.tables import limits
from fedcomp.tables.frames import typed_table
from fedcomp.tables.schema import Schema
from fedcomp.tables.series import from_codes, from_pandas, from_polars
from fedcomp.tables.table import Table


def read_parquet(path: Path, schema: Schema, only: Callable[[str], bool] | None) -> Iterator[Table]:
    require_extra("files", "pyarrow", "Reading Parquet")
    try:
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError:
        # pyarrow 26 and later install beside NumPy 1.26, and then refuse to import.
        raise MissingExtraError(
            'The installed pyarrow does not work with this NumPy. Run: pip install "pyarrow<26"'
        ) from None
    with _undamaged(path):
        about, most = parquet.read_metadata(path), limits.WHOLE if only is None else limits.IN_PARTS
        limits.require_shape(path, about.num_rows, about.num_columns, most)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        limits.require_at_most(path, size, most.text_bytes, "unpacked bytes")
        # Columns are unpacked when they are first used, and by then the file may have changed.
        with arrow.OSFile(str(path)) as opened:
            data = path if only else opened.read_buffer()
        # In nanoseconds, the year 9999 would wrap round to 1816.
        file = parquet.ParquetFile(data, coerce_int96_timestamp_unit="us", pre_buffer=False)
        fields, indexes = file.schema_arrow, file.schema_arrow.pandas_metadata or {}
        # pandas saves an index with no name as a column, and one that counts up as a note.
        notes = (note for note in indexes.get("index_columns", ()) if isinstance(note, dict))
        counters = {n["name"]: n for n in notes if n["name"] not in (None, *fields.names)}
        names = [*counters, *(n for n in fields.names if not n.startswith("__index_level_"))]
        described = indexes.get("columns", ())
        own_types = {
            c["name"] for c in described if c["numpy_type"].startswith(("period", "interval"))
        }
        texts = [field.name for field in fields if "string" in str(field.type)]
        head = next(file.iter_batches(200, columns=texts), None) if texts else None
        sample = [cell for column in head or () for cell in column.to_pylist()]

        def read(batch: Any, rows: range, index: int) -> pl.Series:
            if note := counters.get(name := names[index]):
                return pl.Series(note["start"] + note["step"] * np.arange(rows.start, rows.stop))
            with _undamaged(path):
                if name in own_types:  # Without pandas, January 2020 would be the number 600.
                    frame = importlib.import_module("pandas").read_parquet(path, columns=[name])
                    return from_pandas(frame.reset_index()[name][rows.start : rows.stop])
                return _series((file.read([name]) if batch is None else batch)[name])

        rows, used = range(0), [name for name in fields.names if only and only(name)]
        is_long = used and about.num_rows
        for batch in file.iter_batches(limits.PART_ROWS, columns=used) if is_long else [None]:
            rows = range(rows.stop, about.num_rows if batch is None else rows.stop + len(batch))
            reading = functools.partial(read, batch, rows)
            yield typed_table(str(path), names, rows, reading, sample, schema)


def _series(column: Any) -> pl.Series:
    if not hasattr(column.type, "ordered"):
        return from_polars(pl.Series(column))
    column = column.combine_chunks() if hasattr(column, "chunks") else column
    codes = pl.Series(column.indices).cast(pl.Int32).fill_null(-1).to_numpy()
    return from_codes(codes, column.dictionary.to_pylist(), column.type.ordered)


@contextlib.contextmanager
def _undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (ValueError, OSError, KeyError, NotImplementedError):
        raise FormatError(f"{path} is a damaged Parquet file.") from None
