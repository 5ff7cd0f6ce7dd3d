"""A workbook with each table on a sheet, and the text on a last one. It needs `office`."""

from __future__ import annotations

import functools
import io
from typing import Any

from fedcomp.analytics.report.document import Document, Facts, Item, Section, Table, legible, walk
from fedcomp.analytics.report.numbers import is_number


def as_excel(document: Document) -> bytes:
    """A number is stored as it is shown, so no cell has digits that the report lacks."""
    import xlsxwriter

    file = io.BytesIO()
    book = xlsxwriter.Workbook(file, {"in_memory": True})
    book.set_properties({"created": document.date})
    style = functools.cache(lambda **properties: book.add_format(properties))

    def put(sheet: Any, row: int, column: int, text: str, **properties: Any) -> None:
        # With the prefix, text does not become a formula even when its cell is edited.
        text, look = legible(text), style(quote_prefix=True, **properties)
        if text.startswith("<r>"):  # XlsxWriter would copy it into the file as XML.
            sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], look)
        elif text:
            sheet.write_string(row, column, text, look)

    def add_sheet(name: str) -> Any:
        sheet = book.add_worksheet(name)
        sheet.fit_to_pages(1, 0)
        if document.mark:
            sheet.set_header(f"&C{document.mark}")
        return sheet

    def add_table(table: Table, section: str) -> None:
        sheet = add_sheet(f"Table {len(book.worksheets()) + 1}")
        put(sheet, 0, 0, table.caption, bold=True)
        put(sheet, 1, 0, section)
        for column, (name, width) in enumerate(zip(table.header, table.widths(), strict=True)):
            side = "right" if column and not table.is_text else "left"
            put(sheet, 2, column, name, bold=True, top=1, bottom=1, align=side, text_wrap=True)
            sheet.set_column(column, column, width)
        for line, row in enumerate(table.rows, 3):
            put(sheet, line, 0, row.label, indent=int(row.is_indented), text_wrap=True)
            for column, text in enumerate(row.cells, 1):
                if table.is_text:
                    put(sheet, line, column, text, text_wrap=True)
                elif is_number(text):
                    decimals = len(text.partition(".")[2])
                    look = style(num_format=f"#,##0.{'0' * decimals}".rstrip("."))
                    sheet.write_number(line, column, float(text.replace(",", "")), look)
                else:
                    put(sheet, line, column, text, align="right")
        for line, note in enumerate([*table.notes, table.legend], len(table.rows) + 4):
            put(sheet, line, 0, note)
        sheet.freeze_panes(3, 0)

    section, pairs = "", [(document.title, document.mark)]
    for _, block in walk(document.blocks):
        match block:
            case Table():
                add_table(block, section)
            case Section(title) if title:
                section = title
                pairs.append((title, ""))
            case str() if block:
                pairs.append(("", block))
            case Item():
                pairs += [("", f"{'  ' * level}• {text}") for level, text in block.flattened()]
            case Facts():
                pairs += block.pairs
    sheet = add_sheet("Record")
    sheet.set_column(0, 0, 36)
    sheet.set_column(1, 1, 100)
    for line, (name, value) in enumerate(pairs):
        put(sheet, line, 0, name, bold=not value, text_wrap=True, valign="top")
        put(sheet, line, 1, value, text_wrap=True, valign="top")
    book.close()
    return file.getvalue()
