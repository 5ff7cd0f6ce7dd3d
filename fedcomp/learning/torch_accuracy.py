"""Accuracy for PyTorch. What a model's outputs mean is read from the loss that judges them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import fedcomp as fc

IGNORED = -100  # PyTorch's and Hugging Face's label for a position that does not count.


class Reading(NamedTuple):
    """Of outputs with a score for each class. With `ahead`, each is for the next position."""

    axis: int
    ahead: bool = False

    def aligned(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Gives the outputs with the classes last, and the target of each."""
        outputs = outputs.movedim(self.axis, -1)
        return (outputs[:, :-1], targets[:, 1:]) if self.ahead else (outputs, targets)


def class_axes(outputs: Any, targets: Any) -> list[int]:
    """PyTorch's losses want the classes second, and sequence models put them last."""
    if outputs.ndim != targets.ndim + 1:
        return []
    fitting = (a for a in (1, outputs.ndim - 1) if outputs.select(a, 0).shape == targets.shape)
    return [axis for axis in dict.fromkeys(fitting) if outputs.shape[axis] > 1]


class Accuracy:
    """`loss` is None if the model works out its own, from logits, as Hugging Face's do."""

    def __init__(self, loss: Callable[[Any, Any], Any] | None) -> None:
        self._loss = loss
        self._threshold: float | None = None
        self._is_one_of_many: bool | None = None
        self._readings: dict[tuple[Reading, ...], Reading] = {}

    def count(self, outputs: Any, targets: Any, loss: Any) -> tuple[int, int]:
        """Returns how many labels are predicted rightly, and how many there are."""
        if axes := class_axes(outputs, targets):
            reading = self._reading(axes, outputs, targets, loss)
            outputs, targets = reading.aligned(outputs, targets)
            right = outputs.argmax(-1) == targets
        elif outputs.numel() != targets.numel():
            raise fc.InvalidValueError(
                f'"accuracy" cannot match outputs of shape {list(outputs.shape)} with targets of '
                f"shape {list(targets.shape)}. Give a function instead."
            )
        elif self._chooses_one_of_many(outputs, targets):
            return int((outputs.argmax(1) == targets.argmax(1)).sum()), len(targets)
        else:
            is_positive = outputs.reshape(targets.shape) > self._threshold_for(outputs, targets)
            right = is_positive == (targets > 0.5)
        counted = targets != IGNORED
        return int(right[counted].sum()), int(counted.sum())

    def _reading(self, axes: list[int], outputs: Any, targets: Any, loss: Any) -> Reading:
        import torch

        readings = [*map(Reading, axes)]
        if targets.ndim == 2 and targets.shape[1] > 1:
            readings += [Reading(axis, ahead=True) for axis in axes]
        if len(readings) == 1:
            return readings[0]

        def distance_from_loss(reading: Reading) -> float:
            scores, labels = reading.aligned(outputs.float(), targets)
            entropy = torch.nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())
            return abs(float(entropy) - float(loss))

        def loss_if_perfect(reading: Reading) -> float:
            assert self._loss is not None
            perfect = torch.full_like(outputs, -10)
            scores, labels = reading.aligned(perfect, targets)
            scores.scatter_(-1, labels.clamp(min=0).long().unsqueeze(-1), 0)
            return float(self._loss(perfect, targets))

        if tuple(readings) in self._readings:
            return self._readings[tuple(readings)]
        measure = loss_if_perfect if self._loss else distance_from_loss
        (least, best), (second, _), *_ = sorted((measure(each), each) for each in readings)
        if least < second / 100:  # Otherwise this batch does not tell, and the next is asked too.
            self._readings[tuple(readings)] = best
        return best

    def _chooses_one_of_many(self, outputs: Any, targets: Any) -> bool:
        """Tells one-hot or soft targets from several labels that are each 0 or 1."""
        import torch

        if outputs.shape != targets.shape or outputs.ndim < 2 or outputs.shape[1] < 2:
            return False
        if self._is_one_of_many is None:
            first_class = torch.zeros_like(targets)
            first_class[:, 0] = 1
            low, high = (self._loss_at(level, outputs, first_class) for level in (0.25, 0.5))
            is_softmax = bool(((outputs.float().sum(1) - 1).abs() < 1e-2).all())
            is_one_each = bool(((targets.sum(1) - 1).abs() < 1e-2).all())
            # Cross-entropy is the same whatever is added to all of an example's scores.
            self._is_one_of_many = math.isclose(low, high, rel_tol=1e-3) or (
                is_softmax and is_one_each
            )
        return self._is_one_of_many

    def _threshold_for(self, outputs: Any, targets: Any) -> float:
        """0 for logits, whose loss for a label of 0 still falls below 0, and 0.5 for chances."""
        if bool((targets == -1).any()):
            self._threshold = 0.0
        if self._threshold is None:
            zeros = targets * 0
            none, half, one = (self._loss_at(level, outputs, zeros) for level in (0, 0.5, 1))
            # Binary cross-entropy soars at 1, and must not be asked about -1.
            is_moderate = one - half < 10 * (half - none)
            is_logit = is_moderate and self._loss_at(-1, outputs, zeros) < none
            self._threshold = 0.0 if is_logit else 0.5
        return self._threshold

    def _loss_at(self, level: float, outputs: Any, targets: Any) -> float:
        import torch

        outputs = torch.full_like(outputs, level)
        if self._loss:
            return float(self._loss(outputs, targets))
        labels = targets.reshape(outputs.shape).to(outputs)
        return float(torch.nn.functional.binary_cross_entropy_with_logits(outputs, labels))
