"""Generalised estimating equations: the effect on the population's mean, from clustered rows."""

from __future__ import annotations

from typing import Any

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration
from fedcomp.analytics.methods.regress import grouped
from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.gee import equations
from fedcomp.analytics.methods.regress.grouped import GroupedReporter, Grouping
from fedcomp.analytics.methods.regress.ordinary import Ordinary
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models import robust
from fedcomp.analytics.models.fitting import fit_model
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries.steps import Steps, together
from fedcomp.analytics.report import Context
from fedcomp.analytics.report.numbers import fixed
from fedcomp.analytics.study.scope import Scope
from fedcomp.core.errors import InvalidValueError

EXCHANGEABLE, INDEPENDENCE = "exchangeable", "independence"
_WHAT = "A GEE model"
# Under about this many, the sandwich is known to be too narrow.
_FEW_CLUSTERS = 40


@attrs.frozen(kw_only=True, slots=False)
class Gee(Ordinary):
    gee: str | None = options.text(
        "fit estimating equations with this correlation among a patient's rows",
        choices=lambda: (EXCHANGEABLE, INDEPENDENCE),
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.gee:
            self.refuse_options(_WHAT, "gee", "se", "site_effects", *grouped.OF_IMPUTATION)

    def _clusters(self, scope: Scope) -> Grouping:
        errors, patient = self.models(scope).errors, scope.file.schema.id
        if errors is None and patient:
            return Grouping(patient, patient)
        if errors is None or not errors.name.startswith(robust.CLUSTER):
            raise InvalidValueError(
                f"{_WHAT} has clustered errors. Name the `id` in a schema, or give --se "
                "cluster:COLUMN."
            )
        if not isinstance(errors.clusters, str):
            raise InvalidValueError(
                "The clusters of a GEE model are a column's values within each site, and it has "
                "no `levels`. For the sites themselves, use (1 | site)."
            )
        return Grouping(errors.clusters, errors.clusters)

    def declare(self, scope: Scope) -> Declaration:
        plain = super().declare(scope)
        if not self.gee:
            return plain
        model, clusters = self.models(scope).outcome, self._clusters(scope)
        grouped.refuse_family(model, _WHAT)
        steps: list[Any] = [equations.EquationStep] if self.gee == EXCHANGEABLE else []
        return attrs.evolve(
            grouped.declared(self, model, plain, *steps, robust.ScoreProducts),
            words=f"{plain.words} by estimating equations",
            repeats=scope.is_id(clusters.name),
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        if not self.gee:
            return (yield from super().run(bound))
        clusters, model = self._clusters(bound.scope), self.models(bound.scope).outcome
        fitted, census = yield from together(
            [fit_model(bound, model), grouped.count_groups(bound, clusters)]
        )
        reporter, fit, correlation = GroupedReporter(self, bound, fitted), fitted.fit, None
        if self.gee == EXCHANGEABLE:
            rows_that, advice = f"{clusters.name} with several rows", "Leave --gee out."
            grouped.require_patients(bound, census.together, rows_that, advice)
            fit, _ = yield from together(
                [equations.solve(fitted, clusters), reporter.check_sizes(clusters, census.groups)]
            )
            if (correlation := float(fit.at[-1])) > equations.MOST_CORRELATION - 1e-9:
                text = f"The correlation within {clusters.name} is on its boundary, just under 1."
                bound.note(METHOD, text)
        if census.groups < _FEW_CLUSTERS:
            few = f"{census.groups} clusters of {clusters.name}"
            bound.note(METHOD, f"With only {few}, the errors may be too small.")
        # As in geepack, there is no correction for few clusters.
        root, _ = yield from robust.sandwich(
            bound, fit, robust.Errors("HC0", clusters.by), fitted.dof
        )
        count, errors = len(fitted.fit.at), robust.Errors(f"{robust.CLUSTER}{clusters.name}")
        regression = yield from reporter.conclude(
            fit.at[:count], fit.root[:count], root[:count], errors, fit.steps
        )
        figures = {"clusters": census.groups, "correlation": reporter.guard(correlation)}
        return reporter.guarded(attrs.evolve(regression, gee=self.gee, **figures))

    @classmethod
    def wording(cls, result: Regression, context: Context) -> Wording:
        words = super().wording(result, context)
        if not result.gee:
            return words
        found = "" if result.correlation is None else f" ({fixed(result.correlation, 3)})"
        note = (
            "The model was fitted by generalised estimating equations, with an "
            f"{result.gee} working correlation{found}."
        )
        return attrs.evolve(words, name=f"{words.name} (GEE)", notes=(note, *words.notes))
