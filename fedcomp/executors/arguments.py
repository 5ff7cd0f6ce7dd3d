"""Converts a call's Python arguments to payloads, and its results back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedcomp.core.containers import build_container
from fedcomp.core.errors import CohortError, TypeMismatchError
from fedcomp.core.types import (
    CLIENTS,
    FederatedType,
    StructType,
    TensorType,
    Type,
    member_of,
    placement_of,
)
from fedcomp.core.values import field_label, from_leaves, match_fields, to_leaves, to_tensor
from fedcomp.language.computation import PACKED, ConcreteComputation
from fedcomp.plans.payloads import Bundle, ClientList, Payload, SiteData, StackedRows, input_id

_SMALL_TENSOR = 64  # Copying so many values costs less than checking one array by itself.


def to_payloads(
    computation: ConcreteComputation, argument: Any
) -> tuple[dict[str, Payload], int | None]:
    """Returns a payload for each input, and the number of clients if the arguments tell it."""
    spec, name = computation.type_signature.parameter, computation.parameter_name
    parts = [] if spec is None else _split(argument, spec, "" if name == PACKED else str(name))
    payloads, sizes = {}, {}
    for index, (value, slot, label) in enumerate(parts):
        payload = payloads[input_id(index)] = _to_payload(value, slot, label)
        if isinstance(payload, ClientList):
            sizes[label] = len(payload.rows)
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{label} has {size}" for label, size in sizes.items())
        raise CohortError(f"The arguments hold values for different numbers of clients: {listed}.")
    return payloads, next(iter(sizes.values()), None)


def _split(value: Any, spec: Type, label: str) -> Iterator[tuple[Any, Type, str]]:
    if not isinstance(spec, StructType):
        yield value, spec, label
        return
    items = zip(spec.elements, match_fields(value, spec, label or "The arguments"), strict=True)
    for index, ((name, child), item) in enumerate(items):
        yield from _split(item, child, field_label(label, name, index).removeprefix("."))


def _to_payload(value: Any, spec: Type, label: str) -> Payload:
    member = member_of(spec)
    if isinstance(value, SiteData) and placement_of(spec) is CLIENTS:
        return value
    if not isinstance(spec, FederatedType) or spec.all_equal:
        return Bundle(to_leaves(value, member, label))
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0
    # Iterating a DataFrame would give its column names, and a set has no order of clients.
    is_keyed = isinstance(value, (Mapping, set, frozenset)) or hasattr(value, "columns")
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes)) or is_scalar or is_keyed:
        raise TypeMismatchError(
            f"{label} is {spec}, so it takes a list with one value for each client, "
            f"not a {type(value).__name__}."
        )
    rows = _stacked(value, member)
    return ClientList(
        rows or [to_leaves(each, member, f"{label}[{i}]") for i, each in enumerate(value)]
    )


def _stacked(clients: Any, member: Type) -> StackedRows | None:
    """Converts an array, or a list of like numbers or small arrays, in one go.

    The slow way words any error.
    """
    if not isinstance(member, TensorType) or not member.is_static:
        return None
    kinds = set(map(type, clients)) if isinstance(clients, (list, tuple)) else set()
    if kinds == {np.ndarray} and member.size <= _SMALL_TENSOR:
        are_alike = {each.dtype for each in clients} == {member.dtype}
    else:
        are_alike = len(kinds) == 1 and issubclass(kinds.pop(), (int, float, np.number))
    if type(clients) is not np.ndarray and not are_alike:
        return None
    try:
        array = to_tensor(clients, TensorType(member.dtype, [None, *member.static_shape]))
    except TypeMismatchError:
        return None
    return StackedRows(len(array), [array])


def from_payloads(spec: Type, results: Mapping[int, Payload]) -> Any:
    def build(part: Type, rest: Iterator[Payload]) -> Any:
        if isinstance(part, StructType):
            return build_container(part.container, part.names, [build(c, rest) for c in part])
        return _from_payload(part, next(rest))

    return build(spec, (results[index] for index in range(len(results))))


def _from_payload(spec: Type, payload: Payload) -> Any:
    member = member_of(spec)
    if isinstance(payload, Bundle):
        return from_leaves(member, payload.leaves)
    if not isinstance(payload, ClientList):
        return payload
    if not (isinstance(spec, FederatedType) and spec.all_equal):
        return [None if row is None else from_leaves(member, row) for row in payload.rows]
    for row in payload.rows:
        if row is not None:
            return from_leaves(member, row)
    raise CohortError(f"There is no client to hold the result of type {spec}.")
