"""One visit to a study's sites: complete its file, have them run it, and read what they publish."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

import fedcomp as fc
from fedcomp.analytics.engine import local, planning, publishing
from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.results import Outcome, StudyOutcome
from fedcomp.analytics.engine.run import Ran, RanLocally, run_locally
from fedcomp.analytics.methods import registry
from fedcomp.analytics.notices import DOUBT, RULE, Notice, WithheldError
from fedcomp.analytics.rules.limits import MIN_CLIENTS
from fedcomp.analytics.study.attachments import attach
from fedcomp.analytics.study.drafting import DraftedColumns
from fedcomp.analytics.study.file import StudyFile, load_study_file
from fedcomp.core.errors import NamesNotSharedError
from fedcomp.tables.source import TableSource
from fedcomp.tables.view import View

if TYPE_CHECKING:
    from fedcomp.analytics.engine.remote import RemoteSites

_ERRORS: dict[str | None, type[fc.FedcompError]] = {RULE: WithheldError, "sites": fc.CohortError}


@attrs.frozen(eq=False)
class Settings:
    """How to reach the sites: by their `sources`, if those are here, or else by a server's `kit`.

    `limits` replace those of the study file.
    """

    data: str
    limits: Mapping[str, int]
    sums: str | None
    progress: Callable[[str], None]
    sources: Mapping[str, TableSource] = attrs.field(factory=dict)
    min_rows: int | None = None
    kit: str | os.PathLike[str] | None = None


@attrs.frozen(eq=False)
class Published:
    """`locally` is None for real sites."""

    plan: StudyPlan
    outcome: StudyOutcome
    ran: Ran
    locally: RanLocally | None

    def single(self) -> Outcome:
        """The outcome of a study of one analysis. Raises if it has none."""
        [(name, own)] = self.outcome.analyses.items()
        if isinstance(own, Outcome):
            about_data = [each for each in self.outcome.notices if each.kind == DOUBT]
            return attrs.evolve(own, notices=[*dict.fromkeys([*about_data, *own.notices])])
        if self.locally:
            raise self.locally.errors[name]
        raise _ERRORS.get(own.cause, fc.InvalidValueError)(own.withheld)


class Session:
    """`notices` are what the analyst's own side has found."""

    def __init__(self, settings: Settings, remote: RemoteSites | None) -> None:
        self.settings, self.remote = settings, remote
        self.notices: list[Notice] = []
        self.left_out: list[str] = []
        self.names_were_shared = False

    def describe(self, view: View) -> Mapping[str, str]:
        """Is empty if no site shares its names."""
        self.settings.progress("reading the names of columns and categories")
        text = view.to_json()
        if self.remote is None:
            answers = {site: own.describe(text) for site, own in self.settings.sources.items()}
        else:
            try:
                with fc.collect_dropouts():
                    answers = self.remote.describe(fc.SiteData(self.settings.data, view=text))
            except NamesNotSharedError:
                return {}
        self.names_were_shared = True
        return answers

    def _sites(self, listed: Sequence[str] | None, least: int) -> Sequence[str]:
        if listed or self.remote is None:
            return listed or sorted(self.settings.sources)
        sites, reasons = self.remote.choose_sites(self.settings.data, least)
        self.left_out = sorted(reasons)
        if reasons:
            text = f"The result leaves out {', '.join(self.left_out)}."
            self.notices.append(Notice(DOUBT, text, " ".join(reasons.values())))
        return sites

    def plan(
        self, file: StudyFile, analyses: Mapping[str, Any], methods: Sequence[str] = ()
    ) -> StudyPlan:
        """A file with no [study] table first gets one, with what the sites say of its columns."""
        header = {
            **file.document.get("study", {}),
            "data": self.settings.data,
            **self.settings.limits,
        }
        header["sites"] = [
            *self._sites(header.get("sites"), header.get("min_clients", MIN_CLIENTS))
        ]
        if listed := [*dict.fromkeys([*header.get("methods", ()), *methods])]:
            header["methods"] = listed
        everyone = [*header["sites"], *self.left_out]
        if unknown := [site for site in file.schema.sites if site not in everyone]:
            raise fc.InvalidValueError(
                f"The schema has overrides for {unknown[0]!r}, which is not a site. "
                f"The sites are: {', '.join(everyone)}."
            )
        document = attach({**file.document, "study": header, "analyses": {**analyses}}, file.folder)
        if file.header is None:
            columns = DraftedColumns(load_study_file(document), self.describe)
            for name, table in analyses.items():
                with planning.in_analysis(name):
                    planning.declare(
                        name, registry.from_table(table, listed, f"analyses.{name}"), columns
                    )
            planning.bind_criteria(columns)
            document = columns.document()
            self.notices += columns.notices
        return planning.plan_study(document, listed)

    def run(self, plan: StudyPlan, only: Sequence[str] | None = None) -> Published:
        settings, locally = self.settings, None
        if self.remote is None:
            options: dict[str, Any] = {"sums": settings.sums, "progress": settings.progress}
            locally = run_locally(
                plan, settings.sources, min_rows=settings.min_rows or 1, only=only, **options
            )
            ran = locally.ran
        else:
            ran = self.remote.run(plan, only, settings.sums)
        outcome = publishing.outcome_of(ran.figures, plan.header.methods)
        if locally:
            outcome = local.with_own_knowledge(outcome, locally)
        return Published(plan, publishing.with_notices(outcome, self.notices), ran, locally)

    def context(self, compiler: Any) -> Any:
        """For ordinary federated calls, in which `SiteData(settings.data)` is each site's table."""
        if self.remote:
            return self.remote.context_for(compiler)
        sites = {site: {self.settings.data: own} for site, own in self.settings.sources.items()}
        return fc.local_context(compiler, sites=sites)


@contextlib.contextmanager
def visiting(settings: Settings) -> Iterator[Session]:
    if settings.kit is None:
        yield Session(settings, None)
        return
    from fedcomp.analytics.engine.remote import connected

    with connected(settings.kit, settings.progress) as remote:
        yield Session(settings, remote)
