"""A key holder: makes keys, and opens an aggregate only for a cohort that all accept."""

from __future__ import annotations

import attrs

from fedcomp.core.errors import CryptoError, ExecutionError, FedcompError
from fedcomp.core.formatting import counted
from fedcomp.deployment.messages import Answer, Refusal, RefusedError, RunReply, RunStep, Task
from fedcomp.deployment.parties import vetting
from fedcomp.deployment.parties.service import OpenCall, PartyService, Say, check_id
from fedcomp.deployment.runs import handshake
from fedcomp.deployment.trust.audit import Entry
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import KeyHolderPolicy
from fedcomp.plans.command import Effect
from fedcomp.plans.party import Party, Store
from fedcomp.plans.plan import Action, Plan
from fedcomp.plans.roles import Phase, Role


class KeyHolder(PartyService):
    role, phase = Role.KEYHOLDER, Phase.KEYHOLDER

    def __init__(self, kit: Kit, policy: KeyHolderPolicy, say: Say) -> None:
        self.policy = policy
        self.openings = 0
        # Receipts name their call, so a call that began again could use its old ones.
        self._spent_calls: set[str] = set()
        super().__init__(kit, policy, Store(), say)

    def _replay(self, entry: Entry) -> None:
        if entry.get("event") == "opened":
            self.openings += 1
            self._spent_calls.add(str(entry.get("call")))

    def _check_unused(self, call: str) -> None:
        if call in self._spent_calls:
            raise CryptoError("An aggregate was opened for a call with this id already.")

    def _vet(self, plan: Plan) -> None:
        vetting.check_keyholder_plan(plan, self.policy)

    def _party_in(self, step: RunStep) -> Party:
        """Each call brings the Hellos again, so a key holder needs to keep nothing of a run."""
        hellos = tuple(map(handshake.Hello.parse, step.parts))
        roster = handshake.roster_of_run(self.kit.roster.members, check_id(step.run), hellos)
        return attrs.evolve(self._party, known_roster=roster)

    def _deal(self, step: RunStep) -> Answer:
        roster = self._party_in(step).roster
        box, grants = handshake.deal_secret(self.kit.identity, roster, step.run, step.parts)
        self.audit.append("dealt", run=step.run, sites=[*grants])
        return Answer(run=RunReply((box, *grants.values())))

    async def _answer(self, task: Task) -> Answer:
        if (step := task.run) and step.step == RunStep.DEAL:
            return await self.pool.run(lambda: self._deal(step))
        call = await self._call_of(task)
        actions = call.info.plan.actions()
        planned = [
            (n, action) for n, _, action in actions if Effect.OPENS in action.command.effects
        ]
        if task.plan is not None:  # Refusing now spares the sites their work.
            self._check_budget(len(planned))
            try:
                await self._check_fits(call.info)
            except ExecutionError as error:
                raise RefusedError(error.message, Refusal.TOO_LARGE) from None
        if openings := [action for number, action in planned if number == task.round]:
            self._check_cohort(call, task, openings)
            if task.round not in call.opened:
                await self._spend(call, task, openings)
        return Answer(await self._perform(call, task))

    def _check_budget(self, wanted: int) -> None:
        limit = self.policy.max_openings
        if limit is not None and wanted and self.openings + wanted > limit:
            raise RefusedError(
                f"The call needs {counted(wanted, 'opening')}; max_openings is {limit}, and the "
                f"audit log has {self.openings}.",
                Refusal.OPENINGS_SPENT,
            )

    def _check_cohort(self, call: OpenCall, task: Task, openings: list[Action]) -> None:
        cohort = tuple(sorted(receipt.site for receipt in task.receipts))
        # A sum is opened in the round of its uploads; a circuit may wait for a later one.
        is_sum = any(not action.target.protocol.runs_maps for action in openings)
        for receipt in task.receipts:
            is_stale = is_sum and receipt.round != task.round
            if is_stale or not receipt.is_valid(self.kit.roster.members, task.call):
                raise CryptoError(f"{receipt.site[:64]!r} is named, but did not sign for this sum.")
        self._check_certificates(*cohort)
        if len(set(cohort)) != len(cohort):
            raise CryptoError("A site is named twice with one aggregate.")
        if call.cohort not in ((), cohort):
            raise CryptoError("The call's earlier aggregates had another cohort.")
        demands = [(self.policy.min_clients, "the key holder")]
        least, who = max([*demands, *((r.min_clients, r.site) for r in task.receipts)])
        if len(cohort) < least:
            raise RefusedError(
                f"The aggregate holds {counted(len(cohort), 'site')}, and the min_clients of {who} "
                f"is {least}.",
                Refusal.COHORT_TOO_SMALL,
            )
        for receipt in task.receipts:
            if receipt.cohort and set(receipt.cohort) != set(cohort):
                raise RefusedError(
                    f"The aggregate holds {', '.join(cohort)}, and {receipt.site} demands exactly "
                    f"{', '.join(receipt.cohort)[:1000]}.",
                    Refusal.OTHER_COHORT,
                )
        call.cohort = cohort

    async def _spend(self, call: OpenCall, task: Task, openings: list[Action]) -> None:
        """Once recorded, an opening counts even if it fails: that tells the server something."""
        self._check_budget(len(openings))
        self.openings += len(openings)  # Now, so that no other call takes them meanwhile.
        self._spent_calls.add(task.call)
        call.opened.add(task.round)
        uploads = {receipt.site: receipt.upload.hex() for receipt in task.receipts}
        entries = [
            {
                "call": task.call,
                "round": task.round,
                "plan": call.fingerprint,
                "aggregate": action.keyword("aggregate"),
                "scheme": action.target.protocol.title,
                "sites": uploads,
                "step": action.command.describe(action.target),
            }
            for action in openings
        ]
        try:
            await self.pool.run(lambda: self.audit.append_all("opened", entries))
        except (OSError, FedcompError):
            self.openings -= len(openings)
            raise
        for entry in entries:
            cohort = ", ".join(call.cohort)
            self.say(f"Call {task.call[:8]}: opening {entry['aggregate']} over {cohort}.")
        if self._calls.get(task.call) is not call:
            raise ExecutionError("The call ended meanwhile.")
