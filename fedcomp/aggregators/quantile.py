"""Follows a quantile of the clients' values from round to round."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    LEAST_FLOAT32,
    MOST_FLOAT32,
    checked_number,
    positive_float32,
)
from fedcomp.templates import EstimationProcess

NORMS = fc.FederatedType(np.float32, fc.CLIENTS)
_LIMIT = fc.FederatedType(np.float32, fc.SERVER)


class QuantileRule(NamedTuple):
    """The geometric update of Andrew et al., "Differentially Private Learning with Adaptive
    Clipping" (arXiv 1905.03871)."""

    target: float
    rate: float

    @classmethod
    def checked(cls, target: float, rate: float) -> QuantileRule:
        return cls(
            checked_number(target, "The target_quantile", "from 0 to 1", lambda q: 0 <= q <= 1),
            positive_float32(rate, "learning_rate"),
        )

    def moved(self, estimate: Any, share: Any) -> Any:
        """`share` is the fraction of clients at or below the estimate."""
        moved = estimate.astype(np.float64) * np.exp(self.rate * (self.target - share))
        # An estimate that reached zero or infinity could never move again.
        return np.clip(moved, LEAST_FLOAT32, MOST_FLOAT32).astype(np.float32)


class PrivateQuantileEstimationProcess(EstimationProcess):
    """The name is TFF's: no noise is added here. `DifferentiallyPrivateFactory` adds its own."""

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> PrivateQuantileEstimationProcess:
        """Reports `multiplier * estimate + increment`.

        A round opens only the share of clients at or below the estimate. As with every sum, the
        context decides whether that is encrypted, so `secure_estimation` changes nothing.
        """
        first = positive_float32(initial_estimate, "initial_estimate")
        rule = QuantileRule.checked(target_quantile, learning_rate)
        scale = positive_float32(multiplier, "multiplier")
        shift = checked_number(increment, "increment", "0 or more", lambda x: 0 <= x < math.inf)

        def is_at_or_below(value: Any, estimate: Any) -> Any:
            return (value <= estimate).astype(np.float64)

        def move_estimate(estimate: Any, share: Any) -> Any:
            return rule.moved(estimate, share)

        def follow_quantile(state: Any, value: Any) -> Any:
            pair = (value, fc.federated_broadcast(state))
            share = fc.federated_mean(fc.federated_map(fc.numpy_computation(is_at_or_below), pair))
            return fc.federated_map(fc.numpy_computation(move_estimate), (state, share))

        def scale_estimate(estimate: Any) -> Any:
            return estimate * scale + shift

        def report(state: Any) -> Any:
            return fc.federated_map(fc.numpy_computation(scale_estimate), state)

        return cls(
            fc.federated_computation(lambda: fc.federated_value(np.float32(first), fc.SERVER)),
            fc.federated_computation(follow_quantile, _LIMIT, NORMS),
            fc.federated_computation(report, _LIMIT),
        )


def check_estimates_a_limit(process: EstimationProcess, name: str) -> None:
    step = fc.FunctionType(fc.StructType([process.state_type, NORMS]), process.state_type)
    report = process.report.type_signature
    if not step.is_assignable_from(process.next.type_signature) or report.result != _LIMIT:
        raise fc.TypeMismatchError(
            f"As {name}, a process needs a `next` of type {step}, and must report {_LIMIT}. "
            f"This one has {process.next.type_signature}, and reports {report.result}."
        )
