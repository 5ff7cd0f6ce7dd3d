"""The digest of what the server has told a client in one call.

Clients sign it with each masked upload, and key holders release masks only if all agree. So a
server cannot turn a sum into one client's value by giving the others inputs that zero theirs.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from fedcomp.core.structural import digest_of
from fedcomp.core.types import FederatedType, Type
from fedcomp.plans import basic
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Kind
from fedcomp.plans.payloads import Bundle, Opaque, SiteData, input_id
from fedcomp.plans.plan import Plan, slots
from fedcomp.plans.roles import Phase

# By id. Simulated clients get the very same arrays and keys, which are then hashed once a call.
_KnownDigests = dict[int, tuple["weakref.ref[Any]", bytes]]


def note_what_was_told(frame: Frame) -> None:
    """Adds a round's message to a client's digest, less what is meant for that client alone."""
    call, store = frame.call, frame.party.store
    if not (frame.party.masks_every_sum or any(spec.is_always_masked for spec in call.plan.specs)):
        return
    known: _KnownDigests = call.cached("digests", dict)
    for_me_alone = call.cached(frame.round, lambda: _for_one_client(call.plan, frame.round))
    inputs = call.cached("inputs of each client", lambda: _inputs_of_each_client(call.plan))
    items = []
    for name, value in sorted(frame.received.items()):
        if isinstance(value, SiteData):
            items.append((name, call.digest_of((value.name, value.view, store.origin(value.name)))))
        elif name not in (inputs if isinstance(value, Bundle) else for_me_alone):
            items.append((name, _digest(value, known)))
    frame.was_told(call.digest_of(tuple(items)))
    if frame.party.code:  # A plan has only its functions' names, and each site its own copy.
        frame.was_told(frame.party.code)


def _digest(value: Any, known: _KnownDigests) -> bytes:
    if isinstance(value, (Bundle, list)):
        parts = value.leaves if isinstance(value, Bundle) else value
        return digest_of(tuple(_digest(part, known) for part in parts))
    if not isinstance(value, (np.ndarray, Opaque)):
        return digest_of(value)
    if id(value) not in known or known[id(value)][0]() is not value:
        known[id(value)] = weakref.ref(value), digest_of(value)
    return known[id(value)][1]


def _for_one_client(plan: Plan, number: int) -> frozenset[str]:
    taken = (kind for command in plan.commands for kind in command.takes)
    kinds = {kind.name for kind in taken if isinstance(kind, Kind) and kind.for_one_client}
    # A client that asked the server for values in the clear gets its own answer in the next round.
    has_asked = any(
        ("intrinsic", "federated_select") in action.kwargs and isinstance(action.target, Type)
        for earlier, _, action in plan.actions()
        if earlier == number - 1
    )
    return frozenset(
        action.results[0]
        for action in plan.rounds[number].phases[Phase.CLIENTS]
        if action.command == basic.receive
        if (has_asked if isinstance(action.target, Type) else action.target in kinds)
    )


def _inputs_of_each_client(plan: Plan) -> frozenset[str]:
    """A simulation on Dask hands these over in the request, as Bundles. A site refuses that."""
    return frozenset(
        input_id(index)
        for index, slot in enumerate(slots(plan.parameter))
        if isinstance(slot, FederatedType) and not slot.all_equal
    )
