"""Lays a stack of matrix products out in polynomials, so that multiplying those gives it.

This is the coefficient encoding of Cheetah (Huang, Lu, Hong and Ding, USENIX Security 2022). With
the values' terms in falling order and the weights' in rising order, one coefficient of the
polynomials' product is the inner product. Several rows of each fit side by side.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedcomp.core.values import Array

DEGREE = 8192


class Sizes(NamedTuple):
    """Of `result[stack, row, column] = sum(values[stack, row, :] * weights[stack, column, :])`."""

    stacks: int
    rows: int
    columns: int
    terms: int

    @property
    def results(self) -> int:
        return self.stacks * self.rows * self.columns


class Tiling(NamedTuple):
    """`tile` is the part of the `whole` that one product of polynomials gives."""

    whole: Sizes
    tile: Sizes

    @property
    def counts(self) -> Sizes:
        """The number of tiles along each axis."""
        return Sizes(*(-(-size // step) for size, step in zip(self.whole, self.tile, strict=True)))

    @property
    def questions(self) -> int:
        """The number of polynomials of weights."""
        counts = self.counts
        return counts.stacks * counts.columns * counts.terms

    @property
    def work(self) -> int:
        """In products of polynomials. The factors are the other steps' measured costs."""
        counts = self.counts
        of_values = counts.stacks * counts.rows * counts.terms
        return math.prod(counts) + 2 * of_values + 16 * self.questions + 24 * counts.results

    def weights_polynomial(self, weights: Array, stack: int, column: int, term: int) -> Array:
        tile = self.tile
        part = _cut(weights, (stack, column, term), (tile.stacks, tile.columns, tile.terms))
        return np.pad(part.reshape(-1), (0, DEGREE - part.size))

    def values_polynomial(self, values: Array, stack: int, row: int, term: int) -> Array:
        tile = self.tile
        part = _cut(values, (stack, row, term), (tile.stacks, tile.rows, tile.terms))
        polynomial = np.zeros(DEGREE, np.uint64)
        spread = polynomial[: part.size * tile.stacks * tile.columns]
        spread.reshape(tile.stacks, tile.rows, -1)[..., : tile.terms] = part[..., ::-1]
        return polynomial

    def results_in(self, stack: int, row: int, column: int) -> tuple[tuple[slice, ...], Array]:
        """Where one product's results belong in the whole, and the powers that hold them."""
        tile, place = self.tile, []
        for index, step, size in zip((stack, row, column), tile, self.whole, strict=False):
            place.append(slice(index * step, min((index + 1) * step, size)))
        stacks, rows, columns = np.ogrid[tuple(slice(part.stop - part.start) for part in place)]
        blocks = (stacks * tile.rows + rows) * tile.stacks * tile.columns
        blocks = blocks + stacks * tile.columns + columns
        return tuple(place), (blocks + 1) * tile.terms - 1


def _cut(array: Array, indices: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    part = array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(indices, shape, strict=True))]
    tile = np.zeros(shape, np.uint64)
    tile[tuple(map(slice, part.shape))] = part
    return tile


@functools.lru_cache(maxsize=256)
def tiling_of(whole: Sizes) -> Tiling:
    """The one with the least work."""
    found = []
    for stacks, rows, columns in itertools.product(*map(_lengths, whole[:3])):
        # Each stack's values also meet the other stacks' weights, in coefficients that are dropped.
        if room := DEGREE // (stacks * stacks * rows * columns):
            found.append(Tiling(whole, Sizes(stacks, rows, columns, min(room, whole.terms))))
    return min(found, key=lambda tiling: tiling.work)


def _lengths(size: int) -> Iterator[int]:
    yield from (2**bits for bits in range(DEGREE.bit_length()) if 2**bits < size)
    yield size
