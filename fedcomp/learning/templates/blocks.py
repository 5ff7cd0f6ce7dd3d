"""The blocks of federated averaging."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import fixed_floats, map_tensors, nothing, tensors_of
from fedcomp.core.values import nest
from fedcomp.learning.optimizers import Optimizer, check_optimizer
from fedcomp.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    ModelWeights,
)
from fedcomp.templates import MeasuredProcessOutput
from fedcomp.templates.processes import signature_of

_NO_STATE = fc.FederatedType((), fc.SERVER)


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    def broadcast(state: Any, value: Any) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, fc.federated_broadcast(value), nothing())

    return DistributionProcess(
        fc.federated_computation(nothing),
        fc.federated_computation(broadcast, _NO_STATE, fc.FederatedType(value_type, fc.SERVER)),
    )


def build_model_delta_client_work(train: fc.Computation) -> ClientWorkProcess:
    """`train(weights, data)` returns the new trainable weights, and the number of examples.

    Each client's update is its old trainable weights less the new ones.
    """
    signature = signature_of(train, "train")
    parameter, result = signature.parameter, signature.result
    if not (
        isinstance(parameter, fc.StructType)
        and isinstance(result, fc.StructType)
        and len(parameter) == len(result) == 2
        and _trainable(parameter[0]).is_assignable_from(result[0])
    ):
        raise fc.TypeMismatchError(
            "train must take ModelWeights and a client's data, and return the new trainable "
            f"weights and the number of examples. Its type is {signature}."
        )

    def difference(weights: Any, trained: Any, count: Any) -> ClientResult:
        after = iter(tensors_of(trained))
        update = map_tensors(lambda before: before - next(after), weights[0])
        return ClientResult(update, count.astype(np.float32))

    def train_at_clients(state: Any, weights: Any, data: Any) -> MeasuredProcessOutput:
        trained, count = fc.federated_map(train, (weights, data))
        result = fc.federated_map(fc.numpy_computation(difference), (weights, trained, count))
        return MeasuredProcessOutput(state, result, nothing())

    inputs = (fc.FederatedType(spec, fc.CLIENTS) for spec in parameter)
    return ClientWorkProcess(
        fc.federated_computation(nothing),
        fc.federated_computation(train_at_clients, _NO_STATE, *inputs),
    )


def reject_non_finite_update(state: Any, update: Any) -> tuple[Any, dict[str, Any]]:
    checks = (np.isfinite(tensor).all() for tensor in tensors_of(update))
    is_bad = ~functools.reduce(np.logical_and, checks, np.True_)
    return is_bad, OrderedDict(update_non_finite=is_bad.astype(np.int32))


def build_apply_optimizer_finalizer(
    optimizer_fn: Optimizer,
    model_weights_type: Any,
    should_reject_update: Callable[[Any, Any], tuple[Any, Any]] = reject_non_finite_update,
) -> FinalizerProcess:
    """Steps the trainable weights against the update, by an optimiser such as `fc.learning.SGD()`.

    `should_reject_update(new_state, update)` is NumPy code. It returns whether to keep the old
    weights and state, and the measurements.
    """
    check_optimizer(optimizer_fn, set())
    weights_type = fc.to_type(model_weights_type)
    trainable = _trainable(weights_type)
    specs, slots = fixed_floats(trainable, "An optimiser"), optimizer_fn.slots
    # In float16, an optimiser's squares would be rounded to zero.
    dtypes = [np.promote_types(spec.dtype, np.float32) for spec in specs]

    def first_state() -> Any:
        def filled(slot: str) -> list[Any]:
            pairs = zip(specs, dtypes, strict=True)
            return [
                np.full(s.static_shape, optimizer_fn.initial(slot), dtype) for s, dtype in pairs
            ]

        return OrderedDict(round=np.int64(0), slots={slot: filled(slot) for slot in slots})

    def step(state: Any, weights: Any, update: Any) -> Any:
        round, stepped = state["round"] + 1, []
        new_slots: dict[str, list[Any]] = {slot: [] for slot in slots}
        triples = zip(tensors_of(weights[0]), tensors_of(update), dtypes, strict=True)
        for index, (weight, gradient, dtype) in enumerate(triples):
            kept = {slot: state["slots"][slot][index] for slot in slots}
            change, kept = optimizer_fn.step(
                -gradient.astype(dtype), kept, round.astype(np.float64), weight.astype(dtype)
            )
            stepped.append((weight + change).astype(weight.dtype))
            for slot in slots:
                new_slots[slot].append(kept[slot].astype(dtype))
        new_state = OrderedDict(round=round, slots=new_slots)
        is_rejected, measurements = should_reject_update(new_state, update)
        new = iter(tensors_of((new_state, stepped)))
        state, chosen = map_tensors(
            lambda old: np.where(is_rejected, old, next(new)), (state, weights[0])
        )
        return state, nest(weights_type, tensors_of((chosen, weights[1]))), measurements

    def apply_optimizer(state: Any, weights: Any, update: Any) -> MeasuredProcessOutput:
        stepped = fc.federated_map(fc.numpy_computation(step), (state, weights, update))
        return MeasuredProcessOutput(*stepped)

    first = fc.federated_computation(
        lambda: fc.federated_eval(fc.numpy_computation(first_state), fc.SERVER)
    )
    inputs = (fc.FederatedType(spec, fc.SERVER) for spec in (weights_type, trainable))
    return FinalizerProcess(
        first, fc.federated_computation(apply_optimizer, first.type_signature.result, *inputs)
    )


def _trainable(weights_type: fc.Type) -> fc.Type:
    if not isinstance(weights_type, fc.StructType) or weights_type.names != ModelWeights._fields:
        raise fc.TypeMismatchError(
            f"The weights must be ModelWeights(trainable, non_trainable), not {weights_type}."
        )
    return weights_type[0]
