"""What a document may hold, and what it may cost to read. docs/format.md states each limit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fedcomp.core.errors import FormatError
from fedcomp.core.types import EncryptedType, StructType, TensorType, Type

MAX_TABLE_BYTES = 16 * 2**20
MAX_DATA_BYTES = 64 * 2**30
MAX_ITEMS = 1_000_000
MAX_TEXT = 4096
MAX_RANK = 32
MAX_CELLS = 2**40
MAX_NESTING = 64
MAX_TYPE_PARTS = 250_000
MAX_NODES = 10_000_000
MAX_SEQUENCE_TENSORS = 4_000_000

# A step is about one part of a type compared, or this many bytes copied.
BYTES_PER_STEP = 64
BASE_STEPS = 2_000_000
STEPS_PER_TABLE_BYTE = 32
MAX_TABLE_STEPS = 50_000_000
DATA_BYTES_PER_STEP = 2


def require_at_most(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise FormatError(f"The limit on {what} is {limit:,}, and this is over it.")


def check_shape(sizes: Sequence[int | None]) -> None:
    require_at_most(len(sizes), MAX_RANK, "a tensor's axes")
    # An empty axis must not excuse the others: summing over it gives all their cells.
    require_at_most(math.prod(abs(size or 1) for size in sizes), MAX_CELLS, "a tensor's cells")


class Budget:
    """Keeps the work of reading in proportion to a document's size, however its parts are shared.

    Steps are spent before the work that they stand for is done.
    """

    def __init__(self, table_bytes: int, data_bytes: int) -> None:
        for_table = min(STEPS_PER_TABLE_BYTE * table_bytes, MAX_TABLE_STEPS)
        self._steps = BASE_STEPS + for_table + data_bytes // DATA_BYTES_PER_STEP
        self._spent = self._items = 0
        # By `id`. Holding the type keeps its id from being reused.
        self._measured: dict[int, tuple[Type, int, int]] = {}

    def spend(self, steps: int) -> None:
        self._spent += steps
        require_at_most(self._spent, self._steps, "the steps to read a document of this size")

    def count(self, items: int) -> None:
        self._items += items
        require_at_most(self._items, MAX_ITEMS, "entries, operations, phases and actions")

    def parts_of(self, spec: Type) -> int:
        """Returns the size of a type with every shared part written out, if within the limits."""
        return self._measure(spec)[1]

    def _measure(self, spec: Type) -> tuple[Type, int, int]:
        if id(spec) not in self._measured:
            children = spec.tensors if isinstance(spec, EncryptedType) else spec.children()
            inner = [self._measure(child) for child in children]
            parts = 1 + _own_length(spec) // BYTES_PER_STEP + sum(size for _, size, _ in inner)
            depth = 1 + max((depth for _, _, depth in inner), default=0)
            require_at_most(depth, MAX_NESTING, "the nesting of a type")
            require_at_most(parts, MAX_TYPE_PARTS, "the parts of a type")
            self._measured[id(spec)] = (spec, parts, depth)
            # Cached from the bottom up, these never recurse far.
            _ = spec.digest, spec.kinds
        return self._measured[id(spec)]


def _own_length(spec: Type) -> int:
    if isinstance(spec, StructType):
        return sum(len(name or "") for name in spec.names)
    if isinstance(spec, EncryptedType):
        return len(spec.key)
    return 8 * len(spec.shape or ()) if isinstance(spec, TensorType) else 0
