"""`lower`, and the errors that say what would fit instead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import CohortError, CompileError, FedcompError
from fedcomp.crypto.tfhe.circuit import Circuit
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, TooLarge
from fedcomp.crypto.tfhe.spec import CircuitSpec, Operand
from fedcomp.local.tensor import Op

MAX_CAPACITY = (1 << 20) - 1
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
        search = not isinstance(refusal, TooLarge)
        advice = what_would_fit(spec, capacity, refusal.op) if search else ""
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
    operands = _operands_behind(spec, op)
    for changes in _coarser_bounds(operands):
        try:
            if not fits(Circuit(_with_bounds(spec, changes), capacity, 0)):
                continue
        except Refusal:
            continue
        named = dict.fromkeys(f"{operand.label} in {bounds}" for operand, bounds in changes)
        return f"\nIt would fit with {', and '.join(named)}."
    if unbounded := [operand.label for operand in operands if not operand.is_bounded]:
        return f"\nGive narrow Bounds, with a step, for {' and '.join(dict.fromkeys(unbounded))}."
    if labels := dict.fromkeys(operand.label for operand in operands):
        return f"\nTry narrower Bounds for {' and '.join(labels)}, or fewer clients."
    return ""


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
