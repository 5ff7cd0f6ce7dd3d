"""Reads delimited text, plain or compressed.

Polars parses the cells. It would pad a short row and misread a stray quotation mark in silence, so
each block's odd lines are first found, and then mended, left out or reported.
"""

from __future__ import annotations

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import attrs
import numpy as np
import polars as pl

from fedcomp.core.errors import FormatError
from fedcomp.core.sources import Notice
from fedcomp.core.text import encoding_of
from fedcomp.core.values import Array
from fedcomp.tables import limits
from fedcomp.tables.layout import SAMPLE_ROWS, Layout, Record
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import is_number
from fedcomp.tables.table import Column, Table

# A tie goes to the first: commas also turn up in numbers and in prose.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_BLOCK_CHARACTERS, _PART_BLOCKS = 2**21, 16
# How many parsed cells are kept: as text, at 16 bytes each, and as numbers, at 8.
_HELD_CELLS, _HELD_NUMBERS = 2**22, 2**24


@attrs.frozen(eq=False, repr=False)
class _Block:
    """Rows that all fit the header, as strict CSV, and the line that each starts on."""

    text: bytes
    lines: Array


def read_delimited(
    opener: Callable[[], IO[bytes]], origin: str, schema: Schema, most: limits.Size
) -> Iterator[Table]:
    """Yields one table, or several parts if `most` allows more rows than can be held."""
    with opener() as file:
        sample = _within_limits(file, origin, most)
    if (encoding := schema.encoding or (encoding_of(sample) if sample else "utf-8")) is None:
        raise _not_text(origin, "UTF-8 or Windows-1252")
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))
    with io.TextIOWrapper(opener(), encoding) as decoded:
        text = _Text(decoded, origin)
        layout = Layout(text.head(schema.names), schema, origin, "line", most)
        mark = schema.decimal or (min(layout.marks) if len(layout.marks) == 1 else None)
        # With no proof either way, 1.234 is a fraction only among commas. 1,234 is unclear.
        expected = mark or ("." if text.separator == "," and not layout.marks else None)
        choice = f"{origin} is {encoding} text, with {_SEPARATORS[text.separator]} between cells"
        choice += f" and decimal {'commas' if mark == ',' else 'points'}." if mark else "."

        in_parts = most.rows > limits.WHOLE.rows

        def table_of(blocks: list[_Block], is_last: bool) -> Table:
            parser = _Parser(blocks, text.separator, layout.width, in_parts)
            columns = [
                Column(
                    name,
                    functools.partial(parser.column, index),
                    expected,
                    is_text=True,
                    read_numbers=functools.partial(parser.numbers, index),
                )
                for index, name in layout.names.items()
            ]
            lines = np.concatenate([block.lines for block in blocks])
            garbled = encoding == "cp1252" and schema.encoding is None
            table = Table(origin, columns, lines, mark, "line", [Notice(choice)], (), garbled)
            return layout.finish(table, is_last)

        blocks: list[_Block] = []
        for block in text.blocks(layout):
            blocks.append(block)
            # Two are held back, so that the last part is long enough to hold any footer.
            if in_parts and len(blocks) == _PART_BLOCKS + 2:
                yield table_of(blocks[:-2], is_last=False)
                del blocks[:-2]
        yield table_of(blocks, is_last=True)


def _within_limits(file: IO[bytes], origin: str, most: limits.Size) -> bytes:
    """Returns the file's first stretch that is not plain ASCII, which shows its encoding."""
    size = feeds = returns = 0
    sample = rest = b""
    while chunk := file.read(limits.MAX_LINE_BYTES):
        size += len(chunk)
        ends = [at for mark in b"\n\r" if (at := chunk.find(mark)) >= 0]
        first_line = len(rest) + min(ends, default=len(chunk))
        limits.require_at_most(origin, first_line, limits.MAX_LINE_BYTES, "bytes a line")
        feeds, returns = feeds + _count(chunk, "\n"), returns + _count(chunk, "\r")
        limits.require_at_most(origin, size, most.text_bytes, "bytes of unpacked text")
        limits.require_at_most(origin, max(feeds, returns) - 1, most.rows, "rows")
        if not ends:
            rest += chunk
            continue
        last = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        is_plain = sample or (rest.isascii() and chunk.isascii())
        if not is_plain and not (lines := rest + chunk[:last]).isascii():
            sample = lines + bytes(-len(lines) % 4)  # In UTF-16 or 32, its last letter is cut.
        rest = chunk[last:]
    return sample or (b"" if rest.isascii() else rest)


def _count(text: bytes, mark: str) -> int:
    """Several times as quick as `bytes.count`."""
    return int(np.count_nonzero(_where(text, mark))) if ord(mark) in text else 0


def _where(text: bytes, mark: str) -> Array:
    return np.asarray(np.frombuffer(text, np.uint8) == ord(mark))


def _count_in_each(rows: pl.Series, body: bytes, mark: str) -> pl.Series:
    """`body` is the rows with their line feeds. Five times as quick as `count_matches`."""
    sizes = rows.str.len_bytes().to_numpy().astype(np.intp) + 1
    marks = _where(body or b"\n", mark).view(np.uint8)
    starts = np.cumsum(sizes) - sizes
    counts = np.add.reduceat(marks, starts, dtype=np.uint8)
    if counts.sum() != np.count_nonzero(marks):  # Some row has more than a byte can count.
        counts = np.add.reduceat(marks, starts, dtype=np.uint32)
    return pl.Series(counts.astype(np.uint32))


def _not_text(place: str, encoding: str) -> FormatError:
    return FormatError(
        f"{place} is not text in {encoding}, nor a table in another known format. Save it as "
        "UTF-8, or give its `encoding` in the schema."
    )


class _Text:
    def __init__(self, file: io.TextIOWrapper, origin: str) -> None:
        self._file, self._origin = file, origin
        self._head: list[str] = []
        self.separator = ","

    def _read(self, size: int = 0) -> str:
        """Whole lines: at least one, unless the file has ended."""
        try:
            text = self._file.read(size) + self._file.readline()
        except UnicodeError:
            raise _not_text(self._origin, self._file.encoding) from None
        if "\0" in text:
            raise _not_text(self._origin, self._file.encoding)
        return text.removeprefix("\ufeff")

    def _record(self, lines: Iterable[str], line: int) -> tuple[list[str], int]:
        """The next row's cells, and how many lines it takes."""
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cause = "a quotation mark is not closed, or a cell is too long."
            raise FormatError(f"{self._origin}, line {line}: {cause}") from None
        limits.require_shape(self._origin, 0, len(cells))
        return cells, reader.line_num

    def head(self, names: Sequence[str]) -> list[Record]:
        def more() -> str:
            self._head.append(self._read())
            return self._head[-1]

        records, at, size = [], 0, 0
        while len(self._head) < SAMPLE_ROWS and (size < 2**20 or len(self._head) < 100) and more():
            size += len(self._head[-1])
        self.separator = _separator(self._head, names)
        lines = itertools.chain(first := list(filter(None, self._head)), iter(more, ""))
        while at < len(first):
            cells, taken = self._record(lines, at + 1)
            records.append((at + 1, cells))
            at += taken
        return records

    def blocks(self, layout: Layout) -> Iterator[_Block]:
        line = layout.first_line
        # With a header of our own, no first row can pass for the start of a compressed file.
        header = self.separator.join(map(str, range(layout.width))).encode() + b"\n"
        first = "".join(self._head[line - 1 :]) + self._read(_BLOCK_CHARACTERS)
        for text in itertools.chain([first], iter(lambda: self._read(_BLOCK_CHARACTERS), "")):
            rows = pl.Series([text]).str.split("\n").explode()
            rows = rows[:-1] if text.endswith("\n") else rows
            is_kept, done = np.ones(len(rows), np.bool_), 0
            mended: dict[int, str] = {}
            odd = self._odd(rows, body := text.encode(), layout).arg_true()
            for at, row in zip(odd.to_list(), rows.gather(odd).to_list(), strict=True):
                if at < done:
                    continue
                later = (rows[index] + "\n" for index in range(at + 1, len(rows)))
                lines = itertools.chain([row + "\n"], later, iter(self._read, ""))
                cells, taken = self._record(lines, line + at)
                done = at + taken
                is_kept[at:done] = False
                if fitted := layout.fit(line + at, cells):
                    quoted = ('"' + cell.replace('"', '""') + '"' for cell in fitted)
                    mended[at], is_kept[at] = self.separator.join(quoted), True
            if not is_kept.all() or mended:
                rows.scatter(list(mended), pl.Series(list(mended.values()), dtype=pl.String))
                body = (rows.filter(is_kept).str.join("\n").item() + "\n").encode()
            lines_kept = (line + np.flatnonzero(is_kept)).astype(np.int32)
            yield _Block(header + body if len(lines_kept) else b"", lines_kept)
            layout.count(len(lines_kept))
            line += max(len(rows), done)

    def _odd(self, rows: pl.Series, body: bytes, layout: Layout) -> pl.Series:
        """Marks each line that is not plainly a row of the table."""
        gap, separator = re.escape(self.separator).replace("\t", "t"), self.separator
        odd = rows.str.contains(rf'^[\s\pC"{gap}]*$')
        if words := re.findall("[A-Za-z0-9]+", " ".join(layout.header)):
            odd |= rows.str.contains("[^A-Za-z0-9]*".join(["^", *words[:9]]))

        def are_well_quoted(lines: pl.Series, never_quoted: str = "") -> pl.Series:
            cell = f'(?:"(?:[^"{never_quoted}]|"")*"|[^"{gap}]*)'
            return lines.str.contains(f"^{cell}(?:{gap}{cell})*$")

        gaps = _count_in_each(rows, body, separator)
        if b'"' in body and len(places := (~are_well_quoted(rows, gap)).arg_true()):
            quoting = rows.gather(places)
            odd.scatter(places.filter(~are_well_quoted(quoting)), True)
            quoting = quoting.str.replace_all('"[^"]*"', "q")
            gaps.scatter(places, quoting.str.count_matches(separator, literal=True))
            rows = rows.clone().scatter(places, quoting)
        odd |= gaps < layout.width - 1
        if (gaps >= layout.width).any():
            used = rows.str.strip_chars_end(separator).str.count_matches(separator, literal=True)
            odd |= used >= layout.width
        for index in layout.unnamed:
            odd |= rows.str.split(separator).list.get(index, null_on_oob=True).fill_null("") != ""
        return odd


class _Parser:
    """Parses a column when it is asked for, along with as many neighbours as can be held.

    Of a part of a long table, just the columns that are used are parsed, and all of them are held.
    """

    def __init__(self, blocks: list[_Block], separator: str, width: int, is_part: bool) -> None:
        self._is_part = is_part
        self._texts = [block.text for block in blocks if block.text]
        self._separator, self._width, self._passes = separator, width, 0
        self._rows = sum(len(block.lines) for block in blocks)
        self._held: dict[int, pl.Series] = {}
        self._numbers: dict[int, Array] = {}

    def _parse(self, text: bytes, **options: Any) -> pl.DataFrame:
        return pl.read_csv(text, separator=self._separator, truncate_ragged_lines=True, **options)

    @functools.cached_property
    def _seem_numbers(self) -> list[int]:
        """Those that `numbers` has yet to try."""
        if self._is_part or len(self._texts) < 2:
            return []
        first = self._parse(self._texts[0], n_rows=100, null_values="NA", ignore_errors=True)
        return [index for index, kind in enumerate(first.dtypes) if kind.is_numeric()]

    def numbers(self, index: int) -> Array | None:
        """Parses a large table's numbers with no text between. None if any cell is in doubt."""
        if index in (untried := self._seem_numbers):
            start, size = untried.index(index), max(_HELD_NUMBERS // self._rows, 1)
            start = max(min(start, len(untried) - size), 0)
            wanted, untried[start : start + size] = untried[start : start + size], []
            with contextlib.suppress(pl.exceptions.ComputeError):
                self._numbers = dict(zip(wanted, self._matrix(wanted), strict=True))
        found = self._numbers.pop(index, None)
        # Where the columns take turns, one that is in use must not keep its neighbours in memory.
        takes_turns = self._rows * self._width > _HELD_NUMBERS
        return found.copy() if found is not None and takes_turns else found

    def _matrix(self, wanted: list[int]) -> Array:
        """A row for each column. One large array is far quicker to get than many smaller ones."""
        kinds = {str(each): pl.Float64 for each in wanted}
        options = {"columns": wanted, "schema_overrides": kinds, "null_values": "NA"}
        matrix, done = np.empty((len(wanted), self._rows)), 0
        for text in self._texts:
            part = self._parse(text, infer_schema=False, **options).to_numpy().T
            matrix[:, done : done + part.shape[1]] = part
            done += part.shape[1]
        assert done == self._rows
        return matrix

    def column(self, index: int) -> pl.Series:
        if not self._texts:
            return pl.Series(dtype=pl.String)
        if (found := self._held.get(index)) is None:
            # Each pass holds more than the last, so the passes are few in any order of asking.
            size = 1 if self._is_part else max(_HELD_CELLS // self._rows, 1) << self._passes // 16
            start, self._held = index - index % size, self._held if self._is_part else {}
            wanted = range(start, min(start + size, self._width))
            frame = pl.concat(
                self._parse(text, columns=wanted, infer_schema=False) for text in self._texts
            )
            assert len(frame) == self._rows
            if size > 1 or self._is_part:
                self._held |= zip(wanted, frame, strict=True)
            self._passes += 1
            found = frame.to_series(index - start)
        return found


def _separator(lines: list[str], names: Sequence[str]) -> str:
    filled = [line.strip() for line in lines if line.strip()]
    is_one_column = len(names) == 1 or (not names and filled and "," not in filled[0])
    if is_one_column and all(re.fullmatch(r"[-+]?\d+,\d+|[^,;\t|]*", line) for line in filled):
        return ";" if any(re.match(r"[-+]?\d+,", line) for line in filled) else ","

    def agreeing_rows(separator: str) -> int:
        lengths, has_names = collections.Counter[int](), False
        try:
            for at, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True)):
                if len(row) > limits.MAX_COLUMNS:
                    return len(lines) + 2  # Refused next, with no more work.
                if len(row) > 1:
                    lengths[len(row)] += 1
                    # A true separator also splits a row of names, which decimal commas do not.
                    has_names = has_names or (at < 30 and all(map(_is_name, row)))
        except csv.Error:
            return 0
        return max(lengths.values(), default=0) + has_names + lengths[len(names)]

    scores = {separator: agreeing_rows(separator) for separator in _SEPARATORS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _is_name(cell: str) -> bool:
    return not any(map(is_number, re.split(r"[\t;|]", cell)))
