"""`make test-torch` runs these, in an environment that has PyTorch."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import SGD, federated_averaging, fit, partition, scaffold, torch_trainer
from tests.learning.support import assert_same, context_for, encrypted, run

torch = pytest.importorskip("torch")
pytest.importorskip("sklearn")

from examples.learning import digits, train_pytorch  # noqa: E402

pytestmark = pytest.mark.usefixtures("repeatable")

nn, data_module = torch.nn, torch.utils.data
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(33, 4)).astype(np.float32)
LABELS = RANDOM.integers(3, size=33).astype(np.int32)
SITES = partition(
    (X.astype(float), X @ [[1.0], [2], [0], [-1]] + LABELS[:, None]), 3, concentration=3
)


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)]
    return nn.Sequential(*layers)


def line():
    torch.manual_seed(0)
    return nn.Linear(4, 1, bias=False).double()


def regression(**options):
    """Three steps, each on all of a site's rows."""
    return torch_trainer(line, loss=nn.functional.mse_loss, epochs=3, batch_size=100, **options)


def descend(w, site, rate, extra):
    x, y = site
    for _ in range(3):
        w = w - rate * (2 * x.T @ (x @ w - y[:, 0]) / len(y) + extra(w))
    return w


def test_the_example_learns():
    _, history = train_pytorch.main()
    assert history[-1]["eval_accuracy"] > 0.9


@pytest.mark.parametrize("sums", ["clear", "masks"])
def test_fedprox_is_its_papers_and_the_config_sets_the_rate(sums):
    """Li et al. (2020)."""
    trainer = regression(proximal=0.7)
    x = trainer.initial_weights()["weight"][0]
    for rate in (0.1, 0.05):
        ends = [descend(x, site, rate, lambda w, x=x: 0.7 * (w - x)) for site in SITES]
        x = np.average(ends, 0, [len(y) for _, y in SITES])
    with context_for(sums):
        process = federated_averaging(trainer)
        state, _ = fit(
            process, SITES, 2, config=lambda t: {"learning_rate": 0.1 / t}, progress=False
        )
    np.testing.assert_allclose(state.weights["weight"][0], x, rtol=1e-10)
    with pytest.raises(ValueError, match="but not 'lr'"):
        process.next(state, SITES, config={"lr": 0.1})


@pytest.mark.parametrize("sums", ["clear", "masks"])
def test_scaffold_is_its_papers(sums):
    trainer = regression()
    x, controls = trainer.initial_weights()["weight"][0], np.zeros((3, 4))
    for _ in range(3):
        corrections = controls.mean(axis=0) - controls
        pairs = zip(SITES, corrections, strict=True)
        ends = np.array([descend(x, site, 0.01, lambda _, c=c: c) for site, c in pairs])
        x, controls = ends.mean(axis=0), (x - ends) / 0.03 - corrections
    with context_for(sums):
        state = run(scaffold(trainer), SITES, 3)
    np.testing.assert_allclose(state.weights["weight"][0], x, rtol=1e-10)
    with pytest.raises(ValueError, match="plain SGD"):
        run(scaffold(regression(optimizer=torch.optim.Adam)), SITES, 1)


def test_batch_norms_buffers_are_averaged_under_a_server_rate_of_two():
    cnn = train_pytorch.cnn
    sites, first = (
        [*map(train_pytorch.as_dataset, digits.load()[0].values())],
        cnn.initial_weights(),
    )
    with encrypted():
        weights = run(federated_averaging(cnn, optimizer=SGD(2.0)), sites, 1).weights
    trained, counts, _ = zip(*(cnn(first, site) for site in sites), strict=True)
    mean = {name: np.average([each[name] for each in trained], 0, counts) for name in first}
    np.testing.assert_allclose(weights["1.running_var"], mean["1.running_var"], 1e-6)
    np.testing.assert_allclose(weights["1.weight"], 2 * mean["1.weight"] - first["1.weight"], 1e-6)
    assert weights["1.num_batches_tracked"] == round(mean["1.num_batches_tracked"])
    assert weights["1.num_batches_tracked"].dtype == np.int64


def test_frozen_layers_and_their_statistics_stay_and_are_not_uploaded():
    def partly_frozen():
        model = network()
        model[:2].requires_grad_(False)
        model.register_buffer("mask", torch.tensor(-torch.inf))
        return model

    trainer = torch_trainer(partly_frozen)
    first, process = trainer.initial_weights(), federated_averaging(trainer)
    state, metrics = process.next(process.initialize(), [(X, LABELS)])
    for weights in (state.weights, trainer(first, (X, LABELS))[0]):
        assert {name for name in first if np.any(weights[name] != first[name])} == {
            "3.weight",
            "3.bias",
        }
    assert metrics["upload_bytes"] < 27 * 8 + 40


class Stream(data_module.IterableDataset):
    def __iter__(self):
        return zip(X, LABELS, strict=True)


def test_every_form_of_data_gives_the_same_model():
    dataset = data_module.TensorDataset(torch.as_tensor(X), torch.as_tensor(LABELS))
    batches = [(X[:16], LABELS[:16]), (X[16:32], LABELS[16:32]), (X[32:], LABELS[32:])]

    def after_a_round(data, **options):
        trainer = torch_trainer(lambda: network()[::3], batch_size=16, **options)
        with encrypted():
            state = run(federated_averaging(trainer), [data] * 3, 1)
        assert state.metrics["num_examples"] == 99
        return state.weights

    shuffled, in_order = after_a_round((X, LABELS)), after_a_round(batches)
    assert_same(after_a_round({"x": X, "y": LABELS}), shuffled)
    assert_same(after_a_round(data_module.DataLoader(dataset, 16)), in_order)
    assert_same(after_a_round(Stream()), in_order)
    assert_same(
        after_a_round(7, dataset=lambda index: data_module.DataLoader(dataset, 16)), in_order
    )
    assert_same(after_a_round(dataset), shuffled)
    assert (shuffled["0.weight"] != in_order["0.weight"]).any()


def test_a_last_batch_of_one_does_not_break_batch_norm_and_calls_repeat():
    trainer = torch_trainer(network, optimizer=torch.optim.Adam, metrics=["loss", "accuracy"])
    first, random_state = trainer.initial_weights(), torch.get_rng_state()
    once, count, _ = trainer(first, (X, LABELS))
    assert count == 33 and torch.equal(torch.get_rng_state(), random_state)
    assert_same(trainer(first, (X, LABELS))[0], once)
    with torch.no_grad():
        logits = trainer.model(once)(torch.as_tensor(X))
    loss = nn.functional.cross_entropy(logits, torch.as_tensor(LABELS).long()).item()
    expected = {"loss": loss, "accuracy": np.mean(logits.numpy().argmax(1) == LABELS)}
    assert trainer.evaluate(once, (X, LABELS)) == (pytest.approx(expected), 33)


def test_partitioned_datasets_are_trained_and_scored_with_a_metric_of_your_own():
    def error(outputs, targets):
        return (outputs.argmax(1) != targets).float().mean()

    trainer = torch_trainer(network, metrics=["accuracy", error])
    dataset = data_module.TensorDataset(torch.as_tensor(X), torch.as_tensor(LABELS))
    sites, process = partition(dataset, 3, labels=LABELS), federated_averaging(trainer)
    with encrypted():
        state = run(process, sites, 1)
        scores = process.evaluate(state, trainer.evaluate, sites)
    assert scores["accuracy"] == pytest.approx(
        trainer.evaluate(state.weights, dataset)[0]["accuracy"]
    )
    assert scores["accuracy"] + scores["error"] == pytest.approx(1)


def test_bfloat16_and_tied_weights_train_and_go_through_safetensors(tmp_path):
    from safetensors.torch import load_file, save_file

    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
        model[1].weight = model[0].weight
        return model

    trainer = torch_trainer(tied, epochs=20)
    with encrypted():
        state, history = fit(federated_averaging(trainer), [(X, LABELS)] * 3, 3, progress=False)
    assert history[-1]["loss"] < history[0]["loss"] and "1.weight" not in state.weights
    fc.learning.save_model(tmp_path / "ours.safetensors", state.weights)
    tensors = load_file(tmp_path / "ours.safetensors")
    assert torch.equal(tensors["0.weight"], trainer.model(state.weights)[1].weight)
    save_file(tensors, tmp_path / "theirs.safetensors")
    theirs = fc.learning.NPModelLocator(tmp_path, "theirs.safetensors").locate_model("server")
    assert_same(theirs.weights, state.weights)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: torch_trainer(network()), "function that builds"),
        (lambda: torch_trainer(network, metrics=["auc"]), "named function"),
        (lambda: torch_trainer(network, loss="mse"), "`loss` is a function"),
        (lambda: torch_trainer(lambda: "a model").initial_weights(), "nn.Module"),
        (lambda: run(federated_averaging(torch_trainer(line)), SITES, 1), "mse_loss"),
        (lambda: run(federated_averaging(torch_trainer(network)), [X], 1), r"are \(x, y\)"),
        (lambda: run(federated_averaging(regression()), [(X, X[1:])], 1), "number of rows"),
        (lambda: regression()({"weight": np.zeros(4)}, SITES[0]), "shape"),
    ],
)
def test_unusable_input_is_refused(call, words):
    with pytest.raises(fc.FedcompError, match=words):
        call()


def test_tensorboard_gets_each_rounds_numbers_across_a_restart(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    for rounds in (1, 3):
        board = fc.learning.TensorBoard(tmp_path / "board")
        process = federated_averaging(regression())
        _, history = fit(
            process, SITES, rounds, directory=tmp_path, callbacks=[board], progress=False
        )
    found = events.EventAccumulator(str(tmp_path / "board")).Reload().Tensors("loss")
    losses = {event.step: float(make_ndarray(event.tensor_proto)) for event in found}
    assert losses == pytest.approx({row["round"]: row["loss"] for row in history})
