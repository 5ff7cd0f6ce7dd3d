"""Finds a flow's encrypted aggregates, and the protocol that runs each."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from fedcomp.core.errors import CompileError, located
from fedcomp.core.types import EncryptedType
from fedcomp.language.flow import Flow, Step, Var
from fedcomp.protocols.chain import Chain, with_role
from fedcomp.protocols.interface import EncryptedProtocol
from fedcomp.protocols.registry import SELECT, protocol_named

_MAP, _SUM = "homomorphic_map", "homomorphic_sum"


@attrs.frozen(eq=False, slots=False)
class AssignedChain(Chain):
    protocol: EncryptedProtocol

    @functools.cached_property
    def spec(self) -> Any:
        return self.protocol.spec_of(self)


def chains_of(flow: Flow) -> list[AssignedChain]:
    origin, chains, keys = flow.producers(), [], set()
    if any(isinstance(var.member, EncryptedType) for var in (*flow.parameters, *flow.results)):
        raise CompileError("A ciphertext cannot be a computation's argument or result.")
    for decrypt in (step for step in flow.steps if step.op == "decrypt"):
        steps = [origin[decrypt.inputs[0]]]
        while steps[0].op != "encrypt":
            steps.insert(0, origin[steps[0].inputs[0]])
        with located(decrypt.at):
            chain = _assign(steps[0], steps[1:], decrypt)
        if chain.key in keys:
            raise CompileError(
                f"Each aggregate is opened once, but {chain.key} is twice.", decrypt.at
            )
        keys.add(chain.key)
        _check_operands(chain, origin)
        chains.append(chain)
    return chains


def selection_of(step: Step) -> Any:
    """The spec of a `federated_select` under encryption."""
    protocol: Any = protocol_named(SELECT)
    return protocol.spec_of(step.program)


def _assign(encrypt: Step, middle: list[Step], decrypt: Step) -> AssignedChain:
    protocol, ops = protocol_named(encrypt.params["scheme"]), [step.op for step in middle]
    to_clients = decrypt.outputs[0].at_clients
    if to_clients and not protocol.opens_to_clients:
        raise CompileError(
            f"{protocol.title} cannot open a sum to the clients alone, as hide_sums asks."
        )
    if not protocol.hides_servers_values:
        if ops == [_SUM]:
            return AssignedChain(encrypt, None, middle[0], None, decrypt, protocol)
    elif ops == [_MAP, _SUM] or (
        protocol.runs_maps and (ops == [_MAP, _SUM, _MAP] or (ops == [_MAP] and to_clients))
    ):
        each, total, after = [*middle, None, None][:3]
        return AssignedChain(encrypt, each, total, after, decrypt, protocol)
    raise CompileError(f"No party can run these steps under {protocol.name}.")


def _check_operands(chain: Chain, origin: dict[Var, Step]) -> None:
    """A role is a claim about where a value comes from, and a false one gives a wrong number."""
    at_clients, at_server = (with_role(step, "public") for step in (chain.encrypt, chain.each))
    sources = [origin[var].inputs if var in origin else () for var in at_clients]
    are_sizes = all(
        var in origin and origin[var].op == "cohort_size"
        for var in with_role(chain.after, "cohort")
    )
    if sources != [(var,) for var in at_server] or not are_sizes:
        raise CompileError(f"The operands under {chain.key} do not have their roles.", chain.at)
