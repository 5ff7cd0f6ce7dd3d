"""The user's own weights, and the check that no weights of any kind single out a patient."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.models.likelihood import RowWeights, weighted_products
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import MOST_LEVERAGE
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# The share of a group's weight that one patient may have.
_MOST_SHARE = 0.75
# A patient with under this share of the group's mean weight hardly counts.
_SLIGHT = 0.05
# Weights are as good as equal if they have under this share of the group's variance.
_EQUAL = 1e-3


@attrs.frozen(eq=False)
class ColumnWeights:
    node: Node
    mean: float

    def at_site(self, rows: Rows) -> Array:
        return rows.values(self.node) / self.mean


def column_of(scope: Scope, text: str | None) -> Variable | None:
    if text is None:
        return None
    if (variable := scope.variable(text, "weights")).levels is not None:
        raise InvalidValueError(f"Weights are numbers, and {variable.name} is a category.")
    return variable


def read_weights(setting: Setting, variable: Variable) -> Steps[ColumnWeights | None]:
    """Scales them to a mean of 1. None if they are all equal."""
    profile = yield from ask(Moments(setting.patients, variable.node))
    # A weight of zero would leave patients out, unseen by the rule on sets.
    if profile.negatives or profile.codes[0]:
        raise InvalidValueError(
            f"Weights are positive, and {variable.name} is not always. Leave rows out with `where`."
        )
    return ColumnWeights(variable.node, profile.mean) if profile.std > 0 else None


@attrs.frozen(eq=False)
class WeightSums(Query[Sequence[Array]]):
    """Each group's sums of the weights' powers from 0 to 2, and the design's weighted products."""

    reveals = "sums of weights, in all and in each group or level of a term"

    weights: RowWeights
    basis: Basis
    groups: Sequence[Node]

    def design(self, rows: Rows) -> Array:
        return rows.cached(self.basis, lambda: self.basis.at_site(rows))

    def at_site(self, rows: Rows) -> Sequence[Array]:
        weights = self.weights.at_site(rows)
        members = (weights[rows.meet(group)] for group in self.groups)
        powers = np.array([[len(own), own.sum(), own @ own] for own in members], np.float64)
        return [powers, weighted_products(self.design(rows), weights)]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


@attrs.frozen(eq=False)
class Dominance(Query[Sequence[Array]]):
    """Whether a patient dominates, and for each group the patients who count or who stand out.

    Those who stand out are over an SD from the group's mean weight. The others' weights are summed.
    """

    reveals = "whether a few patients have most of the weight, or the only weights that differ"

    sums: WeightSums
    powers: Array
    root: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        weights = self.sums.weights.at_site(rows)
        patients = np.arange(len(rows)) if rows.ids is None else rows.ids
        leverage = weights * np.sum((self.sums.design(rows) @ self.root) ** 2, axis=1)
        dominates, counts, usual = bool(np.any(leverage >= MOST_LEVERAGE)), [], []
        for group, (size, mass, squares) in zip(self.sums.groups, self.powers, strict=True):
            own, whose = weights[members := rows.meet(group)], patients[members]
            dominates |= bool(np.any(np.bincount(whose, own) > _MOST_SHARE * mass))
            gap = own - mass / size
            is_usual = gap**2 <= squares / size - (mass / size) ** 2
            marks = own >= _SLIGHT * mass / size, ~is_usual
            counts.append([np.count_nonzero(np.bincount(whose[marked])) for marked in marks])
            usual.append([np.sum(gap[is_usual] ** power) for power in range(3)])
        return [np.array(int(dominates)), np.array(counts), np.array(usual)]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def refuse_dominance(
    setting: Setting, weights: RowWeights, basis: Basis, groups: Sequence[Node], with_own_means: int
) -> Steps[None]:
    """The fit gives back the weighted mean of so many of the `groups`, from the first."""
    limits, sums = setting.limits, WeightSums(setting.patients, weights, basis, groups)
    powers, products = yield from ask(sums)
    root = algebra.inverse_root(products)
    if root is not None:
        dominates, counts, usual = yield from ask(Dominance(setting.patients, sums, powers, root))
    if root is None or dominates or any(map(limits.is_thin, counts[:, 0].tolist())):
        raise WithheldError(
            f"Nearly all the weight, in all or in one group or term, is on {limits.few}, whom "
            "the figures would describe. Cap the largest weights, or join levels."
        )
    for index in range(with_own_means):
        variance = _variance(powers[index])
        if (
            variance > 1e-12
            and limits.is_thin(int(counts[index, 1]))
            and _variance(usual[index]) < _EQUAL * variance
        ):
            raise WithheldError(
                f"The weights, in all or in one group, are equal but for {limits.few}. "
                "The difference from figures without weights would describe them."
            )


def _variance(powers: Array) -> float:
    size, first, second = powers.tolist()
    return float((second - first * first / size) / size) if size else 0.0
