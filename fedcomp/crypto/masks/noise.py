"""Privacy noise that the key holders add inside their releases.

A noisy sum is a sum of whole steps in which each key holder is one more contributor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.core.errors import CompileError
from fedcomp.core.noise import TAIL, discrete_gaussian
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import Field, Summand, in_steps, rounded
from fedcomp.crypto.encoding.field import overflow_error

# With a million contributors, totals of such counts are still exact in float64.
_MOST_STEPS = 2**32


@attrs.frozen(eq=False, slots=False)
class Noise:
    """`scales` has each field's standard deviation, in the field's own units."""

    fields: tuple[Field, ...]
    scales: tuple[float, ...]

    def __attrs_post_init__(self) -> None:
        if len(self.scales) != len(self.fields):
            raise CompileError(
                f"`noise` has {len(self.scales)} scales, and the sum {len(self.fields)} tensors."
            )
        for field, scale in zip(self.fields, self.scales, strict=True):
            if not 0 <= scale < math.inf:
                raise CompileError(f"The noise of {field.label} needs a scale of 0 or more.")
            if scale:
                _check_takes_noise(field, scale)

    @functools.cached_property
    def summed_fields(self) -> tuple[Field, ...]:
        """What is really added. Key holders add zeros to a field that has no noise."""
        pairs = zip(self.fields, self.scales, strict=True)
        return tuple(_steps_field(f, scale) if scale else _with_zero(f) for f, scale in pairs)

    def to_summands(self, values: Sequence[Summand]) -> list[Array]:
        summands = []
        for field, summed, scale, value in zip(
            self.fields, self.summed_fields, self.scales, values, strict=True
        ):
            if scale:
                summands.append(in_steps(field, value, summed.type.dtype))
            else:
                summands.append(rounded(value))
                field.check(summands[-1])
        return summands

    def draw(self) -> list[Array]:
        """One key holder's summands."""
        summands = []
        for field, summed, scale in zip(self.fields, self.summed_fields, self.scales, strict=True):
            steps = discrete_gaussian(
                scale and scale / _step(field), field.type.size, summed.type.dtype
            )
            summands.append(steps.reshape(field.type.static_shape))
        return summands

    def from_totals(self, totals: Sequence[Array]) -> list[Array]:
        triples = zip(self.fields, self.scales, totals, strict=True)
        return [_scaled(field, total) if scale else total for field, scale, total in triples]


def _step(field: Field) -> float:
    return float(field.grid.step.flat[0])


def _reach(field: Field, scale: float) -> int:
    return math.ceil(TAIL * (scale / _step(field)))


def _check_takes_noise(field: Field, scale: float) -> None:
    if field.result_dtype.kind not in "fi":
        raise CompileError(f"Noise can be negative, so {field.label} needs a signed dtype.")
    has_one_step = field.grid.step.size == 1
    if not has_one_step or max(field.grid.reach, TAIL * scale / _step(field)) > _MOST_STEPS:
        raise CompileError(
            f"Noise is added in whole steps. Give {field.label} bounds with one step, such that "
            f"its values, and {TAIL} times the noise's scale, are within 2**32 steps of zero."
        )
    # Below one step, the draws' deviation falls far short of the scale, and soon all are zero.
    if field.type.size and scale < _step(field):
        raise CompileError(
            f"Noise is added in whole steps, and a scale of {scale:g} is less than the step of "
            f"{field.label}, {_step(field):g}. Raise the scale, or sum floats with a finer step."
        )


def _steps_field(field: Field, scale: float) -> Field:
    reach = max(field.grid.reach, _reach(field, scale))
    dtype = np.int32 if reach < 2**31 else np.int64
    steps = Range(np.asarray(-reach, dtype), np.asarray(reach, dtype), np.ones(()))
    return Field(TensorType(dtype, field.type.shape), steps, np.dtype(np.int64), field.label)


def _with_zero(field: Field) -> Field:
    known = field.range
    zero = np.zeros((), known.dtype)
    wider = Range(np.minimum(known.low, zero), np.maximum(known.high, zero), known.step)
    return attrs.evolve(field, range=wider)


def _scaled(field: Field, steps: Array) -> Array:
    if field.result_dtype.kind == "i":
        return field.from_integers(steps.reshape(-1).tolist())
    result = np.empty(steps.shape, field.result_dtype)
    with np.errstate(over="ignore"):
        np.multiply(steps, _step(field), out=result, dtype=np.float64, casting="unsafe")
    if not np.isfinite(result).all():
        raise overflow_error(field)
    return result
