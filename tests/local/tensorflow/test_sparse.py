"""A sparse tensor is a struct of its three parts, and a `tf.SparseTensor` inside TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import fedcomp as fc
from tests.programs import at_clients, encrypted

DENSE = np.array([[0, 2, 0], [3, 0, 4], [0, 0, 0]], np.float32)
SPEC = tf.SparseTensorSpec([None, 3], tf.float32)


def test_its_type():
    assert str(fc.to_type(SPEC)) == "<indices=int64[?,2],values=float32[?],dense_shape=int64[2]>"


def test_it_is_an_argument_and_a_result():
    double = fc.tf_computation(lambda x: x * 2, SPEC)
    doubled = double(tf.sparse.from_dense(DENSE))
    np.testing.assert_equal(tuple(doubled), ([[0, 1], [1, 0], [1, 2]], [4, 6, 8], [3, 3]))
    to_dense = fc.tf_computation(lambda x: tf.sparse.to_dense(double(x)))
    for argument in (doubled, tf.SparseTensor(*doubled)):
        np.testing.assert_equal(to_dense(argument), 4 * DENSE)
    assert fc.numpy_computation(lambda x: x.values.sum(), SPEC)(doubled) == 18


def test_clients_datasets_of_sparse_batches_are_summed_under_encryption(tmp_path):
    def batches(dense):
        rows = {"x": tf.sparse.from_dense(dense), "y": np.ones((len(dense), 1), np.float32)}
        return tf.data.Dataset.from_tensor_slices(rows).batch(2)

    data_type = fc.SequenceType(batches(DENSE).element_spec)
    negate = fc.tf_computation(lambda data: data.map(lambda b: b | {"x": b["x"] * -1}), data_type)

    @fc.tf_computation(data_type)
    def product(data):
        def add(total, batch):
            step = tf.sparse.sparse_dense_matmul(batch["x"], batch["y"], adjoint_a=True)
            return total + tf.reshape(step, [3])

        return data.reduce(tf.zeros(3), add)

    @fc.federated_computation(at_clients(data_type))
    def total(data):
        return fc.federated_sum(fc.federated_map(product, fc.federated_map(negate, data)))

    clients = [batches(DENSE), batches(DENSE[:1]), batches(DENSE[2:])]
    fc.save(total, tmp_path / "total")
    with encrypted():
        assert total(clients).tolist() == [-3, -4, -4]
    with pytest.raises(fc.PrivacyError, match="SerializeSparse"):
        fc.load(tmp_path / "total")(clients)
