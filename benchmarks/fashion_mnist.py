"""Trains a CNN on Fashion-MNIST over 8 clients with uneven labels, in the clear and encrypted.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.fashion_mnist

Fails unless the runs reach the same accuracy on the test set, of at least 85%, and masks cost at
most 1.05 times the clear run's time.
"""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

import keras
import numpy as np

import fedcomp as fc
from benchmarks.images import options_and_splits
from benchmarks.measure import measured
from benchmarks.pages import markdown, report
from fedcomp.core.formatting import format_bytes

CLIENTS = 8
CONCENTRATION = 0.5
LEAST_ACCURACY = 0.85
LARGEST_RATIO = 1.05
METRICS = ("loss", "accuracy")


@fc.learning.keras_trainer(batch_size=64, metrics=METRICS)
def cnn() -> Any:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 80, offset=-0.9),
            keras.layers.Conv2D(16, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.03, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Run:
    """One training run, and the time that it has taken so far."""

    def __init__(self, name: str, weights: Any) -> None:
        pipeline = None if name == "clear" else fc.fhe_pipeline(fc.Encryption(sums=name))
        self.name, self.context = name, fc.local_context(pipeline)
        self.process = fc.learning.federated_averaging(
            self.train, weights, metrics=METRICS, optimizer=fc.learning.SGD(momentum=0.5)
        )
        self.state = self.process.initialize()
        self.wall_seconds = self.cpu_seconds = self.train_seconds = 0.0

    def train(self, weights: Any, data: Any) -> Any:
        started = time.perf_counter()
        result = cnn(weights, data)
        self.train_seconds += time.perf_counter() - started
        return result

    def one_round(self, clients: list[Any]) -> None:
        with measured() as usage, self.context:
            self.state, _ = self.process.next(self.state, clients)
        self.wall_seconds += usage.wall_seconds
        self.cpu_seconds += usage.cpu_seconds


def main() -> int:
    options, examples, test = options_and_splits(__doc__, rounds=10)
    clients = fc.learning.partition(
        examples, CLIENTS, labels=examples[1], concentration=CONCENTRATION
    )
    weights = cnn.initial_weights()
    size = sum(array.size for array in weights.values())
    print(f"{size:,} weights, {options.rounds} rounds; images of each class at each client:")
    print(np.array([np.bincount(labels, minlength=10) for _, labels in clients]))
    # TensorFlow traces on first use, which the first run would otherwise pay for alone.
    for images, labels in clients:
        rows = 64 + len(labels) % 64
        cnn(weights, (images[:rows], labels[:rows]))

    runs = [Run(name, weights) for name in ("clear", "masks", "bfv")]
    with fc.learning.repeatable(), contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.context)  # Keeps its keys and workers from round to round.
        # The runs take turns, so that a change in the machine's load affects them alike.
        for _ in range(options.rounds):
            for run in runs:
                run.one_round(clients)
            runs.reverse()
    runs.sort(key=lambda run: ("clear", "masks", "bfv").index(run.name))
    accuracies = [cnn.evaluate(run.state.weights, test)[0]["accuracy"] for run in runs]
    table = [("Run", "Accuracy", "Wall, s", "Outside `train`, s", "CPU, s", "One upload")]
    for run, accuracy in zip(runs, accuracies, strict=True):
        times = (run.wall_seconds, run.wall_seconds - run.train_seconds, run.cpu_seconds)
        upload = format_bytes(run.state.metrics["upload_bytes"] / CLIENTS)
        table.append((run.name, f"{accuracy:.2%}", *(f"{each:.1f}" for each in times), upload))
    clear, masks, _ = runs
    wall, cpu = masks.wall_seconds / clear.wall_seconds, masks.cpu_seconds / clear.cpu_seconds
    lines = [*markdown(table), "", f"Masks over clear: {wall:.2f} in wall time, {cpu:.2f} in CPU."]
    report(lines, "fashion_mnist", write=options.write)
    if min(accuracies) < LEAST_ACCURACY or len(set(accuracies)) > 1:
        print("The accuracy is short of its target.", file=sys.stderr)
        return 1
    if max(wall, cpu) > LARGEST_RATIO:
        print("Masks cost more than their target.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
