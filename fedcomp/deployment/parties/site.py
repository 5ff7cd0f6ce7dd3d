"""A site: runs on its own data what its own policy allows."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Collection, Mapping

import attrs

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import (
    CohortError,
    ExecutionError,
    InvalidValueError,
    PrivacyError,
)
from fedcomp.core.formatting import counted, format_bytes
from fedcomp.core.sources import DataSource, Notice
from fedcomp.core.structural import digest_of
from fedcomp.core.types import Type
from fedcomp.core.values import Leaf
from fedcomp.deployment.messages import Answer, Refusal, RunReply, RunStep, Task
from fedcomp.deployment.parties import review, vetting
from fedcomp.deployment.parties.service import OpenCall, PartyService, Say, check_id
from fedcomp.deployment.runs.site_runs import Admit, SiteRuns, admit_nothing
from fedcomp.deployment.trust import code
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.audit import Entry
from fedcomp.deployment.trust.kit import POLICY, Kit
from fedcomp.deployment.trust.policy import SitePolicy, check_data_name, parse_size
from fedcomp.deployment.trust.receipts import Receipt, upload_digest
from fedcomp.deployment.workers import site_workers
from fedcomp.deployment.workers.site_workers import SiteWorkers
from fedcomp.deployment.workers.worker import DataFile
from fedcomp.executors.eager import EagerExecutor
from fedcomp.executors.interface import Reply, Request
from fedcomp.executors.layers import ThreadedExecutor
from fedcomp.plans import basic
from fedcomp.plans.command import Effect
from fedcomp.plans.frame import CallInfo
from fedcomp.plans.party import Party, Store
from fedcomp.plans.payloads import Opaque, Payload, SiteData, size_of
from fedcomp.plans.plan import Plan
from fedcomp.plans.roles import Phase, Role

_LOGGED_VIEW = 2**20
_CHECKED_PLANS = 64
# A false total is found out sooner if it is out of range, which the server must not notice.
_REFUSAL_SECONDS = 1.0


def check_setup(kit: Kit, policy: SitePolicy, names: Collection[str]) -> None:
    """Checks the policy against the roster, and against the names of the data to register."""
    if policy.cohort is not None:
        if strangers := set(policy.cohort) - set(kit.roster.sites):
            raise InvalidValueError(
                f"`cohort` names {min(strangers)!r}, who is no site on the roster."
            )
        if kit.name not in policy.cohort:
            raise InvalidValueError(f"`cohort` must name this site, {kit.name}, too.")
    for name in names:
        if check_data_name(name) != name or not policy.allows_data(name):
            raise InvalidValueError(
                f"The policy does not allow data named {name!r}. Add it to `data` in "
                f"{kit.folder / POLICY}."
            )


class _Results(Store):
    """Takes a result only while its call is open, so that cancelled work leaves none behind.

    A result's name has a slash and a data set's has none, so neither can stand in for the other.
    """

    def __init__(self, sources: Mapping[str, DataSource]) -> None:
        super().__init__(sources)
        self._open: set[str] = set()
        self._lock = threading.Lock()

    @property
    def names(self) -> list[str]:
        with self._lock:
            return list(self._values)

    def begin(self, call: str) -> None:
        with self._lock:
            self._open.add(call)

    def end(self, call: str) -> None:
        with self._lock:
            self._open.discard(call)

    def write(self, name: str, spec: Type, leaves: list[Leaf], origin: bytes = b"") -> None:
        with self._lock:
            if name in self._values or name.partition("/")[0] not in self._open:
                raise ExecutionError("A result cannot be replaced, or stored after its call.")
            super().write(name, spec, leaves, origin)

    def read(self, name: str, spec: Type, view: str = "") -> list[Leaf]:
        if "/" in name and name not in self._values:
            raise InvalidValueError(
                f"This site holds no result named {name[:80]!r}. It was released, or the site "
                "was restarted or was not in that call. A name is never read as a path."
            )
        return super().read(name, spec, view)

    def release(self, name: str) -> None:
        with self._lock:
            self._open.discard(name)
            super().release(name)


class _WithWorkers(EagerExecutor):
    def __init__(
        self, party: Party, workers: SiteWorkers, modules: Mapping[str, code.Module]
    ) -> None:
        super().__init__(attrs.evolve(party, run_program=site_workers.run))
        self._workers, self._modules = workers, modules

    def execute_now(self, request: Request) -> Reply:
        with self._workers.round_of(request.call.plan, self._modules):
            return super().execute_now(request)


class Site(PartyService):
    """Each of `data` is the path of a file, which only workers read, or a source that is here."""

    role, phase = Role.CLIENT, Phase.CLIENTS

    def __init__(
        self,
        kit: Kit,
        policy: SitePolicy,
        data: Mapping[str, str | DataSource],
        say: Say,
        admit: Admit = admit_nothing,
    ) -> None:
        check_setup(kit, policy, data)
        self.policy, self.approvals = policy, Approvals(kit.folder)
        self.workers = SiteWorkers(parse_size(policy.max_memory))
        files = {
            name: DataFile(path, kit.name, policy.min_rows_of_plans, policy.columns)
            for name, path in data.items()
            if not isinstance(path, DataSource)
        }
        if policy.columns is not None and len(files) < len(data):
            raise InvalidValueError("`columns` can be enforced only on data given by its path.")
        sources = {
            name: each if isinstance(each, DataSource) else self.workers.source(files[name])
            for name, each in data.items()
        }
        self.results = _Results(sources)
        self._sources = sources
        self._reported: set[Notice] = set()
        # One for each kept worker, so that waiting for it does not count towards max_seconds.
        self._plain_turn, self._python_turn = asyncio.Lock(), asyncio.Lock()
        self._checked_graphs: BoundedCache[bytes, bool] = BoundedCache(_CHECKED_PLANS)
        self._logged_steps: BoundedCache[tuple[str, int], bool] = BoundedCache(_CHECKED_PLANS)
        # A key is signed for its call's id, so an id that came again would bring an old key back.
        self._seen: set[str] = set()
        super().__init__(kit, policy, self.results, say)
        self.runs = SiteRuns(kit, policy, admit, files, self.workers, self.audit, say)
        self.workers.plain.start()
        for notice in [*kit.upgrade_notices(), *vetting.policy_notices(policy)]:
            say(notice)

    def __exit__(self, *_: object) -> None:
        try:
            self.runs.keep_only(())
            super().__exit__()
        finally:
            self.workers.close()

    async def _handle(self, task: Task) -> Answer:
        started, step = time.monotonic(), self.policy.pad_seconds
        answer = Answer(refusal=Refusal.DECLINED)
        try:
            answer = await super()._handle(task)
        finally:
            if task.run and answer.refusal:  # So the server gets no second guess at a tag.
                self.runs.end(task.run.run)
        if task.run and task.call and answer.refusal is Refusal.DECLINED:
            step = max(step, _REFUSAL_SECONDS)
        if step:
            await asyncio.sleep(step - (time.monotonic() - started) % step)
        return answer

    async def release(self, name: str) -> None:
        await super().release(name)
        self.runs.end(name)

    async def keep_only(self, names: Collection[str]) -> None:
        await super().keep_only(names)
        self.runs.keep_only(names)
        for name in self.results.names:
            if name not in names and name.partition("/")[0] not in names:
                await self.release(name)

    def _party_in(self, step: RunStep) -> Party:
        return self.runs.find(step.run).party(self._party)

    async def _begin(self, party: Party, info: CallInfo, task: Task) -> OpenCall:
        if task.run:  # Its plan is the site's own, so needs no worker.
            run = self.runs.find(task.run.run)
            bound = await self.pool.run(lambda: run.begin_call(info))
            executor = ThreadedExecutor(EagerExecutor(party), self.pool)
            return OpenCall(bound, executor, task.reuse_keys, run=run)

        def find_source() -> tuple[dict[str, dict[str, code.Module]], dict[str, code.Module]]:
            used = {name: code.modules_of(name) for name in vetting.python_functions(info.plan)}
            # The worker is replaced when its modules change. It has those of every listed
            # function, so that going from one plan to another loses no function's state.
            listed = code.installed_modules(self.policy.python_functions if used else ())
            return used, code.merged([listed, *used.values()])

        functions, modules = await self.pool.run(find_source)
        if functions:
            party = attrs.evolve(party, code=digest_of(tuple(_versions(functions).items())))
        executor = ThreadedExecutor(_WithWorkers(party, self.workers, modules), self.pool)
        return OpenCall(info, executor, task.reuse_keys, functions=functions)

    @contextlib.asynccontextmanager
    async def _working_on(self, call: OpenCall | None) -> AsyncIterator[None]:
        """Waits for the worker's turn, and cancels the work inside when its time is up."""
        limit = self.policy.max_seconds
        async with self._python_turn if call and call.functions else self._plain_turn:
            clock = asyncio.get_running_loop().time
            started = clock()
            deadline = asyncio.timeout(limit - call.seconds if call else limit)
            try:
                async with deadline:
                    yield
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise ExecutionError(
                    f"The call was stopped at max_seconds, which is {limit:g}."
                ) from None
            if call:
                call.seconds += clock() - started

    async def _check_graphs(self, call: OpenCall) -> None:
        plan = call.info.plan
        if site_workers.has_graphs(plan.programs) and not self._checked_graphs.get(plan.digest):
            async with self._working_on(call):
                await self.pool.run(lambda: self.workers.check_graphs(plan))
            self._checked_graphs.put(plan.digest, True)

    def _check_approval(self, call: OpenCall) -> Entry:
        """Returns what the audit log says of it."""
        if call.run:
            call.run.check_in_force()
            return {"study": call.run.admitted.digest}
        modules = code.merged(call.functions.values())
        found = vetting.check_approval(call.info.plan, self.policy, self.approvals, modules)
        return {"approved": found.approved.isoformat(timespec="seconds")} if found else {}

    async def _perform(self, call: OpenCall, task: Task) -> Mapping[str, Payload]:
        async with self._working_on(call):
            return await super()._perform(call, task)

    def _replay(self, entry: Entry) -> None:
        if entry.get("event") == "accepted":
            self._seen.add(str(entry.get("call")))

    def _check_unused(self, call: str) -> None:
        if call in self._seen:
            raise ExecutionError("A call with this id has begun already.")
        self._seen.add(call)

    def _note(self, plan: Plan, encoded: bytes) -> None:
        review.kept_plans(self.kit).keep(plan.digest.hex(), encoded)

    def _vet(self, plan: Plan) -> None:
        try:
            vetting.check_site_plan(plan, self.policy)
        except PrivacyError as error:
            raise PrivacyError(f"{error.message} (Plan {plan.digest.hex()[:16]}.)") from None

    async def _answer(self, task: Task) -> Answer:
        if task.describe is not None:
            return await self._describe(task.describe)
        if (step := task.run) and step.step != RunStep.SUM:
            check_id(step.run)
            async with self._working_on(None):
                reply = await self.pool.run(lambda: self.runs.take_step(step, task.round))
            await self._report_doubts()
            return Answer(run=reply)
        call = await self._call_of(task)
        if call.run is not (self.runs.find(step.run) if step else None):
            raise PrivacyError("A call belongs to one run from its first round to its last.")
        approval = await self.pool.run(lambda: self._check_approval(call))
        if basic.send in call.info.plan.commands and call.info.invited < self.policy.min_clients:
            raise CohortError(
                f"The call asks {counted(call.info.invited, 'site')}, and this site's min_clients "
                f"is {self.policy.min_clients}."
            )
        if call.reuses_keys and not self.policy.reuse_keys:
            raise PrivacyError("The server asks for keys that last, and reuse_keys is false.")
        if Effect.UPLOADS in call.info.plan.effects:
            self._check_certificates(*self.kit.roster.keyholders)
        vetting.check_arguments(call.info.plan, task.values)
        if task.plan is not None:
            await self._check_fits(call.info)
            await self._check_graphs(call)
        self.results.begin(task.call)
        read = () if call.run else task.values.values()  # A run's calls read only its shares.
        data = [_logged(value) for value in read if isinstance(value, SiteData)]
        where = {"call": task.call, "round": task.round, "plan": call.fingerprint}
        versions = _versions(call.functions)
        asked: Entry = {"data": data}
        if not self._logged_steps.get((call.fingerprint, task.round)):  # They can be long.
            asked["steps"] = review.steps_of_round(call.info.plan, task.round)
        if versions:
            asked["versions"] = versions
        await self._record("accepted", **where, invited=call.info.invited, **asked, **approval)
        self._logged_steps.put((call.fingerprint, task.round), True)
        resources = self._party.resources
        ahead = resources.preparing_afterwards if call.reuses_keys else contextlib.nullcontext
        with ahead():
            values = await self._perform(call, task)
        is_last, reply = task.round == call.info.plan.turns[self.role][-1][0], RunReply()
        if is_last and (run := call.run):
            async with self._working_on(call):
                reply = await self.pool.run(lambda: run.end_call(call.info))
        await self._report_doubts()
        for failure in self.workers.for_python.take_failures():
            self.say(f"Warning: {failure}")
            await self._record("warned", warning=failure)
        if is_last:
            self._calls.pop(task.call, None)
            self.results.end(task.call)
        clear = [value for value in values.values() if not isinstance(value, Opaque)]
        if clear and not self.policy.allow_clear:  # Vetting has ruled this out; it is cheap.
            raise PrivacyError("The reply holds a value in the clear, and allow_clear is false.")

        def sign_and_record() -> Answer:
            digest = upload_digest(values)
            receipt = Receipt(
                self.kit.name,
                task.round,
                self.policy.min_clients,
                digest,
                cohort=call.run.admitted.sites if call.run else self.policy.cohort or (),
            )
            in_clear = sum(map(size_of, clear))
            encrypted = sum(map(size_of, values.values())) - in_clear
            sizes = {"encrypted_bytes": encrypted, "clear_bytes": in_clear}
            self.audit.append(
                "released", **where, **sizes, clear_values=len(clear), upload=digest.hex()
            )
            if not call.run:
                self.say(
                    f"Call {task.call[:8]}, round {task.round}: released {format_bytes(encrypted)} "
                    f"encrypted, and {format_bytes(in_clear) if clear else 'nothing'} in the clear."
                )
            signed = receipt.signed(self.kit.identity, self.kit.roster.members, task.call)
            return Answer(values, signed, versions=versions, run=reply)

        return await self.pool.run(sign_and_record)

    async def _report_doubts(self) -> None:
        """They have this site's figures, so only its operator is told, and once of each."""
        doubts = [(name, n) for name, each in self._sources.items() for n in each.take_warnings()]
        for name, notice in [*doubts, *self.runs.take_warnings()]:
            if notice not in self._reported:
                self._reported.add(notice)
                self.say(f"Warning about {name}: {notice.text}")
                await self._record("warned", data=name, warning=notice.text)

    async def _describe(self, data: SiteData) -> Answer:
        if not self.policy.share_names:
            raise PrivacyError("The server asked for a table's names, and share_names is false.")
        if self.policy.needs_approval:
            raise PrivacyError("The server asked for a table's names, which no approval covers.")
        async with self._working_on(None):
            text = await self.pool.run(lambda: self.results.source(data.name).describe(data.view))
        await self._report_doubts()
        await self._record("described", data=[_logged(data)], names=text)
        self.say(f"Released the column names and category levels of {data.name}.")
        return Answer(description=text)


def _versions(functions: Mapping[str, Mapping[str, code.Module]]) -> dict[str, str]:
    return {name: code.version_of(modules) for name, modules in functions.items()}


def _logged(data: SiteData) -> dict[str, str]:
    """The view says which rows and columns are read, so one too long to record is refused."""
    if max(len(data.name), len(data.view)) > _LOGGED_VIEW:
        raise InvalidValueError(f"A view of a data set has at most {_LOGGED_VIEW:,} characters.")
    return {"name": data.name, "view": data.view}
