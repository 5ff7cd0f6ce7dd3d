"""The entries of plans, and of the encrypted aggregates that their actions work with."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.types import Type
from fedcomp.local.program import Program
from fedcomp.local.tensor import TensorProgram
from fedcomp.plans.command import Spec
from fedcomp.plans.plan import Action, Placeholder, Plan, Ref, Round
from fedcomp.protocols.interface import EncryptedProtocol
from fedcomp.protocols.registry import command_named, protocol_named
from fedcomp.wire.schema import plans_pb2 as pb
from fedcomp.wire.table import Reader, Writer, checked_text, reads, shown_text, writes

_TARGET = (type(None), Program, Type, Spec, str)
_PART = (type(None), int, float, str, np.dtype, Range, Type, TensorProgram)


class _Parts(tuple[Any, ...]):
    """A tuple within an encoded Spec. Unlike a parameter's, it can hold types and programs."""


@writes(Plan)
def _write_plan(writer: Writer, plan: Plan) -> pb.Plan:
    parameter, result = writer.put(plan.parameter), writer.put(plan.result)
    message = pb.Plan(parameter=parameter, result=result, min_clients=plan.min_clients)
    for each in plan.rounds:
        phases = message.rounds.add().phases
        for actions in each.phases:
            phases.add(actions=[_write_action(writer, action) for action in actions])
    return message


@reads(pb.Plan)
def _read_plan(reader: Reader, message: pb.Plan) -> Plan:
    reader.budget.count(len(message.rounds))
    for phase in (phase for each in message.rounds for phase in each.phases):
        reader.budget.count(1 + len(phase.actions))
    rounds = tuple(
        Round(tuple(tuple(_read_action(reader, a) for a in phase.actions) for phase in each.phases))
        for each in message.rounds
    )
    parameter, result = reader.optional(message.parameter, Type), reader.get(message.result, Type)
    return Plan(parameter, result, rounds, message.min_clients)


def _write_action(writer: Writer, action: Action) -> pb.Action:
    return pb.Action(
        command=action.command.name,
        target=writer.put(action.target),
        args=[_write_operand(writer, operand) for operand in action.args],
        kwargs=[
            pb.Action.Keyword(name=name, value=_write_operand(writer, operand))
            for name, operand in action.kwargs
        ],
        results=action.results,
        at=writer.put(action.at),
    )


def _read_action(reader: Reader, message: pb.Action) -> Action:
    args = tuple(_read_operand(reader, operand) for operand in message.args)
    if any(isinstance(operand, (str, int)) for operand in args):
        raise FormatError("An argument is a tensor, a reference or a placeholder.")
    target = reader.any_of(message.target, _TARGET)
    return Action(
        command_named(message.command, target),
        target,
        args,
        tuple((checked_text(k.name), _read_operand(reader, k.value)) for k in message.kwargs),
        tuple(map(checked_text, message.results)),
        reader.optional(message.at, Location),
    )


def _write_operand(writer: Writer, operand: Any) -> pb.Operand:
    match operand:
        case Ref(name):
            return pb.Operand(ref=name)
        case Placeholder(index):
            return pb.Operand(placeholder=index)
        case str():
            return pb.Operand(text=operand)
        case int():
            return pb.Operand(integer=operand)
    return pb.Operand(tensor=writer.put(operand))


def _read_operand(reader: Reader, message: pb.Operand) -> Any:
    match message.WhichOneof("value"):
        case "ref":
            return Ref(checked_text(message.ref))
        case "placeholder":
            return Placeholder(message.placeholder)
        case "text":
            return checked_text(message.text)
        case "integer":
            return message.integer
    return reader.get(message.tensor, np.ndarray)


@writes(Spec)
def _write_spec(writer: Writer, spec: Spec) -> pb.Spec:
    assert isinstance(spec.protocol, EncryptedProtocol)
    parts = _Parts(spec.protocol.encode_spec(spec))
    return pb.Spec(protocol=spec.protocol.name, parts=writer.put(parts))


@reads(pb.Spec)
def _read_spec(reader: Reader, message: pb.Spec) -> Spec:
    spec: Spec = protocol_named(message.protocol).decode_spec(reader.get(message.parts, _Parts))
    return spec


@writes(_Parts)
def _write_parts(writer: Writer, parts: _Parts) -> pb.Parts:
    items = (_Parts(item) if isinstance(item, tuple) else _as_shown(item) for item in parts)
    return pb.Parts(items=writer.put_all(items))


@reads(pb.Parts)
def _read_parts(reader: Reader, message: pb.Parts) -> _Parts:
    return _Parts(map(_as_shown, reader.get_all(message.items, (*_PART, _Parts))))


def _as_shown(item: Any) -> Any:
    """A spec's text includes users' labels, which end up in logs."""
    return shown_text(item) if isinstance(item, str) else item
