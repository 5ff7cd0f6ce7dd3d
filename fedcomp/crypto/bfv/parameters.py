"""BFV parameter sets, and the noise bound that sizes them (derived in docs/schemes.md)."""

from __future__ import annotations

import math
from typing import TypeAlias

import attrs

SMALL_DEGREE = 2048
LARGE_DEGREE = 4096
_SMALL_MODULUS_BITS = 54  # The most that 128-bit security allows at the small degree.
_MAX_PLAIN_BITS = 60  # SEAL's limit.
_MIN_SMALL_PLAIN_BITS = 8
# The large ring's plain modulus must exceed its first prime: see `Ring`.
_MIN_LARGE_PLAIN_BITS = 32

_ERROR_VARIANCE = 10.5  # SEAL's centred binomial, the difference of two sums of 21 bits.
_KEY_ERROR_SLACK = 1.5  # How far a public key's squared error may exceed its mean.
_TAIL = 2.0**-41  # Leaves half of 2**-40 for a key that exceeds the slack.


@attrs.frozen
class Parameters:
    """A ring of `degree` whose modulus is `prime_count` primes of `prime_bits` bits each."""

    degree: int
    prime_count: int
    prime_bits: int
    plain_modulus: int

    @property
    def modulus_bits(self) -> int:
        return self.prime_count * self.prime_bits

    @property
    def ciphertext_bytes(self) -> int:
        return 2 * self.degree * self.modulus_bits // 8

    @property
    def plaintext_bytes(self) -> int:
        return self.degree * self.plain_modulus.bit_length() // 8

    @property
    def noise_limit(self) -> float:
        """Below this SEAL reports a positive noise budget. Decryption bears twice as much."""
        return float(2 ** (self.modulus_bits - 2) / self.plain_modulus)

    def failure_probability(self, contributors: int) -> float:
        """Bounds the chance that one masked sum's noise reaches `noise_limit`."""
        room = max(self.noise_limit - _rounding(contributors), 0.0)
        tail = 2 * self.degree * math.exp(-(room**2) / (2 * _variance(self.degree, contributors)))
        bad_key = math.exp(-self.degree * (_KEY_ERROR_SLACK - 1 - math.log(_KEY_ERROR_SLACK)) / 2)
        return min(tail + bad_key, 1.0)


KeySpec: TypeAlias = tuple[Parameters, ...]


def noise_bound(degree: int, contributors: int) -> float:
    """No coefficient of a masked sum has more noise, except with probability 2**-40."""
    spread = math.sqrt(2 * _variance(degree, contributors) * math.log(2 * degree / _TAIL))
    return spread + _rounding(contributors)


def plain_bits(degree: int, capacity: int) -> range:
    """The bit lengths that a plain modulus can have at this degree."""
    if degree == LARGE_DEGREE:
        return range(_MIN_LARGE_PLAIN_BITS, _MAX_PLAIN_BITS + 1)
    return range(_MIN_SMALL_PLAIN_BITS, _SMALL_MODULUS_BITS - _headroom(degree, capacity) + 1)


def parameters_for(degree: int, plain_modulus: int, capacity: int) -> Parameters:
    """The smallest ciphertexts that bear the noise of `capacity` contributors."""
    bits = plain_modulus.bit_length() + _headroom(degree, capacity)
    primes = 1 if degree == SMALL_DEGREE else 2
    return Parameters(degree, primes, -(-bits // primes), plain_modulus)


def _headroom(degree: int, capacity: int) -> int:
    return math.ceil(noise_bound(degree, capacity)).bit_length() + 2


def _variance(degree: int, contributors: int) -> float:
    """The sub-Gaussian variance of e*u + e1 + e2*s, summed over contributors, for a fixed key."""
    return contributors * _ERROR_VARIANCE * (2 / 3 * _KEY_ERROR_SLACK * degree + 1 + degree)


def _rounding(contributors: int) -> float:
    """Each scaled plaintext is off by at most a half: two for a contributor, one for the mask."""
    return contributors + 0.5
