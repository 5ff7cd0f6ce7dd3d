"""Limits what any one client adds, by clipping or zeroing a value whose norm is too large."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    LEAST_FLOAT32,
    MOST_FLOAT32,
    AggregationFactory,
    UnweightedAggregationFactory,
    aggregation_process,
    check_floats,
    checked_number,
    factory_like,
    map_tensors,
    nothing,
    tensors_of,
)
from fedcomp.aggregators.norms import as_float32, clipped, norm_of
from fedcomp.aggregators.quantile import NORMS, check_estimates_a_limit
from fedcomp.aggregators.sums import sum_factory_or
from fedcomp.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput


def clipping_factory(
    clipping_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    clipped_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Scales each client's value down to an L2 norm of `clipping_norm`, if it is above that."""

    def clip(value: Any, limit: Any) -> Any:
        norm, limit = norm_of(tensors_of(value)), limit.astype(np.float64)
        is_over, shrunk = norm.value > limit, iter(clipped(norm, limit))
        limited = map_tensors(lambda x: np.where(is_over, next(shrunk).astype(x.dtype), x), value)
        return limited, as_float32(norm.value), is_over.astype(np.int32)

    counts = sum_factory_or(clipped_count_sum_factory, "clipped_count_sum_factory")
    return _limiting(clip, "clipping", "clipped_count", clipping_norm, inner_agg_factory, counts)


def zeroing_factory(
    zeroing_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Puts zeros in place of a value that has NaN or infinity, or a norm above `zeroing_norm`.

    The client's weight stays as it is.
    """
    checked_number(norm_order, "norm_order", "1, 2 or math.inf", lambda p: p in (1, 2, math.inf))

    def zero(value: Any, limit: Any) -> Any:
        norm = norm_of(tensors_of(value), norm_order)
        # The limit was rounded to float32. Unrounded, a norm of 0.7 would be above a limit of 0.7.
        rounded = as_float32(norm.value)
        is_kept = np.isfinite(norm.unit) & (rounded <= limit)
        kept = map_tensors(lambda tensor: np.where(is_kept, tensor, 0), value)
        return kept, rounded, (~is_kept).astype(np.int32)

    counts = sum_factory_or(zeroed_count_sum_factory, "zeroed_count_sum_factory")
    return _limiting(zero, "zeroing", "zeroed_count", zeroing_norm, inner_agg_factory, counts)


def _limiting(
    limit_value: Callable[[Any, Any], Any],
    action: str,
    count_name: str,
    norm: float | EstimationProcess,
    inner_factory: AggregationFactory,
    count_factory: UnweightedAggregationFactory,
) -> AggregationFactory:
    norm_name = f"{action}_norm"
    norms = _norm_process(norm, norm_name)

    def state_of(*parts: Any) -> Any:
        names = (norm_name, "inner_agg", f"{count_name}_agg")
        return fc.federated_zip(OrderedDict(zip(names, parts, strict=True)))

    def create(*types: fc.Type) -> AggregationProcess:
        check_floats(types[0], action.capitalize())
        inner, counts = inner_factory.create(*types), count_factory.create(fc.to_type(np.int32))

        def initialize() -> Any:
            return state_of(norms.initialize(), inner.initialize(), counts.initialize())

        def limit_and_aggregate(state: Any, value: Any, *weight: Any) -> MeasuredProcessOutput:
            norm_state, inner_state, count_state = state
            limit = norms.report(norm_state)
            limited, client_norms, is_changed = fc.federated_map(
                fc.numpy_computation(limit_value), (value, fc.federated_broadcast(limit))
            )
            output = inner.next(inner_state, limited, *weight)
            count = counts.next(count_state, is_changed)
            measured = {action: output.measurements, norm_name: limit, count_name: count.result}
            return MeasuredProcessOutput(
                state_of(norms.next(norm_state, client_norms), output.state, count.state),
                output.result,
                fc.federated_zip(OrderedDict(measured)),
            )

        return aggregation_process(initialize, limit_and_aggregate, *types)

    return factory_like(inner_factory, create)


def _norm_process(norm: float | EstimationProcess, name: str) -> EstimationProcess:
    if not isinstance(norm, EstimationProcess):
        checked_number(norm, name, "positive", lambda x: x > 0)
        return _constant(checked_number(norm, name, "within float32's range", _fits_float32))
    check_estimates_a_limit(norm, name)
    return norm


def _fits_float32(norm: float) -> bool:
    """Beyond its range, a limit would turn into zero or into no limit at all."""
    return LEAST_FLOAT32 <= norm <= MOST_FLOAT32 or norm == math.inf


def _constant(norm: float) -> EstimationProcess:
    limit = np.float32(norm)
    first = fc.federated_computation(nothing)
    empty = first.type_signature.result
    return EstimationProcess(
        first,
        fc.federated_computation(lambda state, value: state, empty, NORMS),
        fc.federated_computation(lambda state: fc.federated_value(limit, fc.SERVER), empty),
    )
