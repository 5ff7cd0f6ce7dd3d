"""A model's weights: the role of each, and the flat vectors in which a round handles them."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import ArraysCodec, Vector
from fedcomp.learning.arrays import Arrays, listed
from fedcomp.learning.groups import WEIGHTS, Group, Role, Variables, variable_key
from fedcomp.learning.weights import Structure

# Up to so many weights, wide words cost next to nothing. They keep the digits of a linear model
# whose coefficients differ by many powers of ten.
_SMALL_MODEL = 2**12
# Batch normalisation's statistics, as Keras and PyTorch name them. TensorFlow adds ":0".
_USUAL_BUFFER = re.compile(r"(moving_mean|moving_variance|running_mean|running_var)(:\d+)?$")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _select(names: Iterable[str], patterns: str | Iterable[str], option: str) -> set[str]:
    """A pattern that matches nothing is an error: a misspelt `local` would send the layer away."""
    names, selected = dict.fromkeys(names), set[str]()
    for pattern in listed(option, patterns):
        is_plain_name = pattern in names and not set(pattern) & set("*?[")
        found = [pattern] if is_plain_name else [n for n in names if _matches(n, pattern)]
        if not found:
            raise fc.InvalidValueError(
                f"The pattern {pattern!r} in `{option}` matches none of: {', '.join(names)}."
            )
        selected.update(found)
    return selected


def assign_roles(
    weights: Arrays, *, buffers: Iterable[str], local: Iterable[str], frozen: Iterable[str]
) -> dict[str, Role]:
    chosen = {
        Role.LOCAL: _select(weights, local, "local"),
        Role.FROZEN: _select(weights, frozen, "frozen"),
        Role.AVERAGED: _select(weights, buffers, "buffers"),
    }
    for name, array in weights.items():
        if array.dtype.kind == "b":
            chosen[Role.FROZEN].add(name)
        elif array.dtype.kind != "f" or _USUAL_BUFFER.search(name):
            chosen[Role.AVERAGED].add(name)
    roles = {
        name: next((role for role in chosen if name in chosen[role]), Role.STEPPED)
        for name in weights
    }
    if Role.STEPPED not in roles.values():
        raise fc.InvalidValueError(
            "No weight is left to train together: each is an integer, a buffer, local or frozen."
        )
    return roles


def assign_bounds(
    names: list[str], bounds: fc.Bounds | Mapping[str, fc.Bounds] | None
) -> dict[str, fc.Bounds]:
    """The first pattern that matches wins. A weight that none matches gets no bounds."""
    by_pattern = {"*": bounds} if isinstance(bounds, fc.Bounds) else bounds or {}
    if not isinstance(by_pattern, Mapping) or not all(
        isinstance(item, fc.Bounds) for item in by_pattern.values()
    ):
        raise fc.TypeMismatchError(
            '`bounds` is a Bounds, or maps patterns to them, as in {"conv*": Bounds(-1, 1)}.'
        )
    _select(names, by_pattern, "bounds")
    found = {n: next((b for p, b in by_pattern.items() if _matches(n, p)), None) for n in names}
    return {name: first for name, first in found.items() if first is not None}


def _flat_bounds(bounds: fc.Bounds, shapes: Iterable[tuple[int, ...]]) -> fc.Bounds:
    def flat(part: Any) -> Any:
        if part is None or not part.ndim:
            return part
        return np.concatenate([np.broadcast_to(part, shape).ravel() for shape in shapes])

    return fc.Bounds(flat(bounds.low), flat(bounds.high), step=flat(bounds.step), clip=bounds.clip)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Layout:
    """With `in_float64`, the arithmetic on updates is in float64, whatever the weights' dtype."""

    initial: Arrays
    structure: Structure
    roles: dict[str, Role]
    bounds: dict[str, fc.Bounds] = attrs.field(factory=dict)
    in_float64: bool = False

    def __attrs_post_init__(self) -> None:
        for name, array in self.initial.items():
            if self.roles[name] is not Role.FROZEN and not np.isfinite(array).all():
                raise fc.BoundsError(
                    f"The initial weight {name!r} holds NaN or infinity. If it is a constant, "
                    "such as an attention mask, name it in `frozen`."
                )
        for name, bounds in self.bounds.items():
            bounds.check_type(fc.TensorType(np.float64, self.initial[name].shape))
            if np.any(bounds.low > 0) or np.any(bounds.high < 0):
                raise fc.InvalidValueError(
                    f"`bounds` limit the change in {name!r}, not its value, so {bounds} must "
                    "include 0."
                )
        # So that a round can take each vector as it is, and the weights are held only once.
        for group in self._groups.values():
            vector = attrs.evolve(group.vector, finite=False)
            self.initial.update(vector.split(vector.join(self.initial, "`initial_weights`")))

    def names(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def describe(self, name: str) -> str:
        array = self.initial[name]
        shape = f"[{','.join(map(str, array.shape))}]" if array.ndim else ""
        return f"{self.structure.dtype_of(name, array)}{shape}, {self.roles[name]}"

    @functools.cached_property
    def is_small(self) -> bool:
        return sum(self.initial[name].size for name in self.names(Role.STEPPED)) <= _SMALL_MODEL

    @functools.cached_property
    def _groups(self) -> dict[str, Group]:
        members: dict[tuple[Role, str, fc.Bounds | None], dict[str, tuple[int, ...]]] = {}
        for name, array in sorted(self.initial.items(), key=lambda item: item[1].size):
            alike = (self.roles[name], self.structure.dtype_of(name, array), self.bounds.get(name))
            members.setdefault(alike, {})[name] = array.shape
        groups = {}
        for index, ((role, dtype, bounds), shapes) in enumerate(members.items()):
            vector = Vector(dtype, shapes, finite=role is not Role.FROZEN)
            is_precise = self.is_small or bounds or self.in_float64
            work = np.promote_types(vector.storage, np.float64 if is_precise else np.float32)
            bounds = bounds and _flat_bounds(bounds, shapes.values())
            groups[f"{role}{index}"] = Group(role, vector, bounds, work)
        return groups

    def groups(self, *roles: Role) -> dict[str, Group]:
        """With no roles, all of them."""
        return {key: group for key, group in self._groups.items() if group.role in (roles or Role)}

    def by_variable(self, kind: str, *roles: Role) -> dict[str, Group]:
        """The groups, by the key of their variable of this kind."""
        return {variable_key(kind, key): group for key, group in self.groups(*roles).items()}

    def codec(self, *roles: Role) -> ArraysCodec:
        """The weights as `train` has them, of which those of `roles` are in the vectors."""
        vectors = {key: group.vector for key, group in self.by_variable(WEIGHTS, *roles).items()}
        return ArraysCodec(vectors, self.structure.tree_of(self.initial))

    def weights(self, *roles: Role) -> Variables:
        groups = self.groups(*roles).items()
        return Variables.merged(Variables.of(WEIGHTS, key, g, self.initial) for key, g in groups)

    def slot(self, slot: str, value: float = 0.0) -> Variables:
        """An array for each stepped weight, filled with `value`."""

        def filled(group: Group) -> Arrays:
            first = np.array(value, group.slot_dtype)
            return {n: np.broadcast_to(first, shape) for n, shape in group.vector.shapes.items()}

        groups = self.groups(Role.STEPPED).items()
        return Variables.merged(Variables.of(slot, key, g, filled(g)) for key, g in groups)
