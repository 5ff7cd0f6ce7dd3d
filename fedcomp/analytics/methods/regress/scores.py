"""Judges scores on rows that they were not fitted to: their AUC, and their calibration line."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.performance import Ranked, Scorer, first_bins, split_crowded
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.values import Array

# An AUC, its SE and the Brier score could be solved for the counts of so few distinct scores.
_FEW_SCORES = 3
_MOST_STEPS = 25
# Log odds beyond these are those of a risk of 0 or 1, and of one that is far from the rest.
_CERTAIN, _FAR = 200.0, 12.0


def risks_of(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def tells_counts(counts: Array, limits: Limits) -> bool:
    """Whether figures of the scores would give away a thin one of each class's `counts`."""
    is_few = np.count_nonzero(counts.sum(axis=0)) <= _FEW_SCORES
    return is_few and any(map(limits.is_thin, counts.ravel().tolist()))


def auc_of(counts: Array) -> tuple[float, float | None]:
    """From each class's rows in bins of the score, with the SE of DeLong and others (1988).

    Its variances divide by n, as those of `concordance` in R's survival do.
    """
    sizes = counts.sum(axis=1)
    shares = counts / sizes[:, None]
    under = (np.cumsum(counts, axis=1) - counts / 2) / sizes[:, None]
    auc = algebra.dot(shares[1], under[0])
    if sizes.min() < 2:
        return auc, None
    apart = 1 - under[1] - auc, under[0] - auc
    parts = (algebra.dot(shares[k], apart[k] * apart[k]) / sizes[k] for k in (0, 1))
    return auc, math.sqrt(math.fsum(parts))


@attrs.frozen(eq=False)
class Middle(Query[tuple[float, float]]):
    reveals = "the mean and SD of the model's scores"

    scorer: Scorer
    rows: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        scores = np.clip(self.scorer.predictor(rows), -_FAR, _FAR)
        return [np.array([scores.sum(), scores @ scores])]

    def decode(self, totals: Sequence[Array]) -> tuple[float, float]:
        mean, square = (totals[0] / self.rows).tolist()
        return mean, math.sqrt(max(square - mean * mean, 0))


def rank(bound: Bound, scorer: Scorer) -> Steps[Ranked]:
    centre, spread = yield from ask(Middle(bound.patients, scorer, int(bound.size)))
    first = first_bins(bound, scorer, centre, spread)
    return (yield from split_crowded(bound, first, (yield from ask(first)), spread))


@attrs.frozen(eq=False)
class LineStep(Query[Sequence[Array]]):
    """The loss, gradient and information of a logistic regression on the model's log odds.

    A risk of 0 or 1 has no log odds, so its row takes no part.
    """

    reveals = "the sums of a logistic regression on the model's log odds"

    scorer: Scorer
    line: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        scores = self.scorer.predictor(rows)
        is_used = np.abs(scores) < _CERTAIN
        terms = np.column_stack([np.ones(len(scores)), scores])[is_used]
        fitted, outcome = terms @ self.line, self.scorer.outcome(rows)[is_used]
        risks, loss = risks_of(fitted), np.sum(np.logaddexp(0, fitted) - outcome * fitted)
        return [loss, terms.T @ (outcome - risks), (terms.T * (risks * (1 - risks))) @ terms]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def fit_line(
    bound: Bound, scorer: Scorer, free: int, slope: float, most_steps: int = _MOST_STEPS
) -> Steps[tuple[float | None, float | None]]:
    """The last of the `free` terms, the intercept and then the slope, with its SE.

    The `slope` is where it starts, or is held.
    """
    line, move, least = np.array([0.0, slope]), np.zeros(2), math.inf
    for _ in range(most_steps):
        loss, gradient, information = yield from ask(LineStep(bound.patients, scorer, line + move))
        if not loss <= least + 1e-9 * bound.size:
            move = move / 2
            continue
        line, least = line + move, float(loss)
        root = algebra.inverse_root(information[:free, :free] - 1e-9 * np.eye(free))
        if root is None:  # The scores are all equal, or they separate the outcomes.
            break
        move = np.pad(algebra.solve(root, gradient[:free]), (0, 2 - free))
        if (size := np.abs(move).max()) < 1e-5:
            error = None if bound.has_repeats else float(algebra.lengths(root)[-1])
            return float((line + move)[free - 1]), error
        move = move * min(1, 4 / size)
    return None, None


@attrs.frozen(eq=False)
class SiteFigures(Query[dict[str, list[float]]]):
    """For each of the `sites` that can tell them: its AUC, the SE, and its expected events."""

    reveals = "each site's own AUC and sum of predicted risks"

    scorer: Scorer
    sites: tuple[str, ...]
    limits: Limits

    def at_site(self, rows: Rows) -> Sequence[Array]:
        figures = np.zeros((len(self.sites), 4))
        if rows.site in self.sites and len(rows):
            scores, is_event = self.scorer.predictor(rows), self.scorer.outcome(rows)
            values, bins = np.unique(scores, return_inverse=True)
            counts = np.array([np.bincount(bins[is_event == k], None, len(values)) for k in (0, 1)])
            if is_event.any() and not is_event.all() and not tells_counts(counts, self.limits):
                auc, error = auc_of(counts)
                figures[self.sites.index(rows.site)] = 1, auc, error or 0, risks_of(scores).sum()
        return [figures]

    def decode(self, totals: Sequence[Array]) -> dict[str, list[float]]:
        lines = zip(self.sites, totals[0].tolist(), strict=True)
        return {site: figures for site, (is_told, *figures) in lines if is_told}
