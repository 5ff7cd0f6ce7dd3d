"""From the ordinary fit to the mixed one, and what it says of the groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Test
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import grouped
from fedcomp.analytics.methods.regress.findings import mixed as findings
from fedcomp.analytics.methods.regress.findings.mixed import Slope, Variation
from fedcomp.analytics.methods.regress.grouped import GroupedReporter, Grouping
from fedcomp.analytics.methods.regress.mixed.effects import Level, RandomDesign
from fedcomp.analytics.methods.regress.mixed.integrals import Integrated, IntegratedStep
from fedcomp.analytics.methods.regress.mixed.linear import LinearStep
from fedcomp.analytics.methods.regress.mixed.search import Optimum, Trial, minimise
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.models import robust
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Likelihood, Point
from fedcomp.analytics.models.model import INTERCEPT
from fedcomp.analytics.notices import METHOD, WithheldError
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Steps, ask, done, together
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

MAX_SLOPES = 3
# The intercept, the two SDs and a plain mean are four equations in the sites' means.
FEW_SITES = 4
_FEW_GROUPS = 10
# In groups of fewer rows of 0 and 1, Laplace's approximation is poor, and quadrature past that SD.
_FEW_ROWS, _WIDE = 10, 5
# A parameter under this is zero, for all that the rows can tell.
_BOUNDARY = 1e-3
# The variance of the logistic distribution, pi ** 2 / 3.
_LOGISTIC_VARIANCE = 3.289868133696453


@attrs.frozen
class RandomTerm:
    """`slopes` name terms of the model."""

    grouping: Grouping
    slopes: tuple[str, ...]

    def __str__(self) -> str:
        return f"({' + '.join(['1', *self.slopes])} | {self.grouping.name})"


@attrs.frozen(eq=False)
class _Surveyed:
    """`slopes` name the columns of the level's basis, after its intercept."""

    level: Level
    slopes: list[str]
    groups: int


def _survey(bound: Bound, fitted: Fitted, term: RandomTerm, is_nested: bool) -> Steps[_Surveyed]:
    design, family, name = fitted.design, fitted.family, term.grouping.name
    chosen = [
        (column, profile)
        for place, (column, profile) in enumerate(zip(design.columns, design.profiles, strict=True))
        if column.variable in term.slopes and place + 1 not in fitted.likelihood.basis.collinear
    ]
    if len(chosen) > MAX_SLOPES:
        raise InvalidValueError(f"{term} has {len(chosen)} slopes. The most is {MAX_SLOPES}.")
    nodes, slopes = [column.node for column, _ in chosen], [column.name for column, _ in chosen]
    census = yield from grouped.count_groups(bound, term.grouping, [fitted.outcome.node, *nodes])
    # Where the model is not linear, a number among its terms leaves too many unknowns.
    is_solvable = family.has_variance or all(each.is_binary for each in design.profiles)
    if term.grouping.is_site and is_solvable and census.thin_sites and census.groups <= FEW_SITES:
        raise WithheldError(
            f"With so few sites, {term} can be solved for each one's mean, and one has "
            f"{bound.limits.few}. Make `site` a term instead, or keep that site out by min_rows."
        )
    if is_nested and not census.apart:
        raise InvalidValueError(f"Each site has one group of {name}, so leave {term} out.")
    # Only a count has a variance of its own to compare with, whatever the groups' sizes.
    tells_dispersion = not (family.has_variance or family.outcome.is_binary)
    if not tells_dispersion:
        rows_that = f"{name} with several rows"
        grouped.require_patients(bound, census.together, rows_that, f"Leave {term} out.")
    for column, patients in zip([fitted.model.label.name, *slopes], census.varying, strict=True):
        if column in slopes or not tells_dispersion:
            rows_that = f"{name} within which {column} varies"
            grouped.require_patients(bound, patients, rows_that, f"{term} cannot be fitted.")
    if census.groups * (1 + len(slopes)) + (not tells_dispersion) > bound.size:
        raise InvalidValueError(f"{term} has as many effects as there are rows. Use fewer slopes.")
    if census.groups < _FEW_GROUPS:
        bound.note(
            METHOD,
            f"With only {census.groups} groups of {name}, the variation between them is poorly "
            "known, and the errors of terms that differ mostly between them may be much too small.",
        )
    mean = family.outcome.mean
    information = family.size * (mean * (1 - mean) if family.needs_binary else 1) / census.groups
    basis = Basis.standardising(nodes, [profile for _, profile in chosen])
    level = Level(term.grouping, basis, min(1 / math.sqrt(information), 1.0))
    return _Surveyed(level, slopes, census.groups)


def _fit_linear(
    likelihood: Likelihood, design: RandomDesign, dof: int, *, is_restricted: bool = False
) -> Steps[Optimum | None]:
    def evaluate(ordered: RandomDesign, at: Array) -> Steps[Trial | None]:
        return ask(LinearStep(likelihood.among, likelihood, ordered, is_restricted, dof, at))

    return minimise(evaluate, design, np.zeros(0), dof)


def _fit_integrated(plain: Likelihood, design: RandomDesign, start: Array) -> Steps[Optimum | None]:
    size = plain.family.size

    @functools.cache  # A site keeps its rows for each likelihood.
    def likelihood(ordered: RandomDesign) -> Likelihood:
        family = Integrated(
            plain.family.outcome,
            None,
            plain=plain.family,
            design=ordered,
            site_intercepts=plain.site_intercepts,
        )
        return attrs.evolve(plain, family=family)

    def evaluate(ordered: RandomDesign, at: Array) -> Steps[Trial | None]:
        step = yield from ask(IntegratedStep(plain.among, Point(likelihood(ordered), at)))
        if step is None:
            return None
        return Trial(ordered, at, step.loss * size, step.gradient * size, step.hessian * size)

    return minimise(evaluate, design, start, size)


def _fits(bound: Bound, fitted: Fitted, design: RandomDesign) -> Steps[list[Optimum | None]]:
    """The fit to report, and those by maximum likelihood with and without the terms."""
    full, rows = fitted.likelihood, int(bound.size)
    null = attrs.evolve(full, basis=Basis.standardising([], []))
    has_terms = full.coefficients > null.coefficients
    if fitted.family.has_variance:
        restricted = _fit_linear(full, design, fitted.dof, is_restricted=True)
        others = [
            _fit_linear(own, design, rows) if has_terms else done(None) for own in (full, null)
        ]
        return (yield from together([restricted, *others]))
    without = (
        _fit_integrated(null, design, np.zeros(null.coefficients)) if has_terms else done(None)
    )
    main, least = yield from together([_fit_integrated(full, design, fitted.fit.at), without])
    return [main, main, least]


def _lr_test(full: Optimum | None, null: Optimum | None, dof: int, is_rounded: bool) -> Test | None:
    if full is None or null is None or full.root is None or null.root is None:
        return None
    statistic = max(2 * (null.trial.loss - full.trial.loss), 0.0)
    if is_rounded:  # Its other digits would give back those of the estimates.
        statistic = significant(statistic, 2)
    return Test(name="chi-squared", statistic=statistic, dof=dof)


def _note_boundary(bound: Bound, term: RandomTerm, slopes: Sequence[str], factor: Array) -> None:
    name = term.grouping.name
    for place, effect in enumerate(["intercept", *(f"slope of {slope}" for slope in slopes)]):
        if not factor[place].any():
            found, advice = f"the {effect} does not vary between the groups of {name}", ""
        elif not factor[place, place]:
            found = f"each group's {effect} follows exactly from its other effects"
            advice = "The data may not support so many slopes."
        else:
            continue
        bound.note(METHOD, f"A variance of {term} is on its boundary: as fitted, {found}.", advice)


def _slopes(names: Sequence[str], spread: Array, per: Mapping[str, float]) -> dict[str, Slope]:
    sds, effects = algebra.lengths(spread).tolist(), [INTERCEPT, *names]

    def correlation(first: int, second: int) -> float | None:
        if not (sds[first] and sds[second]):
            return None
        cosine = algebra.dot(spread[first] / sds[first], spread[second] / sds[second])
        return min(max(cosine, -1.0), 1.0)

    return {
        name: Slope(
            sds[place] * per.get(name, 1),
            {effects[other]: correlation(place, other) for other in range(place)},
        )
        for place, name in enumerate(names, 1)
    }


def _residual_variance(fitted: Fitted) -> float:
    """In the factor's units. That of counts is from Nakagawa, Johnson and Schielzeth (2017)."""
    family = fitted.family
    if family.has_variance:
        return 1.0
    if family.needs_binary:
        return _LOGISTIC_VARIANCE
    return float(algebra.log(np.array(1 + 1 / family.outcome.mean)))


def fit_mixed(reporter: GroupedReporter, terms: Sequence[RandomTerm]) -> Steps[Regression]:
    """`terms` has the inner one first."""
    bound, fitted, guard = reporter.bound, reporter.fitted, reporter.guard
    is_nested = len(terms) > 1 or fitted.model.within_sites
    surveyed: list[_Surveyed] = yield from together(
        _survey(bound, fitted, term, is_nested and not term.grouping.is_site) for term in terms
    )
    design, count = (
        RandomDesign(tuple(each.level for each in surveyed)),
        fitted.likelihood.coefficients,
    )
    (main, full, null), _ = yield from together(
        [_fits(bound, fitted, design), reporter.check_sizes(terms[0].grouping, surveyed[0].groups)]
    )
    if main is None or main.root is None:
        raise InvalidValueError(
            f"The fit of {' + '.join(map(str, terms))} did not converge. Look for extreme values, "
            "or for an outcome that hardly varies within the groups, or use fewer slopes."
        )
    trial, at = main.trial, main.trial.at[-len(design.scales) :]
    coefficients = trial.at[:count] if trial.coefficients is None else trial.coefficients
    root = main.root[:count] if trial.root is None else trial.root
    regression = yield from reporter.conclude(
        coefficients, root, root, robust.Errors("model"), fitted.fit.steps + main.steps
    )
    factor = trial.design.factor(np.where(np.abs(at) < _BOUNDARY, 0.0, at))
    unit, random = fitted.family.unit * math.sqrt(trial.variance), {}
    # The slopes' columns are centred, so these hold at their means.
    variances = [algebra.dot(factor[span.start], factor[span.start]) for span in design.spans]
    total = math.fsum([*variances, _residual_variance(fitted)])
    for place, (term, found, span) in enumerate(zip(terms, surveyed, design.spans, strict=True)):
        part = factor[span, span]
        _note_boundary(bound, term, found.slopes, part)
        spread = algebra.product(found.level.basis.to_units, part) * unit
        random[term.grouping.name] = Variation(
            groups=found.groups,
            sd=guard(float(algebra.lengths(spread)[0])),
            slopes=guard(_slopes(found.slopes, spread, reporter.per) or None),
            icc=guard(math.fsum(variances[place:]) / total),
            on_boundary=guard(not np.diag(part).all()),
        )
    if fitted.family.has_variance:
        estimation, measures = findings.REML, {"residual_std": unit}
    else:
        estimation = findings.QUADRATURE if len(at) == 1 else findings.LAPLACE
        measures = {"log_likelihood": -trial.loss}
        is_rough = estimation == findings.LAPLACE or variances[0] > _WIDE * _WIDE
        if (
            is_rough
            and fitted.family.outcome.is_binary
            and bound.size < _FEW_ROWS * surveyed[0].groups
        ):
            bound.note(
                METHOD,
                f"With few rows in each group of {terms[0].grouping.name}, the likelihood of an "
                "outcome of 0 and 1 is only roughly known, and the estimates can be far off.",
                "Compare with a GEE model.",
            )
    return attrs.evolve(
        regression,
        random=dict(reversed(random.items())),
        estimation=estimation,
        lr_test=_lr_test(full, null, fitted.likelihood.basis.rank - 1, reporter.is_rounded),
        measures=dict(measures),
    )
