"""The steps of a program from one encryption to the one opening of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.types import CLIENTS, DType, EncryptedType, TensorType, tensor_types
from fedcomp.language.flow import Step, Var


class ClearOperand(NamedTuple):
    """What the compiler knows of a value that goes into an encrypted step."""

    type: TensorType
    range: Range | None
    role: str
    label: str


@attrs.frozen(eq=False, slots=False)
class Chain:
    """Encrypt, map each client's value, sum, map the sum, and open. The middle three may lack."""

    encrypt: Step
    each: Step | None
    sum: Step | None
    after: Step | None
    decrypt: Step

    @property
    def steps(self) -> list[Step]:
        every = (self.encrypt, self.each, self.sum, self.after, self.decrypt)
        return [step for step in every if step]

    @property
    def key(self) -> str:
        return str(self.encrypt.params["key"])

    @property
    def at(self) -> Location | None:
        return self.decrypt.at

    @property
    def goes_to_clients(self) -> bool:
        return self.decrypt.params["to"] is CLIENTS

    @property
    def hidden_after(self) -> list[Var]:
        """The server's operands of the map after the sum."""
        return with_role(self.after, "hidden")

    @property
    def client_operands(self) -> list[ClearOperand]:
        operands = operands_of(self.encrypt, self.encrypt.inputs)
        return [operand for operand in operands if operand.role == "client"]

    @property
    def sum_dtypes(self) -> tuple[DType, ...] | None:
        if self.sum is None:
            return None
        total = self.sum.outputs[0].member
        assert isinstance(total, EncryptedType)
        return tuple(tensor.dtype for tensor in total.tensors)


def with_role(step: Step | None, role: str) -> list[Var]:
    if step is None:
        return []
    roles = step.params["roles"]
    values = step.inputs[len(step.inputs) - len(roles) :]
    return [var for var, found in zip(values, roles, strict=True) if found == role]


def operands_of(step: Step, values: Sequence[Var]) -> list[ClearOperand]:
    types, params = tensor_types([var.type for var in values], step.op), step.params
    described = zip(types, params["ranges"], params["roles"], params["labels"], strict=True)
    return [ClearOperand(*description) for description in described]
