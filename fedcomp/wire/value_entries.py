"""The entries of users' nested values, and of the constants that parameters hold."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import FormatError
from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.types import Placement, TensorType, Type, is_plain_data, leaf_types
from fedcomp.core.values import Leaf, check_leaves, infer_type, to_leaves, unnest
from fedcomp.wire.schema import values_pb2 as pb
from fedcomp.wire.table import (
    Reader,
    Writer,
    broadcast_cells,
    checked_text,
    reads,
    shown_text,
    writes,
)
from fedcomp.wire.tensor_entries import append_leaf
from fedcomp.wire.type_entries import read_dtype, read_placement, write_dtype, write_placement

# What a parameter of an operation or an intrinsic may be, besides a program or a type.
CONSTANT = (type(None), int, float, str, np.dtype, np.ndarray, Placement, Bounds, Range, tuple)


@attrs.frozen(eq=False, repr=False)
class Value:
    """A user's nested containers of tensors, flattened."""

    type: Type
    leaves: list[Leaf]

    @classmethod
    def of(cls, value: Any) -> Value:
        spec, _ = unnest(value, _lossless_type)
        return cls(spec, to_leaves(value, spec))


def _lossless_type(leaf: Any) -> Type:
    """A literal in a program takes 32 bits, but saving must not round."""
    if type(leaf) is int:
        return TensorType(np.int64 if leaf < 2**63 else np.uint64)
    return TensorType(np.float64) if type(leaf) is float else infer_type(leaf)


@writes(Value)
def _write_value(writer: Writer, value: Value) -> pb.Value:
    spec = writer.put(value.type)
    return pb.Value(type=spec, leaves=[append_leaf(writer, leaf) for leaf in value.leaves])


@reads(pb.Value)
def _read_value(reader: Reader, message: pb.Value) -> Value:
    spec, leaves = reader.get(message.type, Type), reader.get_all(message.leaves, np.ndarray | list)
    if not is_plain_data(spec):
        raise FormatError("A value is made of tensors, structs and sequences.")
    types = leaf_types(spec)
    for leaf_type, leaf in zip(types, leaves, strict=False):
        if isinstance(leaf, list) and leaf:
            # An element's empty structs take no data, but each is built.
            empty = reader.budget.parts_of(leaf_type) - 2 * len(leaf[0]) - 2
            reader.budget.spend(len(leaf) * max(0, empty))
    check_leaves(types, leaves, "The value")
    return Value(spec, list(leaves))


@writes(bool, int, float, str, np.dtype, Placement)
def _write_scalar(_: Writer, value: Any) -> pb.Scalar:
    match value:
        case bool():
            return pb.Scalar(boolean=value)
        case int():
            return pb.Scalar(integer=value)
        case float():
            return pb.Scalar(real=value)
        case str():
            return pb.Scalar(text=value)
        case Placement():
            return pb.Scalar(placement=write_placement(value))
    return pb.Scalar(dtype=write_dtype(value))


@reads(pb.Scalar)
def _read_scalar(_: Reader, message: pb.Scalar) -> Any:
    match field := message.WhichOneof("value"):
        case None:
            raise FormatError("It holds nothing.")
        case "text":
            return checked_text(message.text)
        case "dtype":
            return read_dtype(message.dtype)
        case "placement":
            return read_placement(message.placement)
    return getattr(message, field)


@writes(tuple)
def _write_tuple(writer: Writer, items: tuple[Any, ...]) -> pb.Tuple:
    return pb.Tuple(items=writer.put_all(items))


@reads(pb.Tuple)
def _read_tuple(reader: Reader, message: pb.Tuple) -> tuple[Any, ...]:
    return reader.get_all(message.items, CONSTANT)


@writes(Bounds)
def _write_bounds(writer: Writer, bounds: Bounds) -> pb.Bounds:
    low, high, step = writer.put_all([bounds.low, bounds.high, bounds.step])
    return pb.Bounds(low=low, high=high, step=step, clip=bounds.clip)


@reads(pb.Bounds)
def _read_bounds(reader: Reader, message: pb.Bounds) -> Bounds:
    low, high, step = _read_ends(reader, message)
    return Bounds(low, high, step=step, clip=message.clip)


@writes(Range)
def _write_range(writer: Writer, known: Range) -> pb.Range:
    low, high, step = writer.put_all([known.low, known.high, known.step])
    return pb.Range(low=low, high=high, step=step)


@reads(pb.Range)
def _read_range(reader: Reader, message: pb.Range) -> Range:
    low, high, step = _read_ends(reader, message)
    if step is None:
        raise FormatError("A range needs a step.")
    return Range(low, high, step)


def _read_ends(reader: Reader, message: pb.Bounds | pb.Range) -> tuple[Any, Any, Any]:
    low, high = reader.get_all([message.low, message.high], np.ndarray)
    step = reader.optional(message.step, np.ndarray)
    parts = [part for part in (low, high, step) if part is not None]
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise FormatError("Its ends and its step must be real numbers.")
    reader.budget.spend(broadcast_cells(*parts) // 4)
    try:
        np.broadcast_shapes(*(part.shape for part in parts))
    except ValueError:
        raise FormatError("Its ends and its step differ in shape.") from None
    return low, high, step


@writes(Location)
def _write_location(_: Writer, at: Location) -> pb.Location:
    file, function, source = map(shown_text, (at.file, at.function, at.source))
    return pb.Location(file=file, line=max(0, at.line or 0), function=function, source=source)


@reads(pb.Location)
def _read_location(_: Reader, message: pb.Location) -> Location:
    file, function, source = map(shown_text, (message.file, message.function, message.source))
    return Location(file, message.line, function, source)
