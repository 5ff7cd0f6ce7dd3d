"""Multiple imputation: the same model is fitted to each completed set, and the fits are pooled."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration
from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.findings.imputed import Imputation, ImputedColumn
from fedcomp.analytics.methods.regress.imputed import chains, document, pooling, survey
from fedcomp.analytics.methods.regress.imputed.layout import Layout, lay_out
from fedcomp.analytics.methods.regress.imputed.sites import SITES, Completed
from fedcomp.analytics.methods.regress.ordinary import Ordinary
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models.formula import Factor, Formula
from fedcomp.analytics.notices import METHOD, Notice
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.filling import on_filled, side_by_side
from fedcomp.analytics.queries.steps import Steps, ask, together
from fedcomp.analytics.report import Context, Document
from fedcomp.analytics.rules.figures import about, changed
from fedcomp.analytics.study.scope import Scope
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import all_of, columns_in, has

MOST_IMPUTATIONS = 200
_CAN_BE_POOLED = (
    *("impute", "auxiliary", "se", "ties", "competing", "gee", "site_effects"),
    *("iptw", "estimand", "trim", "weights", "crude", "subgroups", "marginal"),
)


class _OneImputation(Scope):
    """It has notices of its own, and the `knots` that all the imputations share."""

    def __init__(self, scope: Scope, knots: Mapping[Node, Sequence[float]]) -> None:
        vars(self).update(vars(scope))
        self.notices, self.knots = {}, knots


@attrs.frozen(kw_only=True, slots=False)
class Imputed(Ordinary):
    impute: int | None = options.number(
        "fill in missing values M times, by chained equations, and pool the fits",
        "M",
        within=(2, MOST_IMPUTATIONS),
        whole=True,
    )
    auxiliary: tuple[str, ...] = options.names(
        "with --impute, other columns that help to predict the missing values", parsed=True
    )

    def __attrs_post_init__(self) -> None:
        if self.impute:
            self.refuse_options("--impute", *_CAN_BE_POOLED)
        elif self.auxiliary:
            raise InvalidValueError("--auxiliary needs --impute.")
        super().__attrs_post_init__()

    @classmethod
    def wording(cls, result: Regression, context: Context) -> Wording:
        return document.wording(result, super().wording(result, context))

    @classmethod
    def document(cls, result: Regression, context: Context) -> Document:
        found = super().document(result, context)
        return attrs.evolve(found, blocks=[*found.blocks, *document.tables(result, context)])

    @classmethod
    def methods_sentence(cls, result: Regression, context: Context) -> str:
        sentences = [*document.methods(result, context), super().methods_sentence(result, context)]
        return " ".join(sentences)

    def read_formula(self, scope: Scope) -> Formula:
        formula = super().read_formula(scope)
        if not isinstance(scope, _OneImputation):
            return formula

        def placed(factor: Factor) -> Factor:
            if factor.knots is None:
                return factor
            knots = scope.knots[scope.bind(factor.phrase).node]
            return attrs.evolve(factor, knots=call("list", *knots))

        return attrs.evolve(formula, terms=tuple((*map(placed, term),) for term in formula.terms))

    def _lay_out(self, scope: Scope, declared: Declaration) -> Layout:
        return lay_out(
            scope, declared, self.models(scope), self.read_formula(scope), self.auxiliary
        )

    def declare(self, scope: Scope) -> Declaration:
        declared = super().declare(scope)
        if not self.impute:
            return declared
        layout = self._lay_out(scope, declared)
        return attrs.evolve(
            declared,
            words=f"{declared.words}, after imputing missing values {self.impute} times",
            queries=[*dict.fromkeys([*declared.queries, *survey.QUERIES])],
            needs=[*dict.fromkeys([*declared.needs, *layout.auxiliary])],
            meaning=[declared.meaning, [each.node for each in layout.auxiliary]],
            may_lack=layout.may_lack,
            imputes=True,
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        if not self.impute:
            return (yield from super().run(bound))
        layout = self._lay_out(bound.scope, bound.declaration)
        # A Table 1 would describe values that were made up.
        fit = super(Imputed, attrs.evolve(self, table=False)).run
        if (plan := (yield from survey.make_plan(bound, layout, self.impute))) is None:
            bound.note(METHOD, "No value is missing, so nothing was imputed.")
            regression = yield from fit(bound)
            return changed(regression, lambda found: attrs.evolve(found, imputations=0))
        _note_approximations(bound, layout, plan)
        among = bound.patients
        yield from chains.run_chains(among, plan.chains, [*plan.models.values()], plan.draws)
        bounds = [
            attrs.evolve(
                bound, scope=_OneImputation(bound.scope, plan.knots), is_replicate=index > 0
            )
            for index in range(self.impute)
        ]

        def fit_one(one: Bound) -> Steps[Regression]:
            yield from _require_values(one)
            return (yield from fit(one))

        imputed = frozenset[str]().union(*(columns_in(column.node) for column in plan.models))
        tasks = (
            on_filled(fit_one(one), among, Completed(plan.chains, index))
            for index, one in enumerate(bounds)
        )
        fits = yield from side_by_side(tasks, imputed)
        bound.scope.notices |= dict.fromkeys(_notices(bounds))
        pooled, imputation = yield from together(
            [pooling.pool(bound, fits, imputed), _imputation(bound, layout, plan)]
        )
        whole: Regression = changed(
            pooled,
            lambda found: attrs.evolve(found, imputations=self.impute, imputation=imputation),
        )
        return whole


def _note_approximations(bound: Bound, layout: Layout, plan: survey.Plan) -> None:
    for column in filter(layout.is_shaped, plan.models):
        text = (
            f"{column.name} is imputed by a simpler model than the analysis, which can understate "
            "its curve or its interaction where many values are missing."
        )
        bound.note(METHOD, text, "Compare the fit to the complete records.", column.name)


def _require_values(bound: Bound) -> Steps[None]:
    needs = bound.declaration.needs
    # Not missing(x), which may itself be a term, and then tells of the recorded values.
    [counts] = yield from ask(Counts(bound.patients, [call("==", v.node, v.node) for v in needs]))
    for variable, rows in zip(needs, counts, strict=True):
        if rows < bound.size:
            raise InvalidValueError(
                f"{variable.name} is undefined for some imputed values of its columns. To impute "
                f"it as it stands, write coalesce({variable.name}, {variable.name})."
            )


def _notices(bounds: Sequence[Bound]) -> list[Notice]:
    """Of those that differ only in their figures, the first stands for all."""
    found: dict[str, Notice] = {}
    for notice in (notice for each in bounds for notice in each.scope.notices):
        found.setdefault(re.sub(r"(?<= )[-\d.,]+", "", notice.text), notice)
    return [*found.values()]


def _imputation(bound: Bound, layout: Layout, plan: survey.Plan) -> Steps[Imputation]:
    is_complete = all_of(has(column.node) for column in plan.models)
    [[complete]] = yield from ask(Counts(bound.patients, [is_complete]))
    return Imputation(
        cycles=about(chains.cycles_for(len(plan.models)), bound.size),
        columns={
            column.name: ImputedColumn(
                label=column.label,
                rows=plan.missing[column],
                model=model.target.scale.name,
                per_cluster=model.target.per_cluster,
            )
            for column, model in plan.models.items()
        },
        complete_rows=complete,
        auxiliary={each.name: each.label for each in layout.auxiliary},
        by_site=any(model.target.groups == SITES for model in plan.models.values()),
        clusters=plan.chains.clusters,
    )
