"""A fitted model's terms, covariance and joint tests."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Estimate, Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import cells, results
from fedcomp.analytics.methods.regress.results import Regression, Term
from fedcomp.analytics.models import design, robust
from fedcomp.analytics.models.design import Column
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Totals
from fedcomp.analytics.models.model import INTERCEPT, Model
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask, each, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import SITE
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Constant, Node
from fedcomp.expressions.sources import EVERYONE

_T = TypeVar("_T")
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
        self._units = np.array([per.get(column.name, 1) for column in self.columns], np.float64)
        self._units[[problem is not None for problem in self.problems]] = np.nan
        self.coefficients = fitted.coefficients * self._units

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

    def settle(self, errors: robust.Errors) -> Steps[None]:
        """Comes before any estimate is read.

        `root` is that of the parameters' covariance, and `spread` that of the `coefficients`.
        """
        self._gives_away: list[Count]
        covariance, self._sizes, self._gives_away, self._tells_thin_pair = yield from together(
            [
                self._covariance(errors),
                self._level_sizes(),
                cells.given_away(self.bound, self.fitted),
                cells.errors_tell_thin_pair(self.bound, self.fitted),
            ]
        )
        self.root: Array
        self.dof: int | None
        self.root, self._clusters, self.dof = covariance
        self.spread = algebra.product(self.fitted.to_units, self.root) * self._units[:, None]
        self.errors, self._lengths = errors, algebra.lengths(self.spread)

    def estimate_of(self, index: int) -> Estimate:
        return self.estimate(self.coefficients[index], self._lengths[index], self.dof)

    def regression(self, formula: str | None) -> Regression:
        fitted, family, root, dof = self.fitted, self.fitted.family, self.root, self.dof
        coefficients, spread = fitted.coefficients, algebra.product(fitted.to_units, root)
        shapes = {
            name: self._shape(name, coefficients, spread, dof) for name in fitted.design.knots
        }
        totals, shown = self._totals(coefficients[0], spread[0], root), self.spread[self.shown]
        inflation, has_own_errors = self._inflation(), self.errors.name == "model"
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
            terms={self.names[i]: self._term(i, inflation.get(i)) for i in self.shown},
            covariance=covariance,
            joint_tests=self._joint_tests(),
            lr_test=self._lr_test(),
            wald_test=None if has_own_errors else self._wald(self._kept(self.slopes)),
            references=fitted.design.references,
            variables={
                name: self._factor(name, self._sizes.get(name), shapes.get(name))
                for name in fitted.model.factors
            },
            se=self.errors.name,
            clusters=self._clusters,
            steps=fitted.fit.steps,
            effect=family.effect,
            site_intercepts=fitted.likelihood.site_intercepts,
            rounded_errors=self._tells_thin_pair,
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
        extras, dof, is_robust = fit.at[count:], self.fitted.dof, self.errors.name != "model"
        return Totals(fit.loss, summaries, extras, dof, intercept, np.array(spread), is_robust)

    def _covariance(self, errors: robust.Errors) -> Steps[tuple[Array, int | None, int | None]]:
        """A root of it, the number of clusters, and the tests' degrees of freedom."""
        fit, family, dof = self.fitted.fit, self.fitted.family, self.fitted.dof
        scale = math.sqrt(family.variance(fit.loss, dof))
        if errors.name == "model":
            if self.bound.has_repeats and not are_one_stay(self.fitted.model, self.fitted.events):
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

        categories = fitted.design.categories.items()
        return each(
            {n: count(own.conditions) for n, own in categories if n in fitted.model.factors}
        )

    def guard(self, value: _T, *needs: Count) -> _T:
        """Says which patients a figure is about, and which counts it gives away."""
        return about(value, self.bound.size, *self._gives_away, *needs)

    def guarded_estimate(self, own: Estimate, *needs: Count) -> Estimate:
        return attrs.evolve(own, coef=self.guard(own.coef, *needs), se=self.guard(own.se, *needs))

    def guarded(self, regression: Regression) -> Regression:
        def guard(value: Any) -> Any:
            return self.guard(value)

        def guard_term(term: Term) -> Term:
            estimate = self.guarded_estimate(term.estimate)
            return attrs.evolve(
                term, estimate=estimate, problem=guard(term.problem), vif=guard(term.vif)
            )

        assessed = regression.performance
        guarded = attrs.evolve(
            regression,
            terms={name: guard_term(term) for name, term in regression.terms.items()},
            covariance=[[*map(guard, row)] for row in regression.covariance],
            joint_tests={name: guard(test) for name, test in regression.joint_tests.items()},
            thresholds=regression.thresholds and guard(regression.thresholds),
            thresholds_se=regression.thresholds_se and guard(regression.thresholds_se),
            lr_test=guard(regression.lr_test),
            wald_test=guard(regression.wald_test),
            marginal=guard(regression.marginal),
            concordance=guard(regression.concordance),
            ph_test=guard(regression.ph_test),
            performance=assessed
            and results.Performance(*map(guard, attrs.astuple(assessed, recurse=False))),
            heterogeneity=guard(regression.heterogeneity),
            measures={name: guard(value) for name, value in regression.measures.items()},
        )
        return about(guarded, self.bound.size)

    def _term(self, index: int, vif: float | None) -> Term:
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
            vif=vif,
            estimate=self.estimate_of(index),
        )

    def _kept(self, terms: Iterable[int]) -> list[int]:
        left_out = (results.COLLINEAR, results.SUPPRESSED)
        return [index for index in terms if self.problems[index] not in left_out]

    def _members(self, variable: str) -> list[int]:
        return self._kept(i for i in self.slopes if self.columns[i].variable == variable)

    def _wald(self, terms: list[int]) -> Test | None:
        return wald(self.coefficients[terms], self.spread[terms], self.dof)

    def _joint_tests(self) -> dict[str, Test | None]:
        members = {own.variable: self._members(own.variable) for own in self.fitted.design.columns}
        return {name: self._wald(terms) for name, terms in members.items() if len(terms) > 1}

    def _lr_test(self) -> Test | None:
        fitted, count = self.fitted, len(self._kept(self.slopes))
        # Where a term does not vary within the sites, it is no degree of freedom.
        if fitted.null_loss is None or fitted.fit.was_flat_at_first or not count:
            return None
        if (statistic := fitted.family.lr_statistic(fitted.fit.loss, fitted.null_loss)) is None:
            return None
        return Test(name="chi-squared", statistic=max(statistic, 0.0), dof=count)

    def _inflation(self) -> dict[int, float]:
        """From the correlations of the estimates, by the model's own errors, as in R's rms."""
        spread = algebra.product(self.fitted.to_units, self.fitted.fit.root)
        found: dict[int, float] = {}
        for outcome in self.fitted.family.equations:
            own = [i for i in self.slopes if self.outcomes[i] == outcome and not self.problems[i]]
            scaled = spread[own] / algebra.lengths(spread[own])[:, None]
            if (root := algebra.inverse_root(algebra.product(scaled, scaled.T))) is not None:
                found |= {i: algebra.dot(row, row) for i, row in zip(own, root, strict=True)}
        return found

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
            entry=model.entry.name if model.entry else None,
            entry_label=model.entry.label if model.entry else None,
            competing=model.competing.name if model.competing else None,
            competing_label=model.competing.label if model.competing else None,
        )


def are_one_stay(model: Model, events: Count | None) -> bool:
    """Whether a patient's rows only cut up a stay with one event, which needs no clustering."""
    return model.entry is not None and events is not None and events.patients == events


def wald(estimates: Array, spread: Array, dof: int | None) -> Test | None:
    """The test that all are zero. Their covariance is `spread @ spread.T`."""
    sizes, count = algebra.lengths(spread), len(estimates)
    if not (count and np.isfinite(estimates).all() and (sizes > 0).all()):
        return None
    scaled = spread / sizes[:, None]
    statistic, rank = algebra.distance(estimates / sizes, algebra.product(scaled, scaled.T))
    if rank < count:  # There are fewer clusters than estimates.
        return None
    if dof is None:
        return Test(name="chi-squared", statistic=statistic, dof=count)
    return Test(name="F", statistic=statistic / count, dof=count, dof_below=dof)
