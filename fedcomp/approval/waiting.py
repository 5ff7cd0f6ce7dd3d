"""The studies and jobs that a site has been sent, and that no approval in force covers."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Sequence

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.report import Document, Item
from fedcomp.approval import changes, received
from fedcomp.approval.admission import Approved, approved_studies
from fedcomp.approval.checks import Proposal, data_name
from fedcomp.core.errors import FedcompError, PrivacyError
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.approvals import Approvals, JobApproval, RunApproval
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs.file import Job


def waiting(
    kit: Kit, policy: SitePolicy, open_data: Callable[[Proposal], DataSource | None]
) -> Document:
    """The latest first. An approval is held against the data only if `open_data` has them."""
    approved = functools.cache(functools.partial(approved_studies, kit, policy))
    items = []
    for path in received.kept_studies(kit).newest_first():
        asked = datetime.datetime.fromtimestamp(path.stat().st_mtime, datetime.UTC)
        start = f"{path.stem[:12]}, last sent on {asked:%Y-%m-%d}"
        try:
            study = received.find(kit, policy, str(path))
            name = data_name(study)
        except FedcompError as error:
            items.append(Item(start, [f"It cannot be used here. {error.message}"]))
            continue
        if isinstance(study, Job):
            approval = Approvals(kit.folder).find(JobApproval, study.digest)
            reason = _why_it_lapsed(approval, open_data(study)) if approval else "It is a new job."
        else:
            reason = _why_it_waits(study, approved(name), open_data(study))
        if reason:
            items.append(Item(f"{start}: {study.title or ''!r}, on {name}", [reason]))
    if not items:
        return Document([f"No study waits for review at {kit.name}."])
    advice = "To read one, run: fedcomp review KIT FINGERPRINT --data NAME=FILE"
    return Document([*items, advice], f"Studies that wait for review at {kit.name}")


def _why_it_waits(
    study: StudyPlan, approved: Sequence[Approved], source: DataSource | None
) -> str | None:
    if (earlier := changes.covering(study, approved)) is None:
        if amended := changes.amended(study, approved):
            return f"It amends the study {amended.approval.fingerprint[:12]}."
        return "It is new."
    return _why_it_lapsed(earlier.approval, source)


def _why_it_lapsed(approval: RunApproval, source: DataSource | None) -> str | None:
    try:
        approval.check_in_force()
        if source is not None:
            approval.check_data(source.fingerprint())
    except PrivacyError as error:
        return error.message
    return None
