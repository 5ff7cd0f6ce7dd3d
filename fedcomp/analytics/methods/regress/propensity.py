"""Weights by the inverse probability of treatment, and the balance that they bring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.results import Arm, Balance, Means, Weighting
from fedcomp.analytics.models import fitting
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.formula import Formula, parse_formula
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.notices import METHOD, RULE, WithheldError
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import call
from fedcomp.expressions.sources import EVERYONE

FAMILY = "logistic"
# The usual limit of a standardised difference that counts as balance.
BALANCED = 0.1
ESTIMANDS = ON_ALL, ON_THE_TREATED = "ate", "att"
_ARMS = ("control", "treated")
# A weight is extreme if it is so many times what its arm's are on average.
_EXTREME = 10
# A cap that reaches too few patients is lowered by these shares, and then by them again.
_LOWERING = np.array([1, 0.8, 0.64, 0.512])


def formula_option() -> Any:
    return options.expression("weigh by a propensity model, as in 'arm ~ age + sex'", "FORMULA")


def estimand_option() -> Any:
    words = "with --iptw, the effect on all (ate, the default) or on the treated (att)"
    return options.text(words, choices=lambda: ESTIMANDS)


def trim_option() -> Any:
    words = "with --iptw, take each row's chance of its own arm to be at least P"
    return options.number(words, "P")


def weights_option() -> Any:
    return options.expression("sampling weights: how many patients each row stands for", "COLUMN")


def check_options(
    iptw: str | None, estimand: str | None, trim: float | None, weights: str | None
) -> None:
    if not iptw and (estimand or trim is not None):
        raise InvalidValueError("--estimand and --trim need --iptw.")
    if trim is not None and not 0 < trim < 0.5:
        raise InvalidValueError("`trim` is a chance between 0 and 0.5, such as 0.01.")
    if weights and iptw:
        raise InvalidValueError("Give --weights or --iptw, and not both.")


def read_formula(text: str) -> Formula:
    formula = parse_formula(text, "iptw")
    if formula.time or formula.offsets or formula.random:
        raise InvalidValueError("A propensity formula is like `arm ~ age + sex`.")
    return formula


def queries_of(model: Model) -> list[type[Query[Any]]]:
    return [*fitting.queries_of(model), BalanceSums, LargeWeights]


@attrs.frozen(eq=False)
class InverseChances:
    """One over each row's chance of its own arm, or `on_treated` the odds of the treated arm's.

    The odds against a row's own arm are at most that arm's `most_odds`.
    """

    point: Point
    on_treated: bool = False
    most_odds: tuple[float, ...] = (math.inf, math.inf)
    scale: float = 1.0

    def odds(self, rows: Rows) -> tuple[Array, Array]:
        """Each row's arm, and the odds against it."""
        arm = self.point.outcome(rows).astype(np.intp)
        odds = np.exp((1 - 2 * arm) * self.point.predictor(rows))
        return arm, np.minimum(odds, np.array(self.most_odds)[arm])

    def at_site(self, rows: Rows) -> Array:
        arm, odds = self.odds(rows)
        return np.asarray(self.scale * (np.where(arm, 1.0, odds) if self.on_treated else 1 + odds))


@attrs.frozen(eq=False)
class LargeWeights(Query[Array]):
    """For each arm, the patients whose odds against it are over each of its `limits`."""

    reveals = "how many patients in each arm have a large propensity weight"

    weights: InverseChances
    limits: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        arm, odds = self.weights.odds(rows)
        patients = np.arange(len(rows)) if rows.ids is None else rows.ids
        counts = [
            [len(np.unique(patients[(arm == index) & (odds > limit)])) for limit in own]
            for index, own in enumerate(self.limits)
        ]
        return [np.array(counts)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class BalanceSums(Query[Sequence[Array]]):
    reveals = "plain and weighted sums of the propensity model's terms in each arm"

    weights: InverseChances

    def at_site(self, rows: Rows) -> Sequence[Array]:
        likelihood, weights = self.weights.point.likelihood, self.weights.at_site(rows)
        basis, treated = likelihood.basis, likelihood.rows(rows).outcome
        x = (rows.matrix(basis.nodes) - basis.means) * basis.standard[1:]
        arms = np.stack([1 - treated, treated])
        weighted = arms * weights
        return [arms @ x, arms @ (x * x), weighted @ x, weighted.sum(axis=1), weighted @ weights]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def _trimmed(bound: Bound, weights: InverseChances, least_chance: float) -> Steps[InverseChances]:
    """If a cap changed only a few weights, the difference that it made would describe those few."""
    asked = (1 - least_chance) / least_chance
    most = np.array([asked, math.inf if weights.on_treated else asked])
    while True:
        limits = np.multiply.outer(most, _LOWERING)
        counts = yield from ask(LargeWeights(bound.patients, weights, limits))
        is_fine = np.array([[not bound.limits.is_thin(n) for n in own] for own in counts.tolist()])
        lowered = limits[:, -1] * _LOWERING[1]
        most = np.where(is_fine.any(axis=1), limits[[0, 1], is_fine.argmax(axis=1)], lowered)
        if is_fine.any(axis=1).all():
            break
        if most.min() < 1e-6:
            raise WithheldError(f"One arm has {bound.limits.few}.")
    for arm in (arm for arm, odds in zip(_ARMS, most, strict=True) if odds < asked):
        text = (
            f"In the {arm} arm, the weights are capped lower than --trim asks, since its cap would "
            f"change those of {bound.limits.few}."
        )
        bound.note(RULE, text)
    return attrs.evolve(weights, most_odds=tuple(most.tolist()))


def _warn_of_extremes(bound: Bound, weights: InverseChances, treated: int) -> Steps[None]:
    sizes = np.array([bound.size - treated, treated])
    limits = _EXTREME * bound.size / sizes - 1
    if weights.on_treated:
        limits = np.array([_EXTREME * treated / sizes[0], math.inf])
    if (yield from ask(LargeWeights(bound.patients, weights, limits[:, None]))).any():
        bound.note(
            METHOD,
            f"Some propensity weights are over {_EXTREME} times their arm's average, so the arms "
            "overlap poorly, and the estimate leans on few patients.",
            "Cap them with --trim, or narrow the criteria.",
        )


def weigh(
    bound: Bound, model: Fitted, formula: str, estimand: str | None, trim: float | None
) -> Steps[tuple[InverseChances, Weighting]]:
    """Returns the weights, scaled to a mean of 1, and the balance table."""
    if model.fit.is_lost.any():
        raise InvalidValueError(
            f"The propensity model predicts {model.outcome.name} perfectly for some rows, so they "
            "have no counterparts in the other arm. Drop or merge its terms."
        )
    weights = InverseChances(model.point, estimand == ON_THE_TREATED)
    if trim:
        weights = yield from _trimmed(bound, weights, trim)
    design, treated = model.design, model.outcome.node
    # An arm's size times its mean is a count for a 0/1 term, or the total of a few unusual values.
    flags = {
        c.name: c.node if p.is_binary else call("!=", c.node, p.usual or 0)
        for c, p in zip(design.columns, design.profiles, strict=True)
    }
    counting = Counts(bound.patients, [EVERYONE, *flags.values()], [call("not", treated), treated])
    (sums, squares, weighted, mass, mass_squares), counts, _ = yield from together(
        [
            ask(BalanceSums(bound.patients, weights)),
            ask(counting),
            _warn_of_extremes(bound, weights, int(model.events or 0)),
        ]
    )
    if np.isnan(mass).any():
        raise InvalidValueError("Some propensity weights are too extreme to use.")
    arms, *ones = zip(*counts, strict=True)
    gives_away, sizes = dict(zip(flags, ones, strict=True)), np.array(arms)[:, None]
    before, after = sums / sizes, weighted / mass[:, None]
    is_binary = [profile.is_binary for profile in design.profiles]
    variance = (squares - sums * before) / np.where(is_binary, sizes, sizes - 1)
    # The differences are in SDs of those whose effect is estimated.
    variance = variance[1] if weights.on_treated else (variance[0] + variance[1]) / 2
    basis, limits, balance = model.likelihood.basis, bound.limits, {}
    for index, column in enumerate(design.columns):
        stages = []
        for means in (before[:, index], after[:, index]):
            with np.errstate(all="ignore"):
                figures = basis.means[index] + means / basis.standard[index + 1]
                smd = abs(means[1] - means[0]) / np.sqrt(variance[index])
            pairs = zip(gives_away[column.name], arms, strict=True)
            told = (n for n, arm in pairs if is_binary[index] or limits.is_nearly_constant(n, arm))
            needs = (*arms, *told)
            stages.append(Means(*(about(figure, *needs) for figure in (*figures, smd))))
        if smd > BALANCED:
            text = f"After weighting, the arms still differ in {column.name}."
            bound.note(METHOD, text, column=column.variable)
        balance[column.name] = Balance(column.label, *stages)
    caps = [odds + (not weights.on_treated) for odds in weights.most_odds]
    by_arm = {
        name: Arm(size, about(rows, size), cap if cap < math.inf else None)
        for name, size, rows, cap in zip(_ARMS, arms, mass * mass / mass_squares, caps, strict=True)
    }
    scaled = attrs.evolve(weights, scale=bound.size / (float(mass[0]) + float(mass[1])))
    return scaled, Weighting(formula, model.outcome.name, by_arm, balance, estimand or ON_ALL, trim)
