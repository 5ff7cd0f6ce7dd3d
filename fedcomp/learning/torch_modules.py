"""A user's `torch.nn.Module`: its weights by name, and which of them training may change."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import BFLOAT16, dtype_named
from fedcomp.learning import torch_data
from fedcomp.learning.arrays import Array, Arrays
from fedcomp.learning.trainers import check_names


class Network:
    def __init__(
        self, build: Callable[[], Any], device: str | None = None, *, seeks_gpu: bool = True
    ) -> None:
        if importlib.util.find_spec("torch") is None:
            raise fc.MissingExtraError("torch_trainer needs PyTorch. Run: pip install torch")
        import torch

        module = self.module = build()
        is_module = isinstance(module, torch.nn.Module)
        if is_module and device:
            module.to(device)
        elif is_module and seeks_gpu and all(each.is_cpu for each in module.parameters()):
            module.to("cuda" if torch.cuda.is_available() else "cpu")
        self.trainable = (
            {n: p for n, p in module.named_parameters() if p.requires_grad} if is_module else {}
        )
        if not self.trainable or any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise fc.InvalidValueError(
                "A torch_trainer's function returns a torch.nn.Module that has parameters to "
                "train. If it has lazy layers, call it once first."
            )
        saved = module.state_dict().keys()
        buffers = [name for name, _ in module.named_buffers() if name in saved]
        self._names = [*dict(module.named_parameters()), *buffers]  # Tied weights come once.
        self.is_as_built = True
        self._frozen_layers = [*_frozen_layers(module)]
        fixed = {id(b) for layer in self._frozen_layers for b in layer.buffers(recurse=False)}
        self.frozen = [
            name
            for name, tensor in self.tensors.items()
            if name not in self.trainable
            and (name not in buffers or id(tensor) in fixed or not tensor.isfinite().all())
        ]
        self.normalises = any(hasattr(layer, "running_mean") for layer in module.modules())
        self.takes_labels = "labels" in inspect.signature(module.forward).parameters
        first = next(iter(self.trainable.values()))
        self.placement = first.device, first.dtype

    @property
    def tensors(self) -> dict[str, Any]:
        """Looked up each time, since a layer may replace a buffer, rather than change it."""
        found = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: found[name] for name in self._names}

    def weights(self) -> Arrays:
        return {name: _to_array(tensor) for name, tensor in self.tensors.items()}

    def assign(self, weights: Mapping[str, Any]) -> None:
        check_names(self.tensors, weights)
        self.is_as_built = False
        for name, tensor in self.tensors.items():
            if np.shape(weights[name]) != tuple(tensor.shape):
                raise fc.TypeMismatchError(f"The weight {name!r} does not have this model's shape.")
            tensor.detach().copy_(torch_data.to_tensor(weights[name]))

    def start_training(self) -> None:
        """A frozen BatchNorm keeps its statistics too, as it does in Keras."""
        self.module.train()
        for layer in self._frozen_layers:
            if next(layer.buffers(recurse=False), None) is not None and not _has_layers(layer):
                layer.eval()


def _has_layers(layer: Any) -> bool:
    return next(layer.children(), None) is not None


def _frozen_layers(module: Any) -> Iterator[Any]:
    """Yields each layer whose parameters are all frozen.

    One that has none, such as BatchNorm(affine=False), goes with the nearest layer before it that
    has, or if it comes first among its siblings, with the nearest after it.
    """

    def is_frozen(layer: Any) -> bool:
        return not any(parameter.requires_grad for parameter in layer.parameters())

    if is_frozen(module):
        yield from module.modules()
        return
    children = list(module.children())
    owners = [child for child in children if next(child.parameters(), None) is not None]
    neighbour = owners[0] if owners else module
    for child in children:
        if child in owners:
            neighbour = child
            yield from _frozen_layers(child)
        elif is_frozen(neighbour):
            yield from child.modules()


def _to_array(tensor: Any) -> Array:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.float().numpy(), dtype_named(BFLOAT16))
    return np.array(tensor.numpy())
