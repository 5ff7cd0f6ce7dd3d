"""Named arrays, and the checks that several modules make of their arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

import fedcomp as fc

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Arrays: TypeAlias = dict[str, Array]

_WEIGHTS = "weights/"


def to_arrays(weights: Any, what: str) -> Arrays:
    """Copies a user's dict of arrays, in this machine's byte order."""
    if not isinstance(weights, Mapping) or not weights:
        raise fc.TypeMismatchError(
            f'{what} is a dict of names to arrays, such as {{"kernel": np.zeros(3)}}, '
            f"with at least one entry; this is a {type(weights).__name__}."
        )
    arrays = {}
    for name, value in weights.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise fc.TypeMismatchError(f"The names in {what} are printable text, not {name!r}.")
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise fc.TypeMismatchError(f"{name!r} in {what} is not an array of real numbers.")
        arrays[name] = array.astype(array.dtype.newbyteorder("="), order="C")
    return arrays


def type_of(arrays: Mapping[str, Array]) -> fc.StructType:
    fields = [(name, fc.TensorType(array.dtype, array.shape)) for name, array in arrays.items()]
    return fc.StructType(fields, dict)


def weight_key(name: str) -> str:
    """A weight's name among a party's variables, which also hold the optimiser's slots."""
    return _WEIGHTS + name


def weights_in(variables: Mapping[str, Any]) -> Arrays:
    """Returns copies, so that a framework that trains in place cannot change a state."""
    return {
        key.removeprefix(_WEIGHTS): np.array(value)
        for key, value in variables.items()
        if key.startswith(_WEIGHTS)
    }


def check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise fc.InvalidValueError(f"`{name}` is a whole number, at least {least}, not {value!r}.")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise fc.InvalidValueError(f"`{name}` is a positive number, not {value!r}.")


def check_fraction(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= value < 1:
        raise fc.InvalidValueError(f"`{name}` is at least 0 and less than 1, not {value!r}.")
