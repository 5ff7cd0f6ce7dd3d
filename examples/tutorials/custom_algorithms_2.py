"""Federated averaging from nothing but intrinsics: a batch, then a client, then all the clients."""

import numpy as np
import tensorflow as tf
from digit_clients import BATCH_TYPE, CLASSES, CLIENTS, DATA_TYPE, PIXELS

import fedcomp as fc

MODEL = fc.to_type({"kernel": (np.float32, [PIXELS, CLASSES]), "bias": (np.float32, [CLASSES])})
SERVER_MODEL = fc.FederatedType(MODEL, fc.SERVER)
CLIENT_DATA = fc.FederatedType(DATA_TYPE, fc.CLIENTS)


@fc.tf_computation(MODEL, BATCH_TYPE)
def batch_loss(model, batch):
    logits = batch["x"] @ model["kernel"] + model["bias"]
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits))


@fc.tf_computation(MODEL, BATCH_TYPE, np.float32)
def batch_step(model, batch, rate):
    with tf.GradientTape() as tape:
        tape.watch(model)
        loss = batch_loss(model, batch)
    gradients = tape.gradient(loss, model)
    return {name: model[name] - rate * gradients[name] for name in model}


@fc.federated_computation(MODEL, np.float32, DATA_TYPE)
def client_training(model, rate, batches):
    @fc.federated_computation(MODEL, BATCH_TYPE)
    def step(model, batch):
        return batch_step(model, batch, rate)

    return fc.sequence_reduce(batches, model, step)


@fc.federated_computation(MODEL, DATA_TYPE)
def client_loss(model, batches):
    loss_of = fc.federated_computation(lambda batch: batch_loss(model, batch), BATCH_TYPE)
    return fc.sequence_sum(fc.sequence_map(loss_of, batches))


@fc.federated_computation(SERVER_MODEL, CLIENT_DATA)
def evaluation(model, data):
    return fc.federated_mean(fc.federated_map(client_loss, (fc.federated_broadcast(model), data)))


@fc.federated_computation(SERVER_MODEL, fc.FederatedType(np.float32, fc.SERVER), CLIENT_DATA)
def training_round(model, rate, data):
    sent = fc.federated_broadcast(model), fc.federated_broadcast(rate)
    return fc.federated_mean(fc.federated_map(client_training, (*sent, data)))


def run(rounds=4):
    model, losses = {name: np.zeros(spec.shape) for name, spec in MODEL.items()}, []
    for number in range(rounds):
        model = training_round(model, 0.9**number, CLIENTS)
        losses.append(evaluation(model, CLIENTS))
    return model, losses


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        print("The loss after each round:", *(f"{loss:.2f}" for loss in run()[1]))
