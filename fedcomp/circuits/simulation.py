"""Quick trials of a circuit, with no keys."""

from __future__ import annotations

from typing import Any

from fedcomp.circuits.blueprint import Blueprint, Given, compile_under
from fedcomp.compiler.policy import Encryption
from fedcomp.core.errors import CohortError
from fedcomp.core.values import Leaf
from fedcomp.crypto import tfhe
from fedcomp.executors.arguments import to_payloads
from fedcomp.executors.protocol import Bundle, ClientList, Payload


def simulate_unencrypted(computation: Any, policy: Encryption, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `computation` through Concrete's simulation of its circuit. NOTHING IS ENCRYPTED."""
    compiled = compile_under(policy, computation)
    payloads, count = to_payloads(compiled, compiled.pack(args, kwargs))
    if not count:
        raise CohortError("A simulation needs a list with a value for each client.")
    blueprint = Blueprint(compiled, max(count, policy.min_clients))
    blueprint.check_cohort(count)

    def known_to(client: int) -> Given:
        return [leaf for each in payloads.values() for leaf in _leaves(each, client)].__getitem__

    inputs = [blueprint.client_inputs(known_to(client)) for client in range(count)]
    with tfhe.Worker() as worker:
        operands = blueprint.server_inputs(known_to(0))
        opened = tfhe.simulate(worker, blueprint.circuit, inputs, *operands)
    if blueprint.circuit.is_summed:
        return blueprint.result(opened, count, known_to(0))
    width = len(opened) // count
    return [
        blueprint.result(opened[client * width : (client + 1) * width], 1, known_to(client))
        for client in range(count)
    ]


def _leaves(payload: Payload, client: int) -> list[Leaf]:
    if isinstance(payload, Bundle):
        return payload.leaves
    if not isinstance(payload, ClientList):
        raise CohortError("A simulation needs the clients' values themselves, not SiteData.")
    return list(payload.rows[client] or ())
