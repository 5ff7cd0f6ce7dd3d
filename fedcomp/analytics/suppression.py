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
    hidden = np.ones(counts.shape, np.bool_)
    if not closed[0]:
        known = counts[~closed]
        # Subtraction gives the closed groups' counts together, so they are one more group.
        rest = [known[0] - known[1:].sum(axis=0)] * bool(closed.any())
        hidden[~closed] = _protect(np.vstack([known, *rest]), min_cell)[: len(known)]
    return hidden


def _protect(counts: Array, min_cell: int) -> Array:
    # Zeros under a small total would say which group its few patients are in.
    hidden = is_small(counts, min_cell) | is_small(counts[0], min_cell)
    for block, level in np.argwhere(hidden):
        _hide_rectangle(counts, hidden, block, level)
    while True:
        before = hidden.sum()
        for block in range(len(counts)):
            hidden[block] = protect_line(counts[block], hidden[block], min_cell)
        for level in range(counts.shape[1] if len(counts) > 1 else 0):
            hidden[:, level] = protect_line(counts[:, level], hidden[:, level], min_cell)
        if hidden.sum() == before:
            return hidden


def _hide_rectangle(counts: Array, hidden: Array, block: int, level: int) -> None:
    """Hides three more corners, such that the cell could be one larger and every total the same.

    Two hidden cells in each line are not enough: several lines together can still give one away.
    """
    is_total = (np.arange(len(counts)) == 0)[:, None] | (block == 0)
    # Two of the other corners would have to be one smaller, which a zero cannot be.
    fits = (counts[block] > 0) & (np.where(is_total, counts, counts[:, [level]]) > 0)
    fits[block] = fits[:, level] = False
    if fits.any():
        price = np.where(hidden, 0, counts + counts.sum())
        costs = np.where(fits, price + price[block] + price[:, [level]], np.inf)
        other_block, other_level = divmod(int(np.argmin(costs)), counts.shape[1])
        hidden[np.ix_([block, other_block], [level, other_level])] = True
