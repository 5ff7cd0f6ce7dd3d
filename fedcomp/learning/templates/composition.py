"""Joins the four blocks of a round into one learning process."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

import fedcomp as fc
from fedcomp.aggregators.factory import zipped
from fedcomp.core.types import member_of
from fedcomp.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
    LearningProcessOutput,
)
from fedcomp.templates import AggregationProcess
from fedcomp.templates.processes import signature_of


class LearningAlgorithmState(NamedTuple):
    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any


_KINDS = {
    "model_weights_distributor": DistributionProcess,
    "client_work": ClientWorkProcess,
    "model_update_aggregator": AggregationProcess,
    "model_finalizer": FinalizerProcess,
}


def compose_learning_process(
    initial_model_weights_fn: fc.Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
) -> LearningProcess:
    """A round sends the weights out, trains at the clients, aggregates and steps the weights.

    An aggregator that takes no weight, such as a private one, is not given `update_weight`.
    """
    signature_of(initial_model_weights_fn, "initial_model_weights_fn")
    blocks = (model_weights_distributor, client_work, model_update_aggregator, model_finalizer)
    for block, (name, kind) in zip(blocks, _KINDS.items(), strict=True):
        if not isinstance(block, kind):
            raise fc.TypeMismatchError(
                f"{name} must be of the class {kind.__name__}, not {type(block).__name__}."
            )

    def initialize() -> Any:
        weights = fc.federated_eval(initial_model_weights_fn, fc.SERVER)
        states = (block.initialize() for block in blocks)
        return fc.federated_zip(LearningAlgorithmState(weights, *states))

    def learning_round(state: Any, client_data: Any) -> LearningProcessOutput:
        weights = state.global_model_weights
        sent = model_weights_distributor.next(state.distributor, weights)
        work = client_work.next(state.client_work, sent.result, client_data)
        inputs = work.result if model_update_aggregator.is_weighted else [work.result.update]
        mean = model_update_aggregator.next(state.aggregator, *inputs)
        final = model_finalizer.next(state.finalizer, weights, mean.result)
        outputs = dict(
            zip(LearningAlgorithmState._fields[1:], (sent, work, mean, final), strict=True)
        )
        states = (output.state for output in outputs.values())
        return LearningProcessOutput(
            fc.federated_zip(LearningAlgorithmState(final.result, *states)),
            zipped(**{name: output.measurements for name, output in outputs.items()}),
        )

    def get_model_weights(state: Any) -> Any:
        return state.global_model_weights

    def set_model_weights(state: Any, model_weights: Any) -> Any:
        return LearningAlgorithmState(model_weights, *state[1:])

    def get_hparams(state: Any) -> Any:
        return OrderedDict(
            client_work=client_work.get_hparams(state.client_work),
            finalizer=model_finalizer.get_hparams(state.finalizer),
        )

    def set_hparams(state: Any, hparams: Any) -> Any:
        return LearningAlgorithmState(*state)._replace(
            client_work=client_work.set_hparams(state.client_work, hparams.client_work),
            finalizer=model_finalizer.set_hparams(state.finalizer, hparams.finalizer),
        )

    # A block may take a wider state than its first one, such as one of unknown size.
    weights_type = initial_model_weights_fn.type_signature.result
    state = LearningAlgorithmState(weights_type, *(member_of(block.state_type) for block in blocks))
    parameter: Any = client_work.next.type_signature.parameter
    getter = fc.federated_computation(get_hparams, state)
    return LearningProcess(
        fc.federated_computation(initialize),
        fc.federated_computation(learning_round, fc.FederatedType(state, fc.SERVER), parameter[2]),
        fc.federated_computation(get_model_weights, state),
        fc.federated_computation(set_model_weights, state, weights_type),
        get_hparams_fn=getter,
        set_hparams_fn=fc.federated_computation(set_hparams, state, getter.type_signature.result),
    )
