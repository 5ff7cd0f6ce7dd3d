"""Cox's model of proportional hazards."""

from __future__ import annotations

import numpy as np

from fedcomp.analytics.models import pooled_baseline
from fedcomp.analytics.models.likelihood import Derivatives, Family, FollowUp, Likelihood, ModelRows
from fedcomp.analytics.models.risk_sets import Pieces, partial_likelihood, sums_by
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.search import Times
from fedcomp.analytics.queries.steps import Steps, done
from fedcomp.core.values import Array


class Cox(Family):
    """With baselines within the sites, each works out its own risk sets, and the fit is exact."""

    name = "cox"
    ratio_of = "hazard"
    needs_binary = follows_up = True
    queries = (Times, pooled_baseline.CellSizes, pooled_baseline.RiskSums)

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
        follow_up = rows.follow_up
        assert follow_up is not None
        piece_of, pieces = rows.source.cached(follow_up, lambda: _own_pieces(rows, follow_up))
        predictor = self.predictor(rows, at)
        sums = sums_by(piece_of, len(pieces.events), rows, predictor)
        return partial_likelihood(rows, predictor, piece_of, pieces, sums)

    def prepare(self, likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
        assert likelihood.follow_up is not None
        if likelihood.follow_up.within_sites:
            return done(likelihood)
        return pooled_baseline.with_one_baseline(likelihood, setting)


def _own_pieces(rows: ModelRows, follow_up: FollowUp) -> tuple[Array, Pieces]:
    """Whoever is censored at the time of an event was at risk of it, and so leaves later."""
    stratum, time = map(rows.source.values, (follow_up.stratum, follow_up.time))
    order = np.lexsort([-rows.outcome, time, stratum])
    keys = np.array([stratum, time, rows.outcome])[:, order]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    piece_of = np.empty(len(order), np.intp)
    piece_of[order] = np.cumsum(is_first) - 1
    events = np.bincount(piece_of, rows.outcome).astype(np.int64)
    are_at_once = np.full(len(events), follow_up.ties == "breslow")
    return piece_of, Pieces(keys[0, is_first], events, are_at_once)
