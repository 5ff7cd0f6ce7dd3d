"""What all the parties know of a separable map: its terms, and how they make inner products.

A form can come from another party, so building one checks it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import attrs

from fedcomp.core.errors import FormatError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import Structural
from fedcomp.core.types import TensorType
from fedcomp.crypto.separable.terms import (
    MAX_LEVELS,
    Factor,
    NotSeparableError,
    Scale,
    Term,
    sizes_of,
    span_of,
)

MAX_TERMS = 256
MAX_DEGREE = 4
_MAX_FACTORS = 16
_MAX_LABELS = 24
_MAX_SIDE_BITS = 640  # Of the product of one party's factors: two of any float32, and a few more.
_MAX_PRODUCTS = 2**26  # That one party works out for a term, for each row.

# A stretch of the inner product: the product of a client's factors, over these labels.
Block: TypeAlias = tuple[tuple[Factor, ...], tuple[tuple[int, int], ...]]


class Axes(NamedTuple):
    """A result's axes, by who has them: both sides, the clients alone, or the server alone."""

    stacks: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


@attrs.frozen(eq=False, slots=False)
class Result(Structural):
    """One tensor that is summed over the clients. Each client's is the sum of `terms`."""

    type: TensorType
    terms: tuple[Term, ...]

    def __attrs_post_init__(self) -> None:
        is_real = self.type.is_static and self.type.size > 0 and self.type.dtype.kind in "biuf"
        _require(is_real and 0 < len(self.terms) <= MAX_TERMS)
        for term in self.terms:
            _check_labels(term, self.type.static_shape)
            check_size(term)
        _require(self.type.dtype.kind == "f" or self.unit.denominator == 1)

    @functools.cached_property
    def axes(self) -> Axes:
        own = sizes_of(factor for term in self.terms for factor in term.own)
        hidden = sizes_of(factor for term in self.terms for factor in term.hidden)
        every = range(len(self.type.static_shape))
        return Axes(
            tuple(axis for axis in every if axis in own and axis in hidden),
            tuple(axis for axis in every if axis in own and axis not in hidden),
            tuple(axis for axis in every if axis not in own),
        )

    @functools.cached_property
    def blocks(self) -> dict[Block, list[Term]]:
        """Terms with the same factors of the client's share a block, and add up their weights."""
        blocks: dict[Block, list[Term]] = {}
        for term in self.terms:
            blocks.setdefault((term.own, tuple(term.shared.items())), []).append(term)
        return blocks

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """The numbers of stacks, rows and columns, and the length of each inner product."""
        shape = self.type.static_shape
        stacks, rows, columns = (math.prod(shape[axis] for axis in axes) for axes in self.axes)
        length = sum(math.prod(size for _, size in shared) for _, shared in self.blocks)
        return stacks, rows, columns, length

    @functools.cached_property
    def unit(self) -> Fraction:
        """Every term is a whole number of these."""
        units = [term.unit for term in self.terms]
        denominator = math.lcm(*(unit.denominator for unit in units))
        return Fraction(math.gcd(*(int(unit * denominator) for unit in units)), denominator)

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        """One client's least and greatest number of units."""
        low, high = span_of(self.terms)
        return int(low / self.unit), int(high / self.unit)

    @property
    def error(self) -> Fraction:
        return Fraction(sum(term.error for term in self.terms))


@attrs.frozen(eq=False, slots=False)
class Form(Structural):
    results: tuple[Result, ...]

    def __attrs_post_init__(self) -> None:
        _require(bool(self.results))
        for types, side in ((self.own_types, "own"), (self.hidden_types, "hidden")):
            _require(all(f.type == types[f.source] for f in self._factors(side)))

    @functools.cached_property
    def own_types(self) -> list[TensorType]:
        """Of the tensors that a client brings, by their numbers."""
        return self._types("own")

    @functools.cached_property
    def hidden_types(self) -> list[TensorType]:
        return self._types("hidden")

    def _factors(self, side: str) -> Iterator[Factor]:
        return (f for result in self.results for term in result.terms for f in getattr(term, side))

    def _types(self, side: str) -> list[TensorType]:
        types = {factor.source: factor.type for factor in self._factors(side)}
        _require(sorted(types) == list(range(len(types))))
        return [types[source] for source in range(len(types))]

    @property
    def has_histogram(self) -> bool:
        return any(factor.level is not None for factor in self._factors("own"))

    def to_parts(self) -> tuple[Any, ...]:
        def of_factor(factor: Factor) -> tuple[Any, ...]:
            scale = factor.scale.range, factor.scale.is_rounded
            return factor.source, factor.type, factor.labels, *scale, factor.level

        def of_term(term: Term) -> tuple[Any, ...]:
            sides = (tuple(map(of_factor, side)) for side in (term.own, term.hidden))
            return term.coefficient, *sides

        return tuple((result.type, tuple(map(of_term, result.terms))) for result in self.results)

    @classmethod
    def from_parts(cls, parts: tuple[Any, ...]) -> Form:
        return cls(tuple(map(_read_result, parts)))


def check_size(term: Term) -> None:
    if sum(factor.level is None for factor in term.own) > MAX_DEGREE:
        raise NotSeparableError(f"it multiplies more than {MAX_DEGREE} of a client's values")
    sizes = sizes_of(term.factors)
    if sum(size is None for size in sizes.values()) > 1:
        raise NotSeparableError("it multiplies by a sum over the rows")
    is_small = len(term.factors) <= _MAX_FACTORS and len(sizes) <= _MAX_LABELS
    for side in (term.own, term.hidden):
        levels = {factor.level for factor in side}
        products = math.prod(n or 1 for label, n in sizes_of(side).items() if label not in levels)
        bits = sum(factor.scale.reach.bit_length() for factor in side)
        is_small = is_small and products <= _MAX_PRODUCTS and bits <= _MAX_SIDE_BITS
    if not is_small or abs(term.coefficient) >= 2**63:
        raise NotSeparableError("multiplied out, it has too many products, or too wide ones")


def _check_labels(term: Term, shape: tuple[int, ...]) -> None:
    for factor in term.factors:
        known, spec = factor.scale.range, factor.type
        _require(spec.shape is not None and len(spec.shape) == len({*factor.labels}))
        _require(len(factor.labels) == len({*factor.labels}) and 0 not in (spec.shape or ()))
        _require(known.is_uniform and known.dtype == spec.dtype and spec.dtype.kind in "biuf")
    sizes, own = sizes_of(term.factors), [label for f in term.own for label in f.labels]
    _require(all(f.sizes.items() <= sizes.items() for f in term.factors))
    _require(all(label < 0 or shape[label:][:1] == (size,) for label, size in sizes.items()))
    _require(all(f.level is None and f.type.is_static for f in term.hidden))
    levels = [factor.level for factor in term.own if factor.level is not None]
    _require(len({*levels}) == len(levels) and not {*levels} & {*own})
    _require(all(level < 0 and (sizes[level] or 0) <= MAX_LEVELS for level in levels))


def _require(holds: bool) -> None:
    if not holds:
        raise FormatError("It does not have the parts of a separable map.")


def _read_result(parts: object) -> Result:
    match parts:
        case (TensorType() as spec, tuple(terms)):
            return Result(spec, tuple(map(_read_term, terms)))
    raise FormatError("A result of a separable map has a type and terms.")


def _read_term(parts: object) -> Term:
    match parts:
        case (int(coefficient), tuple(own), tuple(hidden)):
            return Term(coefficient, tuple(map(_read_factor, own)), (*map(_read_factor, hidden),))
    raise FormatError("A term of a separable map has a coefficient, and two lists of factors.")


def _read_factor(parts: object) -> Factor:
    match parts:
        case (
            int(source),
            TensorType() as spec,
            tuple(labels),
            Range() as known,
            bool(is_rounded),
            int() | None as level,
        ) if {*map(type, labels)} <= {int}:
            return Factor(source, spec, tuple(labels), Scale(known, is_rounded), level)
    raise FormatError("A factor of a separable map has a number, a type, labels and a range.")
