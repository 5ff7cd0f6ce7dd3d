"""Records that a site's officer has approved a study, for the site's data as it is now."""

from __future__ import annotations

import datetime
import secrets
from typing import Any

import attrs

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.program import main_set
from fedcomp.analytics.engine.run import table_of
from fedcomp.analytics.queries.rows import SiteTable
from fedcomp.approval.checks import check_acceptable, data_name
from fedcomp.approval.flags import flags_of
from fedcomp.core.errors import FedcompError, FormatError, InvalidValueError, PrivacyError
from fedcomp.core.formatting import counted, printable
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.approvals import Approvals, StudyApproval
from fedcomp.deployment.trust.certificates import now
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.pins import Pins
from fedcomp.deployment.trust.policy import SitePolicy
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


def other_cohorts(study: StudyPlan, kit: Kit) -> list[tuple[str, ...]]:
    """Those of the studies on the same data that are approved here, or have run."""
    approvals = [each for each in Approvals(kit.folder).all() if isinstance(each, StudyApproval)]
    cohorts = [each.sites for each in approvals if each.data == data_name(study)]
    cohorts += Pins(kit.folder).cohorts_of(data_name(study))
    return [cohort for cohort in dict.fromkeys(cohorts) if set(cohort) != set(study.sites)]


def approve(
    study: StudyPlan,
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
    check_acceptable(study, kit, policy)
    if mistakes := mistakes_in(study):
        raise InvalidValueError(f"The study could not run. {' '.join(mistakes)}")
    if (others := other_cohorts(study, kit)) and not allow_other_cohort:
        raise PrivacyError(
            f"Another study on {study.data!r} has the sites {', '.join(others[0])}. Totals over "
            "two cohorts can be subtracted, to give the figures of the sites that differ. To "
            "accept that, pass --other-cohort."
        )
    data = source.fingerprint()
    examined = examine(study, kit.name, policy, source)
    if examined.problems:
        raise FormatError(
            "\n".join(["This site's data does not fit the study.", *examined.problems])
        )
    if examined.flags and not acknowledges:
        lines = [
            f"The study is not approved, as its review has {counted(len(examined.flags), 'flag')}.",
            *(f"  * {printable(flag)}" for flag in examined.flags),
            "If you accept what is flagged, approve it with --acknowledge.",
        ]
        raise PrivacyError("\n".join(lines))
    approvals = Approvals(kit.folder)
    # With one salt for a data set, a renewal or a second study does not look like new data.
    earlier = [
        a for a in approvals.all() if isinstance(a, StudyApproval) and a.data == data_name(study)
    ]
    salt = earlier[0].salt if earlier else secrets.token_hex(32)
    approval = StudyApproval(
        fingerprint=study.digest,
        approved=now(),
        expires=expires,
        title=study.title or "",
        data=data_name(study),
        sites=study.sites,
        salt=salt,
        commitment=StudyApproval.commit_to(salt, data),
        document=dict(study.file.document),
        overrides_history=overrides_history,
    )
    approvals.add(approval)
    return examined.flags
