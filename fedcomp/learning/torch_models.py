"""PyTorch, as the `train` and `evaluate` functions that a process takes."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning import torch_data
from fedcomp.learning.arrays import Arrays
from fedcomp.learning.files import PathLike
from fedcomp.learning.handles import resolve
from fedcomp.learning.randomness import generator_for, seeding_torch
from fedcomp.learning.site_budget import Request, charge
from fedcomp.learning.site_store import own_folder
from fedcomp.learning.torch_accuracy import Accuracy, class_axes
from fedcomp.learning.torch_data import Batch
from fedcomp.learning.torch_descent import Descent, DescentOptions
from fedcomp.learning.torch_modules import Network
from fedcomp.learning.torch_privacy import (
    NoisyGradient,
    check_examples_stay_apart,
    opacus_takes,
    poisson_sample,
)
from fedcomp.learning.trainers import Settings, Trained, Trainer

_BUILT_IN_METRICS = ("loss", "accuracy")
_NO_EXAMPLES = "This client has no examples. Leave it out."


def torch_trainer(
    build: Callable[[], Any] | None = None,
    /,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Callable[[list[Any]], Any] | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    proximal: float = 0.0,
    metrics: Iterable[str | Callable[[Any, Any], Any]] = ("loss",),
    dataset: Callable[[Any], Any] | None = None,
    scheduler: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    precision: str | None = None,
    device: str | None = None,
) -> Any:
    """Decorates a function that returns a `torch.nn.Module`.

    The result is a `train` function under the same import name, and has `.evaluate`. For
    ExamplePrivacy, sites call its `.private`.

    Args:
        build: Called once in each process, when the model is first needed.
        loss: `loss(outputs, targets)` gives a batch's mean loss. By default it is the model's own
            `.loss`, as Hugging Face's models have, or else cross-entropy.
        optimizer: Makes the optimiser from the trainable parameters. By default SGD at 0.01.
        epochs: Passes over a client's data in each round.
        batch_size: For arrays and Datasets. A DataLoader or a list of batches is used as it is.
        proximal: FedProx's mu. The loss gains mu / 2 times the squared distance from the round's
            first weights.
        metrics: "loss", "accuracy", or functions `metric(outputs, targets)` of a batch's mean.
        dataset: Runs at the site, and turns its data into a Dataset, a DataLoader or arrays.
        scheduler: `scheduler(optimizer)` or `scheduler(optimizer, steps)` makes a round's schedule,
            which advances with each of its `steps` steps.
        max_grad_norm: Each step's gradient is scaled down to at most this L2 norm.
        accumulate: How many batches make one step.
        precision: "bfloat16" or "float16", for mixed precision. The weights keep their dtype.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
    """
    settings = Settings(epochs, batch_size, proximal)
    functions = {"loss": loss, "optimizer": optimizer, "dataset": dataset, "scheduler": scheduler}
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise fc.TypeMismatchError(f"`{name}` is a function, not a {type(function).__name__}.")
    if precision not in (None, "bfloat16", "float16"):
        raise fc.InvalidValueError(f'`precision` is "bfloat16" or "float16", not {precision!r}.')
    descent = DescentOptions(optimizer, scheduler, max_grad_norm, accumulate)
    named = _by_name([metrics] if isinstance(metrics, str) else metrics)
    options = _Options(loss, dataset, named, descent, precision, device)

    def decorate(build: Callable[[], Any]) -> TorchTrainer:
        if not callable(build) or hasattr(build, "state_dict"):
            raise fc.TypeMismatchError(
                "torch_trainer takes a function that builds the model, since each site builds "
                "its own."
            )
        return TorchTrainer(build, settings, options)

    return decorate if build is None else decorate(build)


@attrs.frozen
class _Options:
    loss: Callable[[Any, Any], Any] | None
    dataset: Callable[[Any], Any] | None
    metrics: dict[str, Any]
    descent: DescentOptions
    precision: str | None
    device: str | None


class TorchTrainer(Trainer):
    takes_datasets = True

    def __init__(self, build: Callable[[], Any], settings: Settings, options: _Options) -> None:
        super().__init__(build, settings, tuple(options.metrics))
        self._options = options

        def private(weights: Any, data: Any, config: Any, terms: Any, progress: Any) -> Any:
            return private_with_ledger(weights, data, config, terms, progress, own_folder())

        def private_with_ledger(
            weights: Any, data: Any, config: Any, terms: Any, progress: Any, folder: PathLike
        ) -> Any:
            settings, request = self._settings.changed_by(config), Request(**terms, **progress)
            with self._lock:
                return self._train_privately(weights, data, settings, request, folder)

        self.private = self._named(private)
        self.private_with_ledger = self._named(private_with_ledger)

    @functools.cached_property
    def _network(self) -> Network:
        network = Network(self._build, self._options.device)
        if hasattr(self._options.loss, "state_dict"):  # Its class weights must be there too.
            self._options.loss.to(network.placement[0])  # type: ignore[union-attr]
        return network

    @property
    def parts(self) -> dict[str, Any]:
        options = self._options
        own = {"loss": options.loss, "dataset": options.dataset, "precision": options.precision}
        return super().parts | own | attrs.asdict(options.descent, recurse=False)

    @functools.cached_property
    def _initial(self) -> Arrays:
        """Made only when asked for, so that a site does not hold this copy too."""
        network = self._network
        return network.weights() if network.is_as_built else self.weights_of_another_build()

    def initial_weights(self) -> Arrays:
        return {name: array.copy() for name, array in self._initial.items()}

    def weights_of_another_build(self) -> Arrays:
        return Network(self._build, "cpu").weights()

    def buffers(self) -> list[str]:
        return [name for name in self._network.tensors if name not in self._network.trainable]

    def frozen(self) -> list[str]:
        return list(self._network.frozen)

    def model(self, weights: Mapping[str, Any]) -> Any:
        """Returns a new module with these weights, as built and in evaluation mode."""
        network = Network(self._build, self._options.device, seeks_gpu=False)
        network.assign(weights)
        return network.module.eval()

    def _examples(self, data: Any) -> Any:
        data = resolve(data)
        return self._options.dataset(data) if self._options.dataset else data

    def _evaluate(self, weights: Mapping[str, Any], data: Any) -> tuple[dict[str, float], int]:
        import torch

        self._network.assign(weights)
        self._network.module.eval()
        scores = _Scores(self._options)
        with torch.no_grad(), torch.random.fork_rng():
            for examples in torch_data.batches(self._examples(data), self._settings.batch_size):
                batch = Batch.of(examples, *self._network.placement)
                scores.add(batch, *self._forward(batch))
        return scores.means()

    def _train(
        self,
        weights: Mapping[str, Any],
        data: Any,
        settings: Settings,
        correction: Arrays | None,
        random: np.random.Generator,
    ) -> Trained:
        import torch

        network, options = self._network, self._options
        network.assign(weights)
        network.start_training()
        with seeding_torch(random), torch.enable_grad():
            epoch = functools.partial(
                torch_data.batches,
                self._examples(data),
                settings.batch_size,
                shuffle=True,
                lone_last=not network.normalises,
            )

            def count_steps() -> int:
                return settings.epochs * math.ceil(_length(epoch()) / options.descent.accumulate)

            descent = Descent(
                network.trainable,
                options.descent,
                settings,
                correction,
                count_steps,
                scales_loss=options.precision == "float16",
            )
            for _ in range(settings.epochs):
                metrics, count = self._one_epoch(epoch(), descent)
        return Trained(network.weights(), count, descent.total_step_size, metrics)

    def _train_privately(
        self, weights: Any, data: Any, settings: Settings, request: Request, folder: PathLike
    ) -> tuple[Arrays, int]:
        import torch

        network, options = self._network, self._options
        network.assign(weights)
        network.start_training()
        check_examples_stay_apart(network)
        if options.precision == "float16":
            raise fc.InvalidValueError('With ExamplePrivacy, `precision` can only be "bfloat16".')
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeding_torch(generator_for(weights)))
            stack.enter_context(torch.enable_grad())
            count, take = torch_data.by_row(self._examples(data))
            if not count:
                raise fc.InvalidValueError(_NO_EXAMPLES)
            per_epoch = math.ceil(count / (settings.batch_size * options.descent.accumulate))
            steps = settings.epochs * per_epoch
            # A model's own loss is a mean over its batch's labels, which ties examples together.
            has_own_loss = options.loss is None and network.takes_labels
            width = settings.batch_size if not has_own_loss and opacus_takes(network) else 1
            gradient = NoisyGradient(network, request.clip_norm)
            if width > 1:
                stack.enter_context(gradient.recording())
            descent = Descent(network.trainable, options.descent, settings, None, lambda: steps)
            noise_multiplier = charge(folder, request, 1 / per_epoch, steps)
            for _ in range(steps):
                sample = poisson_sample(count, per_epoch)
                for rows in (sample[at : at + width] for at in range(0, len(sample), width)):
                    batch = Batch.of(take(rows), *network.placement)
                    if width > 1:
                        gradient.add_many(self._sum_of_losses(batch), len(rows))
                    else:
                        gradient.add_one(self._forward(batch)[1])
                gradient.release(noise_multiplier, count / per_epoch)
                descent.step()
        return network.weights(), count

    def _sum_of_losses(self, batch: Batch) -> Any:
        """Each example's is worked out alone, so that no class weight ties it to the others."""
        outputs, loss = self._outputs(batch)[0], self._options.loss
        if loss is None and batch.targets.ndim == 1:
            return _cross_entropy(outputs, batch.targets, reduction="sum")
        alone = zip(outputs.split(1), batch.targets.split(1), strict=True)
        return sum((loss or _cross_entropy)(*each) for each in alone)

    def _one_epoch(self, batches: Iterable[Any], descent: Descent) -> tuple[dict[str, float], int]:
        scores, rest = _Scores(self._options), iter(batches)
        while group := list(itertools.islice(rest, self._options.descent.accumulate)):
            group = [Batch.of(examples, *self._network.placement) for examples in group]
            size, penalty = sum(batch.size for batch in group), descent.penalty()
            for batch in group:
                outputs, loss = self._forward(batch)
                descent.add_gradient(loss * (batch.size / size))
                scores.add(batch, outputs.detach(), loss.detach(), penalty)
            descent.step()
        return scores.means()

    def _forward(self, batch: Batch) -> tuple[Any, Any]:
        """Returns the outputs, and their mean loss."""
        outputs, own_loss = self._outputs(batch)
        if own_loss is None:
            return outputs, (self._options.loss or _cross_entropy)(outputs, batch.targets)
        return outputs, own_loss

    def _outputs(self, batch: Batch) -> tuple[Any, Any]:
        """Also returns the model's own loss, if it has one and is to be judged by it."""
        import torch

        network, keywords, precision = self._network, dict(batch.keywords), self._options.precision
        if batch.is_named and self._options.loss is None and network.takes_labels:
            keywords["labels"] = batch.targets
        device, dtype = network.placement
        with torch.autocast(device.type, precision and getattr(torch, precision), bool(precision)):
            returned = network.module(*batch.inputs, **keywords)
        outputs = getattr(returned, "logits", returned)
        own_loss = None if self._options.loss else getattr(returned, "loss", None)
        return outputs.to(dtype) if precision else outputs, own_loss


class _Scores:
    """One pass's metrics. Accuracy is a mean over the labels, and the rest over the examples."""

    def __init__(self, options: _Options) -> None:
        self._metrics, self._accuracy = options.metrics, Accuracy(options.loss)
        self._totals = collections.Counter[str]()
        self._weights = collections.Counter[str]()
        self._examples = 0

    def add(self, batch: Batch, outputs: Any, loss: Any, penalty: float = 0.0) -> None:
        self._examples += batch.size
        for name, metric in self._metrics.items():
            total: Any
            if metric == "accuracy":
                total, weight = self._accuracy.count(outputs, batch.targets, loss)
            else:
                mean = loss + penalty if metric == "loss" else metric(outputs, batch.targets)
                total, weight = float(mean) * batch.size, batch.size
            self._totals[name] += total
            self._weights[name] += weight

    def means(self) -> tuple[dict[str, float], int]:
        if not self._examples:
            raise fc.InvalidValueError(_NO_EXAMPLES)
        return {
            n: self._totals[n] / max(self._weights[n], 1) for n in self._metrics
        }, self._examples


def _cross_entropy(outputs: Any, targets: Any, reduction: str = "mean") -> Any:
    import torch

    axes = class_axes(outputs, targets)
    if not axes or targets.is_floating_point():
        raise fc.InvalidValueError(
            "The default loss is cross-entropy, for one output a class and whole-number "
            "labels. Give torch_trainer another, as in loss=torch.nn.functional.mse_loss."
        )
    return torch.nn.functional.cross_entropy(
        outputs.movedim(axes[0], 1), targets, reduction=reduction
    )


def _length(batches: Iterable[Any]) -> int:
    is_stream = hasattr(batches, "dataset") and not isinstance(batches.dataset, Sized)
    return len(batches) if isinstance(batches, Sized) and not is_stream else sum(1 for _ in batches)


def _by_name(metrics: Iterable[Any]) -> dict[str, Any]:
    named = {}
    for metric in metrics:
        name = metric if isinstance(metric, str) else getattr(metric, "__name__", "")
        if not (callable(metric) or name in _BUILT_IN_METRICS) or not name.isidentifier():
            raise fc.InvalidValueError(
                f'A torch_trainer\'s metric is "loss", "accuracy" or a named function of outputs '
                f"and targets, not {metric!r}."
            )
        named[name] = metric
    return named
