"""The one protocol that every party, layer and transport speaks."""

from __future__ import annotations

import abc
import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fedcomp.compiler.plan import Phase, Plan
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.types import Placement
from fedcomp.core.values import Array, Leaf

SERVER_NAME = "server"
KEYHOLDER_NAME = "keyholder"


def _to_sites(sites: Iterable[str] | None) -> tuple[str, ...] | None:
    if sites is None:
        return None
    names = (sites,) if isinstance(sites, str) else tuple(sites)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidValueError("`sites` names at least one site. Leave it out to ask them all.")
    return tuple(dict.fromkeys(names))


@attrs.frozen
class SiteData:
    """A value at CLIENTS that stays at the sites: a registered data set, or an earlier result.

    `view` tells each site how to read a registered table. With `sites`, a call that takes this
    value asks those sites alone.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    view: str = attrs.field(default="", validator=attrs.validators.instance_of(str), kw_only=True)
    sites: tuple[str, ...] | None = attrs.field(default=None, converter=_to_sites, kw_only=True)


@attrs.frozen(eq=False, repr=False)
class Opaque:
    """Bytes that show their carrier no value: a ciphertext, a public key, a sealed message."""

    kind: str
    parts: tuple[bytes, ...]


@attrs.frozen(eq=False, repr=False)
class Bundle:
    """The leaves of one input or result, in the clear."""

    leaves: list[Leaf]


@attrs.frozen(eq=False, repr=False)
class PerClient:
    """One payload for each client, of which a client is sent only its own."""

    by_name: Mapping[str, Any]


@attrs.frozen(eq=False, repr=False)
class ClientList:
    """Every client's leaves, as the caller of a simulation has them. None marks a dropout."""

    rows: Sequence[list[Leaf] | None]


@attrs.frozen(eq=False, repr=False)
class StackedRows(Sequence[list[Leaf]]):
    """The rows of a ClientList, kept as one array a leaf with a leading axis of clients."""

    length: int
    leaves: Sequence[Array]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        index = range(self.length)[operator.index(index)]
        return [leaf[index, ...] for leaf in self.leaves]


@attrs.frozen(eq=False, repr=False)
class Rows:
    """One tensor in the clear from each client of a Group, along the first axis."""

    array: Array


@attrs.frozen(eq=False, repr=False)
class Uploads:
    """One payload from each client of a Group, in order."""

    each: Sequence[Any]


@attrs.frozen(eq=False, repr=False)
class PartialSum:
    """The uploads of a Group's `count` clients, added up by an aggregator like the server's."""

    count: int
    total: Any


# These have no form on the wire, so a deployed site can never answer for another.
FromGroup: TypeAlias = Rows | Uploads | PartialSum
# A bare Leaf is a value in the clear.
Payload: TypeAlias = Leaf | Opaque | Bundle | PerClient | ClientList | FromGroup | SiteData


@attrs.frozen(eq=False)
class CallInfo:
    """`invited` is the number of clients asked, which fixes the encryption's parameters."""

    id: str
    plan: Plan
    invited: int

    def result_name(self, slot: int) -> str:
        return f"{self.id}/{slot}"


@attrs.frozen(eq=False, repr=False)
class Request:
    """Asks a party to do one phase of one round, or a federation to do the whole plan.

    `clients` names the senders of the reply being folded, and otherwise the cohort, which the
    key holder is told and the clients are not. A transport awaits `admit`, if there is one, before
    it takes a large reply into the server's memory.
    """

    call: CallInfo
    values: Mapping[str, Payload]
    round: int = 0
    phase: Phase = Phase.PREPARE
    clients: tuple[str, ...] = ()
    admit: Callable[[], Awaitable[None]] | None = None


@attrs.frozen(eq=False, repr=False)
class Reply:
    """`values` go on to the next phase. The rest is for the caller, and never leaves the server."""

    values: Mapping[str, Payload] = attrs.field(factory=dict)
    results: Mapping[int, Payload] = attrs.field(factory=dict)
    dropouts: Mapping[str, str] = attrs.field(factory=dict)


class Executor(abc.ABC):
    @abc.abstractmethod
    async def execute(self, request: Request) -> Reply: ...

    @abc.abstractmethod
    async def release(self, name: str) -> None:
        """Forgets one result, by its name, or all that a call left, by the call's id."""


class Group(Executor):
    """Stands for several simulated clients, which a request's `clients` names.

    It gets PerClient payloads whole, and its reply is folded as all those clients' uploads.
    """


class Layer(Executor):
    """An executor that adds something to another."""

    def __init__(self, target: Executor) -> None:
        self.target = target

    async def execute(self, request: Request) -> Reply:
        return await self.target.execute(request)

    async def release(self, name: str) -> None:
        await self.target.release(name)


class ExecutorFactory(abc.ABC):
    """Makes the executor for each call, and owns what outlives a call: keys, threads, sockets."""

    @abc.abstractmethod
    def create_executor(self, cardinalities: Mapping[Placement, int]) -> Executor:
        """`cardinalities` has the number of CLIENTS, if the call's arguments tell it."""

    @abc.abstractmethod
    def clean_up_executors(self) -> None:
        """Frees what the factory holds. It may be used again afterwards."""

    async def describe(self, data: SiteData) -> dict[str, str]:
        """Returns, by site, what `DataSource.describe` gives there."""
        raise InvalidValueError("This context has no sites with registered data.")

    async def prepare(self, plan: Plan, num_clients: int | None) -> None:
        """Does the part of a call's encrypted sums that needs no data."""
        raise InvalidValueError(
            "Only a local context prepares on request. A deployed site does so by itself, when "
            "the policies set reuse_keys."
        )


def input_id(slot: int) -> str:
    return f"input{slot}"
