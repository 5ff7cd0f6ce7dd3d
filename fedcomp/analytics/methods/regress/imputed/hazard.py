"""The Nelson-Aalen cumulative hazard, which stands for a survival time in an imputation model.

White and Royston, Statistics in Medicine 28 (2009), 1982-1998.
"""

from __future__ import annotations

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.models.course import COMPETING, ENTERED, EVENT, Course
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Steps
from fedcomp.core.values import Array
from fedcomp.expressions.sources import EVERYONE


@attrs.frozen(eq=False)
class Hazard:
    """Of one `cause`, over each row's time at risk.

    `pooled` has edges, and what happens up to each from the last. Else each site counts its own.
    """

    course: Course
    cause: int
    pooled: tuple[Array, Array] | None

    def at_site(self, rows: Rows) -> Array:
        course, exits = self.course, rows.values(self.course.time)
        entries = rows.values(course.entry) if course.entry else np.full(len(rows), -np.inf)
        edges, counts = self.pooled or _table(entries, exits, course.kinds_at_site(rows))
        joining = counts[ENTERED] - counts[:ENTERED].sum(axis=0)
        at_risk, events = np.cumsum(joining) - joining, counts[self.cause]
        cumulative = np.cumsum(events / np.maximum(at_risk, np.maximum(events, 1)))
        by_exit, by_entry = (np.searchsorted(edges[:-1], each) for each in (exits, entries))
        return np.asarray(cumulative[by_exit] - cumulative[by_entry])


def _table(entries: Array, exits: Array, kinds: Array) -> tuple[Array, Array]:
    edges, places = np.unique(np.append(exits, entries), return_inverse=True)
    counts = np.zeros((ENTERED + 1, len(edges)), np.int64)
    np.add.at(counts, (np.append(kinds, np.full(len(entries), ENTERED)), places), 1)
    return edges, counts


def hazards_of(bound: Bound, model: Model) -> Steps[list[Hazard]]:
    """It pools the times only where the fit will, and by the same search."""
    if model.time is None:
        return []
    course, pooled = Course.of(*model.of_course), None
    if not model.within_sites:
        edges, counts = yield from course.tabulate(
            bound.patients, [EVERYONE], bound.limits.min_cell
        )
        pooled = edges, counts[0]
    causes = [EVENT, COMPETING] if course.competing else [EVENT]
    return [Hazard(course, cause, pooled) for cause in causes]
