"""The studies that a site has been sent, kept so that its officer can review them."""

from __future__ import annotations

import json
from pathlib import Path

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.study.attachments import attach
from fedcomp.approval.checks import plan_at_site
from fedcomp.deployment.trust.kept import KeptFiles
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.tables.schema import read_document


def kept_studies(kit: Kit) -> KeptFiles:
    return KeptFiles(kit.folder / "studies", ".json")


def keep_study(kit: Kit, study: StudyPlan) -> None:
    kept_studies(kit).keep(study.digest, json.dumps(study.document, indent=2).encode())


def find_study(kit: Kit, policy: SitePolicy, name: str) -> StudyPlan:
    """`name` is a file, the start of a received study's fingerprint, or "last"."""
    path = Path(name) if Path(name).is_file() else kept_studies(kit).find(name)
    return plan_at_site(attach(read_document(path)[0], path.parent), policy)
