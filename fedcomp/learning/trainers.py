"""What the trainers of all frameworks share: their import names, settings and results."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import Arrays, check_positive, check_whole
from fedcomp.learning.randomness import generator_for

NOT_PLAIN_SGD = (
    "SCAFFOLD works out a site's mean gradient from its steps, so the site's optimiser must be "
    "plain SGD, with one learning rate, no momentum and no clipping."
)


@attrs.frozen
class Settings:
    """What a round's config may change. With no `learning_rate`, the optimiser keeps its own."""

    epochs: int
    batch_size: int
    proximal: float
    learning_rate: float | None = None

    def __attrs_post_init__(self) -> None:
        check_whole("epochs", self.epochs, 1)
        check_whole("batch_size", self.batch_size, 1)
        for name in ("proximal", "learning_rate"):
            if getattr(self, name) not in (0, None):
                check_positive(name, getattr(self, name))

    def changed_by(self, config: Mapping[str, Any]) -> Settings:
        known = attrs.fields_dict(Settings)
        if unknown := [name for name in config if name not in known]:
            raise fc.InvalidValueError(
                f"A trainer's config may set {', '.join(known)}, but not {unknown[0]!r}."
            )
        return attrs.evolve(self, **config)


class Trained(NamedTuple):
    weights: Arrays
    num_examples: int
    total_step_size: float
    metrics: dict[str, float]


class Trainer(abc.ABC):
    """Each call starts afresh, so nothing of one simulated client's reaches the next."""

    takes_datasets: ClassVar[bool] = False

    def __init__(
        self, build: Callable[[], Any], settings: Settings, metric_names: tuple[str, ...]
    ) -> None:
        self._build, self._settings, self.metric_names = build, settings, metric_names
        self._lock = threading.RLock()
        self.__module__ = build.__module__
        self.__name__ = getattr(build, "__name__", "train")
        self.__qualname__ = getattr(build, "__qualname__", "<train>")

        def evaluate(weights: Mapping[str, Any], data: Any) -> tuple[dict[str, float], int]:
            with self._lock:
                return self._evaluate(weights, data)

        self.evaluate = self._named(evaluate)

    def _named(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For an attribute of the same name. A site could not be given a method by name."""
        function.__module__ = self.__module__
        function.__qualname__ = f"{self.__qualname__}.{function.__name__}"
        vars(function).update(metric_names=self.metric_names, takes_datasets=self.takes_datasets)
        return function

    def __call__(
        self,
        weights: Mapping[str, Any],
        data: Any,
        config: Mapping[str, Any] | None = None,
        correction: Arrays | None = None,
    ) -> tuple[Any, ...]:
        settings = self._settings.changed_by(config or {})
        with self._lock:
            random = generator_for(weights)
            trained = self._train(weights, data, settings, correction, random)
        result = trained[:2] if correction is None else trained[:3]
        return (*result, trained.metrics) if trained.metrics else result

    def check_config(self, config: Mapping[str, Any]) -> None:
        self._settings.changed_by(config)

    @property
    def parts(self) -> dict[str, Any]:
        """The user's functions and settings, of which it is made."""
        return {"build": self._build, **attrs.asdict(self._settings)}

    @abc.abstractmethod
    def initial_weights(self) -> Arrays: ...

    @abc.abstractmethod
    def weights_of_another_build(self) -> Arrays:
        """They differ from `initial_weights` where the function draws them at random."""

    @abc.abstractmethod
    def buffers(self) -> list[str]: ...

    @abc.abstractmethod
    def frozen(self) -> list[str]: ...

    @abc.abstractmethod
    def _evaluate(self, weights: Mapping[str, Any], data: Any) -> tuple[dict[str, float], int]: ...

    @abc.abstractmethod
    def _train(
        self,
        weights: Mapping[str, Any],
        data: Any,
        settings: Settings,
        correction: Arrays | None,
        random: np.random.Generator,
    ) -> Trained:
        """Builds the model if need be, and only then seeds all that it draws from `random`."""


def check_names(expected: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    if odd := sorted(expected.keys() ^ weights.keys()):
        raise fc.TypeMismatchError(
            f"The weights do not fit this model: only one of the two has {', '.join(odd)}."
        )
