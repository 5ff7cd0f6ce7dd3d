"""The intrinsics that the Encrypt pass inserts.

Their type rules say only what fits together. Whether a scheme can run the steps is for its
protocol to say, and whether an opening is permitted is for Verify.
"""

from __future__ import annotations

from types import NoneType
from typing import ClassVar

import numpy as np

from fedcomp.core.errors import TypeMismatchError
from fedcomp.core.ranges import Range
from fedcomp.core.types import (
    CLIENTS,
    SERVER,
    EncryptedType,
    FederatedType,
    Placement,
    SequenceType,
    TensorType,
    Type,
    all_assignable,
    leaf_types,
    member_of,
    placement_of,
    tensor_types,
)
from fedcomp.language.flow import bundle
from fedcomp.language.intrinsics.sums import COHORT_SIZE, check_ranges, sum_types
from fedcomp.language.registry import IntrinsicDef, Params, register
from fedcomp.local.composite import Lookup
from fedcomp.local.tensor import TensorProgram

# What the compiler knows of each clear operand.
_OPERAND_PARAMS = {
    "ranges": (tuple, (Range, NoneType)),
    "labels": (tuple, str),
    "roles": (tuple, str),
}


def _ciphertext(spec: Type, intrinsic: str) -> tuple[EncryptedType, Placement]:
    member, placement = member_of(spec), placement_of(spec)
    if not isinstance(member, EncryptedType) or placement is None:
        raise TypeMismatchError(f"{intrinsic} takes an encrypted value, not {spec}.")
    return member, placement


def _clear_operands(
    leaves: list[Type], params: Params, roles: tuple[str, ...], intrinsic: str
) -> tuple[TensorType, ...]:
    """Checks the operands' descriptions. They come grouped by role, in the order of `roles`."""
    tensors = tensor_types(leaves, intrinsic)
    check_ranges(params["ranges"], tensors)
    given = params["roles"]
    in_order = tuple(role for role in roles for _ in range(given.count(role)))
    if given != in_order or not len(given) == len(params["labels"]) == len(tensors):
        raise TypeMismatchError(f"Each operand of {intrinsic} needs a label and one of {roles}.")
    for tensor, role in zip(tensors, given, strict=True):
        has_rows = role == "client" and {"max_rows", "block_rows"} <= params.keys()
        if tensor.dtype.kind not in "biuf" or not (tensor.is_static or has_rows):
            raise TypeMismatchError(
                f"Only real numbers of fixed shape are encrypted, not {tensor}."
            )
    return tensors


@register
class _Encrypt(IntrinsicDef):
    """Encrypts each client's own values. "public" operands only help a client to encode them."""

    name = "encrypt"
    param_kinds: ClassVar = {
        "scheme": str,
        "key": str,
        "max_key_bytes": int,
        "noise": (tuple, float),
        "max_rows": int,
        "block_rows": int,
        **_OPERAND_PARAMS,
    }
    required = ("scheme", "key", *_OPERAND_PARAMS)

    def result_type(self, argument: Type, params: Params) -> Type:
        leaves, scheme = leaf_types(argument), params["scheme"]
        operands = _clear_operands(leaves, params, ("client", "public"), self.name)
        tensors = operands[: params["roles"].count("client")]
        if not tensors or {*map(placement_of, leaves)} != {CLIENTS}:
            raise TypeMismatchError(f"{argument} cannot be encrypted under {scheme}.")
        return FederatedType(EncryptedType(tensors, scheme, params["key"]), CLIENTS)


@register
class _HomomorphicMap(IntrinsicDef):
    """Runs `program` at the server, on ciphertexts and then on values that the server has."""

    name = "homomorphic_map"
    param_kinds: ClassVar = {"program": TensorProgram, "precompute": bool, **_OPERAND_PARAMS}
    required = ("program", *_OPERAND_PARAMS)

    def result_type(self, argument: Type, params: Params) -> Type:
        first, *rest = leaf_types(argument) or [argument]
        source, placement = _ciphertext(first, self.name)
        roles = ("public", "hidden") if placement is CLIENTS else ("hidden", "cohort")
        clear, program = _clear_operands(rest, params, roles, self.name), params["program"]
        pairs = zip(clear, params["roles"], strict=True)
        if (
            CLIENTS in map(placement_of, rest)
            or any(role == "cohort" and spec != COHORT_SIZE for spec, role in pairs)
            or not all_assignable(program.input_types, [*source.tensors, *clear])
            or not all(output.is_static for output in program.output_types)
        ):
            raise TypeMismatchError(f"{program.name} cannot run on {argument}.")
        result = EncryptedType(program.output_types, source.scheme, source.key)
        return FederatedType(result, placement)


@register
class _HomomorphicSum(IntrinsicDef):
    name = "homomorphic_sum"
    param_kinds: ClassVar = {"dtypes": (tuple, np.dtype)}

    def result_type(self, argument: Type, params: Params) -> Type:
        source, placement = _ciphertext(argument, self.name)
        if placement is not CLIENTS:
            raise TypeMismatchError(f"{self.name} adds up one value per client, not {argument}.")
        dtypes = params.get("dtypes", tuple(tensor.dtype for tensor in source.tensors))
        totals = tuple(sum_types(source.tensors, dtypes))
        return FederatedType(EncryptedType(totals, source.scheme, source.key), SERVER)


@register
class _Decrypt(IntrinsicDef):
    """Opens a value for `to`, provided that it holds at least `min_clients` clients' values."""

    name = "decrypt"
    param_kinds: ClassVar = {"to": Placement, "min_clients": int}
    required = tuple(param_kinds)

    def result_type(self, argument: Type, params: Params) -> Type:
        source, placement = _ciphertext(argument, self.name)
        member = bundle(source.tensors)
        if placement is CLIENTS and params["to"] is SERVER:
            member = SequenceType(member)
        return FederatedType(member, params["to"], all_equal=placement is SERVER)


@register
class _EncryptedSelect(IntrinsicDef):
    """Gives each client `program`'s rows for its keys, which the server gets only encrypted."""

    name = "encrypted_select"
    param_kinds: ClassVar = {"program": Lookup}
    required = tuple(param_kinds)

    def result_type(self, argument: Type, params: Params) -> Type:
        leaves, program = leaf_types(argument), params["program"]
        placements = [CLIENTS, *[SERVER] * (len(leaves) - 1)]
        if [*map(placement_of, leaves)] != placements or not all_assignable(
            program.input_types, [*map(member_of, leaves)]
        ):
            raise TypeMismatchError(f"{self.name} of {program.name} cannot take {argument}.")
        return FederatedType(program.result, CLIENTS)
