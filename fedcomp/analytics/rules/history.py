"""Holds a study's sets of patients against those that earlier studies summed.

Each site compares its own patients, and only the numbers by which they differ are added up.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedcomp.analytics.queries.rows import INCLUDED, Patients, Rows, SiteTable
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.history_files import DIGITS, Entry, HistoryFiles, Recorded
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.rules.sets import Conflicts, Use
from fedcomp.analytics.rules.traces import (
    ANY_ROW,
    Change,
    FileColumn,
    Trace,
    Tracer,
    change_between,
    file_column,
)
from fedcomp.core.errors import ExecutionError
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array
from fedcomp.expressions.sources import columns_in
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import name_key

_OVERRIDE = "Every site's officer can accept this, with `fedcomp approve --override-history`."


@attrs.frozen(eq=False)
class FromHistory(Query[Array]):
    """Adds up `words` that each site has worked out from its own history."""

    reveals = "which studies each site has run, and by how many patients they differ from this one"

    words: Array = attrs.field(eq=False, repr=False)

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [self.words]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen
class Claim:
    """A column over some patients, or over all the file's rows if `among` is None."""

    column: str
    among: Patients | None
    is_summed: bool


_ALL_ROWS = Claim(ANY_ROW, None, is_summed=True)


def _claims_of(use: Use) -> list[Claim]:
    return [Claim(column, use.among, not use.only_groups) for column in sorted(use.columns)]


def _tagged(claims: Iterable[Claim], study: str, data: str) -> dict[Claim, str]:
    """Each claim's entry, which has the same tag at every site."""
    tags, earlier = {}, collections.Counter[str]()
    for claim in dict.fromkeys(claims):
        rest = digest_of((study, data, earlier[claim.column])).hex()
        tags[claim] = study[:DIGITS] + rest[:DIGITS]
        earlier[claim.column] += 1
    return tags


class Compared(NamedTuple):
    """A claim against an entry, summed over the `sites` that have its column in that entry.

    Each of them adds to `expected` the number of sites that it knows to have recorded the entry.
    """

    sites: int
    expected: int
    with_same_cohort: int
    summed: int
    members: int
    values: int
    unsure: int

    @property
    def is_equal(self) -> bool:
        return not (self.members or self.values)

    @property
    def is_partly_lost(self) -> bool:
        return self.sites**2 < self.expected


class SiteHistory:
    """One run's use of the history. `data` is the digest of the data set that `table` reads.

    `study` is a fingerprint, and `all_data` changes when any site's data does.
    """

    def __init__(
        self,
        files: HistoryFiles,
        table: SiteTable,
        *,
        data: bytes,
        sites: Sequence[str],
        study: str,
        all_data: str,
        overrides: bool = False,
    ) -> None:
        self._files, self._table, self._data, self._sites = files, table, data, tuple(sites)
        self._study, self._all_data, self._overrides = study, all_data, overrides
        self._seen = dict(files.entries)
        self._earlier: list[str] = []
        self._recorded: list[str] = []

    @functools.cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._table.reader, self._data, self._files.salt)

    def survey(self) -> Steps[None]:
        """Finds the tags of all the sites' entries. Where they agree, that takes one sum."""
        own, place = sorted(self._seen), self._sites.index(self._table.site)
        words = np.zeros((len(self._sites), 3), np.int64)
        words[place] = self._overrides, len(own), int(digest_of(tuple(own)).hex()[:DIGITS], 16)
        overrides, counts, digests = (yield from ask(FromHistory(INCLUDED, words))).T
        self._overrides, self._earlier = bool(overrides.all()), own
        if len(set(digests.tolist())) > 1 and not self._overrides:
            words = np.zeros((int(counts.sum()), 2), np.int64)
            for row, tag in enumerate(own, int(counts[:place].sum())):
                words[row] = int(tag[:DIGITS], 16), int(tag[DIGITS:], 16)
            halves = (yield from ask(FromHistory(INCLUDED, words))).tolist()
            self._earlier = sorted({f"{a:0{DIGITS}x}{b:0{DIGITS}x}" for a, b in halves})

    def check(self, uses: Sequence[Use], limits: Limits) -> Steps[Conflicts]:
        tags = self._tags_of(uses)
        traces = {claim: self._trace(claim) for claim in tags}
        found: dict[Claim, dict[str, Compared]] = {}
        if self._earlier and not (self._overrides or limits.are_off):
            words = np.stack([self._compare(traces, tag) for tag in self._earlier], axis=1)
            totals = yield from ask(FromHistory(INCLUDED, words))
            for claim, rows in zip(tags, totals.tolist(), strict=True):
                by_tag = zip(self._earlier, rows, strict=True)
                found[claim] = {tag: Compared(*row) for tag, row in by_tag if row[0]}
        unsettled = {c: own for c, own in found.items() if not self._is_known(c, tags[c], own)}
        reasons = {c: why for c, own in unsettled.items() if (why := _conflict(c, own, limits))}
        withheld: dict[str, str] = {}
        # Which of the analyses were withheld would show the subgroups of a patient who was added.
        if any(own for claim, own in found.items() if claim != _ALL_ROWS) and (
            reason := _few_rows_changed(unsettled.get(_ALL_ROWS, {}), limits)
        ):
            withheld = {use.analysis: reason for use in uses}
        for use in uses:
            for claim in filter(reasons.__contains__, _claims_of(use)):
                withheld.setdefault(use.analysis, reasons[claim])
        passed = [c for use in uses if use.analysis not in withheld for c in _claims_of(use)]
        if not reasons:
            passed += [claim for claim in tags if claim.among is None]
        self._record(tags, {claim: traces[claim] for claim in passed})
        return Conflicts(withheld, hides_flow=bool(reasons), is_overridden=self._overrides)

    def finish(self) -> None:
        with self._files.changing():
            entries = self._files.entries
            entries |= {tag: attrs.evolve(entries[tag], is_finished=True) for tag in self._recorded}

    def seed(self, uses: Sequence[Use]) -> None:
        """Records a study that ran before there was a history, on the same data."""
        tags = self._tags_of(uses)
        self._record(tags, {claim: self._trace(claim) for claim in tags})
        self.finish()

    def _tags_of(self, uses: Sequence[Use]) -> dict[Claim, str]:
        """The flow chart counts all the rows, by the columns that choose among them."""
        wheres = (selection.where for use in uses for selection in use.among.selections)
        choosing = frozenset().union(*map(columns_in, (*self._table.criteria, *wheres)))
        flow = [_ALL_ROWS, *(Claim(column, None, is_summed=False) for column in sorted(choosing))]
        claims = [*(claim for use in uses for claim in _claims_of(use)), *flow]
        return _tagged(claims, self._study, self._all_data)

    def _trace(self, claim: Claim) -> Trace:
        table = self._table
        marked = table.flow[0] if claim.among is None else table.marks(claim.among)
        return self._tracer.trace(claim.column, marked)

    def _place_in(self, entry: Entry, name: str) -> int | None:
        """Goes by the study's name only where the file's own cannot tell."""
        own = file_column(self._table.reader, name)
        for place, each in enumerate(entry.columns):
            if each.column.is_same(own):
                return place
        for place, each in enumerate(entry.columns):
            is_apart = None in (each.column.position, own.position)
            if each.name == name_key(name) and (is_apart or entry.data != self._tracer.roll.data):
                return place
        return None

    def _compare(self, traces: dict[Claim, Trace], tag: str) -> Array:
        words = np.zeros((len(traces), len(Compared._fields)), np.int64)
        if (entry := self._seen.get(tag)) is None:
            return words
        places = [self._place_in(entry, claim.column) for claim in traces]
        old = self._files.traces(tag, [place for place in places if place is not None])
        for row, (place, new) in enumerate(zip(places, traces.values(), strict=True)):
            if place is not None:
                change = change_between(old[place], new) if old else Change(is_unsure=True)
                words[row] = Compared(
                    sites=1,
                    expected=len({*entry.sites} & {*self._sites}) if entry.is_finished else 0,
                    with_same_cohort=entry.sites == self._sites,
                    summed=entry.columns[place].is_summed,
                    members=change.members,
                    values=change.values,
                    unsure=change.is_unsure,
                )
        return words

    def _is_known(self, claim: Claim, own_tag: str, found: dict[str, Compared]) -> bool:
        """A set that has been let through before shows nothing new, whatever has come since."""
        for tag, each in found.items():
            is_rerun = tag == own_tag and each.expected > 0
            is_repeat = each.with_same_cohort == len(self._sites) and not each.unsure
            if each.is_equal and (is_rerun or is_repeat) and (each.summed or not claim.is_summed):
                return True
        return False

    def _record(self, tags: dict[Claim, str], traces: dict[Claim, Trace]) -> None:
        reader, roll, files = self._table.reader, self._tracer.roll, self._files
        self._recorded = [*dict.fromkeys(tags[claim] for claim in traces)]
        with files.changing():
            for tag, entry in files.entries.items():
                is_seen = tag in self._seen and self._seen[tag].columns == entry.columns
                if not is_seen and tag not in self._recorded:
                    raise ExecutionError(
                        "Another study began here at the same moment, so the two could not be "
                        "compared. Run this one again."
                    )
            for tag in self._recorded:
                own = {claim: trace for claim, trace in traces.items() if tags[claim] == tag}
                columns = tuple(
                    Recorded(
                        name_key(c.column), file_column(reader, c.column), c.is_summed, t.digest
                    )
                    for c, t in own.items()
                )
                is_finished = tag in files.entries and files.entries[tag].is_finished
                entry = Entry(sites=self._sites, data=roll.data, id=roll.id, columns=columns)
                files.add(tag, attrs.evolve(entry, is_finished=is_finished), [*own.values()])


def _few_rows_changed(found: dict[str, Compared], limits: Limits) -> str | None:
    for tag, each in found.items():
        if limits.is_thin(each.members):
            return (
                f"The study {tag[:DIGITS]} has used these data, and {limits.few} have been added "
                "or removed since. The difference would describe them. Wait until more of the data "
                f"have changed. {_OVERRIDE}"
            )
    return None


def _conflict(claim: Claim, found: dict[str, Compared], limits: Limits) -> str | None:
    for tag, each in found.items():
        if reason := _reason(claim, each, limits):
            return f"The study {tag[:DIGITS]} has used {claim.column} {reason} {_OVERRIDE}"
    return None


def _reason(claim: Claim, found: Compared, limits: Limits) -> str | None:
    if limits.is_enough(found.members):
        return None
    if (found.unsure or found.is_partly_lost) and not limits.is_enough(found.values):
        cause = "its data have changed, and no `id` links its patients then and now"
        if found.is_partly_lost:
            cause = "it has lost its history. It can restore that, or that study can be run again"
        return (
            f"too, and a site cannot tell whether the two differ by {limits.few}, because {cause}."
        )
    if limits.is_thin(found.values):
        return (
            f"too, and the values of {limits.few} have changed since. The difference would "
            "describe them. Wait until more of the data have changed."
        )
    if found.members and found.summed and claim.is_summed:
        return (
            f"over the same patients but for fewer than {limits.min_cell}, whom the difference "
            "would describe. If the data have changed, wait until more have. If not, match that "
            "study's patients: use its conditions, and leave out a column that a few lack, or "
            'leave out those few, as where = "not missing(COLUMN)" does.'
        )
    return None


def seed_unknown(
    files: HistoryFiles, uses: Sequence[Use], schema: Schema, sites: Sequence[str], study: str
) -> None:
    """Records a study that ran before there was a history, on data that are gone."""
    tags = _tagged((claim for use in uses for claim in _claims_of(use)), study, "")
    with files.changing():
        for tag in dict.fromkeys(tags.values()):
            columns = tuple(
                Recorded(name_key(claim.column), _named(schema, claim.column), claim.is_summed, "")
                for claim in tags
                if tags[claim] == tag
            )
            entry = Entry(sites=sites, data=None, id=None, columns=columns, is_finished=True)
            files.add(tag, entry, [])


def _named(schema: Schema, name: str) -> FileColumn:
    return FileColumn(name_key(schema.rule(name).source or name), None)
