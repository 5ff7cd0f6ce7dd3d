"""How near a model's risks are to the truth: in groups, and by a line through their log odds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.performance import (
    GROUPS,
    ExpectedEvents,
    Ranked,
    ScoreCounts,
)
from fedcomp.analytics.methods.validate.binary import Binary, ByClass, cut_at
from fedcomp.analytics.methods.validate.results import Calibration, RiskGroup
from fedcomp.analytics.methods.validate.scoring import risks_of
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call

_MOST_STEPS = 25
# Log odds beyond these are those of a risk of 0 or 1, and of one that is far from the rest.
_CERTAIN, _FAR = 200.0, 12.0


@attrs.frozen(eq=False)
class Middle(Query[tuple[float, float]]):
    reveals = "the mean and SD of the model's scores"

    binary: Binary
    rows: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        scores = np.clip(self.binary.predictor(rows), -_FAR, _FAR)
        return [np.array([scores.sum(), scores @ scores])]

    def decode(self, totals: Sequence[Array]) -> tuple[float, float]:
        mean, square = (totals[0] / self.rows).tolist()
        return mean, math.sqrt(max(square - mean * mean, 0))


@attrs.frozen(eq=False)
class RiskCounts(ByClass):
    reveals = "numbers of each outcome in about ten groups of the predicted risk"

    cuts: tuple[float, ...]

    def places(self, rows: Rows) -> Array:
        return np.searchsorted(self.cuts, self.scored.of(rows).scores)

    def conditions(self) -> list[tuple[list[Node], list[Node]]]:
        node = self.scored.node
        ends = zip((None, *self.cuts), (*self.cuts, None), strict=True)
        tests = (zip((">", "<="), pair, strict=True) for pair in ends)
        return [([], [call(op, node, cut) for op, cut in own if cut is not None]) for own in tests]


@attrs.frozen(eq=False)
class LineStep(Query[Sequence[Array]]):
    """The loss, gradient and information of a logistic regression on the model's log odds.

    A risk of 0 or 1 has no log odds, so its row takes no part.
    """

    reveals = "the sums of a logistic regression on the model's log odds"

    binary: Binary
    line: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        scores = self.binary.predictor(rows)
        is_used = np.abs(scores) < _CERTAIN
        terms = np.column_stack([np.ones(len(scores)), scores])[is_used]
        fitted, outcome = terms @ self.line, self.binary.outcome(rows)[is_used]
        risks, loss = risks_of(fitted), np.sum(np.logaddexp(0, fitted) - outcome * fitted)
        return [loss, terms.T @ (outcome - risks), (terms.T * (risks * (1 - risks))) @ terms]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


QUERIES: list[type[Query[Any]]] = [Middle, RiskCounts, ExpectedEvents, LineStep]


def _fit(bound: Bound, binary: Binary, free: int) -> Steps[tuple[float | None, float | None]]:
    """The last of the `free` terms, the intercept and then the slope, with its SE."""
    line, move, least = np.array([0.0, 2.0 - free]), np.zeros(2), math.inf
    for _ in range(_MOST_STEPS):
        loss, gradient, information = yield from ask(LineStep(bound.patients, binary, line + move))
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


def _round_risks(ranked: Ranked) -> list[float]:
    """Risks of two digits that cut the rows into about tenths."""
    through = np.cumsum(ranked.counts.sum(axis=0))
    tenths = np.searchsorted(through * GROUPS, through[-1] * np.arange(1, GROUPS))
    risks = 1 / (1 + algebra.exp(-ranked.edges[tenths + 1]))
    return [min(max(float(f"{risk:.2g}"), 1e-4), 0.99) for risk in risks.tolist()]


def _groups(
    bound: Bound, binary: Binary, are_class: Sequence[Node], ranked: Ranked, is_cut_shown: bool
) -> Steps[tuple[list[RiskGroup], list[Count], float, float]]:
    """If the confusion matrix is shown, its cut ends a group, so that no difference is thin."""
    lows = {cut_at(risk): risk for risk in _round_risks(ranked)}
    own = float(f"{1 / (1 + algebra.exp(np.array(-binary.cut))):.6g}")
    lows = {cut: risk for cut, risk in lows.items() if risk != own} | {binary.cut: own}
    cuts = sorted(lows)
    query = RiskCounts(bound.patients, binary.scored, tuple(are_class), tuple(cuts))
    patients = np.array([[n.patients for n in line] for line in (yield from ask(query))])
    middle = cuts.index(binary.cut) + 1 if is_cut_shown else 0
    starts = [
        start + span.start
        for start, side in ((0, patients[:, :middle]), (middle, patients[:, middle:]))
        for span in bound.limits.join_thin(*side.tolist())
        if side[:, span].any()
    ]
    cuts = [cuts[start - 1] for start in starts[1:]]
    bins = ScoreCounts(bound.patients, binary, np.array([-math.inf, *cuts, math.inf]))
    (others, events), (expected, squares) = yield from together(
        [ask(attrs.evolve(query, cuts=tuple(cuts))), ask(ExpectedEvents(bound.patients, bins))]
    )
    listed = zip(
        [0.0, *(lows[cut] for cut in cuts)], others, events, expected.tolist(), strict=True
    )
    groups = [RiskGroup(low, no + yes, int(yes), due / (no + yes)) for low, no, yes, due in listed]
    return groups, [*others, *events], algebra.total(expected), float(squares)


def assess(
    bound: Bound,
    binary: Binary,
    are_class: Sequence[Node],
    ranked: Ranked,
    confusion: Sequence[Sequence[Count]],
) -> Steps[dict[str, Any]]:
    is_cut_shown = not any(bound.limits.is_thin(cell) for line in confusion for cell in line)
    (groups, counts, expected, squares), intercept, slope = yield from together(
        [
            _groups(bound, binary, are_class, ranked, is_cut_shown),
            _fit(bound, binary, 1),
            _fit(bound, binary, 2),
        ]
    )
    calibration = Calibration(
        slope=slope[0],
        slope_se=slope[1],
        intercept=intercept[0],
        intercept_se=intercept[1],
        observed_to_expected=sum(confusion[1]) / expected,
        groups=about(groups, *counts),
    )
    return {"calibration": calibration, "brier": squares / bound.size}
