"""A regressor's errors, and the line through its predictions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.validate import scoring
from fedcomp.analytics.methods.validate.results import AtSite, Calibration
from fedcomp.analytics.methods.validate.scoring import Scaled, Scored
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.analytics.rules.figures import about
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node


@attrs.frozen(eq=False)
class Errors(Query[list[float]]):
    """Of the label less the prediction: the sum, those of sizes and squares, and of products."""

    reveals = "sums of the model's errors"

    scaled: Scaled
    label: Node

    def at_site(self, rows: Rows) -> Sequence[Array]:
        errors = (rows.values(self.label) - self.scaled.scored.of(rows).values) / self.scaled.unit
        sums = errors.sum(), np.abs(errors).sum(), errors @ errors, errors @ self.scaled.of(rows)
        return [np.array(sums)]

    def decode(self, totals: Sequence[Array]) -> list[float]:
        return list(totals[0].tolist())


@attrs.frozen(eq=False)
class OwnErrors(Query[Array]):
    reveals = "each site's own sums of errors"

    errors: Errors
    sites: tuple[str, ...]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        is_here = np.array([site == rows.site for site in self.sites])
        return [np.outer(is_here, self.errors.at_site(rows)[0][[0, 2]])]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


QUERIES: list[type[Query[Any]]] = [Moments, Errors]


def assess(bound: Bound, scored: Scored, label: Node, by_site: bool) -> Steps[dict[str, Any]]:
    """Gives some of the fields of the result."""
    _, profile = yield from together(
        [scoring.gives_risks(bound, scored), ask(Moments(bound.patients, label))]
    )
    rows, unit = int(bound.size), profile.std if profile.std > 0 else 1.0
    shift, spread = yield from scoring.spread_of(bound, Scaled(scored, profile.mean, unit))
    query = Errors(bound.patients, Scaled(scored, profile.mean + shift * unit, unit), label)
    sums, sites = yield from together(
        [ask(query), _by_site(bound, query) if by_site else done(None)]
    )
    mean, size, square, product = (each / rows for each in sums)
    line = Calibration(intercept=mean * unit)
    variance = max(square - mean * mean, 0)
    if spread > 1e-9:
        line = attrs.evolve(line, slope=1 + product / (spread * spread))
    if line.slope is not None and rows > 2 and not bound.has_repeats:
        rest = max(variance - product * product / (spread * spread), 0)
        line = attrs.evolve(
            line,
            slope_se=math.sqrt(rest / (rows - 2)) / spread,
            intercept_se=math.sqrt(variance / (rows - 1)) * unit,
        )
    figures = {
        "rmse": math.sqrt(square) * unit,
        "mae": size * unit,
        "mean_error": mean * unit,
        "r_squared": 1 - square * rows / (rows - 1) if profile.std > 0 else None,
        "calibration": line,
    }
    return {name: about(value, bound.size) for name, value in figures.items()} | {"by_site": sites}


def _by_site(bound: Bound, errors: Errors) -> Steps[dict[str, AtSite]]:
    site, unit = bound.scope.site(), errors.scaled.unit
    [sizes] = yield from ask(Counts(bound.patients, [*map(site.has_level, bound.sites)]))
    rows = dict(zip(bound.sites, sizes, strict=True))
    shown = tuple(
        n for n, is_open in zip(rows, bound.limits.summable(sizes), strict=True) if is_open
    )
    sites = {name: AtSite(rows=size) for name, size in rows.items()}
    found = yield from ask(OwnErrors(bound.patients, errors, shown))
    for name, (total, squares) in zip(shown, found.tolist(), strict=True):
        size = rows[name]
        rmse, mean = math.sqrt(squares / size) * unit, total / size * unit
        sites[name] = AtSite(rows=size, rmse=about(rmse, size), mean_error=about(mean, size))
    return sites
