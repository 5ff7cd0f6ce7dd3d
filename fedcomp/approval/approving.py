"""Records that a site's officer has approved a study or a job, for the site's data as it is now."""

from __future__ import annotations

import datetime
import functools
import secrets
from collections.abc import Callable
from typing import Any

import attrs

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.run import table_of
from fedcomp.analytics.engine.uses import main_set
from fedcomp.analytics.queries.rows import SiteTable
from fedcomp.approval.checks import Proposal, check_acceptable, data_name, kind_of
from fedcomp.approval.flags import flags_of
from fedcomp.approval.job_flags import JobFindings, examine_job
from fedcomp.core.errors import FedcompError, FormatError, InvalidValueError, PrivacyError
from fedcomp.core.formatting import counted, printable
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.approvals import Approvals, JobApproval, RunApproval, StudyApproval
from fedcomp.deployment.trust.certificates import now
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.pins import Pins
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs.file import Job
from fedcomp.tables.inspection import inspect
from fedcomp.tables.schema import Schema
from fedcomp.tables.source import TableSource
from fedcomp.tables.spelling import matching_names


@attrs.frozen(eq=False)
class Examined:
    """`table` is None if there are `problems`, which a run here would stop at."""

    table: SiteTable | None
    problems: list[str]
    flags: list[str]


def examine(study: StudyPlan, site: str, policy: SitePolicy, source: DataSource) -> Examined:
    """A run that stopped at a fault in the data would itself tell the analyst something."""
    table, problems = None, ["Only a table can be studied, and this data set holds arrays."]
    if isinstance(source, TableSource) and not (problems := _problems_in(source, study)):
        try:
            table = _read_as_a_run_does(study, table_of(study, source, policy.min_rows or 1))
        except FedcompError as error:
            problems = [error.message]
    return Examined(table, problems, flags_of(study, site, source, table))


def mistakes_in(study: StudyPlan) -> list[str]:
    """Those that planning it lets through, and that need no data to be found."""
    if len(study.sites) >= (least := study.limits.min_clients):
        return []
    return [f"It has {counted(len(study.sites), 'site')}, and its min_clients is {least}."]


def _problems_in(source: TableSource, study: StudyPlan) -> list[str]:
    document, columns = study.schema.document, study.columns
    # With a rule for each column that is read, one that the file lacks is a problem too.
    rules = document.get("columns", {})
    unlisted: dict[str, Any] = {name: {} for name in columns if not matching_names(name, rules)}
    found = inspect(source, Schema({**document, "columns": {**rules, **unlisted}}), source.site)
    return [
        problem.text
        for problem in found.problems
        if problem.column is None or matching_names(problem.column, columns)
    ]


def _read_as_a_run_does(study: StudyPlan, table: SiteTable) -> SiteTable:
    reader = table.reader
    # With one id listed under `missing`, counts of patients would show where that patient is.
    if (name := reader.schema.id) and (is_missing := reader.levels(name).codes < 0).any():
        cause = (
            "no value, or one that the study lists as missing. Every row needs its patient's id."
        )
        raise reader.table.fault(reader.column(name), is_missing, cause)
    for planned in study.analyses.values():
        table.values(planned.where)
        for variable in (*planned.scope.variables, *planned.variables):
            table.values(variable.node)
        for cluster in planned.declaration.clusters:
            table.identifiers(cluster, table.marks(main_set(planned)))
    return table


def other_cohorts(asked: Proposal, kit: Kit) -> list[str]:
    """Objects to those of the studies and jobs on the same data that are approved, or have run."""
    cohorts = [each.sites for each in _approvals_on(data_name(asked), kit)]
    cohorts += Pins(kit.folder).cohorts_of(data_name(asked))
    return [
        f"Another study or job on {asked.data!r} has the sites {', '.join(cohort)}. Totals over "
        "two cohorts can be subtracted, to give the figures of the sites that differ. To accept "
        "that, approve with --other-cohort."
        for cohort in dict.fromkeys(cohorts)
        if set(cohort) != set(asked.sites)
    ]


def _approvals_on(data: str, kit: Kit) -> list[RunApproval]:
    return [a for a in Approvals(kit.folder).all() if isinstance(a, RunApproval) and a.data == data]


def approve(
    asked: Proposal,
    kit: Kit,
    policy: SitePolicy,
    source: DataSource,
    expires: datetime.datetime,
    *,
    acknowledges: bool = False,
    allow_other_cohort: bool = False,
    overrides_history: bool = False,
) -> list[str]:
    """Returns the flags that were acknowledged."""
    check_acceptable(asked, kit, policy)
    if isinstance(asked, StudyPlan) and (mistakes := mistakes_in(asked)):
        raise InvalidValueError(f"The study could not run. {' '.join(mistakes)}")
    if (others := other_cohorts(asked, kit)) and not allow_other_cohort:
        raise PrivacyError(others[0])
    data, kind = source.fingerprint(), kind_of(asked)
    examined: Examined | JobFindings
    record: Callable[..., RunApproval]
    if isinstance(asked, Job):
        examined, record, document = examine_job(asked, kit, source), JobApproval, asked.document
    else:
        examined, document = examine(asked, kit.name, policy, source), dict(asked.file.document)
        record = functools.partial(StudyApproval, overrides_history=overrides_history)
    if examined.problems:
        raise FormatError(
            "\n".join([f"This site's data does not fit the {kind}.", *examined.problems])
        )
    if examined.flags and not acknowledges:
        count = counted(len(examined.flags), "flag")
        lines = [
            f"The {kind} is not approved, as its review has {count}.",
            *(f"  * {printable(flag)}" for flag in examined.flags),
            "If you accept what is flagged, approve it with --acknowledge.",
        ]
        raise PrivacyError("\n".join(lines))
    # With one salt for a data set, a renewal or a second study does not look like new data.
    earlier = _approvals_on(data_name(asked), kit)
    salt = earlier[0].salt if earlier else secrets.token_hex(32)
    approval = record(
        fingerprint=asked.digest,
        approved=now(),
        expires=expires,
        title=asked.title or "",
        data=data_name(asked),
        sites=asked.sites,
        salt=salt,
        commitment=RunApproval.commit_to(salt, data),
        document=document,
    )
    Approvals(kit.folder).add(approval)
    return examined.flags
