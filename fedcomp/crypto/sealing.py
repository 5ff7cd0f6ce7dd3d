"""Signed and sealed messages from a key holder, which the server relays but cannot alter.

Signatures are Ed25519. A sealed message is encrypted once with AES-256-GCM, and that key goes to
each recipient by HPKE (RFC 9180: X25519, HKDF-SHA256, AES-256-GCM). In a run, the recipients have
hybrid keys that were made for it.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from typing import NoReturn

import attrs
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcomp.core.errors import CryptoError
from fedcomp.core.structural import Structural, digest_of
from fedcomp.crypto import hybrid

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_DOMAIN = "fedcomp sealing 1"
_NONCE = bytes(12)  # Each box has a key of its own.
_SIGNATURE_BYTES = 64


@attrs.frozen
class Member:
    """A party's name and raw public keys."""

    name: str
    verify_key: bytes
    seal_key: bytes


class Identity:
    """A party's private keys: fresh ones, unless they are given."""

    def __init__(
        self,
        name: str,
        signing_key: Ed25519PrivateKey | None = None,
        unsealing_key: X25519PrivateKey | None = None,
    ) -> None:
        self.signing_key = signing_key or Ed25519PrivateKey.generate()
        self.unsealing_key = unsealing_key or X25519PrivateKey.generate()
        self._run_key: hpke.MLKEM768X25519PrivateKey | None = None
        self.member = Member(
            name,
            self.signing_key.public_key().public_bytes_raw(),
            self.unsealing_key.public_key().public_bytes_raw(),
        )

    def named(self, name: str) -> Identity:
        """The same keys under another name, for simulated clients that share them."""
        other = object.__new__(Identity)
        vars(other).update(vars(self), member=attrs.evolve(self.member, name=name))
        return other

    def for_one_run(self) -> Identity:
        """It signs as this one does, and unseals only with a fresh key that is never stored."""
        other = self.named(self.member.name)
        other._run_key, public = hybrid.generate()
        other.member = attrs.evolve(self.member, seal_key=public)
        return other

    def unwrap(self, wrapped: bytes, info: bytes) -> bytes:
        if self._run_key:
            return hybrid.SUITE.decrypt(wrapped, self._run_key, info)
        return _SUITE.decrypt(wrapped, self.unsealing_key, info)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Private keys cannot be copied or pickled.")


@attrs.frozen(eq=False, slots=False)
class Roster(Structural):
    """Whom a party trusts. A key that only one key holder keeps is kept by the first."""

    keyholders: tuple[Member, ...]
    clients: tuple[Member, ...]

    @functools.cached_property
    def clients_by_name(self) -> dict[str, Member]:
        return {member.name: member for member in self.clients}


def _statement(roster: Roster, context: object, recipient: str | None, *parts: bytes) -> bytes:
    """`context` says what a message is for; a recipient of None is the whole roster."""
    return digest_of((_DOMAIN, roster, context, recipient, *parts))


def sign(identity: Identity, roster: Roster, context: object, message: bytes) -> bytes:
    return identity.signing_key.sign(_statement(roster, context, None, message))


def verify(
    signer: Member, roster: Roster, context: object, message: bytes, signature: bytes
) -> None:
    _verify(signer, _statement(roster, context, None, message), signature)


def is_signed(signer: Member, statement: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(signer.verify_key).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


def _verify(signer: Member, statement: bytes, signature: bytes) -> None:
    if not is_signed(signer, statement, signature):
        raise CryptoError(
            f"A message is not signed by {signer.name} for this recipient, roster and these "
            "parameters. It was changed on the way, or the parties' rosters differ."
        )


def _wrap(key: bytes, recipient: Member, info: bytes) -> bytes:
    if len(recipient.seal_key) == hybrid.PUBLIC_BYTES:
        return hybrid.SUITE.encrypt(key, hybrid.public_key(recipient.seal_key), info)
    return _SUITE.encrypt(key, X25519PublicKey.from_public_bytes(recipient.seal_key), info)


def seal(
    identity: Identity, roster: Roster, context: object, message: bytes, recipients: Iterable[str]
) -> tuple[bytes, dict[str, bytes]]:
    """Returns one box, and for each recipient the signed grant that opens it."""
    key = AESGCM.generate_key(256)
    box = AESGCM(key).encrypt(_NONCE, message, None)
    box_digest, grants = hashlib.sha256(box).digest(), {}
    for name in recipients:
        if name not in roster.clients_by_name:
            raise CryptoError(f"Nothing can be sealed to {name!r}, who is not on the roster.")
        wrapped = _wrap(key, roster.clients_by_name[name], _statement(roster, context, name))
        statement = _statement(roster, context, name, box_digest, wrapped)
        grants[name] = identity.signing_key.sign(statement) + wrapped
    return box, grants


def unseal(
    identity: Identity, sender: Member, roster: Roster, context: object, box: bytes, grant: bytes
) -> tuple[bytes, bytes]:
    """Returns the message, and a digest that recipients share only if they got the same one.

    AES-GCM lets a sender make one box that opens differently under two keys, so the digest covers
    the key. That also keeps anyone else from testing guesses of the message against it.
    """
    name, signature, wrapped = (
        identity.member.name,
        grant[:_SIGNATURE_BYTES],
        grant[_SIGNATURE_BYTES:],
    )
    box_digest = hashlib.sha256(box).digest()
    _verify(sender, _statement(roster, context, name, box_digest, wrapped), signature)
    try:
        key = identity.unwrap(wrapped, _statement(roster, context, name))
        return AESGCM(key).decrypt(_NONCE, box, None), digest_of((_DOMAIN, box_digest, key))
    except InvalidTag:
        raise CryptoError(f"A message was sealed to another key than {name}'s.") from None
