"""Hides small counts, and enough others that no total gives one back by subtraction."""

from __future__ import annotations

import numpy as np

from fedcomp.analytics.session import Array


def is_small(counts: Array | int, min_cell: int) -> Array:
    """Zero is not small: it describes nobody."""
    return np.logical_and(np.greater(counts, 0), np.less(counts, min_cell))


def protect_line(counts: Array, hidden: Array, min_cell: int) -> Array:
    """Given a known total, hides more until two cells or more, and min_cell rows, are hidden."""
    hidden = hidden.copy()
    for index in np.argsort(np.where(counts == 0, np.inf, counts), kind="stable"):
        if not hidden.any() or (hidden.sum() > 1 and counts[hidden].sum() >= min_cell):
            break
        hidden[index] = True
    return hidden


def protect_table(counts: Array, closed: Array, min_cell: int) -> Array:
    """Returns what to hide of counts by block (all rows first, then each group) and by level.

    The counts of a `closed` block are not known, and stay hidden.
    """
    counts = np.where(closed[:, None], min_cell, counts)
    hidden = is_small(counts, min_cell) | closed[:, None]
    while True:
        before = hidden.sum()
        for block in range(len(counts)):
            hidden[block] = protect_line(counts[block], hidden[block], min_cell)
        for level in range(counts.shape[1] if len(counts) > 1 else 0):
            hidden[:, level] = protect_line(counts[:, level], hidden[:, level], min_cell)
        if hidden.sum() == before:
            return np.asarray(hidden)
