"""One tensor program that holds a map, and all that its separation adds for either party."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcomp.core.location import Location
from fedcomp.core.types import TensorType
from fedcomp.crypto.separable.terms import NotSeparableError
from fedcomp.local.tensor import OPS, Builder, Op
from fedcomp.local.tensor.definition import elementwise_type

WHOLE = (None, None, None)
MOVES = frozenset({"index", "transpose", "reshape", "broadcast"})
_MAX_BYTES = 2**29
_SMALL = range(128)  # Every dtype of numbers holds these.


class Reads(enum.Flag):
    """What a value depends on. Both parties can work out one that reads nothing."""

    NOTHING = 0
    CLIENT = 1
    HIDDEN = 2
    BOTH = 3


class Labelled(NamedTuple):
    """A value with a label for each axis, as in a `Factor`. No axis has size 1."""

    node: int
    labels: tuple[int, ...]

    def shifted(self, by: int) -> Labelled:
        """For a value that broadcasting gives so many more axes."""
        return Labelled(self.node, tuple(n + by if n >= 0 else n for n in self.labels))


Move: TypeAlias = Callable[[Labelled], Labelled]


def is_elementwise(op: Op) -> bool:
    return OPS[op.name].elementwise or OPS[op.name].infer is elementwise_type


class Graph:
    """New operations point at the user's line in `at`."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.reads: dict[int, Reads] = {}
        self.at: Location | None = None
        # The constants that are one small whole number throughout.
        self.whole_numbers: dict[int, int] = {}

    def input(self, spec: TensorType, reads: Reads) -> int:
        node = self.builder.input(spec)
        self.reads[node] = reads
        return node

    def add(self, name: str, *inputs: int, **params: Any) -> int:
        node = self.builder.add(name, inputs, at=self.at, **params)
        reads = Reads.NOTHING
        for each in inputs:
            reads |= self.reads[each]
        self.reads.setdefault(node, reads)
        if name == "constant" and (value := np.asarray(params["value"])).size:
            if value.flat[0] in _SMALL and np.all(value == value.flat[0]):
                self.whole_numbers[node] = int(value.flat[0].real)
        elif (name == "cast" or name in MOVES) and inputs[0] in self.whole_numbers:
            number = self.whole_numbers[inputs[0]]
            self.whole_numbers[node] = min(number, 1) if self.type(node).dtype == bool else number
        return node

    def constant(self, value: Any, dtype: Any = None) -> int:
        return self.add("constant", value=np.asarray(value, dtype))

    def arange(self, start: int, count: int) -> int:
        ends = (self.constant(each, np.int64) for each in (start, start + count, 1))
        return self.add("reshape", self.add("arange", *ends), shape=(count,))

    def type(self, node: int) -> TensorType:
        return self.builder.type_of(node)

    def shape(self, node: int) -> tuple[Any, ...]:
        return self.type(node).shape or ()

    def rank(self, node: int) -> int:
        return len(self.shape(node))

    def index(self, node: int, key: Sequence[Any]) -> int:
        return node if all(item == WHOLE for item in key) else self.add("index", node, key=key)

    def squeezed(self, node: int, labels: Sequence[int] | None = None) -> Labelled:
        """Labels a value's axes, by default with their own numbers."""
        shape = self.shape(node)
        spec = self.type(node)
        if math.prod(size or 1 for size in shape) * spec.dtype.itemsize > _MAX_BYTES:
            raise NotSeparableError("its table would be too large. Use narrower bounds")
        pairs = zip(range(len(shape)) if labels is None else labels, shape, strict=True)
        kept = tuple(label for label, size in pairs if size != 1)
        return Labelled(self.index(node, [0 if size == 1 else WHOLE for size in shape]), kept)

    def aligned(self, part: Labelled, labels: Sequence[int], sizes: Mapping[int, int] = {}) -> int:
        """With an axis for each of `labels`. One that it lacks has size 1, unless in `sizes`."""
        node, order = part.node, [part.labels.index(n) for n in labels if n in part.labels]
        if order != sorted(order):
            node = self.add("transpose", node, axes=order)
        node = self.index(node, [WHOLE if label in part.labels else None for label in labels])
        shape = tuple(map(sizes.get, labels, self.shape(node)))
        if shape == self.shape(node):
            return node
        # Unlike `broadcast`, this works beside an axis of rows.
        spread = self.constant(np.ones([sizes.get(label, 1) for label in labels], np.bool_))
        return self.add("where", spread, node, node)

    def mover(self, op: Op) -> Move:
        """What one of the MOVES does to any part of its operand."""
        before, after = self.shape(op.inputs[0]), op.type.shape or ()
        match op.name:
            case "index":
                return self.indexer(before, op.param("key"))
            case "transpose":
                return _renamer({old: new for new, old in enumerate(op.param("axes"))})
            case "broadcast" if None not in before:
                return lambda part: part.shifted(len(after) - len(before))
        old, new = ([n for n, size in enumerate(shape) if size != 1] for shape in (before, after))
        if op.name == "reshape" and [before[n] for n in old] == [after[n] for n in new]:
            return _renamer(dict(zip(old, new, strict=True)))
        if op.name == "reshape" and None not in before:
            return lambda part: self._reshaped(part, before, after)
        raise NotSeparableError(f"its {op.name} mixes the rows")

    def indexer(self, shape: tuple[Any, ...], key: Sequence[Any]) -> Move:
        items: dict[int, Any] = {}
        names: dict[int, int] = {}
        position = 0
        for item in key:
            if item is not None:
                names[len(items)] = position
                items[len(items)] = _plainest(item, shape[len(items)])
            position += not isinstance(item, int)

        def move(part: Labelled) -> Labelled:
            own = [items.get(label, WHOLE) for label in part.labels]
            kept = (n for n, item in zip(part.labels, own, strict=True) if isinstance(item, tuple))
            return Labelled(self.index(part.node, own), tuple(names.get(n, n) for n in kept))

        return move

    def _reshaped(self, part: Labelled, before: tuple[int, ...], after: Sequence[Any]) -> Labelled:
        added = [label for label in part.labels if label < 0]
        if len(added) == len(part.labels):
            return part
        node = self.aligned(part, [*added, *range(len(before))], dict(enumerate(before)))
        leading = [size or -1 for size in self.shape(node)[: len(added)]]
        node = self.add("reshape", node, shape=(*leading, *after))
        return self.squeezed(node, [*added, *range(len(after))])


def _renamer(names: dict[int, int]) -> Move:
    return lambda part: Labelled(part.node, tuple(names.get(n, n) for n in part.labels))


def _plainest(item: Any, size: int | None) -> Any:
    """One way to write each choice of elements, so that equal choices give one value."""
    if size is None:
        if not (isinstance(item, tuple) and item[0] in (None, 0) and item[1:] in _TO_THE_END):
            raise NotSeparableError("it picks out some of the rows")
        return WHOLE
    if isinstance(item, int):
        return item % size
    picked = range(size)[slice(*item)]
    return picked[0] if len(picked) == 1 else WHOLE if picked == range(size) else item


_TO_THE_END = ((None, None), (None, 1))  # The stop and step of a slice.
