"""Fits a model at each of several strengths, and chooses one by cross-validation.

It minimises, over the terms in standard deviations of their columns,

    loss / rows + strength * (mix * sum(|b|) + (1 - mix) * sum(b²) / 2)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.findings.penalised import Path, PathPoint, Penalty
from fedcomp.analytics.methods.regress.penalised.descent import (
    SETTLED,
    Fits,
    Slopes,
    descend,
    leading,
)
from fedcomp.analytics.methods.regress.penalised.folds import Folds, deal, or_notice
from fedcomp.analytics.methods.regress.penalised.refitting import Refitted, refit
from fedcomp.analytics.models.likelihood import Likelihood, Step
from fedcomp.analytics.models.newton import Fit
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries.steps import Steps, done, together
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array

GIVEN, BEST, ONE_SE = "given", "best", "one_se"
MOST_STRENGTHS = 50
# Each strength has a Hessian to send, so a model of many terms gets a coarser path.
_HESSIAN_ENTRIES, _LEAST_STRENGTHS = 2**18, 10
# Strengths are round numbers, since the exact top of the path is a sum over the patients.
_DIGITS = (10, 12, 15, 18, 22, 27, 33, 39, 47, 56, 68, 82)
# The path ends at this share of its top. For a ridge, it starts that many times higher.
_RANGE = 1e-3
# With the sums before and after them, these keep a fit within 40.
_STEPS_ALONE, _STEPS_ON_ALL, _STEPS_ON_FOLDS = 30, 13, 14


@attrs.frozen(eq=False)
class PenalisedFit(Fit):
    """`place` is that of its strength among the `refitted` ones.

    It has no errors or tests, so its `last` step, `root` and losses are those that it began with.
    """

    penalty: Penalty = attrs.field(kw_only=True)
    refitted: Refitted | None = attrs.field(kw_only=True)
    place: int = attrs.field(kw_only=True)


def _standardised(likelihood: Likelihood, rows: int) -> Likelihood:
    """The SDs divide by n, as those of glmnet and scikit-learn do."""
    basis = likelihood.basis
    scales = np.diag([1.0, *[math.sqrt(rows / (rows - 1))] * len(basis.nodes)])
    kept = [term for term in range(len(scales)) if term not in basis.collinear]
    return attrs.evolve(likelihood, basis=attrs.evolve(basis, whitening=scales[:, kept]))


def _strengths(likelihood: Likelihood, null: Step, mix: float, rows: int) -> list[float]:
    """From one at which every term is zero, down to one that hardly shrinks them."""
    family, gradient, curvature = likelihood.family, null.gradient, null.hessian
    if likelihood.has_intercept:  # With an offset, it is not yet at its best.
        gradient = (gradient - curvature[0] * (gradient[0] / curvature[0, 0]))[1:]
    steepest = max(float(np.abs(gradient).max()), 1e-9) * family.unit * family.size / rows
    top, bottom = steepest / max(mix, _RANGE), steepest * _RANGE
    if mix < 1:  # A ridge shrinks by the curvature, whatever the outcome's units.
        bottom = min(bottom, float(np.diag(curvature).max()) * family.size / rows * _RANGE)
    low, high = (int(f"{end:e}".partition("e")[2]) for end in (bottom, top))
    ladder = [float(f"{d}e{power}") for power in range(low - 1, high + 1) for d in _DIGITS]
    first = min(each for each in ladder if each >= top)
    ladder = [each for each in reversed(ladder) if bottom <= each <= first]
    most = min(max(_HESSIAN_ENTRIES // curvature.size, _LEAST_STRENGTHS), MOST_STRENGTHS)
    return ladder[:: math.ceil(len(ladder) / most)]


def _fit_each(
    likelihood: Likelihood, null: Step, strengths: Sequence[float], mix: float, most_steps: int
) -> Steps[Fits]:
    family, count = likelihood.family, likelihood.parameters
    overflow = attrs.evolve(null, loss=math.nan)

    def evaluate(points: Array) -> Steps[Slopes]:
        asked = (likelihood.evaluate(at.copy()) if at.any() else done(null) for at in points.T)
        steps = (step or overflow for step in (yield from together(asked)))
        parts = zip(*((step.loss, step.gradient, step.hessian) for step in steps), strict=True)
        return Slopes(*(np.stack(part, axis=-1) for part in parts))

    is_shrunk = np.arange(count) >= likelihood.has_intercept
    weights = np.multiply.outer(is_shrunk, strengths) * (family.outcome.count / family.size)
    lasso, ridge = weights * (mix / family.unit), weights * (1 - mix)
    zeros = np.zeros((count, *weights.shape))
    return descend(evaluate, Fits(zeros[0], zeros, lasso, ridge), most_steps)


def _path(strengths: Sequence[float], fits: Fits, refitted: Refitted) -> Path:
    terms = np.count_nonzero(fits.at[refitted.likelihood.has_intercept :], axis=0).tolist()
    points = [
        PathPoint(strengths[place], terms[place], *refitted.deviance(place))
        for place in range(leading(refitted.are_settled))
    ]
    best = min(points, key=lambda point: point.deviance)
    within = next(point for point in points if point.deviance <= best.deviance + best.se)
    return Path(
        folds=refitted.folds.count, best=best.strength, one_se=within.strength, points=points
    )


def _require_settled(count: int) -> None:
    if not count:
        raise InvalidValueError(
            "The penalised fit did not settle. Look for extreme values, or give a greater strength."
        )


@attrs.frozen(eq=False)
class Search:
    """With no `strengths` it finds its own. One alone is cross-validated only if given `folds`."""

    bound: Bound
    name: str
    mix: float
    strengths: Sequence[float]
    rule: str
    folds: str | None

    def maximise(self, _: Setting, plain: Likelihood) -> Steps[tuple[Likelihood, Fit]]:
        rows = int(self.bound.size)
        likelihood = _standardised(plain, rows)
        if likelihood.parameters == likelihood.has_intercept:
            raise InvalidValueError("Every feature is the same in all the complete rows.")
        null, folds = yield from together(
            [likelihood.evaluate(np.zeros(likelihood.parameters)), self._deal(likelihood)]
        )
        _require_settled(null is not None)
        strengths = self.strengths or _strengths(likelihood, null, self.mix, rows)
        most_steps = _STEPS_ON_ALL if folds else _STEPS_ALONE
        fits = yield from _fit_each(likelihood, null, strengths, self.mix, most_steps)
        _require_settled(settled := leading(fits.gain <= SETTLED))
        fits, refitted, path, place = fits.first(settled), None, None, 0
        if folds:
            refitted = yield from refit(likelihood, folds, fits, _STEPS_ON_FOLDS)
        if refitted and self.rule != GIVEN:
            _require_settled(leading(refitted.are_settled))
            path = _path(strengths, fits, refitted)
            place = strengths.index(path.one_se if self.rule == ONE_SE else path.best)
            self._note_an_end(path, len(strengths))
        penalty = Penalty(
            name=self.name, mix=self.mix, strength=strengths[place], rule=self.rule, path=path
        )
        is_lost = np.zeros(len(likelihood.basis.standard), np.bool_)
        at, root, loss = fits.at[:, place], np.eye(likelihood.parameters), null.loss * rows
        return likelihood, PenalisedFit(
            null,
            at,
            root,
            loss,
            loss,
            int(fits.steps[place]),
            is_lost,
            penalty=penalty,
            refitted=refitted,
            place=place,
        )

    def _deal(self, likelihood: Likelihood) -> Steps[Folds | None]:
        dealing = deal(self.bound, likelihood, self.folds)
        if self.rule != GIVEN:
            return dealing
        return or_notice(self.bound, dealing) if self.folds else done(None)

    def _note_an_end(self, path: Path, tried: int) -> None:
        last = path.points[-1].strength
        if path.best == last:
            text = f"The least strength on the path, {last:g}, did best, so less may do better."
            self.bound.note(METHOD, text, "List others in --strength, or fit with no penalty.")
        if self.strengths and len(path.points) < tried:
            text = f"The fits at strengths under {last:g} did not settle, and are left out."
            self.bound.note(METHOD, text)
