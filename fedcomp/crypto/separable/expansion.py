"""Copies a map into a Graph, with simpler operations wherever both parties' values meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedcomp.crypto.separable.graph import WHOLE, Graph, Reads
from fedcomp.crypto.separable.terms import NotSeparableError
from fedcomp.local.tensor import Op, TensorProgram
from fedcomp.local.tensor.rows import keeps_rows_apart


class Claim(NamedTuple):
    """What the copy takes for granted of a value, and the ranges must then show."""

    node: int
    low: int
    high: int
    op: Op


class _Value(NamedTuple):
    """`x[mask]` is kept as all the rows of x, with the mask, until the rows are added up.

    The mask's own positions have no `node`.
    """

    node: int | None
    mask: int | None = None


class Expansion:
    def __init__(self, graph: Graph, program: TensorProgram, reads: Sequence[Reads]) -> None:
        self.graph = graph
        self.claims: list[Claim] = []
        # Values that one party works out only because that can fail.
        self.checks: list[int] = []
        # Each scatter's base and result. The copy adds +0 to every cell, so it loses a -0 there.
        self.scatters: list[tuple[int, int, Op]] = []
        self._rows: dict[int, int] = {}
        # The flags behind each of their casts, and behind each count of them along some axes.
        self._flags: dict[int, int] = {}
        self._counts: dict[int, tuple[int, tuple[int, ...]]] = {}
        inputs = [graph.input(*pair) for pair in zip(program.input_types, reads, strict=True)]
        outputs = program.interpret(map(_Value, inputs), self._copy_picked)
        self.outputs = [node for node, _ in outputs if node is not None]

    def rows_of(self, node: int) -> int:
        """The number of a value's rows, as the client can work it out."""
        if node in self._rows:
            return self._rows[node]
        return self.graph.add("size", node, axis=self.graph.shape(node).index(None))

    def _copy_picked(self, op: Op, values: list[_Value]) -> _Value:
        graph = self.graph
        graph.at = op.at
        inputs = [node for node, _ in values if node is not None]
        masks = {mask for node, mask in values if node is None or None in graph.shape(node)}
        if masks <= {None}:
            is_mixed = op.name == "flatnonzero" and graph.reads[inputs[0]] is Reads.BOTH
            if is_mixed and masks:
                return _Value(None, inputs[0])
            return _Value(self._copy(op, inputs))
        mask, types = values[-1].mask, [*map(graph.type, inputs)]
        if op.name == "take" and values[0].mask is None and values[1].node is None:
            assert mask is not None
            if graph.shape(inputs[0])[op.param("axis")] is None:
                self._require_equal(self.rows_of(inputs[0]), self.rows_of(mask))
                return _Value(inputs[0], mask)
        elif len(masks) == 1 and len(inputs) == len(values):
            [mask] = masks
            assert mask is not None
            if op.name == "size":
                return _Value(self._add("sum", self._add("cast", mask, dtype=np.int64), axes=[0]))
            if op.type.is_static and op.name in ("sum", "matmul"):
                return _Value(self._copy(op, [self._zeroed(node, mask) for node in inputs]))
            if keeps_rows_apart(op, types):
                return _Value(self._copy(op, inputs), mask)
        raise NotSeparableError(f"it has {op.name} of rows that a hidden value picks", op.at)

    def _zeroed(self, node: int, mask: int) -> int:
        shape = self.graph.shape(node)
        if None not in shape:
            return node
        kept = self._add("index", mask, key=[None if size else WHOLE for size in shape])
        return self._add("where", kept, node, self.graph.constant(0, self.graph.type(node).dtype))

    def _copy(self, op: Op, inputs: list[int]) -> int:
        graph = self.graph
        reads = [graph.reads[node] for node in inputs]
        if not (any(Reads.CLIENT in x for x in reads) and any(Reads.HIDDEN in x for x in reads)):
            return graph.add(op.name, *inputs, **dict(op.params))
        match op.name:
            case "matmul":
                return self._matmul(*inputs)
            case "size":
                return self.rows_of(inputs[0])
            case "check":
                return self._check(op, *inputs)
            case "not_equal" | "equal" if self._is_any(*inputs):
                flags, axes = self._counts[inputs[0]]
                found = self._add("max", flags, axes=axes)
                return found if op.name == "not_equal" else self._add("invert", found)
            case "scatter" if op.param("how") == "add":
                return self._scatter(op, *inputs)
        node = self._add(op.name, *inputs, **dict(op.params))
        self._note_count(op, inputs[0], node)
        return node

    def _note_count(self, op: Op, operand: int, node: int) -> None:
        shape = self.graph.shape(operand)
        if (
            op.name == "cast"
            and self.graph.type(operand).dtype == bool
            and op.type.dtype == np.int64
        ):
            self._flags[node] = operand
        elif (
            op.name == "sum" and operand in self._flags and all(shape[n] for n in op.param("axes"))
        ):
            self._counts[node] = self._flags[operand], op.param("axes")

    def _is_any(self, count: int, other: int) -> bool:
        """`any` and `all` are traced as counts, whose tables would take eight times the memory."""
        graph = self.graph
        return count in self._counts and graph.whole_numbers.get(other) == graph.rank(other) == 0

    def _add(self, name: str, *inputs: int, **params: object) -> int:
        graph = self.graph
        node = graph.add(name, *inputs, **params)
        if graph.reads[node] is not Reads.BOTH or graph.type(node).is_static:
            return node
        counts = [self.rows_of(each) for each in inputs if None in graph.shape(each)]
        if counts:
            self._rows[node] = counts[0]
            for other in counts[1:]:
                self._require_equal(counts[0], other)
        return node

    def _require_equal(self, rows: int, others: int) -> None:
        if rows != others:
            self._require(self.graph.add("equal", rows, others), "sizes")

    def _require(self, holds: int, reason: str) -> None:
        self.checks.append(self.graph.add("check", holds, holds, reason=reason))

    def _check(self, op: Op, value: int, holds: int) -> int:
        if self.graph.reads[holds] is not Reads.BOTH:
            self._require(holds, op.param("reason"))
        elif op.param("reason") != "bincount":  # The scatter that follows claims the same.
            self.claims.append(Claim(holds, 1, 1, op))
        return value

    def _with_axis(self, node: int, following: int) -> int:
        """Adds an axis of size 1, with so many axes after it."""
        key = [*[WHOLE] * (self.graph.rank(node) - following), None, *[WHOLE] * following]
        return self._add("index", node, key=key)

    def _matmul(self, left: int, right: int) -> int:
        graph = self.graph
        added = -min(graph.rank(right), 2)
        if graph.rank(right) > 1:
            right = self._with_axis(right, 2) if graph.rank(left) > 1 else right
            left = self._with_axis(left, 0)
        products = self._add("multiply", left, right)
        return self._add("sum", products, axes=[graph.rank(products) + added])

    def _scatter(self, op: Op, base: int, positions: int, values: int) -> int:
        """As `np.bincount` makes it: each cell gets the sum of the values at its position."""
        graph, spec = self.graph, op.type
        if not spec.is_static or spec.dtype.kind == "b":
            raise NotSeparableError("it counts into a number of bins that is not fixed", op.at)
        self.claims.append(Claim(positions, 0, spec.size - 1, op))
        column = self._with_axis(self._add("cast", positions, dtype=np.int64), 0)
        is_here = self._add("equal", column, graph.arange(0, spec.size))
        spread = self._add("cast", is_here, dtype=spec.dtype)
        shares = self._add("multiply", spread, self._with_axis(values, 0))
        totals = self._add("sum", shares, axes=[*range(graph.rank(positions))])
        node = self._add("add", base, self._add("reshape", totals, shape=spec.static_shape))
        self.scatters.append((base, node, op))
        return node
