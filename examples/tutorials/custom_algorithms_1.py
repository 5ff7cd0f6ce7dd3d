"""Placed values: the mean of sensors' readings, first of one each, and then of a series each."""

import numpy as np
import tensorflow as tf

import fedcomp as fc

SERIES = fc.SequenceType(np.float32)
READINGS = [[18.5, 20.5], [22.0], [15.0, 16.0, 20.0]]


@fc.tf_computation(np.float32)
def to_fahrenheit(celsius):
    return celsius * 1.8 + 32


@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def mean_in_fahrenheit(reading):
    return fc.federated_mean(fc.federated_map(to_fahrenheit, reading))


@fc.tf_computation(SERIES)
def mean_and_count(series):
    total, count = series.reduce((0.0, 0.0), lambda so_far, x: (so_far[0] + x, so_far[1] + 1))
    return total / count, count


@fc.federated_computation(fc.FederatedType(SERIES, fc.CLIENTS))
def means_of_series(series):
    mean, count = fc.federated_map(mean_and_count, series)
    return {"by_sensor": fc.federated_mean(mean), "by_reading": fc.federated_mean(mean, count)}


def run():
    datasets = [tf.data.Dataset.from_tensor_slices(series) for series in READINGS]
    return {
        "first": mean_in_fahrenheit([each[0] for each in READINGS]),
        **means_of_series(datasets),
    }


if __name__ == "__main__":
    print(means_of_series.type_signature)
    with fc.local_context(fc.fhe_pipeline()):
        print(run())
