"""How well each fold is predicted by the fit that left it out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import performance, scores
from fedcomp.analytics.methods.regress.findings.penalised import CrossValidation, LeftOut, Line
from fedcomp.analytics.methods.regress.penalised.folds import Folds
from fedcomp.analytics.methods.regress.penalised.refitting import Refitted
from fedcomp.analytics.models.likelihood import Likelihood
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import call
from fedcomp.expressions.sources import EVERYONE

# Under separation the coefficients never settle, but by this gain the predictions have.
_PREDICTIONS_SETTLED = 1e-6
_MOST_LINE_STEPS = 7
_REMEDY = "Merge rare levels, or shrink the terms more with --penalty."


@attrs.frozen(eq=False)
class OutOfFold:
    """`at` has the coefficients of the fit without each fold."""

    likelihood: Likelihood
    folds: Folds
    at: Sequence[Array]

    def predictor(self, rows: Rows) -> Array:
        whole, family = self.likelihood.rows(rows), self.likelihood.family
        return rows.cached(
            self, lambda: self._picked(rows, [family.predictor(whole, at) for at in self.at])
        )

    def means(self, rows: Rows) -> Array:
        whole, family = self.likelihood.rows(rows), self.likelihood.family
        return self._picked(rows, [family.means(whole, at)[0] for at in self.at])

    def _picked(self, rows: Rows, by_fold: list[Array]) -> Array:
        return np.asarray(np.array(by_fold)[self.folds.of(rows), np.arange(len(rows))])

    def outcome(self, rows: Rows) -> Array:
        return self.likelihood.rows(rows).outcome


@attrs.frozen(eq=False)
class ErrorSums(Query[list[float]]):
    """Means, in SDs of the outcome and about its mean."""

    reveals = "sums of the out-of-fold predictions and their errors"

    predicted: OutOfFold

    def at_site(self, rows: Rows) -> Sequence[Array]:
        profile, means = self.predicted.likelihood.family.outcome, self.predicted.means(rows)
        errors = (self.predicted.outcome(rows) - means) / profile.std
        means = (means - profile.mean) / profile.std
        parts = errors, np.abs(errors), errors * errors, means * means, errors * means
        return [np.sum(parts, axis=1) / profile.count]

    def decode(self, totals: Sequence[Array]) -> list[float]:
        return list(totals[0].tolist())


def queries(gives_odds: bool, by_site: bool) -> list[type[Query[Any]]]:
    found: list[type[Query[Any]]] = [ErrorSums]
    if gives_odds:
        found += [scores.Middle, scores.LineStep, performance.ScoreCounts, performance.AreTied]
    if gives_odds and by_site:
        found.append(scores.SiteFigures)
    return found


def _errors(bound: Bound, predicted: OutOfFold) -> Steps[dict[str, Any]]:
    family, rows = predicted.likelihood.family, int(bound.size)
    mean, size, square, spread, product = yield from ask(ErrorSums(bound.patients, predicted))
    unit = family.outcome.std
    if family.gives_odds:
        return {"brier": square * unit * unit}
    found: dict[str, Any] = {"rmse": math.sqrt(square) * unit, "mae": size * unit}
    if family.has_variance:
        # The predictions' mean is as far from the outcome's as the errors' is from zero.
        variance, covariance = spread - mean * mean, product + mean * mean
        slope = 1 + covariance / variance if variance > 1e-12 else None
        found["r_squared"] = 1 - square * rows / (rows - 1)
        found["calibration"] = Line(slope, mean * unit)
    return found


def _auc(bound: Bound, predicted: OutOfFold) -> Steps[dict[str, Any]]:
    ranked = yield from scores.rank(bound, predicted)
    if scores.tells_counts(ranked.counts, bound.limits):
        return {}
    return {"auc": ranked.auc, "auc_error": ranked.error}


def _line(bound: Bound, predicted: OutOfFold) -> Steps[dict[str, Any]]:
    fits = (scores.fit_line(bound, predicted, free, 1.0, _MOST_LINE_STEPS) for free in (2, 1))
    (slope, _), (intercept, _) = yield from together(fits)
    return {"calibration": Line(slope, intercept)}


def _by_site(bound: Bound, predicted: OutOfFold, deviances: Array) -> Steps[dict[str, LeftOut]]:
    likelihood, site = predicted.likelihood, bound.scope.site()
    groups = [*map(predicted.folds.sites_in, range(predicted.folds.count))]
    members = [call("in", site.node, *map((site.levels or ()).index, group)) for group in groups]
    has_auc = likelihood.family.gives_odds and likelihood.has_intercept
    outcomes = [call("==", likelihood.outcome, code) for code in (0, 1) if has_auc]
    alone = tuple(group[0] for group in groups if len(group) == 1 and has_auc)
    counts, figures = yield from together(
        [
            ask(Counts(bound.patients, [EVERYONE, *outcomes], members)),
            ask(scores.SiteFigures(bound.patients, predicted, alone, bound.limits))
            if alone
            else done({}),
        ]
    )
    return {
        " and ".join(group): LeftOut(
            rows=sizes[0],
            deviance=about(deviance, *sizes),
            auc=about(figures[group[0]][0], *sizes) if group[0] in figures else None,
        )
        for group, sizes, deviance in zip(groups, counts, deviances.tolist(), strict=True)
    }


def assess(bound: Bound, refitted: Refitted, place: int) -> Steps[CrossValidation]:
    """Takes the `place` of a strength. Where sites have their own baselines, no row has a mean."""
    likelihood, folds = refitted.likelihood, refitted.folds
    is_settled, deviances = bool(refitted.are_settled[place]), refitted.deviances[:, place]
    if refitted.gains[place] > _PREDICTIONS_SETTLED:
        raise InvalidValueError("The fit without one fold did not settle. " + _REMEDY)
    if not is_settled:
        text = (
            "Without one fold the terms separate the outcomes, or nearly, so there is no "
            "out-of-fold deviance or calibration."
        )
        bound.note(METHOD, text, _REMEDY)
    has_means = likelihood.has_intercept
    has_risks = has_means and likelihood.family.gives_odds
    predicted = OutOfFold(likelihood, folds, [each.at[:, place] for each in refitted.fits])
    errors, auc, line, by_site = yield from together(
        [
            _errors(bound, predicted) if has_means else done({}),
            _auc(bound, predicted) if has_risks else done({}),
            _line(bound, predicted) if has_risks and is_settled else done({}),
            _by_site(bound, predicted, np.where(is_settled, deviances, np.nan))
            if folds.sites
            else done(None),
        ]
    )
    mean, error = refitted.deviance(place) if is_settled else (None, None)
    return CrossValidation(
        folds=folds.count, deviance=mean, deviance_se=error, by_site=by_site, **errors | auc | line
    )
