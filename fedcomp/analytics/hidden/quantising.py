"""Rounds a model to whole numbers that a circuit can use.

The sites get the function and the bounds, so those may depend only on the shape that is declared.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import pandas as pd

import fedcomp as fc
from fedcomp.analytics.estimators.fitted import Fitted
from fedcomp.analytics.hidden.grid import Grid, position, to_points
from fedcomp.analytics.hidden.models import Column, Layers, Model, Trees, matrix_of, predicted
from fedcomp.analytics.methods.survey import Spread
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array

# The largest scores whose sign takes four, five and six bootstraps.
_SCORE_REACHES = (54_000, 800_000, 12_000_000)
_LEAST_REACH = 31
# A comparison takes two bootstraps on the first grid, and four on the second.
_TREE_REACH, _FINE_REACH = 120, 25_000
_MOST_FINE_SPLITS = 3
_VOTE_REACH, _BOOSTED_REACH = 15, 31
_LATER_WEIGHT_REACH = 15
# A hidden unit's values, in its own steps. With no ceiling, later sums would be too wide.
_USUAL_UNIT, _UNIT_CEILING = 2, 31


@attrs.frozen
class WholeLayers:
    """Each hidden layer drops its `shifts` lowest bits, and then applies ReLU with a ceiling."""

    shifts: tuple[int, ...]

    def __call__(self, x: Any, parameters: Sequence[Any]) -> Any:
        for layer, shift in enumerate(self.shifts):
            sums = x @ parameters[2 * layer] + parameters[2 * layer + 1]
            x = np.clip(sums >> shift, 0, _UNIT_CEILING)
        return x @ parameters[-2] + parameters[-1]


@attrs.frozen
class FullTrees:
    """Every tree is full, and its nodes are numbered level by level."""

    depth: int

    def __call__(self, x: Any, parameters: Sequence[Any]) -> Any:
        features, thresholds, values = parameters
        goes_right = np.take(x, features, axis=1) > thresholds
        for level in reversed(range(self.depth)):
            choice = goes_right[:, :, 2**level - 1 : 2 ** (level + 1) - 1, None]
            values = np.where(choice, values[..., 1::2, :], values[..., ::2, :])
        return np.sum(values[:, :, 0], axis=1)


@attrs.frozen(eq=False, repr=False)
class QuantisedModel:
    """The model that a hidden validation really scores. It never leaves the server."""

    fitted: Fitted
    columns: tuple[Column, ...]
    grid: Grid
    function: WholeLayers | FullTrees
    parameters: tuple[Array, ...]
    bounds: tuple[tuple[int, int], ...]
    shape: str  # What the sites learn of it, in words.
    unit: float  # What one step of a whole score is worth.
    score_reach: int
    # A lone tree keeps only each leaf's class.
    is_vote: bool = False

    def whole_scores(self, rows: Array) -> Array:
        points = to_points(matrix_of(self.columns, rows), self.grid.public, self.grid.reach)
        return np.asarray(self.function(points, self.parameters))

    def predict(self, x: Array | pd.DataFrame) -> Array:
        """Takes rows as the original model does, and returns their classes."""
        if len(rows := self.fitted.rows_of(x)) != len(x):
            raise fc.InvalidValueError("A row lacks a feature that the model needs.")
        return np.asarray(np.array(self.fitted.classes)[predicted(self.whole_scores(rows))])


def quantise(
    fitted: Fitted, model: Model, spreads: Mapping[int, Spread], rows: int, keep_scores: bool
) -> QuantisedModel:
    if isinstance(trees := model.function, Trees):
        reach = _FINE_REACH if trees.columns.size <= _MOST_FINE_SPLITS else _TREE_REACH
        grid = Grid.by_quantiles(model.columns, spreads, rows, reach)
        is_vote = len(trees.columns) == 1 and not keep_scores
        return _trees(fitted, model.columns, trees, grid, is_vote=is_vote)
    model = model.centred({place: spread.centre for place, spread in spreads.items()})
    assert isinstance(model.function, Layers)
    return _layers(fitted, model.columns, model.function, spreads)


def _whole(values: Array) -> Array:
    return np.asarray(np.rint(values), np.int64)


def _layers(
    fitted: Fitted, columns: tuple[Column, ...], function: Layers, spreads: Mapping[int, Spread]
) -> QuantisedModel:
    count = len(columns)
    # A quarter of a score's range is for the bias.
    reaches = [math.isqrt(3 * score // (4 * count)) for score in _SCORE_REACHES]
    reach = next((each for each in reaches if each >= _LEAST_REACH), _LEAST_REACH)
    grid = Grid.even(columns, spreads, reach)
    # What one step of each input is worth, and what its zero stands for.
    steps: Array = grid.widths[:, 0] / (2 * reach)
    zero: Array = grid.starts[:, 0] + grid.widths[:, 0] / 2
    input_reach, usual, weight_reach = reach, reach / 3, reach
    parameters, bounds, shifts = [], [], []
    layers = list(zip(function.weights, function.biases, strict=True))
    for number, (weights, biases) in enumerate(layers, 1):
        weights, biases = weights * steps[:, None], biases + zero @ weights
        sum_reach = len(weights) * input_reach * weight_reach
        bias_reach = sum_reach // 3
        # ReLU lets each hidden unit have its own scale, but the classes' scores must share one.
        units = np.maximum(np.abs(weights).max(axis=0) / weight_reach, np.abs(biases) / bias_reach)
        units = np.maximum(units.max() if number == len(layers) else units, np.finfo(float).tiny)
        weights, biases = _whole(weights / units), _whole(biases / units)
        if number < len(layers):
            usual_sum = usual * weight_reach / 2.5 * math.sqrt(len(weights))
            shift = max(1, round(math.log2(usual_sum / _USUAL_UNIT)))
            shifts.append(shift)
            biases += 1 << (shift - 1)  # A shift rounds down, and this makes it the nearest.
            bias_reach += 1 << (shift - 1)
            steps, zero = units * 2**shift, np.zeros(len(biases))
            input_reach, usual = _UNIT_CEILING, _USUAL_UNIT
        parameters += [weights, biases]
        bounds += [(-weight_reach, weight_reach), (-bias_reach, bias_reach)]
        weight_reach = _LATER_WEIGHT_REACH
    shape = "a linear model"
    if shifts:
        widths = " and ".join(str(len(biases)) for _, biases in layers[:-1])
        shape = f"a ReLU network with hidden layers of {widths} units"
    return QuantisedModel(
        fitted,
        columns,
        grid,
        WholeLayers(tuple(shifts)),
        tuple(parameters),
        tuple(bounds),
        shape,
        float(units),
        sum_reach + bias_reach,
    )


def _trees(
    fitted: Fitted, columns: tuple[Column, ...], trees: Trees, grid: Grid, *, is_vote: bool
) -> QuantisedModel:
    count, tested, leaves = len(trees.columns), trees.columns.ravel(), trees.leaves
    pieces = [part[tested] for part in grid.public]
    cuts = position(trees.thresholds.reshape(1, -1), pieces, grid.reach) + trees.ties / 2
    # The two ends are for missing values, which must go their own way.
    cut_bounds = (-grid.reach, grid.reach - 1)
    cuts = np.clip(np.floor(cuts), *cut_bounds).reshape(count, -1)
    if is_vote:
        winners = predicted(leaves[0])[None, :, None]
        values = winners == (np.arange(leaves.shape[-1]) if leaves.shape[-1] > 1 else 1)
        value_bounds, unit = (0, 1), 1.0
    else:
        # Moving a constant from one tree to another changes no score, and frees some range.
        middles = (leaves.max(axis=1, keepdims=True) + leaves.min(axis=1, keepdims=True)) / 2
        leaves = leaves - middles + middles.mean(axis=0) if trees.is_boosted else leaves
        reach = _BOOSTED_REACH if trees.is_boosted else _VOTE_REACH
        value_bounds, unit = (-reach, reach), float(np.abs(leaves).max() or 1) / reach
        values = leaves / unit
    kind = "boosted tree" if trees.is_boosted else "decision tree"
    return QuantisedModel(
        fitted,
        columns,
        grid,
        FullTrees(trees.depth),
        (_whole(trees.columns), _whole(cuts), _whole(values.astype(np.float64))),
        ((0, len(columns) - 1), cut_bounds, value_bounds),
        f"{counted(count, kind)} of depth up to {trees.depth}",
        unit,
        value_bounds[1] * count,
        is_vote,
    )
