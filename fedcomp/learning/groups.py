"""Weights that a round treats alike, as one flat vector, and traced arithmetic on such vectors."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import BFLOAT16, ArraysCodec, Vector, flat_tree
from fedcomp.learning.arrays import Array, Arrays

WEIGHTS = "weights"
_NAMED_IN_ERRORS = 3


class Role(enum.StrEnum):
    STEPPED = "stepped"
    AVERAGED = "averaged"
    LOCAL = "local"
    FROZEN = "frozen"


@attrs.frozen(eq=False, slots=False)
class Group:
    """The tensors in `vector` are in order of size, so those of one size form a matrix.

    A program then needs a few operations for each size, and none for each tensor. `bounds` are the
    user's, and `work` is the dtype of the arithmetic on an update.
    """

    role: Role
    vector: Vector
    bounds: fc.Bounds | None
    work: np.dtype[Any]

    @property
    def label(self) -> str:
        names = list(self.vector.shapes)
        if len(names) > _NAMED_IN_ERRORS:
            names[_NAMED_IN_ERRORS - 1 :] = [f"one of {len(names) - _NAMED_IN_ERRORS + 1} more"]
        return " or ".join(names)

    @property
    def slot_dtype(self) -> np.dtype[Any]:
        return np.promote_types(self.vector.storage, np.float32)

    @functools.cached_property
    def sizes(self) -> np.ndarray[Any, Any]:
        return np.array([math.prod(shape) for shape in self.vector.shapes.values()])

    def _matrices(self, flat: Any) -> Iterator[tuple[slice, Any]]:
        """Yields the positions of the tensors of one size, and a matrix with a row for each."""
        first = start = 0
        for size, same in itertools.groupby(self.sizes.tolist()):
            count = len(list(same))
            matrix = flat[start : start + count * size].reshape(count, size)
            yield slice(first, first + count), matrix
            first, start = first + count, start + count * size

    def reduce_tensors(self, flat: Any, reduce_rows: Callable[[Any], Any]) -> Any:
        """Gives one number for each tensor, which is 0 for an empty one."""
        return _joined(
            [
                reduce_rows(matrix) if matrix.shape[1] else matrix.sum(axis=1)
                for _, matrix in self._matrices(flat)
            ]
        )

    def map_tensors(self, flat: Any, numbers: Any, function: Callable[[Any, Any], Any]) -> Any:
        """Applies an elementwise `function` to each tensor and that tensor's entry in `numbers`."""
        parts = (function(matrix, numbers[rows, None]) for rows, matrix in self._matrices(flat))
        return _joined([part.reshape(part.shape[0] * part.shape[1]) for part in parts])

    def join(self, tensors: Mapping[str, Any]) -> Any:
        sizes = zip(self.vector.shapes, self.sizes.tolist(), strict=True)
        return _joined([tensors[name].reshape(size) for name, size in sizes])

    def difference(self, after: Any, before: Any) -> Any:
        """What training changed. `train` was given a bfloat16 weight rounded from `before`."""
        before = before.astype(self.work)
        if self.vector.dtype == BFLOAT16:
            exponent = np.floor(np.log2(np.maximum(np.abs(before), 2.0**-126)).astype(np.float64))
            spacing = np.exp2(exponent - 7).astype(self.work)
            before = np.rint(before / spacing) * spacing
        return after.astype(self.work) - before


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def variable_key(kind: str, name: str) -> str:
    """`kind` is WEIGHTS or a slot, and `name` is that of a weight or of a group."""
    return f"{kind}/{name}"


@attrs.frozen(eq=False, slots=False)
class Variables:
    """What a party holds: in a state, an array for each weight; in a round, a vector a group."""

    vectors: dict[str, Vector] = attrs.field(factory=dict)
    initial: Arrays = attrs.field(factory=dict)

    @classmethod
    def of(cls, kind: str, key: str, group: Group, initial: Arrays) -> Variables:
        arrays = {variable_key(kind, name): initial[name] for name in group.vector.shapes}
        dtype = next(iter(arrays.values())).dtype.name
        vector = Vector(dtype, {name: array.shape for name, array in arrays.items()})
        return cls({variable_key(kind, key): vector}, arrays)

    @classmethod
    def merged(cls, parts: Iterable[Variables]) -> Variables:
        return functools.reduce(operator.or_, parts, cls())

    def __or__(self, other: Variables) -> Variables:
        return Variables(self.vectors | other.vectors, self.initial | other.initial)

    def __bool__(self) -> bool:
        return bool(self.vectors)

    @functools.cached_property
    def codec(self) -> ArraysCodec:
        return ArraysCodec(self.vectors, flat_tree(list(self.initial)))

    def pack(self, arrays: Mapping[str, Any]) -> Arrays:
        return {key: _packed(vector, arrays) for key, vector in self.vectors.items()}

    def unpack(self, vectors: Mapping[str, Any]) -> Arrays:
        """Returns views of those of its vectors that are given."""
        parts = (self.vectors[key].split(flat) for key, flat in dict(vectors).items())
        return {name: array for part in parts for name, array in part.items()}


def _packed(vector: Vector, arrays: Mapping[str, Any]) -> Array:
    """Arrays that `unpack` gave are views of their vector, which then need not be copied."""
    flat = getattr(arrays[next(iter(vector.shapes))], "base", None)
    if isinstance(flat, np.ndarray) and flat.shape == (vector.size,):
        parts = vector.split(flat).items()
        if all(
            part.__array_interface__ == arrays[name].__array_interface__ for name, part in parts
        ):
            return flat
    return vector.join(arrays, "The state")
