"""Oblivious inner products: one party encrypts weights, and another multiplies them by its values.

The asker learns the products and nothing else of the values. The other party learns nothing. It
is the linear layer of Gazelle (Juvekar, Vaikuntanathan and Chandrakasan, USENIX Security 2018) and
of Cheetah. An asker that sends a malformed key or ciphertext can learn all the values, so they
must be something that it may learn. docs/schemes.md derives the margin of the flooding.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import NoReturn

import attrs
import numpy as np
import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CompileError, CryptoError
from fedcomp.core.structural import Structural
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import bitpack
from fedcomp.crypto.bfv.messages import ENVELOPE, Header, Kind
from fedcomp.crypto.bfv.parameters import Parameters
from fedcomp.crypto.bfv.ring import Ring
from fedcomp.crypto.bfv.tiling import DEGREE, Sizes, Tiling, tiling_of
from fedcomp.crypto.envelope import split_body

# With SEAL's spare prime these make 216 bits, and 128-bit security allows 218.
_PRIMES, _PRIME_BITS = 3, 54
_POLYNOMIAL_BYTES = _PRIMES * DEGREE * _PRIME_BITS // 8
_KEY_BYTES = 2 * (_PRIMES + 1) * DEGREE * _PRIME_BITS // 8
_WORD = np.dtype("<u8")
# SEAL's errors are at most 21, and scaling a plaintext rounds it by at most a half.
_FRESH_NOISE = 22
_ZERO_NOISE = 21 * (2 * DEGREE + 1)  # Of e*u + e1 + e2*s, where u and s are ternary.
LEAST_MARGIN_BITS = 40


@attrs.frozen(eq=False, slots=False)
class Products(Structural):
    """Stacks of matrix products of these `sizes`, modulo `modulus`, under one key."""

    modulus: int
    sizes: tuple[Sizes, ...]

    def __attrs_post_init__(self) -> None:
        if self.margin_bits < LEAST_MARGIN_BITS:
            raise CompileError("The products are too large for their noise to be flooded.")

    @property
    def tilings(self) -> list[Tiling]:
        return [tiling_of(each) for each in self.sizes]

    @property
    def ring(self) -> Ring:
        return _ring(self.modulus)

    @property
    def flood_bits(self) -> int:
        """The flood spans 2**flood_bits. That is at most a quarter of what decryption bears."""
        return _PRIMES * _PRIME_BITS - 3 - (self.modulus - 1).bit_length()

    @property
    def margin_bits(self) -> float:
        """All the results' noise is within a statistical distance of 2**-this of the flood's."""
        noise = sum(tiling.whole.results * self.noise_bound(tiling) for tiling in self.tilings)
        return self.flood_bits - math.log2(noise)

    def noise_bound(self, tiling: Tiling) -> int:
        """Of one result before it is flooded, in the worst case."""
        tile = tiling.tile
        values = tile.stacks * tile.rows * tiling.whole.terms
        return values * (self.modulus // 2) * _FRESH_NOISE + _ZERO_NOISE

    @property
    def question_bytes(self) -> int:
        ciphertexts = sum(tiling.questions for tiling in self.tilings)
        return ENVELOPE.overhead + _KEY_BYTES + 2 * _POLYNOMIAL_BYTES * ciphertexts

    @property
    def answer_bytes(self) -> int:
        return ENVELOPE.overhead + sum(
            _POLYNOMIAL_BYTES * tiling.counts.results
            + _PRIMES * _WORD.itemsize * tiling.whole.results
            for tiling in self.tilings
        )

    @property
    def work(self) -> int:
        return sum(tiling.work for tiling in self.tilings)


@functools.lru_cache(maxsize=64)
def _ring(modulus: int) -> Ring:
    return Ring(Parameters(DEGREE, _PRIMES, _PRIME_BITS, modulus), spare_prime=True)


def new_keys(modulus: int) -> tuple[bytes, bytes]:
    """A secret key and its public key, for one question and its answers."""
    ring = _ring(modulus)
    generator = seal.KeyGenerator(ring.context)
    return generator.secret_key().to_string(), ring.dump_public_key(generator.create_public_key())


class Asker:
    """It makes its own keys, unless it is given those of `new_keys`."""

    def __init__(self, products: Products, keys: Sequence[bytes] = ()) -> None:
        self._products, context = products, products.ring.context
        saved, self._public = keys or new_keys(products.modulus)
        self._header, secret = _header(products, self._public), context.from_secret_str(saved)
        self._encryptor = seal.Encryptor(context, secret)
        self.decryptor = seal.Decryptor(context, secret)

    def ask(self, weights: Sequence[Array]) -> bytes:
        """Takes residues by stack, column and term, for each of the products."""
        body = itertools.chain([self._public], self._encrypt(weights))
        size = self._products.question_bytes - ENVELOPE.overhead
        return ENVELOPE.wrap(Kind.QUESTION, self._header, body, size)

    def _encrypt(self, weights: Sequence[Array]) -> Iterator[bytes]:
        ring = self._products.ring
        for tiling, each in zip(self._products.tilings, weights, strict=True):
            counts = tiling.counts
            for stack, term, column in np.ndindex(counts.stacks, counts.terms, counts.columns):
                raise_if_cancelled()
                plain = ring.plaintext(tiling.weights_polynomial(each, stack, column, term))
                yield ring.dump_ciphertext(self._encryptor.encrypt_symmetric(plain))

    def read(self, message: bytes) -> list[Array]:
        """Returns each product's residues, by stack, row and column."""
        ring = self._products.ring
        results = [np.empty(sizes[:3], np.uint64) for sizes in self._products.sizes]
        for index, place, powers, ciphertext in self.ciphertexts_in(message):
            results[index][place] = ring.slots(self.decryptor.decrypt(ciphertext))[powers]
        return results

    def ciphertexts_in(
        self, message: bytes
    ) -> Iterator[tuple[int, tuple[slice, ...], Array, seal.Ciphertext]]:
        """Yields each with its product's number, its results' place there, and their powers."""
        products, found = self._products, ENVELOPE.unwrap(Kind.ANSWER, message)
        if found.header != self._header or len(message) != products.answer_bytes:
            raise CryptoError("An encrypted product was made for another question than this one.")
        rest = found.body
        for index, tiling in enumerate(products.tilings):
            for tile in np.ndindex(tiling.counts[:3]):
                raise_if_cancelled()
                place, powers = tiling.results_in(*tile)
                end = _POLYNOMIAL_BYTES + _PRIMES * _WORD.itemsize * powers.size
                words = np.zeros((2, _PRIMES, DEGREE), np.uint64)
                words[1].reshape(-1)[:] = bitpack.unpack(rest[:_POLYNOMIAL_BYTES], _PRIME_BITS)
                kept = np.frombuffer(rest[_POLYNOMIAL_BYTES:end], _WORD)
                words[0][:, powers.ravel()] = kept.reshape(_PRIMES, -1)
                rest = rest[end:]
                yield index, place, powers, products.ring.from_coefficients(words)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret keys cannot be copied or pickled.")


def _header(products: Products, public_key: bytes | memoryview) -> Header:
    return Header(0, products.digest, hashlib.sha256(public_key).digest())


def answer(products: Products, question: bytes, values: Sequence[Array]) -> bytes:
    """Takes residues by stack, row and term, for each of the products."""
    found, ring = ENVELOPE.unwrap(Kind.QUESTION, question), products.ring
    sizes = [2 * _POLYNOMIAL_BYTES] * sum(tiling.questions for tiling in products.tilings)
    public, *parts = split_body(Kind.QUESTION, found.body, [_KEY_BYTES, *sizes])
    if found.header != _header(products, public):
        raise CryptoError("The encrypted weights were made for other products than these.")
    encryptor = seal.Encryptor(ring.context, ring.load_public_key(public))
    weights = map(ring.load_ciphertext, parts)
    body = (
        _concealed(products, encryptor, total, tiling.results_in(*tile)[1].ravel())
        for tiling, each in zip(products.tilings, values, strict=True)
        for tile, total in _multiply(ring, tiling, weights, each)
    )
    try:
        return ENVELOPE.wrap(Kind.ANSWER, found.header, body)
    except RuntimeError:  # SEAL's word for a result that would not be encrypted at all.
        raise CryptoError("The encrypted weights or their key are not valid.") from None


def _multiply(
    ring: Ring, tiling: Tiling, weights: Iterator[seal.Ciphertext], values: Array
) -> Iterator[tuple[tuple[int, int, int], seal.Ciphertext | None]]:
    """Yields each tile of results, or None where all its values are zero."""
    evaluator, counts = ring.evaluator, tiling.counts
    for stack in range(counts.stacks):
        totals: dict[tuple[int, int], seal.Ciphertext] = {}
        for term in range(counts.terms):
            columns = [*itertools.islice(weights, counts.columns)]
            for column in columns:
                evaluator.transform_to_ntt_inplace(column)
            for row in range(counts.rows):
                raise_if_cancelled()
                plain = ring.plaintext(tiling.values_polynomial(values, stack, row, term))
                if plain.is_zero():  # SEAL refuses to multiply by it.
                    continue
                evaluator.transform_to_ntt_inplace(plain, ring.context.first_parms_id())
                for index, column in enumerate(columns):
                    product = evaluator.multiply_plain(column, plain)
                    if totals.setdefault((row, index), product) is not product:
                        ring.add_to(totals[row, index], product)
        for row, index in np.ndindex(counts.rows, counts.columns):
            if total := totals.pop((row, index), None):
                evaluator.transform_from_ntt_inplace(total)
            yield (stack, row, index), total


def _concealed(
    products: Products, encryptor: seal.Encryptor, total: seal.Ciphertext | None, powers: Array
) -> bytes:
    """Leaves nothing of the values in a ciphertext but the results at `powers`.

    A fresh zero hides them in its second polynomial, and the flood in its noise. The first
    polynomial's other coefficients, which hold other sums of them, are not sent at all.
    """
    ring, ciphertext = products.ring, encryptor.encrypt_zero()
    if total is not None:
        ring.add_to(ciphertext, total)
    first, second = ring.coefficients(ciphertext)
    primes = np.array(ring.settings["primes"][:_PRIMES], object)[:, None]
    flooded = (first[:, powers].astype(object) + _flood(products.flood_bits, powers.size)) % primes
    return bitpack.pack(second.reshape(-1), _PRIME_BITS) + bytes(flooded.astype(_WORD, "C"))


def _flood(bits: int, count: int) -> Array:
    return np.array([secrets.randbits(bits) - (1 << bits - 1) for _ in range(count)], object)
