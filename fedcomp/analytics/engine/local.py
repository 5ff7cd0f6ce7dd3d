"""The analyst's side of a study whose files are here."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.analytics.engine.results import Outcome, StudyOutcome, Withheld
from fedcomp.analytics.engine.run import RanLocally
from fedcomp.analytics.notices import DOUBT, Notice
from fedcomp.analytics.queries.agreement import READING
from fedcomp.core import sources
from fedcomp.tables.database import without_secrets


def name_sites(sites: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Names a file's site by the first of its stem, its folder and its path that is distinct."""
    if isinstance(sites, (str, os.PathLike)) or hasattr(sites, "columns"):
        raise fc.TypeMismatchError("A study takes a list or dict, with one table for each site.")
    tables = list(sites.values() if isinstance(sites, Mapping) else sites)
    paths = [
        Path(without_secrets(str(t))) if isinstance(t, (str, os.PathLike)) else None for t in tables
    ]
    files = [path.resolve() for path in paths if path]
    if repeated := [file for file in files if files.count(file) > 1]:
        raise fc.InvalidValueError(f"{repeated[0]} is given twice, so its rows would count twice.")
    if isinstance(sites, Mapping):
        return dict(sites)
    numbered = [f"site{index + 1}" for index in range(len(tables))]
    ways: list[Callable[[Path], str]] = [lambda p: p.stem, lambda p: p.resolve().parent.name, str]
    for way in ways:
        names = [way(path) if path else own for path, own in zip(paths, numbered, strict=True)]
        if len(set(names) - {"", "server", "keyholder"}) == len(names):
            return dict(zip(names, tables, strict=True))
    return dict(zip(numbered, tables, strict=True))


def standing_out(ran: RanLocally) -> Iterator[tuple[str, sources.Notice]]:
    """What the sites would have logged, less the differences that a wider one explains."""
    doubts = [(site, notice) for site, own in ran.doubts.items() for notice in own]
    widest: dict[tuple[str | None, str], int] = {}
    for _, notice in doubts:
        key = notice.column, notice.kind
        widest[key] = max(widest.get(key, 0), notice.strength)
    return ((site, n) for site, n in doubts if n.strength == widest[n.column, n.kind])


def with_own_knowledge(outcome: StudyOutcome, ran: RanLocally) -> StudyOutcome:
    """Whoever has the files needs no site's log. No figure is quoted: a result is passed on."""
    sites: dict[tuple[str | None, str | None], list[str]] = {}
    notices = [*outcome.notices]
    for site, doubt in standing_out(ran):
        if doubt.strength:
            sites.setdefault((doubt.column, doubt.kind), []).append(site)
        else:
            notices.append(Notice(DOUBT, doubt.text, column=doubt.column))

    def named(notice: Notice) -> Notice:
        if not (names := sites.get((notice.column, notice.subject))):
            return notice
        return attrs.evolve(notice, text=f"{notice.text[:-1]}: {', '.join(names)}.", advice="")

    def explained(name: str, own: Outcome | Withheld) -> Outcome | Withheld:
        if isinstance(own, Outcome):
            return attrs.evolve(
                own, notices=[named(n) for n in own.notices if n.subject != READING]
            )
        error = ran.errors[name]
        return (
            attrs.evolve(own, withheld=error.message) if isinstance(error, fc.FedcompError) else own
        )

    analyses = {name: explained(name, own) for name, own in outcome.analyses.items()}
    return attrs.evolve(outcome, analyses=analyses, notices=[*dict.fromkeys(notices)])
