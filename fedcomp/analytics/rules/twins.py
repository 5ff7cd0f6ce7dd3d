"""Finds the columns of a study that are one measurement under several names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from fedcomp.expressions.nodes import Call, Name, Node, walk
from fedcomp.tables.links import Link
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import name_key

_WINDOWS = ("<", "<=", ">", ">=")


def _measurement(link: Link, value: Name) -> Hashable:
    """What it takes from which rows, but for a window of time and which of the values it takes."""

    def spelled(condition: Node) -> Iterator[Hashable]:
        for node, _ in walk(condition):
            if isinstance(node, Name):
                yield link.terms[node.name]
            else:
                yield node.function if isinstance(node, Call) else node

    tests = (c for c in link.conditions if not (isinstance(c, Call) and c.function in _WINDOWS))
    return link.terms[value.name], frozenset(tuple(spelled(test)) for test in tests)


def _origin(schema: Schema, name: str) -> Hashable:
    if (link := schema.link(name)) and link.value is not None:
        return _measurement(link, link.value)
    return name_key(schema.rule(name).source or name)


def first_names(schema: Schema, columns: Iterable[str]) -> dict[str, str]:
    """Maps each column to one name for it and for all that are the same at any site."""
    first = {name: name for name in columns}
    for own in (schema, *map(schema.at, schema.sites)):
        by_origin: dict[Hashable, str] = {}
        for name in [*first]:
            twin = by_origin.setdefault(_origin(own, name), name)
            if (old := first[name]) != (new := first[twin]):
                first = {each: new if known == old else known for each, known in first.items()}
    return first
