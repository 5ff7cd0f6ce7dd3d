"""Makes up the patients of a study, with enough of them in each set that an analysis uses."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from fedcomp.analytics.engine.planning import Planned, StudyPlan
from fedcomp.analytics.rehearsal.rows import Maker, Patients, joined, take
from fedcomp.analytics.rehearsal.survey import SITE, Survey, key_of
from fedcomp.analytics.rehearsal.tuning import Tuner
from fedcomp.analytics.study.binding import CONDITIONS
from fedcomp.analytics.study.variables import Holds
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Call, Name, Node, call, walk
from fedcomp.expressions.sources import EVERYONE, columns_in, has
from fedcomp.tables.links import MAIN

MAX_CELLS = 20_000_000
_PATIENTS, _A_SITE, _A_TERM = 600, 30, 15
# The patients in the smallest set, as a multiple of min_cell.
_A_SET = 8
_CLUSTERS = 30
_WITH_GAPS = 0.08


@attrs.frozen(eq=False)
class Cohort:
    """`mistakes` has what no patient could be made to meet."""

    survey: Survey
    patients: Patients
    mistakes: list[str]


def _parts(node: Node) -> list[Node]:
    if isinstance(node, Call) and node.function == "and":
        return [part for each in node.arguments for part in _parts(each)]
    return [] if node == EVERYONE else [node]


def _is_of_kind(node: Node, kind: Holds) -> Node:
    if kind == Holds.FLAG:
        return call("in", node, 0, 1)
    if kind == Holds.TIME:
        return call(">=", node, 0)
    return call("==", node, call("floor", call("abs", node)))


def _rules_of(planned: Planned, survey: Survey) -> Iterator[Node]:
    """Tells the survey of an analysis's uses, and gives what has to hold in its rows."""
    declared = planned.declaration
    for variable in planned.variables:
        survey.learn(node := survey.translate(variable.node))
        if variable.levels is None and isinstance(node, Call):
            gaps = [call("missing", Name(key)) for key in sorted(columns_in(node))]
            yield functools.reduce(functools.partial(call, "or"), gaps, has(node))
        if variable in declared.may_lack:
            survey.learn(call("missing", node))
    for node, kind in declared.holds.items():
        if isinstance(kind, Holds):
            survey.expect(survey.translate(node), kind)
            yield _is_of_kind(survey.translate(node), kind)
        else:
            survey.restrict(survey.translate(node), kind)
            yield call("in", survey.translate(node), *kind)
    for node, values in declared.spans.items():
        for value in values:
            survey.pass_through(survey.translate(node), value)
    for name in declared.clusters:
        column = survey.column(name)
        if not (column.rule.type or column.is_number or survey.schema.is_id(name)):
            column.words = [f"group {number + 1}" for number in range(_CLUSTERS)]


def _sets_of(planned: Planned, survey: Survey) -> Iterator[Node]:
    """The parts of an analysis's patients that have to be large enough, if they can exist."""
    for variable in planned.variables:
        node = survey.translate(variable.node)
        is_flag = (
            variable.is_condition or planned.declaration.holds.get(variable.node) == Holds.FLAG
        )
        yield from (call("==", node, index) for index in range(len(variable.levels or ())))
        yield from (node, call("not", node)) if is_flag else [has(node)]
        # A step of a formula that only one patient takes would set that patient apart.
        for part, _ in walk(variable.node):
            match part:
                case Call("min" | "max", (left, right, *_)):
                    sides: list[Node] = [call("<", left, right), call(">", left, right)]
                case Call("coalesce", (first, *_)):
                    sides = [has(first), call("missing", first)]
                case Call(function) if function in CONDITIONS:
                    sides = [part, call("not", part)]
                case _:
                    continue
            yield from map(survey.translate, sides)


def _surveyed(plan: StudyPlan) -> tuple[Survey, list[Node], list[Node]]:
    """Also gives the rules for every row of a file, and those for the rows that are included."""
    survey = Survey(plan)
    for name in plan.columns:
        survey.column(name)
    for condition in (*plan.criteria, *(each.where for each in plan.analyses.values())):
        survey.learn(survey.translate(condition))
        survey.expect(survey.translate(condition), Holds.FLAG)
    of_analyses: list[Node] = [
        call("or", call("not", survey.translate(planned.where)), rule)
        for planned in plan.analyses.values()
        for rule in _rules_of(planned, survey)
    ]
    for rule in (rules := [*survey.rules]):
        survey.learn(rule)
    for index, site in enumerate(plan.sites):
        for name, own in plan.schema.at(site).columns.items() if site in plan.schema.sites else ():
            for level, codes in enumerate((own.levels or {}).values()):
                if not codes:
                    lacks = call("!=", Name(key_of(MAIN, name)), level)
                    rules.append(call("or", call("!=", Name(SITE), index), lacks))
    for column in survey.columns.values():
        column.settle_range()
    Tuner(survey).tune()
    return survey, rules, of_analyses


class _Recruiter:
    def __init__(self, plan: StudyPlan, seed: int, least: int) -> None:
        self.survey, of_files, of_analyses = _surveyed(plan)
        self.maker, self._least = Maker(self.survey, seed), least
        self._rules, self.analyses_rules = self._keepable(of_files), self._keepable(of_analyses)
        self.patients = self.maker.draw(0)
        self._is_possible = functools.cache(self._can_meet)

    def _keepable(self, rules: Sequence[Node]) -> list[Node]:
        """A rule that cannot be kept is broken, so that the run says what is wrong."""
        kept: list[Node] = [call("coalesce", rule, 1) for rule in dict.fromkeys(rules)]
        return kept if self._can_meet(kept) else [rule for rule in kept if self._can_meet([rule])]

    def _can_meet(self, conditions: Sequence[Node]) -> bool:
        return len(self.maker.meeting(conditions, self._least)[SITE]) > 0

    def count(self, conditions: Sequence[Node]) -> int:
        read = self.maker.reader(self.patients)
        return int(np.all([is_true(read(each)) for each in (EVERYONE, *conditions)], axis=0).sum())

    def provide(self, conditions: Sequence[Node], wanted: int) -> int:
        """Adds patients until so many meet the conditions, if it can. Returns how many do."""
        found, last = self.count(conditions), columns_in(conditions[-1]) if conditions else set()
        # A contradiction is mostly within a few columns, and is found sooner among those alone.
        nearest = tuple(each for each in conditions if columns_in(each) <= last)
        for _ in range(3):
            if found >= wanted or not (found or self._is_possible(nearest)):
                break
            # A handful, added for one purpose, could be a set that the rules find too small.
            added = self.maker.meeting(
                [*self._rules, *conditions], max(wanted - found, self._least)
            )
            if not len(added[SITE]):
                break
            self.patients, found = joined(self.patients, added), found + len(added[SITE])
        return found

    def leave_gaps(self, criteria: Sequence[Node]) -> None:
        """The same patients lack every column that has a missing code, so no sets nearly agree."""
        count, selecting = len(self.patients[SITE]), set[str]().union(*map(columns_in, criteria))
        with_gaps = self.maker.random.random(count) < _WITH_GAPS
        for key, column in self.survey.columns.items():
            is_free = key in self.patients and column.table == MAIN and key not in selecting
            if is_free and column.rule.missing and not column.words:
                self.patients[key][with_gaps] = np.nan


def make_up(plan: StudyPlan, seed: int, at_each_site: int | None = None) -> Cohort:
    """Each site includes about `at_each_site` patients, or more if a small set needs them."""
    least, sites = _A_SET * max(plan.limits.min_cell, 5), len(plan.sites)
    size = sites * at_each_site if at_each_site else max(_PATIENTS, 3 * least, _A_SITE * sites)
    if max(size, 3 * least) * (1 + len(plan.columns) + 10 * len(plan.schema.linked)) > MAX_CELLS:
        raise InvalidValueError(f"A rehearsal makes up at most {MAX_CELLS:,} values.")
    recruiter = _Recruiter(plan, seed, least)
    survey, mistakes = recruiter.survey, []
    criteria = [survey.translate(each) for each in plan.criteria]
    included = [*recruiter.analyses_rules, *(part for each in criteria for part in _parts(each))]
    is_possible = recruiter.provide(included, size)
    for index, text in enumerate(plan.file.include):
        earlier = [part for each in criteria[:index] for part in _parts(each)]
        recruiter.provide([*earlier, call("not", criteria[index])], least)
        meeting = [*recruiter.analyses_rules, *earlier, *_parts(criteria[index])]
        if not is_possible and not recruiter.provide(meeting, least):
            mistakes.append(
                f"No patient could be made up who meets the criterion {text!r}. It may contradict "
                "itself, an earlier criterion, a column's bounds, or what an analysis needs."
            )
            break
    for name, planned in plan.analyses.items() if is_possible else ():
        declared, where = planned.declaration, survey.translate(planned.where)
        needed = [*declared.needs, *declared.groups_by]
        chosen = [*included, *_parts(where)]
        usable = [*chosen, *(has(survey.translate(each.node)) for each in needed)]
        terms = sum(len(each.levels or "x") for each in needed)
        if not recruiter.provide(usable, max(3 * least, _A_TERM * terms)):
            if not recruiter.count(chosen):
                mistakes.append(
                    f"analyses.{name}: No patient could be made up who meets its `where`. It may "
                    "contradict itself, a criterion, or a column's bounds."
                )
            continue
        for part in dict.fromkeys(_sets_of(planned, survey)):
            recruiter.provide([*usable, part], least)
        if where != EVERYONE:
            recruiter.provide([*included, call("not", where)], least)
    recruiter.leave_gaps(criteria)
    patients = recruiter.maker.without_ties(recruiter.patients)
    order = recruiter.maker.random.permutation(len(patients[SITE]))
    return Cohort(survey, take(patients, order), mistakes)
