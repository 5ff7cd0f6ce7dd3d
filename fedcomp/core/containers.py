"""The Python containers that stand for structs."""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core.errors import TypeMismatchError


class SparseTensor(typing.NamedTuple):
    """The parts of a `tf.SparseTensor`, wherever they are not TensorFlow's tensors."""

    indices: Any
    values: Any
    dense_shape: Any


def _is_sparse(kind: type) -> bool:
    is_tensorflows = kind.__module__.startswith("tensorflow.")
    return kind is SparseTensor or (is_tensorflows and kind.__name__.startswith("SparseTensor"))


def fields_of(value: Any) -> list[tuple[str | None, Any]] | None:
    """Returns a container's (name, item) pairs, or None for anything else."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, (tuple, list)):
        return [(None, item) for item in value]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeMismatchError("The keys of a dict that stands for a struct must be strings.")
        return list(value.items())
    if isinstance(value, type) or type(value).__module__.startswith("fedcomp.core."):
        return None
    if _is_sparse(type(value)):  # A tensor, or its spec.
        parts = sys.modules["tensorflow"].nest.flatten(value, expand_composites=True)
        return list(zip(SparseTensor._fields, parts, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [(field.name, getattr(value, field.name)) for field in attrs.fields(type(value))]
    return None


def annotated_fields(kind: Any) -> list[tuple[str, Any]] | None:
    """Returns the (name, annotation) pairs of a NamedTuple, dataclass or attrs class, or None."""
    if not isinstance(kind, type) or kind.__module__.startswith("fedcomp.core."):
        return None
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        names = list(kind._fields)
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        names = [field.name for field in attrs.fields(kind)]
    else:
        return None
    try:
        hints = typing.get_type_hints(kind)
    except (NameError, TypeError) as error:
        raise TypeMismatchError(f"The annotations of {kind.__name__} fail: {error}") from None
    if missing := [name for name in names if name not in hints]:
        raise TypeMismatchError(
            f"{kind.__name__} cannot be a type, because its field {missing[0]} has no annotation. "
            "Annotate each field with a dtype or a type."
        )
    return [(name, hints[name]) for name in names]


def build_container(kind: Any, names: Sequence[str | None], items: Sequence[Any]) -> Any:
    """Returns a `kind` holding the items; with no kind, a dict if all are named, else a tuple."""
    if kind is None:
        kind = OrderedDict if names and None not in names else tuple
    if _is_sparse(kind):
        tf = sys.modules.get("tensorflow")
        return tf.SparseTensor(*items) if tf and tf.is_tensor(items[0]) else SparseTensor(*items)
    if hasattr(kind, "_fields"):
        return kind(*items)
    if issubclass(kind, (tuple, list)):
        return list(items) if issubclass(kind, list) else tuple(items)
    if issubclass(kind, Mapping):
        return (OrderedDict if kind is OrderedDict else dict)(zip(names, items, strict=True))
    # The fields went through the class's converters and validators once already, and those
    # would not accept the traced values that stand in for them.
    instance = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, str(name), item)
    return instance


def to_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """A converter for attrs fields. Given `tuple` itself, mypy rejects the class's arguments."""
    return tuple(items)
