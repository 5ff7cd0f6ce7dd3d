"""The innermost aggregators: sums and means."""

from __future__ import annotations

from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    aggregation_process,
    check_floats,
    check_unweighted,
    map_tensors,
    nothing,
    zipped,
)
from fedcomp.templates import AggregationProcess, MeasuredProcessOutput

_FLOAT64 = np.finfo(np.float64)


class SumFactory(UnweightedAggregationFactory):
    """Adds up the values. `bounds`, as `fc.bounded` takes them, make an encrypted sum cheaper."""

    def __init__(self, *, bounds: Any = None) -> None:
        self._bounds = bounds

    def create(self, value_type: Any) -> AggregationProcess:
        def add_up(state: Any, value: Any) -> MeasuredProcessOutput:
            total = fc.federated_sum(fc.bounded(value, self._bounds))
            return MeasuredProcessOutput(state, total, nothing())

        return aggregation_process(nothing, add_up, fc.to_type(value_type))


class MeanFactory(WeightedAggregationFactory):
    """Divides the sum of value times weight by the sum of the weights.

    Weights that add up to zero are a ValueError, or give zeros with `no_nan_division`.
    """

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        weight_sum_factory: UnweightedAggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        self._is_plain = not (value_sum_factory or weight_sum_factory or no_nan_division)
        self._values = sum_factory_or(value_sum_factory, "value_sum_factory")
        self._weights = sum_factory_or(weight_sum_factory, "weight_sum_factory")
        self._no_nan_division = no_nan_division

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        value_type, weight_type = fc.to_type(value_type), fc.to_type(weight_type)
        check_floats(value_type, "A mean")
        is_scalar = isinstance(weight_type, fc.TensorType) and weight_type.shape == ()
        if not is_scalar or weight_type.dtype.kind not in "iuf":
            raise fc.TypeMismatchError(f"A mean's weight is one number, not {weight_type}.")
        values, weights = self._values.create(value_type), self._weights.create(weight_type)

        def initialize() -> Any:
            return zipped(
                value_sum_process=values.initialize(), weight_sum_process=weights.initialize()
            )

        def mean(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
            products = fc.federated_map(fc.numpy_computation(_weigh), (value, weight))
            total, total_weight = values.next(state[0], products), weights.next(state[1], weight)
            if self._is_plain:  # The compiler drops the two sums above, which nothing then reads.
                result = fc.federated_mean(value, weight)
            else:
                result = _quotient(total.result, total_weight.result, self._no_nan_division)
            return MeasuredProcessOutput(
                zipped(value_sum_process=total.state, weight_sum_process=total_weight.state),
                result,
                zipped(mean_value=total.measurements, mean_weight=total_weight.measurements),
            )

        return aggregation_process(initialize, mean, value_type, weight_type)


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """Divides the sum of the values by the number of clients."""

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        count_sum_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        self._is_plain = not (value_sum_factory or count_sum_factory)
        self._values = sum_factory_or(value_sum_factory, "value_sum_factory")
        self._counts = sum_factory_or(count_sum_factory, "count_sum_factory")

    def create(self, value_type: Any) -> AggregationProcess:
        value_type = fc.to_type(value_type)
        check_floats(value_type, "A mean")
        values, counts = self._values.create(value_type), self._counts.create(fc.to_type(np.int32))

        def initialize() -> Any:
            return fc.federated_zip((values.initialize(), counts.initialize()))

        def mean(state: Any, value: Any) -> MeasuredProcessOutput:
            total = values.next(state[0], value)
            count = counts.next(state[1], fc.federated_value(1, fc.CLIENTS))
            if self._is_plain:
                result = fc.federated_mean(value)
            else:
                result = _quotient(total.result, count.result, allow_zero=False)
            return MeasuredProcessOutput(
                fc.federated_zip((total.state, count.state)),
                result,
                zipped(mean_value=total.measurements, mean_count=count.measurements),
            )

        return aggregation_process(initialize, mean, value_type)


def sum_factory_or(
    factory: UnweightedAggregationFactory | None, name: str
) -> UnweightedAggregationFactory:
    if factory is None:
        return SumFactory()
    check_unweighted(factory, name)
    return factory


def _weigh(value: Any, weight: Any) -> Any:
    factor = weight.astype(np.float64)
    return map_tensors(lambda x: (x.astype(np.float64) * factor).astype(x.dtype), value)


def _quotient(total: Any, weight: Any, allow_zero: bool) -> Any:
    def split_sign(weight: Any) -> Any:
        weight = weight.astype(np.float64)
        return {"sign": np.sign(weight), "size_of_total_weight": np.abs(weight)}

    def divide(total: Any, weight: Any) -> Any:
        divisor = weight["sign"] * weight["size_of_total_weight"]
        return map_tensors(
            lambda x: np.where(divisor == 0, 0, x.astype(np.float64) / divisor).astype(x.dtype),
            total,
        )

    weight = fc.federated_map(fc.numpy_computation(split_sign), weight)
    if not allow_zero:
        above_zero = fc.Bounds(float(_FLOAT64.smallest_subnormal), float(_FLOAT64.max))
        weight = fc.bounded(weight, {"sign": None, "size_of_total_weight": above_zero})
    return fc.federated_map(fc.numpy_computation(divide), (total, weight))
