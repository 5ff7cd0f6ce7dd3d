"""What `boost` gives."""

from __future__ import annotations

import math
from typing import Any, Self

import attrs

from fedcomp.analytics.methods.validate.results import Validated
from fedcomp.analytics.methods.validate.tree_model import Ensemble


@attrs.frozen(kw_only=True)
class Settings:
    """`trees` is the number that the model has kept, for each class if it has over two."""

    trees: int
    depth: int
    rate: float
    l2: float
    min_leaf: int
    bins: int
    holdout: float
    patience: int | None


@attrs.frozen(kw_only=True)
class Boosted:
    """The losses are after each tree: a mean log loss, or a root mean squared error."""

    label: str
    features: list[str]
    classes: list[Any] | None
    settings: Settings
    held_out_rows: int | None
    held_out: Validated | None
    training_loss: list[float] | None
    held_out_loss: list[float] | None
    importance: dict[str, float] | None = None
    model: Ensemble | None

    def derive(self) -> Self:
        if self.model is None:
            return self
        gains = [0.0] * len(self.features)
        for tree in self.model.trees:
            for node in tree.nodes():
                gains[node.feature] += node.gain
        whole = math.fsum(gains) or 1.0
        shares = {name: gain / whole for name, gain in zip(self.features, gains, strict=True)}
        return attrs.evolve(self, importance=shares)
