"""Random numbers from the operating system's secure source, which has no state to copy or seed."""

from __future__ import annotations

import math
import os

import numpy as np

from fedcomp.core import noise
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

UNIFORM_STEP = 2.0**-53
# What the least uniform number gives, rounded up. Range analysis relies on these.
LARGEST_LAPLACE = 36.75
LARGEST_NORMAL = 8.58


def _words(shape: tuple[int, ...]) -> Array:
    return np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64).reshape(shape)


def uniform(like: Array) -> Array:
    """In [0, 1). These functions read only the shape of `like`."""
    return np.asarray((_words(like.shape) >> np.uint64(11)) * UNIFORM_STEP)


def _exponential(like: Array) -> Array:
    return np.asarray(-np.log(1 - uniform(like)))


def laplace(like: Array) -> Array:
    return np.asarray(_exponential(like) - _exponential(like))


def normal(like: Array) -> Array:
    """The Box-Muller transform."""
    return np.asarray(np.sqrt(2 * _exponential(like)) * np.cos(2 * math.pi * uniform(like)))


def discrete_gaussian(like: Array, scale: Array) -> Array:
    if scale.ndim:
        raise InvalidValueError("A discrete Gaussian has one scale for all its draws.")
    return noise.discrete_gaussian(float(scale), like.size, np.float64).reshape(like.shape)


def integers(low: Array, high: Array) -> Array:
    """From `low` to `high`, both included."""
    if np.any(low > high):
        raise InvalidValueError("fc.random.integers needs low < high.")
    # Signed numbers wrap around here, and back in the last lines.
    spans = np.subtract(high, low, dtype=np.uint64, casting="unsafe")
    drawn = _up_to(np.ravel(spans)).reshape(np.shape(spans))
    np.add(drawn, low, out=drawn, dtype=np.uint64, casting="unsafe")
    return drawn.astype(low.dtype)


def _up_to(spans: Array) -> Array:
    """Remainders of words. Drawing again in the last, incomplete run of them leaves no bias."""
    words, sizes = _words(spans.shape), spans + np.uint64(1)
    # A size of 0 stands for all 2**64 words.
    drawn: Array = np.remainder(words, sizes, out=words.copy(), where=sizes != 0)
    if (again := np.flatnonzero(words - drawn > ~spans)).size:
        drawn[again] = _up_to(spans[again])
    return drawn
