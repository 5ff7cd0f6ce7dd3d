"""Computations that between them hold every kind of node, program and command."""

import collections
import functools

import numpy as np

import fedcomp as fc

Pair = collections.namedtuple("Pair", ["count", "total"])
ALL_CLEAR = ("federated_aggregate", "federated_max", "federated_min", "federated_select")
DEGREES = fc.Bounds(0, 127.5, step=0.5)


def at_clients(member):
    return fc.FederatedType(member, fc.CLIENTS)


def at_server(member):
    return fc.FederatedType(member, fc.SERVER)


@fc.python_computation(np.int32, result=np.int32)
def digit_sum(number):
    return sum(map(int, str(number)))


@fc.numpy_computation
def add(a, b):
    return a + b


@fc.numpy_computation
def exceeds(reading, limit):
    return (reading > limit).astype(np.int32)


@fc.federated_computation(at_clients(np.float32), at_server(np.float32))
def count_over(temperatures, threshold):
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(exceeds, (temperatures, limit)))


@fc.federated_computation(at_clients(np.float32), at_server(np.float32))
def many_over(temperatures, threshold):
    return fc.federated_map(
        exceeds, (count_over(temperatures, threshold), fc.federated_value(1, fc.SERVER))
    )


@fc.federated_computation(at_clients(np.float32))
def centre(values):
    mean = fc.federated_broadcast(fc.federated_mean(values))
    return fc.federated_map(fc.numpy_computation(lambda x, m: x - m), (values, mean))


@fc.federated_computation(at_clients(np.float32))
def doubled(values):
    return fc.federated_map(fc.numpy_computation(lambda x: x + x), values)


@fc.numpy_computation(fc.TensorType(np.float32, [None, 2]))
def summarise(rows):
    scaled = fc.bounded(rows[::-1, :] * np.array([1, 2], np.float32), fc.Bounds(0, [50, 99]))
    return Pair((scaled > 2).astype(np.int32).sum(), scaled.sum(axis=0))


@fc.federated_computation(
    at_clients(fc.TensorType(np.float32, [None, 2])), at_clients(np.int32), np.int32
)
def sums(rows, weights, limit):
    pair = fc.federated_map(summarise, rows)
    return {
        "pair": fc.federated_sum(pair),
        "mean": fc.federated_mean(pair.total, weights),
        "secure": [fc.federated_secure_sum(weights, limit), fc.federated_secure_sum(weights, 20)],
        "digits": fc.federated_sum(fc.federated_map(digit_sum, weights)),
        "label": fc.federated_value("tötals", fc.SERVER),
    }


@fc.federated_computation(
    at_clients(fc.SequenceType(np.int32)), at_server(fc.TensorType(np.int32, [3]))
)
def sequences(batches, table):
    @fc.federated_computation(fc.SequenceType(np.int32))
    def reduce(batch):
        more = fc.sequence_map(fc.federated_computation(lambda x: add(x, 1), np.int32), batch)
        return add(fc.sequence_sum(more), fc.sequence_reduce(batch, 0, add))

    keys = fc.federated_value(np.array([2, 0], np.int32), fc.CLIENTS)
    pick = fc.numpy_computation(lambda rows, key: rows[key], fc.TensorType(np.int32, [3]), np.int32)
    chosen = fc.federated_select(keys, fc.federated_value(2, fc.SERVER), table, pick)
    return collections.OrderedDict(
        most=fc.federated_max(fc.federated_map(reduce, batches)), chosen=chosen
    )


_ROWS = [
    np.array([[1, 2], [3, 4]], np.float32),
    np.array([[5, 6]], np.float32),
    np.zeros((0, 2), np.float32),
]
CALLS = {
    "count_over": (count_over, ([68.0, 71.5, 75.0], 70.0)),
    "sums": (sums, (_ROWS, [1, 12, 3], 15)),
    "sequences": (sequences, ([[1, 2], [3, 4, 5], []], [10, 20, 30])),
    "centre": (centre, ([1.0, 2.0, 6.0],)),
}


@functools.cache
def compiled():
    """Each takes the arguments of the entry of CALLS that its name starts with, if there is one."""
    hidden = {
        "hide_from_clients": ["threshold"],
        "separate_maps": False,
        "bounds": {"temperatures": DEGREES, "threshold": DEGREES},
    }
    policies = {
        "count_over_bfv": (count_over, {}),
        "count_over_tfhe": (count_over, hidden),
        "sums_bfv": (sums, {}),
        "sequences_bfv": (sequences, {"allow_clear": ALL_CLEAR}),
        "sequences_private": (sequences, {"allow_clear": ALL_CLEAR[:-1]}),
        "count_over_separable": (count_over, {**hidden, "separate_maps": True}),
        "centre_hidden": (centre, {"hide_sums": True}),
        "many_over_tfhe": (many_over, {**hidden, "hide_sums": True}),
        "doubled_tfhe": (doubled, {"maps": "all", "bounds": {"values": DEGREES}}),
    }
    return {
        name: fc.fhe_pipeline(fc.Encryption(**policy)).compile(computation)
        for name, (computation, policy) in policies.items()
    }


@functools.cache
def computations():
    return {name: computation for name, (computation, _) in CALLS.items()} | compiled()


@functools.cache
def plans():
    return {name: fc.ir.lower(computation) for name, computation in computations().items()}
