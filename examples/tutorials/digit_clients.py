"""scikit-learn's 8 x 8 digits as five clients' batches. Each has mostly two of the digits."""

import numpy as np
from sklearn.datasets import load_digits

import fedcomp as fc

PIXELS, CLASSES, BATCH = 64, 10, 60
BATCH_TYPE = fc.to_type({"x": (np.float32, [None, PIXELS]), "y": (np.int32, [None])})
DATA_TYPE = fc.SequenceType(BATCH_TYPE)

_images, _labels = load_digits(return_X_y=True)
_x, _y = (_images / 16).astype(np.float32), _labels.astype(np.int32)
_random = np.random.default_rng(0)
_owners = np.where(_random.random(len(_y)) < 0.5, _y // 2, _random.integers(5, size=len(_y)))
_owners[::5] = -1


def _batches(rows):
    return [
        {"x": _x[part], "y": _y[part]} for part in np.split(rows, range(BATCH, len(rows), BATCH))
    ]


CLIENTS = [_batches(np.flatnonzero(_owners == client)) for client in range(5)]


def accuracy(kernel, bias):
    """Of a linear model, on the digits that no client has."""
    return np.mean((_x[::5] @ kernel + bias).argmax(axis=1) == _y[::5])
