"""A whole study, as every site runs it: count, settle the sets, analyse, and pass the gate."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fedcomp.analytics.engine import comparing
from fedcomp.analytics.engine.driver import Permit, SiteFailedError, attempt, under
from fedcomp.analytics.engine.grouping import Grouping
from fedcomp.analytics.engine.passing import Finished, Inspected, pass_the_gate
from fedcomp.analytics.engine.planning import Planned, StudyPlan
from fedcomp.analytics.engine.results import StudyOutcome
from fedcomp.analytics.engine.uses import grouping_of, main_set, splits_of, uses_of
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.notices import DOUBT, RULE, Notice, WithheldError
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import INCLUDED, Patients, Selection
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, each, together
from fedcomp.analytics.rules import leverage, sets, splits, twins
from fedcomp.analytics.rules.census import Extent, Flow, Gaps, HowMany, WhatIsMissing
from fedcomp.analytics.rules.gate import counts_in
from fedcomp.analytics.rules.sets import Conflicts, History, Use
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import CohortError, InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import columns_in


def _all_named(planned: Planned, among: Patients) -> Steps[list[Variable]]:
    drafted = [each for each in planned.variables if each.is_open and each.value is None]
    if not drafted:
        return []
    unnamed = [call("==", each.node, len(each.levels or ())) for each in drafted]
    [counts] = yield from ask(Counts(among, unnamed))
    return [each for each, count in zip(drafted, counts, strict=True) if not count]


class Program:
    """`errors` has what stopped each analysis that has no result. `finished` grows as they end."""

    def __init__(self, plan: StudyPlan, history: History | None) -> None:
        self._plan, self._limits, self._history = plan, plan.limits, history
        self._rules = Permit("", frozenset(plan.columns))
        self._first_names = twins.first_names(plan.schema, plan.columns)
        self._gaps: dict[Variable, Gaps] = {}
        self._extents: dict[Patients, Extent] = {}
        self._among: dict[tuple[str, str | None], Patients] = {}
        self.errors: dict[str, Exception] = {}
        self.finished: list[str] = []

    @property
    def _going(self) -> dict[str, Planned]:
        return {name: own for name, own in self._plan.analyses.items() if name not in self.errors}

    def steps(self) -> Steps[StudyOutcome]:
        flow, counted_first, _ = yield from together(
            [
                self._count_flow(),
                each({n: self._count(own) for n, own in self._going.items()}),
                under(self._rules, self._history.survey()) if self._history else done(None),
            ]
        )
        self._keep_errors(counted_first)
        conflicts = yield from under(self._rules, self._settle())
        going = self._going
        named = (v for own in going.values() for v in own.named)
        raw = {v.name: v for v in (*self._plan.scope.variables, *named) if v.value is None}
        compared = comparing.compare(
            {variable: self._gaps[variable] for variable in raw.values()},
            len(self._plan.sites),
            self._limits,
        )
        checking = under(self._rules, compared)
        analysing = each({name: self._analyse(own) for name, own in going.items()})
        comparison, results = yield from together([checking, analysing])
        self._keep_errors(results)
        if self._history:
            self._history.finish()
        extents = [*self._extents.values()]
        inspected = Inspected(flow, self._gaps, extents, comparison, conflicts)
        finished = {name: results[name] for name in self._going}
        return pass_the_gate(self._plan, inspected, finished, self.errors)

    def _keep_errors(self, outcomes: dict[str, Any]) -> None:
        for name, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                self.errors[name] = self._explained(outcome)

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, SiteFailedError):
            return error
        site = "A site" if error.site is None else self._plan.sites[error.site]
        return SiteFailedError(f"{site} could not read or work out its part. Its own log says why.")

    def _learn(self, variables: Sequence[Variable], sets: Sequence[Patients]) -> Steps[None]:
        raw = {variable.name: variable.node for variable in variables if variable.value is None}

        def gaps_of(variable: Variable) -> Steps[Gaps]:
            names = sorted(columns_in(variable.node)) if variable.value is not None else []
            return ask(WhatIsMissing(INCLUDED, variable.node, tuple(raw[name] for name in names)))

        gaps, extents = yield from together(
            [
                each({variable: gaps_of(variable) for variable in variables}),
                each({among: ask(HowMany(among, self._plan.sites)) for among in sets}),
            ]
        )
        self._gaps |= gaps
        self._extents |= extents

    def _count_flow(self) -> Steps[list[tuple[int, int]]]:
        plan = self._plan
        counting = [ask(Flow(INCLUDED, len(plan.criteria))), self._learn(plan.scope.variables, [])]
        try:
            permit = attrs.evolve(self._rules, names_sites=True)
            flow, _ = yield from under(permit, together(counting))
        except SiteFailedError as error:
            raise self._explained(error) from None
        return list(flow)

    def _count(self, planned: Planned) -> Steps[Exception | None]:
        """Reads every column that the analysis will, so that a site's fault comes up here."""
        chosen = Patients((Selection(planned.where),), in_full=True)
        wanted = [chosen, main_set(planned), *(use.among for use in uses_of(planned))]
        variables = [*planned.named, *planned.variables]
        permit = attrs.evolve(self._rules, task=planned.name, names_sites=True)

        def count() -> Steps[None]:
            yield from under(permit, self._learn(variables, wanted))
            self._require_enough(planned, self._extents[main_set(planned)])

        return attempt(count)

    def _require_enough(self, planned: Planned, extent: Extent) -> None:
        limits = self._limits
        for variable in (*planned.declaration.needs, *planned.declaration.groups_by):
            # That a study includes nobody, and not a few, could tell of the one at whom it aims.
            gaps = self._gaps[variable]
            if variable.value is None and not gaps.present and limits.is_enough(gaps.missing):
                raise InvalidValueError(f"{variable.name} has no values.")
        if not limits.is_enough(extent.size):
            few = "no patients" if limits.are_off else limits.few
            raise WithheldError(f"The analysis would have {few}.")
        if (sites := self._sites_counting(extent)) < limits.min_clients:
            lacking = [site for site in self._plan.sites if site not in extent.sites]
            raise CohortError(
                f"Refused: the analysis needs at least {limits.min_clients} contributing sites, so "
                f"that it shows no site's own figures, and has {sites}. A site counts if it has "
                "more than one patient with all that the analysis needs."
                + (f" There is none at {', '.join(lacking)}." if lacking else "")
            )

    def _sites_counting(self, extent: Extent) -> int:
        return len(extent.sites) if self._limits.are_off else extent.with_several

    def _narrowest(self, planned: Planned, use: Use) -> Use:
        """A column that no row lacks is described over the analysis's own set."""
        main = main_set(planned)
        is_whole = self._extents[use.among].size == self._extents[main].size
        return attrs.evolve(use, among=main) if is_whole and use.subject else use

    def _summed_over(self, use: Use, settled: Patients) -> Patients:
        if use.subject:
            return settled
        added = (each for each in settled.selections if each not in use.among.selections)
        return main_set(self._plan.analyses[use.analysis]) & Patients(tuple(added))

    def _settle(self) -> Steps[Conflicts]:
        in_order = sorted(self._going.values(), key=lambda own: not own.method.primary)
        found = [split for own in in_order for split in splits_of(own)]
        alike = yield from splits.conflicts(found, self._first_names, self._limits)
        self.errors |= {name: WithheldError(reason) for name, reason in alike.items()}
        going = self._going
        within = Grouping(self._gaps, self._first_names).of([*going.values()])
        uses = [
            attrs.evolve(self._narrowest(planned, use), within=within[name])
            for name, planned in going.items()
            for use in uses_of(planned)
        ]
        settled = yield from sets.settle(uses, self._first_names, self._limits)
        now = [attrs.evolve(use, among=among) for use, among in settled.among.items()]
        summed = {use: self._summed_over(use, among) for use, among in settled.among.items()}
        changed = [among for among in summed.values() if among not in self._extents]
        kept = (own for name, own in going.items() if name not in settled.withheld)
        all_uses = [*now, *(use for own in kept for use in grouping_of(own))]
        check = self._history.check(all_uses, self._limits) if self._history else done(Conflicts())
        conflicts: Conflicts = (yield from together([self._learn([], changed), check]))[1]
        for reasons in (settled.withheld, conflicts.withheld):
            self.errors |= {name: WithheldError(reason) for name, reason in reasons.items()}
        self._among = {(use.analysis, use.subject): among for use, among in summed.items()}
        for use, others in settled.because.items():
            before = self._extents[self._summed_over(use, use.among)]
            if self._extents[summed[use]].size < before.size:
                going[use.analysis].scope.notices[self._why_left_out(use, others)] = None
        for use, nodes in settled.not_imputed.items():
            planned = going[use.analysis]
            planned.scope.notices[self._why_not_imputed(planned, nodes)] = None
        return conflicts

    def _why_not_imputed(self, planned: Planned, nodes: Sequence[Node]) -> Notice:
        names = {each.node: each.name for each in planned.declaration.may_lack}
        return Notice(
            RULE,
            f"The few patients who lack {' or '.join(names[node] for node in nodes)} are left out. "
            "The differences between imputations would otherwise describe them.",
        )

    def _why_left_out(self, use: Use, others: list[str]) -> Notice:
        of = "the analysis" if use.subject is None else use.subject
        other = [name for name in dict.fromkeys(others) if name != use.analysis]
        who = f"that {' or '.join(other)} needs" if other else "that a related column needs"
        return Notice(
            RULE,
            f"A few patients are left out of {of}, and count as missing, because they lack a value "
            f"{who}. The difference between the two would otherwise describe them.",
            column=use.subject,
        )

    def _analyse(self, planned: Planned) -> Steps[Finished | Exception]:
        def analyse() -> Steps[Finished]:
            bound, declared = self._bound(planned), planned.declaration
            allowed = {
                bound.patients,
                *(n.among for n in bound.described.values() if n is not None),
            }
            queries: list[type[Query[Any]]] = [*declared.queries, leverage.StandsApart]
            permit = Permit(planned.name, planned.columns, queries, allowed)
            rules = attrs.evolve(self._rules, task=planned.name)
            checks = under(rules, together(self._leverage_checks(planned, bound)))
            naming = under(rules, _all_named(planned, bound.patients))
            running = under(permit, planned.method.run(bound))
            _, named, body = yield from together([checks, naming, running])
            chosen = self._extents[Patients((Selection(planned.where),), in_full=True)].size
            return Finished(self._extents[bound.patients], chosen, body, [*counts_in(body)], named)

        outcome = yield from attempt(analyse)
        self.finished.append(planned.name)
        return outcome

    def _bound(self, planned: Planned) -> Bound:
        extent = self._extents[self._among.get((planned.name, None), main_set(planned))]
        self._require_enough(planned, extent)
        notices, limits, described = planned.scope.notices, self._limits, {}
        held_back = []
        if lacking := [site for site in self._plan.sites if site not in extent.sites]:
            text = f"The result leaves out {', '.join(lacking)}, where no row could be used."
            notices[Notice(DOUBT, text)] = None
        if extent.complete > extent.size:
            text = "A site with fewer usable rows than its min_rows withholds them all."
            notices[Notice(RULE, text)] = None
        for variable in planned.declaration.describes:
            own = self._extents[self._among[planned.name, variable.name]]
            is_narrow = own.size > 0 and self._sites_counting(own) < limits.min_clients
            described[variable] = None if is_narrow else own.size
            if own.complete > own.size:
                held_back.append(variable)
            if is_narrow:
                few = f"fewer than {counted(limits.min_clients, 'site')}"
                text = f"{variable.name} is suppressed: {few} have values for it."
                notices[Notice(RULE, text, column=variable.name)] = None
        return Bound(
            scope=planned.scope,
            declaration=planned.declaration,
            limits=limits,
            size=extent.size,
            sites=extent.sites,
            described=described,
            held_back=held_back,
            stands_apart=functools.partial(self._stands_apart, extent),
        )

    def _stands_apart(self, extent: Extent, basis: Basis) -> Steps[bool]:
        query = leverage.StandsApart(extent.size.among, basis, int(extent.size))
        return not self._limits.are_off and (yield from ask(query))

    def _leverage_checks(self, planned: Planned, bound: Bound) -> Iterator[Steps[None]]:
        declared = planned.declaration
        if declared.only_counts:
            return
        groups = [group for by in declared.groups_by for group in by.groups().values()]
        summed = {bound.patients: list(declared.needs)}
        for variable, size in bound.described.items():
            if size is not None and self._limits.is_enough(size) and not variable.is_condition:
                summed.setdefault(size.among, []).append(variable)
        for among, variables in summed.items():
            variables += [
                *leverage.differences_from_twins(variables, self._summed, self._first_names)
            ]
            yield leverage.check_derived(self._limits, among, variables, groups, self._derived)

    @functools.cached_property
    def _summed(self) -> list[Variable]:
        summing = (own for own in self._going.values() if not own.declaration.only_counts)
        return [*dict.fromkeys(variable for own in summing for variable in own.variables)]

    @functools.cached_property
    def _derived(self) -> list[Variable]:
        return [each for each in leverage.derived_numbers(self._summed) if not each.is_condition]
