"""The analyst's request to a table: which rows count, and which matrices to make of them."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.tables import documents as check
from fedcomp.tables.layout import MAX_COLUMNS
from fedcomp.tables.schema import Schema

VERSION = 1
OPERATORS = ("<", "<=", ">", ">=", "==", "!=")
MAX_BLOCKS = 64
MAX_TERMS = 20_000
MAX_COMPARISONS = 20


@attrs.frozen
class Comparison:
    """A number is compared with a column's numbers, and a string with its levels."""

    column: str
    operator: str
    value: float | str


@attrs.frozen
class Number:
    column: str


@attrs.frozen
class Level:
    """The index of a row's level in the schema; one past the last for an unlisted one."""

    column: str


@attrs.frozen
class Condition:
    """1 where all the comparisons of any one clause hold, and 0 elsewhere."""

    clauses: tuple[tuple[Comparison, ...], ...]


@attrs.frozen
class Site:
    """1 at the site of that name, and 0 at the others."""

    name: str


Term: TypeAlias = Number | Level | Condition | Site


@attrs.frozen
class Block:
    """A matrix with a column for each term, NaN where missing, of the rows that meet `where`.

    `negate` takes the rows that fail `where` instead. With `sort`, each column is sorted by
    itself, NaN last, and one more row of NaN ends the matrix, so that a search has an end to find.
    """

    terms: tuple[Term, ...]
    where: Condition | None = None
    negate: bool = False
    sort: bool = False


@attrs.frozen
class View:
    """A row is usable if it has every column in `complete`.

    With `summary`, the first leaf is int64[4]: all rows, usable rows, the site's `min_rows`, and a
    random number under 2**31 that changes when the data does. `unlisted` names the columns in
    which a level that the schema lacks is no error. `columns` and `names_only` limit `describe`.
    """

    schema: Schema = attrs.field(factory=Schema)
    blocks: tuple[Block, ...] = ()
    complete: tuple[str, ...] = ()
    unlisted: tuple[str, ...] = ()
    summary: bool = False
    columns: tuple[str, ...] | None = None
    names_only: bool = False

    def to_json(self) -> str:
        blocks = [
            {
                "terms": [_term_to_json(term) for term in block.terms],
                "where": block.where and _term_to_json(block.where),
                "negate": block.negate,
                "sort": block.sort,
            }
            for block in self.blocks
        ]
        document = attrs.asdict(self, recurse=False)
        return json.dumps(
            {"version": VERSION, **document, "schema": self.schema.document, "blocks": blocks}
        )


def columns_in(term: Term) -> tuple[str, ...]:
    if isinstance(term, Condition):
        return tuple(dict.fromkeys(each.column for clause in term.clauses for each in clause))
    return () if isinstance(term, Site) else (term.column,)


def _term_to_json(term: Term) -> dict[str, Any]:
    if isinstance(term, Condition):
        return {"condition": [[attrs.astuple(each) for each in own] for own in term.clauses]}
    return {type(term).__name__.lower(): term.name if isinstance(term, Site) else term.column}


def parse_view(text: str) -> View:
    if not text:
        return View()
    own = check.mapping(check.parse_json(text, "The view"), "The view")
    if type(own.get("version")) is not int or own["version"] != VERSION:
        raise InvalidValueError(
            f"This site reads views of version {VERSION}. Run the same fedcomp at every party."
        )
    check.mapping(own, "The view", ("version", *attrs.fields_dict(View)))
    blocks = check.items(own.get("blocks", []), "The view's blocks", MAX_BLOCKS)
    columns = own.get("columns")
    view = View(
        Schema(own.get("schema")),
        tuple(map(_block, blocks)),
        check.texts(own.get("complete", []), "the view's complete", MAX_COLUMNS),
        check.texts(own.get("unlisted", []), "the view's unlisted", MAX_COLUMNS),
        _flag(own, "summary"),
        None if columns is None else check.texts(columns, "the view's columns", MAX_COLUMNS),
        _flag(own, "names_only"),
    )
    if sum(len(block.terms) for block in view.blocks) > MAX_TERMS:
        raise InvalidValueError(f"The view has more than {MAX_TERMS:,} terms.")
    return view


def _flag(own: dict[str, Any], key: str) -> bool:
    if not isinstance(value := own.get(key, False), bool):
        raise InvalidValueError(f"In a view, `{key}` is true or false.")
    return value


def _block(value: Any) -> Block:
    own = check.mapping(value, "A view's block", attrs.fields_dict(Block))
    where = None if own.get("where") is None else _term(own["where"])
    if where is not None and not isinstance(where, Condition):
        raise InvalidValueError("In a view, `where` is a condition.")
    terms = check.items(own.get("terms"), "A block's terms", MAX_TERMS)
    return Block(tuple(map(_term, terms)), where, _flag(own, "negate"), _flag(own, "sort"))


def _term(value: Any) -> Term:
    own = check.mapping(value, "A view's term", ("number", "level", "site", "condition"))
    if len(own) != 1:
        raise InvalidValueError("A view's term has exactly one key.")
    [(kind, content)] = own.items()
    if kind != "condition":
        name = check.text(content, f"A term's {kind}")
        return Number(name) if kind == "number" else Level(name) if kind == "level" else Site(name)
    clauses = tuple(
        tuple(map(_comparison, check.items(clause, "A clause", MAX_COMPARISONS)))
        for clause in check.items(content, "A condition", MAX_COMPARISONS)
    )
    if not clauses or not all(clauses) or sum(map(len, clauses)) > MAX_COMPARISONS:
        raise InvalidValueError(f"A condition has 1 to {MAX_COMPARISONS} comparisons.")
    return Condition(clauses)


def _comparison(value: Any) -> Comparison:
    if not isinstance(value, list) or len(value) != 3:
        raise InvalidValueError("A comparison is [column, operator, value].")
    column = check.text(value[0], "A comparison's column")
    if isinstance(value[2], str):
        operator = check.choice(value[1], "The operator for a level", ("==", "!="))
        return Comparison(column, operator, check.text(value[2], "A level"))
    operator = check.choice(value[1], "A comparison's operator", OPERATORS)
    return Comparison(column, operator, check.number(value[2], "A comparison's value"))
