"""Conversion between users' Python values and the flat leaves that programs run on.

A leaf is a tensor or a sequence. A tensor is an `np.ndarray` of exactly its type's dtype (0-d for
a scalar; an object array of `bytes` for strings). A sequence is a list of elements, and each
element is the list of its own tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcomp.core.containers import build_container, fields_of
from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.memory import copy_of
from fedcomp.core.types import (
    STRING,
    SequenceType,
    StructType,
    TensorType,
    Type,
    leaf_types,
    to_type,
)

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Leaf: TypeAlias = Any

_CONVERTIBLE_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}


def to_leaves(value: Any, spec: Type, what: str = "The value") -> list[Leaf]:
    """Checks `value` against an unplaced type and flattens it. Errors never show the value."""
    if isinstance(spec, TensorType):
        return [to_tensor(value, spec, what)]
    if isinstance(spec, StructType):
        items = match_fields(value, spec, what)
        return [
            leaf
            for index, ((name, child), item) in enumerate(zip(spec.elements, items, strict=True))
            for leaf in to_leaves(item, child, field_label(what, name, index))
        ]
    if isinstance(spec, SequenceType):
        if not isinstance(value, Iterable) or isinstance(value, (str, bytes, Mapping)):
            raise _mismatch(what, spec, f"a {type(value).__name__}")
        if isinstance(value, np.ndarray) and value.ndim == 0:
            raise _mismatch(what, spec, "a scalar")
        if hasattr(value, "element_spec") and _is_endless(value):
            raise _mismatch(what, spec, "a dataset that never ends. Limit it with take()")
        return [[to_leaves(item, spec.element, f"{what}[{i}]") for i, item in enumerate(value)]]
    raise TypeMismatchError(f"{what} has type {spec}, which no Python value can stand for.")


def _is_endless(dataset: Any) -> bool:
    """Compares with `tf.data.INFINITE_CARDINALITY`. A dataset's iterator has no cardinality."""
    return hasattr(dataset, "cardinality") and int(dataset.cardinality()) == -1


def field_label(what: str, name: str | None, index: int) -> str:
    return f"{what}[{index}]" if name is None else f"{what}.{name}"


def match_fields(value: Any, spec: StructType, what: str) -> list[Any]:
    """Returns a container's items in the struct's order. Named items are matched by name."""
    fields = fields_of(value)
    if fields is None:
        raise _mismatch(what, spec, f"a {type(value).__name__}")
    given = [name for name, _ in fields]
    if fields and None not in given and (any(spec.names) or isinstance(value, Mapping)):
        if set(given) != set(spec.names):
            raise _mismatch(what, spec, f"one with the fields {', '.join(map(str, given))}")
        by_name = dict(fields)
        return [by_name[name] for name in spec.names]
    if len(fields) != len(spec):
        raise _mismatch(what, spec, f"one with {len(fields)} fields")
    return [item for _, item in fields]


def match_leaves(value: Any, spec: Type, what: str) -> Iterator[tuple[Any, Type, str]]:
    """Takes structs apart, and yields each leaf unconverted, with its type and its label."""
    if not isinstance(spec, StructType):
        yield value, spec, what
        return
    items = zip(spec.elements, match_fields(value, spec, what), strict=True)
    for index, ((name, child), item) in enumerate(items):
        yield from match_leaves(item, child, field_label(what, name, index))


def to_tensor(value: Any, spec: TensorType, what: str = "The value") -> Array:
    """Converts without losing anything but a float's last digits. May share `value`'s memory."""
    if type(value) is np.ndarray and value.dtype == spec.dtype and spec.dtype != STRING:
        array = value
    elif isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise _mismatch(what, spec, "an array with masked cells")
    elif spec.dtype == STRING:
        array = _to_strings(value, spec, what)
    else:
        array = _to_numbers(value, spec, what)
    if not spec.admits_shape(array.shape):
        raise _mismatch(what, spec, f"one of shape {list(array.shape)}")
    return array


def _to_numbers(value: Any, spec: TensorType, what: str) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _mismatch(what, spec, "rows of different lengths") from None
    kind = array.dtype.kind
    if kind in "fO" and spec.dtype.kind in "iuf" and not hasattr(value, "dtype"):
        # NumPy turns Python integers from 2**63 up into floats or objects.
        exact = np.asarray(value, object) if kind == "O" or spec.dtype.kind != "f" else None
        if exact is not None and all(type(item) is int for item in exact.flat):
            array, kind = exact, "i"
    if array.size == 0:
        return np.empty(array.shape, spec.dtype)
    if kind not in _CONVERTIBLE_KINDS[spec.dtype.kind]:
        found = "text" if kind in "US" else type(value).__name__ if kind == "O" else array.dtype
        raise _mismatch(what, spec, str(found))
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise _mismatch(what, spec, f"an integer outside the range of {spec.dtype}")
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(spec.dtype, copy=False)
    except (FloatingPointError, OverflowError):
        raise _mismatch(what, spec, f"a number outside the range of {spec.dtype}") from None


def _to_strings(value: Any, spec: TensorType, what: str) -> Array:
    items = np.asarray(value.numpy() if hasattr(value, "numpy") else value, object)
    strings = []
    for item in items.flat:
        if not isinstance(item, (str, bytes)):
            raise _mismatch(what, spec, type(item).__name__)
        strings.append(item.encode() if isinstance(item, str) else bytes(item))
    return np.array(strings, object).reshape(items.shape)


def _mismatch(what: str, spec: Type, found: str) -> TypeMismatchError:
    return TypeMismatchError(f"{what} should be {spec}, but is {found}.")


def nest(spec: Type, leaves: Iterable[Any]) -> Any:
    """Puts one object a leaf into the Python containers of `spec`."""

    def build(part: Type, rest: Iterator[Any]) -> Any:
        if isinstance(part, StructType):
            return build_container(part.container, part.names, [build(c, rest) for c in part])
        return next(rest)

    return build(spec, iter(leaves))


def unnest(value: Any, type_of_leaf: Callable[[Any], Type]) -> tuple[Type, list[Any]]:
    """The inverse of `nest`: returns a nested value's type and the objects at its leaves."""
    fields = fields_of(value)
    if fields is None:
        return type_of_leaf(value), [value]
    parts = [(name, *unnest(item, type_of_leaf)) for name, item in fields]
    spec = StructType([(name, part) for name, part, _ in parts], type(value))
    return spec, [leaf for _, _, leaves in parts for leaf in leaves]


def from_leaves(spec: Type, leaves: Sequence[Leaf]) -> Any:
    """Returns the value that a user sees: NumPy scalars, arrays of their own, and containers."""
    pairs = zip(leaf_types(spec), leaves, strict=True)
    return nest(spec, (_from_leaf(leaf_type, leaf) for leaf_type, leaf in pairs))


def _from_leaf(spec: Type, leaf: Leaf) -> Any:
    if isinstance(spec, SequenceType):
        return [from_leaves(spec.element, element) for element in leaf]
    return leaf[()] if leaf.ndim == 0 else copy_of(leaf)


def infer_type(value: Any) -> Type:
    """Returns a constant's type. Python numbers take 32 bits, or 64 for an integer that must."""
    return unnest(value, _infer_leaf_type)[0]


def _infer_leaf_type(value: Any) -> Type:
    if hasattr(value, "element_spec"):
        return to_type(value)
    if isinstance(traced := getattr(value, "type", None), TensorType):
        return traced
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return TensorType(value.dtype, value.shape)
    if isinstance(value, bool):
        return TensorType(np.bool_)
    if isinstance(value, int):
        return TensorType(np.int32 if -(2**31) <= value < 2**31 else np.int64)
    if isinstance(value, (float, complex, str, bytes)):
        return TensorType(type(value))
    raise TypeMismatchError(
        f"A {type(value).__name__} cannot be a value in a computation. Use numbers, strings, "
        "arrays, or tuples, dicts and records of those."
    )


def check_leaves(types: Sequence[Type], leaves: Sequence[Leaf], what: str) -> None:
    """Checks leaves that came from another party, converting nothing."""
    if len(types) != len(leaves):
        raise TypeMismatchError(f"{what} should have {len(types)} parts, but has {len(leaves)}.")
    for spec, leaf in zip(types, leaves, strict=True):
        if isinstance(spec, SequenceType) and isinstance(leaf, list):
            element_types = leaf_types(spec.element)
            for element in leaf:
                check_leaves(element_types, element, what)
        elif not isinstance(spec, TensorType) or not isinstance(leaf, np.ndarray):
            raise _mismatch(what, spec, f"a {type(leaf).__name__}")
        elif leaf.dtype != (object if spec.dtype == STRING else spec.dtype) or (
            not spec.admits_shape(leaf.shape)
        ):
            raise _mismatch(what, spec, str(TensorType(leaf.dtype, leaf.shape)))
