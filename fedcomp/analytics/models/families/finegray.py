"""Fine and Gray's model of the cumulative incidence of an event, where another competes with it."""

from __future__ import annotations

from fedcomp.analytics.models.families import cox
from fedcomp.analytics.models.likelihood import Likelihood, Totals
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import Steps, ask, together
from fedcomp.expressions.nodes import Node


class FineGray(cox.Cox):
    """Cox's partial likelihood, with risk sets that keep those who had the competing event."""

    name = "finegray"
    title = "Fine–Gray"
    has_competing_event = True

    @property
    def effect(self) -> str:
        return "subdistribution hazard"

    def lr_statistic(self, loss: float, null_loss: float) -> None:
        return None

    def measures(self, totals: Totals, setting: Setting) -> dict[str, float | None]:
        return {}

    def prepare(self, likelihood: Likelihood, setting: Setting) -> Steps[Likelihood]:
        assert likelihood.follow_up and likelihood.follow_up.course.competing
        checking = _check(setting, likelihood.follow_up.course.competing)
        found = yield from together([checking, super().prepare(likelihood, setting)])
        prepared: Likelihood = found[1]
        return prepared


def _check(setting: Setting, competing: Node) -> Steps[None]:
    """The difference from Cox's model is the work of those who had the competing event."""
    [[count]] = yield from ask(Counts(setting.patients, [competing]))
    setting.limits.require_outcomes(count)
