"""A computation of many chained maps: traced, compiled and run. Argument: STEPS."""

from __future__ import annotations

import json
import sys

import numpy as np

import fedcomp as fc
from benchmarks.measure import measured


@fc.numpy_computation(np.int32)
def increment(value):
    return value + 1


def main(steps: int) -> dict[str, float]:
    with measured() as tracing:

        @fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
        def chain(values):
            for _ in range(steps):
                values = fc.federated_map(increment, values)
            return fc.federated_sum(values)

    with measured() as first:
        result = chain([1, 2, 3])
    with measured() as again:
        other = chain([4, 5, 6])
    if (result, other) != (6 + 3 * steps, 15 + 3 * steps):
        sys.exit("The chain's result is wrong.")
    return {"trace": tracing.wall_seconds, "first": first.wall_seconds, "again": again.wall_seconds}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
