"""`check`: how each site's table is read, where the sites disagree, and a first schema."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.analytics.engine import local
from fedcomp.analytics.engine.session import Session
from fedcomp.analytics.notices import DOUBT
from fedcomp.analytics.result import Result
from fedcomp.analytics.study.drafting import accounts_of
from fedcomp.analytics.study.file import load_study_file
from fedcomp.core.formatting import counted, printable
from fedcomp.tables.columns import EMPTY, TEXT
from fedcomp.tables.inspection import inspect
from fedcomp.tables.schema import CATEGORY, DATE, IGNORE, Schema, schema_in
from fedcomp.tables.spelling import matching_names, name_key
from fedcomp.tables.view import View


@attrs.frozen
class Finding:
    """`column` is None for what concerns a whole table."""

    column: str | None
    message: str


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


def check(session: Session, schema: Schema) -> Checked:
    """Only their own operators can inspect the files of real sites."""
    sources = session.settings.sources
    inspections = {site: inspect(source, schema, site) for site, source in sources.items()}
    problems = [problem for found in inspections.values() for problem in found.problems]
    doubts = [doubt for found in inspections.values() for doubt in found.warnings]
    findings = [Finding(notice.column, notice.text) for notice in (*problems, *doubts)]
    is_readable = all(found.is_readable for found in inspections.values())
    draft, sites = None, list(sources)
    if is_readable:
        codes = {name: {"type": CATEGORY} for found in inspections.values() for name in found.codes}
        faulty = [problem.column for problem in problems if problem.column]
        readable = _ignoring(schema.with_rules(codes), faulty)
        rules, unusable, mixed = _types(session, readable)
        settled, compared, sites = _compare(session, _ignoring(readable, unusable))
        findings = list(dict.fromkeys([*findings, *mixed, *compared]))
        spelled = {name_key(name): name for name in rules}
        rules |= {spelled.get(name_key(name), name): rule for name, rule in settled.items()}
        draft = _draft(schema.with_rules({name: {} for name in faulty} | rules), findings)
    return Checked(
        {
            "analysis": "check",
            "sites": sites,
            "reading": {site: found.choices for site, found in inspections.items()},
            "findings": [attrs.asdict(finding) for finding in findings],
            "readable": is_readable,
            "schema": draft,
            "warnings": [],
        }
    )


def _ignoring(schema: Schema, names: list[str]) -> Schema:
    """A column from another table goes, if it or anything that it reads is to be ignored."""
    keys, document = set(map(name_key, names)), dict(schema.document)
    gone = [name for name in schema.linked if keys & set(map(name_key, schema.behind([name])))]
    if gone:
        document["derive"] = {n: e for n, e in document["derive"].items() if n not in gone}
    return schema_in(document, "The schema").with_rules(
        {n: {"type": IGNORE} for n in [*names, *gone]}
    )


def _types(session: Session, schema: Schema) -> tuple[dict[str, Any], list[str], list[Finding]]:
    """Returns a first rule for each column, those that cannot be compared, and the findings."""
    types: dict[str, tuple[str, list[str]]] = {}
    for accounts in accounts_of(session.describe(View(schema))).values():
        for account in accounts:
            kinds = types.setdefault(name_key(account.name), (account.name, []))[1]
            kinds.append(CATEGORY if account.declared else account.type)
    rules: dict[str, Any] = {}
    unusable, findings = [], []
    for name, kinds in types.values():
        seen = set(kinds) - {EMPTY}
        if is_mixed := len(seen) > 1 and seen != {CATEGORY, TEXT}:
            held = "; ".join(f"{kind} at {kinds.count(kind)}" for kind in sorted(seen))
            findings.append(Finding(name, f"The sites differ in the type of {name}: {held}."))
        rules[name] = {"type": DATE} if seen == {DATE} else {}
        if TEXT in seen and not is_mixed and not schema.is_id(name) and not schema.rule(name).type:
            rules[name] = {"type": IGNORE}
        if (is_mixed or seen & {TEXT, DATE}) and schema.rule(name).type != DATE:
            unusable.append(name)
    return rules, [name for name in unusable if not schema.is_id(name)], findings


def _compare(session: Session, schema: Schema) -> tuple[dict[str, Any], list[Finding], list[str]]:
    """Lists a column's levels only if the sites have named them all, as any other is an error."""
    try:
        plan = session.plan(load_study_file(schema.document), {"check": {"kind": "check"}})
    except fc.InvalidValueError as error:  # Whoever runs a check has named no analysis.
        raise type(error)(error.message.removeprefix("analyses.check: ")) from None
    published = session.run(plan)
    outcome = published.single()
    findings = [Finding(each.column, str(each)) for each in outcome.notices if each.kind == DOUBT]
    if published.locally:
        findings += [Finding(n.column, n.text) for _, n in local.standing_out(published.locally)]
    found = published.plan.header.found or {}
    rules: dict[str, Any] = {name: {"type": each.type} for name, each in found.items()}
    rules |= {name: {"levels": levels} for name, levels in outcome.body.levels.items()}
    return rules, findings, [*published.plan.sites]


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
