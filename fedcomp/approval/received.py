"""The studies and jobs that a site has been sent, kept so that its officer can review them."""

from __future__ import annotations

import json
from pathlib import Path

from fedcomp.analytics.study.attachments import attach
from fedcomp.approval.checks import Proposal, plan_at_site
from fedcomp.deployment.trust.kept import KeptFiles
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs.file import is_job, read_job
from fedcomp.tables.schema import read_document


def kept_studies(kit: Kit) -> KeptFiles:
    return KeptFiles(kit.folder / "studies", ".json")


def keep(kit: Kit, asked: Proposal) -> None:
    kept_studies(kit).keep(asked.digest, json.dumps(asked.document, indent=2).encode())


def find(kit: Kit, policy: SitePolicy, name: str) -> Proposal:
    """`name` is a file, the start of a received one's fingerprint, or "last"."""
    path = Path(name) if Path(name).is_file() else kept_studies(kit).find(name)
    document = read_document(path)[0]
    return (
        read_job(path) if is_job(document) else plan_at_site(attach(document, path.parent), policy)
    )
