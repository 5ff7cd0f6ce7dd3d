"""Finds the header and the rows among the records of a text file or a sheet."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.formatting import counted
from fedcomp.core.sources import Notice
from fedcomp.tables import limits
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import (
    is_missing,
    is_number,
    is_plain,
    name_key,
    proven_mark,
    tidy,
    to_number,
)
from fedcomp.tables.table import Table, marks_among

Row: TypeAlias = Sequence[str]
# The line that a row starts on, and its cells.
Record: TypeAlias = tuple[int, list[str]]

SAMPLE_ROWS = 500
_TITLE_ROWS = 30
_MAX_FAULTS = 50


class Layout:
    """Holds rows to the header among the first records, or else to the schema's `names`.

    The rows start at `first_line`. `marks` are the decimal marks that the first of them prove.
    """

    def __init__(
        self, head: list[Record], schema: Schema, origin: str, unit: str, most: limits.Size
    ) -> None:
        self._range, self._origin, self._unit, self._most = schema.rows, origin, unit, most
        # Nothing that an analyst writes, such as `rows`, may choose the header: it is shared.
        sample = [_tidied(cells) or [""] for _, cells in head]
        if not any(map(any, sample)):
            raise FormatError(f"{origin} is empty.")
        at, names = _header_among(sample, schema.names), schema.names
        if at is None and not names:
            first = next(line for (line, _), row in zip(head, sample, strict=True) if any(row))
            raise FormatError(
                f"{origin}, {unit} {first}: found no header with a name for every column. Add "
                "one, or list the columns as `names` in a schema."
            )
        if at is None:
            # If every row is too short, they are not titles, and the first is reported later.
            skipped = next((i for i, row in enumerate(sample) if not _is_title(row, len(names))), 0)
            self._choice = f"{origin} has no header, so its columns take the schema's `names`."
        else:
            names, skipped = tuple(sample[at]), at + 1
            self._choice = f"{origin}, {unit} {head[at][0]} is the header."
        self.names = {index: name for index, name in enumerate(names) if name}
        self.width, self.header = max(self.names) + 1, () if at is None else head[at][1]
        # A first column with no name holds the row numbers that pandas and R write.
        self.unnamed = [index for index in range(1, self.width) if index not in self.names]
        after_head = head[-1][0] + 1 + sum(cell.count("\n") for cell in head[-1][1])
        self.first_line = head[skipped][0] if skipped < len(head) else after_head
        self.marks = marks_among(itertools.chain(*sample[skipped:]))
        self._left_out = {
            "titles": [head[i][0] for i in range(skipped) if i != at and any(sample[i])]
        }
        self._tidy_header, self._rows = [] if at is None else _trimmed(sample[at]), 0
        self._misfits: dict[int, str] = {}

    def count(self, rows: int) -> None:
        self._rows += rows
        limits.require_shape(self._origin, self._rows, self.width, self._most)

    def fit(self, line: int, cells: Row) -> Row | None:
        """Returns the row at the header's width, or None if it is left out or does not fit."""
        if not (filled := _trimmed(_tidied(cells))):
            return None
        if filled == self._tidy_header:
            self._left_out.setdefault("repeats of the header", []).append(line)
        elif len(cells) < self.width or len(filled) > self.width:
            self._misfits[line] = (
                f"{counted(len(cells), 'cell')}, where the table has "
                f"{counted(self.width, 'column')}. Complete or delete the {self._unit}, or leave "
                "it out with the schema's `rows`. Quote any cell that holds the separator."
            )
        elif any(filled[index] for index in self.unnamed if index < len(filled)):
            self._misfits[line] = "a value in a column that has no name."
        else:
            return cells[: self.width]
        if self._range is None and len(self._misfits) > _MAX_FAULTS:
            self._faults(sorted(self._misfits), 0)
        return None

    def _faults(self, lines: list[int], rows: int) -> list[str]:
        place = f"{self._origin}, {self._unit}"
        faults = [f"{place} {line}: {self._misfits[line]}" for line in lines[: _MAX_FAULTS + 1]]
        if len(faults) > _MAX_FAULTS or len(faults) >= max(rows, 1):
            raise FormatError(f"{faults[0]} Many rows are like it." if faults[1:] else faults[0])
        return faults

    def finish(self, table: Table, is_last: bool = True) -> Table:
        """Keeps the schema's `rows` of the rows that fitted, and adds what was found on the way."""
        misfits = [line for line in self._misfits if is_last or line < table.lines.max(initial=0)]
        lines = np.union1d(table.lines, misfits).astype(np.int64) if misfits else table.lines
        first, last = self._range or (1, -1)
        start, stop = np.searchsorted(lines, [first, last + 1 if last > 0 else np.inf]).tolist()
        stop = max(start, stop + last + 1 if last < 0 and is_last else stop)
        notices = [*table.notices, Notice(self._choice)]
        outside = [*lines[:start], *lines[stop:]]
        for reason, found in {**self._left_out, "outside the schema's `rows`": outside}.items():
            if found:
                text = f"{self._origin}, {_listed(self._unit, found)}: left out, as {reason}."
                notices.append(Notice(text))
        if start < stop < len(lines) and _goes_on(table, lines[stop - 1 : stop + 2].tolist(), last):
            text = f"{self._unit} {lines[stop]}: the data seem to go on past the schema's `rows`."
            notices.append(Notice(f"{self._origin}, {text}", is_warning=True))
        if outside:
            table = table.take(np.flatnonzero(np.isin(table.lines, lines[start:stop])))
        faults = self._faults(sorted({*misfits} - {*outside}), len(table))
        for line in misfits:
            del self._misfits[line]
        is_excerpt = len(outside) > min(stop - start, 2 * _TITLE_ROWS)
        return attrs.evolve(table, notices=notices, faults=faults, is_excerpt=is_excerpt)


def _tidied(cells: Row) -> list[str]:
    """Most rows have nothing to tidy, which one look at the whole row shows."""
    return list(cells if is_plain("".join(cells)) else map(tidy, cells))


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(_filled(row), default=-1) + 1]


def _listed(unit: str, lines: list[int]) -> str:
    more = f" and {len(lines) - 6:,} more" if len(lines) > 6 else ""
    return f"{unit if len(lines) == 1 else unit + 's'} {', '.join(map(str, lines[:6]))}{more}"


def _goes_on(table: Table, lines: list[int], last: int) -> bool:
    """Whether the rows after the last one chosen are like it: the file grew, or lost its footer."""
    pair = table.take(np.flatnonzero(np.isin(table.lines, lines[:2])))
    texts = [column.cells.at([0, 1]) for column in pair.columns] if len(pair) == 2 else []
    kinds = [[any(map(str.isdigit, cell)) for cell in cells] for cells in texts]
    if not kinds or any(above != below for above, below in kinds):
        return False
    # A total can be like a patient's row, unless patients' rows start with a numbered identifier.
    has_identifier = kinds[0][0] and not is_number(tidy(texts[0][1]))
    return has_identifier or (len(lines) > 2 if last > 0 else kinds[0][0])


def _filled(row: Row) -> set[int]:
    """Takes a tidy row."""
    return set(itertools.compress(itertools.count(), row))


def _is_title(row: Row, width: int) -> bool:
    return not any(row) or (len(row) < width and not any(map(is_number, row)))


def _header_among(sample: list[list[str]], names: Sequence[str]) -> int | None:
    filled = [index for index, row in enumerate(sample) if any(row)]
    if names:
        keys = set(map(name_key, names))
        # The analyst chooses the names, and a header can be shared. So a row with other cells too
        # must be the header without them, or two known cells would fetch a patient's whole row.
        unaided = _header_among(sample, ())
        for index in filled[:_TITLE_ROWS]:
            cells = {*map(name_key, filter(None, sample[index]))}
            if keys == cells or (keys <= cells and index == unaided):
                return index
        return None
    # Rows of the usual length say which columns are in use; a damaged row is reported later.
    body = [sample[index] for index in filled[min(len(filled) // 2, _TITLE_ROWS) :]]
    length = collections.Counter(map(len, reversed(body))).most_common(1)[0][0]
    body = [row for row in body if len(row) == length]
    used = {index for index, cells in enumerate(zip(*body, strict=True)) if any(cells)}
    fitting = [
        index
        for index in filled[:_TITLE_ROWS]
        if used - {0} <= _filled(sample[index]) and max(_filled(sample[index])) < length
    ]
    wordy = list(itertools.takewhile(lambda i: not _is_data(sample, i), fitting))
    if not wordy:
        # No row fits a header that is itself too long or too short for the rows below it.
        widest = max(filled[:_TITLE_ROWS], key=lambda index: len(_filled(sample[index])))
        first = filled[0] if len(_filled(sample[filled[0]])) > 1 else widest
        return None if any(map(is_number, sample[first])) or _is_data(sample, first) else first
    # A title can have as many cells as the header. An empty row then sets the header apart.
    for index in reversed(wordy[1:]):
        if not any(sample[index - 1]) and _heads_numbers(sample, index):
            return index
    # Row numbers are never missing, so a title over the other columns is told by the names below.
    first, below = wordy[0], wordy[1:2]
    if not sample[first][0] and below and _heads_repeats(sample, below[0]):
        return below[0]
    return first


def _heads_repeats(sample: list[list[str]], index: int) -> bool:
    """Whether the row is all new words, above a first column that cannot be row numbers."""
    firsts = _below(sample, index, 0)
    is_new = all(
        cell and not is_number(cell) and cell not in _below(sample, index, column)
        for column, cell in enumerate(sample[index])
    )
    return is_new and 2 * len(set(firsts)) <= len(firsts)


def _below(sample: list[list[str]], index: int, column: int) -> list[str]:
    rows = (row for row in sample[index + 1 : index + 50] if row != sample[index])
    return [row[column] for row in rows if column < len(row) and not is_missing(row[column])]


def _numeric_below(sample: list[list[str]], index: int) -> list[str]:
    """Returns the row's cells that stand above mostly numbers."""
    pairs = ((cell, _below(sample, index, column)) for column, cell in enumerate(sample[index]))
    return [cell for cell, below in pairs if _are_mostly_numbers(below)]


def _are_mostly_numbers(cells: list[str]) -> bool:
    return any(itertools.islice(filter(is_number, cells), len(cells) // 2, None))


def _heads_numbers(sample: list[list[str]], index: int) -> bool:
    cells = _numeric_below(sample, index)
    return bool(cells) and not any(is_number(cell) or is_missing(cell) for cell in cells)


def _is_data(sample: list[list[str]], index: int) -> bool:
    """A patient's row must never pass for a header, because names can be shared."""
    row = sample[index]
    if _are_years(row) and not any(map(_are_years, sample[index + 1 : index + 50])):
        return False
    if cells := _numeric_below(sample, index):
        # "Na" above numbers is sodium, so a missing mark alone proves nothing.
        values = sum(is_number(c) or (is_missing(c.strip("-–—")) and c != "Na") for c in cells)
        return values == len(cells) or (2 * values >= len(cells) and _fits_in(sample, index))
    recurs = any(cell in _below(sample, index, column) for column, cell in enumerate(row))
    return recurs or all(is_number(cell) for cell in row if cell)


def _are_years(row: Row) -> bool:
    """Whether its numbers are many rising years, as a table with a column for each has."""
    numbers = list(filter(is_number, row))
    are_years = all(re.fullmatch(r"(18|19|20)\d\d", cell) for cell in numbers)
    return are_years and len(numbers) > 5 and numbers == sorted(set(numbers))


def _fits_in(sample: list[list[str]], index: int) -> bool:
    """Whether a number of the row is like those below it, and is not one of 1, 2, 3 as names."""
    numbers = {
        column: _number(cell) for column, cell in enumerate(sample[index]) if is_number(cell)
    }
    if len(numbers) > 2 and all(b - a == 1 for a, b in itertools.pairwise(numbers.values())):
        return False
    for column, number in numbers.items():
        below = [_number(cell) for cell in _below(sample, index, column) if is_number(cell)]
        if below and min(below) <= number <= max(below):
            return True
    return False


def _number(cell: str) -> float:
    return to_number(cell, proven_mark(cell) or ".") or 0.0
