"""The small programs that intrinsics are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds, Unrounded
from fedcomp.core.errors import BoundsError, CompileError, InvalidValueError, TypeMismatchError
from fedcomp.core.types import DType, TensorType, Type
from fedcomp.core.values import Leaf
from fedcomp.local.program import Program
from fedcomp.local.tensor import TensorProgram, apply_bounds, trace

FLOAT64: DType = np.dtype(np.float64)
_RAISE_THE_LIMIT = (
    "Raise the sum's max_input or bitwidth, or clip the value first with "
    "fc.bounded(value, fc.Bounds(0, limit, clip=True))."
)


def tensor_program_of(program: Program) -> TensorProgram:
    """Raises CompileError if `program` has no such form."""
    lowered = program.to_tensor_program()
    assert isinstance(lowered, TensorProgram)
    return lowered


def draws_at_random(program: Program) -> bool:
    """Tells whether `program`, or one within it, uses `fc.random`."""
    return any(isinstance(part, TensorProgram) and part.first_draw for part in program.walk())


def _require(holds: bool, program: str, *types: Type) -> None:
    if not holds:
        raise TypeMismatchError(f"{program} cannot take {' and '.join(map(str, types))}.")


def _is_real_scalar(spec: TensorType) -> bool:
    return spec.shape == () and spec.dtype.kind in "iuf"


class Builtin(Program):
    is_builtin: ClassVar[bool] = True


@attrs.frozen(eq=False, slots=False)
class BoundsCheck(Builtin):
    """Applies Bounds to one tensor, which errors call `label`."""

    type: TensorType
    bounds: Bounds
    label: str

    def __attrs_post_init__(self) -> None:
        self.bounds.check_type(self.type)
        self._declare(f"bounded[{self.bounds}]", [self.type], [self.type])

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        return [self.limit(inputs[0]).rounded()]

    def limit(self, values: Leaf) -> Unrounded:
        # Only the label tells a secure sum's check from others, as digests cover every field.
        if self.label.startswith("An input of federated_secure_sum"):
            return self.bounds.limit(values, self.label, _RAISE_THE_LIMIT)
        return self.bounds.limit(values, self.label)

    def to_tensor_program(self) -> Program:
        return trace(lambda x: apply_bounds(x[0], self.bounds), [self.type], "bounded")[0]


@attrs.frozen(eq=False, slots=False)
class LimitCheck(Builtin):
    """Checks a secure sum's input against a limit, or a bit width, known only at run time."""

    type: TensorType
    limit: TensorType
    is_bitwidth: bool

    def __attrs_post_init__(self) -> None:
        integers = self.type.dtype.kind in "iu" and self.limit.dtype.kind in "iu"
        _require(integers and self.limit.shape == (), "A secure sum", self.type, self.limit)
        self._declare("check_limit", [self.type, self.limit], [self.type])

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        value, limit = inputs
        highest = highest_input(int(limit), self.is_bitwidth)
        if value.size and (int(value.min()) < 0 or int(value.max()) > highest):
            raise BoundsError(
                f"An input of a secure sum is negative or above its limit. {_RAISE_THE_LIMIT}"
            )
        return [value]

    def to_tensor_program(self) -> Program:
        raise CompileError("A circuit cannot check a limit. Give the secure sum a constant one.")


def highest_input(limit: int, is_bitwidth: bool) -> int:
    if limit < 0:
        raise InvalidValueError("The limit of a secure sum cannot be negative.")
    return int(2 ** min(limit, 64) - 1) if is_bitwidth else limit


@attrs.frozen(eq=False, slots=False)
class Weigh(Builtin):
    """Gives each value times the weight, then the weight, in float64 so that none overflows."""

    values: tuple[TensorType, ...]
    weight: TensorType

    def __attrs_post_init__(self) -> None:
        floats = all(value.dtype.kind == "f" for value in self.values)
        _require(floats and _is_real_scalar(self.weight), "A mean", *self.values, self.weight)
        inputs = [*self.values, self.weight]
        self._declare("weigh", inputs, [TensorType(FLOAT64, spec.shape) for spec in inputs])

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        try:
            with np.errstate(over="raise", invalid="ignore", under="ignore"):
                return [np.asarray(product) for product in _weigh(inputs)]
        except FloatingPointError:
            raise BoundsError("A value times its weight is too large for float64.") from None

    def to_tensor_program(self) -> Program:
        return trace(_weigh, [*self.values, self.weight], self.name)[0]


def _weigh(inputs: Sequence[Leaf]) -> list[Leaf]:
    weight = inputs[-1].astype(FLOAT64)
    return [*(value.astype(FLOAT64) * weight for value in inputs[:-1]), weight]


@attrs.frozen(eq=False, slots=False)
class Divide(Builtin):
    """Turns a float64 sum and the total weight into a mean of type `result`."""

    result: TensorType
    weight: TensorType

    def __attrs_post_init__(self) -> None:
        valid = self.result.dtype.kind == "f" and _is_real_scalar(self.weight)
        _require(valid, "A mean", self.result, self.weight)
        total = TensorType(FLOAT64, self.result.shape)
        self._declare("divide", [total, self.weight], [self.result])

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        if inputs[1] == 0:
            raise InvalidValueError(
                "federated_mean has no weight to divide by: there are no clients, or their "
                "weights add up to zero."
            )
        with np.errstate(invalid="ignore", under="ignore"):
            return [np.asarray(self._divide(inputs))]

    def _divide(self, inputs: Sequence[Leaf]) -> Leaf:
        return (inputs[0] / inputs[1].astype(FLOAT64)).astype(self.result.dtype)

    def to_tensor_program(self) -> Program:
        total = TensorType(FLOAT64, self.result.shape)
        return trace(self._divide, [total, self.weight], self.name)[0]
