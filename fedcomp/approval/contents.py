"""The sections of a review that depend on the study alone, and on no site's data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from fedcomp.analytics.engine.planning import Planned, StudyPlan
from fedcomp.analytics.methods import registry
from fedcomp.analytics.queries import agreement
from fedcomp.analytics.report import Item, Section
from fedcomp.analytics.rules import census, history, leverage, sets
from fedcomp.approval.checks import columns_at, other_columns_at
from fedcomp.core.formatting import counted
from fedcomp.expressions.nodes import to_text
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import matching_names

# What the engine asks in every study, whatever its analyses declare.
_ALWAYS_ASKED = (
    census.Flow,
    census.HowMany,
    census.WhatIsMissing,
    sets.Differs,
    history.FromHistory,
    leverage.StandsApart,
    agreement.Distribution,
    agreement.Verdict,
    agreement.Doubts,
)
_SETTINGS = {
    "absent": "these columns count as missing in every row",
    "above_limit": "a value such as >90 is read as",
    "below_limit": "a value such as <5 is read as",
    "bounds": "the least and greatest value",
    "decimal": "the decimal mark",
    "encoding": "the text's encoding",
    "format": "dates are written as",
    "from": "is read from the file's column",
    "label": "the analyst's label",
    "levels": "categories",
    "missing": "these values count as missing",
    "names": "with no header, the columns are named",
    "reference": "the category that others are compared with",
    "rows": "only the file's lines from and to",
    "scale": "values are multiplied by",
    "sheet": "the workbook's sheet",
    "step": "values come in steps of",
}


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def settings_in(table: Mapping[str, Any], but: str = "") -> list[str]:
    return [
        f"{_SETTINGS.get(key, key)}: {shown(value)}"
        for key, value in table.items()
        if key not in ("columns", "sites", "id", "tables", "derive", but)
    ]


def rule_of(name: str, schema: Mapping[str, Any], but: str = "") -> list[str]:
    rules = schema.get("columns", {})
    return [
        line for found in matching_names(name, rules) for line in settings_in(rules[found], but)
    ]


def what_it_reads(study: StudyPlan, site: str) -> Section:
    schema, in_file = study.file.schema, columns_at(study, site)
    items = []
    for name in schema.behind(study.columns):
        text = name
        if link := schema.link(name):
            text += f" is {link.describe()}"
        elif name not in in_file:
            text += ", which is not read at this site"
        elif in_file[name] != name:
            text += f", which is this site's column {in_file[name]!r}"
        if matching_names(name, [schema.id or ""]):
            text += ": identifies patients, and serves only to count and cluster them"
        items.append(Item(text, rule_of(name, study.schema.document)))
    items += [
        Item(f"{name} is worked out as {to_text(node)}", rule_of(name, schema.document))
        for name, node in study.file.derive.items()
    ]
    if for_all := settings_in(schema.document):
        items.append(Item("How every site's file is read", for_all))
    items += [Item(f"Only at {other}", _all_in(own)) for other, own in schema.sites.items()]
    for name, table in schema.tables.items():
        text = f"The table {name}, whose rows are matched to patients by {table.id}"
        items.append(Item(text, reading_of(table)))
    count = counted(len(set(in_file.values())), "column")
    others = "".join(f", {name}" for name in other_columns_at(study, site))
    text = f"It reads {count} of {study.data}{others}, and no others."
    return Section("What it reads", [text, *items])


def reading_of(table: Schema) -> list[str]:
    """All that the study says of one of the other tables."""
    only = (f"only at {site}: {line}" for site, own in table.sites.items() for line in _all_in(own))
    return [*_all_in(table.document), *only]


def _all_in(table: Mapping[str, Any]) -> list[str]:
    rules = table.get("columns", {}).items()
    own = (f"{name}: {line}" for name, rule in rules for line in settings_in(rule))
    return [*settings_in(table), *own]


def described(planned: Planned) -> Item:
    used = dict.fromkeys(variable.name for variable in planned.variables)
    details = [f"from: {'; '.join(used)}"] if used else []
    for key, value in registry.to_table(planned.method).items():
        if key not in ("kind", "columns"):
            name = "the analyst's title" if key == "title" else key
            details.append(f"{name}: {shown(value)}")
    return Item(f"The analysis {planned.name!r} {planned.declaration.words}", details)


def what_the_analyst_gets(study: StudyPlan) -> Section:
    limits = study.limits
    text = (
        "The analyst gets the results of these analyses, once every site has signed them, and the "
        f"numbers of patients behind them. Each needs {counted(limits.min_clients, 'site')} "
        "(min_clients)."
    )
    if not limits.are_off:
        text += f" A count of {limits.few} is hidden (min_cell)."
    return Section("What the analyst gets", [text, *map(described, study.analyses.values())])


def what_the_sites_see(study: StudyPlan) -> Section:
    users: dict[str, dict[str, None]] = {kind.reveals: {} for kind in _ALWAYS_ASKED}
    for name, planned in study.analyses.items():
        for kind in planned.declaration.queries:
            users.setdefault(kind.reveals, {})[name] = None
    items = [
        Item(f"{words[:1].upper()}{words[1:]}" + (f" ({', '.join(names)})" if names else ""))
        for words, names in users.items()
    ]
    text = (
        "To work out the results, the software at every site of the study holds these totals in "
        "memory. The analyst does not see them. A site that altered its software could read them, "
        "and subtract its own share."
    )
    return Section("What the sites see", [text, *items])
