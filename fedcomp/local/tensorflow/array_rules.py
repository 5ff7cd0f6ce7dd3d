"""TensorFlow's shapes and indexing as tensor operations. Rules are as in `math_rules`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.types import TensorType
from fedcomp.local.tensorflow.emitter import Emitter, UnsupportedError, Value
from fedcomp.local.tensorflow.math_rules import Attributes, Rule, axis_of

_WHOLE = (None, None, 1)
_MAX_GENERATED_SIZE = 2**20
_INT64 = np.dtype(np.int64)


def _check_size(size: int) -> int:
    if size > _MAX_GENERATED_SIZE:
        raise UnsupportedError(f"of more than {_MAX_GENERATED_SIZE:,} elements")
    return size


def _sizes(emit: Emitter, x: Value) -> list[Value]:
    return [
        emit("size", x, axis=axis) if size is None else emit.constant(size, _INT64)
        for axis, size in enumerate(x.shape)
    ]


def _shape(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    if x.type.is_static:
        return emit.constant(x.shape, attributes["out_type"])
    items = tuple(emit.cast(size, attributes["out_type"]) for size in _sizes(emit, x))
    return attrs.evolve(_pack(emit, {"axis": 0}, *items), items=items)


def _size(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    total = emit.constant(1, _INT64)
    for size in _sizes(emit, x):
        total = emit("multiply", total, size)
    return emit.cast(total, attributes["out_type"])


def _pack(emit: Emitter, attributes: Attributes, *parts: Value) -> Value:
    axis = axis_of(attributes["axis"], parts[0].rank + 1)
    return emit("concatenate", *(emit.index(part, axis, None) for part in parts), axis=axis)


def _unpack(emit: Emitter, attributes: Attributes, x: Value) -> list[Value]:
    axis = axis_of(attributes["axis"], x.rank)
    return [emit.index(x, axis, index) for index in range(_check_size(x.size(axis)))]


def _concatenate(emit: Emitter, _: Attributes, *operands: Value) -> Value:
    *parts, axis = operands
    return emit("concatenate", *parts, axis=axis_of(axis.integer(), parts[0].rank))


def _pieces(emit: Emitter, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.size(axis) or min(sizes) < 0:
        raise UnsupportedError("into pieces that do not fit")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [emit.index(x, axis, (start, stop, 1)) for start, stop in ends]


def _split(emit: Emitter, attributes: Attributes, axis: Value, x: Value) -> list[Value]:
    along, count = axis_of(axis.integer(), x.rank), _check_size(attributes["num_split"])
    return _pieces(emit, x, along, [x.size(along) // count] * count)


def _split_unevenly(emit: Emitter, _: Attributes, x: Value, sizes: Value, axis: Value) -> Any:
    along = axis_of(axis.integer(), x.rank)
    rest = x.size(along) - sum(sizes.integers()) - 1
    return _pieces(emit, x, along, [rest if size == -1 else size for size in sizes.integers()])


def _squeeze(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    axes = {axis_of(axis, x.rank) for axis in attributes.get("squeeze_dims", ())}
    axes = axes or {axis for axis in range(x.rank) if x.size(axis) == 1}
    if any(x.size(axis) != 1 for axis in axes):
        raise UnsupportedError("of an axis whose size is not 1")
    return emit("index", x, key=tuple(0 if axis in axes else _WHOLE for axis in range(x.rank)))


def _slice(emit: Emitter, _: Attributes, x: Value, begin: Value, size: Value) -> Value:
    key = []
    for whole, start, length in zip(x.sizes(), begin.integers(), size.integers(), strict=True):
        stop = whole if length == -1 else start + length
        if not 0 <= start <= stop <= whole:
            raise UnsupportedError("outside its tensor")
        key.append((start, stop, 1))
    return emit("index", x, key=tuple(key))


def _strided_slice(emit: Emitter, attributes: Attributes, x: Value, *bounds: Value) -> Value:
    def has(mask: str, position: int) -> bool:
        return bool(attributes.get(f"{mask}_mask", 0) >> position & 1)

    items: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(*(b.integers() for b in bounds), strict=True)):
        if has("ellipsis", i):
            items.append(...)
        elif has("new_axis", i):
            items.append(None)
        elif has("shrink_axis", i):
            items.append(start)
        else:
            items.append(
                (None if has("begin", i) else start, None if has("end", i) else stop, step)
            )
    if ... not in items:
        items.append(...)
    position, given = items.index(...), len(items) - 1 - items.count(None)
    items[position : position + 1] = [_WHOLE] * (x.rank - given)
    if x.items is not None and len(items) == 1 and isinstance(items[0], int):
        return x.items[items[0]]
    return emit("index", x, key=tuple(items))


def _reverse(emit: Emitter, _: Attributes, x: Value, axes: Value) -> Value:
    turned = {axis_of(axis, x.rank) for axis in axes.integers()}
    key = tuple((None, None, -1) if axis in turned else _WHOLE for axis in range(x.rank))
    return emit("index", x, key=key)


def _gather(emit: Emitter, attributes: Attributes, x: Value, indices: Value, axis: Value) -> Value:
    if attributes.get("batch_dims"):
        raise UnsupportedError("with batch_dims")
    along = axis_of(axis.integer(), x.rank)
    if indices.dtype.kind == "i":
        # A negative index is an error in TensorFlow, so it must not count from the end.
        indices = emit.cast(indices, _INT64)
        # Written so that the range of indices that are never negative stays as it is.
        minus_one = emit("maximum", emit("minimum", indices, 0), -1)
        indices = emit("add", indices, emit("multiply", minus_one, _sizes(emit, x)[along]))
    return emit("take", x, indices, axis=along)


def _one_hot(
    emit: Emitter, attributes: Attributes, indices: Value, depth: Value, on: Value, off: Value
) -> Value:
    axis = axis_of(attributes["axis"], indices.rank + 1)
    classes = np.arange(_check_size(depth.integer())).reshape(-1, *[1] * (indices.rank - axis))
    chosen = emit.index(emit.cast(indices, _INT64), axis, None)
    return emit("where", emit("equal", chosen, emit.constant(classes, _INT64)), on, off)


def _tile(emit: Emitter, _: Attributes, x: Value, multiples: Value) -> Value:
    pairs = list(zip(multiples.integers(), x.sizes(), strict=True))
    spaced = emit("reshape", x, shape=tuple(n for _, size in pairs for n in (1, size)))
    repeated = emit("broadcast", spaced, shape=tuple(n for pair in pairs for n in pair))
    return emit("reshape", repeated, shape=tuple(map(math.prod, pairs)))


def _pad(emit: Emitter, _: Attributes, x: Value, widths: Value, fill: Value | None = None) -> Value:
    fill = fill or emit.constant(0, x.dtype)
    for axis, sides in enumerate(widths.known().reshape(x.rank, 2).tolist()):
        before, after = (
            emit("broadcast", fill, shape=(*x.sizes()[:axis], width, *x.sizes()[axis + 1 :]))
            for width in sides
        )
        x = emit("concatenate", before, x, after, axis=axis)
    return x


def _range(emit: Emitter, _: Attributes, start: Value, limit: Value, delta: Value) -> Value:
    if start.dtype.kind not in "iu":
        raise UnsupportedError("of floats")
    numbers = range(start.integer(), limit.integer(), delta.integer())
    _check_size(len(numbers))
    return emit.constant(numbers, start.dtype)


def _filled(number: int) -> Rule:
    def rule(emit: Emitter, _: Attributes, x: Value) -> Value:
        if x.dtype.kind == "U":
            raise UnsupportedError("of strings")
        if x.type.is_static:
            return emit("broadcast", emit.constant(number, x.dtype), shape=x.shape)
        fill = emit.constant(number, x.dtype)
        return emit("where", emit("equal", x, x), fill, fill)

    return rule


def _ensure_shape(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    if not TensorType(x.dtype, attributes["shape"]).admits_shape(x.type.shape):
        raise UnsupportedError("of a size that is unknown")
    return x


ARRAY_RULES: Mapping[str, Rule] = {
    "BroadcastTo": lambda emit, _, x, shape: emit("broadcast", x, shape=tuple(shape.integers())),
    "ConcatV2": _concatenate,
    "EnsureShape": _ensure_shape,
    "ExpandDims": lambda emit, _, x, axis: emit.index(x, axis_of(axis.integer(), x.rank + 1), None),
    "Fill": lambda emit, _, shape, x: emit("broadcast", x, shape=tuple(shape.integers())),
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "OnesLike": _filled(1),
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad,
    "Range": _range,
    "Rank": lambda emit, _, x: emit.constant(x.rank, np.dtype(np.int32)),
    "Reshape": lambda emit, _, x, shape: emit("reshape", x, shape=tuple(shape.integers())),
    "ReverseV2": _reverse,
    "Shape": _shape,
    "ShapeN": lambda emit, attributes, *parts: [_shape(emit, attributes, x) for x in parts],
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_unevenly,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda emit, _, x, axes: emit(
        "transpose", x, axes=tuple(axis_of(axis, x.rank) for axis in axes.integers())
    ),
    "Unpack": _unpack,
    "ZerosLike": _filled(0),
}
