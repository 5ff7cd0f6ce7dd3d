"""An alarm that tells only whether at least `k` sensors are over a hidden threshold."""

import numpy as np

import fedcomp as fc


@fc.federated_computation(
    fc.FederatedType(np.int32, fc.CLIENTS),
    fc.FederatedType(np.int32, fc.SERVER),
    fc.FederatedType(np.int32, fc.SERVER),
)
def alarm(readings, threshold, k):
    is_over = fc.numpy_computation(lambda reading, limit: (reading > limit).astype(np.int32))
    at_least = fc.numpy_computation(lambda count, k: count >= k)
    flags = fc.federated_map(is_over, (readings, fc.federated_broadcast(threshold)))
    return fc.federated_map(at_least, (fc.federated_sum(flags), k))


# hide_sums keeps the count itself from the server.
policy = fc.Encryption(
    hide_from_clients=["threshold"],
    hide_sums=True,
    bounds={"readings": fc.Bounds(0, 63), "threshold": fc.Bounds(0, 63), "k": fc.Bounds(1, 7)},
)

if __name__ == "__main__":
    readings = [12, 55, 41, 60, 8]
    with fc.local_context(fc.fhe_pipeline(policy)):
        for k in (3, 4):
            print(f"At least {k} over:", alarm(readings, 40, k))
