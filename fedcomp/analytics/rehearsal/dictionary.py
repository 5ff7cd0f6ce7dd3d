"""The data dictionary: what a site has to export for a study."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.rehearsal.columns import OTHER, Column
from fedcomp.analytics.rehearsal.survey import Survey, key_of
from fedcomp.analytics.report import Document, Facts, Section, Table
from fedcomp.analytics.report.document import Block
from fedcomp.expressions.nodes import number_text
from fedcomp.tables.dates import SERIAL
from fedcomp.tables.links import MAIN
from fedcomp.tables.rules import CATEGORY, ColumnRule
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import matching_names

_HEADER = ["Column", "Label", "Type", "Values", "Missing codes", "Used by"]
_CRITERIA = "the criteria"
_INTRODUCTION = (
    "Each site exports these columns, and may leave out all others. An empty cell is a missing "
    "value. Use the unit that a column's label gives. To see whether an export fits, run "
    "`fedcomp review KIT STUDY --data NAME=FILE`."
)


def dictionary(plan: StudyPlan, survey: Survey) -> Document:
    uses, blocks = _uses(plan, survey), list[Block]([_INTRODUCTION])
    for table, schema in {MAIN: plan.schema, **plan.schema.tables}.items():
        columns = {
            survey.columns[k]: by for k, by in uses.items() if survey.columns[k].table == table
        }
        if table != MAIN and not columns:
            continue
        rows = [
            _row(column, schema, ", ".join(by), plan)
            for column, by in columns.items()
            if not schema.is_id(column.name)
        ]
        if schema.id:
            rule = schema.rule(schema.id)
            values = _listed(
                [_source(rule), "the same for all of a patient's rows, and never empty"]
            )
            rows.insert(
                0, [schema.id, rule.label or "", "identifier", values, "", "every analysis"]
            )
        blocks.append(Table(_title(plan, table), _HEADER, rows, [*_layout(schema)], is_text=True))
        for site in plan.sites if plan.schema.sites else ():
            there = plan.schema.at(site)
            own = there if table == MAIN else there.tables[table]
            if pairs := [*_differences(columns, schema, own, plan)]:
                blocks.append(Section(f"What differs at {site}", [Facts(pairs)]))
    return Document(blocks, f"Data dictionary: {plan.title}" if plan.title else "Data dictionary")


def _title(plan: StudyPlan, table: str) -> str:
    if table != MAIN:
        return f"The table {table}, with any number of rows for each patient"
    return f"The table {plan.data}" if plan.data else "The table of patients"


def _uses(plan: StudyPlan, survey: Survey) -> dict[str, dict[str, None]]:
    """What uses each column of the files, by its key. Declared ones come in the file's order."""
    uses: dict[str, dict[str, None]] = {key: {} for key in survey.columns}

    def use(key: str, user: str) -> None:
        if key not in survey.linked:
            uses[key][user] = None
        for source in survey.linked[key].reads if key in survey.linked else ():
            use(source, user)

    users = [
        (_CRITERIA, plan.selecting_columns),
        *((n, a.columns) for n, a in plan.analyses.items()),
    ]
    for user, names in users:
        for name in names:
            use(key_of(MAIN, name), user)
    for name, planned in plan.analyses.items():
        # A table whose rows are only counted is still needed, for its ids.
        for link in filter(None, map(plan.schema.link, sorted(planned.columns))):
            patient = str(plan.schema.tables[link.table].id)
            uses[key_of(link.table, patient)][name] = None
    return {key: users for key, users in uses.items() if users}


def _listed(parts: Iterable[str]) -> str:
    return "; ".join(filter(None, parts))


def _source(rule: ColumnRule) -> str:
    return f"in the file as {rule.source}" if rule.source else ""


def _row(column: Column, schema: Schema, users: str, plan: StudyPlan) -> list[str]:
    rule = schema.rule(column.name)
    is_guessed = column.table == MAIN and not plan.file.schema.rule(column.name).levels
    missing = ", ".join(dict.fromkeys([*rule.missing, *schema.missing]))
    values = _listed([_source(rule), *_values(column, rule, is_guessed)])
    return [column.name, rule.label or "", _type(column), values, missing, users]


def _type(column: Column) -> str:
    if column.levels or column.rule.type == CATEGORY:
        return "category"
    if column.words:
        return "number or text" if column.is_number else "text"
    return "date" if column.is_date else "number"


def _values(column: Column, rule: ColumnRule, is_guessed: bool) -> Iterator[str]:
    if rule.levels and not is_guessed:
        for level, codes in rule.levels.items():
            if codes:
                yield level if codes == (level,) else f"{' or '.join(codes)} = {level}"
    if column.is_date:
        named = {None: "as in 2020-12-31", SERIAL: "a spreadsheet's day numbers"}
        yield named.get(rule.format, f"in the format {rule.format}")
    if column.holds and not column.levels:
        yield column.holds.value
    named_codes = column.tested_for or [*map(number_text, sorted(column.codes))]
    if column.levels:
        named_codes = [each for each in column.levels if is_guessed and each != OTHER]
    if named_codes and not (column.is_date or column.holds):
        yield f"the study looks for {', '.join(named_codes)}"
    if rule.scale:
        yield f"in a unit that the study multiplies by {number_text(rule.scale)}"
    if rule.bounds:
        low, high = (
            f"{end / rule.scale:.6g}" if rule.scale else number_text(end) for end in rule.bounds
        )
        yield f"{low} to {high}"
    if rule.step and not rule.scale:
        yield f"in steps of {number_text(rule.step)}"
    if rule.below_limit:
        yield "may be below a limit, as in <5"
    if rule.above_limit:
        yield "may be above a limit, as in >90"


def _layout(schema: Schema) -> Iterator[str]:
    if schema.names:
        yield f"With no header, the columns are, in this order: {', '.join(schema.names)}."
    if schema.decimal:
        yield f"The decimal mark is a {'comma' if schema.decimal == ',' else 'point'}."
    if schema.encoding:
        yield f"The encoding is {schema.encoding}."
    if schema.sheet:
        yield f"In a workbook, the sheet is {schema.sheet}."
    if schema.rows:
        first, last = schema.rows
        end = (
            f"line {last}"
            if last > 0
            else "the end"
            if last == -1
            else f"{-1 - last} before the end"
        )
        yield f"The rows run from line {first} to {end}."


def _differences(
    columns: Iterable[Column], usual: Schema, own: Schema, plan: StudyPlan
) -> Iterator[tuple[str, str]]:
    if changed := [text for text in _layout(own) if text not in _layout(usual)]:
        yield "The file", " ".join(changed)
    for column in columns:
        *_, values, missing, _ = row = _row(column, own, "", plan)
        if matching_names(column.name, own.absent):
            yield column.name, "not needed"
        elif row != _row(column, usual, "", plan):
            yield column.name, _listed([values, missing and f"missing codes: {missing}"])
