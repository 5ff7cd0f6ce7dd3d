"""The entries of plans, and of the sums and circuits that their actions work with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcomp.compiler.chains import MapSpec, SumSpec
from fedcomp.compiler.plan import Action, Placeholder, Plan, Ref, Round
from fedcomp.core.errors import FormatError
from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType, Type
from fedcomp.crypto import bfv, tfhe
from fedcomp.local.program import Program
from fedcomp.local.tensor import TensorProgram
from fedcomp.wire.schema import plans_pb2 as pb
from fedcomp.wire.table import Reader, Writer, checked_text, reads, shown_text, writes
from fedcomp.wire.type_entries import read_dtype, write_dtype

_TARGET = (type(None), Program, Type, SumSpec, MapSpec, str)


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
        command=action.command,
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
    return Action(
        checked_text(message.command),
        reader.any_of(message.target, _TARGET),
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


@writes(SumSpec)
def _write_sum(writer: Writer, spec: SumSpec) -> pb.SumSpec:
    return pb.SumSpec(
        fields=[
            pb.SumSpec.Field(
                type=writer.put(field.type),
                range=writer.put(field.range),
                result_dtype=write_dtype(field.result_dtype),
                label=shown_text(field.label),
            )
            for field in spec.fields
        ]
    )


@reads(pb.SumSpec)
def _read_sum(reader: Reader, message: pb.SumSpec) -> SumSpec:
    return SumSpec(
        tuple(
            bfv.Field(
                reader.get(field.type, TensorType),
                reader.get(field.range, Range),
                read_dtype(field.result_dtype),
                shown_text(field.label),
            )
            for field in message.fields
        )
    )


@writes(MapSpec)
def _write_map(writer: Writer, spec: MapSpec) -> pb.MapSpec:
    circuit = spec.spec
    return pb.MapSpec(
        each=writer.put(circuit.each),
        each_operands=_write_inputs(writer, circuit.each_operands),
        is_summed=circuit.sum_dtypes is not None,
        sum_dtypes=map(write_dtype, circuit.sum_dtypes or ()),
        after=writer.put(circuit.after),
        after_operands=_write_inputs(writer, circuit.after_operands),
        precompute=circuit.precompute,
        max_key_bytes=spec.max_key_bytes,
    )


@reads(pb.MapSpec)
def _read_map(reader: Reader, message: pb.MapSpec) -> MapSpec:
    if message.sum_dtypes and not message.is_summed:
        raise FormatError("It has dtypes for a sum, but no sum.")
    circuit = tfhe.CircuitSpec(
        reader.get(message.each, TensorProgram),
        _read_inputs(reader, message.each_operands),
        tuple(map(read_dtype, message.sum_dtypes)) if message.is_summed else None,
        reader.optional(message.after, TensorProgram),
        _read_inputs(reader, message.after_operands),
        message.precompute,
    )
    return MapSpec(circuit, message.max_key_bytes)


def _write_inputs(writer: Writer, operands: Iterable[tfhe.Operand]) -> list[pb.MapSpec.Input]:
    return [
        pb.MapSpec.Input(
            type=writer.put(operand.type),
            range=writer.put(operand.range),
            role=operand.role,
            label=shown_text(operand.label),
        )
        for operand in operands
    ]


def _read_inputs(reader: Reader, inputs: Iterable[pb.MapSpec.Input]) -> tuple[tfhe.Operand, ...]:
    return tuple(
        tfhe.Operand(
            reader.get(each.type, TensorType),
            reader.optional(each.range, Range),
            each.role,
            shown_text(each.label),
        )
        for each in inputs
    )
