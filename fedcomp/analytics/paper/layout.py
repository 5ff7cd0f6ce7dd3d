"""A result's documents. The paper has no doubts and no advice, and the analyst sees everything."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Iterator, Sequence

import attrs

import fedcomp
from fedcomp.analytics.engine.publishing import restore
from fedcomp.analytics.engine.results import Outcome, StudyOutcome, Withheld
from fedcomp.analytics.methods.registry import method_class
from fedcomp.analytics.notices import METHOD, RULE, Notice
from fedcomp.analytics.paper import provenance
from fedcomp.analytics.paper.flow import Flow, size
from fedcomp.analytics.paper.provenance import Content
from fedcomp.analytics.paper.wording import Wording, formatting
from fedcomp.analytics.report import HIDDEN, Context, Document, Facts, Figure, Item, Section, Table
from fedcomp.analytics.report.document import Block
from fedcomp.analytics.report.numbers import listed
from fedcomp.core.formatting import counted

REHEARSAL = "REHEARSAL: MADE-UP DATA"
_TITLES = {"stats": "Pooled statistics", "regress": "Pooled regression"}


class Layout:
    """`new_wording` replaces that of the study file that was run."""

    def __init__(
        self, content: Content, outside: Sequence[str], new_wording: Wording | None = None
    ) -> None:
        self._content, self._outside = content, outside
        self.outcome = restore(content, outside)
        self._study = content.get("record", {}).get("study", {})
        self._as_run = Wording.of(self._study)
        self._wording = self._as_run.updated(new_wording or Wording())
        self._context = Context(
            min_cell=content["rules"]["min_cell"],
            labels=self._wording.labels,
            derive=self._study.get("derive", {}),
        )
        self._analyses: dict[str, Outcome | Withheld] = (
            self.outcome.analyses
            if isinstance(self.outcome, StudyOutcome)
            else {self.outcome.analysis: self.outcome}
        )
        self._headings = self._wording.headings(self._analyses)
        self._published = {n: e for n, e in self._analyses.items() if isinstance(e, Outcome)}

    @functools.cached_property
    def documents(self) -> dict[str, Document]:
        """Each analysis's own, by its name. One that was withheld has none."""
        return {
            name: method_class(each.analysis, self._outside).document(each.body, self._around(name))
            for name, each in self._published.items()
        }

    def for_analyst(self, warnings: bool = True) -> Document:
        blocks: list[Block]
        if isinstance(self.outcome, Outcome):
            blocks = [
                provenance.headline(self.outcome),
                *self.documents[self.outcome.analysis].blocks,
            ]
        else:
            sites = provenance.sites_named(self.outcome.sites)
            blocks = [
                f"{self._wording.title or 'A study'}: {sites}.",
                self._flow(self.outcome).table(),
            ]
            blocks += self._sections(self._flow(self.outcome), cautions=False)
        if warnings and self._content["warnings"]:
            texts = [f"Warning: {text}" for text in self._content["warnings"]]
            blocks.append(Section("", texts, is_caution=True))
        blocks.append(Section("", [*provenance.exposure(self._content)]))
        return self._finished(Document(blocks))

    def page(self) -> Document:
        """A study's page is its paper and more. One command's page is for the analyst."""
        seen = provenance.who_saw_what(self._content)
        if isinstance(self.outcome, StudyOutcome):
            more = [seen, provenance.specification(self._study)]
            return attrs.evolve(self.paper, blocks=[*self.paper.blocks, *more])
        kind, shown = self.outcome.analysis, self.for_analyst()
        record = Section("Record", [Facts([("Software", f"fedcomp {fedcomp.__version__}")])])
        title = self.outcome.title or _TITLES.get(kind, f"Pooled analysis: {kind}")
        return attrs.evolve(
            shown, title=title, blocks=[*shown.blocks[:-1], seen, record]
        ).numbered()

    @functools.cached_property
    def paper(self) -> Document:
        study = self.outcome
        assert isinstance(study, StudyOutcome)
        flow = self._flow(study)
        blocks: list[Block] = [
            f"A federated analysis of {provenance.sites_named(study.sites)}.",
            Section("Methods", [*self._methods(study)]),
            Section("Participants", [*self._cautions(study.notices), flow.chart()]),
            *self._sections(flow, cautions=True),
            # It comes last, since readers expect Table 1 to describe the patients.
            Section("Supplement", [flow.table()]),
            Section("Record", [*self._record()]),
        ]
        date = datetime.datetime.fromisoformat(self._content["record"]["date"])
        title = self._wording.title or study.title or "Pooled study"
        return self._finished(Document(blocks, title, date=date)).numbered()

    def _around(self, name: str) -> Context:
        outcome = self._published[name]
        table = self._wording.options.get(name, self._content.get("options", {}))
        return attrs.evolve(
            self._context,
            rows=outcome.sample.rows,
            patients=outcome.sample.patients,
            options=formatting(method_class(outcome.analysis, self._outside), table),
        )

    def _flow(self, study: StudyOutcome) -> Flow:
        by_title = {self._headings[name]: each for name, each in self._published.items()}
        return Flow(study.flow, by_title, self._context)

    def _finished(self, document: Document) -> Document:
        note = (
            f"{HIDDEN} Suppressed: it rests on fewer than {self._context.min_cell} patients or on "
            "too few sites, or would give away a figure that does."
        )

        def noted(block: Table | Figure) -> Table | Figure:
            if not isinstance(block, Table):
                return block
            cells = [*block.header[1:], *(cell for row in block.rows for cell in row.cells)]
            is_hidden = any(HIDDEN in cell for cell in cells)
            return attrs.evolve(block, notes=[*block.notes, note]) if is_hidden else block

        return document.rewritten(noted).marked(REHEARSAL if self._content.get("rehearsal") else "")

    def _sections(self, flow: Flow, cautions: bool) -> Iterator[Section]:
        for name, outcome in self._analyses.items():
            if isinstance(outcome, Withheld):
                yield Section(self._headings[name], [f"Withheld: {outcome.withheld}"])
                continue
            summary = f"{size(outcome.sample)} at {counted(len(outcome.sites), 'site')}"
            if outcome.where and outcome.analysis != "count":
                summary += f", with {self._context.label(outcome.where)}"
            if lost := flow.losses(outcome):
                summary += f". Left out: {lost}"
            notes = self._cautions(outcome.notices) if cautions else []
            yield Section(
                self._headings[name], [f"{summary}.", *notes, *self.documents[name].blocks]
            )

    def _worded(self, notices: Sequence[Notice], kind: str) -> list[str]:
        """A column's label stands for its name, unless that is also a word of the text."""
        texts = []
        for notice in notices:
            text, column = notice.text, notice.column or ""
            parts = re.split(rf"(?<![\w.]){re.escape(column)}(?!\.?\w)", text)
            if column and len(parts) == 2:
                text = self._context.label(column).join(parts)
            if notice.kind == kind and text not in texts:
                texts.append(text)
        return texts

    def _cautions(self, notices: Sequence[Notice]) -> list[Section]:
        texts = self._worded(notices, METHOD)
        return [Section("", texts, is_caution=True)] if texts else []

    def _methods(self, study: StudyOutcome) -> Iterator[Block]:
        sentences = [
            f"We analysed the data of {counted(len(study.sites), 'site')} with fedcomp "
            f"{self._content['record']['version']}, which adds up sums that each site computes."
        ]
        criteria = self._study.get("include", [])
        if names := [
            *map(self._context.label, [criteria] if isinstance(criteria, str) else criteria)
        ]:
            sentences.append(f"The criteria for inclusion were: {'; '.join(names)}.")
        for name, outcome in self._published.items():
            method = method_class(outcome.analysis, self._outside)
            text = method.methods_sentence(outcome.body, self._around(name))
            if text and outcome.where and outcome.analysis != "count":
                text += f" This was among those with {self._context.label(outcome.where)}."
            sentences.append(text)
        if (least := self._context.min_cell) > 1:
            sentences.append(f"Figures that rest on fewer than {least} patients are suppressed.")
        yield " ".join(filter(None, sentences))
        concerned: dict[str, list[str]] = {}
        for name, each in self._analyses.items():
            if isinstance(each, Withheld):
                texts = [f"Withheld. {each.withheld}"]
            else:
                texts = self._worded(each.notices, RULE)
            for text in texts:
                concerned.setdefault(text, []).append(self._headings[name])
        changes = [*map(Item, self._worded(study.notices, RULE))]
        changes += [Item(f"{'; '.join(titles)}: {text}") for text, titles in concerned.items()]
        if changes:
            yield Section("What the rules on disclosure changed, and what was withheld", changes)

    def _record(self) -> Iterator[Block]:
        record = self._content["record"]
        yield Facts(
            [
                ("Date", record["date"].replace("T", " ").replace("+00:00", " UTC")),
                ("Software", f"fedcomp {record['version']}"),
                ("Sites", listed(record["sites"])),
                ("Study digest (SHA-256)", record["digest"]),
            ]
        )
        # No site approves or signs a label, so a reader must be able to see what each stands for.
        names = []
        for words, as_run, now in (
            ("Column", self._as_run.labels, self._wording.labels),
            ("Analysis", self._as_run.headings(self._analyses), self._headings),
        ):
            for name, label in now.items():
                before = as_run.get(name, name)
                names.append(
                    (
                        f"{words} {name}",
                        label + ("" if label == before else f" (in the run: {before})"),
                    )
                )
        yield Section("The names in the results, and their labels", [Facts(names)])
