"""Aggregates of values in the clear: sums, folds, and answers to each client's own request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.types import (
    StructType,
    TensorType,
    Type,
    all_assignable,
    leaf_types,
    tensor_types,
)
from fedcomp.core.values import Leaf
from fedcomp.language.flow import Step
from fedcomp.local.composite import Lookup, summable
from fedcomp.local.program import Program
from fedcomp.local.totals import Total
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import Command, Effect, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Running, Tensors, TensorsForEachClient, expand
from fedcomp.plans.payloads import PerParty, Rows
from fedcomp.plans.plan import Operand
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import select_rows
from fedcomp.protocols.interface import Job, Protocol


class _Addend(TensorType):
    """A float may be added into a wider total."""

    def is_assignable_from(self, other: Type) -> bool:
        if not isinstance(other, TensorType) or other.shape != self.shape:
            return False
        return other.dtype == self.dtype or (other.dtype.kind == "f" and self.dtype == np.float64)


def _state_types(program: Program) -> Sequence[Type]:
    state = program.input_types[: len(program.output_types)]
    if not all_assignable(state, program.output_types):
        raise TypeMismatchError("Its program changes the state's type.")
    return state


_ADDENDS = Tensors(lambda totals: [_Addend(t.dtype, t.shape) for t in summable(totals, "A sum")])
_TOTALS = Tensors(lambda totals: summable(totals, "A sum"))
_STATE = Tensors(_state_types)
_FOLDED = Tensors(lambda program: program.input_types[len(program.output_types) :])
_REQUESTS = Tensors(lambda program: program.input_types)
_ANSWERS = TensorsForEachClient(lambda program: program.output_types)
TABLE = Tensors(lambda _: [TensorType(select_rows.WORD, [None, None])])


@command(
    Role.SERVER,
    target=Type,
    gives=[Running([_ADDENDS], [_TOTALS])],
    effects=Effect.MERGES,
    says="starts a sum in the clear",
)
def start_clear_sum(frame: Frame, totals: Type) -> list[Aggregator]:
    return [_Sum(totals)]


@command(
    Role.SERVER,
    target=Program,
    takes=[_STATE],
    gives=[Running([_FOLDED], [_STATE])],
    says="starts to fold the clients' values, in the clear",
)
def start_fold(frame: Frame, program: Program, *zero: Leaf) -> list[Aggregator]:
    return [_Fold(program, list(zero))]


@command(
    Role.SERVER,
    target=Program,
    gives=[Running([_REQUESTS], [_ANSWERS])],
    says="starts to answer each client's request, in the clear",
)
def start_serving(frame: Frame, program: Program) -> list[Aggregator]:
    return [_Serving(program)]


@command(
    Role.SERVER,
    target=Lookup,
    takes=[Tensors(lambda lookup: lookup.input_types[1:])],
    gives=[TABLE],
    says="works out the row for every key of a selection",
)
def list_rows(frame: Frame, lookup: Lookup, *inputs: Leaf) -> list[Leaf]:
    return [select_rows.list_rows(lookup, *inputs)]


@attrs.frozen
class ClearSpec:
    step: Step
    start: Command
    target: Any


class _Clear(Protocol):
    name = "clear"
    commands = (start_clear_sum, start_fold, start_serving, list_rows)

    def spec_of(self, step: Step) -> ClearSpec:
        if step.op == "federated_sum":
            return ClearSpec(step, start_clear_sum, StructType([v.member for v in step.outputs]))
        start = start_fold if step.op == "clear_fold" else start_serving
        return ClearSpec(step, start, step.program)

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        step, start, target = job.spec.step, job.spec.start, job.spec.target
        clients = plan.turn(job.round, Phase.CLIENTS)
        intrinsic = step.params.get("intrinsic", step.op)
        operands = [
            clients.send(value, var.member, intrinsic=intrinsic) if var.at_clients else value
            for var, value in zip(step.inputs, job.values, strict=True)
        ]
        at_start = len(expand(start.takes, target))
        [running] = plan.turn(job.round, Phase.PREPARE).add(start, target, *operands[:at_start])
        results = plan.fold(job.round, running, operands[at_start:])
        server = plan.turn(job.round + 1, Phase.PREPARE)
        return [
            server.send(result, var.member) if var.at_clients else result
            for result, var in zip(results, step.outputs, strict=True)
        ]


CLEAR = _Clear()


class _Sum(Aggregator):
    def __init__(self, totals: Type) -> None:
        self._totals = [Total(spec) for spec in tensor_types(leaf_types(totals), "A sum")]

    def add(self, client: str, upload: Sequence[Leaf]) -> None:
        for total, value in zip(self._totals, upload, strict=True):
            total.add(value)

    def add_group(self, clients: Sequence[str], upload: Sequence[Any]) -> None:
        if not all(isinstance(operand, Rows) for operand in upload):
            return super().add_group(clients, upload)
        for total, rows in zip(self._totals, upload, strict=True):
            total.add_rows(rows.array)

    def partial(self) -> list[Total]:
        return self._totals

    def merge(self, count: int, totals: Sequence[Total]) -> None:
        for total, other in zip(self._totals, totals, strict=True):
            total.merge(other)

    def finish(self, last: Sequence[Leaf]) -> list[Leaf]:
        return [total.result() for total in self._totals]


class _Fold(Aggregator):
    def __init__(self, program: Program, state: list[Leaf]) -> None:
        self._program, self._state = program, state

    def add(self, client: str, upload: Sequence[Leaf]) -> None:
        self._state = self._program.run([*self._state, *upload])

    def finish(self, last: Sequence[Leaf]) -> list[Leaf]:
        return self._state


class _Serving(Aggregator):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._outputs: dict[str, list[Leaf]] = {}

    def add(self, client: str, upload: Sequence[Leaf]) -> None:
        self._outputs[client] = self._program.run(upload)

    def finish(self, last: Sequence[Leaf]) -> list[PerParty]:
        return [
            PerParty({client: leaves[index] for client, leaves in self._outputs.items()})
            for index in range(len(self._program.output_types))
        ]
