"""Turns the typed values of any source into a Polars series, of one of the types that we read.

Those are text, whole numbers, float64, dates, times and durations in microseconds, an Enum for
declared categories, and a struct for a column that mixes numbers with text.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from fedcomp.core.values import Array
from fedcomp.tables.spelling import is_number, level_of, level_order

_MIXED = {"text": pl.String, "is_typed": pl.Boolean}


def from_values(values: Sequence[Any]) -> pl.Series:
    """Takes Python's values, with None for a missing one."""
    types = set(map(type, values)) - {type(None)}
    if types - {str, int, float, datetime.date}:
        values = list(map(_plain, values))
        types = set(map(type, values)) - {type(None)}
    if types == {int, float} and not any(abs(value or 0) > 2**53 for value in values):
        return pl.Series(values, dtype=pl.Float64).fill_nan(None)
    if len(types) < 2:
        with contextlib.suppress(OverflowError, TypeError, UnicodeError):
            return from_polars(pl.Series(values))
    texts = [level_of(v) if type(v) is float else _text(v) for v in values]
    is_typed = [type(value) in (int, float) for value in values]
    return pl.DataFrame([texts, is_typed], _MIXED, orient="col").to_struct()


def _text(value: Any) -> str | None:
    return None if value is None else str(value).encode(errors="replace").decode()


def _plain(item: Any) -> Any:
    match item:
        case None | str():
            return item and str(item)
        case bool() | np.bool_():
            return str(item)
        case int() | np.integer():
            return int(item)
        case decimal.Decimal() if item.is_finite() and item == item.to_integral_value():
            return int(item)  # A code can have more digits than a float holds.
        case float() | np.floating() | decimal.Decimal():
            return None if np.isnan(number := float(str(item))) else number
        case datetime.datetime():
            # A time zone is dropped: a study counts days by the clock on the ward's wall.
            return datetime.datetime.combine(item.date(), item.time())
        case datetime.time():
            return datetime.datetime.combine(datetime.date.min, item, None) - datetime.datetime.min
        case datetime.timedelta():
            return datetime.timedelta(item.days, item.seconds, item.microseconds)
        case datetime.date():
            return item
    return bytes(item).decode(errors="replace") if isinstance(item, bytes) else str(item)


def from_polars(series: pl.Series) -> pl.Series:
    kind = series.dtype
    if kind == pl.Float32:
        return pl.Series(_as_written(series.to_numpy()), nan_to_null=True)
    if kind.is_float() or kind == pl.Null:
        return series.cast(pl.Float64).fill_nan(None)
    if kind == pl.Datetime:
        return series.dt.replace_time_zone(None).dt.cast_time_unit("us")
    if kind in (pl.Duration, pl.Time):
        return series.cast(pl.Duration("us"))
    if kind == pl.Boolean:
        return series.cast(pl.String).str.to_titlecase()
    if kind.is_decimal():
        numbers = series.cast(pl.String).cast(pl.Float64)  # A direct cast can be a bit off.
        if not (numbers.abs() > 2**53).any():
            return numbers
    if kind.is_integer() or kind in (pl.String, pl.Date):
        return series
    return from_values(series.to_list())


def from_codes(codes: Array, categories: Sequence[Any], is_ordered: bool) -> pl.Series:
    """A code of -1 is missing."""
    plain = list(map(_plain, categories))
    levels = [level_of(item if type(item) is float else str(item)) for item in plain]
    series = pl.Series([*levels, None], dtype=pl.String).gather(codes)
    # Unordered categories come in any order: in Parquet, often that of the rows.
    if not is_ordered and not any(map(is_number, levels)):
        return series
    order = levels if is_ordered else sorted(levels, key=level_order)
    return series.cast(pl.Enum(list(dict.fromkeys(order))))


def from_pandas(series: Any) -> pl.Series:
    series = series.sparse.to_dense() if series.dtype.name.startswith("Sparse") else series
    kind = getattr(series.dtype, "numpy_dtype", series.dtype)
    if series.dtype.name == "category":
        return from_codes(series.cat.codes.to_numpy(), series.cat.categories, series.cat.ordered)
    if kind.kind in "iuf":
        found = pl.Series(series.to_numpy(kind, na_value=np.nan if kind.kind == "f" else 0))
        return from_polars(found.set(pl.Series(series.isna().to_numpy()), None))
    if isinstance(series.dtype, np.dtype) and kind.kind in "mM":
        return pl.Series(series.to_numpy().astype(f"{kind.kind}8[us]"))
    return from_values(series.astype(object).where(series.notna(), None).tolist())


def _as_written(values: Array) -> Array:
    """Widens float32 to the decimals that it stands for, or 0.1 would count as over 0.1."""
    wide = values.astype(np.float64)
    is_plain = np.isfinite(wide) & (wide != 0)
    sizes = np.floor(np.log10(np.abs(np.where(is_plain, wide, 1))))
    for digits in (6, 7):
        places = digits - 1 - sizes
        up, down = 10 ** np.maximum(places, 0), 10 ** np.maximum(-places, 0)
        rounded = np.rint(wide * up / down) * down / up
        if np.array_equal(rounded.astype(np.float32), values, equal_nan=True):
            return np.asarray(rounded)
    return wide
