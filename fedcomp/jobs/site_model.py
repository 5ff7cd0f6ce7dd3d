"""One site's copy of a job's model: trains it, scores it, and steps it by the mean update."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.jobs.file import Job
from fedcomp.jobs.loading import Code, Start
from fedcomp.learning.algorithm import Vectors
from fedcomp.learning.arrays import Arrays, check_whole
from fedcomp.learning.groups import WEIGHTS, Role
from fedcomp.learning.randomness import repeatable
from fedcomp.learning.torch_models import TorchTrainer

# So many weights are worked on at a time, so that the arithmetic copies no whole model.
_SLICE = 2**18


class SiteModel:
    """Its `variables` change in place. `budget` is the folder of the site's privacy budget."""

    def __init__(self, job: Job, code: Code, start: Start, data: Any, budget: Path) -> None:
        self._job, self._code, self._data, self._budget = job, code, data, budget
        self.algorithm, self._layout = start.algorithm, start.algorithm.layout
        held = self.algorithm.shared | self.algorithm.kept | self._layout.weights(Role.FROZEN)
        self.variables = held.pack(held.initial)

    def weights(self, names: Sequence[str]) -> dict[Any, Any]:
        arrays: Arrays = {}
        for key, group in self._layout.by_variable(WEIGHTS).items():
            arrays |= group.vector.split(self.variables[key])
        return self._layout.structure.restore({name: arrays[name] for name in names})

    def evaluate(self) -> list[float]:
        """The number of examples, and each score times that."""
        assert self._code.evaluate
        match self._code.evaluate(self._layout.codec().decode(self.variables), self._data):
            case (scores, count):
                return _weighted(scores, count, self._job.evaluation, "evaluate")
        raise fc.TypeMismatchError("`evaluate` returns (metrics, num_examples).")

    def train(self, round: int, run: str) -> tuple[Vectors, list[float]]:
        """Returns the update, with the new buffers; and the metrics, as `evaluate` does."""
        algorithm, layout = self.algorithm, self._layout
        weights, count, *rest = self._call_train(round, run)
        codec = layout.codec(Role.STEPPED, Role.AVERAGED, Role.LOCAL)
        trained = codec.encode(weights, "The weights that `train` returns")
        del weights
        for (name, bounds), value in zip(algorithm.returns.items(), rest, strict=False):
            trained[name] = fc.bounded(np.array(value, np.float64), bounds)
        scores = rest[-1] if len(rest) > len(algorithm.returns) else {}
        numbers = _weighted(scores, count, self._job.metrics, "train")
        update = {key: np.empty(g.vector.size, g.work) for key, g in algorithm.updated.items()}
        for part in self._slices():
            changes, kept = algorithm.site_update(_cut(self.variables, part), _cut(trained, part))
            _put(update, part, changes)
            _put(self.variables, part, kept)
        _put(self.variables, slice(None), {key: trained[key] for key in self.keys_of(Role.LOCAL)})
        return update | {key: trained[key] for key in self.keys_of(Role.AVERAGED)}, numbers

    def _call_train(self, round: int, run: str) -> Sequence[Any]:
        job, train, algorithm = self._job, self._code.train, self.algorithm
        arguments = [self._layout.codec().decode(self.variables), self._data]
        if algorithm.takes_config(train, (config := job.config_of(round)) or None):
            arguments.append(config)
        pairs = zip(
            algorithm.argument_codecs, algorithm.train_arguments(self.variables), strict=True
        )
        arguments += [codec.decode(vectors, copy=False) for codec, vectors in pairs]
        function: Callable[..., Any] = train
        if job.privacy:
            assert isinstance(train, TorchTrainer)
            progress = {"run": run, "round": round, "rounds": job.rounds}
            function = train.private_with_ledger
            arguments += [job.privacy, progress, self._budget]
        with contextlib.nullcontext() if job.seed is None else repeatable(job.seed):
            returned = function(*arguments)
        if not isinstance(returned, tuple) or len(returned) - len(algorithm.returns) not in (2, 3):
            more = "".join(f", {name}" for name in algorithm.returns)
            raise fc.TypeMismatchError(
                f"`train` returns (weights, num_examples{more}), and then any dict of metrics."
            )
        return returned

    def step(self, means: Vectors, round: int) -> None:
        """The job's optimisers are all elementwise, and every site is in every round."""
        for part in self._slices():
            stepped = self.algorithm.server_step(
                _cut(self.variables, part), _cut(means, part), np.float64(round), np.float64(1)
            )
            _put(self.variables, part, stepped)

    def keys_of(self, role: Role) -> list[str]:
        return [*self._layout.by_variable(WEIGHTS, role)]

    def _slices(self) -> Iterator[slice]:
        longest = max(vector.size for vector in self.algorithm.shared.vectors.values())
        return (slice(start, start + _SLICE) for start in range(0, longest, _SLICE))


def _cut(vectors: Vectors, part: slice) -> Vectors:
    return {key: value[part] if value.ndim else value for key, value in vectors.items()}


def _put(vectors: Vectors, part: slice, values: Vectors) -> None:
    for key, value in values.items():
        vectors[key][part] = value


def _weighted(scores: Any, count: Any, names: Sequence[str], function: str) -> list[float]:
    try:
        check_whole("num_examples", count, 1)
    except fc.InvalidValueError:
        raise fc.InvalidValueError(f"`{function}` must count at least one example.") from None
    for name in names:
        if not isinstance(scores, Mapping) or name not in scores or np.ndim(scores[name]):
            raise fc.TypeMismatchError(f"`{function}` returns no number for the metric {name!r}.")
    return [float(count), *(float(scores[name]) * float(count) for name in names)]
