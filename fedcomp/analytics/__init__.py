"""Tables, models and curves over sites' files, from encrypted sums. See docs/analytics.md."""

import importlib
from typing import TYPE_CHECKING, Any

from fedcomp.analytics.api import Study
from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.result import Result
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope

if TYPE_CHECKING:
    from fedcomp.analytics.estimators.converting import save_onnx

__all__ = [
    "Bound",
    "Count",
    "Counts",
    "Declaration",
    "Method",
    "Query",
    "Result",
    "Rows",
    "Scope",
    "Steps",
    "Study",
    "about",
    "ask",
    "options",
    "save_onnx",
    "together",
]


def __getattr__(name: str) -> Any:
    if name == "save_onnx":  # It loads pandas, which most commands do without.
        return importlib.import_module(f"{__name__}.estimators.converting").save_onnx
    if name == "heavy_hitters":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
