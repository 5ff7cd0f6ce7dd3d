"""Graphs whose NumPy form is not quite the same."""

import numpy as np
import tensorflow as tf

import fedcomp as fc
from tests.programs import encrypted, over_clients

VECTOR = fc.TensorType(np.float32, [8])


def test_a_kernels_last_digit_stays_within_the_range():
    inverse_root = fc.tf_computation(lambda x: tf.math.rsqrt(x + 1), VECTOR)
    summed = over_clients(lambda v: fc.federated_sum(fc.federated_map(inverse_root, v)), VECTOR)
    values = np.full((3, 8), 100)
    with encrypted(bounds={"values": fc.Bounds(0, 100, step=1)}):
        result = summed(values)
    np.testing.assert_array_equal(result, summed(values))


def test_a_result_does_not_depend_on_the_number_of_clients():
    both = fc.tf_computation(lambda x: (tf.exp(x), tf.argmax(x)), VECTOR)
    mapped = over_clients(lambda v: fc.federated_map(both, v), VECTOR)
    row = [0.1, np.nan, 2.3, -95, 0.7, 1.9, -3.3, 1.1]
    np.testing.assert_equal(mapped([row] * 40)[0], mapped([row])[0])
