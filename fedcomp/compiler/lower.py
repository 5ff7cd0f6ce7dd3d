"""The Lower pass: schedules a computation's steps as early as their inputs allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fedcomp.compiler.chains import AssignedChain, chains_of, selection_of
from fedcomp.core.collector import collector_paused
from fedcomp.core.types import CLIENTS, Type, leaf_types, member_of, placement_of
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, MOVES, SELECT, Flow, Step, Var
from fedcomp.plans import basic
from fedcomp.plans.plan import Operand, Placeholder, Plan, Ref, slots
from fedcomp.plans.roles import Phase
from fedcomp.plans.schedule import Schedule, Turn
from fedcomp.protocols.clear import CLEAR
from fedcomp.protocols.interface import Job

_FIRST_ROUND = 1


@collector_paused()
def lower(computation: Computation) -> Plan:
    return _Lowering(flatten(computation)).run()


class _Lowering:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.schedule = flow, Schedule()
        self.operand: dict[Var, Operand] = {}
        self.ready: dict[Var, int] = {}

    def run(self) -> Plan:
        flow, signature = self.flow, self.flow.source.type_signature
        chains = {chain.decrypt: chain for chain in chains_of(flow)}
        self._load(signature.parameter)
        for step in flow.steps:
            self.schedule.at = step.at
            if step in chains:
                self._encrypted_aggregate(chains[step])
            elif step.op not in ("encrypt", "homomorphic_map", "homomorphic_sum"):
                self._clear_step(step)
        self.schedule.at = None
        self._store(signature.result)
        least = max((step.params.get("min_clients", 0) for step in flow.steps), default=0)
        return Plan(signature.parameter, signature.result, self.schedule.rounds(), least)

    def _turn(self, number: int, *, at_clients: bool) -> Turn:
        return self.schedule.turn(number, Phase.CLIENTS if at_clients else Phase.PREPARE)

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
                turn = self._turn(_FIRST_ROUND, at_clients=placement_of(slot) is CLIENTS)
                member = member_of(slot)
                loaded = turn.add_giving(
                    leaf_types(member), basic.load, member, [Placeholder(index)]
                )
                self._define(values, loaded, _FIRST_ROUND)

    def _store(self, result: Type) -> None:
        for index, (slot, values) in enumerate(self._by_slot(result, self.flow.results)):
            turn = self._turn(self._round_for(values), at_clients=placement_of(slot) is CLIENTS)
            turn.add(basic.store, member_of(slot), *self._operands(values), slot=index)

    def _clear_step(self, step: Step) -> None:
        number, inputs = self._round_for(step.inputs), self._operands(step.inputs)
        if step.op == MAP:
            turn = self._turn(number, at_clients=step.params["placement"] is CLIENTS)
            self._define(step.outputs, turn.add(basic.run, step.program, *inputs), number)
        elif step.op in MOVES:
            if step.outputs[0].at_clients and isinstance(inputs[0], Ref):
                server = self.schedule.turn(number, Phase.PREPARE)
                inputs = [server.send(inputs[0], step.inputs[0].member)]
            self._define(step.outputs, inputs, number)
        elif step.op == SELECT:
            spec = selection_of(step)
            job = Job(spec=spec, round=number, values=inputs)
            self._define(step.outputs, spec.protocol.schedule(self.schedule, job), number + 1)
        elif step.op == "cohort_size":
            size = self.schedule.turn(_FIRST_ROUND, Phase.FINISH).add(basic.count_clients, None)
            self._define(step.outputs, size, _FIRST_ROUND + 1)
        else:
            job = Job(spec=CLEAR.spec_of(step), round=number, values=inputs)
            self._define(step.outputs, CLEAR.schedule(self.schedule, job), number + 1)

    def _encrypted_aggregate(self, chain: AssignedChain) -> None:
        before_sum = chain.each.inputs[1:] if chain.each else ()
        number = self._round_for([*chain.encrypt.inputs, *before_sum])
        job = Job(
            spec=chain.spec,
            round=number,
            values=self._operands(chain.encrypt.inputs),
            name=chain.key,
            min_clients=chain.decrypt.params["min_clients"],
            to_clients=chain.goes_to_clients,
            before_sum=self._operands(before_sum),
            after_sum=self._operands(chain.hidden_after),
            last_round=max(number, self._round_for(chain.hidden_after)),
        )
        results = chain.protocol.schedule(self.schedule, job)
        self._define(chain.decrypt.outputs, results, job.last_round + 1)
