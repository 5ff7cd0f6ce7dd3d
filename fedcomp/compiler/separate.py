"""Moves each separable map from a circuit to the protocol of inner products."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from fedcomp.compiler.policy import Encryption
from fedcomp.core.errors import CompileError, MissingExtraError
from fedcomp.crypto.encoding.grid import is_power_of_two
from fedcomp.crypto.separable import Zeros
from fedcomp.language.flow import MAP, Step, Var, make_step
from fedcomp.local.builtins import BoundsCheck, tensor_program_of
from fedcomp.local.tensor import Builder, TensorProgram, value_ranges
from fedcomp.protocols.chain import Chain, operands_of
from fedcomp.protocols.registry import SEPARABLE, protocol_named


def steps_for(circuit: Chain, origin: Mapping[Var, Step], policy: Encryption) -> list[Step]:
    """Those of inner products if they can run the chain, and else its own."""
    try:
        return _separated(circuit, origin, policy).steps
    except CompileError:
        return circuit.steps


def why_a_circuit(circuit: Chain, origin: Mapping[Var, Step], policy: Encryption) -> str:
    """As a clause."""
    try:
        _separated(circuit, origin, policy)
    except CompileError as error:
        return f"{error.message} (line {error.at.line})" if error.at else error.message
    return "it was compiled to one"


def _separated(chain: Chain, origin: Mapping[Var, Step], policy: Encryption) -> Chain:
    """The same steps under the other protocol. Raises CompileError if that cannot run them."""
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
    separated = Chain(encrypt, each, total, None, decrypt)
    protocol.spec_of(separated)
    return separated


def _with_bounds(chain: Chain, each: Step, origin: Mapping[Var, Step]) -> TensorProgram:
    """Applies a float's bounds again, which changes nothing, where they say more than its range.

    They tell the search that the value is exactly on a grid of steps such as 0.1, and is not -0.
    """
    program, builder = tensor_program_of(each.program), Builder()
    inputs = [builder.input(spec) for spec in program.input_types]
    ranges = [x.range for x in (*chain.client_operands, *operands_of(each, each.inputs[1:]))]
    signed = Zeros(program, value_ranges(program, ranges, finite=True)).whose_sign_matters
    for index, operand in enumerate(chain.client_operands):
        step = origin.get(chain.encrypt.inputs[index])
        if not (step and step.op == MAP and isinstance(step.program, BoundsCheck)):
            continue
        bounds = step.program.bounds
        if operand.type.dtype.kind != "f" or bounds.step is None:
            continue
        if index in signed or not is_power_of_two(bounds.step).all():
            inputs[index] = builder.add("bounded", [inputs[index]], bounds=bounds, at=each.at)
    return builder.finish(program.name, builder.inline(program, inputs))
