"""Whole objects to bytes, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.errors import FedcompError, FormatError, TypeMismatchError
from fedcomp.core.types import Type
from fedcomp.core.values import Leaf, from_leaves
from fedcomp.language.computation import Computation, ConcreteComputation
from fedcomp.language.polymorphism import PolymorphicComputation
from fedcomp.plans.checker import check_plan
from fedcomp.plans.plan import Plan

# Importing a module of entries registers its readers and writers.
from fedcomp.wire import (  # noqa: F401
    envelope,
    node_entries,
    plan_entries,
    program_entries,
    version_1,
)
from fedcomp.wire.envelope import Bytes, Kind
from fedcomp.wire.table import Reader, Writer, shown_text
from fedcomp.wire.tensor_entries import append_leaf
from fedcomp.wire.value_entries import Value

_ROOTS: dict[Kind, Any] = {
    Kind.COMPUTATION: ConcreteComputation,
    Kind.PLAN: Plan,
    Kind.TYPE: Type,
    Kind.VALUE: Value,
    Kind.LEAF: (np.ndarray, list),
}
_TOO_DEEP = "It is nested more deeply than the format allows, or contains itself."


def encode_plan(plan: Plan) -> bytes:
    return _encode(Kind.PLAN, plan)


def decode_plan(data: Bytes) -> Plan:
    """Raises FormatError unless the plan is well formed. Whether it is safe is another matter."""
    plan: Plan = _decode(bytes(data), Kind.PLAN)
    return plan


def encode_type(spec: Type) -> bytes:
    return _encode(Kind.TYPE, spec)


def decode_type(data: Bytes) -> Type:
    spec: Type = _decode(data, Kind.TYPE)
    return spec


def encode_leaf(leaf: Leaf) -> bytes:
    """Copies a tensor's or a sequence's cells once, if they are contiguous."""
    return b"".join(leaf_pieces(leaf))


def leaf_pieces(leaf: Leaf) -> list[Any]:
    """The bytes of `encode_leaf`, as buffers that share the leaf's memory."""
    writer = Writer()
    append_leaf(writer, leaf)
    return envelope.pieces(Kind.LEAF, writer.table.SerializeToString(), writer.data)


def decode_leaf(data: Bytes) -> Leaf:
    """Returns read-only arrays that share the memory of `data`, which must not change after."""
    return _decode(data, Kind.LEAF)


def encode(value: Any) -> bytes:
    """Takes a computation, a plan, a type, or nested containers of tensors."""
    for kind in (Kind.COMPUTATION, Kind.PLAN, Kind.TYPE):
        if isinstance(value, _ROOTS[kind]):
            return _encode(kind, value)
    if isinstance(value, PolymorphicComputation):
        raise TypeMismatchError(
            f"{value.__name__} has no declared types, so it is traced anew for each call and "
            "there is nothing to save. Give its decorator the parameters' types."
        )
    if isinstance(value, Computation):
        raise TypeMismatchError(f"A {type(value).__name__} is not made of building blocks.")
    try:
        return _encode(Kind.VALUE, Value.of(value))
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None


def decode(data: bytes, allow_python: frozenset[str] = frozenset()) -> Any:
    found = _decode(data, None, is_file=True, allow_python=allow_python)
    return from_leaves(found.type, found.leaves) if isinstance(found, Value) else found


def _encode(kind: Kind, value: Any) -> bytes:
    if not isinstance(value, _ROOTS[kind]):
        raise TypeMismatchError(f"Expected a {kind.name.lower()}, not a {type(value).__name__}.")
    writer = Writer()
    try:
        writer.put(value)
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None
    except FedcompError:
        raise
    except ValueError as error:  # Protobuf's, for a number too large or text that is not Unicode.
        raise FormatError(f"The format cannot hold this {kind.name.lower()}: {error}") from None
    data = envelope.wrap(kind, writer.table.SerializeToString(), writer.data)
    # Reading it back puts the limits in one place, and finds a fault while the original exists.
    copy = _decode(data, kind)
    if kind is not Kind.VALUE and _digest(copy) != _digest(value):
        raise FormatError(f"This {kind.name.lower()} would not be the same when it is read back.")
    return data


def _digest(value: Any) -> bytes:
    return bytes((value.node if isinstance(value, ConcreteComputation) else value).digest)


def _decode(
    document: Bytes,
    expected: Kind | None,
    is_file: bool = False,
    allow_python: frozenset[str] = frozenset(),
) -> Any:
    kind, table, data = envelope.unwrap(document)
    if expected is not None and kind is not expected:
        raise FormatError(
            f"The document holds a {kind.name.lower()}, not a {expected.name.lower()}."
        )
    value = Reader(table, data, is_file, allow_python).read()
    if not isinstance(value, _ROOTS[kind]):
        raise FormatError(f"The document does not end with the {kind.name.lower()} that it names.")
    if kind is Kind.PLAN:
        try:
            check_plan(value)
        except FormatError as error:
            raise FormatError(shown_text(error.message)) from None
    return value
