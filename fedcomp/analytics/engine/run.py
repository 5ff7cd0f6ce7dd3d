"""A study's run, one sum at a time: at one site of a deployment, or over files that are here."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.analytics import encoding
from fedcomp.analytics.engine import summing
from fedcomp.analytics.engine.driver import Asked, Contributor, Layout, answers_to, digest_of_batch
from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.engine.program import Program
from fedcomp.analytics.engine.results import StudyOutcome
from fedcomp.analytics.queries.rows import SiteTable
from fedcomp.analytics.rules.sets import History
from fedcomp.core.errors import FedcompError
from fedcomp.core.sources import Notice
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array
from fedcomp.tables.source import TableSource

FIGURES_VERSION = 1


@attrs.frozen(eq=False, repr=False)
class Share:
    """One site's part of a sum. `digest` is of the queries, and `finished` names analyses."""

    words: Array
    digest: bytes
    finished: tuple[str, ...]


@attrs.frozen(eq=False)
class Ran:
    """`signed` has the sites' signatures on the `figures`, if they are real sites."""

    figures: bytes
    calls: int
    uploads: int
    upload_bytes: int
    uploads_in_the_clear: int
    signed: dict[str, Any] | None = None


def secret_of_draws(salt: bytes, source: TableSource) -> bytes:
    """The study is no part of it, so that a new study or an amendment brings no fresh draws."""
    return digest_of(("draws", salt, source.fingerprint()))


def table_of(plan: StudyPlan, source: TableSource, min_rows: int, secret: bytes = b"") -> SiteTable:
    found = plan.header.found or {}
    unlisted = frozenset(name for name in found if not plan.file.schema.rule(name).levels)
    reader = source.reader(plan.schema)
    return SiteTable(
        reader, source.site, plan.criteria, min_rows=min_rows, unlisted=unlisted, secret=secret
    )


def _figures(outcome: StudyOutcome, only: Sequence[str] | None) -> bytes:
    if only is not None:
        analyses = {name: outcome.analyses[name] for name in only}
        outcome = attrs.evolve(outcome, analyses=analyses)
    content = {"version": FIGURES_VERSION, **encoding.to_json(outcome, for_signing=True)}
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class _Run:
    """Every analysis runs, even if `only` some are published, so that the rules do the same."""

    def __init__(
        self,
        plan: StudyPlan,
        tables: Sequence[SiteTable],
        only: Sequence[str] | None,
        history: History | None,
    ) -> None:
        self.program, self._only = Program(plan, history), only
        self.contributors = [Contributor(each, plan.sites.index(each.site)) for each in tables]
        self.batch: list[Asked] = []
        self._steps, self._layout = self.program.steps(), Layout()

    def advance(self, total: Array | None) -> list[Array] | bytes:
        """Takes the last batch's total. Gives the sites' shares of the next, or the figures."""
        answers: Any = None if total is None else answers_to(self.batch, self._layout, total)
        try:
            self.batch = self._steps.send(answers)
        except StopIteration as end:
            return _figures(end.value, self._only)
        shares, layouts = zip(*(each.share(self.batch) for each in self.contributors), strict=True)
        self._layout = layouts[0]
        if any(layout != self._layout for layout in layouts):
            raise fc.InvalidValueError("A query gives arrays whose shapes depend on the rows.")
        return list(shares)


class SiteRun:
    """It keeps every total in memory, and gives out nothing but shares and the final figures."""

    def __init__(
        self,
        plan: StudyPlan,
        source: TableSource,
        *,
        min_rows: int,
        only: Sequence[str] | None = None,
        history: History | None = None,
        secret: bytes = b"",
    ) -> None:
        self._source = source
        self._run = _Run(plan, [table_of(plan, source, min_rows, secret)], only, history)

    def step(self, total: Array | None) -> Share | bytes:
        found = self._run.advance(total)
        if isinstance(found, bytes):
            return found
        digest = digest_of((len(found[0]), digest_of_batch(self._run.batch)))
        return Share(found[0], digest, tuple(self._run.program.finished))

    def take_warnings(self) -> list[Notice]:
        """They have this site's own figures or faults, so they are for its own log."""
        [own] = self._run.contributors
        notices = [*self._source.take_warnings(), *own.table.doubts]
        for task, error in own.failures.items():
            cause = error.message if isinstance(error, FedcompError) else type(error).__name__
            notices.append(Notice(f"{task or 'The study'} failed here: {cause}", is_warning=True))
        own.table.doubts.clear()
        own.failures.clear()
        return notices


@attrs.frozen(eq=False)
class RanLocally:
    """Whoever has the files may also know each site's `doubts`, and each analysis's own error."""

    ran: Ran
    doubts: dict[str, list[Notice]]
    errors: dict[str, Exception]


def run_locally(
    plan: StudyPlan,
    sources: Mapping[str, TableSource],
    *,
    min_rows: int = 1,
    only: Sequence[str] | None = None,
    sums: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> RanLocally:
    """Plays every party in this process. Each share is encrypted, as in a deployment."""
    run = _Run(plan, [table_of(plan, sources[site], min_rows) for site in plan.sites], only, None)
    calls = 0

    def advance(total: Array | None) -> list[Array] | bytes:
        nonlocal calls
        if not isinstance(shares := run.advance(total), bytes):
            calls += 1
            finished = f"{len(run.program.finished)} of {len(plan.analyses)}"
            progress(f"sum {calls}; {finished} analyses done")
        return shares

    with fc.record() as transcript:
        try:
            figures = summing.add_up_locally(advance, plan.limits.min_clients, sums)
        except FedcompError as error:
            failed = (each.failures[""] for each in run.contributors if "" in each.failures)
            raise next(failed, error) from None
    uploads = [message for message in transcript if message.is_upload]
    in_the_clear = sum(not message.encrypted for message in uploads)
    errors = dict(run.program.errors)
    for contributor in reversed(run.contributors):
        errors |= {task: error for task, error in contributor.failures.items() if task in errors}
    return RanLocally(
        Ran(figures, calls, len(uploads), sum(each.nbytes for each in uploads), in_the_clear),
        {
            site: [*sources[site].take_warnings(), *contributor.table.doubts]
            for site, contributor in zip(plan.sites, run.contributors, strict=True)
        },
        errors,
    )
