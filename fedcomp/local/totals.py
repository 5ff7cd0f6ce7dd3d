"""Sums in the clear that never wrap around."""

from __future__ import annotations

import numpy as np

from fedcomp.core.errors import ResultOverflowError, TypeMismatchError
from fedcomp.core.memory import zeroed_array
from fedcomp.core.types import TensorType
from fedcomp.core.values import Array


class Total:
    """A running sum of up to 2**31 tensors, kept wider than its result."""

    def __init__(self, result: TensorType) -> None:
        self._result = result
        dtype, shape = result.dtype, result.static_shape
        wide = np.int64 if dtype.kind in "iu" else np.promote_types(dtype, np.float64)
        self._low: Array = zeroed_array(result.size, wide).reshape(shape)
        # No dtype is wider than a 64-bit integer, so its upper halves are added on their own.
        self._high = np.zeros(shape, np.int64) if dtype.name in ("int64", "uint64") else None

    def add(self, value: Array) -> None:
        self.add_rows(value[np.newaxis])

    def add_rows(self, rows: Array) -> None:
        if self._high is not None:
            self._high += (rows >> np.array(32, rows.dtype)).astype(np.int64).sum(0)
            rows = (rows & np.array(2**32 - 1, rows.dtype)).astype(np.int64)
        self._add_low(rows)

    def merge(self, other: Total) -> None:
        """Both stay wide, so that a part of a sum never overflows or rounds by itself."""
        if other._result != self._result:
            raise TypeMismatchError(f"A partial sum should be {self._result}, not {other._result}.")
        if self._high is not None and other._high is not None:
            self._high += other._high
        self._add_low(other._low[np.newaxis])

    def _add_low(self, rows: Array) -> None:
        try:
            with np.errstate(over="raise", invalid="ignore"):
                self._low += rows[0] if len(rows) == 1 else rows.sum(0, self._low.dtype)
        except FloatingPointError:
            raise self._overflow() from None

    def result(self) -> Array:
        dtype = self._result.dtype
        if dtype.kind not in "iu":
            try:
                with np.errstate(over="raise", under="ignore"):
                    return self._low.astype(dtype)
            except FloatingPointError:
                raise self._overflow() from None
        limits = np.iinfo(dtype)
        if self._high is None:
            self._check(self._low, limits.min, limits.max)
            return self._low.astype(dtype)
        high = np.asarray(self._high + (self._low >> 32))
        self._check(high, limits.min >> 32, limits.max >> 32)
        return np.asarray((high << 32) | (self._low & (2**32 - 1))).astype(dtype)

    def _check(self, values: Array, least: int, most: int) -> None:
        if values.size and (values.min() < least or values.max() > most):
            raise self._overflow()

    def _overflow(self) -> ResultOverflowError:
        return ResultOverflowError(
            f"The sum does not fit {self._result.dtype}. Cast the values to a wider dtype first."
        )
