"""A histogram of ages, with bin edges that the clients are never told."""

import numpy as np

import fedcomp as fc

BINS = 3


@fc.numpy_computation
def to_bins(age, edges):
    reached = (age >= edges).astype(np.int32)
    return reached[:-1] - reached[1:]


@fc.federated_computation(
    fc.FederatedType(np.int32, fc.CLIENTS),
    fc.FederatedType(fc.TensorType(np.int32, [BINS + 1]), fc.SERVER),
)
def histogram(ages, edges):
    return fc.federated_sum(fc.federated_map(to_bins, (ages, fc.federated_broadcast(edges))))


years = fc.Bounds(0, 127)
policy = fc.Encryption(hide_from_clients=["edges"], bounds={"ages": years, "edges": years})

if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline(policy)):
        print("Counts:", histogram([17, 34, 45, 64, 65, 80], [0, 18, 65, 127]))
