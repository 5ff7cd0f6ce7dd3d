"""What a method's tables need from around them, and the analyst's names in a reader's words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.expressions.nodes import (
    COMPARISONS,
    PRECEDENCE,
    Call,
    Constant,
    Name,
    Node,
    Text,
    number_text,
)
from fedcomp.expressions.parsing import parse
from fedcomp.tables.spelling import matching_names

_CONDITIONS = (*COMPARISONS, "and", "or", "not", "in", "missing")
_SIGNS = {">=": "≥", "<=": "≤", "==": "=", "!=": "≠", "*": "×", "**": "^"}


@attrs.frozen(kw_only=True)
class Context:
    """`patients` is None without an `id`. `options` are the analysis's formatting options.

    `labels` and `derive` are the study file's, by the name of a column.
    """

    rows: int = 0
    patients: int | None = None
    min_cell: int = 1
    options: Mapping[str, Any] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    derive: Mapping[str, Any] = attrs.field(factory=dict)

    def label(self, text: str, given: str | None = None) -> str:
        """`text` is a column or an expression, and `given` what its result calls it."""
        if matching_names(text, self.labels):
            return self._column(text)
        if given is not None and given != text:
            return given
        try:
            node = parse(text)
        except fc.InvalidValueError:  # A name with spaces, or the short form of a condition.
            return text
        # A name such as HDL-C or 2020 reads as arithmetic.
        is_phrase = isinstance(node, Call) and (node.function != "-" or " " in text)
        return self._phrase(node) if is_phrase and re.search(r"[ (<>=]", text) else text

    def is_condition(self, name: str) -> bool:
        """Whether a column's 1 is known to mean yes. In a site's file, it can be any code."""
        for found in matching_names(name, self.derive):
            if isinstance(rule := self.derive[found], Mapping):
                return rule.get("take") == "any"
            node = parse(rule)
            return isinstance(node, Call) and node.function in _CONDITIONS
        return False

    def group_labels(self, names: list[str], by: str | None, given: str | None) -> dict[str, str]:
        """A level speaks for itself, but a 0, a 1 or a condition's text does not."""
        if by is None:
            return dict.fromkeys(names, "All")
        label = self.label(by, given)
        if set(names) <= {"0", "1"} and not self.is_condition(by):
            return {name: f"{label} = {name}" for name in names}
        is_split = len(names) == 2 and names[1] == by
        if is_split and given == by and not matching_names(by, self.labels):
            return {name: self.label(name) for name in names}
        if is_split or set(names) <= {"0", "1"}:
            return {name: f"{label}: {'yes' if name in (by, '1') else 'no'}" for name in names}
        return {name: name for name in names}

    def _column(self, name: str) -> str:
        found = matching_names(name, self.labels)
        return self.labels[found[0]] if len(found) == 1 else name

    def _phrase(self, node: Node, outside: int = 0) -> str:
        match node:
            case Constant(value):
                return number_text(value)
            case Text(value):
                return value
            case Name(name):
                return self._column(name)
            case Call("missing", (inside,)):
                return f"{self._phrase(inside, PRECEDENCE['+'])} not recorded"
            case Call("not", (Call("missing", (inside,)),)):
                return f"{self._phrase(inside, PRECEDENCE['+'])} recorded"
        function, arguments = node.function, node.arguments
        if function not in PRECEDENCE:
            name = "" if function == "list" else function
            return f"{name}({', '.join(map(self._phrase, arguments))})"
        level = PRECEDENCE[function]
        if len(arguments) == 1:
            inside_text = self._phrase(arguments[0], PRECEDENCE["neg"])
            text = ("-" if function == "neg" else "not ") + inside_text
        else:
            # Few readers know that `and` binds tighter than `or`.
            is_mixed = [
                function == "or" and isinstance(a, Call) and a.function == "and" for a in arguments
            ]
            levels = (level + 1 if function == "**" else level, level + 1)
            left, right = (
                self._phrase(argument, PRECEDENCE["not"] if mixed else least)
                for argument, least, mixed in zip(arguments, levels, is_mixed, strict=True)
            )
            text = f"{left} {_SIGNS.get(function, function)} {right}"
        return f"({text})" if level < outside else text
