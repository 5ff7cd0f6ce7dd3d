"""How a run begins: every site signs what it will run and a fresh key, and gets the tags' secret.

Each site sends a Hello. Each key holder seals a fresh secret to the Hellos' keys, and signs it with
all the Hellos. A site that finds its own fresh nonce there knows that the secret is fresh too.
"""

from __future__ import annotations

import functools
import secrets
import struct
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from fedcomp.core.errors import CryptoError, PrivacyError
from fedcomp.core.structural import digest_of
from fedcomp.crypto import hybrid, sealing
from fedcomp.crypto.sealing import Identity, Roster
from fedcomp.deployment.runs.repeats import OPEN_RUNS

_DOMAIN = "fedcomp run 1"
_SECRET_BYTES = 32
_HELLO = struct.Struct(f"<32s32s32s?32s{hybrid.PUBLIC_BYTES}s64s")  # The site's name follows.


class Terms(NamedTuple):
    """What a site would run."""

    program: bytes  # The digest of the study's meaning, as it was approved.
    request: bytes  # The digest of the server's request, with its labels and its choice of parts.
    commitment: bytes  # To the site's data, with a salt that only the site knows.
    requires_approval: bool


class Hello(NamedTuple):
    terms: Terms
    nonce: bytes
    key: bytes  # Made for this run. Everything for the site is sealed to it.
    signature: bytes
    site: str

    @classmethod
    def of(cls, site: Identity, roster: Roster, run: str, terms: Terms) -> Hello:
        """`site` is the identity for this run."""
        hello = cls(terms, secrets.token_bytes(32), site.member.seal_key, b"", site.member.name)
        return hello._replace(signature=site.signing_key.sign(hello._statement(roster, run)))

    @classmethod
    def parse(cls, message: bytes) -> Hello:
        if len(message) < _HELLO.size:
            raise CryptoError("A site's word on a run is cut short.")
        *terms, nonce, key, signature = _HELLO.unpack_from(message)
        site = message[_HELLO.size :].decode(errors="replace")
        return cls(Terms(*terms), nonce, key, signature, site)

    def to_bytes(self) -> bytes:
        return _HELLO.pack(*self.terms, self.nonce, self.key, self.signature) + self.site.encode()

    def is_valid(self, roster: Roster, run: str) -> bool:
        signer = roster.clients_by_name.get(self.site)
        return bool(
            signer and sealing.is_signed(signer, self._statement(roster, run), self.signature)
        )

    def _statement(self, roster: Roster, run: str) -> bytes:
        return digest_of((_DOMAIN, roster, run, self._replace(signature=b"")))


@functools.lru_cache(OPEN_RUNS)  # A key holder is given the Hellos again with each sum.
def roster_of_run(roster: Roster, run: str, hellos: tuple[Hello, ...]) -> Roster:
    """The key holders, and the Hellos' sites with their keys for the run in place of lasting ones.

    Every key and seed of a call is signed for its roster. So a key holder that is given other keys
    than the sites' own, or none, cannot open their sum at all.
    """
    for hello in hellos:
        if not hello.is_valid(roster, run):
            raise CryptoError(f"{hello.site[:64]!r} is named in a run, but did not sign for it.")
    sites = (attrs.evolve(roster.clients_by_name[each.site], seal_key=each.key) for each in hellos)
    return Roster(roster.keyholders, tuple(sites))


def _purpose(run: str, hellos: Sequence[bytes]) -> tuple[object, ...]:
    return (_DOMAIN, run, tuple(hellos))


def deal_secret(
    keyholder: Identity, roster: Roster, run: str, hellos: Sequence[bytes]
) -> tuple[bytes, dict[str, bytes]]:
    """At a key holder: a box with a fresh secret, and a grant for each site of the run's roster."""
    secret = secrets.token_bytes(_SECRET_BYTES)
    return sealing.seal(keyholder, roster, _purpose(run, hellos), secret, roster.clients_by_name)


def check_hellos(mine: Hello, hellos: Sequence[Hello], sites: Sequence[str]) -> None:
    """At a site: raises unless exactly the study's sites would run just what this one would."""
    if [hello.site for hello in hellos] != sorted(sites):
        raise PrivacyError(f"The run does not have exactly the study's sites: {', '.join(sites)}.")
    if mine not in hellos:
        raise CryptoError("The server did not pass on this site's own word on the run.")
    for hello in hellos:
        _check_same_program(mine.terms, hello)
        if mine.terms.requires_approval:
            _check_requires_approval(hello)


def _check_same_program(mine: Terms, hello: Hello) -> None:
    if (hello.terms.program, hello.terms.request) != (mine.program, mine.request):
        raise CryptoError(f"{hello.site} signed for another study than this site, in this run.")


def _check_requires_approval(hello: Hello) -> None:
    if not hello.terms.requires_approval:
        raise PrivacyError(
            f"{hello.site} does not set require_approval. The server could sum its data in some "
            "other call, and subtract that from the study's results."
        )


def receive_secret(
    site: Identity, roster: Roster, run: str, hellos: Sequence[bytes], sealed: Sequence[bytes]
) -> bytes:
    """At a site: the run's secret, from each key holder's box and grant.

    Sites share it only if they were given the same Hellos, and the same part by every key holder.
    """
    if len(sealed) != 2 * len(roster.keyholders):
        raise CryptoError("The server did not pass on one secret from each key holder.")
    purpose = _purpose(run, hellos)
    opened = tuple(
        sealing.unseal(site, keyholder, roster, purpose, box, grant)
        for keyholder, box, grant in zip(roster.keyholders, sealed[::2], sealed[1::2], strict=True)
    )
    return digest_of((purpose, opened))
