import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import SGD, federated_averaging, keras_trainer
from tests.learning.support import assert_same, client_data, encrypted, run

keras = pytest.importorskip("keras")
layers = keras.layers


def network():
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(8, trainable=False),
            keras.Sequential([layers.BatchNormalization(momentum=0.1), layers.Dropout(0.05)]),
            layers.Dense(8, use_bias=False),
            layers.Dense(1, name="head_7"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse", metrics=["mae"])
    return model


def line():
    regularizer = keras.regularizers.L2(0.05)
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(1, use_bias=False, kernel_regularizer=regularizer)]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.fixture(scope="module")
def trainer():
    keras.utils.set_random_seed(0)
    return keras_trainer(network, batch_size=10, metrics=["loss", "mae"])


CLIENTS = client_data((40, 20))
CLIENTS += CLIENTS[:1]


def test_it_trains_encrypted_and_batch_norm_survives_a_server_rate_of_two(trainer, repeatable):
    process, first = federated_averaging(trainer, optimizer=SGD(2.0)), trainer.initial_weights()
    with encrypted():
        state = run(process, CLIENTS, 1)
        trained = [trainer(first, own) for own in CLIENTS]
        [variance] = [name for name in first if name.endswith("moving_variance")]
        mean = np.average([own[0][variance] for own in trained], 0, [40, 20, 40])
        np.testing.assert_allclose(state.weights[variance], mean, 1e-6)
        assert (2 * mean - first[variance]).min() < 0, "stepping would have gone below zero"

        before = process.evaluate(process.initialize(), trainer.evaluate, CLIENTS)
        state = run(federated_averaging(trainer), CLIENTS, 5)
        assert process.evaluate(state, trainer.evaluate, CLIENTS)["mae"] < before["mae"] / 2
    np.testing.assert_array_equal(state.weights["dense/kernel"], first["dense/kernel"])
    x, y = CLIENTS[0].values()
    error = np.abs(np.asarray(trainer.model(state.weights)(x))[:, 0] - y).mean()
    assert trainer.evaluate(state.weights, (x, y))[0]["mae"] == pytest.approx(error, 1e-4)


def test_a_repeatable_call_depends_on_its_arguments_alone(trainer, repeatable):
    weights = trainer.initial_weights()
    first = trainer(weights, CLIENTS[0])
    trainer(weights, CLIENTS[1])
    again = trainer(weights, CLIENTS[0])
    assert_same(again[0], first[0])
    assert again[1:] == first[1:]


def test_names_do_not_depend_on_what_the_process_built_before(trainer):
    names = list(trainer.initial_weights())
    assert names == list(keras_trainer(network).initial_weights())
    assert names[:2] == trainer.frozen() == ["dense/kernel", "dense/bias"]
    assert names[-3:] == ["dense_1/kernel", "head_7/kernel", "head_7/bias"]


def test_fedprox_pulls_toward_the_rounds_first_weights_beside_the_models_own_penalty():
    x, y = CLIENTS[0].values()
    start = kernel = np.float32([0.5, 0.5, 0.5])
    for _ in range(3):
        gradient = 2 * (x @ kernel - y) @ x / len(y) + 0.1 * kernel + 4.0 * (kernel - start)
        kernel = kernel - 0.1 * gradient
    trainer = keras_trainer(line, epochs=3, batch_size=40, proximal=4.0)
    for data in ((x, y), [x, y], [{"x": x, "y": y, "sample_weight": np.ones(40, "f")}]):
        weights, count, _ = trainer({"dense/kernel": start[:, None]}, data)
        np.testing.assert_allclose(weights["dense/kernel"][:, 0], kernel, 1e-5)
        assert count == 40


def test_a_tf_dataset_is_a_clients_batches(trainer):
    import tensorflow as tf

    datasets = [tf.data.Dataset.from_tensor_slices(own).batch(10) for own in CLIENTS]
    process = federated_averaging(trainer)
    assert process.next(process.initialize(), datasets)[1]["num_examples"] == 100


def test_mistakes_are_named(trainer):
    weights, (x, y) = trainer.initial_weights(), CLIENTS[0].values()
    for call, words in [
        (lambda: keras_trainer(line()), "function that builds"),
        (lambda: keras_trainer(keras.Sequential).initial_weights(), "function that builds"),
        (lambda: keras_trainer(lambda: keras.Sequential()).initial_weights(), "compiled"),
        (lambda: trainer({"w": 1}, (x, y)), "do not fit"),
        (lambda: trainer(weights, (x, y[1:])), "number of rows"),
        (lambda: trainer(weights, (x[:0], y[:0])), "no examples"),
        (lambda: trainer(weights, {"images": x, "y": y}), "dict with those keys"),
    ]:
        with pytest.raises(fc.FedcompError, match=words):
            call()


def test_scaffolds_correction_joins_each_gradient_and_the_config_sets_the_rate():
    @keras_trainer(batch_size=100)
    def line():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    x, y = np.float32([[1, 2], [0, -1], [3, 1]]), np.float32([[1], [0], [2]])
    [(name, first)] = line.initial_weights().items()
    expected, correction = first, np.float32([[0.5], [-2]])
    for _ in range(2):
        expected = expected - 0.01 * (2 * x.T @ (x @ expected - y) / 3 + correction)
    config = {"learning_rate": 0.01, "epochs": 2}
    weights, count, size, _ = line({name: first}, (x, y), config, {name: correction})
    np.testing.assert_allclose(weights[name], expected, atol=1e-6)
    assert (count, size) == (3, pytest.approx(0.02))
    # Nothing of that config stays for the next call.
    assert line({name: first}, (x, y), {}, {name: correction})[2] == 0.5


def test_a_trained_model_is_saved_and_loaded(trainer, tmp_path):
    model, x = trainer.model(trainer.initial_weights()), CLIENTS[0]["x"]
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))


def compiled(*stack, optimizer="sgd"):
    model = keras.Sequential([keras.Input((1,)), *stack])
    model.compile(optimizer, "mse")
    return model


def unit():
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", name="unit")


ONE_ROW = np.ones((1, 1), "f"), np.zeros((1, 1), "f")


@pytest.mark.parametrize("source", ["layer", "keras", "tensorflow"])
def test_a_sites_draws_are_secret_though_the_model_was_seeded(source):
    import tensorflow as tf

    def noisy():
        keras.utils.set_random_seed(0)
        draw = {"keras": keras.random.normal, "tensorflow": tf.random.normal}.get(source)
        noise = layers.Lambda(lambda x: x + draw((1,))) if draw else layers.GaussianNoise(1.0)
        return compiled(noise, unit())

    def first_call():  # A new trainer, as whoever repeats a site's work would have.
        trainer = keras_trainer(noisy)
        return trainer(trainer.initial_weights(), ONE_ROW)[2]["loss"]

    assert first_call() != first_call()


def test_normalization_uses_the_weights_that_it_is_given():
    trainer = keras_trainer(lambda: compiled(layers.Normalization(), unit()))
    first = trainer.initial_weights()
    for mean in (200, 300):
        weights = {**first, "normalization/mean": np.float32([mean])}
        data = np.float32([[mean]]), np.zeros((1, 1), "f")
        assert trainer.model(weights)(data[0]) == 0
        assert trainer.evaluate(weights, data)[0]["loss"] == trainer(weights, data)[2]["loss"] == 0


@pytest.mark.parametrize("with_loss_scale", [False, True])
def test_the_configs_rate_scales_a_schedule(with_loss_scale):
    def scheduled():
        optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.5))
        if with_loss_scale:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        return compiled(unit(), optimizer=optimizer)

    trainer = keras_trainer(scheduled, epochs=2)
    for config, rate in [({"learning_rate": 0.1}, 0.1), ({}, 0.2)]:
        weights = trainer(trainer.initial_weights(), ONE_ROW, config)[0]
        assert weights["unit/kernel"].item() == pytest.approx((1 - 2 * rate) * (1 - rate))


def test_a_model_that_starts_at_random_resumes_its_run(tmp_path):
    for rounds in (1, 2):
        process = federated_averaging(keras_trainer(line))
        state, _ = fc.learning.fit(process, CLIENTS, rounds, directory=tmp_path, progress=False)
    other = federated_averaging(keras_trainer(line), state.weights)
    with pytest.raises(ValueError, match=r"the initial weights \(dense/kernel\)"):
        fc.learning.fit(other, CLIENTS, 3, directory=tmp_path, progress=False)
