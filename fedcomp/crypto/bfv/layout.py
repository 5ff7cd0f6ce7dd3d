"""Chooses the parameters of a sum, and the slots that each tensor takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from fedcomp.core.errors import CryptoError
from fedcomp.core.structural import Structural
from fedcomp.core.values import Array
from fedcomp.crypto.bfv.messages import ENVELOPE, Header, Kind
from fedcomp.crypto.bfv.parameters import (
    LARGE_DEGREE,
    SMALL_DEGREE,
    KeySpec,
    Parameters,
    parameters_for,
    plain_bits,
)
from fedcomp.crypto.encoding import Digits, Field, Lane, Packing, Residues, check_capacity
from fedcomp.crypto.envelope import split_body
from fedcomp.crypto.masks.vectors import Shape

# Sampling a coefficient's noise takes about as long as handling this many bits of modulus.
_SAMPLING_COST = 100


@attrs.frozen(slots=False)
class EncryptedLane:
    """The ciphertexts that hold one lane, whose modulus is their plain modulus."""

    parameters: Parameters
    slots: int

    @functools.cached_property
    def ciphertexts(self) -> int:
        """With room for words that must come out zero, which show that masks have cancelled."""
        spare = Lane(self.parameters.plain_modulus, self.slots).zero_words
        return -(-(self.slots + spare) // self.parameters.degree)


class CiphertextBlock(NamedTuple):
    """One ciphertext's place. Blocks are encrypted, added, masked and opened independently."""

    parameters: Parameters
    lane: int
    row: int

    def words_in(self, rows: Sequence[Array]) -> Array:
        """This block's part of a layout's rows of words."""
        degree = self.parameters.degree
        return rows[self.lane][self.row * degree : (self.row + 1) * degree]


@attrs.frozen(eq=False, slots=False)
class Layout(Structural):
    """A packing, and the parameters under which each of its lanes is encrypted."""

    packing: Packing
    key_spec: KeySpec

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.packing.fields

    @property
    def capacity(self) -> int:
        return self.packing.capacity

    @functools.cached_property
    def lanes(self) -> tuple[EncryptedLane, ...]:
        pairs = zip(self.key_spec, self.packing.lanes, strict=True)
        return tuple(EncryptedLane(parameters, lane.slots) for parameters, lane in pairs)

    @functools.cached_property
    def shape(self) -> Shape:
        """Every coefficient of every plaintext, as the key holders' masks cover them."""
        words = tuple(lane.ciphertexts * lane.parameters.degree for lane in self.lanes)
        return Shape(self.packing, words)

    @property
    def upload_bytes(self) -> int:
        body = sum(lane.ciphertexts * lane.parameters.ciphertext_bytes for lane in self.lanes)
        return ENVELOPE.overhead + body

    @property
    def failure_probability(self) -> float:
        """Bounds the chance that any given ciphertext of a full sum fails to open."""
        return max((each.failure_probability(self.capacity) for each in self.key_spec), default=0.0)

    def describe(self) -> str:
        values = sum(field.type.size for field in self.fields)
        ciphertexts = sum(lane.ciphertexts for lane in self.lanes)
        if not ciphertexts:
            return "BFV, with no values to encrypt"
        degrees = " and ".join(map(str, sorted({each.degree for each in self.key_spec})))
        moduli = "1 plain modulus" if len(self.lanes) == 1 else f"{len(self.lanes)} plain moduli"
        return (
            f"BFV at 128-bit security, degree {degrees}, {moduli}: "
            f"{values:,} {'value' if values == 1 else 'values'} in "
            f"{ciphertexts:,} {'ciphertext' if ciphertexts == 1 else 'ciphertexts'}, "
            f"{self.upload_bytes:,} bytes a client, for up to {self.capacity:,} clients"
        )

    def blocks(self) -> list[CiphertextBlock]:
        """Every ciphertext, in the order of the wire."""
        return [
            CiphertextBlock(lane.parameters, index, row)
            for index, lane in enumerate(self.lanes)
            for row in range(lane.ciphertexts)
        ]

    def write(self, kind: Kind, header: Header, parts: Iterable[bytes]) -> bytes:
        """Makes a message from one part for each block."""
        return ENVELOPE.wrap(kind, header, parts, sum(self._part_sizes(kind)))

    def read(
        self, data: bytes, kind: Kind, key_id: bytes | None
    ) -> tuple[Header, list[memoryview]]:
        """Checks a message against this layout, and cuts it into one part for each block."""
        message = ENVELOPE.unwrap(kind, data)
        header = message.header
        if header.layout_digest != self.digest:
            raise CryptoError(f"The {kind.noun} was made for other types, bounds or cohort size.")
        if key_id is not None and header.key_id != key_id:
            raise CryptoError(f"The {kind.noun} was encrypted under another key.")
        if not 1 <= header.contributors <= self.capacity:
            raise CryptoError(f"The {kind.noun} claims {header.contributors} contributors.")
        return header, split_body(kind, message.body, self._part_sizes(kind))

    def _part_sizes(self, kind: Kind) -> list[int]:
        if kind is Kind.OPENED_SUM:
            return [block.parameters.plaintext_bytes for block in self.blocks()]
        return [block.parameters.ciphertext_bytes for block in self.blocks()]


def choose_layout(fields: tuple[Field, ...], capacity: int) -> Layout:
    """The cheapest layout found. Every party that asks gets the same one."""
    check_capacity(capacity)
    # Fields that differ only in label are equal, so a cache of layouts would mix up labels.
    needs = tuple(_need(field, capacity) for field in fields)
    encrypted, places = _cheapest(needs, capacity)
    lanes = tuple(Lane(lane.parameters.plain_modulus, lane.slots) for lane in encrypted)
    key_spec = tuple(lane.parameters for lane in encrypted)
    return Layout(Packing(tuple(fields), capacity, lanes, places), key_spec)


class _Need(NamedTuple):
    """All that the choice of a layout needs to know of a field."""

    size: int
    radix: int | None
    product: int


class _Choice(NamedTuple):
    lanes: tuple[EncryptedLane, ...]
    places: tuple[Digits | Residues, ...]


def _need(field: Field, capacity: int) -> _Need:
    grid = field.grid
    return _Need(field.type.size, grid.least_radix(capacity), grid.least_product(capacity))


@functools.lru_cache(maxsize=256)
def _cheapest(needs: tuple[_Need, ...], capacity: int) -> _Choice:
    if not any(need.size for need in needs):
        return _Choice((), tuple(Residues((), ()) for _ in needs))
    choices = (_place_fields(needs, first, capacity) for first in _first_lanes(needs, capacity))
    return min(choices, key=lambda choice: sum(map(_cost, choice.lanes)))


def _first_lanes(needs: tuple[_Need, ...], capacity: int) -> Iterator[Parameters]:
    """The plain moduli worth trying: the widest, and each that just holds some field's digits."""
    radices = {need.radix for need in needs if need.size and need.radix}
    snug = set()
    for radix in radices:
        power = radix
        while power.bit_length() <= 64:
            snug.add(power.bit_length())
            power *= radix
    for degree in (SMALL_DEGREE, LARGE_DEGREE):
        allowed = plain_bits(degree, capacity)
        for bits in allowed:
            if bits in snug or bits in (allowed[0], allowed[-1]):
                yield parameters_for(degree, 2**bits - 1, capacity)


def _place_fields(needs: tuple[_Need, ...], first: Parameters, capacity: int) -> _Choice:
    """Narrow fields go in the first lane. Wide ones add lanes until their sums fit."""

    def is_narrow(need: _Need) -> bool:
        return need.radix is not None and need.radix <= first.plain_modulus

    chosen, products = [first], [first.plain_modulus]
    wide = [need for need in needs if need.size and not is_narrow(need)]
    while wide := [need for need in wide if need.product > products[-1]]:
        chosen.append(_next_lane(sum(need.size for need in wide), products[-1], capacity))
        products.append(products[-1] * chosen[-1].plain_modulus)

    used = [0] * len(chosen)
    places: list[Digits | Residues] = []
    for need in needs:
        if not need.size:
            places.append(Residues((), ()))
        elif need.radix and is_narrow(need):
            per_slot = 1
            while per_slot < need.size and need.radix ** (per_slot + 1) <= first.plain_modulus:
                per_slot += 1
            slots = -(-need.size // per_slot)
            places.append(Digits(0, used[0], slots, need.radix, per_slot))
            used[0] += slots
        else:
            count = 1 + sum(product < need.product for product in products)
            places.append(Residues(tuple(range(count)), tuple(used[:count])))
            used[:count] = [start + need.size for start in used[:count]]
    return _Choice(tuple(map(EncryptedLane, chosen, used)), tuple(places))


def _next_lane(slots: int, product: int, capacity: int) -> Parameters:
    """The ring that carries a bit most cheaply, with its largest modulus coprime to `product`."""
    small, large = (
        parameters_for(degree, 2 ** plain_bits(degree, capacity)[-1] - 1, capacity)
        for degree in (SMALL_DEGREE, LARGE_DEGREE)
    )
    small_cost = _cost(EncryptedLane(small, slots)) * large.plain_modulus.bit_length()
    large_cost = _cost(EncryptedLane(large, slots)) * small.plain_modulus.bit_length()
    best = small if small_cost <= large_cost else large
    modulus = best.plain_modulus
    while math.gcd(modulus, product) != 1:
        modulus -= 1
    return attrs.evolve(best, plain_modulus=modulus)


def _cost(lane: EncryptedLane) -> int:
    each = lane.parameters
    return lane.ciphertexts * each.degree * (_SAMPLING_COST + each.modulus_bits)
