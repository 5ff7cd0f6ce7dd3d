"""Short-lived HPKE keys (RFC 9180), the hybrid of ML-KEM-768 and X25519.

What is sealed to one stays safe from a quantum computer, and from the theft of any lasting key.
"""

from __future__ import annotations

import functools

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_LATTICE_BYTES = 1184
PUBLIC_BYTES = _LATTICE_BYTES + 32


def generate() -> tuple[hpke.MLKEM768X25519PrivateKey, bytes]:
    """Returns a private key, and the bytes of its public one."""
    lattice, curve = MLKEM768PrivateKey.generate(), X25519PrivateKey.generate()
    public = b"".join(key.public_key().public_bytes_raw() for key in (lattice, curve))
    return hpke.MLKEM768X25519PrivateKey(lattice, curve), public


@functools.lru_cache(maxsize=16)  # Every simulated client seals to the same few.
def public_key(raw: bytes) -> hpke.MLKEM768X25519PublicKey:
    """Raises ValueError unless `raw` is a key."""
    lattice = MLKEM768PublicKey.from_public_bytes(raw[:_LATTICE_BYTES])
    curve = X25519PublicKey.from_public_bytes(raw[_LATTICE_BYTES:])
    return hpke.MLKEM768X25519PublicKey(lattice, curve)
