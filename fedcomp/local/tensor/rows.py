"""Finds the programs that only add up something of each row, such as a model's Hessian.

They can run on a block of rows at a time. That is quicker, since a block stays in the processor's
cache, and it needs no copies of the whole table.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fedcomp.core.types import TensorType
from fedcomp.local.tensor.ops import OPS

_EVERY_ROW = (None, None, None)


class Stage(enum.Enum):
    BEFORE = "needs no rows"
    ROWS = "has an entry for each row, from that row alone"
    TOTAL = "adds up over the rows"
    AFTER = "needs a total"


class _Op(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> TensorType: ...
    def param(self, name: str) -> Any: ...


def has_rows(spec: TensorType) -> bool:
    return bool(spec.shape and spec.shape[0] is None and None not in spec.shape[1:])


def stages_of(inputs: Sequence[TensorType], ops: Sequence[_Op]) -> list[Stage] | None:
    """The stage of each value, given inputs of one length. None if an op needs the rows at once."""
    if not all(spec.is_static or has_rows(spec) for spec in inputs):
        return None
    types = [*inputs, *(op.type for op in ops)]
    stages = [Stage.ROWS if has_rows(spec) else Stage.BEFORE for spec in inputs]
    for op in ops:
        found = {stages[index] for index in op.inputs}
        needs_total = bool(found & {Stage.TOTAL, Stage.AFTER})
        if Stage.ROWS not in found:
            stage = Stage.AFTER if needs_total else Stage.BEFORE
        elif not needs_total and (on_rows := _stage_on_rows(op, [types[i] for i in op.inputs])):
            stage = on_rows
        else:
            return None
        # So an unknown size always is the number of rows.
        if (op.type.shape or ()).count(None) != (stage is Stage.ROWS) or op.type.shape is None:
            return None
        stages.append(stage)
    return stages


def keeps_rows_apart(op: _Op, operands: list[TensorType]) -> bool:
    """Tells whether each row of the result comes from the same row of the operands alone."""
    has_one_axis = all((spec.shape or ()).count(None) <= 1 for spec in (op.type, *operands))
    return has_one_axis and _stage_on_rows(op, operands) is Stage.ROWS


def _row_axis(spec: TensorType) -> int | None:
    """Counts from the end, as broadcasting does."""
    shape = spec.shape or ()
    return shape.index(None) - len(shape) if None in shape else None


def _stage_on_rows(op: _Op, operands: list[TensorType]) -> Stage | None:
    axes, first = [*map(_row_axis, operands)], operands[0].shape or ()
    # In a narrower float, the order of adding would show in the result.
    total = Stage.TOTAL if op.type.dtype.kind in "iu" or op.type.dtype == np.float64 else None
    if OPS[op.name].elementwise:
        return Stage.ROWS if set(axes) - {None} == {_row_axis(op.type)} else None
    match op.name:
        case "transpose":
            return Stage.ROWS
        case "index":
            item = [item for item in op.param("key") if item is not None][first.index(None)]
            return Stage.ROWS if item == _EVERY_ROW else None
        case "sum":
            return total if first.index(None) in op.param("axes") else Stage.ROWS
        case "matmul" if all(len(spec.shape or ()) <= 2 for spec in operands):
            if axes == [-1, -len(operands[1].shape or ())]:
                return total
            return Stage.ROWS if axes == [-2, None] else None
    return None
