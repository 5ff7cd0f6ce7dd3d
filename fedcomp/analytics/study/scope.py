"""The columns that one analysis can name: the sites' own, the derived ones, and `site`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs

from fedcomp.analytics.notices import Notice
from fedcomp.analytics.study.binding import Binder, sure_names
from fedcomp.analytics.study.file import Found, Header, StudyFile
from fedcomp.analytics.study.phrases import Phrase, read_phrase
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions import nodes
from fedcomp.expressions.nodes import Call, Name, Node, Text, call, error_at
from fedcomp.expressions.sources import columns_in
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, NUMBER
from fedcomp.tables.spelling import level_of, matching_names, name_key, to_number

SITE = "site"


class Columns:
    """What a study file says of the sites' columns. One that it does not describe is a number."""

    def __init__(self, file: StudyFile) -> None:
        self.file, self.header = file, file.header or Header()
        self.found = {
            name_key(name): (name, each) for name, each in (self.header.found or {}).items()
        }
        self._derived = {name_key(name): name for name in file.derive}
        self._recoded = {
            name_key(name)
            for override in file.schema.sites.values()
            for name, rule in override.get("columns", {}).items()
            if "levels" in rule
        }

    def derived_name(self, name: str) -> str | None:
        return self._derived.get(name_key(name))

    def is_declared(self, name: str) -> bool:
        return bool(self.file.schema.declared_name(name) or self.derived_name(name))

    def spellings(self, name: str) -> Iterator[str]:
        """How the study file, or else the sites, spell the column."""
        yield from filter(None, (self.file.schema.declared_name(name), self.derived_name(name)))
        if found := self.found.get(name_key(name)):
            yield found[0]

    def exists(self, name: str) -> bool:
        return any(self.spellings(name))

    def is_meant_by(self, text: str) -> bool:
        """Names match without their hyphens, but `-age` is not `age`, nor `dose-1` `dose1`."""
        if any(each.count("-") == text.count("-") for each in self.spellings(text)):
            return True
        parts = (part.strip() for part in text.split("-"))
        is_arithmetic = all(not p or to_number(p) is not None or self.exists(p) for p in parts)
        return self.exists(text) and not ("-" in text and is_arithmetic)

    def settle(self, names: Sequence[Name], categorical: Sequence[str], everything: bool) -> None:
        """Is told what an analysis will use. While a schema is drafted, this asks the sites."""

    def describable(self) -> list[str]:
        if self.header.found is not None:
            return [name for name, _ in self.found.values()]
        schema = self.file.schema
        declared = [
            name for name in (*schema.names, *schema.columns) if not self.derived_name(name)
        ]
        return [name for name in declared if schema.rule(name).type != IGNORE]

    def variable(self, name: str, is_categorical: bool) -> Variable:
        schema = self.file.schema
        rule = schema.rule(name)
        name, found = self.found.get(name_key(name), (name, Found(rule.type or NUMBER)))
        name = schema.declared_name(name) or name
        if rule.type == IGNORE:
            raise InvalidValueError(f'{name} is needed, but its type is "ignore".')
        plain = Variable(name, rule.label or name, rule=rule, is_date=found.type == DATE)
        if not (rule.levels or found.type == CATEGORY or (is_categorical and not plain.is_date)):
            return plain
        if not (levels := rule.levels or {level: (level_of(level),) for level in found.levels}):
            raise InvalidValueError(f"To use {name} as a category, list its `levels` in a schema.")
        is_numeric = all(to_number(code) is not None for own in levels.values() for code in own)
        is_numeric = is_numeric and name_key(name) not in self._recoded
        return attrs.evolve(
            plain,
            levels=tuple(levels),
            is_open=not rule.levels,
            rule=attrs.evolve(rule, levels=levels),
            has_numeric_codes=is_numeric,
            is_ordered=found.ordered or is_numeric,
        )


class Scope:
    """Gives the names in one analysis's options their meaning. `notices` go with its result."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self.file = columns, columns.file
        self._binder = Binder(self._find)
        self._made: dict[str, Variable] = {}
        self._making: list[str] = []
        self._categorical: set[str] = set()
        self.notices: dict[Notice, None] = {}

    @property
    def sites(self) -> tuple[str, ...]:
        return self._columns.header.sites or ()

    @property
    def variables(self) -> list[Variable]:
        """The columns that have been named so far, whether derived or not."""
        return list(self._made.values())

    def read(self, text: str, origin: str) -> Phrase:
        return read_phrase(text, origin, self._columns.is_meant_by)

    def expect(
        self, used: Iterable[Node], categorical: Iterable[str] = (), *, everything: bool = False
    ) -> None:
        """Says which columns hold codes, and lets the sites be asked about all of them at once."""
        categorical = list(categorical)
        self._categorical |= set(map(name_key, categorical))
        derived = self.file.derive if everything else ()
        wanted: dict[Name, None] = {}
        for node in (*used, *self.file.include.values(), *map(Name, [*categorical, *derived])):
            self._want(node, wanted, set())
        self._columns.settle([*wanted], categorical, everything)

    def _want(self, node: Node, wanted: dict[Name, None], seen: set[str]) -> None:
        for name in sure_names(node):
            if not (derived := self._columns.derived_name(name.name)):
                if not self.is_site(name.name):
                    wanted.setdefault(name)
            elif derived not in seen:
                seen.add(derived)
                self._want(self.file.derive[derived], wanted, seen)

    def is_site(self, name: str) -> bool:
        """`site` is the row's site, unless the files have such a column."""
        return name_key(name) == SITE and not self._columns.exists(name)

    def means_the_sites(self, name: str) -> bool:
        """In strata() and as a cluster, `site` is a column only if the schema declares it."""
        return name_key(name) == SITE and not self._columns.is_declared(name)

    def site(self) -> Variable:
        if not self.sites:
            raise InvalidValueError("To use `site` as a column, list the study's `sites`.")
        return Variable(SITE, SITE, self.sites, value=Call("site", tuple(map(Text, self.sites))))

    def _find(self, name: Name) -> Variable:
        key = name_key(name.name)
        if key in self._made:
            return self._made[key]
        if derived := self._columns.derived_name(name.name):
            if key in self._making or len(self._making) > nodes.MAX_DEPTH:
                cause = f"{name.name} is derived from itself, or through too many other columns."
                raise error_at(name.at, cause)
            self._making.append(key)
            self._made[key] = self._derive(derived)
            self._making.pop()
        elif self.is_site(name.name):
            self._made[key] = self.site()
        elif self.is_id(name.name):
            cause = f"{name.name} identifies patients, so it serves only to count and cluster them."
            raise error_at(name.at, cause)
        else:
            is_categorical = key in self._categorical
            self._columns.settle([name], [name.name] if is_categorical else [], False)
            self._made[key] = self._columns.variable(name.name, is_categorical)
        return self._made[key]

    def is_id(self, name: str) -> bool:
        return self.file.schema.is_id(name)

    def _derive(self, name: str) -> Variable:
        node, rule = self.file.derive[name], self.file.schema.rule(name)
        bound = self._binder.bind(node)
        value, levels = _checked(bound.node, node), bound.levels
        if rule.levels:
            pairs: list[tuple[float | None, str | None]]
            if levels:
                pairs = [(old, rule.level_named(level)) for old, level in enumerate(levels)]
            else:
                truths = {"false": 0.0, "true": 1.0}
                codes = [(code, level) for level, own in rule.levels.items() for code in own]
                pairs = [(truths.get(code, to_number(code)), level) for code, level in codes]
            levels, flat = tuple(rule.levels), []
            for old, level in pairs:
                if old is None or level is None:
                    raise error_at(node.at, f"The `levels` of {name} are not the values of this.")
                flat += [old, levels.index(level)]
            value = call("recode", value, *flat)
        elif levels is None and (rule.reference or name_key(name) in self._categorical):
            if not bound.is_condition:
                raise error_at(node.at, f"To use {name} as a category, list its `levels`.")
            levels = ("0", "1")
        return Variable(
            name,
            rule.label or name,
            levels,
            rule=rule,
            value=value,
            is_condition=bound.is_condition and levels is None,
            is_date=bound.is_date or rule.type == DATE,
        )

    def bind(self, phrase: Phrase) -> Variable:
        """Returns what a table or a model can hold, which a date is not."""
        bound = self._binder.bind(phrase.node)
        if bound.is_date:
            raise InvalidValueError(f"{phrase.text} holds dates. Use the days between two dates.")
        if isinstance(phrase.node, Name):
            return bound
        _checked(bound.node, phrase.node)
        return attrs.evolve(bound, name=phrase.text, label=phrase.text, opposite=phrase.opposite)

    def variable(self, text: str, origin: str = "", *, is_category: bool = False) -> Variable:
        """Reads an option and binds it. With `is_category`, a column's numbers are codes."""
        phrase = self.read(text, origin)
        is_code = is_category and isinstance(phrase.node, Name)
        self.expect([phrase.node], [phrase.text] if is_code else [])
        return self.bind(phrase)

    def column(self, name: str) -> Variable:
        return self.bind(Phrase.of(Name(name)))

    def condition(self, node: Node) -> Node:
        return _checked(self._binder.condition(node), node)

    def describable(self) -> list[Variable]:
        """Every column that `stats` shows by default."""
        earlier = set(self._made)
        derived = [self._find(Name(name)) for name in self.file.derive]
        for node in self.file.include.values():
            self.condition(node)
        named = [each.name for each in self.variables if each.value is None]
        names = [name for name in (*self._columns.describable(), *named) if not self.is_id(name)]
        found = dict.fromkeys([*(self._find(Name(name)) for name in names), *derived])
        shown = [variable for variable in found if not variable.is_date]
        # A date that nothing shown is made of is not read at all.
        read = earlier.union(name_key(name) for each in shown for name in columns_in(each.node))
        self._made = {k: each for k, each in self._made.items() if k in read or not each.is_date}
        return shown

    def has_levels(self, name: str) -> bool:
        """Whether a column is a category, or derived, without asking any site about it."""
        listed = self.file.schema.rule(name).levels or matching_names(name, self.file.derive)
        return bool(listed) or name_key(name) in self._categorical


def _checked(value: Node, written: Node) -> Node:
    nodes.check_size(value, written.at)
    return value
