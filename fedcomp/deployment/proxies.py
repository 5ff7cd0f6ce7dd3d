"""The executors that stand, at the server, for a site and for a key holder during one call."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import CohortError, DropoutError, ExecutionError, FedcompError
from fedcomp.core.formatting import counted, printable
from fedcomp.deployment import sizes
from fedcomp.deployment.ahead import KeysAhead
from fedcomp.deployment.messages import Answer, Refusal, Task
from fedcomp.deployment.transport import framing
from fedcomp.deployment.transport.hub import Admit, Hub
from fedcomp.deployment.trust.receipts import Receipt, upload_digest
from fedcomp.deployment.trust.roster import Roster
from fedcomp.executors.interface import Executor, Reply, Request
from fedcomp.executors.threads import ThreadPool
from fedcomp.plans import basic
from fedcomp.plans.payloads import Opaque, size_of
from fedcomp.plans.plan import Plan
from fedcomp.plans.roles import KEYHOLDER_NAME
from fedcomp.wire import encode_plan

_T = TypeVar("_T")
_CACHED_PLANS, _CACHED_LIMITS = 16, 128


class TaskSender:
    """Encodes and decodes off the event loop, one message at a time, so threads stay few."""

    def __init__(
        self, hub: Hub, roster: Roster, pool: ThreadPool, ahead: KeysAhead, *, reuse_keys: bool
    ) -> None:
        self.hub, self.roster, self.ahead, self._reuse_keys = hub, roster, ahead, reuse_keys
        self.members = roster.members  # Whose keys a call's messages are sealed to.
        self._pool, self._turn = pool, asyncio.Lock()
        self._encoder = framing.LeafEncoder()
        self._plans: BoundedCache[Plan, bytes] = BoundedCache(_CACHED_PLANS)
        self._limits: BoundedCache[object, float] = BoundedCache(_CACHED_LIMITS)

    async def compute(self, function: Callable[[], _T], *, is_slow: bool = True) -> _T:
        if not is_slow:
            return function()
        async with self._turn:
            return await self._pool.run(function)

    async def encoded(self, plan: Plan) -> bytes:
        return self._plans.get(plan) or await self.compute(
            lambda: self._plans.get_or_make(plan, lambda: encode_plan(plan))
        )

    async def ask(
        self,
        name: str,
        task: Task,
        kinds: Collection[str],
        admit: Admit = None,
        limit: float = math.inf,
    ) -> Answer:
        pack = functools.partial(framing.pack_task, task, self._encoder)
        packed = [await self.compute(pack, is_slow=framing.has_leaves(task.values.values()))]
        if task.run or task.describe:
            header, blobs = await self.hub.exchange_until_answered(name, packed[0], admit, limit)
        else:
            header, blobs = await self.hub.exchange(name, packed, admit, limit)
        try:
            unpack = functools.partial(framing.unpack_answer, header, blobs, kinds)
            return await self.compute(unpack, is_slow=framing.has_leaves(header.values.values()))
        except FedcompError as error:
            raise DropoutError(f"{name} broke the protocol. {error.message}") from None

    async def limit_for(self, request: Request) -> float:
        """The most bytes that the reply to `request` can hold."""
        call, when = request.call, (request.round, request.phase)
        counts = len(self.roster.keyholders), len(self.roster.sites)
        key = (call.plan, call.invited, *when)
        if (limit := self._limits.get(key)) is None:
            work_out = functools.partial(sizes.reply_limit, call, *when, *counts)
            limit = await self.compute(lambda: self._limits.get_or_make(key, work_out))
        return limit

    async def task_for(self, request: Request, receipts: tuple[Receipt, ...] = ()) -> Task:
        plan, role = request.call.plan, request.phase.role
        is_first = request.round == plan.turns[role][0][0]
        encoded = await self.encoded(plan) if is_first else None
        call = request.call
        return Task(
            call.id,
            request.round,
            encoded,
            request.values,
            receipts,
            invited=call.invited,
            reuse_keys=self._reuse_keys,
            salt=call.salt,
        )


def declined(name: str) -> str:
    return f"{name} declined; its own log says why."


def _check_complete(name: str, request: Request, answer: Answer) -> None:
    actions = request.call.plan.rounds[request.round].phases[request.phase]
    if answer.values.keys() != {a.results[0] for a in actions if a.command == basic.send}:
        raise DropoutError(f"{name} broke the protocol. It sent other values than the plan's.")


@attrs.frozen(eq=False)
class SiteProxy(Executor):
    """Adds the receipt of each upload to `receipts`. The call's proxies share it and `versions`."""

    name: str
    sender: TaskSender
    receipts: dict[str, Receipt]
    versions: dict[str, Mapping[str, str]] = attrs.field(factory=dict)

    async def execute(self, request: Request) -> Reply:
        task, limit = await self.sender.task_for(request), await self.sender.limit_for(request)
        answer = await self.sender.ask(self.name, task, framing.FROM_SITE, request.admit, limit)
        if answer.refusal:
            raise DropoutError(declined(self.name))
        _check_complete(self.name, request, answer)
        receipt, digest = answer.receipt, functools.partial(upload_digest, answer.values)
        sealed = [each for each in answer.values.values() if isinstance(each, Opaque)]
        is_large = framing.is_large([*map(size_of, sealed)])
        if not (
            receipt
            and (receipt.site, receipt.round) == (self.name, request.round)
            and receipt.is_valid(self.sender.roster.members, request.call.id)
            and receipt.upload == await self.sender.compute(digest, is_slow=is_large)
        ):
            raise DropoutError(f"{self.name} sent an upload that it did not sign for this round.")
        self._check_versions(answer.versions)
        self.receipts[self.name] = receipt
        return Reply(answer.values)

    def _check_versions(self, versions: Mapping[str, str]) -> None:
        """The key holders would refuse the sum anyway, but could not say why."""
        self.versions[self.name] = versions
        first = next(iter(self.versions))
        if differing := {name for name, _ in self.versions[first].items() ^ versions.items()}:
            function = min(differing)
            found = ", ".join(
                f"{site} has {self.versions[site].get(function, 'none')[:12]}"
                for site in sorted(self.versions)
            )
            raise ExecutionError(
                printable(f"The sites have different versions of {function[:200]}: {found}.")
                + "\nInstall the same source at all. `fedcomp site KIT --check` prints a site's."
            )

    async def release(self, name: str) -> None:
        self.sender.hub.release(self.name, name)


@attrs.frozen(eq=False)
class AbsentSite(Executor):
    reason: str

    async def execute(self, request: Request) -> Reply:
        raise DropoutError(self.reason)

    async def release(self, name: str) -> None:
        """Its next welcome says what to keep."""


@attrs.frozen(eq=False)
class KeyHolderProxy(Executor):
    name: str
    sender: TaskSender
    receipts: dict[str, Receipt]

    async def execute(self, request: Request) -> Reply:
        receipts = tuple(self.receipts[name] for name in request.clients if name in self.receipts)
        task = await self.sender.task_for(request, receipts)
        kinds, limit = framing.FROM_KEYHOLDER, await self.sender.limit_for(request)
        answer = await self.sender.ask(self.name, task, kinds, request.admit, limit)
        who = "The key holder" if self.name == KEYHOLDER_NAME else f"The key holder {self.name}"
        if answer.refusal is Refusal.COHORT_TOO_SMALL:
            raise CohortError(
                f"{who} opens no aggregate of just {counted(len(receipts), 'site')}: its own "
                "min_clients, or a site's, is higher. Its log says whose."
            )
        if answer.refusal is Refusal.OTHER_COHORT:
            strict = next(
                (r for r in receipts if r.cohort and {*r.cohort} != {*request.clients}), None
            )
            demand = f" {strict.site} demands exactly {', '.join(strict.cohort)}." if strict else ""
            raise CohortError(f"{who} opens no aggregate of {', '.join(request.clients)}.{demand}")
        if answer.refusal is Refusal.OPENINGS_SPENT:
            raise ExecutionError(f"{who} declined: the call would pass its max_openings.")
        if answer.refusal is Refusal.TOO_LARGE:
            raise ExecutionError(f"{who} declined: the aggregates would pass its max_memory.")
        if answer.refusal:
            raise ExecutionError(declined(who))
        _check_complete(self.name, request, answer)
        return Reply(answer.values)

    async def release(self, name: str) -> None:
        self.sender.hub.release(self.name, name)
