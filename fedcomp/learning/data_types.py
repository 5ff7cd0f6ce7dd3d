"""Infers one type that fits every simulated client's data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc

_ADVICE = (
    "Give each client arrays, tuples or dicts of them, or a list of batches. For anything else, "
    "give each an index, and look its data up inside your function."
)


def infer_data_type(values: Sequence[Any]) -> fc.Type:
    """The size of an array's first axis is left open, as is any on which the clients differ."""
    first = values[0]
    if hasattr(first, "element_spec"):
        return fc.to_type(first)
    if all(isinstance(value, list) for value in values):
        return _list_type(values)
    fields = [_fields(value) for value in values]
    if all(own is None for own in fields):
        return _tensor_type(values)
    structs = [own for own in fields if own is not None]
    if len(structs) < len(values) or any(own.keys() != structs[0].keys() for own in structs):
        raise fc.TypeMismatchError("The clients' data do not all have the same fields.")
    elements = [
        (key if isinstance(key, str) else None, infer_data_type([own[key] for own in structs]))
        for key in structs[0]
    ]
    return fc.StructType(elements, type(first))


def _list_type(values: Sequence[list[Any]]) -> fc.Type:
    items = [item for value in values for item in value]
    if not items:
        raise fc.InvalidValueError("Every client's data is empty.")
    try:
        return fc.SequenceType(infer_data_type(items))
    except fc.TypeMismatchError:  # Not batches, but parts such as [features, labels].
        parts = infer_data_type([tuple(value) for value in values])
        return fc.StructType(parts, list)


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else None


def _tensor_type(values: Sequence[Any]) -> fc.TensorType:
    for value in values:
        # A DataFrame would arrive as a bare array, its columns matched by position.
        is_array = hasattr(value, "__array__") and not hasattr(value, "columns")
        if not is_array and not isinstance(value, (int, float, str, bytes)):
            raise fc.TypeMismatchError(f"A {type(value).__name__} cannot be data. {_ADVICE}")
    arrays = [np.asarray(value) for value in values]
    kinds = {"f" if array.dtype.kind == "f" else array.dtype.kind == "b" for array in arrays}
    is_number = all(isinstance(value, (int, float)) for value in values)
    if len({array.ndim for array in arrays}) > 1 or (len(kinds) > 1 and not is_number):
        found = dict.fromkeys(str(fc.TensorType(a.dtype, [None] * a.ndim)) for a in arrays)
        raise fc.TypeMismatchError(f"The clients' data differ in type: {' and '.join(found)}.")
    axes = zip(*(array.shape for array in arrays), strict=True)
    shape = [sizes[0] if axis and len(set(sizes)) == 1 else None for axis, sizes in enumerate(axes)]
    return fc.TensorType(functools.reduce(np.promote_types, (a.dtype for a in arrays)), shape)
