"""Fits of the same outcome and patients to other terms, which share the main fit's sums."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from fedcomp.analytics.methods.inference import Estimate
from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.models import robust
from fedcomp.analytics.models.fitting import fit_model
from fedcomp.analytics.models.likelihood import RowWeights
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.notices import METHOD, RULE, WithheldError
from fedcomp.analytics.queries.steps import Steps, together
from fedcomp.core.errors import InvalidValueError


@attrs.frozen(eq=False)
class Refitter:
    bound: Bound
    weights: RowWeights | None
    errors: robust.Errors
    ties: str
    per: Mapping[str, float]

    def fit(self, model: Model, what: str) -> Steps[Reporter | None]:
        """If it fails, the main fit stands, and a notice says why there is no `what`."""
        quiet = self.bound.quiet()  # Its notices would read as if they were about the main fit.
        try:
            fitted = yield from fit_model(quiet, model, self.weights, self.ties)
            reporter = Reporter(quiet, fitted, self.per)
            yield from reporter.settle(self.errors)
        except InvalidValueError as error:
            kind = RULE if isinstance(error, WithheldError) else METHOD
            self.bound.note(kind, f"There is no {what}. {error.message}")
            return None
        return reporter


def crude(refitter: Refitter, model: Model) -> Steps[dict[str, Estimate]]:
    """Each main effect by itself, with the model's offsets, strata and sites' intercepts."""
    reporters = yield from together(
        refitter.fit(model.with_terms([term]), f"crude estimate for {term[0]}")
        for term in model.terms
        if len(term) == 1
    )
    return {
        own.names[index]: own.guarded_estimate(own.estimate_of(index))
        for own in filter(None, reporters)
        for index in own.slopes
    }
