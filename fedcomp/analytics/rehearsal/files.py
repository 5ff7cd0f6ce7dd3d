"""Writes made-up patients as each site's own files would have them."""

from __future__ import annotations

import csv
import datetime
import io
import math
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.paper.layout import REHEARSAL
from fedcomp.analytics.rehearsal.cohort import Cohort
from fedcomp.analytics.rehearsal.columns import EPOCH, WORD, Column
from fedcomp.analytics.rehearsal.rows import Maker, Patients, take
from fedcomp.analytics.rehearsal.survey import SITE
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.dates import EXCEL_EPOCH, SERIAL
from fedcomp.tables.links import MAIN
from fedcomp.tables.rules import BELOW_LIMIT, ColumnRule
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import matching_names, name_key, to_number

MARK_COLUMN, MARK = "rehearsal", "made-up"
_LONGEST_MARGIN = 10_000
_ROWS_A_PATIENT = 5


@attrs.frozen
class Files:
    """`contents` is by path, and `sites` has the path of each site's file or folder."""

    contents: dict[Path, bytes]
    sites: dict[str, Path]


def _safe(name: str) -> str:
    """A site's name comes from the study file, and must not lead out of the folder."""
    quoted = "".join(c if c.isalnum() or c in " _-" else urllib.parse.quote(c, "") for c in name)
    return quoted.replace(".", "%2E") if quoted.startswith(".") else quoted


def _first_rows(plan: StudyPlan, cohort: Cohort, rows: Patients) -> Array:
    """Marks the rows that begin a patient. All do, unless an analysis needs repeats."""
    analyses = plan.analyses.values()
    each_has = _ROWS_A_PATIENT if any(planned.declaration.repeats for planned in analyses) else 1
    is_first: Array = np.arange(len(rows[SITE])) % each_has == 0
    # Beside such an analysis, a curve picks one row for each patient.
    for planned in analyses if each_has > 1 else ():
        if planned.declaration.refuses_repeats and planned.where != EVERYONE:
            is_first |= is_true(
                Maker(cohort.survey, 0).reader(rows)(cohort.survey.translate(planned.where))
            )
    return is_first


def files_of(plan: StudyPlan, cohort: Cohort) -> Files:
    contents, sites = {}, {}
    for index, site in enumerate(plan.sites):
        patients = take(cohort.patients, cohort.patients[SITE] == index)
        schema, count = plan.schema.at(site), len(patients[SITE])
        is_first = _first_rows(plan, cohort, patients)
        ids = np.array([f"{MARK}-{index + 1}-{number}" for number in np.cumsum(is_first)])
        sites[site] = Path(_safe(site) if schema.tables else f"{_safe(site)}.csv")
        for table, own in {MAIN: schema, **schema.tables}.items():
            is_main = table == MAIN
            rows = (
                (np.arange(count),) if is_main else np.nonzero(patients[table] * is_first[:, None])
            )
            columns = {
                column.name: [*_cells(column, own, patients[key][rows])]
                for key, column in cohort.survey.columns.items()
                if column.table == table and key in patients and key != SITE
            }
            if own.id:
                others = {n: c for n, c in columns.items() if name_key(n) != name_key(own.id)}
                columns = {own.id: ids[rows[0]].tolist(), **others}
            name = f"{_safe(plan.data or 'patients') if table == MAIN else table}.csv"
            path = sites[site] / name if schema.tables else sites[site]
            contents[path] = _text(own, columns, len(rows[0]), site)
    if len({str(path).casefold() for path in contents}) < len(plan.sites) * (
        1 + len(schema.tables)
    ):
        raise InvalidValueError("Two of the study's sites, or tables, would have the same file.")
    return Files(contents, sites)


def _cells(column: Column, schema: Schema, values: Array) -> Iterator[str]:
    rule = schema.rule(column.name)
    gaps = (*rule.missing, *schema.missing) or ("",)
    codes = [own or (level,) for level, own in (rule.levels or {}).items()]
    for row, value in enumerate(values.tolist()):
        if math.isnan(value):
            yield _decimal(gaps[row % len(gaps)], schema)
        elif column.levels:
            own = codes[int(value)]
            yield _decimal(own[row % len(own)], schema)
        elif value >= WORD:
            yield column.words[round(value / WORD) - 1]
        elif column.is_date and rule.format == SERIAL:
            yield str(int(value) + EXCEL_EPOCH)
        elif column.is_date:
            yield (EPOCH + datetime.timedelta(value)).strftime(rule.format or "%Y-%m-%d")
        else:
            yield _number(value, rule, schema, row)


def _decimal(text: str, schema: Schema) -> str:
    return text.replace(".", ",") if schema.decimal == "," and to_number(text) is not None else text


def _number(value: float, rule: ColumnRule, schema: Schema, row: int) -> str:
    """A few are written as a laboratory's limits, which stand for the same value."""
    if rule.scale and rule.bounds:
        # Scaling it back must not round it to beyond a bound.
        margin = 1e-9 * (rule.bounds[1] - rule.bounds[0])
        value = min(max(value, rule.bounds[0] + margin), rule.bounds[1] - margin)
    sign, value = "", value / (rule.scale or 1)
    if row % 40 == 38 and (share := BELOW_LIMIT.get(rule.below_limit or "")):
        sign, value = "<", value / share
    elif row % 40 == 39 and rule.above_limit:
        sign = ">"
    return sign + _decimal(f"{value + 0.0:.15g}", schema)


def _text(schema: Schema, columns: dict[str, list[str]], count: int, site: str) -> bytes:
    in_file: dict[str, tuple[str, list[str]]] = {}
    for name, cells in columns.items():
        source = schema.rule(name).source or name
        if not matching_names(name, schema.absent):
            in_file.setdefault(name_key(source), (source, cells))
    if schema.names:
        # Such a file has no header, and no room for another column. A title marks it.
        body = [in_file.get(name_key(name), (name, count * ["0"]))[1] for name in schema.names]
        head = [[REHEARSAL]] if len(body) > 1 else []
    else:
        in_file.setdefault(MARK_COLUMN, (MARK_COLUMN, count * [MARK]))
        head, body = [[name for name, _ in in_file.values()]], [own for _, own in in_file.values()]
    first, last = schema.rows or (1, -1)
    head += [[]] * (min(first, _LONGEST_MARGIN) - 1 - len(head))
    lines = [*head, *map(list, zip(*body, strict=True))]
    lines = lines[:last] if last > 0 else lines + [[REHEARSAL]] * min(-1 - last, _LONGEST_MARGIN)
    out = io.StringIO()
    csv.writer(out, delimiter=";" if schema.decimal == "," else ",").writerows(lines)
    try:
        return out.getvalue().encode(schema.encoding or "utf-8")
    except UnicodeEncodeError as error:
        raise InvalidValueError(
            f"The file of {site} is in {schema.encoding}, which lacks the letter "
            f"{error.object[error.start]!r} of one of its names or codes."
        ) from None
