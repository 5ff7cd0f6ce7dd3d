"""SCAFFOLD: algorithm 1, option II, of Karimireddy et al., "SCAFFOLD" (2020)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

import fedcomp as fc
from fedcomp.core.codecs import ArraysCodec, Codec, Vector
from fedcomp.learning.algorithm import Algorithm, Vectors
from fedcomp.learning.config import positional_parameters
from fedcomp.learning.groups import WEIGHTS, Group, Role, Variables, variable_key

# The control variates: the mean over all sites, and one site's.
MEAN_CONTROL, SITE_CONTROL = "mean_control", "site_control"


@attrs.frozen(eq=False, slots=False)
class Scaffold(Algorithm):
    name: ClassVar[str | None] = "scaffold"
    returns: ClassVar[Mapping[str, fc.Bounds]] = {"total_step_size": fc.Bounds(1e-30, 1e30)}
    weighs_by_examples: ClassVar[bool] = False
    has_fixed_sites: ClassVar[bool] = True
    summed_in_words: ClassVar[str] = "the updates, of the changes in the clients' control variates"

    @functools.cached_property
    def shared(self) -> Variables:
        return super().shared | self.layout.slot(MEAN_CONTROL)

    @functools.cached_property
    def kept(self) -> Variables:
        return super().kept | self.layout.slot(SITE_CONTROL)

    @property
    def updated(self) -> dict[str, Group]:
        return super().updated | self.layout.by_variable(MEAN_CONTROL, Role.STEPPED)

    @property
    def read_at_sites(self) -> list[str]:
        return [*self.updated, *self.layout.by_variable(SITE_CONTROL, Role.STEPPED)]

    @property
    def argument_codecs(self) -> tuple[Codec, ...]:
        groups, names = self.layout.groups(Role.STEPPED), self.layout.names(Role.STEPPED)
        vectors = {key: Vector(g.slot_dtype.name, g.vector.shapes) for key, g in groups.items()}
        return (ArraysCodec(vectors, self.layout.structure.tree_of(dict.fromkeys(names))),)

    def takes_config(self, train: Callable[..., Any], config: Any) -> bool:
        return super().takes_config(train, {} if config is None else config)

    def train_arguments(self, variables: Vectors) -> tuple[Vectors, ...]:
        def correction(key: str) -> Any:
            mean, own = variable_key(MEAN_CONTROL, key), variable_key(SITE_CONTROL, key)
            return variables[mean] - variables[own]

        return ({key: correction(key) for key in self.layout.groups(Role.STEPPED)},)

    def site_update(self, variables: Vectors, trained: Vectors) -> tuple[Vectors, Vectors]:
        changes, kept = super().site_update(variables, trained)
        for key, group in self.layout.groups(Role.STEPPED).items():
            mean, own = variable_key(MEAN_CONTROL, key), variable_key(SITE_CONTROL, key)
            step_size = trained["total_step_size"].astype(group.work)
            gradient = changes[variable_key(WEIGHTS, key)] / -step_size
            changes[mean] = gradient - variables[mean].astype(group.work)
            kept[own] = (variables[own] + changes[mean]).astype(group.slot_dtype)
        return changes, kept

    def _stepped(self, variables: Vectors, means: Vectors, round: Any, turnout: Any) -> Vectors:
        new = super()._stepped(variables, means, round, turnout)
        for key, group in self.layout.by_variable(MEAN_CONTROL, Role.STEPPED).items():
            new[key] = variables[key].astype(group.work) + turnout.astype(group.work) * means[key]
        return new


def check_takes_correction(train: Callable[..., Any]) -> None:
    if len(positional_parameters(train)) < 4:
        raise fc.TypeMismatchError(
            "scaffold calls train(weights, data, config, correction), which adds `correction` to "
            "each gradient, and returns (weights, num_examples, total_step_size)."
        )
