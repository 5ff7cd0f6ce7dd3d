"""A step of DP-SGD, of Abadi et al., "Deep Learning with Differential Privacy" (2016).

Opacus works out each example's gradient. The sample and the noise come from a secure source.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.learning.mechanism import Mechanism
from fedcomp.learning.torch_modules import Network

# Covers float64's rounding in a norm, and in the sum of a batch of up to a million examples.
_MARGIN = 1 - 2.0**-12
# So many values are widened to float64 at a time. On a processor, they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**24


def poisson_sample(count: int, one_in: int) -> list[int]:
    """Takes each of `count` rows with a chance of one in `one_in`, less at most 2**-63."""
    draws = np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> np.uint64(1)
    rows: list[int] = np.flatnonzero(draws < np.uint64(2**63 // one_in)).tolist()
    return rows


def check_examples_stay_apart(network: Network) -> None:
    import torch

    for name, layer in network.module.named_modules():
        is_batch_norm = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (layer.training or layer.running_mean is None):
            raise fc.InvalidValueError(
                f"The BatchNorm {name!r} mixes a batch's examples, so none has a gradient of its "
                "own. Freeze it, or use GroupNorm, as opacus.validators.ModuleValidator.fix does."
            )
        is_embedding = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if is_embedding and layer.max_norm is not None and layer.weight.requires_grad:
            raise fc.InvalidValueError(
                f"The embedding {name!r} has a max_norm, so it rescales the rows that examples "
                "use, with no noise on that. Leave max_norm out."
            )


def opacus_takes(network: Network) -> bool:
    """If not, as with nn.LSTM, the examples go through the model one at a time."""
    import torch

    try:
        import opacus
    except ImportError:
        raise fc.MissingExtraError("ExamplePrivacy needs Opacus: pip install opacus") from None
    if any(isinstance(layer, torch.nn.EmbeddingBag) for layer in network.module.modules()):
        return False  # Opacus accepts it, and then fails unless it is called with offsets.
    checks = (opacus.validators.ModuleValidator.validate, opacus.GradSampleModule.validate)
    return not any(check(network.module) for check in checks)


class NoisyGradient:
    """Adds up examples' clipped gradients, until `release` gives the parameters their noisy sum."""

    def __init__(self, network: Network, clip_norm: float) -> None:
        import torch

        self._network, self._clip_norm = network, clip_norm
        self._parameters = list(network.trainable.values())
        self._sizes = [parameter.numel() for parameter in self._parameters]
        # In float32, a large layer's norm and a large batch's sum are off by more than the margin.
        self._sums = [each.new_zeros(each.shape, dtype=torch.float64) for each in self._parameters]
        # The sum is rounded to the noise's grid, where one example can move each value a step more.
        self._step = Mechanism(clip_norm, 1).step
        self._limit = clip_norm * _MARGIN - self._step * math.sqrt(sum(self._sizes))
        self._buffers = {name: each.clone() for name, each in network.module.named_buffers()}

    def add_one(self, loss: Any) -> None:
        import torch

        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        self._add([None if each is None else each.to_dense()[None] for each in gradients])

    def add_many(self, sum_of_losses: Any, count: int) -> None:
        """Use it inside `recording()`."""
        sum_of_losses.backward()
        gradients = [getattr(parameter, "grad_sample", None) for parameter in self._parameters]
        for (name, parameter), each in zip(self._network.trainable.items(), gradients, strict=True):
            is_missing = each is None and parameter.grad is not None
            if is_missing or (each is not None and (isinstance(each, list) or len(each) != count)):
                raise fc.InvalidValueError(
                    f"Opacus finds no gradient of {name!r} for each example, since its layer does "
                    "not get a row for each. Train on one example at a time, as with batch_size=1 "
                    "and accumulate=256."
                )
            parameter.grad = parameter.grad_sample = None
        self._add(gradients)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        import opacus

        # PyTorch says this of Opacus's hooks whenever the data itself needs no gradient.
        warnings.filterwarnings("ignore", "Full backward hook is firing", module=__name__)
        hooked = opacus.GradSampleModule(self._network.module, loss_reduction="sum", strict=False)
        try:
            yield
        finally:
            hooked.to_standard_module()

    def _add(self, gradients: list[Any]) -> None:
        """Each has a row for each example, or is None for a parameter that went unused."""
        import torch

        used: list[tuple[Any, Any]] = []
        for total, each in zip(self._sums, gradients, strict=True):
            if each is not None:
                width = max((_CPU_BLOCK if total.is_cpu else _GPU_BLOCK) // len(each), 1)
                blocks = each.reshape(len(each), -1).split(width, dim=1)
                used += zip(total.view(-1).split(width), blocks, strict=True)
        norms = torch.stack([rows.double().norm(dim=1) for _, rows in used]).norm(dim=0)
        if not norms.isfinite().all():  # It counts as zero, or the whole model would show it.
            used = [(total, rows[norms.isfinite()]) for total, rows in used]
            norms = norms[norms.isfinite()]
        factors = self._limit / norms.clamp(min=self._limit)
        for total, rows in used:
            total += factors @ rows.double()

    def release(self, noise_multiplier: float, expected_examples: float) -> None:
        import torch

        for name, buffer in self._network.module.named_buffers():
            before = self._buffers.get(name)
            if before is None or not torch.equal(buffer.nan_to_num(), before.nan_to_num()):
                raise fc.InvalidValueError(
                    f"The buffer {name!r} changes as the model trains, and so would keep examples "
                    "with no noise on them. Freeze its layer."
                )
        step = self._step
        noise = Mechanism(self._clip_norm, noise_multiplier).noise((sum(self._sizes),))
        parts = torch.from_numpy(noise).split(self._sizes)
        for parameter, total, part in zip(self._parameters, self._sums, parts, strict=True):
            noisy = (total / step).round() * step + part.to(total.device).view_as(total)
            parameter.grad = (noisy / expected_examples).to(parameter.dtype)
            total.zero_()
