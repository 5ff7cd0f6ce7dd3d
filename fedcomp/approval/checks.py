"""Whether a site could take part in a study at all, under its roster and its policy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.core.errors import PrivacyError
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy, check_data_name
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import matching_names


def plan_at_site(document: Mapping[str, Any], policy: SitePolicy) -> StudyPlan:
    """Raises unless the document settles everything that a site is asked to run."""
    study = plan_study(dict(document), policy.methods)
    if not (study.sites and study.data):
        raise PrivacyError("A site takes a study only if [study] names its `sites` and `data`.")
    if not study.analyses:
        raise PrivacyError("The study has no [analyses.NAME] table, so nothing to run.")
    return study


def data_name(study: StudyPlan) -> str:
    return check_data_name(study.data or "")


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


def objections(study: StudyPlan, kit: Kit, policy: SitePolicy) -> list[str]:
    """Each reason why this site would decline the study, whoever approved it."""
    found = []
    if kit.name not in study.sites:
        found.append(f"This site, {kit.name}, is not one of the study's.")
    if strangers := [site for site in study.sites if site not in kit.roster.sites]:
        found.append(f"The study names {strangers[0]!r}, who is no site on the roster.")
    if policy.cohort is not None and set(policy.cohort) != set(study.sites):
        found.append(f"The policy's cohort is {', '.join(policy.cohort)}, and the study's differs.")
    for name in (data_name(study), *study.schema.tables):
        if not policy.allows_data(name):
            found.append(f"The study reads {name!r}, which is not in the policy's `data`.")
    if policy.columns is not None:
        read = [*columns_at(study, kit.name).values(), *other_columns_at(study, kit.name)]
        found += [
            f"The study reads the column {name!r}, which is not in the policy's `columns`."
            for name in dict.fromkeys(read)
            if not matching_names(name, policy.columns)
        ]
    for key in ("min_clients", "min_cell"):
        if (stated := getattr(study.limits, key)) < (least := getattr(policy, key)):
            found.append(f"The study's {key} is {stated}, and this site's is {least}.")
    return found


def check_acceptable(study: StudyPlan, kit: Kit, policy: SitePolicy) -> None:
    if found := objections(study, kit, policy):
        raise PrivacyError(" ".join(found))
