"""What one party has: its keys, its data and its resources."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import ExecutionError, InvalidValueError, TypeMismatchError
from fedcomp.core.sources import DataSource
from fedcomp.core.types import Type, leaf_types
from fedcomp.core.values import Leaf, check_leaves
from fedcomp.crypto.sealing import Identity, Roster
from fedcomp.local.program import Program
from fedcomp.plans.roles import Role

_T = TypeVar("_T")
_CACHED_KEYS = 16


class Store:
    """The values that SiteData names at one site."""

    def __init__(self, sources: Mapping[str, DataSource] = {}) -> None:
        self._sources = sources
        self._values: dict[str, tuple[Type, list[Leaf], bytes]] = {}

    def source(self, name: str) -> DataSource:
        if name not in self._sources:
            raise InvalidValueError(f"This site holds no data named {name!r}.")
        return self._sources[name]

    def write(self, name: str, spec: Type, leaves: list[Leaf], origin: bytes = b"") -> None:
        self._values[name] = (spec, leaves, origin)

    def origin(self, name: str) -> bytes:
        """For a kept result, the digest of what the site had been told when it made it.

        Another call may yet store a result that is missing now, and before it is read. So that
        one gets an origin with which no other site agrees.
        """
        if found := self._values.get(name):
            return found[2]
        return b"" if name in self._sources else secrets.token_bytes(32)

    def read(self, name: str, spec: Type, view: str = "") -> list[Leaf]:
        if name not in self._values:
            leaves = self.source(name).read(spec, view)
            check_leaves(leaf_types(spec), leaves, f"The data named {name!r}")
            return leaves
        stored, leaves, _ = self._values[name]
        if not spec.is_assignable_from(stored):
            raise TypeMismatchError(f"The data named {name!r} should be {spec}, but is {stored}.")
        return leaves

    def release(self, name: str) -> None:
        for stored in list(self._values):
            if name in (stored, stored.partition("/")[0]):
                self._values.pop(stored, None)


class Resource:
    """Something that a protocol keeps at a party between calls, such as worker processes.

    It starts at most `processes` of them: by default one for each core.
    """

    def __init__(self, processes: int | None) -> None:
        pass

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Does work ahead for the next call, while the party is idle."""

    def close(self) -> None:
        """Frees what it holds. It may be used again afterwards."""


_R = TypeVar("_R", bound=Resource)


class PartyResources:
    """What a party keeps between calls: cached keys, and one of each Resource that it has used."""

    def __init__(self, processes: int | None = None) -> None:
        self._processes = processes
        self._resources: dict[type, Any] = {}
        self._requests = self._closings = 0
        self._interrupted = threading.Event()
        self._filler: threading.Thread | None = None
        self._cache: BoundedCache[Hashable, Any] = BoundedCache(_CACHED_KEYS)
        self._lock = threading.Lock()

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        value: _T = self._cache.get_or_make(key, make)
        return value

    def get(self, kind: type[_R]) -> _R:
        with self._lock:
            if kind not in self._resources:
                self._resources[kind] = kind(self._processes)
            resource: _R = self._resources[kind]
            return resource

    @contextlib.contextmanager
    def preparing_afterwards(self) -> Iterator[None]:
        """Wraps a request. While none is open, a thread lets each Resource prepare."""
        with self._lock:
            self._requests += 1
            self._interrupted.set()
            closings = self._closings
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                if not self._requests and closings == self._closings:
                    self._interrupted = threading.Event()
                    self._filler = threading.Thread(
                        target=self._fill,
                        args=[self._filler, self._interrupted],
                        name="fedcomp-prepare",
                        daemon=True,
                    )
                    self._filler.start()

    def _fill(self, previous: threading.Thread | None, interrupted: threading.Event) -> None:
        if previous:
            previous.join()
        # The next call makes what is lacking, and reports a fault that lasts.
        with contextlib.suppress(ExecutionError):
            for resource in [*self._resources.values()]:
                resource.prepare(interrupted.is_set)

    def close(self) -> None:
        with self._lock:
            self._closings += 1
            self._interrupted.set()
            filler, self._filler = self._filler, None
        if filler:
            filler.join()
        self._cache.clear()
        for resource in [*self._resources.values()]:
            resource.close()


@attrs.frozen(eq=False)
class Party:
    """A plan with no encryption needs neither identity nor roster; the server has no identity.

    In a deployment each party `masks_every_sum`, whatever the server asks. A site there
    has its worker `run_program`, and `code` is the digest of its Python functions' source.
    """

    name: str
    role: Role
    resources: PartyResources
    store: Store = attrs.field(factory=Store)
    known_identity: Identity | None = None
    known_roster: Roster | None = None
    masks_every_sum: bool = False
    run_program: Callable[[Program, Sequence[Leaf]], list[Leaf]] | None = None
    code: bytes = b""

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
