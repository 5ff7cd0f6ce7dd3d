"""Reads the text of an expression into a tree."""

from __future__ import annotations

import difflib
import re

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions import nodes
from fedcomp.expressions.functions import FUNCTIONS
from fedcomp.expressions.nodes import PRECEDENCE, Call, Constant, Name, Node, Span, Text, error_at

MAX_LENGTH = 4000

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    rf"|(?P<name>{nodes.NAME})|(?P<quoted>`[^`]+`)"
    r"""|(?P<text>"[^"]+"|'[^']+')"""
    r"|(?P<mark>\*\*|<=|>=|==|!=|<>|&&|\|\||[-+*/^<>=≤≥≠&|()\[\],~:])"
)
SYNONYMS = {"=": "==", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "^": "**"}
SYNONYMS |= {"&": "and", "&&": "and", "|": "or", "||": "or"}
_CLOSING = {"(": ")", "[": "]"}


@attrs.frozen
class Token:
    """An operator's or a keyword's `kind` is its usual spelling."""

    kind: str
    at: Span


def _tokens(source: str, origin: str) -> list[Token]:
    if len(source) > MAX_LENGTH:
        raise InvalidValueError(
            f"{origin or 'An expression'} is longer than {MAX_LENGTH:,} characters."
        )
    tokens, position = [], 0
    while position < len(source):
        if source[position].isspace():
            position += 1
            continue
        if not (found := _TOKEN.match(source, position)):
            is_quote = source[position] in "'\"`"
            cause = "This quotation is empty or never closed." if is_quote else "Cannot read this."
            raise error_at(Span(source, position, position + 1, origin), cause)
        kind, text = str(found.lastgroup), found[0]
        if kind == "mark" or text.lower() in nodes.KEYWORDS:
            kind = SYNONYMS.get(text, text.lower())
        tokens.append(Token(kind, Span(source, position, found.end(), origin)))
        position = found.end()
    return [*tokens, Token("end", Span(source, position, position, origin))]


class Parser:
    """`more_functions` are taken beside the usual ones, with any arguments."""

    def __init__(self, source: str, origin: str = "", more_functions: tuple[str, ...] = ()) -> None:
        self._tokens, self._more_functions = _tokens(source, origin), more_functions
        self._index = self._depth = 0

    @property
    def next(self) -> Token:
        return self._tokens[self._index]

    def take(self, kind: str) -> bool:
        if self.next.kind != kind:
            return False
        self._index += 1
        return True

    def expect(self, kind: str, wanted: str = "") -> None:
        if not self.take(kind):
            raise error_at(self.next.at, f"Cannot read this: expected {wanted or repr(kind)}.")

    def _since(self, start: Span) -> Span:
        return attrs.evolve(start, end=self._tokens[self._index - 1].at.end)

    def expression(self, outside: int = 0) -> Node:
        """Reads on while operators bind more tightly than `outside`."""
        start = self.next.at
        self._depth += 1
        if self._depth > nodes.MAX_DEPTH:
            raise error_at(start, f"An expression is nested at most {nodes.MAX_DEPTH} deep.")
        left, has_compared = self._operand(), False
        while PRECEDENCE.get(kind := self._next_operator(), 0) > outside:
            if PRECEDENCE[kind] == PRECEDENCE["=="]:
                if has_compared:
                    cause = "Cannot read two comparisons in a row. Join them with `and`."
                    raise error_at(self.next.at, cause)
                has_compared = True
            is_negated = self.take("not")
            self.expect(kind)
            right: Node
            if kind == "in":
                right = self._list()
            else:
                right = self.expression(PRECEDENCE["neg" if kind == "**" else kind])
            left = Call(kind, (left, right), at=self._since(start))
            if is_negated:
                left = Call("not", (left,), at=left.at)
        self._depth -= 1
        nodes.check_size(left, start)
        return left

    def _next_operator(self) -> str:
        return "in" if self.next.kind == "not" else self.next.kind

    def _operand(self) -> Node:
        start = self.next.at
        if self.take("not"):
            return Call("not", (self.expression(PRECEDENCE["not"]),), at=self._since(start))
        if self.take("-"):
            return Call("neg", (self.expression(PRECEDENCE["neg"]),), at=self._since(start))
        if self.take("+"):
            return self.expression(PRECEDENCE["neg"])
        if self.take("("):
            inside = self.expression()
            self.expect(")")
            return inside
        return self.atom()

    def atom(self) -> Node:
        """Reads a number, text, list, name or function call."""
        at = self.next.at
        if self.next.kind == "[":
            return self._list()
        if self.take("number"):
            if float(at.text) > 1e100:
                raise error_at(at, "A number is at most 1e100.")
            return Constant(float(at.text), at=at)
        if self.take("true") or self.take("false"):
            return Constant(at.text.lower() == "true", at=at)
        if self.take("text"):
            return Text(at.text[1:-1], at=at)
        if self.take("quoted"):
            return Name(at.text[1:-1], at=at)
        self.expect("name", "a column, a number, quoted text or a bracket")
        return self._call(at) if self.next.kind == "(" else Name(at.text, at=at)

    def _call(self, at: Span) -> Call:
        name, known = at.text, [*FUNCTIONS, *self._more_functions]
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known)}."
            raise error_at(at, f"There is no function {name}. {hint}")
        found = Call(name, self._list().arguments, at=self._since(at))
        if name in FUNCTIONS and not FUNCTIONS[name].takes(len(found.arguments)):
            raise error_at(found.at, f"Write {name}({FUNCTIONS[name].usage}).")
        return found

    def _list(self) -> Call:
        opening = self.next
        if not self.take("("):
            self.expect("[", "a list, such as [1, 2]")
        items = [self.expression()]
        while self.take(","):
            items.append(self.expression())
        self.expect(_CLOSING[opening.kind])
        return Call("list", tuple(items), at=self._since(opening.at))


def parse(source: str, origin: str = "") -> Node:
    parser = Parser(source, origin)
    root = parser.expression()
    parser.expect("end", "an operator, or the end. Put `backticks` around a name with spaces")
    return root
