"""The two kinds of factory, and what the built-in ones share."""

from __future__ import annotations

import abc
import math
import numbers
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import fedcomp as fc
from fedcomp.core.types import leaf_types, tensor_types
from fedcomp.core.values import infer_type, nest, unnest
from fedcomp.templates import AggregationProcess, MeasuredProcessOutput

LEAST_FLOAT32 = float(np.finfo(np.float32).smallest_normal)
MOST_FLOAT32 = float(np.finfo(np.float32).max)


class UnweightedAggregationFactory(abc.ABC):
    @abc.abstractmethod
    def create(self, value_type: Any) -> AggregationProcess:
        """Returns a process whose `next` takes a state and `{value_type}@CLIENTS`."""


class WeightedAggregationFactory(abc.ABC):
    @abc.abstractmethod
    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        """Returns a process whose `next` takes a state, and each client's value and weight."""


AggregationFactory: TypeAlias = UnweightedAggregationFactory | WeightedAggregationFactory
# Takes the value's type, and the weight's if there is one.
Create: TypeAlias = Callable[..., AggregationProcess]


class Unweighted(UnweightedAggregationFactory):
    def __init__(self, create: Create) -> None:
        self._create = create

    def create(self, value_type: Any) -> AggregationProcess:
        return self._create(fc.to_type(value_type))


class Weighted(WeightedAggregationFactory):
    def __init__(self, create: Create) -> None:
        self._create = create

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        return self._create(fc.to_type(value_type), fc.to_type(weight_type))


def factory_like(inner: AggregationFactory, create: Create) -> AggregationFactory:
    """Returns a factory that is weighted if `inner` is."""
    if isinstance(inner, WeightedAggregationFactory):
        return Weighted(create)
    if isinstance(inner, UnweightedAggregationFactory):
        return Unweighted(create)
    raise fc.TypeMismatchError(
        f"inner_agg_factory must be an aggregation factory, such as MeanFactory(), not {inner!r}."
    )


def check_unweighted(factory: object, name: str) -> None:
    if not isinstance(factory, UnweightedAggregationFactory):
        raise fc.TypeMismatchError(
            f"{name} must be an UnweightedAggregationFactory, such as SumFactory(), not "
            f"{factory!r}."
        )


def aggregation_process(
    initialize: Callable[[], Any], step: Callable[..., MeasuredProcessOutput], *types: fc.Type
) -> AggregationProcess:
    """Traces `step(state, value)`, with the weight too if `types` has the weight's."""

    def unweighted(state: Any, value: Any) -> MeasuredProcessOutput:
        return step(state, value)

    def weighted(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
        return step(state, value, weight)

    aggregate: Any = unweighted if len(types) == 1 else weighted
    aggregate.__name__ = step.__name__
    first = fc.federated_computation(initialize)
    inputs = [fc.FederatedType(spec, fc.CLIENTS) for spec in types]
    return AggregationProcess(
        first, fc.federated_computation(aggregate, first.type_signature.result, *inputs)
    )


def nothing() -> Any:
    """The state or the measurements of a process that has none."""
    return fc.federated_value((), fc.SERVER)


def zipped(**fields: Any) -> Any:
    return fc.federated_zip(OrderedDict(fields))


def check_floats(value_type: fc.Type, what: str) -> None:
    if any(spec.dtype.kind != "f" for spec in tensor_types(leaf_types(value_type), what)):
        raise fc.TypeMismatchError(f"{what} takes floats, but the value's type is {value_type}.")


def fixed_tensors(value_type: fc.Type, what: str) -> tuple[fc.TensorType, ...]:
    specs = tensor_types(leaf_types(value_type), what)
    if not specs or not all(spec.is_static for spec in specs):
        raise fc.TypeMismatchError(f"{what} takes tensors of a fixed shape, not {value_type}.")
    return specs


def fixed_floats(value_type: fc.Type, what: str) -> tuple[fc.TensorType, ...]:
    check_floats(value_type, what)
    return fixed_tensors(value_type, what)


def checked_number(
    value: Any, name: str, allowed: str, is_allowed: Callable[[float], bool]
) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise fc.TypeMismatchError(f"{name} must be a number, not {value!r}.")
    if math.isnan(value) or not is_allowed(float(value)):
        raise fc.InvalidValueError(f"{name} must be {allowed}, not {value}.")
    return float(value)


def positive_float32(value: Any, name: str) -> float:
    return checked_number(
        value, name, "a positive float32", lambda x: LEAST_FLOAT32 <= x <= MOST_FLOAT32
    )


def checked_whole(value: Any, name: str, least: int, most: float) -> int:
    allowed = f"a whole number from {least} {'up' if most == math.inf else f'to {most}'}"
    return int(checked_number(value, name, allowed, lambda x: least <= x <= most and x % 1 == 0))


def tensors_of(value: Any) -> list[Any]:
    return unnest(value, infer_type)[1]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    spec, tensors = unnest(value, infer_type)
    return nest(spec, map(function, tensors))
