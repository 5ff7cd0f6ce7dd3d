import numpy as np
import pytest

from fedcomp.learning import SGD, federated_averaging
from tests.learning.support import encrypted, run

pytest.importorskip("torch")
pytest.importorskip("sklearn")

from examples.learning import digits, train_pytorch


def test_the_example_learns():
    _, history = train_pytorch.main()
    assert history[-1]["eval_accuracy"] > 0.9


def test_batch_norms_buffers_are_averaged_under_a_server_rate_of_two():
    sites, first = digits.load()[0], train_pytorch.weights_of(train_pytorch.build())
    process = federated_averaging(train_pytorch.train, first, metrics=["loss"], optimizer=SGD(2.0))
    with encrypted():
        weights = run(process, sites, 1).weights
    trained, counts, _ = zip(
        *(train_pytorch.train(first, own) for own in sites.values()), strict=True
    )
    mean = {name: np.average([own[name] for own in trained], 0, counts) for name in first}
    np.testing.assert_allclose(weights["1.running_var"], mean["1.running_var"], 1e-6)
    np.testing.assert_allclose(weights["1.weight"], 2 * mean["1.weight"] - first["1.weight"], 1e-6)
    assert weights["1.num_batches_tracked"] == round(mean["1.num_batches_tracked"])
    assert weights["1.num_batches_tracked"].dtype == np.int64
