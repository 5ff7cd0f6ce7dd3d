"""One group's figures, at the times that may be published."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Estimate
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.survival import weighting
from fedcomp.analytics.methods.survival.life import Life, log_log_interval
from fedcomp.analytics.methods.survival.results import (
    AtRisk,
    Curve,
    Incidence,
    Point,
    RestrictedMean,
    Rise,
)
from fedcomp.analytics.methods.survival.timeline import Sizes, Timeline
from fedcomp.analytics.methods.survival.weighting import Group
from fedcomp.analytics.notices import METHOD, RULE, WithheldError
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.grids import round_step
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Steps, ask, done, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array

# One event among fewer than this moves all the later curve a long way.
_FEW_AT_RISK = 5
# A rounded mean is within a tenth of its standard error.
_STEPS_AN_ERROR = 50


@attrs.frozen
class Mean:
    value: float
    se: float
    needs: Sequence[Count]


@attrs.frozen(eq=False)
class Estimated:
    """`life` follows the event, and has the weights."""

    curve: Curve
    life: Life | None = None
    mean: Mean | None = None


@attrs.frozen(eq=False)
class Estimator:
    """`at` maps the keys of the times asked for to those times, and `until` ends the mean."""

    bound: Bound
    timeline: Timeline
    at: Mapping[str, float]
    until: float | None

    def suppressed(self, sizes: Sizes) -> Estimated:
        blank: dict[str, float | None] = dict.fromkeys(self.at)
        incidence = None
        if sizes.competing is not None:
            incidence = Incidence(
                about(sizes.competing, sizes.rows), blank, blank, blank, blank, None
            )
        curve = Curve(
            rows=sizes.rows,
            events=about(sizes.events, sizes.rows),
            median=None,
            median_low=None,
            median_high=None,
            at=blank,
            at_low=blank,
            at_high=blank,
            at_se=blank,
            curve=None,
            at_risk=None,
            causes=incidence,
        )
        return Estimated(curve)

    def estimate(self, group: Group, sizes: Sizes, counts: Array) -> Steps[Estimated]:
        timeline, size, sums = self.timeline, sizes.rows, counts
        rises, falls = timeline.points(sizes, counts)
        self._warn(counts, rises, falls)
        self._check_start(group, counts)
        if group.weights:
            sums = yield from weighting.weigh(
                group, counts, timeline.places(rises), timeline.limits
            )
        free, cause = Life(timeline.edges, sums), Life(timeline.edges, sums, either=False)
        (survival, variance), of_cause, mean = yield from together(
            [
                self._curve(group, free, counts, falls),
                done(None) if sizes.competing is None else self._curve(group, cause, counts, rises),
                self._mean(group, free, size, counts, falls),
            ]
        )
        band = np.array([survival, *log_log_interval(survival, variance)])
        median, low, high = (about(self._published(free.median(each)), size) for each in band)
        points, (at, at_low, at_high, at_se) = self._figures(Point, band, variance, falls, size)
        at_risk = [AtRisk(*pair) for pair in timeline.numbers_at_risk(size, counts).items()]
        curve = attrs.evolve(
            self.suppressed(sizes).curve,
            median=median,
            median_low=low,
            median_high=high,
            at=at,
            at_low=at_low,
            at_high=at_high,
            at_se=at_se,
            curve=points,
            at_risk=about(at_risk, size),
        )
        if curve.causes:
            spared, variance = of_cause
            band = np.array([1 - spared, *log_log_interval(1 - spared, variance)])
            points, (at, at_low, at_high, at_se) = self._figures(Rise, band, variance, rises, size)
            causes = Incidence(curve.causes.competing, at, at_low, at_high, at_se, points)
            curve = attrs.evolve(curve, causes=causes)
        return Estimated(curve, cause, mean)

    def _warn(self, counts: Array, *shown: Mapping[float, Any]) -> None:
        timeline, asked = self.timeline, np.array([*self.at.values()])
        known = asked[timeline.is_known(counts, asked)].tolist()
        if any(time not in points for time in known for points in shown):
            few = timeline.limits.few
            text = f"Survival is not given at a time where it would show the events of {few}."
            self.bound.note(RULE, text)

    def _check_start(self, group: Group, counts: Array) -> None:
        life = Life(self.timeline.edges, counts)
        is_early = np.arange(len(life.risk)) < np.argmax(life.risk)
        if not (is_early & (life.ends > 0) & (life.risk < _FEW_AT_RISK)).any():
            return
        text = "An event came while very few had entered, which moves all the later curve."
        advice = "Start later: take the greater of the entry and a time by which more had entered."
        if group.weights and not self.bound.limits.are_off:
            raise WithheldError(f"{text} By how much depends on their own weights. {advice}")
        self.bound.note(METHOD, text, advice)

    def _curve(
        self, group: Group, life: Life, counts: Array, shown: Mapping[float, Any]
    ) -> Steps[tuple[Array, Array]]:
        """With its variance."""
        if not group.weights:
            return done((life.spared, life.variance))
        events, cuts = attrs.evolve(life, counts=counts).events, self.timeline.places(shown)
        run_of = weighting.runs(events, cuts, self.timeline.limits)
        return weighting.corrected(group, life, events, run_of)

    def _figures(
        self,
        kind: Any,
        band: Array,
        variance: Array,
        shown: Mapping[float, list[Count]],
        size: Count,
    ) -> tuple[Any, list[Any]]:
        """The points at which the curve moves, and its three lines and error at the times asked."""
        columns = np.vstack([band, np.sqrt(variance)])[:, self.timeline.places(shown)]
        figures, points, last = dict(zip(shown, columns.T.tolist(), strict=True)), [], None
        for time, (estimate, low, high, _) in figures.items():
            if estimate != last:
                points.append(about(kind(time, estimate, low, high), *shown[time]))
            last = estimate
        asked = [
            {
                key: about(figures[time][index], size, *shown[time]) if time in shown else None
                for key, time in self.at.items()
            }
            for index in range(len(columns))
        ]
        return about(points, size), asked

    def _published(self, time: float | None) -> float | None:
        if time is None or not (digits := self.bound.limits.digits_of(self.timeline.time)):
            return time
        self.bound.note(
            RULE, f"Median times keep {digits} digits: they are made from several columns."
        )
        return significant(time, digits)

    def _mean(
        self,
        group: Group,
        life: Life,
        size: Count,
        counts: Array,
        shown: Mapping[float, list[Count]],
    ) -> Steps[Mean | None]:
        if (until := self.until) is None:
            return None
        timeline, limits, at = self.timeline, self.bound.limits, np.array([until])
        so_far = int(Life(timeline.edges, counts).ends[timeline.edges <= until].sum())
        if not timeline.is_known(counts, at)[0]:
            text = "A group has no restricted mean if its follow-up ends earlier."
            self.bound.note(METHOD, text, "Give --rmst an earlier time.")
            return None
        if any(map(limits.is_thin, [so_far, int(timeline.at_risk(counts, at)[0])])):
            text = f"A group has no restricted mean if {limits.few} had an event, or were left."
            self.bound.note(RULE, text)
            return None
        area, variance, jumps = life.area(until)
        if group.weights or (life.halves * life.ends).any():
            slopes = np.where(life.edges <= until, life.steps / until, 0.0)
            [missed], [[squares]] = yield from ask(
                weighting.Errors(group.among, group, life, jumps, life.drift(jumps), slopes)
            )
            area, variance = area + float(missed), float(squares) if group.weights else variance
        value, se = area * until, math.sqrt(max(variance, 0)) * until
        if until in shown or not se:
            return Mean(value, se, [size, *shown.get(until, ())])
        # The means to two close times would give the survival there, and so count its events.
        text = f"A restricted mean is rounded where the events of {limits.few} lie near its end."
        self.bound.note(RULE, text)
        step = round_step(se, _STEPS_AN_ERROR, (1,))
        return Mean(float(round(value / step) * step), significant(se, 2), [size])


def restricted(mean: Mean | None, reference: Mean | None) -> RestrictedMean:
    if mean is None:
        return RestrictedMean(None, None)
    difference = None
    if reference and reference is not mean:
        se = math.sqrt(mean.se * mean.se + reference.se * reference.se)
        estimate = Estimate(coef=mean.value - reference.value, se=se)
        difference = about(estimate, *mean.needs, *reference.needs)
    value, se = (about(each, *mean.needs) for each in (mean.value, mean.se))
    return RestrictedMean(value, se, rmst_difference=difference)
