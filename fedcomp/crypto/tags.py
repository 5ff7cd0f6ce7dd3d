"""One-time linear tags, by which a site can tell that a total is the true sum of a cohort.

Each site also sums `<r, words> + pad` modulo a prime. Only the sites know `r` and the pads, so a
false total passes with probability at most 2**-64. This is the tag of verifiable aggregation. It
travels in the last words of the summed vector, so no protocol knows of it.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedcomp.core.errors import CryptoError
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array

TAG_WORDS = 16
# Above any difference of two 64-bit words, so no total can be shifted by the prime unnoticed.
_PRIME_BITS = 127
_PRIME = (1 << _PRIME_BITS) - 1
# Together they keep a word of the tag within 2**52.
_LIMB_BITS, _CARRY_BITS = 8, 44
# So many products of 16-bit numbers add up exactly in a float64, and fit the processor's cache.
_CHUNK = 2**13


def derive_key(secret: bytes, *purpose: object) -> bytes:
    info = digest_of(("fedcomp tags 2", *purpose))
    return HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(secret)


def tagged(key: bytes, site: str, words: Array, length: int) -> Array:
    """Returns `length` words: a site's own, zeros, and its tag. A key must serve one sum only."""
    vector = np.zeros(length, np.int64)
    body = vector[:-TAG_WORDS]
    body[: len(words)] = words
    vector[-TAG_WORDS:] = _to_limbs((_weighted_sum(key, body) + _pad(key, site)) % _PRIME)
    return vector


def check_total(key: bytes, cohort: Sequence[str], total: Array) -> None:
    """Raises unless `total` is the sum of exactly this cohort's tagged vectors."""
    limbs = enumerate(total[-TAG_WORDS:].tolist())
    found = sum(limb << _LIMB_BITS * index for index, limb in limbs)
    expected = _weighted_sum(key, total[:-TAG_WORDS]) + sum(_pad(key, site) for site in cohort)
    if (found - expected) % _PRIME:
        raise CryptoError("A total is not the sum of what the run's sites sent.")


def _to_limbs(tag: int) -> Array:
    """Moves a large random amount from each limb to the one below, which keeps their value.

    Summed plainly, limbs would show where the sites' tags carried, and whoever knew the key could
    test guesses of single sites' values against that. Now they show only the total.
    """
    limbs = np.frombuffer(tag.to_bytes(TAG_WORDS, "little"), np.uint8).astype(np.int64)
    borrowed = np.array([secrets.randbits(_CARRY_BITS) for _ in range(TAG_WORDS)], np.int64)
    bits = np.full(TAG_WORDS, _LIMB_BITS)
    bits[-1] = _PRIME_BITS - _LIMB_BITS * (TAG_WORDS - 1)
    # Modulo the prime, the place above the last limb is that of the first.
    return np.asarray(limbs + (borrowed << bits) - np.roll(borrowed, 1))


def _pad(key: bytes, site: str) -> int:
    """With 256 bits, the remainder is uniform to within 2**-128."""
    return int.from_bytes(derive_key(key, "pad", site)) % _PRIME


def _weighted_sum(key: bytes, words: Array) -> int:
    """A change in any word is caught unless its 64-bit weight has one particular value."""
    stream = Cipher(algorithms.AES(derive_key(key, "weights")), modes.CTR(bytes(16))).encryptor()
    totals, room = np.zeros((4, 4), object), np.empty((2, min(len(words), _CHUNK), 4))
    for start in range(0, len(words), _CHUNK):
        chunk = np.ascontiguousarray(words[start : start + _CHUNK], "<i8")
        weights, quarters = room[:, : len(chunk)]
        weights[:] = np.frombuffer(stream.update(bytes(chunk.nbytes)), "<u2").reshape(-1, 4)
        quarters[:] = chunk.view("<u2").reshape(-1, 4)
        quarters[:, -1] = chunk.view("<i2")[3::4]  # The highest has the sign.
        totals += (weights.T @ quarters).astype(np.int64)
    return sum(int(total) << 16 * sum(place) for place, total in np.ndenumerate(totals))
