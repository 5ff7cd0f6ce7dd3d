"""Boosted trees as `boost` publishes them, and their predictions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.encoding import optional
from fedcomp.analytics.methods.validate.onnx_model import Description, Predictions
from fedcomp.core.values import Array

NAME = "boosted trees"


@attrs.frozen(kw_only=True)
class Tree:
    """A leaf has a `value`. `size` is the rounded number of patients that it was grown on.

    Any other node has two `branches`. A row takes the second if its `feature` is `cut` or more, or
    is among the `levels`, or is missing and `missing_goes_right`.
    """

    size: int
    value: float = optional(0.0)
    feature: int = optional(0)
    cut: float = optional(0.0)
    levels: list[int] | None = optional()
    missing_goes_right: bool = optional(False)
    gain: float = optional(0.0)
    branches: list[Tree] | None = optional()

    def nodes(self) -> Iterator[Tree]:
        yield self
        for branch in self.branches or ():
            yield from branch.nodes()

    def add_to(self, margins: Array, columns: Sequence[Array], rows: Array) -> None:
        if not self.branches:
            margins[rows] += self.value
            return
        values = columns[self.feature][rows]
        if self.levels is None:
            goes_right = values >= np.float32(self.cut)
        else:
            goes_right = np.isin(values, self.levels)
        if self.missing_goes_right:
            goes_right |= np.isnan(values)
        for branch, goes in zip(self.branches, (~goes_right, goes_right), strict=True):
            branch.add_to(margins, columns, rows.compress(goes))


@attrs.frozen(kw_only=True)
class Ensemble:
    """With over two `classes`, the trees take them in turn. A regressor has none.

    `base` is the prediction before any tree: a number, or the second class's risk.
    """

    features: list[str]
    categories: dict[str, list[str]]
    classes: list[Any] | None
    base: float
    trees: list[Tree]

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes and len(self.classes) > 2 else 1


def single(values: Array) -> Array:
    """XGBoost compares a value with a cut in single precision, so that is where it is decided."""
    return np.clip(values, -1e38, 1e38).astype(np.float32)


@attrs.frozen
class TreeModel:
    """What `validate` runs, as it does an OnnxModel. An unknown category counts as missing."""

    digest: str
    ensemble: Ensemble = attrs.field(eq=False)

    @property
    def are_text(self) -> list[bool]:
        return [name in self.ensemble.categories for name in self.ensemble.features]

    @property
    def about(self) -> Description:
        features, categories = self.ensemble.features, self.ensemble.categories
        return Description(
            name=NAME,
            features=features,
            classes=self.ensemble.classes,
            categories={str(features.index(name)): known for name, known in categories.items()},
            may_lack=[*range(len(features))],
        )

    def predict(self, columns: Sequence[Array]) -> Predictions:
        model, count, numbers = self.ensemble, len(columns[0]), []
        for name, values in zip(model.features, columns, strict=True):
            if name in model.categories:
                codes = {level: code for code, level in enumerate(model.categories[name])}
                values = np.array([codes.get(text, math.nan) for text in values])
            numbers.append(single(values))
        start = math.log(model.base / (1 - model.base)) if model.classes else model.base
        margins, rows = np.full((model.outputs, count), start), np.arange(count)
        for place, tree in enumerate(model.trees):
            tree.add_to(margins[place % model.outputs], numbers, rows)
        scores = margins[-1]
        if model.classes is None:
            return Predictions(scores, scores, np.zeros(count, np.bool_))
        found = margins.argmax(axis=0) if model.outputs > 1 else scores > 0
        return Predictions(found.astype(np.float64), scores, np.full(count, model.outputs == 1))
