"""What every protocol for encrypted sums shares."""

from __future__ import annotations

import abc
import functools
import warnings
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import CompileError, CostWarning, FormatError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import ADDED_LATER
from fedcomp.core.types import TensorType
from fedcomp.crypto.encoding import Field, round_up_cohort
from fedcomp.crypto.masks.noise import Noise
from fedcomp.plans.command import CommandSet, Spec
from fedcomp.plans.kinds import Tensors
from fedcomp.plans.party import PartyResources
from fedcomp.plans.roles import Role
from fedcomp.protocols.chain import Chain
from fedcomp.protocols.interface import Cost, EncryptedProtocol

# A warning is worth reading once bounds would save this many bytes, on more than so few values.
_WORTH_SAVING, _FEW_VALUES = 1_000_000, 3125
_ROOM_FOR_ESTIMATES = 2**20


@attrs.frozen(eq=False, slots=False)
class SumSpec(Spec):
    """The tensors of one encrypted sum, with their ranges. `noise` has a scale for each, if any.

    `is_tagged` does nothing. It is in the fingerprints of plans that sites kept under 0.2.0.
    """

    protocol: CommandSet = attrs.field(eq=lambda protocol: protocol.name)
    fields: tuple[Field, ...]
    noise: tuple[float, ...] = attrs.field(default=(), metadata=ADDED_LATER)
    is_tagged: bool = attrs.field(default=False, metadata=ADDED_LATER)

    @functools.cached_property
    def added_noise(self) -> Noise | None:
        return Noise(self.fields, self.noise) if self.noise else None

    @property
    def is_always_masked(self) -> bool:
        return bool(self.noise)

    @property
    def summed_fields(self) -> tuple[Field, ...]:
        return self.added_noise.summed_fields if self.added_noise else self.fields

    def capacity(self, clients: int, keyholders: int) -> int:
        """A key holder that adds noise takes a client's room."""
        return round_up_cohort(clients + keyholders if self.noise else clients)

    @property
    def size(self) -> int:
        return sum(field.type.size for field in self.fields)

    def __str__(self) -> str:
        types = ", ".join(str(field.type) for field in self.fields)
        scales = ", ".join(f"{scale:g}" for scale in self.noise)
        return f"{types} (each key holder adds noise of scale {scales})" if self.noise else types


SUMMANDS = Tensors(lambda spec: [field.type for field in spec.fields])
TOTALS = Tensors(lambda spec: [TensorType(f.result_dtype, f.type.shape) for f in spec.fields])


class SumProtocol(EncryptedProtocol):
    """A subclass has a `name`, a `title`, `commands` and `trust`, and `schedule` and `cost`."""

    spec_class: type[SumSpec] = SumSpec

    @abc.abstractmethod
    def cost(self, spec: Any, clients: int) -> Cost: ...

    def measure(self, spec: Any, clients: int, resources: PartyResources) -> Cost:
        return self.cost(spec, clients)

    def largest_message(self, spec: Any, clients: int, keyholders: int, role: Role) -> int:
        """A cost may be an estimate, so this leaves room. A protocol that knows overrides it."""
        cost = self.cost(spec, clients)
        return 2 * (cost.upload_bytes + cost.key_bytes) + _ROOM_FOR_ESTIMATES

    def spec_of(self, chain: Chain) -> SumSpec:
        pairs = zip(chain.client_operands, chain.sum_dtypes or (), strict=True)
        fields = (
            Field(value.type, value.range or Range.of_dtype(value.type.dtype), dtype, value.label)
            for value, dtype in pairs
        )
        return self._spec(tuple(fields), chain.encrypt.params.get("noise", ()))

    def encode_spec(self, spec: SumSpec) -> tuple[Any, ...]:
        fields = tuple((f.type, f.range, f.result_dtype, f.label) for f in spec.fields)
        return fields, spec.noise, spec.is_tagged

    def decode_spec(self, parts: tuple[Any, ...]) -> SumSpec:
        match parts:
            case (tuple(fields), tuple(noise), bool(is_tagged)) if {*map(type, noise)} <= {float}:
                return self._spec(tuple(map(_decode_field, fields)), tuple(noise), is_tagged)
        raise FormatError("It does not have the parts of an encrypted sum.")

    def _spec(
        self, fields: tuple[Field, ...], noise: tuple[float, ...], is_tagged: bool = False
    ) -> SumSpec:
        if noise and not self.can_mask:
            raise CompileError(f"A sum under {self.title} cannot carry noise.")
        return self.spec_class(self, fields, noise, is_tagged)


def warn_if_unbounded(spec: SumSpec, upload_bytes: int, bounded_bytes_a_value: int) -> bool:
    """Warns, and returns True, if bounds would save much of each client's upload."""
    bounded = bounded_bytes_a_value * spec.size
    if upload_bytes <= 2 * bounded + _WORTH_SAVING or spec.size <= _FEW_VALUES:
        return False
    largest = max(spec.fields, key=lambda field: field.type.size)
    warnings.warn(
        f"An exact sum of {largest.label} ({largest.type}, {largest.range}) uploads "
        f"{upload_bytes / 1e6:,.1f} MB a client. Bounds with a step, such as "
        f"Bounds(-1, 1, step=2**-21), would cut that to about {bounded / 1e6:,.1f} MB.",
        CostWarning,
        stacklevel=2,
    )
    return True


def _decode_field(part: object) -> Field:
    match part:
        case (TensorType() as tensor, Range() as known, np.dtype() as dtype, str(label)):
            return Field(tensor, known, dtype, label)
    raise FormatError("Each tensor of a sum has a type, a range, a result's dtype and a label.")
