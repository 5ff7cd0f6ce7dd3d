"""Named arrays, and the checks that several modules make of their arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import fedcomp as fc

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Arrays: TypeAlias = dict[str, Array]

_WEIGHTS = "weights/"


def to_arrays(weights: Any, what: str) -> Arrays:
    """Copies a user's dict of arrays, in this machine's byte order."""
    if not isinstance(weights, Mapping) or not weights:
        found = "empty" if isinstance(weights, Mapping) else f"a {type(weights).__name__}"
        raise fc.TypeMismatchError(
            f'{what} is a dict of names to arrays, such as {{"kernel": np.zeros(3)}}, '
            f"with at least one entry; this is {found}."
        )
    arrays = {}
    for name, value in weights.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise fc.TypeMismatchError(f"The names in {what} are printable text, not {name!r}.")
        try:
            array = np.asarray(value)
        except ValueError:  # Rows of different lengths.
            array = np.array(None)
        is_masked = isinstance(value, np.ma.MaskedArray) and value.mask.any()
        if array.dtype.kind not in "biuf" or array.itemsize > 8 or is_masked:
            raise fc.TypeMismatchError(
                f"{name!r} in {what} is not an array of real numbers of up to 64 bits."
            )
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


def listed(name: str, value: Any) -> list[str]:
    """One string stands for a list of it, and not of its letters."""
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise fc.TypeMismatchError(f"`{name}` is a list of names, not {value!r}.")
    return items


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, np.bool_)):
        raise fc.TypeMismatchError(f"`{name}` is True or False, not {value!r}.")


def check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise fc.InvalidValueError(f"`{name}` is a whole number, at least {least}, not {value!r}.")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise fc.InvalidValueError(f"`{name}` is a positive number, not {value!r}.")


def check_fraction(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= value < 1:
        raise fc.InvalidValueError(f"`{name}` is at least 0 and less than 1, not {value!r}.")
