"""Equality and hashing by content, the same in every process."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

ADDED_LATER = {"added later": True}


class Structural:
    """Base for `@attrs.frozen(eq=False, slots=False)` classes that compare by digest.

    The digest covers the class's name and each field not marked `eq=False`. Stored computations
    keep their hash from release to release, so renaming such a class or reordering its fields is
    a change of format. A class can keep an earlier name in `stored_name`, and a field whose `eq` is
    a function is covered by that function's result. A field with the metadata `ADDED_LATER` is left
    out while it has its default.
    """

    @functools.cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        _feed_fields(hasher.update, self)
        return hasher.digest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structural) and self.digest == other.digest)

    def __hash__(self) -> int:
        return int.from_bytes(self.digest[:7], "big")


def digest_of(value: object) -> bytes:
    """Returns the SHA-256 of nested tuples, attrs instances, arrays and Python scalars."""
    hasher = hashlib.sha256()
    _feed(hasher.update, value)
    return hasher.digest()


def frozen_array(value: Any, dtype: Any = None) -> np.ndarray[Any, Any]:
    """Returns a read-only copy, so that a digest taken of it stays true."""
    array = np.array(value, dtype, order="C")
    array.flags.writeable = False
    return array


@functools.lru_cache(maxsize=512)
def _covered(kind: Any) -> tuple[bytes, list[Any], bool]:
    """A class's name, the fields that its digest covers, and whether any can be left out."""
    fields = [field for field in attrs.fields(kind) if field.eq and field.init]
    name = getattr(kind, "stored_name", kind.__name__)
    return name.encode(), fields, any(field.metadata for field in fields)


def _feed_fields(write: Callable[[bytes | memoryview], None], instance: Any) -> None:
    name, fields, may_leave_out = _covered(instance.__class__)
    if may_leave_out:
        fields = [field for field in fields if not _is_left_out(field, instance)]
    write(b"o%d:%s;" % (len(fields), name))
    for field in fields:
        value = getattr(instance, field.name)
        _feed(write, field.eq_key(value) if field.eq_key else value)


def _is_left_out(field: attrs.Attribute[Any], instance: Any) -> bool:
    return field.metadata == ADDED_LATER and getattr(instance, field.name) == field.default


def _feed(write: Callable[[bytes | memoryview], None], value: object) -> None:
    if type(value) is bytes:  # These are the commonest, in a protocol's messages.
        write(b"b%d:" % len(value))
        write(value)
    elif type(value) is str:
        text = value.encode()
        write(b"s%d:%s" % (len(text), text))
    elif type(value) is int:
        write(b"n%d;" % value)
    elif isinstance(value, tuple):
        write(b"(%d:" % len(value))
        for item in value:
            _feed(write, item)
    elif isinstance(value, Structural):
        write(b"#" + value.digest)
    elif isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        write(b"a")
        if array.dtype == object:
            content: object = tuple(array.flat)
        else:  # A view, since an array may be a whole model.
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        _feed(write, (array.dtype, array.shape, content))
    elif isinstance(value, enum.Enum):
        write(b"e%s;" % value.name.encode())
    elif isinstance(value, (str, bytes, memoryview)):
        data = value.encode() if isinstance(value, str) else value
        write(b"%s%d:" % (b"s" if isinstance(value, str) else b"b", len(data)))
        write(data)
    elif value is None or isinstance(value, (bool, int, float)):
        write(b"n%r;" % (value,))
    elif isinstance(value, np.dtype):
        write(b"d%s;" % value.str.encode())
    elif attrs.has(type(value)):
        _feed_fields(write, value)
    else:
        raise TypeError(f"A {type(value).__name__} has no structural digest.")
