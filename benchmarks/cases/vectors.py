"""The inputs of the encrypted-sum comparisons, the same in every environment."""

import sys

import numpy as np


def make_inputs(clients: int, values: int) -> np.ndarray:
    return np.random.RandomState(0).uniform(-1, 1, (clients, values)).astype(np.float32)


def checked_error(result: np.ndarray, inputs: np.ndarray, tolerance: float) -> float:
    """The largest distance from the float64 sum of the inputs before any rounding."""
    error = float(np.abs(result - inputs.sum(axis=0, dtype=np.float64)).max())
    if result.shape != inputs.shape[1:] or not error <= tolerance:
        sys.exit(f"The sum is off by {error:.1e}, where {tolerance:.1e} is allowed.")
    return error
