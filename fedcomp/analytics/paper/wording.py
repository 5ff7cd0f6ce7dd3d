"""The parts of a study file that change how results read, and nothing that is computed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

import fedcomp as fc
from fedcomp.analytics.paper.provenance import Content
from fedcomp.tables import documents as check
from fedcomp.tables.spelling import matching_names

_CHOICES: dict[str, tuple[Any, ...]] = {
    "tests": (True, False),
    "centre": ("both", "mean", "median"),
}


def _tables(study: Content, key: str) -> dict[str, dict[str, Any]]:
    tables = check.mapping(study.get(key, {}), key)
    return {name: check.mapping(table, f"{key}.{name}") for name, table in tables.items()}


def _texts(tables: Mapping[str, Content], key: str) -> dict[str, str]:
    return {
        name: check.text(table[key], f"The {key} of {name}")
        for name, table in tables.items()
        if key in table
    }


@attrs.frozen
class Wording:
    """`labels` are by column, and `titles` and `options` by analysis."""

    title: str | None = None
    labels: Mapping[str, str] = attrs.field(factory=dict)
    titles: Mapping[str, str] = attrs.field(factory=dict)
    options: Mapping[str, Content] = attrs.field(factory=dict)

    @classmethod
    def of(cls, study: Content) -> Self:
        analyses = _tables(study, "analyses")
        for name, options in analyses.items():
            for key, choices in _CHOICES.items():
                if options.get("kind") == "stats" and options.get(key, choices[0]) not in choices:
                    words = ", ".join(str(choice).lower() for choice in choices)
                    raise fc.InvalidValueError(f"analyses.{name}: `{key}` is one of: {words}.")
        header = {"the study": check.mapping(study.get("study", {}), "study")}
        title = _texts(header, "title").get("the study")
        labels = _texts(_tables(study, "columns"), "label")
        return cls(title, labels, _texts(analyses, "title"), analyses)

    def updated(self, new: Wording) -> Wording:
        """What `new` does not give stays as it was."""
        labels = dict(self.labels)
        for name, label in new.labels.items():
            labels[next(iter(matching_names(name, labels)), name)] = label
        return Wording(
            new.title or self.title,
            labels,
            {**self.titles, **new.titles},
            {**self.options, **new.options},
        )

    def headings(self, names: Iterable[str]) -> dict[str, str]:
        """A distinct title for each analysis."""
        titles = {n: self.titles.get(n) or n[:1].upper() + n[1:].replace("_", " ") for n in names}
        listed = list(titles.values())
        return {n: t if listed.count(t) == 1 else f"{t} ({n})" for n, t in titles.items()}
