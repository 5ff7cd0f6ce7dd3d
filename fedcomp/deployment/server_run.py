"""The server's side of a run. It carries the sites' messages, and can read only the results."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fedcomp.core.errors import CryptoError, DropoutError, ExecutionError, FedcompError
from fedcomp.deployment.attendance import Attendance
from fedcomp.deployment.messages import Answer, Refusal, RunReply, RunStep, Task
from fedcomp.deployment.proxies import TaskSender, declined
from fedcomp.deployment.runs import handshake
from fedcomp.deployment.runs.handshake import Hello
from fedcomp.deployment.runs.orders import Published, RunOrder
from fedcomp.deployment.runs.signatures import Statement
from fedcomp.deployment.runs.site_run import SHARE
from fedcomp.deployment.transport.hub import Admit
from fedcomp.executors.interface import Request
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.payloads import SiteData, input_id

_BYTES_A_PARTY, _BYTES_OF_A_HELLO = 4096, 2**16
_POLL_SECONDS = 0.02
_WHAT_HAPPENED = {
    Refusal.NOT_APPROVED: "has not approved the {kind}, or has withdrawn its approval.",
    Refusal.EXPIRED: "approved the {kind}, but that approval has expired.",
    Refusal.DATA_CHANGED: "has changed its data since it approved the {kind}, or during the run.",
    Refusal.APPROVE_AGAIN: (
        "must approve the {kind} again: some site's data or min_rows has changed since an earlier "
        "run, and this one would show the difference."
    ),
    Refusal.AGAINST_POLICY: (
        "declined: its policy does not allow the {kind}'s sites, data, columns, methods, min_cell, "
        "min_clients or sums. Its own log says which."
    ),
    Refusal.NO_SUCH_DATA: "has not registered a table of that name.",
    Refusal.CANNOT_WRITE: "cannot write its records, and so declined. Its disk may be full.",
    Refusal.RUN_UNKNOWN: "no longer knows the run. It may have been restarted, so run again.",
}


class _StoppedError(Exception):
    """Carries a party's failure past the executors, which would go on without a dropout."""

    def __init__(self, error: FedcompError, refusal: Refusal | None = None) -> None:
        self.error, self.refusal = error, refusal


class RunSender(TaskSender):
    """Marks each task as one of its run's, and keeps each party's latest word on the run."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.run, self.kind = secrets.token_hex(16), "study"
        self.hellos: tuple[bytes, ...] = ()
        self.replies: dict[str, RunReply] = {}

    async def ask(
        self,
        name: str,
        task: Task,
        kinds: Collection[str],
        admit: Admit = None,
        limit: float = math.inf,
    ) -> Answer:
        is_keyholder = name in self.roster.keyholders
        if task.run is None:
            hellos = self.hellos if is_keyholder and task.plan else ()
            task = attrs.evolve(task, run=RunStep(self.run, RunStep.SUM, hellos))
        try:
            answer = await super().ask(name, task, kinds, admit, limit)
        except DropoutError as error:
            raise _StoppedError(error) from None
        if (refusal := answer.refusal) in (*_WHAT_HAPPENED, Refusal.DECLINED):
            who = f"The key holder {name}" if is_keyholder else name
            what = (
                declined(who) if refusal is Refusal.DECLINED else f"{who} {_WHAT_HAPPENED[refusal]}"
            )
            raise _StoppedError(ExecutionError(what.replace("{kind}", self.kind)), refusal)
        self.replies[name] = answer.run
        return answer

    async def step(
        self, name: str, step: str, parts: Sequence[bytes], limit: float = 0
    ) -> RunReply | _StoppedError:
        try:
            task = Task(run=RunStep(self.run, step, tuple(parts)))
            answer = await self.ask(name, task, (), None, limit)
        except _StoppedError as stopped:
            return stopped
        return _StoppedError(ExecutionError(declined(name))) if answer.refusal else answer.run

    async def step_at_each(
        self, step: str, messages: Mapping[str, Sequence[bytes]], limit: float = 0
    ) -> list[RunReply]:
        """Raises, naming every party that failed."""
        found = await asyncio.gather(*(self.step(n, step, messages[n], limit) for n in messages))
        if errors := [each.error for each in found if isinstance(each, _StoppedError)]:
            raise type(errors[0])("\n".join(error.message for error in errors))
        return [each for each in found if isinstance(each, RunReply)]

    async def offer(self, sites: Sequence[str], data: str) -> dict[str, str]:
        """Returns why each site that does not have this data set does not."""
        found = await asyncio.gather(*(self.step(s, RunStep.OFFER, [data.encode()]) for s in sites))
        pairs = zip(sites, found, strict=True)
        return {site: each.error.message for site, each in pairs if isinstance(each, _StoppedError)}


_Greetings: TypeAlias = dict[str, RunReply | _StoppedError]


@attrs.frozen(eq=False)
class ServerRun:
    order: RunOrder
    _new_sender: Callable[[], contextlib.AbstractAsyncContextManager[RunSender]]
    _attendance: Attendance
    _add_up: Callable[[RunSender, Request], Awaitable[None]]

    @property
    def _sites(self) -> list[str]:
        return sorted(self.order.sites)

    async def to_the_end(self) -> Published:
        """Sites that picked different approvals are asked once more, for one that all have."""
        preferred = b""
        while True:
            async with self._new_sender() as sender:
                sender.kind = self.order.kind
                replies = await self._greet(sender, preferred)
                hellos = [Hello.parse(reply.parts[0] if reply.parts else b"") for reply in replies]
                _check_all_or_none_require_approval(hellos)
                if _agree(hellos):
                    await self._start(sender, hellos)
                    return await self._publish(sender, hellos, await self._make_sums(sender))
            common = set.intersection(*({*reply.parts[1:]} for reply in replies))
            if preferred or not common:
                raise CryptoError(_describe_disagreement(hellos))
            preferred = min(common)

    async def _greet(self, sender: RunSender, preferred: bytes) -> list[RunReply]:
        """Asks each site as it joins, so that a wait for one shows what the others have said."""
        greetings: _Greetings = {}

        def approvals() -> list[str]:
            ready = [site for site in self._sites if isinstance(greetings.get(site), RunReply)]
            waiting = [site for site in self._sites if site in greetings and site not in ready]
            groups = {f"Ready to run the {sender.kind}": ready, "Here, but not ready": waiting}
            return [f"{state}: {', '.join(sites)}." for state, sites in groups.items() if sites]

        async def greet(site: str) -> None:
            while not (sender.hub.is_connected(site) or gathering.done()):
                await asyncio.sleep(_POLL_SECONDS)
            if gathering.done() and site in gathering.result():
                return
            parts = (self.order.request, preferred, *self.order.attached)
            greetings[site] = await sender.step(site, RunStep.HELLO, parts, _BYTES_OF_A_HELLO)
            self.order.progress(" ".join(approvals()))

        parties = [*self._sites, *sender.roster.keyholders]
        gathering = asyncio.create_task(
            self._attendance.gather(parties, len(self._sites), approvals)
        )
        greeting = asyncio.gather(*map(greet, self._sites))
        try:
            absent = await gathering
            await greeting
        finally:
            gathering.cancel()
            greeting.cancel()
            await asyncio.gather(gathering, greeting, return_exceptions=True)
        replies = [
            each for site in self._sites if isinstance(each := greetings.get(site), RunReply)
        ]
        if len(replies) < len(self._sites):
            raise _why_not_begun(self._sites, greetings, absent, approvals(), self.order)
        return replies

    async def _start(self, sender: RunSender, hellos: Sequence[Hello]) -> None:
        sender.hellos = tuple(hello.to_bytes() for hello in hellos)
        sender.members = handshake.roster_of_run(sender.roster.members, sender.run, (*hellos,))
        keyholders, limit = sender.roster.keyholders, _BYTES_A_PARTY * (1 + len(hellos))
        dealt = await sender.step_at_each(
            RunStep.DEAL, dict.fromkeys(keyholders, sender.hellos), limit
        )
        messages = {site: [*sender.hellos] for site in self._sites}
        for keyholder, reply in zip(keyholders, dealt, strict=True):
            if len(reply.parts) != 1 + len(messages):
                raise ExecutionError(f"The key holder {keyholder} broke the protocol.")
            for message, grant in zip(messages.values(), reply.parts[1:], strict=True):
                message += [reply.parts[0], grant]
        await sender.step_at_each(RunStep.START, messages)

    async def _make_sums(self, sender: RunSender) -> int:
        """Returns their number, once every site has signed."""
        count, share = 0, SiteData(SHARE, sites=self._sites)
        while length := self._next_length(sender):
            count += 1
            self.order.on_sum(count, sender.replies[self._sites[0]].finished)
            plan = await sender.compute(lambda: self.order.plan_for(length))
            call = CallInfo(secrets.token_hex(16), plan, 0, secrets.token_bytes(32))
            try:
                await self._add_up(sender, Request(call, {input_id(0): share}))
            except _StoppedError as stopped:
                raise stopped.error from None
        return count

    def _next_length(self, sender: RunSender) -> int:
        lengths = {site: sender.replies[site].length for site in self._sites}
        if len({*lengths.values()}) > 1:
            found = ", ".join(f"{site} has {length:,}" for site, length in lengths.items())
            raise ExecutionError(
                f"The sites disagree on the length of their next sum: {found}. Every site needs "
                "the same release of fedcomp, and of any outside method."
            )
        return lengths[self._sites[0]]

    async def _publish(self, sender: RunSender, hellos: Sequence[Hello], sums: int) -> Published:
        signatures = {site: sender.replies[site].signature for site in self._sites}
        messages = dict.fromkeys(self._sites, tuple(signatures.values()))
        replies = await sender.step_at_each(RunStep.PUBLISH, messages, math.inf)
        for site, reply in zip(self._sites, replies, strict=True):
            if len(reply.parts) != 2:
                raise ExecutionError(f"{site} broke the protocol. It sent no results.")
        (results, salt), roster = replies[0].parts, sender.roster
        study, request = hellos[0].terms.program.hex(), self.order.request.decode()
        statement = Statement(
            sender.run, salt.hex(), roster.fingerprint, study, request, self._sites
        )
        statement.check(results, signatures, roster)
        for index, receive in enumerate(self.order.files_of(results)):
            await self._fetch(sender, index, receive)
        return Published(results, statement.to_json(signatures), sums)

    async def _fetch(self, sender: RunSender, index: int, receive: Callable[[bytes], None]) -> None:
        """One site's copy will do, since the results have its digest."""
        site, task = self._sites[0], Task(round=index, run=RunStep(sender.run, RunStep.FETCH))
        try:
            parts = (await sender.ask(site, task, ())).run.parts
        except _StoppedError as stopped:
            raise stopped.error from None
        sender.replies.clear()
        if len(parts) != 1:
            raise ExecutionError(f"{site} broke the protocol. It sent no file.")
        await sender.compute(lambda: receive(parts[0]))


def _why_not_begun(
    sites: Sequence[str],
    greetings: _Greetings,
    absent: Mapping[str, str],
    approvals: Sequence[str],
    order: RunOrder,
) -> FedcompError:
    stopped = {
        site: each for site in sites if isinstance(each := greetings.get(site), _StoppedError)
    }
    waiting = [site for site, each in stopped.items() if each.refusal is Refusal.NOT_APPROVED]
    lines = [each.error.message for site, each in stopped.items() if site not in waiting]
    lines += [absent[site] for site in sites if site not in greetings]
    if waiting:
        lines.append(
            f"These sites have yet to approve the {order.kind}: {', '.join(waiting)}. Each has "
            f"kept it, and can run `fedcomp review KIT {order.digest[:12]}`."
        )
    if len(stopped) < len(greetings):
        lines.append(approvals[0])
    is_dropout = not any(each.refusal for each in stopped.values())
    return (DropoutError if is_dropout else ExecutionError)("\n".join(lines))


def _check_all_or_none_require_approval(hellos: Sequence[Hello]) -> None:
    """The sites check this too, but could not tell the analyst why they decline."""
    strict = [hello.site for hello in hellos if hello.terms.requires_approval]
    if strict and (lenient := [hello.site for hello in hellos if hello.site not in strict]):
        raise ExecutionError(
            f"{strict[0]} takes part only if every site of the study sets require_approval, and "
            f"these do not: {', '.join(lenient)}."
        )


def _agree(hellos: Sequence[Hello]) -> bool:
    return len({hello.terms.program for hello in hellos}) == 1


def _describe_disagreement(hellos: Sequence[Hello]) -> str:
    found = ", ".join(f"{hello.site} has {hello.terms.program.hex()[:12]}" for hello in hellos)
    return (
        f"The sites would not run the same study: {found}. All must approve the same one, and run "
        "the same release of fedcomp."
    )
