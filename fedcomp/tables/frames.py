"""Tables from sources that declare their columns: DataFrames, Parquet and databases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError
from fedcomp.tables.limits import require_shape
from fedcomp.tables.schema import Schema
from fedcomp.tables.series import from_pandas
from fedcomp.tables.spelling import tidy
from fedcomp.tables.table import Column, Table, marks_among


def typed_table(
    origin: str,
    names: Sequence[Any],
    rows: range,
    read: Callable[[int], pl.Series],
    sample: Iterable[object],
    schema: Schema,
) -> Table:
    """`read` gives the column at an index. `sample` has the cells of the first rows."""
    if schema.rows is not None:
        raise FormatError(
            f"{origin} is not text or a workbook, so it has no lines for the schema's `rows`. "
            "Put `rows` under [sites.NAME], for the sites that need it."
        )
    names = [tidy(str(name)) for name in names]
    if names == [str(index) for index in range(len(schema.names))]:
        names = schema.names
    mark = schema.decimal or (marks.pop() if len(marks := marks_among(sample)) == 1 else None)
    read = functools.cache(read)
    columns = [Column(name, functools.partial(read, at), mark) for at, name in enumerate(names)]
    return Table(origin, columns, np.arange(rows.start, rows.stop) + 1, mark, "row", is_typed=True)


def from_frame(frame: Any, origin: str, schema: Schema) -> Table:
    require_shape(origin, *frame.shape)
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    sample = frame.head(200).to_numpy(object).flat
    return typed_table(
        origin,
        frame.columns,
        range(len(frame)),
        lambda index: from_pandas(frame.iloc[:, index]),
        sample,
        schema,
    )
