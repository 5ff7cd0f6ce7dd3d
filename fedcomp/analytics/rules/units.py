"""Puts a condition in its column's own units, so that `days / 7 > 2` is seen to be `days > 14`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fedcomp.expressions.nodes import COMPARISONS, Call, Constant, Node

_AGAINST_CONSTANTS = (*COMPARISONS, "in", "bin", "missing")
# Fewer than a float has, so that 23 / 7 weeks are 23 days.
_DIGITS = 13


def _undone(node: Node) -> tuple[Node, Callable[[float], float]] | None:
    """If it is another number scaled or shifted: that number, and the way back to it."""
    match node:
        case Call("*", (inner, Constant(by)) | (Constant(by), inner)) if by > 0:
            return inner, lambda value: value / by
        case Call("/", (inner, Constant(by))) if by > 0:
            return inner, lambda value: value * by
        case Call("+", (inner, Constant(by)) | (Constant(by), inner)):
            return inner, lambda value: value - by
        case Call("-", (inner, Constant(by))):
            return inner, lambda value: value + by
    return None


@functools.lru_cache(2**14)
def in_own_units(node: Node) -> Node:
    if not isinstance(node, Call) or node.function in ("level", "site"):
        return node
    if node.function in _AGAINST_CONSTANTS and (undone := _undone(node.arguments[0])):
        (inner, back), others = undone, node.arguments[1:]
        values = [back(each.value) for each in others if isinstance(each, Constant)]
        if len(values) == len(others):
            constants = (Constant(float(f"{value:.{_DIGITS}g}")) for value in values)
            return in_own_units(Call(node.function, (inner, *constants)))
    return Call(node.function, tuple(map(in_own_units, node.arguments)))
