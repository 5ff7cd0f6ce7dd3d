"""The executor on top: drives a plan's rounds, in a simulation as in a deployment."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any

import attrs

from fedcomp.core.errors import CohortError, DropoutError
from fedcomp.core.formatting import counted
from fedcomp.core.types import CLIENTS, placement_of
from fedcomp.executors.interface import Executor, Group, Reply, Request
from fedcomp.plans import basic
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.keyholders import join_replies, views_of_keyholders
from fedcomp.plans.payloads import Payload, PerParty, SiteData, input_id
from fedcomp.plans.plan import slots
from fedcomp.plans.roles import Phase, Role

_RELEASE_SECONDS = 2.0


@attrs.frozen(eq=False)
class FederatingExecutor(Executor):
    """Runs whole plans. Inputs and results at CLIENTS are SiteData; it never sees their values.

    At most `concurrency` clients work at once. With `ordered`, uploads are folded in the clients'
    order, so that float sums in the clear repeat to the last bit; otherwise as they arrive.
    A call goes on after dropouts in its first round, if `quorum` clients and the plan's
    `min_clients` remain. With `uploads`, and not `ordered`, only so many are admitted at once,
    each until it is folded.
    """

    server: Executor
    clients: Mapping[str, Executor]
    keyholders: Mapping[str, Executor]
    concurrency: int | None = None
    ordered: bool = False
    quorum: int = 1
    uploads: int | None = None

    async def execute(self, request: Request) -> Reply:
        run = _Run(self, request)
        try:
            reply = await run.all_rounds()
        except BaseException:
            await _release(request.call.id, [*run.asked.values()])
            raise
        else:
            await _release(request.call.id, [self.clients[name] for name in run.dropouts])
            return reply
        finally:
            keyholders = [self.keyholders[name] for name in run.keyholder_calls]
            await _release(request.call.id, [self.server, *keyholders])

    async def release(self, name: str) -> None:
        await _release(name, list(self.clients.values()))


async def _release(name: str, executors: list[Executor]) -> None:
    """A party that cannot be told forgets the call by itself, in time."""
    if executors:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await asyncio.gather(*(e.release(name) for e in executors), return_exceptions=True)


def invited_to(everyone: tuple[str, ...], arguments: Iterable[Payload]) -> tuple[str, ...]:
    """The clients that every argument with `sites` names."""
    invited = everyone
    for value in arguments:
        if isinstance(value, SiteData) and value.sites is not None:
            if unknown := [name for name in value.sites if name not in everyone]:
                raise CohortError(
                    f"There is no site named {unknown[0]!r}. The sites are: {', '.join(everyone)}."
                )
            invited = tuple(name for name in invited if name in value.sites)
            if not invited:
                raise CohortError("The arguments name sets of sites with none in common.")
    return invited


class _Run:
    def __init__(self, federation: FederatingExecutor, request: Request) -> None:
        self.federation = federation
        self.plan = plan = request.call.plan
        self.cohort = invited_to(tuple(federation.clients), request.values.values())
        self.sites = self.cohort if len(self.cohort) < len(federation.clients) else None
        invited = len(self.cohort)
        self.calls = {
            role: CallInfo(request.call.id, plan.views[role], invited, request.call.salt)
            for role in (Role.SERVER, Role.CLIENT)
        }
        self.keyholder_calls = {
            name: CallInfo(request.call.id, view, invited)
            for name, view in views_of_keyholders(plan, federation.keyholders).items()
        }
        self.asked: dict[str, Executor] = {}
        self.dropouts: dict[str, str] = {}
        self.results: dict[int, Payload] = {}
        self.inputs: dict[bool, dict[str, Payload]] = {True: {}, False: {}}
        for index, slot in enumerate(slots(plan.parameter)):
            name = input_id(index)
            if index in plan.inputs_used:
                value = request.values[name]
                if isinstance(value, SiteData):  # A site is not told who else was asked.
                    value = SiteData(value.name, view=value.view)
                self.inputs[placement_of(slot) is CLIENTS][name] = value

    async def all_rounds(self) -> Reply:
        self._check_cohort()
        # One name for each message in turn, so that each is freed: it may be as large as a model.
        message: Mapping[str, Payload] = {}
        for number in range(len(self.plan.rounds)):
            inputs = self.inputs if number == 1 else {True: {}, False: {}}
            message = {**message, **inputs[False]}
            message = await self._ask_server(number, Phase.PREPARE, message)
            if self.plan.rounds[number].phases[Phase.CLIENTS]:
                await self._exchange_with_clients(number, {**message, **inputs[True]})
            message = await self._ask_server(number, Phase.FINISH, {})
            message = await self._ask_keyholders(number, message)
        for index, slot in enumerate(slots(self.plan.result)):
            if placement_of(slot) is CLIENTS:
                name = self.calls[Role.CLIENT].result_name(index)
                self.results[index] = SiteData(name, sites=self.sites)
        return Reply(results=self.results, dropouts=self.dropouts)

    def _check_cohort(self) -> None:
        quorum = self.federation.quorum if self.dropouts else 0
        least = max(self.plan.min_clients, quorum)
        if len(self.cohort) < least:
            rule = "min_clients" if least == self.plan.min_clients else "the quorum"
            lost = "".join(f"\n{reason}" for reason in self.dropouts.values())
            raise CohortError(
                f"The call has {counted(len(self.cohort), 'client')}, and needs at least {least} "
                f"({rule}).{lost}"
            )

    async def _ask_server(
        self,
        number: int,
        phase: Phase,
        values: Mapping[str, Payload],
        senders: tuple[str, ...] = (),
    ) -> Mapping[str, Payload]:
        if not self.plan.rounds[number].phases[phase]:
            return {}
        request = Request(self.calls[Role.SERVER], values, number, phase, senders or self.cohort)
        reply = await self.federation.server.execute(request)
        self.results.update(reply.results)
        return reply.values

    async def _ask_keyholders(
        self, number: int, values: Mapping[str, Payload]
    ) -> Mapping[str, Payload]:
        """Asks them side by side. Every one is needed, so the first failure fails the call.

        A large reply is taken in only once those before it are joined, so few are held at once.
        """
        joined: Mapping[str, Payload] = {}
        calls = {
            name: call
            for name, call in self.keyholder_calls.items()
            if call.plan.rounds[number].phases[Phase.KEYHOLDER]
        }
        if not calls:
            return joined
        turns = [asyncio.Event() for _ in range(len(calls) + 1)]
        turns[0].set()

        async def ask(index: int, name: str, call: CallInfo) -> None:
            nonlocal joined
            actions = call.plan.rounds[number].phases[Phase.KEYHOLDER]
            wanted = {action.results[0] for action in actions if action.command == basic.receive}
            message = part_for(name, {key: values[key] for key in wanted if key in values})
            request = Request(
                call, message, number, Phase.KEYHOLDER, self.cohort, turns[index].wait
            )
            reply = (await self.federation.keyholders[name].execute(request)).values
            await turns[index].wait()
            if index:
                count = len(self.federation.keyholders)
                reply = await asyncio.to_thread(join_replies, call, count, joined, reply)
            joined = reply
            turns[index + 1].set()

        await _together(ask(index, *pair) for index, pair in enumerate(calls.items()))
        return joined

    async def _exchange_with_clients(self, number: int, download: Mapping[str, Payload]) -> None:
        units = self._units()
        waiting, folding = iter(units), asyncio.Lock()
        last_turn: asyncio.Event | None = None
        is_limited = self.federation.uploads and not self.federation.ordered
        room = asyncio.Semaphore(self.federation.uploads or 0) if is_limited else None

        async def serve_clients() -> None:
            nonlocal last_turn
            for names in waiting:
                previous, last_turn = last_turn, (turn := asyncio.Event())
                async with contextlib.AsyncExitStack() as held:
                    admit = functools.partial(held.enter_async_context, room) if room else None
                    upload = await self._ask_clients(names, number, download, admit)
                    if previous and self.federation.ordered:
                        await previous.wait()
                    if upload is not None:
                        async with folding:
                            await self._ask_server(number, Phase.FOLD, upload, names)
                    del upload
                turn.set()

        at_once = min(self.federation.concurrency or len(units), len(units))
        await _together(serve_clients() for _ in range(at_once))
        self.cohort = tuple(name for name in self.cohort if name not in self.dropouts)
        self._check_cohort()

    def _units(self) -> list[tuple[str, ...]]:
        """The clients that answer together: each by itself, but for those of one Group."""
        units: list[tuple[str, ...]] = []
        for executor, names in itertools.groupby(self.cohort, self.federation.clients.get):
            members = tuple(names)
            units += [members] if isinstance(executor, Group) else zip(members)
        return units

    async def _ask_clients(
        self,
        names: tuple[str, ...],
        number: int,
        download: Mapping[str, Payload],
        admit: Callable[[], Awaitable[None]] | None,
    ) -> Mapping[str, Payload] | None:
        name = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        client = self.asked[name] = self.federation.clients[names[0]]
        if not isinstance(client, Group):
            download = part_for(name, download)
        members = names if isinstance(client, Group) else ()
        try:
            reply = await client.execute(
                Request(
                    self.calls[Role.CLIENT], download, number, Phase.CLIENTS, members, admit=admit
                )
            )
        except DropoutError as error:
            if number > 1:
                raise DropoutError(
                    f"{error.message}\nThe call fails, because its earlier aggregates hold "
                    f"{name}'s values, and a later one without them would give those away."
                ) from None
            self.dropouts.update(dict.fromkeys(names, error.message))
            return None
        except Exception as error:
            # A group may have named the one member at fault.
            if not {f"(at {each})" for each in members} & {*getattr(error, "__notes__", ())}:
                error.add_note(f"(at {name})")
            raise
        return reply.values


def part_for(name: str, values: Mapping[str, Payload]) -> dict[str, Payload]:
    return {
        key: value.by_name.get(name) if isinstance(value, PerParty) else value
        for key, value in values.items()
    }


async def _together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first
