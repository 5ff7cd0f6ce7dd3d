"""Server optimisers, which treat the mean update as a negative gradient.

See Reddi et al., "Adaptive Federated Optimization" (2021). `step` is traced, and gets float64.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fedcomp.learning.arrays import check_fraction, check_positive


class Optimizer(abc.ABC):
    @property
    @abc.abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The arrays that it keeps for each weight, which start at zero."""

    @abc.abstractmethod
    def step(self, update: Any, slots: Mapping[str, Any], round: Any) -> tuple[Any, dict[str, Any]]:
        """Returns what to add to a weight, and its new slots. The first round is 1."""


@attrs.frozen
class SGD(Optimizer):
    """The defaults give plain federated averaging."""

    learning_rate: float = 1.0
    momentum: float = 0.0

    def __attrs_post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_fraction("momentum", self.momentum)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def step(self, update: Any, slots: Mapping[str, Any], round: Any) -> tuple[Any, dict[str, Any]]:
        if not self.momentum:
            return self.learning_rate * update, {}
        velocity = self.momentum * slots["velocity"] + update
        return self.learning_rate * velocity, {"velocity": velocity}


@attrs.frozen
class Adam(Optimizer):
    """Adam with bias correction. `epsilon` is large, as is usual for updates of whole epochs."""

    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    epsilon: float = 1e-3

    def __attrs_post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_positive("epsilon", self.epsilon)
        check_fraction("beta1", self.beta1)
        check_fraction("beta2", self.beta2)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def step(self, update: Any, slots: Mapping[str, Any], round: Any) -> tuple[Any, dict[str, Any]]:
        mean = self.beta1 * slots["mean"] + (1 - self.beta1) * update
        square = self.beta2 * slots["square"] + (1 - self.beta2) * update * update
        spread = np.sqrt(square / (1 - self.beta2**round)) + self.epsilon
        change = self.learning_rate * mean / (1 - self.beta1**round) / spread
        return change, {"mean": mean, "square": square}
