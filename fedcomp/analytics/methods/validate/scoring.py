"""A model on a site's rows, and the sums that any kind of model needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.regress.scores import risks_of
from fedcomp.analytics.methods.validate.onnx_model import MISSING_TEXT, OnnxModel, Predictions
from fedcomp.analytics.methods.validate.tree_model import TreeModel
from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.analytics.rules.limits import MOST_LEVERAGE
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Call, Node, Text


@attrs.frozen
class Feature:
    """For a category, `texts` has what the model is given for each level."""

    node: Node
    texts: tuple[str, ...] = ()

    def values(self, rows: Rows) -> Array:
        values = rows.values(self.node)
        return as_texts(values, [*self.texts, MISSING_TEXT]) if self.texts else values


def as_texts(places: Array, texts: Sequence[Any]) -> Array:
    """The last is for a missing value."""
    return np.array(texts, object)[np.nan_to_num(places, nan=-1).astype(np.intp)]


@attrs.frozen
class Scored:
    model: OnnxModel | TreeModel
    features: tuple[Feature, ...]

    def of(self, rows: Rows) -> Predictions:
        return rows.cached(
            self, lambda: self.model.predict([f.values(rows) for f in self.features])
        )

    @property
    def node(self) -> Node:
        """Stands for what the model gives, so that the gate can relate the counts that read it."""
        return Call("model", (Text(self.model.digest), *(each.node for each in self.features)))


@attrs.frozen(eq=False)
class Unscored(Query[list[int]]):
    """The rows with no prediction, and those whose scores are no probabilities."""

    reveals = "whether the model gives every row a prediction, and a risk"

    scored: Scored

    def at_site(self, rows: Rows) -> Sequence[Array]:
        found = self.scored.of(rows)
        return [np.array([not np.isfinite(found.values).all(), not found.are_risks.all()])]

    def decode(self, totals: Sequence[Array]) -> list[int]:
        return list(totals[0].tolist())


@attrs.frozen
class Scaled:
    """A model's scores less `centre`, in `unit`s. With `as_risks`, log odds become risks first."""

    scored: Scored
    centre: float = 0.0
    unit: float = 1.0
    as_risks: bool = False

    def of(self, rows: Rows) -> Array:
        scores = self.scored.of(rows).scores
        return ((risks_of(scores) if self.as_risks else scores) - self.centre) / self.unit


@attrs.frozen(eq=False)
class ScoreSums(Query[list[float]]):
    """Also counts the rows whose square is `far` or more."""

    reveals = "the mean and SD of the model's predictions, and whether one stands apart"

    scaled: Scaled
    far: float = math.inf

    def at_site(self, rows: Rows) -> Sequence[Array]:
        values = self.scaled.of(rows)
        return [np.array([values.sum(), values @ values, np.sum(values * values >= self.far)])]

    def decode(self, totals: Sequence[Array]) -> list[float]:
        return list(totals[0].tolist())


QUERIES: list[type[Query[Any]]] = [Unscored, ScoreSums]


def gives_risks(bound: Bound, scored: Scored) -> Steps[bool]:
    unscored, others = yield from ask(Unscored(bound.patients, scored))
    if unscored:
        raise InvalidValueError("The model gives some rows no prediction, or one that overflows.")
    return not others


def spread_of(bound: Bound, scaled: Scaled) -> Steps[tuple[float, float]]:
    """The mean and SD. Withholds the analysis if the sums would be those of one patient."""
    total, _, _ = yield from ask(ScoreSums(bound.patients, scaled))
    if math.isnan(total):
        raise InvalidValueError("The model's predictions are too large to add up.")
    mean = total / bound.size
    centred = attrs.evolve(scaled, centre=scaled.centre + mean * scaled.unit)
    _, squares, _ = yield from ask(ScoreSums(bound.patients, centred))
    if not bound.limits.are_off and squares > 0:
        far = (MOST_LEVERAGE - 1 / bound.size) * squares
        if (yield from ask(ScoreSums(bound.patients, centred, far)))[2]:
            raise WithheldError(
                "The model sets one patient apart, whom its figures would describe."
            )
    return mean, math.sqrt(squares / bound.size)
