"""A parsed table, before any schema gives its cells a meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.tables.cells import Cells, plain_numbers, tidied, to_numbers
from fedcomp.tables.spelling import limit_of, name_key, proven_mark, tidy

MICROSECONDS_A_DAY = 86_400_000_000


@attrs.frozen(eq=False, repr=False, slots=False)
class Column:
    """`read` gives a series as series.py makes them. It is first called when the column is used.

    `value_labels` maps codes to the source's own names for them. `mark` is the decimal mark that
    text is expected to have. `is_text` tells the series' type without reading it.
    `read_numbers` is a quicker way to text's numbers with decimal points, where it gives any.
    """

    name: str
    read: Callable[[], pl.Series]
    mark: str | None = "."
    value_labels: Mapping[str, str] | None = None
    is_text: bool = False
    read_numbers: Callable[[], Array | None] = lambda: None

    @functools.cached_property
    def dtype(self) -> pl.DataType:
        return pl.String() if self.is_text else self.read().dtype

    @functools.cached_property
    def labels(self) -> Mapping[str, str] | None:
        """Set where the source itself declares categories. It maps each code to its level."""
        if isinstance(self.dtype, pl.Enum):
            return {level: level for level in self.dtype.categories}
        return self.value_labels

    def _values(self) -> pl.Series:
        series = self.read()
        if self.dtype == pl.Duration:
            return pl.Series(series.to_physical().to_numpy() / MICROSECONDS_A_DAY, nan_to_null=True)
        return series

    @functools.cached_property
    def numbers(self) -> Array | None:
        """Set where there is nothing but numbers and missing cells."""
        if self.dtype == pl.String and self.labels is None:
            quick = self.read_numbers() if self.mark == "." else None
            return plain_numbers(self.read(), self.mark) if quick is None else quick
        values = self._values()
        return values.cast(pl.Float64).to_numpy() if values.dtype.is_numeric() else None

    @functools.cached_property
    def cells(self) -> Cells:
        """The cells as they were written."""
        return Cells.of(self._values())

    def take(self, rows: Array) -> Column:
        read = functools.cache(lambda: self.read().gather(rows))
        return attrs.evolve(self, read=read, read_numbers=lambda: None)


@attrs.frozen(eq=False, repr=False, slots=False)
class Table:
    """`lines` has each row's place in the file. `mark` is its decimal mark, if that is known.

    `faults` has a message for each row that did not fit. A table with any must not be analysed.
    `may_be_garbled` is set for text that was taken for Windows-1252 only because it is not Unicode.
    `is_excerpt` is set if the schema's `rows` left out more than titles and footers.
    `is_typed` is set if the source has declared columns, as a database has and a sheet has not.
    """

    origin: str
    columns: Sequence[Column]
    lines: Array
    mark: str | None = "."
    unit: str = "line"
    notices: Sequence[Notice] = ()
    faults: Sequence[str] = ()
    may_be_garbled: bool = False
    is_excerpt: bool = False
    is_typed: bool = False
    _parsed: dict[Column, tuple[Array, str | None]] = attrs.field(factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Array) -> Table:
        columns = [column.take(rows) for column in self.columns]
        return attrs.evolve(self, columns=columns, lines=self.lines[rows])

    @functools.cached_property
    def _by_key(self) -> dict[str, list[Column]]:
        found: dict[str, list[Column]] = {}
        for column in self.columns:
            found.setdefault(name_key(column.name), []).append(column)
        return found

    @functools.cached_property
    def notices_of(self) -> dict[str | None, list[Notice]]:
        found: dict[str | None, list[Notice]] = {}
        for notice in self.notices:
            found.setdefault(notice.column, []).append(notice)
        return found

    def similar(self, name: str) -> list[Column]:
        return self._by_key.get(name_key(name), [])

    def spelled_like(self, name: str) -> list[Column]:
        """An exact name wins over those that differ in case or spacing."""
        similar = self.similar(name)
        return [column for column in similar if column.name == tidy(name)] or similar

    def find(self, name: str) -> Column | None:
        if len(found := self.spelled_like(name)) > 1:
            raise FormatError(
                f"{self.origin} has {len(found)} columns that could be {name!r}. Rename one."
            )
        return found[0] if found else None

    def fault(self, column: Column, rows: Array, cause: str) -> FormatError:
        """Points at the first of the marked rows. The cell is not shown: it is a patient's."""
        found = np.flatnonzero(rows)
        more = f" (and {len(found) - 1:,} more)" if len(found) > 1 else ""
        place = f"{self.origin}, {self.unit} {self.lines[found[0]]}{more}"
        return FormatError(f"{place}, column {column.name!r}: {cause}")

    def numbers_in(self, column: Column) -> Array:
        """Returns a number for each of the column's distinct values, or NaN."""
        if column not in self._parsed:
            self._parsed[column] = self._parse(column)
        return self._parsed[column][0]

    def mark_of(self, column: Column) -> str | None:
        if column.numbers is not None or not column.cells.texts.str.contains("[.,．，]").any():
            return self.mark or "."
        self.numbers_in(column)
        return self._parsed[column][1]

    def _parse(self, column: Column) -> tuple[Array, str | None]:
        cells, texts = column.cells, tidied(column.cells.texts)
        by_point = to_numbers(texts, ".")
        by_comma = np.where(cells.is_typed, by_point, to_numbers(texts, ","))
        proofs = {".": np.isnan(by_comma) > np.isnan(by_point)}
        proofs[","] = np.isnan(by_point) > np.isnan(by_comma)
        marks = [mark for mark, proof in proofs.items() if proof.any()]
        if len(marks) > 1:
            each = [proof[cells.codes] for proof in proofs.values()]
            rows = min(each, key=lambda rows: (np.count_nonzero(rows), -np.argmax(rows)))
            cause = "decimal points and decimal commas are mixed. Use one of them."
            raise self.fault(column, rows, cause)
        if not marks:
            # "<0.1" is typed by hand or by an instrument, and need not follow the other numbers.
            limits = filter(None, map(limit_of, texts.filter(texts.str.contains(r"^\W"))))
            marks = list(marks_among(numeral for _, numeral in limits))
        mark = marks[0] if len(marks) == 1 else self.mark
        if mark is None and (unclear := (by_point < by_comma) | (by_point > by_comma)).any():
            cause = (
                "in a number such as 1,234 or 1.234 the mark could set off decimals or "
                'thousands. Put decimal = "," or decimal = "." in the schema.'
            )
            raise self.fault(column, unclear[cells.codes], cause)
        return by_comma if mark == "," else by_point, mark


_ONE_DIGIT = str.maketrans("23456789", "1" * 8)


def marks_among(cells: Iterable[object]) -> set[str]:
    """The decimal marks that the numbers among these texts prove."""
    # Whether a cell is a number, and in which way, depends on no digit but a leading 0.
    forms = "\0".join(cell for cell in cells if isinstance(cell, str)).translate(_ONE_DIGIT)
    return set(filter(None, map(proven_mark, set(forms.split("\0")))))
