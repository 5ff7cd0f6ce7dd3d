"""A study file: a schema, with criteria, derived columns and analyses."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.parsing import parse
from fedcomp.tables import documents as check
from fedcomp.tables.limits import MAX_COLUMNS
from fedcomp.tables.schema import (
    CATEGORY,
    DATE,
    MAX_LEVELS,
    NUMBER,
    Schema,
    read_document,
    schema_in,
)
from fedcomp.tables.spelling import matching_names, name_key

MAX_CRITERIA = 50
MAX_DERIVED = 500
MAX_ANALYSES = 200
MAX_SITES = 10_000

# What a derived column's rule can have. The other keys describe a file.
_DERIVED_KEYS = ("type", "label", "levels", "reference")


@attrs.frozen
class Found:
    """A column as the sites described it. Numbers have `levels` if they serve as codes."""

    type: str
    levels: tuple[str, ...] = ()
    ordered: bool = False


@attrs.frozen
class Header:
    """The [study] table. If fedcomp drafted it, `found` has what the sites said of the columns."""

    title: str | None = None
    data: str | None = None
    sites: tuple[str, ...] | None = None
    min_cell: int | None = None
    min_clients: int | None = None
    methods: tuple[str, ...] = ()
    found: Mapping[str, Found] | None = None


@attrs.frozen(eq=False)
class StudyFile:
    """`include` maps each criterion's text to its tree. `analyses` has their tables as written."""

    schema: Schema
    header: Header | None = None
    include: Mapping[str, Node] = attrs.field(factory=dict)
    derive: Mapping[str, Node] = attrs.field(factory=dict)
    analyses: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    document: Mapping[str, Any] = attrs.field(factory=dict)
    # Where the files that it names are.
    folder: Path = Path()

    def site_schema(self) -> Schema:
        """The schema that sites are sent, which describes their files and no derived column."""
        document = dict(self.schema.document)
        if self.derive and "columns" in document:
            rules = document["columns"].items()
            document["columns"] = {n: r for n, r in rules if not matching_names(n, self.derive)}
        found = (self.header and self.header.found) or {}
        return Schema(document).with_rules(
            {
                name: {"type": CATEGORY, "levels": each.levels}
                if each.levels
                else {"type": each.type}
                for name, each in found.items()
                if not self.schema.rule(name).levels
            }
        )


def _found(value: Any, what: str) -> Found:
    table = check.mapping(value, what, attrs.fields_dict(Found))
    kind = check.choice(table.get("type"), f"{what}.type", (NUMBER, CATEGORY, DATE))
    levels = check.texts(table.get("levels", []), f"{what}.levels", MAX_LEVELS)
    return Found(kind, levels, table.get("ordered") is True)


def _header(value: Any, what: str) -> Header:
    table = check.mapping(value, what, attrs.fields_dict(Header))
    fields: dict[str, Any] = {}
    for key, item in table.items():
        if key == "sites":
            sites = check.texts(item, f"{what}.sites", MAX_SITES)
            if not sites or len(set(sites)) != len(sites):
                raise InvalidValueError(f"{what}.sites should list each site once.")
            fields[key] = tuple(sorted(sites))
        elif key == "methods":
            fields[key] = check.texts(item, f"{what}.methods", MAX_ANALYSES)
        elif key == "found":
            columns = check.mapping(item, f"{what}.found")
            check.items([*columns], f"{what}.found", MAX_COLUMNS)
            fields[key] = {name: _found(each, f"{what}.found") for name, each in columns.items()}
        elif key in ("title", "data"):
            fields[key] = check.text(item, f"{what}.{key}")
        elif type(item) is int and item >= 1:
            fields[key] = item
        else:
            raise InvalidValueError(f"{what}.{key} should be a whole number, at least 1.")
    return Header(**fields)


def _expression(value: Any, what: str) -> Node:
    if not isinstance(value, str):
        raise InvalidValueError(f'{what} should be an expression in quotes, as "age >= 18" is.')
    return parse(value, what)


def _table(document: Mapping[str, Any], key: str, what: str, most: int) -> dict[str, Any]:
    table = check.mapping(document.get(key, {}), f"{what}: {key}")
    if len(table) > most:
        raise InvalidValueError(f"{what}: {key} has more than {most} entries.")
    return table


def load_study_file(source: Any) -> StudyFile:
    """Takes a path, a dict of the same form, a schema, or None."""
    if isinstance(source, StudyFile):
        return source
    if isinstance(source, Schema):
        source = source.document
    document, what = read_document(source)
    schema = schema_in(document, what)
    header = _header(document["study"], f"{what}: study") if "study" in document else None
    criteria = document.get("include", [])
    listed = [criteria] if isinstance(criteria, str) else criteria
    include: dict[str, Node] = {}
    for text in check.items(listed, f"{what}: include", MAX_CRITERIA):
        node = _expression(text, "include")
        if node in include.values():
            raise InvalidValueError(f"{what}: include has {text!r} twice.")
        include[text] = node
    entries = _table(document, "derive", what, MAX_DERIVED)
    # A column from another table is part of the schema, and counts as one of the files'.
    formulas = {name: text for name, text in entries.items() if name not in schema.linked}
    derive = {name: _expression(text, f"derive.{name}") for name, text in formulas.items()}
    if len(set(map(name_key, entries))) != len(entries):
        raise InvalidValueError(f"{what}: two derived columns differ only in case or spacing.")
    for name, rule in schema.document.get("columns", {}).items():
        if matching_names(name, derive):
            check.mapping(rule, f"{what}: columns.{name}, which is derived,", _DERIVED_KEYS)
    if schema.id and matching_names(schema.id, derive):
        raise InvalidValueError(f"{what}: id names a derived column. Name one of the files'.")
    if schema.id and schema.rule(schema.id).levels:
        # Ids that share a level count as one patient, so counts would show where the others are.
        raise InvalidValueError(f"{what}: {schema.id} identifies patients, so it has no levels.")
    analyses = _table(document, "analyses", what, MAX_ANALYSES)
    for name, options in analyses.items():
        check.mapping(options, f"{what}: analyses.{name}")
    folder = (
        Path() if source is None or isinstance(source, Mapping) else Path(source).absolute().parent
    )
    return StudyFile(schema, header, include, derive, analyses, document, folder)
