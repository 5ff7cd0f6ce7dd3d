"""What a model needs of the analysis that fits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.steps import Steps
from fedcomp.analytics.rules.limits import Limits


class Setting(Protocol):
    """A method's `Bound` is one."""

    @property
    def limits(self) -> Limits: ...

    @property
    def size(self) -> Count: ...

    @property
    def patients(self) -> Patients: ...

    @property
    def sites(self) -> Sequence[str]: ...

    @property
    def has_repeats(self) -> bool: ...

    @property
    def is_replicate(self) -> bool: ...

    @property
    def stands_apart(self) -> Callable[[Basis], Steps[bool]]: ...

    def note(self, kind: str, text: str, advice: str = "", column: str | None = None) -> None: ...
