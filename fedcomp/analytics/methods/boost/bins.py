"""The bins of a feature, and the cells that they are joined into before any gradient is summed."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from decimal import Decimal

import attrs
import numpy as np

from fedcomp.analytics.methods.boost.holdout import Holdout
from fedcomp.analytics.methods.validate.tree_model import single
from fedcomp.analytics.methods.validate.xgboost_file import as_codes
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.sorting import present_in_order
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# All that single precision has.
_DIGITS = 7
_POWERS = [sign * Decimal(10) ** k for k in sorted(range(-30, 38), key=abs) for sign in (1, -1)]
_LARGEST_CODE = 255


@attrs.frozen
class Feature:
    """A category has `levels`, as the model lists them, and the `places` there of the column's."""

    node: Node
    levels: tuple[str, ...] = ()
    places: tuple[int, ...] = ()

    @classmethod
    def of(cls, variable: Variable) -> Feature:
        """XGBoost takes a plain column of numbers for the places, so small codes are their own."""
        levels = named = variable.levels or ()
        if (codes := as_codes(levels)) and min(codes) >= 0 and max(codes) <= _LARGEST_CODE:
            levels = tuple(map(str, range(max(codes) + 1)))
        return cls(variable.node, levels, tuple(map(levels.index, named)))

    def values(self, rows: Rows) -> Array:
        """A level that is too rare for any site to name counts as missing."""
        values = rows.values(self.node)
        if self.levels:
            values = np.array([*self.places, math.nan])[np.nan_to_num(values, nan=-1).astype(int)]
        return single(values)


@attrs.frozen(eq=False)
class SitesWith(Query[int]):
    reveals = "how many sites have each feature"
    feature: Feature

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [np.array([not np.isnan(self.feature.values(rows)).all()], np.int64)]

    def decode(self, totals: Sequence[Array]) -> int:
        return int(totals[0][0])


@attrs.frozen(eq=False)
class PatientsUnder(Query[list[int]]):
    reveals = "numbers of values of one column under round cut points"

    holdout: Holdout
    feature: Feature
    points: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        def sort() -> Array:
            return present_in_order(self.feature.values(rows)[self.holdout.counted(rows)])

        return [np.searchsorted(rows.cached(self.feature, sort), self.points.astype(np.float32))]

    def decode(self, totals: Sequence[Array]) -> list[int]:
        return list(totals[0].tolist())


def find_bins(
    among: Patients, holdout: Holdout, feature: Feature, limits: Limits, most: int
) -> Steps[tuple[list[float], list[int]]]:
    """Gives the cuts, and the patients in each bin. A bin starts at its cut.

    It closes in one decimal digit at a time, so the points come from the roundest on.
    """

    def count(points: Sequence[Decimal | int]) -> Steps[list[int]]:
        return ask(PatientsUnder(among, holdout, feature, np.array(points, np.float64)))

    if feature.levels:
        counts = yield from count(range(len(feature.levels) + 1))
        return [*map(float, range(1, len(feature.levels)))], np.diff(counts).tolist()
    points = [Decimal(0), *_POWERS]
    *counts, present = yield from count([*points, Decimal("inf")])
    under, crowd = dict(zip(points, counts, strict=True)), max(limits.bin_size, present // most)
    for _ in range(limits.digits_of(feature.node) or _DIGITS):
        points = []
        for low, high in itertools.pairwise(sorted(under)):
            if low * high > 0 and under[high] - under[low] > crowd:
                step = Decimal(10) ** ((high - low) * Decimal("0.9")).adjusted()
                points += (low + step * index for index in range(1, int((high - low) / step)))
        if not points:
            break
        points.sort(key=lambda point: point.normalize().as_tuple().digits[-1] != 5)
        under |= zip(points, (yield from count(points)), strict=True)
    return _roundest(under, present, limits.bin_size, most)


def _roundest(
    under: dict[Decimal, int], present: int, least: int, most: int
) -> tuple[list[float], list[int]]:
    """A cut tells only that enough patients lie on both sides of a round number.

    Bins of an even size come first. What room is left goes to smaller ones, as for a rare value.
    """
    cuts, through = list[float](), [0, present]
    for halvings in range((present // (most * least)).bit_length() + 1):
        size = max(present // most >> halvings, least)
        for point, count in under.items():
            place = bisect.bisect_left(through, count, 1)
            if len(cuts) + 1 < most and through[place - 1] + size <= count <= through[place] - size:
                through.insert(place, count)
                cuts.insert(place - 1, float(point))
    return cuts, np.diff(through).tolist()


def joined(cells: Array, patients: Array, are_categories: Array, least: int) -> Array:
    """Joins cells, until each has `least` patients or more.

    Both arrays have a line for each feature, and a place for each bin, the last for missing values.
    `cells` has the bin that stands for each bin's cell, which for a number is its first.
    """
    cells, missing = cells.copy(), cells.shape[1] - 1
    are_heads = cells == np.arange(missing + 1)
    for feature in np.flatnonzero((are_heads & (patients < least)).any(axis=1)).tolist():
        heads, sizes = np.flatnonzero(are_heads[feature]).tolist(), patients[feature].tolist()
        is_apart = heads[-1] == missing and not are_categories[feature]
        if are_categories[feature]:
            heads.sort(key=sizes.__getitem__)
        elif is_apart and sum(sizes[:-1]) >= least:
            heads.pop()
        head_of, first, size = [*range(missing + 1)], heads[0], 0
        left = sum(sizes[head] for head in heads)
        for head in heads:
            if size >= least and left >= least:
                first, size = head, 0
            head_of[head] = first
            size, left = size + sizes[head], left - sizes[head]
        if is_apart and sizes[missing] < least:
            # Too few to learn from, they are taken for the median.
            through = np.cumsum(patients[feature, :-1])
            head_of[missing] = head_of[np.searchsorted(through, through[-1] / 2)]
        cells[feature] = np.array(head_of)[cells[feature]]
    return cells
