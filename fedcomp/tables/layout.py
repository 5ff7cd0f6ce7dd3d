"""Finds the header and the rows among the records of a text file or a sheet."""

from __future__ import annotations

import array
import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.tables.spelling import is_missing, is_number, name_key, proven_mark, tidy, to_number

Row: TypeAlias = Sequence[str]
# The line that a record starts on, and its cells.
Record: TypeAlias = tuple[int, Row]

MAX_COLUMNS = 5000
SAMPLE_ROWS = 500
_TITLE_ROWS = 30
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)


@attrs.frozen(eq=False, repr=False)
class Layout:
    """`kept` marks the rows among the records after the first `skipped`."""

    names: dict[int, str]
    skipped: int
    first_line: int
    kept: Array
    lines: Array
    width: int
    marks: frozenset[str]


def find_layout(records: Iterator[Record], names: Sequence[str], origin: str, unit: str) -> Layout:
    """`names` is for a file with no header. Every record is checked against the header."""
    head = list(itertools.islice(records, SAMPLE_ROWS))
    sample = [[tidy(cell) for cell in row] for _, row in head]
    if not any(map(any, sample)):
        raise FormatError(f"{origin} is empty.")
    if max(map(len, sample)) > MAX_COLUMNS:
        raise FormatError(f"{origin} has more than the {MAX_COLUMNS:,} columns that can be read.")
    at = _header_among(sample, names)
    if at is None and not names:
        raise FormatError(
            f"{origin}, {unit} {next(line for line, row in head if any(row))}: found no header "
            "with a name for every column. Add one, or list the columns as `names` in a schema."
        )
    if at is None:
        header = list(names)
        # If every row is too short, they are not titles, and the first is reported below.
        skipped = next((i for i, row in enumerate(sample) if not _is_title(row, len(names))), 0)
    else:
        header, skipped = sample[at], at + 1
    named = {index: name for index, name in enumerate(header) if name}
    needed = width = max(named) + 1
    repeated = None if at is None else head[at][1]
    # A first column with no name holds the row numbers that pandas and R write.
    unnamed = [index for index in range(1, needed) if index not in named]
    kept, lines = bytearray(), array.array("q")
    totals: dict[str, list[int]] = {}
    for line, row in itertools.chain(head[skipped:], records):
        first = next(filter(None, map(tidy, row)), "")
        is_row = bool(first) and row != repeated
        kept.append(is_row)
        width = max(width, len(row))
        if width > MAX_COLUMNS:
            raise FormatError(f"{origin}, {unit} {line}: more than {MAX_COLUMNS:,} cells.")
        if not is_row:
            continue
        if len(row) < needed or any(map(tidy, row[needed:])):
            found = len(row) if len(row) < needed else max(_filled(row)) + 1
            raise FormatError(
                f"{origin}, {unit} {line}: {counted(found, 'cell')}, where the table has "
                f"{counted(needed, 'column')}. Complete or delete the {unit}, and quote any "
                "cell that holds the separator."
            )
        if unnamed and any(tidy(row[index]) for index in unnamed):
            raise FormatError(f"{origin}, {unit} {line}: a value in a column that has no name.")
        lines.append(line)
        if _TOTAL.fullmatch(first) and any(map(is_number, map(tidy, row))):
            totals.setdefault(first.lower(), []).append(line)
    _refuse_totals(totals, lines, f"{origin}, {unit}")
    marks = {proven_mark(cell) for row in sample[skipped:] for cell in row}
    return Layout(
        named,
        skipped,
        head[skipped][0] if skipped < len(head) else 0,
        np.frombuffer(kept, np.bool_),
        np.array(lines, np.int64),
        width,
        frozenset(filter(None, marks)),
    )


def _filled(row: Row) -> set[int]:
    return {index for index, cell in enumerate(row) if cell.strip()}


def _is_title(row: Row, width: int) -> bool:
    return not any(row) or (len(row) < width and not any(map(is_number, row)))


def _header_among(sample: list[list[str]], names: Sequence[str]) -> int | None:
    filled = [index for index, row in enumerate(sample) if any(row)]
    if names:
        keys = set(map(name_key, names))
        # The analyst chooses the names, and a header can be shared. So a row with other cells too
        # must be the header without them, or two known cells would fetch a patient's whole row.
        own = _header_among(sample, ())
        for index in filled[:_TITLE_ROWS]:
            cells = {*map(name_key, filter(None, sample[index]))}
            if keys == cells or (keys <= cells and index == own):
                return index
        return None
    # Rows of the usual length say which columns are in use; a damaged row is reported later.
    body = [sample[index] for index in filled[min(len(filled) // 2, _TITLE_ROWS) :]]
    length = collections.Counter(map(len, reversed(body))).most_common(1)[0][0]
    body = [row for row in body if len(row) == length]
    used = set().union(*map(_filled, body))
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
    return wordy[0]


def _below(sample: list[list[str]], index: int, column: int) -> list[str]:
    rows = (row for row in sample[index + 1 : index + 50] if row != sample[index])
    return [row[column] for row in rows if column < len(row) and not is_missing(row[column])]


def _numeric_below(sample: list[list[str]], index: int) -> list[str]:
    """Returns the row's cells that stand above mostly numbers."""
    pairs = ((cell, _below(sample, index, column)) for column, cell in enumerate(sample[index]))
    return [cell for cell, below in pairs if 2 * sum(map(is_number, below)) > len(below)]


def _heads_numbers(sample: list[list[str]], index: int) -> bool:
    cells = _numeric_below(sample, index)
    return bool(cells) and not any(is_number(cell) or is_missing(cell) for cell in cells)


def _is_data(sample: list[list[str]], index: int) -> bool:
    """A patient's row must never pass for a header, because names can be shared."""
    row = sample[index]
    if cells := _numeric_below(sample, index):
        # "Na" above numbers is sodium, so a missing mark alone proves nothing.
        values = sum(is_number(c) or (is_missing(c.strip("-–—")) and c != "Na") for c in cells)
        return values == len(cells) or (2 * values >= len(cells) and _fits_in(sample, index))
    recurs = any(cell in _below(sample, index, column) for column, cell in enumerate(row))
    return recurs or all(is_number(cell) for cell in row if cell)


def _fits_in(sample: list[list[str]], index: int) -> bool:
    """Whether a number of the row is like those below it, and is not one of 1, 2, 3 as names."""
    own = {column: _number(cell) for column, cell in enumerate(sample[index]) if is_number(cell)}
    if len(own) > 2 and all(b - a == 1 for a, b in itertools.pairwise(own.values())):
        return False
    for column, number in own.items():
        below = [_number(cell) for cell in _below(sample, index, column) if is_number(cell)]
        if below and min(below) <= number <= max(below):
            return True
    return False


def _number(cell: str) -> float:
    return to_number(cell, proven_mark(cell) or ".") or 0.0


def _refuse_totals(totals: dict[str, list[int]], lines: Sequence[int], place: str) -> None:
    """A word such as "total" that also starts rows further up is a category."""
    for word, own in totals.items():
        if word.startswith("sub") or (len(own) == 1 and own[0] in lines[-3:]):
            raise FormatError(f"{place} {own[0]} looks like a row of totals. Delete it.")
