"""A model in a module of its own, so that a deployed site can import it by name."""

import keras
import numpy as np

import fedcomp as fc

DATA_TYPE = {"x": (np.float32, [None, 8, 8, 1]), "y": (np.int32, [None])}


@fc.learning.keras_trainer(epochs=2, proximal=0.01, metrics=["loss", "accuracy"])
def cnn():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
