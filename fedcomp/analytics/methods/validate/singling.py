"""Finds a model whose scores single out a few patients, which exact sums would then describe.

Each site compares its scores with its own rows, so no sum of the features is opened.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.scores import risks_of
from fedcomp.analytics.methods.validate import scoring
from fedcomp.analytics.methods.validate.onnx_model import Predictions
from fedcomp.analytics.methods.validate.scoring import Scored
from fedcomp.analytics.models.formula import MAX_TERMS
from fedcomp.analytics.notices import RULE, WithheldError
from fedcomp.analytics.queries.counts import tally
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import MOST_LEVERAGE
from fedcomp.core.values import Array

_BIN_BITS = 12
# With more bins in use than this, a thin one is chance and not a rare score.
_MOST_SCORES = 2**_BIN_BITS // 4
# With fewer degrees of freedom, one residual can be nearly all of them by chance.
_LEAST_SPARE_ROWS = 10


def _bins(scores: Array) -> Array:
    """Equal scores share a bin, and others seldom do, however close. This is Fibonacci hashing."""
    mixed = (scores.astype(np.float64) + 0.0).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(64 - _BIN_BITS)).astype(np.intp)


@attrs.frozen(eq=False)
class SharedScores(Query[Array]):
    reveals = "how many patients share each score, and not what the scores are"

    scored: Scored

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [tally(_bins(self.scored.of(rows).scores), 2**_BIN_BITS, rows.ids)[1]]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen
class Joined(Scored):
    """A row in one of the `rare` bins takes the nearest other prediction at its site."""

    rare: tuple[int, ...] = ()

    def as_given(self, rows: Rows) -> Predictions:
        return Scored(self.model, self.features).of(rows)

    def is_rare(self, rows: Rows) -> Array:
        return np.isin(_bins(self.as_given(rows).scores), self.rare)

    def of(self, rows: Rows) -> Predictions:
        return rows.cached(self, lambda: self._joined(rows))

    def _joined(self, rows: Rows) -> Predictions:
        given, is_rare = self.as_given(rows), self.is_rare(rows)
        taken, others = np.arange(len(rows)), np.flatnonzero(~is_rare)
        for row in np.flatnonzero(is_rare) if len(others) else ():
            alike = others[given.values[others] == given.values[row]]
            near = alike if len(alike) else others
            taken[row] = near[np.argmin(np.abs(given.scores[near] - given.scores[row]))]
        return Predictions(given.values[taken], given.scores[taken], given.are_risks[taken])


def _inputs(scored: Scored, rows: Rows) -> list[Array]:
    columns: list[Array] = [np.ones(len(rows))]
    for feature in scored.features:
        values = rows.values(feature.node)
        if feature.texts:
            columns += [values == code for code in np.unique(values[~np.isnan(values)])]
        elif not np.isnan(values).all():
            columns.append(np.nan_to_num(values - np.nanmean(values)))
        columns.append(np.isnan(values))
    return [column / np.linalg.norm(column) for column in columns if column.any()]


@attrs.frozen(eq=False)
class Residuals(Query[list[float]]):
    """Of the predictions, in `unit`s, from their least-squares fit to the features at each site.

    Gives the sum of squares, its degrees of freedom, the rows without which it would fall by
    `far`, and those whose class was changed.
    """

    reveals = "whether one patient's prediction stands apart from what the features explain"

    joined: Joined
    far: float = np.inf

    def _squares(self, rows: Rows) -> tuple[float, int, Array]:
        is_kept, found = ~self.joined.is_rare(rows), self.joined.as_given(rows)
        columns = _inputs(self.joined, rows.subset(is_kept))
        if not 0 < len(columns) <= MAX_TERMS:
            return 0.0, 0, np.zeros(0)
        basis, sizes, _ = np.linalg.svd(np.column_stack(columns), full_matrices=False)
        basis = basis[:, sizes > 1e-9]
        scores = np.where(found.are_risks, risks_of(found.scores), found.scores)[is_kept]
        residuals = scores - basis @ (basis.T @ scores)
        if residuals @ residuals <= 1e-26 * (scores @ scores):  # That is rounding.
            residuals[:] = 0
        spare = np.maximum(1 - np.einsum("ij,ij->i", basis, basis), 1e-6)
        return residuals @ residuals, len(basis) - basis.shape[1], residuals * residuals / spare

    def at_site(self, rows: Rows) -> Sequence[Array]:
        total, dof, falls = rows.cached((self.joined, "residuals"), lambda: self._squares(rows))
        changed = self.joined.of(rows).values != self.joined.as_given(rows).values
        return [np.array([total, dof, np.sum(falls >= self.far), changed.any()])]

    def decode(self, totals: Sequence[Array]) -> list[float]:
        return list(totals[0].tolist())


QUERIES: list[type[Query[Any]]] = [SharedScores, Residuals]


def made_safe(bound: Bound, scored: Scored, classes: int) -> Steps[tuple[Scored, bool]]:
    """Also says whether each row keeps its class. Margins and classes are only ever counted."""
    limits = bound.limits
    if limits.are_off or classes > 2:
        return scored, True
    if not (yield from scoring.gives_risks(bound, scored)) and classes:
        return scored, True
    patients = yield from ask(SharedScores(bound.patients, scored))
    rare = np.flatnonzero((patients > 0) & (patients < limits.min_cell))
    is_joined = limits.is_thin(int(patients[rare].sum()))
    is_joined &= np.count_nonzero(patients) <= _MOST_SCORES
    if is_joined and np.count_nonzero(patients) == len(rare) + 1:
        raise WithheldError(
            "The model sets one patient apart, or a few, and tells no others apart."
        )
    joined = Joined(scored.model, scored.features, tuple(rare.tolist()) if is_joined else ())
    total, dof, _, changed = yield from ask(Residuals(bound.patients, joined))
    far = Residuals(bound.patients, joined, MOST_LEVERAGE * total)
    if total > 0 and dof >= _LEAST_SPARE_ROWS and (yield from ask(far))[2]:
        raise WithheldError(
            "Beside its features, the model sets one patient apart, whom its figures would "
            "describe."
        )
    if is_joined:
        text = (
            f"The model's rare predictions are those of {limits.few}. So that no figure describes "
            "them, each counts as the nearest common one."
        )
        bound.note(RULE, text)
    return joined, not (classes and changed)
