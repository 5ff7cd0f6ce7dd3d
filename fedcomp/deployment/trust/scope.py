"""Ties a sum's keys to one call.

Whoever can have a crafted ciphertext opened can learn the secret key. If that key served other
calls too, one opening would give away all their uploads, past and future.
"""

from __future__ import annotations

import functools

import attrs

from fedcomp.core.structural import digest_of
from fedcomp.crypto.sealing import Roster
from fedcomp.plans.plan import Plan
from fedcomp.protocols.interface import protocols_of


@attrs.frozen(eq=False, slots=False)
class _RosterOfCall(Roster):
    """Adds the call's id to the roster. Keys are cached by roster, so each call gets fresh ones."""

    call: str
    whole: Roster

    @functools.cached_property
    def digest(self) -> bytes:
        return digest_of(("roster of a call", self.whole, self.call))


def key_scope(roster: Roster, call: str, plan: Plan, *, reuse_keys: bool) -> Roster:
    """A circuit's keys take seconds to make and megabytes to send, so its plan's keys last."""
    if reuse_keys or any(protocol.runs_maps for protocol in protocols_of(plan)):
        return roster
    return _RosterOfCall(roster.keyholders, roster.clients, call, roster)
