"""The Gaussian mechanism on a grid of integers: the clients' clipping, and the noise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.aggregators.norms import GRID_BITS, clipped_steps, norm_of
from fedcomp.core.noise import discrete_gaussian
from fedcomp.learning.arrays import Array


@attrs.frozen
class Mechanism:
    clip_norm: float = attrs.field(converter=float)
    noise_multiplier: float = attrs.field(converter=float)

    @property
    def step(self) -> float:
        return 2.0 ** (math.ceil(math.log2(self.clip_norm)) - GRID_BITS)

    @property
    def scale(self) -> float:
        """Of the noise. A clipped update's norm, on the grid, is at most `clip_norm`."""
        return self.noise_multiplier * self.clip_norm

    @property
    def bounds(self) -> fc.Bounds:
        reach = self.step * 2**GRID_BITS
        return fc.Bounds(-reach, reach, step=self.step)

    def clip(self, update: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Returns the update on the grid and within the norm, and whether it was scaled down."""
        norm = norm_of(list(update.values()))
        steps = zip(update, clipped_steps(norm, self.clip_norm, self.step), strict=True)
        return {name: part * self.step for name, part in steps}, norm.value > self.clip_norm

    def noise(self, shape: tuple[int, ...]) -> Array:
        """Whole steps, so that no float's low bits can give the sum away."""
        steps = discrete_gaussian(self.scale / self.step, math.prod(shape))
        return (steps * self.step).reshape(shape)
