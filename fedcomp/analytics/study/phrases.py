"""An option that is a column or an expression, which may be written without any quotes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import Call, Name, Node, Span, Text, call
from fedcomp.expressions.parsing import MAX_LENGTH, SYNONYMS, parse

_MOST_COMPARISONS = 20
_QUOTED = r""""[^"]+"|'[^']+'|`[^`]+`"""
_WORDS = r"""[^\s<>=!≤≥≠&|"'`][^<>=!≤≥≠&|]*?"""
_COMPARISON = re.compile(
    rf"\s*(?P<column>{_QUOTED}|{_WORDS})\s*(?P<operator><=|>=|==|!=|<>|[<>=≤≥≠])"
    rf"\s*(?P<value>{_QUOTED}|{_WORDS})\s*(?P<joint>&&?|\|\|?|(?<=\s)(?:and|or)\s|$)",
    re.IGNORECASE,
)
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@attrs.frozen
class Phrase:
    """`text` is its name in results, and `opposite` that of the rows for which it is false."""

    node: Node
    text: str = attrs.field(eq=False)
    opposite: str = attrs.field(eq=False)

    @opposite.default
    def _negated(self) -> str:
        return f"not ({self.text})"

    @classmethod
    def of(cls, node: Node) -> Phrase:
        return cls(node, node.name if isinstance(node, Name) else nodes.to_text(node))


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else " ".join(text.split())


def without_quotes(text: str, origin: str) -> Phrase | None:
    """Reads `blood pressure>140 and arm==high dose` as comparisons of columns with values."""
    if len(text) > MAX_LENGTH or not text.strip():
        return None
    if re.fullmatch(f"{_QUOTED}|{_WORDS}", text.strip()):
        return Phrase.of(Name(_unquoted(text.strip()), at=Span(text, 0, len(text), origin)))
    clauses: list[list[Node]] = []
    words: list[str] = []
    position, joint = 0, "or"
    while joint:
        found = _COMPARISON.match(text, position)
        if not found or sum(map(len, clauses)) == _MOST_COMPARISONS:
            return None
        column, value = _unquoted(found["column"]), _unquoted(found["value"])
        operator = SYNONYMS.get(found["operator"], found["operator"])
        at_column, at_value = (Span(text, *found.span(key), origin) for key in ("column", "value"))
        if joint == "or":
            clauses.append([])
        clauses[-1].append(call(operator, Name(column, at=at_column), Text(value, at=at_value)))
        position, written = found.end(), found["joint"].strip().lower()
        joint = SYNONYMS.get(written, written)
        words += [f"{column}{operator}{value}", joint]
    both = [functools.reduce(functools.partial(call, "and"), clause) for clause in clauses]
    node = functools.reduce(functools.partial(call, "or"), both)
    if len(words) > 2:
        return Phrase(node, " ".join(words[:-1]))
    return Phrase(node, words[0], f"{column}{_OPPOSITES[operator]}{value}")


def names_in(phrase: Phrase) -> list[str]:
    return [node.name for node, _ in nodes.walk(phrase.node) if isinstance(node, Name)]


def read_phrase(text: str, origin: str, is_column: Callable[[str], bool]) -> Phrase:
    """`HDL-C>40` is about the column HDL-C if there is one, and is otherwise a subtraction."""
    if (plain := without_quotes(text, origin)) is None:
        return Phrase.of(parse(text, origin))
    odd = [name for name in names_in(plain) if not re.fullmatch(nodes.NAME, name)]
    if odd and all(map(is_column, odd)):
        return plain
    try:
        node = parse(text, origin)
    except InvalidValueError:
        if odd:
            raise
        return plain
    if any(isinstance(left, Text) and left.value in names_in(plain) for left in _left_sides(node)):
        return plain
    if odd or isinstance(plain.node, Name):
        return Phrase.of(node)
    return attrs.evolve(plain, node=node)


def _left_sides(root: Node) -> list[Node]:
    calls = (node for node, _ in nodes.walk(root) if isinstance(node, Call))
    return [root, *(node.arguments[0] for node in calls if node.function in nodes.COMPARISONS)]
