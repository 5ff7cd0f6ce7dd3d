"""Tables: a value as the server would work it out for every value that a client can have.

`x > limit` becomes `grid > limit`, where the grid lists every possible x. Each of the client's
values that an element depends on is a *key*, and gives the table one more axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.crypto.encoding.grid import is_power_of_two
from fedcomp.crypto.separable.graph import (
    MOVES,
    WHOLE,
    Graph,
    Labelled,
    Move,
    Reads,
    is_elementwise,
)
from fedcomp.crypto.separable.terms import FLAG, MAX_LEVELS, NotSeparableError, Scale
from fedcomp.local.tensor import Op

_ALONG_AXES = frozenset({"sum", "prod", "min", "max", "argmax", "argmin", "cumsum"})
# A last digit of their operand can change their result by a lot.
_DECISIONS = frozenset(
    {"less", "less_equal", "equal", "not_equal", "argmax", "argmin", "bounded", "heaviside"}
    | {"floor", "ceil", "rint", "trunc", "sign", "copysign", "floor_divide", "remainder"}
    | {"arctan2"}
)
_TOO_MANY = (
    f"depends on more than {MAX_LEVELS - 1:,} possible values of a client's, too many for a table "
    "at the server"
)


class Key(NamedTuple):
    part: Labelled
    scale: Scale


class Table(NamedTuple):
    """In `entries`, the label -1 runs over the first key's values, -2 over the second's, and so on.

    It `is_inexact` if it adds floats in another order than NumPy may.
    """

    keys: tuple[Key, ...]
    entries: Labelled
    is_inexact: bool = False

    @property
    def levels(self) -> int:
        return math.prod(key.scale.levels for key in self.keys)


def _key_labels(keys: Sequence[Key]) -> list[int]:
    return [-1 - index for index in range(len(keys))]


class Tables:
    """Each method raises NotSeparableError where there is no table."""

    def __init__(
        self, graph: Graph, ranges: Sequence[Range | None], table_of: Callable[[int], Table]
    ) -> None:
        self._graph, self._ranges, self._table_of = graph, ranges, table_of

    def keyed_by(self, node: int, op: Op | None, *, signs_zero: bool) -> Table:
        """The table that lists a client's own value. With `signs_zero`, it lists -0 too."""
        graph, known = self._graph, self._range(node)
        try:
            scale, dtype = Scale.of(known), known.dtype
        except NotSeparableError:
            raise NotSeparableError(f"it {_TOO_MANY}") from None
        if scale.is_rounded or scale.levels > MAX_LEVELS or scale.reach * scale.step >= 2**62:
            raise NotSeparableError(f"it {_TOO_MANY}")
        # Only there are the floats exactly those of the grid.
        is_on_grid = dtype.kind != "f" or is_power_of_two(scale.range.step) or scale.levels == 1
        if not (is_on_grid or (op and op.name == "bounded")):
            raise NotSeparableError(
                f"a client's value is only close to the multiples of {float(scale.step):g}. "
                "Round it with fc.bounded just before this map"
            )
        counting = np.float64 if dtype.kind == "f" else np.int64
        steps = graph.add("cast", graph.arange(scale.ends[0], scale.levels), dtype=counting)
        grid = graph.add("multiply", steps, graph.constant(scale.range.step, counting))
        labels = [-1, *range(graph.rank(node))]
        grid = graph.aligned(Labelled(graph.add("cast", grid, dtype=dtype), (-1,)), labels)
        if (known.low.size > 1 or known.high.size > 1) and dtype.kind != "b":
            grid = graph.add("maximum", grid, graph.constant(known.low))
            grid = graph.add("minimum", grid, graph.constant(known.high))
        table = Table((Key(graph.squeezed(node), scale),), graph.squeezed(grid, labels))
        return self._with_negative_zero(table, node) if signs_zero else table

    def _with_negative_zero(self, table: Table, node: int) -> Table:
        graph, dtype = self._graph, self._graph.type(node).dtype
        zero, one = graph.constant(0, dtype), graph.constant(1, dtype)
        sign_bit = graph.add("less", graph.add("copysign", one, node), zero)
        zeros = Labelled(graph.constant([0.0, -0.0], dtype), (-1,))
        keys, parts = self._together([table, Table((Key(graph.squeezed(sign_bit), FLAG),), zeros)])
        labels = [*_key_labels(keys), *range(graph.rank(node))]
        grid, signed = (graph.aligned(part, labels) for part in parts)
        entries = graph.add("where", graph.add("equal", grid, zero), signed, grid)
        return Table(keys, graph.squeezed(entries, labels))

    def after(self, op: Op) -> Table:
        """The table of an operation's result, from those of its operands."""
        tables = [self._operand(node) for node in op.inputs]
        is_inexact = any(table.is_inexact for table in tables)
        if is_inexact and (op.name in _DECISIONS or op.type.dtype.kind != "f"):
            raise NotSeparableError(
                f"its {op.name} depends on how a sum of floats is rounded. Use steps that are "
                "powers of two"
            )
        if is_elementwise(op):
            found = self._elementwise(op, tables)
        elif op.name in MOVES:
            found = self._moved(tables[0], self._graph.mover(op))
        elif op.name in _ALONG_AXES:
            found = self._along_axes(op, tables[0])
        elif op.name == "concatenate":
            axis = op.param("axis")
            lengths = [self._graph.shape(node)[axis] for node in op.inputs]
            parts = [self._unkeyed(t, n, [axis]) for t, n in zip(tables, op.inputs, strict=True)]
            found = self._joined(parts, lengths, axis, len(op.type.shape or ()))
        elif op.name == "take":
            found = self._take(op, *tables)
        else:
            raise NotSeparableError(f"it has {op.name} of a client's value and a hidden one")
        return found._replace(is_inexact=is_inexact or self._rounds_by_order(op))

    def _range(self, node: int) -> Range:
        if (known := self._ranges[node]) is None:
            raise NotSeparableError("it works on values that are not real numbers")
        return known

    def _operand(self, node: int) -> Table:
        if Reads.CLIENT in self._graph.reads[node]:
            return self._table_of(node)
        if not self._graph.type(node).is_static:
            raise NotSeparableError("a value of the server's has no fixed shape")
        return Table((), self._graph.squeezed(node))

    def _rounds_by_order(self, op: Op) -> bool:
        if op.name not in ("sum", "cumsum", "prod") or op.type.dtype.kind != "f":
            return False
        known, axes = self._range(op.inputs[0]), _axes_of(op)
        count = math.prod(self._graph.shape(op.inputs[0])[axis] for axis in axes)
        most = count * max(-float(known.low.min()), float(known.high.max()))
        is_exact = most <= float(known.step.min()) * 2 ** (np.finfo(known.dtype).nmant + 1)
        return count > 1 and not (
            is_exact and is_power_of_two(known.step).all() and op.name != "prod"
        )

    def _moved(self, table: Table, move: Move) -> Table:
        keys = tuple(Key(move(key.part), key.scale) for key in table.keys)
        if len({*keys}) < len(keys):
            raise NotSeparableError("it pairs a client's value with itself")
        return Table(keys, move(table.entries))

    def _together(self, tables: Sequence[Table]) -> tuple[tuple[Key, ...], list[Labelled]]:
        """All their keys, and each one's entries under those."""
        keys = tuple(dict.fromkeys(key for table in tables for key in table.keys))
        if math.prod(key.scale.levels for key in keys) > MAX_LEVELS:
            raise NotSeparableError(f"one element {_TOO_MANY}")
        parts = []
        for own, (node, labels), _ in tables:
            renamed = (n if n >= 0 else -1 - keys.index(own[-1 - n]) for n in labels)
            parts.append(Labelled(node, tuple(renamed)))
        return keys, parts

    def _shifted(self, table: Table, by: int) -> Table:
        return self._moved(table, lambda part: part.shifted(by))

    def _elementwise(self, op: Op, tables: Sequence[Table]) -> Table:
        graph, rank = self._graph, len(op.type.shape or ())
        if op.name == "bounded" and not (bounds := op.param("bounds")).clip:
            self._require_within(op.inputs[0], bounds.low, bounds.high, "a value", ", or clip=True")
        elif op.name == "power" and op.type.dtype.kind == "i":
            self._require_within(op.inputs[1], 0, math.inf, "an exponent")
        pairs = zip(tables, op.inputs, strict=True)
        keys, parts = self._together([self._shifted(t, rank - graph.rank(n)) for t, n in pairs])
        labels = [*_key_labels(keys), *range(rank)]
        node = graph.add(op.name, *(graph.aligned(p, labels) for p in parts), **dict(op.params))
        return Table(keys, graph.squeezed(node, labels))

    def _require_within(self, node: int, low: Any, high: Any, what: str, advice: str = "") -> None:
        """The server tries every value, so an error there would not depend on the clients."""
        known = self._range(node)
        if np.any(known.low < low) or np.any(known.high > high):
            raise NotSeparableError(f"{what} may be out of range. Limit it with np.clip{advice}")

    def _unkeyed(self, table: Table, node: int, axes: Sequence[int]) -> Table:
        """Makes a key of each element along these axes, so that an operation can mix them."""
        shape = self._graph.shape(node)
        for axis in axes:
            if shape[axis] is None:
                raise NotSeparableError("it does more with the rows than add them up")
            along = [key.scale.levels for key in table.keys if axis in key.part.labels]
            if not along:
                continue
            if shape[axis] * math.log2(max(math.prod(along), 2)) > math.log2(MAX_LEVELS):
                raise NotSeparableError(f"one element {_TOO_MANY}")
            parts = []
            for index in range(shape[axis]):
                key = [(index, index + 1, 1) if n == axis else WHOLE for n in range(len(shape))]
                parts.append(self._moved(table, self._graph.indexer(shape, key)))
            table = self._joined(parts, [1] * len(parts), axis, len(shape))
        return table

    def _joined(self, tables: Sequence[Table], lengths: list[int], axis: int, rank: int) -> Table:
        graph, (keys, parts) = self._graph, self._together(tables)
        labels = [*_key_labels(keys), *range(rank)]
        sizes = {
            n: size for p in parts for n, size in zip(p.labels, graph.shape(p.node), strict=True)
        }
        pairs = zip(parts, lengths, strict=True)
        nodes = [graph.aligned(part, labels, {**sizes, axis: length}) for part, length in pairs]
        node = graph.add("concatenate", *nodes, axis=len(keys) + axis)
        return Table(keys, graph.squeezed(node, labels))

    def _along_axes(self, op: Op, table: Table) -> Table:
        graph, axes, shape = self._graph, _axes_of(op), self._graph.shape(op.inputs[0])
        table = self._unkeyed(table, op.inputs[0], axes)
        leading = _key_labels(table.keys)
        sizes = {axis: shape[axis] for axis in axes}
        node = graph.aligned(table.entries, [*leading, *range(len(shape))], sizes)
        moved = [len(leading) + axis for axis in axes]
        params: dict[str, Any] = (
            {"axes": moved} if "axes" in dict(op.params) else {"axis": moved[0]}
        )
        node = graph.add(op.name, node, **params)
        entries = graph.squeezed(node, [*leading, *range(len(op.type.shape or ()))])
        if op.name == "cumsum":
            return Table(table.keys, entries)
        drop = graph.indexer(shape, [0 if n in axes else WHOLE for n in range(len(shape))])
        return Table(tuple(Key(drop(key.part), key.scale) for key in table.keys), entries)

    def _take(self, op: Op, source: Table, indices: Table) -> Table:
        graph, axis = self._graph, op.param("axis")
        shape, extra = graph.shape(op.inputs[0]), graph.rank(op.inputs[1])
        source = self._unkeyed(source, op.inputs[0], [axis])
        if indices.keys:
            self._require_within(op.inputs[1], -shape[axis], shape[axis] - 1, "an index")
            if source.keys:
                raise NotSeparableError("a client's value picks among values that depend on one")
        # Each label of the source, as one of the result. Its own keys come first.
        names = {n: n if n < axis else n + extra - 1 for n in range(len(shape))}
        before = [*_key_labels(source.keys), *range(len(shape))]
        table = graph.aligned(source.entries, before, {axis: shape[axis]})
        indices, position = self._shifted(indices, axis), len(source.keys) + axis
        node = graph.add("take", table, indices.entries.node, axis=position)
        after = [names.get(label, label) for label in before]
        after[position : position + 1] = indices.entries.labels
        keys = [
            Key(Labelled(part.node, tuple(names[label] for label in part.labels)), scale)
            for part, scale in source.keys
        ]
        return Table((*keys, *indices.keys), graph.squeezed(node, after))


def _axes_of(op: Op) -> tuple[int, ...]:
    params: dict[str, Any] = dict(op.params)
    return tuple(params["axes"]) if "axes" in params else (params["axis"],)
