"""The rows of a `federated_select` as words of equal length, whatever their tensors are."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedcomp.core.errors import CryptoError, FedcompError, InvalidValueError
from fedcomp.core.types import STRING, TensorType, leaf_types, tensor_types
from fedcomp.core.values import Array, Leaf, check_leaves
from fedcomp.local.composite import Lookup

WORD = np.dtype("<u4")
MAX_KEYS = 2**20
_MAX_TABLE_BYTES = 2**28
_SIZE = np.dtype("<u8")
_PRESENT = b"\x01"
TOO_LARGE = (
    "The table or the keys of federated_select are too large to select from under encryption. "
    'Use fewer, or show the server the keys with allow_clear=["federated_select"].'
)


def list_rows(lookup: Lookup, largest: Array, *others: Leaf) -> Array:
    """One row for each key. Where `select` fails it is all zeros, as perhaps nobody asks for it."""
    if largest >= MAX_KEYS:
        raise InvalidValueError(TOO_LARGE)
    types = tensor_types(leaf_types(lookup.result.element), "federated_select")
    rows, failure, width = [], None, 1
    for key in np.arange(largest + 1, dtype=lookup.keys.dtype).reshape(-1, 1):
        try:
            [[leaves]] = lookup.run([key, largest, *others])
            rows.append(b"".join([_PRESENT, *_to_bytes(types, leaves)]))
        except (FedcompError, LookupError) as error:
            failure = failure or error
            rows.append(b"")
        width = max(width, -(-len(rows[-1]) // WORD.itemsize))
        if width * WORD.itemsize * (int(largest) + 1) > _MAX_TABLE_BYTES:
            raise InvalidValueError(TOO_LARGE)
    if failure and not any(rows):
        raise failure
    padded = b"".join(row.ljust(width * WORD.itemsize, b"\0") for row in rows)
    return np.frombuffer(padded, WORD).reshape(-1, width)


def _to_bytes(types: Sequence[TensorType], leaves: Sequence[Array]) -> Iterator[bytes]:
    for spec, leaf in zip(types, map(np.asarray, leaves), strict=True):
        if not spec.is_static:
            yield np.array([leaf.ndim, *leaf.shape], _SIZE).tobytes()
        if spec.dtype == STRING:
            yield np.array([*map(len, leaf.flat)], _SIZE).tobytes()
            yield from leaf.flat
        else:
            yield leaf.astype(spec.dtype.newbyteorder("<")).tobytes()


def read_row(types: Sequence[TensorType], words: Array) -> list[Leaf]:
    stream = io.BytesIO(words.astype(WORD).tobytes())
    if stream.read(1) != _PRESENT:
        raise InvalidValueError("The function of federated_select fails for one of the keys.")

    def take(dtype: np.dtype[np.generic], count: int) -> Array:
        return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

    def tensor(spec: TensorType) -> Array:
        shape = spec.static_shape if spec.is_static else take(_SIZE, take(_SIZE, 1).item()).tolist()
        size = math.prod(shape)
        if spec.dtype == STRING:
            return np.array([*map(stream.read, take(_SIZE, size).tolist())], object).reshape(shape)
        stored = np.dtype(np.uint8) if spec.dtype == bool else spec.dtype.newbyteorder("<")
        return take(stored, size).astype(spec.dtype).reshape(shape)

    try:
        leaves: list[Leaf] = [tensor(spec) for spec in types]
    except (ValueError, OverflowError):
        raise CryptoError("A selected row does not have the parts of its type.") from None
    check_leaves(types, leaves, "A selected row")
    return leaves
