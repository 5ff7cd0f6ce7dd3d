"""The counts that a model's figures give away."""

from __future__ import annotations

import itertools
import math

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask, ask_all
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, all_of

# Up to so many, a linear model's errors and R² are as many equations as its terms have products.
FEW_TERMS = 4


def outcome_conditions(fitted: Fitted) -> list[Node]:
    """Those whose counts, in a group of patients, are all that the model sees of their outcome."""
    family = fitted.family
    if family.levels:
        return [own for count in family.levels.values() for own in count.conditions]
    return [call("==", fitted.outcome.node, code) for code in (1, 0) if family.outcome.is_binary]


def levels_of(fitted: Fitted, name: str) -> dict[str, Node] | None:
    """The condition for each level of a category, or of a term of 0 and 1, as it was fitted."""
    design = fitted.design
    if category := design.categories.get(name):
        return category.conditions
    if name not in design.flags:
        return None
    return {str(code): call("==", fitted.model.factors[name].node, code) for code in (0, 1)}


def told_conditions(fitted: Fitted, cells: int) -> list[Node]:
    """Those whose counts in each cell follow from a model that has a coefficient for each."""
    likelihood, outcomes = fitted.likelihood, max(len(fitted.family.levels) - 1, 1)
    is_told = not likelihood.offset and cells * outcomes <= likelihood.parameters
    return [EVERYONE, *(outcome_conditions(fitted) if is_told else [])]


def _kept_factors(fitted: Fitted) -> list[str]:
    """Those of which some column is not left out, as constant, rare or collinear."""
    collinear, columns = fitted.likelihood.basis.collinear, fitted.design.columns
    kept = {each.variable for place, each in enumerate(columns, 1) if place not in collinear}
    names = {name for term in fitted.model.terms if ":".join(term) in kept for name in term}
    return [name for name in fitted.model.factors if name in names]


def errors_tell_thin_pair(bound: Bound, fitted: Fitted) -> Steps[bool]:
    """Whether a linear model's errors could be solved for a thin cell of two terms' table."""
    kept = _kept_factors(fitted)
    if bound.limits.are_off or not fitted.family.has_variance or len(kept) > FEW_TERMS:
        return False
    options = [levels.values() for name in kept if (levels := levels_of(fitted, name))]
    pairs = itertools.combinations(options, 2)
    found = yield from ask_all(Counts(bound.patients, *pair) for pair in pairs)
    return any(bound.limits.is_thin(count) for table in found for row in table for count in row)


def given_away(bound: Bound, fitted: Fitted) -> Steps[list[Count]]:
    """A model with a parameter for each cell of a table gives back each cell's outcomes."""
    if thin := (yield from _thin_in_interactions(bound, fitted)):
        return thin
    likelihood = fitted.likelihood
    found = [levels_of(fitted, name) for name in _kept_factors(fitted)]
    options = [levels.values() for levels in found if levels]
    count = math.prod(map(len, options))
    if None in found or not likelihood.has_intercept or count > likelihood.basis.rank:
        return []
    conditions = told_conditions(fitted, count)
    query = Counts(bound.patients, conditions, [*map(all_of, itertools.product(*options))])
    counts = [*itertools.chain(*(yield from ask(query)))]
    if len(conditions) > 1 and not likelihood.weights:
        return counts
    # No count follows exactly from a mean, but that of a thin cell describes its patients.
    return [*filter(bound.limits.is_thin, counts)]


def _thin_in_interactions(bound: Bound, fitted: Fitted) -> Steps[list[Count]]:
    """A full interaction has a parameter for each of its cells, whatever else is in the model."""
    design, terms, queries = fitted.design, fitted.model.terms, []
    left_out = {design.columns[term - 1].variable for term in fitted.likelihood.basis.collinear}
    for term in terms:
        is_full = len(term) > 1 and all([name] in terms for name in term)
        if is_full and not left_out & {":".join(term), *term}:
            options = [own.values() for name in term if (own := levels_of(fitted, name))]
            if len(options) == len(term):
                queries.append(Counts(bound.patients, [*map(all_of, itertools.product(*options))]))
    found = yield from ask_all(queries)
    return [count for [counts] in found for count in counts if bound.limits.is_thin(count)]
