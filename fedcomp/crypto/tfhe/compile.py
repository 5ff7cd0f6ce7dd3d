"""`lower`, and the errors that say what would fit instead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import CohortError, CompileError, FedcompError
from fedcomp.core.types import TensorType
from fedcomp.crypto.tfhe.circuit import Circuit
from fedcomp.crypto.tfhe.lowering.refusal import NotByRows, Refusal, TooLarge
from fedcomp.crypto.tfhe.spec import CircuitSpec, Operand, RowsSpec
from fedcomp.local.tensor import Builder, Op

MAX_CAPACITY = (1 << 20) - 1
# A refusal must stay quick, and a larger trial would take many seconds.
_SIZE_TRIALS, _MOST_TRIAL_ELEMENTS = 3, 3200
_TRIAL_BITS = (24, 12, 8, 6, 4, 2)


def lower(spec: CircuitSpec, capacity: int, *, max_key_bytes: int = 2**30) -> Circuit:
    """Returns the circuit for 1 to `capacity` clients. Every party gets the same one."""
    if not 1 <= capacity <= MAX_CAPACITY:
        raise CohortError(f"A circuit serves from 1 to {MAX_CAPACITY:,} clients, not {capacity:,}.")
    # Labels take no part in equality, and a cached circuit's errors must still use the caller's.
    labels = tuple(operand.label for operand in (*spec.each_operands, *spec.after_operands))
    try:
        return _cached(spec, capacity, max_key_bytes, labels)
    except Refusal as refusal:
        op = refusal.op or next(reversed((spec.after or spec.each).ops), None)
        what = refusal.op.name if refusal.op else spec.each.name
        if isinstance(refusal, TooLarge):
            advice = _size_that_fits(spec, capacity, refusal.excess)
        elif isinstance(refusal, NotByRows):
            advice = ""
        else:
            advice = what_would_fit(spec, capacity, refusal.op)
        message = f"{what} cannot run under FHE: {refusal.reason}.{advice}"
        raise CompileError(message, op.at if op else None) from None


@functools.lru_cache(maxsize=32)
def _cached(spec: CircuitSpec, capacity: int, max_key_bytes: int, labels: object) -> Circuit:
    return Circuit(spec, capacity, max_key_bytes)


def what_would_fit(
    spec: CircuitSpec,
    capacity: int,
    op: Op | None = None,
    fits: Callable[[Circuit], bool] = lambda _: True,
) -> str:
    """Returns a line of advice. Bounds that it names were tried, and do fit."""
    if isinstance(spec, RowsSpec) and (rows := _rows_that_fit(spec, capacity, fits)):
        return f"\nIt would fit with max_rows={rows}."
    operands = _operands_behind(spec, op)
    for changes in _coarser_bounds(operands):
        changed = _with_bounds(spec, changes)
        named = [*dict.fromkeys(f"{operand.label} in {bounds}" for operand, bounds in changes)]
        if not _works(changed, capacity, fits):
            rows = isinstance(changed, RowsSpec) and _rows_that_fit(changed, capacity, fits)
            if not rows:
                continue
            named.append(f"a max_rows of {rows}")
        return f"\nIt would fit with {', and '.join(named)}."
    if unbounded := [operand.label for operand in operands if not operand.is_bounded]:
        return f"\nGive narrow Bounds, with a step, for {' and '.join(dict.fromkeys(unbounded))}."
    if labels := dict.fromkeys(operand.label for operand in operands):
        return f"\nTry narrower Bounds for {' and '.join(labels)}, or fewer clients."
    return ""


def _works(spec: CircuitSpec, capacity: int, fits: Callable[[Circuit], bool]) -> bool:
    try:
        return fits(Circuit(spec, capacity, 0))
    except Refusal:
        return False


def _rows_that_fit(spec: RowsSpec, capacity: int, fits: Callable[[Circuit], bool]) -> int | None:
    def works(rows: int) -> bool:
        return _works(attrs.evolve(spec, max_rows=rows), capacity, fits)

    if not works(1):
        return None
    halves = (spec.max_rows >> shift for shift in range(1, spec.max_rows.bit_length()))
    return next(filter(works, halves), None)


def _size_that_fits(spec: CircuitSpec, capacity: int, excess: float) -> str:
    """Shortens the first axis of the clients' largest tensor. A size that it names was tried."""
    tensors = [o for o in spec.each_operands if o.role == "client" and o.type.is_static]
    largest = max(tensors, key=lambda operand: operand.type.size, default=None)
    if largest is None or not largest.type.shape or isinstance(spec, RowsSpec):
        return ""
    size = old = largest.type.static_shape[0]
    try:
        fields = attrs.asdict(_resized(spec, old, None), recurse=False)
        Circuit(RowsSpec(**fields, max_rows=old * capacity, block_rows=1), capacity, 0)
        return (
            f"\nIt would fit if the size {old:,} in {largest.label} were None: any number of rows."
        )
    except (Refusal, FedcompError):
        pass
    most = old * _MOST_TRIAL_ELEMENTS // max(largest.type.size, 1)
    for _ in range(_SIZE_TRIALS):
        if not (size := min(int(size / excess * 0.98), most)):
            break
        try:
            Circuit(_resized(spec, old, size), capacity, 0)
            return f"\nIt would fit with a size of {size:,} in place of {old:,} in {largest.label}."
        except TooLarge as refusal:
            excess = refusal.excess
        except (Refusal, FedcompError):
            break
    return ""


def _resized(spec: CircuitSpec, old: int, new: int | None) -> CircuitSpec:
    """Raises FedcompError if the program or a range has the old size built in."""

    def resized(operand: Operand) -> Operand:
        shape = operand.type.static_shape
        if shape[:1] != (old,) or (new is None and operand.role != "client"):
            return operand
        spec = TensorType(operand.type.dtype, (new, *shape[1:]))
        if operand.range and not operand.range.fits(spec.dtype, (new or 1, *shape[1:])):
            raise CompileError("Its bounds differ along that axis.")
        return attrs.evolve(operand, type=spec)

    builder, operands = Builder(), tuple(map(resized, spec.each_operands))
    outputs = spec.each.interpret(
        [builder.input(operand.type) for operand in operands],
        lambda op, ids: builder.add(op.name, ids, at=op.at, **dict(op.params)),
    )
    return attrs.evolve(spec, each=builder.finish(spec.each.name, outputs), each_operands=operands)


def _operands_behind(spec: CircuitSpec, op: Op | None) -> list[Operand]:
    operands = [*spec.each_operands, *spec.after_operands]
    if any(op is each for each in spec.each.ops):
        assert op is not None
        first = len(spec.each_operands)
        read = set(op.inputs)
        for number, earlier in reversed(list(enumerate(spec.each.ops, first))):
            if number in read:
                read.update(earlier.inputs)
        operands = [operands[number] for number in sorted(read) if number < first]
    return [o for o in operands if o.role != "cohort" and o.type.dtype.kind in "iuf"]


def _coarser_bounds(operands: list[Operand]) -> Iterator[list[tuple[Operand, Bounds]]]:
    tried = None
    for bits in _TRIAL_BITS:
        changes = [(o, bounds) for o in operands if (bounds := _coarser(o, bits)) is not None]
        if changes and (shown := repr(changes)) != tried:
            tried = shown
            yield changes


def _coarser(operand: Operand, bits: int) -> Bounds | None:
    """The same range in at most `2 ** bits` steps, each a power of two; None for no change."""
    old = operand.range
    if old is None or not operand.is_bounded or not (old.low.size and old.high.size):
        return None
    low, high, finest = float(old.low.min()), float(old.high.max()), float(old.step.min())
    wanted = max((high / 2 - low / 2) / 2 ** (bits - 1), finest)
    step = float(2.0 ** np.ceil(np.log2(wanted)))
    if np.all(old.step == step) or (wanted == finest and old.dtype.kind != "f"):
        return None
    if bits > 12 and wanted > finest:
        return None  # The first trial only moves steps such as 0.1 to a power of two.
    try:
        bounds = Bounds(low, high, step=step)
        bounds.check_type(operand.type)
    except FedcompError:
        return None
    return bounds


def _with_bounds(spec: CircuitSpec, changes: list[tuple[Operand, Bounds]]) -> CircuitSpec:
    ranges = {id(operand): bounds.range_for(operand.type.dtype) for operand, bounds in changes}
    each, after = (
        tuple(attrs.evolve(o, range=ranges[id(o)]) if id(o) in ranges else o for o in operands)
        for operands in (spec.each_operands, spec.after_operands)
    )
    return attrs.evolve(spec, each_operands=each, after_operands=after)
