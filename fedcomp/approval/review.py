"""What a site's officer needs to know about a study, before approving it."""

from __future__ import annotations

import attrs

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.uses import main_set
from fedcomp.analytics.queries.rows import SiteTable
from fedcomp.analytics.rehearsal.running import findings
from fedcomp.analytics.report import Document, Facts, Item, Section
from fedcomp.approval import approving, changes, contents
from fedcomp.approval.admission import approved_studies
from fedcomp.approval.aiming import FEWEST_PATIENTS
from fedcomp.approval.checks import Proposal, data_name, kind_of, objections
from fedcomp.core.formatting import counted
from fedcomp.core.sources import DataSource
from fedcomp.core.values import Array
from fedcomp.deployment.trust.certificates import now
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.expressions.nodes import to_text


@attrs.frozen
class Review:
    document: Document
    can_approve: bool


def review(study: StudyPlan, kit: Kit, policy: SitePolicy, source: DataSource) -> Review:
    examined = approving.examine(study, kit.name, policy, source)
    obstacles = [*objections(study, kit, policy), *approving.mistakes_in(study), *examined.problems]
    obstacles += approving.other_cohorts(study, kit)
    approved = approved_studies(kit, policy, data_name(study))
    sections = [
        *changes.what_differs(study, approved, source),
        _flags(examined),
        verdict(study, obstacles),
        *_rehearsed(study),
        summary(study, kit, policy),
        contents.what_the_analyst_gets(study),
        _whom(study, examined.table),
        contents.what_it_reads(study, kit.name),
        contents.what_the_sites_see(study),
    ]
    return Review(Document(sections, f"Review of a study, for {kit.name}"), not obstacles)


def flagged(flags: list[str]) -> Section:
    text = (
        "Ask the analyst why each is needed, and do not pass on this site's numbers. To accept "
        "them, approve with --acknowledge."
    )
    return Section(counted(len(flags), "flag"), [*map(Item, flags), text], is_caution=True)


def _flags(examined: approving.Examined) -> Section:
    if examined.flags:
        return flagged(examined.flags)
    text = "Nothing in it picks out a few of this site's patients, and no limit is lowered."
    if (table := examined.table) is None:
        text = "Its conditions were not tried on this site's patients, as the data does not fit."
    elif (patients := table.size(table.flow[-1])[1]) < FEWEST_PATIENTS:
        text = (
            f"With {counted(patients, 'patient')} here, any condition fits only a few, so it may "
            "aim at one and draw no flag. Read its conditions yourself."
        )
    return Section("No flags", [text])


def _rehearsed(study: StudyPlan) -> list[Section]:
    if not (found := findings(study)):
        return []
    text = (
        "The study was tried on made-up patients, as `fedcomp rehearse` does. This need not stop "
        "you, but to mend it the analyst may need your approval again."
    )
    return [Section("It may have mistakes", [*map(Item, found), text], is_caution=True)]


def summary(asked: Proposal, kit: Kit, policy: SitePolicy) -> Section:
    facts = [
        ("The analyst's title", repr(asked.title or "")),
        ("Sites, all of which it needs", ", ".join(asked.sites)),
        ("Key holders, one of whom you must trust", ", ".join(kit.roster.keyholders)),
        ("Fingerprint", asked.digest),
        ("Reviewed on", f"{now():%Y-%m-%d}"),
    ]
    text = (
        "Names, titles and labels are the analyst's own words. The rest is worked out from what "
        f"the {kind_of(asked)} would really do."
    )
    if isinstance(asked, StudyPlan) and not policy.needs_approval:
        text += " This site does not require approval, so the analyst is not held to this study."
    return Section(f"The {kind_of(asked)}", [Facts(facts), text])


def verdict(asked: Proposal, obstacles: list[str]) -> Section:
    if not obstacles:
        text = (
            f"The {kind_of(asked)} fits this site's policy and its file. Whether to approve is "
            "your choice."
        )
        return Section("This site could approve it", [text])
    return Section("This site cannot approve it as it is", [*map(Item, obstacles)], is_caution=True)


def _whom(study: StudyPlan, table: SiteTable | None) -> Section:
    criteria = [*map(to_text, study.file.include.values())]
    chosen = "the rows that meet all of these conditions" if criteria else "every row"
    text = f"It includes {chosen}. An analysis also leaves out rows that lack what it needs."
    items = [*map(Item, criteria)]
    if table is None:
        return Section("Whom it includes", [text, *items])

    def size(marked: Array) -> str:
        rows, patients = table.size(marked)
        of = f" of {counted(patients, 'patient')}" if study.schema.id else ""
        return counted(rows, "row") + of

    places = ["in the file", *(f"after {criterion}" for criterion in criteria)]
    lines = [f"{place}: {size(marked)}" for place, marked in zip(places, table.flow, strict=True)]
    for name, planned in study.analyses.items():
        used = table.marks(main_set(planned))
        complete = table.marks(attrs.evolve(main_set(planned), in_full=True))
        held_back = f", under this site's min_rows of {table.min_rows}, so none is used"
        lines.append(
            f"for {name!r}: {size(complete)}{held_back if (complete > used).any() else ''}"
        )
    own = Item("This site's own numbers, which are not for the analyst", lines)
    return Section("Whom it includes", [text, *items, own])
