"""A table's columns as numbers or categories, under a schema."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.tables import dates
from fedcomp.tables.cells import are_among, factorised, tidied
from fedcomp.tables.documents import MAX_TEXT, suggestion
from fedcomp.tables.identifiers import Identifiers
from fedcomp.tables.links import Link
from fedcomp.tables.permitted import Permission, not_listed
from fedcomp.tables.rules import BELOW_LIMIT, CATEGORY, DATE, IGNORE, MAX_LEVELS, NUMBER
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import (
    LARGEST,
    MISSING,
    by_value,
    level_of,
    limit_of,
    loosely,
    name_key,
    proven_mark,
    to_number,
)
from fedcomp.tables.table import MICROSECONDS_A_DAY, Column, Table

EMPTY, TEXT = "empty", "text"
# A column with more distinct words is taken for free text or identifiers, and none is shared.
MAX_SHARED_LEVELS = 20

_TRUTHS = {"false": 0.0, "true": 1.0}
_BELOW_ADVICE = (
    "a value below a limit, such as <5. Say what it stands for with the column's `below_limit`: "
    '"half", "limit" or "zero". Counting it as missing would bias the result.'
)
_ABOVE_ADVICE = (
    'a value above a limit, such as >90. Give the column above_limit = "limit" to read it as the '
    "limit. Counting it as missing would bias the result."
)
_SHEET_ERROR = re.compile(r"#(DIV/0|NAME|NULL|NUM|REF|VALUE|WERT|BEZUG|ZAHL|SPILL|CALC)[!?]")
# What other encodings become when taken for Windows-1252: ZÃ¼rich for Zürich, ìóæ for муж.
_GARBLED = re.compile(
    r"[ÂÃÅ][¡-¿‚-›ƒˆŒœŠšŽžŸ˜™€]|Ä[¡-¿…‡™›]|â€|(?<![A-Za-z])[À-ÿ¡-¿]{3}|[a-z][³¹¿][a-z]"
)


@attrs.frozen(eq=False, repr=False, slots=False)
class Levels:
    """Row `i` is `names[codes[i]]`, or missing where its code is -1."""

    codes: Array
    texts: pl.Series

    @functools.cached_property
    def names(self) -> list[str]:
        """Millions of ids take far less memory as `texts`."""
        return self.texts.to_list()


class Reader:
    """Reads columns by the study's names for them. `schema` has the site's overrides in place.

    `join` works out a column that is derived from another table.
    """

    def __init__(
        self,
        table: Table,
        schema: Schema,
        permission: Permission | None = None,
        join: Callable[[Reader, Link], pl.Series] | None = None,
    ) -> None:
        self.table, self.schema, self._permission = table, schema, permission or Permission()
        self._linked = {
            link: Column(name, functools.partial(join, self, link))
            for name, link in schema.linked.items()
            if join
        }
        self._numbers: dict[str, Array] = {}
        self._levels: dict[str, Levels] = {}
        self._dates: dict[str, bool] = {}
        self._absent = set(map(name_key, schema.absent))
        # What has come up in the columns read so far.
        self.notices: dict[Notice, None] = {}

    def names(self) -> list[str]:
        """The columns' names, as the schema spells them."""
        renamed = {
            column: name
            for name, rule in self.schema.columns.items()
            for column in self.table.spelled_like(rule.source or name)
        }
        permitted = (c for c in self.table.columns if self._permission.covers(self.table, c.name))
        names = (renamed.get(column, column.name) for column in permitted)
        return [*(name for name in names if not self.schema.link(name)), *self.schema.linked]

    def take(self, rows: Array) -> Reader:
        return Reader(self.table.take(rows), self.schema, self._permission)

    def has(self, name: str) -> bool:
        source = self.schema.rule(name).source or name
        return self.schema.link(name) is not None or (
            self._permission.covers(self.table, source) and self.table.find(source) is not None
        )

    def is_absent(self, name: str) -> bool:
        return name_key(name) in self._absent

    def column(self, name: str) -> Column:
        if self.is_absent(name):
            return Column(name, lambda: pl.Series(dtype=pl.Float64).clear(len(self.table)))
        if (link := self.schema.link(name)) and link in self._linked:
            return self._linked[link]
        source = self.schema.rule(name).source or name
        if not self._permission.covers(self.table, source):
            raise not_listed(self._permission.prefix + source)
        if (column := self.table.find(source)) is None:
            hint = suggestion(source, self.names()) or f" It has: {', '.join(self.names()[:30])}."
            raise FormatError(f"{self.table.origin} has no column {source!r}.{hint}")
        if twins := [c.name for c in self.table.similar(source) if c is not column]:
            text = f"{self.table.origin} has {twins[0]!r} too. The column read is {column.name!r}."
            is_settled = self.schema.rule(name).source is not None or any(
                rule.source in twins for rule in self.schema.columns.values()
            )
            self.notices[Notice(text, column.name, is_warning=not is_settled)] = None
        self.notices |= dict.fromkeys(self.table.notices_of.get(column.name, ()))
        return column

    def _missing_codes(self, name: str) -> set[str]:
        everywhere = () if self.schema.link(name) else self.schema.missing
        return {code.lower() for code in (*everywhere, *self.schema.rule(name).missing)}

    def _split(self, name: str, column: Column) -> tuple[Array, Array]:
        """Returns each row's number, or NaN, and which rows hold a word instead."""
        codes = self._missing_codes(name)
        if column.numbers is not None:
            numbers, words = column.numbers, np.zeros(len(self.table), np.bool_)
        else:
            cells, distinct = column.cells, self.table.numbers_in(column)
            is_word = np.isnan(distinct) & ~are_among(tidied(cells.texts), MISSING | codes)
            numbers, words = distinct[cells.codes], is_word[cells.codes]
        readings = (to_number(code, proven_mark(code) or ".") for code in codes)
        if numeric_codes := [number for number in readings if number is not None]:
            numbers = np.where(np.isin(numbers, numeric_codes), np.nan, numbers)
        return numbers, words

    def numbers(self, name: str) -> Array:
        """Returns float64, with NaN for a missing cell. A date is days since 1970-01-01."""
        if name not in self._numbers:
            read = self._read_dates if self.is_date(name) else self._read_numbers
            self._numbers[name] = read(name)
        return self._numbers[name]

    def is_date(self, name: str) -> bool:
        """Whether the schema says so, or gives no type to a column that holds dates."""
        if (declared := self.schema.rule(name).type) is not None:
            return declared == DATE
        if name not in self._dates:
            column = self.column(name)
            is_date = column.dtype in (pl.Date, pl.Datetime)
            if not is_date and column.numbers is None and column.labels is None:
                texts = list(filter(None, self._date_texts(name, column.cells.spread(200))))
                is_date = 2 * sum(map(dates.looks_like_date, texts)) > len(texts)
            self._dates[name] = is_date
        return self._dates[name]

    def _date_texts(self, name: str, texts: pl.Series) -> pl.Series:
        texts = tidied(texts)
        absent = are_among(texts, MISSING | self._missing_codes(name))
        return texts.clone().scatter(np.flatnonzero(absent), "")

    def _read_dates(self, name: str) -> Array:
        column, form = self.column(name), self.schema.rule(name).format
        if column.dtype in (pl.Date, pl.Datetime):
            days = column.read().dt.epoch("us").to_numpy() / MICROSECONDS_A_DAY
        else:
            texts, rows = self._date_texts(name, column.cells.texts), column.cells.codes
            try:
                days = dates.to_days(texts, form)
            except dates.UnclearDatesError as error:
                raise self.table.fault(column, error.marked[rows], error.cause) from None
            if (unread := np.isnan(days) & (texts != "").to_numpy()).any():
                cause = "not a date. Correct it, or give the column's `format` or `missing`."
                raise self.table.fault(column, unread[rows], cause)
            days = days[rows]
        days = dates.to_milliseconds(days)
        for code in self._missing_codes(name):  # It may be written in another way than the cells.
            with contextlib.suppress(dates.UnclearDatesError):
                days[np.floor(days) == np.floor(dates.to_days(pl.Series([code]), form))] = np.nan
        if (marked := dates.stand_ins(days)).any():
            cause = (
                "a date such as 9999-12-31 or 1900-01-01, which stands for one that is unknown or "
                'yet to come. List it for the column, as in missing = ["9999-12-31"].'
            )
            raise self.table.fault(column, marked, cause)
        return days

    def _read_numbers(self, name: str) -> Array:
        column, bounds = self.column(name), self.schema.rule(name).bounds
        numbers, words = self._split(name, column)
        numbers, words = self._censored(name, column, numbers, words)
        if column.dtype == pl.Duration:
            text = (
                f"{self.table.origin}, column {column.name!r} holds durations or times of day, "
                "which are read in days. For hours, give it scale = 24 in a schema."
            )
            self.notices[Notice(text, column.name, self.schema.rule(name).scale is None)] = None
        if words.any():
            truths = column.cells.levels(None).replace_strict(_TRUTHS, default=np.nan)
            flags = truths.to_numpy()[column.cells.codes]
            if not np.isnan(numbers).all() or np.isnan(flags[words]).any():
                raise self._stray_words(column, words)
            numbers = flags
        if (scale := self.schema.rule(name).scale) is not None:
            # 0.001 is not a float, and 1000 is: dividing gives 72.3 where multiplying may not.
            numbers = numbers / (1 / scale) if (1 / scale).is_integer() else numbers * scale
        if (huge := np.abs(numbers) > LARGEST).any():
            raise self.table.fault(column, huge, f"a number that is infinite or over {LARGEST:g}.")
        if bounds and (outside := (numbers < bounds[0]) | (numbers > bounds[1])).any():
            cause = (
                f"a value outside the schema's bounds, {bounds[0]:g} to {bounds[1]:g}. "
                "Correct it, list it under `missing`, or widen the bounds."
            )
            raise self.table.fault(column, outside, cause)
        return numbers

    def _censored(
        self, name: str, column: Column, numbers: Array, words: Array
    ) -> tuple[Array, Array]:
        """Gives "<5" and ">90" the numbers that the schema says they stand for."""
        if not words.any():
            return numbers, words
        rule, mark = self.schema.rule(name), self.table.mark_of(column)
        shares = {"<": BELOW_LIMIT.get(rule.below_limit or ""), ">": rule.above_limit and 1.0}
        texts, limits = tidied(column.cells.texts), {}
        for index in texts.str.contains(r"^[<>≤≥＜＞]").arg_true():
            if limit := limit_of(texts[index]):
                limits[index] = limit
        for sign, advice in (("<", _BELOW_ADVICE), (">", _ABOVE_ADVICE)):
            read = {i: _limit_value(text, mark) for i, (own, text) in limits.items() if own == sign}
            if not (rows := words & np.isin(column.cells.codes, list(read))).any():
                continue
            if not isinstance(share := shares[sign], float):
                raise self.table.fault(column, rows, advice)
            values = np.full(len(texts), np.nan)
            values[list(read)] = list(read.values())
            numbers = np.where(rows, share * values[column.cells.codes], numbers)
            words = words & (~rows | np.isnan(numbers))
        return numbers, words

    def _stray_words(self, column: Column, words: Array) -> FormatError:
        cause = (
            "text where a number is expected. Correct it, or in a schema list it under the "
            'column\'s `missing`, or set the column\'s `type` to "category" or "ignore".'
        )
        return self.table.fault(column, words, cause)

    def levels(self, name: str, allow_unlisted: bool = False) -> Levels:
        """With levels in the schema, `names` is those and then one name for all unlisted ones."""
        if name not in self._levels:
            self._levels[name] = self._read_levels(name)
        found, listed = self._levels[name], self.schema.rule(name).levels
        if listed and not allow_unlisted and (unlisted := found.codes == len(listed)).any():
            cause = "a category that the schema lacks. Add it to its `levels` or `missing`."
            raise self.table.fault(self.column(name), unlisted, cause)
        return found

    def spellings(self, name: str) -> pl.Series:
        """Returns the level of each of the column's distinct values, or null if it is missing."""
        return self._spell(name)[2]

    def _spell(self, name: str) -> tuple[pl.Series, pl.Series, pl.Series]:
        """Each distinct value's code, its label or else its code, and that unless it is missing."""
        column, missing = self.column(name), self._missing_codes(name)
        if column.dtype == pl.Float64 and (huge := np.abs(column.read().to_numpy()) > 2**53).any():
            cause = "a code that was saved as a float, which lost its last digits. Save it as text."
            raise self.table.fault(column, huge, cause)
        spelled = column.cells.levels(self.table.mark_of(column))
        shown = spelled.replace(dict(column.labels)) if column.labels else spelled
        if values := set(map(by_value, missing)):
            # A code that is padded with zeros is the same number, unless the column has both.
            numbers = [number for value in values if (number := to_number(value)) is not None]
            is_like = spelled.cast(float, strict=False).is_in(numbers).fill_null(False)
            is_like |= spelled.str.strip_suffix(" 00:00:00").is_in(values)
            missing |= set(_sole_spellings(spelled.filter(is_like).to_list()).values())
        absent = are_among(spelled, MISSING | missing)
        if column.labels:
            absent = absent | are_among(shown, missing)
        return spelled, shown, shown.clone().scatter(np.flatnonzero(absent), None)

    def _read_levels(self, name: str) -> Levels:
        column, listed = self.column(name), self.schema.rule(name).levels or {}
        spelled, shown, present = self._spell(name)
        if listed:
            names = pl.Series([*listed, ""])
            place = self._placer(column, listed, spelled.to_list())
            codes = np.array(list(map(place, spelled, shown, present.is_null())), np.int32)
        else:
            places, distinct = factorised(present)
            order = distinct.arg_sort(nulls_last=True)[: distinct.count()].to_numpy()
            if column.labels:
                ranks = {
                    level: at for at, level in enumerate(dict.fromkeys(column.labels.values()))
                }
                order = np.array(
                    sorted(order, key=lambda at: ranks.get(distinct[int(at)], len(ranks))), int
                )
            names, codes = distinct.gather(order), np.full(len(distinct), -1, np.int32)
            codes[order] = np.arange(len(order))
            codes = codes[places]
        if len(spelled) <= MAX_LEVELS:
            self._refuse_damage(column, spelled.to_list(), codes >= len(listed))
        return Levels(codes[column.cells.codes], names)

    def _placer(
        self, column: Column, listed: Mapping[str, tuple[str, ...]], spelled: list[str]
    ) -> Callable[[str, str, bool], int]:
        """Returns a function that finds a value among the listed levels."""
        places = {code: index for index, own in enumerate(listed.values()) for code in own}
        for index, level in enumerate(listed):
            places.setdefault(level_of(level), index)
        folded: dict[str, int] = {}
        for code, index in places.items():  # Case counts where it tells levels apart.
            is_clear = folded.get(loosely(code), index) == index
            folded[loosely(code)] = index if is_clear else len(listed)
        padded = _sole_spellings(spelled)
        for key, code in _sole_spellings(list(places)).items():
            if padded.get(key, code) != code:
                folded[loosely(padded[key])] = places[code]
                self._note_padding(column, code, padded[key])

        def place(code: str, label: str, is_absent: bool) -> int:
            if label in places or is_absent:
                return places.get(label, places.get(code, -1))
            by_code = places.get(code, folded.get(loosely(code), len(listed)))
            return folded.get(loosely(label), by_code)

        return place

    def _note_padding(self, column: Column, listed: str, found: str) -> None:
        # 01 is surely 1, but 0389 and 389 are different diagnoses.
        text = (
            f"{self.table.origin}, column {column.name!r}: a code is read as the level {listed}, "
            "from which it differs in its zeros. If they are different codes, list both."
        )
        self.notices[Notice(text, column.name, is_warning=len(by_value(found)) > 2)] = None

    def _refuse_damage(self, column: Column, spelled: list[str], unlisted: Array) -> None:
        """Text that was damaged on its way into the file must not become a level of its own."""
        checks = [(_SHEET_ERROR, "a spreadsheet's error. Correct it, or list it under `missing`.")]
        if self.table.may_be_garbled:
            cause = (
                "garbled letters. The file mixes encodings, or is in neither Unicode nor "
                "Windows-1252. Save it as UTF-8, or give its `encoding` in the schema."
            )
            checks.append((_GARBLED, cause))
        for pattern, cause in checks:
            marked = np.array([bool(pattern.search(text)) for text in spelled], np.bool_)
            if (marked := marked & unlisted).any():
                raise self.table.fault(column, marked[column.cells.codes], cause)

    def is_category(self, name: str) -> bool:
        return self.schema.rule(name).type == CATEGORY

    def describe(self, names: Sequence[str] | None, min_rows: int) -> list[dict[str, Any]]:
        wanted = self.names() if names is None else [name for name in names if self.has(name)]
        return [
            {"name": name, **self.describe_column(name, min_rows)}
            for name in wanted
            if self.schema.rule(name).type != IGNORE
        ]

    @functools.cached_property
    def identifiers(self) -> Identifiers:
        name = self.schema.id
        return Identifiers(self.table, self.column(name) if name and self.has(name) else None)

    def note_repeated_patients(self) -> None:
        if self.schema.id is None and (found := self.identifiers.repeating()):
            name, patients = found[0].name, found[1]
            text = (
                f"{self.table.origin} has {len(self.table):,} rows for {patients:,} values of "
                f"{name!r}, and each row counts as a patient. If that column tells patients "
                f'apart, put id = "{name}" in a schema.'
            )
            self.notices[Notice(text, name, is_warning=True)] = None

    def _note_day_numbers(self, column: Column, numbers: Array) -> None:
        first = numbers[:1000][~np.isnan(numbers[:1000])]
        # A spreadsheet's numbers for the years 1990 to 2036.
        if len(first) and np.all((first > 32873) & (first < 50000) & (first == first.round())):
            text = (
                f"{self.table.origin}, column {column.name!r} is read as numbers, but they may be "
                'a spreadsheet\'s dates. Give it format = "excel" or type = "number" in a schema.'
            )
            self.notices[Notice(text, column.name, is_warning=True)] = None

    def describe_column(self, name: str, min_rows: int) -> dict[str, Any]:
        """With `declared`, the source itself says that it is a category, and in what order."""
        rule, column = self.schema.rule(name), self.column(name)
        if self.is_date(name):
            return {"type": DATE}
        if rule.type == NUMBER or rule.levels:
            return {"type": rule.type}
        if rule.type is None and name_key(name) == name_key(self.schema.id or ""):
            return {"type": TEXT}
        if rule.type is None and (column.labels is None or len(column.labels) > MAX_SHARED_LEVELS):
            numbers, words = self._split(name, column)
            present = np.count_nonzero(~np.isnan(numbers))
            if not words.any() and present > 4:
                self._note_day_numbers(column, numbers)
            if not words.any() and (column.labels is None or column.numbers is None):
                return {"type": NUMBER if present else EMPTY}
            kinds = len(np.unique(column.cells.codes[words]))
            # Several words that fill most rows are levels, beside some that are numbers.
            is_wordy = kinds > 1 and np.count_nonzero(words) > present
            is_mixed = present and 0 < kinds <= max(MAX_SHARED_LEVELS, present)
            if is_mixed and (not is_wordy or any(map(limit_of, tidied(column.cells.texts)))):
                raise self._stray_words(column, self._censored(name, column, numbers, words)[1])
        if column.labels is None and len(column.cells.texts) > 50 * MAX_SHARED_LEVELS:
            return {"type": TEXT}
        found = self.levels(name)
        if (
            len(found.names) > MAX_SHARED_LEVELS
            or any(len(level) > MAX_TEXT for level in found.names)
            or self.table.is_excerpt
            or self.identifiers.includes(column)
        ):
            return {"type": TEXT}
        counts = self.identifiers.patients(found.codes, len(found.names))
        # A level that few patients have can point at one, and so can one that every patient has
        # to themselves.
        least = 2 if min_rows == 1 and len(counts) == counts.sum() > 2 else min_rows
        shared = [level for level, count in zip(found.names, counts, strict=True) if count >= least]
        # Value labels follow their codes, which nobody chose as an order.
        is_ordered = column.value_labels is None
        declared = {"declared": True, "ordered": is_ordered} if column.labels is not None else {}
        return {"type": CATEGORY, "levels": shared, **declared}


def _limit_value(text: str, mark: str | None) -> float:
    number = to_number(text, mark or ".") if mark or text.isdigit() else None
    return np.nan if number is None else number


def _sole_spellings(levels: list[str]) -> dict[str, str]:
    """Maps each number to its spelling, unless the levels spell it in several ways."""
    spellings: dict[str, set[str]] = {}
    for level in levels:
        spellings.setdefault(by_value(level), set()).add(level)
    return {key: found.pop() for key, found in spellings.items() if len(found) == 1}
