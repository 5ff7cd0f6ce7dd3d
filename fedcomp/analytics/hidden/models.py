"""Models as NumPy functions of plain columns, each with its parameters apart.

A score has one column for two classes, and the second class wins where it is above zero. With more
classes it has a column for each, and the first of the highest wins.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.values import Array

# What a tree is given for a missing number, to send it one way or the other.
FAR = 1e30


@attrs.frozen
class Number:
    """The feature at `place`, or `gap` where it is missing."""

    place: int
    gap: float = 0.0

    def of(self, rows: Array) -> Array:
        return np.nan_to_num(rows[:, self.place], nan=self.gap)


@attrs.frozen
class Flag:
    """1 where the feature at `place` has the `value`, and with `or_gap`, where it is missing."""

    place: int
    value: float | None
    or_gap: bool = False

    def of(self, rows: Array) -> Array:
        own = rows[:, self.place]
        return np.asarray((own == self.value) | (np.isnan(own) & self.or_gap), np.float64)


Column = Number | Flag


def matrix_of(columns: Sequence[Column], rows: Array) -> Array:
    return np.column_stack([column.of(rows) for column in columns])


@attrs.frozen(eq=False)
class Layers:
    """A linear model has one layer, and a network has ReLU between its layers."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __call__(self, x: Array) -> Array:
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0) if layer else x) @ weights + biases
        return x


@attrs.frozen(eq=False)
class Trees:
    """Full trees, whose splits are numbered level by level. The score adds up their `leaves`.

    A row goes right where its column is over the threshold. `ties` is 1 where the thresholds are
    values that rows have, and those rows go left. It is -1 if they go right, and otherwise 0.
    """

    columns: Array
    thresholds: Array
    leaves: Array
    is_boosted: bool
    ties: int

    @property
    def depth(self) -> int:
        return int(self.columns.shape[1]).bit_length()

    def __call__(self, x: Array) -> Array:
        total = np.zeros((len(x), self.leaves.shape[-1]))
        for columns, thresholds, leaves in zip(
            self.columns, self.thresholds, self.leaves, strict=True
        ):
            node = np.zeros(len(x), np.intp)
            for _ in range(self.depth):
                node = 2 * node + 1 + (x[np.arange(len(x)), columns[node]] > thresholds[node])
            total += leaves[node - len(columns)]
        return np.round(total, 12)  # A tie of votes must be exact.


def as_scores(by_class: Any) -> Any:
    return by_class[..., 1:] - by_class[..., :1] if by_class.shape[-1] == 2 else by_class


def predicted(scores: Any) -> Any:
    """The position of each row's class."""
    return (
        (scores[:, 0] > 0).astype(np.int64) if scores.shape[1] == 1 else np.argmax(scores, axis=1)
    )


@attrs.frozen(eq=False)
class Model:
    """The `columns` are public: they show only which features are categories or may be missing.

    `function` has the pipeline's steps folded into it.
    """

    columns: tuple[Column, ...]
    function: Layers | Trees

    def scores(self, rows: Array) -> Array:
        return self.function(matrix_of(self.columns, rows))

    def centred(self, centres: Mapping[int, float]) -> Model:
        """The same `Layers`, given a missing feature's centre, which any grid covers."""
        assert isinstance(self.function, Layers)
        columns, (first, *rest) = list(self.columns), self.function.weights
        first = first.copy()
        for index, column in enumerate(self.columns):
            if isinstance(column, Number) and (gap := Flag(column.place, None, True)) in columns:
                columns[index] = Number(column.place, centres[column.place])
                first[columns.index(gap)] -= centres[column.place] * first[index]
        return Model(tuple(columns), Layers((first, *rest), self.function.biases))
