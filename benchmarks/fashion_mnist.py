"""Trains a CNN on Fashion-MNIST over 8 clients with uneven labels, in the clear and encrypted.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.fashion_mnist

Fails unless both runs reach 85% on the test set, within half a point of each other.
"""

from __future__ import annotations

import argparse
import gzip
import sys
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import fedcomp as fc
from benchmarks.measure import measured
from benchmarks.pages import markdown, report
from fedcomp.core.formatting import format_bytes

CLIENTS = 8
CONCENTRATION = 0.5
LEAST_ACCURACY = 0.85
LARGEST_GAP = 0.005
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


def read_split(folder: Path, split: str) -> tuple[Any, Any]:
    def read(name: str, header_bytes: int) -> Any:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def share_out(images: Any, labels: Any) -> list[tuple[Any, Any]]:
    """Each class is cut among the clients by a draw from a Dirichlet distribution."""
    random, owners = np.random.default_rng(0), np.empty(len(labels), int)
    for label in range(10):
        rows = labels == label
        owners[rows] = random.choice(
            CLIENTS, rows.sum(), p=random.dirichlet([CONCENTRATION] * CLIENTS)
        )
    return [(images[owners == client], labels[owners == client]) for client in range(CLIENTS)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--write", action="store_true", help="renew docs/learning-reference.md")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Install Debian's dataset-fashion-mnist.")
    clients, test = share_out(*read_split(options.data, "train")), read_split(options.data, "t10k")
    weights = cnn.initial_weights()
    size = sum(array.size for array in weights.values())
    print(f"{size:,} weights, {options.rounds} rounds; images of each class at each client:")
    print(np.array([np.bincount(labels, minlength=10) for _, labels in clients]))
    # TensorFlow traces on first use, which the first run would otherwise pay for alone.
    for images, labels in clients:
        rows = 64 + len(labels) % 64
        cnn(weights, (images[:rows], labels[:rows]))

    training: list[float] = []

    def train(weights: Any, data: Any) -> Any:
        started = time.perf_counter()
        result = cnn(weights, data)
        training.append(time.perf_counter() - started)
        return result

    table = [
        ("Run", "Accuracy", "Wall, s", "Outside `train`, s", "CPU, s", "One upload", "Clipped")
    ]
    accuracies, usages = [], []
    for name, compiler in (("clear", None), ("encrypted", fc.fhe_pipeline())):
        training.clear()
        with measured() as usage, fc.local_context(compiler):
            process = fc.learning.federated_averaging(
                train, weights, metrics=METRICS, optimizer=fc.learning.SGD(momentum=0.5)
            )
            state, history = fc.learning.fit(process, clients, options.rounds)
        accuracies.append(cnn.evaluate(state.weights, test)[0]["accuracy"])
        usages.append(usage)
        table.append(
            (
                name,
                f"{accuracies[-1]:.2%}",
                f"{usage.wall_seconds:.1f}",
                f"{usage.wall_seconds - sum(training):.1f}",
                f"{usage.cpu_seconds:.1f}",
                format_bytes(history[-1]["upload_bytes"] / CLIENTS),
                f"{max(metrics['clipped_fraction'] for metrics in history):.2%}",
            )
        )
    clear, encrypted = usages
    ratios = (
        f"Encrypted over clear: {encrypted.wall_seconds / clear.wall_seconds:.2f} in wall time, "
        f"{encrypted.cpu_seconds / clear.cpu_seconds:.2f} in CPU time."
    )
    lines = [*markdown(table), "", ratios]
    report(lines, "learning-reference.md", "fashion_mnist", write=options.write)
    if min(accuracies) < LEAST_ACCURACY or max(accuracies) - min(accuracies) > LARGEST_GAP:
        print("The accuracy is short of its target.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
