"""A count, as a table."""

from __future__ import annotations

from fedcomp.analytics.methods.count.results import Counted
from fedcomp.analytics.report import HIDDEN, Context, Document, Table, count, percent


def document(result: Counted, context: Context) -> Document:
    share = HIDDEN if result.count is None else percent(100 * result.count / (context.rows or 1))
    row = [context.label(result.where), count(result.count), count(context.rows), share]
    notes = ["The threshold was hidden from the sites."] if result.grid else []
    data = [{"condition": result.where, "count": result.count, "rows": context.rows}]
    return Document([Table("Count", ["Condition", "n", "Of", "%"], [row], notes)], data=data)


def methods_sentence(result: Counted, context: Context) -> str:
    return f"We counted the records with {context.label(result.where)}."
