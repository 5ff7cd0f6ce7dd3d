"""Masks from every key holder, as the protocols for sums share them. See docs/schemes.md."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs

from fedcomp.core.errors import CryptoError, PrivacyError
from fedcomp.core.values import Array
from fedcomp.crypto import encoding, sealing
from fedcomp.crypto.encoding import Summand
from fedcomp.crypto.masks import streams
from fedcomp.crypto.masks.seeds import CallKey, Claims, Occasion, seal_seed
from fedcomp.crypto.masks.vectors import Kind as VectorKind
from fedcomp.crypto.masks.vectors import Shape, Vector
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Kind
from fedcomp.plans.payloads import Opaque, PerParty
from fedcomp.plans.roles import Phase
from fedcomp.protocols.sums import SumSpec

KEY_PARTS = 2  # A key holder's public key for the call, and its signature.
TRUST = (
    "If one key holder is honest, a server running any code can open only the sum of a whole "
    "cohort, all of whose sites were given the same plan and values."
)


def _key_purpose(frame: Frame) -> tuple[str, str]:
    return ("mask key", frame.call.id)


def call_key(frame: Frame) -> tuple[CallKey, tuple[bytes, bytes]]:
    """At a key holder: its one key for all the sums of this call, and the parts to send."""
    if "mask key" not in frame.notes:
        key = CallKey(frame.party.name)
        signature = frame.sign(_key_purpose(frame), key.public_bytes)
        frame.notes["mask key"] = key, (key.public_bytes, signature)
    found: tuple[CallKey, tuple[bytes, bytes]] = frame.notes["mask key"]
    return found


def _checked_keys(frame: Frame, parts: Sequence[bytes]) -> dict[str, bytes]:
    """A site takes the key holders from its own roster, and needs a key from every one."""
    roster = frame.party.roster
    if len(parts) != KEY_PARTS * len(roster.keyholders):
        raise CryptoError("The server did not pass on one key from each key holder on the roster.")
    # With new keys in a later round, a key holder that was restarted would not know the cohort.
    if frame.notes.setdefault("mask keys", tuple(parts)) != tuple(parts):
        raise CryptoError("A key holder's key changed during the call. Was it restarted?")

    def verify() -> dict[str, bytes]:
        keys, signatures = parts[::KEY_PARTS], parts[1::KEY_PARTS]
        for keyholder, key, signature in zip(roster.keyholders, keys, signatures, strict=True):
            sealing.verify(keyholder, roster, _key_purpose(frame), key, signature)
        return {member.name: key for member, key in zip(roster.keyholders, keys, strict=True)}

    return frame.call.cached(("mask keys", roster, *parts), verify)


def _occasion(frame: Frame, shape: Shape) -> Occasion:
    spec = frame.action.target.digest
    return Occasion(frame.party.roster, frame.call.id, frame.round, spec, shape.packing.digest)


def new_seeds(
    frame: Frame, shape: Shape, key_parts: Sequence[bytes], *, for_sites: bool
) -> tuple[list[bytes], list[bytes]]:
    """At a site: a fresh seed for each key holder, and each sealed to its key holder."""
    keys, plan = _checked_keys(frame, key_parts), frame.call.plan
    actions = plan.rounds[frame.round].phases[Phase.CLIENTS]
    position = next(index for index, action in enumerate(actions) if action is frame.action)
    claims = Claims(plan.digest, frame.told, position, for_sites)
    seeds, occasion = [streams.new_seed() for _ in keys], _occasion(frame, shape)
    sealed = [
        seal_seed(seed, frame.party.identity, keyholder, key, occasion, claims)
        for seed, (keyholder, key) in zip(seeds, keys.items(), strict=True)
    ]
    return seeds, sealed


def summands(frame: Frame, spec: SumSpec, values: Sequence[Summand]) -> Sequence[Summand]:
    """At a site: what it adds to the sum, one array for each of the spec's `summed_fields`."""
    return spec.added_noise.to_summands(values) if spec.added_noise else values


class SealedSeeds:
    """What the server collects from the uploads, to pass on to each key holder."""

    def __init__(self, frame: Frame) -> None:
        self.keyholders = [member.name for member in frame.party.roster.keyholders]
        self.by_keyholder: dict[str, list[bytes]] = collections.defaultdict(list)

    def add(self, sealed: Sequence[bytes]) -> None:
        for keyholder, seed in zip(self.keyholders, sealed, strict=True):
            self.by_keyholder[keyholder].append(seed)

    def merge(self, by_keyholder: dict[str, list[bytes]]) -> None:
        for keyholder, seeds in by_keyholder.items():
            self.by_keyholder[keyholder] += seeds

    def messages(self, kind: Kind, *for_first: bytes) -> PerParty:
        each = {name: kind.pack(*self.by_keyholder[name]) for name in self.keyholders}
        first = self.keyholders[0]
        return PerParty({**each, first: kind.pack(*for_first, *self.by_keyholder[first])})


def cohort_masks(
    frame: Frame, shape: Shape, key: CallKey, sealed: Sequence[bytes]
) -> tuple[Vector, bool]:
    """At a key holder: the sum of the cohort's streams, and whether only the sites may have it."""
    seeds, claims = key.unseal(sealed, frame.cohort, _occasion(frame, shape))
    masks = Vector(shape, VectorKind.RELEASE)
    masks.add_masks(seeds)
    return masks, claims.for_sites


def release(
    frame: Frame, spec: SumSpec, shape: Shape, key: CallKey, sealed: Sequence[bytes]
) -> tuple[Vector, bool]:
    """As `cohort_masks`, with the key holder's noise."""
    masks, for_sites = cohort_masks(frame, shape, key, sealed)
    if spec.added_noise:  # The release is subtracted, and so this is added.
        masks.subtract(encoding.encode(shape.packing, spec.added_noise.draw()))
    return masks, for_sites


@attrs.frozen(eq=False, repr=False)
class _ForSites:
    """Not a payload, so that no plan can send it to the server. It can only be sealed."""

    message: bytes


def addressed(kind: Kind, message: bytes, *, for_sites: bool) -> Any:
    """A key holder takes a sum's readers from what the sites signed, not from its own plan."""
    return _ForSites(message) if for_sites else kind.pack(message)


def message_to_seal(value: Opaque | _ForSites) -> bytes:
    """What a site unseals is then always a sum that the server could not have."""
    if not isinstance(value, _ForSites):
        raise PrivacyError("The sites signed this sum for the server, so it cannot pass as hidden.")
    return value.message


def read_totals(
    frame: Frame, spec: SumSpec, shape: Shape, rows: Sequence[Array], clients: int
) -> list[Array]:
    """Decodes rows from which every mask has been taken. It may overwrite them."""
    if not spec.added_noise:
        return encoding.decode(shape.packing, rows, clients, overwrite=True)
    totals = encoding.decode(shape.packing, rows, clients + frame.keyholders)
    return spec.added_noise.from_totals(totals)
