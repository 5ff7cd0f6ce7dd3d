"""Federated averaging of a Keras model, as an iterative process of your own."""

import keras
import tensorflow as tf
from digit_clients import CLASSES, CLIENTS, DATA_TYPE, PIXELS, accuracy

import fedcomp as fc

RATE = 1.0


def new_model():
    dense = keras.layers.Dense(CLASSES, kernel_initializer="zeros")
    return keras.Sequential([keras.Input([PIXELS]), dense])


@fc.tf_computation
def first_weights():
    return new_model().trainable_variables


WEIGHTS = first_weights.type_signature.result


@tf.function
def train(model, weights, batches):
    variables = model.trainable_variables
    for variable, weight in zip(variables, weights, strict=True):
        variable.assign(weight)
    for batch in batches:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                batch["y"], model(batch["x"]), from_logits=True
            )
            loss = tf.reduce_mean(losses)
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(RATE * gradient)
    return [tf.identity(variable) for variable in variables]


@fc.tf_computation(WEIGHTS, DATA_TYPE)
def client_update(weights, batches):
    return train(new_model(), weights, batches)  # Variables are made outside the tf.function.


@fc.federated_computation
def initialize():
    return fc.federated_eval(first_weights, fc.SERVER)


@fc.federated_computation(
    fc.FederatedType(WEIGHTS, fc.SERVER), fc.FederatedType(DATA_TYPE, fc.CLIENTS)
)
def one_round(weights, data):
    trained = fc.federated_map(client_update, (fc.federated_broadcast(weights), data))
    return fc.federated_mean(trained)


process = fc.templates.IterativeProcess(initialize, one_round)


def run(rounds=4):
    weights = process.initialize()
    for _ in range(rounds):
        weights = process.next(weights, CLIENTS)
    return weights


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        print(f"Accuracy: {accuracy(*run()):.0%}")
