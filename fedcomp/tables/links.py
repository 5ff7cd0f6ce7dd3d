"""A column that is derived from another table, as a study file states it.

Everything here follows from the file alone, so a review can say what each such column reads.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import Call, Constant, Name, Node, Text, call, error_at
from fedcomp.expressions.parsing import Parser
from fedcomp.tables import documents as check
from fedcomp.tables.rules import CATEGORY, DATE, IGNORE, NUMBER, ColumnRule
from fedcomp.tables.spelling import name_key

# What stands for the table of patients, in `Link.reads` and before a name, as in main.date.
MAIN = "main"
# How a term reads its column.
VALUE, LEVEL, AMONG, CODES, PREFIXES, IS_MISSING = range(6)

_TAKES = {
    "first": "the first {value} by {order} (the least, if several tie)",
    "last": "the last {value} by {order} (the greatest, if several tie)",
    "min": "the least {value}",
    "max": "the greatest {value}",
    "mean": "the mean of {value}",
    "sum": "the sum of {value}",
    "count": "the number",
    "any": "whether there is any",
}
_CONDITIONS = (*nodes.COMPARISONS, "in", "and", "or", "not", "missing", "starts_with")
_EPOCH = datetime.date(1970, 1, 1)


@attrs.frozen
class Term:
    """One use of a column: its number or its level's index, or a test of it against `items`."""

    table: str
    column: str
    use: int = VALUE
    items: tuple[Any, ...] = ()


@attrs.frozen(eq=False)
class Link:
    """In `value`, `order` and the `conditions`, each name is a key of `terms`.

    `written` has `value`, `order` and `where` as text. `rule` is what the result is known to be.
    `unsure` has the names that were given to the main table only because it alone declares them.
    """

    name: str
    table: str
    take: str
    written: Mapping[str, str]
    terms: Mapping[str, Term]
    conditions: tuple[Node, ...]
    value: Name | None
    order: Name | None
    rule: ColumnRule
    unsure: frozenset[str]

    @property
    def reads(self) -> dict[str, tuple[str, ...]]:
        """The columns of its table and of MAIN, apart from the ids. Those of MAIN may be linked."""
        pairs = dict.fromkeys((term.table, term.column) for term in self.terms.values())
        return {own: tuple(c for table, c in pairs if table == own) for own in (self.table, MAIN)}

    def describe(self) -> str:
        """As in "the greatest result among the patient's rows of labs where test == "crp""."""
        joint = "of" if self.value is None else "among"
        where = f" where {self.written['where']}" if "where" in self.written else ""
        what = _TAKES[self.take].format_map(self.written)
        return f"{what} {joint} the patient's rows in {self.table}{where}"


@attrs.frozen
class Side:
    """What a schema says of one table. `rule` gives None for a column that it does not declare."""

    rule: Callable[[str], ColumnRule | None]
    is_id: Callable[[str], bool]


def _parse(text: Any, origin: str) -> Node:
    if not isinstance(text, str):
        raise InvalidValueError(f"{origin} should be a column or an expression, in quotes.")
    parser = Parser(text, origin, ("starts_with",))
    root = parser.expression()
    parser.expect("end", "an operator, or the end. Put `backticks` around a name with spaces")
    return root


def formulas_used(derive: Mapping[str, Any]) -> set[str]:
    """The entries of [derive] that are linked, and the formulas that those name, however deep."""
    used = {name for name, entry in derive.items() if isinstance(entry, dict)}
    waiting, names = list(used), {name_key(name): name for name in derive}
    while waiting:
        entry = derive[name := waiting.pop()]
        parts = entry if isinstance(entry, dict) else {"": entry}
        for key in parts.keys() & {"", "where"}:
            for node, _ in nodes.walk(_parse(parts[key], f"derive.{name}.{key}".rstrip("."))):
                text = node.name.removeprefix(f"{MAIN}.") if isinstance(node, Name) else ""
                if (found := names.get(name_key(text))) and found not in used:
                    used.add(found)
                    waiting.append(found)
    return used


def parse_link(
    name: str, entry: Any, sides: Mapping[str, Side], formulas: Mapping[str, str]
) -> Link:
    """`formulas` has the text of the main table's derived columns, by `name_key`."""
    what = f"derive.{name}"
    check.mapping(entry, what, ("from", "take", "value", "order", "where"))
    table = entry.get("from")
    if not isinstance(table, str) or table == MAIN or table not in sides:
        raise InvalidValueError(f'{what}.from should name a table, as "labs" does [tables.labs].')
    take = check.choice(entry.get("take"), f"{what}.take", _TAKES)
    for key in ("value", "order"):
        if (is_needed := f"{{{key}}}" in _TAKES[take]) != (key in entry):
            verb = "needs" if is_needed else "has no"
            raise InvalidValueError(f'{what}: take = "{take}" {verb} `{key}`.')
    trees = {key: _parse(entry[key], f"{what}.{key}") for key in entry.keys() - {"from", "take"}}
    binder = _Binder(name, table, sides, formulas)
    value, rule = binder.own_column(trees["value"]) if "value" in trees else (None, _FLAG)
    if (rule.levels and take in ("mean", "sum")) or (rule.type == DATE and take == "sum"):
        raise error_at(trees["value"].at, f"A {rule.type} has no {take}.")
    if rule.levels:
        levels = {level: (level,) for level in rule.levels}
        rule = ColumnRule(
            CATEGORY, levels=levels, reference=rule.level_named(rule.reference or " ")
        )
    elif take in ("count", "sum", "mean"):
        rule = ColumnRule(rule.type or NUMBER, step=1.0 if take == "count" else None)
    else:
        rule = ColumnRule(rule.type or NUMBER, bounds=rule.bounds, step=rule.step)
    order = binder.own_column(trees["order"])[0] if "order" in trees else None
    conditions = _conjuncts(binder.condition(trees["where"])) if "where" in trees else []
    written = {key: nodes.to_text(tree) for key, tree in trees.items()}
    terms = {key: term for term, key in binder.keys.items()}
    return Link(
        name,
        table,
        take,
        written,
        terms,
        tuple(conditions),
        value,
        order,
        rule,
        frozenset(binder.unsure),
    )


def _conjuncts(node: Node) -> list[Node]:
    if isinstance(node, Call) and node.function == "and":
        return [part for argument in node.arguments for part in _conjuncts(argument)]
    return [node]


_NUMBER, _DATE = ColumnRule(NUMBER), ColumnRule(DATE)
_FLAG = ColumnRule(NUMBER, bounds=(0.0, 1.0), step=1.0)


class _Binder:
    """Finds each name's table, and turns each test of codes into a term of its own."""

    def __init__(
        self, name: str, table: str, sides: Mapping[str, Side], formulas: Mapping[str, str]
    ) -> None:
        self._name, self._table, self._sides, self._formulas = name, table, sides, formulas
        self._inside: list[str] = []
        self._parts = 0
        self.unsure: set[str] = set()
        self.keys: dict[Term, str] = {}

    def _find(self, node: Name) -> tuple[str, str, ColumnRule]:
        """A name is of the other table, unless only the main one declares it."""
        tables, name = [MAIN] if self._inside else [self._table, MAIN], node.name
        if (parts := name.partition("."))[2] and parts[0] in tables:
            tables, name = [parts[0]], parts[2]
        # A column cannot be derived from itself, so `result` can be the last of a table's `result`.
        tables = tables[:1] if name_key(name) == name_key(self._name) else tables
        declared = [table for table in tables if self._sides[table].rule(name) is not None]
        if len(declared) > 1:
            cause = f"Both tables declare {name}. Write {self._table}.{name} or {MAIN}.{name}."
            raise error_at(node.at, cause)
        table = (declared or tables)[0]
        rule = self._sides[table].rule(name) or ColumnRule()
        if table != tables[0]:
            self.unsure.add(name)
        if self._sides[table].is_id(name):
            raise error_at(
                node.at, f"{name} identifies patients, so it serves only to join tables."
            )
        if rule.type == IGNORE:
            raise error_at(node.at, f'{name} is needed, but its type is "ignore".')
        return table, name, rule

    def _term(self, term: Term) -> Name:
        return Name(self.keys.setdefault(term, str(len(self.keys))))

    def _column(self, node: Node) -> tuple[str, str, ColumnRule] | None:
        """None unless it is a column, of a file or linked."""
        found = self._find(node) if isinstance(node, Name) else None
        return (
            None if found and found[0] == MAIN and name_key(found[1]) in self._formulas else found
        )

    def own_column(self, node: Node) -> tuple[Name, ColumnRule]:
        """The rules on disclosure must see any arithmetic, so it belongs in a formula."""
        if not isinstance(node, Name) or node.name.startswith(f"{MAIN}."):
            cause = f"Name a column of {self._table}. Another entry of [derive] can work on it."
            raise error_at(node.at, cause)
        name = f"{self._table}.{node.name.removeprefix(f'{self._table}.')}"
        bound, rule = self.bind(attrs.evolve(node, name=name))
        assert isinstance(bound, Name)
        return bound, rule

    def bind(self, node: Node) -> tuple[Node, ColumnRule]:
        self._parts += 1
        if self._parts > 5 * nodes.MAX_NODES or len(self._inside) > 8:
            raise error_at(
                node.at, "This is derived from itself, or through too many other columns."
            )
        if found := self._column(node):
            table, name, rule = found
            if rule.type == CATEGORY and not rule.levels:
                raise error_at(node.at, f"To take {name} as a value, list its `levels`.")
            return self._term(Term(table, name, LEVEL if rule.levels else VALUE)), rule
        match node:
            case Constant():
                return node, _NUMBER
            case Name():
                _, name, rule = self._find(node)
                if rule.levels:
                    raise error_at(node.at, f"{name} is a derived category. Use its formula here.")
                self._inside.append(name)
                bound = self.bind(_parse(self._formulas[name_key(name)], f"derive.{name}"))
                self._inside.pop()
                return bound
            case Text(text) | Call("date", (Text(text),)):
                if (day := _day(text)) is None:
                    cause = (
                        'Compare text with a column, by == or `in`. Write a date as "2020-12-31".'
                    )
                    raise error_at(node.at, cause)
                return Constant(day), _DATE
            case Call("cut" | "date" | "list"):
                raise error_at(node.at, "This cannot be used in a column from another table.")
        return self._test(node) or self._operation(node)

    def number(self, node: Node) -> tuple[Node, ColumnRule]:
        bound, rule = self.bind(node)
        if rule.levels:
            raise error_at(node.at, "This is a category, so compare it with a level in quotes.")
        return bound, rule

    def condition(self, node: Node) -> Node:
        bound, rule = self.number(node)
        if rule.type == DATE:
            raise error_at(node.at, "This is no condition. Compare it with a value.")
        return bound

    def _test(self, node: Call) -> tuple[Node, ColumnRule] | None:
        """Binds a test of a column against constants, or returns None for anything else."""
        function, (first, *others) = node.function, node.arguments
        if function not in ("==", "!=", "in", "missing", "starts_with"):
            return None
        if function in ("==", "!=") and isinstance(first, Text | Constant):
            first, others = others[0], [first]
        items = _flat(others)
        texts = [text for item in items if (text := _literal(item)) is not None]
        found = self._column(first) if len(texts) == len(items) else None
        if function == "starts_with" and not (found and texts):
            raise error_at(node.at, 'Write starts_with(column, "E11"), or give it a list of codes.')
        if found is None:
            return None
        table, name, rule = found
        is_quantity = rule.type in (NUMBER, DATE) or (
            not rule.type and any(_day(text) is not None for text in texts)
        )
        if function == "starts_with":
            term = Term(table, name, PREFIXES, tuple(texts))
        elif rule.levels and items:
            for item, text in zip(items, texts, strict=True):
                if rule.level_named(text) is None:
                    cause = f"{name} has no level {text!r}. It has: {', '.join(rule.levels)}."
                    raise error_at(item.at, cause)
            term = Term(table, name, CODES, tuple(map(rule.level_named, texts)))
        elif function == "missing":
            term = Term(table, name, IS_MISSING)
        elif rule.type in (None, NUMBER) and all(map(_is_short_number, items)):
            term = Term(table, name, AMONG, tuple(map(float, texts)))
        elif is_quantity:
            return None
        else:
            term = Term(table, name, CODES, tuple(texts))
        return call("not", self._term(term)) if function == "!=" else self._term(term), _FLAG

    def _operation(self, node: Call) -> tuple[Node, ColumnRule]:
        function = node.function
        if function in ("and", "or", "not"):
            return call(function, *map(self.condition, node.arguments)), _FLAG
        items = _flat(list(node.arguments)) if function == "in" else node.arguments
        arguments, rules = zip(*map(self.number, items), strict=True)
        types = [rule.type for rule in rules]
        if function in (*nodes.COMPARISONS, "in") and {DATE, NUMBER} <= set(types):
            raise error_at(node.at, 'Compare a date with a date, such as "2020-12-31".')
        if function in _CONDITIONS:
            return call(function, *arguments), _FLAG
        chosen = types[1:] if function == "if_else" else types
        if function in ("min", "max", "coalesce", "floor", "if_else"):
            rule = _DATE if DATE in chosen else _NUMBER if NUMBER in chosen else ColumnRule()
        elif function in ("+", "-") and None in types:
            # A column of no declared type may hold dates, and only a site can tell.
            rule = ColumnRule()
        else:
            rule = _DATE if function in ("+", "-") and types.count(DATE) == 1 else _NUMBER
        return call(function, *arguments), rule


def _flat(items: list[Node]) -> list[Node]:
    return [
        part
        for item in items
        for part in (
            item.arguments if isinstance(item, Call) and item.function == "list" else [item]
        )
    ]


def _literal(node: Node) -> str | None:
    """A number is taken as it was written, since a code can have more digits than a float."""
    match node:
        case Text(text):
            return text
        case Constant(value):
            return node.at.text if node.at and node.at.text.isdigit() else nodes.number_text(value)
        case Call("neg", (Constant() as constant,)):
            return f"-{_literal(constant)}"
    return None


def _is_short_number(node: Node) -> bool:
    return not isinstance(node, Text) and abs(float(_literal(node) or 0)) < 2**53


def _day(text: str) -> int | None:
    try:
        return (datetime.datetime.strptime(text, "%Y-%m-%d").date() - _EPOCH).days
    except ValueError:
        return None
