"""Builds a tensor program from a graph's nodes, working out whatever is constant."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fedcomp.core.location import Location
from fedcomp.core.types import DType, TensorType
from fedcomp.core.values import Array
from fedcomp.local.tensor.builder import Builder
from fedcomp.local.tensor.ops import OPS, storage_dtype

_MAX_FOLDED_SIZE = 2**16


class UnsupportedError(Exception):
    """A node has no tensor form. The message, if any, completes "Gather ..."."""


@attrs.frozen(eq=False)
class Value:
    id: int
    type: TensorType
    constant: Array | None = None
    # The scalars of a shape, of which some may be constant while others are not.
    items: tuple[Value, ...] | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        if self.type.shape is None:
            raise UnsupportedError("on a tensor with an unknown number of axes")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> int:
        size = self.shape[axis]
        if size is None:
            raise UnsupportedError("along an axis of unknown size")
        return size

    def sizes(self) -> list[int]:
        return [self.size(axis) for axis in range(self.rank)]

    def known(self) -> Array:
        if self.constant is None:
            raise UnsupportedError("with a shape, axis or position that is not constant")
        return self.constant

    def integers(self) -> list[int]:
        return [int(item) for item in self.known().flat]

    def integer(self) -> int:
        (item,) = self.integers()
        return item


class Emitter:
    """Called with an operation's name. A Python number takes the last Value operand's dtype."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.at: Location | None = None

    def __call__(self, name: str, *operands: Value | float, **params: Any) -> Value:
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        id = self.builder.add(name, [x.id for x in values], at=self.at, **params)
        result = self.builder.type_of(id)
        constants = [x.constant for x in values if x.constant is not None]
        is_small = result.is_static and result.size <= _MAX_FOLDED_SIZE
        if len(constants) < len(values) or not is_small:
            return Value(id, result)
        with np.errstate(all="ignore"):
            return self.constant(OPS[name].evaluate(*constants, **params), result.dtype)

    def input(self, spec: TensorType) -> Value:
        return Value(self.builder.input(spec), spec)

    def constant(self, value: Any, dtype: DType) -> Value:
        array = np.asarray(value, storage_dtype(dtype))
        id = self.builder.add("constant", at=self.at, value=array)
        return Value(id, self.builder.type_of(id), array)

    def cast(self, x: Value, dtype: Any) -> Value:
        return self("cast", x, dtype=np.dtype(dtype))

    def index(self, x: Value, axis: int, item: Any) -> Value:
        """Indexes one axis with an int or (start, stop, step), or adds one with None."""
        key: list[Any] = [(None, None, 1)] * x.rank
        key[axis : axis + (item is not None)] = [item]
        return self("index", x, key=tuple(key))
