"""A classifier's confusion matrix, and with two classes, its AUC."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import performance
from fedcomp.analytics.methods.regress.scores import SiteFigures, auc_of, rank, tells_counts
from fedcomp.analytics.methods.validate import calibration, scoring
from fedcomp.analytics.methods.validate.binary import Binary, ByClass
from fedcomp.analytics.methods.validate.results import AtSite
from fedcomp.analytics.methods.validate.scoring import Scaled, Scored
from fedcomp.analytics.notices import METHOD, RULE
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE


@attrs.frozen(eq=False)
class Confusion(ByClass):
    """The second of two classes is predicted over the score `cut`."""

    reveals = "the confusion matrix, small cells included"

    cut: float

    def places(self, rows: Rows) -> Array:
        return self.scored.of(rows).values.astype(np.int64)

    def conditions(self) -> list[tuple[list[Node], list[Node]]]:
        node, count = self.scored.node, len(self.are_class)
        if count == 2:
            return [([call(operator, node, self.cut)], []) for operator in ("<=", ">")]
        return [([call("==", node, place)], []) for place in range(count)]


QUERIES: list[type[Query[Any]]] = [Confusion]
OF_TWO_CLASSES: list[type[Query[Any]]] = [
    performance.ScoreCounts,
    performance.AreTied,
    *calibration.QUERIES,
]


def assess(
    bound: Bound, scored: Scored, are_class: Sequence[Node], sizes: Sequence[Count], by_site: bool
) -> Steps[dict[str, Any]]:
    """Gives some of the fields of the result."""
    binary = Binary(scored, are_class[-1], (yield from scoring.gives_risks(bound, scored)))
    cells = yield from ask(Confusion(bound.patients, scored, tuple(are_class), binary.cut))
    figures: dict[str, Any] = {"confusion": cells}
    if len(sizes) > 2 or not all(sizes):
        return figures
    if binary.gives_risks:
        yield from scoring.spread_of(bound, Scaled(scored, as_risks=True))
    ranked = yield from rank(bound, binary)
    if tells_counts(ranked.counts, bound.limits):
        text = "The scores fall in so few groups that the AUC would give away a small count."
        bound.note(RULE, text)
        return figures
    calibrated, sites = yield from together(
        [
            calibration.assess(bound, binary, are_class, ranked, cells)
            if binary.gives_risks
            else done({}),
            _by_site(bound, binary, are_class) if by_site else done(None),
        ]
    )
    if not binary.gives_risks:
        bound.note(METHOD, "The model gives no risks, so it has no calibration or Brier score.")
    if bound.has_repeats:
        bound.note(METHOD, "Some patients have several rows, so no standard error is given.")
    error = None if bound.has_repeats else auc_of(ranked.counts)[1]
    measures = {"auc": ranked.auc, "auc_error": ranked.error, "auc_se": error, **calibrated}
    figures |= {name: about(value, bound.size, *sizes) for name, value in measures.items()}
    return figures | {"by_site": sites}


def _by_site(bound: Bound, binary: Binary, are_class: Sequence[Node]) -> Steps[dict[str, AtSite]]:
    site = bound.scope.site()
    groups = [site.has_level(name) for name in bound.sites]
    counts = yield from ask(Counts(bound.patients, [*are_class, EVERYONE], groups))
    by_class = (bound.limits.summable([own[place] for own in counts]) for place in (0, 1))
    shown = tuple(name for name, *are in zip(bound.sites, *by_class, strict=True) if all(are))
    told = yield from ask(SiteFigures(bound.patients, binary, shown, bound.limits))
    sites = {}
    for name, (others, events, rows) in zip(bound.sites, counts, strict=True):
        auc, error, expected = told.get(name, (math.nan,) * 3)
        ratio = events / expected if binary.gives_risks and expected else None
        own = {"auc": auc, "auc_se": None if bound.has_repeats else error}
        own["observed_to_expected"] = ratio
        marked = {key: about(value, events, others) for key, value in own.items() if name in told}
        sites[name] = AtSite(rows=rows, events=events, **marked)
    return sites
