"""The scores of a model of two classes, and counts by class of what any classifier gives."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.validate.scoring import Scored
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count, tally
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# A cut lies this far under its threshold, which is then on the side of the second class.
_JUST_UNDER = 1e-9


def cut_at(risk: float) -> float:
    return float(algebra.log(np.array(risk / (1 - risk)))) - _JUST_UNDER


@attrs.frozen
class Binary:
    scored: Scored
    event: Node
    gives_risks: bool

    def predictor(self, rows: Rows) -> Array:
        """Margins can have any size, so they are drawn in."""
        scores = self.scored.of(rows).scores
        return scores if self.gives_risks else np.arcsinh(scores)

    def outcome(self, rows: Rows) -> Array:
        return rows.meet(self.event)

    @property
    def cut(self) -> float:
        """The second class is predicted over this score."""
        about = self.scored.model.about
        if about.risk_threshold is not None:
            return cut_at(about.risk_threshold)
        return 0.0 if about.margin_threshold is None else about.margin_threshold - _JUST_UNDER


@attrs.frozen(eq=False)
class ByClass(Query[list[list[Count]]]):
    """For each true class, the rows in each of some places."""

    scored: Scored
    are_class: tuple[Node, ...]

    @abc.abstractmethod
    def places(self, rows: Rows) -> Array: ...

    @abc.abstractmethod
    def conditions(self) -> list[tuple[list[Node], list[Node]]]:
        """What each place stands for, as a Count's conditions and ranges."""

    def at_site(self, rows: Rows) -> Sequence[Array]:
        places, size, ids = self.places(rows), len(self.conditions()), rows.ids
        members = map(rows.meet, self.are_class)
        return [
            np.array([tally(places[m], size, None if ids is None else ids[m]) for m in members])
        ]

    def decode(self, totals: Sequence[Array]) -> list[list[Count]]:
        return [
            [
                Count(rows, patients, self.among, (is_class, *conditions), ranges)
                for rows, patients, (conditions, ranges) in zip(
                    *sizes, self.conditions(), strict=True
                )
            ]
            for is_class, sizes in zip(self.are_class, totals[0].tolist(), strict=True)
        ]
