"""Finds the rows that are not patients: totals and other summaries, labels and footnotes.

No word is looked for, so any language is covered. A summary is told by its numbers, which are a
statistic of the rows above it, and a label by being unlike everything in its columns.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import is_missing, is_number, level_of, limit_of, tidy
from fedcomp.tables.table import Column, Table

_HEAD_ROWS, _TAIL_ROWS, _SAMPLE_ROWS = 3, 12, 2000
# A summary's label is in one of the first columns.
_LABEL_COLUMNS, _KINDS = 3, 20
_SUMMARY = "a row of totals, or another summary of the other rows"
_NUMBER, _BLANK = "number", ""
_STATISTICS: dict[str, Callable[[Array], Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "count": len,
    "sd": lambda values: np.std(values, ddof=1),
    "sd of all": np.std,
    "min": np.min,
    "max": np.max,
    "median": np.median,
}


def check_rows(table: Table, schema: Schema) -> tuple[list[str], list[Notice]]:
    """Returns a refusal for each row that is no patient's, and a warning for each doubtful one."""
    if not len(table) or (schema.rows and schema.rows[1] == table.lines[-1]):
        return [], []  # The schema has said which lines are the patients'.
    refusals, doubts = [], []
    for row, what, is_sure in _Rows(table, schema).strays():
        text = f"{table.origin}, {table.unit} {table.lines[row]} looks like {what}."
        advice = "" if table.is_typed else f" {_advice(table, schema, row, what)}"
        if is_sure and not table.is_typed:
            refusals.append(text + advice)
        else:
            doubts.append(Notice(f"{text} It is counted as a patient.{advice}", is_warning=True))
    return refusals, doubts[:3]


def _advice(table: Table, schema: Schema, row: int, what: str) -> str:
    first, last = schema.rows or (int(table.lines[0]), -1)
    fix = "Delete it."
    if row >= max(len(table) - _TAIL_ROWS, 1 if what == _SUMMARY else _HEAD_ROWS):
        end = last - (len(table) - row) if last < 0 else int(table.lines[row - 1])
        fix = f"Delete it, or end the table above it with rows = {[first, end]} in a schema."
    elif row < min(_HEAD_ROWS, len(table) - 1):
        start = int(table.lines[row + 1])
        fix = f"Delete it, or start the table below it with rows = {[start, last]} in a schema."
    return f"{fix} If it is a patient's, say so with rows = [{first}, {table.lines[-1]}]."


@functools.lru_cache(2**12)
def _shape(value: str) -> str:
    """Equal for P7 and P312, and for Bern and Lyon."""
    text = tidy(value[:200])
    if is_missing(text):
        return _BLANK
    if is_number(text) or limit_of(text):
        return _NUMBER
    marks = (
        "A" if c.isupper() else "a" if c.isalpha() else "9" if c.isdigit() else c for c in text
    )
    return re.sub(r"(.)\1+", r"\1", "".join(marks))


def _new_kinds(column: Column) -> set[int]:
    """The rows at which a new kind of cell first appears, as at the first of the subtotals."""

    def firsts(kinds: Array | list[str]) -> set[int]:
        return set(pl.Series(kinds).arg_unique().sort()[:_KINDS])

    if column.numbers is not None:
        is_blank = np.isnan(column.numbers)
        return {int(is_blank.argmin()), int(is_blank.argmax())}
    cells = column.cells
    shapes = list(map(_shape, cells.at(range(min(len(cells.codes), _SAMPLE_ROWS)))))
    # A shape is slow to find, so further down it is only the sorts of character that count.
    sorts = np.zeros(len(cells.texts), np.uint8)
    for sort in ("[0-9]", "[A-Za-z]", " ", "[^ 0-9A-Za-z]"):
        sorts = 2 * sorts + cells.texts.str.contains(sort).to_numpy()
    return firsts(shapes) | firsts(sorts[cells.codes])


class _Rows:
    def __init__(self, table: Table, schema: Schema) -> None:
        self._table, self._count = table, len(table)
        rules = schema.columns.values()
        codes = [
            code
            for rule in rules
            for own in (rule.levels or {}).items()
            for code in (own[0], *own[1])
        ]
        missing = [*schema.missing, *(code for rule in rules for code in rule.missing)]
        self._known = {code.casefold() for code in (*codes, *missing)}
        self._tail = range(max(self._count - _TAIL_ROWS, 0), self._count)
        firsts = (row for column in table.columns[:_LABEL_COLUMNS] for row in _new_kinds(column))
        self._suspects = {*range(min(_HEAD_ROWS, self._count)), *firsts, *self._tail}
        self._sample = sorted({*range(min(self._count, _SAMPLE_ROWS)), *self._suspects})
        self._shapes = functools.cache(self._shapes_in)
        self._numbers = functools.cache(self._numbers_in)
        self._tally = functools.cache(lambda column: np.bincount(column.cells.codes))

    def strays(self) -> Iterator[tuple[int, str, bool]]:
        """Yields a row, what it looks like, and whether that is sure."""
        for row in sorted(self._suspects):
            if (is_sure := self._is_summary(row)) is not None:
                yield row, _SUMMARY, is_sure
            elif (is_sure := self._is_label(row)) is not None:
                is_edge = row < _HEAD_ROWS or row in self._tail
                yield row, "a label or a note, and not a patient", is_sure and is_edge

    def _shapes_in(self, column: Column) -> dict[int, str]:
        if column.numbers is not None:
            blanks = np.isnan(column.numbers[self._sample]).tolist()
            shapes = [_BLANK if is_blank else _NUMBER for is_blank in blanks]
        else:
            shapes = list(map(_shape, column.cells.at(self._sample)))
        return dict(zip(self._sample, shapes, strict=True))

    def _numbers_in(self, column: Column) -> Array:
        if column.numbers is not None:
            return column.numbers
        try:
            return np.asarray(self._table.numbers_in(column)[column.cells.codes])
        except FormatError:  # It is raised again if the column is used.
            return np.full(self._count, np.nan)

    def _is_known(self, column: Column, row: int) -> bool:
        return level_of(column.cells.at([row])[0]).casefold() in self._known

    def _recurs(self, column: Column, row: int) -> bool:
        return bool(self._tally(column)[column.cells.codes[row]] > 1)

    def _is_label(self, row: int) -> bool | None:
        """None for a patient's row. Otherwise the row is all words that its columns lack."""
        columns, filled = self._table.columns, []
        for column in columns:
            if (shape := self._shapes(column)[row]) == _BLANK:
                continue
            if shape == _NUMBER or self._recurs(column, row) or self._is_known(column, row):
                return None
            filled.append(column)
        if not filled or self._count < 5:
            return None
        usual = [collections.Counter(self._shapes(column).values()) for column in filled]
        shapes = [self._shapes(column)[row] for column in filled]
        is_odd = [counts[shape] < 3 for counts, shape in zip(usual, shapes, strict=True)]
        if len(columns) == 1:
            is_edge = row in (0, self._count - 1)
            return False if is_odd[0] and is_edge and len(usual[0]) == 2 else None
        is_level = len(filled) == 1 and filled[0] is not columns[0] and _NUMBER not in usual[0]
        if is_level:
            return None
        if all(is_odd):
            # Among a few words, any level may be the only one of its shape.
            kinds = (counts.most_common(1)[0][0] for counts in usual)
            return self._count > _TAIL_ROWS or any(k == _NUMBER or "9" in k for k in kinds)
        # A patient may have nothing but an identifier, and those have digits.
        if any("9" in shape and not odd for shape, odd in zip(shapes, is_odd, strict=True)):
            return None
        repeats = all(2 * len(column.cells.texts) <= self._count for column in filled)
        is_last_and_bare = row == self._count - 1 and len(filled) == 1
        return False if is_last_and_bare or (repeats and row in (0, self._count - 1)) else None

    def _label_of(self, row: int, others: slice) -> str | None:
        """How the row's first cells mark it out from the others, or None if they are a patient's.

        "word" is a label that leads the row, "hint" a lesser sign, and "none" no sign at all.
        """
        signs, follows_number = set(), False
        for index, column in enumerate(self._table.columns[:_LABEL_COLUMNS]):
            shapes = self._shapes(column)
            if (shape := shapes[row]) == _NUMBER:
                follows_number = True
                continue
            compared = range(self._count)[others][:_SAMPLE_ROWS]
            seen = collections.Counter(filter(None, map(shapes.get, compared)))
            is_new = shape not in map(shapes.get, compared)
            if shape == _BLANK:
                if is_new and (index == 0 or _NUMBER not in shapes.values()):
                    signs.add("hint")
            elif not is_new or self._is_known(column, row):
                if "9" in shape and not self._recurs(column, row):
                    return None  # An identifier like the others.
                if self._recurs(column, row) or self._is_known(column, row):
                    signs.add("level")
            elif not self._recurs(column, row):
                # Among names, where others have a shape of their own too, a new one is no sign.
                if 100 * [*seen.values()].count(1) < len(compared) or len(seen) < 2:
                    signs.add("hint" if follows_number else "word")
            else:
                # Subtotals share a label, but unlike the patients of one group they stand apart.
                rows = np.flatnonzero(column.cells.codes == column.cells.codes[row])
                signs.add("level" if (np.diff(rows) == 1).any() else "hint")
        sign = next((sign for sign in ("word", "hint", "level") if sign in signs), "none")
        return None if sign == "level" else sign

    def _has_patients_cell(self, row: int) -> bool:
        """Whether the row has an identifier like the others, or a level that recurs."""
        for column in self._table.columns:
            shapes = self._shapes(column)
            if shapes[row] in (_BLANK, _NUMBER):
                continue
            is_usual = "9" in shapes[row] and 2 * [*shapes.values()].count(shapes[row]) > len(
                shapes
            )
            if is_usual or self._recurs(column, row):
                return True
        return False

    def _ends_table(self, row: int) -> bool:
        """Whether no patient's row comes after this one."""
        return all(self._label_of(later, slice(row)) for later in range(row + 1, self._count))

    def _is_summary(self, row: int) -> bool | None:
        """None for a patient's row, and otherwise whether it is surely a summary."""
        others = slice(1, None) if row == 0 else slice(row)
        if len(range(self._count)[others]) < 2 or (label := self._label_of(row, others)) is None:
            return None
        if label == "none" and row != 0 and row not in self._tail:
            return None
        # Some patient always has the median or the maximum, so those need more to speak for them.
        is_footer = label == "word" and row >= max(self._tail.start, 4) and self._ends_table(row)
        allowed = list(_STATISTICS) if is_footer else ["sum", "mean"]
        chance, matched, sums, beyond, compared, terms = 1.0, 0, 0, 0, 0, 0
        for column in self._table.columns:
            if self._shapes(column)[row] != _NUMBER:
                continue
            value, values = float(self._numbers(column)[row]), self._numbers(column)[others]
            values = values[np.isfinite(values)]
            if len(values) < 2 or not abs(value) < 1e100:
                continue
            around = self._numbers(column)[max(row - 1, 0) : row + 2]
            if np.array_equal(around - value, [-1, 0, 1]):
                continue  # It numbers the rows, and 3 is not the total of 1 and 2.
            compared += 1
            slack = 0.5 * 10.0 ** -_decimals(value) + 1e-9 * abs(value)
            with np.errstate(all="ignore"):
                fits = (name for name in allowed if abs(_STATISTICS[name](values) - value) <= slack)
                statistic = next(fits, None)
            beyond += abs(value) > 3 * np.max(np.abs(values)) > 0
            if statistic is None:
                if label != "word":
                    return None
                continue
            matched += 1
            sums += statistic == "sum"
            alike = np.count_nonzero(np.abs(values - value) <= slack)
            chance *= (alike + 1) / (len(values) + 1)
            if statistic == "sum" and not alike:
                terms += np.count_nonzero(values)
            elif _decimals(value) > max(map(_decimals, values[:200].tolist())):
                chance /= 100
        # Some patient's one or two numbers will match by chance.
        is_thin = terms < 10 and chance > 0.01
        if label == "word":
            is_exact = compared == matched and (terms > 1 or chance < 0.1)
            if is_exact and is_thin and self._has_patients_cell(row):
                return False
            # A total that was not renewed after the rows changed is still far beyond them all.
            if is_exact or (2 * beyond > max(compared, 2) and is_footer):
                return True
            if 0 < sums == compared and row >= _TAIL_ROWS and not self._has_patients_cell(row):
                return False  # A total of zeros proves nothing, but its label is odd.
            is_close = (2 * matched > compared and chance < 0.01) or 2 * beyond > compared
            return False if is_close and is_footer else None
        if terms >= (3 if label == "hint" else 6) or chance < (1e-3 if label == "hint" else 1e-6):
            return not (is_thin and self._has_patients_cell(row))
        return False if row == self._count - 1 and (terms >= 4 or chance < 1e-4) else None


def _decimals(value: float) -> int:
    return next((places for places in range(12) if round(value, places) == value), 12)
