"""A document for Word, with its figures inside. It needs the `office` extra."""

from __future__ import annotations

import io
import math
import zipfile
from typing import Any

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

_LONGEST_PROPERTY = 255
_FONT_SIZES = {"Normal": 9, "Caption": 10, "Heading 1": 15, "Heading 2": 12, "Heading 3": 10}
_SMALL_PRINT = 7.5
_BULLETS = ("List Bullet", "List Bullet 2", "List Bullet 3")
# In millimetres.
_A4, _MARGIN, _CAPTION_AND_NOTES = (210, 297), 20, 45


def as_word(document: Document) -> bytes:
    word = _blank(document)
    for index, (room, blocks) in enumerate(document.pages() or [(UPRIGHT, [])]):
        _turn(word.add_section() if index else word.sections[0], room > UPRIGHT)
        if document.title and not index:
            word.add_heading(legible(document.title), 1)
        _add_blocks(word, blocks, room)
    file = io.BytesIO()
    word.save(file)
    return _undated(file)


def _turn(page: Any, is_sideways: bool) -> None:
    from docx.enum.section import WD_ORIENT
    from docx.shared import Mm

    page.orientation = WD_ORIENT.LANDSCAPE if is_sideways else WD_ORIENT.PORTRAIT
    page.page_width, page.page_height = map(Mm, sorted(_A4, reverse=is_sideways))


def _add_blocks(word: Any, blocks: list[tuple[int, Block]], room: int) -> None:
    from docx.shared import Pt

    page = word.sections[-1]
    width = page.page_width - page.left_margin - page.right_margin
    for (depth, block), (_, following) in zip(blocks, [*blocks[1:], (0, "")], strict=False):
        match block:
            case str() if block:
                layout = word.add_paragraph(legible(block)).paragraph_format
                layout.keep_with_next = not (isinstance(following, Section) and following.title)
            case Section(title) if title:
                word.add_heading(legible(title), min(depth + 2, 3))
            case Item():
                for level, text in block.flattened():
                    style = _BULLETS[min(level, len(_BULLETS) - 1)]
                    word.add_paragraph(legible(text), style).paragraph_format.space_after = Pt(0)
            case Facts(pairs):
                for name, value in pairs:
                    paragraph = word.add_paragraph(legible(f"{name}: {value}"))
                    paragraph.paragraph_format.space_after = Pt(0)
            case Table():
                for part in block.split(room):
                    _add_caption(word, part)
                    _add_table(word, part, width, room)
                    _add_footnote(word, part)
            case Figure():
                _add_caption(word, block)
                _add_picture(word, block, width)
                _add_footnote(word, block)


def _blank(document: Document) -> Any:
    import docx
    from docx.shared import Mm, Pt, RGBColor

    word = docx.Document()
    properties = word.core_properties
    properties.title = legible(document.title)[:_LONGEST_PROPERTY]
    properties.author = properties.comments = ""
    properties.created = properties.modified = document.date
    for name, size in _FONT_SIZES.items():
        font = word.styles[name].font
        font.name, font.size, font.color.rgb = "Arial", Pt(size), RGBColor(0, 0, 0)
    page = word.sections[0]
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Mm(_MARGIN)
    if document.mark:
        page.header.paragraphs[0].add_run(document.mark).bold = True
    return word


def _undated(archive: io.BytesIO) -> bytes:
    """python-docx gives each part of the file the time of writing."""
    file = io.BytesIO()
    with zipfile.ZipFile(archive) as dated, zipfile.ZipFile(file, "w") as undated:
        for name in dated.namelist():
            undated.writestr(zipfile.ZipInfo(name), dated.read(name), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _add_caption(word: Any, block: Table | Figure) -> None:
    from docx.shared import Pt

    layout = word.add_paragraph(legible(block.caption), "Caption").paragraph_format
    layout.keep_with_next, layout.space_before, layout.space_after = True, Pt(8), Pt(4)


def _add_footnote(word: Any, block: Table | Figure) -> None:
    from docx.shared import Pt

    paragraph = word.add_paragraph()
    paragraph.add_run(legible(block.footnote)).font.size = Pt(8)
    paragraph.paragraph_format.space_before = Pt(4)


def _add_picture(word: Any, figure: Figure, width: int) -> None:
    from docx.shared import Mm

    # In the caption's paragraph, so that no page break parts them.
    paragraph = word.paragraphs[-1]
    paragraph.paragraph_format.keep_together = True
    shape = paragraph.add_run("\n").add_picture(io.BytesIO(picture(figure, "png")))
    height = word.sections[-1].page_height - Mm(2 * _MARGIN + _CAPTION_AND_NOTES)
    scale = min(1, width / shape.width, height / shape.height)
    shape.width, shape.height = int(scale * shape.width), int(scale * shape.height)


def _add_table(word: Any, table: Table, width: int, room: int) -> None:
    from docx.enum.table import WD_ALIGN_VERTICAL
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.shared import Pt

    needs = table.widths(room)
    # Word's sizes are in half points.
    fitting = math.floor(2 * _SMALL_PRINT * room / sum(needs)) / 2
    size = min(max(fitting, _SMALL_PRINT), _FONT_SIZES["Normal"])
    grid = word.add_table(0, len(table.header))
    grid.autofit = False
    for column, need in zip(grid.columns, needs, strict=True):
        column.width = width * need // sum(needs)
    lines = [(table.headings(), False), *((table.cells_of(r), r.is_indented) for r in table.rows)]
    for index, (texts, is_indented) in enumerate(lines):
        row = grid.add_row()
        rules = ["top", "bottom"] if index == 0 else ["bottom"] if index == len(table.rows) else []
        if index == 0:
            # Repeats the header on each page. python-docx has no call for this, nor for borders.
            row._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
        for place, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            paragraph = cell.paragraphs[0]
            run = paragraph.add_run(legible(text) if index else text)
            run.bold, run.font.size = index == 0, Pt(size)
            layout = paragraph.paragraph_format
            layout.space_before = layout.space_after = Pt(1)
            layout.keep_with_next = True
            if place:
                layout.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            elif is_indented:
                layout.left_indent = Pt(10)
            if rules:
                _draw_rules(cell, rules)
            if index == 0:
                cell.vertical_alignment = WD_ALIGN_VERTICAL.BOTTOM


def _draw_rules(cell: Any, sides: list[str]) -> None:
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn

    borders = OxmlElement("w:tcBorders")
    for side in sides:
        borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    cell._tc.get_or_add_tcPr().append(borders)
