"""Each kind of federated computation on the sites' values, and the same work in plain NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import fedcomp as fc

STEP = 2**-8
LIMIT = np.float32(0.25)
PYTHON_FUNCTIONS = [
    "benchmarks.cases.computations:train",
    "fedcomp.analytics.heavy_hitters.iblt:sketch_strings",
]
_BOUNDS = dict.fromkeys(["values", "limit"], fc.Bounds(0, 1, step=STEP))
_ROW_LENGTH, _KEYS = 100, 4
_CLIP_NORM, _NOISE = 400.0, 5e-5

Call = Callable[[Any], Any]


def make_inputs(sites: int, size: int) -> dict[str, np.ndarray]:
    """The vectors are on the grid, so that their sums are exact. The words follow Zipf's law."""
    rng = np.random.default_rng(1)
    vectors = (np.round(rng.beta(2, 5, (sites, size)) / STEP) * STEP).astype(np.float32)
    words = np.char.add("code", (rng.zipf(1.5, (sites, size)) % 500).astype("U3"))
    return {"vectors": vectors, "words": words}


def write_inputs(folder: Path, inputs: Mapping[str, np.ndarray], place: int) -> dict[str, Path]:
    """One site's files."""
    files = {"vectors": folder / f"{place}.npy", "words": folder / f"{place}.csv"}
    np.save(files["vectors"], inputs["vectors"][place])
    files["words"].write_text("\n".join(["word", *inputs["words"][place]]))
    return files


@attrs.frozen
class Case:
    # Given the length of a site's data, makes the call.
    call_for: Callable[[int], Call]
    plain: Callable[[np.ndarray], Any]
    # With None, it runs in the clear.
    policy: fc.Encryption | None
    data: str = "vectors"
    tolerance: float = 0.0

    def pipeline(self) -> Any:
        return None if self.policy is None else fc.fhe_pipeline(self.policy)

    def simulated(self, values: np.ndarray) -> list[Any]:
        """A client's words are a sequence of batches."""
        return [[each] for each in values] if self.data == "words" else [*values]


def _vector(size: int) -> fc.TensorType:
    return fc.TensorType(np.float32, [size])


def _of(body: Callable[[Any, Any], Any]) -> Callable[[int], Call]:
    def call_for(size: int) -> Call:
        values = fc.FederatedType(_vector(size), fc.CLIENTS)
        computation = fc.federated_computation(
            body, values, fc.FederatedType(np.float32, fc.SERVER)
        )
        return lambda given: computation(given, LIMIT)

    return call_for


@fc.numpy_computation
def _count_over(values: Any, limit: Any) -> Any:
    return np.sum(values > limit)


@fc.numpy_computation
def _largest(values: Any) -> Any:
    return np.max(values)


def _count(values: Any, limit: Any) -> Any:
    return fc.federated_sum(fc.federated_map(_count_over, (values, fc.federated_broadcast(limit))))


def _total(vectors: np.ndarray) -> Any:
    return vectors.sum(axis=0)


def _mean(vectors: np.ndarray) -> Any:
    return vectors.mean(axis=0)


def _table(size: int) -> np.ndarray:
    return (np.arange(size, dtype=np.int32) % 251).reshape(-1, _ROW_LENGTH)


def _keys(values: Any) -> Any:
    return (values[..., :_KEYS] * (values.shape[-1] // _ROW_LENGTH - 1)).astype(np.int32)


def _selection(size: int) -> Call:
    table, row = _table(size), fc.numpy_computation(lambda table, key: table[key])

    @fc.federated_computation(
        fc.FederatedType(_vector(size), fc.CLIENTS),
        fc.FederatedType(fc.TensorType(np.int32, table.shape), fc.SERVER),
    )
    def total_of_rows(values: Any, rows: Any) -> Any:
        keys = fc.federated_map(fc.numpy_computation(_keys), values)
        last = fc.federated_value(len(table) - 1, fc.SERVER)
        return fc.federated_sum(fc.sequence_sum(fc.federated_select(keys, last, rows, row)))

    return lambda given: total_of_rows(given, table)


def _selected(vectors: np.ndarray) -> Any:
    return _table(vectors.shape[1])[_keys(vectors)].sum(axis=(0, 1))


def _heavy_hitters(size: int) -> Call:
    find = fc.analytics.heavy_hitters.iblt.build_iblt_computation()
    return lambda given: np.sort(find(given).heavy_hitters_counts)


def train(weights: Any, data: Any) -> Any:
    return {"weight": weights["weight"] + data}, 1


def _round(**options: Any) -> Callable[[int], Call]:
    def call_for(size: int) -> Call:
        weights = {"weight": np.zeros(size, np.float32)}
        process = fc.learning.federated_averaging(
            train, weights, data_type=_vector(size), **options
        )
        return lambda given: process.next(process.initialize(), given)[0].weights["weight"]

    return call_for


def _noisy_mean(vectors: np.ndarray) -> Any:
    scales = np.minimum(1, _CLIP_NORM / np.linalg.norm(vectors, axis=1))
    noise = np.random.default_rng().normal(0, _NOISE * _CLIP_NORM, vectors.shape[1])
    return (scales @ vectors + noise) / len(vectors)


_SUM = _of(lambda values, limit: fc.federated_sum(values))
_MASKS = fc.Encryption(sums="masks", bounds=_BOUNDS)
COMPUTATIONS = {
    "Clear sum": Case(_SUM, _total, None),
    "Masked sum": Case(_SUM, _total, _MASKS),
    "BFV sum": Case(_SUM, _total, fc.Encryption(bounds=_BOUNDS)),
    "Masked mean, no bounds": Case(
        _of(lambda values, limit: fc.federated_mean(values)), _mean, fc.Encryption(sums="masks")
    ),
    "Masked maximum": Case(
        _of(lambda values, limit: fc.federated_max(fc.federated_map(_largest, values))),
        np.max,
        _MASKS,
    ),
    "Hidden threshold": Case(
        _of(_count),
        lambda vectors: np.sum(vectors > LIMIT),
        fc.Encryption(hide_from_clients=["limit"], bounds=_BOUNDS),
    ),
    "Selection": Case(_selection, _selected, fc.Encryption()),
    "Heavy hitters": Case(
        _heavy_hitters,
        lambda words: np.sort(np.unique(words, return_counts=True)[1]),
        fc.Encryption(),
        data="words",
    ),
    "Training round": Case(_round(), _mean, fc.Encryption(sums="masks"), tolerance=1e-4),
    "Private round": Case(
        _round(privacy=fc.learning.DifferentialPrivacy(_CLIP_NORM, _NOISE)),
        _noisy_mean,
        fc.Encryption(sums="masks"),
        tolerance=0.1,
    ),
}
