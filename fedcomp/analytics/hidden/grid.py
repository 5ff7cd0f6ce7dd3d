"""The public grid to which sites round their features. No parameter has a part in it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, Self

import attrs
import numpy as np

from fedcomp.analytics.hidden.models import Column, Number
from fedcomp.analytics.methods.survey import Spread
from fedcomp.analytics.methods.validate.survey import shares_for
from fedcomp.core.values import Array

# For a feature that too few patients have.
UNKNOWN = Spread(0.0, 1.0)


def spread_in(values: Array) -> Spread:
    """Of the analyst's own rows, as the sites would report it."""
    if not len(values := values[~np.isnan(values)]):
        return UNKNOWN
    shares, is_flag = shares_for(len(values), 1), bool(np.isin(values, (0, 1)).all())
    quantiles = np.quantile(values, shares).tolist()
    return Spread(values.mean(), values.std() or 1.0, is_flag, shares, quantiles)


def _usual_range(spread: Spread) -> tuple[float, float]:
    """It goes past the outer quantiles, since the least and greatest values are not published."""
    if spread.is_flag:
        return 0.0, 1.0
    quantiles = spread.quantiles or [spread.centre]
    first, middle, last = quantiles[0], quantiles[len(quantiles) // 2], quantiles[-1]
    low = min(first - (middle - first) / 4, spread.centre - 3 * spread.scale)
    high = max(last + (last - middle) / 4, spread.centre + 3 * spread.scale)
    # The long tail of a skewed feature says nothing of its other end.
    return max(low, first - 2 * (middle - first)) if middle > first else low, high


def _following(spread: Spread, rows: int) -> list[float]:
    """The quantiles, and then ever longer steps out to where no value can be."""
    if spread.is_flag:
        return [-1.0, 0.0, 1.0, 2.0]
    # By Samuelson's inequality, no value lies over the root of n SDs from the mean.
    reach = 2 * spread.scale * (math.sqrt(rows) + 10)
    ends = spread.centre - reach, spread.centre + reach
    return sorted({*ends, *_usual_range(spread), *spread.quantiles})


@attrs.frozen(eq=False)
class Grid:
    """Each column's points, from `-reach` to `reach`, lie evenly within each of some pieces.

    The arrays have a row for each column. A piece starts at `starts`, and has so many `points`.
    """

    starts: Array
    widths: Array
    points: Array
    reach: int

    @classmethod
    def through(cls, knots: Sequence[Sequence[float]], reach: int) -> Self:
        shape = len(knots), max(map(len, knots)) - 1
        starts, widths, points = np.zeros(shape), np.ones(shape), np.zeros(shape)
        for column, own in enumerate(knots):
            count = len(own) - 1
            starts[column, :count], widths[column, :count] = own[:-1], np.diff(own)
            points[column, :count] = 2 * reach / count
        return cls(starts, widths, points, reach)

    @classmethod
    def even(cls, columns: Sequence[Column], spreads: Mapping[int, Spread], reach: int) -> Self:
        """A weighted sum needs equal steps. Values past the ends are clipped."""
        ranges = (
            _usual_range(spreads[each.place]) if isinstance(each, Number) else (0.0, 1.0)
            for each in columns
        )
        return cls.through([*ranges], reach)

    @classmethod
    def by_quantiles(
        cls, columns: Sequence[Column], spreads: Mapping[int, Spread], rows: int, reach: int
    ) -> Self:
        """A tree needs only the order of the values, so its points lie where they do."""
        knots = (
            _following(spreads[each.place], rows) if isinstance(each, Number) else [0.0, 1.0]
            for each in columns
        )
        return cls.through([*knots], reach)

    @property
    def public(self) -> tuple[Array, Array, Array]:
        return self.starts, self.widths, self.points


def position(x: Any, public: Any, reach: int) -> Any:
    starts, widths, points = public
    return np.sum(np.clip((x[:, :, None] - starts) / widths, 0, 1) * points, axis=2) - reach


def to_points(x: Any, public: Any, reach: int) -> Any:
    return np.clip(np.rint(position(x, public, reach)), -reach, reach).astype(np.int64)


def drawn_from(
    spreads: Mapping[int, Spread], correlations: Mapping[int, Sequence[float]], rows: Array
) -> Array:
    """Gives made-up `rows` the pooled quantiles and correlations, and keeps their gaps."""
    normal = np.random.default_rng(0).normal(size=rows.shape)
    if places := [*correlations]:
        variances, axes = np.linalg.eigh(np.array([*correlations.values()]))
        normal[:, places] = normal[:, places] @ (axes * np.sqrt(np.maximum(variances, 0))).T
    drawn = rows.copy()
    for place, spread in spreads.items():
        if spread.is_flag:
            drawn[:, place] = normal[:, place] > NormalDist().inv_cdf(
                0.5 if not 0 < spread.centre < 1 else 1 - spread.centre
            )
        else:
            low, high = _usual_range(spread)
            scores = [-3.5, *map(NormalDist().inv_cdf, spread.shares), 3.5]
            drawn[:, place] = np.interp(normal[:, place], scores, [low, *spread.quantiles, high])
    return np.where(np.isnan(rows), np.nan, drawn)
