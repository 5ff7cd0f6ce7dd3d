"""Central differential privacy for a whole client, with exact noise on a grid of integers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.extras import require_extra
from fedcomp.learning.arrays import Array, check_positive, check_whole

_GRID_BITS = 20
# Covers the float64 rounding of the norm and of the scaling, for any model that fits in memory.
_MARGIN = 1 - 2.0**-20
_NOISE_BATCH = 2**16
# With the grid, keeps a noisy sum far below 2**53 steps, where float64 would round it.
_MAX_MULTIPLIER = 2**20


@attrs.frozen
class DifferentialPrivacy:
    """Clients clip their update's L2 norm, and the server, which is trusted, adds noise to the sum.

    The noise has standard deviation `noise_multiplier * clip_norm`. A round that would take the
    budget past `max_epsilon` is refused.
    """

    clip_norm: float
    noise_multiplier: float
    delta: float = 1e-5
    max_epsilon: float | None = None

    def __attrs_post_init__(self) -> None:
        for name in ("clip_norm", "noise_multiplier", "delta"):
            check_positive(name, getattr(self, name))
        if self.max_epsilon is not None:
            check_positive("max_epsilon", self.max_epsilon)
        if self.delta >= 1 or self.noise_multiplier > _MAX_MULTIPLIER:
            raise fc.InvalidValueError(
                f"`delta` is less than 1, and `noise_multiplier` at most {_MAX_MULTIPLIER:,}."
            )
        for module in ("dp_accounting", "opendp"):
            require_extra("dp", module, "Differential privacy")

    @classmethod
    def for_budget(
        cls, *, epsilon: float, rounds: int, clip_norm: float, delta: float = 1e-5
    ) -> DifferentialPrivacy:
        """The least noise with which `rounds` rounds stay within (`epsilon`, `delta`)."""
        check_whole("rounds", rounds, 1)
        checked = cls(clip_norm, 1.0, delta, epsilon)
        import dp_accounting

        multiplier = dp_accounting.calibrate_dp_mechanism(
            dp_accounting.rdp.RdpAccountant, lambda noise: _event(noise, rounds), epsilon, delta
        )
        return attrs.evolve(checked, noise_multiplier=float(multiplier))

    def epsilon(self, rounds: int) -> float:
        """The budget that so many rounds spend. Every client is charged for every round."""
        check_whole("rounds", rounds, 0)
        import dp_accounting

        # Renyi accounting, since the discrete Gaussian keeps the continuous one's Renyi bound
        # (Canonne, Kamath and Steinke, 2020), which is not so of its tighter privacy-loss curve.
        accountant = dp_accounting.rdp.RdpAccountant()
        if rounds:
            accountant.compose(_event(self.noise_multiplier, rounds))
        return float(accountant.get_epsilon(self.delta))

    def check_budget(self, rounds: int) -> None:
        if self.max_epsilon is not None and self.epsilon(rounds) > self.max_epsilon:
            raise fc.PrivacyError(
                f"Round {rounds} would bring epsilon to {self.epsilon(rounds):.4g}, past the "
                f"max_epsilon of {self.max_epsilon:g}. Train for fewer rounds."
            )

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
            scale=float(self.noise_multiplier * self.clip_norm / self.step),
        )
        steps = np.zeros(math.prod(shape), np.int64)
        for start in range(0, steps.size, _NOISE_BATCH):  # It answers with a Python list.
            batch = steps[start : start + _NOISE_BATCH]
            batch[:] = mechanism(batch)
        return (steps * self.step).reshape(shape)


def _event(noise_multiplier: float, rounds: int) -> Any:
    import dp_accounting

    return dp_accounting.SelfComposedDpEvent(
        dp_accounting.GaussianDpEvent(noise_multiplier), int(rounds)
    )
