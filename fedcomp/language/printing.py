"""The readable form of building blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.types import StructType, member_of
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

_LONGEST_LITERAL = 8


def format_node(node: Node, indent: str = "") -> str:
    match node:
        case Reference(name):
            return name
        case Literal(value):
            return format_param(value)
        case Struct(items):
            fields = ((f"{n}=" if n else "") + format_node(item, indent) for n, item in items)
            return f"<{', '.join(fields)}>"
        case Selection(source, index):
            struct = member_of(source.type)
            field = struct.names[index] if isinstance(struct, StructType) else None
            return format_node(source, indent) + (f".{field}" if field else f"[{index}]")
        case Call(function, argument):
            shown = format_node(argument, indent) if argument else ""
            if isinstance(argument, Struct) and len(argument.items) != 1:
                shown = shown[1:-1]
            return f"{format_node(function, indent)}({shown})"
        case Lambda(parameter, body):
            head = f"{parameter.name}: {parameter.type}" if parameter else ""
            return f"({head} -> {format_node(body, indent)})"
        case Block(bindings, result):
            inner = indent + "  "
            lines = [f"{inner}{n} = {format_node(v, inner)} : {v.type}" for n, v in bindings]
            return "\n".join(["let", *lines, f"{indent}in {format_node(result, indent)}"])
        case Intrinsic(name, _, params):
            # Labels only serve error messages.
            listed = ", ".join(f"{k}={format_param(v)}" for k, v in params if k != "labels")
            return f"{name}[{listed}]" if listed else name
        case LocalComputation(program):
            return program.name
    raise TypeError(f"{type(node).__name__} is not a building block.")


def format_param(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(format_param, value))})"
    if isinstance(value, Program):
        return value.name
    if isinstance(value, np.ndarray):
        if value.size > _LONGEST_LITERAL:
            return f"constant[{','.join(map(str, value.shape))}]"
        return " ".join(np.array2string(value, separator=", ").split())
    return str(value)
