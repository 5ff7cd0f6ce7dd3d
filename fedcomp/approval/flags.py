"""What is particular to one study at one site. An ordinary study draws no flag."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator

import numpy as np

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.uses import main_set, uses_of
from fedcomp.analytics.queries.rows import SiteTable
from fedcomp.analytics.rules.limits import MIN_CELL, MIN_CLIENTS
from fedcomp.analytics.rules.traces import numbers_as_written
from fedcomp.approval.aiming import Sample, Search, differ
from fedcomp.approval.checks import columns_at, other_columns_at
from fedcomp.core.errors import FedcompError
from fedcomp.core.formatting import counted
from fedcomp.core.sources import DataSource
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, number_text
from fedcomp.expressions.sources import EVERYONE, columns_in, reads_site
from fedcomp.tables.columns import Reader
from fedcomp.tables.identifiers import is_key_header
from fedcomp.tables.links import MAIN
from fedcomp.tables.schema import DATE
from fedcomp.tables.source import TableSource
from fedcomp.tables.spelling import matching_names, name_key, to_number

# Units differ by less. One site's values, so enlarged, could be read off a total.
_MOST_SCALE = 10_000
# Codes for a missing value, as 9, 88, 997 and 999.9 are.
_STOCK_CODE = re.compile(r"9*[789]|77+|88+|9+\.9+")
# Two columns that nearly agree do so in these rows too.
_FIRST_ROWS = 200


def flags_of(study: StudyPlan, site: str, source: DataSource, table: SiteTable | None) -> list[str]:
    """`table` is None if the site's data does not fit the study."""
    found = [*_in_the_settings(study, site), *_in_other_tables(study, site)]
    if isinstance(source, TableSource):
        with contextlib.suppress(FedcompError):  # The review lists such a fault by itself.
            found += _in_the_reading(study, site, source.reader(study.schema))
    if table is not None:
        sample = Sample(study, table)
        found += [*_in_expressions(study, sample), *_a_small_site(study, sample)]
        found += [*_columns_that_agree(study, sample), *_sets_that_agree(study, sample)]
    return [*dict.fromkeys(found)]


def _in_the_settings(study: StudyPlan, site: str) -> Iterator[str]:
    limits = study.limits
    if limits.min_cell < MIN_CELL:
        yield (
            f"Its min_cell is {limits.min_cell}, under the default of {MIN_CELL}, so a result can "
            f"describe {counted(limits.min_cell, 'patient')}."
        )
    if limits.min_clients < MIN_CLIENTS:
        yield (
            f"Its min_clients is {limits.min_clients}, under the default of {MIN_CLIENTS}, so one "
            "site's own figures can be worked out."
        )
    for method in study.header.methods:
        yield f"It runs {method}, which is not part of fedcomp. Its word is taken for what it does."
    if any(map(reads_site, study.criteria)):
        yield "Whom it includes depends on the site, so it can give one site's own figures."
    for name, planned in study.analyses.items():
        if planned.shows_sites:
            yield f"The analysis {name!r} can give one site's own figures."
        if risk := planned.declaration.risk:
            yield f"The analysis {name!r} {risk}"
    for other, column in itertools.product(study.schema.sites, study.columns):
        rules = study.schema.sites[other].get("columns", {})
        for scale in (rules[name].get("scale") for name in matching_names(column, rules)):
            usual = study.schema.rule(column).scale or 1
            if scale and max(scale / usual, usual / scale) >= _MOST_SCALE:
                yield f"Only at {other}, {column} is multiplied by {scale:g}, which sets it apart."
    by_source: dict[str, str] = {}
    for name, source in columns_at(study, site).items():
        if (first := by_source.setdefault(name_key(source), name)) != name:
            yield (
                f"It reads this site's column {source!r} twice, as {first} and as {name}. The "
                "rules on counts take them for different columns."
            )
        if is_key_header(source) and not matching_names(name, [study.schema.id or ""]):
            yield (
                f"It computes with the column {source!r}, whose name suggests that it identifies "
                "patients. A condition on it can ask about one person."
            )


def _a_small_site(study: StudyPlan, sample: Sample) -> Iterator[str]:
    for name, planned in study.analyses.items():
        if planned.declaration.weighs_sites:
            count = sample.patients(sample.table.marks(main_set(planned)))
            if 0 < count < sample.least:
                yield (
                    f"The analysis {name!r} has only {counted(count, 'patient')} here. Their "
                    "means could be worked out by a site that altered its software, and with few "
                    "sites and terms, from the results. A higher min_rows in this site's policy "
                    "keeps them out."
                )


def _in_other_tables(study: StudyPlan, site: str) -> Iterator[str]:
    """The rules take a column from another table for a recorded one, and do not look into it."""
    schema = study.schema.at(site)
    for link in filter(None, map(schema.link, schema.behind(study.columns))):
        tables = ({link.terms[key].table for key in columns_in(c)} for c in link.conditions)
        if {MAIN} in tables or any(schema.rule(name).type != DATE for name in link.reads[MAIN]):
            yield (
                f"The `where` of {link.name} tests the patient's own row, and not only a window "
                "around their dates, so it could ask about one person."
            )
        if schema.tables[link.table].rows:
            yield f"Its `rows` choose some lines of {link.table} by their place in the file."
    ids = [
        f"{name}.{table.rule(str(table.id)).source or table.id}"
        for name, table in schema.tables.items()
    ]
    for name in other_columns_at(study, site):
        if name not in ids and is_key_header(name.partition(".")[2]):
            yield f"It reads the column {name!r}, whose name suggests that it identifies patients."


def _in_the_reading(study: StudyPlan, site: str, reader: Reader) -> Iterator[str]:
    table, schema = reader.table, reader.schema
    if table.is_excerpt:
        yield "Its `rows` leave out some of this site's patients, by their place in the file."
    for name in study.columns:
        if reader.is_absent(name) and reader.has(name):
            yield f"It takes {name} to be absent here, though this site's file has it."
    if repeating := reader.identifiers.repeating():
        column, patients = repeating
        if patients < (len(reader.levels(schema.id).names) if schema.id else len(table)):
            yield (
                f"Values of this site's column {column.name!r} repeat, and it is not the study's "
                "`id`. A group that seems large enough may be one person."
            )
    least = max(study.limits.min_cell, MIN_CELL)
    for name in columns_at(study, site):
        if not matching_names(name, [schema.id or ""]):
            yield from _picked_by_rule(name, reader, least)


def _picked_by_rule(name: str, reader: Reader, least: int) -> Iterator[str]:
    rule, numbers = reader.schema.rule(name), numbers_as_written(reader, name)
    listed = map(to_number, (*reader.schema.missing, *rule.missing))
    codes = [code for code in listed if code is not None]
    if not len(kept := numbers[~np.isnan(numbers) & ~np.isin(numbers, codes)]):
        return
    low, high = kept.min(), kept.max()
    for code in codes:
        is_far_above = code > high + (high - low) / 4 and _STOCK_CODE.fullmatch(number_text(code))
        is_no_value = is_far_above or (code <= 0 and code < low)
        if 0 < (count := np.count_nonzero(numbers == code)) < least and not is_no_value:
            yield (
                f"It counts {number_text(code)} as missing in {name}. That looks like a real "
                f"value, and picks out {counted(int(count), 'row')} here."
            )
    if rule.bounds:
        scaled = kept * (rule.scale or 1)
        outside = (scaled < rule.bounds[0]) | (scaled > rule.bounds[1])
        is_outside = outside & ~np.isclose(scaled[:, None], rule.bounds).any(axis=1)
        if 0 < (count := np.count_nonzero(is_outside)) < least:
            yield (
                f"The bounds of {name} leave out {counted(int(count), 'row')} here. If those "
                "values are right, telling the analyst so gives them away."
            )


def _in_expressions(study: StudyPlan, sample: Sample) -> Iterator[str]:
    """One finding for each expression, as the others mostly follow from it."""
    flow, seen = sample.table.flow, set[tuple[Node, Node]]()

    def searches(*sets: Array) -> list[Search]:
        return [Search(sample, among) for among in {each.tobytes(): each for each in sets}.values()]

    def first(place: str, findings: Iterator[str]) -> Iterator[str]:
        return (f"In {place}, {finding}" for finding in itertools.islice(findings, 1))

    for before, criterion in zip(flow, study.criteria, strict=False):
        found = (f for each in searches(before, flow[0]) for f in each.in_choice(criterion))
        yield from first("whom it includes", found)
    for name, planned in study.analyses.items():
        where, place = planned.where, f"the analysis {name!r}"
        if where != EVERYONE:
            yield from first(place, Search(sample, flow[-1]).in_choice(where))
        chosen = sample.meeting(where)
        for variable in planned.variables:
            if variable.value is not None and (where, variable.node) not in seen:
                seen.add((where, variable.node))
                node, is_category = variable.node, variable.levels is not None
                both = searches(chosen, flow[-1])
                yield from first(place, (f for s in both for f in s.in_column(node, is_category)))


def _columns_that_agree(study: StudyPlan, sample: Sample) -> Iterator[str]:
    """Two rare traits agree for most patients too, so codes count only if they share an input."""
    names = {v.node: v.name for planned in study.analyses.values() for v in planned.variables}
    nodes, included = [*names], sample.table.flow[-1]
    rows = np.flatnonzero(included)
    if sample.table.ids is not None:
        rows = rows[np.unique(sample.table.ids[rows], return_index=True)[1]]
    heads = np.array([sample.values(node)[rows[:_FIRST_ROWS]] for node in nodes])
    for index, first in enumerate(nodes):
        are_near = differ(heads[index], heads[:index]).sum(axis=1) < sample.least
        for second in itertools.compress(nodes, are_near):
            is_kin = columns_in(first) & columns_in(second)
            if is_kin or (sample.is_measured(first) and sample.is_measured(second)):
                a, b = sample.values(first), sample.values(second)
                if few := sample.few(differ(a, b), included & ~np.isnan(a + b)):
                    yield (
                        f"The columns {names[second]!r} and {names[first]!r} agree for all but "
                        f"{few}, so their difference is about them."
                    )


def _sets_that_agree(study: StudyPlan, sample: Sample) -> Iterator[str]:
    """The rules mend a difference that a few missing values make, so that draws no flag."""
    columns = {
        name: frozenset().union(*(use.columns for use in uses_of(planned)))
        for name, planned in study.analyses.items()
    }
    for first, second in itertools.combinations(study.analyses.values(), 2):
        if first.where != second.where and (shared := columns[first.name] & columns[second.name]):
            a, b = sample.meeting(first.where), sample.meeting(second.where)
            if few := sample.few(a ^ b, a | b):
                yield (
                    f"The analyses {first.name!r} and {second.name!r} both use {min(shared)}, and "
                    f"differ by {few}, so their difference is about them."
                )
