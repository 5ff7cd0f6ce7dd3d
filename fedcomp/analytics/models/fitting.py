"""From a model to its fit: its outcome, its columns, the checks, and Newton's loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.models import course, design, doubts
from fedcomp.analytics.models.course import Course
from fedcomp.analytics.models.design import Category, Column
from fedcomp.analytics.models.formula import MAX_TERMS
from fedcomp.analytics.models.likelihood import (
    Contributions,
    Family,
    FollowUp,
    Likelihood,
    Point,
    RowWeights,
)
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.models.newton import Fit, NotConvergedError, maximise
from fedcomp.analytics.models.outcomes import outcome_levels
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.models.weights import refuse_dominance
from fedcomp.analytics.notices import RULE, WithheldError
from fedcomp.analytics.queries import algebra, times
from fedcomp.analytics.queries.basis import Basis, Products, find_basis
from fedcomp.analytics.queries.counts import Count, Counts, Tabulation, level_sizes
from fedcomp.analytics.queries.moments import Moments, Profile
from fedcomp.analytics.queries.search import NearQuantiles
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, each, together
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Constant, Name, Node, call
from fedcomp.expressions.sources import EVERYONE


def queries_of(model: Model) -> list[type[Query[Any]]]:
    own = [] if model.within_sites else [q for family in model.families for q in family.queries]
    if model.time and not model.within_sites:
        own += times.queries_for(model.time.node, model.entry.node if model.entry else None)
    return [Counts, Tabulation, Moments, NearQuantiles, Products, Contributions, *own]


@attrs.frozen(eq=False)
class Design:
    """The model's columns, once the data have settled its levels and knots.

    `is_rare` marks the columns that are left out because they tell only a few patients apart.
    """

    columns: list[Column]
    profiles: list[Profile]
    is_rare: list[bool]
    categories: dict[str, Category]
    references: dict[str, str]
    knots: dict[str, list[float]]
    # The factors that are numbers, and always 0 or 1.
    flags: list[str]


@attrs.frozen(eq=False)
class Fitted:
    """If the outcome is 0 or 1, then `outcome` is a condition, which `events` rows meet.

    `null_loss` is that of the model without its terms, if that was asked for.
    """

    model: Model
    outcome: Variable
    events: Count | None
    design: Design
    likelihood: Likelihood
    fit: Fit
    dof: int
    null_loss: float | None

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def point(self) -> Point:
        return Point(self.likelihood, self.fit.at)

    @property
    def to_units(self) -> Array:
        """From the parameters to each equation's intercept and coefficients, less the start."""
        matrix = self.likelihood.reported.to_units * self.family.unit
        return self.likelihood.for_each_equation(matrix)

    @property
    def coefficients(self) -> Array:
        coefficients = algebra.product(self.to_units, self.fit.at)
        coefficients[:: len(self.design.columns) + 1] += self.family.starts
        return coefficients


def fit_model(
    setting: Setting,
    model: Model,
    weights: RowWeights | None = None,
    ties: str = "efron",
    *,
    with_null: bool = False,
    maximiser: Callable[[Setting, Likelihood], Steps[tuple[Likelihood, Fit]]] | None = None,
) -> Steps[Fitted]:
    among, outcome = setting.patients, model.outcome
    offset = _added([own.node for own in model.offsets]) if model.offsets else None
    time = model.time
    numbers = [own.node for own in model.factors.values() if own.levels is None]
    nodes = dict.fromkeys([outcome.node, *numbers, *filter(None, [offset])])
    profiles, categories, [outcomes], (fitted_as, levels), _ = yield from together(
        [
            each({node: ask(Moments(among, node)) for node in nodes}),
            _categories(setting, model),
            ask(Counts(among, [call("==", outcome.node, code) for code in (0, 1)])),
            outcome_levels(setting, model) if model.has_levels else done((outcome.node, {})),
            course.check(among, *model.of_course) if time else done(None),
        ]
    )
    for node in (node for node in nodes if isinstance(node, Name)):
        doubts.of_zeros(setting, node.name, profiles[node])
    family = _family(setting, model, profiles[outcome.node], outcomes, profiles.get(offset))
    family = attrs.evolve(family, levels=levels)
    found = yield from _design(setting, model, categories, profiles)
    basis = yield from _basis(setting, found, family)
    likelihood = Likelihood(
        family,
        among,
        basis,
        fitted_as,
        offset,
        weights,
        follow_up=_follow_up(model, categories, ties) if time else None,
        site_intercepts=model.within_sites and not time,
    )
    if not likelihood.coefficients:
        raise InvalidValueError("Every feature is the same in all the complete rows.")
    own_intercepts = len(setting.sites) * len(family.equations) if likelihood.site_intercepts else 0
    if (dof := setting.size - likelihood.parameters - own_intercepts) < 1:
        raise _too_few_rows(setting)
    _, _, null_loss, (likelihood, fit) = yield from together(
        [
            _refuse_outlier(setting, found, basis),
            _check_weights(setting, model, found, likelihood),
            _null_loss(setting, likelihood) if with_null and not time else done(None),
            _naming_terms(setting, found, (maximiser or _maximise)(setting, likelihood)),
        ]
    )
    if with_null and time:  # With no intercept to fit, that is where it started.
        null_loss = fit.first_loss
    dof -= likelihood.family.extras - family.extras
    separating = [term % len(basis.standard) for term in fit.separating]
    yield from doubts.refuse_extremes(setting, _suspects(found, [*basis.collinear, *separating]))
    outcome, events = (
        (_as_condition(outcome), outcomes[1]) if family.needs_binary else (outcome, None)
    )
    return Fitted(model, outcome, events, found, likelihood, fit, dof, null_loss)


def _added(nodes: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(call, "+"), nodes)


def _as_condition(outcome: Variable) -> Variable:
    if outcome.is_condition:
        return outcome
    name, value = outcome.name, call("==", outcome.node, 1)
    return Variable(
        f"{name}==1", outcome.label, value=value, is_condition=True, opposite=f"{name}!=1"
    )


def _too_few_rows(setting: Setting) -> InvalidValueError:
    rows = counted(int(setting.size), "complete row")
    return InvalidValueError(f"There are too many terms for {rows}. Use fewer features.")


def _categories(setting: Setting, model: Model) -> Steps[dict[str, Category]]:
    def settle(variable: Variable) -> Steps[Category | None]:
        sizes = yield from level_sizes(setting.patients, variable)
        is_pooled = variable.name in model.factors or not model.within_sites
        if variable is model.label or not is_pooled:
            return None
        return design.without_rare_levels(setting, variable, sizes)

    found = yield from each({own.name: settle(own) for own in model.needs if own.levels})
    return {name: category for name, category in found.items() if category}


def _family(
    setting: Setting, model: Model, outcome: Profile, sizes: Sequence[Count], offset: Profile | None
) -> Family:
    kind, name = max(model.families, key=lambda family: family.suits(outcome)), model.outcome.name
    if not outcome.std > 0 and not (kind.follows_up and sizes[1]):
        raise InvalidValueError(f"The label {name} is the same in every complete row.")
    if kind.needs_binary and not outcome.is_binary:
        raise InvalidValueError(
            f"A {kind.name} model needs a label of 0 and 1, or a condition such as '{name}>0' or "
            f"'{name}==2'."
        )
    if outcome.is_binary:
        setting.limits.require_outcomes(*(sizes[1:] if kind.follows_up else sizes))
    else:
        setting.limits.require_outcomes(outcome.exceptions)
    family: Family = kind(outcome, offset.mean if offset else None)
    family.check(name)
    return family


def _design(
    setting: Setting,
    model: Model,
    categories: Mapping[str, Category],
    known: Mapping[Node, Profile],
) -> Steps[Design]:
    among, size, profiles = setting.patients, int(setting.size), dict(known)
    factors = {
        n: categories[n].variable if n in categories else v for n, v in model.factors.items()
    }
    knots = yield from each(
        {
            name: design.place_knots(setting, factors[name], profiles[factors[name].node], given)
            for name, given in model.splines.items()
        }
    )
    options = {
        name: design.spline_columns(own, knots[name]) if name in knots else design.columns_of(own)
        for name, own in factors.items()
    }
    if sum(map(len, options.values())) > MAX_TERMS:
        raise InvalidValueError(f"The model has more than {MAX_TERMS} terms.")
    references = {}
    for name in (name for name in factors if name in categories):
        fitted_as, given = categories[name].fitted_as, model.references.get(name)
        if given is not None and given not in fitted_as:
            raise InvalidValueError(f"No complete row has the reference level {name}={given}.")
        references[name] = fitted_as[given] if given else next(iter(fitted_as.values()))
        for column, rows in zip(options[name], categories[name].rows, strict=True):
            profiles[column.node] = Profile.of_flag(rows, size)
    columns = design.expand(model.terms, options, references)
    unknown = [column.node for column in columns if column.node not in profiles]
    profiles |= yield from each({node: ask(Moments(among, node)) for node in unknown})
    own = [profiles[column.node] for column in columns]
    is_rare = yield from _rare(setting, columns, own)
    flags = [n for n, v in factors.items() if v.levels is None and profiles[v.node].is_binary]
    return Design(columns, own, is_rare, dict(categories), references, knots, flags)


def _rare(setting: Setting, columns: list[Column], profiles: list[Profile]) -> Steps[list[bool]]:
    exceptions: Sequence[int] = [profile.exceptions for profile in profiles]
    # Those are exact only for a code, and count rows.
    if setting.has_repeats or any(own.at_usual > own.codes.max() for own in profiles):
        pairs = zip(columns, profiles, strict=True)
        differ = [call("!=", column.node, own.usual or 0) for column, own in pairs]
        [exceptions] = yield from ask(Counts(setting.patients, differ))
    is_rare = [*map(setting.limits.is_thin, exceptions)]
    for column in (column for column, rare in zip(columns, is_rare, strict=True) if rare):
        text = f"{column.name} is suppressed and left out: it tells {setting.limits.few} apart."
        setting.note(RULE, text, column=column.variable)
    return is_rare


def _basis(setting: Setting, found: Design, family: Family) -> Steps[Basis]:
    columns = found.columns
    if setting.size <= len(columns):
        raise _too_few_rows(setting)
    if len(columns) * (equations := len(family.equations)) > MAX_TERMS:
        raise InvalidValueError(f"The model has more than {MAX_TERMS} terms.")
    parameters = ((not family.follows_up) + found.is_rare.count(False)) * equations + family.extras
    setting.limits.require_size(parameters, setting.size)
    plain = Basis.standardising([column.node for column in columns], found.profiles)
    plain = attrs.evolve(plain, standard=np.where([False, *found.is_rare], 0.0, plain.standard))
    return find_basis(setting.patients, plain, int(setting.size), [each.name for each in columns])


def _follow_up(model: Model, categories: Mapping[str, Category], ties: str) -> FollowUp:
    stratum: Node = Constant(0)
    count = 1
    for variable in model.strata:
        if variable.name in categories:
            variable = categories[variable.name].variable
        size = len(variable.levels or (0, 1))
        stratum, count = call("+", call("*", stratum, size), variable.node), count * size
    return FollowUp(Course.of(*model.of_course), stratum, count, model.within_sites, ties)


def _suspects(found: Design, terms: Sequence[int]) -> dict[str, tuple[Node, Profile]]:
    return {
        found.columns[term - 1].name: (found.columns[term - 1].node, found.profiles[term - 1])
        for term in terms
        if not found.is_rare[term - 1]
    }


def _refuse_outlier(setting: Setting, found: Design, basis: Basis) -> Steps[None]:
    if (yield from setting.stands_apart(basis)):
        yield from doubts.refuse_extremes(
            setting, _suspects(found, range(1, len(found.columns) + 1))
        )
        raise WithheldError(
            "The model's terms set one patient apart from all the others, so its figures could "
            "give that patient's outcome. Look for an extreme value, or for two terms that nearly "
            "agree."
        )


def _check_weights(
    setting: Setting, model: Model, found: Design, likelihood: Likelihood
) -> Steps[None]:
    if likelihood.weights is None or setting.limits.are_off:
        return done(None)
    categories = (own for name, own in found.categories.items() if name in model.factors)
    groups = [EVERYONE, *(level for own in categories for level in own.conditions.values())]
    for column, profile, is_rare in zip(found.columns, found.profiles, found.is_rare, strict=True):
        if profile.is_binary and profile.std > 0 and not is_rare and column.level is None:
            groups += [column.node, call("not", column.node)]
    with_own_means = len(groups) if len(model.factors) == 1 else 1
    return refuse_dominance(setting, likelihood.weights, likelihood.basis, groups, with_own_means)


def _naming_terms(
    setting: Setting, found: Design, fitting: Steps[tuple[Likelihood, Fit]]
) -> Steps[tuple[Likelihood, Fit]]:
    try:
        return (yield from fitting)
    except NotConvergedError as error:
        terms = error.terms
    yield from doubts.refuse_extremes(setting, _suspects(found, terms))
    raise NotConvergedError(terms, ", ".join(found.columns[term - 1].name for term in terms))


def _null_loss(setting: Setting, likelihood: Likelihood) -> Steps[float]:
    only_intercept = attrs.evolve(likelihood, basis=Basis.standardising([], []))
    _, fit = yield from _maximise(setting, only_intercept)
    return fit.loss


def _maximise(setting: Setting, plain: Likelihood) -> Steps[tuple[Likelihood, Fit]]:
    likelihood = yield from plain.family.prepare(plain, setting)
    fit, count = (yield from maximise(likelihood)), likelihood.coefficients
    family = likelihood.family
    while stage := family.next_stage(fit.last.summaries * family.size, fit.at[count:]):
        family, likelihood = stage, attrs.evolve(likelihood, family=stage)
        later = yield from maximise(likelihood, np.pad(fit.at[:count], (0, family.extras)))
        # Separation is told by how the coefficients ran away, which they did in the first stage.
        steps = fit.steps + later.steps
        fit = attrs.evolve(
            fit, last=later.last, at=later.at, root=later.root, loss=later.loss, steps=steps
        )
    yield from likelihood.check_fit(fit.last, fit.root)
    return likelihood, fit
