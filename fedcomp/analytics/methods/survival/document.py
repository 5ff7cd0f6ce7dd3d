"""The tables of survival, incidence and restricted means, and the curves."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import attrs

from fedcomp.analytics.encoding import to_json
from fedcomp.analytics.methods.regress import diagnostics
from fedcomp.analytics.methods.survival import drawing
from fedcomp.analytics.methods.survival.results import Curve, Curves, Point, Rise
from fedcomp.analytics.report import Context, Document, Figure, Table
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    interval,
    p_phrase,
    p_value,
    percent,
)
from fedcomp.expressions.nodes import number_text

_P = TypeVar("_P", Point, Rise)
_Shares = Mapping[str, float | None]


def document(result: Curves, context: Context) -> Document:
    layout = _Layout(result, context)
    blocks = [*layout.incidence(), *layout.survival(), *layout.means()]
    if result.iptw:
        blocks += diagnostics.balance(result.iptw, context)
    data = []
    for name, group in result.groups.items():
        rows: dict[float, dict[str, object]] = {}
        for point in _falls(group):
            rows[point.time] = to_json(point)
        for rise in _rises(group):
            ends = {"incidence_low": rise.low, "incidence_high": rise.high}
            rows.setdefault(rise.time, {"time": rise.time}).update(incidence=rise.incidence, **ends)
        data += [{"group": name, **rows[time]} for time in sorted(rows)]
    return Document(blocks, data=data)


def methods_sentence(result: Curves, context: Context) -> str:
    event = context.label(result.event, result.event_label)
    text = f"We estimated the time to {event} by the Kaplan–Meier method"
    if result.competing:
        other = context.label(result.competing, result.competing_label)
        text = (
            f"We estimated the cumulative incidence of {event} by the Aalen–Johansen method, "
            f"taking {other} as a competing event"
        )
    text += f", with {_errors(result)} intervals"
    if result.by and result.logrank:
        by = context.label(result.by, result.by_label)
        name = _test_name(result)
        text += f", and compared the groups of {by} by {'' if name[0].isupper() else 'the '}{name}"
    sentences = [f"{text}.", *_design_notes(result, context)]
    if result.rmst_time:
        until = number_text(result.rmst_time)
        sentences.append(f"The restricted mean was the area under the curve to {until}.")
    return " ".join(sentences)


def _errors(result: Curves) -> str:
    return "robust" if result.iptw or result.weights else "Greenwood's"


def _test_name(result: Curves) -> str:
    name = (result.logrank and result.logrank.name) or "log-rank"
    return f"{name.removesuffix(' test')} test"


def _design_notes(result: Curves, context: Context) -> Iterator[str]:
    if result.entry:
        yield f"Patients were at risk from {context.label(result.entry, result.entry_label)}."
    if result.iptw:
        yield from diagnostics.weighting_notes(result.iptw)
    if result.weights:
        yield f"Records were weighted by {context.label(result.weights)}, as sampling weights."
    if not result.exact:
        yield "Close times were taken together, so the figures are approximate."


class _Layout:
    def __init__(self, result: Curves, context: Context) -> None:
        self.result, self.context = result, context
        self.names = context.group_labels(list(result.groups), result.by, result.by_label)
        self.time = context.label(result.time, result.time_label)
        self.event = context.label(result.event, result.event_label)
        self.other = result.competing and context.label(result.competing, result.competing_label)
        by = context.label(result.by, result.by_label) if result.by else None
        self.heading, self.split = by or "Group", f", by {by}" if by else ""
        self.times = list(next(iter(result.groups.values())).at)
        self.legend = f"CI, confidence interval ({_errors(result)}, on the log-log scale)."
        self.tested, self.p = [], ""
        if test := result.logrank:
            name = _test_name(result)[0].upper() + _test_name(result)[1:]
            statistic = f"χ² = {fixed(test.statistic, 2)} on {test.dof} df"
            self.tested = [f"{name}: {statistic}, {p_phrase(test.p)}."]
            self.p = f"{name.replace('rank test', 'rank')} {p_phrase(test.p)}"

    def _notes(self, events: str) -> list[str]:
        more = _design_notes(self.result, self.context)
        return [" ".join([f"Event: {events}. Time: {self.time}.", *more])]

    @property
    def _of_either(self) -> list[str]:
        return self._notes(f"{self.event} or {self.other}" if self.other else self.event)

    def incidence(self) -> Iterator[Table | Figure]:
        if not self.other:
            return
        rows = []
        for name, group in self.result.groups.items():
            if causes := group.causes:
                sizes = map(count, (group.rows, group.events, causes.competing))
                shares = causes.incidence, causes.incidence_low, causes.incidence_high
                rows.append([self.names[name], *sizes, *_percentages(group, *shares)])
        header = [self.heading, "n", "Events", "Competing events"]
        header += [f"Incidence by {key}, % (95% CI)" for key in self.times]
        notes = [*self._notes(f"{self.event}. Competing event: {self.other}"), *self.tested]
        title = f"Cumulative incidence{self.split}"
        yield Table(title, header, rows, notes, self.legend)
        lines = {name: _rises(group) for name, group in self.result.groups.items()}
        yield from self._figure(title, lines, "Cumulative incidence (%)", notes, self.p)

    def survival(self) -> Iterator[Table | Figure]:
        groups = self.result.groups
        medians = [each for group in groups.values() for each in _medians(group) if each]
        decimals = max(1, decimals_for(min(medians))) if any(m % 1 for m in medians) else 0
        rows = [[self.names[name], *_cells(group, decimals)] for name, group in groups.items()]
        header = [self.heading, "n", "Events", "Median time (95% CI)"]
        header += [f"Event-free at {key}, % (95% CI)" for key in self.times]
        notes = [*self._of_either, *([] if self.other else self.tested)]
        reached = ["NR, not reached."] if any("NR" in row[3] for row in rows) else []
        what = " for either event" if self.other else ""
        title = f"Kaplan–Meier estimates{what}{self.split}"
        yield Table(title, header, rows, [*notes, *reached], self.legend)
        if not self.other:
            lines = {name: _falls(group) for name, group in groups.items()}
            title = f"Kaplan–Meier curves{self.split}"
            yield from self._figure(title, lines, "Event-free (%)", notes, self.p)

    def means(self) -> Iterator[Table]:
        means = {name: group.mean for name, group in self.result.groups.items() if group.mean}
        if not self.result.rmst_time:
            return
        errors = [mean.rmst_se for mean in means.values() if mean.rmst_se]
        decimals, rows = decimals_for(min(errors, default=None)), []

        def cell(*values: float | None) -> str:
            return interval(*(fixed(value, decimals) for value in values))

        for name, mean in means.items():
            value = (
                NO_VALUE if mean.rmst is None else cell(mean.rmst, mean.rmst_low, mean.rmst_high)
            )
            gap = mean.rmst_difference
            compared = [cell(gap.coef, gap.low, gap.high), p_value(gap.p)] if gap else ["", ""]
            rows.append([self.names[name], value, *compared])
        header = [self.heading, "Mean time (95% CI)", "Difference (95% CI)", "P"]
        width, legend = 2, "CI, confidence interval."
        if any(row[2] for row in rows):
            width, legend = 4, f"{legend} A difference is from the first group."
        title = f"Restricted mean survival to {number_text(self.result.rmst_time)}{self.split}"
        yield Table(title, header[:width], [row[:width] for row in rows], self._of_either, legend)

    def _figure(
        self,
        title: str,
        points: Mapping[str, Sequence[Point | Rise]],
        measure: str,
        notes: list[str],
        test: str,
    ) -> Iterator[Figure]:
        groups, is_exact = self.result.groups, self.context.min_cell == 1
        lines = [
            drawing.Steps(self.names[name], [*map(attrs.astuple, each)], groups[name].at_risk or [])
            for name, each in points.items()
            if each
        ]
        if not lines:
            return
        more = []
        if len(lines) <= drawing.MOST_BANDS:
            more.append("Bands are pointwise 95% confidence intervals.")
        if not is_exact:
            more.append(
                "To protect patients, a curve is published at some times only. It is right where "
                f"it steps, and can be too {'low' if self.other else 'high'} in between."
            )
        if any(tick.rows is None for line in lines for tick in line.at_risk):
            more.append(f"{HIDDEN} Suppressed.")
        if len(lines) < len(groups):
            more.append("A suppressed group has no curve.")
        chart = drawing.Chart(lines, self.time, measure, test, is_exact, rises=bool(self.other))
        yield Figure(title, functools.partial(drawing.draw, chart), [*notes, *more], drawing.SIZE)


def _medians(group: Curve) -> tuple[float | None, ...]:
    return group.median, group.median_low, group.median_high


def _cells(group: Curve, decimals: int) -> list[str]:
    events = group.events
    if group.causes and events is not None:
        events = None if group.causes.competing is None else events + group.causes.competing
    median = interval(*("NR" if m is None else fixed(m, decimals) for m in _medians(group)))
    shares = _percentages(group, group.at, group.at_low, group.at_high)
    return [count(group.rows), count(events), HIDDEN if group.suppressed else median, *shares]


def _percentages(group: Curve, *shares: _Shares) -> Iterator[str]:
    ended = [tick.time for tick in group.at_risk or () if tick.rows == 0]
    for key, share in shares[0].items():
        if share is None:
            yield NO_VALUE if float(key) in ended else HIDDEN
        else:
            values = (each[key] for each in shares)
            yield interval(*(NO_VALUE if s is None else percent(100 * s) for s in values))


def _with_asked(kind: type[_P], points: Sequence[_P] | None, *shares: _Shares) -> list[_P]:
    by_time = {point.time: point for point in points or ()}
    for key in shares[0]:
        if len(values := [value for each in shares if (value := each[key]) is not None]) == 3:
            by_time[float(key)] = kind(float(key), *values)
    return [by_time[time] for time in sorted(by_time)]


def _falls(group: Curve) -> list[Point]:
    return _with_asked(Point, group.curve, group.at, group.at_low, group.at_high)


def _rises(group: Curve) -> list[Rise]:
    if (causes := group.causes) is None:
        return []
    shares = causes.incidence, causes.incidence_low, causes.incidence_high
    return _with_asked(Rise, causes.incidence_curve, *shares)
