"""The Encrypt pass: replaces each sum, selection and marked chain by its encrypted form.

Minima and maxima become sums here, so that no pass of the user's can take those for its own.
A marked chain becomes inner products if it is separable, and else a circuit.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from fedcomp.compiler.analysis import labels_of, ranges_of
from fedcomp.compiler.chains import chains_of, selection_of
from fedcomp.compiler.extremes import search_for_extremes
from fedcomp.compiler.keys import fresh_keys
from fedcomp.compiler.policy import Encryption
from fedcomp.compiler.separate import steps_for, why_a_circuit
from fedcomp.core.errors import CompileError, located
from fedcomp.core.types import CLIENTS, SERVER, tensor_types
from fedcomp.language.computation import Computation, ConcreteComputation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, SELECT, Flow, Step, Var, make_step
from fedcomp.protocols.chain import Chain
from fedcomp.protocols.registry import DEFAULT_FOR_MAPS


@attrs.frozen
class Encrypt:
    policy: Encryption

    def __call__(self, computation: Computation) -> ConcreteComputation:
        return self.on_flow(flatten(computation)).to_computation()

    def on_flow(self, flow: Flow) -> Flow:
        flow = search_for_extremes(flow, self.policy)
        flow = _Encrypter(flow, self.policy).run()
        for chain in chains_of(flow):
            # Parameters wait for the cohort's size, but most refusals need not.
            try:
                with located(chain.at):
                    chain.protocol.check(chain.spec, self.policy.min_clients)
            except CompileError as error:
                if chain.protocol.runs_maps:
                    reason = why_a_circuit(chain, flow.producers(), self.policy)
                    error.message += f"\nIt needs a circuit because {reason}."
                raise
        return flow


class _Encrypter:
    def __init__(self, flow: Flow, policy: Encryption) -> None:
        self.flow, self.policy = flow, policy
        self.steps: list[Step] = []
        self.keys = fresh_keys(flow)
        self.origin = flow.producers()
        self.labels = labels_of(flow)
        self.marked: dict[str, list[Step]] = collections.defaultdict(list)
        for step in flow.steps:
            if "under" in step.params:
                self.marked[step.params["under"]].append(step)
        self.unseen = {s.inputs[0]: s.outputs[0] for s in flow.steps if s.params.get("unseen")}
        # Bound's ranges are for the reader: a pass since then may have changed what is summed.
        sources = [s for s in flow.steps if s.op == "federated_sum" or "under" in s.params]
        self.ranges = ranges_of(flow, [var for step in sources for var in step.inputs])

    def run(self) -> Flow:
        for step in self.flow.steps:
            if "under" in step.params:
                chain = self.marked[step.params["under"]]
                if step is chain[-1]:
                    self._encrypt_chain(chain)
            elif step.op == "federated_sum":
                self._encrypt_sum(step)
            elif step.op == "clear_fold":
                least = max(self.policy.min_clients, step.params.get("min_clients", 0))
                self.steps.append(step.with_params(min_clients=least))
            elif step.op == "clear_serve" and "federated_select" not in self.policy.allow_clear:
                self._add(SELECT, step.inputs, step, program=step.program)
                self.steps[-1] = attrs.evolve(self.steps[-1], outputs=step.outputs)
                with located(step.at):
                    selection_of(step)
            elif not step.params.get("unseen"):
                self.steps.append(step)
        return self.flow.with_steps(self.steps)

    def _add(self, op: str, inputs: Sequence[Var], like: Step, **params: object) -> Var:
        with located(like.at):
            self.steps.append(make_step(op, inputs, like.at, **params))
        return self.steps[-1].outputs[0]

    def _describe(self, operands: Sequence[Var], roles: Sequence[str]) -> dict[str, object]:
        return {
            "ranges": tuple(self.ranges[var] for var in operands),
            "labels": tuple(self.labels.get(var, "a constant") for var in operands),
            "roles": tuple(roles),
        }

    def _encrypt_sum(self, step: Step) -> None:
        if not all(self.ranges[var] for var in step.inputs):
            raise CompileError(
                "Complex numbers have no encrypted sum. Sum their real and imaginary parts.",
                step.at,
            )
        described = self._describe(step.inputs, ["client"] * len(step.inputs))
        if self.policy.noise:
            described["noise"] = self.policy.noise_for(len(step.inputs))
        value = self._add(
            "encrypt", step.inputs, step, scheme=self.policy.sums, key=next(self.keys), **described
        )
        self._decrypt(self._sum(value, step), step)

    def _sum(self, value: Var, step: Step) -> Var:
        before = tensor_types([var.type for var in step.inputs], step.op)
        after = tensor_types([var.type for var in step.outputs], step.op)
        params = {} if before == after else {"dtypes": tuple(spec.dtype for spec in after)}
        return self._add("homomorphic_sum", [value], step, **params)

    def _encrypt_chain(self, chain: list[Step]) -> None:
        each, *rest = chain
        linked = all(
            later.inputs[: len(earlier.outputs)] == earlier.outputs
            for earlier, later in zip(chain, rest, strict=False)
        )
        if [step.op for step in chain] != [MAP, "federated_sum", MAP][: len(chain)] or not linked:
            raise CompileError("A pass broke up a chain that Place had put under one key.", each.at)
        roles, start = each.params["roles"], len(self.steps)
        private, known = roles.count("client"), len(roles) - roles.count("hidden")
        rows = {}
        if not all(spec.is_static for spec in tensor_types(each.program.input_types, each.op)):
            rows = {"max_rows": self.policy.max_rows, "block_rows": self.policy.block_rows}
        value = self._add(
            "encrypt",
            each.inputs[:known],
            each,
            scheme=DEFAULT_FOR_MAPS,
            key=each.params["under"],
            max_key_bytes=self.policy.max_key_bytes,
            **rows,
            **self._describe(each.inputs[:known], roles[:known]),
        )
        value = self._add(
            "homomorphic_map",
            [value, *(self.origin[var].inputs[0] for var in each.inputs[private:])],
            each,
            program=each.program,
            precompute=self.policy.maps == "needed",
            **self._describe(each.inputs[private:], roles[private:]),
        )
        if rest:
            value = self._sum(value, rest[0])
        for after in rest[1:]:
            operands = after.inputs[len(rest[0].outputs) :]
            described = self._describe(operands, after.params["roles"])
            value = self._add(
                "homomorphic_map", [value, *operands], after, program=after.program, **described
            )
        self._decrypt(value, chain[-1])
        encrypt, *middle, decrypt = self.steps[start:]
        mapped, total, last = [*middle, None, None][:3]
        circuit = Chain(encrypt, mapped, total, last, decrypt)
        self.steps[start:] = steps_for(circuit, self.origin, self.policy)

    def _decrypt(self, value: Var, last: Step) -> None:
        outputs = [self.unseen.get(var, var) for var in last.outputs]
        to = CLIENTS if outputs[0].at_clients else SERVER
        self._add("decrypt", [value], last, to=to, min_clients=self.policy.min_clients)
        self.steps[-1] = attrs.evolve(self.steps[-1], outputs=outputs)
