"""Decides whether a site runs a job. One runs only if it is approved, whatever the policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedcomp.approval import received
from fedcomp.approval.admitted import UnderApproval, not_approved, plan_of_sum
from fedcomp.approval.checks import check_acceptable
from fedcomp.deployment.messages import Refusal, refusing_as
from fedcomp.deployment.trust.approvals import Approvals, JobApproval
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs import bundle
from fedcomp.jobs.checkpoints import state_folder
from fedcomp.jobs.file import Job, parse_job
from fedcomp.jobs.results import models_of
from fedcomp.jobs.words import padded_length
from fedcomp.plans.plan import Plan


def admit_job(
    kit: Kit,
    policy: SitePolicy,
    document: Mapping[str, Any],
    sums: str | None,
    attached: Sequence[bytes],
) -> AdmittedJob:
    job = parse_job(document)
    received.keep(kit, job)
    with refusing_as(Refusal.AGAINST_POLICY):
        check_acceptable(job, kit, policy)
    if (approval := Approvals(kit.folder).find(JobApproval, job.digest)) is None:
        raise not_approved(job)
    state = state_folder(kit.folder)
    (folder := state / "jobs").mkdir(mode=0o700, parents=True, exist_ok=True)
    bundle.unpack(folder / job.digest / "code", job.source, job.attached, attached)
    return AdmittedJob(kit, policy, job, approval, sums, state, folder / job.digest)


@attrs.define(eq=False)
class AdmittedJob(UnderApproval[Job, JobApproval]):
    _state: Path
    _folder: Path
    _checkpoints: Path = attrs.field(init=False)

    alternatives, imports, entry = (), (), "fedcomp.jobs.program:SiteProgram"

    def start(self, commitments: Mapping[str, bytes], seed: bytes) -> dict[str, Any]:
        """Its seed must outlast a run, so comes from its first sum. New data start it anew."""
        self._checkpoints = self._folder / self._checked(commitments)[:16]
        return {
            "document": self._proposal.document,
            "site": self._kit.name,
            "code": str(self._folder / "code"),
            "checkpoints": str(self._checkpoints),
            "budget": str(self._state),
        }

    def files_of(self, results: bytes) -> Sequence[Path]:
        return models_of(results, self._checkpoints)

    def summing(self, words: int) -> tuple[int, Plan]:
        length = padded_length(words)
        return length, plan_of_sum(length, len(self.sites), self._sums)
