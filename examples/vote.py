"""A vote that reveals the winner, and neither the ballots nor the tally. Ties go to the first."""

import numpy as np

import fedcomp as fc

CANDIDATES = ["red", "green", "blue"]


@fc.numpy_computation
def to_ballot(choice):
    return (choice == np.arange(len(CANDIDATES))).astype(np.int32)


@fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
def winner(choices):
    tally = fc.federated_sum(fc.federated_map(to_ballot, choices))
    return fc.federated_map(fc.numpy_computation(lambda votes: np.argmax(votes)), tally)


policy = fc.Encryption(hide_sums=True, bounds={"choices": fc.Bounds(0, len(CANDIDATES) - 1)})

if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline(policy)):
        print("The winner:", CANDIDATES[winner([2, 1, 2, 0, 1, 2])])
