"""Where each tensor of a sum lies among rows of words."""

from __future__ import annotations

import functools
import itertools
import math

import attrs
import numpy as np

from fedcomp.core.errors import CohortError, CompileError, InvalidValueError
from fedcomp.core.structural import Structural
from fedcomp.core.types import DType
from fedcomp.crypto.encoding.field import Field
from fedcomp.crypto.encoding.wide import MAX_RESIDUE_MODULUS

MAX_CAPACITY = 2**20
_MIN_CAPACITY = 4


@attrs.frozen(slots=False)
class Lane:
    """A row of `slots` words, which are added modulo `modulus`."""

    modulus: int
    slots: int

    def __attrs_post_init__(self) -> None:
        if not 2 <= self.modulus <= 2**64 or self.slots < 0:
            raise InvalidValueError("A lane needs a modulus from 2 to 2**64, and 0 or more slots.")

    @functools.cached_property
    def dtype(self) -> DType:
        """The narrowest unsigned integer that holds a word."""
        return np.min_scalar_type(self.modulus - 1)

    @property
    def zero_words(self) -> int:
        """So many random words are all zero with probability at most 2**-64."""
        return -(-64 // (self.modulus.bit_length() - 1))


@attrs.frozen
class Digits:
    """A narrow field's place: `per_slot` values to a word, as digits in base `radix`.

    They take `slots` words from `start` on, in the lane whose index is `lane`.
    """

    lane: int
    start: int
    slots: int
    radix: int
    per_slot: int


@attrs.frozen
class Residues:
    """A wide field's place: each value modulo the modulus of each of `lanes`, one to a word.

    `starts` gives the first word in each of those lanes. A field with no values needs no lane.
    """

    lanes: tuple[int, ...]
    starts: tuple[int, ...]


@attrs.frozen(eq=False, slots=False)
class Packing(Structural):
    """The place of each of `fields` in `lanes`, for a sum of at most `capacity` contributors.

    A packing in which some sum would wrap around, or spill into its neighbour, cannot be built.
    """

    fields: tuple[Field, ...]
    capacity: int
    lanes: tuple[Lane, ...]
    places: tuple[Digits | Residues, ...]

    def __attrs_post_init__(self) -> None:
        check_capacity(self.capacity)
        if len(self.places) != len(self.fields):
            raise InvalidValueError("A packing needs one place for each field.")
        taken: list[list[tuple[int, int]]] = [[] for _ in self.lanes]
        for field, place in zip(self.fields, self.places, strict=True):
            for lane, start, slots in _runs_of_words(field, place):
                if not (
                    0 <= lane < len(self.lanes) and 0 <= start <= self.lanes[lane].slots - slots
                ):
                    raise InvalidValueError(f"The place of {field.label} is outside the lanes.")
                if slots:
                    taken[lane].append((start, start + slots))
            if not self._has_room(field, place):
                raise InvalidValueError(
                    f"The place of {field.label} cannot hold a sum of {self.capacity:,} values."
                )
        for runs in taken:
            if any(end > start for (_, end), (start, _) in itertools.pairwise(sorted(runs))):
                raise InvalidValueError("Two fields of a packing share a word.")

    def moduli_of(self, place: Residues) -> tuple[int, ...]:
        return tuple(self.lanes[lane].modulus for lane in place.lanes)

    def _has_room(self, field: Field, place: Digits | Residues) -> bool:
        if isinstance(place, Digits):
            least_radix = field.grid.least_radix(self.capacity)
            return (
                least_radix is not None
                and place.radix >= least_radix
                and place.per_slot >= 1
                and place.radix**place.per_slot <= self.lanes[place.lane].modulus
                and place.slots == -(-field.type.size // place.per_slot)
            )
        moduli = self.moduli_of(place)
        product = math.prod(moduli)
        return field.type.size == 0 or (
            product >= field.grid.least_product(self.capacity)
            and math.lcm(*moduli) == product  # They are coprime.
            and max(moduli) <= MAX_RESIDUE_MODULUS
        )


def _runs_of_words(field: Field, place: Digits | Residues) -> list[tuple[int, int, int]]:
    """The lane, start and length of each run of words that the field takes."""
    if isinstance(place, Digits):
        return [(place.lane, place.start, place.slots)]
    if len(place.lanes) != len(place.starts):
        raise InvalidValueError(f"The place of {field.label} needs one start for each lane.")
    pairs = zip(place.lanes, place.starts, strict=True)
    return [(lane, start, field.type.size) for lane, start in pairs]


def round_up_cohort(clients: int) -> int:
    """The capacity for so many clients: a power of two, so that cohorts share packings and keys."""
    check_capacity(clients)
    return max(_MIN_CAPACITY, 1 << (clients - 1).bit_length())


def check_capacity(clients: int) -> None:
    if clients < 1:
        raise CohortError("An encrypted sum needs at least one client.")
    if clients > MAX_CAPACITY:
        raise CompileError(
            f"An encrypted sum takes at most {MAX_CAPACITY:,} clients, not {clients:,}. "
            "Split the cohort."
        )
