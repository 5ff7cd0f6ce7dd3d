"""The roster of a cluster's simulated clients, and the part of it that a worker gets."""

from __future__ import annotations

from collections.abc import Iterable

import attrs
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcomp.crypto.sealing import Identity, Member, Roster
from fedcomp.executors.protocol import KEYHOLDER_NAME


@attrs.frozen(eq=False, repr=False)
class ClientKeys:
    """All clients share one key to unseal with: any worker may run any of them."""

    keyholder: Member
    roster_digest: bytes
    unsealing_key: bytes

    def roster(self) -> Roster:
        """Clients only check signatures over the roster's digest, so its list stays behind."""
        roster = Roster((self.keyholder,), ())
        vars(roster)["digest"] = self.roster_digest
        return roster

    def identity(self, name: str) -> Identity:
        return Identity(name, None, X25519PrivateKey.from_private_bytes(self.unsealing_key))


@attrs.frozen(eq=False, repr=False)
class Enrolment:
    roster: Roster
    keyholder: Identity
    for_workers: ClientKeys

    @classmethod
    def of(cls, names: Iterable[str]) -> Enrolment:
        keyholder, shared = Identity(KEYHOLDER_NAME), Identity("")
        public = (shared.member.verify_key, shared.member.seal_key)
        roster = Roster((keyholder.member,), tuple(Member(name, *public) for name in names))
        secret = shared.unsealing_key.private_bytes_raw()
        return cls(roster, keyholder, ClientKeys(keyholder.member, roster.digest, secret))
