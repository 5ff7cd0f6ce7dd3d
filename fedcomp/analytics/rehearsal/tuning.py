"""Moves the columns' ranges, until what is derived from several of them suits its uses.

With `bmi >= 25`, heights and weights end up where some patients are above 25, and some below.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fedcomp.analytics.rehearsal.columns import Column
from fedcomp.analytics.rehearsal.survey import Survey
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import columns_in

_SAMPLE, _ROUNDS, _LEAST_GAIN = 200, 40, 1e-3
# It bounds the time that any study takes.
_MOST_TRIALS = 30_000
_NO_VALUES = 50.0


class Tuner:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._trials = survey, 0
        self._goals = [(node, True) for node in survey.margins]
        self._goals += [(node, False) for node in survey.preferred]
        self._sample = functools.lru_cache(4096)(self._draw)
        self._movable = functools.cache(self._find_movable)

    def tune(self) -> None:
        for _ in range(_ROUNDS):
            if not sum(self._improve(*goal) for goal in self._goals):
                return

    def _draw(self, key: str, *_range: float) -> Array:
        """The same seed each time, so that only a change of range changes a loss."""
        random = np.random.default_rng([*key.encode()])
        return self._survey.columns[key].draw(random, _SAMPLE)

    def _values(self, key: str) -> Array:
        link, column = self._survey.linked.get(key), self._survey.columns[key]
        if link and link.take not in ("count", "any"):
            return self._evaluate(link.value)
        return np.arange(_SAMPLE) % 2.0 if link else self._sample(key, column.low, column.high)

    def _evaluate(self, node: Node) -> Array:
        return evaluate(node, Rows(_SAMPLE, "", self._values, self._values))

    def _find_movable(self, node: Node) -> list[Column]:
        found: list[Column] = []
        for key in sorted(columns_in(node)):
            if link := self._survey.linked.get(key):
                found += self._movable(link.value)
            elif not (column := self._survey.columns[key]).choices:
                found.append(column)
        return [*dict.fromkeys(found)]

    def _loss(self, node: Node, is_margin: bool) -> float:
        """How far zero is from where it should be, in spreads of the values."""
        self._trials += 1
        values = np.sort(self._evaluate(node))
        if not len(values := values[~np.isnan(values)]):
            return _NO_VALUES
        least, low, high = (values[int(share * len(values))] for share in (0.03, 0.15, 0.85))
        gap = max(low, -high, 0) if is_margin else max(-least, 0)
        return float(np.log1p(gap / max(high - low, 1e-9 * gap, 1e-300)))

    def _improve(self, node: Node, is_margin: bool) -> bool:
        if self._trials > _MOST_TRIALS or not self._loss(node, is_margin):
            return False
        best, gain = None, _LEAST_GAIN
        for column in self._movable(node):
            goals = [goal for goal in self._goals if column in self._movable(goal[0])]
            start, before = (column.low, column.high), sum(self._loss(*goal) for goal in goals)
            for move in _moves(column, self._movable(node)):
                column.low, column.high = move
                if (own := before - sum(self._loss(*goal) for goal in goals)) > gain:
                    best, gain = (column, column.low, column.high), own
            column.low, column.high = start
        if best:
            column, column.low, column.high = best
        return best is not None


def _moves(column: Column, others: Sequence[Column]) -> Iterator[tuple[float, float]]:
    low, high, (least, most) = column.low, column.high, column.limits
    middle, width = (low + high) / 2, high - low
    if not width:
        return iter(())
    ranges = [(low + by * width, high + by * width) for by in (0.25, -0.25, 1, -1, 4, -4)]
    ranges += [(low, middle), (middle, high), (low + width / 4, high - width / 4)]
    ranges += [(low - width / 2, high + width / 2), *((own.low, own.high) for own in others)]
    if not column.is_date:
        ranges += [(low * by, high * by) for by in (0.1, 0.5, 0.8, 1.25, 2, 10)]
        # Few columns are negative, and a ratio to one that comes near zero has outliers.
        if len(others) > 1 and low >= 0:
            ranges = [
                (start, end) for start, end in ranges if start >= min(low / high, 0.1) * end * 0.999
            ]
    clipped = [(max(start, least), min(end, most)) for start, end in ranges]
    narrowest = 10 * (1 if column.is_date else column.rule.step or 0)
    return ((start, end) for start, end in clipped if end - start > narrowest)
