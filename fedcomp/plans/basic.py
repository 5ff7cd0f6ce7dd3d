"""The commands that every plan is built on, whatever its protocols.

What most of them take depends on the rest of the plan, so the checker has a rule for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np

from fedcomp.core.errors import ExecutionError, PrivacyError, TypeMismatchError
from fedcomp.core.types import LeafType, TensorType, Type, leaf_types
from fedcomp.core.values import Leaf, check_leaves
from fedcomp.local.builtins import BoundsCheck
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensorflow.program import GraphProgram
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import Effect, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Tensors
from fedcomp.plans.payloads import (
    Bundle,
    Opaque,
    PartialSum,
    Payload,
    PerParty,
    Rows,
    SiteData,
    Uploads,
)
from fedcomp.plans.roles import Phase, Role


@command(*Role, target=LeafType | str, says=lambda kind: f"sends {kind}")
def send(frame: Frame, kind: Type | str, value: Any) -> list[Payload]:
    """The target is a clear value's type, or else the name of a Kind."""
    if isinstance(kind, str):
        each = value.by_name.values() if isinstance(value, PerParty) else [value]
        if not all(isinstance(part, Opaque) and part.kind == kind for part in each):
            raise PrivacyError(f"The plan sends a {kind}, but this value may not leave as one.")
    return [value]


@command(
    phases=(Phase.PREPARE, Phase.CLIENTS, Phase.FOLD, Phase.KEYHOLDER),
    target=LeafType | str,
    says=lambda kind: f"receives from the server: {kind}",
)
def receive(frame: Frame, kind: Type | str) -> list[Payload]:
    payload = frame.received.get(frame.action.results[0])
    if payload is None:
        raise ExecutionError(f"A message lacks its {kind}.")
    count, samples = len(frame.cohort), [payload]
    if isinstance(payload, Rows):
        count, samples = len(payload.array), [payload.array[0, ...]]
    elif isinstance(payload, Uploads):
        count, samples = len(payload.each), list(payload.each)
    elif isinstance(payload, PartialSum) and frame.party.role is Role.SERVER:
        count, samples = payload.count, []  # The aggregator checks the total.
    elif isinstance(payload, PerParty) and isinstance(kind, str):
        samples = list(payload.by_name.values())
    for sample in samples:
        if isinstance(kind, Type):
            check_leaves([kind], [sample], "A received value")
        elif not (isinstance(sample, Opaque) and sample.kind == kind):
            raise TypeMismatchError(f"A message has something else in place of its {kind}.")
    if count != len(frame.cohort):
        raise ExecutionError("A group sent values for another number of clients than it has.")
    return [payload]


@command(
    phases=(Phase.PREPARE, Phase.CLIENTS),
    target=Type,
    says=lambda spec: f"reads {spec} from the data set or result that the server names",
)
def load(frame: Frame, spec: Type, source: Payload) -> list[Leaf]:
    if isinstance(source, SiteData):
        return frame.party.store.read(source.name, spec, source.view)
    if not isinstance(source, Bundle):
        raise TypeMismatchError(f"An input of type {spec} is neither a value nor SiteData.")
    check_leaves(leaf_types(spec), source.leaves, "An input")
    return source.leaves


@command(
    Role.SERVER,
    Role.CLIENT,
    target=Type,
    keywords={"slot": int},
    says=lambda spec: f"keeps {spec} here, for later calls",
)
def store(frame: Frame, spec: Type, *leaves: Leaf) -> list[Any]:
    slot = frame.action.keyword("slot")
    if frame.party.role is Role.SERVER:
        frame.results[slot] = Bundle(list(leaves))
    else:
        frame.party.store.write(frame.call.result_name(slot), spec, list(leaves), frame.told)
    return []


def _describe_run(program: Program) -> str:
    """Only a Python function's name means anything; the others are the analyst's labels."""

    def describe(part: Program) -> str:
        if isinstance(part, PythonProgram):
            fallback = " (with zeros if it fails)" if part.zeros_on_failure else ""
            return f"the Python function {part.import_name}{fallback}"
        if isinstance(part, GraphProgram):
            return f"a TensorFlow graph labelled {part.name!r}"
        return f"tensor operations labelled {part.name!r}"

    return f"runs {', '.join(dict.fromkeys(map(describe, program.walk())))}"


@command(
    Role.SERVER,
    Role.CLIENT,
    target=Program,
    takes=[Tensors(lambda program: program.input_types)],
    gives=[Tensors(lambda program: program.output_types)],
    says=_describe_run,
)
def run(frame: Frame, program: Program, *inputs: Leaf) -> list[Any]:
    unrounded = frame.call.plan.left_unrounded if frame.party.role is Role.CLIENT else ()
    if isinstance(program, BoundsCheck) and frame.action.results[0] in unrounded:
        return [program.limit(*inputs)]
    if frame.party.run_program:
        return frame.party.run_program(program, inputs)
    return program.run(inputs)


@command(
    Role.SERVER,
    target=NoneType,
    gives=[Tensors(lambda _: [TensorType(np.int64)])],
    effects=Effect.COUNTS_CLIENTS,
    says="counts the clients",
)
def count_clients(frame: Frame, _: None) -> list[Leaf]:
    return [np.array(len(frame.cohort), np.int64)]


@command(phases=(Phase.FOLD,), target=NoneType, says="adds an upload to an aggregate")
def accumulate(frame: Frame, _: None, aggregator: Aggregator, *upload: Any) -> list[Any]:
    aggregator.add_group(frame.cohort, upload)
    return []


@command(Role.SERVER, target=NoneType, says="finishes an aggregate")
def finish(frame: Frame, _: None, aggregator: Aggregator, *last: Any) -> Sequence[Any]:
    return aggregator.finish(last)


COMMANDS = (send, receive, load, store, run, count_clients, accumulate, finish)
