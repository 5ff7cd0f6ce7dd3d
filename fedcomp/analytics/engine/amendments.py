"""Which changes to a study need no new approval."""

from __future__ import annotations

import copy
from typing import Any

import attrs

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.methods.options import option_of
from fedcomp.tables.spelling import matching_names


def covers(approved: StudyPlan, requested: StudyPlan) -> bool:
    """Whether `requested` only has other labels and formatting, or fewer analyses."""
    is_part = requested.meanings.items() <= approved.meanings.items()
    return is_part and requested.setting == approved.setting


def relabelled(approved: StudyPlan, requested: StudyPlan) -> dict[str, Any]:
    """The whole approved study, in the words of the one that it `covers`."""
    document = copy.deepcopy(dict(approved.document))
    _copy_key("title", requested.title, document["study"])
    for name in approved.file.schema.columns.keys() | requested.file.schema.columns.keys():
        label = requested.file.schema.rule(name).label
        known = matching_names(name, document.get("columns", {}))
        if known or label:
            rule = document.setdefault("columns", {}).setdefault(known[0] if known else name, {})
            _copy_key("label", label, rule)
    for name, planned in requested.analyses.items():
        table = {key.replace("-", "_"): value for key, value in document["analyses"][name].items()}
        for field in attrs.fields(type(planned.method)):
            if option_of(field).cosmetic:
                _copy_key(field.name, getattr(planned.method, field.name), table)
        document["analyses"][name] = table
    return document


def _copy_key(key: str, value: Any, table: dict[str, Any]) -> None:
    table.pop(key, None)
    if value is not None:
        table[key] = value
