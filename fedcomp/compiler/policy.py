"""What must stay hidden, and from whom."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import CompileError, InvalidValueError, TypeMismatchError
from fedcomp.core.types import SequenceType, StructType, Type, leaf_types, member_of
from fedcomp.language.computation import PACKED
from fedcomp.language.flow import Flow, Var, path_label
from fedcomp.language.intrinsics.folds import CLEAR_INTRINSICS
from fedcomp.protocols.registry import DEFAULT_FOR_SUMS, sum_protocol_names

Path: TypeAlias = tuple[str | int, ...]


def _to_path(name: Any) -> Path:
    path = name if isinstance(name, tuple) else (name,)
    if not path or not all(type(part) in (str, int) for part in path):
        raise TypeMismatchError(
            f"A policy names a parameter by a string, or a field by a tuple path, not {name!r}."
        )
    return path


def _to_names(names: Iterable[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _to_bounds(bounds: Mapping[Any, Bounds]) -> Mapping[Any, Bounds]:
    if not isinstance(bounds, Mapping) or not all(isinstance(b, Bounds) for b in bounds.values()):
        raise TypeMismatchError('`bounds` maps names to Bounds, as in {"age": Bounds(0, 120)}.')
    return MappingProxyType(dict(bounds))


def _to_noise(noise: Any) -> float | tuple[float, ...] | None:
    if noise is None:
        return None
    scales = tuple(noise) if isinstance(noise, Iterable) else (noise,)
    are_numbers = all(isinstance(s, numbers.Real) and not isinstance(s, bool) for s in scales)
    if not (are_numbers and all(0 <= scale < math.inf for scale in scales) and any(scales)):
        raise InvalidValueError(
            "`noise` is a positive scale, or a tuple with one for each tensor of the sum, of which "
            f"some may be 0. It cannot be {noise!r}."
        )
    return tuple(map(float, scales)) if isinstance(noise, Iterable) else float(noise)


@attrs.frozen(kw_only=True)
class Encryption:
    """The policy that `fhe_pipeline` compiles for. See docs/encryption.md for each field."""

    bounds: Mapping[Any, Bounds] = attrs.field(
        factory=dict, converter=_to_bounds, eq=lambda bounds: frozenset(bounds.items())
    )
    hide_from_clients: tuple[Any, ...] = attrs.field(default=(), converter=_to_names)
    maps: str = "needed"
    hide_sums: bool = False
    allow_clear: tuple[str, ...] = attrs.field(default=(), converter=_to_names)
    min_clients: int = 3
    max_key_bytes: int = 2**30
    sums: str = DEFAULT_FOR_SUMS
    noise: float | tuple[float, ...] | None = attrs.field(default=None, converter=_to_noise)
    max_rows: int = 4000
    block_rows: int = 16
    separate_maps: bool = True

    def __attrs_post_init__(self) -> None:
        for name in (*self.bounds, *self.hide_from_clients):
            _to_path(name)
        if self.maps not in ("needed", "all"):
            raise InvalidValueError(f'`maps` is "needed" or "all", not {self.maps!r}.')
        if self.sums not in (known := sum_protocol_names()):
            raise InvalidValueError(
                f"`sums` is one of {', '.join(map(repr, known))}, not {self.sums!r}. For a "
                "protocol of your own, call fc.protocols.register first."
            )
        for field in ("hide_sums", "separate_maps"):
            if not isinstance(flag := getattr(self, field), bool):
                raise TypeMismatchError(f"`{field}` is True or False, not {flag!r}.")
        for name in self.allow_clear:
            if name not in CLEAR_INTRINSICS:
                raise InvalidValueError(
                    f"`allow_clear` names intrinsics that can run in the clear, which are "
                    f"{', '.join(CLEAR_INTRINSICS)}; {name!r} is not one."
                )
        for field in ("min_clients", "max_key_bytes", "max_rows", "block_rows"):
            if type(getattr(self, field)) is not int or getattr(self, field) < 1:
                raise InvalidValueError(f"`{field}` is a whole number, at least 1.")

    def noise_for(self, tensors: int) -> tuple[float, ...]:
        """The scale for each tensor of a sum, or none at all."""
        return (self.noise,) * tensors if isinstance(self.noise, float) else self.noise or ()


def named_leaves(flow: Flow, name: Any) -> tuple[Var, ...]:
    """Returns the leaves of the parameter or field that a policy names."""
    leaves, within = _find(flow, name)
    if within is not None:
        raise CompileError(f"{name!r} is part of a sequence's elements. Name the whole sequence.")
    return leaves


def _find(flow: Flow, name: Any) -> tuple[tuple[Var, ...], range | None]:
    """For a field of a sequence's elements, gives the sequence and the field's tensors in it."""
    path, source = _to_path(name), flow.source
    spec: Type = source.type_signature.parameter or StructType([])
    if source.parameter_name not in (None, PACKED):
        spec = StructType([(source.parameter_name, spec)])
    start, sequence = 0, None
    for depth, part in enumerate(path):
        struct = member_of(spec)
        if isinstance(struct, SequenceType):
            start, sequence, struct = 0, flow.parameters[start], struct.element
        names = struct.names if isinstance(struct, StructType) else ()
        index = part if isinstance(part, int) else names.index(part) if part in names else -1
        if not isinstance(struct, StructType) or not 0 <= index < len(struct):
            owner = (
                f"{path_label(path[:depth])} has no such field"
                if depth
                else (f"{source.__name__} has no such parameter")
            )
            known = ", ".join(str(i) if own is None else own for i, own in enumerate(names))
            raise CompileError(
                f"The policy names {name!r}, but {owner}. It has: {known or 'none'}.\n"
                'Name a field by a tuple path, as in ("model", "weights").'
            )
        start, spec = start + struct.leaf_offsets[index], struct[index]
    end = start + len(leaf_types(spec))
    return ((sequence,), range(start, end)) if sequence else (flow.parameters[start:end], None)


def hidden_parameters(flow: Flow, policy: Encryption) -> set[Var]:
    hidden = set()
    for name in policy.hide_from_clients:
        for var in named_leaves(flow, name):
            if var.at_clients:
                raise CompileError(
                    f"hide_from_clients names {name!r}, which the clients hold themselves. "
                    "It is for values at the server."
                )
            hidden.add(var)
    return hidden


def parameter_bounds(flow: Flow, policy: Encryption) -> dict[Var, dict[int, Bounds]]:
    """The bounds of each leaf's tensors, by number: a sequence has those of its elements.

    Where two names cover one tensor, the longer path wins.
    """
    found: dict[Var, dict[int, Bounds]] = {}
    for name in sorted(policy.bounds, key=lambda name: len(_to_path(name))):
        leaves, within = _find(flow, name)
        for var in leaves:
            spec = var.member
            count = len(leaf_types(spec.element)) if isinstance(spec, SequenceType) else 1
            numbers = range(count) if within is None else within
            found.setdefault(var, {}).update(dict.fromkeys(numbers, policy.bounds[name]))
    return found
