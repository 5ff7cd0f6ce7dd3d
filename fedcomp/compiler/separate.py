"""Moves each separable map from a circuit to the protocol of inner products."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from fedcomp.compiler.chains import AssignedChain, chains_of
from fedcomp.compiler.policy import Encryption
from fedcomp.core.errors import CompileError, MissingExtraError
from fedcomp.crypto.encoding.grid import is_power_of_two
from fedcomp.language.flow import MAP, Flow, Step, Var, make_step
from fedcomp.local.builtins import BoundsCheck, tensor_program_of
from fedcomp.local.tensor import Builder, TensorProgram
from fedcomp.protocols.registry import DEFAULT_FOR_MAPS, SEPARABLE, protocol_named


def separate_maps(flow: Flow, policy: Encryption) -> Flow:
    replaced: dict[Step | None, Step] = {}
    for chain in chains_of(flow):
        if chain.protocol.name == DEFAULT_FOR_MAPS and not why_a_circuit(flow, chain, policy):
            moved = _separated(chain, flow.producers(), policy)
            replaced.update(zip(_steps_of(chain), _steps_of(moved), strict=True))
    return flow.with_steps(replaced.get(step, step) for step in flow.steps) if replaced else flow


def why_a_circuit(flow: Flow, chain: AssignedChain, policy: Encryption) -> str | None:
    """Why a map cannot run as inner products, as a clause. None if it can."""
    try:
        _ = _separated(chain, flow.producers(), policy).spec
    except CompileError as error:
        return f"{error.message} (line {error.at.line})" if error.at else error.message
    return None


def _steps_of(chain: AssignedChain) -> list[Step]:
    return [step for step in (chain.encrypt, chain.each, chain.sum, chain.decrypt) if step]


def _separated(
    chain: AssignedChain, origin: Mapping[Var, Step], policy: Encryption
) -> AssignedChain:
    """The same steps under the other protocol. Its `spec` raises if that cannot run them."""
    if policy.maps == "all" or not policy.separate_maps:
        setting = 'maps="all"' if policy.maps == "all" else "separate_maps=False"
        raise CompileError(f"the policy has {setting}")
    if chain.each is None or chain.sum is None:
        raise CompileError("each client gets a result of its own, and not a sum")
    if chain.after or chain.goes_to_clients:
        raise CompileError("hide_sums keeps its sum from the server")
    try:
        protocol = protocol_named(SEPARABLE)
    except MissingExtraError:
        raise CompileError("seal-python is not installed") from None

    def again(step: Step, first: Var, **params: object) -> Step:
        return make_step(step.op, [first, *step.inputs[1:]], step.at, **{**step.params, **params})

    encrypt = again(chain.encrypt, chain.encrypt.inputs[0], scheme=SEPARABLE)
    each = again(chain.each, encrypt.outputs[0], program=_with_bounds(chain, chain.each, origin))
    total = again(chain.sum, each.outputs[0])
    decrypt = attrs.evolve(again(chain.decrypt, total.outputs[0]), outputs=chain.decrypt.outputs)
    return AssignedChain(encrypt, each, total, None, decrypt, protocol)


def _with_bounds(chain: AssignedChain, each: Step, origin: Mapping[Var, Step]) -> TensorProgram:
    """Applies a float's bounds again where their step is no power of two, which changes nothing.

    It tells the search that the value is exactly on that grid. A range says only that it is close.
    """
    program, builder = tensor_program_of(each.program), Builder()
    inputs = [builder.input(spec) for spec in program.input_types]
    for index, operand in enumerate(chain.client_operands):
        step = origin.get(chain.encrypt.inputs[index])
        if not (step and step.op == MAP and isinstance(step.program, BoundsCheck)):
            continue
        bounds = step.program.bounds
        is_binary = bounds.step is None or is_power_of_two(bounds.step).all()
        if operand.type.dtype.kind == "f" and not is_binary:
            inputs[index] = builder.add("bounded", [inputs[index]], bounds=bounds, at=each.at)
    return builder.finish(program.name, builder.inline(program, inputs))
