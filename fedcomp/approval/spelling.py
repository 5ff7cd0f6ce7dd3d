"""Writes an expression whose names have been bound much as the analyst wrote it."""

from __future__ import annotations

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.expressions.nodes import Call, Constant, Name, Node, Text, call, to_text


class Speller:
    def __init__(self, study: StudyPlan) -> None:
        scopes = (study.scope, *(planned.scope for planned in study.analyses.values()))
        self._levels = {v.node: v.levels for scope in scopes for v in scope.variables if v.levels}

    def __call__(self, node: Node) -> str:
        return f"`{to_text(self._unbound(node))}`"

    def _unbound(self, node: Node) -> Node:
        match node:
            case Call("level" | "recode", (inner, *_)):
                return self._unbound(inner)
            case Call("site"):
                return Name("site")
            case Call("bin", (value, *cuts)):
                return call("cut", self._unbound(value), call("list", *cuts))
            case Call("==" | "!=" | "in" as function, (left, *items)):
                levels = self._levels.get(left)
                right = [
                    Text(levels[int(item.value)])
                    if levels and isinstance(item, Constant)
                    else self._unbound(item)
                    for item in items
                ]
                compared = call("list", *right) if function == "in" else right[0]
                return call(function, self._unbound(left), compared)
            case Call(function, arguments):
                return call(function, *map(self._unbound, arguments))
        return node
