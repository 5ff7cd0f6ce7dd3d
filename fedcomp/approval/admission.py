"""Decides whether a site runs the study or job that it is sent, and under which approval."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedcomp.analytics.engine import amendments, summing
from fedcomp.analytics.engine.driver import SiteFailedError
from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.analytics.engine.remote import FAILED
from fedcomp.analytics.engine.run import Share, SiteRun, secret_of_draws
from fedcomp.analytics.study import attachments
from fedcomp.approval import received
from fedcomp.approval.admitted import UnderApproval, not_approved, plan_of_sum
from fedcomp.approval.checks import check_acceptable, data_name, plan_at_site
from fedcomp.approval.jobs import admit_job
from fedcomp.approval.remembering import open_history
from fedcomp.core.errors import FedcompError, InvalidValueError
from fedcomp.core.sources import DataSource
from fedcomp.core.values import Array
from fedcomp.deployment.messages import Refusal, refusing_as
from fedcomp.deployment.runs.site_run import Admitted
from fedcomp.deployment.trust.approvals import Approvals, StudyApproval
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.plans.plan import Plan
from fedcomp.tables import documents
from fedcomp.tables.schema import LONGEST_STUDY
from fedcomp.tables.source import TableSource

_LONGEST_STUDY = 2**20


@attrs.frozen(eq=False)
class Approved:
    """An approval, and its study as this release plans it. Their digests differ if it is older."""

    approval: StudyApproval
    study: StudyPlan


def approved_studies(kit: Kit, policy: SitePolicy, data: str) -> list[Approved]:
    """The latest approval of each study on this data set, oldest first, whether in force or not."""
    latest: dict[str, Approved] = {}
    for approval in Approvals(kit.folder).all():
        if isinstance(approval, StudyApproval) and approval.data == data:
            with contextlib.suppress(FedcompError):  # As when its method is no longer listed.
                study = plan_at_site(approval.document, policy)
                latest.pop(study.digest, None)
                latest[study.digest] = Approved(approval, study)
    return list(latest.values())


def fingerprints_of_one_study(kit: Kit, policy: SitePolicy, start: str) -> list[str]:
    """A study that was approved under two releases has an approval by each one's fingerprint."""
    digests = {}
    for approval in Approvals(kit.folder).all():
        if isinstance(approval, StudyApproval):
            with contextlib.suppress(FedcompError):
                digests[approval.fingerprint] = plan_at_site(approval.document, policy).digest
    meant = {digest for fingerprint, digest in digests.items() if fingerprint.startswith(start)}
    return [fingerprint for fingerprint, digest in digests.items() if digest in meant]


def admit(
    kit: Kit,
    policy: SitePolicy,
    message: bytes,
    preferred: str = "",
    attached: Sequence[bytes] = (),
) -> Admitted:
    """`message` is JSON from the server: the scheme; and a job, or a study and what to publish."""
    what = "The server's study"
    parsed = documents.parse_json(message.decode(errors="replace"), what, LONGEST_STUDY)
    given = documents.mapping(parsed, what, ("study", "only", "sums", "job"))
    sums = None if given.get("sums") is None else documents.text(given["sums"], what)
    if "job" in given:
        return admit_job(kit, policy, documents.mapping(given["job"], what), sums, attached)
    study = documents.mapping(given.get("study"), what)
    if len(json.dumps({**study, attachments.KEY: None})) > _LONGEST_STUDY:
        raise InvalidValueError(f"A study file has at most {_LONGEST_STUDY:,} bytes.")
    with refusing_as(Refusal.AGAINST_POLICY):
        asked = plan_at_site(study, policy)
        received.keep(kit, asked)
        check_acceptable(asked, kit, policy)
    only = [*asked.analyses]
    if given.get("only") is not None:
        only = [*documents.texts(given["only"], what, len(only))]
        if not only or not asked.analyses.keys() >= {*only}:
            raise InvalidValueError("The server asks for analyses that its study does not have.")
    if not policy.needs_approval:
        return AdmittedStudy(kit, policy, asked, None, sums, asked.document, only)
    chosen, alternatives = _choose_approval(kit, policy, asked, preferred)
    with refusing_as(Refusal.AGAINST_POLICY):
        check_acceptable(chosen.study, kit, policy)
    # The text that runs is the approved one, rather than the server's, which only means the same.
    document = amendments.relabelled(chosen.study, asked)
    return AdmittedStudy(
        kit, policy, chosen.study, chosen.approval, sums, document, only, alternatives
    )


def _choose_approval(
    kit: Kit, policy: SitePolicy, asked: StudyPlan, preferred: str
) -> tuple[Approved, list[str]]:
    """Returns one that covers the request, and the digests of all that would do."""
    approved = approved_studies(kit, policy, data_name(asked))
    covering = [each for each in approved if amendments.covers(each.study, asked)]
    if not covering:
        raise not_approved(asked)
    live = [each for each in covering if not each.approval.has_expired] or covering
    current = [each for each in live if each.approval.commitment == live[-1].approval.commitment]
    by_digest = {each.study.digest: each for each in current}
    return by_digest.get(preferred) or by_digest.get(asked.digest) or current[-1], [*by_digest]


@attrs.define(eq=False)
class AdmittedStudy(UnderApproval[StudyPlan, StudyApproval]):
    """The whole study runs, so that its rules give the same figures whatever `only` lists."""

    _document: Mapping[str, Any]
    _only: Sequence[str]
    alternatives: Sequence[str] = ()

    entry = f"{__name__}:begin_study"

    @property
    def imports(self) -> Sequence[str]:
        """Planning the study here has loaded its methods and families."""
        return [name for name in [*sys.modules] if name.startswith("fedcomp.analytics.")]

    def files_of(self, results: bytes) -> Sequence[Path]:
        return ()

    def start(self, commitments: Mapping[str, bytes], seed: bytes) -> dict[str, Any]:
        """A study has no use for the seed: its random draws must repeat from run to run."""
        return {
            "document": self._document,
            "methods": self._policy.methods,
            "only": self._only,
            "min_rows": self._min_rows,
            "folder": str(self._kit.folder.absolute()) if self._approval else None,
            "salt": self._kit.salt.hex(),
            "overrides": bool(self._approval and self._approval.overrides_history),
            "all_data": self._checked(commitments),
        }

    def summing(self, words: int) -> tuple[int, Plan]:
        length = summing.padded_length(words)
        return length, plan_of_sum(length, self._proposal.limits.min_clients, self._sums)


class _SiteRun(SiteRun):
    def step(self, total: Array | None) -> Share | bytes:
        """All learn of one site's failure. If they declined, the analyst could not tell whose."""
        try:
            return super().step(total)
        except SiteFailedError as error:
            cause = error.message or "A site could not work out its part. Its own log says why."
            return json.dumps({FAILED: cause}).encode()


def begin_study(
    source: DataSource,
    *,
    document: dict[str, Any],
    methods: Sequence[str],
    only: Sequence[str],
    min_rows: int,
    folder: str | None,
    salt: str,
    overrides: bool,
    all_data: str,
) -> SiteRun:
    """Runs in the run's worker.

    `folder` is the kit of a site that requires approval, `salt` the site's lasting secret, and
    `all_data` a digest that changes when any site's data or min_rows does.
    """
    if not isinstance(source, TableSource):
        raise InvalidValueError("A study reads a table, and this data set holds arrays.")
    study, history = plan_study(document, methods), None
    if folder is not None:
        history = open_history(
            Path(folder), study, source, min_rows=min_rows, all_data=all_data, overrides=overrides
        )
    secret = secret_of_draws(bytes.fromhex(salt), source)
    return _SiteRun(study, source, min_rows=min_rows, only=only, history=history, secret=secret)
