"""Standardisation: the mean prediction if every patient had one level of a column."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.methods.regress.results import Contrast, Marginal, Standardised
from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Constant
from fedcomp.expressions.sources import columns_in, replaced
from fedcomp.tables.spelling import matching_names


def column_of(model: Model, name: str) -> Variable:
    if not any(family.has_mean for family in model.families):
        raise InvalidValueError(
            "--marginal is for a linear, logistic, Poisson or negative binomial model."
        )
    if not (found := matching_names(name, model.factors)):
        raise InvalidValueError(f"--marginal takes one of the model's terms, and {name} is none.")
    variable = model.factors[found[0]]
    others = (replaced(own.node, {variable.node: Constant(0)}) for own in model.factors.values())
    nodes = [*others, *(own.node for own in model.offsets)]
    if variable.value is None and any(variable.name in columns_in(node) for node in nodes):
        raise InvalidValueError(
            f"--marginal cannot set {variable.name}, as an offset or another term reads it."
        )
    return variable


@attrs.frozen(eq=False)
class MeanPredictions(Query[Sequence[Array]]):
    """Under each of `designs`, the mean prediction and its gradient, in SDs of the outcome.

    The last array is the covariance that the sites' own intercepts add to those means.
    """

    reveals = "the mean prediction of a model if every patient had one level of a term"

    point: Point
    designs: Sequence[Basis]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        likelihood = self.point.likelihood
        family, own = likelihood.family, likelihood.rows(rows)
        at = self.point.with_own_intercept(own)
        weights = own.weights / (family.outcome.count * family.outcome.std)
        means, gradients = np.zeros(len(self.designs)), np.zeros((len(self.designs), len(at)))
        for index, basis in enumerate(self.designs):
            z = basis.at_site(rows)
            mean, slope = family.means(attrs.evolve(own, z=z), at)
            means[index], gradients[index, : basis.rank] = weights @ mean, (weights * slope) @ z
        if not likelihood.site_intercepts:
            return [means, gradients, np.zeros((len(means), len(means)))]
        edge = family.contributions(own, at).hessian[0]
        shares = gradients[:, 0] / edge[0] if edge[0] > 0 else np.zeros(len(means))
        profiled = gradients[:, 1:] - np.outer(shares, edge[1:])
        return [means, profiled, np.outer(shares, gradients[:, 0])]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


@attrs.frozen(eq=False)
class Predicted:
    """The totals of MeanPredictions for each of `levels`, of which the first is the reference."""

    variable: Variable
    levels: list[str]
    totals: Sequence[Array]


def predict(reporter: Reporter, variable: Variable) -> Steps[Predicted | None]:
    fitted, name = reporter.fitted, variable.name
    design, basis = fitted.design, fitted.likelihood.basis
    if name in design.categories:
        pairs = design.categories[name].fitted_as.items()
        codes = {level: (variable.levels or ()).index(part) for part, level in pairs}
        codes = {design.references[name]: 0} | codes
    elif name in design.flags:
        codes = {"0": 0, "1": 1}
    else:
        raise InvalidValueError(f"--marginal takes a category, or 0 and 1. {name} is a number.")
    settings = [{variable.node: Constant(code)} for code in codes.values()]
    nodes = [tuple(replaced(node, own) for node in basis.nodes) for own in settings]
    is_set = [new != old for new, old in zip(nodes[0], basis.nodes, strict=True)]
    if len(codes) < 2 or any(itertools.compress(reporter.problems[1:], is_set)):
        text = f"Nothing is standardised, since a term of {name} has no estimate."
        reporter.bound.note(METHOD, text, column=name)
        return None
    designs = [attrs.evolve(basis, nodes=own) for own in nodes]
    totals = yield from ask(MeanPredictions(reporter.bound.patients, fitted.point, designs))
    return Predicted(variable, [*codes], totals)


def standardise(reporter: Reporter, predicted: Predicted) -> Marginal:
    """The errors are the delta method's, with the other columns taken as fixed."""
    fitted, dof = reporter.fitted, reporter.dof
    if fitted.likelihood.site_intercepts and reporter.errors.name != "model":
        raise InvalidValueError(
            "With robust errors, --marginal needs each site's intercept. Use --site-effects in "
            "place of the term site."
        )
    family, (means, gradients, added) = fitted.family, predicted.totals
    unit, scale = family.outcome.std, math.sqrt(family.variance(fitted.fit.loss, fitted.dof))
    parts = [algebra.product(gradients, reporter.root), algebra.root_of(added) * scale]
    means, spread = means * unit, np.hstack(parts) * unit

    def length(row: Array) -> float:
        return float(algebra.lengths(row[None])[0])

    def contrast(index: int) -> Contrast:
        has_ratio = means[0] > 0 and means[index] > 0
        return Contrast(
            difference=means[index] - means[0],
            se=length(spread[index] - spread[0]),
            ratio=means[index] / means[0] if has_ratio else None,
            log_ratio_se=length(spread[index] / means[index] - spread[0] / means[0])
            if has_ratio
            else None,
            dof=dof,
        )

    levels = predicted.levels
    contrasts = {level: contrast(index) for index, level in enumerate(levels) if index}
    return Marginal(
        column=predicted.variable.name,
        of="risk" if family.outcome.is_binary else "mean",
        first=contrasts[levels[1]],
        contrasts=contrasts,
        means={
            level: Standardised(mean=mean, se=length(row), dof=dof)
            for level, mean, row in zip(levels, means.tolist(), spread, strict=True)
        },
    )
