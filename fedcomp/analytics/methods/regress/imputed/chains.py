"""The cycles of chained equations. Each sum fits one column's model in every imputation.

As in van Buuren's Flexible Imputation of Missing Data (2018), section 3, each imputation draws the
model's parameters from their posterior, or from its normal approximation, and then its values.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.imputed.draws import SharedDraws
from fedcomp.analytics.methods.regress.imputed.rubin import mean
from fedcomp.analytics.methods.regress.imputed.scales import Numbers
from fedcomp.analytics.methods.regress.imputed.sites import (
    CLUSTERS,
    Chains,
    ImputationSums,
    Redraw,
    Sums,
    Target,
)
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.steps import Steps, ask, ask_all
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

# With the survey before them and a fit of 40 sums after, an analysis takes at most 200.
_SUMS, _FIRST_STEPS = 125, 5
_MOST_CYCLES, _LEAST_CYCLES = 10, 5
MOST_COLUMNS = _SUMS // _LEAST_CYCLES
# A prior on each logistic coefficient keeps it finite where a level is predicted perfectly.
_PRIOR_SD, _LONGEST_STEP = 5.0, 3.0
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-3, 1e3


@attrs.frozen(eq=False)
class Equations:
    """A column's model, to be fitted to so many `rows`.

    In the first cycle it has only the predictors that are `ready`, as they need no later column.
    """

    target: Target
    rows: int
    ready: Array


def cycles_for(columns: int) -> int:
    return min(_SUMS // columns, _MOST_CYCLES)


class _Fit:
    """Takes one step of Newton's method in each cycle, from where the last cycle left it."""

    def __init__(self, among: Patients, chains: Chains, equations: Equations) -> None:
        self._among, self._chains, self._equations = among, chains, equations
        self._target = target = equations.target
        self._is_linear = isinstance(target.scale, Numbers)
        self._at = np.zeros((chains.count, target.size))
        # The sites' is never estimated: sums at several values would give each site's own sums.
        self._variances = np.ones(target.scale.equations)

    @property
    def is_iterative(self) -> bool:
        return not self._is_linear or self._target.groups == CLUSTERS

    def _by_equation(self, coefficients: Array) -> Array:
        return coefficients.reshape(len(coefficients), len(self._variances), self._target.width)

    def query(self) -> ImputationSums:
        at = self._by_equation(self._at)
        return ImputationSums(self._among, self._chains, self._target, at, self._variances)

    def step(self, sums: Sums, is_first_cycle: bool) -> None:
        if np.isnan(sums.squares).any():
            raise InvalidValueError("A column has values too extreme for an imputation model.")
        used = np.tile(self._equations.ready | (not is_first_cycle), len(self._variances))
        prior = 0.0 if self._is_linear else 1 / (_PRIOR_SD * _PRIOR_SD)
        hessians = (sums.hessians + prior * np.eye(len(used))) * np.multiply.outer(used, used)
        gradients = sums.gradients - prior * self._at
        self._roots = [*map(algebra.independent_root, hessians)]
        moves = np.array([*map(algebra.solve, self._roots, gradients)])
        self._squares = np.maximum(sums.squares - [*map(algebra.dot, moves, gradients)], 0)
        self._dof = self._equations.rows - max(root.shape[1] for root in self._roots)
        if not self._is_linear:
            longest = np.abs(moves).max(axis=1, initial=0, keepdims=True)
            moves = moves / np.maximum(longest / _LONGEST_STEP, 1)
        self._at = self._at + moves
        if self._target.groups == CLUSTERS:
            self._variances = self._next_variances(*sums.scatter.swapaxes(0, 1))

    def _next_variances(self, squares: Array, expected: Array, weights: Array) -> Array:
        """By one step of Fisher's scoring, over all the imputations."""
        if self._is_linear:
            squares = squares / np.maximum(self._squares / self._dof, 1e-12)[:, None]
        moves = mean(squares - expected) / np.maximum(mean(weights), 1e-12)
        return np.asarray(np.clip(self._variances + moves, _LEAST_VARIANCE, _MOST_VARIANCE))

    def redraw(self, draws: SharedDraws) -> Redraw:
        count, drawn = self._chains.count, self._at.copy()
        spreads = np.ones(count)
        if self._is_linear:
            spreads = np.sqrt(self._squares / draws.chi_squared(count, self._dof))
        noise = draws.normal(drawn.size).reshape(drawn.shape) * spreads[:, None]
        for index, root in enumerate(self._roots):
            drawn[index] += algebra.product(root, noise[index, : root.shape[1]])
        fitted, drawn = map(self._by_equation, (self._at, drawn))
        return Redraw(
            self._among, self._chains, self._target, fitted, drawn, self._variances, spreads
        )


def run_chains(
    among: Patients, chains: Chains, models: Sequence[Equations], draws: SharedDraws
) -> Steps[None]:
    """Leaves each site holding its imputed values."""
    fits = [_Fit(among, chains, each) for each in models]
    slow = [fit for fit in fits if fit.is_iterative]
    for _ in range(_FIRST_STEPS):
        for fit, sums in zip(
            slow, (yield from ask_all(each.query() for each in slow)), strict=True
        ):
            fit.step(sums, is_first_cycle=True)
    pending: list[Redraw] = []
    for cycle in range(cycles_for(len(fits))):
        for fit in fits:
            # A site answers queries in their order, so the last draw needs no sum of its own.
            *_, sums = yield [*pending, fit.query()]
            fit.step(sums, is_first_cycle=not cycle)
            pending = [fit.redraw(draws)]
    yield from ask(*pending)
