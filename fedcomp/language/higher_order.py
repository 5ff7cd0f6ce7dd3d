"""Calls from Python whose argument or result is itself a computation."""

from __future__ import annotations

from typing import Any

from fedcomp.core.types import FunctionType, StructType, Type
from fedcomp.core.values import match_fields
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.nodes import Call, Lambda, Node, Reference, Selection, Struct
from fedcomp.language.tracing import to_node


def bind_functions(
    computation: ConcreteComputation, argument: Any
) -> tuple[ConcreteComputation, Any]:
    """Builds in the computations among the arguments, leaving an empty struct for each."""
    parameter = computation.node.parameter
    if parameter is None or FunctionType not in parameter.type.kinds:
        return computation, argument
    rest = Reference(parameter.name, _without_functions(parameter.type))
    node, data = _fill(parameter.type, rest, argument)
    return ConcreteComputation(
        Lambda(rest, Call(computation.node, node)), computation.__name__
    ), data


def _without_functions(spec: Type) -> Type:
    if isinstance(spec, StructType):
        return StructType([(name, _without_functions(t)) for name, t in spec.elements])
    return StructType([]) if isinstance(spec, FunctionType) else spec


def _fill(spec: Type, rest: Node, value: Any) -> tuple[Node, Any]:
    if isinstance(spec, FunctionType):
        return to_node(value, spec, "The argument"), ()
    if not isinstance(spec, StructType):
        return rest, value
    items = enumerate(zip(spec, match_fields(value, spec, "The argument"), strict=True))
    filled = [_fill(child, Selection(rest, index), item) for index, (child, item) in items]
    return Struct([node for node, _ in filled]), tuple(data for _, data in filled)


def returned_function(computation: ConcreteComputation, argument: Any) -> ConcreteComputation:
    """Returns the computation that a call gives. Its arguments become constants."""
    spec = computation.type_signature.parameter
    node = None if spec is None else to_node(argument, spec, "The argument")
    return ConcreteComputation(Call(computation.node, node), computation.__name__)
