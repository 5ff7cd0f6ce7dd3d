"""A document for the terminal, and as CSV. Neither has its figures."""

from __future__ import annotations

import csv
import io
import textwrap
from collections.abc import Iterator

from fedcomp.analytics.report.document import Block, Document, Facts, Item, Section, Table, walk
from fedcomp.analytics.report.numbers import is_number
from fedcomp.core.formatting import format_table, printable

_WIDTH, _WIDEST_TABLE = 100, 130
# A table that is too wide wraps its labels and headings, but to no fewer characters than these.
_SHORTEST_LABEL, _SHORTEST_HEADING = 38, 12


def _wrapped(text: str, start: str = "", hang: int = 0) -> str:
    """Later lines are indented, so that a user's words cannot pose as a heading or an item."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * (len(start) + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _grid(table: Table) -> list[list[str]]:
    return [
        [f"  {row.label}" if row.is_indented else row.label, *table.cells_of(row)[1:]]
        for row in table.rows
    ]


def _aligned(table: Table) -> str:
    right = range(1, len(table.header))
    text = format_table([table.header, *_grid(table)], right)
    if max(map(len, text.splitlines())) <= _WIDTH or not table.rows:
        return text
    needs = [max(map(len, cells)) for cells in zip(*_grid(table), strict=True)][1:]
    label = max(_WIDTH - sum(need + 2 for need in needs), _SHORTEST_LABEL)
    headings = [
        textwrap.wrap(heading, max(need + 1, _SHORTEST_HEADING), break_long_words=False)
        for heading, need in zip(table.headings(), [label, *needs], strict=True)
    ]
    height = max(map(len, headings))
    padded = [[""] * (height - len(each)) + each for each in headings]
    lines = [[" ".join(part.split()) for part in line] for line in zip(*padded, strict=True)]
    for name, *cells in _grid(table):
        first, *rest = textwrap.wrap(printable(name), label, subsequent_indent="    ") or [""]
        lines += [[first, *cells], *([more, *[""] * len(cells)] for more in rest)]
    return format_table(lines, right)


def _lines(block: Block, depth: int) -> Iterator[str]:
    match block:
        case str() if block:
            yield _wrapped(block)
        case Item():
            for level, text in block.flattened():
                yield _wrapped(text, "    " * level + ("  - " if level else "  * "))
        case Facts(pairs):
            yield from (_wrapped(f"{name}: {value}", "  ", hang=4) for name, value in pairs)
        case Section(title):
            yield ""
            if title:
                yield printable(title)
            if title and not depth:
                yield "-" * min(len(printable(title)), _WIDTH)
        case Table():
            for part in block.split(_WIDEST_TABLE):
                yield from ["", printable(part.caption), _aligned(part)]
                yield from map(_wrapped, part.notes)
            yield ""


def as_text(document: Document) -> str:
    lines = [printable(text) for text in (document.mark, document.title) if text]
    for depth, block in walk(document.blocks):
        for line in _lines(block, depth):
            if line or (lines and lines[-1]):
                lines.append(line)
    return "\n".join(lines).rstrip("\n")


def _inert(cell: str) -> str:
    cell = printable(cell)
    starts_formula = cell.lstrip()[:1] in tuple("=+-@＝＋－＠")
    return f"'{cell}" if starts_formula and not is_number(cell) else cell


def as_csv(document: Document) -> str:
    """The tables, and then all the text. No cell can start a formula in a spreadsheet."""
    grids: list[list[str]] = []
    texts = [document.title]
    for _, block in walk(document.blocks):
        match block:
            case Table():
                rows = [
                    [label, *(c.replace(",", "") if is_number(c) else c for c in cells)]
                    for label, *cells in _grid(block)
                ]
                grids += [[block.mark]] if block.mark else []
                grids += [list(block.header), *rows, []]
                texts.append(f"{block.caption}. {block.footnote}".strip())
            case str(text) | Section(text):
                texts.append(text)
            case Item():
                texts += ["  " * level + text for level, text in block.flattened()]
            case Facts(pairs):
                texts += [f"{name}: {value}" for name, value in pairs]
    out = io.StringIO()
    lines = [*grids, *([text] for text in texts if text)]
    csv.writer(out, quoting=csv.QUOTE_ALL).writerows(map(_inert, line) for line in lines)
    return out.getvalue()
