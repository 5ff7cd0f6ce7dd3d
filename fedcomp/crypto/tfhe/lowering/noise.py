"""How much noise reaches a bootstrap or a decryption, which is what sizes the keys."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Precision plus the log of the noise's growth, past which Concrete finds no parameters, or only
# ones with gigabytes of keys.
MAX_BOOTSTRAPPED_BITS = 27
MAX_FRESH_BITS = 55
# Concrete takes the noises of bootstraps to be independent. But a bootstrap's first step
# multiplies the digits of its table by the key's own error, so results under one key share a bias,
# which grows with their number and not with its root. With the largest digits we measured up to
# 1.8% of a bootstrap's variance: see tests/crypto/tfhe/test_noise.py.
SHARED_VARIANCE = 0.02


class Noise(NamedTuple):
    """How many times the noise of a fresh ciphertext, and of a bootstrap, a reader receives.

    Both are for a reader of the circuit's table width.
    """

    fresh: int
    bootstrapped: int


class Noises(NamedTuple):
    """The worst that any bootstrap reads, and that any decryption does."""

    lookups: Noise
    outputs: Noise

    def raised_towards(self, other: Noises) -> Noises:
        """At most doubled, since the next larger keys may have digits that give less noise."""

        def raised(mine: int, theirs: int) -> int:
            return max(mine, min(theirs, 2 * mine))

        return Noises(*(Noise(*map(raised, a, b)) for a, b in zip(self, other, strict=True)))


class Source(NamedTuple):
    """A wire that reaches a reader `gain` times over, from each of `copies` clients.

    A bootstrap's table has entries up to `reach`, in the top `bits + 1` bits of a word.
    """

    gain: float
    copies: int
    bits: int
    reach: int | None  # None for a fresh ciphertext.


def worst(readers: Iterable[Sequence[Source]], digit_bits: int | None) -> Noise:
    """For keys that cut words into digits of `digit_bits` bits or, with None, for any keys."""
    fresh = bootstrapped = 1.0
    for sources in readers:
        fresh_variance = variance = bias = 0.0
        for gain, copies, bits, reach in sources:
            if reach is None:
                fresh_variance += copies * gain**2
            else:
                variance += copies * gain**2
                bias += copies * gain * _digit_size(bits, reach, digit_bits)
        fresh = max(fresh, math.sqrt(fresh_variance))
        bootstrapped = max(bootstrapped, math.sqrt(variance + SHARED_VARIANCE * bias**2))
    return Noise(math.ceil(fresh), math.ceil(bootstrapped))


def _digit_size(bits: int, reach: int, digit_bits: int | None) -> float:
    """A table's digits, as a part of the worst: a quarter of the base. A flag's are mostly tiny."""
    if digit_bits is None:
        return 1.0
    # Entries end `spare_bits` above the bottom of a digit. If they are small, no other has any.
    spare_bits = -(bits + 1) % digit_bits
    return min(1.0, 4 * reach * 2.0 ** (spare_bits - digit_bits))
