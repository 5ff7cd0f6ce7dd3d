"""Gives each name in an expression its meaning, and rewrites categories to numbers."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Callable

from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import Call, Constant, Name, Node, Text, call, error_at
from fedcomp.tables.spelling import to_number

CONDITIONS = (*nodes.COMPARISONS, "in", "and", "or", "not", "missing")
_EPOCH = datetime.date(1970, 1, 1)


def sure_names(node: Node) -> list[Name]:
    """Leaves out what may be a level without quotes, as in sex == male."""
    match node:
        case Name():
            return [node]
        case Call("==" | "!=" | "in", (left, _)):
            return sure_names(left)
        case Call(_, arguments):
            return [name for argument in arguments for name in sure_names(argument)]
    return []


def constant_numbers(node: Node, what: str) -> list[float]:
    """Reads a list of rising numbers."""
    numbers = []
    for item in node.arguments if isinstance(node, Call) and node.function == "list" else [None]:
        match item:
            case Constant(value):
                numbers.append(value)
            case Call("neg", (Constant(value),)):
                numbers.append(-value)
            case _:
                raise error_at(node.at, f"The {what} are a list of numbers, such as [50, 65].")
    if any(low >= high for low, high in itertools.pairwise(numbers)):
        raise error_at(node.at, f"List the {what} from the lowest to the highest, each once.")
    return numbers


def _result(value: Node, levels: tuple[str, ...] | None = None, **kinds: bool) -> Variable:
    return Variable("", "", levels, value=value, **kinds)  # type: ignore[arg-type]


class Binder:
    """`find` gives the column that a name stands for."""

    def __init__(self, find: Callable[[Name], Variable]) -> None:
        self._find = find

    def bind(self, node: Node) -> Variable:
        match node:
            case Name():
                return self._find(node)
            case Constant():
                return _result(node)
            case Text(text):
                return _result(Constant(0), (text,))
            case Call("list"):
                raise error_at(node.at, "A list belongs after `in`, or in cut().")
            case Call("date", (text,)):
                return _result(self._date(text), is_date=True)
            case Call("cut", (value, cuts, *labels)):
                return self._cut(value, cuts, labels)
            case Call("if_else", (test, *options)):
                return self._choice("if_else", [self.condition(test)], options)
            case Call("coalesce", options):
                return self._choice("coalesce", [], list(options))
            case Call("missing", (value,)):
                return _result(call("missing", self.bind(value).node), is_condition=True)
        return self._operation(node)

    def _operation(self, node: Call) -> Variable:
        function, (first, *others) = node.function, node.arguments
        if function in ("and", "or", "not"):
            arguments = [self.condition(item) for item in node.arguments]
        elif function in (*nodes.COMPARISONS, "in"):
            items = others[0].arguments if function == "in" else others  # type: ignore[union-attr]
            arguments = self._compared(function, first, list(items))
        else:
            bound = [self.bind(item) for item in node.arguments]
            arguments = [*map(self._as_number, bound, node.arguments)]
            dates = [item.is_date for item in bound]
            if function == "days" and not all(dates):
                cause = 'days() takes dates. Give this column type = "date" in the schema.'
                raise error_at(node.arguments[dates.index(False)].at, cause)
            if function == "-" and all(dates):
                return _result(call("days", *reversed(arguments)))
            is_shifted = function in ("+", "-") and sum(dates) == 1
            is_date = is_shifted or (function in ("min", "max") and all(dates))
            return _result(call(function, *arguments), is_date=is_date)
        return _result(call(function, *arguments), is_condition=function in CONDITIONS)

    def condition(self, node: Node) -> Node:
        bound = self.bind(node)
        if bound.levels is not None or bound.is_date:
            raise error_at(node.at, "This is no condition. Compare it with a value.")
        return bound.node

    def number(self, node: Node) -> Node:
        return self._as_number(self.bind(node), node)

    def _as_number(self, bound: Variable, node: Node) -> Node:
        if bound.levels is None:
            return bound.node
        if isinstance(node, Text):
            if "," in node.value or (number := to_number(node.value)) is None:
                cause = "The value should be a number, with a point before its decimals."
                raise error_at(node.at, cause)
            return Constant(number)
        if not bound.has_numeric_codes:
            raise error_at(
                node.at,
                "This is a category whose codes are words, or differ between sites, so compare "
                "it with ==, != or `in` only.",
            )
        return Name(bound.name)

    def _compared(self, function: str, first: Node, items: list[Node]) -> list[Node]:
        if isinstance(first, Text) and function in ("==", "!="):
            first, items = items[0], [first]
        left = self.bind(first)
        if left.levels is not None and function in ("==", "!=", "in"):
            return [left.node, *(self._level(left, item) for item in items)]
        if left.is_date:
            for item in items:
                if not isinstance(item, Text) and not self.bind(item).is_date:
                    raise error_at(item.at, 'Compare a date with a date, such as "2020-12-31".')
            dates = (self._date(i) if isinstance(i, Text) else self.number(i) for i in items)
            return [left.node, *dates]
        return [self._as_number(left, first), *map(self.number, items)]

    def _level(self, category: Variable, node: Node) -> Node:
        written = node.at.text if node.at else nodes.to_text(node)
        text = node.value if isinstance(node, Text) else written.strip("`")
        if (level := category.level_named(text)) is None:
            raise error_at(node.at, category.no_such_level(text))
        return Constant((category.levels or ()).index(level))

    def _date(self, node: Node) -> Node:
        try:
            day = datetime.date.fromisoformat(node.value if isinstance(node, Text) else "")
        except ValueError:
            raise error_at(node.at, 'Write a date in quotes, as in "2020-12-31".') from None
        return Constant((day - _EPOCH).days)

    def _cut(self, value: Node, cuts: Node, labels: list[Node]) -> Variable:
        numbers = constant_numbers(cuts, "cut points")
        ends = [nodes.number_text(number) for number in numbers]
        inner = (f"{low} to <{high}" for low, high in itertools.pairwise(ends))
        levels = (f"<{ends[0]}", *inner, f"{ends[-1]}+")
        for given in labels:
            items = given.arguments if isinstance(given, Call) else ()
            texts = tuple(item.value for item in items if isinstance(item, Text))
            if not len(set(texts)) == len(items) == len(levels):
                raise error_at(given.at, f"List {len(levels)} different names, each in quotes.")
            levels = texts
        return _result(call("bin", self.number(value), *numbers), levels)

    def _choice(self, function: str, tests: list[Node], options: list[Node]) -> Variable:
        bound = [self.bind(option) for option in options]
        if any(item.levels is None for item in bound):
            values = map(self._as_number, bound, options)
            is_date = all(item.is_date for item in bound)
            return _result(call(function, *tests, *values), is_date=is_date)
        levels = tuple(dict.fromkeys(level for item in bound for level in item.levels or ()))
        recoded = []
        for item in bound:
            pairs = [(old, levels.index(level)) for old, level in enumerate(item.levels or ())]
            recoded.append(call("recode", item.node, *itertools.chain(*pairs)))
        return _result(call(function, *tests, *recoded), levels)
