"""A model with a penalty on its terms, and the cross-validation of any model."""

from __future__ import annotations

import math
from typing import Any

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration
from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.findings.penalised import CrossValidation
from fedcomp.analytics.methods.regress.ordinary import Models, Ordinary
from fedcomp.analytics.methods.regress.penalised import document, measures, path, reporting
from fedcomp.analytics.methods.regress.penalised.folds import MOST_FOLDS, FoldSizes, or_notice
from fedcomp.analytics.methods.regress.penalised.refitting import FoldLosses, TrainingSums
from fedcomp.analytics.methods.regress.penalised.unpenalised import HoldsATerm, refit_ordinary
from fedcomp.analytics.methods.regress.refits import Refitter
from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models import fitting
from fedcomp.analytics.models.risk_sets import TIES
from fedcomp.analytics.queries.steps import Query, Steps, done, together
from fedcomp.analytics.report import Context, Document
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import SITE, Scope
from fedcomp.core.errors import InvalidValueError

_MIXES = {"lasso": 1.0, "elasticnet": 0.5, "ridge": 0.0}
_FAMILIES = ("linear", "logistic", "poisson", "cox")
_BESIDE_A_PENALTY = ("penalty", "strength", "mix", "one_se", "folds", "ties")
_BESIDE_FOLDS = ("folds", "ties", "se", "crude", "subgroups", "marginal", "by_site")


@attrs.frozen(kw_only=True, slots=False)
class Penalised(Ordinary):
    penalty: str | None = options.text("shrink the terms towards zero", choices=lambda: _MIXES)
    strength: tuple[float, ...] = options.number_list(
        "the penalty's strength, or several for cross-validation to choose from (default: a path)",
        "S,S",
    )
    mix: float | None = options.number(
        "the lasso's share of an elastic net (default: 0.5)", "SHARE"
    )
    one_se: bool = options.switch("choose the greatest strength within one SE of the best")
    folds: str | None = options.count_or_text(
        "cross-validate in N folds, or by leaving out each site, which shows its figures", "N|site"
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        problem, count = None, len({*self.strength})
        if self.folds not in (None, SITE, *map(str, range(2, MOST_FOLDS + 1))):
            problem = f"`folds` is a whole number from 2 to {MOST_FOLDS}, or site."
        elif not self.penalty and (self.strength or self.one_se):
            problem = "--strength and --one-se need --penalty."
        elif self.mix is not None and (self.penalty != "elasticnet" or not 0 <= self.mix <= 1):
            problem = "`mix` is a share from 0 to 1, for --penalty elasticnet."
        elif count > path.MOST_STRENGTHS or not all(0 < s < math.inf for s in self.strength):
            problem = f"`strength` is up to {path.MOST_STRENGTHS} positive numbers."
        elif self.one_se and count == 1:
            problem = "--one-se chooses among strengths, and only one is given."
        elif self._flag and self.model not in (None, *_FAMILIES):
            problem = f"{self._flag} takes a linear, logistic, Poisson or Cox model."
        if problem:
            raise InvalidValueError(problem)
        if self.penalty:
            self.refuse_options("--penalty", *_BESIDE_A_PENALTY)
        elif self.folds:
            self.refuse_options("--folds", *_BESIDE_FOLDS, "site_estimates")

    @property
    def _flag(self) -> str | None:
        return "--penalty" if self.penalty else "--folds" if self.folds else None

    @property
    def selects(self) -> bool:
        """Whether the penalty can leave terms out."""
        return self.penalty not in (None, "ridge")

    @property
    def _rule(self) -> str:
        if len({*self.strength}) == 1:
            return path.GIVEN
        return path.ONE_SE if self.one_se else path.BEST

    @classmethod
    def wording(cls, result: Regression, context: Context) -> Wording:
        # Its errors are of no kind that needs a note.
        words = super().wording(
            attrs.evolve(result, se="model") if result.penalty else result, context
        )
        name = f"{words.name}, penalised" if result.penalty else words.name
        return attrs.evolve(words, name=name, notes=(*words.notes, *document.method_notes(result)))

    @classmethod
    def document(cls, result: Regression, context: Context) -> Document:
        whole = super().document(result, context)
        blocks = [*whole.blocks]
        if result.penalty:
            table, *charts = document.penalised(
                result, result.penalty, context, cls.wording(result, context)
            )
            [place] = [
                i for i, each in enumerate(blocks) if getattr(each, "title", "") == table.title
            ]
            blocks[place : place + 1] = [table, *charts]
        if result.cross_validation:
            blocks += document.cross_validation(result, result.cross_validation, context)
        return attrs.evolve(whole, blocks=blocks)

    def declare(self, scope: Scope) -> Declaration:
        if not self._flag:
            return super().declare(scope)
        if self.read_formula(scope).random:
            raise InvalidValueError(f"{self._flag} takes no random effects.")
        declared, model = super().declare(scope), self.models(scope).outcome
        if model.time and not model.within_sites:
            raise InvalidValueError(f"With {self._flag}, a Cox model needs strata(site).")
        name = self._cluster
        if name and self.folds != SITE and not (scope.is_id(name) or scope.means_the_sites(name)):
            raise InvalidValueError(
                f"Random folds would split the clusters of {name}, which flatters the model. Make "
                "it the schema's `id`, or use --folds site."
            )
        queries: list[type[Query[Any]]] = [*declared.queries]
        words, by_site = declared.words, self.folds == SITE
        if self.penalty:
            words += ", with a penalty"
        if self.folds or self._rule != path.GIVEN:
            queries += [FoldSizes, TrainingSums, FoldLosses]
            words += f", and again without each {'site' if by_site else 'fold of the patients'}"
        if self.folds:
            queries += measures.queries(any(each.gives_odds for each in model.families), by_site)
        if by_site and not self.penalty:
            queries.append(HoldsATerm)
        return attrs.evolve(
            declared,
            words=words,
            queries=[*dict.fromkeys(queries)],
            shows_sites=declared.shows_sites or by_site,
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        return self._penalised(bound, self.penalty) if self.penalty else super().run(bound)

    def _penalised(self, bound: Bound, name: str) -> Steps[Regression]:
        model, mix = (
            self.models(bound.scope).outcome,
            _MIXES[name] if self.mix is None else self.mix,
        )
        strengths = sorted({*self.strength}, reverse=True)
        search = path.Search(bound, name, mix, strengths, self._rule, self.folds)
        fitted = yield from fitting.fit_model(
            bound, model, ties=self.ties or TIES[0], maximiser=search.maximise
        )
        fit = fitted.fit
        assert isinstance(fit, path.PenalisedFit)
        reporter = Reporter(bound, fitted, self.units_of(model))
        _, needs, validated, table = yield from together(
            [
                reporting.settle(reporter),
                reporting.given_away(bound, fitted),
                or_notice(bound, measures.assess(bound, fit.refitted, fit.place))
                if fit.refitted and self.folds
                else done(None),
                self.table_1(bound, fitted) if self.table else done(None),
            ]
        )
        penalty = attrs.evolve(fit.penalty, path=reporter.guard(fit.penalty.path, *needs))
        regression = attrs.evolve(
            reporting.regression(reporter, self.formula, needs),
            penalty=about(penalty, bound.size),
            cross_validation=reporter.guard(validated, *needs),
            table=table,
        )
        return reporter.guarded(regression)

    def _main_fit(self, fits: Refitter, models: Models) -> Steps[tuple[Reporter, Regression]]:
        reporter, regression = yield from super()._main_fit(fits, models)
        if self.folds:
            validated = yield from or_notice(fits.bound, _ordinary(reporter, self.folds))
            regression = attrs.evolve(regression, cross_validation=reporter.guard(validated))
        return reporter, regression


def _ordinary(reporter: Reporter, folds: str) -> Steps[CrossValidation]:
    refitted = yield from refit_ordinary(reporter.bound, reporter.fitted, folds)
    return (yield from measures.assess(reporter.bound, refitted, 0))
