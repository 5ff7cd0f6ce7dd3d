"""The Lower pass: schedules a computation's steps as early as their inputs allow."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fedcomp.compiler.chains import Chain, SumSpec, chains_of
from fedcomp.compiler.plan import Action, Operand, Phase, Placeholder, Plan, Ref, Round, slots
from fedcomp.core.location import Location
from fedcomp.core.types import CLIENTS, StructType, Type, leaf_types, member_of, placement_of
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, MOVES, Flow, Step, Var

_FIRST_ROUND = 1


def lower(computation: Computation) -> Plan:
    return _Lowering(flatten(computation)).run()


def _home(at_clients: bool) -> Phase:
    return Phase.CLIENTS if at_clients else Phase.PREPARE


class _Lowering:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.actions: dict[tuple[int, Phase], list[Action]] = collections.defaultdict(list)
        self.ids = (f"v{number}" for number in itertools.count())
        self.operand: dict[Var, Operand] = {}
        self.ready: dict[Var, int] = {}
        self.at: Location | None = None

    def run(self) -> Plan:
        flow, signature = self.flow, self.flow.source.type_signature
        chains = {chain.decrypt: chain for chain in chains_of(flow)}
        self._load(signature.parameter)
        for step in flow.steps:
            self.at = step.at
            if step in chains:
                spec = chains[step].spec
                (self._sum if isinstance(spec, SumSpec) else self._circuit)(chains[step])
            elif step.op not in ("encrypt", "homomorphic_map", "homomorphic_sum"):
                self._clear_step(step)
        self.at = None
        self._store(signature.result)
        count = max((number for number, _ in self.actions), default=0) + 1
        rounds = tuple(
            Round(tuple(tuple(self.actions[number, phase]) for phase in Phase))
            for number in range(count)
        )
        least = max((step.params.get("min_clients", 0) for step in flow.steps), default=0)
        return Plan(signature.parameter, signature.result, rounds, least)

    def _add(
        self,
        when: tuple[int, Phase],
        command: str,
        target: Any,
        args: Iterable[Operand] = (),
        results: int = 1,
        **kwargs: str | int,
    ) -> list[Ref]:
        ids = [next(self.ids) for _ in range(results)]
        self.actions[when].append(
            Action(command, target, (*args,), (*kwargs.items(),), (*ids,), self.at)
        )
        return [Ref(name) for name in ids]

    def _send(
        self, number: int, phase: Phase, value: Operand, kind: Type | str, **kwargs: str
    ) -> Ref:
        """`kind` is a clear value's type, or else names what the opaque bytes are."""
        [sent] = self._add((number, phase), "send", kind, [value], 1, **kwargs)
        arrival = (
            (number + 1, Phase.PREPARE) if phase is Phase.KEYHOLDER else (number, Phase(phase + 1))
        )
        self.actions[arrival].append(Action("receive", kind, (), (), (sent.id,), self.at))
        return sent

    def _operands(self, values: Iterable[Var]) -> list[Operand]:
        return [self.operand[var] if var.constant is None else var.constant for var in values]

    def _round_for(self, values: Iterable[Var]) -> int:
        return max((self.ready.get(var, _FIRST_ROUND) for var in values), default=_FIRST_ROUND)

    def _define(self, values: Sequence[Var], operands: Sequence[Operand], number: int) -> None:
        self.operand.update(zip(values, operands, strict=True))
        self.ready.update(dict.fromkeys(values, number))

    def _by_slot(self, spec: Type | None, values: Iterable[Var]) -> list[tuple[Type, list[Var]]]:
        rest = iter(values)
        return [(slot, [next(rest) for _ in leaf_types(slot)]) for slot in slots(spec)]

    def _load(self, parameter: Type | None) -> None:
        used = {*self.flow.results, *(var for step in self.flow.steps for var in step.inputs)}
        for index, (slot, values) in enumerate(self._by_slot(parameter, self.flow.parameters)):
            if not used.isdisjoint(values):
                when = (_FIRST_ROUND, _home(placement_of(slot) is CLIENTS))
                loaded = self._add(when, "load", member_of(slot), [Placeholder(index)], len(values))
                self._define(values, loaded, _FIRST_ROUND)

    def _store(self, result: Type) -> None:
        for index, (slot, values) in enumerate(self._by_slot(result, self.flow.results)):
            when = (self._round_for(values), _home(placement_of(slot) is CLIENTS))
            self._add(when, "store", member_of(slot), self._operands(values), 0, slot=index)

    def _clear_step(self, step: Step) -> None:
        number, inputs = self._round_for(step.inputs), self._operands(step.inputs)
        if step.op == MAP:
            when = (number, _home(step.params["placement"] is CLIENTS))
            outputs = self._add(when, "run", step.program, inputs, len(step.outputs))
            self._define(step.outputs, outputs, number)
        elif step.op in MOVES:
            if step.outputs[0].at_clients and isinstance(inputs[0], Ref):
                inputs = [self._send(number, Phase.PREPARE, inputs[0], step.inputs[0].member)]
            self._define(step.outputs, inputs, number)
        elif step.op == "cohort_size":
            size = self._add((_FIRST_ROUND, Phase.FINISH), "count_clients", None)
            self._define(step.outputs, size, _FIRST_ROUND + 1)
        else:
            self._clear_aggregate(step, number)

    def _clear_aggregate(self, step: Step, number: int) -> None:
        intrinsic = step.params.get("intrinsic", step.op)
        operands = [
            self._send(number, Phase.CLIENTS, operand, var.member, intrinsic=intrinsic)
            if var.at_clients
            else operand
            for var, operand in zip(step.inputs, self._operands(step.inputs), strict=True)
        ]
        start, width = (number, Phase.PREPARE), len(step.outputs)
        if step.op == "federated_sum":
            totals = StructType([var.member for var in step.outputs])
            [running] = self._add(start, "start_clear_sum", totals)
        elif step.op == "clear_fold":
            [running] = self._add(start, "start_fold", step.program, operands[:width])
            operands = operands[width:]
        else:
            [running] = self._add(start, "start_serving", step.program)
        outputs = self._fold(number, running, operands, width)
        if step.op == "clear_serve":
            pairs = zip(outputs, step.outputs, strict=True)
            outputs = [self._send(number + 1, Phase.PREPARE, own, var.member) for own, var in pairs]
        self._define(step.outputs, outputs, number + 1)

    def _fold(
        self,
        number: int,
        running: Ref,
        operands: Sequence[Operand],
        results: int,
        finish: int | None = None,
        extra: Sequence[Operand] = (),
    ) -> list[Ref]:
        self._add((number, Phase.FOLD), "accumulate", None, [running, *operands], 0)
        return self._add(
            (finish or number, Phase.FINISH), "finish", None, [running, *extra], results
        )

    def _relay_sealed(self, sent: int, delivered: int, sealed: Sequence[Ref]) -> list[Ref]:
        """Passes a box and each client's key to it from the key holder, through the server."""
        relayed = [self._send(sent, Phase.KEYHOLDER, part, "sealed") for part in sealed]
        return [self._send(delivered, Phase.PREPARE, part, "sealed") for part in relayed]

    def _sum(self, chain: Chain) -> None:
        spec, step = chain.spec, chain.decrypt
        number, width = self._round_for(chain.encrypt.inputs), len(step.outputs)
        secret, public = self._add((0, Phase.KEYHOLDER), "make_sum_key", spec, [], 2)
        public = self._send(0, Phase.KEYHOLDER, public, "public key")
        [running] = self._add((number, Phase.PREPARE), "start_sum", spec, [public])
        public = self._send(number, Phase.PREPARE, public, "public key")
        values = self._operands(chain.encrypt.inputs)
        [upload] = self._add((number, Phase.CLIENTS), "encrypt_sum", spec, [public, *values])
        upload = self._send(number, Phase.CLIENTS, upload, "ciphertext")
        masked, seed = self._fold(number, running, [upload], 2)
        masked = self._send(number, Phase.FINISH, masked, "ciphertext")
        opening = {"aggregate": chain.key, "min_clients": step.params["min_clients"]}
        at_keyholder, later = (number, Phase.KEYHOLDER), number + 1
        [opened] = self._add(at_keyholder, "open_sum", spec, [secret, masked], 1, **opening)
        if step.params["to"] is CLIENTS:
            sealed = self._add(at_keyholder, "seal_sum", spec, [opened], 2, aggregate=chain.key)
            sealed = self._relay_sealed(number, later, sealed)
            seed = self._send(later, Phase.PREPARE, seed, "mask seed")
            when = (later, Phase.CLIENTS)
            [opened] = self._add(when, "unseal_sum", spec, sealed, aggregate=chain.key)
        else:
            opened = self._send(number, Phase.KEYHOLDER, opened, "masked sum")
            when = (later, Phase.PREPARE)
        self._define(step.outputs, self._add(when, "unmask", spec, [opened, seed], width), later)

    def _circuit(self, chain: Chain) -> None:
        assert chain.each is not None
        spec, step, width = chain.spec, chain.decrypt, len(chain.decrypt.outputs)
        number = self._round_for([*chain.encrypt.inputs, *chain.each.inputs[1:]])
        circuit, known = self._add((0, Phase.FINISH), "compile_circuit", spec, [], 2)
        known = self._send(0, Phase.FINISH, known, "key id")
        secret, public, *sealed = self._add(
            (0, Phase.KEYHOLDER), "make_circuit_key", spec, [known], 4
        )
        public = self._send(0, Phase.KEYHOLDER, public, "evaluation key")
        arguments = [circuit, public, *self._operands(chain.each.inputs[1:])]
        [running] = self._add((number, Phase.PREPARE), "start_circuit", spec, arguments)
        sealed = self._relay_sealed(0, number, sealed)
        [key] = self._add((number, Phase.CLIENTS), "unseal_circuit_key", spec, sealed)
        values = self._operands(chain.encrypt.inputs)
        [upload] = self._add((number, Phase.CLIENTS), "encrypt_for_circuit", spec, [key, *values])
        upload = self._send(number, Phase.CLIENTS, upload, "ciphertext")
        hidden = chain.hidden_after
        finish = max(number, self._round_for(hidden))
        [result] = self._fold(number, running, [upload], 1, finish, self._operands(hidden))
        opening = {"aggregate": chain.key, "min_clients": step.params["min_clients"]}
        if step.params["to"] is CLIENTS:
            result = self._send(finish + 1, Phase.PREPARE, result, "ciphertext")
            when = (finish + 1, Phase.CLIENTS)
            outputs = self._add(when, "decrypt_at_client", spec, [key, result], width, **opening)
        else:
            result = self._send(finish, Phase.FINISH, result, "ciphertext")
            when = (finish, Phase.KEYHOLDER)
            opened = self._add(when, "open_circuit", spec, [secret, result], width, **opening)
            pairs = zip(opened, step.outputs, strict=True)
            outputs = [self._send(finish, Phase.KEYHOLDER, own, var.member) for own, var in pairs]
        self._define(step.outputs, outputs, finish + 1)
