"""Fits a model again without each fold, and scores the fold.

A fold's Hessian would hold the whole row of its one patient with a rare trait. So only gradients
are opened, and each fit starts from the Hessian of all the patients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.penalised.descent import SETTLED, Fits, Slopes, descend
from fedcomp.analytics.methods.regress.penalised.folds import Folds
from fedcomp.analytics.models.likelihood import Likelihood, Point
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.core.values import Array

_LARGEST = 2.0**40
_NEARLY_SETTLED = 1e-9


def _quadratic(likelihood: Likelihood, rows: Rows, points: Array) -> Array:
    """A linear model's loss follows from its derivatives at zero."""
    zero = Point(likelihood, np.zeros(len(points)))
    found = zero.derivatives(rows)
    gradients = found.gradient[:, None] - found.hessian @ points
    losses = found.loss - np.sum(points * (found.gradient[:, None] + gradients), axis=0) / 2
    return np.vstack([losses, gradients])


def _without_hessians(likelihood: Likelihood, rows: Rows, points: Array) -> Iterator[Array]:
    """With the terms put in the offset, the family has only an intercept to work on."""
    whole = likelihood.rows(rows)
    for at in points.T:
        narrow = attrs.evolve(whole, z=whole.z[:, :1], offset=whole.offset + whole.z @ at)
        found = likelihood.family.contributions(narrow, np.zeros(1))
        yield np.append(found.loss, found.scores()[:, 0] @ whole.z)


def _sums(likelihood: Likelihood, rows: Rows, points: Array) -> Array:
    """For each of the points, the loss and under it the gradient."""
    if likelihood.family.has_variance:
        return _quadratic(likelihood, rows, points)
    if likelihood.has_intercept:
        return np.column_stack([*_without_hessians(likelihood, rows, points)])
    every = (Point(likelihood, at).derivatives(rows) for at in points.T)
    return np.column_stack([np.append(found.loss, found.gradient) for found in every])


@attrs.frozen(eq=False)
class _FoldSums(Query[Array]):
    """One point's overflow makes only its own column NaN."""

    likelihood: Likelihood
    folds: Folds
    fold: int
    points: Array

    def over(self, rows: Rows, is_kept: Array) -> Array:
        sums = _sums(self.likelihood, rows.subset(is_kept), self.points)
        return sums / self.likelihood.family.size

    @staticmethod
    def flagged(sums: Array) -> Sequence[Array]:
        overflows = ~(np.abs(sums) < _LARGEST).all(axis=0)
        return [np.where(overflows, 0.0, sums), overflows.astype(np.int64)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return np.where(totals[1] > 0, np.nan, totals[0])


class TrainingSums(_FoldSums):
    reveals = "the gradient and loss of each step of a fit without one fold"

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return self.flagged(self.over(rows, self.folds.of(rows) != self.fold))


class FoldLosses(_FoldSums):
    """Where a site has a baseline of its own, a fold's loss is what it adds to that of the rest.

    That is the measure of Verweij and van Houwelingen for a Cox model.
    """

    reveals = "the loss in each fold of the fit without it"

    def at_site(self, rows: Rows) -> Sequence[Array]:
        is_left_out = self.folds.of(rows) == self.fold
        if self.likelihood.has_intercept:
            return self.flagged(self.over(rows, is_left_out)[:1])
        added = self.over(rows, np.ones_like(is_left_out)) - self.over(rows, ~is_left_out)
        return self.flagged(added[:1])


@attrs.frozen(eq=False)
class Refitted:
    """`fits` and `deviances` are by fold, and then by strength. A deviance is a row's mean."""

    likelihood: Likelihood
    folds: Folds
    fits: list[Fits]
    deviances: Array

    @property
    def gains(self) -> Array:
        """For each strength, that of the fold whose fit is furthest from settled."""
        gains = np.max([each.gain for each in self.fits], axis=0)
        return np.where(np.isfinite(self.deviances).all(axis=0), gains, np.inf)

    @property
    def are_settled(self) -> Array:
        """Without a penalty, a fit that goes on gaining a little is running off to infinity."""
        is_penalised = (self.fits[0].lasso + self.fits[0].ridge).any()
        return self.gains <= (_NEARLY_SETTLED if is_penalised else SETTLED)

    def deviance(self, place: int) -> tuple[float, float]:
        """At one strength: the mean, and its SE from the spread of the folds, as glmnet has it."""
        shares = np.array(self.folds.sizes) / sum(self.folds.sizes)
        mean = algebra.dot(shares, self.deviances[:, place])
        apart = self.deviances[:, place] - mean
        return mean, math.sqrt(algebra.dot(shares, apart * apart) / (len(shares) - 1))


def refit(likelihood: Likelihood, folds: Folds, whole: Fits, most_steps: int) -> Steps[Refitted]:
    family, rows = likelihood.family, sum(folds.sizes)

    def evaluate(fold: int, points: Array) -> Steps[Slopes]:
        sums = yield from ask(TrainingSums(likelihood.among, likelihood, folds, fold, points))
        sums = sums * (rows / (rows - folds.sizes[fold]))
        return Slopes(sums[0], sums[1:])

    def without(fold: int) -> Steps[tuple[Fits, Array]]:
        fits = yield from descend(functools.partial(evaluate, fold), whole, most_steps)
        [losses] = yield from ask(FoldLosses(likelihood.among, likelihood, folds, fold, fits.at))
        return fits, losses * (2 * family.size * family.unit * family.unit / folds.sizes[fold])

    fits, deviances = zip(*(yield from together(map(without, range(folds.count)))), strict=True)
    return Refitted(likelihood, folds, [*fits], np.array(deviances))
