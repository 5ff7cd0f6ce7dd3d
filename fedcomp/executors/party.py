"""What one party has: its keys, its data and its tools."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import attrs

from fedcomp.compiler.plan import Role
from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import ExecutionError, InvalidValueError, TypeMismatchError
from fedcomp.core.sources import DataSource
from fedcomp.core.types import Type, leaf_types
from fedcomp.core.values import Leaf, check_leaves
from fedcomp.crypto import tfhe
from fedcomp.crypto.sealing import Identity, Roster

_T = TypeVar("_T")
_CACHED_KEYS = 16


class Store:
    """The values that SiteData names at one site."""

    def __init__(self, sources: Mapping[str, DataSource] = {}) -> None:
        self._sources = sources
        self._values: dict[str, tuple[Type, list[Leaf]]] = {}

    def source(self, name: str) -> DataSource:
        if name not in self._sources:
            raise InvalidValueError(f"This site holds no data named {name!r}.")
        return self._sources[name]

    def write(self, name: str, spec: Type, leaves: list[Leaf]) -> None:
        self._values[name] = (spec, leaves)

    def read(self, name: str, spec: Type, view: str = "") -> list[Leaf]:
        if name not in self._values:
            leaves = self.source(name).read(spec, view)
            check_leaves(leaf_types(spec), leaves, f"The data named {name!r}")
            return leaves
        stored, leaves = self._values[name]
        if not spec.is_assignable_from(stored):
            raise TypeMismatchError(f"The data named {name!r} should be {spec}, but is {stored}.")
        return leaves

    def release(self, name: str) -> None:
        for stored in list(self._values):
            if name in (stored, stored.partition("/")[0]):
                self._values.pop(stored, None)


class Toolbox:
    """What a party keeps between calls: keys, circuits, and the process that runs Concrete."""

    def __init__(self) -> None:
        self._cache: BoundedCache[Hashable, Any] = BoundedCache(_CACHED_KEYS)
        self._lock = threading.Lock()
        self._worker: tfhe.Worker | None = None

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        value: _T = self._cache.get_or_make(key, make)
        return value

    @property
    def worker(self) -> tfhe.Worker:
        with self._lock:
            self._worker = self._worker or tfhe.Worker()
            return self._worker

    def close(self) -> None:
        self._cache.clear()
        with self._lock:
            worker, self._worker = self._worker, None
        if worker:
            worker.close()


@attrs.frozen(eq=False)
class Party:
    """A plan with no encryption needs neither identity nor roster; the server has no identity."""

    name: str
    role: Role
    toolbox: Toolbox
    store: Store = attrs.field(factory=Store)
    known_identity: Identity | None = None
    known_roster: Roster | None = None

    @property
    def identity(self) -> Identity:
        if self.known_identity is None:
            raise ExecutionError(f"{self.name} has no private keys.")
        return self.known_identity

    @property
    def roster(self) -> Roster:
        if self.known_roster is None:
            raise ExecutionError(f"{self.name} has no roster.")
        return self.known_roster
