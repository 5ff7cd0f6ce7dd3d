"""The Gaussian mechanism on a grid of integers: the clients' clipping, and the server's noise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import Array

_GRID_BITS = 20
# Covers the float64 rounding of the norm and of the scaling, for any model that fits in memory.
_MARGIN = 1 - 2.0**-20
_NOISE_BATCH = 2**16


@attrs.frozen
class Mechanism:
    clip_norm: float = attrs.field(converter=float)
    noise_multiplier: float = attrs.field(converter=float)

    @property
    def step(self) -> float:
        return 2.0 ** (math.ceil(math.log2(self.clip_norm)) - _GRID_BITS)

    @property
    def bounds(self) -> fc.Bounds:
        reach = self.step * 2**_GRID_BITS
        return fc.Bounds(-reach, reach, step=self.step)

    def clip(self, update: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Returns the update on the grid and within the norm, and whether it was scaled down."""
        norm = np.sqrt(sum(np.sum(part * part) for part in update.values()))
        limit = self.clip_norm * _MARGIN
        scale = limit / np.maximum(norm, limit) / self.step
        # Toward zero: rounding to the nearest step could take the norm past the limit again.
        clipped = {name: np.trunc(part * scale) * self.step for name, part in update.items()}
        return clipped, norm > self.clip_norm

    def noise(self, shape: tuple[int, ...]) -> Array:
        """Whole steps from OpenDP's exact sampler, so no float's low bits can give the sum away."""
        from opendp import domains, measurements, metrics, mod

        mod.enable_features("contrib")
        mechanism = measurements.make_gaussian(
            domains.vector_domain(domains.atom_domain(T="i64")),
            metrics.l2_distance(T="i64"),
            scale=self.noise_multiplier * self.clip_norm / self.step,
        )
        steps = np.zeros(math.prod(shape), np.int64)
        for start in range(0, steps.size, _NOISE_BATCH):  # It answers with a Python list.
            batch = steps[start : start + _NOISE_BATCH]
            batch[:] = mechanism(batch)
        return (steps * self.step).reshape(shape)
