"""One Document, and a writer for each format. It knows nothing of any analysis.

def document(result, context):
    row = [context.label(result.exposure), fixed(result.odds_ratio, 2), p_value(result.p)]
    return Document([Table("Common odds ratio", ["Exposure", "Odds ratio", "P"], [row])])
"""

from fedcomp.analytics.report.context import Context
from fedcomp.analytics.report.document import Document, Facts, Figure, Item, Row, Section, Table
from fedcomp.analytics.report.excel import as_excel
from fedcomp.analytics.report.latex import as_latex
from fedcomp.analytics.report.numbers import HIDDEN, NO_VALUE, count, fixed, p_value, percent
from fedcomp.analytics.report.page import as_html
from fedcomp.analytics.report.text import as_csv, as_text
from fedcomp.analytics.report.word import as_word

__all__ = [
    "HIDDEN",
    "NO_VALUE",
    "Context",
    "Document",
    "Facts",
    "Figure",
    "Item",
    "Row",
    "Section",
    "Table",
    "as_csv",
    "as_excel",
    "as_html",
    "as_latex",
    "as_text",
    "as_word",
    "count",
    "fixed",
    "p_value",
    "percent",
]
