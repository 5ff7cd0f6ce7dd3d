"""What a document is made of. All text is plain, and each writer escapes it in its own way."""

from __future__ import annotations

import collections
import datetime
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fedcomp.core.formatting import printable

# The characters of small print that fit across a page, upright and on its side.
UPRIGHT, SIDEWAYS = 138, 200
# A column's labels wrap past this many characters, and so many stand between two columns.
_LONGEST_LABEL, _GAP = 32, 3


def legible(text: str) -> str:
    """Spells out control characters, which XML cannot hold and which can reorder a line."""
    return printable("".join(" " if unicodedata.category(c) == "Zs" else c for c in text))


@attrs.frozen
class Row:
    label: str
    cells: Sequence[str] = ()
    is_indented: bool = False


def _rows(rows: Iterable[Row | Sequence[str]]) -> list[Row]:
    return [row if isinstance(row, Row) else Row(row[0], row[1:]) for row in rows]


@attrs.frozen(eq=False)
class _Captioned:
    """`Document.numbered` and `Document.marked` fill in the `number` and the `mark`."""

    title: str
    number: int = attrs.field(default=0, kw_only=True)
    mark: str = attrs.field(default="", kw_only=True)

    @property
    def marked_title(self) -> str:
        return f"{self.title} [{self.mark}]" if self.mark else self.title

    @property
    def caption(self) -> str:
        start = f"{type(self).__name__} {self.number}. " if self.number else ""
        return start + self.marked_title


@attrs.frozen
class Table(_Captioned):
    """`header` starts with the heading of the rows' labels. A row may stop short of the rest.

    `legend` has what a journal wants spelled out, such as abbreviations. The terminal omits it.
    If it `is_text`, a page or a sheet sets its cells to the left and lets them wrap.
    """

    header: Sequence[str]
    rows: list[Row] = attrs.field(converter=_rows)
    notes: Sequence[str] = ()
    legend: str = ""
    is_text: bool = False

    @property
    def footnote(self) -> str:
        return " ".join(filter(None, [*self.notes, self.legend]))

    def cells_of(self, row: Row) -> list[str]:
        return [row.label, *row.cells, *[""] * (len(self.header) - 1 - len(row.cells))]

    def headings(self) -> list[str]:
        """The header, legible, and with no place to break a line in a closing "(n = 12)"."""
        parts = [legible(heading).rpartition(" (") for heading in self.header]
        return [
            start + bracket + (end.replace(" ", "\N{NO-BREAK SPACE}") if bracket else end)
            for start, bracket, end in parts
        ]

    def widths(self, room: int = 0) -> list[int]:
        """The characters that each column needs. Long labels wrap, unless there is `room`."""
        needs = []
        for heading, *cells in zip(self.headings(), *map(self.cells_of, self.rows), strict=True):
            # Bold letters and digits are wider than the mean letter, and spaces are narrower.
            words = [len(word) + 2 for word in heading.split(" ")]
            words += [len(word) + 1 for cell in cells for word in cell.split(" ")]
            needs.append(max(4, len(heading) // 2 + 1, *words, *map(len, cells)) + _GAP)
        label, others = needs[0] + _GAP, [min(need, 2 * _LONGEST_LABEL) for need in needs[1:]]
        return [min(label, max(_LONGEST_LABEL, room - sum(others))), *others]

    def split(self, room: int) -> list[Table]:
        """Tables of at most `room` characters across. Each repeats the rows' labels."""
        label, *needs = self.widths()
        starts = [0]
        for index in range(1, len(needs)):
            if label + sum(needs[starts[-1] : index + 1]) > room:
                starts.append(index)
        return [
            attrs.evolve(
                self,
                title=f"{self.title} (continued)" if start else self.title,
                header=[self.header[0], *self.header[1:][start:end]],
                rows=[attrs.evolve(row, cells=row.cells[start:end]) for row in self.rows],
                notes=self.notes if end == len(needs) else (),
                legend=self.legend if end == len(needs) else "",
            )
            for start, end in itertools.pairwise([*starts, len(needs)])
        ]


@attrs.frozen(eq=False)
class Figure(_Captioned):
    """`draw` is given Matplotlib axes of `size` inches. The picture grows to hold their labels."""

    draw: Callable[[Any], None]
    notes: Sequence[str] = ()
    size: tuple[float, float] = (5, 3)

    @property
    def is_small(self) -> bool:
        """Whether several fit side by side."""
        return max(self.size) <= 2

    @property
    def footnote(self) -> str:
        return " ".join(self.notes)


def _items(details: Iterable[Item | str]) -> tuple[Item, ...]:
    return tuple(each if isinstance(each, Item) else Item(each) for each in details)


@attrs.frozen
class Item:
    """Items that follow each other make a list, and `details` make a list within it."""

    text: str
    details: tuple[Item, ...] = attrs.field(default=(), converter=_items)

    def flattened(self, depth: int = 0) -> Iterator[tuple[int, str]]:
        yield depth, self.text
        for detail in self.details:
            yield from detail.flattened(depth + 1)


@attrs.frozen
class Facts:
    """Names with their values, such as the date."""

    pairs: Sequence[tuple[str, str]]


@attrs.frozen
class Section:
    """The title may be empty. A section that `is_caution` stands out."""

    title: str
    blocks: Sequence[Block] = ()
    is_caution: bool = False


# A string is a paragraph.
Block: TypeAlias = str | Item | Facts | Table | Figure | Section


def walk(blocks: Iterable[Block], depth: int = 0) -> Iterator[tuple[int, Block]]:
    """Every block in the order of reading, with the number of titled sections around it."""
    for block in blocks:
        yield depth, block
        if isinstance(block, Section):
            yield from walk(block.blocks, depth + bool(block.title))


@attrs.frozen
class Document:
    """`mark` goes on every page, table and figure. `data` has a DataFrame's rows, unrounded."""

    blocks: Sequence[Block]
    title: str = ""
    mark: str = ""
    data: Sequence[Mapping[str, Any]] = ()
    # For the properties of a file, which must not depend on when it is written.
    date: datetime.datetime = datetime.datetime(2000, 1, 1)

    @property
    def tables(self) -> list[Table]:
        return [block for _, block in walk(self.blocks) if isinstance(block, Table)]

    @property
    def figures(self) -> list[Figure]:
        return [block for _, block in walk(self.blocks) if isinstance(block, Figure)]

    def pages(self) -> list[tuple[int, list[tuple[int, Block]]]]:
        """The `walk`, in stretches of pages that are UPRIGHT or SIDEWAYS.

        Only a wide table turns its page. Its heading and the text that leads up to it go with it.
        """
        blocks, widths, width, is_past_heading = [*walk(self.blocks)], [], UPRIGHT, False
        for _, block in reversed(blocks):
            if isinstance(block, Table):
                width = SIDEWAYS if sum(block.widths()) > UPRIGHT else UPRIGHT
            elif isinstance(block, Figure) or (is_past_heading and not isinstance(block, Section)):
                width = UPRIGHT
            is_past_heading = isinstance(block, Section) and (is_past_heading or bool(block.title))
            widths.append(width)
        runs = itertools.groupby(zip(reversed(widths), blocks, strict=True), lambda pair: pair[0])
        return [(width, [block for _, block in run]) for width, run in runs]

    def rewritten(self, rule: Callable[[Table | Figure], Table | Figure]) -> Document:
        def rewrite(block: Block) -> Block:
            if isinstance(block, Section):
                return attrs.evolve(block, blocks=[*map(rewrite, block.blocks)])
            return rule(block) if isinstance(block, (Table, Figure)) else block

        return attrs.evolve(self, blocks=[*map(rewrite, self.blocks)])

    def marked(self, mark: str) -> Document:
        return attrs.evolve(self, mark=mark).rewritten(lambda each: attrs.evolve(each, mark=mark))

    def numbered(self) -> Document:
        counters: dict[type, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
        return self.rewritten(lambda each: attrs.evolve(each, number=next(counters[type(each)])))
