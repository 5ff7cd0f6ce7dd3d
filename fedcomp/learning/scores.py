"""Clients' metrics, as encrypted sums weighted by their examples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import listed

Metrics: TypeAlias = Iterable[str] | Mapping[str, fc.Bounds]

_DEFAULT_BOUNDS = fc.Bounds(-(2**30), 2**30, step=2**-22)
_RESERVED = frozenset(
    {"round", "clients", "dropouts", "num_examples", "clipped_fraction"}
    | {"upload_bytes", "seconds", "epsilon", "delta", "noisy_rounds"}
)


def metric_bounds(metrics: Metrics | None, function: Any) -> dict[str, fc.Bounds]:
    """With None, the names are those that a Keras trainer's `function` carries."""
    if metrics is None:
        metrics = getattr(function, "metric_names", ())
    if not isinstance(metrics, Mapping):
        metrics = dict.fromkeys(listed("metrics", metrics), _DEFAULT_BOUNDS)
    for name, bounds in metrics.items():
        if not isinstance(name, str) or not isinstance(bounds, fc.Bounds):
            raise fc.TypeMismatchError("`metrics` is a list of names, or maps names to Bounds.")
        if name in _RESERVED:
            raise fc.InvalidValueError(f"A round reports {name!r} itself. Rename that metric.")
    return dict(metrics)


def metrics_type(metrics: Iterable[str]) -> fc.StructType:
    return fc.StructType([(name, np.float64) for name in metrics], dict)


def checked_count(num_examples: Any, max_examples: int) -> Any:
    """Zero is refused: an empty client would count toward min_clients and hide nobody."""
    count = fc.federated_zip({"num_examples": num_examples})
    return fc.bounded(count, fc.Bounds(1, max_examples))["num_examples"]


def weighted_scores(scores: Any, count: Any, metrics: Mapping[str, fc.Bounds]) -> dict[str, Any]:
    """Returns the values at CLIENTS whose sums `mean_scores` takes."""
    if not metrics:
        return {"num_examples": count}

    @fc.numpy_computation
    def weigh_metrics(scores: Any, count: Any) -> Any:
        return {name: scores[name] * count.astype(np.float64) for name in metrics}

    weighted = fc.federated_map(weigh_metrics, (fc.bounded(scores, dict(metrics)), count))
    return {"num_examples": count, "metrics": weighted}


def mean_scores(totals: Mapping[str, Any]) -> dict[str, Any]:
    count = int(totals["num_examples"])
    means = {name: float(total) / count for name, total in totals.get("metrics", {}).items()}
    return {**means, "num_examples": count}
