"""The choices that stay the same throughout a run, and which party holds which variable."""

from __future__ import annotations

import functools
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning.algorithm import Algorithm
from fedcomp.learning.arrays import Arrays
from fedcomp.learning.groups import Role, Variables
from fedcomp.learning.layout import Layout
from fedcomp.learning.scores import Score
from fedcomp.learning.state import State

MAX_EXAMPLES = 2**20


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Recipe:
    algorithm: Algorithm
    metrics: dict[str, Score]
    hidden: bool
    max_examples: int

    @property
    def layout(self) -> Layout:
        return self.algorithm.layout

    @functools.cached_property
    def at_server(self) -> Variables:
        shared = Variables() if self.hidden else self.algorithm.shared
        return shared | self.layout.weights(Role.FROZEN)

    @functools.cached_property
    def at_sites(self) -> Variables:
        return (self.algorithm.shared if self.hidden else Variables()) | self.algorithm.kept

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What must not change within a run, as JSON. Learning rates and bounds may."""
        return {
            "weights": {name: self.layout.describe(name) for name in self.layout.initial},
            "optimizer": list(self.algorithm.optimizer.slots),
            "hide_model": self.hidden,
            "structure": self.layout.structure.to_json(),
            "algorithm": self.algorithm.name,
        }

    def check_state(self, state: State, settings: dict[str, Any]) -> None:
        """Raises unless a process with this recipe and these settings can go on from `state`."""
        if not isinstance(state, State):
            raise fc.TypeMismatchError(
                f"Expected a state from initialize() or next(), not a {type(state).__name__}."
            )
        for key, before, now in differences(state.settings, settings):
            # The server holds a buffer and a frozen weight alike, so one may become the other.
            if str(before).replace(f", {Role.AVERAGED}", f", {Role.FROZEN}") != now or self.hidden:
                raise fc.InvalidValueError(
                    f"The state is from a run with other settings: {key!r} was {before!r}, and is "
                    f"now {now!r}. Restore the setting, or start a new run."
                )
        held = [(state.variables, self.at_server)]
        held += [(site.variables, self.at_sites) for site in state.sites.values()]
        if any(_types_of(arrays) != _types_of(expected.initial) for arrays, expected in held):
            raise fc.InvalidValueError("The state's arrays do not match its own settings.")


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Each entry that differs, with both values. One that is absent counts as None."""
    found = []
    for key in dict.fromkeys([*now, *before]):
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new)
        elif old != new:
            found.append((key, old, new))
    return found


def _types_of(arrays: Arrays) -> dict[str, Any]:
    return {key: (array.dtype, array.shape) for key, array in arrays.items()}
