"""One call's optimiser for PyTorch, with its schedule, and FedProx's and SCAFFOLD's terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning.arrays import Arrays, check_positive, check_whole
from fedcomp.learning.config import positional_parameters
from fedcomp.learning.torch_data import to_tensor
from fedcomp.learning.trainers import NOT_PLAIN_SGD, Settings


@attrs.frozen
class DescentOptions:
    optimizer: Callable[[list[Any]], Any] | None
    scheduler: Callable[..., Any] | None
    max_grad_norm: float | None
    accumulate: int

    def __attrs_post_init__(self) -> None:
        check_whole("accumulate", self.accumulate, 1)
        if self.max_grad_norm is not None:
            check_positive("max_grad_norm", self.max_grad_norm)


class Descent:
    """`count_steps` gives the number of steps in the call. `scales_loss` is for float16."""

    def __init__(
        self,
        parameters: Mapping[str, Any],
        options: DescentOptions,
        settings: Settings,
        correction: Arrays | None,
        count_steps: Callable[[], int],
        *,
        scales_loss: bool = False,
    ) -> None:
        import torch

        self._parameters, self._options = list(parameters.values()), options
        make_optimizer = options.optimizer or functools.partial(torch.optim.SGD, lr=0.01)
        self._optimizer = make_optimizer(list(self._parameters))
        self._optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None
        if settings.learning_rate is not None:
            _scale_rates(self._optimizer.param_groups, settings.learning_rate)
        self._scheduler = _scheduler(options.scheduler, self._optimizer, count_steps)
        self._scaler = torch.amp.GradScaler(self._parameters[0].device.type, enabled=scales_loss)
        self._proximal, self._is_corrected = settings.proximal, correction is not None
        self._anchors = [(p, p.detach().clone()) for p in self._parameters if self._proximal]
        self._corrections = [
            (parameter, to_tensor(correction[name]).to(parameter))
            for name, parameter in parameters.items()
            if correction and name in correction
        ]
        self.total_step_size = 0.0

    def penalty(self) -> float:
        distances = ((p.detach() - anchor).square().sum() for p, anchor in self._anchors)
        return self._proximal / 2 * float(sum(distances))

    def add_gradient(self, loss: Any) -> None:
        self._scaler.scale(loss).backward()

    def step(self) -> None:
        import torch

        self._scaler.unscale_(self._optimizer)
        pulls = [(p, self._proximal * (p.detach() - anchor)) for p, anchor in self._anchors]
        for parameter, term in (*pulls, *self._corrections):
            parameter.grad = term.clone() if parameter.grad is None else term + parameter.grad
        if self._options.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._options.max_grad_norm)
        rate, scale = self._plain_rate() if self._is_corrected else 0.0, self._scaler.get_scale()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if self._scaler.get_scale() >= scale:  # Otherwise float16 overflowed, and it was skipped.
            self.total_step_size += rate
            if self._scheduler:
                self._scheduler.step()

    def _plain_rate(self) -> float:
        import torch

        groups = self._optimizer.param_groups
        is_plain = type(self._optimizer) is torch.optim.SGD and all(
            group["lr"] == groups[0]["lr"] and not group["momentum"] for group in groups
        )
        if not is_plain or self._options.max_grad_norm:
            raise fc.InvalidValueError(NOT_PLAIN_SGD)
        return float(groups[0]["lr"])


def _scale_rates(groups: list[dict[str, Any]], rate: float) -> None:
    """The first group that learns gets `rate`, and the others keep their ratios to it."""
    first = next((float(group["lr"]) for group in groups if group["lr"]), None)
    for group in groups:
        group["lr"] = rate * (float(group["lr"]) / first) if first else rate


def _scheduler(make: Callable[..., Any] | None, optimizer: Any, count: Callable[[], int]) -> Any:
    if make is None:
        return None
    required = [each for each in positional_parameters(make) if each.default is each.empty]
    return make(optimizer, count()) if len(required) > 1 else make(optimizer)
