"""A computation that compiles to one circuit, and the clear steps that parties run around it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fedcomp.compiler.chains import chains_of
from fedcomp.compiler.pipeline import fhe_pipeline
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.core.containers import fields_of
from fedcomp.core.errors import CohortError, CompileError, TypeMismatchError, located
from fedcomp.core.structural import digest_of
from fedcomp.core.types import StructType, Type, member_of
from fedcomp.core.values import Array, Leaf, from_leaves, to_leaves
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, MOVES, Flow, Step, Var, live_steps, path_label
from fedcomp.local.builtins import draws_at_random
from fedcomp.local.program import Program
from fedcomp.local.python import PythonProgram
from fedcomp.local.tensorflow.program import GraphProgram
from fedcomp.protocols.chain import Chain
from fedcomp.protocols.tfhe_map import MapSpec

# Returns the value of a parameter's leaf, by its number.
Given: TypeAlias = Callable[[int], Leaf]

_USE_A_CONTEXT = "Run it in a context, such as local_context(fhe_pipeline(policy))."
_CLEAR_OPS = (MAP, *MOVES, "cohort_size")


class Blueprint:
    """All that is public about a circuit: the compiled computation, and its largest cohort."""

    def __init__(self, compiled: ConcreteComputation, max_clients: int) -> None:
        self.compiled, self.max_clients = compiled, max_clients
        self._flow = flatten(compiled)
        self._chain, spec = _only_circuit(self._flow)
        self.min_clients = self._chain.decrypt.params["min_clients"] if self._chain.sum else 1
        if type(max_clients) is not int or max_clients < self.min_clients:
            raise CohortError(f"max_clients is a whole number, at least {self.min_clients}.")
        with located(self._chain.at):
            self.circuit = spec.circuit(max_clients)
        assert self._chain.each is not None
        self._before_sum, self._after_sum = self._chain.each.inputs[1:], self._chain.hidden_after
        self._refuse_repeated_draws()

    def check_cohort(self, count: int) -> None:
        if not self.min_clients <= count <= self.max_clients:
            raise CohortError(
                f"The circuit takes from {self.min_clients} to {self.max_clients} clients, "
                f"not {count}."
            )

    def by_name(self, arguments: Mapping[str, Any], who: str) -> Given:
        """A party gives only what it knows, so parameters and structs' fields may be missing."""
        flow = self._flow
        paths = [(str(first), *rest) for first, *rest in flow.parameter_paths]
        names = dict.fromkeys(path[0] for path in paths)
        if unknown := [name for name in arguments if name not in names]:
            raise TypeMismatchError(
                f"{self.compiled.__name__} has no parameter {unknown[0]}. "
                f"It has: {', '.join(map(str, names))}."
            )

        def leaf(index: int) -> Leaf:
            value = _pick(arguments, paths[index], who)
            return to_leaves(value, flow.parameters[index].member, path_label(paths[index]))[0]

        return leaf

    def client_inputs(self, given: Given) -> list[Array]:
        return self._evaluate(self._chain.encrypt.inputs, given)

    def server_inputs(self, given: Given) -> tuple[list[Array], list[Array]]:
        """Returns the server's operands for before the sum, and for after it."""
        values = self._evaluate([*self._before_sum, *self._after_sum], given)
        return values[: len(self._before_sum)], values[len(self._before_sum) :]

    def public_digest(self, inputs: Sequence[Array], other_role: str) -> bytes:
        """Of the operands that a client and the server both have, among either's `inputs`."""
        roles = [
            o.role for o in self.circuit.spec.each_operands if o.role in ("public", other_role)
        ]
        pairs = zip(inputs, roles, strict=True)
        return digest_of(tuple(np.asarray(value) for value, role in pairs if role == "public"))

    def result_leaves(self, opened: Sequence[Array], count: int, given: Given) -> list[Leaf]:
        known = dict(zip(self._chain.decrypt.outputs, opened, strict=True))
        for step in self._flow.steps:
            if step.op == "cohort_size":
                known[step.outputs[0]] = np.array(count, np.int64)
        return self._evaluate(self._flow.results, given, known)

    def result(self, opened: Sequence[Array], count: int, given: Given) -> Any:
        """What one client sees: a part at CLIENTS is its own value."""
        spec = _unplaced(self.compiled.type_signature.result)
        return from_leaves(spec, self.result_leaves(opened, count, given))

    def refuse_hidden_finish(self, policy: Encryption) -> None:
        """Whoever finishes the result holds the secret key, and so may be a client."""
        flow = self._flow
        read = {*flow.results, *(v for s in self._clear_steps(flow.results) for v in s.inputs)}
        hidden = hidden_parameters(flow, policy) & read
        for var, path in zip(flow.parameters, flow.parameter_paths, strict=True):
            if var in hidden:
                raise CompileError(
                    f"{path_label(path)} is hidden from the clients, but is read after the result "
                    "is opened. Set hide_sums=True, which puts that step in the circuit."
                )

    def _clear_steps(self, wanted: Sequence[Var]) -> list[Step]:
        return live_steps([s for s in self._flow.steps if s is not self._chain.decrypt], wanted)

    def _refuse_repeated_draws(self) -> None:
        """Each party works out what it needs by itself, so a random step would differ by party."""
        results = self._flow.results
        by_clients = [self._chain.encrypt.inputs, [var for var in results if var.at_clients]]
        once = [[*self._before_sum, *self._after_sum], [v for v in results if not v.at_clients]]
        runs = collections.Counter(step for wanted in once for step in self._clear_steps(wanted))
        for step in (step for wanted in by_clients for step in self._clear_steps(wanted)):
            runs[step] += 1 if step.outputs[0].at_clients else 2
        for step, count in runs.items():
            if count > 1 and step.op == MAP and _may_be_random(step.program):
                raise CompileError(
                    f"{step.program.name} may be random, and would run more than once. Pass its "
                    f"result as an argument. {_USE_A_CONTEXT}",
                    step.at,
                )

    def _evaluate(
        self, wanted: Sequence[Var], given: Given, known: Mapping[Var, Leaf] = {}
    ) -> list[Leaf]:
        flow = self._flow
        steps = live_steps([s for s in flow.steps if known.keys().isdisjoint(s.outputs)], wanted)
        if any(step.op == "cohort_size" for step in steps):
            raise CompileError(f"A clear step needs the cohort's size too early. {_USE_A_CONTEXT}")
        read = {*wanted, *(var for step in steps for var in step.inputs)}
        values = {var: var.constant for var in read if var.constant is not None} | dict(known)
        values |= {var: given(index) for index, var in enumerate(flow.parameters) if var in read}
        for step in steps:
            inputs = [values[var] for var in step.inputs]
            with located(step.at):
                outputs = step.program.run(inputs) if step.op == MAP else inputs
            values.update(zip(step.outputs, outputs, strict=True))
        return [values[var] for var in wanted]


def compile_under(policy: Encryption, computation: Any) -> ConcreteComputation:
    compiled = fhe_pipeline(attrs.evolve(policy, separate_maps=False)).compile(computation)
    assert isinstance(compiled, ConcreteComputation)
    return compiled


def _only_circuit(flow: Flow) -> tuple[Chain, MapSpec]:
    name, chains = flow.source.__name__, chains_of(flow)
    specs = [chain.spec for chain in chains if isinstance(chain.spec, MapSpec)]
    if not specs:
        raise CompileError(
            f"Under this policy no map of {name} runs under FHE, so it has no circuit. "
            'Set hide_from_clients, hide_sums or maps="all".'
        )
    if len(chains) > 1:
        raise CompileError(
            f"{name} has {len(chains)} encrypted aggregates, and a circuit is one. "
            + _USE_A_CONTEXT,
            chains[1].at,
        )
    [chain] = chains
    for step in flow.steps:
        if step not in chain.steps and step.op not in _CLEAR_OPS:
            what = step.params.get("intrinsic", step.op)
            raise CompileError(f"{what} cannot be part of a circuit. {_USE_A_CONTEXT}", step.at)
        # Specs come from another party, who must not choose what Python runs here.
        if step.op == MAP and any(isinstance(p, PythonProgram) for p in step.program.walk()):
            raise CompileError(
                f"A python_computation cannot be part of a circuit. {_USE_A_CONTEXT}", step.at
            )
    return chain, specs[0]


def _may_be_random(program: Program) -> bool:
    try:
        for part in program.walk():
            if isinstance(part, GraphProgram):
                part.to_tensor_program()
    except CompileError:
        return True
    return draws_at_random(program)


def _pick(arguments: Mapping[str, Any], path: Sequence[str | int], who: str) -> Any:
    value: Any = arguments
    for part in path:
        fields = fields_of(value) or []
        found = [
            item
            for index, (name, item) in enumerate(fields)
            if part == (name if isinstance(part, str) else index)
        ]
        if not found:
            raise TypeMismatchError(f"{who} needs {path_label(path)}, given by name.")
        [value] = found
    return value


def _unplaced(spec: Type) -> Type:
    if not isinstance(spec, StructType):
        return member_of(spec)
    return StructType([(name, _unplaced(part)) for name, part in spec.elements], spec.container)
