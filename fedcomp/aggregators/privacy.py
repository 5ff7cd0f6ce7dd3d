"""A mean with differential privacy for each client: clipping, and noise from the server."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    UnweightedAggregationFactory,
    aggregation_process,
    checked_number,
    fixed_floats,
    map_tensors,
    nothing,
    positive_float32,
    tensors_of,
    zipped,
)
from fedcomp.aggregators.norms import GRID_BITS, clipped_steps, norm_of
from fedcomp.aggregators.quantile import QuantileRule
from fedcomp.core.values import nest
from fedcomp.templates import AggregationProcess, MeasuredProcessOutput

# The limit on the norm is always this many steps, so the noise's scale in steps never changes.
_STEPS = 2**GRID_BITS
_MOST_NOISE = 1e6


@attrs.frozen(kw_only=True)
class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """Make one with `gaussian_fixed` or `gaussian_adaptive`.

    The sum is divided by `clients_per_round`, and not by the clients that answer, since that number
    has no noise on it. A value with NaN or infinity counts as zeros.
    """

    _value_noise: float
    _clients_per_round: float
    _first_clip: float
    _rule: QuantileRule | None = None
    _count_noise: float = 0.0

    @classmethod
    def gaussian_fixed(
        cls, noise_multiplier: float, clients_per_round: float, clip: float
    ) -> DifferentiallyPrivateFactory:
        """Clips to the L2 norm `clip`, and adds noise of scale `noise_multiplier * clip`."""
        return cls(
            value_noise=_checked_noise(noise_multiplier, "noise_multiplier"),
            clients_per_round=positive_float32(clients_per_round, "clients_per_round"),
            first_clip=positive_float32(clip, "clip"),
        )

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
    ) -> DifferentiallyPrivateFactory:
        """Moves the clip toward a quantile of the norms, by a noisy count of those under it.

        The count and the values share the noise, so that a round costs the same privacy as one of
        `gaussian_fixed`: theorem 1 of Andrew et al. (arXiv 1905.03871).
        """
        noise = _checked_noise(noise_multiplier, "noise_multiplier")
        clients = positive_float32(clients_per_round, "clients_per_round")
        if clipped_count_stddev is None:
            clipped_count_stddev = clients / 20 if noise else 0.0
        count_noise = _checked_noise(clipped_count_stddev, "clipped_count_stddev")
        if noise and noise >= 2 * count_noise:
            raise fc.InvalidValueError(
                f"clipped_count_stddev is {count_noise:g}, and must be over half of the "
                f"noise_multiplier, {noise:g}. By default it is clients_per_round / 20. Raise it, "
                "or with few clients use gaussian_fixed."
            )
        value_noise = noise and noise / math.sqrt(1 - (noise / (2 * count_noise)) ** 2)
        return cls(
            value_noise=_checked_noise(value_noise, "The values' share of the noise"),
            clients_per_round=clients,
            first_clip=positive_float32(initial_l2_norm_clip, "initial_l2_norm_clip"),
            rule=QuantileRule.checked(target_unclipped_quantile, learning_rate),
            count_noise=count_noise,
        )

    def create(self, value_type: Any) -> AggregationProcess:
        value_type = fc.to_type(value_type)
        specs = fixed_floats(value_type, "Differential privacy")

        def clip_to_steps(value: Any, clip: Any) -> Any:
            norm, limit = norm_of(tensors_of(value)), clip.astype(np.float64)
            is_finite, steps = np.isfinite(norm.unit), clipped_steps(norm, limit, limit / _STEPS)
            summands = {"steps": [np.where(is_finite, part, 0) for part in steps]}
            if self._rule:  # Half a client either way, so that a dropout is a vote of zero.
                summands["vote"] = [np.where(norm.value <= limit, _STEPS // 2, -_STEPS // 2)]
            whole = map_tensors(lambda part: part.astype(np.int64), summands)
            return fc.bounded(whole, fc.Bounds(-_STEPS, _STEPS))

        def add_noise(sums: Any, clip: Any) -> Any:
            limit = clip.astype(np.float64)
            means = (
                (self._noisy_mean(total, self._value_noise) * limit).astype(spec.dtype)
                for total, spec in zip(sums["steps"], specs, strict=True)
            )
            if self._rule:
                share = self._noisy_mean(sums["vote"][0], self._count_noise) + 0.5
                clip = self._rule.moved(clip, np.clip(share, 0, 1))
            return nest(value_type, means), clip

        def private_mean(clip: Any, value: Any) -> MeasuredProcessOutput:
            sent = fc.federated_broadcast(clip)
            sums = fc.federated_sum(
                fc.federated_map(fc.numpy_computation(clip_to_steps), (value, sent))
            )
            mean, new_clip = fc.federated_map(fc.numpy_computation(add_noise), (sums, clip))
            metrics = OrderedDict(clip=new_clip) if self._rule else nothing()
            return MeasuredProcessOutput(
                new_clip, mean, zipped(dp_query_metrics=metrics, dp=nothing())
            )

        first = np.float32(self._first_clip)
        return aggregation_process(
            lambda: fc.federated_value(first, fc.SERVER), private_mean, value_type
        )

    def _noisy_mean(self, steps: Any, noise: float) -> Any:
        noisy = steps + fc.random.discrete_gaussian(noise * _STEPS, steps.shape).astype(np.int64)
        return noisy / (_STEPS * self._clients_per_round)


def _checked_noise(noise: float, name: str) -> float:
    """Under one step, a discrete Gaussian's draws are nearly all zero."""
    return checked_number(
        noise, name, "0, or from 1e-6 to 1e6", lambda x: x == 0 or 1e-6 <= x <= _MOST_NOISE
    )
