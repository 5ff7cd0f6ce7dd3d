"""One workload in the clear, from the same source under either library.

Arguments: fedcomp|tff count|mean REPEATS.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import numpy as np
import psutil

from benchmarks.measure import measured, medians, peak_megabytes


def threshold_count(library: Any, tf_computation: Any) -> tuple[Any, tuple, Any]:
    import tensorflow as tf

    @tf_computation(np.float32, np.float32)
    def exceeds(reading, limit):
        return tf.cast(reading > limit, tf.int32)

    @library.federated_computation(
        library.FederatedType(np.float32, library.CLIENTS),
        library.FederatedType(np.float32, library.SERVER),
    )
    def count_over(readings, threshold):
        limit = library.federated_broadcast(threshold)
        return library.federated_sum(library.federated_map(exceeds, (readings, limit)))

    readings = np.random.RandomState(0).uniform(0, 40, 10_000).astype(np.float32)
    return count_over, (readings.tolist(), 25.0), np.count_nonzero(readings > 25)


def large_mean(library: Any, tf_computation: Any) -> tuple[Any, tuple, Any]:
    vector = library.TensorType(np.float32, [1_000_000])

    @library.federated_computation(library.FederatedType(vector, library.CLIENTS))
    def average(vectors):
        return library.federated_mean(vectors)

    random = np.random.RandomState(0)
    vectors = [random.random_sample(1_000_000).astype(np.float32) for _ in range(20)]
    return average, (vectors,), sum(vectors, np.zeros(1_000_000)) / 20


def load(name: str) -> tuple[Any, Any]:
    if name == "fedcomp":
        import fedcomp

        return fedcomp, fedcomp.tf_computation
    # TFF's worker listens on every interface, without authentication, and has no option not to.
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        sys.exit("TFF runs only in a network namespace with just loopback: use benchmarks.clear.")
    import tensorflow_federated as tff

    return tff, tff.tensorflow.computation


def main(name: str, workload: str, repeats: int) -> dict[str, float]:
    build = {"count": threshold_count, "mean": large_mean}[workload]
    computation, arguments, expected = build(*load(name))
    calls = []
    for _ in range(1 + repeats):
        with measured() as usage:
            result = computation(*arguments)
        if np.shape(result) != np.shape(expected) or not np.allclose(result, expected, 1e-5, 0):
            sys.exit(f"The {workload} under {name} is wrong.")
        calls.append({"wall": usage.wall_seconds, "cpu": usage.cpu_seconds})
    return {**medians(calls[1:]), "first_wall": calls[0]["wall"], "megabytes": peak_megabytes()}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]))), flush=True)
    # TFF would wait for its worker to obey SIGINT, which a job in the background ignores.
    os._exit(0)
