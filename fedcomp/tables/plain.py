"""Serves a table or arrays in the type that a computation declares, with no view."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.types import STRING, SequenceType, StructType, TensorType, Type, leaf_paths
from fedcomp.core.types import leaf_types as leaves_of
from fedcomp.core.values import Array, Leaf, to_tensor
from fedcomp.tables.columns import Reader

BATCH_ROWS = 32

# Given a field's name, or None for all the data, and its type with the rows' axis in front.
Fetch = Callable[[str | None, TensorType], Array]


def cast(values: Array, spec: TensorType, what: str) -> Array:
    """Refuses to lose anything but a float's last digits."""
    if spec.dtype.kind in "biu" and values.dtype.kind in "iuf":
        if values.dtype.kind == "f":
            if not np.all((values == np.rint(values)) & (np.abs(values) < 2**53)):
                raise TypeMismatchError(
                    f"{what} should be {spec}, but has missing, fractional or huge values."
                )
            values = values.astype(np.int64)
        if spec.dtype.kind == "b" and np.isin(values, (0, 1)).all():
            values = values.astype(np.bool_)
    return to_tensor(values, spec, what)


def serve(spec: Type, fetch: Fetch, origin: str) -> list[Leaf]:
    if isinstance(spec, SequenceType):
        return [_batches(spec, fetch, origin)]
    if isinstance(spec, TensorType):
        return [cast(fetch(None, spec), spec, origin)]
    return [
        cast(fetch(name, tensor), tensor, f"{name!r} in {origin}")
        for name, tensor in _fields(spec, origin)
    ]


def _fields(spec: Type, origin: str) -> list[tuple[str | None, TensorType]]:
    if isinstance(spec, TensorType):
        return [(None, spec)]
    fields: list[tuple[str | None, TensorType]] = []
    for path, leaf in zip(leaf_paths(spec), leaves_of(spec), strict=True):
        if not isinstance(path[-1], str) or not isinstance(leaf, TensorType):
            raise TypeMismatchError(
                f"{origin} cannot be read as {spec}. Use a tensor, a struct of tensors named "
                "after its columns or keys, or a sequence of either."
            )
        fields.append((path[-1], leaf))
    assert isinstance(spec, StructType)
    return fields


def _batches(spec: SequenceType, fetch: Fetch, origin: str) -> list[list[Array]]:
    """Elements whose first size is unknown are batches of rows; any others are single rows."""
    fields = _fields(spec.element, origin)
    is_batched = all(tensor.shape and tensor.shape[0] is None for _, tensor in fields)
    arrays = []
    for name, tensor in fields:
        whole = tensor if is_batched else TensorType(tensor.dtype, (None, *(tensor.shape or ())))
        arrays.append(cast(fetch(name, whole), whole, f"{name!r} in {origin}" if name else origin))
    if len({len(array) for array in arrays}) != 1:
        raise TypeMismatchError(f"The arrays in {origin} differ in length, so form no batches.")
    if is_batched:
        starts = range(0, len(arrays[0]), BATCH_ROWS)
        return [[array[start : start + BATCH_ROWS] for array in arrays] for start in starts]
    return [[array[row, ...] for array in arrays] for row in range(len(arrays[0]))]


def from_table(reader: Reader) -> Fetch:
    def fetch(name: str | None, spec: TensorType) -> Array:
        names = reader.names() if name is None else [name]
        matrix = np.stack([_column(reader, each, spec) for each in names], axis=1)
        if spec.shape == () and matrix.size == 1:
            return matrix.reshape(())
        if spec.shape is not None and len(spec.shape) == 1 and 1 in matrix.shape:
            return matrix.reshape(-1)
        return matrix

    return fetch


def _column(reader: Reader, name: str, spec: TensorType) -> Array:
    column = reader.column(name)
    if spec.dtype == STRING:
        texts = column.cells.texts  # In text, spaces after a separator are no part of the cell.
        texts = texts.str.strip_chars_start(" ") if column.is_text else texts
        return texts.to_numpy()[column.cells.codes]
    numbers = reader.numbers(name)
    if spec.dtype.kind in "iu" and np.any(np.abs(numbers) >= 2**53):
        with contextlib.suppress(ValueError, OverflowError):  # `cast` says what is wrong.
            whole = np.array(list(map(int, column.cells.texts)))
            if whole.dtype.kind in "iu":
                return np.asarray(whole[column.cells.codes])
    return numbers
