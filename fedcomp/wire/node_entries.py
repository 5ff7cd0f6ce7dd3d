"""The entries of building blocks and computations."""

from __future__ import annotations

import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.location import Location
from fedcomp.core.types import FunctionType, Type
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.nodes import (
    Block,
    Call,
    Intrinsic,
    Lambda,
    Literal,
    LocalComputation,
    Node,
    Reference,
    Selection,
    Struct,
)
from fedcomp.local.program import Program
from fedcomp.wire.schema import computations_pb2 as pb
from fedcomp.wire.table import Reader, Writer, checked_text, reads, shown_text, writes
from fedcomp.wire.type_entries import read_fields, write_container
from fedcomp.wire.value_entries import CONSTANT

# An intrinsic's type rule builds new types, where other nodes only compare them.
_STEPS_PER_PART_BUILT = 8


@writes(Reference)
def _write_reference(writer: Writer, node: Reference) -> pb.Reference:
    return pb.Reference(name=node.name, type=writer.put(node.type))


@reads(pb.Reference)
def _read_reference(reader: Reader, message: pb.Reference) -> Reference:
    return Reference(checked_text(message.name), reader.peek(message.type, Type))


@writes(Literal)
def _write_literal(writer: Writer, node: Literal) -> pb.Literal:
    return pb.Literal(value=writer.put(node.value))


@reads(pb.Literal)
def _read_literal(reader: Reader, message: pb.Literal) -> Literal:
    return Literal(reader.get(message.value, np.ndarray))


@writes(Struct)
def _write_struct(writer: Writer, node: Struct) -> pb.Struct:
    container = write_container(node.container, [name for name, _ in node.items])
    return pb.Struct(items=writer.put_items(node.items), container=container)


@reads(pb.Struct)
def _read_struct(reader: Reader, message: pb.Struct) -> Struct:
    return Struct(*read_fields(message.items, message.container, lambda n: reader.get(n, Node)))


@writes(Selection)
def _write_selection(writer: Writer, node: Selection) -> pb.Selection:
    return pb.Selection(source=writer.put(node.source), index=node.index)


@reads(pb.Selection)
def _read_selection(reader: Reader, message: pb.Selection) -> Selection:
    return Selection(reader.get(message.source, Node), message.index)


@writes(Call)
def _write_call(writer: Writer, node: Call) -> pb.Call:
    function, argument, at = writer.put_all([node.function, node.argument, node.at])
    return pb.Call(function=function, argument=argument, at=at)


@reads(pb.Call)
def _read_call(reader: Reader, message: pb.Call) -> Call:
    function, argument = reader.get(message.function, Node), reader.optional(message.argument, Node)
    reader.budget.spend(reader.budget.parts_of(function.type))
    return Call(function, argument, at=reader.optional(message.at, Location))


@writes(Lambda)
def _write_lambda(writer: Writer, node: Lambda) -> pb.Lambda:
    return pb.Lambda(parameter=writer.put(node.parameter), body=writer.put(node.body))


@reads(pb.Lambda)
def _read_lambda(reader: Reader, message: pb.Lambda) -> Lambda:
    parameter = reader.optional(message.parameter, Reference)
    reader.budget.spend(reader.budget.parts_of(parameter.type) if parameter else 0)
    return Lambda(parameter, reader.get(message.body, Node))


@writes(Block)
def _write_block(writer: Writer, node: Block) -> pb.Block:
    return pb.Block(locals=writer.put_items(node.locals), result=writer.put(node.result))


@reads(pb.Block)
def _read_block(reader: Reader, message: pb.Block) -> Block:
    bindings = [(checked_text(item.name), reader.get(item.entry, Node)) for item in message.locals]
    reader.budget.spend(sum(reader.budget.parts_of(value.type) for _, value in bindings))
    return Block(bindings, reader.get(message.result, Node))


@writes(Intrinsic)
def _write_intrinsic(writer: Writer, node: Intrinsic) -> pb.Intrinsic:
    argument, params = writer.put(node.argument_type), writer.put_items(node.params)
    return pb.Intrinsic(name=node.name, argument_type=argument, params=params)


@reads(pb.Intrinsic)
def _read_intrinsic(reader: Reader, message: pb.Intrinsic) -> Intrinsic:
    argument = reader.peek(message.argument_type, Type)
    reader.budget.spend(_STEPS_PER_PART_BUILT * reader.budget.parts_of(argument))
    params = reader.by_name(message.params, (*CONSTANT, Program, Type))
    return Intrinsic(checked_text(message.name), argument, params)


@writes(LocalComputation)
def _write_local(writer: Writer, node: LocalComputation) -> pb.LocalComputation:
    return pb.LocalComputation(program=writer.put(node.program), type=writer.put(node.type))


@reads(pb.LocalComputation)
def _read_local(reader: Reader, message: pb.LocalComputation) -> LocalComputation:
    program, spec = reader.get(message.program, Program), reader.get(message.type, FunctionType)
    return LocalComputation(program, spec)


@writes(ConcreteComputation)
def _write_computation(writer: Writer, computation: ConcreteComputation) -> pb.Computation:
    if computation.node.free:
        raise FormatError(
            f"{computation.__name__} uses values of the computation that it was defined in. "
            "Save that one instead."
        )
    name = shown_text(computation.__name__)
    return pb.Computation(name=name, function=writer.put(computation.node))


@reads(pb.Computation)
def _read_computation(reader: Reader, message: pb.Computation) -> ConcreteComputation:
    function = reader.get(message.function, Lambda)
    if function.free:
        raise FormatError(f"It uses {next(iter(function.free))}, which nothing defines.")
    return ConcreteComputation(function, shown_text(message.name))
