"""A computation's flat form: primitive steps over single tensors and sequences.

Structs, zips, lambdas and blocks are gone, so a pass that analyses data flow reads one list.
`flattening.flatten` gives any computation's Flow, and `Flow.to_computation` goes back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core.containers import to_tuple
from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.location import Location
from fedcomp.core.types import (
    CLIENTS,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    Type,
    all_assignable,
    leaf_paths,
    leaf_types,
    member_of,
    placed,
    placement_of,
)
from fedcomp.core.values import Array
from fedcomp.language.computation import PACKED, ConcreteComputation
from fedcomp.language.nodes import (
    Block,
    Call,
    Lambda,
    Literal,
    LocalComputation,
    Node,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
)
from fedcomp.language.registry import definition_of
from fedcomp.local.program import Program

# The op of a step that runs a program, wherever that is.
MAP = "federated_map"
# The op of a `federated_select` whose keys the server does not learn.
SELECT = "encrypted_select"
# The ops that copy one value to a placement.
MOVES = ("federated_broadcast", "federated_value")


@attrs.frozen(eq=False)
class Var:
    """One leaf, compared by identity. An unplaced one is a constant, or lives at the server."""

    type: Type
    constant: Array | None = None

    @property
    def member(self) -> Type:
        return member_of(self.type)

    @property
    def placement(self) -> Placement | None:
        return placement_of(self.type)

    @property
    def at_clients(self) -> bool:
        return self.placement is CLIENTS


@attrs.frozen(eq=False)
class Step:
    op: str
    inputs: tuple[Var, ...] = attrs.field(converter=to_tuple)
    outputs: tuple[Var, ...] = attrs.field(converter=to_tuple)
    params: Mapping[str, Any]
    at: Location | None

    @property
    def program(self) -> Program:
        program: Program = self.params["program"]
        return program

    def with_params(self, **params: Any) -> Step:
        return attrs.evolve(self, params={**self.params, **params})

    def reading(self, replacements: Mapping[Var, Var]) -> Step:
        return attrs.evolve(self, inputs=[replacements.get(var, var) for var in self.inputs])

    def restricted(self, kept: Sequence[int]) -> Step:
        """For a step that treats each leaf on its own, such as a sum: only these leaves."""
        params = {
            name: tuple(value[index] for index in kept) if isinstance(value, tuple) else value
            for name, value in self.params.items()
        }
        inputs, outputs = [self.inputs[i] for i in kept], [self.outputs[i] for i in kept]
        return Step(self.op, inputs, outputs, params, self.at)


def is_move_to_clients(step: Step) -> bool:
    return step.op in MOVES and step.outputs[0].at_clients


def constant_of(var: Var, producers: Mapping[Var, Step]) -> Array | None:
    """Returns the constant that `var` is, or is a copy of."""
    while (step := producers.get(var)) and step.op in MOVES:
        var = step.inputs[0]
    return var.constant


def bundle(types: Sequence[Type]) -> Type:
    return types[0] if len(types) == 1 else StructType(types, tuple)


def make_step(op: str, inputs: Sequence[Var], at: Location | None, **params: Any) -> Step:
    """Returns a type-checked step, with new Vars for its outputs."""
    result = definition_of(op).check(bundle([var.type for var in inputs]), params)
    return Step(op, inputs, [Var(leaf) for leaf in leaf_types(result)], params, at)


def make_map(
    program: Program,
    inputs: Sequence[Var],
    placement: Placement | None,
    at: Location | None,
    **params: Any,
) -> Step:
    """The inputs must be at `placement` already."""
    if not all_assignable(program.input_types, [var.member for var in inputs]):
        raise TypeMismatchError(f"{program.name} cannot take these inputs.", at)
    alike = all(isinstance(var.type, FederatedType) and var.type.all_equal for var in inputs)
    if placement is CLIENTS and program.is_builtin and alike:
        params["all_equal"] = True
    outputs = [Var(placed(t, placement, "all_equal" in params)) for t in program.output_types]
    return Step(MAP, inputs, outputs, {"program": program, "placement": placement, **params}, at)


@attrs.frozen(eq=False)
class Flow:
    source: ConcreteComputation
    parameters: tuple[Var, ...]
    steps: Sequence[Step]
    results: tuple[Var, ...] = attrs.field(converter=to_tuple)

    @property
    def parameter_paths(self) -> list[tuple[str | int, ...]]:
        """Each parameter leaf's path, starting with the name of a Python parameter."""
        name = self.source.parameter_name
        prefix = () if name is None or name == PACKED else (name,)
        return [(*prefix, *path) for path in leaf_paths(self.source.type_signature.parameter)]

    def producers(self) -> dict[Var, Step]:
        return {var: step for step in self.steps for var in step.outputs}

    def with_steps(self, steps: Iterable[Step], replacements: Mapping[Var, Var] = {}) -> Flow:
        """Returns the flow of these steps, without those that no result needs."""
        results = [replacements.get(var, var) for var in self.results]
        return Flow(self.source, self.parameters, live_steps(list(steps), results), results)

    def to_computation(self) -> ConcreteComputation:
        parameter = self.source.node.parameter
        nodes = dict(zip(self.parameters, _leaf_nodes(parameter) if parameter else [], strict=True))

        def node_of(var: Var) -> Node:
            if var not in nodes:
                nodes[var] = Literal(var.constant)
            return nodes[var]

        bindings = []
        for index, step in enumerate(self.steps):
            call = _to_call(step, [node_of(var) for var in step.inputs])
            bindings.append((f"%{index}", call))
            outputs = _leaf_nodes(Reference(f"%{index}", call.type))
            nodes.update(zip(step.outputs, outputs, strict=True))
        result = _assemble(self.source.type_signature.result, map(node_of, self.results))
        body = Block(bindings, result) if bindings else result
        return ConcreteComputation(Lambda(parameter, body), self.source.__name__)


def live_steps(steps: Sequence[Step], results: Iterable[Var]) -> list[Step]:
    live, kept = set(results), []
    for step in reversed(steps):
        used = [index for index, var in enumerate(step.outputs) if var in live]
        if used:
            # A sum that nothing uses must not be opened along with its neighbours.
            if step.op == "federated_sum" and len(used) < len(step.outputs):
                step = step.restricted(used)
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def path_label(path: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(parts).removeprefix(".")


def _leaf_nodes(node: Node) -> list[Node]:
    struct = member_of(node.type)
    if not isinstance(struct, StructType):
        return [node]
    return [leaf for index in range(len(struct)) for leaf in _leaf_nodes(Selection(node, index))]


def _bundle_nodes(nodes: Sequence[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else Struct(nodes, tuple)


def _to_call(step: Step, inputs: Sequence[Node]) -> Call:
    argument, params = _bundle_nodes(inputs), dict(step.params)
    if step.op != MAP:
        return call_intrinsic(step.op, argument, at=step.at, **params)
    program, placement = params.pop("program"), params.pop("placement")
    parameter = bundle(program.input_types) if inputs else None
    local = LocalComputation(program, FunctionType(parameter, bundle(program.output_types)))
    if placement is None:
        return Call(local, argument if inputs else None, at=step.at)
    if not inputs:
        return call_intrinsic("federated_eval", local, at=step.at, placement=placement)
    return call_intrinsic(MAP, Struct([local, argument], tuple), at=step.at, **params)


def _assemble(spec: Type, leaves: Iterator[Node]) -> Node:
    if isinstance(spec, StructType):
        return Struct([(name, _assemble(t, leaves)) for name, t in spec.elements], spec.container)
    node = _bundle_nodes([next(leaves) for _ in leaf_types(spec)])
    if node.type == spec and not isinstance(member_of(spec), StructType):
        return node
    return call_intrinsic("restructure", node, type=spec)
