"""The patients that a model is not trained on, and queries about them alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcomp.analytics.queries.rows import Patients, Rows, Selection
from fedcomp.analytics.queries.steps import Query, Steps, ask_all, relayed
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, call

_T = TypeVar("_T")


@attrs.frozen
class Holdout:
    """Each site holds out a `share` of its patients, evenly over the values of the `label`."""

    share: float
    label: Node

    def _draw(self, rows: Rows) -> tuple[Array, Array]:
        draws = rows.draws("holdout", repr(self.share))
        ids = np.arange(len(rows)) if rows.ids is None else rows.ids
        shuffled = draws.permutation(len(rows))
        _, firsts, patient = np.unique(ids[shuffled], return_index=True, return_inverse=True)
        counted = shuffled[firsts]
        in_order = np.lexsort([firsts, rows.values(self.label)[counted]])
        steps = np.floor(np.arange(len(counted) + 1) * self.share + draws.random())
        is_held, is_counted = np.zeros((2, len(rows)), np.bool_)
        is_held[shuffled] = np.isin(patient, in_order[np.diff(steps) > 0])
        is_counted[counted] = True
        return is_held, is_counted & ~is_held

    def held(self, rows: Rows) -> Array:
        return rows.cached(self, lambda: self._draw(rows))[0]

    def counted(self, rows: Rows) -> Array:
        """One row of each other patient. Any set of rows has at least as many patients as these."""
        return rows.cached(self, lambda: self._draw(rows))[1]

    def of(self, patients: Patients) -> Patients:
        """Stands for those held out, so that the gate can relate their counts to others."""
        chosen = (node for each in patients.selections for node in (each.where, *each.needs))
        return patients & Patients((Selection(call("held_out", self.share, self.label, *chosen)),))


@attrs.frozen(eq=False)
class OnHeldOut(Query[_T]):
    reveals = "the totals that measure the model, over the held-out patients alone"

    holdout: Holdout
    query: Query[_T]

    def at_site(self, rows: Rows) -> Sequence[Any]:
        held = rows.cached(OnHeldOut, lambda: rows.subset(self.holdout.held(rows)))
        return self.query.at_site(held)

    def decode(self, totals: Sequence[Array]) -> _T:
        return self.query.decode(totals)


def on_held_out(among: Patients, holdout: Holdout, task: Steps[_T]) -> Steps[_T]:
    return relayed(task, lambda queries: ask_all(OnHeldOut(among, holdout, q) for q in queries))
