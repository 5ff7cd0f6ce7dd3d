"""How a method says which patients a figure is about, so that the gate can judge it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs

from fedcomp.analytics.queries.counts import Count

_T = TypeVar("_T")


@attrs.frozen(eq=False)
class Figure:
    value: Any
    counts: tuple[Count, ...]


def about(value: _T, patients: Count, *gives_away: Count) -> _T:
    """Marks a number, or a whole part of a result, as being about some patients.

    It becomes None if their count is hidden, or that of any other set whose size follows from it.
    """
    return cast(_T, Figure(value, (patients, *gives_away)))


def changed(marked: _T, change: Callable[[_T], _T]) -> _T:
    """Changes what `about` has marked, and keeps the marks."""
    if not isinstance(marked, Figure):
        return change(marked)
    return cast(_T, Figure(changed(marked.value, change), marked.counts))
