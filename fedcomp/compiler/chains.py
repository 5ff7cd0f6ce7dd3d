"""Reads a flow's encrypted steps as chains: from one encryption to the one opening of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from fedcomp.core.errors import CompileError
from fedcomp.core.location import Location
from fedcomp.core.ranges import Range
from fedcomp.core.structural import Structural
from fedcomp.core.types import EncryptedType, TensorType, tensor_types
from fedcomp.crypto import bfv, tfhe
from fedcomp.language.flow import Flow, Step, Var
from fedcomp.language.intrinsics.encrypted import BFV

_MAP, _SUM = "homomorphic_map", "homomorphic_sum"
_SHAPES = {BFV: [[_SUM]], "tfhe": [[_MAP], [_MAP, _SUM], [_MAP, _SUM, _MAP]]}


@attrs.frozen(eq=False, slots=False)
class SumSpec(Structural):
    """An encrypted sum, before the cohort's size fixes its parameters."""

    fields: tuple[bfv.Field, ...]

    def layout(self, clients: int) -> bfv.Layout:
        capacity = bfv.round_up_cohort(clients)
        if capacity not in self._layouts:
            self._layouts[capacity] = bfv.choose_layout(self.fields, capacity)
        return self._layouts[capacity]

    @functools.cached_property
    def _layouts(self) -> dict[int, bfv.Layout]:
        return {}  # Capacities are powers of two, so it stays small.


@attrs.frozen(eq=False, slots=False)
class MapSpec(Structural):
    """An encrypted map, with any sum and map after it, before the cohort's size is known."""

    spec: tfhe.CircuitSpec
    max_key_bytes: int

    def circuit(self, clients: int) -> tfhe.Circuit:
        capacity = tfhe.round_up_cohort(clients)
        return tfhe.lower(self.spec, capacity, max_key_bytes=self.max_key_bytes)


@attrs.frozen(eq=False, slots=False)
class Chain:
    encrypt: Step
    each: Step | None
    sum: Step | None
    after: Step | None
    decrypt: Step

    @property
    def key(self) -> str:
        return str(self.encrypt.params["key"])

    @property
    def at(self) -> Location | None:
        return self.decrypt.at

    @property
    def hidden_after(self) -> list[Var]:
        """The server's operands of the map after the sum."""
        return _with_role(self.after, "hidden")

    @functools.cached_property
    def spec(self) -> SumSpec | MapSpec:
        dtypes = tuple(t.dtype for t in _tensors(self.sum.outputs[0])) if self.sum else None
        own = [op for op in _operands(self.encrypt, self.encrypt.inputs) if op.role == "client"]
        if self.each is None:
            return SumSpec(
                tuple(
                    bfv.Field(op.type, op.range or Range.of_dtype(op.type.dtype), dtype, op.label)
                    for op, dtype in zip(own, dtypes or (), strict=True)
                )
            )
        after = self.after
        spec = tfhe.CircuitSpec(
            self.each.params["program"],
            (*own, *_operands(self.each, self.each.inputs[1:])),
            dtypes,
            after.params["program"] if after else None,
            _operands(after, after.inputs[1:]) if after else (),
            self.each.params.get("precompute", True),
        )
        return MapSpec(spec, self.encrypt.params.get("max_key_bytes", 2**30))


def _with_role(step: Step | None, role: str) -> list[Var]:
    roles = step.params["roles"] if step else ()
    values = step.inputs[len(step.inputs) - len(roles) :] if step else ()
    return [var for var, own in zip(values, roles, strict=True) if own == role]


def _tensors(var: Var) -> tuple[TensorType, ...]:
    assert isinstance(var.member, EncryptedType)
    return var.member.tensors


def _operands(step: Step, values: Sequence[Var]) -> tuple[tfhe.Operand, ...]:
    types, params = tensor_types([var.type for var in values], step.op), step.params
    described = zip(types, params["ranges"], params["roles"], params["labels"], strict=True)
    return tuple(tfhe.Operand(*description) for description in described)


def chains_of(flow: Flow) -> list[Chain]:
    origin, chains, keys = flow.producers(), [], set()
    if any(isinstance(var.member, EncryptedType) for var in (*flow.parameters, *flow.results)):
        raise CompileError("A ciphertext cannot be a computation's argument or result.")
    for decrypt in (step for step in flow.steps if step.op == "decrypt"):
        steps = [origin[decrypt.inputs[0]]]
        while steps[0].op != "encrypt":
            steps.insert(0, origin[steps[0].inputs[0]])
        encrypt, *middle = steps
        scheme, key = encrypt.params["scheme"], encrypt.params["key"]
        if key in keys:
            raise CompileError(f"Each aggregate is opened once, but {key} is twice.", decrypt.at)
        keys.add(key)
        if [step.op for step in middle] not in _SHAPES[scheme] or not (
            len(middle) > 1 or scheme == BFV or decrypt.outputs[0].at_clients
        ):
            raise CompileError(f"No party can run these steps under {scheme}.", decrypt.at)
        parts: list[Step | None] = [None, *middle, None] if scheme == BFV else [*middle, None, None]
        chains.append(Chain(encrypt, parts[0], parts[1], parts[2], decrypt))
        _check_operands(chains[-1], origin)
    return chains


def _check_operands(chain: Chain, origin: dict[Var, Step]) -> None:
    """A role is a claim about where a value comes from, and a false one gives a wrong number."""
    sources = [
        origin[var].inputs if var in origin else () for var in _with_role(chain.encrypt, "public")
    ]
    sizes = [var in origin and origin[var].op for var in _with_role(chain.after, "cohort")]
    if sources != [(var,) for var in _with_role(chain.each, "public")] or {*sizes} - {
        "cohort_size"
    }:
        raise CompileError(f"The operands under {chain.key} do not have their roles.", chain.at)
