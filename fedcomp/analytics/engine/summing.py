"""The one computation of a study or a job: a sum of whole numbers, which only the sites read."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.core.values import Array

# No site's word is further from zero, so the words of 1,024 sites add up within 64 bits.
LARGEST_WORD = 2**52
# A sum of one ciphertext costs the same however full it is. It holds this many words, of which
# the protocol needs a few to check its masks.
_CIPHERTEXT_WORDS, _SPARE_WORDS = 4096, 16


def padded_length(words: int) -> int:
    """All that the server learns of a batch of queries."""
    return max(1 << (words + _SPARE_WORDS - 1).bit_length(), _CIPHERTEXT_WORDS) - _SPARE_WORDS


@functools.cache
def total_of(length: int, *, for_sites: bool = True) -> Any:
    def study_total(shares: Any) -> Any:
        words = fc.bounded(shares, fc.Bounds(-LARGEST_WORD, LARGEST_WORD))
        total = fc.federated_sum(words)
        return fc.federated_broadcast(total) if for_sites else total

    share_type = fc.FederatedType(fc.TensorType(np.int64, [length]), fc.CLIENTS)
    return fc.federated_computation(share_type)(study_total)


def pipeline(min_clients: int, sums: str | None) -> Any:
    scheme: dict[str, Any] = {} if sums is None else {"sums": sums}
    return fc.fhe_pipeline(fc.Encryption(hide_sums=True, min_clients=min_clients, **scheme))


@functools.lru_cache(32)
def plan_of_sum(length: int, min_clients: int, sums: str | None) -> Any:
    return fc.ir.lower(pipeline(min_clients, sums)(total_of(length)))


def without_advice() -> warnings.catch_warnings[None]:
    """The compiler's advice on cost is for whoever writes a computation, and nobody does here."""
    return warnings.catch_warnings(action="ignore", category=fc.CostWarning)


def add_up_locally(
    advance: Callable[[Array | None], Sequence[Array] | bytes], min_clients: int, sums: str | None
) -> bytes:
    """`advance` takes the last total, and gives each site's share of the next, or the results.

    One process plays every party, so a total is opened once, and not sealed to each site.
    """
    total = None
    with fc.local_context(pipeline(min_clients, sums)), without_advice():
        while not isinstance(shares := advance(total), bytes):
            words = len(shares[0])
            length = padded_length(words)
            padded = [np.pad(each, (0, length - words)) for each in shares]
            total = total_of(length, for_sites=False)(padded)[:words]
    return shares
