"""A document as one HTML page, or as part of a notebook's. It has no script, and loads nothing."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Iterator, Sequence

from fedcomp.analytics.report.document import (
    UPRIGHT,
    Block,
    Document,
    Facts,
    Figure,
    Item,
    Section,
    Table,
    legible,
)
from fedcomp.analytics.report.pictures import picture
from fedcomp.core.formatting import html_page

_WIDEST_TABLE = 170
_PAGE_STYLE = """
body { max-width: 920px; margin: 2rem auto; padding: 0 1rem; background: #fff; }
@media print { body { margin: 0; max-width: none; } }"""
# Each rule is for this class alone, so that a notebook keeps its own look.
_STYLE = """
& { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  overflow-wrap: break-word; }
& h1 { font-size: 1.6em; line-height: 1.25; margin-bottom: .3rem; }
& h2 { font-size: 1.25em; margin: 2.2rem 0 .3rem; break-after: avoid; }
& h3, & figcaption { font-size: 1em; font-weight: 600; margin: .8rem 0 .3rem; break-after: avoid; }
& p { margin: .4rem 0; }
& ul { margin: .3rem 0; padding-left: 1.3rem; }
& li { margin: .2rem 0; break-inside: avoid; }
& li li { color: #454f5d; margin: 0; }
& figure { margin: 1.2rem 0; break-inside: avoid; }
& .scroll { overflow-x: auto; }
& table { border-collapse: collapse; width: 100%; font-size: 14px; table-layout: auto;
  font-variant-numeric: tabular-nums; border-block: 2px solid #1c2430; }
& .wide { font-size: 11.5px; }
& th, & td { padding: .16rem .45rem; text-align: right; }
& td { white-space: nowrap; }
& thead th { border-bottom: 1px solid #1c2430; vertical-align: bottom; }
& tr > :first-child { text-align: left; }
& tbody th { font-weight: 400; min-width: 9em; }
& tbody tr:not(.part) { border-top: 1px solid #e3e7ec; }
& .part th { padding-left: 1.8rem; }
& .text th, & .text td { text-align: left; vertical-align: top; white-space: normal; }
& .note { color: #535e6d; font-size: 13px; }
& .caution { border-left: 4px solid #c98a00; padding-left: 1rem; }
& .small { display: grid; gap: 0 1.5rem; align-items: end;
  grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)); }
& .small figure { margin: .4rem 0; }
& svg { display: block; max-width: 100%; height: auto; zoom: 1.2; }
& dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: .15rem 1.2rem;
  font-size: 14px; overflow-wrap: anywhere; }
& dt { color: #535e6d; }
& dd { margin: 0; white-space: pre-wrap; }
& .mark { position: sticky; top: 0; margin: 0; padding: .3rem; background: #b3261e; color: #fff;
  font-weight: 700; text-align: center; }
@media print { & .scroll { overflow: visible; } & table, & .wide { font-size: 10px; }
  & td { white-space: normal; }
  & .mark { position: fixed; top: 45%; width: 100%; background: none; color: #b3261e;
    font-size: 2.6em; opacity: .25; rotate: -30deg; } }
""".replace("&", ".fedcomp")


def as_html(document: Document) -> str:
    return html_page(_escaped(document.title), _PAGE_STYLE + _STYLE, _body(document))


def as_fragment(document: Document) -> str:
    return "\n".join([f"<style>{_STYLE}</style>", *_body(document)])


def _body(document: Document) -> Iterator[str]:
    yield '<div class="fedcomp">'
    if document.mark:
        yield f'<p class="mark">{_escaped(document.mark)}</p>'
    if document.title:
        yield _tag("h1", document.title)
    yield from _blocks(document.blocks, 2)
    yield "</div>"


def _escaped(text: str) -> str:
    return html.escape(legible(text))


def _tag(name: str, text: str, inside: str = "") -> str:
    return f"<{name}>{_escaped(text)}{inside}</{name}>"


def _list(items: Sequence[Item]) -> str:
    tags = "".join(_tag("li", item.text, _list(item.details)) for item in items)
    return f"<ul>{tags}</ul>" if items else ""


def _blocks(blocks: Iterable[Block], level: int) -> Iterator[str]:
    def kind(block: Block) -> tuple[bool, bool]:
        return isinstance(block, Item), isinstance(block, Figure) and block.is_small

    for (is_list, are_small), run in itertools.groupby(blocks, kind):
        if is_list:
            yield _list([each for each in run if isinstance(each, Item)])
        elif are_small:
            figures = [each for each in run if isinstance(each, Figure)]
            yield f'<div class="small">{"".join(_captioned(each, "") for each in figures)}</div>'
            yield from map(_note, dict.fromkeys(each.footnote for each in figures))
        else:
            for block in run:
                yield from _block(block, level)


def _block(block: Block, level: int) -> Iterator[str]:
    match block:
        case str() if block:
            yield _tag("p", block)
        case Facts(pairs):
            yield from ["<dl>", *(_tag("dt", a) + _tag("dd", b) for a, b in pairs), "</dl>"]
        case Section(title, blocks, is_caution):
            yield '<section class="caution">' if is_caution else "<section>"
            if title:
                yield _tag(f"h{min(level, 3)}", title)
            yield from _blocks(blocks, level + bool(title))
            yield "</section>"
        case Table():
            parts = [block] if block.is_text else block.split(_WIDEST_TABLE)
            yield from (_captioned(part, part.footnote) for part in parts)
        case Figure():
            yield _captioned(block, block.footnote)


def _note(text: str) -> str:
    return f'<p class="note">{_escaped(text)}</p>' if text else ""


def _captioned(block: Table | Figure, note: str) -> str:
    if isinstance(block, Table):
        body = _table(block)
    else:
        tag = f'<svg role="img" aria-label="{_escaped(block.title)}"'
        body = tag + picture(block, "svg").decode().partition("<svg")[2]
    return f"<figure>{_tag('figcaption', block.caption)}\n{body}{_note(note)}</figure>"


def _table(table: Table) -> str:
    header = "".join(f'<th scope="col">{html.escape(name)}</th>' for name in table.headings())
    rows = []
    for row in table.rows:
        kind = ' class="part"' if row.is_indented else ""
        cells = "".join(_tag("td", cell) for cell in table.cells_of(row)[1:])
        rows.append(f'<tr{kind}><th scope="row">{_escaped(row.label)}</th>{cells}</tr>\n')
    wide = ' class="wide"' if sum(table.widths()) > UPRIGHT else ""
    look = ' class="text"' if table.is_text else wide
    return (
        f'<div class="scroll"><table{look}><thead><tr>{header}</tr></thead>\n'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )
