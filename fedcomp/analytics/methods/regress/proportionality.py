"""The test of proportional hazards, after Grambsch and Therneau (Biometrika, 1994).

It is the score test for adding each term times a clock, which is one less the pooled survival.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.results import ProportionalHazards
from fedcomp.analytics.models.course import ENTERED, EVENT, Course, are_wide, share
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.models.pooled_baseline import PooledLikelihood
from fedcomp.analytics.models.risk_sets import OfRiskSets
from fedcomp.analytics.models.robust import cluster_sums
from fedcomp.analytics.queries import algebra, times
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.values import Array
from fedcomp.expressions.sources import EVERYONE


@attrs.frozen(eq=False)
class Clock:
    """Its reading in the interval up to each edge. The events' mean is 0."""

    edges: Array
    readings: Array

    @classmethod
    def of(cls, edges: Array, counts: Array) -> Clock:
        events, net = counts[EVENT], counts[:ENTERED].sum(axis=0) - counts[ENTERED]
        risk = np.maximum(np.cumsum(net[::-1])[::-1], events)
        survival = np.append(1, np.cumprod(1 - share(events, risk))[:-1])
        survival *= 1 - are_wide(edges) * share(np.maximum(events - 1, 0) / 2, risk)
        return cls(edges, algebra.dot(survival, events) / max(int(events.sum()), 1) - survival)


@attrs.frozen(eq=False)
class TimeTrends(Query[Sequence[Array]]):
    """The gradient and Hessian with the added terms, and if `is_robust` the scores' products."""

    reveals = "sums of a model's residuals against time, to test its proportional hazards"

    point: Point
    clock: Clock
    is_robust: bool

    def at_site(self, rows: Rows) -> Sequence[Array]:
        plain = self.point.derivatives(rows)
        assert isinstance(plain, OfRiskSets)
        readings = self.clock.readings[np.searchsorted(self.clock.edges, plain.stays.pieces.times)]
        once, twice = plain.weighed(readings), plain.weighed(readings**2)
        hessian = variance = np.block(
            [[plain.hessian, once.hessian], [once.hessian, twice.hessian]]
        )
        if self.is_robust:
            scores = np.hstack([plain.scores(), once.scores()])
            if rows.ids is not None:
                scores = cluster_sums(scores, rows.ids)
            variance = scores.T @ scores
        return [np.append(plain.gradient, once.gradient), hessian, variance]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def queries_of(model: Model) -> list[type[Query[Any]]]:
    time, _, entry, _ = model.of_course
    return [TimeTrends, *times.queries_for(time.node, entry.node if entry else None)]


def find_clock(bound: Bound, model: Model) -> Steps[Clock | None]:
    """A model with one baseline finds the times itself."""
    if not (model.time and model.within_sites):
        return None
    course = Course.of(*model.of_course)
    edges, [counts] = yield from course.tabulate(bound.patients, [EVERYONE], bound.limits.min_cell)
    return Clock.of(edges, counts)


def test(bound: Bound, fitted: Fitted, clock: Clock | None) -> Steps[ProportionalHazards | None]:
    """With weights, or with Fine and Gray's, the Hessian is not the variance of the scores."""
    likelihood, count = fitted.likelihood, len(fitted.fit.at)
    if isinstance(likelihood, PooledLikelihood):
        clock = Clock.of(likelihood.edges, likelihood.counts)
    if clock is None or fitted.fit.is_lost.any():
        return None
    is_robust = bool(likelihood.weights or fitted.model.competing)
    query = TimeTrends(bound.patients, fitted.fit.last.point, clock, is_robust)
    gradient, hessian, variance = yield from ask(query)
    if (root := algebra.inverse_root(hessian[:count, :count])) is None:
        return None
    # What the model's own terms take up is taken out of the added ones.
    net = np.hstack([-algebra.solve(root, hessian[:count, count:]).T, np.eye(count)])
    kept = [i for i in range(len(fitted.design.columns)) if i + 1 not in likelihood.basis.collinear]
    net = _by_column(likelihood.reported.whitening[1:][kept], net)
    scores = algebra.product(net, gradient)
    covariance = algebra.product(algebra.product(net, variance), net.T)

    def of(places: list[int]) -> Test | None:
        statistic, dof = algebra.distance(scores[places], covariance[np.ix_(places, places)])
        return Test(statistic=statistic, dof=dof) if dof else None

    names = [fitted.design.columns[index].variable for index in kept]
    terms = {name: of([i for i, other in enumerate(names) if other == name]) for name in names}
    # With all the events at one time, there is nothing to test.
    if not hessian[count, count] > 1e-9 * hessian[0, 0] or not (whole := of([*range(count)])):
        return None
    tested = {name: found for name, found in terms.items() if found}
    return ProportionalHazards(statistic=whole.statistic, dof=whole.dof, terms=tested)


def _by_column(whitening: Array, rows: Array) -> Array:
    """Turns scores in the basis into those of the design's columns. It is an upper triangle."""
    found = np.zeros(rows.shape)
    for index, column in enumerate(whitening.T):
        earlier = algebra.product(column[None, :index], found[:index])[0]
        found[index] = (rows[index] - earlier) / column[index]
    return found
