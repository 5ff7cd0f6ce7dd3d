"""Table 1, regression and counts over sites' tables, from encrypted sums. See docs/analytics.md."""

import importlib
from types import ModuleType

from fedcomp.analytics.result import Result
from fedcomp.analytics.study import Study

__all__ = ["Result", "Study"]


def __getattr__(name: str) -> ModuleType:
    if name == "heavy_hitters":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
