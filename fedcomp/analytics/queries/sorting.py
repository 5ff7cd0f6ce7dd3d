"""Sorting is most of the work of a large table's quantiles."""

from __future__ import annotations

import numpy as np
import polars as pl

from fedcomp.core.values import Array

# NumPy 2 sorts with vector instructions. NumPy 1, which Concrete needs, is slower than Polars.
_NUMPY_IS_QUICK = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
_FEW = 2000


def present(values: Array) -> Array:
    return values[~is_missing] if (is_missing := np.isnan(values)).any() else values


def present_in_order(values: Array) -> Array:
    """From the least, without those that are missing."""
    if _NUMPY_IS_QUICK or len(values) < _FEW:
        values = np.sort(values)
        return values[: np.searchsorted(values, np.nan)]
    # As whole numbers, floats sort twice as quickly, and only the negative ones come backwards.
    bits = pl.Series(present(values).astype(np.float64, copy=False).view(np.int64))
    ordered = bits.sort(multithreaded=False).to_numpy()
    if negatives := np.searchsorted(ordered, 0):
        ordered = np.concatenate([ordered[:negatives][::-1], ordered[negatives:]])
    return ordered.view(np.float64)
