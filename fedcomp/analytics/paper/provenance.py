"""Where a result comes from: its rows and sites, the sums that were sent, and who saw what."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fedcomp.analytics.engine.results import Outcome
from fedcomp.analytics.report import Facts, Item, Section, count
from fedcomp.core.formatting import counted, format_bytes

Content: TypeAlias = Mapping[str, Any]

_PARTIES = {
    "server": "The server, and so the analyst",
    "sites": "Each site, beside its own data",
    "keyholder": "The key holder",
    "assumptions": "This assumes",
}
# The start of `headline`, as a line of CSV.
_HEADLINE = re.compile(rb'"[\d,]+ rows? used from [\d,]+ sites? \(')


def sites_named(sites: list[str]) -> str:
    return f"{counted(len(sites), 'site')} ({', '.join(sites)})"


def headline(outcome: Outcome) -> str:
    sample = outcome.sample
    parts = [f"{counted(sample.rows, 'row')} used from {sites_named(outcome.sites)}"]
    if sample.rows_excluded:
        parts.append(f"{sample.rows_excluded:,} excluded by criteria")
    parts.append(f"{count(sample.rows_dropped)} dropped there for missing values")
    if sample.rows_withheld:
        parts.append(f"{sample.rows_withheld:,} withheld by sites under their min_rows")
    text = "; ".join(parts) + "."
    if outcome.sites_left_out:
        text += f" Left out, with all their rows: {', '.join(outcome.sites_left_out)}."
    return text


def is_earlier_csv(path: Path) -> bool:
    """Whether `--csv` wrote the file. Any other may be a site's only copy of its data."""
    with path.open("rb") as file:
        return any(map(_HEADLINE.match, file))


def _seen(content: Content) -> list[Content]:
    parts = [content] if "who_saw_what" in content else content["analyses"].values()
    return [part["who_saw_what"] for part in parts if "who_saw_what" in part]


def traffic(content: Content) -> str:
    calls, uploads, size, clear = (
        sum(part[key] for part in _seen(content))
        for key in ("calls", "uploads", "upload_bytes", "uploads_in_the_clear")
    )
    return (
        f"In {counted(calls, 'call')} the sites sent {counted(uploads, 'upload')} "
        f"({format_bytes(size)}), {clear or 'none'} of them in the clear."
    )


def exposure(content: Content) -> Iterator[str]:
    yield traffic(content)
    if any(part["names_in_the_clear"] for part in _seen(content)):
        yield "Names of columns and categories were shared openly."


def who_saw_what(content: Content) -> Section:
    parties = []
    for party, heading in _PARTIES.items():
        texts = dict.fromkeys(text for part in _seen(content) for text in part[party])
        parties.append(Section(heading, [*map(Item, texts)]))
    rules = content["rules"]
    limits = (
        f"Every sum held uploads from {counted(rules['min_clients'], 'site')} or more, and a site "
        f"with fewer usable rows than {rules['min_rows'] or 'its own limit'} withheld them."
    )
    return Section("Who saw what", [" ".join([*exposure(content), limits]), *parties])


def specification(study: Content) -> Section:
    pairs = []
    for key, value in study.items():
        is_table = isinstance(value, dict)
        entries = {f"{key}.{name}": v for name, v in value.items()} if is_table else {key: value}
        for name, entry in entries.items():
            text = entry if isinstance(entry, str) else json.dumps(entry, ensure_ascii=False)
            pairs.append((name, text))
    return Section("The study as specified", [Facts(pairs)])
