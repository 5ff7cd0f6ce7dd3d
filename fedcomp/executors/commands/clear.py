"""Commands on values in the clear, and the two that drive any aggregate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcomp.compiler.plan import Role
from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.types import Type, leaf_types, tensor_types
from fedcomp.core.values import Leaf, check_leaves
from fedcomp.executors.commands.registry import Aggregator, Frame, command
from fedcomp.executors.protocol import Bundle, Payload, PerClient, Rows, SiteData
from fedcomp.local.program import Program
from fedcomp.local.totals import Total


@command(Role.SERVER, Role.CLIENT)
def load(frame: Frame, spec: Type, source: Payload) -> list[Leaf]:
    if isinstance(source, SiteData):
        return frame.party.store.read(source.name, spec, source.view)
    if not isinstance(source, Bundle):
        raise TypeMismatchError(f"An input of type {spec} is neither a value nor SiteData.")
    check_leaves(leaf_types(spec), source.leaves, "An input")
    return source.leaves


@command(Role.SERVER, Role.CLIENT)
def store(frame: Frame, spec: Type, *leaves: Leaf, slot: int) -> list[Any]:
    if frame.party.role is Role.SERVER:
        frame.results[slot] = Bundle(list(leaves))
    else:
        frame.party.store.write(frame.request.call.result_name(slot), spec, list(leaves))
    return []


@command(Role.SERVER, Role.CLIENT)
def run(frame: Frame, program: Program, *inputs: Leaf) -> list[Leaf]:
    return program.run(inputs)


@command(Role.SERVER)
def count_clients(frame: Frame, _: None) -> list[Leaf]:
    return [np.array(len(frame.request.clients), np.int64)]


@command(Role.SERVER)
def accumulate(frame: Frame, _: None, aggregator: Aggregator, *operands: Any) -> list[Any]:
    aggregator.add_group(frame.request.clients, operands)
    return []


@command(Role.SERVER)
def finish(frame: Frame, _: None, aggregator: Aggregator, *operands: Any) -> list[Any]:
    return aggregator.finish(operands)


@command(Role.SERVER)
def start_clear_sum(frame: Frame, totals: Type) -> list[Aggregator]:
    return [_Sum(totals)]


@command(Role.SERVER)
def start_fold(frame: Frame, program: Program, *zero: Leaf) -> list[Aggregator]:
    return [_Fold(program, list(zero))]


@command(Role.SERVER)
def start_serving(frame: Frame, program: Program) -> list[Aggregator]:
    return [_Serving(program)]


class _Sum(Aggregator):
    def __init__(self, totals: Type) -> None:
        self._totals = [Total(spec) for spec in tensor_types(leaf_types(totals), "A sum")]

    def add(self, client: str, operands: Sequence[Leaf]) -> None:
        for total, value in zip(self._totals, operands, strict=True):
            total.add(value)

    def add_group(self, clients: Sequence[str], operands: Sequence[Any]) -> None:
        if not all(isinstance(operand, Rows) for operand in operands):
            return super().add_group(clients, operands)
        for total, rows in zip(self._totals, operands, strict=True):
            total.add_rows(rows.array)

    def partial(self) -> list[Total]:
        return self._totals

    def merge(self, count: int, totals: Sequence[Total]) -> None:
        for total, other in zip(self._totals, totals, strict=True):
            total.merge(other)

    def finish(self, operands: Sequence[Leaf]) -> list[Leaf]:
        return [total.result() for total in self._totals]


class _Fold(Aggregator):
    def __init__(self, program: Program, state: list[Leaf]) -> None:
        self._program, self._state = program, state

    def add(self, client: str, operands: Sequence[Leaf]) -> None:
        self._state = self._program.run([*self._state, *operands])

    def finish(self, operands: Sequence[Leaf]) -> list[Leaf]:
        return self._state


class _Serving(Aggregator):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._outputs: dict[str, list[Leaf]] = {}

    def add(self, client: str, operands: Sequence[Leaf]) -> None:
        self._outputs[client] = self._program.run(operands)

    def finish(self, operands: Sequence[Leaf]) -> list[PerClient]:
        return [
            PerClient({client: leaves[index] for client, leaves in self._outputs.items()})
            for index in range(len(self._program.output_types))
        ]
