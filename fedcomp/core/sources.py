"""The data sets that a site registers."""

from __future__ import annotations

import abc

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.types import Type
from fedcomp.core.values import Leaf


class DataSource(abc.ABC):
    """`view` is the analyst's text that says how to read the data. It is untrusted."""

    @abc.abstractmethod
    def read(self, spec: Type, view: str) -> list[Leaf]:
        """Returns leaves of type `spec`. Raises DropoutError to stay out of the call."""

    def describe(self, view: str) -> str:
        """Returns, as JSON, the names in the data: its columns and their categories."""
        raise InvalidValueError("This data set is not a table, so it has no columns to describe.")
