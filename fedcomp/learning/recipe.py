"""What a process does with each weight, and who holds it."""

from __future__ import annotations

import enum
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import Arrays, listed, type_of, weight_key
from fedcomp.learning.mechanism import Mechanism
from fedcomp.learning.optimizers import Optimizer
from fedcomp.learning.privacy import DifferentialPrivacy
from fedcomp.learning.state import State

# With the default max_examples, 40 bits a client: one plain modulus for any cohort in practice.
DEFAULT_BOUNDS = fc.Bounds(-8, 8, step=2**-16, clip=True)
MAX_EXAMPLES = 2**20
# Batch normalisation's statistics, as Keras and PyTorch name them. TensorFlow adds ":0".
_USUAL_BUFFER = re.compile(r"(moving_mean|moving_variance|running_mean|running_var)(:\d+)?$")


class Role(enum.StrEnum):
    STEPPED = "stepped"
    AVERAGED = "averaged"
    LOCAL = "local"
    FROZEN = "frozen"


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _select(names: Iterable[str], patterns: str | Iterable[str], option: str) -> set[str]:
    """A pattern that matches nothing is an error: a misspelt `local` would send the layer away."""
    names, selected = list(names), set[str]()
    for pattern in listed(option, patterns):
        found = [name for name in names if _matches(name, pattern)]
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
    """The first pattern that matches wins."""
    by_pattern = {"*": bounds} if isinstance(bounds, fc.Bounds) else bounds or {}
    if not isinstance(by_pattern, Mapping) or not all(
        isinstance(own, fc.Bounds) for own in by_pattern.values()
    ):
        raise fc.TypeMismatchError(
            '`bounds` is a Bounds, or maps patterns to them, as in {"conv*": Bounds(-1, 1)}.'
        )
    _select(names, by_pattern, "bounds")
    return {
        name: next((b for p, b in by_pattern.items() if _matches(name, p)), DEFAULT_BOUNDS)
        for name in names
    }


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Recipe:
    """A party's variables are its weights and their optimiser slots, in one flat dict."""

    initial: Arrays
    roles: dict[str, Role]
    bounds: dict[str, fc.Bounds]
    metrics: dict[str, fc.Bounds]
    optimizer: Optimizer
    privacy: DifferentialPrivacy | None
    hidden: bool
    max_examples: int

    def __attrs_post_init__(self) -> None:
        for name, array in self.initial.items():
            if self.roles[name] is not Role.FROZEN and not np.isfinite(array).all():
                raise fc.BoundsError(
                    f"The initial weight {name!r} holds NaN or infinity. If it is a constant, "
                    "such as an attention mask, name it in `frozen`."
                )
        for name, bounds in self.bounds.items():
            bounds.check_type(fc.TensorType(np.float64, self.initial[name].shape))
            self.weighted_bounds(name)
        if self.privacy and self.hidden:
            raise fc.InvalidValueError(
                "With `privacy` the server adds the noise, so it must see the sum, which "
                "hide_model keeps from it. Choose one."
            )
        if self.privacy and (buffers := self.names(Role.AVERAGED)):
            raise fc.InvalidValueError(
                f"With `privacy`, {', '.join(buffers)} would be averaged without noise. Name them "
                "in `local` or `frozen`, or use a normalisation that keeps no statistics."
            )

    def names(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def mechanism(self) -> Mechanism | None:
        privacy = self.privacy
        return Mechanism(privacy.clip_norm, privacy.noise_multiplier) if privacy else None

    def weighted_bounds(self, name: str) -> fc.Bounds:
        """The bounds of an update times its client's examples, which is what gets summed."""
        bounds = self.bounds[name]
        if np.any(bounds.low > 0) or np.any(bounds.high < 0):
            raise fc.InvalidValueError(
                f"`bounds` limit the change in {name!r}, not its value, so {bounds} must include 0."
            )
        low, high = (end.astype(float) * self.max_examples for end in (bounds.low, bounds.high))
        try:
            return fc.Bounds(low, high, step=bounds.step)
        except fc.InvalidValueError:
            raise fc.InvalidValueError(
                f"{bounds} of {name!r}, times max_examples of {self.max_examples:,}, reaches more "
                "than 2**52 steps. Use a larger step, a narrower range or a lower max_examples."
            ) from None

    def _variables(self, *roles: Role) -> Arrays:
        variables = {weight_key(name): self.initial[name] for name in self.names(*roles)}
        for name in self.names(Role.STEPPED) if Role.STEPPED in roles else ():
            weight = self.initial[name]
            zeros = np.zeros(weight.shape, np.promote_types(weight.dtype, np.float32))
            variables.update({f"{slot}/{name}": zeros for slot in self.optimizer.slots})
        return variables

    @functools.cached_property
    def shared(self) -> Arrays:
        """The first values of the variables that a round's sums change."""
        return self._variables(Role.STEPPED, Role.AVERAGED)

    @functools.cached_property
    def at_server(self) -> Arrays:
        return {**({} if self.hidden else self.shared), **self._variables(Role.FROZEN)}

    @functools.cached_property
    def at_sites(self) -> Arrays:
        return {**(self.shared if self.hidden else {}), **self._variables(Role.LOCAL)}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What must not change within a run, as JSON. Learning rates and bounds may."""
        return {
            "weights": {
                name: f"{fc.TensorType(array.dtype, array.shape)}, {self.roles[name]}"
                for name, array in self.initial.items()
            },
            "optimizer": list(self.optimizer.slots),
            "hide_model": self.hidden,
            "noise_multiplier": float(self.privacy.noise_multiplier) if self.privacy else None,
        }

    def check_state(self, state: State) -> None:
        """Raises unless a process with this recipe can go on from `state`."""
        if not isinstance(state, State):
            raise fc.TypeMismatchError(
                f"Expected a state from initialize() or next(), not a {type(state).__name__}."
            )
        for key, own in self.settings.items():
            theirs = state.settings.get(key)
            if theirs == own:
                continue
            if isinstance(own, dict) and isinstance(theirs, dict):
                key = next(name for name in (*own, *theirs) if own.get(name) != theirs.get(name))
                own, theirs = own.get(key), theirs.get(key)
            raise fc.InvalidValueError(
                f"The state is from a run with other settings: {key!r} was {theirs!r}, and is now "
                f"{own!r}. Restore the setting, or start a new run."
            )
        held = [(state.variables, self.at_server)]
        held += [(site.variables, self.at_sites) for site in state.sites.values()]
        if any(dict(type_of(a).elements) != dict(type_of(b).elements) for a, b in held):
            raise fc.InvalidValueError("The state's arrays do not match its own settings.")
