"""Mixed models: a formula with `(1 | site)` or `(1 + x | COLUMN)`."""

from __future__ import annotations

import attrs

from fedcomp.analytics.methods.interface import Bound, Declaration
from fedcomp.analytics.methods.regress import grouped
from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.grouped import GroupedReporter, Grouping
from fedcomp.analytics.methods.regress.mixed import document
from fedcomp.analytics.methods.regress.mixed.fitting import FEW_SITES, RandomTerm, fit_mixed
from fedcomp.analytics.methods.regress.mixed.integrals import IntegratedStep
from fedcomp.analytics.methods.regress.mixed.linear import LinearStep
from fedcomp.analytics.methods.regress.ordinary import Models, Ordinary
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models.fitting import fit_model
from fedcomp.analytics.models.formula import Product, RandomEffects
from fedcomp.analytics.models.model import Model, expect
from fedcomp.analytics.notices import METHOD, Notice
from fedcomp.analytics.queries.steps import Steps
from fedcomp.analytics.report import Context, Document
from fedcomp.analytics.study.scope import SITE, Scope
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.sources import EVERYONE

_WHAT = "A mixed model"
_OF_FEW_SITES = (
    "has a random intercept for each of only a few sites. Whoever knows their sizes can work out "
    "each site's own mean from its results."
)


def _grouping(scope: Scope, name: str) -> Grouping:
    if scope.means_the_sites(name):
        return Grouping(SITE, EVERYONE)
    if scope.is_id(name):
        return Grouping(name, str(scope.file.schema.id))
    text = f"Each value of {name} at each site counts as a group."
    scope.notices[Notice(METHOD, text, column=name)] = None
    return Grouping(name, scope.column(name).node if scope.has_levels(name) else name)


def _slope(scope: Scope, model: Model, product: Product) -> str:
    names = [scope.bind(factor.phrase).name for factor in product]
    for term in model.terms:
        if set(term) == set(names):
            return ":".join(term)
    raise InvalidValueError(f"{':'.join(names)} has a random slope, so make it a term as well.")


def _random_terms(
    scope: Scope, model: Model, random: tuple[RandomEffects, ...]
) -> list[RandomTerm]:
    """The inner one comes first."""
    terms = [
        RandomTerm(
            _grouping(scope, each.group.text),
            tuple(_slope(scope, model, product) for product in each.slopes),
        )
        for each in random
    ]
    by_site = [term for term in terms if term.grouping.is_site]
    others = [term for term in terms if not term.grouping.is_site]
    if len(by_site) > 1 or len(others) > 1:
        raise InvalidValueError(
            f"{_WHAT} takes one random term for the sites, and one for groups within them, as in "
            "(1 | site) + (1 + x | id)."
        )
    if by_site and (model.within_sites or [SITE] in model.terms):
        raise InvalidValueError("The sites' intercepts are either a term or random, and not both.")
    return [*others, *by_site]


@attrs.frozen(kw_only=True, slots=False)
class Mixed(Ordinary):
    def models(self, scope: Scope) -> Models:
        if not (formula := self.read_formula(scope)).random:
            return super().models(scope)
        self.refuse_options(_WHAT, "site_effects", *grouped.OF_IMPUTATION)
        scope.expect([], self._shared_references if self.site_effects else self.reference)
        expect(scope, formula)
        model = Model(scope, formula, self.model, self.reference, self.site_effects)
        return Models(model, treatment=None, errors=None, weights=None, splits=[], marginal=None)

    def declare(self, scope: Scope) -> Declaration:
        plain = super().declare(scope)
        if not (random := self.read_formula(scope).random):
            return plain
        model = self.models(scope).outcome
        grouped.refuse_family(model, _WHAT)
        terms = _random_terms(scope, model, random)
        groupings = [term.grouping for term in terms if not term.grouping.is_site]
        columns = [each.by for each in groupings if isinstance(each.by, str)]
        categories = [scope.column(each.name) for each in groupings if each.by not in columns]
        sites = scope.file.header.sites if scope.file.header else None
        tells_sites = len(groupings) < len(terms) and 0 < len(sites or ()) <= FEW_SITES
        return attrs.evolve(
            grouped.declared(self, model, plain, LinearStep, IntegratedStep),
            words=f"{plain.words} with random effects, and gives no group's own effect",
            needs=[*dict.fromkeys([*plain.needs, *categories])],
            clusters=[*dict.fromkeys([*plain.clusters, *columns])],
            weighs_sites=not all(scope.is_id(term.grouping.name) for term in terms),
            risk=_OF_FEW_SITES if tells_sites else None,
            repeats=any(scope.is_id(each.name) for each in groupings),
            meaning=[plain.meaning, [[term.grouping.by, term.slopes] for term in terms]],
        )

    def run(self, bound: Bound) -> Steps[Regression]:
        if not (random := self.read_formula(bound.scope).random):
            return (yield from super().run(bound))
        model = self.models(bound.scope).outcome
        terms = _random_terms(bound.scope, model, random)
        if bound.has_repeats and not bound.scope.is_id(terms[0].grouping.name):
            text = "Some patients have several rows, and the errors do not allow for that."
            bound.note(METHOD, text, f"Group the rows with (1 | {bound.scope.file.schema.id}).")
        reporter = GroupedReporter(self, bound, (yield from fit_model(bound, model)))
        return reporter.guarded((yield from fit_mixed(reporter, terms)))

    @classmethod
    def wording(cls, result: Regression, context: Context) -> Wording:
        words = super().wording(result, context)
        if not result.random:
            return words
        name = words.name.replace("regression", "mixed model")
        notes = (*document.method_notes(result, context), *words.notes)
        return attrs.evolve(words, name=name, notes=notes)

    @classmethod
    def document(cls, result: Regression, context: Context) -> Document:
        plain = super().document(result, context)
        if not result.random:
            return plain
        return attrs.evolve(plain, blocks=[*plain.blocks, document.table(result, context)])
