"""The Nelson-Aalen cumulative hazard, which stands for a survival time in an imputation model.

White and Royston, Statistics in Medicine 28 (2009), 1982-1998.
"""

from __future__ import annotations

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.queries import times
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Steps
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node


@attrs.frozen(eq=False)
class Hazard:
    """`pooled` has the ends of bins of times, and the hazard by then. Else each site finds it."""

    time: Node
    event: Node
    entry: Node | None
    pooled: tuple[Array, Array] | None = None

    def at_site(self, rows: Rows) -> Array:
        exits = rows.values(self.time)
        if self.pooled is not None:
            ends, cumulative = self.pooled
            return np.asarray(cumulative[np.searchsorted(ends, exits)])
        entries = np.full(len(rows), -np.inf) if self.entry is None else rows.values(self.entry)
        moments, events = np.unique(exits[rows.meet(self.event)], return_counts=True)
        entered, left = (np.searchsorted(np.sort(each), moments) for each in (entries, exits))
        cumulative = np.append(0, np.cumsum(events / np.maximum(entered - left, events)))
        by_exit, by_entry = (np.searchsorted(moments, each, "right") for each in (exits, entries))
        return np.asarray(cumulative[by_exit] - cumulative[by_entry])


def hazards_of(bound: Bound, model: Model) -> Steps[list[Hazard]]:
    """It pools the times only where the fit will, and by the same search."""
    if model.time is None:
        return []
    time, event = times.tied(model.time.node), model.outcome.node
    if model.within_sites or model.entry or model.competing:
        entry = times.tied(model.entry.node) if model.entry else None
        causes = [event, *([model.competing.node] if model.competing else [])]
        return [Hazard(time, cause, entry) for cause in causes]
    bins = yield from times.find_times(
        bound.patients, time, event, each_exactly=False, min_cell=bound.limits.min_cell
    )
    at_risk = np.cumsum(bins.rows[::-1])[::-1]
    return [Hazard(time, event, None, (bins.high, np.cumsum(bins.counts[0] / at_risk)))]
