"""The kinds of analysis: fedcomp's own, and those that a study names from outside."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcomp.analytics.methods.interface import Method
from fedcomp.core.errors import InvalidValueError
from fedcomp.tables import documents as check

# Each is imported when it is first used, as "module:Class".
BUILT_IN = {
    "stats": "fedcomp.analytics.methods.stats.method:Stats",
    "regress": "fedcomp.analytics.methods.regress.method:Regress",
    "survival": "fedcomp.analytics.methods.survival.method:Survival",
    "count": "fedcomp.analytics.methods.count.method:CountRows",
    "validate": "fedcomp.analytics.methods.validate.method:Validate",
    "boost": "fedcomp.analytics.methods.boost.method:Boost",
    "survey": "fedcomp.analytics.methods.survey:Survey",
    "model_survey": "fedcomp.analytics.methods.validate.survey:ModelSurvey",
    "check": "fedcomp.analytics.methods.check:Check",
}


def import_name(kind: type[Method[Any]]) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def load_method(name: str) -> type[Method[Any]]:
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InvalidValueError(
            f'The method {name!r} cannot be loaded: {error}. It is named as "module:Class", and '
            "must be installed."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InvalidValueError(f"{name} is not a subclass of fedcomp.analytics.Method.")
    return found


def method_class(kind: Any, outside: Sequence[str] = (), what: str = "kind") -> type[Method[Any]]:
    """Imports the `outside` methods, so they must be ones that this party has chosen to trust."""
    if isinstance(kind, str) and kind in BUILT_IN:
        return load_method(BUILT_IN[kind])
    others = {each.kind: each for each in map(load_method, outside)}
    return others[check.choice(kind, what, [*BUILT_IN, *others])]


def from_table(table: Mapping[str, Any], outside: Sequence[str], what: str) -> Method[Any]:
    """Reads a study file's [analyses.NAME]. A key may have the command's hyphens."""
    options = {key.replace("-", "_"): value for key, value in table.items()}
    kind = method_class(options.pop("kind", None), outside, f"{what}.kind")
    return kind(**check.mapping(options, what, attrs.fields_dict(kind)))


def to_table(method: Method[Any]) -> dict[str, Any]:
    """The options that differ from their defaults, as a study file has them."""
    table: dict[str, Any] = {"kind": method.kind}
    for field in attrs.fields(type(method)):
        value, default = getattr(method, field.name), field.default
        if value != (default.factory() if isinstance(default, attrs.Factory) else default):  # type: ignore[arg-type]
            table[field.name] = list(value) if isinstance(value, tuple) else value
    return table
