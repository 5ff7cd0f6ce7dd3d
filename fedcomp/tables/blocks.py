"""Makes the matrices that a view asks for."""

from __future__ import annotations

import functools
from typing import assert_never

import numpy as np

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.tables.columns import Reader
from fedcomp.tables.spelling import level_of
from fedcomp.tables.view import (
    Block,
    Comparison,
    Condition,
    Level,
    Number,
    Site,
    Term,
    View,
    columns_in,
)

# 4 GiB of float64.
MAX_CELLS = 2**29

COMPARE: dict[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


class Selection:
    """The usable rows of one site's table."""

    def __init__(self, reader: Reader, view: View, site: str, min_rows: int) -> None:
        self._reader, self._view, self._site, self._min_rows = reader, view, site, min_rows
        self.usable = np.ones(len(reader.table), np.bool_)
        for name in view.complete:
            self.usable &= self._present(name)
        self._is_scarce = functools.cache(self._has_few_values)

    def matrices(self) -> list[Array]:
        blocks = self._view.blocks
        rows = [self._rows(block) for block in blocks]
        pairs = list(zip(blocks, rows, strict=True))
        if sum(len(block.terms) * int(own.sum()) for block, own in pairs) > MAX_CELLS:
            raise InvalidValueError(
                f"The analysis needs more than {MAX_CELLS:,} values at a site. Use fewer columns."
            )
        return [self._matrix(block, own) for block, own in pairs]

    def _rows(self, block: Block) -> Array:
        if block.where is None:
            return self.usable
        return np.logical_and(self.usable, self._term(block.where) == (0 if block.negate else 1))

    def _matrix(self, block: Block, rows: Array) -> Array:
        count = np.count_nonzero(rows)
        matrix = np.full((count + block.sort, len(block.terms)), np.nan, order="F")
        for index, term in enumerate(block.terms):
            matrix[:count, index] = self._term(term)[rows]
        if block.sort:
            matrix.sort(axis=0)
        return matrix

    def _present(self, name: str) -> Array:
        if self._reader.is_category(name):
            return self._reader.levels(name, name in self._view.unlisted).codes >= 0
        return np.asarray(~np.isnan(self._reader.numbers(name)))

    def _has_few_values(self, name: str) -> bool:
        return bool(np.count_nonzero(self._present(name) & self.usable) < self._min_rows)

    def _term(self, term: Term) -> Array:
        # min_rows holds for each column too: a large table may have one value in a rare test.
        if any(map(self._is_scarce, columns_in(term))):
            return np.full(len(self.usable), np.nan)
        match term:
            case Number(column):
                return self._reader.numbers(column)
            case Level(column):
                if not self._reader.schema.rule(column).levels:
                    raise InvalidValueError(f"The view's schema has no levels for {column!r}.")
                codes = self._reader.levels(column, allow_unlisted=True).codes
                return np.where(codes < 0, np.nan, codes)
            case Site(name):
                return np.full(len(self.usable), float(name == self._site))
            case Condition(clauses):
                holds = np.any(
                    [np.all([*map(self._holds, own)], axis=0) for own in clauses], axis=0
                )
                known = np.all([self._present(name) for name in columns_in(term)], axis=0)
                return np.where(known, holds, np.nan)
            case _:
                assert_never(term)

    def _holds(self, comparison: Comparison) -> Array:
        compare, name, value = COMPARE[comparison.operator], comparison.column, comparison.value
        if not isinstance(value, str):
            return np.asarray(compare(self._reader.numbers(name), value))
        found = self._reader.levels(name, allow_unlisted=True)
        level = value if value in found.names else level_of(value)
        index = found.names.index(level) if level in found.names else len(found.names)
        return np.asarray(compare(found.codes, index))
