"""Cox's model of proportional hazards."""

from __future__ import annotations

from fedcomp.analytics.models import pooled_baseline
from fedcomp.analytics.models.likelihood import Derivatives, Family, Likelihood, ModelRows
from fedcomp.analytics.models.risk_sets import Stays, partial_likelihood
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.steps import Steps, done
from fedcomp.core.values import Array


class Cox(Family):
    """With baselines within the sites, each works out its own risk sets, and the fit is exact."""

    name = "cox"
    ratio_of = "hazard"
    needs_binary = follows_up = True
    queries = (pooled_baseline.CellSizes, pooled_baseline.RiskSums, pooled_baseline.TypicalErrors)

    @classmethod
    def suits(cls, outcome: Profile) -> int:
        return 1

    @property
    def size(self) -> float:
        return float(self.outcome.codes[1])

    @property
    def start(self) -> float:
        return -(self.mean_offset or 0.0)

    def contributions(self, rows: ModelRows, at: Array) -> Derivatives:
        return partial_likelihood(rows, self.predictor(rows, at), Stays.within_site(rows))

    def prepare(self, likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
        assert likelihood.follow_up is not None
        if likelihood.follow_up.within_sites:
            return done(likelihood)
        return pooled_baseline.with_one_baseline(likelihood, setting)
