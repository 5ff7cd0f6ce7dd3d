"""Terms: products of a client's tensors and hidden ones, added up over some of their axes.

Axes have labels, as in `np.einsum`. A label from 0 up is that axis of the term's value, and a
negative one is added up. A value is the same along any of its axes that no factor has.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from fractions import Fraction

import attrs
import numpy as np

from fedcomp.core.errors import CompileError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import Structural
from fedcomp.core.types import TensorType
from fedcomp.crypto.encoding.grid import is_power_of_two

MAX_ROWS = 2**31 - 1  # For each client. A count of them fits int32.
MAX_LEVELS = 2**20 + 1
_PRECISION_BITS = 50
# Rounding a larger float to so many bits of its range could lose its units.
_LARGEST_ROUNDED = 2.0**32
_WIDEST_BITS = 280  # Any float32, counted in its least subnormal.
# Up to here, dividing by a step such as 0.1 surely finds the right multiple.
_MOST_INEXACT_STEPS = 2**40


class NotSeparableError(CompileError):
    """The message says why, as a clause."""


@attrs.frozen(eq=False, slots=False)
class Scale(Structural):
    """A tensor's values as whole numbers of one step, to which they may have to be rounded."""

    range: Range
    is_rounded: bool

    @classmethod
    def of(cls, known: Range) -> Scale:
        low, high, steps = known.low.min(), known.high.max(), np.unique(known.step)
        if known.dtype.kind != "f":
            common = math.gcd(*map(int, steps))
            return cls(Range(low, high, common if common < 2**53 else 1), False)
        reach, finest = max(-float(low), float(high)), float(steps[0])
        if low == high:
            return cls(Range(low, high, reach or 1), False)
        is_binary = is_power_of_two(steps).all()
        bits = math.log2(reach) - math.log2(finest)
        is_countable = steps.size == 1 and reach <= _MOST_INEXACT_STEPS * finest
        is_wide = reach > _LARGEST_ROUNDED
        if is_countable or (is_binary and bits <= (_WIDEST_BITS if is_wide else _PRECISION_BITS)):
            return cls(Range(low, high, finest), False)
        if is_wide:
            raise NotSeparableError(
                f"it adds up or multiplies a value that can be {known}. Give that narrower bounds"
            )
        exponent = max(math.frexp(reach)[1] - _PRECISION_BITS, -1074)
        return cls(Range(low, high, math.ldexp(1, exponent)), True)

    @functools.cached_property
    def step(self) -> Fraction:
        return Fraction(float(self.range.step))

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        """The least and the greatest number of steps."""
        low, high = (Fraction(end.item()) / self.step for end in (self.range.low, self.range.high))
        return round(low), round(high)

    @property
    def levels(self) -> int:
        return self.ends[1] - self.ends[0] + 1

    @property
    def reach(self) -> int:
        return max(map(abs, self.ends))


FLAG = Scale(Range(False, True, 1), False)


@attrs.frozen
class Factor:
    """The tensor numbered `source`, with a label for each of its axes.

    With a `level`, it stands for one more axis of that label, which has a 1 at each element's
    number of steps, and 0 elsewhere. Adding that up gives a histogram.
    """

    source: int
    type: TensorType
    labels: tuple[int, ...]
    scale: Scale
    level: int | None = None

    @property
    def sizes(self) -> dict[int, int | None]:
        sizes = dict(zip(self.labels, self.type.shape or (), strict=True))
        return sizes if self.level is None else {**sizes, self.level: self.scale.levels}

    def renamed(self, names: dict[int, int]) -> Factor:
        level = None if self.level is None else names.get(self.level, self.level)
        labels = tuple(names.get(label, label) for label in self.labels)
        return attrs.evolve(self, labels=labels, level=level)


def sizes_of(factors: Iterable[Factor]) -> dict[int, int | None]:
    """By label, in the order of first use. None is the number of a client's rows."""
    return {label: size for factor in factors for label, size in factor.sizes.items()}


@attrs.frozen
class Term:
    coefficient: int
    own: tuple[Factor, ...] = ()
    hidden: tuple[Factor, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        return (*self.own, *self.hidden)

    @property
    def numbers(self) -> list[Scale]:
        return [factor.scale for factor in self.factors if factor.level is None]

    @property
    def shared(self) -> dict[int, int]:
        """The labels that the inner product runs over, and their sizes."""
        theirs = {*sizes_of(self.hidden), *(factor.level for factor in self.own)}
        sizes = sizes_of(self.own).items()
        return {label: size or 0 for label, size in sizes if label < 0 and label in theirs}

    @property
    def unit(self) -> Fraction:
        return math.prod((scale.step for scale in self.numbers), start=Fraction(1))

    @property
    def span(self) -> tuple[Fraction, Fraction]:
        """The least and the greatest value for one client."""
        low = high = self.coefficient * self._addends
        for scale in self.numbers:
            corners = [end * other for end in (low, high) for other in scale.ends]
            low, high = min(corners), max(corners)
        if any(label < 0 and size is None for label, size in sizes_of(self.own).items()):
            low, high = min(low, 0), max(high, 0)  # A client may have no rows.
        return low * self.unit, high * self.unit

    @property
    def error(self) -> Fraction:
        """The most by which rounding its factors moves one client's value."""
        exact = math.prod(scale.reach for scale in self.numbers)
        moved = math.prod(scale.reach + Fraction(scale.is_rounded, 2) for scale in self.numbers)
        return abs(self.coefficient) * self._addends * self.unit * (moved - exact)

    @property
    def _addends(self) -> int:
        levels = {factor.level for factor in self.own}
        sizes = sizes_of(self.factors).items()
        return math.prod(n or MAX_ROWS for label, n in sizes if label < 0 and label not in levels)

    def renamed(self, names: dict[int, int]) -> Term:
        own, hidden = (tuple(f.renamed(names) for f in side) for side in (self.own, self.hidden))
        return Term(self.coefficient, own, hidden)

    def canonical(self) -> Term:
        """Terms that differ only in the order of their factors mostly come out equal."""

        def order(factor: Factor) -> tuple[int, bool, list[int]]:
            return factor.source, factor.level is None, [max(label, -1) for label in factor.labels]

        own, hidden = (tuple(sorted(side, key=order)) for side in (self.own, self.hidden))
        added = [label for label in sizes_of((*own, *hidden)) if label < 0]
        names = {label: -1 - index for index, label in enumerate(added)}
        return Term(self.coefficient, own, hidden).renamed(names)


def span_of(terms: Iterable[Term]) -> tuple[Fraction, Fraction]:
    spans = [term.span for term in terms]
    return Fraction(sum(low for low, _ in spans)), Fraction(sum(high for _, high in spans))
