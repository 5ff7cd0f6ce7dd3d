"""`regress`: the ordinary fit, under each other way of fitting.

A way of fitting is a folder. Its class adds options, and passes on to `super()` when they are not
given. The first in line may run those after it many times, as imputation does.
"""

import attrs

from fedcomp.analytics.methods.interface import Bound, Declaration, LinearModel
from fedcomp.analytics.methods.regress.gee.method import Gee
from fedcomp.analytics.methods.regress.imputed.method import Imputed
from fedcomp.analytics.methods.regress.mixed.method import Mixed
from fedcomp.analytics.methods.regress.ordinary import Models
from fedcomp.analytics.methods.regress.penalised.method import Penalised
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models.families import families
from fedcomp.analytics.queries.steps import Steps
from fedcomp.analytics.rules.figures import changed
from fedcomp.analytics.study.scope import Scope


@attrs.frozen(kw_only=True)
class Regress(Imputed, Penalised, Gee, Mixed):
    """What the rules need of a model, however it is fitted."""

    def declare(self, scope: Scope) -> Declaration:
        declared, models = super().declare(scope), self.models(scope)
        model, treatment = models.outcome, models.treatment
        tabulated = [model.label] if self.table else []
        return attrs.evolve(
            declared,
            sums_by=[*tabulated, *([treatment.label] if treatment else [])],
            linear_model=_as_linear(models, self.crude),
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        regression = yield from super().run(bound)
        if bound.limits.are_off:
            return regression
        return changed(regression, _without_products)


def _as_linear(models: Models, is_crude: bool) -> LinearModel | None:
    """A model of a mean that has only one term gives each level's mean, as a linear one does.

    So do crude estimates, with the mean of all. One term's effects in subgroups give their means.
    """
    model = models.outcome
    if model.time or (model.outcome.is_condition and not model.is_family_given):
        return None
    terms = [*model.factors.values()]
    alone = [*terms, *(each.variable for each in models.splits)] if len(terms) == 1 else []
    alone = alone or (terms if is_crude else [])
    if any(family.has_variance for family in model.families):
        return LinearModel(model.outcome, alone or terms, alone, not model.is_family_given)
    has_means = alone and all(family.has_mean for family in model.families)
    return LinearModel(model.outcome, alone, alone, unless_flag=True) if has_means else None


def _without_products(regression: Regression) -> Regression:
    """A linear model's whole covariance gives the sum of each product of two of its terms.

    That is the number who have two traits, however few, and every term's sum in every group.
    """
    if not families()[regression.model].has_variance:
        return regression
    variables = [term.variable for term in regression.terms.values()]
    covariance = [
        [entry if first == second else None for second, entry in zip(variables, row, strict=True)]
        for first, row in zip(variables, regression.covariance, strict=False)
    ]
    return attrs.evolve(regression, covariance=covariance)
