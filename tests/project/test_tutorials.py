"""Each tutorial, in the clear and encrypted, against the same sums done in plain NumPy."""

import collections
import importlib
import sys

import numpy as np
import pytest
from scipy import special

import fedcomp as fc
from tests.processes import ROOT, output_of

pytestmark = pytest.mark.slow

FOLDER = ROOT / "examples" / "tutorials"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))


@pytest.fixture(scope="module")
def load():
    sys.path.insert(0, str(FOLDER))
    yield importlib.import_module
    sys.path.remove(str(FOLDER))
    for name in NAMES:
        sys.modules.pop(name, None)


@pytest.fixture(params=["clear", "encrypted"])
def run(request):
    """Runs a tutorial, and checks that every upload is encrypted, or that none is."""

    def run(tutorial, *arguments, **settings):
        pipeline = fc.fhe_pipeline() if request.param == "encrypted" else None
        with fc.local_context(pipeline, **settings), fc.record() as transcript:
            result = tutorial.run(*arguments)
        uploads = [each for each in transcript if each.sender.startswith("client")]
        assert {each.encrypted for each in uploads} == {pipeline is not None}
        return result

    return run


def averaged(clients, rates, *, largest=np.inf, by_examples=False):
    """Federated averaging of a softmax regression, with the bias as the last row."""
    model = np.zeros((65, 10))
    for rate in rates:
        trained = []
        for batches in clients:
            own = model
            for batch in batches:
                x = np.column_stack([batch["x"], np.ones(len(batch["x"]))])
                gradient = x.T @ (special.softmax(x @ own, 1) - np.eye(10)[batch["y"]]) / len(x)
                own = own - rate * gradient * min(1, largest / np.linalg.norm(gradient))
            trained.append(own)
        sizes = [sum(len(batch["y"]) for batch in batches) for batches in clients]
        model = np.average(trained, 0, sizes if by_examples else None)
    return model


def test_custom_algorithms_1(load, run):
    expected = {"first": 18.5 * 1.8 + 32, "by_sensor": 19.5, "by_reading": 112 / 6}
    assert run(load("custom_algorithms_1")) == pytest.approx(expected)


def test_custom_algorithms_2(load, run):
    tutorial = load("custom_algorithms_2")
    model, losses = run(tutorial)
    expected = averaged(tutorial.CLIENTS, 0.9 ** np.arange(4))
    np.testing.assert_allclose(np.vstack([model["kernel"], model["bias"]]), expected, atol=1e-5)
    total = sum(
        -special.log_softmax(b["x"] @ expected[:-1] + expected[-1], 1)[
            range(len(b["y"])), b["y"]
        ].mean()
        for batches in tutorial.CLIENTS
        for b in batches
    )
    assert losses[-1] == pytest.approx(total / 5, rel=1e-5)


def test_custom_aggregators(load, run):
    result, measured = run(load("custom_aggregators"), 3)
    np.testing.assert_equal(result, {"pair": [4, 2], "one": 3.5})
    assert (measured["scaled"]["one"], measured["inner"]["scaled"]["one"]) == (3.5 * 3, 3.5 * 9)


def test_building_your_own_algorithm(load, run):
    tutorial = load("building_your_own_algorithm")
    np.testing.assert_allclose(
        np.vstack(run(tutorial)), averaged(tutorial.CLIENTS, [1] * 4), atol=1e-5
    )


def test_composing_algorithms(load, run):
    tutorial = load("composing_algorithms")
    weights, metrics = run(tutorial)
    expected = averaged(tutorial.CLIENTS, [1] * 4, largest=0.8, by_examples=True)
    np.testing.assert_allclose(np.vstack(weights), expected, atol=1e-5)
    assert metrics["client_work"] == {"examples": 1437}
    assert np.abs(expected - averaged(tutorial.CLIENTS, [1] * 4, by_examples=True)).max() > 0.01


@pytest.mark.parametrize("name", ["robust", "compressed", "secure", "private"])
def test_tuning_aggregators(load, run, name):
    accuracy, measured = run(load("tuning_aggregators"), name)
    assert accuracy > 0.75
    assert name == "private" or measured["zeroed_count"] == 1


def test_federated_select(load, run):
    tutorial = load("federated_select")
    requested, drawn = zip(*(run(tutorial, num_clients=3) for _ in range(10)), strict=True)
    assert requested == ([b"asthma migraine", b"gout gout", b"migraine diabetes"],) * 10
    assert {item.decode() for items in drawn for item in items} <= set(tutorial.LEAFLETS)
    assert any(len(set(items)) > 1 for items in drawn)


def test_sparse_learning(load, run):
    tutorial, expected = load("sparse_learning"), np.zeros((60, 3))
    for _ in range(5):
        trained = []
        for words, tags in tutorial.NOTES:
            is_kept = np.isin(np.arange(60), np.argsort(-words.sum(0), kind="stable")[:8])
            own = expected
            for x, y in zip(np.split(words * is_kept, 3), np.split(tags, 3), strict=True):
                own = own - 2 * x.T @ (special.expit(x @ own) - y) / y.size
            trained.append(own)
        expected = np.mean(trained, 0)
    np.testing.assert_allclose(run(tutorial), expected, atol=1e-5)
    assert tutorial.accuracy(expected) > 0.9


def test_heavy_hitters(load, run):
    tutorial = load("heavy_hitters")
    counts = run(tutorial)
    assert counts == collections.Counter(word for [words] in tutorial.NOTES for word in set(words))
    published = tutorial.safe_to_publish(counts)
    assert {"cough", "fever"} <= set(published) and not any("name" in word for word in published)


@pytest.mark.parametrize("name", ["heavy_hitters", "tuning_aggregators"])
def test_one_runs_as_a_script(name, tmp_path):
    assert output_of(FOLDER / f"{name}.py", cwd=tmp_path).startswith(("The commonest", "robust"))
