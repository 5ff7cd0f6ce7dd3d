"""Small programs and shorthands that many tests share."""

import attrs
import numpy as np

import fedcomp as fc


def at_clients(member, **options):
    return fc.FederatedType(member, fc.CLIENTS, **options)


def at_server(member):
    return fc.FederatedType(member, fc.SERVER)


def over_clients(intrinsic, member):
    return fc.federated_computation(lambda values: intrinsic(values), at_clients(member))


def command_names(plan):
    return {command.name for command in plan.commands}


def encrypted(**policy):
    return fc.local_context(fc.fhe_pipeline(fc.Encryption(**policy)))


@fc.numpy_computation
def exceeds(reading, limit):
    return (reading > limit).astype(np.int32)


@fc.federated_computation(at_clients(np.float32), at_server(np.float32))
def count_over(temperatures, threshold):
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(exceeds, (temperatures, limit)))


@fc.federated_computation(at_clients(np.float32), at_clients(np.float32))
def weighted_mean(values, weights):
    return fc.federated_mean(values, weights)


total = over_clients(fc.federated_sum, np.int32)

DEGREES = fc.Bounds(0, 127.5, step=0.5)
IN_DEGREES = {"temperatures": DEGREES, "threshold": DEGREES}
HIDDEN_THRESHOLD = fc.Encryption(hide_from_clients=["threshold"], bounds=IN_DEGREES)
HIDDEN_IN_A_CIRCUIT = attrs.evolve(HIDDEN_THRESHOLD, separate_maps=False)


@fc.numpy_computation
def rows_over(readings, limit):
    return np.sum(readings > limit)


@fc.federated_computation(
    fc.FederatedType(fc.TensorType(np.int32, [None]), fc.CLIENTS),
    fc.FederatedType(np.int32, fc.SERVER),
)
def count_rows_over(readings, threshold):
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(rows_over, (readings, limit)))


def hidden_over_rows(high=30, **options):
    """Up to 32 values need no bootstrap, and so no slow keys."""
    bounds = dict.fromkeys(["readings", "threshold"], fc.Bounds(0, high))
    return fc.Encryption(
        hide_from_clients=["threshold"], bounds=bounds, separate_maps=False, **options
    )


def selecting(member, pick):
    keys = at_clients(fc.TensorType(np.int32, [None]))

    @fc.federated_computation(keys, at_server(np.int32), at_server(member))
    def select(keys, largest, table):
        return fc.federated_select(keys, largest, table, fc.numpy_computation(pick))

    return select


_select_numbers = selecting(fc.TensorType(np.int64, [3]), lambda table, key: table[key])


@fc.federated_computation(*_select_numbers.type_signature.parameter)
def sum_of_selected(keys, largest, table):
    return fc.federated_sum(fc.sequence_sum(_select_numbers(keys, largest, table)))
