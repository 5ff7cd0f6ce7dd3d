"""A fitted model's terms, covariance and joint tests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Estimate, Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import results
from fedcomp.analytics.methods.regress.results import Regression, Term
from fedcomp.analytics.models import design, robust
from fedcomp.analytics.models.design import Column
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Totals
from fedcomp.analytics.models.model import INTERCEPT
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask, each, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import SITE
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Constant, Node, call
from fedcomp.expressions.sources import EVERYONE, all_of

_SHAPE_POINTS = 41


class Reporter:
    """`columns`, `names` and `problems` run through the equations, each from its intercept."""

    def __init__(self, bound: Bound, fitted: Fitted, per: Mapping[str, float]) -> None:
        self.bound, self.fitted, self.per = bound, fitted, per
        intercept = Column(INTERCEPT, INTERCEPT, "Intercept", Constant(1))
        block, equations = [intercept, *fitted.design.columns], fitted.family.equations
        self.columns = block * len(equations)
        self.outcomes = [outcome for outcome in equations for _ in block]
        self.names = [
            column.name if outcome is None else f"{outcome}:{column.name}"
            for outcome, column in zip(self.outcomes, self.columns, strict=True)
        ]
        self.slopes = [index for index in range(len(self.columns)) if index % len(block)]
        has_intercept = fitted.likelihood.has_intercept and not fitted.family.is_ordered
        self.shown = [*range(len(self.columns))] if has_intercept else self.slopes
        self.problems = self._problems()
        self._gives_away: list[Count] = []

    def _separation(self, causes: Sequence[Column]) -> tuple[str, str]:
        names, advice, references = (
            [],
            "Drop it, or merge its levels.",
            self.fitted.design.references,
        )
        for variable in dict.fromkeys(cause.variable for cause in causes):
            levels = [cause.name for cause in dict.fromkeys(causes) if cause.variable == variable]
            columns = self.fitted.design.columns
            is_whole = 1 < len(levels) == sum(each.variable == variable for each in columns)
            if is_whole and variable in references:
                # All the levels move together when it is their reference that separates.
                levels = [f"{variable} (perhaps only its reference, {references[variable]})"]
                advice = "Drop it, merge its levels, or choose another --reference."
            names += levels
        if self.fitted.fit.was_flat_at_first:
            within = "strata" if self.fitted.model.time else "sites"
            return (
                f"{', '.join(names)} does not vary within the {within}, so it has no estimate.",
                "",
            )
        return (
            f"Separation: {', '.join(names)} predicts the outcome perfectly for some or all rows, "
            "so no finite estimate exists.",
            advice,
        )

    def _problems(self) -> list[str | None]:
        """Says why each term has no estimate, and notes that."""
        fit, collinear = self.fitted.fit, self.fitted.likelihood.basis.collinear
        is_rare = [False, *self.fitted.design.is_rare]
        for term, causes in collinear.items():
            others = ", ".join(self.columns[cause].name for cause in causes if cause)
            cause = f"is collinear with {others}" if others else "is constant"
            if not is_rare[term]:
                text = f"{self.columns[term].name} {cause}, so it is left out of the model."
                self.bound.note(METHOD, text, column=self.columns[term].variable)
        named = [self.columns[term] for term in fit.separating]
        if all(fit.is_lost[term] or term % len(is_rare) in collinear for term in self.shown):
            suspects = named or self.fitted.design.columns
            raise InvalidValueError(" ".join(self._separation(suspects)).strip())
        if named:
            self.bound.note(METHOD, *self._separation(named))
        problems: list[str | None] = [None] * len(self.columns)
        for term in range(len(problems)):
            if (place := term % len(is_rare)) in collinear:
                problems[term] = results.SUPPRESSED if is_rare[place] else results.COLLINEAR
            elif fit.is_lost[term]:
                problems[term] = results.SEPARATION
        return problems

    def estimate(self, coef: float, se: float, dof: int | None = None) -> Estimate:
        return Estimate(coef=coef, se=se, dof=dof, ratio_of=self.fitted.family.ratio_of)

    def regression(self, errors: robust.Errors, formula: str | None) -> Steps[Regression]:
        fitted, family = self.fitted, self.fitted.family
        (root, clusters, dof), sizes, self._gives_away = yield from together(
            [self._covariance(errors), self._level_sizes(), self._cells()]
        )
        units = np.array([self.per.get(column.name, 1) for column in self.columns], np.float64)
        units[[problem is not None for problem in self.problems]] = np.nan
        coefficients, spread = fitted.coefficients, algebra.product(fitted.to_units, root)
        shapes = {
            name: self._shape(name, coefficients, spread, dof) for name in fitted.design.knots
        }
        totals = self._totals(coefficients[0], spread[0], root)
        coefficients, spread = coefficients * units, spread * units[:, None]
        lengths, shown = algebra.lengths(spread), spread[self.shown]
        estimates = [self.estimate(coefficients[i], lengths[i], dof) for i in self.shown]
        thresholds = thresholds_se = None
        if family.is_ordered and fitted.likelihood.has_intercept and not fitted.fit.is_lost.any():
            thresholds, thresholds_se = (each.tolist() for each in family.thresholds(totals))
        events = fitted.events if fitted.events is not None else family.events
        with np.errstate(over="ignore"):
            covariance = algebra.product(shown, shown.T).tolist()
        return Regression(
            model=family.name,
            formula=formula,
            label=fitted.outcome.name,
            outcome_label=fitted.outcome.label,
            outcomes=None if events is None else results.Events(events),
            terms={
                self.names[i]: self._term(i, own)
                for i, own in zip(self.shown, estimates, strict=True)
            },
            covariance=covariance,
            joint_tests=self._joint_tests(coefficients, spread, dof),
            references=fitted.design.references,
            variables={
                name: self._factor(name, sizes.get(name), shapes.get(name))
                for name in fitted.model.factors
            },
            se=errors.name,
            clusters=clusters,
            steps=fitted.fit.steps,
            effect=family.effect,
            site_intercepts=fitted.likelihood.site_intercepts,
            outcome_levels=dict(family.levels) or None,
            thresholds=thresholds,
            thresholds_se=thresholds_se,
            follow_up=self._follow_up(),
            measures=family.measures(totals, self.bound),
        )

    def _totals(self, intercept: float, its_spread: Array, root: Array) -> Totals:
        fit, count = self.fitted.fit, self.fitted.likelihood.coefficients
        summaries, spread = (
            fit.last.summaries * self.fitted.family.size,
            [its_spread, *root[count:]],
        )
        return Totals(
            fit.loss, summaries, fit.at[count:], self.fitted.dof, intercept, np.array(spread)
        )

    def _covariance(self, errors: robust.Errors) -> Steps[tuple[Array, int | None, int | None]]:
        """A root of it, the number of clusters, and the tests' degrees of freedom."""
        fit, family, dof = self.fitted.fit, self.fitted.family, self.fitted.dof
        scale = math.sqrt(family.variance(fit.loss, dof))
        if errors.name == "model":
            if self.bound.has_repeats:
                advice = "Cluster the errors by the id."
                self.bound.note(METHOD, "Some patients have several rows.", advice)
            return fit.root * scale, None, dof if family.has_variance else None
        root, clusters = yield from robust.sandwich(self.bound, fit, errors, dof)
        return root * (scale > 0), clusters, clusters and clusters - 1

    def _level_sizes(self) -> Steps[dict[str, dict[str, results.LevelSize]]]:
        fitted = self.fitted
        conditions = [EVERYONE, *([] if fitted.events is None else [fitted.outcome.node])]

        def count(levels: Mapping[str, Node]) -> Steps[dict[str, results.LevelSize]]:
            found = yield from ask(Counts(self.bound.patients, conditions, levels.values()))
            return {
                level: results.LevelSize(*own) for level, own in zip(levels, found, strict=True)
            }

        shown = {
            n: own.variable
            for n, own in fitted.design.categories.items()
            if n in fitted.model.factors
        }
        return each(
            {n: count({at: v.has_level(at) for at in v.levels or ()}) for n, v in shown.items()}
        )

    def outcome_conditions(self) -> list[Node]:
        """Those whose counts, in a group of patients, are all that the model sees of them."""
        family = self.fitted.family
        if family.levels:
            return [own for count in family.levels.values() for own in count.conditions]
        return [call("==", self.fitted.outcome.node, 1)] if family.outcome.is_binary else []

    def _cells(self) -> Steps[list[Count]]:
        """A model with a parameter for each cell of a table gives back each cell's outcomes."""
        fitted, likelihood = self.fitted, self.fitted.likelihood
        if not likelihood.has_intercept:
            return []
        by_name = {
            c.name: (c.node, p)
            for c, p in zip(fitted.design.columns, fitted.design.profiles, strict=True)
        }
        options: list[list[Node]] = []
        for name in fitted.model.factors:
            if category := fitted.design.categories.get(name):
                options.append([*map(category.variable.has_level, category.variable.levels or ())])
            elif name in by_name and by_name[name][1].is_binary:
                if self.problems[[*by_name].index(name) + 1] != results.SUPPRESSED:
                    options.append([call("==", by_name[name][0], code) for code in (0, 1)])
            else:
                return []
        if (count := math.prod(map(len, options))) > likelihood.basis.rank:
            return []
        outcomes = max(len(fitted.family.levels) - 1, 1)
        is_told = not likelihood.offset and count * outcomes <= likelihood.parameters
        conditions = [EVERYONE, *(self.outcome_conditions() if is_told else [])]
        query = Counts(self.bound.patients, conditions, [*map(all_of, itertools.product(*options))])
        counts = [*itertools.chain(*(yield from ask(query)))]
        if len(conditions) > 1 and not likelihood.weights:
            return counts
        # No count follows exactly from a mean, but that of a thin cell describes its patients.
        return [*filter(self.bound.limits.is_thin, counts)]

    def guarded(self, regression: Regression) -> Regression:
        """Says which patients its figures are about, and which counts they give away."""
        size, needs = self.bound.size, self._gives_away

        def guard(value: Any) -> Any:
            return about(value, size, *needs)

        def guard_term(term: Term) -> Term:
            own = term.estimate
            estimate = attrs.evolve(own, coef=guard(own.coef), se=guard(own.se))
            return attrs.evolve(term, estimate=estimate, problem=guard(term.problem))

        assessed = regression.performance
        guarded = attrs.evolve(
            regression,
            terms={name: guard_term(term) for name, term in regression.terms.items()},
            covariance=[[*map(guard, row)] for row in regression.covariance],
            joint_tests={name: guard(test) for name, test in regression.joint_tests.items()},
            thresholds=regression.thresholds and guard(regression.thresholds),
            thresholds_se=regression.thresholds_se and guard(regression.thresholds_se),
            performance=assessed
            and results.Performance(*map(guard, attrs.astuple(assessed, recurse=False))),
            heterogeneity=guard(regression.heterogeneity),
            measures={name: guard(value) for name, value in regression.measures.items()},
        )
        return about(guarded, size)

    def _term(self, index: int, estimate: Estimate) -> Term:
        column, references = self.columns[index], self.fitted.design.references
        parts = {":".join(term): set(term) for term in self.fitted.model.terms}
        own = parts.get(column.variable)
        others = [
            name for term in self.fitted.model.terms if own and own < set(term) for name in term
        ]
        return Term(
            per=self.per.get(column.name, 1),
            problem=self.problems[index],
            label=column.label,
            variable=column.variable,
            level=column.level,
            given={n: references.get(n, "0") for n in others if own and n not in own} or None,
            outcome=self.outcomes[index],
            estimate=estimate,
        )

    def _members(self, variable: str) -> list[int]:
        left_out = (results.COLLINEAR, results.SUPPRESSED)
        own = (i for i in self.shown if self.columns[i].variable == variable)
        return [index for index in own if self.problems[index] not in left_out]

    def _joint_tests(
        self, coefficients: Array, spread: Array, dof: int | None
    ) -> dict[str, Test | None]:
        tests = {}
        for variable in dict.fromkeys(column.variable for column in self.fitted.design.columns):
            if len(members := self._members(variable)) > 1:
                tests[variable] = _wald(coefficients[members], spread[members], dof)
        return tests

    def _factor(self, name: str, sizes: Any, shape: results.Shape | None) -> results.Factor:
        category = self.fitted.design.categories.get(name)
        return results.Factor(
            label=self.fitted.model.factors[name].label,
            levels=list(category.variable.levels or ()) if category else None,
            knots=self.fitted.design.knots.get(name),
            sizes=sizes,
            shape=shape,
        )

    def _shape(
        self, name: str, coefficients: Array, spread: Array, dof: int | None
    ) -> results.Shape | None:
        """A spline between its outer knots, against its middle one."""
        knots, members = self.fitted.design.knots[name], self._members(name)
        is_alone = [term for term in self.fitted.model.terms if name in term] == [[name]]
        if not is_alone or len(members) != len(knots) - 1 or any(self.problems[i] for i in members):
            return None
        reference = knots[len(knots) // 2]
        steps = np.arange(_SHAPE_POINTS) / (_SHAPE_POINTS - 1)
        values = np.array([reference, *(knots[0] + (knots[-1] - knots[0]) * steps)])
        basis = [values]
        for part in design.spline_parts(knots):
            past = [(weight, np.maximum(values - knot, 0)) for weight, knot in part]
            basis.append(np.asarray(sum(weight * gap * gap * gap for weight, gap in past)))
        contrasts = np.array(basis).T[1:] - np.array(basis).T[0]
        effects = algebra.product(contrasts, coefficients[members]).tolist()
        errors = algebra.lengths(algebra.product(contrasts, spread[members])).tolist()
        estimates = [self.estimate(*pair, dof) for pair in zip(effects, errors, strict=True)]
        return results.Shape(reference, values[1:].tolist(), estimates)

    def _follow_up(self) -> results.FollowUp | None:
        model, likelihood = self.fitted.model, self.fitted.likelihood
        if model.time is None or likelihood.follow_up is None:
            return None
        return results.FollowUp(
            time=model.time.name,
            time_label=model.time.label,
            strata=[*([SITE] if model.within_sites else []), *(each.name for each in model.strata)],
            ties=likelihood.follow_up.ties,
            approximate=likelihood.time_groups is not None,
            time_groups=likelihood.time_groups,
        )


def _wald(estimates: Array, spread: Array, dof: int | None) -> Test | None:
    """The test that all are zero. Their covariance is `spread @ spread.T`."""
    sizes, count = algebra.lengths(spread), len(estimates)
    if not (np.isfinite(estimates).all() and (sizes > 0).all()):
        return None
    scaled = spread / sizes[:, None]
    statistic, rank = algebra.distance(estimates / sizes, algebra.product(scaled, scaled.T))
    if rank < count:  # There are fewer clusters than estimates.
        return None
    if dof is None:
        return Test(name="chi-squared", statistic=statistic, dof=count)
    return Test(name="F", statistic=statistic / count, dof=count, dof_below=dof)
