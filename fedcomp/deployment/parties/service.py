"""What sites and key holders share: vet each plan, record, and only then answer."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import errno
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, Self

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import CohortError, ExecutionError, FedcompError, FormatError
from fedcomp.deployment import sizes
from fedcomp.deployment.messages import Answer, Refusal, RefusedError, RunStep, Task
from fedcomp.deployment.reasons import reason_for
from fedcomp.deployment.runs.repeats import Repeats
from fedcomp.deployment.runs.site_run import SiteRun
from fedcomp.deployment.trust.audit import AuditLog, Entry, LogFullError
from fedcomp.deployment.trust.code import Module
from fedcomp.deployment.trust.kit import AUDIT_LOG, Kit
from fedcomp.deployment.trust.plugins import load_protocols
from fedcomp.deployment.trust.policy import KeyHolderPolicy, SitePolicy, parse_size
from fedcomp.deployment.trust.scope import key_scope
from fedcomp.executors.context import keep_calls_local
from fedcomp.executors.eager import EagerExecutor
from fedcomp.executors.interface import Executor, Request
from fedcomp.executors.layers import ThreadedExecutor
from fedcomp.executors.threads import ThreadPool
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.party import Party, PartyResources, Store
from fedcomp.plans.payloads import Payload
from fedcomp.plans.plan import Plan
from fedcomp.plans.roles import SERVER_NAME, Phase, Role
from fedcomp.wire import decode_plan

Say = Callable[[str], None]

_CALL_ID = re.compile(r"[0-9a-f]{32}")
_OPEN_CALLS = 64
_CACHED_PLANS = 8
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def check_id(name: str) -> str:
    if not _CALL_ID.fullmatch(name):
        raise FormatError("The id of a call or a run is 32 hexadecimal digits.")
    return name


@attrs.define(eq=False)
class OpenCall:
    info: CallInfo
    executor: Executor
    reuses_keys: bool
    cohort: tuple[str, ...] = ()
    opened: set[int] = attrs.field(factory=set)
    # At a site: its time at work, and the source of each Python function when the call began.
    seconds: float = 0.0
    functions: Mapping[str, Mapping[str, Module]] = attrs.field(factory=dict)
    run: SiteRun | None = None

    @property
    def fingerprint(self) -> str:
        return self.info.plan.digest.hex()


class PartyService(abc.ABC):
    """Stands between the server and a party's executor. Its coroutines run on one event loop."""

    role: ClassVar[Role]
    phase: ClassVar[Phase]

    def __init__(
        self, kit: Kit, policy: SitePolicy | KeyHolderPolicy, store: Store, say: Say
    ) -> None:
        load_protocols(policy.protocols)
        self.kit, self.say, self.max_memory = kit, say, parse_size(policy.max_memory)
        self.pool = ThreadPool(keep_calls_local)
        keys = (kit.identity, kit.roster.members)
        self._party = Party(
            kit.name, self.role, PartyResources(), store, *keys, masks_every_sum=True
        )
        self._calls: dict[str, OpenCall] = {}
        self._at_work: set[str] = set()
        self._repeats = Repeats()
        self._plans: BoundedCache[bytes, Plan] = BoundedCache(_CACHED_PLANS)
        self._fitting: BoundedCache[tuple[Plan, int], bool] = BoundedCache(_CACHED_PLANS)
        self.audit = AuditLog(kit.folder / AUDIT_LOG, self._replay)
        self.audit.append("started", roster=kit.roster.fingerprint, policy=attrs.asdict(policy))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._party.resources.close()
            self.pool.close()
            self.audit.append("stopped")
            self.say(f"Stopped. The audit log ends with {self.audit.head}.")
        finally:
            self.audit.close()

    async def handle(self, task: Task) -> Answer:
        """Whatever goes wrong is a refusal, and its reason stays here."""
        if task.run is None:
            return await self._handle(task)
        if work := self._repeats.work_on(
            task.run, task.call, task.round, lambda: self._handle(task)
        ):
            return await asyncio.shield(work)
        return await self.decline(task, ExecutionError("Another step of this run is under way."))

    async def _handle(self, task: Task) -> Answer:
        try:
            self._check_certificates(self.kit.name, SERVER_NAME)
            with self._alone_in(task.call):
                return await self._answer(task)
        except Exception as error:
            return await self.decline(task, error)
        except asyncio.CancelledError:
            if task.call in self._calls:
                await self.release(task.call)
            raise

    async def decline(self, task: Task, error: Exception) -> Answer:
        reason, call = reason_for(error), task.call[:32]
        if task.call in self._calls:
            await self.release(task.call)
        self.say(f"Declined{f' call {call[:8]}' if call else ''}: {reason}")
        of_run = {"run": task.run.run[:32]} if task.run else {}
        is_full = isinstance(error, LogFullError) or getattr(error, "errno", None) in _NO_ROOM
        try:
            await self._record("declined", call=call, round=task.round, **of_run, reason=reason)
        except (OSError, FedcompError) as failure:
            self.say(f"The audit log cannot be written: {failure}")
            is_full = True
        if task.run and is_full:
            return Answer(refusal=Refusal.CANNOT_WRITE)
        return Answer(
            refusal=error.refusal if isinstance(error, RefusedError) else Refusal.DECLINED
        )

    async def release(self, name: str) -> None:
        self._repeats.forget(name)
        self._calls.pop(name, None)
        self._party.store.release(name)

    async def keep_only(self, names: Collection[str]) -> None:
        """Forgets every call and run, and at a site every result, that is not in `names`."""
        for name in {*self._calls, *self._repeats.runs} - {*names}:
            await self.release(name)

    def _check_certificates(self, *names: str) -> None:
        for name in names:
            if objection := self.kit.roster.by_name[name].objection():
                raise ExecutionError(objection)

    @contextlib.contextmanager
    def _alone_in(self, call: str) -> Iterator[None]:
        """A second task could otherwise act while the first is still checked or recorded."""
        if call and call in self._at_work:
            raise ExecutionError("Another task of this call is under way.")
        self._at_work.add(call)
        try:
            yield
        finally:
            self._at_work.discard(call)

    async def _call_of(self, task: Task) -> OpenCall:
        if task.plan is None:
            if task.call not in self._calls:
                unknown = "This call is not known here. Was this party restarted?"
                raise RefusedError(unknown, Refusal.RUN_UNKNOWN if task.run else Refusal.DECLINED)
            return self._calls[task.call]
        check_id(task.call)
        if not 1 <= task.invited <= len(self.kit.roster.sites):
            raise CohortError(
                f"The call asks {task.invited} sites, and the roster has "
                f"{len(self.kit.roster.sites)}."
            )
        if task.call in self._calls:
            raise ExecutionError("A call with this id has begun already.")
        self._check_unused(task.call)
        encoded = task.plan
        plan = await self.pool.run(lambda: self._accept(encoded))
        while len(self._calls) >= _OPEN_CALLS:
            await self.release(next(iter(self._calls)))
        party = self._party_in(task.run) if task.run else self._party
        scope = key_scope(party.roster, task.call, plan, reuse_keys=task.reuse_keys)
        info = CallInfo(task.call, plan, task.invited, task.salt)
        party = attrs.evolve(party, known_roster=scope)
        call = self._calls[task.call] = await self._begin(party, info, task)
        return call

    async def _begin(self, party: Party, info: CallInfo, task: Task) -> OpenCall:
        return OpenCall(info, ThreadedExecutor(EagerExecutor(party), self.pool), task.reuse_keys)

    async def _check_fits(self, call: CallInfo) -> None:
        if not self._fitting.get(key := (call.plan, call.invited)):
            limits = len(self.kit.roster.keyholders), self.max_memory
            await self.pool.run(lambda: sizes.check_fits(call, self.role, *limits))
            self._fitting.put(key, True)

    def _accept(self, encoded: bytes) -> Plan:
        key = hashlib.sha256(encoded).digest()
        vetted = self._plans.get(key)
        plan = vetted or decode_plan(encoded)
        self._note(plan, encoded)
        if not vetted:
            self._vet(plan)
        return self._plans.put(key, plan)

    def _note(self, plan: Plan, encoded: bytes) -> None:  # noqa: B027
        """Sees each plan that comes, whether it is then accepted or not."""

    async def _perform(self, call: OpenCall, task: Task) -> Mapping[str, Payload]:
        request = Request(call.info, task.values, task.round, self.phase, call.cohort)
        return (await call.executor.execute(request)).values

    async def _record(self, event: str, **details: Any) -> None:
        await self.pool.run(lambda: self.audit.append(event, **details))

    @abc.abstractmethod
    def _party_in(self, step: RunStep) -> Party:
        """Its roster has the keys that the sites made for the run."""

    @abc.abstractmethod
    def _replay(self, entry: Entry) -> None:
        """Sees each entry that the audit log has at the start."""

    @abc.abstractmethod
    def _check_unused(self, call: str) -> None: ...

    @abc.abstractmethod
    def _vet(self, plan: Plan) -> None: ...

    @abc.abstractmethod
    async def _answer(self, task: Task) -> Answer: ...
