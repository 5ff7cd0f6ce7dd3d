"""Whether a site could take part in a study or a job at all, under its roster and its policy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.core.errors import PrivacyError
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy, check_data_name
from fedcomp.jobs.file import Job
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import matching_names

# What an analyst asks the sites to run.
Proposal: TypeAlias = StudyPlan | Job


def plan_at_site(document: Mapping[str, Any], policy: SitePolicy) -> StudyPlan:
    """Raises unless the document settles everything that a site is asked to run."""
    study = plan_study(dict(document), policy.methods)
    if not (study.sites and study.data):
        raise PrivacyError("A site takes a study only if [study] names its `sites` and `data`.")
    if not study.analyses:
        raise PrivacyError("The study has no [analyses.NAME] table, so nothing to run.")
    return study


def data_name(asked: Proposal) -> str:
    return check_data_name(asked.data or "")


def kind_of(asked: Proposal) -> str:
    return "job" if isinstance(asked, Job) else "study"


def tables_of(asked: Proposal) -> list[str]:
    """The data sets that it reads besides its own."""
    return [] if isinstance(asked, Job) else [*asked.schema.tables]


def columns_at(study: StudyPlan, site: str) -> dict[str, str]:
    """Maps each of the main table's columns that is read at the site to its name in the file."""
    schema = study.schema.at(site)
    present = [
        name for name in schema.behind(_present(study.columns, schema)) if not schema.link(name)
    ]
    return {name: schema.rule(name).source or name for name in _present(present, schema)}


def other_columns_at(study: StudyPlan, site: str) -> list[str]:
    """Those of the site's other tables, as a policy lists them: labs.result."""
    schema = study.schema.at(site)
    return [
        f"{table}.{schema.tables[table].rule(name).source or name}"
        for table, names in schema.read_in_tables(_present(study.columns, schema)).items()
        for name in names
    ]


def _present(names: Iterable[str], schema: Schema) -> list[str]:
    return [name for name in names if not matching_names(name, schema.absent)]


def objections(asked: Proposal, kit: Kit, policy: SitePolicy) -> list[str]:
    """Each reason why this site would decline it, whoever approved it."""
    found, kind = [], kind_of(asked)
    if kit.name not in asked.sites:
        found.append(f"This site, {kit.name}, is not one of the {kind}'s.")
    if strangers := [site for site in asked.sites if site not in kit.roster.sites]:
        found.append(f"The {kind} names {strangers[0]!r}, who is no site on the roster.")
    if policy.cohort is not None and set(policy.cohort) != set(asked.sites):
        cohort = ", ".join(policy.cohort)
        found.append(f"The policy's cohort is {cohort}, and the {kind}'s differs.")
    for name in (data_name(asked), *tables_of(asked)):
        if not policy.allows_data(name):
            found.append(f"The {kind} reads {name!r}, which is not in the policy's `data`.")
    if isinstance(asked, Job):
        read, limits = [*asked.inputs], {"min_clients": len(asked.sites)}
    else:
        read = [*columns_at(asked, kit.name).values(), *other_columns_at(asked, kit.name)]
        limits = {key: getattr(asked.limits, key) for key in ("min_clients", "min_cell")}
    found += [
        f"The {kind} reads the column {name!r}, which is not in the policy's `columns`."
        for name in dict.fromkeys(read)
        if policy.columns is not None and not matching_names(name, policy.columns)
    ]
    for key, stated in limits.items():
        if stated < (least := getattr(policy, key)):
            found.append(f"The {kind}'s {key} is {stated}, and this site's is {least}.")
    return found


def check_acceptable(asked: Proposal, kit: Kit, policy: SitePolicy) -> None:
    if found := objections(asked, kit, policy):
        raise PrivacyError(" ".join(found))
