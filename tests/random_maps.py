"""Seeded random maps of clients' rows and hidden values, on which NumPy's arithmetic is exact."""

import random
from typing import NamedTuple

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.types import TensorType

WIDTH = 3


class Operand(NamedTuple):
    type: TensorType
    bounds: Bounds

    def draw(self, generator, rows, end):
        """All at one `end` of the bounds, or with None, at either end or anywhere between."""
        shape = [rows if size is None else size for size in self.type.shape]
        step = 1 if self.bounds.step is None else self.bounds.step
        low, high = (np.broadcast_to(x // step, shape) for x in (self.bounds.low, self.bounds.high))
        choices = [low, high, *[low + generator.integers(0, 99, shape) % (high - low + 1)] * 2]
        picks = generator.integers(0, 4, shape) if end is None else end
        return np.asarray(np.choose(picks, choices) * step).astype(self.type.dtype)


# Each takes and gives values with one row of WIDTH for each of a client's rows.
_UNARY = [
    lambda a: -a,
    lambda a: a * 3 - 1,
    lambda a: a**2,
    lambda a: abs(a),
    lambda a: a // 2,
    lambda a: a[:, ::-1],
    lambda a: a[:, [2, 0, 0]],
    lambda a: np.cumsum(a, 1),
    lambda a: a - a.sum(1, keepdims=True),
    lambda a: a - a.max(1)[:, None],
    lambda a: a + (a > 0).any(1)[:, None] - 2 * (a != 1).all(1, keepdims=True),
    lambda a: a + a.argmax(1)[:, None],
    lambda a: np.concatenate([a[:, 1:], a[:, :1] * 2], 1),
    lambda a: np.stack([a[:, 0], a[:, 0] + 1, a[:, 2]]).T,
    lambda a: a @ np.array([[1, 0, 2], [0, -1, 1], [3, 0, 0]]),
    lambda a: (a[:, :, None] * np.arange(2)).sum(2),
]
_BINARY = [
    np.add,
    np.subtract,
    np.multiply,
    np.multiply,
    np.maximum,
    lambda a, b: (a > b) * 1,
    lambda a, b: (a == b) * 1,
    lambda a, b: ((a <= b) | ~(a > 0)) * 1,
    lambda a, b: ((a < b) ^ (b > 1)) * 1,
    lambda a, b: np.where(a > 0, b, 2),
    lambda a, b: np.where(a >= b, a, -b),
]
_ENDINGS = [
    np.sum,
    lambda a: a.sum(0),
    lambda a: a.T @ a,
    lambda a: a[:, 0] @ a,
    lambda a: (a[a[:, 0] > 0][:, 1:] * 2 + 1).sum(0),
    lambda a: np.stack([a[:, 0].sum(), a[:, 1:].sum(), np.size(a, 0)]),
    lambda a: np.cumsum(a.sum(0))[::-1] * 2 + 1,
    lambda a: (a[:, :, None] * np.arange(2)).sum(0).reshape(2, 3),
    lambda a: np.bincount(np.clip(a[:, 0], 0, 3).astype(np.int64), minlength=4),
]


class RandomMap:
    def __init__(self, seed):
        self.seed, pick = seed, random.Random(seed)
        rows = pick.choice([None, None, 1, 2])

        def operand(shape):
            low, span = pick.randint(-4, 1), pick.choice([1, 2, 5])
            if shape[-1:] == [WIDTH] and pick.random() < 0.3:
                low = low + np.arange(WIDTH)
            if pick.random() < 0.3:
                return Operand(TensorType(np.float64, shape), Bounds(low, low + span, step=0.5))
            return Operand(TensorType(np.int64, shape), Bounds(low, low + span))

        self.own = [operand([rows, WIDTH]), operand([rows])]
        self.hidden = [operand([WIDTH]), operand([]), operand([4])]

    def function(self, table, column, vector, scalar, lookup):
        pick = random.Random(self.seed)
        own = [table, column[:, None] * np.ones(WIDTH, np.int64)]
        hidden = [vector, scalar, vector * scalar, np.sort(vector)]
        mixed = [pick.choice(_BINARY)(pick.choice(own), pick.choice(hidden))]
        if pick.random() < 0.2:
            mixed = [lookup[np.clip(pick.choice([*own, *mixed]), -1, 2).astype(np.int64)]]
        for _ in range(pick.randint(0, 3)):
            if pick.random() < 0.5:
                mixed.append(pick.choice(_UNARY)(mixed[-1]))
            else:
                other = pick.choice([*own, *hidden, *mixed])
                mixed.append(pick.choice(_BINARY)(*pick.sample([mixed[-1], other], 2)))
        return pick.choice(_ENDINGS)(mixed[-1])

    def inputs(self):
        """Yields the clients' values and the hidden ones."""
        generator = np.random.default_rng(self.seed)
        for own_end, hidden_end in [(None, None), (0, 0), (1, 1), (0, 1)]:
            clients = [[x.draw(generator, rows, own_end) for x in self.own] for rows in (4, 0, 1)]
            yield clients, [x.draw(generator, None, hidden_end) for x in self.hidden]

    def expected(self, clients, hidden):
        return np.asarray(sum(self.function(*own, *hidden) for own in clients))
