"""The one interface that every party, layer and transport offers."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable, Mapping

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.core.types import Placement
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.payloads import Payload, SiteData
from fedcomp.plans.plan import Plan
from fedcomp.plans.roles import Phase


@attrs.frozen(eq=False, repr=False)
class Request:
    """Asks a party to do one phase of one round, or a federation to do the whole plan.

    `clients` names the senders of the reply being folded, and otherwise the cohort, which the
    key holders are told and the clients are not. A transport awaits `admit`, if there is one,
    before it takes a large reply into the server's memory.
    """

    call: CallInfo
    values: Mapping[str, Payload]
    round: int = 0
    phase: Phase = Phase.PREPARE
    clients: tuple[str, ...] = ()
    admit: Callable[[], Awaitable[object]] | None = None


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

    It gets PerParty payloads whole, and its reply is folded as all those clients' uploads.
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
