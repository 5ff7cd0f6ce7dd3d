"""Goes through a study's expressions, to learn what each column of the files has to hold."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.rehearsal.columns import OTHER, WORD, Column
from fedcomp.analytics.study.variables import Holds
from fedcomp.expressions.nodes import COMPARISONS, Call, Constant, Name, Node, call, walk
from fedcomp.expressions.sources import columns_in
from fedcomp.tables import links
from fedcomp.tables.links import MAIN, Link, Term
from fedcomp.tables.schema import CATEGORY, DATE, NUMBER, ColumnRule
from fedcomp.tables.spelling import name_key, to_number

# A row's site is made up like any other category.
SITE = "site"
_ONE_OF_ITS_VALUES = ("first", "last", "min", "max", "mean", "sum")
# Each of these gives 0 or 1, a count or a time if its arguments do.
_KEEP_THEIR_KIND = ("min", "max", "coalesce", "*")


def key_of(table: str, name: str) -> str:
    return f"{table}.{name_key(name)}"


@attrs.frozen(eq=False)
class Linked:
    """A column that is derived from another table, in terms of the survey's columns."""

    table: str
    take: str
    conditions: tuple[Node, ...]
    value: Node
    order: Node

    @property
    def reads(self) -> frozenset[str]:
        return frozenset().union(*map(columns_in, (*self.conditions, self.value, self.order)))


def constant(node: Node) -> float | None:
    match node:
        case Constant(value):
            return value
        case Call("neg", (Constant(value),)):
            return -value
    return None


class Survey:
    """In a tree that `translate` returns, each name is a key of `columns`, and holds numbers.

    `margins` are the differences that should be positive in some rows and negative in others.
    Each of `preferred` should be positive in nearly all, and each of `rules` is never false.
    """

    def __init__(self, plan: StudyPlan) -> None:
        self.schema = plan.schema
        self.columns = {SITE: Column(MAIN, SITE, ColumnRule(), plan.sites)}
        self.linked: dict[str, Linked] = {}
        self.margins: dict[Node, None] = {}
        self.preferred: dict[Node, None] = {}
        self.rules: dict[Node, None] = {}
        self._translated: dict[Node, Node] = {}
        # A word must be known before any test of its column is translated.
        for term in (term for link in self.schema.linked.values() for term in link.terms.values()):
            column = self.column(term.column, term.table)
            if term.use in (links.CODES, links.PREFIXES) and not column.levels:
                column.words = [*dict.fromkeys([*column.words, *term.items, OTHER])]
                ending = "…" if term.use == links.PREFIXES else ""
                tested = (f"{item}{ending}" for item in term.items)
                column.tested_for = [*dict.fromkeys([*column.tested_for, *tested])]
            column.is_number |= term.use in (links.VALUE, links.AMONG)
        for name in self.schema.linked:
            self._link(name)
        for table, schema in {MAIN: self.schema, **self.schema.tables}.items():
            for name in (*schema.names, *schema.columns, *filter(None, [schema.id])):
                self.column(name, table)
            for own in (schema, *map(schema.at, schema.sites)):
                for name in (n for n, rule in own.columns.items() if "%y" in (rule.format or "")):
                    self.column(name, table).has_short_years = True

    def column(self, name: str, table: str = MAIN) -> Column:
        if (key := key_of(table, name)) not in self.columns:
            schema = self.schema if table == MAIN else self.schema.tables[table]
            rule = schema.rule(name)
            rule = attrs.evolve(rule, missing=(*rule.missing, *schema.missing))
            column = Column(
                table, schema.declared_name(name) or name, rule, (*(rule.levels or ()),)
            )
            column.is_date = rule.type == DATE
            if rule.type == CATEGORY and not rule.levels:
                column.words = ["one", OTHER]
            self.columns[key] = column
        return self.columns[key]

    def _link(self, name: str) -> Link | None:
        link, key = self.schema.link(name), key_of(MAIN, name)
        if link and key not in self.linked:

            def bound(node: Node | None) -> Node:
                match node:
                    case Name(term):
                        return self._term(link.terms[term])
                    case Call(function, arguments):
                        return Call(function, tuple(map(bound, arguments)))
                return node or Constant(0)

            conditions = tuple(map(bound, link.conditions))
            own = Linked(link.table, link.take, conditions, bound(link.value), bound(link.order))
            self.linked[key] = own
            for node in (*conditions, own.value):
                self._find_dates(node)
                # A row is put beside the patient's own value when it is drawn, with no tuning.
                if node is own.value or all(
                    self.columns[k].table != MAIN for k in columns_in(node)
                ):
                    self.learn(node)
            for condition in conditions:
                self.expect(condition, Holds.FLAG)
        return link

    def _term(self, term: Term) -> Node:
        column = self.column(term.column, term.table)
        if term.table == MAIN:
            self._link(term.column)
        name = Name(key_of(term.table, term.column))
        value = self._level(column) if column.levels and term.table == MAIN else name
        if term.use in (links.VALUE, links.LEVEL):
            return value if term.use == links.LEVEL else name
        if term.use == links.IS_MISSING:
            return call("missing", name)
        if term.use == links.AMONG:
            return call("in", name, *term.items)
        codes = column.rule.levels or {word: (word,) for word in column.words}
        prefixes = tuple(str(item).lower() for item in term.items)
        chosen = [
            float(index if column.levels else WORD * (index + 1))
            for index, (level, own) in enumerate(codes.items())
            if level in term.items
            or (term.use == links.PREFIXES and (*own, level)[0].lower().startswith(prefixes))
        ]
        return call("in", value, *chosen or [-1.0])

    def _find_dates(self, root: Node) -> None:
        """In another table a column may have no type, and yet be used as a date."""

        def is_date(node: Node) -> bool:
            match node:
                case Name(key):
                    return self.columns[key].is_date
                case Call("+" | "-", (left, right)):
                    return is_date(left) != is_date(right)
            # A date that was written in quotes has lost its place in the text.
            return isinstance(node, Constant) and node.at is None

        for node, _ in walk(root):
            match node:
                case Call("days" | "-" | "<" | "<=" | ">" | ">=" as function, arguments):
                    if function == "days" or any(map(is_date, arguments)):
                        for each in arguments[: 1 if function == "-" else 2]:
                            if isinstance(each, Name) and not self.columns[each.name].rule.type:
                                self.columns[each.name].is_date = True

    def _level(self, column: Column) -> Node:
        name, link = Name(key_of(MAIN, column.name)), self._link(column.name)
        if link is None:
            return name
        if link.rule.levels:
            pairs = [*enumerate(map(column.rule.level_named, link.rule.levels))]
        else:
            levels = (column.rule.levels or {}).items()
            pairs = [(to_number(code), level) for level, own in levels for code in own]  # type: ignore[misc]
        known = [(old, column.levels.index(new)) for old, new in pairs if old is not None and new]
        return self._recode(name, [Constant(item) for pair in known for item in pair])

    def _recode(self, value: Node, pairs: Sequence[Node]) -> Node:
        """A value that is not listed stops a site, and only makes a made-up row be drawn again."""
        self.rules[is_listed := call("in", value, *pairs[::2])] = None
        return call("recode", call("only_if", value, is_listed), *pairs)

    def translate(self, node: Node) -> Node:
        if node not in self._translated:
            self._translated[node] = self._translate(node)
        return self._translated[node]

    def _translate(self, node: Node) -> Node:
        match node:
            case Name(name):
                column = self.column(name)
                column.is_number = True
                if not column.levels or self._link(name):
                    return Name(key_of(MAIN, name))
                codes = [to_number(own[0]) or 0 for own in (column.rule.levels or {}).values()]
                pairs = [item for pair in enumerate(codes) for item in pair]
                return call("recode", Name(key_of(MAIN, name)), *pairs)
            case Call("level", (Name(name),)):
                return self._level(self.column(name))
            case Call("site"):
                return Name(SITE)
            case Call("recode", (value, *pairs)):
                return self._recode(self.translate(value), pairs)
            case Call(function, arguments):
                return Call(function, tuple(map(self.translate, arguments)))
        return node

    def learn(self, root: Node) -> None:
        for node, _ in walk(root):
            match node:
                case Call("in", (value, *items)):
                    for item in items:
                        self._compare(value, item, is_equality=True)
                case Call("bin", (value, *cuts)):
                    for cut in cuts:
                        self._compare(value, cut)
                case Call("and" | "or" | "not", tests):
                    for test in tests:
                        self.expect(test, Holds.FLAG)
                case Call("if_else", (test, _, _)):
                    self.expect(test, Holds.FLAG)
                case Call("missing", (value,)) | Call("coalesce", (value, *_)):
                    for key in columns_in(value):
                        self.columns[key].is_tested_for_gaps = True
                case Call("days", (_, _)):
                    self.preferred[node] = None
                case Call("log" | "log2" | "log10" | "sqrt", (value,)) | Call("/", (_, value)):
                    self.preferred[value] = None
                case Call("exp", (value,)):
                    self.preferred[call("-", 3, value)] = None
                case Call(function, (left, right)) if function in COMPARISONS:
                    self._compare(left, right, function in ("==", "!="))

    def _compare(self, left: Node, right: Node, is_equality: bool = False) -> None:
        if constant(left) is not None:
            left, right = right, left
        if (value := constant(right)) is None:
            self.margins[call("-", left, right)] = None
        else:
            self.pass_through(left, value, is_equality)

    def pass_through(self, node: Node, value: float, is_equality: bool = False) -> None:
        """Asks that `node` equal `value` in some rows, or else that it lie on both sides of it."""
        if abs(value) >= WORD:
            return
        match node:
            case Name(key):
                column, link = self.columns[key], self.linked.get(key)
                (column.codes if is_equality else column.thresholds).add(value)
                if link and link.take in _ONE_OF_ITS_VALUES:
                    self.pass_through(link.value, value, is_equality)
            case Call("coalesce", options) | Call("if_else", (_, *options)):
                for option in options:
                    self.pass_through(option, value, is_equality)
            case Call("recode" | "bin" | "in" | "missing" | "and" | "or" | "not"):
                pass
            case Call(function, arguments) if function not in COMPARISONS:
                if inner := _undone(function, arguments, value):
                    self.pass_through(*inner, is_equality)
                else:
                    self.margins[call("-", node, value)] = None

    def restrict(self, node: Node, values: tuple[float, ...]) -> None:
        for value in values:
            self.pass_through(node, value, is_equality=True)
        if isinstance(node, Name):
            self.columns[node.name].allowed = values

    def expect(self, node: Node, kind: Holds) -> None:
        match node:
            case Name(key) if link := self.linked.get(key):
                if link.take in _ONE_OF_ITS_VALUES:
                    self.expect(link.value, kind)
            case Name(key):
                column = self.columns[key]
                if column.rule.type in (None, NUMBER) and not column.is_date:
                    column.holds = min(kind, column.holds or kind, key=[*Holds].index)
            case Call("if_else", (_, *options)):
                for option in options:
                    self.expect(option, kind)
            case Call(function, arguments) if function in _KEEP_THEIR_KIND or (
                function == "+" and kind == Holds.COUNT
            ):
                for argument in arguments:
                    self.expect(argument, kind)
            case Call("/", (value, Constant())) if kind == Holds.TIME:
                self.expect(value, kind)
            case _ if kind == Holds.FLAG:
                self.restrict(node, (0.0, 1.0))
            case _:
                self.preferred[node] = None


def _undone(function: str, arguments: Sequence[Node], result: float) -> tuple[Node, float] | None:
    """The one argument that is no constant, and what it is when the function gives `result`."""
    first, second = [*map(constant, arguments), None][:2]
    with np.errstate(all="ignore"):
        value = np.float64(result)
        if second is not None and len(arguments) == 2:
            inverses = {"+": value - second, "-": value + second, "round": value}
            inverses |= {"*": value / second, "/": value * second}
        elif first is not None:
            inverses = {"+": value - first, "-": first - value, "*": value / first}
        elif len(arguments) == 1:
            inverses = {"neg": -value, "log": np.exp(value), "log2": 2**value, "log10": 10**value}
            inverses |= {"sqrt": value * value, "floor": value, "ceil": value, "round": value}
        else:
            return None
    found = float(inverses.get(function, math.nan))
    return (arguments[first is not None], found) if math.isfinite(found) else None
