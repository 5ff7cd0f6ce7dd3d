"""Asks whether any client says yes, by an exact sum that does not show how many do.

This is the OR of Prio (Corrigan-Gibbs and Boneh, NSDI 2017): a yes is a random element of a group,
and a no is zero. The group is the integers modulo 7. Protocols add whole numbers, whose size
would give away the count, so every client also adds a huge random multiple of 7.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.local.tensor import apply_bounds
from fedcomp.local.tensor.tracer import emit, lift

MODULUS = 7
# The multiple is up to so many times 7, either way. By Hoeffding's bound, the sum of even 2**20
# words overflows an int64 with probability under 2**-59.
COVER = 2**47
FAILURE_BITS = 40
_HALF = MODULUS // 2


def words_for(questions: int) -> int:
    """The words in a vote, such that a yes is missed in none of so many questions."""
    return math.ceil((FAILURE_BITS + math.log2(max(questions, 1))) / math.log2(MODULUS))


def chance_of_missing(words: int) -> float:
    return float(MODULUS) ** -words


def cast_votes(is_yes: Any, words: int) -> Any:
    """Traced: gives each answer a last axis of `words` int64."""
    shape, reach = (*is_yes.shape, words), MODULUS * COVER + _HALF
    votes = np.where(is_yes[..., None], _draw(_HALF, shape), 0) + MODULUS * _draw(COVER, shape)
    return apply_bounds(votes, Bounds(-reach, reach))


def _draw(reach: int, shape: tuple[int, ...]) -> Any:
    """Uniform from `-reach` to `reach`, by the secure source of `fc.random`."""
    ends = (emit("broadcast", lift(np.int64(end)), shape=shape) for end in (-reach, reach))
    return emit("random_integers", *ends)


def has_yes(totals: Any) -> Any:
    return (totals % MODULUS != 0).any(axis=-1)


def distance_from_ideal(words: int, clients: int) -> float:
    """Bounds the total variation between so many opened words, and words made from the ORs alone.

    A total is `remainder + 7 * (covers + carry)`, and only the carry depends on the number of
    yeses. docs/schemes.md derives the bound.
    """
    carry, width = math.sqrt(clients / 4), 2 * COVER + 1
    if clients < 3:  # One cover is enough for a shift by 1 to cost at most 1 / width.
        return words * carry / width
    return 1.1 * math.sqrt(words) * carry / width
