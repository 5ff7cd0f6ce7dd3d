"""The operations of a tensor program: each one's parameters, type rule and evaluation.

Nothing converts implicitly: operands share a dtype, which is also the result's unless said below.
Elementwise operands broadcast as in NumPy, integers wrap around, and axes are never negative.

    constant(value)                 no operands; `value` is a read-only array
    cast(dtype)                     as `astype`; undefined for a float that the integer cannot hold
    bounded(bounds)                 `Bounds.apply`
    negative abs sign invert        `invert` is bitwise, and so is `not` on bools
    floor ceil rint trunc sqrt exp expm1 log log1p log2 log10 tanh sin cos arctan      floats only
    isnan isfinite                  floats to bool
    add subtract multiply divide floor_divide remainder power minimum maximum          no bools
    bitwise_and bitwise_or bitwise_xor      bools and integers
    left_shift right_shift          integers
    less less_equal equal not_equal         to bool
    where                           operands: a bool condition, then two choices
    matmul                          as `np.matmul`, vectors and stacks included; no bools
    sum(axes) prod(axes) min(axes) max(axes)        increasing axes, which are dropped
    argmax(axis) argmin(axis)       to int64; the first of equals
    cumsum(axis)
    reshape(shape)                  at most one size is -1
    transpose(axes)
    broadcast(shape)                to a shape with no unknown size
    index(key)                      basic indexing; see `to_python_key`
    concatenate(axis)               one or more operands
    take(axis)                      operands: a table, then integer indices in [-size, size)
    size(axis)                      the size of an axis that is unknown until run, as an int64
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import InvalidValueError, TypeMismatchError
from fedcomp.core.types import STRING, DType, Shape, TensorType, to_dtype
from fedcomp.core.values import Array

Param: TypeAlias = "bool | int | float | str | DType | Array | Bounds | tuple[Param, ...] | None"
Sizes: TypeAlias = tuple[int | None, ...]

MAX_RANK = 31  # NumPy 1.26 allows 32 axes, and batching adds one.
_ANY, _NUMBER, _REAL = "biufcU", "iufc", "iuf"
_KIND_NAMES = {"b": "bools", "i": "integers", "f": "floats", "c": "complex numbers", "U": "strings"}


@attrs.frozen
class OpDef:
    """`infer` takes the operands' types and `evaluate` their arrays, then the params by name."""

    arity: int | None  # None is one or more.
    kinds: str  # The dtype kinds that the first operand may have.
    params: Mapping[str, Callable[[Any], bool]]
    infer: Callable[..., TensorType]
    evaluate: Callable[..., Any]
    elementwise: bool = False


def result_type(name: str, types: Sequence[TensorType], params: Mapping[str, Any]) -> TensorType:
    """Checks one use of an operation, in time that does not grow with the operands' sizes."""
    definition = OPS.get(name)
    if definition is None:
        raise InvalidValueError(f"Tensor programs have no operation {name[:40]!r}.")
    if not (types if definition.arity is None else len(types) == definition.arity):
        raise TypeMismatchError(f"{name} cannot take {len(types)} operands.")
    if params.keys() != definition.params.keys():
        raise InvalidValueError(f"{name} takes the parameters {sorted(definition.params)}.")
    for key, is_valid in definition.params.items():
        if not is_valid(params[key]):
            raise InvalidValueError(f"{name} has an invalid {key}.")
    if types and types[0].dtype.kind not in definition.kinds:
        allowed = " or ".join(word for k, word in _KIND_NAMES.items() if k in definition.kinds)
        raise TypeMismatchError(f"{name} takes {allowed}, not {types[0]}.")
    try:
        result = definition.infer(*types, **params)
    except _Misfit as misfit:
        shown = " and ".join(map(str, types[:8]))
        raise TypeMismatchError(f"{name} cannot take {shown}: {misfit}.") from None
    if len(result.shape or ()) > MAX_RANK:
        raise TypeMismatchError(f"{name} would give more than {MAX_RANK} axes.")
    return result


def to_python_key(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Reads `index`'s key: an int or (start, stop, step) for every axis, and None for a new one."""
    return (*(slice(*item) if isinstance(item, tuple) else item for item in key), ...)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """An unknown size beside a known one is taken to fit it, and is checked when run."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result: list[int | None] = []
    for axis in range(-max(map(len, known)), 0):
        sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
        _require(len(sizes - {None}) <= 1, "the shapes do not broadcast")
        result.append(next(iter(sizes - {None} or sizes or {1})))
    return tuple(result)


class _Misfit(TypeMismatchError):
    """A type rule's reason, to which `result_type` adds the operation and its operands."""


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise _Misfit(reason)


def _sizes(x: TensorType, *axes: int) -> Sizes:
    if x.shape is None:
        raise _Misfit("the number of axes is unknown")
    for axis in axes:
        _require(axis < len(x.shape), f"there is no axis {axis}")
    return x.shape


def _shared_dtype(*types: TensorType) -> DType:
    _require(all(each.dtype == types[0].dtype for each in types), "the dtypes differ")
    return types[0].dtype


def _shared_size(sizes: Sequence[int | None]) -> int | None:
    known = set(sizes) - {None}
    _require(len(known) <= 1, "the sizes do not match")
    return known.pop() if known else None


def _is_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def _is_axis(value: Any) -> bool:
    return _is_int(value) and value >= 0


def _tuple_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: (
        type(value) is tuple and len(value) <= 2 * MAX_RANK and all(map(is_item, value))
    )


def _is_key_item(item: Any) -> bool:
    if type(item) is tuple:
        return len(item) == 3 and all(i is None or _is_int(i) for i in item) and item[2] != 0
    return item is None or _is_int(item)


def _is_constant(value: Any) -> bool:
    if type(value) is not np.ndarray or value.flags.writeable:
        return False
    if value.dtype == object:
        return all(type(item) is bytes for item in value.flat)
    return _is_number_dtype(value.dtype)


def _is_number_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype) and value.kind in "biufc" and value == to_dtype(value)


def _elementwise_type(*types: TensorType) -> TensorType:
    if all(each.shape == types[0].shape and each.dtype == types[0].dtype for each in types):
        return types[0]
    return TensorType(_shared_dtype(*types), broadcast_shapes(*(each.shape for each in types)))


def _predicate_type(*types: TensorType) -> TensorType:
    return TensorType(np.bool_, _elementwise_type(*types).shape)


def _where_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    return TensorType(_shared_dtype(x, y), broadcast_shapes(condition.shape, x.shape, y.shape))


def _cast_type(x: TensorType, dtype: DType) -> TensorType:
    _require(x.dtype.kind != "c" or dtype.kind == "c", "the imaginary part would be lost")
    return TensorType(dtype, x.shape)


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # Other faults leave a NaN or an infinity behind. This one leaves a plausible number.
        with np.errstate(invalid="warn"):
            return x.astype(dtype)
    return x.astype(dtype, copy=False)


def _bounded_type(x: TensorType, bounds: Bounds) -> TensorType:
    bounds.check_type(x)
    return x


def _power(x: Array, y: Array) -> Any:
    if y.dtype.kind == "i" and x.size and np.any(y < 0):
        raise InvalidValueError("An integer has a negative power. Cast it to a float first.")
    return np.power(x, y, dtype=x.dtype)


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    left, right = _sizes(x, 0), _sizes(y, 0)
    _shared_size([left[-1], right[-min(2, len(right))]])
    stack = broadcast_shapes(left[:-2], right[:-2]) or ()
    columns = right[-1:] if len(right) > 1 else ()
    return TensorType(_shared_dtype(x, y), (*stack, *left[-2:-1], *columns))


def _reduced_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    _require(list(axes) == sorted(set(axes)), "the axes must increase")
    return TensorType(x.dtype, [n for axis, n in enumerate(_sizes(x, *axes)) if axis not in axes])


def _extreme_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    _require(all(_sizes(x, axis)[axis] != 0 for axis in axes), "an axis is empty")
    return _reduced_type(x, axes)


def _position_type(x: TensorType, axis: int) -> TensorType:
    return TensorType(np.int64, _extreme_type(x, (axis,)).shape)


def _reshape_type(x: TensorType, shape: tuple[int, ...]) -> TensorType:
    reason = f"it does not fit the shape {list(shape)}"
    given = math.prod(size for size in shape if size != -1)
    _require(shape.count(-1) <= (1 if given else 0), reason)
    if not x.is_static and 0 not in (x.shape or ()):
        known = math.prod(size for size in x.shape or () if size is not None)
        _require(-1 in shape or given % known == 0, reason)
        return TensorType(x.dtype, [None if size == -1 else size for size in shape])
    total = x.size if x.is_static else 0
    _require(total % given == 0 if -1 in shape else total == given, reason)
    return TensorType(x.dtype, [total // given if size == -1 else size for size in shape])


def _transpose_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    sizes = _sizes(x)
    _require(sorted(axes) == list(range(len(sizes))), "each axis must appear once")
    return TensorType(x.dtype, [sizes[axis] for axis in axes])


def _broadcast_type(x: TensorType, shape: tuple[int, ...]) -> TensorType:
    _require(broadcast_shapes(_sizes(x), shape) == shape, f"it does not fit {list(shape)}")
    return TensorType(x.dtype, shape)


def _index_type(x: TensorType, key: tuple[Any, ...]) -> TensorType:
    _require(len(key) - key.count(None) == len(_sizes(x)), "each axis needs one index")
    sizes = iter(_sizes(x))
    shape: list[int | None] = []
    for item in key:
        size = 1 if item is None else next(sizes)
        if item is None:
            shape.append(1)
        elif isinstance(item, tuple):
            shape.append(None if size is None else _slice_length(slice(*item), size))
        else:
            _require(size is None or -size <= item < size, f"the index {item} is out of range")
    return TensorType(x.dtype, shape)


def _slice_length(part: slice, size: int) -> int:
    start, stop, step = part.indices(size)  # `len(range(...))` overflows on a huge declared size.
    return max(0, -((start - stop) // step))


def _concatenate_type(*types: TensorType, axis: int) -> TensorType:
    shapes = [_sizes(each, axis) for each in types]
    _require(len(set(map(len, shapes))) == 1, "the numbers of axes differ")
    shape = [
        _shared_size(sizes) if each != axis else None if None in sizes else sum(sizes)
        for each, sizes in enumerate(zip(*shapes, strict=True))
    ]
    return TensorType(_shared_dtype(*types), shape)


def _take_type(table: TensorType, indices: TensorType, axis: int) -> TensorType:
    _require(indices.dtype.kind in "iu", "indices must be integers")
    sizes = _sizes(table, axis)
    return TensorType(table.dtype, (*sizes[:axis], *_sizes(indices), *sizes[axis + 1 :]))


def checked_indices(indices: Array, size: int) -> Array:
    """NumPy's own error would show the index, and a huge uint64 would wrap into range."""
    if indices.size and not (-size <= int(indices.min()) and int(indices.max()) < size):
        raise InvalidValueError("An index is out of range. Limit it with np.clip.")
    return indices.astype(np.intp, copy=False)


def _take(table: Array, indices: Array, axis: int) -> Array:
    return table[(*[slice(None)] * axis, checked_indices(indices, table.shape[axis]), ...)]


def _size_type(x: TensorType, axis: int) -> TensorType:
    _sizes(x, axis)
    return TensorType(np.int64)


def _ufuncs(
    names: str, kinds: str, infer: Callable[..., TensorType] = _elementwise_type
) -> dict[str, OpDef]:
    ufuncs = {name: getattr(np, name) for name in names.split()}
    return {name: OpDef(f.nin, kinds, {}, infer, f, True) for name, f in ufuncs.items()}


_AXIS = {"axis": _is_axis}
_AXES = {"axes": _tuple_of(_is_axis)}

OPS: Mapping[str, OpDef] = {
    "constant": OpDef(
        0,
        "",
        {"value": _is_constant},
        lambda value: TensorType(value.dtype, value.shape),
        lambda value: value,
    ),
    "cast": OpDef(1, "biufc", {"dtype": _is_number_dtype}, _cast_type, _cast, True),
    "bounded": OpDef(
        1,
        "biuf",
        {"bounds": lambda value: isinstance(value, Bounds)},
        _bounded_type,
        lambda x, bounds: bounds.apply(x),
        True,
    ),
    **_ufuncs("negative add subtract multiply", _NUMBER),
    **_ufuncs("abs sign floor_divide remainder minimum maximum", _REAL),
    **_ufuncs("floor ceil rint trunc sqrt exp expm1 log log1p log2 log10", "f"),
    **_ufuncs("tanh sin cos arctan", "f"),
    **_ufuncs("divide", "fc"),
    **_ufuncs("invert bitwise_and bitwise_or bitwise_xor", "biu"),
    **_ufuncs("left_shift right_shift", "iu"),
    **_ufuncs("isnan isfinite", "f", _predicate_type),
    **_ufuncs("less less_equal", "biuf", _predicate_type),
    **_ufuncs("equal not_equal", _ANY, _predicate_type),
    "power": OpDef(2, _REAL, {}, _elementwise_type, _power, True),
    "where": OpDef(3, "b", {}, _where_type, np.where, True),
    "matmul": OpDef(2, _NUMBER, {}, _matmul_type, np.matmul),
    "sum": OpDef(1, _NUMBER, _AXES, _reduced_type, lambda x, axes: x.sum(axes, x.dtype)),
    "prod": OpDef(1, _NUMBER, _AXES, _reduced_type, lambda x, axes: x.prod(axes, x.dtype)),
    "min": OpDef(1, "biuf", _AXES, _extreme_type, lambda x, axes: x.min(axes)),
    "max": OpDef(1, "biuf", _AXES, _extreme_type, lambda x, axes: x.max(axes)),
    "argmax": OpDef(1, "biuf", _AXIS, _position_type, lambda x, axis: x.argmax(axis)),
    "argmin": OpDef(1, "biuf", _AXIS, _position_type, lambda x, axis: x.argmin(axis)),
    "cumsum": OpDef(
        1,
        _NUMBER,
        _AXIS,
        lambda x, axis: TensorType(x.dtype, _sizes(x, axis)),
        lambda x, axis: x.cumsum(axis, x.dtype),
    ),
    "reshape": OpDef(
        1,
        _ANY,
        {"shape": _tuple_of(lambda size: _is_int(size) and size >= -1)},
        _reshape_type,
        lambda x, shape: x.reshape(shape),
    ),
    "transpose": OpDef(1, _ANY, _AXES, _transpose_type, lambda x, axes: x.transpose(axes)),
    "broadcast": OpDef(1, _ANY, {"shape": _tuple_of(_is_axis)}, _broadcast_type, np.broadcast_to),
    "index": OpDef(
        1,
        _ANY,
        {"key": _tuple_of(_is_key_item)},
        _index_type,
        lambda x, key: x[to_python_key(key)],
    ),
    "concatenate": OpDef(
        None, _ANY, _AXIS, _concatenate_type, lambda *parts, axis: np.concatenate(parts, axis)
    ),
    "take": OpDef(2, _ANY, _AXIS, _take_type, _take),
    "size": OpDef(1, _ANY, _AXIS, _size_type, lambda x, axis: x.shape[axis]),
}


def storage_dtype(dtype: DType) -> DType:
    """The dtype of the arrays that hold a type's values."""
    return np.dtype(object) if dtype == STRING else dtype
