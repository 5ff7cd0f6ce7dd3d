"""Server optimisers, which treat the mean update as a negative gradient.

See Reddi et al., "Adaptive Federated Optimization" (2021).
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import check_fraction, check_positive

_NEGLIGIBLE = 2.0**-60


class Optimizer(abc.ABC):
    """Subclass it for a server step of your own. `step` is traced, as a numpy_computation is."""

    # If true, `step` gets many tensors at once as one flat vector, which is quicker.
    elementwise: ClassVar[bool] = False

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps for each weight."""
        return ()

    def initial(self, slot: str) -> float:
        """The value that a slot is filled with before the first round."""
        return 0.0

    @abc.abstractmethod
    def step(
        self, update: Any, slots: Mapping[str, Any], round: Any, weight: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Returns what to add to `weight`, and its new slots. The first round is 1."""


@attrs.frozen
class SGD(Optimizer):
    """The defaults give plain federated averaging."""

    elementwise: ClassVar[bool] = True
    learning_rate: float = 1.0
    momentum: float = 0.0

    def __attrs_post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_fraction("momentum", self.momentum)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def step(
        self, update: Any, slots: Mapping[str, Any], round: Any, weight: Any
    ) -> tuple[Any, dict[str, Any]]:
        if not self.momentum:
            return (update if self.learning_rate == 1 else self.learning_rate * update), {}
        velocity = self.momentum * slots["velocity"] + update
        return self.learning_rate * velocity, {"velocity": velocity}


@attrs.frozen
class Adam(Optimizer):
    """Adam with bias correction. `epsilon` is large, as is usual for updates of whole epochs."""

    elementwise: ClassVar[bool] = True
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

    def step(
        self, update: Any, slots: Mapping[str, Any], round: Any, weight: Any
    ) -> tuple[Any, dict[str, Any]]:
        mean = self.beta1 * slots["mean"] + (1 - self.beta1) * update
        square = self.beta2 * slots["square"] + (1 - self.beta2) * update * update
        spread = np.sqrt(square / (1 - _power(self.beta2, round))) + self.epsilon
        change = self.learning_rate * mean / (1 - _power(self.beta1, round)) / spread
        return change, {"mean": mean, "square": square}


@attrs.frozen
class Adagrad(Optimizer):
    """FedAdagrad, of algorithm 2 in the paper. `epsilon` is its tau."""

    elementwise: ClassVar[bool] = True
    learning_rate: float = 0.1
    beta1: float = 0.0
    epsilon: float = 1e-3

    def __attrs_post_init__(self) -> None:
        check_positive("learning_rate", self.learning_rate)
        check_positive("epsilon", self.epsilon)
        check_fraction("beta1", self.beta1)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "square_sum")

    def initial(self, slot: str) -> float:
        return self.epsilon**2 if slot == "square_sum" else 0.0

    def step(
        self, update: Any, slots: Mapping[str, Any], round: Any, weight: Any
    ) -> tuple[Any, dict[str, Any]]:
        mean = self.beta1 * slots["mean"] + (1 - self.beta1) * update
        square_sum = slots["square_sum"] + update * update
        change = self.learning_rate * mean / (np.sqrt(square_sum) + self.epsilon)
        return change, {"mean": mean, "square_sum": square_sum}


@attrs.frozen
class Yogi(Adam):
    """FedYogi, of algorithm 2 in the paper, which has no bias correction. `epsilon` is its tau."""

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "variance")

    def initial(self, slot: str) -> float:
        return self.epsilon**2 if slot == "variance" else 0.0

    def step(
        self, update: Any, slots: Mapping[str, Any], round: Any, weight: Any
    ) -> tuple[Any, dict[str, Any]]:
        mean = self.beta1 * slots["mean"] + (1 - self.beta1) * update
        variance, square = slots["variance"], update * update
        variance = variance - (1 - self.beta2) * square * np.sign(variance - square)
        change = self.learning_rate * mean / (np.sqrt(variance) + self.epsilon)
        return change, {"mean": mean, "variance": variance}


def _power(base: float, exponent: Any) -> Any:
    """For a base under 1, by squaring. NumPy's own last bit differs from machine to machine."""
    power, square = np.ones_like(exponent), float(base)
    while square > _NEGLIGIBLE:
        half = np.floor(exponent / 2)
        power = np.where(exponent > 2 * half, power * square, power)
        exponent, square = half, square * square
    return np.where(exponent > 0, np.zeros_like(power), power)


def check_optimizer(optimizer: Any, reserved: set[str]) -> None:
    if not isinstance(optimizer, Optimizer):
        raise fc.TypeMismatchError(
            "`optimizer` is fedcomp.learning.SGD(...), Adam(...), Yogi(...), Adagrad(...), or an "
            "instance of your own subclass of Optimizer."
        )
    slots = optimizer.slots
    are_names = not isinstance(slots, str) and all(str(slot).isidentifier() for slot in slots)
    if not are_names or len(set(slots) - reserved) < len(slots):
        raise fc.InvalidValueError(
            f"An optimiser's slots are a tuple of distinct words, other than "
            f"{', '.join(sorted(reserved))}; these are {slots!r}."
        )
