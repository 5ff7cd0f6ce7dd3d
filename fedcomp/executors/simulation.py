"""A whole federation in one process, with parties that share only messages."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import CohortError, InvalidValueError
from fedcomp.core.memory import reusing_messages
from fedcomp.core.sources import DataSource
from fedcomp.core.types import CLIENTS, FederatedType, Placement, member_of, placement_of
from fedcomp.core.values import Leaf
from fedcomp.crypto.sealing import Identity, Roster
from fedcomp.executors.batched import SMALLEST_BATCH, batch_size, run_in_batches
from fedcomp.executors.eager import EagerExecutor
from fedcomp.executors.federating import FederatingExecutor
from fedcomp.executors.interface import Executor, ExecutorFactory, Reply, Request
from fedcomp.executors.layers import (
    RecordingExecutor,
    ThreadedExecutor,
    ThreadedGroup,
    TimeoutExecutor,
)
from fedcomp.executors.threads import ThreadPool
from fedcomp.executors.transcript import is_recording
from fedcomp.local.python import PythonProgram
from fedcomp.plans import basic
from fedcomp.plans.party import Party, PartyResources, Store
from fedcomp.plans.payloads import Bundle, ClientList, Payload, SiteData, input_id
from fedcomp.plans.plan import Plan, slots
from fedcomp.plans.roles import KEYHOLDER_NAME, SERVER_NAME, Role, keyholder_names
from fedcomp.protocols.interface import protocols_of
from fedcomp.protocols.sums import SumSpec

_CACHED_ROSTERS = 4
_GROUP, _SMALL_SUM = 64, 1024

Wrapper = Callable[[str, Executor], Executor]


@functools.lru_cache(maxsize=1)
def _names(count: int) -> tuple[str, ...]:
    return tuple(f"client{index}" for index in range(count))


class LocalExecutorFactory(ExecutorFactory):
    """Simulates the parties on threads. `local_context` documents the arguments."""

    def __init__(
        self,
        num_clients: int | None = None,
        *,
        sites: Mapping[str, Mapping[str, DataSource]] | None = None,
        threads: int | None = None,
        timeout: float | None = None,
        wrap: Wrapper | None = None,
        keyholders: int | None = None,
        initializer: Callable[[], None] = lambda: None,
    ) -> None:
        counts = [
            ("num_clients", num_clients, 0),
            ("threads", threads, 1),
            ("keyholders", keyholders, 1),
        ]
        for name, value, least in counts:
            if value is not None and (type(value) is not int or value < least):
                raise InvalidValueError(f"`{name}` is a whole number, at least {least}.")
        if timeout is not None and not timeout > 0:
            raise InvalidValueError("`timeout` is a positive number of seconds.")
        self.num_clients, self.threads, self._timeout, self._wrap = (
            num_clients,
            threads,
            timeout,
            wrap,
        )
        self.sites, self.keyholders = dict(sites or {}), keyholder_names(keyholders or 1)
        self.masks_every_sum = keyholders is not None
        if sites is not None:
            if taken := self.sites.keys() & {SERVER_NAME, *self.keyholders}:
                raise InvalidValueError(f"No site can be named {min(taken)}, as another party is.")
            if num_clients not in (None, len(sites)):
                raise CohortError(f"num_clients is {num_clients}, for {len(sites)} sites.")
            self.num_clients = len(sites)
        self.pool = ThreadPool(initializer)
        # The simulated clients share one Concrete process, as they would share its key anyway.
        self._resources = {role: PartyResources() for role in Role}
        self._rosters: BoundedCache[int, tuple[Roster, dict[str, Identity]]]
        self._rosters = BoundedCache(_CACHED_ROSTERS)

    def create_executor(self, cardinalities: Mapping[Placement, int]) -> Executor:
        count = cardinalities.get(CLIENTS, self.num_clients)
        if self.num_clients not in (None, count):
            raise CohortError(
                f"The context has num_clients={self.num_clients}, but the arguments hold values "
                f"for {count} clients."
            )
        return _Simulation(self, count)

    async def describe(self, data: SiteData) -> dict[str, str]:
        if not self.sites:
            return await super().describe(data)
        sources = {name: Store(own).source(data.name) for name, own in self.sites.items()}
        return await self.pool.run(
            lambda: {name: source.describe(data.view) for name, source in sources.items()}
        )

    async def prepare(self, plan: Plan, num_clients: int | None) -> None:
        count = self.num_clients if num_clients is None else num_clients
        if type(count) is not int or count < 1 or self.num_clients not in (None, count):
            raise CohortError(f"`prepare` needs the call's num_clients, and {count!r} is not it.")
        if not plan.turns[Role.KEYHOLDER]:
            return

        def make() -> None:
            names = tuple(self.sites) or _names(count)
            roster, identities = self._enrolled(names)
            keyholder, client = (
                Party(name, role, self._resources[role], Store(), identities[name], roster)
                for name, role in ((KEYHOLDER_NAME, Role.KEYHOLDER), (names[0], Role.CLIENT))
            )
            for protocol in protocols_of(plan):
                protocol.prepare(plan, keyholder, client, count)

        await self.pool.run(make)

    def clean_up_executors(self) -> None:
        self.pool.close()
        self._rosters.clear()
        for resources in self._resources.values():
            resources.close()

    def can_batch(self, plan: Plan, count: int) -> bool:
        return self._can_group() and count >= SMALLEST_BATCH and batch_size(plan) >= SMALLEST_BATCH

    def _can_group(self) -> bool:
        """A group sends no message a client, so there is none to record, wrap or time."""
        return not (self._wrap or self._timeout or self.sites or is_recording())

    def federation(self, plan: Plan, stores: Mapping[str, Store]) -> FederatingExecutor:
        roster, identities = None, dict[str, Identity]()
        if plan.turns[Role.KEYHOLDER]:
            roster, identities = self._enrolled(stores)

        def eager(name: str, role: Role) -> EagerExecutor:
            store, resources = stores.get(name) or Store(), self._resources[role]
            identity, masks = identities.get(name), self.masks_every_sum
            return EagerExecutor(Party(name, role, resources, store, identity, roster, masks))

        def party(name: str, role: Role) -> Executor:
            executor: Executor = ThreadedExecutor(eager(name, role), self.pool)
            if self._wrap:
                executor = self._wrap(name, executor)
            if role is Role.CLIENT and self._timeout is not None:
                executor = TimeoutExecutor(executor, name, self._timeout)
            return executor if role is Role.SERVER else RecordingExecutor(executor, name)

        names, clients = list(stores), dict[str, Executor]()
        if self._can_group() and _makes_only_small_sums(plan, are_few=len(names) < SMALLEST_BATCH):
            for start in range(0, len(names), _GROUP):
                members = {name: eager(name, Role.CLIENT) for name in names[start : start + _GROUP]}
                clients.update(dict.fromkeys(members, ThreadedGroup(members, self.pool)))
        return FederatingExecutor(
            party(SERVER_NAME, Role.SERVER),
            clients or {name: party(name, Role.CLIENT) for name in names},
            {name: party(name, Role.KEYHOLDER) for name in self.keyholders},
            concurrency=self.threads or _default_threads(plan),
            ordered=True,
        )

    def _enrolled(self, clients: Collection[str]) -> tuple[Roster, dict[str, Identity]]:
        def enrol() -> tuple[Roster, dict[str, Identity]]:
            # Many clients share their private keys, as on Dask. Each still signs its own name.
            make = Identity("").named if len(clients) >= SMALLEST_BATCH else Identity
            identities = {name: Identity(name) for name in self.keyholders}
            identities.update({name: make(name) for name in clients})
            groups = (self.keyholders, clients)
            members = (tuple(identities[name].member for name in group) for group in groups)
            return Roster(*members), identities

        return self._rosters.get_or_make(len(clients), enrol)


def _makes_only_small_sums(plan: Plan, *, are_few: bool) -> bool:
    """A group holds all its uploads at once, and none of its clients can drop out alone.

    Few clients make one group, and so share one core.
    """
    sends = (action for *_, action in plan.actions(Role.CLIENT) if action.command == basic.send)
    if not all(isinstance(action.target, str) for action in sends) or _has_python(plan):
        return False
    if are_few and _has_maps(plan):
        return False
    sizes = [
        spec.size if isinstance(spec, SumSpec) and (are_few or spec.is_always_masked) else math.inf
        for spec in plan.specs
    ]
    return 0 < sum(sizes) <= _SMALL_SUM


def _has_maps(plan: Plan) -> bool:
    actions = (action for *_, action in plan.actions(Role.CLIENT))
    return any(each.command == basic.run and not each.target.is_builtin for each in actions)


def _has_python(plan: Plan) -> bool:
    return any(isinstance(program, PythonProgram) for program in plan.programs)


def _default_threads(plan: Plan) -> int:
    # A Python function may keep state, such as one Keras model, that threads would mix up.
    if _has_python(plan):
        return 1
    # Encrypting a sum takes every core by itself, and threads would only contend for the GIL.
    is_busy = any(protocol.uses_every_core for protocol in protocols_of(plan))
    return 1 if is_busy and not _has_maps(plan) else os.cpu_count() or 1


@attrs.frozen(eq=False)
class _Simulation(Executor):
    """Hands each client its data and collects its results, past the server."""

    factory: LocalExecutorFactory
    count: int | None

    async def execute(self, request: Request) -> Reply:
        plan = request.call.plan
        if self.factory.can_batch(plan, self.count or 0) and not any(
            isinstance(value, SiteData) for value in request.values.values()
        ):
            server = self.factory.federation(plan, {})
            return await run_in_batches(server, request, _names(self.count or 0), self.factory.pool)
        stores = {name: Store(sources) for name, sources in self.factory.sites.items()} or {
            name: Store() for name in _names(self._cohort_size(request))
        }
        values = dict(request.values)
        for index, slot in enumerate(slots(plan.parameter)):
            if placement_of(slot) is CLIENTS and not isinstance(values[input_id(index)], SiteData):
                given, name = values[input_id(index)], f"{request.call.id}/{input_id(index)}"
                for store, row in zip(stores.values(), _rows(given, len(stores)), strict=True):
                    store.write(name, member_of(slot), row or [])
                values[input_id(index)] = SiteData(name)
        federation = self.factory.federation(plan, stores)
        with reusing_messages():
            reply = await federation.execute(attrs.evolve(request, values=values))
        results = dict(reply.results)
        for index, slot in enumerate(slots(plan.result)):
            if isinstance(result := results[index], SiteData):
                present = set(result.sites or stores) - set(reply.dropouts)
                results[index] = ClientList(
                    [
                        store.read(result.name, member_of(slot)) if name in present else None
                        for name, store in stores.items()
                    ]
                )
        return attrs.evolve(reply, results=results)

    def _cohort_size(self, request: Request) -> int:
        plan = request.call.plan
        if any(isinstance(value, SiteData) for value in request.values.values()):
            raise InvalidValueError(
                "SiteData names data that sites have registered, and this context has no sites. "
                "Pass a list with one value for each client, or use local_context(sites=...)."
            )
        if self.count is not None:
            return self.count
        varies = any(isinstance(t, FederatedType) and not t.all_equal for t in slots(plan.result))
        if varies or plan.commands & {basic.accumulate, basic.count_clients}:
            raise CohortError(
                "No argument tells how many clients there are. Pass a list with one value for "
                "each client, or call inside `with local_context(num_clients=...)`."
            )
        return 1  # Every client would do the same.

    async def release(self, name: str) -> None:
        """A simulation keeps nothing after a call."""


def _rows(value: Payload, count: int) -> Sequence[list[Leaf] | None]:
    if isinstance(value, Bundle):
        return [value.leaves] * count
    assert isinstance(value, ClientList)
    return value.rows
