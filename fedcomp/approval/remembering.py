"""Opens a site's history for a run, and first adds the studies that ran before it had one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.analytics.engine.run import table_of
from fedcomp.analytics.engine.uses import grouping_of, uses_of
from fedcomp.analytics.rules.history import SiteHistory, seed_unknown
from fedcomp.analytics.rules.history_files import HistoryFiles
from fedcomp.core.errors import FormatError, InvalidValueError, PrivacyError
from fedcomp.deployment.trust.approvals import Approvals, StudyApproval
from fedcomp.deployment.trust.pins import Pins
from fedcomp.tables.source import TableSource

FOLDER = "history"


def open_history(
    kit_folder: Path,
    study: StudyPlan,
    source: TableSource,
    *,
    min_rows: int,
    all_data: str,
    overrides: bool,
) -> SiteHistory:
    files = HistoryFiles(kit_folder / FOLDER)
    for approval in _ran_under_the_release(kit_folder, files):
        # One that today's code cannot plan or read has no sets that could be compared.
        with contextlib.suppress(FormatError, InvalidValueError, PrivacyError):
            _seed(files, approval, Pins(kit_folder), source, study.data, min_rows)
    return SiteHistory(
        files,
        table_of(study, source, min_rows),
        data=source.fingerprint(),
        sites=study.sites,
        study=study.digest,
        all_data=all_data,
        overrides=overrides,
    )


def _ran_under_the_release(kit_folder: Path, files: HistoryFiles) -> Sequence[StudyApproval]:
    """Release 0.2.0 kept only pins. Those that are in the history already are left out."""
    return [
        each
        for each in Approvals(kit_folder).all()
        if isinstance(each, StudyApproval)
        and Pins(kit_folder).has_run(each.fingerprint)
        and not files.has_study(each.fingerprint)
    ]


def _seed(
    files: HistoryFiles,
    approval: StudyApproval,
    pins: Pins,
    source: TableSource,
    data_name: str | None,
    min_rows: int,
) -> None:
    study, data = plan_study(approval.document), source.fingerprint()
    if study.digest == approval.fingerprint:  # A later release approved it, and keeps a history.
        return
    analyses = study.analyses.values()
    uses = [use for each in analyses for use in (*uses_of(each), *grouping_of(each))]
    pinned = pins.commitment_of(approval.fingerprint, source.site)
    for then in (approval.default_min_rows, min_rows):
        if StudyApproval.commit_to_rows(approval.salt, data, then) == pinned:
            table, fingerprint = table_of(study, source, then), approval.fingerprint
            SiteHistory(
                files, table, data=data, sites=study.sites, study=fingerprint, all_data=""
            ).seed(uses)
            return
    if study.data == data_name:
        seed_unknown(files, uses, study.schema.at(source.site), study.sites, approval.fingerprint)
