"""Grows a tree from summed histograms, as XGBoost does (Chen and Guestrin, 2016).

The totals are whole numbers, and only + - * / follow, so every site chooses the same splits.
"""

from __future__ import annotations

import functools

import attrs
import numpy as np

from fedcomp.analytics.methods.boost.bins import joined
from fedcomp.analytics.methods.boost.histograms import (
    GRADIENT,
    HESSIAN,
    PATIENTS,
    SCALE,
    Histogram,
    Leaves,
    Path,
    Problem,
    Progress,
    Split,
    by_cell,
)
from fedcomp.analytics.methods.validate.tree_model import Tree
from fedcomp.analytics.queries.rows import Patients
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Steps, ask, together
from fedcomp.core.values import Array

# XGBoost's defaults.
_LEAST_GAIN, _LEAST_HESSIAN = 1e-6, 1
# With all their digits, these could be solved for a leaf's exact counts.
_VALUE_DIGITS, _GAIN_DIGITS = 3, 2
# No value is this large, so only missing ones pass it.
_BEYOND = 3e38


@attrs.frozen(eq=False, kw_only=True, slots=False)
class Grower:
    """`cells` are the root's. Published sizes are multiples of the patients in the `least_cell`."""

    among: Patients
    problem: Problem
    cells: Array
    have_gaps: Array
    depth: int
    rate: float
    l2: float
    least_leaf: int
    least_cell: int

    @functools.cached_property
    def _are_categories(self) -> Array:
        return np.array([bool(feature.levels) for feature in self.problem.features])

    def grow(self, progress: Progress, output: int, root: Array) -> Steps[tuple[Tree, Leaves]]:
        """Takes the root's histogram, and one more sum for each further level."""
        leaves: Leaves = {}
        # A multiclass model's file has one base, so its first trees hold each class's start.
        is_first = len(self.problem.start) > 1 and not progress.rounds
        start = self.problem.start[output] if is_first else 0.0

        def leaf(path: Path, sums: Array) -> Tree:
            gradient, hessian, patients = sums.tolist()
            step = -gradient / SCALE / max(hessian / SCALE + self.l2, _LEAST_HESSIAN)
            leaves[path] = significant(self.rate * step * (self.problem.unit or 1), _VALUE_DIGITS)
            size = max(round(patients / self.least_cell), 1) * self.least_cell
            return Tree(size=size, value=start + leaves[path])

        def node(path: Path, histogram: Array, cells: Array) -> Steps[Tree]:
            whole = histogram[0].sum(axis=0)
            if (best := self._best(histogram, cells, whole)) is None:
                return leaf(path, whole)
            split, gain = best
            # A cell's sums are at one of its bins.
            right = histogram[split.feature, split.goes_right].sum(axis=0)
            sides, paths = (
                (whole - right, right),
                [(*path, (split, side)) for side in (False, True)],
            )
            smaller, larger = sorted([0, 1], key=lambda side: sides[side][PATIENTS])
            if not self.have_gaps[split.feature]:
                split.goes_right[-1] = larger
            if len(path) + 1 == self.depth or sides[larger][PATIENTS] < 2 * self.least_leaf:
                return self._fork(split, gain, [*map(leaf, paths, sides)])
            # Either side follows from the other, so both must have cells that suit the smaller.
            expected = histogram[..., PATIENTS] * sides[smaller][PATIENTS] // whole[PATIENTS]
            expected[split.feature] = histogram[split.feature, :, PATIENTS]
            cells = joined(cells, expected, self._are_categories, self.least_cell)
            asked = yield from ask(Histogram(self.among, progress, output, paths[smaller], cells))
            found = {smaller: asked, larger: by_cell(histogram, cells) - asked}
            branches = yield from together(node(paths[side], found[side], cells) for side in (0, 1))
            return self._fork(split, gain, branches)

        return (yield from node((), root, self.cells)), leaves

    def _worth(self, sums: Array) -> Array:
        gradient = sums[..., GRADIENT] / SCALE
        hessian = np.maximum(sums[..., HESSIAN] / SCALE + self.l2, _LEAST_HESSIAN)
        return np.asarray(gradient * gradient / hessian)

    def _best(self, histogram: Array, cells: Array, whole: Array) -> tuple[Split, float] | None:
        """Tries each cut of each feature's cells, with missing numbers last and then first.

        Categories are put in the order of their leaf values (Fisher, 1958).
        """
        features, width = cells.shape
        order = np.tile(np.arange(width), (features, 1))
        ordered = histogram.copy()
        if (are_categories := self._are_categories).any():
            sums = histogram[are_categories]
            values = sums[..., GRADIENT] / (sums[..., HESSIAN] + (self.l2 * SCALE + 1))
            order[are_categories] = np.argsort(values, axis=1, kind="stable")
            ordered[are_categories] = np.take_along_axis(sums, order[are_categories, :, None], 1)
        has_gaps = np.flatnonzero(~are_categories & (histogram[:, -1, PATIENTS] > 0))
        order = np.concatenate([order, np.roll(order[has_gaps], 1, axis=1)])
        left = np.concatenate([ordered, np.roll(ordered[has_gaps], 1, axis=1)]).cumsum(axis=1)
        right = whole - left
        least = np.minimum(left, right)
        is_allowed = least[..., PATIENTS] >= self.least_leaf
        is_allowed &= least[..., HESSIAN] >= _LEAST_HESSIAN * SCALE
        gains = np.where(is_allowed, self._worth(left) + self._worth(right) - self._worth(whole), 0)
        line, last = divmod(int(gains.argmax()), width)
        if gains[line, last] <= _LEAST_GAIN:
            return None
        feature = line if line < features else int(has_gaps[line - features])
        goes_right = np.isin(cells[feature], order[line, last + 1 :], kind="table")
        if are_categories[feature] and not goes_right[: len(self.problem.cuts[feature]) + 1].any():
            goes_right = ~goes_right  # XGBoost refuses a split that lists no category.
        return Split(feature, goes_right), float(gains[line, last])

    def _fork(self, split: Split, gain: float, branches: list[Tree]) -> Tree:
        cuts, goes_right = self.problem.cuts[split.feature].tolist(), split.goes_right
        right, test = np.flatnonzero(goes_right[: len(cuts) + 1]).tolist(), {}
        if self._are_categories[split.feature]:
            test["levels"] = right
        else:
            test["cut"] = [-_BEYOND, *cuts][right[0]] if right else _BEYOND
        return Tree(
            size=sum(branch.size for branch in branches),
            feature=split.feature,
            missing_goes_right=bool(goes_right[-1]),
            gain=significant(gain, _GAIN_DIGITS),
            branches=branches,
            **test,
        )
