"""The families of models. Each file here has one, and nothing else needs to name it."""

from __future__ import annotations

import importlib
import pkgutil

from fedcomp.analytics.models.likelihood import Family


def families() -> dict[str, type[Family]]:
    found = {}
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        for item in vars(module).values():
            if isinstance(item, type) and issubclass(item, Family) and "name" in vars(item):
                found[item.name] = item
    return found
