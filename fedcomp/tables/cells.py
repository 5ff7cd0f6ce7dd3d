"""A column's distinct values, and what spelling.py's rules make of many of them at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np
import polars as pl

from fedcomp.core.values import Array
from fedcomp.tables import spelling

# A call of Polars costs as much as this many values in Python, which counts in a wide table.
_FEW = 50


@attrs.frozen(eq=False, repr=False)
class Cells:
    """Row `i` holds `texts[codes[i]]`, so that each distinct value is interpreted once.

    `is_typed` marks the values that were stored as numbers, to which no decimal mark applies.
    """

    codes: Array
    texts: pl.Series
    is_typed: Array

    @classmethod
    def of(cls, series: pl.Series) -> Cells:
        codes, values = factorised(series)
        is_typed = np.full(len(values), values.dtype.is_numeric())
        if values.dtype == pl.Struct:
            values, is_typed = values.struct["text"], values.struct["is_typed"].to_numpy()
        elif values.dtype == pl.Datetime:
            values = values.dt.to_string("%Y-%m-%d %H:%M:%S%.f")
        elif values.dtype.is_float():
            is_whole = (values == values.round()) & (values.abs() < 1e16)
            whole = values.cast(pl.Int64, strict=False).cast(pl.String)
            values = _change(whole, ~is_whole.fill_null(True), values, spelling.level_of)
        return cls(codes, values.cast(pl.String).fill_null(""), is_typed)

    def at(self, rows: Sequence[int]) -> list[str]:
        return self.texts.gather(self.codes[rows]).to_list()

    def spread(self, count: int) -> pl.Series:
        """About so many of the texts, from all over."""
        return self.texts if len(self.texts) <= count else self.texts[:: len(self.texts) // count]

    def levels(self, mark: str | None) -> pl.Series:
        """`level_of` each value. Most need no change, and a million ids must be quick."""
        rest = pl.Series(~self.is_typed)
        if len(rest) > _FEW:
            as_it_is = r"^([!-~]*[A-DF-Za-df-z_][!-~]*|-?[1-9][0-9]*|0[0-9]{2,})$"
            rest &= ~self.texts.str.contains(as_it_is) | self.texts.str.contains(
                "(?i)^(true|false)$"
            )
        return _change(self.texts, rest, self.texts, lambda text: spelling.level_of(text, mark))


def factorised(series: pl.Series) -> tuple[Array, pl.Series]:
    """Each row's place among the distinct values. They come in no certain order."""
    # A hash table of millions of ids would take several times the memory of any of these.
    if (count := series.hash().n_unique()) == len(series):
        return np.arange(count, dtype=np.int32), series
    if count < 2**12 and series.dtype in (pl.String, pl.Int64):
        values = series.unique().sort()
        return values.search_sorted(series).to_numpy().view(np.int32), values
    codes = series.rank("dense").fill_null(0).to_numpy().view(np.int32) - (not series.has_nulls())
    some_row = np.empty(codes.max() + 1, np.uint32)
    some_row[codes] = np.arange(len(codes), dtype=np.uint32)
    return codes, series.gather(some_row)


def _change(
    texts: pl.Series, marked: pl.Series, sources: pl.Series, spell: Callable[[str], str]
) -> pl.Series:
    if not len(places := np.flatnonzero(marked.to_numpy())):
        return texts
    return texts.clone().scatter(places, list(map(spell, sources.gather(places).to_list())))


def tidied(texts: pl.Series) -> pl.Series:
    if len(texts) <= _FEW:
        return pl.Series(list(map(spelling.tidy, texts.to_list())), dtype=pl.String)
    return _change(texts, texts.str.contains(r"[^ -~]|^ | $|  "), texts, spelling.tidy)


def are_among(texts: pl.Series, codes: frozenset[str] | set[str]) -> Array:
    """In any case."""
    lower = {code.lower() for code in codes}
    if len(texts) <= _FEW or not codes:
        return np.array([text.lower() in lower for text in texts.to_list()], np.bool_)
    return texts.str.contains(f"(?i)^(?:{'|'.join(map(pl.escape_regex, lower))})$").to_numpy()


def to_numbers(texts: pl.Series, mark: str) -> Array:
    """`to_number` of each tidy text, or NaN."""
    if len(texts) <= _FEW:
        return np.array([spelling.to_number(text, mark) for text in texts.to_list()], np.float64)
    numbers, numerals = np.full(len(texts), np.nan), spelling.NUMERALS
    places = np.flatnonzero(~texts.str.contains("[A-DF-Za-df-z]").to_numpy())
    texts = texts.gather(places).str.replace_many(list(numerals), list(numerals.values()))
    digits = texts.str.replace_all(f"[^0-9eE+{mark}-]", "").str.replace(",", ".", literal=True)
    fits = texts.str.contains(f"^{spelling.NUMBER_PATTERNS[mark]}$").to_numpy()
    numbers[places[fits]] = digits.cast(pl.Float64, strict=False).to_numpy()[fits]
    return numbers


def plain_numbers(texts: pl.Series, mark: str | None) -> Array | None:
    """Reads a column of nothing but missing cells and numbers with `mark` and no other."""
    if len(texts) > 1000 and plain_numbers(texts[:100], mark) is None:
        return None
    if mark != "." and texts.str.contains(r"[0-9]\.|\.[0-9]").any():
        return None
    if mark == ",":
        texts = texts.str.replace(",", ".", literal=True)
    numbers = texts.cast(pl.Float64, strict=False)
    if numbers.null_count() > texts.null_count():
        texts = texts.str.strip_chars(" ")
        numbers = texts.cast(pl.Float64, strict=False)
        if not are_among(texts.filter(numbers.is_null()).drop_nulls(), spelling.MISSING).all():
            return None
    return numbers.to_numpy()
