"""Numbers as the whole words that are summed, with no need to know their size beforehand."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fedcomp.core.values import Array

BITS = 52
# A float is three words, in these units.
_UNITS = (2.0**14, 2.0**-38, 2.0**-90)
WORDS_A_FLOAT = len(_UNITS)
LARGEST_FLOAT = 2.0**64
# In bits. The server sees a sum's length, which must not tell one small set's size from another's.
_NARROWEST_COUNT = 13


def from_floats(values: Array) -> Array:
    words, rest = np.empty((WORDS_A_FLOAT, values.size), np.int64), values.reshape(-1)
    for index, unit in enumerate(_UNITS):
        steps = np.rint(rest / unit)
        words[index], rest = steps, rest - steps * unit
    return words.reshape(-1)


def to_floats(words: Array) -> Array:
    high, middle, low = words.reshape(WORDS_A_FLOAT, -1)
    # Carrying first keeps shares that cancel from costing any digits.
    half = 1 << (BITS - 1)
    carry = (low + half) >> BITS
    low, middle = low - (carry << BITS), middle + carry
    carry = (middle + half) >> BITS
    middle, high = middle - (carry << BITS), high + carry
    return np.asarray(high * _UNITS[0] + (middle * _UNITS[1] + low * _UNITS[2]))


def from_symmetric(matrix: Array) -> Array:
    """Only the upper triangle need be summed."""
    return np.asarray(matrix[np.triu_indices(len(matrix))])


def to_symmetric(triangle: Array) -> Array:
    size = math.isqrt(2 * len(triangle))
    matrix, upper = np.empty((size, size)), np.triu_indices(size)
    matrix[upper] = matrix.T[upper] = triangle
    return matrix


def _shifts(most: int | None) -> Array:
    width = BITS if most is None else max(most.bit_length(), _NARROWEST_COUNT)
    return np.arange(0, BITS - width + 1, width)


def from_counts(counts: Array, most: int | None) -> Array:
    """Several to a word, if it is known that no total over all the sites exceeds `most`."""
    if most is not None and counts.max(initial=0) > most:
        raise ValueError("A count is larger than its total can be.")
    shifts = _shifts(most)
    lanes = np.zeros((len(shifts), -(-counts.size // len(shifts))), np.int64)
    lanes.reshape(-1)[: counts.size] = counts.reshape(-1)
    return np.asarray((lanes << shifts[:, None]).sum(axis=0))


def to_counts(words: Array, most: int | None, size: int) -> Array:
    shifts = _shifts(most)
    lanes = words >> shifts[:, None]
    lanes[:-1] -= lanes[1:] << np.diff(shifts)[:, None]
    return np.asarray(lanes.reshape(-1)[:size])


def from_integer(number: int, count: int) -> list[int]:
    """A whole number of any size that fits `count` words."""
    sign, size = (-1 if number < 0 else 1), abs(number)
    assert size >> (BITS * count) == 0
    return [sign * ((size >> (BITS * index)) & ((1 << BITS) - 1)) for index in range(count)]


def to_integer(words: Sequence[int]) -> int:
    return sum(word << (BITS * index) for index, word in enumerate(words))
