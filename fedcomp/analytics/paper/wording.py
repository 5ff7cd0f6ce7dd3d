"""The parts of a study file that change how results read, and nothing that is computed."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

from fedcomp.analytics.methods.options import option_of
from fedcomp.analytics.paper.provenance import Content
from fedcomp.tables import documents as check
from fedcomp.tables.spelling import matching_names


def _tables(study: Content, key: str) -> dict[str, dict[str, Any]]:
    tables = check.mapping(study.get(key, {}), key)
    return {name: check.mapping(table, f"{key}.{name}") for name, table in tables.items()}


def _texts(tables: Mapping[str, Content], key: str) -> dict[str, str]:
    return {
        name: check.text(table[key], f"The {key} of {name}")
        for name, table in tables.items()
        if key in table
    }


def formatting(method: type[Any], table: Content) -> dict[str, Any]:
    """The formatting options in an analysis's table, checked, and with their defaults."""
    given = {key.replace("-", "_"): value for key, value in table.items()}
    checked = types.SimpleNamespace()
    for field in attrs.fields(method):
        if option_of(field).cosmetic:
            setattr(checked, field.name, field.default)
            if field.name in given:
                field.validator(checked, field, given[field.name])
    return vars(checked)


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
        header = {"the study": check.mapping(study.get("study", {}), "study")}
        title = _texts(header, "title").get("the study")
        labels = _texts(_tables(study, "columns"), "label")
        return cls(title, labels, _texts(analyses, "title"), analyses)

    def updated(self, new: Wording) -> Wording:
        """A label, title or analysis that `new` lacks stays as it was."""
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
