"""The Place pass: decides what runs under FHE, and gathers each such chain under one key.

Its output still runs in the clear. A chain is one map at CLIENTS, then perhaps one sum, then
perhaps one map at SERVER, all marked `under` the same key.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from fedcomp.compiler.fusion import fuse, split
from fedcomp.compiler.keys import fresh_keys
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.core.errors import CompileError
from fedcomp.core.location import Location
from fedcomp.core.types import CLIENTS, SERVER, DType, tensor_types
from fedcomp.core.values import Array
from fedcomp.language.computation import Computation, ConcreteComputation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import (
    MAP,
    Flow,
    Step,
    Var,
    constant_of,
    is_move_to_clients,
    make_map,
    make_step,
)
from fedcomp.local.builtins import Divide, tensor_program_of

_ROLES = ("sum", "client", "public", "hidden", "cohort")


@attrs.frozen
class Place:
    policy: Encryption

    def __call__(self, computation: Computation) -> ConcreteComputation:
        placer = _Placer(flatten(computation), self.policy)
        return placer.run().to_computation()

    @property
    def may_place(self) -> bool:
        """False if the policy leaves every map in the clear."""
        policy = self.policy
        return bool(policy.hide_from_clients) or policy.hide_sums or policy.maps == "all"


def before_division(flow: Flow, values: Iterable[Var]) -> set[Var]:
    """Returns `values`, and the two sums behind each of them that is a mean."""
    found = set(values)
    for step in reversed(flow.steps):
        if _is_division(step) and step.outputs[0] in found:
            found.update(step.inputs)
    return found


def _is_division(step: Step) -> bool:
    return step.op == MAP and isinstance(step.program, Divide)


class _Placer:
    """Holds back each step that must not run in the clear, until something needs its value."""

    def __init__(self, flow: Flow, policy: Encryption) -> None:
        self.flow, self.policy = flow, policy
        self.steps: list[Step] = []
        self.keys = fresh_keys(flow)
        self.origin = flow.producers()
        self.hidden = hidden_parameters(flow, policy)
        self.held_maps: dict[Var, Step] = {}
        self.held_sums: dict[Var, tuple[Var, DType]] = {}
        self.at_clients: dict[Var, Var] = {}
        self.replacements: dict[Var, Var] = {}
        absorbing = (MAP, "federated_sum", "federated_broadcast")
        read = [var for step in flow.steps if step.op not in absorbing for var in step.inputs]
        sent = [step.inputs[0] for step in flow.steps if step.op == "federated_broadcast"]
        self.needed = {*flow.results, *read}
        self.shown = before_division(flow, flow.results)
        self.sent = before_division(flow, sent)

    def run(self) -> Flow:
        for original in self.flow.steps:
            step = original.reading(self.replacements)
            if step.op == "federated_sum":
                self._place_sum(step)
            elif step.op == MAP:
                self._place_map(step)
            elif step.op == "federated_broadcast" and self._is_held(step.inputs[0]):
                self.replacements[step.outputs[0]] = self.at_clients[step.inputs[0]]
            elif any(map(self._is_held, (var for var in step.inputs if not var.at_clients))):
                raise CompileError(
                    f"{step.params.get('intrinsic', step.op)} runs at the server, so it cannot "
                    "read a sum that hide_sums keeps from the server.",
                    step.at,
                )
            else:
                self._keep(step)
        return self.flow.with_steps(self.steps, self.replacements)

    def _is_held(self, var: Var) -> bool:
        return var in self.held_maps or var in self.held_sums

    def _is_closed(self, var: Var) -> bool:
        """Tells whether the party where `var` is placed does not get to read it."""
        return self._is_held(var) or (var.at_clients and var in self.hidden)

    def _taint(self, step: Step) -> None:
        if step.op != "homomorphic_sum" and not self.hidden.isdisjoint(step.inputs):
            self.hidden.update(step.outputs)

    def _keep(self, step: Step) -> None:
        self._taint(step)
        self.steps.append(step)

    def _place_map(self, step: Step) -> None:
        closed = {var for var in step.inputs if self._is_closed(var)}
        at_clients = step.params["placement"] is CLIENTS
        if not at_clients:
            reason = "it reads a sum that hide_sums keeps from the server"
        elif not self.hidden.isdisjoint(closed):
            reason = "it reads a value that is hidden from the clients"
        else:
            reason = 'the policy has maps="all"'
        if at_clients and self.policy.maps == "all" and not step.program.is_builtin:
            closed = {var for var in step.inputs if self._constant(var) is None}
        if not closed:
            self._keep(step)
            return
        clear, held = split(step, closed, reason)
        if clear:
            self._keep(clear)
        if held:
            reads = tensor_program_of(held.program).dependencies()
            for var, used in zip(held.outputs, reads, strict=True):
                if any(held.inputs[index] in self.hidden for index in used):
                    self.hidden.add(var)
            self.held_maps.update(dict.fromkeys(held.outputs, held))
            if _is_division(held):
                self._divide_at_clients(held)
                return
            # What is only broadcast goes past the server, unless clients may not read it either.
            sent = [var for var in held.outputs if var in self.sent]
            unseen = [var for var in sent if var not in self.needed and var not in self.hidden]
            opened = [var for var in held.outputs if var in self.needed or var in sent]
            self._send_unseen(unseen, held.at)
            self._open([var for var in opened if var not in unseen], held.at)

    def _divide_at_clients(self, step: Step) -> None:
        """A mean that goes back to the clients is finished by them."""
        if step.outputs[0] in self.sent:
            for var in step.inputs:
                if var not in self.at_clients:
                    self._broadcast(var, var, step.at)
            inputs = [self.at_clients[var] for var in step.inputs]
            self.steps.append(make_map(step.program, inputs, CLIENTS, step.at))
            [self.at_clients[step.outputs[0]]] = self.steps[-1].outputs

    def _broadcast(self, var: Var, source: Var, at: Location | None, **marks: bool) -> None:
        self.steps.append(make_step("federated_broadcast", [source], at, **marks))
        [self.at_clients[var]] = self.steps[-1].outputs

    def _place_sum(self, step: Step) -> None:
        totals = tensor_types([var.type for var in step.outputs], step.op)
        for summand, var, total in zip(step.inputs, step.outputs, totals, strict=True):
            self.held_sums[var] = (summand, total.dtype)
        for needs_circuit in (False, True):
            opened, sent = [], []
            for index, (summand, var) in enumerate(zip(step.inputs, step.outputs, strict=True)):
                if self._is_closed(summand) == needs_circuit:
                    # The server knows the cohort's size, and so the sum of any constant.
                    is_known = self._constant(summand) is not None
                    if not self.policy.hide_sums or var in self.shown or is_known:
                        opened.append(index)
                    elif var in self.sent:
                        sent.append(index)
            if sent:
                part = step.restricted(sent)
                unseen = [Var(var.type) for var in part.outputs]
                self._add_sum(part, unseen, needs_circuit)
                for var, source in zip(part.outputs, unseen, strict=True):
                    self._broadcast(var, source, step.at, unseen=True)
            if opened:
                part = step.restricted(opened)
                self._add_sum(part, part.outputs, needs_circuit)
                for var in part.outputs:
                    del self.held_sums[var]

    def _add_sum(self, step: Step, outputs: Sequence[Var], needs_circuit: bool) -> None:
        if needs_circuit:
            self._add_encrypted_sum(step.outputs, outputs, next(self.keys), step.at)
        else:
            self.steps.append(attrs.evolve(step, outputs=outputs))

    def _open(self, values: list[Var], at: Location | None) -> None:
        """Adds the chain that computes held maps' `values` for the party that they are at."""
        if not values:
            return
        key = next(self.keys)
        if values[0].at_clients:
            opened = self._add_each(values, key, at, is_summed=False)
            # Later maps go on from the encrypted values, and anything else reads the opened ones.
            self.steps[-1] = attrs.evolve(opened, outputs=values)
            return
        self._add_after(values, values, key, at)
        for var in values:
            del self.held_maps[var]

    def _send_unseen(self, values: list[Var], at: Location | None) -> None:
        if values:
            sources = [Var(var.type) for var in values]
            self._add_after(values, sources, next(self.keys), at)
            for var, source in zip(values, sources, strict=True):
                self._broadcast(var, source, at, unseen=True)

    def _add_after(
        self, values: list[Var], outputs: list[Var], key: str, at: Location | None
    ) -> None:
        program, inputs = fuse(values, self.held_maps, self._constant, self._rank)
        sums = [var for var in inputs if var in self.held_sums]
        totals = [Var(var.type) for var in sums]
        self._add_encrypted_sum(sums, totals, key, at)
        operands = inputs[len(sums) :]
        roles = tuple(_ROLES[self._rank(var)] for var in operands)
        after = make_map(program, [*totals, *operands], SERVER, at, under=key, roles=roles)
        self.steps.append(attrs.evolve(after, outputs=outputs))

    def _add_encrypted_sum(
        self, sums: Sequence[Var], outputs: Sequence[Var], key: str, at: Location | None
    ) -> None:
        each = self._add_each([self.held_sums[var][0] for var in sums], key, at, is_summed=True)
        dtypes = tuple(np.dtype(self.held_sums[var][1]) for var in sums)
        params = {"dtypes": dtypes, "under": key}
        self.steps.append(Step("federated_sum", each.outputs, outputs, params, at))

    def _add_each(
        self, values: Sequence[Var], key: str, at: Location | None, *, is_summed: bool
    ) -> Step:
        def may_have_rows(var: Var) -> bool:
            return is_summed and _ROLES[self._rank(var)] == "client"

        program, inputs = fuse(values, self.held_maps, self._constant, self._rank, may_have_rows)
        roles = [_ROLES[self._rank(var)] for var in inputs]
        # Summing a hidden value by itself would only be a way to open it.
        reads = [{roles[index] for index in used} for used in program.dependencies()]
        if not roles or any("hidden" in own and "client" not in own for own in reads):
            raise CompileError(
                "This value would be computed under encryption, but it reads nothing of any "
                "client's. Compute it at the server instead.",
                at,
            )
        if "client" not in roles:
            roles[0] = "client"
        self.steps.append(make_map(program, inputs, CLIENTS, at, under=key, roles=tuple(roles)))
        return self.steps[-1]

    def _constant(self, var: Var) -> Array | None:
        return constant_of(var, self.origin)

    def _rank(self, var: Var) -> int:
        step = self.origin.get(var)
        if var in self.held_sums:
            role = "sum"
        elif not var.at_clients:
            role = "cohort" if step and step.op == "cohort_size" else "hidden"
        elif var in self.hidden:
            role = "hidden"
        else:
            known = step and is_move_to_clients(step) and "unseen" not in step.params
            role = "public" if known else "client"
        return _ROLES.index(role)
