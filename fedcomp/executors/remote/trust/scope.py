"""Ties a sum's keys to one call.

Whoever can have a crafted ciphertext opened can learn the secret key. If that key served other
calls too, one opening would give away all their uploads, past and future.
"""

from __future__ import annotations

import attrs

from fedcomp.compiler.chains import MapSpec
from fedcomp.compiler.plan import Plan
from fedcomp.crypto.sealing import Roster


@attrs.frozen(eq=False, slots=False)
class _RosterOfCall(Roster):
    """Keys are cached by roster and signed for one, so under this they are new and the call's."""

    call: str


def has_circuit(plan: Plan) -> bool:
    return any(isinstance(action.target, MapSpec) for _, _, action in plan.actions())


def key_scope(roster: Roster, call: str, plan: Plan, *, reuse_keys: bool) -> Roster:
    """A circuit's keys take seconds to make and megabytes to send, so its plan's keys last."""
    if reuse_keys or has_circuit(plan):
        return roster
    return _RosterOfCall(roster.keyholders, roster.clients, call)
