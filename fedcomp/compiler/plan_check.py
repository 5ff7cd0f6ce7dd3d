"""Checks that a plan, or one role's view of it, is one that its parties can carry out.

This is about form alone: a well-formed plan may still send a client's data in the clear.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, TypeAlias

import attrs
import numpy as np

from fedcomp.compiler.chains import MapSpec, SumSpec
from fedcomp.compiler.plan import Action, Phase, Placeholder, Plan, Ref, Role, slots
from fedcomp.core.errors import FedcompError, FormatError
from fedcomp.core.types import (
    CLIENTS,
    LeafType,
    TensorType,
    Type,
    all_assignable,
    is_plain_data,
    leaf_types,
    member_of,
    placement_of,
)
from fedcomp.crypto import tfhe
from fedcomp.local.composite import summable
from fedcomp.local.program import Program

_LONGEST_REASON = 500


@attrs.frozen
class _Token:
    """A key, a ciphertext or the like. A view cannot tell the `spec` of one that it receives."""

    kind: str
    spec: SumSpec | MapSpec | None = None

    def __str__(self) -> str:
        return f"a {self.kind}"


@attrs.frozen
class _ForEachClient:
    """One value for each client, which the server can only send on."""

    type: Type

    def __str__(self) -> str:
        return f"one {self.type} a client"


@attrs.define(eq=False)
class _Aggregate:
    upload: Sequence[_Held]
    last: Sequence[_Held]
    results: Sequence[_Held]
    is_fed: bool = False
    is_finished: bool = False

    def __str__(self) -> str:
        return "a running aggregate"


_Held: TypeAlias = Type | _Token | _ForEachClient | _Aggregate
# What a command takes and gives, for one target.
_Signature: TypeAlias = tuple[Sequence[_Held], Sequence[_Held]]


@attrs.frozen
class _Command:
    phases: tuple[Phase, ...]
    target: Any
    signature: Callable[[Any], _Signature] | None = None  # Without one, _Check has a method.
    kwargs: dict[str, type] = attrs.field(factory=dict)


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise FormatError(reason)


def _tokens(spec: SumSpec | MapSpec, *kinds: str) -> list[_Held]:
    return [_Token(kind, spec) for kind in kinds]


def _with_roles(operands: Sequence[tfhe.Operand], *roles: str) -> list[_Held]:
    return [operand.type for operand in operands if operand.role in roles]


def _start_clear_sum(totals: Type) -> _Signature:
    tensors = summable(totals, "A sum")
    return [], [_Aggregate([_Addend(t.dtype, t.shape) for t in tensors], [], tensors)]


class _Addend(TensorType):
    """A float may be added into a wider total."""

    def is_assignable_from(self, other: Type) -> bool:
        if not isinstance(other, TensorType) or other.shape != self.shape:
            return False
        return other.dtype == self.dtype or (other.dtype.kind == "f" and self.dtype == np.float64)


def _start_fold(program: Program) -> _Signature:
    width = len(program.output_types)
    state, upload = program.input_types[:width], program.input_types[width:]
    _require(all_assignable(state, program.output_types), "Its program changes the state's type.")
    return state, [_Aggregate(upload, [], state)]


def _start_serving(program: Program) -> _Signature:
    return [], [_Aggregate(program.input_types, [], [*map(_ForEachClient, program.output_types)])]


def _start_sum(spec: SumSpec) -> _Signature:
    total = _Aggregate(_tokens(spec, "ciphertext"), [], _tokens(spec, "ciphertext", "mask seed"))
    return _tokens(spec, "public key"), [total]


def _encrypt_sum(spec: SumSpec) -> _Signature:
    values = [field.type for field in spec.fields]
    return [*_tokens(spec, "public key"), *values], _tokens(spec, "ciphertext")


def _unmask(spec: SumSpec) -> _Signature:
    totals = [TensorType(field.result_dtype, field.type.shape) for field in spec.fields]
    return _tokens(spec, "masked sum", "mask seed"), totals


def _start_circuit(spec: MapSpec) -> _Signature:
    clear = _with_roles(spec.spec.each_operands, "public", "hidden")
    ciphertext = _tokens(spec, "ciphertext")
    running = _Aggregate(ciphertext, _with_roles(spec.spec.after_operands, "hidden"), ciphertext)
    return [*_tokens(spec, "circuit", "evaluation key"), *clear], [running]


def _encrypt_for_circuit(spec: MapSpec) -> _Signature:
    values = _with_roles(spec.spec.each_operands, "client", "public")
    return [*_tokens(spec, "secret key"), *values], _tokens(spec, "ciphertext")


def _decrypt(spec: MapSpec) -> _Signature:
    return _tokens(spec, "secret key", "ciphertext"), spec.spec.result_types


def _turns(takes: Sequence[str], gives: Sequence[str]) -> Callable[[Any], _Signature]:
    return lambda spec: (_tokens(spec, *takes), _tokens(spec, *gives))


_SERVER = (Phase.PREPARE, Phase.FINISH)
_CLIENT, _KEYHOLDER = (Phase.CLIENTS,), (Phase.KEYHOLDER,)
_HOMES = (*_SERVER, *_CLIENT)
_NAMED: dict[str, type] = {"aggregate": str}
_OPENING: dict[str, type] = {"aggregate": str, "min_clients": int}
_SEALED = ("sealed", "sealed")

COMMANDS = {
    "send": _Command((*_HOMES, *_KEYHOLDER), LeafType | str),
    "receive": _Command((Phase.PREPARE, Phase.FOLD, *_CLIENT, *_KEYHOLDER), LeafType | str),
    "load": _Command((Phase.PREPARE, *_CLIENT), Type),
    "store": _Command(_HOMES, Type, None, {"slot": int}),
    "run": _Command(_HOMES, Program, lambda program: (program.input_types, program.output_types)),
    "count_clients": _Command(_SERVER, NoneType, lambda _: ([], [tfhe.spec.COHORT_TYPE])),
    "accumulate": _Command((Phase.FOLD,), NoneType),
    "finish": _Command(_SERVER, NoneType),
    "start_clear_sum": _Command(_SERVER, Type, _start_clear_sum),
    "start_fold": _Command(_SERVER, Program, _start_fold),
    "start_serving": _Command(_SERVER, Program, _start_serving),
    "make_sum_key": _Command(_KEYHOLDER, SumSpec, _turns([], ["secret key", "public key"])),
    "start_sum": _Command(_SERVER, SumSpec, _start_sum),
    "encrypt_sum": _Command(_CLIENT, SumSpec, _encrypt_sum),
    "open_sum": _Command(
        _KEYHOLDER, SumSpec, _turns(["secret key", "ciphertext"], ["masked sum"]), _OPENING
    ),
    "seal_sum": _Command(_KEYHOLDER, SumSpec, _turns(["masked sum"], _SEALED), _NAMED),
    "unseal_sum": _Command(_CLIENT, SumSpec, _turns(_SEALED, ["masked sum"]), _NAMED),
    "unmask": _Command(_HOMES, SumSpec, _unmask),
    "compile_circuit": _Command(_SERVER, MapSpec, _turns([], ["circuit", "key id"])),
    "make_circuit_key": _Command(
        _KEYHOLDER, MapSpec, _turns(["key id"], ["secret key", "evaluation key", *_SEALED])
    ),
    "start_circuit": _Command(_SERVER, MapSpec, _start_circuit),
    "unseal_circuit_key": _Command(_CLIENT, MapSpec, _turns(_SEALED, ["secret key"])),
    "encrypt_for_circuit": _Command(_CLIENT, MapSpec, _encrypt_for_circuit),
    "open_circuit": _Command(_KEYHOLDER, MapSpec, _decrypt, _OPENING),
    "decrypt_at_client": _Command(_CLIENT, MapSpec, _decrypt, _OPENING),
}

# The opaque things that each phase may send. No secret key is among them.
_SENT = {
    Phase.PREPARE: ("public key", "sealed", "mask seed", "ciphertext"),
    Phase.CLIENTS: ("ciphertext",),
    Phase.FINISH: ("ciphertext", "key id"),
    Phase.KEYHOLDER: ("public key", "evaluation key", "sealed", "masked sum"),
}


def check_plan(plan: Plan) -> None:
    """Raises FormatError, naming the first action at fault."""
    if any(len(each.phases) != len(Phase) for each in plan.rounds):
        raise FormatError(f"The plan is not well formed. A round has {len(Phase)} phases.")
    check = _Check(plan)
    for number, each in enumerate(plan.rounds):
        for phase, actions in zip(Phase, each.phases, strict=True):
            check.start(number, phase)
            for index, action in enumerate(actions):
                try:
                    check.perform(action)
                except FedcompError as error:
                    raise FormatError(
                        f"The plan is not well formed, at action {index} ({action.command[:40]}) "
                        f"of round {number}, phase {phase.name.lower()}. "
                        f"{error.message[:_LONGEST_REASON]}"
                    ) from None
            check.end()
    check.finish_plan()


class _Check:
    """Walks a plan as its parties would, holding descriptions in place of values."""

    def __init__(self, plan: Plan) -> None:
        self.inputs, self.outputs = slots(plan.parameter), slots(plan.result)
        if not all(is_plain_data(member_of(slot)) for slot in (*self.inputs, *self.outputs)):
            raise FormatError("The plan is not well formed. It takes and gives only plain data.")
        self.acting = {phase.role for _, phase, _ in plan.actions()}
        self.held: dict[Role, dict[str, _Held]] = collections.defaultdict(dict)
        self.defined: set[tuple[Role, str]] = set()
        self.stored: set[int] = set()
        self.arrived: dict[str, tuple[Any, _Held]] = {}
        self.sent: dict[str, tuple[Any, _Held]] = {}
        self.round, self.phase = 0, Phase.PREPARE
        self.own: list[str] = []

    def start(self, number: int, phase: Phase) -> None:
        self.round, self.phase, self.own = number, phase, []
        self.arrived, self.sent = self.sent, {}

    def end(self) -> None:
        if self.arrived and self.phase.role in self.acting:
            raise FormatError(
                f"The plan is not well formed. Nobody receives {next(iter(self.arrived))[:40]}."
            )
        if self.phase is Phase.FOLD:  # These stand for one client's upload, and go with it.
            for name in self.own:
                self.held[Role.SERVER].pop(name, None)

    def finish_plan(self) -> None:
        for index, slot in enumerate(self.outputs):
            if index not in self.stored and self.acting >= {_home(slot)}:
                raise FormatError(f"The plan is not well formed. Nothing stores result {index}.")
        if self.sent and Role.SERVER in self.acting:
            raise FormatError("The plan is not well formed. It ends before a message arrives.")

    def perform(self, action: Action) -> None:
        command = COMMANDS.get(action.command)
        if command is None or self.phase not in command.phases:
            raise FormatError(f"A {self.phase.role.value} has no such command in this phase.")
        if not isinstance(action.target, command.target):
            raise FormatError(f"Its target cannot be a {type(action.target).__name__}.")
        self._check_kwargs(action, command)
        if command.signature is None:
            results: Sequence[_Held] = getattr(self, f"_{action.command}")(action)
        else:
            takes, results = command.signature(action.target)
            self._match(takes, action.args)
        _require(len(results) == len(action.results), f"It gives {len(results)} results.")
        role = self.phase.role
        for name, result in zip(action.results, results, strict=True):
            _require((role, name) not in self.defined, f"{name} is defined twice.")
            self.defined.add((role, name))
            if action.command == "send":
                self.sent[name] = (action.target, result)
            else:
                self.held[role][name] = result
                self.own.append(name)

    def _check_kwargs(self, action: Action, command: _Command) -> None:
        wanted = command.kwargs
        if action.command == "send" and action.kwargs:
            wanted = {"intrinsic": str}
        given = dict(action.kwargs)
        if (
            len(action.kwargs) != len(wanted)
            or {name: type(value) for name, value in given.items()} != wanted
            or any(isinstance(value, int) and value < 0 for value in given.values())
        ):
            shown = ", ".join(f"{name}: {kind.__name__}" for name, kind in wanted.items())
            raise FormatError(f"Its keyword arguments must be ({shown}), and none negative.")

    def _value_of(self, operand: Any) -> _Held:
        if isinstance(operand, np.ndarray):
            return TensorType(operand.dtype, operand.shape)
        _require(isinstance(operand, Ref), "Only load takes a placeholder.")
        held = self.held[self.phase.role]
        _require(operand.id in held, f"The {self.phase.role.value} does not hold {operand}.")
        return held[operand.id]

    def _match(self, wanted: Sequence[_Held], operands: Sequence[Any]) -> None:
        _require(len(wanted) == len(operands), f"It takes {len(wanted)} operands here.")
        for expected, operand in zip(wanted, operands, strict=True):
            found = self._value_of(operand)
            if isinstance(expected, Type) and isinstance(found, Type):
                fits = expected.is_assignable_from(found)
            else:
                fits = isinstance(found, _Token) and isinstance(expected, _Token)
                fits = fits and found in (expected, attrs.evolve(expected, spec=None))  # type: ignore[misc]
            if not fits:
                other = " of another sum or circuit" * (str(found) == str(expected))
                raise FormatError(f"It takes {expected}, not {found}{other}.")

    def _send(self, action: Action) -> list[_Held]:
        _require(len(action.args) == 1, "It takes one operand.")
        kind, value = action.target, self._value_of(action.args[0])
        if isinstance(kind, str):
            _require(kind in _SENT[self.phase], f"No {kind} is sent in this phase.")
            _require(isinstance(value, _Token) and value.kind == kind, f"It sends no {kind}.")
            return [value]
        if isinstance(value, _ForEachClient) and self.phase is Phase.PREPARE:
            value = value.type
        if not (isinstance(value, Type) and kind.is_assignable_from(value)):
            raise FormatError(f"It takes {kind}, not {value}.")
        return [kind]

    def _receive(self, action: Action) -> list[_Held]:
        _require(not action.args and len(action.results) == 1, "It has one result and no operand.")
        kind, sender = action.target, Phase((self.phase - 1) % len(Phase))
        _require(not isinstance(kind, str) or kind in _SENT[sender], "No such thing is sent to it.")
        if sender.role not in self.acting:
            return [_Token(kind) if isinstance(kind, str) else kind]
        sent_as, value = self.arrived.pop(action.results[0], (None, kind))
        _require(sent_as == kind, "The phase before sends nothing of that id and kind.")
        return [value]

    def _load(self, action: Action) -> list[Type]:
        source = action.args[0] if len(action.args) == 1 else None
        if not isinstance(source, Placeholder) or not 0 <= source.index < len(self.inputs):
            raise FormatError(f"It takes a placeholder for one of {len(self.inputs)} inputs.")
        _require(self.round == 1, "Inputs are loaded in round 1.")
        return self._leaves_of(self.inputs[source.index], action)

    def _store(self, action: Action) -> list[_Held]:
        index = int(action.kwargs[0][1])  # type: ignore[arg-type]
        _require(index < len(self.outputs), f"The plan has {len(self.outputs)} results.")
        _require(index not in self.stored, f"Result {index} is stored twice.")
        self.stored.add(index)
        self._match(self._leaves_of(self.outputs[index], action), action.args)
        return []

    def _leaves_of(self, slot: Type, action: Action) -> list[Type]:
        if _home(slot) is not self.phase.role or action.target != member_of(slot):
            raise FormatError(f"Its slot is {slot}, not the {self.phase.role.value}'s own target.")
        return leaf_types(action.target)

    def _aggregate_of(self, action: Action) -> _Aggregate:
        aggregate = self._value_of(action.args[0]) if action.args else None
        if not isinstance(aggregate, _Aggregate) or aggregate.is_finished:
            raise FormatError("Its first operand must be an aggregate that is still running.")
        return aggregate

    def _accumulate(self, action: Action) -> list[_Held]:
        aggregate = self._aggregate_of(action)
        _require(not aggregate.is_fed, "The aggregate would count each client twice.")
        self._match(aggregate.upload, action.args[1:])
        aggregate.is_fed = True
        return []

    def _finish(self, action: Action) -> Sequence[_Held]:
        aggregate = self._aggregate_of(action)
        _require(aggregate.is_fed, "Nothing was added to the aggregate.")
        self._match(aggregate.last, action.args[1:])
        aggregate.is_finished = True
        return aggregate.results


def _home(slot: Type) -> Role:
    return Role.CLIENT if placement_of(slot) is CLIENTS else Role.SERVER
