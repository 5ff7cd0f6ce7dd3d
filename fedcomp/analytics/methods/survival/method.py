"""`survival`: Kaplan-Meier curves and the log-rank test, from counts alone."""

from __future__ import annotations

from typing import ClassVar

import attrs
import numpy as np

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.survival import document
from fedcomp.analytics.methods.survival.curves import Timeline, logrank
from fedcomp.analytics.methods.survival.results import Curves
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.search import Times, significant
from fedcomp.analytics.queries.steps import Steps, ask_all
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Holds
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import call
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.spelling import LARGEST

ALL = "all"
MAX_TIMES_ASKED = 100


@attrs.frozen(kw_only=True)
class Survival(Method[Curves]):
    kind: ClassVar[str] = "survival"
    result_type: ClassVar[type] = Curves
    methods_sentence = staticmethod(document.methods_sentence)
    document = staticmethod(document.document)

    time: str = options.expression(
        "the length of follow-up: a column or an expression", required=True
    )
    event: str = options.expression(
        "a column of 0 and 1, or a condition such as 'status==2'", required=True
    )
    by: str | None = options.expression(
        "compare the groups of a column, or of a condition", "COLUMN"
    )
    at: tuple[float, ...] = options.number_list("times at which to give the survival", "T,U")

    def declare(self, scope: Scope) -> Declaration:
        if len(self.at) > MAX_TIMES_ASKED or not all(0 <= time < LARGEST for time in self.at):
            raise InvalidValueError(f"`at` is a list of up to {MAX_TIMES_ASKED} times, from 0 on.")
        by = [] if self.by is None else [scope.variable(self.by, "by", is_category=True)]
        time, outcome = scope.variable(self.time, "time"), scope.variable(self.event, "event")
        if time.levels is not None:
            raise InvalidValueError(f"A time is a number, and {time.name} is a category.")
        return Declaration(
            words="follows the time until an event",
            queries=[Counts, Times],
            needs=[time, outcome],
            groups_by=by,
            meaning=[outcome.as_event().node, [[*each.groups().values()] for each in by]],
            only_counts=True,
            holds={time.node: Holds.TIME, outcome.as_event().node: Holds.FLAG},
            spans={time.node: self.at},
        )

    def run(self, bound: Bound) -> Steps[Curves]:
        (time, outcome), among = bound.declaration.needs, bound.patients
        by, event = next(iter(bound.declaration.groups_by), None), outcome.as_event()
        if bound.has_repeats:
            raise InvalidValueError(
                "Some patients have several rows, and a curve and its test take each row for "
                "another patient. Choose one row for each with `where`, or fit a Cox model, whose "
                "errors allow for it."
            )
        groups, tied = by.groups() if by else {ALL: EVERYONE}, times.tied(time.node)
        faults = [call("<", tied, 0), call("not", call("in", outcome.node, 0, 1))]
        sizes, [[negative, neither]] = yield from ask_all(
            [Counts(among, [EVERYONE, event.node], groups.values()), Counts(among, faults)]
        )
        if negative:
            raise InvalidValueError(f"{time.name} has negative values, so it is no time.")
        if neither and outcome.levels:
            raise outcome.unnamed_level_error()
        if neither:
            raise InvalidValueError(
                f"The event is 0 or 1, and {event.name} has other values. Give a condition, such "
                f"as '{event.name}==2'."
            )
        if by and sum(size for size, _ in sizes) != bound.size:
            raise by.unnamed_level_error()
        bins = yield from times.find_times(among, tied, event.node, each_exactly=True)
        timeline = Timeline(bound, time.node, bins, {t: significant(t, 10) for t in self.at})
        through = yield from times.count_through(
            among, tied, event.node, [*groups.values()], timeline.edges
        )
        if not (is_exact := bool(np.all(bins.is_one_value[bins.counts[0] > 0]))):
            bound.note(METHOD, "There are so many different times that close ones count as tied.")
        counts = [count for own in sizes for count in own]
        test = None
        if by and not any(map(bound.limits.is_thin, counts)):
            test = about(logrank(timeline.in_bins(through)), *(size for size, _ in sizes))
        return Curves(
            time=time.name,
            time_label=time.label,
            event=event.name,
            event_label=event.label,
            by=by.name if by else None,
            by_label=by.label if by else None,
            groups={
                name: timeline.curve(size, events, counted)
                for name, (size, events), counted in zip(groups, sizes, through, strict=True)
            },
            logrank=test,
            exact=is_exact,
        )
