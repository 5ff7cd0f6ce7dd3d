"""A view of a table in words: the rows that it takes, and all that it reads of them."""

from __future__ import annotations

import json

from fedcomp.core.errors import FedcompError
from fedcomp.expressions.nodes import to_text
from fedcomp.tables.view import parse_view


def describe_view(text: str) -> list[str]:
    """Leaves nothing out. What it has no words for, it quotes."""
    try:
        view = parse_view(text)
    except FedcompError:
        return [f"as this view says: {text}"]
    lines = []
    if view.keep:
        lines.append(f"only rows where {' and '.join(f'({to_text(n)})' for n in view.keep)}")
    if view.terms:
        lines.append(f"for each row that has them all: {'; '.join(map(to_text, view.terms))}")
    if view.columns is not None:
        lines.append(f"only the columns {', '.join(view.columns)}")
    if view.names_only:
        lines.append("only the names of columns, and no levels")
    if view.schema.document:
        lines.append(f"by this schema: {json.dumps(view.schema.document, ensure_ascii=False)}")
    return lines
