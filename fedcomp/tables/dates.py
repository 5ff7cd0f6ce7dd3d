"""How people write dates. A date is read as days since 1970-01-01, with its time as a fraction."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from fedcomp.core.values import Array
from fedcomp.tables.cells import Cells

# The `format` for a spreadsheet's day numbers, as in 43831 for 2020-01-01.
SERIAL = "excel"
EXCEL_EPOCH = 25569

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)
# A time zone is dropped: a study counts days by the clock on the ward's wall.
_TIME = (
    r"(?i)[T ,:]+(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([AP]M)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?$"
)
_CLEAR_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y")
_DAY_FIRST, _MONTH_FIRST = ("%d %m %Y",), ("%m %d %Y",)
_SHAPES = {"%Y": r"\d{4}", "%m": r"\d\d?", "%d": r"\d\d?", "%b": r"\D+", "%B": r"\D+", " ": r"\s+"}
_SHORT_YEAR = re.compile(r"\d\d?([-/.])(\d\d?|[A-Za-z]{3})\1\d\d")
# What databases and spreadsheets put for an unknown date, or for one that is yet to come.
_STAND_INS = ("1582-10-14", "1753-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "2099-12-31")


class UnclearDatesError(Exception):
    """`marked` says which of the texts are unclear."""

    def __init__(self, marked: Array, cause: str) -> None:
        self.marked, self.cause = marked, cause


def is_format(text: str) -> bool:
    """Whether a schema's `format` gives a year, a month and a day."""
    if text == SERIAL:
        return True
    try:
        sample = datetime.datetime(2001, 11, 23)
        return datetime.datetime.strptime(sample.strftime(text), text) == sample
    except (ValueError, re.error):
        return False


def looks_like_date(text: str) -> bool:
    date = re.sub(_TIME, "", text) if len(text) <= 50 else ""
    formats = _CLEAR_FORMATS + _DAY_FIRST + _MONTH_FIRST
    return not np.isnan(_days(date, formats)) or bool(_SHORT_YEAR.fullmatch(date))


def to_days(texts: pl.Series, form: str | None) -> Array:
    """Reads tidy texts. Those that are no dates give NaN."""
    dates = texts.str.replace(_TIME, "")
    # A million moments have few distinct days, and few distinct times of day.
    days, times = Cells.of(dates), Cells.of(texts.str.slice(dates.str.len_chars()))
    try:
        found = _whole_days(days.texts.to_list(), form)[days.codes]
    except UnclearDatesError as error:
        raise UnclearDatesError(error.marked[days.codes], error.cause) from None
    found += _fractions(times.texts)[times.codes]
    if form and len(rest := np.flatnonzero(np.isnan(found))):
        found[rest] = [_as_stated(text, form) for text in texts.gather(rest)]
    return found


def to_milliseconds(days: Array) -> Array:
    """Rounds, so that one moment is one number in every format."""
    return np.asarray(np.rint(days * 86_400_000) / 86_400_000)


def stand_ins(days: Array) -> Array:
    """Marks dates such as 9999-12-31, and such as 1900-01-01 if no other is within five years."""
    marked = (days >= _days("2500-01-01", _CLEAR_FORMATS)) | (days < -354_000)
    whole = np.floor(days)
    for day in (_days(text, _CLEAR_FORMATS) for text in _STAND_INS):
        if (rows := whole == day).any() and np.nanmin(
            np.abs(whole[~rows] - day), initial=1e9
        ) > 1826:
            marked |= rows
    return np.asarray(marked)


def _whole_days(texts: Sequence[str], form: str | None) -> Array:
    days = np.array([_days(text, _CLEAR_FORMATS) for text in texts], np.float64)
    rest = np.flatnonzero(np.isnan(days))
    if form is not None:
        form = re.sub(r"[T ,:]+%[HI]:%M(:%S)?( ?%p)?$", "", form)
        stated = np.array([_as_stated(text, form) for text in texts], np.float64)
        is_future = stated > (datetime.datetime.now() - _EPOCH) / _DAY + 1
        if "%y" in form and is_future.any():
            cause = "a year of two digits that would be in the future. Write all four digits."
            raise UnclearDatesError(is_future, cause)
        return np.where(np.isnan(stated), days, stated)
    day_first, month_first = np.full((2, len(texts)), np.nan)
    day_first[rest] = [_days(texts[index], _DAY_FIRST) for index in rest]
    month_first[rest] = [_days(texts[index], _MONTH_FIRST) for index in rest]
    only_day = np.isnan(month_first) & ~np.isnan(day_first)
    only_month = np.isnan(day_first) & ~np.isnan(month_first)
    if only_day.any() and only_month.any():
        rarer = min(only_month, only_day, key=np.count_nonzero)
        raise UnclearDatesError(rarer, "some dates have the day first, and some the month.")
    differing = np.abs(day_first - month_first) > 0
    if differing.any() and not (only_day.any() or only_month.any()):
        raise UnclearDatesError(
            differing,
            "in a date such as 01/02/2024 the day could come first, or the month. Give the "
            'column\'s `format` in the schema, as in format = "%d/%m/%Y".',
        )
    days[rest] = (month_first if only_month.any() else day_first)[rest]
    return days


def _as_stated(text: str, form: str) -> float:
    try:
        if form == SERIAL:
            # Excel counts a 29 February 1900, so its earlier numbers are a day off.
            return float(text) - EXCEL_EPOCH if 60 < float(text) < 2958466 else np.nan
        return (datetime.datetime.strptime(text, form).replace(tzinfo=None) - _EPOCH) / _DAY
    except ValueError:
        return np.nan


def _fractions(times: pl.Series) -> Array:
    *clock, half = times.str.extract_groups(_TIME).struct.unnest()
    hours, minutes, seconds = (
        part.cast(float, strict=False).fill_null(0).to_numpy() for part in clock
    )
    is_pm, has_half = (
        half.str.contains("[pP]").fill_null(False).to_numpy(),
        half.is_not_null().to_numpy(),
    )
    is_time = (hours <= np.where(has_half, 12, 23)) & (minutes < 60) & (seconds < 61)
    hours = np.where(has_half, hours % 12 + 12 * is_pm, hours)
    return np.where(is_time, (3600 * hours + 60 * minutes + seconds) / 86400, np.nan)


@functools.lru_cache(2**17)
def _days(date: str, formats: tuple[str, ...]) -> float:
    if 8 <= len(date) <= 50 and re.search(r"\d{4}", date):
        spaced = re.sub(r"[-/., ]+", " ", date).strip()
        for form in formats:
            if _shape_of(form).fullmatch(spaced) and not np.isnan(days := _as_stated(spaced, form)):
                return days
    return np.nan


@functools.cache
def _shape_of(form: str) -> re.Pattern[str]:
    """Spares `strptime` the formats that cannot fit: past five, it forgets and remakes them all."""
    return re.compile(re.sub("%.| ", lambda part: _SHAPES[part[0]], form))
