"""The one federated computation of a study: a sum of whole numbers, which only the sites read."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import fedcomp as fc

# No site's word is further from zero, so the words of 1,024 sites add up within 64 bits.
LARGEST_WORD = 2**52
_SHORTEST = 1024


def padded_length(words: int) -> int:
    """All that the server learns of a batch of queries."""
    return max(1 << (words - 1).bit_length(), _SHORTEST)


@functools.cache
def total_of(length: int) -> Any:
    def study_total(shares: Any) -> Any:
        words = fc.bounded(shares, fc.Bounds(-LARGEST_WORD, LARGEST_WORD))
        return fc.federated_broadcast(fc.federated_sum(words))

    share_type = fc.FederatedType(fc.TensorType(np.int64, [length]), fc.CLIENTS)
    return fc.federated_computation(share_type)(study_total)


def pipeline(min_clients: int, sums: str | None) -> Any:
    scheme: dict[str, Any] = {} if sums is None else {"sums": sums}
    return fc.fhe_pipeline(fc.Encryption(hide_sums=True, min_clients=min_clients, **scheme))
