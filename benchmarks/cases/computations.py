"""Each kind of federated computation on the sites' vectors, and the same work in plain NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedcomp as fc

STEP = 2**-8
LIMIT = np.float32(0.25)


def make_vectors(sites: int, size: int) -> np.ndarray:
    """On the grid, so that every result is exact."""
    drawn = np.random.default_rng(1).beta(2, 5, (sites, size))
    return (np.round(drawn / STEP) * STEP).astype(np.float32)


@fc.numpy_computation
def _count_over(values: Any, limit: Any) -> Any:
    return np.sum(values > limit)


def _count(values: Any, limit: Any) -> Any:
    return fc.federated_sum(fc.federated_map(_count_over, (values, fc.federated_broadcast(limit))))


@attrs.frozen
class Case:
    body: Callable[[Any, Any], Any]
    plain: Callable[[np.ndarray], Any]
    # With None, it runs in the clear.
    options: dict[str, Any] | None

    def computation(self, size: int) -> Any:
        vectors = fc.FederatedType(fc.TensorType(np.float32, [size]), fc.CLIENTS)
        return fc.federated_computation(self.body, vectors, fc.FederatedType(np.float32, fc.SERVER))

    def pipeline(self) -> Any:
        if self.options is None:
            return None
        bounds = dict.fromkeys(["values", "limit"], fc.Bounds(0, 1, step=STEP))
        return fc.fhe_pipeline(fc.Encryption(bounds=bounds, **self.options))


def _sum(values: Any, limit: Any) -> Any:
    return fc.federated_sum(values)


def _total(vectors: np.ndarray) -> Any:
    return vectors.sum(axis=0)


COMPUTATIONS = {
    "Clear sum": Case(_sum, _total, None),
    "Masked sum": Case(_sum, _total, {"sums": "masks"}),
    "BFV sum": Case(_sum, _total, {"sums": "bfv"}),
    "Hidden threshold": Case(
        _count, lambda vectors: np.sum(vectors > LIMIT), {"hide_from_clients": ["limit"]}
    ),
}
