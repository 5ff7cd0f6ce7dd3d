"""The one traversal of building blocks that passes share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fedcomp.language.nodes import Block, Call, Lambda, Node, Selection, Struct


def children(node: Node) -> list[Node]:
    match node:
        case Struct(items):
            return [item for _, item in items]
        case Selection(source):
            return [source]
        case Call(function, argument):
            return [function] if argument is None else [function, argument]
        case Lambda(_, body):
            return [body]
        case Block(bindings, result):
            return [*(value for _, value in bindings), result]
    return []


def _with_children(node: Node, new: Sequence[Node]) -> Node:
    match node:
        case Struct(items, container):
            return Struct(zip((name for name, _ in items), new, strict=True), container)
        case Selection(_, index):
            return Selection(new[0], index)
        case Call():
            return Call(*new, at=node.at)
        case Lambda(parameter):
            return Lambda(parameter, new[0])
        case Block(bindings):
            return Block(zip((name for name, _ in bindings), new, strict=False), new[-1])
    return node


def walk(root: Node) -> Iterator[Node]:
    """Yields each node once, parents first."""
    seen, stack = {id(root)}, [root]
    while stack:
        node = stack.pop()
        yield node
        for child in reversed(children(node)):
            if id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


def rewrite(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to each node, children first. Returns `root` itself if nothing changed."""
    done: dict[int, Node] = {}

    def visit(node: Node) -> Node:
        if id(node) not in done:
            old = children(node)
            new = [visit(child) for child in old]
            same = all(before is after for before, after in zip(old, new, strict=True))
            done[id(node)] = rule(node if same else _with_children(node, new))
        return done[id(node)]

    return visit(root)
