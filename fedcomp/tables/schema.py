"""What the columns of a study mean, and where a site's file departs from that."""

from __future__ import annotations

import codecs
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.text import decode
from fedcomp.tables import documents as check
from fedcomp.tables.limits import MAX_COLUMNS
from fedcomp.tables.links import MAIN, Link, Side, formulas_used, parse_link
from fedcomp.tables.rules import (
    CATEGORY,
    COLUMN_KEYS,
    DATE,
    IGNORE,
    MAX_LEVELS,
    NUMBER,
    OVERRIDE_KEYS,
    ColumnRule,
    parse_codes,
    parse_levels,
    parse_rule,
)
from fedcomp.tables.spelling import matching_names, name_key, tidy

__all__ = [
    "CATEGORY",
    "DATE",
    "IGNORE",
    "MAX_LEVELS",
    "NUMBER",
    "STUDY_KEYS",
    "ColumnRule",
    "Schema",
    "load_schema",
    "read_document",
    "schema_in",
]

# What a study file has beside its schema.
STUDY_KEYS = ("study", "include", "derive", "analyses", "attached")
# In characters, with the files that are attached to it.
LONGEST_STUDY = 13 * 2**20

_FILE_KEYS = ("names", "decimal", "encoding", "sheet", "rows", "missing", "columns")
# Another table has these from the main one, unless it gives its own.
_INHERITED_KEYS = ("decimal", "encoding", "missing", "id")
_LINKED_KEYS = ("type", "label", "levels", "reference", "bounds", "step")
_MAX_TABLES, _MAX_DERIVED, _MAX_LINK_DEPTH = 50, 500, 8
_NO_RULE = ColumnRule()


class Schema:
    """A checked schema. `document` is its JSON form, which docs/tables.md describes.

    `tables` has the schemas of a site's other tables, and `linked` the columns derived from them.
    Each of those is also in `columns`, with what is known of its type.
    """

    def __init__(self, document: Mapping[str, Any] | None = None, what: str = "The schema") -> None:
        self.document = own = check.mapping(
            {} if document is None else document,
            what,
            (*_FILE_KEYS, "absent", "id", "sites", "tables", "derive"),
        )
        self.names = tuple(
            map(tidy, check.texts(own.get("names", []), f"{what}: names", MAX_COLUMNS))
        )
        if len(set(map(name_key, self.names))) != len(self.names):
            raise InvalidValueError(f"{what}: names has a name twice.")
        self.absent = check.texts(own.get("absent", []), f"{what}: absent", MAX_COLUMNS)
        self.decimal: str | None = own.get("decimal")
        if "decimal" in own:
            check.choice(self.decimal, f"{what}: decimal", (".", ","))
        self.id, self.encoding, self.sheet = (
            check.text(own[key], f"{what}: {key}") if key in own else None
            for key in ("id", "encoding", "sheet")
        )
        if self.encoding is not None and not _keeps_lines(self.encoding):
            raise InvalidValueError(
                f'{what}: encoding should be a name such as "utf-8", "cp1250" or "shift_jis".'
            )
        self.rows = _rows(own["rows"], f"{what}: rows") if "rows" in own else None
        self.missing = parse_codes(own.get("missing", []), f"{what}: missing")
        columns = check.mapping(own.get("columns", {}), f"{what}: columns")
        if len(set(map(name_key, columns))) != len(columns):
            raise InvalidValueError(f"{what}: two columns differ only in case or spacing.")
        self._declared = {name_key(name): name for name in (*self.names, *columns)}
        self.columns = {
            name: parse_rule(rule, f"{what}: columns.{name}", COLUMN_KEYS)
            for name, rule in columns.items()
        }
        self.sites = check.mapping(own.get("sites", {}), f"{what}: sites")
        for site, override in self.sites.items():
            self._check_override(override, f"{what}: sites.{site}")
        tables = check.mapping(own.get("tables", {}), f"{what}: tables")
        check.items([*tables], f"{what}: tables", _MAX_TABLES)
        self.tables = {name: self._table(name, f"{what}: tables.{name}") for name in tables}
        self.linked: dict[str, Link] = {}
        if derive := check.mapping(own.get("derive", {}), f"{what}: derive"):
            check.items([*derive], f"{what}: derive", _MAX_DERIVED)
            self._read_links(derive, what)

    def _table(self, name: str, what: str) -> Schema:
        own = check.mapping(self.document["tables"][name], what, (*_FILE_KEYS, "id"))
        if name == MAIN or not re.fullmatch(r"\w[\w-]*", name):
            raise InvalidValueError(f"{what}: a table's name is one word, and not {MAIN!r}.")
        if self.id is None:
            raise InvalidValueError(f"{what} needs the schema's `id`, to find each row's patient.")
        inherited = {key: self.document[key] for key in _INHERITED_KEYS if key in self.document}
        sites = {site: each.get("tables", {}).get(name) for site, each in self.sites.items()}
        sites = {site: each for site, each in sites.items() if each is not None}
        for site, each in sites.items():
            check.mapping(each, f"{what}, at {site},", _FILE_KEYS)
        return Schema({**inherited, **own, "sites": sites}, what)

    def _read_links(self, derive: dict[str, Any], what: str) -> None:
        entries = {name_key(n): n for n, entry in derive.items() if isinstance(entry, dict)}
        formulas = {name_key(n): text for n, text in derive.items() if not isinstance(text, dict)}
        if len(entries.keys() | formulas.keys()) != len(derive):
            raise InvalidValueError(f"{what}: two derived columns differ only in case or spacing.")
        making: list[str] = []

        def rule_in_main(name: str) -> ColumnRule | None:
            if linked := entries.get(name_key(name)):
                return self.rule(name) if linked in self.linked else add(linked)
            return self._declared_rule(name) or (_NO_RULE if name_key(name) in formulas else None)

        def add(name: str) -> ColumnRule:
            if name in making or len(making) > _MAX_LINK_DEPTH:
                cause = "is derived from itself, or through too many other columns"
                raise InvalidValueError(f"{what}: {name} {cause}.")
            making.append(name)
            link = parse_link(name, derive[name], sides, formulas)
            making.pop()
            self.linked[name], declared = link, self._declared.setdefault(name_key(name), name)
            self.columns[declared] = self._linked_rule(link, declared, f"{what}: columns.{name}")
            return self.columns[declared]

        sides = {n: Side(t._declared_rule, t.is_id) for n, t in self.tables.items()}
        sides[MAIN] = Side(rule_in_main, self.is_id)
        for name in entries.values():
            rule_in_main(name)

    def _linked_rule(self, link: Link, name: str, what: str) -> ColumnRule:
        stated = self.document.get("columns", {}).get(name, {})
        check.mapping(stated, f"{what}, which is derived,", _LINKED_KEYS)
        own, known = self.rule(name), link.rule
        overrides = (each.get("columns", {}) for each in self.sites.values())
        if self.is_id(name) or any(matching_names(name, each) for each in overrides):
            raise InvalidValueError(f"{what} is derived, so it is no id, and no site changes it.")
        if own.type not in (None, IGNORE, known.type) and (known.type, own.type) != (
            NUMBER,
            CATEGORY,
        ):
            raise InvalidValueError(
                f"{what} is a {known.type}. To change that, declare its `value` in its table."
            )
        if own.levels and link.take == "any":
            truths = {"false": "0", "true": "1"}
            levels = {n: tuple(truths.get(c, c) for c in codes) for n, codes in own.levels.items()}
            own = attrs.evolve(own, levels=levels)
        given = {key: item for key, item in attrs.asdict(own, recurse=False).items() if item}
        return own if own.levels else attrs.evolve(known, **given)

    def _check_override(self, override: Any, what: str) -> None:
        check.mapping(override, what, (*_FILE_KEYS, "absent", "tables"))
        tables = check.mapping(self.document.get("tables", {}), "tables")
        check.mapping(override.get("tables", {}), f"{what}.tables", tables)
        for name, rule in Schema({**override, "tables": {}}, what).columns.items():
            check.mapping(override["columns"][name], f"{what}.columns.{name}", OVERRIDE_KEYS)
            if rule.levels and not rule.levels.keys() <= (self.rule(name).levels or {}).keys():
                raise InvalidValueError(
                    f"{what}.columns.{name} gives codes for levels that columns.{name} lacks."
                )

    def declared_name(self, name: str) -> str | None:
        return self._declared.get(name_key(name))

    def rule(self, name: str) -> ColumnRule:
        return self.columns.get(self.declared_name(name) or name, _NO_RULE)

    def _declared_rule(self, name: str) -> ColumnRule | None:
        return self.rule(name) if self.declared_name(name) else None

    def link(self, name: str) -> Link | None:
        """How a column is derived from another table, if it is."""
        return self._links.get(name_key(name))

    @functools.cached_property
    def _links(self) -> dict[str, Link]:
        return {name_key(name): link for name, link in self.linked.items()}

    def behind(self, names: Iterable[str]) -> list[str]:
        """The names, and the main table's columns that any linked ones among them read."""
        found = {name_key(name): name for name in names}
        for link in reversed(self.linked.values()):  # Each comes after those that it reads.
            if name_key(link.name) in found:
                found = {name_key(name): name for name in link.reads[MAIN]} | found
        return list(found.values())

    def read_in_tables(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The columns of each other table that are behind these of the main one."""
        found: dict[str, dict[str, None]] = {}
        for link in filter(None, map(self.link, self.behind(names))):
            columns = found.setdefault(link.table, {str(self.tables[link.table].id): None})
            columns |= dict.fromkeys(link.reads[link.table])
        return {table: list(columns) for table, columns in found.items()}

    def is_id(self, name: str) -> bool:
        """Also under another name, at any site."""
        return (patient := self.id) is not None and any(
            sources.get(name_key(name), name_key(name))
            == sources.get(name_key(patient), name_key(patient))
            for sources in self._sources
        )

    @functools.cached_property
    def _sources(self) -> list[dict[str, str]]:
        """The files' own names for columns: in general, and at each site that has its own."""

        def named(document: Mapping[str, Any]) -> dict[str, str]:
            rules = document.get("columns", {}).items()
            return {name_key(name): name_key(r["from"]) for name, r in rules if "from" in r}

        return [named(self.document) | named(own) for own in (self.document, *self.sites.values())]

    def at(self, site: str) -> Schema:
        """Returns the schema with one site's overrides in place, and no other site's."""
        override = self.sites.get(site, {})
        columns = dict(self.document.get("columns", {}))
        for name, rule in override.get("columns", {}).items():
            name = self.declared_name(name) or name
            columns[name] = {**columns.get(name, {}), **rule}
            if "levels" in rule:  # The order of the levels is the same at every site.
                codes = parse_levels(rule["levels"], name)
                columns[name]["levels"] = {
                    n: codes.get(n, ()) for n in self.rule(name).levels or {}
                }
                columns[name].pop("reference", None)
        document = {**self.document, **override, "columns": columns, "sites": {}}
        if self.tables:
            document["tables"] = dict(self.document["tables"])
            for name, changes in override.get("tables", {}).items():
                merged, own = self.tables[name].at(site).document, document["tables"][name]
                document["tables"][name] = {key: merged[key] for key in (*own, *changes)}
        return Schema(document)

    def with_rules(self, rules: Mapping[str, Mapping[str, Any]]) -> Schema:
        columns = dict(self.document.get("columns", {}))
        for name, rule in rules.items():
            name = self.declared_name(name) or name
            columns[name] = {**columns.get(name, {}), **rule}
        return Schema({**self.document, "columns": columns})


def _keeps_lines(encoding: str) -> bool:
    """An encoding that moved the line ends could pass patients' rows off as a column's name."""
    plain = b'\r\n\t,;|" +-.09AZaz\\n'
    try:
        is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        return is_wide or plain.decode(encoding).replace("¥", "\\") == plain.decode()
    except (LookupError, ValueError):
        return False


def _rows(value: Any, what: str) -> tuple[int, int]:
    """The first line and the last. A negative last counts from the end, which is -1."""
    ends = [*value, -1][:2] if isinstance(value, (list, tuple)) and 0 < len(value) <= 2 else []
    if not ends or any(type(end) is not int or abs(end) >= 2**31 for end in ends):
        raise InvalidValueError(f"{what} should be [first line, last line], or [first line].")
    if ends[0] < 1 or 0 <= ends[1] < ends[0]:
        raise InvalidValueError(f"{what} should start at line 1 or later, and end after it starts.")
    return ends[0], ends[1]


def load_schema(source: Schema | Mapping[str, Any] | str | os.PathLike[str] | None) -> Schema:
    """Reads a TOML or JSON file, or checks a dict of the same form. It may be a study file."""
    if isinstance(source, Schema):
        return source
    return schema_in(*read_document(source))


def schema_in(document: Mapping[str, Any], what: str) -> Schema:
    """The schema of a study file. It keeps the entries of [derive] that other tables bear on."""
    own = {key: item for key, item in document.items() if key not in STUDY_KEYS}
    derive = check.mapping(document.get("derive", {}), f"{what}: derive")
    if used := formulas_used(derive):
        own["derive"] = {name: entry for name, entry in derive.items() if name in used}
    return Schema(own, what)


def read_document(
    source: Mapping[str, Any] | str | os.PathLike[str] | None,
) -> tuple[dict[str, Any], str]:
    """Returns a schema or study file unchecked, and what to call it in errors."""
    if source is None or isinstance(source, Mapping):
        return dict(source or {}), "The schema"
    if (text := decode(Path(source).read_bytes())) is None:
        raise InvalidValueError(f"{source} is not a schema in TOML or JSON: it is not text.")
    try:
        is_json = text.lstrip().startswith("{")
        document = (
            check.parse_json(text, str(source), LONGEST_STUDY) if is_json else tomllib.loads(text)
        )
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidValueError(f"{source} is not a schema in TOML or JSON: {error}") from None
    if not text.strip():
        raise InvalidValueError(f"{source} is empty, so it is no schema.")
    return check.mapping(document, str(source)), str(source)
