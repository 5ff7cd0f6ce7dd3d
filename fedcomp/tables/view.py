"""The server's request to a table, outside a study: for its names, or for a matrix of its rows."""

from __future__ import annotations

import json
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Node, from_json, to_json
from fedcomp.tables import documents as check
from fedcomp.tables.columns import Reader
from fedcomp.tables.limits import MAX_COLUMNS
from fedcomp.tables.schema import Schema

VERSION = 2
# 4 GiB of float64.
MAX_CELLS = 2**29


@attrs.frozen
class View:
    """The matrix has a column for each of `terms`, and the complete rows that meet all of `keep`.

    `columns` and `names_only` limit what `describe` gives.
    """

    schema: Schema = attrs.field(factory=Schema)
    keep: tuple[Node, ...] = ()
    terms: tuple[Node, ...] = ()
    columns: tuple[str, ...] | None = None
    names_only: bool = False

    def to_json(self) -> str:
        document = attrs.asdict(self, recurse=False)
        document |= {key: [*map(to_json, document[key])] for key in ("keep", "terms")}
        return json.dumps({"version": VERSION, **document, "schema": self.schema.document})

    def matrix(self, reader: Reader, site: str) -> Array:
        rows = rows_of(reader, site)
        check_cells(rows.count, len(self.terms))
        matrix = np.empty((rows.count, len(self.terms)), order="F")
        for index, term in enumerate(self.terms):
            matrix[:, index] = evaluate(term, rows)
        is_kept = ~np.isnan(matrix).any(axis=1)
        for condition in self.keep:
            is_kept &= is_true(evaluate(condition, rows))
        return np.asarray(matrix[is_kept])


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise InvalidValueError(
            f"The analysis needs more than {MAX_CELLS:,} values at a site. Use fewer columns."
        )


def rows_of(reader: Reader, site: str, unlisted: frozenset[str] = frozenset()) -> Rows:
    """In the `unlisted` columns, a level that the schema lacks comes after its last."""

    def level_indices(name: str) -> Array:
        if not reader.schema.rule(name).levels:
            raise InvalidValueError(f"The schema has no levels for {name!r}.")
        codes = reader.levels(name, name in unlisted).codes
        return np.where(codes < 0, np.nan, codes)

    return Rows(len(reader.table), site, reader.numbers, level_indices)


def parse_view(text: str) -> View:
    if not text:
        return View()
    own = check.mapping(check.parse_json(text, "The view"), "The view")
    if type(own.get("version")) is not int or own["version"] != VERSION:
        raise InvalidValueError(
            f"This site reads views of version {VERSION}. Run the same fedcomp at every party."
        )
    check.mapping(own, "The view", ("version", *attrs.fields_dict(View)))
    columns = own.get("columns")
    return View(
        Schema(own.get("schema")),
        _nodes(own.get("keep", [])),
        _nodes(own.get("terms", [])),
        None if columns is None else check.texts(columns, "the view's columns", MAX_COLUMNS),
        own.get("names_only") is True,
    )


def _nodes(value: Any) -> tuple[Node, ...]:
    return tuple(map(from_json, check.items(value, "A view's expressions", MAX_COLUMNS)))
