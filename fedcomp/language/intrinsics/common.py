"""What the intrinsics' type rules and public functions share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fedcomp.core.errors import PlacementError, TypeMismatchError, located
from fedcomp.core.types import (
    CLIENTS,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    Type,
    is_plain_data,
    member_of,
)
from fedcomp.language.nodes import Block, Call, Lambda, Node, Reference
from fedcomp.language.polymorphism import PolymorphicComputation
from fedcomp.language.tracing import arrange_fields, current_trace, to_node

_P = ParamSpec("_P")
_R = TypeVar("_R")


def traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks an intrinsic's public function: it needs a trace, and its errors name the line."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with located():
            current_trace(function.__name__)
            return function(*args, **kwargs)

    return wrapper


def zipped(spec: Type, intrinsic: str) -> FederatedType:
    """Reads a placed value, or a struct of values at one placement, as one placed value."""
    parts: list[FederatedType] = []

    def member(part: Type) -> Type:
        if isinstance(part, StructType):
            return StructType([(name, member(t)) for name, t in part.elements], part.container)
        if not isinstance(part, FederatedType):
            raise PlacementError(
                f"{intrinsic} takes placed values, but {part} has no placement.\n"
                "Place it with federated_value."
            )
        parts.append(part)
        return part.member

    whole = member(spec)
    placements = {part.placement for part in parts}
    if len(placements) != 1:
        raise PlacementError(
            f"{intrinsic} takes values at one placement, but its argument is {spec}.\n"
            "Send a server's value to the clients with federated_broadcast."
        )
    if not is_plain_data(whole):
        raise TypeMismatchError(f"{intrinsic} cannot take the encrypted value {spec}.")
    return FederatedType(whole, placements.pop(), all(part.all_equal for part in parts))


def member_at(spec: Type, placement: Placement, intrinsic: str, action: str) -> Type:
    whole = zipped(spec, intrinsic)
    if whole.placement is not placement:
        example = (
            "the result of a federated_map over client data"
            if placement is CLIENTS
            else "the result of a federated_sum"
        )
        raise PlacementError(
            f"{intrinsic} {action}, but its argument is {spec}.\n"
            f"Pass a value placed at {placement}, such as {example}."
        )
    return whole.member


def operands(argument: Type, count: int, intrinsic: str) -> tuple[Type, ...]:
    if not isinstance(argument, StructType) or len(argument) != count:
        raise TypeMismatchError(f"{intrinsic} takes {count} operands, not {argument}.")
    return argument.children()


def result_of(function: Type, argument: Type | None, intrinsic: str) -> Type:
    """Returns what `function`, which must work on unplaced data, gives for `argument`."""
    if not isinstance(function, FunctionType):
        raise TypeMismatchError(f"{intrinsic} needs a computation, not a value of type {function}.")
    if not all(is_plain_data(part) for part in function.children()):
        raise PlacementError(
            f"{intrinsic} runs a computation at one party, on unplaced data, but this one is "
            f"{function}.\nCall it directly instead."
        )
    if not FunctionType(argument, function.result).is_assignable_from(function):
        raise TypeMismatchError(
            f"{intrinsic} would give {argument or 'no argument'} to a computation of type "
            f"{function}.\nMake the computation's parameter type match."
        )
    return function.result


def function_node(function: Any, argument: Type | None) -> Node:
    """Returns `function` for `argument`, whose named fields may come in another order."""
    if isinstance(function, PolymorphicComputation):
        function = function.specialise(argument)
    node = to_node(function)
    parameter = parameter_of(node)
    if argument is None or parameter is None or parameter.is_assignable_from(argument):
        return node
    item = Reference("%item", argument)
    arranged = arrange_fields(item, parameter)
    return (
        Lambda(item, Call(node, arranged)) if parameter.is_assignable_from(arranged.type) else node
    )


def folding_node(function: Any, state: Type, item: Type) -> Node:
    """Returns a fold's function, with its result's named fields in the order of its state's."""
    node = function_node(function, StructType([state, item]))
    parameter = parameter_of(node)
    if not isinstance(parameter, StructType) or len(parameter) != 2:
        return node
    pair = Reference("%pair", parameter)
    call = Call(node, pair)
    result = Reference("%result", call.type)
    arranged = arrange_fields(result, parameter[0])
    return node if arranged is result else Lambda(pair, Block([(result.name, call)], arranged))


def parameter_of(function: Node) -> Type | None:
    return function.type.parameter if isinstance(function.type, FunctionType) else None


def state_node(zero: Any, function: Any) -> Node:
    """A fold's first state. Constants take the dtypes that the folding function declares."""
    spec = getattr(function, "type_signature", None)
    parameter = spec.parameter if isinstance(spec, FunctionType) else None
    if isinstance(parameter, StructType) and len(parameter) == 2:
        try:
            return to_node(zero, member_of(parameter[0]), "The zero")
        except PlacementError:
            pass
    return to_node(zero)


def state_of(function: Type, zero: Type, item: Type, intrinsic: str) -> Type:
    """Returns the state that `function` carries from `zero` over items."""
    result = result_of(function, StructType([zero, item]), intrinsic)
    result_of(function, StructType([result, item]), intrinsic)
    assert isinstance(function, FunctionType) and isinstance(function.parameter, StructType)
    return function.parameter[0]
