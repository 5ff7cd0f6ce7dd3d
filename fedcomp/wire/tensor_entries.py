"""The entries of tensors and sequences, whose cells lie in the document's data."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedcomp.core.errors import FormatError, TypeMismatchError
from fedcomp.core.types import STRING, DType
from fedcomp.core.values import Array, Leaf
from fedcomp.wire import limits
from fedcomp.wire.schema import values_pb2 as pb
from fedcomp.wire.table import Reader, Writer, reads, writes
from fedcomp.wire.type_entries import read_dtype, write_dtype

_LENGTH = np.dtype("<u8")
# Each use of a tensor may copy it, so a large one is stored anew before it outruns its budget.
_LARGE_BYTES = 4096
_USES_OF_LARGE = limits.BYTES_PER_STEP // limits.DATA_BYTES_PER_STEP // 2
_STEPS_PER_EMPTY = 4


def append_leaf(writer: Writer, leaf: Leaf) -> int:
    """Adds a tensor or a sequence, without looking for an equal one."""
    if isinstance(leaf, list):
        return writer.append(_write_sequence(writer, leaf))
    message = _describe(_as_array(leaf))
    writer.add_data(_buffers([_as_array(leaf)]))
    return writer.append(message)


@writes(np.ndarray)
def _write_constant(writer: Writer, array: Array) -> int:
    message, buffers, hasher = _describe(array), _buffers([array]), hashlib.sha256()
    for buffer in buffers:
        hasher.update(buffer)
    content = (message.dtype, array.shape, hasher.digest())
    number, is_large = writer.tensors.get(content), sum(map(len, buffers)) > _LARGE_BYTES
    if number is None or (is_large and writer.uses[number] >= _USES_OF_LARGE):
        writer.add_data(buffers)
        number = writer.tensors[content] = writer.append(message)
    writer.uses[number] += 1
    writer.new_uses.append(number)
    return number


def _write_sequence(writer: Writer, elements: list[Any]) -> pb.Sequence:
    if not all(isinstance(each, list) and len(each) == len(elements[0]) for each in elements):
        raise TypeMismatchError("The elements of a sequence are lists of equally many tensors.")
    width = len(elements[0]) if elements else 0
    _check_tensor_count(len(elements) * max(1, width))
    message = pb.Sequence(length=len(elements))
    for index in range(width):
        runs = message.columns.add().runs
        column = (_as_array(element[index]) for element in elements)
        for _, alike in itertools.groupby(column, lambda array: (array.dtype, array.shape)):
            arrays = list(alike)
            runs.add(each=_describe(arrays[0]), count=len(arrays))
            writer.add_data(_buffers(arrays))
    return message


def _check_tensor_count(count: int) -> None:
    limits.require_at_most(count, limits.MAX_SEQUENCE_TENSORS, "the tensors in sequences")


def _as_array(tensor: Any) -> Array:
    if not isinstance(tensor, (np.ndarray, np.generic)) or hasattr(tensor, "mask"):
        raise TypeMismatchError(f"A tensor is a plain array, not a {type(tensor).__name__}.")
    return np.asarray(tensor)


def _describe(array: Array) -> pb.Tensor:
    limits.check_shape(array.shape)
    return pb.Tensor(dtype=write_dtype(array.dtype), shape=array.shape)


def _buffers(arrays: Sequence[Array]) -> list[Any]:
    """Returns the cells of arrays of one dtype as flat bytes, copying only what it must."""
    dtype = arrays[0].dtype
    if dtype.kind not in "OSU":
        little = dtype.newbyteorder("<")
        flat = (np.ascontiguousarray(array, little).reshape(-1) for array in arrays)
        # NumPy takes any byte but 0 for True, and the format only 1.
        return [
            (cells.view(np.uint8) != 0 if dtype.kind == "b" else cells).view(np.uint8)
            for cells in flat
        ]
    strings = [cell for array in arrays for cell in array.flat]
    if not all(isinstance(cell, bytes) for cell in strings):
        raise TypeMismatchError("A tensor of strings is an object array of bytes.")
    return [np.array([*map(len, strings)], _LENGTH).view(np.uint8), b"".join(strings)]


@reads(pb.Tensor)
def _read_tensor(reader: Reader, message: pb.Tensor) -> Array:
    limits.check_shape(message.shape)
    shape = tuple(message.shape)
    return _take_cells(reader, read_dtype(message.dtype), math.prod(shape)).reshape(shape)


@reads(pb.Sequence)
def _read_sequence(reader: Reader, message: pb.Sequence) -> list[list[Array]]:
    reader.sequence_tensors += message.length * max(1, len(message.columns))
    _check_tensor_count(reader.sequence_tensors)
    if not message.columns:
        reader.budget.spend(_STEPS_PER_EMPTY * message.length)
        return [[] for _ in range(message.length)]
    columns = []
    for column in message.columns:
        if sum(run.count for run in column.runs) != message.length:
            raise FormatError("Each column of a sequence needs one tensor an element.")
        columns.append([array for run in column.runs for array in _read_run(reader, run)])
    return [list(element) for element in zip(*columns, strict=True)]


def _read_run(reader: Reader, run: pb.Sequence.Run) -> Iterable[Array]:
    limits.check_shape(run.each.shape)
    shape, size = tuple(run.each.shape), math.prod(run.each.shape)
    if not size:  # Only these cost the sender no bytes.
        reader.budget.spend(_STEPS_PER_EMPTY * run.count)
    cells = _take_cells(reader, read_dtype(run.each.dtype), size * run.count)
    return (row.reshape(shape) for row in cells.reshape(run.count, size))


def _take_cells(reader: Reader, dtype: DType, count: int) -> Array:
    """Returns a flat, read-only array. Numbers share the document's memory."""
    stored = _LENGTH if dtype == STRING else dtype.newbyteorder("<")
    cells: Array = np.frombuffer(reader.take_data(count * stored.itemsize), stored)
    if dtype == STRING:
        lengths = cells.tolist()
        text, cells = reader.take_data(sum(lengths), aligned=False), np.empty(count, object)
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        cells[:] = [bytes(text[start:end]) for start, end in ends]
    elif dtype.kind == "b" and cells.view(np.uint8).max(initial=0) > 1:
        raise FormatError("A bool is stored as 0 or 1.")
    else:
        cells = cells.astype(dtype, copy=not cells.flags.aligned).view(dtype)
    cells.flags.writeable = False
    return cells
