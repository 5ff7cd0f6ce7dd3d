"""The likelihood of a logistic or Poisson mixed model, as a site integrates out its groups.

Gradients are exactly those of the approximations, whose points move with the parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.mixed.effects import (
    Block,
    Precision,
    RandomDesign,
    differences,
)
from fedcomp.analytics.methods.regress.mixed.linear import STEPS_REVEAL
from fedcomp.analytics.models.likelihood import Contributions, Derivatives, Family, ModelRows
from fedcomp.core.values import Array

POINTS = 25
# With this much information a group's effect is so nearly normal that fewer points give the same.
_AMPLE, _FEWER_POINTS = 200, 7
_MODE_STEPS, _AT_MODE = 200, 1e-8
# Keeps the furthest points finite. They have no weight.
_MOST_LOG_COUNT = 100


def _logistic(predictor: Array, outcome: Array) -> tuple[Array, Array, Array]:
    """Each row's loss, residual and variance."""
    small = np.exp(-np.abs(predictor))
    share, is_high = small / (1 + small), predictor > 0
    loss = np.log1p(small) + (is_high - outcome) * predictor
    return loss, outcome - is_high + np.copysign(share, is_high - 0.5), share * (1 - share)


def _poisson(predictor: Array, outcome: Array) -> tuple[Array, Array, Array]:
    mean = np.exp(np.minimum(predictor, _MOST_LOG_COUNT))
    return mean - outcome * np.minimum(predictor, _MOST_LOG_COUNT), outcome - mean, mean


@attrs.frozen(eq=False)
class _Groups:
    """A block's part of a model. `base` is what its linear predictor has beside the terms."""

    design: RandomDesign
    block: Block
    x: Array
    base: Array
    outcome: Array
    is_binary: bool

    @property
    def link(self) -> Callable[[Array, Array], tuple[Array, Array, Array]]:
        return _logistic if self.is_binary else _poisson


class _Mode:
    """The likeliest u of each group, and the rows' figures there."""

    def __init__(self, groups: _Groups, at: Array, near: Array | None = None) -> None:
        block, design, count = groups.block, groups.design, groups.x.shape[1]
        self.factor = factor = design.factor(at[count:])
        self.rates = design.rates(at[count:])
        self.fixed = groups.x @ at[:count] + groups.base
        self.u = np.zeros((len(block.sizes), len(factor))) if near is None else near
        predictor, longest = self.fixed + block.predicted(self.u @ factor.T), np.inf
        for _ in range(_MODE_STEPS):
            self.loss, residual, self.variance = groups.link(predictor, groups.outcome)
            self.information = block.products(block.z * self.variance[:, None])
            self.precision = Precision(design, factor, self.information)
            self.residual, self.pulls = residual, block.products(residual[:, None])[:, :, 0]
            if not longest > _AT_MODE:
                break
            move = self.solve(self.pulls @ factor - self.precision.share * self.u)
            change = block.predicted(move @ factor.T)
            longest = np.abs(change).max()
            # This much of Newton's step always gains: Bach (2010), "Self-concordant analysis for
            # logistic regression".
            part = np.log1p(longest) / longest if longest else 1.0
            self.u, predictor = self.u + part * move, predictor + part * change
        else:
            self.u = self.u * np.nan
        # The derivative of the variance by the predictor.
        skew = 1 - 2 * (groups.outcome - self.residual) if groups.is_binary else 1
        self.skew = self.variance * skew

    def solve(self, right: Array) -> Array:
        return self.precision.solve(right[:, :, None])[:, :, 0]


def _laplace_gradient(groups: _Groups, mode: _Mode) -> Array:
    block, factor = groups.block, mode.factor
    covariances = mode.precision.covariances()
    spread = block.by_row(factor @ covariances @ factor.T)
    # What the determinant loses by each row's predictor, first directly and then through the mode.
    direct = mode.skew * np.einsum("ij,ijk,ik->i", block.z, spread, block.z) / 2
    shift = mode.solve(block.products(direct[:, None])[:, :, 0] @ factor)
    pull = mode.residual - direct + mode.variance * block.predicted(shift @ factor.T)
    by_factor = block.products(pull[:, None])[:, :, 0].T @ mode.u - mode.pulls.T @ shift
    by_factor -= (mode.information @ factor @ covariances).sum(axis=0)
    return np.append(pull @ groups.x, mode.rates * by_factor[groups.design.entries])


def _laplace(groups: _Groups, at: Array) -> tuple[Array, Array, float]:
    mode = _Mode(groups, at)
    gradient, precision = _laplace_gradient(groups, mode), mode.precision
    loss = mode.loss.sum() + (precision.share * mode.u**2).sum() / 2
    hessian = -differences(
        lambda near: _laplace_gradient(groups, _Mode(groups, near, mode.u)), at, gradient
    )
    return hessian, gradient, loss + precision.half_log_determinant()


@functools.cache
def _rule(count: int) -> tuple[Array, Array]:
    """Gauss-Hermite points, and the logs of their weights over the normal density."""
    from scipy import special

    points, weights = special.roots_hermitenorm(count)
    return points, np.log(weights / weights.sum()) + points**2 / 2


def _quadrature(groups: _Groups, at: Array) -> tuple[Array, Array, float]:
    """Arrays have a row for each group or row, and a column for each point."""
    mode, block, x = _Mode(groups, at), groups.block, groups.x
    sd, information = mode.factor[0, 0], mode.information[:, 0]
    points, log_weights = _rule(_FEWER_POINTS if information.min() > _AMPLE else POINTS)
    precision = 1 + sd * sd * information
    width = precision**-0.5
    u = mode.u + width * points
    predictor = mode.fixed[:, None] + block.by_row(sd * u)
    losses, residual, variance = groups.link(predictor, groups.outcome[:, None])
    logs = log_weights - block.sums(losses) - u * u / 2
    top = logs.max(axis=1, keepdims=True)
    chances = np.exp(logs - top)
    totals = chances.sum(axis=1, keepdims=True)
    chances /= totals

    # Louis's Hessian: the mean of that given u, less the variance of the score.
    pulls = block.sums(residual)
    scores = np.array([*(block.sums(residual, column) for column in x.T), u * pulls])
    means = np.einsum("jgk,gk->jg", scores, chances)
    centred = ((scores - means[:, :, None]) * np.sqrt(chances)).reshape(len(scores), -1)
    plain, once = (np.einsum("ik,ik->i", variance, block.by_row(w)) for w in (chances, chances * u))
    edge, corner = once @ x, np.sum(block.sums(variance) * chances * u * u)
    hessian = np.block([[x.T @ (x * plain[:, None]), edge[:, None]], [edge, corner]])
    hessian -= centred @ centred.T

    # The points follow the mode and the width, which changes the sum as far as it is inexact.
    slope = chances * (sd * pulls - u)
    by_precision = -(1 + width * (slope @ points)[:, None]) / (2 * precision)
    by_predictor = by_precision * sd * sd
    skews = block.sums(mode.skew)[:, None]
    by_mode = (slope.sum(axis=1, keepdims=True) + by_predictor * skews * sd) / precision
    pull = block.by_row(by_predictor[:, 0]) * mode.skew
    pull -= block.by_row(sd * by_mode[:, 0]) * mode.variance
    by_sd = by_precision * 2 * sd * information + by_predictor * skews * mode.u
    by_sd += by_mode * (mode.pulls - sd * information * mode.u)
    gradient = means.sum(axis=1) + np.append(pull @ x, by_sd.sum())

    rates = np.append(np.ones(x.shape[1]), mode.rates)
    hessian *= np.outer(rates, rates)
    hessian[-1, -1] -= gradient[-1] * sd
    return hessian, gradient * rates, -np.sum(top + np.log(totals * width))


def _no_scores() -> NoReturn:
    raise NotImplementedError("A row has no score of its own in a mixed model.")


@attrs.frozen(eq=False)
class Integrated(Family):
    """The `plain` family with random effects, whose parameters are its extras."""

    plain: Family = attrs.field(kw_only=True)
    design: RandomDesign = attrs.field(kw_only=True)
    site_intercepts: bool = attrs.field(kw_only=True)

    @property
    def extras(self) -> int:
        return len(self.design.scales)

    @property
    def size(self) -> float:
        return self.plain.size

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        from scipy import special

        integrate = _quadrature if self.extras == 1 else _laplace
        base = np.broadcast_to(rows.offset + self.plain.start, len(rows.z))
        hessian, gradient = np.zeros((len(at), len(at))), np.zeros(len(at))
        is_binary = self.plain.needs_binary
        loss = 0.0 if is_binary else float(special.gammaln(rows.outcome + 1).sum())
        # Such a site's own intercept is infinite, and the search for it would be long.
        is_certain = not rows.outcome.any() or (is_binary and rows.outcome.all())
        for block in [] if self.site_intercepts and is_certain else self.design.blocks(rows.source):
            x, offset, outcome = (each[block.places] for each in (rows.z, base, rows.outcome))
            found = integrate(_Groups(self.design, block, x, offset, outcome, is_binary), at)
            hessian, gradient, loss = hessian + found[0], gradient + found[1], loss + found[2]
        return Derivatives(hessian, gradient, loss, _no_scores)


class IntegratedStep(Contributions):
    reveals = STEPS_REVEAL
