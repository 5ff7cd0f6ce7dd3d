"""Sums in whole steps, which cost far less under encryption than exact sums of floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    UnweightedAggregationFactory,
    aggregation_process,
    checked_number,
    checked_whole,
    fixed_floats,
    fixed_tensors,
    nothing,
    tensors_of,
    zipped,
)
from fedcomp.aggregators.norms import as_float32, extremes_of
from fedcomp.aggregators.quantile import check_estimates_a_limit
from fedcomp.core.values import nest
from fedcomp.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput

_FINE_STEPS = 2**31  # On each side of zero, where nothing is to be lost.
# A range is a power of two within these, so that a step of it is an ordinary float64.
_EXPONENTS = fc.Bounds(-960, 1023)


class SecureSumFactory(UnweightedAggregationFactory):
    """Clips each element to the thresholds, and adds up floats in steps of 2**-31 of their range.

    A threshold is a number, or a process that estimates it. With no lower one, that is minus the
    upper. As with every sum, the context decides whether it is encrypted.
    """

    def __init__(self, upper_bound_threshold: Any, lower_bound_threshold: Any = None) -> None:
        given = {"upper_bound_threshold": upper_bound_threshold}
        if lower_bound_threshold is not None:
            given["lower_bound_threshold"] = lower_bound_threshold
        self._fixed: tuple[Any, Any] | None = None
        self._processes = [x for x in given.values() if isinstance(x, EstimationProcess)]
        if len(self._processes) == len(given):
            for name, process in given.items():
                check_estimates_a_limit(process, name)
            return
        for name, threshold in given.items():
            checked_number(threshold, name, "finite", lambda x: abs(x) < 2.0**1023)
        upper = upper_bound_threshold
        lower = -upper if lower_bound_threshold is None else lower_bound_threshold
        if lower >= upper:
            raise fc.InvalidValueError(
                f"The upper threshold, {upper}, must be above the lower one, {lower}."
            )
        self._fixed = lower, upper

    def create(self, value_type: Any) -> AggregationProcess:
        value_type = fc.to_type(value_type)
        specs = fixed_tensors(value_type, "SecureSumFactory")
        if any(spec.dtype.kind not in ("iuf" if self._fixed else "f") for spec in specs):
            raise fc.TypeMismatchError(
                "SecureSumFactory takes floats, and with fixed thresholds also integers. The "
                f"value's type is {value_type}."
            )

        def choose_step(lower: Any, upper: Any) -> Any:
            return np.exp2(_exponent_over(np.maximum(-lower, upper))) / _FINE_STEPS

        def summand(x: Any, lower: Any, upper: Any, step: Any) -> Any:
            if x.dtype.kind == "f":
                steps = np.rint(np.clip(x.astype(np.float64), lower, upper) / step)
                return _whole(steps, _FINE_STEPS)
            assert self._fixed
            return fc.bounded(x, fc.Bounds(*self._fixed, clip=True))

        def clip_to_steps(value: Any, lower: Any, upper: Any, step: Any) -> Any:
            tensors = tensors_of(value)
            least, most = extremes_of(tensors)
            counts = [(most > upper).astype(np.int32), (least < lower).astype(np.int32)]
            ends = [most, least] if len(self._processes) == 2 else [np.maximum(most, -least)]
            summands = [summand(x, lower, upper, step) for x in tensors]
            return (summands, counts), [as_float32(end) for end in ends]

        def from_steps(totals: Any, step: Any) -> Any:
            return nest(value_type, map(_from_steps, totals, [step] * len(specs), specs))

        def initialize() -> Any:
            states = tuple(process.initialize() for process in self._processes)
            return fc.federated_zip(states) if states else nothing()

        def clip_and_add(state: Any, value: Any) -> MeasuredProcessOutput:
            lower, upper = self._thresholds(state)
            step = fc.federated_map(fc.numpy_computation(choose_step), (lower, upper))
            sent = map(fc.federated_broadcast, (lower, upper, step))
            summands, ends = fc.federated_map(fc.numpy_computation(clip_to_steps), (value, *sent))
            totals, counts = fc.federated_sum(summands)
            states = tuple(each.next(state[i], ends[i]) for i, each in enumerate(self._processes))
            return MeasuredProcessOutput(
                fc.federated_zip(states) if states else state,
                fc.federated_map(fc.numpy_computation(from_steps), (totals, step)),
                zipped(
                    secure_upper_clipped_count=counts[0],
                    secure_lower_clipped_count=counts[1],
                    secure_upper_threshold=upper,
                    secure_lower_threshold=lower,
                ),
            )

        return aggregation_process(initialize, clip_and_add, value_type)

    def _thresholds(self, state: Any) -> Any:
        """The lower and the upper one, as float64 at the server."""

        def lower_and_upper(reports: Sequence[Any]) -> Any:
            upper, *lower = (report.astype(np.float64) for report in reports)
            return lower[0] if lower else -upper, upper

        if self._fixed:
            return fc.federated_value(tuple(map(np.float64, self._fixed)), fc.SERVER)
        reports = tuple(each.report(state[i]) for i, each in enumerate(self._processes))
        return fc.federated_map(fc.numpy_computation(lower_and_upper), reports)


class EncodedSumFactory(UnweightedAggregationFactory):
    """Make one with `quantize_above_threshold`.

    Steps add up only if all clients use the same ones. So a round first takes, for each tensor, the
    maximum over the clients of the power of two that covers it.
    """

    def __init__(self, *, quantization_bits: int, threshold: int) -> None:
        self._bits = checked_whole(quantization_bits, "quantization_bits", 1, 16)
        self._threshold = checked_whole(threshold, "threshold", 0, math.inf)

    @classmethod
    def quantize_above_threshold(
        cls, quantization_bits: int = 8, threshold: int = 20000
    ) -> EncodedSumFactory:
        """Rounds each tensor of over `threshold` elements, at random and so with no bias."""
        return cls(quantization_bits=quantization_bits, threshold=threshold)

    def create(self, value_type: Any) -> AggregationProcess:
        value_type = fc.to_type(value_type)
        specs = fixed_floats(value_type, "Quantising")
        few = max(2 ** (self._bits - 1) - 1, 1)
        reaches = [few if spec.size > self._threshold else _FINE_STEPS for spec in specs]

        def exponents_of(value: Any) -> Any:
            ends = np.stack([np.stack(extremes_of([x])) for x in tensors_of(value)])
            return fc.bounded(_exponent_over(np.abs(ends).max(axis=1)), _EXPONENTS).astype(np.int32)

        def choose_steps(exponents: Any) -> Any:
            return np.exp2(exponents.astype(np.float64)) / np.array(reaches)

        def round_to_steps(value: Any, steps: Any) -> Any:
            rounded = []
            for x, step, reach in zip(tensors_of(value), steps, reaches, strict=True):
                offset = 0.5 if reach == _FINE_STEPS else fc.random.uniform(size=x.shape)
                counts = np.floor(x.astype(np.float64) / step + offset)
                rounded.append(_whole(np.clip(counts, -reach, reach), reach))
            return rounded

        def from_steps(totals: Any, steps: Any) -> Any:
            return nest(value_type, map(_from_steps, totals, steps, specs))

        def quantise_and_add(state: Any, value: Any) -> MeasuredProcessOutput:
            exponents = fc.federated_map(fc.numpy_computation(exponents_of), value)
            steps = fc.federated_map(
                fc.numpy_computation(choose_steps), fc.federated_max(exponents)
            )
            pair = (value, fc.federated_broadcast(steps))
            totals = fc.federated_sum(fc.federated_map(fc.numpy_computation(round_to_steps), pair))
            result = fc.federated_map(fc.numpy_computation(from_steps), (totals, steps))
            return MeasuredProcessOutput(state, result, nothing())

        return aggregation_process(nothing, quantise_and_add, value_type)


def _exponent_over(size: Any) -> Any:
    return np.maximum(np.ceil(np.log2(size)), _EXPONENTS.low)


def _whole(steps: Any, reach: int) -> Any:
    """The bounds also refuse NaN. The dtype has room for the sum of 2**20 clients."""
    checked = fc.bounded(steps, fc.Bounds(-reach, reach))
    return checked.astype(np.int32 if reach < 2**11 else np.int64)


def _from_steps(total: Any, step: Any, spec: fc.TensorType) -> Any:
    if spec.dtype.kind != "f":
        return total
    largest = float(np.finfo(spec.dtype).max)  # A sum beyond it must not turn into infinity.
    return fc.bounded(total * step, fc.Bounds(-largest, largest)).astype(spec.dtype)
