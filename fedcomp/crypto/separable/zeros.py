"""Finds where the sign of a zero can change a result, as in `t / np.round(x) > 0`.

A count of steps cannot tell -0 from +0, so a table takes such a value's sign as a second key.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.crypto.separable.graph import MOVES
from fedcomp.local.tensor import Op, TensorProgram

# The operands whose zero's sign can change more than the sign of another zero.
_SHOWN_BY = {"divide": [1], "floor_divide": [1], "copysign": [1], "arctan2": [0, 1], "power": [0]}
# NumPy starts a sum from +0.
_NEVER_NEGATIVE_ZERO = frozenset({"abs", "exp", "sum", "matmul"})
# These give -0 only from an operand whose sign bit is set.
_KEEP_SIGNS = MOVES | {
    *("add", "subtract", "multiply", "floor", "ceil", "rint", "trunc", "sqrt", "cast", "bounded"),
    *("where", "minimum", "maximum", "min", "max", "concatenate", "take"),
}


class Zeros:
    """`may_be_negative` and `whose_sign_matters` hold the numbers of a program's values."""

    def __init__(self, program: TensorProgram, ranges: Sequence[Range | None]) -> None:
        """`ranges` has one for each value."""
        self._ranges, first = ranges, len(program.input_types)
        self.may_be_negative = set(filter(self._may_be_zero, range(first)))
        ops = list(enumerate(program.ops, first))
        for node, op in ops:
            if self._may_be_zero(node) and self._may_give_negative_zero(op):
                self.may_be_negative.add(node)
        self.whose_sign_matters: set[int] = set()
        for node, op in reversed(ops):
            read = op.inputs if node in self.whose_sign_matters else self._shown_by(op)
            self.whose_sign_matters |= self.may_be_negative.intersection(read)

    def _may_be_zero(self, node: int) -> bool:
        if (known := self._ranges[node]) is None or known.dtype.kind != "f":
            return False
        return bool(np.any((known.low <= 0) & (known.high >= 0)))

    def _may_be_below_zero(self, node: int) -> bool:
        known = self._ranges[node]
        return known is None or bool(np.any(known.low < 0))

    def _may_give_negative_zero(self, op: Op) -> bool:
        if op.name == "constant":
            return bool(np.signbit(op.param("value")[op.param("value") == 0]).any())
        if op.name == "cast" and (known := self._ranges[op.inputs[0]]) and known.dtype.kind != "f":
            return False
        is_rounded = op.name == "bounded" and op.param("bounds").step is not None
        if is_rounded or op.name in _NEVER_NEGATIVE_ZERO:
            return False
        return op.name not in _KEEP_SIGNS or any(
            node in self.may_be_negative or self._may_be_below_zero(node) for node in op.inputs
        )

    def _shown_by(self, op: Op) -> list[int]:
        if op.name == "power" and not self._may_be_below_zero(op.inputs[1]):
            return []
        return [op.inputs[position] for position in _SHOWN_BY.get(op.name, ())]
