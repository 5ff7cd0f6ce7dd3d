"""A model fitted by maximum likelihood, with its weights, errors, tests and measures of fit."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.regress import (
    concordance,
    document,
    heterogeneity,
    marginal,
    performance,
    propensity,
    proportionality,
    refits,
    reporting,
    subgroups,
)
from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.methods.stats.summary import Request, summarise
from fedcomp.analytics.models import fitting, robust, weights
from fedcomp.analytics.models.families import families
from fedcomp.analytics.models.formula import Factor, Formula, parse_formula
from fedcomp.analytics.models.model import Model, expect
from fedcomp.analytics.models.risk_sets import TIES
from fedcomp.analytics.notices import METHOD, Notice
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import Steps, ask, done, each, together
from fedcomp.analytics.report import Context, Document
from fedcomp.analytics.study.phrases import Phrase
from fedcomp.analytics.study.scope import SITE, Scope
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Name, Node
from fedcomp.tables.spelling import matching_names

_DESCRIBE_A_MODEL = {"formula", "label", "features", "model", "reference", "per", "table"}
_FOR_EVERY_METHOD = {"title", "primary", "where", "categorical"}
# Each way of fitting reads the formula, and so does each imputation.
_parsed = functools.lru_cache(64)(parse_formula)


@attrs.frozen(eq=False)
class Models:
    """`treatment` gives the propensity weights."""

    outcome: Model
    treatment: Model | None
    errors: robust.Errors | None
    weights: Variable | None
    splits: list[subgroups.Split]
    marginal: Variable | None

    @property
    def holds(self) -> dict[Node, Holds | tuple[float, ...]]:
        """A number whose levels are compared has to be 0 or 1."""
        compared = filter(None, [self.marginal, *(own.variable for own in self.splits)])
        flags = {each.node: Holds.FLAG for each in compared if each.levels is None}
        return {**flags, **self.outcome.holds, **(self.treatment.holds if self.treatment else {})}

    @property
    def needs(self) -> list[Variable]:
        category = [self.errors.category] if self.errors and self.errors.category else []
        treatment, own = (
            self.treatment.needs if self.treatment else [],
            filter(None, [self.weights]),
        )
        return [*self.outcome.needs, *treatment, *category, *own]

    @property
    def meaning(self) -> list[Any]:
        """An option that is not given adds nothing, so that older approvals stay in force."""
        more = {
            "weights": self.weights and self.weights.node,
            "marginal": self.marginal and self.marginal.node,
        }
        given = [[key, value] for key, value in more.items() if value]
        return [self.outcome.meaning, self.treatment and self.treatment.meaning, *given]


@attrs.frozen(kw_only=True)
class Ordinary(Method[Regression]):
    kind: ClassVar[str] = "regress"
    result_type: ClassVar[type] = Regression
    for_a_report: ClassVar[dict[str, Any]] = {"table": True}

    formula: str | None = options.expression(
        "such as 'died ~ arm * sex + log(crp)', or 'Surv(days, died) ~ arm'"
    )
    label: str | None = options.expression(
        "without a formula, the outcome: a column, or a condition such as 'num>0'"
    )
    features: tuple[str, ...] = options.names("with --label, the terms", parsed=True)
    model: str | None = options.text(
        "default: cox or finegray for Surv(...), logistic for an outcome of 0 and 1, else linear",
        choices=families,
    )
    se: str | None = options.text(
        "model, HC0, HC1, HC3 or cluster:COLUMN (default: model, HC0 with weights, and clustered "
        "by id if patients have several rows)",
        "KIND",
    )
    ties: str | None = options.text("in a Cox model (default: efron)", choices=lambda: TIES)
    competing: str | None = options.expression(
        "in a finegray model, the event that rules out the outcome", "CONDITION"
    )
    iptw: str | None = propensity.formula_option()
    estimand: str | None = propensity.estimand_option()
    trim: float | None = propensity.trim_option()
    weights: str | None = propensity.weights_option()
    crude: bool = options.switch("add each term's unadjusted estimate")
    subgroups: tuple[str, ...] = options.names(
        "give the first term's effect in each level of these columns or conditions", parsed=True
    )
    marginal: str | None = options.expression(
        "standardise the risk or mean to each level of this term", "COLUMN"
    )
    by_site: bool = options.switch("add the heterogeneity between the sites")
    site_estimates: bool = options.switch("with --by-site, show each site's estimate")
    reference: Mapping[str, Any] = options.pairs(
        "the level that the others are compared with (default: the first)", "COLUMN=LEVEL"
    )
    per: Mapping[str, float] = options.pairs(
        "give the effect of N units, as in age=10", "COLUMN=N", options.NUMBER_PAIRS
    )
    site_effects: bool = options.switch("add a term for each site, which shows its own figures")
    table: bool = options.switch()

    def __attrs_post_init__(self) -> None:
        propensity.check_options(self.iptw, self.estimand, self.trim, self.weights)
        problem, se = None, self.se or "model"
        if self.formula is not None and (self.label is not None or self.features):
            problem = "Give a formula, or else a label and features."
        elif self.formula is None and not (self.label and self.features):
            problem = "A model needs a formula, or else a label and at least one feature."
        elif se not in robust.KINDS and not (se.startswith(robust.CLUSTER) and self._cluster):
            problem = f"`se` is {', '.join(robust.KINDS)} or cluster:COLUMN."
        elif self.iptw and self.se == "model":
            problem = "With propensity weights, the model's own errors are wrong. Use HC0."
        elif self.weights and self.se == "model":
            problem = "With sampling weights, the model's own errors are wrong. Use HC0."
        elif self.competing and self.se == "model":
            problem = "The own errors of a Fine–Gray model are wrong. Use HC0."
        elif self.by_site and (self.iptw or self.weights or self.site_effects):
            problem = "--by-site takes a model without weights or site effects."
        elif self.site_estimates and not self.by_site:
            problem = "--site-estimates needs --by-site."
        if problem:
            raise InvalidValueError(problem)

    @classmethod
    def wording(cls, result: Regression, context: Context) -> Wording:
        return document.wording(result, context)

    @classmethod
    def document(cls, result: Regression, context: Context) -> Document:
        return document.document(result, context, cls.wording(result, context))

    @classmethod
    def methods_sentence(cls, result: Regression, context: Context) -> str:
        return document.methods_sentence(result, context, cls.wording(result, context))

    def refuse_options(self, what: str, *allowed: str) -> None:
        """For a way of fitting that takes a model's description, and only `allowed` beside it."""
        taken = {*_FOR_EVERY_METHOD, *_DESCRIBE_A_MODEL, *allowed}
        for field in attrs.fields(type(self)):
            if field.name not in taken and getattr(self, field.name):
                raise InvalidValueError(f"{what} takes no --{field.name.replace('_', '-')}.")

    @property
    def _cluster(self) -> str:
        return (self.se or "").partition(":")[2].strip()

    def read_formula(self, scope: Scope) -> Formula:
        if self.formula is not None:
            return _parsed(self.formula)
        terms = tuple((Factor(Phrase.of(Name(name))),) for name in self.features)
        return Formula(scope.read(str(self.label), "the label"), terms)

    def models(self, scope: Scope) -> Models:
        formula = self.read_formula(scope)
        if formula.random:
            raise InvalidValueError("This model takes no random effects.")
        treatment = propensity.read_formula(self.iptw) if self.iptw else None
        if not formula.time and self.ties:
            raise InvalidValueError("`ties` is for a Cox model.")
        if formula.time and self.se == "HC3":
            raise InvalidValueError("A Cox model has no HC3 errors. Use HC0.")
        if self.model and families()[self.model].has_levels and self.se == "HC3":
            raise InvalidValueError(f"The {self.model} model has no HC3 errors. Use HC0.")
        scope.expect(
            [], [name for name in self.reference if not (self.site_effects and name == SITE)]
        )
        for own in filter(None, (formula, treatment)):
            expect(scope, own)
        competing = scope.variable(self.competing, "competing") if self.competing else None
        model = Model(scope, formula, self.model, self.reference, self.site_effects, competing)
        return Models(
            model,
            Model(scope, treatment, propensity.FAMILY, self._shared_references)
            if treatment
            else None,
            self._errors(scope),
            weights.column_of(scope, self.weights),
            [subgroups.split_by(scope, model, text) for text in dict.fromkeys(self.subgroups)],
            marginal.column_of(model, self.marginal) if self.marginal else None,
        )

    @property
    def _shared_references(self) -> dict[str, Any]:
        return {name: level for name, level in self.reference.items() if name != SITE}

    def _errors(self, scope: Scope) -> robust.Errors | None:
        """None if they are left to the data."""
        if not (name := self._cluster):
            return robust.Errors(self.se) if self.se else None
        if scope.means_the_sites(name):
            return robust.BY_SITE
        if scope.has_levels(name):
            if (variable := scope.column(name)).levels is None:
                raise InvalidValueError(f"To cluster by {name}, list its `levels`.")
            return robust.Errors(str(self.se), category=variable)
        if not scope.is_id(name):
            text = f"Each value of {name} at each site counts as a cluster."
            advice = "If a cluster can span sites, list the column's `levels` in a schema."
            scope.notices[Notice(METHOD, text, advice, name)] = None
        return robust.Errors(str(self.se), name)

    def declare(self, scope: Scope) -> Declaration:
        models = self.models(scope)
        model, treatment, errors = models.outcome, models.treatment, models.errors
        for name in self.reference:
            if not matching_names(name, [variable.name for variable in models.needs]):
                raise InvalidValueError(
                    f"--reference takes a feature, or a label that is a column. {name} is neither."
                )
        numeric = [name for name, variable in model.factors.items() if not variable.levels]
        for name, unit in self.per.items():
            is_positive = isinstance(unit, numbers.Real) and 0 < float(unit) < math.inf
            if not is_positive or not matching_names(name, numeric):
                raise InvalidValueError("--per takes a numeric feature and a positive number.")
        if self.by_site and model.within_sites and not model.time:
            raise InvalidValueError(
                "--by-site fits the model at each site, so leave `site` out of it."
            )
        patient = scope.file.schema.id
        queries = fitting.queries_of(model)
        if treatment or models.weights:
            queries += [weights.WeightSums, weights.Dominance]
        if errors or treatment or models.weights or patient or model.competing:
            queries.append(robust.ScoreProducts)
        if errors and errors.category:
            queries.append(robust.ClusterScores)
        if any(family.gives_odds for family in model.families):
            queries += performance.QUERIES
        if treatment:
            queries += propensity.queries_of(treatment)
        if model.time:
            queries += [*proportionality.queries_of(model), concordance.Pairs]
        if self.marginal:
            queries.append(marginal.MeanPredictions)
        if self.by_site:
            queries += [heterogeneity.HasEstimates, heterogeneity.WeightedEstimates]
        if self.site_estimates:
            queries.append(heterogeneity.OwnEstimates)
        if self.table:
            queries += Request(model.label, histograms=True).queries
        cluster = errors.clusters if errors and isinstance(errors.clusters, str) else None
        return Declaration(
            words=self._words(),
            queries=[*dict.fromkeys(queries)],
            needs=[*dict.fromkeys(models.needs)],
            groups_by=[split.coded for split in models.splits],
            clusters=[*dict.fromkeys(filter(None, (cluster, patient)))],
            meaning=models.meaning,
            shows_sites=self.site_estimates,
            holds=models.holds,
            spans=model.spans | (treatment.spans if treatment else {}),
        )

    def units_of(self, model: Model) -> dict[str, float]:
        """`per`, by the names that the model has for its factors."""
        return {matching_names(name, model.factors)[0]: n for name, n in self.per.items()}

    def _words(self) -> str:
        more = {
            "with weights from a column": self.weights,
            "with a further model for each term by itself": self.crude,
            "with the first term's effect and the numbers of patients in subgroups": self.subgroups,
            "with its mean prediction at each level of a term": self.marginal,
        }
        return ", ".join(["fits a regression model", *(text for text in more if more[text])])

    def run(self, bound: Bound) -> Steps[Regression]:
        models, ties = self.models(bound.scope), self.ties or TIES[0]
        model, sampling, balancing, balance = models.outcome, None, None, None
        if models.weights:
            sampling = yield from weights.read_weights(bound, models.weights)
        if models.treatment:
            treated = yield from fitting.fit_model(bound, models.treatment)
            balancing, balance = yield from propensity.weigh(
                bound, treated, str(self.iptw), self.estimand, self.trim
            )
        errors = plain_errors = models.errors or (
            yield from _default_errors(bound, model, bool(self.iptw or self.weights))
        )
        # Propensity weights are an adjustment, so crude estimates have none.
        if self.iptw and self.crude and not models.errors:
            plain_errors = yield from _default_errors(bound, model, is_weighted=False)
        fits = refits.Refitter(bound, sampling or balancing, errors, ties, self.units_of(model))
        plain = attrs.evolve(fits, weights=sampling, errors=plain_errors)
        by_split = {own.variable.name: subgroups.compare(fits, model, own) for own in models.splits}
        (reporter, regression), crude, split = yield from together(
            [
                self._main_fit(fits, models),
                refits.crude(plain, model) if self.crude else done(None),
                each(by_split),
            ]
        )
        named = models.weights and models.weights.name
        whole: Regression = reporter.guarded(
            attrs.evolve(
                regression, iptw=balance, weights=named, crude=crude, subgroups=split or None
            )
        )
        return whole

    def _main_fit(
        self, fits: refits.Refitter, models: Models
    ) -> Steps[tuple[reporting.Reporter, Regression]]:
        bound, has_own_errors = fits.bound, fits.errors.name == "model"
        model = models.outcome
        fitted, clock = yield from together(
            [
                fitting.fit_model(bound, model, fits.weights, fits.ties, with_null=has_own_errors),
                proportionality.find_clock(bound, model),
            ]
        )
        reporter = reporting.Reporter(bound, fitted, fits.per)
        _, predicted, assessed, spread, table, ordered, trends = yield from together(
            [
                reporter.settle(fits.errors),
                marginal.predict(reporter, models.marginal) if models.marginal else done(None),
                performance.assess(bound, fitted) if fitted.family.gives_odds else done(None),
                heterogeneity.compare(reporter, fits.errors, self.site_estimates)
                if self.by_site
                else done(None),
                self.table_1(bound, fitted) if self.table else done(None),
                concordance.measure(bound, fitted) if model.time else done(None),
                proportionality.test(bound, fitted, clock),
            ]
        )
        regression = reporter.regression(self.formula)
        return reporter, attrs.evolve(
            regression,
            performance=assessed,
            heterogeneity=spread,
            table=table,
            concordance=ordered,
            ph_test=trends,
            marginal=predicted and marginal.standardise(reporter, predicted),
        )

    def table_1(self, bound: Bound, fitted: fitting.Fitted) -> Steps[Any]:
        """Compares the two outcomes, if there are two and each patient has one."""
        label, shown = fitted.model.label, [*fitted.model.factors.values()]
        by = label if label.levels else fitted.outcome if fitted.outcome.is_condition else None
        if by is None or bound.has_repeats:
            by, shown = None, [label, *shown]
        return summarise(bound, dict.fromkeys(shown, bound.size), Request(by, histograms=True))


def _default_errors(bound: Bound, model: Model, is_weighted: bool) -> Steps[robust.Errors]:
    is_robust = is_weighted or model.competing is not None
    if not bound.has_repeats:
        return robust.Errors("HC0" if is_robust else "model")
    if model.entry and not is_robust:
        [[events]] = yield from ask(Counts(bound.patients, [model.outcome.node]))
        if reporting.are_one_stay(model, events):
            return robust.Errors("model")
    patient = str(bound.scope.file.schema.id)
    bound.note(METHOD, "Some patients have several rows, so the errors are clustered by patient.")
    return robust.Errors(f"{robust.CLUSTER}{patient}", patient)
