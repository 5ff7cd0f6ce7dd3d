"""Whether a site could take part in a study at all, under its roster and its policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.core.errors import PrivacyError
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy, check_data_name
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
    """Maps each column that is read at the site to its name in that site's file."""
    schema = study.schema.at(site)
    present = [name for name in study.columns if not matching_names(name, schema.absent)]
    return {name: schema.rule(name).source or name for name in present}


def objections(study: StudyPlan, kit: Kit, policy: SitePolicy) -> list[str]:
    """Each reason why this site would decline the study, whoever approved it."""
    found = []
    if kit.name not in study.sites:
        found.append(f"This site, {kit.name}, is not one of the study's.")
    if strangers := [site for site in study.sites if site not in kit.roster.sites]:
        found.append(f"The study names {strangers[0]!r}, who is no site on the roster.")
    if policy.cohort is not None and set(policy.cohort) != set(study.sites):
        found.append(f"The policy's cohort is {', '.join(policy.cohort)}, and the study's differs.")
    if not policy.allows_data(data_name(study)):
        found.append(f"The study reads {study.data!r}, which is not in the policy's `data`.")
    if policy.columns is not None:
        found += [
            f"The study reads the column {name!r}, which is not in the policy's `columns`."
            for name in dict.fromkeys(columns_at(study, kit.name).values())
            if not matching_names(name, policy.columns)
        ]
    for key in ("min_clients", "min_cell"):
        if (stated := getattr(study.limits, key)) < (least := getattr(policy, key)):
            found.append(f"The study's {key} is {stated}, and this site's is {least}.")
    return found


def check_acceptable(study: StudyPlan, kit: Kit, policy: SitePolicy) -> None:
    if found := objections(study, kit, policy):
        raise PrivacyError(" ".join(found))
