"""How well a model of odds tells the outcomes apart, and how near its risks are to the truth.

A risk score identifies its patient, so its distribution is opened only in bins of several.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.results import Calibration, Performance, RiskGroup
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.grids import even_bins
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.core.values import Array

GROUPS = 10
_MOST_BINS = 4096
# Log odds beyond this count as tied.
_REACH = 40.0
# A further sum is worth making if the crowded bins could move the AUC by this much.
_WORTH_SPLITTING = 0.002
_MOST_ROUNDS = 12


class Scorer(Protocol):
    """Gives each row's log odds, and whether it had the event."""

    def predictor(self, rows: Rows) -> Array: ...

    def outcome(self, rows: Rows) -> Array: ...


@attrs.frozen(eq=False)
class ScoreCounts(Query[Array]):
    """For each outcome, the rows over each of the `edges`, up to and with the next."""

    reveals = "numbers of each outcome in bins of the predicted risk"

    point: Scorer
    edges: Array

    def bins(self, rows: Rows) -> tuple[Array, Array]:
        scores = np.clip(self.point.predictor(rows), 1 - _REACH, _REACH)
        return scores, np.searchsorted(self.edges, scores) - 1

    def at_site(self, rows: Rows) -> Sequence[Array]:
        bins, is_event = self.bins(rows)[1], self.point.outcome(rows) > 0
        return [
            np.array(
                [
                    np.bincount(bins[own], minlength=len(self.edges) - 1)
                    for own in (~is_event, is_event)
                ]
            )
        ]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class AreTied(Query[Array]):
    """Whether the scores are all equal in each of the `crowded` bins, of so many `rows`."""

    reveals = "the spread of the predicted risk within bins of many patients"

    counts: ScoreCounts
    crowded: Array
    rows: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        (scores, bins), edges = self.counts.bins(rows), self.counts.edges
        within = (scores - edges[bins]) / np.diff(edges)[bins]
        sums = (np.bincount(bins, within**power, len(edges)) for power in (1, 2))
        return [each[self.crowded].astype(np.float64) for each in sums]

    def decode(self, totals: Sequence[Array]) -> Array:
        mean = totals[0] / self.rows
        return np.asarray(totals[1] / self.rows - mean * mean < 1e-13)


@attrs.frozen(eq=False)
class ExpectedEvents(Query[Sequence[Array]]):
    reveals = "sums of predicted risks in up to ten groups"

    groups: ScoreCounts

    def at_site(self, rows: Rows) -> Sequence[Array]:
        scores, bins = self.groups.bins(rows)
        risk = 1 / (1 + np.exp(-scores))
        errors = self.groups.point.outcome(rows) - risk
        expected = np.bincount(bins, risk, len(self.groups.edges) - 1).astype(np.float64)
        return [expected, errors @ errors]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


QUERIES: list[type[Query[Any]]] = [ScoreCounts, AreTied, ExpectedEvents]


def first_bins(bound: Bound, point: Scorer, centre: float, spread: float) -> ScoreCounts:
    """Takes the mean and SD of the scores."""
    count = min(bound.size // bound.limits.bin_size + 1, _MOST_BINS)
    inner = even_bins(centre, 0.64 * spread, 0.64 * spread, count) if spread > 1e-6 else np.zeros(0)
    # An edge at a round number could fall within the rounding of many equal scores.
    edges = np.unique([-_REACH, 0.0, _REACH, *np.clip(inner + 1e-7, 2 - _REACH, _REACH)])
    return ScoreCounts(bound.patients, point, edges)


def assess(bound: Bound, fitted: Fitted) -> Steps[Performance]:
    """Rows count equally, whatever their weights."""
    likelihood, at = fitted.likelihood, fitted.fit.at
    # In an orthonormal basis, the coefficients give the scores' mean and SD.
    slopes = at[likelihood.has_intercept :]
    centre = (
        fitted.family.start
        + (fitted.family.mean_offset or 0.0)
        + (at[0] if likelihood.has_intercept else 0)
    )
    unknown = 0.25 if likelihood.offset or likelihood.site_intercepts else 0.0
    spread = min(math.sqrt(algebra.dot(slopes, slopes) + unknown), _REACH / 4)
    first = first_bins(bound, fitted.point, centre, spread)
    counts = yield from ask(first)
    finest, calibration = yield from together(
        [split_crowded(bound, first, counts, spread), _calibration(bound, first, counts)]
    )
    is_above = first.edges[:-1] >= 0
    right = int(counts[1, is_above].sum() + counts[0, ~is_above].sum())
    is_told = not (bound.limits.is_thin(right) or bound.limits.is_thin(bound.size - right))
    return Performance(
        right / bound.size if is_told else None, finest.auc, finest.error, calibration
    )


@attrs.frozen(eq=False)
class Ranked:
    """Each outcome's `counts` between the `edges`. The exact AUC is within `error` of `auc`."""

    edges: Array
    counts: Array
    auc: float
    error: float


def split_crowded(bound: Bound, query: ScoreCounts, counts: Array, spread: float) -> Steps[Ranked]:
    """Pairs within a bin count as ties. Unless they are, they could all go either way."""
    limits, tied, tail = bound.limits, np.zeros((2, 0)), 3 * spread + 1
    pairs = float(counts[0].sum()) * float(counts[1].sum())
    size = max(limits.bin_size, bound.size // _MOST_BINS)
    is_exact = limits.are_off and size == limits.bin_size
    for rounds in range(_MOST_ROUNDS + 1):
        edges, rows = query.edges, counts.sum(axis=0)
        is_tied = ((tied[0][:, None] <= edges[:-1]) & (edges[1:] <= tied[1][:, None])).any(axis=0)
        errors = np.where(is_tied, 0.0, counts[0] * (counts[1] / (2 * pairs)))
        crowded = np.flatnonzero((errors > 0) & (is_exact | (rows >= 2 * size)))
        at_stake = algebra.total(errors[crowded])
        is_worth_it = at_stake > (0 if is_exact or not rounds else _WORTH_SPLITTING)
        if rounds == _MOST_ROUNDS or not is_worth_it:
            break
        finer = [*edges]
        for index in crowded.tolist():
            low, high, parts = (
                edges[index],
                edges[index + 1],
                max(rows[index] // size, 16 * is_exact),
            )
            low = max(low, high - tail) if index == 0 else low
            high = min(high, low + tail) if index == len(rows) - 1 else high
            finer += (low + (high - low) * (np.arange(parts + 1) / parts)).tolist()
        is_one = AreTied(bound.patients, query, crowded, rows[crowded])
        query = attrs.evolve(query, edges=np.unique(finer))
        found, counts = yield from together([ask(is_one), ask(query)])
        tied = np.hstack([tied, [edges[crowded[found]], edges[crowded[found] + 1]]])
    below = np.cumsum(counts[0]) - counts[0] / 2
    return Ranked(edges, counts, algebra.dot(counts[1], below) / pairs, algebra.total(errors))


def _calibration(bound: Bound, bins: ScoreCounts, counts: Array) -> Steps[Calibration]:
    """About tenths of the rows, joined until each has no or enough rows of each outcome."""
    through = np.cumsum(counts.sum(axis=0))
    tenths = np.searchsorted(through * GROUPS, bound.size * np.arange(1, GROUPS))
    ends = [*sorted({int(end) for end in tenths if through[end] < bound.size}), len(through) - 1]
    by_tenth = np.diff(np.cumsum(counts, axis=1)[:, ends], axis=1, prepend=0)
    ends = [ends[span.stop - 1] for span in bound.limits.join_thin(*by_tenth.tolist())]
    others, events = np.diff(np.cumsum(counts, axis=1)[:, ends], axis=1, prepend=0)
    groups = attrs.evolve(bins, edges=bins.edges[[0, *(end + 1 for end in ends)]])
    expected, squares = yield from ask(ExpectedEvents(bound.patients, groups))
    rows, test = others + events, None
    if (dof := len(rows) - 2) > 0:
        with np.errstate(all="ignore"):
            terms = (events - expected) * (events - expected) / (expected * (1 - expected / rows))
        test = Test(statistic=algebra.total(np.nan_to_num(terms)), dof=dof)
    listed = zip(rows.tolist(), events.tolist(), expected.tolist(), strict=True)
    risk_groups = [RiskGroup(n, seen, seen / n, due / n) for n, seen, due in listed]
    return Calibration(float(squares) / bound.size, risk_groups, test)
