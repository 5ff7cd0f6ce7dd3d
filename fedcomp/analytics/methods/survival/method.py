"""`survival`: curves of survival and of incidence, restricted means, and tests of groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.regress import propensity
from fedcomp.analytics.methods.regress.results import Weighting
from fedcomp.analytics.methods.survival import comparing, document, weighting
from fedcomp.analytics.methods.survival.curves import Estimator, restricted
from fedcomp.analytics.methods.survival.life import Life
from fedcomp.analytics.methods.survival.results import Curves
from fedcomp.analytics.methods.survival.timeline import Sizes, Timeline
from fedcomp.analytics.models import course, fitting, weights
from fedcomp.analytics.models.course import Course
from fedcomp.analytics.models.likelihood import RowWeights
from fedcomp.analytics.models.model import Model, expect
from fedcomp.analytics.notices import METHOD, RULE
from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, each, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call, number_text
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.spelling import LARGEST

ALL = "all"
MAX_TIMES_ASKED = 100


@attrs.frozen(eq=False)
class _Columns:
    """`outcomes` are the event and any competing one, as they were written."""

    time: Variable
    outcomes: list[Variable]
    entry: Variable | None
    by: Variable | None
    weights: Variable | None
    treatment: Model | None

    @property
    def of_course(self) -> tuple[Variable, Variable, Variable | None, Variable | None]:
        event, *competing = (outcome.as_event() for outcome in self.outcomes)
        return self.time, event, self.entry, next(iter(competing), None)

    @property
    def groups(self) -> dict[str, Node]:
        return self.by.groups() if self.by else {ALL: EVERYONE}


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
    entry: str | None = options.expression("when each row comes under follow-up, if not at 0", "T")
    competing: str | None = options.expression(
        "an event that rules out the first, whose cumulative incidence is then given", "CONDITION"
    )
    rmst: float | None = options.number("give the mean time free of events, up to T", "T")
    iptw: str | None = propensity.formula_option()
    estimand: str | None = propensity.estimand_option()
    trim: float | None = propensity.trim_option()
    weights: str | None = propensity.weights_option()

    def __attrs_post_init__(self) -> None:
        propensity.check_options(self.iptw, self.estimand, self.trim, self.weights)
        if len(self.at) > MAX_TIMES_ASKED or not all(0 <= time < LARGEST for time in self.at):
            raise InvalidValueError(f"`at` is a list of up to {MAX_TIMES_ASKED} times, from 0 on.")
        if self.rmst is not None and not 0 < self.rmst < LARGEST:
            raise InvalidValueError("`rmst` is a time after 0.")

    def _columns(self, scope: Scope) -> _Columns:
        by = None if self.by is None else scope.variable(self.by, "by", is_category=True)
        time, outcomes = scope.variable(self.time, "time"), [scope.variable(self.event, "event")]
        entry, treatment = None if self.entry is None else scope.variable(self.entry, "entry"), None
        for variable in filter(None, [time, entry]):
            if variable.levels is not None:
                raise InvalidValueError(f"A time is a number, and {variable.name} is a category.")
        if self.competing is not None:
            outcomes.append(scope.variable(self.competing, "competing"))
        if self.iptw:
            expect(scope, formula := propensity.read_formula(self.iptw))
            treatment = Model(scope, formula, propensity.FAMILY)
            by = by or _arms(treatment.label)
        sampling = weights.column_of(scope, self.weights)
        return _Columns(time, outcomes, entry, by, sampling, treatment)

    def declare(self, scope: Scope) -> Declaration:
        columns = self._columns(scope)
        (time, event, entry, competing), treatment = columns.of_course, columns.treatment
        by, is_weighted = [*filter(None, [columns.by])], bool(treatment or columns.weights)
        queries: list[type[Query[Any]]] = [Counts]
        queries += times.queries_for(time.node, entry.node if entry else None)
        if is_weighted:
            queries += [weights.WeightSums, weights.Dominance]
            queries += [weighting.RunWeights, weighting.CurveErrors]
            queries += propensity.queries_of(treatment) if treatment else [Moments]
        if is_weighted or self.rmst:
            queries.append(weighting.Errors)
        roles = {"entry": entry, "competing": competing, "weights": columns.weights}
        given: list[Any] = [[role, variable.node] for role, variable in roles.items() if variable]
        needs = [time, *columns.outcomes, *filter(None, [entry, columns.weights])]
        if treatment:
            given.append(["iptw", treatment.meaning])
            needs += treatment.needs
        more = {
            "from each patient's entry": entry,
            "with a competing event": competing,
            "with its restricted mean": self.rmst,
            "with weights from a column": columns.weights,
            "with weights from a propensity model": treatment,
        }
        return Declaration(
            words=", ".join(["follows the time until an event", *(t for t in more if more[t])]),
            queries=[*dict.fromkeys(queries)],
            needs=needs,
            groups_by=by,
            # The balance table has sums by arm.
            sums_by=[*dict.fromkeys([*by, treatment.label])] if treatment else None,
            meaning=[event.node, [[*each.groups().values()] for each in by], *given],
            only_counts=not is_weighted,
            refuses_repeats=True,
            holds=course.roles(*columns.of_course) | (treatment.holds if treatment else {}),
            spans={time.node: [*self.at, *filter(None, [self.rmst])]}
            | (treatment.spans if treatment else {}),
        )

    def run(self, bound: Bound) -> Steps[Curves]:
        if bound.has_repeats:
            raise InvalidValueError(
                "Some patients have several rows, and a curve and its test take each row for "
                "another patient. Choose one row for each with `where`, or fit a Cox model, whose "
                "errors allow for it."
            )
        columns, limits = self._columns(bound.scope), bound.limits
        time, event, entry, competing = columns.of_course
        followed, among = Course.of(*columns.of_course), bound.patients
        sizes, _ = yield from together(
            [_sizes(bound, columns), course.check(among, *columns.of_course)]
        )
        is_open = _which_have_curves(bound, sizes, bool(self.iptw or self.weights))
        bins, (row_weights, balance) = yield from together(
            [
                followed.find(among, limits.min_cell, each_exactly=True),
                self._weigh(bound, columns, [name for name in is_open if sizes[name].rows]),
            ]
        )
        at = {number_text(each): significant(each, 10) for each in self.at}
        until = significant(self.rmst, 10) if self.rmst else None
        asked = {*at.values(), *filter(None, [until])}
        timeline = Timeline(
            limits, followed, time.node, entry.node if entry else None, bins, sorted(asked)
        )
        counts = yield from followed.count(among, [*columns.groups.values()], timeline.edges)
        estimator, groups, tasks = Estimator(bound, timeline, at, until), {}, {}
        for (name, condition), counted in zip(columns.groups.items(), counts, strict=True):
            groups[name] = weighting.Group(among, condition, followed, timeline.edges, row_weights)
            tasks[name] = done(estimator.suppressed(sizes[name]))
            if name in is_open:
                tasks[name] = estimator.estimate(groups[name], sizes[name], counted)
        found = yield from each(tasks)
        used, test = [name for name in groups if sizes[name].rows], None
        lives = [life for name in used if (life := found[name].life)]
        if len(lives) == len(used) > 1:
            test = yield from _compare([groups[name] for name in used], lives)
        if not (is_exact := bool(bins.is_one_value[bins.counts[0] > 0].all())):
            _note_bins(bound, timeline.is_binned)
        if row_weights and not limits.are_off:
            is_exact = False
            text = f"Weights are summed over {limits.min_cell} patients or more at a time"
            bound.note(RULE, f"{text}, so the weighted figures are approximate.")
        return Curves(
            time=time.name,
            time_label=time.label,
            event=event.name,
            event_label=event.label,
            by=columns.by.name if columns.by else None,
            by_label=columns.by.label if columns.by else None,
            groups={
                name: attrs.evolve(
                    one.curve, mean=restricted(one.mean, found[used[0]].mean) if until else None
                )
                for name, one in found.items()
            },
            logrank=test and about(test, *(size.rows for size in sizes.values())),
            exact=is_exact,
            entry=entry.name if entry else None,
            entry_label=entry.label if entry else None,
            competing=competing.name if competing else None,
            competing_label=competing.label if competing else None,
            rmst_time=self.rmst and about(self.rmst, bound.size),
            weights=columns.weights.name if columns.weights else None,
            iptw=balance and about(balance, bound.size),
        )

    def _weigh(
        self, bound: Bound, columns: _Columns, names: Sequence[str]
    ) -> Steps[tuple[RowWeights | None, Weighting | None]]:
        found: RowWeights | None = None
        balance = None
        if columns.weights:
            found = yield from weights.read_weights(bound, columns.weights)
        if columns.treatment:
            fitted = yield from fitting.fit_model(bound, columns.treatment)
            found, balance = yield from propensity.weigh(
                bound, fitted, str(self.iptw), self.estimand, self.trim
            )
        if found and names and not bound.limits.are_off:
            groups, no_terms = [columns.groups[n] for n in names], Basis.standardising([], [])
            yield from weights.refuse_dominance(bound, found, no_terms, groups, len(groups))
        return found, balance


def _arms(treatment: Variable) -> Variable:
    if treatment.levels or treatment.is_condition:
        return treatment
    return attrs.evolve(treatment, levels=("0", "1"), value=treatment.node)


def _sizes(bound: Bound, columns: _Columns) -> Steps[dict[str, Sizes]]:
    outcomes, groups = columns.outcomes, columns.groups
    events = [outcome.as_event() for outcome in outcomes]
    faults = [call("not", call("in", outcome.node, 0, 1)) for outcome in outcomes]
    counts, [others] = yield from together(
        [
            ask(Counts(bound.patients, [EVERYONE, *(e.node for e in events)], groups.values())),
            ask(Counts(bound.patients, faults)),
        ]
    )
    for outcome, event, count in zip(outcomes, events, others, strict=True):
        if count and outcome.levels:
            raise outcome.unnamed_level_error()
        if count:
            raise InvalidValueError(
                f"The event is 0 or 1, and {event.name} has other values. Give a condition, such "
                f"as '{event.name}==2'."
            )
    if columns.by and sum(line[0] for line in counts) != bound.size:
        if columns.by.is_open:
            raise columns.by.unnamed_level_error()
        raise InvalidValueError(f"{columns.by.name} has other values than 0 and 1.")
    return {name: Sizes(*line) for name, line in zip(groups, counts, strict=True)}


def _which_have_curves(bound: Bound, sizes: dict[str, Sizes], is_weighted: bool) -> list[str]:
    """The sums of weights of all the groups but a thin one would give that one's."""
    limits, rows = bound.limits, [size.rows for size in sizes.values()]
    names = [name for name in sizes if not any(map(limits.is_thin, sizes[name].listed))]
    is_summed = dict(zip(sizes, limits.summable(rows), strict=True))
    kept = [name for name in names if not is_weighted or is_summed[name] or not sizes[name].rows]
    if kept != names:
        text = f"A second group has no curve, whose weights would give those of {limits.few}."
        bound.note(RULE, text)
    return kept


def _compare(groups: Sequence[weighting.Group], lives: Sequence[Life]) -> Steps[Test | None]:
    followed, is_weighted = groups[0].course, groups[0].weights is not None
    name = "cause-specific log-rank" if followed.competing else None
    if is_weighted:
        return comparing.robust_logrank(groups, lives, f"robust {name or 'log-rank'}")
    if followed.competing and not followed.entry:
        return done(comparing.gray(lives))
    return done(comparing.logrank(lives, name))


def _note_bins(bound: Bound, is_binned: bool) -> None:
    if not is_binned:
        bound.note(METHOD, "There are so many different times that close ones are put in bins.")
        return
    bound.note(
        RULE,
        "The figures are approximate: the times are made from several columns, so the sites open "
        f"them only in bins of about {bound.limits.bin_size} patients.",
        "A column of the files, or days(a, b) of two, is exact.",
    )
