"""Federated averaging with clipped gradients: one block of your own, and three built in."""

import numpy as np
from digit_clients import BATCH_TYPE, CLASSES, CLIENTS, DATA_TYPE, PIXELS, accuracy

import fedcomp as fc
from fedcomp.learning import templates

RATE, LARGEST_GRADIENT = 1.0, 0.8


@fc.numpy_computation
def first_weights():
    trainable = np.zeros((PIXELS, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    return templates.ModelWeights(trainable, non_trainable=())


WEIGHTS = first_weights.type_signature.result


@fc.numpy_computation((WEIGHTS.trainable, np.int64), BATCH_TYPE)
def clipped_step(so_far, batch):
    (kernel, bias), examples = so_far
    logits = batch["x"] @ kernel + bias
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    errors = odds / odds.sum(axis=1, keepdims=True) - (batch["y"][:, None] == np.arange(CLASSES))
    gradients = batch["x"].T @ errors / batch["y"].size, errors.mean(axis=0)
    norm = np.sqrt(sum(np.sum(each**2) for each in gradients))
    rate = RATE * np.minimum(1, LARGEST_GRADIENT / norm)
    stepped = kernel - rate * gradients[0], bias - rate * gradients[1]
    return stepped, examples + batch["y"].size


@fc.numpy_computation
def as_result(before, after, examples):
    update = tuple(old - new for old, new in zip(before, after, strict=True))
    return templates.ClientResult(update, update_weight=examples.astype(np.float32))


@fc.federated_computation(WEIGHTS, DATA_TYPE)
def client_training(weights, batches):
    trained, examples = fc.sequence_reduce(batches, (weights.trainable, np.int64(0)), clipped_step)
    return as_result(weights.trainable, trained, examples)


@fc.federated_computation
def no_state():
    return fc.federated_value((), fc.SERVER)


@fc.federated_computation(
    no_state.type_signature.result,
    fc.FederatedType(WEIGHTS, fc.CLIENTS),
    fc.FederatedType(DATA_TYPE, fc.CLIENTS),
)
def client_work(state, weights, data):
    result = fc.federated_map(client_training, (weights, data))
    measurements = fc.federated_zip({"examples": fc.federated_sum(result.update_weight)})
    return fc.templates.MeasuredProcessOutput(state, result, measurements)


def learning_process(factory):
    is_weighted = isinstance(factory, fc.aggregators.WeightedAggregationFactory)
    types = [WEIGHTS.trainable, np.float32] if is_weighted else [WEIGHTS.trainable]
    return templates.compose_learning_process(
        first_weights,
        templates.build_broadcast_process(WEIGHTS),
        templates.ClientWorkProcess(no_state, client_work),
        factory.create(*types),
        templates.build_apply_optimizer_finalizer(fc.learning.SGD(), WEIGHTS),
    )


def run(factory=None, clients=CLIENTS, rounds=4):
    process = learning_process(factory or fc.aggregators.MeanFactory())
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
    return process.get_model_weights(state).trainable, metrics


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        weights, metrics = run()
    print(
        f"Accuracy: {accuracy(*weights):.0%}, from {metrics['client_work']['examples']:.0f} digits"
    )
