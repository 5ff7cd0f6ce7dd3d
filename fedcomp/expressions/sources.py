"""Which columns an expression is made from."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from fedcomp.expressions.nodes import Call, Constant, Name, Node, call, walk

EVERYONE = Constant(1)


def has(node: Node) -> Node:
    return call("not", call("missing", node))


def all_of(conditions: Iterable[Node]) -> Node:
    both: Node = EVERYONE
    for condition in conditions:
        both = call("and", both, condition)
    return both


@functools.lru_cache(2**16)
def columns_in(root: Node) -> frozenset[str]:
    return frozenset(node.name for node, _ in walk(root) if isinstance(node, Name))


def replaced(node: Node, replacements: Mapping[Node, Node]) -> Node:
    if node in replacements or not isinstance(node, Call) or node.function == "level":
        return replacements.get(node, node)
    return Call(node.function, tuple(replaced(each, replacements) for each in node.arguments))


def is_source(node: Node) -> bool:
    """A column as a site holds it. The days between two dates count as one column."""
    match node:
        case Name() | Call("level" | "site") | Call("days", (Name(), Name())):
            return True
    return False


@functools.lru_cache(2**16)
def sources_of(node: Node) -> tuple[Node, ...]:
    if is_source(node):
        return (node,)
    arguments = node.arguments if isinstance(node, Call) else ()
    return tuple(dict.fromkeys(source for each in arguments for source in sources_of(each)))


def is_composite(node: Node) -> bool:
    """Whether it is made from several columns, so that its value can identify a patient."""
    return len({columns_in(source) for source in sources_of(node)}) > 1


def reads_site(root: Node) -> bool:
    return any(isinstance(node, Call) and node.function == "site" for node in sources_of(root))
