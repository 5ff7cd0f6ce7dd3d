"""`check`: how each site's table is read, where the sites disagree, and a first schema."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics import comparison
from fedcomp.analytics.comparison import Finding
from fedcomp.analytics.result import Result
from fedcomp.analytics.session import Session
from fedcomp.analytics.variables import Variables, accounts_of, resolve
from fedcomp.core.formatting import counted, printable
from fedcomp.core.sources import DataSource
from fedcomp.tables.columns import EMPTY, TEXT
from fedcomp.tables.inspection import inspect
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, NUMBER, Schema
from fedcomp.tables.spelling import matching_names
from fedcomp.tables.view import TALLIES, View


class Checked(Result):
    """It has findings, and no tables."""

    def to_text(self, warnings: bool = True) -> str:
        lines, findings = [], self["findings"]
        for site, choices in self["reading"].items():
            lines += [site, *(f"  {choice}" for choice in choices), ""]
        lines.append(f"{counted(len(findings), 'finding')}:" if findings else "No findings.")
        lines += [f"- {finding['message']}" for finding in findings]
        return "\n".join(map(printable, lines))

    def to_html(self) -> str:
        return f'<!doctype html><meta charset="utf-8"><pre>{html.escape(self.to_text())}</pre>'

    def to_csv(self) -> str:
        raise fc.InvalidValueError("A check has no tables. Use to_text() or to_json().")


def check(session: Session, schema: Schema, sources: Mapping[str, DataSource]) -> Checked:
    """`sources` is empty for a deployment, whose files only their own operators can inspect."""
    inspections = {site: inspect(source, schema, site) for site, source in sources.items()}
    problems = [problem for found in inspections.values() for problem in found.problems]
    doubts = [doubt for found in inspections.values() for doubt in found.warnings]
    findings = [Finding(notice.column, notice.text) for notice in (*problems, *doubts)]
    is_readable = all(found.is_readable for found in inspections.values())
    draft = None
    if is_readable:
        codes = {name: {"type": CATEGORY} for found in inspections.values() for name in found.codes}
        faulty = [problem.column for problem in problems if problem.column]
        rules, compared = _compare(session, schema.with_rules(codes), faulty)
        findings += compared
        findings += [Finding(n.column, n.text) for _, n in comparison.standing_out(sources)]
        findings = list(dict.fromkeys(findings))
        draft = _draft(schema.with_rules(rules), findings)
    return Checked(
        {
            "analysis": "check",
            "sites": list(sources) or session.sites,
            "reading": {site: found.choices for site, found in inspections.items()},
            "findings": [attrs.asdict(finding) for finding in findings],
            "readable": is_readable,
            "schema": draft,
            "warnings": [],
        }
    )


def _ignoring(schema: Schema, names: list[str]) -> Schema:
    return schema.with_rules({name: {"type": IGNORE} for name in names})


def _compare(
    session: Session, schema: Schema, faulty: list[str]
) -> tuple[dict[str, dict[str, Any]], list[Finding]]:
    """Returns a rule for each column that the sites agree on the type of, and the findings."""
    readable = _ignoring(schema, faulty)
    types: dict[str, dict[str, str]] = {}
    for site, account in accounts_of(session, View(readable)).items():
        for column in account.values():
            name = next(iter(matching_names(column["name"], types)), column["name"])
            kind = CATEGORY if column.get("declared") else column["type"]
            types.setdefault(name, {})[site] = kind
    findings, rules, mixed = [], {name: {} for name in faulty}, []  # type: ignore[var-annotated]
    for name, kinds in types.items():
        seen = set(kinds.values()) - {EMPTY}
        if len(seen) > 1 and seen != {CATEGORY, TEXT}:
            mixed.append(name)
            held = "; ".join(
                f"{kind} at {sum(found == kind for found in kinds.values())}"
                for kind in sorted(seen)
            )
            findings.append(Finding(name, f"The sites differ in the type of {name}: {held}."))
        rules[name] = {"type": DATE} if seen == {DATE} else {}
        if TEXT in seen and name not in mixed and not matching_names(name, [schema.id or ""]):
            rules[name] = {"type": IGNORE} if schema.rule(name).type is None else {}
    unused = [name for name, kinds in types.items() if TEXT in kinds.values()]
    dates = [name for name, rule in rules.items() if rule.get("type") == DATE]
    known = _ignoring(
        readable, [*mixed, *unused, *(n for n in dates if schema.rule(n).type is None)]
    )
    variables = resolve(session, known, (), everything=True)
    view = variables.view([])
    findings += comparison.compare(session, view, variables.all)
    for note in session.notes:
        column = next(
            (n for n in types if re.search(rf"^In {re.escape(n)},|{re.escape(repr(n))}", note)),
            None,
        )
        if not note.endswith("it holds dates.") and " is left out: it holds text" not in note:
            findings.append(Finding(column, note))
    for name in schema.columns:
        rules.setdefault(name, {})
    for name, rule in _settled(session, variables).items():
        rules[next(iter(matching_names(name, rules)), name)] = rule
    return rules, findings


def _settled(session: Session, variables: Variables) -> dict[str, dict[str, Any]]:
    """Lists a column's levels only if the sites have named them all, as any other is an error."""
    rules: dict[str, dict[str, Any]] = {}
    open_ones = [variable for variable in variables.all if variable.is_open]
    pooled = comparison.pooled_counts(session, variables.view([]), [v.name for v in open_ones])
    for variable in variables.all:
        rules[variable.name] = {"type": NUMBER if variable.levels is None else CATEGORY}
        counts = pooled.get(variable.name, np.empty(0))[TALLIES:]
        if variable.levels and len(counts) and not counts[len(variable.levels)]:
            rules[variable.name] = {"levels": list(variable.levels)}
    return rules


def _draft(schema: Schema, findings: list[Finding]) -> str:
    """TOML that changes no result. What a person must decide is in comments."""
    document = dict(schema.document)
    columns, sites = document.pop("columns", {}), document.pop("sites", {})
    lines = ["# A draft by `fedcomp check`. Read the comments, and settle what they say."]
    lines += _assignments(document)
    for name, rule in columns.items():
        lines += ["", f"[columns.{_key(name)}]"]
        messages = [f.message for f in findings if f.column and matching_names(f.column, [name])]
        lines += [f"# {_quoted(message)[1:-1]}".replace('\\"', '"') for message in messages]
        lines += _assignments(rule)
    for site, override in sites.items():
        lines += ["", f"[sites.{_key(site)}]", *_assignments(override)]
    return "\n".join([*lines, ""])


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in table.items()]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _quoted(name)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_assignments(value))} }}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_value, value))}]"
    return _quoted(value) if isinstance(value, str) else json.dumps(value)
