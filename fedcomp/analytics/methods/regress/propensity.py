"""Weights by the inverse probability of treatment, and the balance that they bring."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.results import Arm, Balance, Means, Weighting
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.notices import METHOD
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


@attrs.frozen(eq=False)
class InverseChances:
    """One over each row's chance of its own arm, times a `scale`."""

    point: Point
    scale: float = 1.0

    def at_site(self, rows: Rows) -> Array:
        sign = 1 - 2 * self.point.likelihood.rows(rows).outcome
        return np.asarray(self.scale * (1 + np.exp(sign * self.point.predictor(rows))))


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


def weigh(bound: Bound, model: Fitted, formula: str) -> Steps[tuple[InverseChances, Weighting]]:
    """Returns the weights, scaled to a mean of 1, and the balance table."""
    if model.fit.is_lost.any():
        raise InvalidValueError(
            f"The propensity model predicts {model.outcome.name} perfectly for some rows, so they "
            "have no counterparts in the other arm. Drop or merge its terms."
        )
    weights, design, treated = InverseChances(model.point), model.design, model.outcome.node
    # An arm's size times its mean of a 0/1 term is a count.
    flags = {
        c.name: c.node for c, p in zip(design.columns, design.profiles, strict=True) if p.is_binary
    }
    counting = Counts(bound.patients, [EVERYONE, *flags.values()], [call("not", treated), treated])
    (sums, squares, weighted, mass, mass_squares), counts = yield from together(
        [ask(BalanceSums(bound.patients, weights)), ask(counting)]
    )
    if np.isnan(mass).any():
        raise InvalidValueError("Some propensity weights are too extreme to use.")
    arms, *ones = zip(*counts, strict=True)
    gives_away, sizes = dict(zip(flags, ones, strict=True)), np.array(arms)[:, None]
    before, after = sums / sizes, weighted / mass[:, None]
    is_binary = [profile.is_binary for profile in design.profiles]
    variance = (squares - sums * before) / np.where(is_binary, sizes, sizes - 1)
    basis, balance = model.likelihood.basis, {}
    for index, column in enumerate(design.columns):
        stages = []
        for means in (before[:, index], after[:, index]):
            with np.errstate(all="ignore"):
                figures = basis.means[index] + means / basis.standard[index + 1]
                smd = abs(means[1] - means[0]) / np.sqrt(
                    (variance[0, index] + variance[1, index]) / 2
                )
            needs = (*arms, *gives_away.get(column.name, ()))
            stages.append(Means(*(about(figure, *needs) for figure in (*figures, smd))))
        if smd > BALANCED:
            text = f"After weighting, the arms still differ in {column.name}."
            bound.note(METHOD, text, column=column.variable)
        balance[column.name] = Balance(column.label, *stages)
    effective = zip(("control", "treated"), arms, mass * mass / mass_squares, strict=True)
    by_arm = {name: Arm(size, about(rows, size)) for name, size, rows in effective}
    scaled = attrs.evolve(weights, scale=bound.size / (float(mass[0]) + float(mass[1])))
    return scaled, Weighting(formula, model.outcome.name, by_arm, balance)
