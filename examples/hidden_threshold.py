"""Counts the readings over a threshold that the clients are never told."""

import numpy as np

import fedcomp as fc


@fc.numpy_computation
def exceeds(reading, limit):
    return (reading > limit).astype(np.int32)


@fc.federated_computation(
    fc.FederatedType(np.float32, fc.CLIENTS), fc.FederatedType(np.float32, fc.SERVER)
)
def count_over(temperatures, threshold):
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(exceeds, (temperatures, limit)))


degrees = fc.Bounds(0, 127.5, step=0.5)
policy = fc.Encryption(
    hide_from_clients=["threshold"], bounds={"temperatures": degrees, "threshold": degrees}
)

if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline(policy)), fc.record() as transcript:
        print("Readings over the threshold:", count_over([68.0, 71.5, 75.0], 70.0))
    print(transcript)
