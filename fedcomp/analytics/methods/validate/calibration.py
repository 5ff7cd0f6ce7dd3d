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
from fedcomp.analytics.methods.regress.scores import LineStep, Middle, fit_line
from fedcomp.analytics.methods.validate.binary import Binary, ByClass, cut_at
from fedcomp.analytics.methods.validate.results import Calibration, RiskGroup
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call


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


QUERIES: list[type[Query[Any]]] = [Middle, RiskCounts, ExpectedEvents, LineStep]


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
            fit_line(bound, binary, 1, 1.0),
            fit_line(bound, binary, 2, 0.0),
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
