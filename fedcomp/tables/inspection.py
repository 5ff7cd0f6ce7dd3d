"""Reads all of a site's table for its own operator, and lists every choice and problem."""

from __future__ import annotations

import attrs
import numpy as np

from fedcomp.core.errors import FedcompError, FormatError
from fedcomp.core.formatting import counted
from fedcomp.core.sources import DataSource, Notice
from fedcomp.tables.columns import EMPTY, TEXT, Reader
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, MAX_LEVELS, NUMBER, Schema
from fedcomp.tables.source import ArraySource, TableSource
from fedcomp.tables.spelling import name_key

_KINDS = {NUMBER: "numbers", CATEGORY: "categories", DATE: "dates", EMPTY: "empty"}
_KINDS[TEXT] = "text or identifiers, never shared"


@attrs.define
class Inspection:
    """A problem with no column stops every analysis. One with a column stops those that use it."""

    choices: list[str] = attrs.Factory(list)
    warnings: list[Notice] = attrs.Factory(list)
    problems: list[Notice] = attrs.Factory(list)
    # The columns of numbers that are written as codes are, with zeros in front.
    codes: list[str] = attrs.Factory(list)

    @property
    def is_readable(self) -> bool:
        return all(problem.column is not None for problem in self.problems)


def inspect(source: DataSource, schema: Schema, site: str) -> Inspection:
    found, schema = Inspection(), schema.at(site)
    try:
        if isinstance(source, ArraySource):
            source.load()
        if not isinstance(source, TableSource):
            return found
        reader = source.own_reader(schema)
    except FedcompError as error:
        return Inspection(problems=[Notice(error.message)])
    table = reader.table
    refusals, doubts = source.check_rows(table, schema)
    found.problems += map(Notice, [*table.faults, *refusals])
    reader.note_repeated_patients()
    by_key = {name_key(name): name for name in reader.names()}
    declared = [*schema.columns, *filter(None, [schema.id])]
    kinds: dict[str, list[str]] = {}
    for name in dict.fromkeys(
        [*reader.names(), *(n for n in declared if name_key(n) not in by_key)]
    ):
        if schema.rule(name).type == IGNORE or reader.is_absent(name):
            continue
        try:
            kinds.setdefault(_read(reader, name, found), []).append(name)
        except FormatError as error:
            found.problems.append(Notice(error.message, name))
    notices = [*dict.fromkeys([*table.notices, *doubts, *reader.notices])]
    found.warnings += [notice for notice in notices if notice.is_warning]
    found.choices[:0] = [notice.text for notice in notices if not notice.is_warning]
    found.choices.append(f"{table.origin} has {counted(len(table), 'row')}.")
    found.choices += [f"Read as {_KINDS[kind]}: {', '.join(kinds[kind])}." for kind in kinds]
    return found


def _read(reader: Reader, name: str, found: Inspection) -> str:
    """Reads the column as an analysis would, and returns its kind."""
    column, rule, origin = reader.column(name), reader.schema.rule(name), reader.table.origin
    if link := reader.schema.link(name):
        found.choices.append(f"{name!r} is {link.describe()}.")
    elif column.name != name:
        found.choices.append(f"{origin}: the column {column.name!r} is read as {name!r}.")
    kind: str = reader.describe_column(name, 1)["type"]
    if kind == CATEGORY:
        reader.levels(name)
    elif kind == NUMBER or (kind == DATE and rule.type == DATE):
        reader.numbers(name)
    elif kind == DATE:
        try:
            reader.numbers(name)
        except FormatError as error:  # No analysis uses it unless it is asked for.
            found.warnings.append(Notice(error.message, name, is_warning=True))
    is_few = kind == NUMBER and len(np.unique(reader.numbers(name)[:5000])) <= MAX_LEVELS
    if is_few and not rule.type and column.cells.texts.str.contains(r"^ *0\d\d+(\.\d+)? *$").any():
        found.codes.append(name)
        text = (
            f"{origin}, column {column.name!r} is read as numbers, but has zeros in front, as "
            'codes do. If it holds codes, give it type = "category" in a schema.'
        )
        found.warnings.append(Notice(text, name, is_warning=True))
    return kind
