"""How a site's seeds reach the key holders, and all that a key holder checks before it uses them.

A seed is sealed by HPKE (RFC 9180) with the hybrid of ML-KEM-768 and X25519, so recorded traffic
stays safe from a quantum computer. The site signs it with Ed25519.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke

from fedcomp.core.errors import CryptoError
from fedcomp.core.structural import digest_of
from fedcomp.crypto import hybrid
from fedcomp.crypto.masks.streams import SEED_BYTES
from fedcomp.crypto.sealing import Identity, Member, Roster, is_signed

_SUITE = hybrid.SUITE
_DOMAIN = "fedcomp masks 2"
_TOLD = "values, data, views or earlier results, or run different code"
_SEALED_BYTES = hpke.KEM.MLKEM768_X25519.enc_length() + SEED_BYTES + 16
# A site's claims, its signature and the sealed seed. Its name follows.
_MESSAGE = struct.Struct(f"<32s32sI?64s{_SEALED_BYTES}s")
MESSAGE_BYTES = _MESSAGE.size


class Occasion(NamedTuple):
    """The part of a sum's context that a site and a key holder each know for themselves."""

    roster: Roster
    call: str
    round: int
    spec: bytes  # Covers any noise to add.
    packing: bytes


class Claims(NamedTuple):
    """The part that a key holder takes from the sites, all of which must sign the same."""

    view: bytes  # The digest of the site's view of the plan.
    told: bytes  # The digest of what the server told the site in this call.
    position: int  # Of the sum, among the site's actions in the round.
    for_sites: bool  # The sites read the result, and the server must not.


def _binding(site: str, keyholder: str, occasion: Occasion, claims: Claims) -> bytes:
    return digest_of((_context(keyholder, occasion, claims), site))


@functools.lru_cache(maxsize=16)
def _context(keyholder: str, occasion: Occasion, claims: Claims) -> bytes:
    """It is the same for every site of a sum."""
    return digest_of((_DOMAIN, keyholder, occasion, claims))


def seal_seed(
    seed: bytes, site: Identity, keyholder: str, key: bytes, occasion: Occasion, claims: Claims
) -> bytes:
    """`key` is the key holder's public key for this call, whose signature has been checked."""
    name = site.member.name
    binding = _binding(name, keyholder, occasion, claims)
    try:
        sealed = _SUITE.encrypt(seed, hybrid.public_key(key), binding)
    except ValueError:
        raise CryptoError(f"The key of {keyholder} for this call is not valid.") from None
    return _MESSAGE.pack(*claims, site.signing_key.sign(binding + sealed), sealed) + name.encode()


class SealedSeed(NamedTuple):
    site: str
    claims: Claims
    signature: bytes
    sealed: bytes

    @classmethod
    def parse(cls, message: bytes) -> SealedSeed:
        if len(message) < _MESSAGE.size:
            raise CryptoError("A sealed seed is cut short.")
        *claims, signature, sealed = _MESSAGE.unpack_from(message)
        site = message[_MESSAGE.size :].decode(errors="replace")
        return cls(site, Claims(*claims), signature, sealed)


class CallKey:
    """A key holder's key for one call. It lives in memory only, and unseals each sum's seeds once.

    No lasting key can unseal a seed. So neither a restored log nor stolen keys allow a second
    release for a smaller cohort, which would give away the site that was left out.
    """

    def __init__(self, keyholder: str) -> None:
        self._key, self.public_bytes = hybrid.generate()
        self._keyholder = keyholder
        self._cohort: frozenset[str] | None = None
        self._released: set[tuple[int, int]] = set()

    def unseal(
        self, messages: Sequence[bytes], cohort: Sequence[str], occasion: Occasion
    ) -> tuple[list[bytes], Claims]:
        """Returns the seeds of exactly the sites in `cohort`, and what they all claim."""
        seeds = [SealedSeed.parse(message) for message in messages]
        _check_one_from_each(seeds, cohort)
        _check_claims_agree(seeds)
        bindings = [_binding(seed.site, self._keyholder, occasion, seed.claims) for seed in seeds]
        for seed, binding in zip(seeds, bindings, strict=True):
            _check_signature(occasion.roster.clients_by_name.get(seed.site), seed, binding)
        self._spend(frozenset(cohort), occasion.round, seeds[0].claims.position)
        return list(map(self._decrypt, seeds, bindings)), seeds[0].claims

    def _spend(self, cohort: frozenset[str], round: int, position: int) -> None:
        if self._cohort not in (None, cohort):
            raise CryptoError("The call's earlier sums had another cohort.")
        if (round, position) in self._released:
            raise CryptoError("The masks of this sum were released already.")
        self._cohort = cohort
        self._released.add((round, position))

    def _decrypt(self, seed: SealedSeed, binding: bytes) -> bytes:
        try:
            return _SUITE.decrypt(seed.sealed, self._key, binding)
        except (InvalidTag, ValueError):
            raise CryptoError(
                f"The seed of {seed.site} was not sealed by that site to this call's key. Was "
                "this key holder restarted?"
            ) from None

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret keys cannot be copied or pickled.")


def _check_one_from_each(seeds: Sequence[SealedSeed], cohort: Sequence[str]) -> None:
    sites = sorted(seed.site for seed in seeds)
    if not sites or sites != sorted(set(cohort)):
        raise CryptoError("The seeds are not one from each of the clients named with the sum.")


def _check_claims_agree(seeds: Sequence[SealedSeed]) -> None:
    first = seeds[0]
    for seed in seeds:
        if seed.claims != first.claims:
            same_sum = seed.claims._replace(told=b"") == first.claims._replace(told=b"")
            what = _TOLD if same_sum else "plans or sums"
            raise CryptoError(f"{first.site} and {seed.site} were given different {what}.")


def _check_signature(signer: Member | None, seed: SealedSeed, binding: bytes) -> None:
    if not (signer and is_signed(signer, binding + seed.sealed, seed.signature)):
        raise CryptoError(
            f"{seed.site[:64]!r} did not sign this seed for this key holder, call, round and sum."
        )
