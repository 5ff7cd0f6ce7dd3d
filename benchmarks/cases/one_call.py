"""The CPU time of one first call. It imports only fedcomp, so that any checkout can be timed.

Arguments: CLIENTS VALUES masks|bfv|clear.
"""

import json
import os
import sys
import time

import numpy as np

import fedcomp as fc


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def main(clients: int, size: int, sums: str) -> dict[str, float]:
    inputs = np.random.RandomState(0).randint(0, 2, (clients, size)).astype(np.int32)

    @fc.federated_computation(fc.FederatedType(fc.TensorType(np.int32, [size]), fc.CLIENTS))
    def count(flags):
        return fc.federated_sum(flags)

    policy = (
        None if sums == "clear" else fc.Encryption(sums=sums, bounds={"flags": fc.Bounds(0, 1)})
    )
    rows, started = list(inputs), cpu_seconds()
    with fc.local_context(policy and fc.fhe_pipeline(policy)):  # Its workers end with it.
        result = count(rows)
    seconds = cpu_seconds() - started
    if not np.array_equal(result, inputs.sum(axis=0)):
        sys.exit("The count is wrong.")
    return {"cpu": seconds}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])))
