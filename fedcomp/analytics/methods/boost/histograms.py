"""What a site works out: its rows' gradients, as whole numbers, summed by each feature's cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np
from scipy import sparse

from fedcomp.analytics.methods.boost.bins import Feature
from fedcomp.analytics.methods.boost.holdout import Holdout
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.tables.view import check_cells

# The last axis of a histogram. Derivatives are counted in steps of 1 / SCALE.
GRADIENT, HESSIAN, PATIENTS = range(3)
SCALE = 2**20
_CELLS_AT_ONCE = 2**19


@attrs.frozen(eq=False)
class Split:
    """`goes_right` has a place for each of the feature's bins."""

    feature: int
    goes_right: Array


# From a tree's root, each split with the side that is taken.
Path: TypeAlias = tuple[tuple[Split, bool], ...]
Leaves: TypeAlias = dict[Path, float]


@attrs.frozen(eq=False, kw_only=True)
class Problem:
    """There is a margin for each of the `targets`, which begins at its `start`.

    A target is a class's condition, or else a number whose errors are counted in `unit`s.
    """

    holdout: Holdout
    features: Sequence[Feature]
    cuts: Sequence[Array]
    targets: Sequence[Node]
    start: Sequence[float]
    unit: float | None

    @property
    def shape(self) -> tuple[int, int]:
        """The features, and the most bins that one has. The last is for missing values."""
        return len(self.cuts), max(map(len, self.cuts)) + 2

    def derivatives(self, margins: Array, targets: Array) -> tuple[Array, Array | float, Array]:
        """Each row's gradients, its second derivatives as XGBoost has them, and its loss."""
        if self.unit is not None:
            errors = (margins - targets) / self.unit
            return errors, 1.0, errors[0] * errors[0]
        if len(margins) == 1:
            risks = 1 / (1 + np.exp(-margins))
            errors, spreads = risks - targets, risks * (1 - risks)
            missed = np.abs(errors[0])
        else:
            risks = np.exp(margins - margins.max(axis=0))
            risks /= risks.sum(axis=0)
            errors, spreads = risks - targets, 2 * risks * (1 - risks)
            missed = -errors.min(axis=0)
        return errors, spreads, -np.log(np.maximum(1 - missed, 1e-16))


class _Site:
    """One site's rows, those held out last, with their margins after the rounds so far."""

    def __init__(self, problem: Problem, rows: Rows) -> None:
        (features, width), is_held = problem.shape, problem.holdout.held(rows)
        check_cells(len(rows), features + 4 * len(problem.targets))
        order = np.argsort(is_held, kind="stable")
        self._problem, self._trained = problem, len(rows) - int(is_held.sum())
        self._bins = np.empty((features, len(rows)), np.min_scalar_type(width))
        for line, feature, cuts in zip(self._bins, problem.features, problem.cuts, strict=True):
            values = feature.values(rows)[order]
            line[:] = np.searchsorted(cuts.astype(np.float32), values, side="right")
            line[np.isnan(values)] = width - 1
        self._places = self._bins.T[: self._trained].astype(np.int32, order="C")
        self._places += np.arange(features, dtype=np.int32) * width
        self._targets = rows.matrix(problem.targets).T.take(order, axis=1)
        self._margins = np.repeat(np.array(problem.start)[:, None], len(rows), axis=1)
        self._weights = np.empty((len(problem.targets), self._trained, 3), np.int64)
        self._weights[..., PATIENTS] = problem.holdout.counted(rows)[~is_held]
        self._ones = np.ones(min(self._places.size, _CELLS_AT_ONCE + features), np.int64)
        self._rounds, self._everyone = 0, np.arange(len(rows))
        self._begin_round()

    def _begin_round(self) -> None:
        errors, spreads, losses = self._problem.derivatives(self._margins, self._targets)
        for place, values in (GRADIENT, errors), (HESSIAN, np.broadcast_to(spreads, errors.shape)):
            self._weights[..., place] = np.rint(values[:, : self._trained] * SCALE)
        self.losses = np.array([losses[: self._trained].sum(), losses[self._trained :].sum()])
        self._rows: dict[Path, Array] = {(): self._everyone}

    def catch_up(self, rounds: Sequence[Sequence[Leaves]]) -> None:
        for trees in rounds[self._rounds :]:
            for margins, leaves in zip(self._margins, trees, strict=True):
                for path, value in leaves.items():
                    np.add.at(margins, self._rows_at(path), value)
            self._rounds += 1
            self._begin_round()

    def _rows_at(self, path: Path) -> Array:
        if path not in self._rows:
            above, (split, _) = self._rows_at(path[:-1]), path[-1]
            goes_right = split.goes_right.take(self._bins[split.feature].take(above))
            for side, goes in (False, ~goes_right), (True, goes_right):
                self._rows[(*path[:-1], (split, side))] = above.compress(goes)
        return self._rows[path]

    def histogram(self, output: int, path: Path) -> Array:
        """A product with the sparse matrix of each row's bins, which sums all three at once."""
        rows, (features, width) = self._rows_at(path), self._problem.shape
        rows, step = rows[: np.searchsorted(rows, self._trained)], _CELLS_AT_ONCE // features + 1
        sums = np.zeros((features * width, 3), np.int64)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            places = self._places.take(some, axis=0).ravel()
            ends = np.arange(0, len(places) + 1, features, dtype=np.int32)
            bins = sparse.csc_array(
                (self._ones[: len(places)], places, ends), (len(sums), len(some))
            )
            sums += bins @ self._weights[output].take(some, axis=0)
        return sums.reshape(features, width, 3)


@attrs.frozen(eq=False)
class Progress:
    """The trees so far. They follow from totals, so the sites need not compare them at each sum."""

    problem: Problem = attrs.field(eq=False)
    rounds: Sequence[Sequence[Leaves]] = attrs.field(eq=False)

    def at(self, rows: Rows) -> _Site:
        site = rows.cached(self.problem, lambda: _Site(self.problem, rows))
        site.catch_up(self.rounds)
        return site


def by_cell(histogram: Array, cells: Array) -> Array:
    """Moves each bin's sums to the bin that stands for its cell."""
    features, width = cells.shape
    places = (cells + width * np.arange(features)[:, None])[..., None] * 3 + np.arange(3)
    sums = np.zeros(histogram.size, np.int64)
    np.add.at(sums, places.ravel(), histogram.ravel())
    return sums.reshape(histogram.shape)


@attrs.frozen(eq=False)
class Histogram(Query[Array]):
    reveals = (
        "in each branch of each tree, the number of patients and the sum of their errors, by range "
        "of each feature. Ranges are joined so that few are expected to be small, but some will "
        "hold one patient, and then tell that patient's outcome and rough values"
    )

    progress: Progress
    output: int
    path: Path
    cells: Array

    @property
    def _are_heads(self) -> Array:
        return np.asarray(self.cells == np.arange(self.cells.shape[1]))

    def at_site(self, rows: Rows) -> Sequence[Array]:
        histogram = self.progress.at(rows).histogram(self.output, self.path)
        return [by_cell(histogram, self.cells)[self._are_heads]]

    def decode(self, totals: Sequence[Array]) -> Array:
        histogram = np.zeros((*self.cells.shape, 3), np.int64)
        histogram[self._are_heads] = totals[0]
        return histogram


@attrs.frozen(eq=False)
class Losses(Query[list[float]]):
    reveals = "the model's loss after each tree, on those it is trained on and on those held out"

    progress: Progress

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [self.progress.at(rows).losses]

    def decode(self, totals: Sequence[Array]) -> list[float]:
        return list(totals[0].tolist())
