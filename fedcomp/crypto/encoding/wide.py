"""Arithmetic on arrays of integers too wide for NumPy.

Such an array is a matrix of int64 limbs: row i counts 2**(32 * i). Limbs exist only inside one
party, before encryption or after opening.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fedcomp.core.types import DType
from fedcomp.core.values import Array

MAX_RESIDUE_MODULUS = 2**60  # The most that `shifted_residues` can work with in int64.
_LIMB_BITS = 32
_LIMB_MASK = 2**_LIMB_BITS - 1
# A piece times a limb, summed over a few hundred pieces, stays within int64.
_PIECE_BITS = 20
_MAX_SHIFT = 2100  # From float64's least subnormal to its largest power of two.
_ONE = np.uint64(1)


class Scaled(NamedTuple):
    """`±magnitude * 2**exponent`. If bits were cut off, the lowest tells whether any was set."""

    negative: Array
    magnitude: Array
    exponent: Array


def shifted_residues(mantissas: Array, shifts: Array, modulus: int) -> Array:
    """Returns `mantissas * 2**shifts % modulus`, for 53-bit mantissas and a 60-bit modulus."""
    powers, ratios = _powers_of_two(modulus)
    # The float quotient is off by at most 3, so the products' wrap-around cancels within int64.
    quotients = (mantissas * ratios[shifts]).astype(np.int64)
    return np.asarray((mantissas * powers[shifts] - quotients * modulus) % modulus)


@functools.lru_cache(maxsize=256)
def _powers_of_two(modulus: int) -> tuple[Array, Array]:
    powers = [1]
    for _ in range(_MAX_SHIFT):
        powers.append(2 * powers[-1] % modulus)
    return np.array(powers, np.int64), np.array([power / modulus for power in powers])


def to_limbs(values: Array) -> Array:
    """Splits int64 or uint64 values, leaving a limb free for sums of them."""
    bits, mask = values.dtype.type(_LIMB_BITS), values.dtype.type(_LIMB_MASK)
    return np.array([values & mask, values >> bits, np.zeros_like(values)], np.int64)


def from_residues(residues: list[Array], moduli: tuple[int, ...]) -> Array:
    """The limbs of the integers with these residues, within a quarter of the moduli's product."""
    basis, fractions, product = _remainder_basis(moduli)
    pieces = np.stack(
        [
            (row.view(np.int64) >> shift) & (2**_PIECE_BITS - 1)
            for row, modulus in zip(residues, moduli, strict=True)
            for shift in range(0, modulus.bit_length(), _PIECE_BITS)
        ]
    )
    # The true quotient is within a quarter of a whole number, far more than floats can be off.
    wraps = np.rint(np.einsum("p,pn->n", fractions, pieces)).astype(np.int64)
    return np.asarray(np.einsum("pl,pn->ln", basis, pieces) - np.outer(product, wraps))


def as_int64(limbs: Array, residues: list[Array], moduli: tuple[int, ...]) -> Array | None:
    """What `from_residues` gave, unless one is too wide. Its low bits then have other residues."""
    numbers = limbs[0] + (limbs[1] << _LIMB_BITS) if len(limbs) > 1 else limbs[0]
    pairs = zip(residues, moduli, strict=True)
    return numbers if all(np.array_equal(numbers % m, r.view(np.int64)) for r, m in pairs) else None


@functools.lru_cache(maxsize=32)
def _remainder_basis(moduli: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """What each piece of each residue weighs, by the Chinese remainder theorem."""
    product = math.prod(moduli)
    weights = []
    for modulus in moduli:
        unit = product // modulus * pow(product // modulus, -1, modulus)
        weights += [(unit << at) % product for at in range(0, modulus.bit_length(), _PIECE_BITS)]
    size = 4 * (product.bit_length() // _LIMB_BITS + 1)

    def limbs(number: int) -> Array:
        return np.frombuffer(number.to_bytes(size, "little"), "<u4").astype(np.int64)

    fractions = np.array([weight / product for weight in weights])
    return np.stack([limbs(weight) for weight in weights]), fractions, limbs(product)


def leading_bits(limbs: Array) -> Scaled:
    """Keeps the top 64 bits of each integer, which is all of one that fits 64 bits."""
    rows = np.concatenate([limbs, np.zeros_like(limbs[:1]), np.zeros_like(limbs[:1])])
    _carry(rows)
    negative = rows[-1] < 0
    rows *= np.where(negative, -1, 1)
    _carry(rows)
    is_set = rows != 0
    columns = np.arange(rows.shape[1])
    top = np.maximum(len(rows) - 1 - is_set[::-1].argmax(axis=0), 2)
    top[~is_set.any(axis=0)] = 2
    high, middle, low = (rows[top - down, columns].view(np.uint64) for down in range(3))
    cut = _bit_length(high).astype(np.uint64)
    rest = (middle << np.uint64(_LIMB_BITS)) | low
    magnitude = (high << np.uint64(32) << (np.uint64(32) - cut)) | (rest >> cut)
    lost = (rest & ((_ONE << cut) - _ONE) != 0) | (is_set.argmax(axis=0) < top - 2)
    return Scaled(negative, magnitude | lost, _LIMB_BITS * (top - 2) + cut.astype(np.int64))


def products_of(counts: list[int], steps: Sequence[float | Fraction]) -> Scaled:
    """Multiplies integers by binary fractions exactly, and keeps each product's top 64 bits."""
    magnitudes, exponents = [], []
    for count, step in zip(counts, steps, strict=True):
        numerator, power_of_two = step.as_integer_ratio()
        product = abs(count) * numerator
        cut = max(product.bit_length() - 64, 0)
        kept = product >> cut
        magnitudes.append(kept if kept << cut == product else kept | 1)
        exponents.append(cut - (power_of_two.bit_length() - 1))
    negative = np.array([count < 0 for count in counts], bool)
    return Scaled(negative, np.array(magnitudes, np.uint64), np.array(exponents, np.int64))


def round_to(number: Scaled, dtype: DType) -> Array:
    """Rounds once, ties to even, to a float64 that `dtype` holds exactly or overflows on."""
    info = np.finfo(dtype)
    negative, magnitude, exponent = number
    excess = _bit_length(magnitude) - (info.nmant + 1)
    drop = np.maximum(np.maximum(excess, info.minexp - info.nmant - exponent), 0)
    below_half = np.clip(drop - 1, 0, 63).astype(np.uint64)
    halves = np.where(drop > 64, np.uint64(0), magnitude >> below_half)
    inexact = magnitude & ((_ONE << below_half) - _ONE) != 0
    kept = halves >> _ONE
    kept = np.where(drop == 0, magnitude, kept + (halves & (kept | inexact) & _ONE))
    rounded = np.ldexp(kept.astype(np.float64), (exponent + drop).astype(np.int32))
    return np.where(negative, -rounded, rounded)


def _carry(rows: Array) -> None:
    """Brings every limb but the last, which keeps the sign, into 0..2**32."""
    for index in range(len(rows) - 1):
        rows[index + 1] += rows[index] >> _LIMB_BITS
        rows[index] &= _LIMB_MASK


def _bit_length(words: Array) -> Array:
    # By halves, since a whole word can round up to the next power of two as a float.
    high = words >> np.uint64(32)
    length = np.frexp(np.where(high != 0, high, words).astype(np.float64))[1]
    return np.asarray(length + 32 * (high != 0), np.int64)
