"""Real numbers as the words of a run's sum. Every machine decodes a total to the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import Array
from fedcomp.learning.groups import Group

# With its tag, a piece fills a vector of 2**20 words. Longer ones would only take more memory.
PIECE = 2**20 - 16
_SHORTEST = 1024
_UNITS = (2.0**32, 2.0**-16, 2.0**-64)
_LARGEST, _LEAST_RANGE = 2.0**80, 2.0**-60
# A tensor's step is at most 2**-23 of its summed range, so its total is within 2**24 steps.
_STEP_BITS, _HALF_WORD = 23, 26


def padded_length(words: int) -> int:
    """The server knows the model's size anyway."""
    return -(-words // _SHORTEST) * _SHORTEST


def pieces(flat: Array, size: int = PIECE) -> Iterator[Array]:
    return (flat[start : start + size] for start in range(0, len(flat), size))


def fits_wide(values: Array) -> Array:
    return np.asarray(np.abs(values) < _LARGEST)


def check_wide(values: Array) -> None:
    if not fits_wide(values).all():
        raise fc.BoundsError("A buffer or a change in a weight is NaN, or over 1e24.")


def encode_wide(values: Array) -> Array:
    """Three words for each value, which keep it to within 2**-65."""
    check_wide(values)
    words, rest = np.empty((len(values), len(_UNITS)), np.int64), values
    for place, unit in enumerate(_UNITS):
        words[:, place] = whole = np.rint(rest / unit)
        rest = rest - whole * unit
    return words.reshape(-1)


def decode_wide(total: Array) -> Array:
    high, middle, low = total.reshape(-1, len(_UNITS)).T
    # Parts of opposite signs cancel first, while they are whole numbers.
    carried = (low + 2**47) >> 48
    low, middle = low - (carried << 48), middle + carried
    carried = (middle + 2**47) >> 48
    middle, high = middle - (carried << 48), high + carried
    return np.asarray(high * _UNITS[0] + (middle * _UNITS[1] + low * _UNITS[2]))


def ranges_of(group: Group, update: Array, weight: float) -> Array:
    """For each tensor, a power of two above its largest change times `weight`."""
    largest = group.reduce_tensors(update, lambda rows: np.maximum(rows.max(1), -rows.min(1)))
    reach = np.maximum(largest.astype(np.float64) * weight * (1 + 2.0**-20), _LEAST_RANGE)
    return np.asarray(np.where(np.isfinite(reach), np.ldexp(1.0, np.frexp(reach)[1]), np.inf))


def steps_for(summed_ranges: Array) -> Array:
    return np.asarray(np.ldexp(1.0, np.frexp(summed_ranges)[1] - 1 - _STEP_BITS))


def scale(group: Group, flat: Array, factors: Array) -> None:
    """Multiplies each tensor by its own factor, in place."""
    tensors = group.vector.split(flat).values()
    for tensor, factor in zip(tensors, factors.astype(flat.dtype), strict=True):
        tensor *= factor


def pack(steps: Array) -> Array:
    """Rounds them. Each word holds one value from the first half, and one from the second."""
    counts = np.rint(steps).astype(np.int32)
    words: Any = counts[: (len(steps) + 1) // 2].astype(np.int64)
    words[: len(steps) // 2] += np.left_shift(counts[len(words) :], _HALF_WORD, dtype=np.int64)
    return np.asarray(words)


def unpack(total: Array, out: Array) -> None:
    high = (total + (1 << _HALF_WORD - 1)) >> _HALF_WORD
    out[len(total) :] = high[: len(out) // 2]
    high <<= _HALF_WORD
    out[: len(total)] = total - high
