"""Random well-typed programs, with answers worked out in NumPy as they are built."""

import random
import warnings

import numpy as np

import fedcomp as fc
from tests.programs import at_clients, at_server

COHORT = 4
SMALL = fc.Bounds(-8, 8, clip=True)
FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 2 * b,
    lambda a, b: np.maximum(a, b),
    lambda a, b: (a > b).astype(np.int32),
    lambda a, b: -a,
]
TO_FLOAT = fc.numpy_computation(lambda x: x.astype(np.float32))
TO_WEIGHT = fc.numpy_computation(lambda x: np.abs(x) + 1)
ROUND_DOWN = fc.numpy_computation(lambda x: np.floor(x).astype(np.int32))


class Builder:
    """Keeps (traced value, expected array) pairs at each placement."""

    def __init__(self, rng, clients, server):
        self.rng, self.clients, self.server = rng, clients, server

    def pick(self, pool):
        return self.rng.choice(pool[-4:] if self.rng.random() < 0.7 else pool)

    def map(self):
        pool = self.rng.choice([self.clients, self.clients, self.server])
        (a, x), (b, y) = self.pick(pool), self.pick(pool)
        first, second = self.rng.choices(FUNCTIONS, k=2)
        local = fc.numpy_computation(lambda a, b: {"p": first(a, b), "q": second(b, a)})
        function = self.rng.choice([local, fc.federated_computation(lambda a, b: local(a, b))])
        argument = self.rng.choice([(a, b), {"b": b, "a": a}, fc.federated_zip([a, b])])
        result = fc.federated_map(function, argument)
        pool += [(result.p, first(x, y)), (result["q"], second(y, x))]

    def broadcast(self):
        value, expected = self.pick(self.server)
        self.clients.append((fc.federated_broadcast(value), np.full(COHORT, expected)))

    def constant(self):
        number = self.rng.randint(-3, 3)
        self.clients.append((fc.federated_value(number, fc.CLIENTS), np.full(COHORT, number)))

    def bound(self):
        pool = self.rng.choice([self.clients, self.server])
        value, expected = self.pick(pool)
        pool.append((fc.bounded(value, SMALL), np.clip(expected, -8, 8)))

    def sum(self):
        (a, x), (b, y) = self.pick(self.clients), self.pick(self.clients)
        nested = fc.federated_computation(lambda pair: fc.federated_sum(pair))
        totals = self.rng.choice([fc.federated_sum, nested])((a, b))
        self.server += [(totals[0], x.sum()), (totals[1], y.sum())]

    def mean(self):
        (a, x), (b, y) = self.pick(self.clients), self.pick(self.clients)
        weighted = self.rng.random() < 0.5
        weight = fc.federated_map(TO_WEIGHT, b) if weighted else None
        mean = fc.federated_mean(fc.federated_map(TO_FLOAT, a), weight)
        exact = np.float32(np.average(x, weights=np.abs(y) + 1 if weighted else None))
        expected = np.int64(np.floor(exact))
        if self.rng.random() < 0.5:
            self.server.append((fc.federated_map(ROUND_DOWN, mean), expected))
        else:
            sent = fc.federated_map(ROUND_DOWN, fc.federated_broadcast(mean))
            self.clients.append((sent, np.full(COHORT, expected)))


def random_case(seed):
    rng = random.Random(seed)
    data = np.array([[rng.randint(-8, 8) for _ in range(COHORT)] for _ in range(2)])
    secret, public = (np.int64(rng.randint(-8, 8)) for _ in range(2))
    expected = []

    def body(x, y, secret_value, public_value):
        clients, server = (
            [(x, data[0]), (y, data[1])],
            [(secret_value, secret), (public_value, public)],
        )
        builder = Builder(rng, clients, server)
        clients.append((fc.federated_broadcast(secret_value), np.full(COHORT, secret)))
        builder.map()
        moves = [builder.map] * 3 + [builder.broadcast, builder.sum] * 2
        moves += [builder.constant, builder.bound, builder.mean]
        for _ in range(rng.randint(3, 10)):
            rng.choice(moves)()
        builder.sum()
        results = [server[-1], builder.pick(server), *[builder.pick(clients)] * (seed % 3 == 0)]
        expected.extend(value for _, value in results)
        return [value for value, _ in results]

    types = [at_clients(np.int32)] * 2 + [at_server(np.int32)] * 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fc.TracingWarning)  # These draws choose the program.
        return fc.federated_computation(body, *types), (*data, secret, public), expected


BOUNDS = dict.fromkeys(["x", "y", "secret_value", "public_value"], SMALL)


POLICIES = [
    {"hide_from_clients": ["secret_value"]},
    {"hide_sums": True},
    {"maps": "all"},
    {"hide_from_clients": ["secret_value"], "hide_sums": True, "maps": "all"},
]
