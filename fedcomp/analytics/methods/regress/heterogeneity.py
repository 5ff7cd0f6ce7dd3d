"""How much the sites' own estimates differ, from sums of statistics that each site works out.

The random-effects estimate is DerSimonian and Laird's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.inference import Estimate
from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.methods.regress.results import Heterogeneity, Spread
from fedcomp.analytics.models import robust
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.analytics.rules.limits import Limits
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

MAX_TERMS = 30
_STEPS = 30
# Keeps a site's Hessian invertible. A term that its rows cannot tell gets a variance near 1e9.
_RIDGE, _MOST_VARIANCE = 1e-9, 1e4
# The most that one step may change a row's linear predictor.
_STRIDE = 4.0


@attrs.frozen(eq=False)
class OwnFit:
    """`terms` take parameters to coefficients, each in units of its pooled standard error.

    A site gives no estimate of a term if one of its `splits` sets a few patients there apart.
    """

    pooled: Point
    terms: Array
    least_patients: int
    splits: Sequence[Sequence[Node]]
    limits: Limits
    errors: robust.Errors

    def at_site(self, rows: Rows) -> tuple[Array, Array]:
        """How far each is from the pooled estimate, and its variance, which is infinite if none."""
        return rows.cached(self, lambda: self._fit(rows))

    def _sets_few_apart(self, rows: Rows, node: Node) -> bool:
        values = rows.values(node)
        differs = values != np.median(values)
        patients = np.flatnonzero(differs) if rows.ids is None else np.unique(rows.ids[differs])
        return self.limits.is_thin(len(patients))

    def _fit(self, rows: Rows) -> tuple[Array, Array]:
        """The extra parameters, such as theta, stay at their pooled values."""
        likelihood, at = self.pooled.likelihood, self.pooled.at
        family, own = likelihood.family, likelihood.rows(rows)
        nothing = np.zeros(len(self.terms)), np.full(len(self.terms), np.inf)
        if (len(rows) if rows.ids is None else len(np.unique(rows.ids))) < self.least_patients:
            return nothing
        per_row, free = family.size / family.outcome.count, likelihood.coefficients
        for _ in range(_STEPS):
            found = family.contributions(own, at)
            own_part = found.hessian[:free, :free] + _RIDGE * per_row * np.eye(free)
            inverse = np.pad(np.linalg.inv(own_part), (0, family.extras))
            move = inverse @ found.gradient
            if (gain := move @ found.gradient) < 1e-20:
                break
            changes = own.z @ move[:free].reshape(len(family.equations), -1).T
            at = at + move * _STRIDE / np.abs(changes).max(initial=_STRIDE)
        variance = np.sum((self.terms @ inverse) * self.terms, axis=1)
        is_told = variance * per_row < _MOST_VARIANCE * np.sum(self.terms**2, axis=1)
        for place, nodes in enumerate(self.splits):
            is_told[place] &= not any(self._sets_few_apart(rows, node) for node in nodes)
        dof = len(rows) - np.rint(np.sum(inverse * found.hessian))
        if not (gain < 1e-6 and dof > 0 and (scale := family.variance(found.loss, dof))):
            return nothing
        variance *= scale
        if self.errors.name not in ("model", robust.BY_SITE.name):
            variance = self._robust_variance(rows, found.scores() @ inverse @ self.terms.T)
            is_told &= variance > 0
        shift = np.where(is_told, self.terms @ (at - self.pooled.at), 0.0)
        return shift, np.where(is_told, variance, np.inf)

    def _robust_variance(self, rows: Rows, influence: Array) -> Array:
        """The plain sandwich. It is 0 at a site with too few clusters to tell."""
        clusters = self.errors.category.node if self.errors.category else self.errors.clusters
        influence = robust.by_cluster(rows, influence, clusters)
        return np.asarray(np.sum(influence**2, axis=0) * (len(influence) > len(self.terms) + 1))


@attrs.frozen(eq=False)
class HasEstimates(Query[Array]):
    reveals = "how many sites have an estimate of their own"

    fit: OwnFit

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [np.isfinite(self.fit.at_site(rows)[1])]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class WeightedEstimates(Query[Sequence[Array]]):
    """`between` is the variance between the sites. A term with an infinite one is not opened."""

    reveals = "sums over the sites of their own estimates, weighted by their precision"

    fit: OwnFit
    between: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        shift, variance = self.fit.at_site(rows)
        weight = 1 / (variance + self.between)
        return [weight, weight * shift, weight * shift * shift, weight * weight]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


@attrs.frozen(eq=False)
class OwnEstimates(Query[Sequence[Array]]):
    reveals = "each site's own estimates and standard errors"

    fit: OwnFit
    sites: tuple[str, ...]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        shift, variance = self.fit.at_site(rows)
        is_here = (np.array(self.sites) == rows.site)[:, None] & np.isfinite(variance)
        return [np.where(is_here, shift, 0.0), np.where(is_here, np.sqrt(variance), 0.0)]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def _splits_behind(reporter: Reporter, index: int) -> list[Node]:
    """The outcome, the term's column, and the reference level of each of its categories."""
    design, column = reporter.fitted.design, reporter.columns[index]
    [term] = (own for own in reporter.fitted.model.terms if ":".join(own) == column.variable)
    categories = (name for name in term if name in design.categories)
    references = (design.categories[n].conditions[design.references[n]] for n in categories)
    return [reporter.fitted.likelihood.outcome, column.node, *references]


def compare(reporter: Reporter, kind: robust.Errors, shows_sites: bool) -> Steps[Heterogeneity]:
    bound, fitted, columns = reporter.bound, reporter.fitted, reporter.columns
    if not 1 < len(columns) <= MAX_TERMS:
        raise InvalidValueError(f"--by-site takes a model of 1 to {MAX_TERMS} terms.")
    chosen = [index for index in reporter.slopes if not reporter.problems[index]]
    names = reporter.names
    terms, among = fitted.to_units[chosen], bound.patients
    errors = algebra.lengths(algebra.product(terms, fitted.fit.root))
    least = bound.limits.least_patients(len(fitted.fit.at))
    splits = [_splits_behind(reporter, index) for index in chosen if shows_sites]
    fit = OwnFit(fitted.point, terms / errors[:, None], least, splits, bound.limits, kind)
    sites = yield from ask(HasEstimates(among, fit))
    is_open = sites >= max(bound.limits.min_clients, 2)
    fixed, by_site = yield from together(
        [
            ask(WeightedEstimates(among, fit, np.where(is_open, 0.0, np.inf))),
            ask(OwnEstimates(among, fit, tuple(bound.sites))) if shows_sites else done(None),
        ]
    )
    weight, shift, square, weight_square = fixed
    if np.isnan(weight).any():
        raise InvalidValueError("A site's own estimate is too extreme to compare.")
    with np.errstate(all="ignore"):
        q = np.maximum(square - shift * shift / weight, 0)
        excess = np.maximum(q - (sites - 1), 0)
        between = np.where(excess > 0, excess / (weight - weight_square / weight), 0.0)
    random = fixed
    if between[is_open].any():
        random = yield from ask(WeightedEstimates(among, fit, np.where(is_open, between, np.inf)))

    def spread(place: int) -> Spread:
        index = chosen[place]
        per = reporter.per.get(columns[index].name, 1)
        unit, centre = errors[place] * per, fitted.coefficients[index] * per

        def estimate(apart: float, error: float) -> Estimate:
            return reporter.estimate(centre + apart * unit, error * unit)

        def pooled(sums: Sequence[Array]) -> Estimate:
            return estimate(sums[1][place] / sums[0][place], 1 / math.sqrt(sums[0][place]))

        own = None
        if by_site:
            found = zip(bound.sites, by_site[0][:, place], by_site[1][:, place], strict=True)
            own = {site: estimate(apart, se) if se else None for site, apart, se in found}
        return Spread(
            sites=int(sites[place]),
            q=q[place],
            i2=excess[place] / q[place] if excess[place] else 0.0,
            tau2=between[place] * unit * unit,
            fixed=pooled(fixed),
            random=pooled(random),
            by_site=own,
        )

    found: dict[str, Spread | None] = dict.fromkeys(names[index] for index in reporter.slopes)
    found |= {names[chosen[place]]: spread(place) for place in np.flatnonzero(is_open)}
    if lacking := [name for name, own in found.items() if own is None]:
        text = f"Too few sites have an estimate of their own to compare: {', '.join(lacking)}."
        bound.note(METHOD, text)
    return Heterogeneity(term=names[1], first=found[names[1]], terms=found)
