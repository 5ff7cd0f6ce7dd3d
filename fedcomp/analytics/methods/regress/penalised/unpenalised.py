"""Cross-validates an ordinary fit."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.penalised.descent import Fits
from fedcomp.analytics.methods.regress.penalised.folds import Folds, FoldSizes, deal
from fedcomp.analytics.methods.regress.penalised.refitting import Refitted, refit
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.likelihood import Likelihood
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import call
from fedcomp.expressions.sources import EVERYONE

_MOST_STEPS = 20


@attrs.frozen(eq=False)
class HoldsATerm(Query[bool]):
    reveals = "whether the terms are collinear without one site"

    likelihood: Likelihood

    def at_site(self, rows: Rows) -> Sequence[Array]:
        z, count = self.likelihood.rows(rows).z, self.likelihood.family.outcome.count
        # The pooled columns are orthonormal, so this is the site's greatest share in a direction.
        return [np.array(int(np.linalg.eigvalsh(z.T @ z / count).max() > 1 - 1e-7))]

    def decode(self, totals: Sequence[Array]) -> bool:
        return bool(totals[0])


def _require_every_term(bound: Bound, fitted: Fitted, folds: Folds) -> Steps[None]:
    """A term that only one fold informs would keep the coefficient which that fold gave it."""
    design, likelihood = fitted.design, fitted.likelihood
    columns = enumerate(zip(design.columns, design.profiles, strict=True), 1)
    conditions = {
        f"{name}={level}": condition
        for name, category in design.categories.items()
        if name in fitted.model.factors
        for level, condition in category.conditions.items()
    } | {
        column.name: call("!=", column.node, profile.usual)
        for term, (column, profile) in columns
        if profile.usual is not None and column.level is None
        if term not in likelihood.basis.collinear
    }
    (rows, _), is_held = yield from together(
        [
            ask(FoldSizes(bound.patients, folds, [*conditions.values(), EVERYONE])),
            ask(HoldsATerm(bound.patients, likelihood)) if folds.sites else done(False),
        ]
    )
    names = [name for name, n in zip(conditions, rows, strict=False) if np.count_nonzero(n) == 1]
    if names or is_held:
        cause = (
            f"{names[0]} is in only one fold"
            if names
            else "The terms are collinear but for one site"
        )
        raise InvalidValueError(f"{cause}, so the fit without it lacks an estimate.")


def refit_ordinary(bound: Bound, fitted: Fitted, wanted: str) -> Steps[Refitted]:
    folds = yield from deal(bound, fitted.likelihood, wanted)
    at, hessian = fitted.fit.at[:, None], fitted.fit.last.hessian[..., None]
    whole = Fits(at, hessian, *np.zeros((2, *at.shape)))
    found = yield from together(
        [
            _require_every_term(bound, fitted, folds),
            refit(fitted.likelihood, folds, whole, _MOST_STEPS),
        ]
    )
    refitted: Refitted = found[1]
    return refitted
