"""The script that an encrypting process runs. It gets public keys and random offsets, no data.

It imports SEAL and not NumPy, which would take several times as long to start.
"""

from __future__ import annotations

import functools

import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.crypto import child


def new_context(degree: int, primes: tuple[int, ...], plain_modulus: int) -> seal.SEALContext:
    settings = seal.EncryptionParameters(seal.scheme_type.bfv)
    settings.set_poly_modulus_degree(degree)
    settings.set_coeff_modulus([seal.Modulus(prime) for prime in primes])
    settings.set_plain_modulus(plain_modulus)
    return seal.SEALContext(settings, False, seal.sec_level_type.tc128)


class _Engine:
    def __init__(self, scratch: str) -> None:
        self._context_for = functools.lru_cache(maxsize=256)(new_context)

    def wake(self, blobs: list[bytes]) -> child.Reply:
        """Its reply tells the parent that a job would not have to wait for the start-up."""
        return None, []

    def encrypt(
        self, blobs: list[bytes], degree: int, primes: list[int], plain_modulus: int
    ) -> child.Reply:
        """The blobs are a public key and then plaintexts, as SEAL saves them."""
        context = self._context_for(degree, tuple(primes), plain_modulus)
        encryptor = seal.Encryptor(context, context.from_public_str(blobs[0]))
        plain, ciphertext, saved = seal.Plaintext(), seal.Ciphertext(), []
        for blob in blobs[1:]:
            plain.load_bytes(context, blob)
            encryptor.encrypt(plain, ciphertext)
            saved.append(ciphertext.to_string())
        return None, saved


if __name__ == "__main__":
    child.serve(_Engine)
