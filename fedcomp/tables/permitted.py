"""Holds a table to the columns that its site's policy lists."""

from __future__ import annotations

from collections.abc import Sequence

from fedcomp.core.errors import PrivacyError
from fedcomp.tables.spelling import name_key
from fedcomp.tables.table import Table


def not_listed(name: str) -> PrivacyError:
    return PrivacyError(f"{name[:80]!r} is not in the policy's `columns`, so it cannot be read.")


def by_position(origin: str) -> PrivacyError:
    """By position, a schema could give any column a permitted name."""
    return PrivacyError(
        f"The schema's `names` are not those in the header of {origin}. With `columns` in the "
        "policy, a schema cannot name columns by their position."
    )


class Permission:
    """Judges the file's own column that a name leads to, whatever the schema calls it.

    With no `listed`, all are permitted. Another table's are listed with a `prefix`, as labs.result.
    The table keeps the rest, as they show which rows are totals, and which categories would point
    at a patient.
    """

    def __init__(self, listed: Sequence[str] | None = None, prefix: str = "") -> None:
        self.prefix, self._is_open = prefix, listed is None
        self._listed: dict[str, list[str]] = {}
        for name in (name[len(prefix) :] for name in listed or () if name.startswith(prefix)):
            self._listed.setdefault(name_key(name), []).append(name)

    def covers(self, table: Table, source: str) -> bool:
        if self._is_open or not (listed := self._listed.get(name_key(source))):
            return self._is_open
        # A file may have both "age" and "AGE". One that has neither gets the usual error.
        return set(map(table.find, listed)).issuperset(table.spelled_like(source))
