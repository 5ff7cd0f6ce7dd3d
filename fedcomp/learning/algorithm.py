"""An algorithm of training: what a site makes of its training, and the step that follows the sum.

Its methods are plain NumPy with no I/O. A round traces them, and they run on arrays as they are:

    trained = train(weights, data, *algorithm.train_arguments(variables))        at each site
    update, kept = algorithm.site_update(variables, trained)
    shared = algorithm.server_step(variables, the mean of the updates, round)    anywhere

`variables` has a flat vector for each key of `shared` and `kept`. With the built-in optimisers,
`server_step` uses only arithmetic that IEEE 754 rounds exactly, so it gives the same bits on every
machine, and sites that each apply it to one sum hold one model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import Codec
from fedcomp.learning.config import takes_config
from fedcomp.learning.groups import WEIGHTS, Group, Role, Variables, variable_key
from fedcomp.learning.layout import Layout
from fedcomp.learning.optimizers import Optimizer

Vectors: TypeAlias = dict[str, Any]


@attrs.frozen(eq=False, slots=False)
class Algorithm:
    """Federated averaging, with a server optimiser. Another algorithm overrides what differs."""

    name: ClassVar[str | None] = None
    # What `train` returns after its weights and its number of examples.
    returns: ClassVar[Mapping[str, fc.Bounds]] = {}
    # If not, every site counts the same in the mean of the updates.
    weighs_by_examples: ClassVar[bool] = True
    # Whether its variables are about a fixed set of sites, so that `server_step` needs `turnout`.
    has_fixed_sites: ClassVar[bool] = False
    summed_in_words: ClassVar[str] = "the updates"

    layout: Layout
    optimizer: Optimizer

    @functools.cached_property
    def shared(self) -> Variables:
        """The variables that `server_step` changes, which are the same for every site."""
        slots = (self.layout.slot(s, self.optimizer.initial(s)) for s in self.optimizer.slots)
        return Variables.merged([self.layout.weights(Role.STEPPED, Role.AVERAGED), *slots])

    @functools.cached_property
    def kept(self) -> Variables:
        """The variables of which each site has its own."""
        return self.layout.weights(Role.LOCAL)

    @property
    def updated(self) -> dict[str, Group]:
        """The shared variables for which a site's update has a change."""
        return self.layout.by_variable(WEIGHTS, Role.STEPPED)

    @property
    def read_at_sites(self) -> list[str]:
        """The variables that `train_arguments` and `site_update` read."""
        return [*self.updated]

    @property
    def argument_codecs(self) -> tuple[Codec, ...]:
        """How `train` is given each of `train_arguments`."""
        return ()

    def takes_config(self, train: Callable[..., Any], config: Any) -> bool:
        return takes_config(train, config)

    def train_arguments(self, variables: Vectors) -> tuple[Vectors, ...]:
        """What `train` takes after its config."""
        return ()

    def site_update(self, variables: Vectors, trained: Vectors) -> tuple[Vectors, Vectors]:
        """Returns a change for each of `updated`, and new values for what it keeps besides layers.

        `trained` has the new vectors of the stepped weights, and each of `returns`.
        """
        groups = self.layout.by_variable(WEIGHTS, Role.STEPPED).items()
        return {key: group.difference(trained[key], variables[key]) for key, group in groups}, {}

    def server_step(
        self, variables: Vectors, means: Vectors, round: Any, turnout: Any = None
    ) -> Vectors:
        """Returns the shared variables after the round `round`, of which the first is 1.

        `means` has the mean change in each of `updated`, and the mean value of each buffer.
        `turnout` is the share of the run's sites that took part.
        """
        new = self._stepped(variables, means, round, turnout)
        return {key: _stored(new[key], v.storage) for key, v in self.shared.vectors.items()}

    def _stepped(self, variables: Vectors, means: Vectors, round: Any, turnout: Any) -> Vectors:
        new = {}
        for key, group in self.layout.by_variable(WEIGHTS, Role.AVERAGED).items():
            new[key] = means[key] if group.vector.storage.kind == "f" else np.rint(means[key])
        kinds = (WEIGHTS, *self.optimizer.slots)
        for key, group in self.layout.groups(Role.STEPPED).items():
            old = {kind: variables[variable_key(kind, key)].astype(group.work) for kind in kinds}
            update = means[variable_key(WEIGHTS, key)]
            stepped = _step_group(self.optimizer, group, update, old, round.astype(group.work))
            new |= {variable_key(kind, key): stepped[kind] for kind in kinds}
        return new


def finite_bounds(dtype: np.dtype[Any]) -> fc.Bounds:
    return fc.Bounds(float(np.finfo(dtype).min), float(np.finfo(dtype).max))


def _stored(value: Any, dtype: np.dtype[Any]) -> Any:
    value = value.astype(dtype)
    return fc.bounded(value, finite_bounds(dtype)) if dtype.kind == "f" else value


def _step_group(
    optimizer: Optimizer, group: Group, update: Any, old: Mapping[str, Any], round: Any
) -> dict[str, Any]:
    if optimizer.elementwise:
        return _step_tensor(optimizer, update, old, round)
    split = {kind: group.vector.split(flat) for kind, flat in old.items()}
    stepped = {
        name: _step_tensor(optimizer, part, {kind: split[kind][name] for kind in old}, round)
        for name, part in group.vector.split(update).items()
    }
    return {kind: group.join({name: stepped[name][kind] for name in stepped}) for kind in old}


def _step_tensor(
    optimizer: Optimizer, update: Any, old: Mapping[str, Any], round: Any
) -> dict[str, Any]:
    weight = old[WEIGHTS]
    result = optimizer.step(update, {slot: old[slot] for slot in optimizer.slots}, round, weight)
    match result:
        case (change, Mapping() as slots) if set(slots) == set(optimizer.slots):
            new = {WEIGHTS: weight + change, **slots}
            if all(getattr(value, "shape", None) == weight.shape for value in new.values()):
                return {kind: value.astype(weight.dtype) for kind, value in new.items()}
    raise fc.TypeMismatchError(
        f"{type(optimizer).__name__}.step must return (change, slots): an array, and a dict with "
        f"an array for each of {list(optimizer.slots)}, all of the weight's shape."
    )
