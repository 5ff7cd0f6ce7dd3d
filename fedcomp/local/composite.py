"""Programs that call other programs: straight-line routines, and loops over sequences."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import BoundsError, TypeMismatchError
from fedcomp.core.types import (
    SequenceType,
    StructType,
    TensorType,
    Type,
    all_assignable,
    leaf_types,
    tensor_types,
)
from fedcomp.core.values import Array, Leaf
from fedcomp.local.program import Program
from fedcomp.local.totals import Total


def _check_call(program: Program, arguments: Sequence[Type]) -> None:
    if not all_assignable(program.input_types, arguments):
        raise TypeMismatchError(
            f"{program.name} takes {StructType(program.input_types)}, not {StructType(arguments)}."
        )


def _check_result(program: Program, expected: Sequence[Type]) -> None:
    if not all_assignable(expected, program.output_types):
        raise TypeMismatchError(
            f"{program.name} gives {StructType(program.output_types)}, not {StructType(expected)}."
        )


@attrs.frozen(eq=False, slots=False)
class Routine(Program):
    """Calls programs in turn. Values are numbered: inputs, constants, then each call's outputs."""

    input_types: tuple[Type, ...]
    constants: tuple[Array, ...]
    calls: tuple[tuple[Program, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __attrs_post_init__(self) -> None:
        types = [*self.input_types, *(TensorType(c.dtype, c.shape) for c in self.constants)]

        def types_of(numbers: tuple[int, ...]) -> list[Type]:
            if not all(0 <= number < len(types) for number in numbers):
                raise TypeMismatchError("A routine uses a value before it has one.")
            return [types[number] for number in numbers]

        for program, operands in self.calls:
            _check_call(program, types_of(operands))
            types += program.output_types
        names = dict.fromkeys(program.name for program in self.parts())
        self._declare(f"routine({', '.join(names)})", self.input_types, types_of(self.outputs))

    def parts(self) -> tuple[Program, ...]:
        return tuple(program for program, _ in self.calls)

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        values = [*inputs, *self.constants]
        for program, operands in self.calls:
            values += program.run([values[number] for number in operands])
        return [values[number] for number in self.outputs]


@attrs.frozen(eq=False, slots=False)
class SequenceMap(Program):
    """Takes a sequence and the values that `body` captures; `body` takes an element and those."""

    body: Program
    source: SequenceType
    result: SequenceType

    def __attrs_post_init__(self) -> None:
        element = leaf_types(self.source.element)
        captured = self.body.input_types[len(element) :]
        _check_call(self.body, [*element, *captured])
        _check_result(self.body, leaf_types(self.result.element))
        self._declare(f"sequence_map({self.body.name})", [self.source, *captured], [self.result])

    def parts(self) -> tuple[Program, ...]:
        return (self.body,)

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        mapped = []
        for element in inputs[0]:
            raise_if_cancelled()
            mapped.append(self.body.run([*element, *inputs[1:]]))
        return [mapped]


@attrs.frozen(eq=False, slots=False)
class SequenceReduce(Program):
    """Takes a sequence, a state and captured values; `body` takes a state, an element and those."""

    body: Program
    source: SequenceType

    def __attrs_post_init__(self) -> None:
        width, element = len(self.body.output_types), leaf_types(self.source.element)
        state = self.body.input_types[:width]
        captured = self.body.input_types[width + len(element) :]
        _check_call(self.body, [*self.body.output_types, *element, *captured])
        name = f"sequence_reduce({self.body.name})"
        self._declare(name, [self.source, *state, *captured], state)

    def parts(self) -> tuple[Program, ...]:
        return (self.body,)

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        end = 1 + len(self.output_types)
        state = list(inputs[1:end])
        for element in inputs[0]:
            raise_if_cancelled()
            state = self.body.run([*state, *element, *inputs[end:]])
        return state


@attrs.frozen(eq=False, slots=False)
class SequenceSum(Program):
    source: SequenceType

    def __attrs_post_init__(self) -> None:
        self._declare("sequence_sum", [self.source], summable(self.source.element, "sequence_sum"))

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        totals = [Total(spec) for spec in tensor_types(self.output_types, self.name)]
        for element in inputs[0]:
            for total, leaf in zip(totals, element, strict=True):
                total.add(leaf)
        return [total.result() for total in totals]


@attrs.frozen(eq=False, slots=False)
class Lookup(Program):
    """Takes keys, the largest key allowed, and the other inputs of `select`, for each key."""

    select: Program
    keys: TensorType
    key_position: int
    result: SequenceType

    def __attrs_post_init__(self) -> None:
        key, position = TensorType(self.keys.dtype), self.key_position
        before, after = self.select.input_types[:position], self.select.input_types[position + 1 :]
        if key.dtype.kind not in "iu" or self.keys.shape is None or len(self.keys.shape) != 1:
            raise TypeMismatchError(f"Keys are a vector of integers, not {self.keys}.")
        _check_call(self.select, [*before, key, *after])
        _check_result(self.select, leaf_types(self.result.element))
        self._declare(
            f"lookup({self.select.name})", [self.keys, key, *before, *after], [self.result]
        )

    def parts(self) -> tuple[Program, ...]:
        return (self.select,)

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        keys, largest, *rest = inputs
        before, after = rest[: self.key_position], rest[self.key_position :]
        if keys.size and (keys.min() < 0 or keys.max() > largest):
            raise BoundsError("A key of federated_select is negative or above max_key.")
        return [[self.select.run([*before, np.asarray(key), *after]) for key in keys]]


def summable(
    spec: Type, intrinsic: str, kinds: str = "iufc", noun: str = "numbers"
) -> tuple[TensorType, ...]:
    """Returns the tensors of `spec`, which must be of fixed shape and of the given dtype kinds."""
    tensors = tensor_types(leaf_types(spec), intrinsic)
    for tensor in tensors:
        if tensor.dtype.kind not in kinds:
            raise TypeMismatchError(
                f"{intrinsic} takes {noun}, but its argument holds {tensor}.\n"
                "Convert it in a local computation first."
            )
        if not tensor.is_static:
            raise TypeMismatchError(
                f"{intrinsic} needs every value to have the same shape, but {tensor} has an "
                "unknown size.\nGive it a fixed shape, or reduce it in a local computation first."
            )
    return tensors
