"""Chooses the parameters of a sum, and the slots that each tensor takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from fedcomp.core.errors import CohortError, CompileError, CryptoError
from fedcomp.core.structural import Structural
from fedcomp.crypto.bfv import envelope
from fedcomp.crypto.bfv.field import Field
from fedcomp.crypto.bfv.parameters import (
    LARGE_DEGREE,
    SMALL_DEGREE,
    KeySpec,
    Parameters,
    parameters_for,
    plain_bits,
)

MAX_CAPACITY = 2**20
_MIN_CAPACITY = 4
# Sampling a coefficient's noise takes about as long as handling this many bits of modulus.
_SAMPLING_COST = 100


@attrs.frozen
class Lane:
    """The ciphertexts under one plain modulus."""

    parameters: Parameters
    slots: int

    @property
    def ciphertexts(self) -> int:
        return -(-self.slots // self.parameters.degree)


@attrs.frozen
class Digits:
    """Narrow values: `per_slot` digits in base `radix` to a slot of the first lane."""

    start: int
    slots: int
    radix: int
    per_slot: int


@attrs.frozen
class Residues:
    """Wide values: one slot each in the first `len(starts)` lanes."""

    starts: tuple[int, ...]


class Block(NamedTuple):
    """One ciphertext's place. Blocks are encrypted, added, masked and opened independently."""

    parameters: Parameters
    lane: int
    row: int


@attrs.frozen(eq=False, slots=False)
class Layout(Structural):
    """How `fields` are encrypted for a sum of at most `capacity` contributors."""

    fields: tuple[Field, ...]
    capacity: int
    lanes: tuple[Lane, ...]
    places: tuple[Digits | Residues, ...]

    @property
    def key_spec(self) -> KeySpec:
        return tuple(lane.parameters for lane in self.lanes)

    @property
    def upload_bytes(self) -> int:
        body = sum(lane.ciphertexts * lane.parameters.ciphertext_bytes for lane in self.lanes)
        return envelope.OVERHEAD + body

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
            f"{values:,} value{'s' * (values != 1)} in "
            f"{ciphertexts:,} ciphertext{'s' * (ciphertexts != 1)}, "
            f"{self.upload_bytes:,} bytes a client, for up to {self.capacity:,} clients"
        )

    def blocks(self) -> list[Block]:
        """Every ciphertext, in the order of the wire."""
        return [
            Block(lane.parameters, index, row)
            for index, lane in enumerate(self.lanes)
            for row in range(lane.ciphertexts)
        ]

    def read(
        self, data: bytes, kind: envelope.Kind, key_id: bytes | None
    ) -> tuple[envelope.Header, list[memoryview]]:
        """Checks a message against this layout, and cuts it into one part for each block."""
        header, body = envelope.unwrap(data, kind)
        if header.layout_digest != self.digest:
            raise CryptoError(f"The {kind.noun} was made for other types, bounds or cohort size.")
        if key_id is not None and header.key_id != key_id:
            raise CryptoError(f"The {kind.noun} was encrypted under another key.")
        if not 1 <= header.contributors <= self.capacity:
            raise CryptoError(f"The {kind.noun} claims {header.contributors} contributors.")
        is_open = kind is envelope.Kind.OPENED_SUM
        sizes = [
            block.parameters.plaintext_bytes if is_open else block.parameters.ciphertext_bytes
            for block in self.blocks()
        ]
        return header, envelope.split(body, sizes, kind)


def round_up_cohort(clients: int) -> int:
    """The capacity for so many clients: a power of two, so that cohorts share layouts and keys."""
    _check_cohort(clients)
    return max(_MIN_CAPACITY, 1 << (clients - 1).bit_length())


def choose_layout(fields: tuple[Field, ...], capacity: int) -> Layout:
    """The cheapest layout found. Every party that asks gets the same one."""
    _check_cohort(capacity)
    # Fields that differ only in label are equal, so a cache of layouts would mix up labels.
    needs = tuple(_need(field, capacity) for field in fields)
    return Layout(tuple(fields), capacity, *_cheapest(needs, capacity))


def _check_cohort(clients: int) -> None:
    if clients < 1:
        raise CohortError("An encrypted sum needs at least one client.")
    if clients > MAX_CAPACITY:
        raise CompileError(
            f"An encrypted sum takes at most {MAX_CAPACITY:,} clients, not {clients:,}. "
            "Split the cohort."
        )


class _Need(NamedTuple):
    size: int
    radix: int | None  # The values that a sum can take as a digit, if it can be one.
    product: int  # What the moduli must exceed as residues: a sign, and a bit for `from_residues`.


_Plan = tuple[tuple[Lane, ...], tuple[Digits | Residues, ...]]


def _need(field: Field, capacity: int) -> _Need:
    grid = field.grid
    radix = None if grid.first is None else max(2, capacity * grid.span + 1)
    return _Need(field.type.size, radix, max(1, 4 * capacity * grid.reach))


@functools.lru_cache(maxsize=256)
def _cheapest(needs: tuple[_Need, ...], capacity: int) -> _Plan:
    if not any(need.size for need in needs):
        return (), tuple(Residues(()) for _ in needs)
    plans = (_plan(needs, first, capacity) for first in _first_lanes(needs, capacity))
    return min(plans, key=lambda plan: sum(map(_cost, plan[0])))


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


def _plan(needs: tuple[_Need, ...], first: Parameters, capacity: int) -> _Plan:
    def is_narrow(need: _Need) -> bool:
        return need.radix is not None and need.radix <= first.plain_modulus

    chosen, products = [first], [first.plain_modulus]
    wide = [need for need in needs if need.size and not is_narrow(need)]
    while wide := [need for need in wide if need.product >= products[-1]]:
        chosen.append(_next_lane(sum(need.size for need in wide), products[-1], capacity))
        products.append(products[-1] * chosen[-1].plain_modulus)

    used = [0] * len(chosen)
    places: list[Digits | Residues] = []
    for need in needs:
        if not need.size:
            places.append(Residues(()))
        elif need.radix and is_narrow(need):
            per_slot = 1
            while per_slot < need.size and need.radix ** (per_slot + 1) <= first.plain_modulus:
                per_slot += 1
            slots = -(-need.size // per_slot)
            places.append(Digits(used[0], slots, need.radix, per_slot))
            used[0] += slots
        else:
            count = 1 + sum(product <= need.product for product in products)
            places.append(Residues(tuple(used[:count])))
            used[:count] = [start + need.size for start in used[:count]]
    return tuple(map(Lane, chosen, used)), tuple(places)


def _next_lane(slots: int, product: int, capacity: int) -> Parameters:
    """The ring that carries a bit most cheaply, with its largest modulus coprime to `product`."""
    small, large = (
        parameters_for(degree, 2 ** plain_bits(degree, capacity)[-1] - 1, capacity)
        for degree in (SMALL_DEGREE, LARGE_DEGREE)
    )
    small_cost = _cost(Lane(small, slots)) * large.plain_modulus.bit_length()
    large_cost = _cost(Lane(large, slots)) * small.plain_modulus.bit_length()
    best = small if small_cost <= large_cost else large
    modulus = best.plain_modulus
    while math.gcd(modulus, product) != 1:
        modulus -= 1
    return attrs.evolve(best, plain_modulus=modulus)


def _cost(lane: Lane) -> int:
    each = lane.parameters
    return lane.ciphertexts * each.degree * (_SAMPLING_COST + each.modulus_bits)
