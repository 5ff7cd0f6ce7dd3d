"""`regress`: the ordinary fit, under each other way of fitting.

A way of fitting is a folder. Its class adds options, and passes on to `super()` when they are not
given. The first in line may run those after it many times, as imputation does.
"""

import attrs

from fedcomp.analytics.methods.interface import Bound, Declaration, LinearModel
from fedcomp.analytics.methods.regress import blurring, cells
from fedcomp.analytics.methods.regress.gee.method import Gee
from fedcomp.analytics.methods.regress.imputed.method import Imputed
from fedcomp.analytics.methods.regress.mixed.method import Mixed
from fedcomp.analytics.methods.regress.ordinary import Models
from fedcomp.analytics.methods.regress.penalised.method import Penalised
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models.families import families
from fedcomp.analytics.notices import RULE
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
            linear_model=self._as_linear(models),
        )

    def _as_linear(self, models: Models) -> LinearModel | None:
        """A model of a mean that has only one term gives each level's mean, as a linear one does.

        So do crude estimates, with the mean of all, and a lasso, which may keep only one term. One
        term's effects in subgroups give their means. Any other model can lose all but one term, if
        the rest turn out to be rare or constant.
        """
        model = models.outcome
        if model.time or (model.outcome.is_condition and not model.is_family_given):
            return None
        terms = [*model.factors.values()]
        is_linear = any(family.has_variance for family in model.families)
        is_solvable = is_linear and not self.penalty and 1 < len(terms) <= cells.FEW_TERMS
        alone = [*terms, *(each.variable for each in models.splits)] if len(terms) == 1 else []
        alone = alone or (terms if self.crude or self.selects or is_solvable else [])
        if not (is_linear or all(family.has_mean for family in model.families)):
            return None
        return LinearModel(
            model.outcome,
            alone or terms,
            alone,
            unless_flag=not (is_linear and model.is_family_given),
            is_solvable=is_solvable,
            has_link=not is_linear,
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        regression = yield from super().run(bound)
        return changed(regression, lambda found: _without_products(bound, found))


def _without_products(bound: Bound, regression: Regression) -> Regression:
    if bound.limits.are_off or not families()[regression.model].has_variance:
        return regression
    if not regression.rounded_errors:
        return blurring.within_terms(regression)
    bound.note(
        RULE,
        "The standard errors and test statistics are rounded, by about 1% at most. So are the "
        "measures of fit, more coarsely, and there is no likelihood ratio. Some levels of two "
        f"terms share {bound.limits.few}, whose number the exact figures would give.",
    )
    return blurring.with_rounded_errors(regression)
