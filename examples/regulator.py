"""A regulator counts the banks that its secret risk score flags.

The regulator is the server: it holds the score's weights, and learns the count. A clearing house
is the key holder: it sees neither. Four ratios have 65,536 combinations, few enough for a table,
so the map is separable. With more, it would need a circuit, whose key every bank would hold.
"""

import numpy as np

import fedcomp as fc

RATIOS = fc.TensorType(np.int32, [4])


@fc.numpy_computation
def is_risky(ratios, score):
    return (ratios @ score["weights"] > score["cutoff"]).astype(np.int32)


@fc.federated_computation(
    fc.FederatedType(RATIOS, fc.CLIENTS),
    fc.FederatedType({"weights": RATIOS, "cutoff": np.int32}, fc.SERVER),
)
def count_risky(ratios, score):
    return fc.federated_sum(fc.federated_map(is_risky, (ratios, fc.federated_broadcast(score))))


policy = fc.Encryption(
    hide_from_clients=["score"],
    bounds={
        "ratios": fc.Bounds(0, 15),
        ("score", "weights"): fc.Bounds(-3, 3),
        ("score", "cutoff"): fc.Bounds(-60, 60),
    },
)

if __name__ == "__main__":
    banks = [[12, 3, 9, 1], [2, 14, 4, 8], [15, 0, 11, 2]]
    with fc.local_context(fc.fhe_pipeline(policy)):
        print("Banks flagged:", count_risky(banks, {"weights": [3, -2, 1, -1], "cutoff": 20}))
