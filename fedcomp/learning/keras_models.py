"""Keras 3 on TensorFlow, as the `train` and `evaluate` functions that a process takes."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.core.extras import require_extra
from fedcomp.learning.arrays import Arrays, listed
from fedcomp.learning.randomness import seeding_python_and_numpy
from fedcomp.learning.trainers import (
    NOT_PLAIN_SGD,
    Settings,
    Trained,
    Trainer,
    check_names,
)


def keras_trainer(
    build: Callable[[], Any] | None = None,
    /,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    proximal: float = 0.0,
    metrics: Iterable[str] = ("loss",),
) -> Any:
    """Decorates a function that returns a built and compiled model.

    The result is a `train` function under the same import name, and has `.evaluate`.

    Args:
        build: Called once in each process, when the model is first needed.
        epochs: Passes over a client's data in each round.
        batch_size: For data given as arrays. A list of batches is used as it is.
        proximal: FedProx's mu. The loss gains mu / 2 times the squared distance from the round's
            first weights.
        metrics: Which of the compiled model's metrics to report.
    """
    settings = Settings(epochs, batch_size, proximal)
    names = tuple(listed("metrics", metrics))

    def decorate(build: Callable[[], Any]) -> KerasTrainer:
        if not callable(build) or hasattr(build, "compile"):
            raise fc.TypeMismatchError(
                "keras_trainer takes a function that builds the model, since each site builds "
                "its own."
            )
        return KerasTrainer(build, settings, names)

    return decorate if build is None else decorate(build)


class KerasTrainer(Trainer):
    @functools.cached_property
    def _plain(self) -> _Model:
        return _Model(self._build, penalised=False)

    @functools.cached_property
    def _penalised(self) -> _Model:
        return _Model(self._build, penalised=True)

    @property
    def _shared(self) -> _Model:
        """The one that the trainer's own settings need, so that most runs build only one."""
        return self._penalised if self._settings.proximal else self._plain

    def initial_weights(self) -> Arrays:
        return {name: array.copy() for name, array in self._shared.initial.items()}

    def weights_of_another_build(self) -> Arrays:
        return _Model(self._build, penalised=False).initial

    def buffers(self) -> list[str]:
        return [name for name, weight in self._shared.variables.items() if not weight.trainable]

    def frozen(self) -> list[str]:
        return list(self._shared.frozen)

    def model(self, weights: Mapping[str, Any]) -> Any:
        """Returns a new Keras model with these weights, to predict with or to save."""
        model = _Model(self._build, penalised=False)
        model.assign(weights)
        model.finalize_state()
        return model.keras_model

    def _evaluate(self, weights: Mapping[str, Any], data: Any) -> tuple[dict[str, float], int]:
        model = self._shared
        model.assign(weights)
        model.set_penalty(0.0, {})
        batches = _batches(data, self._settings.batch_size, None)
        return self._one_pass(model, model.test_step, batches)

    def _train(
        self,
        weights: Mapping[str, Any],
        data: Any,
        settings: Settings,
        correction: Arrays | None,
        random: np.random.Generator,
    ) -> Trained:
        model = self._penalised if settings.proximal or correction else self._shared
        model.assign(weights)
        model.set_penalty(settings.proximal, correction or {})
        model.restart(random, settings.learning_rate)
        sizes: list[float] = []

        def step(batch: Any) -> Any:
            if correction:
                sizes.append(model.step_size())
            return model.train_step(batch)

        with seeding_python_and_numpy(random):
            for _ in range(settings.epochs):
                batches = _batches(data, settings.batch_size, random)
                metrics, count = self._one_pass(model, step, batches)
        return Trained(model.weights(), count, sum(sizes), metrics)

    def _one_pass(
        self, model: _Model, step: Callable[[Any], Any], batches: Iterable[tuple[Any, int]]
    ) -> tuple[dict[str, float], int]:
        model.keras_model.reset_metrics()
        logs, count = {}, 0
        for batch, size in batches:
            logs, count = step(batch), count + size
        if not count:
            raise fc.InvalidValueError("This client has no examples. Leave it out.")
        if missing := [name for name in self.metric_names if name not in logs]:
            raise fc.InvalidValueError(
                f"The model reports {', '.join(logs)}, but not {missing[0]!r}. Pass that metric "
                "to compile()."
            )
        return {name: float(logs[name]) for name in self.metric_names}, count


class _Model:
    def __init__(self, build: Callable[[], Any], *, penalised: bool) -> None:
        require_extra("tensorflow", "keras", "keras_trainer")
        import keras
        import tensorflow as tf

        if keras.backend.backend() != "tensorflow":
            raise fc.InvalidValueError("keras_trainer needs KERAS_BACKEND=tensorflow.")
        model = self.keras_model = build()
        if not (isinstance(model, keras.Model) and model.weights and model.compiled):
            raise fc.InvalidValueError(
                "A keras_trainer's function returns a keras.Model that is built, as it is when it "
                "starts with keras.Input, and compiled with an optimizer and a loss."
            )
        # Keras has no public walk over nested layers.
        layers = model._flatten_layers()
        self.variables = dict(zip(_stable_names(model, layers), model.weights, strict=True))
        moving = {id(v) for layer in layers if layer.trainable for v in _own_weights(layer)}
        moving.update(map(id, model.trainable_weights))
        self.frozen = [name for name, own in self.variables.items() if id(own) not in moving]
        self.initial = self.weights()
        self._with_derived_state = [
            layer for layer in layers if hasattr(layer, "finalize_state") and _own_weights(layer)
        ]
        self._seeds = [v for v in model.variables if v.name == "seed_generator_state"]
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self._fresh_optimizer = [(own, own.numpy()) for own in model.optimizer.variables]
        self._proximal = tf.Variable(0.0, trainable=False)
        self._penalties = {}
        for name, weight in self.variables.items():
            if penalised and weight.trainable:
                anchor, slope = (tf.Variable(weight.numpy(), trainable=False) for _ in range(2))
                weight.regularizer = functools.partial(
                    _penalty, weight.regularizer, self._proximal, anchor, slope
                )
                self._penalties[name] = anchor, slope
        # Steps, not fit(), which would build a new input pipeline for every client and round.
        self.train_step, self.test_step = map(self._traced, (model.train_step, model.test_step))

    def _traced(self, step: Callable[[Any], Any]) -> Any:
        import tensorflow as tf

        def with_current_state(batch: Any) -> Any:
            # A seed that was set for the initial weights would also fix TensorFlow's own draws.
            tf.compat.v1.get_default_graph().seed = None
            self.finalize_state()
            return step(batch)

        return tf.function(with_current_state, reduce_retracing=True)

    def finalize_state(self) -> None:
        """A layer such as Normalization computes with a copy of its weights, which this renews."""
        for layer in self._with_derived_state:
            layer.finalize_state()

    def weights(self) -> Arrays:
        return {name: np.array(own.numpy()) for name, own in self.variables.items()}

    def assign(self, weights: Mapping[str, Any]) -> None:
        check_names(self.variables, weights)
        for name, weight in self.variables.items():
            weight.assign(weights[name])

    def set_penalty(self, proximal: float, correction: Arrays) -> None:
        """Measures it from the weights as they are now."""
        self._proximal.assign(proximal)
        for name, (anchor, slope) in self._penalties.items():
            anchor.assign(self.variables[name].value)
            slope.assign(np.broadcast_to(correction.get(name, 0), slope.shape))

    def step_size(self) -> float:
        import keras

        optimizer = self.keras_model.optimizer
        extras = ("momentum", "clipnorm", "clipvalue", "global_clipnorm")
        if type(optimizer) is not keras.optimizers.SGD or any(
            getattr(optimizer, e) for e in extras
        ):
            raise fc.InvalidValueError(NOT_PLAIN_SGD)
        steps = optimizer.gradient_accumulation_steps or 1
        is_step = (int(optimizer._iterations) + 1) % steps == 0
        return float(optimizer.learning_rate) if is_step else 0.0

    def restart(self, random: np.random.Generator, learning_rate: float | None) -> None:
        from keras.src.random.seed_generator import global_seed_generator

        for variable, first in self._fresh_optimizer:
            variable.assign(first)
        self._set_rate(learning_rate)
        for seed in (*self._seeds, global_seed_generator().state):
            seed.assign(random.integers(2**30, size=2).astype(seed.dtype))

    @functools.cached_property
    def _set_rate(self) -> Callable[[float | None], None]:
        """A schedule keeps its shape, and is scaled. The first use must come before any tracing."""
        import keras
        import tensorflow as tf

        optimizer = self.keras_model.optimizer
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        given = optimizer._learning_rate
        if isinstance(given, keras.Variable):
            return lambda rate: None if rate is None else given.assign(rate)
        is_schedule = isinstance(given, keras.optimizers.schedules.LearningRateSchedule)
        schedule, factor = given if is_schedule else lambda step: given(), tf.Variable(1.0)
        own_rate = float(getattr(given, "warmup_target", None) or schedule(0))

        class Scaled(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
            def __call__(self, step: Any) -> Any:
                return factor * tf.cast(schedule(step), factor.dtype)

        def set_rate(rate: float | None) -> None:
            if rate is not None and not own_rate:
                raise fc.InvalidValueError(
                    "The config's learning_rate scales the optimiser's schedule by its first rate, "
                    "and that is 0. Start it above 0, or give it a `warmup_target`."
                )
            factor.assign(1.0 if rate is None else rate / own_rate)

        optimizer._learning_rate = Scaled()
        return set_rate


def _own_weights(layer: Any) -> list[Any]:
    nested = {id(v) for child in layer._flatten_layers(include_self=False) for v in child.weights}
    return [own for own in layer.weights if id(own) not in nested]


def _penalty(regularizer: Any, proximal: Any, anchor: Any, slope: Any, weight: Any) -> Any:
    """FedProx's term, and one that is zero but whose gradient is SCAFFOLD's correction."""
    import tensorflow as tf

    distance = tf.cast(proximal, anchor.dtype) / 2 * tf.reduce_sum(tf.square(weight - anchor))
    penalty = distance + tf.reduce_sum(slope * (weight - tf.stop_gradient(weight)))
    return penalty if regularizer is None else penalty + regularizer(weight)


def _stable_names(model: Any, layers: list[Any]) -> list[str]:
    """The weights' paths, as a process that had built no other model would number them.

    Keras numbers unnamed layers across the process: the server's "dense_4" may be a site's "dense".
    """
    kinds = {type(layer).__name__.lower().replace("_", "") for layer in layers}
    numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)

    def renumber(part: str) -> str:
        stem = re.sub(r"_\d+$", "", part)
        if stem.replace("_", "") not in kinds:
            return part
        number = numbers[stem].setdefault(part, len(numbers[stem]))
        return f"{stem}_{number}" if number else stem

    names, uses = [], collections.Counter[str]()
    for weight in model.weights:
        *owners, own = weight.path.removeprefix(f"{model.name}/").split("/")
        name = "/".join([*map(renumber, owners), re.sub(r"^variable_\d+$", "variable", own)])
        names.append(f"{name}:{uses[name]}" if uses[name] else name)
        uses[name] += 1
    return names


def _batches(
    data: Any, batch_size: int, random: np.random.Generator | None
) -> Iterator[tuple[Any, int]]:
    if isinstance(data, list) and not any(isinstance(item, np.ndarray) for item in data):
        yield from map(_examples, data)
        return
    import keras

    examples, count = _examples(data)
    order = np.arange(count) if random is None else random.permutation(count)
    for start in range(0, count, batch_size):
        rows = order[start : start + batch_size]
        yield keras.tree.map_structure(lambda part, rows=rows: part[rows], examples), len(rows)


def _examples(data: Any) -> tuple[tuple[Any, ...], int]:
    import keras

    if isinstance(data, Mapping) and {"x", "y"} <= data.keys() <= {"x", "y", "sample_weight"}:
        data = [data[key] for key in ("x", "y", "sample_weight") if key in data]
    if not isinstance(data, (tuple, list)) or len(data) not in (2, 3):
        raise fc.TypeMismatchError(
            "A keras_trainer's data is (x, y) or (x, y, sample_weight), a dict with those keys, "
            "or a list of such batches."
        )
    sizes = {len(part) for part in keras.tree.flatten(data)}
    if len(sizes) != 1:
        raise fc.InvalidValueError("A client's x and y differ in their number of rows.")
    return tuple(data), sizes.pop()
