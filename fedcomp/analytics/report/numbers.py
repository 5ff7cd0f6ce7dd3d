"""Numbers as journals print them: figures that are read together have the same decimals."""

from __future__ import annotations

import decimal
import math
import re
from collections.abc import Sequence

HIDDEN, NO_VALUE = "*", "–"


def count(value: int | None) -> str:
    return HIDDEN if value is None else f"{value:,}"


def decimals_for(spread: float | None) -> int:
    """As many as give `spread` two digits, and one at least if it is under 100."""
    if not spread or spread >= 100:
        return 0 if spread else 1
    return max(1, 1 - math.floor(math.log10(spread)))


def fixed(value: float | None, decimals: int) -> str:
    if value is None:
        return NO_VALUE
    if abs(value) >= 1e15 or decimals > 12:
        return f"{value:.2e}"
    # Halves go away from zero, whatever rounding error a sum has left in the last bits.
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return f"{decimal.Decimal(f'{value:.{decimals + 7}f}'):z,.{decimals}f}"


def percent(share: float) -> str:
    """`share` is out of 100. Only none and all are shown as 0.0 and 100.0."""
    text = fixed(share, 1)
    if 0 < share < 100 and text in ("0.0", "100.0"):
        return "<0.1" if text == "0.0" else ">99.9"
    return text


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def p_phrase(p: float | None) -> str:
    shown = p_value(p) or NO_VALUE
    return f"P < {shown[1:]}" if shown.startswith("<") else f"P = {shown}"


def interval(estimate: str, low: str, high: str) -> str:
    return f"{estimate} ({low} to {high})"


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def is_number(cell: str) -> bool:
    """Whether a spreadsheet holds it with every digit."""
    return bool(re.fullmatch(r"-?(0|[1-9]\d{0,2}(,?\d{3}){0,4})(\.\d+)?", cell, re.ASCII))
