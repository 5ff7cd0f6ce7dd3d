"""What each operator and function does to columns of float64, in which NaN is a missing value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import InvalidValueError

_MANY = 10_000


@attrs.frozen
class Function:
    """`apply` is None for a function that the analyst's side rewrites in terms of others."""

    apply: Callable[..., Any] | None
    usage: str = "x"
    least: int = 1
    most: int = 1

    def takes(self, count: int) -> bool:
        return self.least <= count <= self.most


def _binary(apply: Callable[..., Any], usage: str = "x, y") -> Function:
    return Function(apply, usage, 2, 2)


def _known_if_both(apply: Callable[..., Any]) -> Function:
    return _binary(lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, apply(x, y)))


def is_true(x: Any) -> Any:
    return np.greater(x, 0) | np.less(x, 0)


def _not(x: Any) -> Any:
    return np.where(np.isnan(x), np.nan, x == 0)


def _or(x: Any, y: Any) -> Any:
    return np.where(is_true(x) | is_true(y), 1.0, np.where((x == 0) & (y == 0), 0.0, np.nan))


def _in(x: Any, *items: Any) -> Any:
    return functools.reduce(_or, (_EQUAL(x, item) for item in items), 0.0)


def _round(x: Any, digits: Any = 0.0) -> Any:
    """Halves go away from zero, as in SQL and in spreadsheets."""
    unit = 10.0 ** np.trunc(digits)
    size = np.abs(x) * unit
    whole = np.floor(size)
    return np.sign(x) * np.where(size - whole >= 0.5, whole + 1, whole) / unit


def _folding(apply: Callable[..., Any]) -> Function:
    return Function(lambda *items: functools.reduce(apply, items), "x, y, ...", 2, _MANY)


def _bin(x: Any, *cuts: Any) -> Any:
    return np.where(np.isnan(x), np.nan, sum(x >= cut for cut in cuts))


def _recode(x: Any, *pairs: Any) -> Any:
    found = np.full(np.shape(x), np.nan)
    for code, level in zip(pairs[0::2], pairs[1::2], strict=False):
        found = np.where(x == code, level, found)
    if np.any(np.isnan(found) & ~np.isnan(x)):
        raise InvalidValueError("A derived column has a value that is not among its `levels`.")
    return found


_EQUAL: Any = _known_if_both(np.equal).apply

# What users can call by name.
FUNCTIONS = {
    "abs": Function(np.abs),
    "sqrt": Function(np.sqrt),
    "exp": Function(np.exp),
    "log": Function(np.log),
    "log2": Function(np.log2),
    "log10": Function(np.log10),
    "floor": Function(np.floor),
    "ceil": Function(np.ceil),
    "round": Function(_round, "x) or round(x, digits", 1, 2),
    "min": _folding(np.minimum),
    "max": _folding(np.maximum),
    "missing": Function(np.isnan),
    "coalesce": _folding(lambda x, y: np.where(np.isnan(x), y, x)),
    "if_else": Function(
        lambda test, x, y: np.where(np.isnan(test), np.nan, np.where(test != 0, x, y)),
        "condition, if_true, if_false",
        3,
        3,
    ),
    "days": _binary(lambda start, end: end - start, "start, end"),
    "date": Function(None, '"2020-12-31"'),
    "cut": Function(None, 'x, [50, 65]) or cut(x, [50, 65], ["young", "middle", "old"]', 2, 3),
}

# Operators, and what `cut`, categories and models are rewritten to.
OPERATIONS = {
    **FUNCTIONS,
    "+": _binary(np.add),
    "-": _binary(np.subtract),
    "*": _binary(np.multiply),
    "/": _binary(np.divide),
    "**": _known_if_both(np.power),
    "neg": Function(np.negative),
    "<": _known_if_both(np.less),
    "<=": _known_if_both(np.less_equal),
    ">": _known_if_both(np.greater),
    ">=": _known_if_both(np.greater_equal),
    "==": _binary(_EQUAL),
    "!=": _known_if_both(np.not_equal),
    "not": Function(_not),
    "or": _binary(_or),
    "and": _binary(lambda x, y: _not(_or(_not(x), _not(y)))),
    "in": Function(_in, "", 2, _MANY),
    "bin": Function(_bin, "", 2, _MANY),
    "recode": Function(_recode, "", 3, _MANY),
    "only_if": _binary(lambda x, test: np.where(is_true(test), x, np.nan)),
}
