"""What a command's code can see and do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from fedcomp.core.errors import CohortError, CryptoError, PrivacyError
from fedcomp.core.structural import digest_of
from fedcomp.crypto import sealing
from fedcomp.plans.command import Effect
from fedcomp.plans.party import Party
from fedcomp.plans.payloads import Payload
from fedcomp.plans.plan import Action, Plan
from fedcomp.plans.roles import Role

_T = TypeVar("_T")


@attrs.frozen(eq=False)
class CallInfo:
    """`invited` is the number of clients asked, which fixes the encryption's parameters.

    Only the clients get the `salt`. It keeps a key holder from guessing at what they were told.
    """

    id: str
    plan: Plan
    invited: int
    salt: bytes = attrs.field(default=b"", repr=False)
    _cache: dict[Hashable, Any] = attrs.field(factory=dict, init=False, repr=False)

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """For public work that each simulated client of a call would otherwise repeat."""
        if key not in self._cache:
            self._cache[key] = make()
        found: _T = self._cache[key]
        return found

    def digest_of(self, parts: tuple[Hashable, ...]) -> bytes:
        """Of text, bytes and rounds' numbers, which simulated clients mostly share."""
        return self.cached(("digest", parts), lambda: digest_of(parts))

    def result_name(self, slot: int) -> str:
        return f"{self.id}/{slot}"


@attrs.define(eq=False)
class Frame:
    """One party at work on one action.

    `cohort` names the senders of the upload being folded, and otherwise the clients of the call.
    A client is not told them. `received` is the message that began the phase. `notes` last for
    the call, and no plan can name them.
    """

    party: Party
    call: CallInfo
    round: int
    action: Action
    cohort: Sequence[str] = ()
    received: Mapping[str, Payload] = attrs.field(factory=dict)
    results: dict[int, Payload] = attrs.field(factory=dict)
    notes: dict[str, Any] = attrs.field(factory=dict)

    @property
    def invited(self) -> int:
        return self.call.invited

    @property
    def keyholders(self) -> int:
        return len(self.party.roster.keyholders)

    @property
    def told(self) -> bytes:
        """At a client, the digest of all that it has been told in this call."""
        return bytes(self.notes.get("told", b""))

    def was_told(self, digest: bytes) -> None:
        call = self.call
        before = self.told or call.cached(
            "told", lambda: digest_of((call.salt, call.id, call.plan))
        )
        self.notes["told"] = call.digest_of((before, self.round, digest))

    def sign(self, purpose: Any, message: bytes) -> bytes:
        """A key holder's signature, good for this roster and `purpose` alone."""
        return sealing.sign(self.party.identity, self.party.roster, purpose, message)

    def verify(self, purpose: Any, message: bytes, signature: bytes) -> None:
        """Raises CryptoError unless the first key holder signed `message` for this `purpose`."""
        roster = self.party.roster
        sealing.verify(roster.keyholders[0], roster, purpose, message, signature)

    def check_contributors(self, count: int) -> None:
        """Raises unless an aggregate of `count` clients may be opened here."""
        if Effect.OPENS not in self.action.command.effects:
            raise PrivacyError(f"{self.action.command.name} does not declare OPENS.")
        if self.party.role is Role.KEYHOLDER:
            known = self.party.roster.clients_by_name.keys() & set(self.cohort)
            if not count == len(self.cohort) == len(known):
                raise CryptoError("An aggregate does not hold exactly the clients named with it.")
        if count < (least := self.action.keyword("min_clients")):
            raise CohortError(
                f"The aggregate holds {count} clients' values, and min_clients is {least}, so it "
                "stays closed."
            )
