"""Takes a study's results through the gate, with the flow chart and each analysis's sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.analytics.engine.comparing import Comparison
from fedcomp.analytics.engine.planning import Planned, StudyPlan
from fedcomp.analytics.engine.results import Outcome, Sample, Step, StudyOutcome, Withheld
from fedcomp.analytics.notices import RULE, Notice, WithheldError
from fedcomp.analytics.queries.agreement import whole_values
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import INCLUDED, Patients, Selection
from fedcomp.analytics.rules.census import Extent, Gaps
from fedcomp.analytics.rules.flow import shown_steps
from fedcomp.analytics.rules.gate import Facts, Gate
from fedcomp.analytics.rules.regions import Domain
from fedcomp.analytics.rules.sets import Conflicts
from fedcomp.analytics.rules.subtraction import Size
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import CohortError, FedcompError
from fedcomp.expressions.nodes import Name, Node, call
from fedcomp.expressions.sources import all_of, columns_in, has, is_composite, sources_of
from fedcomp.tables.spelling import to_number


@attrs.frozen(eq=False)
class Inspected:
    """What the rules' own sums found."""

    flow: Sequence[tuple[int, int]]
    gaps: Mapping[Variable, Gaps]
    extents: Sequence[Extent]
    comparison: Comparison
    conflicts: Conflicts


@attrs.frozen(eq=False)
class Finished:
    """`chosen` counts the rows that meet `where`, and `counts` are all those in the `body`.

    The sites have named the level of each of its patients in the columns that are `all_named`.
    """

    extent: Extent
    chosen: Count
    body: Any
    counts: Sequence[Count]
    all_named: Sequence[Variable]

    def unnamed(self) -> Iterator[Count]:
        """Beside the count of a level stands one of nobody, which is left unsaid."""
        levels = {variable.node: len(variable.levels or ()) for variable in self.all_named}
        for count in self.counts if levels else ():
            for node in dict.fromkeys(n for each in count.conditions for n in sources_of(each)):
                if node in levels:
                    others = [each for each in count.conditions if node not in sources_of(each)]
                    yield Count(0, 0, count.among, others, [call("==", node, levels[node])])


def _is_blank(plan: StudyPlan, variable: Variable) -> bool:
    """Whether it is missing only where a cell is blank, since no code turns a value missing."""
    schemas = (plan.schema, *map(plan.schema.at, plan.schema.sites))
    codes = [
        code for each in schemas for code in (*each.missing, *each.rule(variable.name).missing)
    ]
    if variable.levels is None and not variable.is_date:
        return all(to_number(code) is None for code in codes)
    return not codes


def _as_codes(variable: Variable) -> Node | None:
    """A category's numbers, in terms of its levels."""
    codes = [*(variable.rule.levels or {}).values()]
    if not variable.has_numeric_codes or variable.is_open or any(len(own) != 1 for own in codes):
        return None
    pairs = ((index, to_number(code) or 0.0) for index, (code,) in enumerate(codes))
    return call("recode", variable.node, *(item for pair in pairs for item in pair))


def _facts(plan: StudyPlan, inspected: Inspected) -> Facts:
    domains, rewrites = dict[Node, Domain](), dict[Node, Node]()
    raw = {variable.name: variable for variable in inspected.gaps if variable.value is None}
    for variable, gaps in inspected.gaps.items():
        domain = Domain(is_whole=variable.levels is not None, can_be_missing=gaps.missing > 0)
        if variable.value is None:
            domain = attrs.evolve(domain, is_blank=_is_blank(plan, variable))
            if variable.levels:
                levels = range(len(variable.levels) + variable.is_open)
                domain = attrs.evolve(domain, values=tuple(map(float, levels)))
                if codes := _as_codes(variable):
                    rewrites[Name(variable.name)] = codes
            elif (pooled := inspected.comparison.pooled.get(variable)) is not None:
                is_whole, values = whole_values(pooled)
                domain = attrs.evolve(domain, is_whole=is_whole, values=values)
        elif gaps.follows_inputs:
            inputs = [has(raw[name].node) for name in sorted(columns_in(variable.node))]
            present = all_of(inputs)
            rewrites[has(variable.node)] = present
            domain = attrs.evolve(domain, can_be_missing=False)
        domains.setdefault(variable.node, domain)
    sizes = {extent.size.among: extent.size for extent in inspected.extents}
    complete, held_back = set[Patients](), set[Patients]()
    for extent in inspected.extents:
        among = extent.size.among
        chosen = Patients((Selection(among.selections[0].where),), in_full=True)
        if extent.complete == sizes.get(chosen):
            complete |= {among, extent.complete.among, attrs.evolve(among, once=True)}
        if extent.complete > extent.size:
            held_back.add(among)
    return Facts(domains, rewrites, frozenset(complete), frozenset(held_back))


def pass_the_gate(
    plan: StudyPlan,
    inspected: Inspected,
    finished: Mapping[str, Finished],
    errors: dict[str, Exception],
) -> StudyOutcome:
    """Adds to `errors` any analysis whose very size would give a thin count away."""
    facts, included = _facts(plan, inspected), Count(*inspected.flow[-1], INCLUDED)
    samples = [(own.extent.size, own.extent.complete, own.chosen) for own in finished.values()]
    shown = (count for own in finished.values() for count in own.counts)
    counts = [included, *(n for own in samples for n in own), *shown]
    empty = [count for own in finished.values() for count in own.unnamed()]
    gate = Gate(plan.limits, counts, facts, empty)
    order = sorted(finished, key=lambda name: not plan.analyses[name].method.primary)
    for name in order:
        if not gate.allows(finished[name].extent.size):
            errors[name] = WithheldError(
                f"Its number of patients, less another analysis's, could be {plan.limits.few}."
            )
    order = [name for name in order if name not in errors]
    for name in order:
        gate.judge([finished[name].chosen, finished[name].extent.complete])

    def is_blank(node: Node) -> bool:
        return node in facts.domains and facts.domains[node].is_blank

    sizes = [Size(*size) for size in inspected.flow]
    is_pointed = not plan.limits.are_off and is_composite(all_of(plan.criteria))
    shows_last = gate.allows(included) and (included > 0 or not is_pointed)
    is_shown = shown_steps(sizes, plan.criteria, plan.limits, is_blank, shows_last)
    if inspected.conflicts.hides_flow:
        is_shown = [False] * len(sizes)
    everyone = sizes[0].rows if is_shown[0] else None
    outcomes: dict[str, Outcome | Withheld] = {
        name: _outcome(plan, plan.analyses[name], finished[name], gate, everyone, inspected)
        for name in order
    }
    outcomes |= {name: _withheld(error) for name, error in errors.items()}
    notices = [] if all(is_shown) else [_hidden_steps(plan)]
    if inspected.conflicts.is_overridden:
        text = (
            "The sites' officers overrode the history, so these results were not compared with "
            "earlier studies, and their difference from one may describe a few patients."
        )
        notices.append(Notice(RULE, text))
    return StudyOutcome(
        title=plan.title,
        flow=[*_steps(plan, sizes, is_shown)],
        analyses={name: outcomes[name] for name in plan.analyses},
        sites=[*plan.sites],
        notices=notices,
    )


def _hidden_steps(plan: StudyPlan) -> Notice:
    text = (
        f"Some numbers of the flow chart are merged or hidden: they could show {plan.limits.few}."
    )
    return Notice(RULE, text)


def _withheld(error: Exception) -> Withheld:
    if not isinstance(error, FedcompError):
        return Withheld(f"The method failed, with a {type(error).__name__}.", "failure")
    cause = "sites" if isinstance(error, CohortError) else "failure"
    return Withheld(error.message, RULE if isinstance(error, WithheldError) else cause)


def _outcome(
    plan: StudyPlan,
    planned: Planned,
    finished: Finished,
    gate: Gate,
    everyone: int | None,
    inspected: Inspected,
) -> Outcome:
    extent, notices = finished.extent, [*planned.scope.notices]
    if not gate.judge(finished.counts):
        text = (
            f"Figures are suppressed where they rest on {plan.limits.few}, or would give away a "
            "count of so few."
        )
        notices.append(Notice(RULE, text))
    read = planned.columns | plan.selecting_columns
    notices += [each for each in inspected.comparison.notices if each.column in (None, *read)]
    chosen, complete = gate.passed([finished.chosen, extent.complete])
    sample = Sample(
        rows=int(extent.size),
        patients=extent.size.patients if plan.schema.id else None,
        rows_excluded=_less(everyone, chosen),
        rows_dropped=_less(chosen, complete),
        rows_withheld=_less(complete, extent.size),
    )
    return Outcome(
        analysis=planned.method.kind,
        title=planned.method.title,
        sites=extent.sites,
        sites_left_out=[site for site in plan.sites if site not in extent.sites],
        where=planned.method.where,
        sample=sample,
        notices=notices,
        body=gate.passed(finished.body),
    )


def _less(larger: int | None, smaller: int | None) -> int | None:
    return None if larger is None or smaller is None else larger - smaller


def _steps(plan: StudyPlan, sizes: Sequence[Size], is_shown: Sequence[bool]) -> Iterator[Step]:
    texts, before = ["All rows", *plan.file.include], 0
    for index, size in enumerate(sizes):
        if index in (0, len(sizes) - 1) or is_shown[index]:
            joined = texts[before + 1 : index + 1] or texts[:1]
            rows = size.rows if is_shown[index] else None
            yield Step(
                step="; ".join(joined),
                rows=rows,
                excluded=_less(sizes[before].rows if is_shown[before] else None, rows),
                patients=size.patients if plan.schema.id and is_shown[index] else None,
                criteria=joined if len(joined) > 1 else None,
            )
            before = index
