"""SEAL's objects for one parameter set, and their passage to and from arrays and packed bytes."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import bitpack, engine
from fedcomp.crypto.bfv.parameters import Parameters

_SEAL_ERRORS = (RuntimeError, ValueError)
# The magic number, version and "no compression" that start whatever this SEAL saves.
_SEAL_TAG: bytes = seal.Plaintext().to_bytes()[:8]


def _prefix(members: bytes, words: int) -> bytes:
    """What SEAL writes before an object's coefficients, which the binding gives no other way."""
    array = _SEAL_TAG + struct.pack("<QQ", 24 + 8 * words, words)
    return _SEAL_TAG + struct.pack("<Q", 40 + len(members) + 8 * words) + members + array


class Ring:
    """Values go straight into a plaintext's coefficients, which is all that addition needs."""

    def __init__(self, parameters: Parameters, *, spare_prime: bool = False) -> None:
        """With `spare_prime`, keys have one more prime than ciphertexts, as is usual in SEAL."""
        self.parameters = parameters
        degree, primes = parameters.degree, parameters.prime_count
        self.settings: dict[str, Any] = {
            "degree": degree,
            "primes": _primes(degree, primes + spare_prime, parameters.prime_bits),
            "plain_modulus": parameters.plain_modulus,
        }
        self.context = engine.new_context(**self.settings)
        if not self.context.parameters_set():
            raise CryptoError(
                f"SEAL refuses {parameters}: {self.context.parameter_error_message()}"
            )
        # SEAL keeps the last prime back for key switching, which sums never use, unless the
        # plain modulus is too large for the rest. The noise bound counts on every prime.
        if self.context.using_keyswitching() != spare_prime:
            raise CryptoError(f"SEAL would not use the whole modulus of {parameters}.")
        self.evaluator = seal.Evaluator(self.context)

        def pair_prefix(level: seal.ContextData, is_ntt: bool) -> bytes:
            count = len(level.parms().coeff_modulus())
            members = struct.pack("<4Q?3QdQ", *level.parms_id(), is_ntt, 2, degree, count, 1.0, 1)
            return _prefix(members, 2 * degree * count)

        self._ciphertext_prefix = pair_prefix(self.context.first_context_data(), False)
        self._key_prefix = pair_prefix(self.context.key_context_data(), True)
        self._plaintext_prefix = _prefix(struct.pack("<5Qd", 0, 0, 0, 0, degree, 1.0), degree)

    def plaintext(self, slots: Array) -> seal.Plaintext:
        plain = seal.Plaintext()
        plain.load_bytes(self.context, self.saved_plaintext(slots))
        return plain

    def saved_plaintext(self, slots: Array) -> bytes:
        return self._plaintext_prefix + _raw(slots)

    def slots(self, plain: seal.Plaintext) -> Array:
        found = np.frombuffer(plain.to_bytes(), "<u8", offset=len(self._plaintext_prefix))
        slots = np.zeros(self.parameters.degree, np.uint64)
        slots[: found.size] = found  # SEAL drops the zeros at the top.
        return slots

    def dump_ciphertext(self, ciphertext: seal.Ciphertext) -> bytes:
        return self._pack(ciphertext.to_string(), self._ciphertext_prefix)

    def coefficients(self, ciphertext: seal.Ciphertext) -> Array:
        """By polynomial, prime and power."""
        words = _words_after(self._ciphertext_prefix, ciphertext.to_string())
        return words.reshape(2, self.parameters.prime_count, -1)

    def from_coefficients(self, coefficients: Array) -> seal.Ciphertext:
        return self.restore_ciphertext(self._ciphertext_prefix + _raw(coefficients))

    def dump_public_key(self, key: seal.PublicKey) -> bytes:
        return self._pack(key.to_string(), self._key_prefix)

    def load_ciphertext(self, data: bytes | memoryview) -> seal.Ciphertext:
        return self.restore_ciphertext(self._unpack(data, self._ciphertext_prefix))

    def restore_ciphertext(self, saved: bytes) -> seal.Ciphertext:
        """Takes SEAL's own format, where `load_ciphertext` takes the packed one."""
        ciphertext = seal.Ciphertext()
        try:
            ciphertext.load_bytes(self.context, saved)
        except _SEAL_ERRORS:
            raise CryptoError("A ciphertext is not valid for its parameters.") from None
        if ciphertext.is_transparent():
            raise CryptoError("A ciphertext is not encrypted at all.")
        return ciphertext

    def load_public_key(self, data: bytes | memoryview) -> seal.PublicKey:
        try:
            return self.context.from_public_str(self._unpack(data, self._key_prefix))
        except _SEAL_ERRORS:
            raise CryptoError("A public key is not valid for its parameters.") from None

    def add_to(self, total: seal.Ciphertext, term: seal.Ciphertext) -> None:
        try:
            self.evaluator.add_inplace(total, term)
        except _SEAL_ERRORS:
            raise CryptoError("A ciphertext cancels the encryption of the sum.") from None

    def _pack(self, saved: bytes, prefix: bytes) -> bytes:
        return bitpack.pack(_words_after(prefix, saved), self.parameters.prime_bits)

    def _unpack(self, data: bytes | memoryview, prefix: bytes) -> bytes:
        return prefix + _raw(bitpack.unpack(data, self.parameters.prime_bits))


def _words_after(prefix: bytes, saved: bytes) -> Array:
    if not saved.startswith(prefix):
        raise CryptoError("This SEAL saves in an unknown format. Install seal-python 4.4.")
    return np.frombuffer(saved[len(prefix) :], "<u8")


def _raw(words: Array) -> memoryview:
    return np.ascontiguousarray(words, "<u8").data


@functools.lru_cache(maxsize=128)
def _primes(degree: int, count: int, bits: int) -> tuple[int, ...]:
    return tuple(prime.value() for prime in seal.CoeffModulus.Create(degree, [bits] * count))


@functools.lru_cache(maxsize=256)
def ring_for(parameters: Parameters) -> Ring:
    return Ring(parameters)
