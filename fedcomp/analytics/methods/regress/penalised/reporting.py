"""A penalised fit's terms. They are shrunk and chosen, so they have no errors or tests."""

from __future__ import annotations

import itertools
import math

import attrs

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress import cells
from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.methods.regress.results import Regression, Term
from fedcomp.analytics.models import robust
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, all_of

NO_ERRORS = "none"
_MOST_CELLS = 64


def given_away(bound: Bound, fitted: Fitted) -> Steps[list[Count]]:
    """The terms that a lasso keeps can have a coefficient for each cell of their table."""
    design, kept = fitted.design, dict[str, list[Node]]()
    for column, profile, coefficient in zip(
        design.columns, design.profiles, fitted.coefficients[1:], strict=True
    ):
        if coefficient and not profile.is_binary:
            return []
        if coefficient:
            kept.setdefault(column.variable, []).append(column.node)
    options = [
        [*(call("==", node, 1) for node in nodes), all_of([call("==", node, 0) for node in nodes])]
        for nodes in kept.values()
    ]
    if not options or math.prod(map(len, options)) > _MOST_CELLS:
        return []
    outcomes = [] if fitted.likelihood.offset else cells.outcome_conditions(fitted)
    groups = [*map(all_of, itertools.product(*options))]
    found = yield from ask(Counts(bound.patients, [EVERYONE, *outcomes], groups))
    occupied = [counts for counts in found if counts[0]]
    if len(occupied) > 1 + sum(map(len, kept.values())) or not fitted.likelihood.has_intercept:
        return []
    counts = itertools.chain(*occupied)
    return [count for count in counts if outcomes or bound.limits.is_thin(count)]


def settle(reporter: Reporter) -> Steps[None]:
    """From here on, its notices would be about errors."""
    reporter.bound = reporter.bound.quiet()
    return reporter.settle(robust.Errors("model"))


def regression(reporter: Reporter, formula: str | None, needs: list[Count]) -> Regression:
    """Takes only the parts of an ordinary result that hold under a penalty."""

    def shrunk(term: Term) -> Term:
        estimate = attrs.evolve(term.estimate, se=None, dof=None)
        return attrs.evolve(term, vif=None, estimate=reporter.guarded_estimate(estimate, *needs))

    whole = reporter.regression(formula)
    return Regression(
        model=whole.model,
        formula=formula,
        label=whole.label,
        outcome_label=whole.outcome_label,
        outcomes=whole.outcomes,
        terms={name: shrunk(term) for name, term in whole.terms.items()},
        covariance=[],
        joint_tests={},
        references=whole.references,
        variables={name: attrs.evolve(each, shape=None) for name, each in whole.variables.items()},
        se=NO_ERRORS,
        clusters=None,
        steps=whole.steps,
        effect=whole.effect,
        site_intercepts=whole.site_intercepts,
        follow_up=whole.follow_up,
    )
