"""Multiplies sums and products out into terms, each a client's part times a hidden part."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.crypto.separable.forms import MAX_TERMS, check_size
from fedcomp.crypto.separable.graph import MOVES, Graph, Labelled, Move, Reads
from fedcomp.crypto.separable.tables import Table
from fedcomp.crypto.separable.terms import (
    FLAG,
    MAX_ROWS,
    Factor,
    NotSeparableError,
    Scale,
    Term,
    sizes_of,
)
from fedcomp.local.tensor import Op

Terms = tuple[Term, ...]

_ONE: Terms = (Term(1),)
_COUNT = Scale(Range(np.int64(0), np.int64(MAX_ROWS), 1), False)
_SPARE_LABEL = -1000  # Those that a term adds up count down from -1.
_LONGEST_AXIS = 2**12  # For an operation that becomes a square matrix.


class Polynomial(NamedTuple):
    """NumPy's value equals the terms' sum, or with `wraps_at`, does so modulo 2**wraps_at."""

    terms: Terms
    wraps_at: float = math.inf

    @property
    def length(self) -> int:
        """Of its inner product, at most."""
        return sum(math.prod(term.shared.values()) for term in self.terms)


class NotPolynomialError(NotSeparableError):
    """Only a table can give this operation."""


def _collected(terms: Iterable[Term]) -> Terms:
    totals: dict[Term, int] = collections.defaultdict(int)
    for term in terms:
        totals[attrs.evolve(term, coefficient=1).canonical()] += term.coefficient
    found = tuple(attrs.evolve(term, coefficient=n) for term, n in totals.items() if n)
    if len(found) > MAX_TERMS:
        raise NotSeparableError(f"multiplied out, it has more than {MAX_TERMS} terms")
    for term in found:
        check_size(term)
    return found


def _scaled(terms: Terms, by: int) -> Terms:
    return tuple(attrs.evolve(term, coefficient=term.coefficient * by) for term in terms)


def _product(left: Terms, right: Terms) -> Terms:
    def times(x: Term, y: Term) -> Term:
        y = y.renamed({n: n + 2 * _SPARE_LABEL for n in sizes_of(y.factors) if n < 0})
        return Term(x.coefficient * y.coefficient, (*x.own, *y.own), (*x.hidden, *y.hidden))

    return _collected(times(x, y) for x in left for y in right)


class Polynomials:
    """Each method raises NotSeparableError where the value is no such sum."""

    def __init__(
        self,
        graph: Graph,
        ranges: Sequence[Range | None],
        terms_of: Callable[[int], Terms],
        rows_of: Callable[[int], int],
    ) -> None:
        self._graph, self._ranges = graph, ranges
        self._terms_of, self._rows_of = terms_of, rows_of

    def of_one_party(self, node: int) -> Terms:
        return (self._term(self._graph.squeezed(node), Scale.of(self._range(node))),)

    def of_table(self, node: int, table: Table) -> Terms:
        """A histogram of the keys, times the entries."""
        keys = enumerate(table.keys)
        own = tuple(self._factor(key.part, key.scale, -1 - index) for index, key in keys)
        graph, scale, entries = self._graph, Scale.of(self._range(node)), table.entries.node
        if (dtype := scale.range.dtype).kind != "b":
            # Keys can be related, so that no client reaches an entry. It may then be anything.
            raised = graph.add("maximum", entries, graph.constant(scale.range.low))
            clipped = graph.add("minimum", raised, graph.constant(scale.range.high))
            if dtype.kind == "f":
                clipped = graph.add("where", graph.add("isfinite", entries), clipped, entries)
            entries = clipped
        weights = self._factor(table.entries._replace(node=entries), scale)
        return _collected([Term(1, own, (weights,))])

    def after(self, op: Op) -> Terms:
        """The terms of an operation's result, from those of its operands."""
        dtype, graph = op.type.dtype, self._graph
        if dtype == np.float16:  # Its rounding is too coarse to leave out.
            raise NotPolynomialError("it works in float16")
        if op.name in MOVES:
            return self._moved(self._terms_of(op.inputs[0]), graph.mover(op))
        operand = functools.partial(self._operand, op)
        match op.name, dtype.kind:
            case "cast", kind if kind == "f" or (kind != "b" and self._is_whole(op.inputs[0])):
                return operand(0)
            case "negative", _:
                return _scaled(operand(0), -1)
            case ("add" | "subtract") as name, _:
                return _collected([*operand(0), *_scaled(operand(1), 1 if name == "add" else -1)])
            case ("multiply", _) | ("bitwise_and", "b"):
                return _product(operand(0), operand(1))
            case ("bitwise_or" | "bitwise_xor") as name, "b":
                both = _scaled(_product(operand(0), operand(1)), -1 if name == "bitwise_or" else -2)
                return _collected([*operand(0), *operand(1), *both])
            case "invert", "b":
                return _collected([*_ONE, *_scaled(operand(0), -1)])
            case "where", _:
                gain = _collected([*operand(1), *_scaled(operand(2), -1)])
                return _collected([*operand(2), *_product(operand(0), gain)])
            case "divide", "f" if graph.reads[op.inputs[1]] is not Reads.BOTH:
                return _product(operand(0), self._reciprocal(op))
            case "power", _ if (power := graph.whole_numbers.get(op.inputs[1])) is not None:
                return functools.reduce(_product, [operand(0)] * power, _ONE)
            case "sum", _:
                return self._sum(op)
            case "concatenate", _:
                return self._concatenate(op)
            case "cumsum", _:
                return self._cumsum(op)
            case "take", _ if Reads.CLIENT not in graph.reads[op.inputs[1]]:
                return self._take(op)
        raise NotPolynomialError(f"it has {op.name} of a client's value and a hidden one")

    def _range(self, node: int) -> Range:
        if (known := self._ranges[node]) is None:
            raise NotSeparableError("it works on values that are not real numbers")
        return known

    def _is_whole(self, node: int) -> bool:
        return self._graph.type(node).dtype.kind != "f"

    def _factor(self, part: Labelled, scale: Scale, level: int | None = None) -> Factor:
        return Factor(part.node, self._graph.type(part.node), part.labels, scale, level)

    def _term(self, part: Labelled, scale: Scale) -> Term:
        """The server takes the values that both parties have."""
        if part.node in self._graph.whole_numbers:
            return Term(self._graph.whole_numbers[part.node])
        factors = (self._factor(part, scale),)
        if Reads.CLIENT in self._graph.reads[part.node]:
            return Term(1, own=factors)
        if not self._graph.type(part.node).is_static:
            raise NotSeparableError("a value of the server's has no fixed shape")
        return Term(1, hidden=factors)

    def _moved(self, terms: Iterable[Term], move: Move) -> Terms:
        def moved(factor: Factor) -> Factor:
            part = move(Labelled(factor.source, factor.labels))
            return self._factor(part, factor.scale, factor.level)

        return _collected(
            Term(term.coefficient, (*map(moved, term.own),), (*map(moved, term.hidden),))
            for term in terms
        )

    def _operand(self, op: Op, index: int) -> Terms:
        node = op.inputs[index]
        return self._broadcast(op, node, self._terms_of(node))

    def _broadcast(self, op: Op, node: int, terms: Terms) -> Terms:
        extra = len(op.type.shape or ()) - self._graph.rank(node)
        return self._moved(terms, lambda part: part.shifted(extra)) if extra else terms

    def _reciprocal(self, op: Op) -> Terms:
        graph, node = self._graph, op.inputs[1]
        known = self._range(node)
        low, high = float(known.low.min()), float(known.high.max())
        if low == high != 0:
            ends, step = (1 / low, 1 / low), 1.0
        else:  # A multiple of a step such as 0.1 can be a little less than one step.
            most = 1 / max(0.999 * float(known.step.min()), low, -high, 1e-300)
            ends, step = (-most if low < 0 else 0.0, most if high > 0 else 0.0), 5e-324
        divisor = graph.add("cast", node, dtype=np.float64)
        part = graph.squeezed(graph.add("divide", graph.constant(1.0), divisor))
        return self._broadcast(op, node, (self._term(part, Scale.of(Range(*ends, step))),))

    def _sum(self, op: Op) -> Terms:
        source, axes = op.inputs[0], op.param("axes")
        shape, terms = self._graph.shape(source), self._terms_of(source)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        names = {old: new for new, old in enumerate(kept)} | {n: _SPARE_LABEL - n for n in axes}
        found: list[Term] = []
        for term in terms:
            total: Terms = (term.renamed(names),)
            for axis in {*axes} - {*sizes_of(term.factors)}:
                if shape[axis] is None:
                    count = self._term(Labelled(self._rows_of(source), ()), _COUNT)
                    total = _product(total, (count,))
                else:
                    total = _scaled(total, shape[axis])
            found += total
        return _collected(found)

    def _concatenate(self, op: Op) -> Terms:
        """Each part is stretched over the whole axis, and then zeroed outside its own place."""
        graph, axis = self._graph, op.param("axis")
        whole, start = (op.type.shape or ())[axis], 0
        if whole is None:
            raise NotSeparableError("it does more with the rows than add them up")
        found: list[Term] = []
        for node in op.inputs:
            end = start + graph.shape(node)[axis]

            def stretch(part: Labelled, widths: tuple[int, int] = (start, whole - end)) -> Labelled:
                if axis not in part.labels:
                    return part
                every = [widths if label == axis else (0, 0) for label in part.labels]
                return part._replace(node=graph.add("pad", part.node, widths=every, mode="edge"))

            is_inside = graph.constant(
                np.repeat([False, True, False], np.diff([0, start, end, whole]))
            )
            place = Term(1, hidden=(self._factor(graph.squeezed(is_inside, [axis]), FLAG),))
            found += _product(self._moved(self._terms_of(node), stretch), (place,))
            start = end
        return _collected(found)

    def _cumsum(self, op: Op) -> Terms:
        graph, axis = self._graph, op.param("axis")
        positions = self._positions(op.inputs[0], axis)
        is_reached = graph.add("less_equal", graph.index(positions, [(None,) * 3, None]), positions)
        return self._by_matrix(op, graph.squeezed(is_reached, [_SPARE_LABEL, axis]), 1)

    def _take(self, op: Op) -> Terms:
        graph, axis, indices = self._graph, op.param("axis"), op.inputs[1]
        if not graph.type(indices).is_static:
            raise NotSeparableError("a value of the server's has no fixed shape")
        positions, extra = self._positions(op.inputs[0], axis), graph.rank(indices)
        column = graph.index(positions, [(None,) * 3, *[None] * extra])
        is_taken = graph.add("equal", column, graph.add("take", positions, indices, axis=0))
        labels = [_SPARE_LABEL, *range(axis, axis + extra)]
        return self._by_matrix(op, graph.squeezed(is_taken, labels), extra)

    def _positions(self, node: int, axis: int) -> int:
        length = self._graph.shape(node)[axis]
        if length is None:
            raise NotSeparableError("it does more with the rows than add them up")
        if length > _LONGEST_AXIS:
            raise NotSeparableError(f"it rearranges an axis of more than {_LONGEST_AXIS:,} values")
        return self._graph.arange(0, length)

    def _by_matrix(self, op: Op, matrix: Labelled, new_axes: int) -> Terms:
        """Replaces an axis by so many new ones, through a matrix of flags at the server."""
        axis, rank = op.param("axis"), self._graph.rank(op.inputs[0])
        names = {n: n + new_axes - 1 for n in range(axis + 1, rank)} | {axis: _SPARE_LABEL}
        renamed = (term.renamed(names) for term in self._terms_of(op.inputs[0]))
        flags = self._factor(matrix, FLAG)
        return _collected(attrs.evolve(term, hidden=(*term.hidden, flags)) for term in renamed)
