"""How one column's values are made up."""

from __future__ import annotations

import datetime
import math

import attrs
import numpy as np

from fedcomp.analytics.study.variables import MAX_GROUPS, Holds
from fedcomp.core.values import Array
from fedcomp.tables.schema import ColumnRule
from fedcomp.tables.spelling import LARGEST, to_number

# In a column with no levels, a word is kept as a multiple of this, which no number reaches.
WORD = 10 * LARGEST
OTHER = "other"
EPOCH = datetime.date(1970, 1, 1)

_DATES = (16_436, 18_262)  # 2015 to 2019
# A year of two digits is read as one from 1969 on, and never as a future one.
_ANY_DAY, _SHORT_YEARS = (-25_000, 20_000), (0, 20_000)
_FURTHEST_DAY = 150_000
_RANGES = {None: (20, 80), Holds.COUNT: (0, 6), Holds.TIME: (1, 1000)}
# The shares of values that are a code, that lie beside a threshold, and that are missing if tested.
_CODED, _BESIDE, _MISSING = 0.5, 0.25, 0.15


@attrs.define(eq=False)
class Column:
    """What a study says of a column, and what its uses show. A category's value is an index.

    It is compared for equality with its `codes` and `words`, and for order with its `thresholds`.
    The rest of its values lie from `low` to `high`, unless only a few are `allowed`. `tested_for`
    has its words as the dictionary gives them.
    """

    table: str
    name: str
    rule: ColumnRule
    levels: tuple[str, ...] = ()
    is_date: bool = False
    has_short_years: bool = False
    is_number: bool = False
    is_tested_for_gaps: bool = False
    holds: Holds | None = None
    codes: set[float] = attrs.field(factory=set)
    words: list[str] = attrs.field(factory=list)
    tested_for: list[str] = attrs.field(factory=list)
    allowed: tuple[float, ...] = ()
    thresholds: set[float] = attrs.field(factory=set)
    low: float = 0.0
    high: float = 1.0

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_date:
            named = [day + by for day in self.thresholds | self.codes for by in (-365, 365)]
            days = _SHORT_YEARS if self.has_short_years else [*_ANY_DAY, *named]
            return max(min(days), -_FURTHEST_DAY), min(max(days), _FURTHEST_DAY)
        low, high = self.rule.bounds or (-math.inf, math.inf)
        return (max(low, 0) if self.holds and high > 0 else low), high

    @property
    def is_flag(self) -> bool:
        """With nothing else known, a column that is only ever compared with 0 or 1 has no more."""
        low, high = self.limits
        is_open = not (self.thresholds or self.holds or self.rule.bounds or self.is_date)
        is_one = self.holds == Holds.FLAG or (is_open and self.codes and self.codes <= {0, 1})
        return bool(is_one) and low <= 0 and high >= 1

    @property
    def choices(self) -> list[float]:
        """All its values, if they are few."""
        if self.levels:
            return [*range(len(self.levels))]
        if self.words and not self.is_number:
            return self.word_values
        if self.holds == Holds.GRADE and self.high - self.low <= MAX_GROUPS:
            return [*range(math.ceil(self.low), math.floor(self.high) + 1)]
        return [0, 1] if self.is_flag else [*self.allowed]

    @property
    def word_values(self) -> list[float]:
        return [WORD * (index + 1) for index in range(len(self.words))]

    def settle_range(self) -> None:
        named = sorted(self.thresholds | self.codes)
        low: float
        high: float
        low, high = _DATES if self.is_date else _RANGES.get(self.holds, (0, 3))
        if self.rule.bounds and all(map(math.isfinite, self.limits)):
            low, high = self.limits
        elif self.is_date and named:
            low, high = named[0] - 365, named[-1] + 365
        elif self.codes and not (self.thresholds or self.holds) and named[0] > 0:
            low, high = named[0] - 1, named[-1] + 2
        elif any(named):
            low, high = named[0] - abs(named[0]) / 2, named[-1] + abs(named[-1]) / 2
            low, high = (0, high + 1) if self.holds and low >= 0 else (low, high)
        elif named and not self.holds:
            low, high = 0, 10
        self.low, self.high = np.clip([low, high], *self.limits).tolist()

    def draw(self, random: np.random.Generator, count: int) -> Array:
        values = (
            random.choice(self.choices, count) if self.choices else self._numbers(random, count)
        )
        is_missing = random.random(count) < _MISSING * self.is_tested_for_gaps
        return np.where(is_missing, np.nan, values)

    def _numbers(self, random: np.random.Generator, count: int) -> Array:
        width = self.high - self.low
        values = self.low + width * random.random((2, count)).mean(axis=0)
        if self.thresholds:
            beside = random.choice(sorted(self.thresholds), count)
            reach = np.minimum(width / 8, np.abs(beside) / 2)
            # Zero is as low as most columns go, and many rows have it.
            beside += np.where(reach > 0, reach * random.uniform(-1, 1, count), 0)
            values = np.where(random.random(count) < _BESIDE, beside, values)
        values, (least, most) = self._recorded(values), self.limits
        if codes := sorted(code for code in self.codes if least <= code <= most):
            values = np.where(random.random(count) < _CODED, random.choice(codes, count), values)
        return values

    def near(self, random: np.random.Generator, others: Array) -> Array:
        """A little or far above or below each of `others`."""
        sizes = (self.high - self.low) * 10 ** random.uniform(-2.5, -0.3, len(others))
        return self._recorded(others + sizes * random.choice([-1, 1], len(others)))

    def _recorded(self, values: Array) -> Array:
        step, (least, most) = self.rule.step or self._step(self.high - self.low), self.limits
        start = least if self.rule.step and self.rule.bounds else 0
        values = start + np.round((values - start) / step) * step
        values = np.clip(np.round(values, 12), least, most)
        missing = [number for code in self.rule.missing if (number := to_number(code)) is not None]
        beyond = np.where(values + step <= most, values + step, values - step)
        return np.where(np.isin(values, missing), beyond, values) if missing else values

    def _step(self, width: float) -> float:
        is_coded = self.codes and all(code.is_integer() for code in self.codes) and width > 1
        if self.is_date or self.holds == Holds.COUNT or (is_coded and not self.thresholds):
            return 1.0
        return min(1.0, float(10 ** math.floor(math.log10(width / 50)))) if width > 0 else 1.0
