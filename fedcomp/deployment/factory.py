"""The server of a deployment, which lives in the analyst's process."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import re
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from typing import Self, TypeVar

import attrs

from fedcomp.core.errors import (
    CohortError,
    CryptoError,
    DropoutError,
    DropoutWarning,
    ExecutionError,
    InvalidValueError,
    NamesNotSharedError,
    TypeMismatchError,
)
from fedcomp.core.formatting import counted
from fedcomp.core.types import CLIENTS, Placement
from fedcomp.deployment.ahead import KeysAhead
from fedcomp.deployment.attendance import Attendance
from fedcomp.deployment.messages import Task
from fedcomp.deployment.proxies import (
    AbsentSite,
    KeyHolderProxy,
    SiteProxy,
    TaskSender,
    declined,
)
from fedcomp.deployment.runs.orders import Published, RunOrder
from fedcomp.deployment.server_run import RunSender, ServerRun
from fedcomp.deployment.transport.hub import Hub
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import ServerPolicy, check_data_name
from fedcomp.deployment.trust.receipts import Receipt
from fedcomp.deployment.trust.scope import key_scope
from fedcomp.executors.context import keep_calls_local
from fedcomp.executors.eager import EagerExecutor
from fedcomp.executors.federating import FederatingExecutor, invited_to
from fedcomp.executors.interface import Executor, ExecutorFactory, Layer, Reply, Request
from fedcomp.executors.layers import RecordingExecutor, ThreadedExecutor
from fedcomp.executors.threads import ThreadPool, background_loop, run_blocking
from fedcomp.plans.keyholders import views_of_keyholders
from fedcomp.plans.party import Party, PartyResources
from fedcomp.plans.payloads import Payload, SiteData, input_id
from fedcomp.plans.roles import SERVER_NAME, Phase, Role

_Sender = TypeVar("_Sender", bound=TaskSender)
_RESULT_NAME = re.compile(r"[0-9a-f]{32}/[0-9]+")
# A party keeps only so many calls open, so the others wait here.
_CALLS_AT_ONCE = 16
_DESCRIPTION_BYTES = 2**28


class _Result(SiteData):
    """The sites keep the value while this object lives, so a copy of it is the object itself."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(SiteData(self.name, sites=self.sites))


class _NamingTheSender(Layer):
    async def execute(self, request: Request) -> Reply:
        try:
            return await self.target.execute(request)
        except Exception as error:
            if request.phase is Phase.FOLD:
                error.add_note(f"(in the upload of {', '.join(request.clients)})")
            raise


class RemoteExecutorFactory(ExecutorFactory):
    """Listens from its first call until it is cleaned up."""

    def __init__(self, kit: Kit, policy: ServerPolicy, say: Callable[[str], None]) -> None:
        self.kit, self.policy, self.say = kit, policy, say
        self._server: _Server | None = None
        self._lock = threading.Lock()

    def create_executor(self, cardinalities: Mapping[Placement, int]) -> Executor:
        if CLIENTS in cardinalities:
            raise TypeMismatchError(
                "A remote context takes no list with one value for each client: the sites' values "
                'stay with them. Pass SiteData("NAME"), which each registers as --data NAME=FILE.'
            )
        return self._running()

    async def describe(self, data: SiteData) -> dict[str, str]:
        return await self._running().describe(data)

    async def offer(self, data: str, least: int) -> dict[str, str]:
        return await self._running().offer(data, least)

    async def run(self, order: RunOrder) -> Published:
        return await self._running().run(order)

    def clean_up_executors(self) -> None:
        with self._lock:
            server, self._server = self._server, None
        if server:
            atexit.unregister(self.clean_up_executors)
            server.close()

    def _running(self) -> _Server:
        with self._lock:
            if self._server is None:
                self._server = _Server(self.kit, self.policy, self.say)
                atexit.register(self.clean_up_executors)
            return self._server


class _Server(Executor):
    def __init__(self, kit: Kit, policy: ServerPolicy, say: Callable[[str], None]) -> None:
        self._kit, self._roster, self._policy = kit, kit.roster, policy
        self._in_use: dict[str, Collection[str]] = {}  # Calls and results, with who has each.
        self._pool, self._resources = ThreadPool(keep_calls_local), PartyResources()
        self._hub = Hub(kit, policy, self._held_by, say)
        self._sender = self._new_sender(TaskSender)
        self._attendance = Attendance(self._hub, kit.roster, policy.wait, say)
        self._calls: set[asyncio.Timeout] = set()
        self._starting, self._room = asyncio.Lock(), asyncio.Semaphore(_CALLS_AT_ONCE)
        self._is_listening = self._is_closed = False
        self._process = os.getpid()

    async def execute(self, request: Request) -> Reply:
        plan = request.call.plan
        sites = invited_to(self._roster.sites, request.values.values())
        values = {name: self._checked(value) for name, value in request.values.items()}
        if plan.turns[Role.CLIENT]:  # A plan that cannot travel should fail before the wait.
            await self._sender.encoded(plan.views[Role.CLIENT])
        lacking = self._lacking(sites, [values[input_id(index)] for index in plan.inputs_used])
        names = [site for site in sites if plan.needs_clients and site not in lacking]
        names += views_of_keyholders(plan, self._roster.keyholders)
        least = max(plan.min_clients, self._policy.quorum) if plan.needs_clients else 0
        if least > len(sites):
            raise CohortError(
                f"The call has {counted(len(sites), 'site')} to ask, and needs at least {least} "
                f"({'min_clients' if least == plan.min_clients else 'the quorum'})."
            )
        async with self._serving():
            absent = {**await self._attendance.gather(names, least), **lacking}
            request = attrs.evolve(request, values=values)
            reply = await self._call(request, self._sender, sites, absent)
        cohort = frozenset(sites) - reply.dropouts.keys()
        results = {index: self._lease(value, cohort) for index, value in reply.results.items()}
        return attrs.evolve(reply, results=results)

    async def release(self, name: str) -> None:
        self._release(name)

    async def offer(self, data: str, least: int) -> dict[str, str]:
        """Returns why each site that cannot take part in a run on this data set cannot."""
        sites = self._roster.sites
        async with self._serving(), self._sender_of_run(sites) as sender:
            absent = await self._attendance.gather(sites, max(least, self._policy.quorum))
            present = [site for site in sites if site not in absent]
            return {**absent, **await sender.offer(present, check_data_name(data))}

    async def run(self, order: RunOrder) -> Published:
        sites = invited_to(self._roster.sites, [SiteData("", sites=order.sites)])
        if len(sites) < self._policy.quorum:
            raise CohortError(
                f"The study has {counted(len(sites), 'site')}, and the server's quorum is "
                f"{self._policy.quorum}."
            )
        parties = [*sites, *self._roster.keyholders]

        async def add_up(sender: RunSender, request: Request) -> None:
            await self._call(request, sender, sites, {})

        async with self._serving():
            return await ServerRun(
                order, lambda: self._sender_of_run(parties), self._attendance, add_up
            ).to_the_end()

    def _new_sender(self, kind: type[_Sender]) -> _Sender:
        ahead, reuse_keys = KeysAhead(self._hub, self._in_use), self._policy.reuse_keys
        return kind(self._hub, self._roster, self._pool, ahead, reuse_keys=reuse_keys)

    @contextlib.asynccontextmanager
    async def _sender_of_run(self, parties: Sequence[str]) -> AsyncIterator[RunSender]:
        sender = self._new_sender(RunSender)
        self._in_use[sender.run] = parties
        try:
            yield sender
        finally:
            sender.ahead.close()
            self._release(sender.run)

    async def describe(self, data: SiteData) -> dict[str, str]:
        """Leaves out, with a warning, the sites that are away or do not share their names."""
        task = Task(describe=SiteData(check_data_name(data.name), view=data.view))
        sites = invited_to(self._roster.sites, [data])
        described: dict[str, str] = {}

        async def ask(name: str) -> None:
            try:
                answer = await self._sender.ask(name, task, (), None, _DESCRIPTION_BYTES)
                if answer.description is None:
                    raise DropoutError(declined(name))
                described[name] = answer.description
            except DropoutError as error:
                missing[name] = error.message

        async with self._serving():
            missing = await self._attendance.gather(sites, min(self._policy.quorum, len(sites)))
            await asyncio.gather(*(ask(name) for name in sites if name not in missing))
        reasons = [missing[name] for name in sorted(missing)]
        if not described:
            advice = (
                "A site shares them only if its policy sets share_names, and requires no approval. "
                "Give a schema."
            )
            head = f"No site gave the column names of {data.name!r}."
            raise NamesNotSharedError("\n".join([f"{head} {advice}", *reasons]))
        if missing:
            message = f"The names leave out {', '.join(sorted(missing))}. {' '.join(reasons)}"
            warnings.warn(DropoutWarning(message, tuple(sorted(missing))), stacklevel=1)
        return dict(sorted(described.items()))

    def close(self) -> None:
        async def stop() -> None:
            async with self._starting:
                self._is_closed = True
            for deadline in self._calls:
                if not deadline.expired():
                    deadline.reschedule(0)
            await self._hub.stop()

        if os.getpid() == self._process:
            run_blocking(stop())
            self._pool.close()
            self._resources.close()

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """Listens, and ends the work inside if the context is closed meanwhile."""
        closed = ExecutionError("The context was closed during the call.")
        if objection := self._kit.certificate.objection():
            raise CryptoError(objection)
        async with self._starting:
            if self._is_closed:
                raise closed
            if not self._is_listening:
                await asyncio.shield(self._start())
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._calls.add(deadline)
                async with self._room:
                    yield
        except TimeoutError:
            if deadline.expired():
                raise closed from None
            raise
        finally:
            self._calls.discard(deadline)

    async def _start(self) -> None:
        await self._hub.start()
        self._is_listening = True

    async def _call(
        self, request: Request, sender: TaskSender, sites: Sequence[str], absent: Mapping[str, str]
    ) -> Reply:
        receipts: dict[str, Receipt] = {}
        versions: dict[str, Mapping[str, str]] = {}
        clients: dict[str, Executor] = {
            name: AbsentSite(absent[name])
            if name in absent
            else RecordingExecutor(SiteProxy(name, sender, receipts, versions), name)
            for name in self._roster.sites
        }
        proxies = {name: KeyHolderProxy(name, sender, receipts) for name in self._roster.keyholders}
        reuse_keys = self._policy.reuse_keys
        with sender.ahead.serving(request.call, len(sites), proxies) as (call, keyholders):
            scope = key_scope(sender.members, call.id, call.plan, reuse_keys=reuse_keys)
            party = Party(
                SERVER_NAME, Role.SERVER, self._resources, known_roster=scope, masks_every_sum=True
            )
            federation = FederatingExecutor(
                _NamingTheSender(ThreadedExecutor(EagerExecutor(party), self._pool)),
                clients,
                {name: RecordingExecutor(each, name) for name, each in keyholders.items()},
                quorum=self._policy.quorum,
                uploads=self._policy.uploads,
            )
            self._in_use[call.id] = [*(name for name in sites if name not in absent), *keyholders]
            try:
                return await federation.execute(attrs.evolve(request, call=call))
            finally:
                self._in_use.pop(call.id, None)

    def _checked(self, value: Payload) -> Payload:
        if not isinstance(value, SiteData) or value.name in self._in_use:
            return value
        if _RESULT_NAME.fullmatch(value.name):
            raise InvalidValueError(
                "The sites no longer hold this result. They keep one while the SiteData that its "
                "call returned is alive, and its context is open."
            )
        return attrs.evolve(value, name=check_data_name(value.name))

    def _lacking(self, sites: Collection[str], values: Iterable[Payload]) -> dict[str, str]:
        """A dropout may have stored its result, which must not rejoin the others' unannounced."""
        return {
            site: f"{site} was not in the call that made an argument of this one."
            for value in values
            if isinstance(value, SiteData)
            for site in sites
            if site not in self._in_use.get(value.name, sites)
        }

    def _held_by(self, party: str) -> list[str]:
        return [name for name, holders in self._in_use.items() if party in holders]

    def _lease(self, value: Payload, holders: Collection[str]) -> Payload:
        if not isinstance(value, SiteData):
            return value
        result, loop = _Result(value.name, sites=value.sites), background_loop()
        self._in_use[value.name] = holders
        weakref.finalize(
            result, loop.call_soon_threadsafe, self._release, value.name
        ).atexit = False
        return result

    def _release(self, name: str) -> None:
        holders = self._in_use.pop(name, ())
        for party in {*self._roster.sites, *holders}:
            self._hub.release(party, name)
