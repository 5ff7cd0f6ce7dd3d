"""The first term's effect in each level of a column, from a model with their interaction."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Estimate, Test
from fedcomp.analytics.methods.regress import cells
from fedcomp.analytics.methods.regress.refits import Refitter
from fedcomp.analytics.methods.regress.reporting import Reporter, wald
from fedcomp.analytics.methods.regress.results import LevelSize, Subgroup, Subgroups
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.notices import METHOD, RULE
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask, ask_all, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.spelling import matching_names

_MISSING = "(missing)"


@attrs.frozen(eq=False)
class Split:
    """`coded` has a level for those who lack the `variable`, so that no model loses them."""

    variable: Variable
    conditions: dict[str, Node]
    coded: Variable


def split_by(scope: Scope, model: Model, text: str) -> Split:
    first = model.terms[0] if model.terms else []
    uses = [term for term in model.terms if {*term} & {*first}]
    if len(first) != 1 or len(uses) > 1 or first[0] in model.splines:
        raise InvalidValueError(
            "--subgroups gives the effect of the model's first term, so that is no spline, and is "
            "in no interaction."
        )
    # A number that is already in the model stays one.
    is_known = matching_names(text, [own.name for own in scope.variables])
    variable = scope.variable(text, "subgroups", is_category=not is_known)
    if variable.node in (model.factors[first[0]].node, model.label.node):
        raise InvalidValueError(
            f"{variable.name} is the first term or the outcome, so it is no subgroup."
        )
    node = variable.node
    if variable.levels or variable.is_condition:
        conditions = variable.groups()
    else:
        conditions = {str(code): call("==", node, code) for code in (0, 1)}
    count = len(conditions)
    listed = call("if_else", call("in", node, *range(count)), node, count + 1)
    value = call("if_else", call("missing", node), count, listed)
    conditions[_MISSING] = call("missing", node)
    coded = Variable(f"{variable.name} (subgroup)", variable.label, (*conditions,), value=value)
    return Split(variable, conditions, coded)


def _any_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(call, "or"), conditions)


def compare(refitter: Refitter, model: Model, split: Split) -> Steps[Subgroups | None]:
    bound, variable, name = refitter.bound, split.variable, split.coded.name
    ([first], *others) = model.terms
    # Without its main effect, the first term has a column in each level. Those come last, so that
    # it is they that are left out if the others determine them.
    terms = [[name], *(term for term in others if term != [variable.name]), [first, name]]
    unlisted = call("==", split.coded.node, len(split.conditions))
    reporter, [[strays]] = yield from together(
        [
            refitter.fit(model.with_terms(terms, split.coded), f"result by {variable.name}"),
            ask(Counts(bound.patients, [unlisted])),
        ]
    )
    if strays:
        if variable.levels:
            raise variable.unnamed_level_error()
        raise InvalidValueError(
            f"{variable.name} is a number. Give --subgroups a condition, or a category."
        )
    if reporter is None:
        return None
    fitted_as = reporter.fitted.design.categories[name].fitted_as
    levels = {
        level: _any_of(split.conditions[part] for part in parts)
        for level, parts in itertools.groupby(fitted_as, fitted_as.__getitem__)
    }
    for level in levels:
        if level not in split.conditions:
            text = f"{level} is one subgroup of {variable.name}: a part has {bound.limits.few}."
            bound.note(RULE, text, column=variable.name)
    return (yield from _Levels(refitter, reporter, first, variable, levels).result())


@attrs.frozen(eq=False)
class _Levels:
    """`reporter` has the model in which `first` has an effect in each of the `levels`."""

    refitter: Refitter
    reporter: Reporter
    first: str
    variable: Variable
    levels: dict[str, Node]

    def _effects(self) -> Iterator[tuple[str, dict[str, int]]]:
        """For each level, the place of each of the first term's columns, by its usual name."""
        reporter, name = self.reporter, self.reporter.fitted.model.terms[0][0]
        own = [i for i in reporter.slopes if reporter.columns[i].variable == f"{self.first}:{name}"]
        for place, level in enumerate(self.levels):
            indices = own[place :: len(self.levels)]
            yield level, {reporter.names[i].removesuffix(f":{name}={level}"): i for i in indices}

    def _tables(self, arms: list[Node], conditions: list[Node]) -> Steps[list[list[list[Count]]]]:
        """For everyone and then each level, by arm and then by condition."""
        among, groups = self.refitter.bound.patients, [EVERYONE, *self.levels.values()]
        found = yield from ask_all(
            Counts(among, conditions, [call("and", group, arm) for arm in arms]) for group in groups
        )

        def count(own: Count, *parts: Node) -> Count:
            made = Count(own, own.patients, among, parts)
            made.gives_way = int(parts[0] != EVERYONE)  # To the counts of the main model.
            return made

        return [
            [
                [count(own, group, arm, met) for own, met in zip(line, conditions, strict=True)]
                for arm, line in zip(arms, table, strict=True)
            ]
            for group, table in zip(groups, found, strict=True)
        ]

    def _nobody_else(self, arms: list[Node], conditions: list[Node]) -> list[Count]:
        """A reader sees that the levels hold everyone, so the gate must be told that too."""
        outside = call("not", call("coalesce", _any_of(self.levels.values()), 0))
        pairs = itertools.product({EVERYONE: None} | dict.fromkeys(arms), conditions)
        return [Count(0, 0, self.refitter.bound.patients, pair, [outside]) for pair in pairs]

    def result(self) -> Steps[Subgroups]:
        bound, fitted = self.refitter.bound, self.reporter.fitted
        arms = cells.levels_of(fitted, self.first) or {}
        likelihood, parts = fitted.likelihood, [*arms.values()] or [EVERYONE]
        # Whether the cells of subgroup and arm are all that the model tells apart.
        rank, has_events = likelihood.basis.rank, fitted.events is not None
        is_saturated = likelihood.has_intercept and rank <= len(arms) * len(self.levels)
        conditions: list[Node] = cells.told_conditions(fitted, rank) if is_saturated else [EVERYONE]
        told = len(conditions)
        if has_events and told == 1:
            conditions += cells.outcome_conditions(fitted)[: 1 if likelihood.follow_up else 2]
        sizes, (whole, *tables) = yield from together(
            [
                ask(Counts(bound.patients, [EVERYONE], self.levels.values())),
                self._tables(parts, conditions),
            ]
        )
        found, compared, all_needs = {}, [], self._nobody_else(parts, conditions)
        for (level, places), [size], table in zip(self._effects(), sizes, tables, strict=True):
            size.gives_way = 1
            needs = [count for line in table for count in line[:told]]
            # An adjusted effect is near enough to the crude one to give a thin count by rounding.
            thin = [*filter(bound.limits.is_thin, itertools.chain(*table))]
            # The whole, less the other levels, would give this one.
            needs += [count for line in whole for count in line[:told]]
            needs = [*thin, *(needs if is_saturated and not likelihood.weights else ())]
            terms = {name: self._estimate(index, needs) for name, index in places.items()}
            lines = zip(arms, table, strict=False)
            shown = {arm: LevelSize(*line[: 1 + has_events]) for arm, line in lines}
            found[level] = Subgroup(size, shown, terms, next(iter(terms.values())))
            if not thin and level != _MISSING and self._has_estimates(level, places.values()):
                compared.append([*places.values()])
                all_needs += needs
        test = about(self._interaction(compared), bound.size, *all_needs)
        return Subgroups(label=self.variable.label, interaction=test, levels=found)

    def _has_estimates(self, level: str, places: Iterable[int]) -> bool:
        if not any(self.reporter.problems[index] for index in places):
            return True
        text = (
            f"Where {self.variable.name} is {level}, the effect of {self.first} has no finite "
            "estimate, so the test of interaction leaves that subgroup out."
        )
        self.refitter.bound.note(METHOD, text, column=self.variable.name)
        return False

    def _estimate(self, index: int, needs: list[Count]) -> Estimate:
        own, size = self.reporter.estimate_of(index), self.refitter.bound.size
        unit = self.refitter.per.get(self.first, 1)
        coef, se = (about((each or 0.0) * unit, size, *needs) for each in (own.coef, own.se))
        return attrs.evolve(own, coef=coef, se=se)

    def _interaction(self, compared: list[list[int]]) -> Test | None:
        if len(compared) < 2:
            return None
        later, first = np.ravel(compared[1:]), np.tile(compared[0], len(compared) - 1)
        coefficients, spread = self.reporter.coefficients, self.reporter.spread
        differences = coefficients[later] - coefficients[first]
        return wald(differences, spread[later] - spread[first], self.reporter.dof)
