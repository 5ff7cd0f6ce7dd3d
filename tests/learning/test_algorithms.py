"""Each algorithm against its paper's update, written out in NumPy."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp import aggregators
from fedcomp.learning import (
    SGD,
    Adagrad,
    Adam,
    Optimizer,
    Yogi,
    federated_averaging,
    fit,
    partition,
    scaffold,
)
from tests.learning.support import add_data, assert_same, context_for, encrypted, run

EVERYWHERE = pytest.mark.parametrize("sums", ["clear", "masks", "bfv"])
ROUNDS, STEPS, RATE = 3, 4, 0.05


def least_squares_sites():
    random = np.random.default_rng(0)
    xs = [random.normal(size=(rows, 4)) * (1 + rows % 3) for rows in (9, 14, 22, 7)]
    return [(x, x @ random.normal(size=4)) for x in xs]


SITES = least_squares_sites()
COUNTS = [len(y) for _, y in SITES]


def descend(w, data, correction=0.0):
    x, y = data
    for _ in range(STEPS):
        w = w - RATE * (x.T @ (x @ w - y) / len(y) + correction)
    return w


def joined(weights):
    return np.append(weights["a"], weights["b"])


def named(w):
    return {"a": w[:3].reshape(3, 1), "b": w[3]}


def train(weights, data):
    return named(descend(joined(weights), data)), len(data[1])


def train_corrected(weights, data, config, correction):
    return named(descend(joined(weights), data, joined(correction))), len(data[1]), STEPS * RATE


def trained(sums, process, rounds=ROUNDS):
    with context_for(sums):
        return joined(run(process, SITES, rounds).weights)


def mean_update(x):
    return np.average([descend(x, site) - x for site in SITES], 0, COUNTS)


def by_the_paper(name, eta=0.1, beta1=0.9, beta2=0.99, tau=1e-3):
    """McMahan et al. (2017), Hsu et al. (2019), Kingma and Ba (2015), and Reddi et al. (2021)."""
    x, m, v = np.zeros(4), 0, 0 if name == "adam" else tau**2
    for t in range(1, ROUNDS + 1):
        delta = mean_update(x)
        m = beta1 * m + (delta if name == "momentum" else (1 - beta1) * delta)
        if name == "averaging":
            x = x + delta
        elif name == "momentum":
            x = x + eta * m
        elif name == "adam":
            v = beta2 * v + (1 - beta2) * delta**2
            x = x + eta * m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + tau)
        else:
            yogi = v - (1 - beta2) * delta**2 * np.sign(v - delta**2)
            v = yogi if name == "yogi" else v + delta**2
            x = x + eta * m / (np.sqrt(v) + tau)
    return x


OPTIMIZERS = {
    "averaging": SGD(),
    "momentum": SGD(0.1, momentum=0.9),
    "adam": Adam(0.1),
    "yogi": Yogi(0.1),
    "adagrad": Adagrad(0.1, beta1=0.9),
}


@EVERYWHERE
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_server_optimiser_is_its_papers(name, sums):
    process = federated_averaging(train, named(np.zeros(4)), optimizer=OPTIMIZERS[name])
    np.testing.assert_allclose(trained(sums, process), by_the_paper(name), rtol=1e-10)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_large_float32_model_follows_the_paper_too(name):
    def train_copies(weights, data):
        return {"w": np.tile(descend(weights["w"][0].astype(float), data), (2000, 1))}, len(data[1])

    first = {"w": np.zeros((2000, 4), np.float32)}
    with encrypted():
        state = run(federated_averaging(train_copies, first, optimizer=OPTIMIZERS[name]), SITES, 3)
    np.testing.assert_allclose(state.weights["w"][-1], by_the_paper(name), atol=2e-5)


class LayerwiseWithDecay(Optimizer):
    slots = ("steps",)

    def initial(self, slot):
        return 10.0

    def step(self, update, slots, round, weight):
        change = update / np.linalg.norm(update) / slots["steps"] - 0.1 * weight / round
        return change, {"steps": slots["steps"] + 1}


@EVERYWHERE
def test_an_optimiser_of_your_own_gets_each_tensor_by_itself(sums):
    x = np.zeros(4)
    for t in range(1, ROUNDS + 1):
        parts = named(mean_update(x))
        x = x + joined({n: p / np.linalg.norm(p) / (9 + t) for n, p in parts.items()}) - 0.1 * x / t
    process = federated_averaging(train, named(np.zeros(4)), optimizer=LayerwiseWithDecay())
    np.testing.assert_allclose(trained(sums, process), x, rtol=1e-10)


def test_an_optimiser_that_does_not_fit_is_refused():
    class Forgetful(LayerwiseWithDecay):
        def step(self, update, slots, round, weight):
            return update, {}

    class Clashing(LayerwiseWithDecay):
        slots = ("weights",)

    for optimizer, words in ((Forgetful(), r"each of \['steps'\]"), (Clashing(), "distinct words")):
        with pytest.raises(fc.FedcompError, match=words):
            run(federated_averaging(train, named(np.zeros(4)), optimizer=optimizer), SITES, 1)


@pytest.mark.parametrize("sums", ["clear", "masks"])
def test_an_aggregator_keeps_its_state_across_a_restart(sums, tmp_path):
    """Adaptive clipping, of Andrew et al. (2021), without noise."""
    x, norm, norms = np.zeros(4), 0.5, []
    for _ in range(ROUNDS):
        updates = np.array([descend(x, site) - x for site in SITES])
        lengths = np.linalg.norm(updates, axis=1, keepdims=True)
        x = x + np.average(updates * np.minimum(1, norm / lengths), 0, COUNTS)
        norms.append(norm)
        norm *= np.exp(0.7 * (0.5 - np.mean(lengths <= norm)))
    for rounds in (1, ROUNDS):
        median = aggregators.PrivateQuantileEstimationProcess.no_noise(0.5, 0.5, 0.7)
        clipping = aggregators.clipping_factory(median, aggregators.MeanFactory())
        process = federated_averaging(train, named(np.zeros(4)), aggregator=clipping)
        with context_for(sums):
            state, history = fit(process, SITES, rounds, directory=tmp_path, progress=False)
    np.testing.assert_allclose(joined(state.weights), x, rtol=1e-5)
    assert [row["aggregator"]["clipping_norm"] for row in history] == pytest.approx(norms)
    assert len(set(norms)) > 1
    with pytest.raises(ValueError, match="'aggregator' was"):
        run(federated_averaging(train, named(np.zeros(4))), SITES, 1, state)


def test_an_unweighted_aggregator_ignores_the_examples():
    mean = aggregators.UnweightedMeanFactory()
    process = federated_averaging(add_data, {"w": np.zeros(1, np.float32)}, aggregator=mean)
    clients = [({"w": np.float32([value])}, count) for value, count in ((1, 1), (2, 1), (6, 100))]
    with encrypted(sums="bfv"):
        assert run(process, clients, 1).weights["w"] == 3
    with pytest.raises(ValueError, match="cannot be combined"):
        federated_averaging(add_data, {"w": 0.0}, aggregator=mean, hide_model=True)
    with pytest.raises(TypeError, match="is a factory"):
        federated_averaging(add_data, {"w": 0.0}, aggregator=np.mean)


def scaffold_by_the_paper(cohorts, eta):
    """Algorithm 1 of Karimireddy et al. (2020), with option II."""
    x, c, site_c = np.zeros(4), np.zeros(4), np.zeros((len(SITES), 4))
    for cohort in cohorts:
        ys = np.array([descend(x, SITES[i], c - site_c[i]) for i in cohort])
        renewed = site_c[cohort] - c + (x - ys) / (STEPS * RATE)
        x = x + eta * (ys - x).mean(axis=0)
        c = c + len(cohort) / len(SITES) * (renewed - site_c[cohort]).mean(axis=0)
        site_c[cohort] = renewed
    return x


@EVERYWHERE
@pytest.mark.parametrize("drawn", [None, 3])
def test_scaffold_is_its_papers(sums, drawn):
    seen = []

    def noting(weights, data, config, correction):
        seen.append(COUNTS.index(len(data[1])))
        return train_corrected(weights, data, config, correction)

    process = scaffold(noting, named(np.zeros(4)), optimizer=SGD(0.8), clients_per_round=drawn)
    actual = trained(sums, process)
    expected = scaffold_by_the_paper(np.reshape(seen, (ROUNDS, -1)), 0.8)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_scaffold_resumes_and_can_hide_the_model(tmp_path):
    visible, hidden = (
        scaffold(train_corrected, named(np.zeros(4)), hide_model=h) for h in (False, True)
    )
    with encrypted(hide_sums=True):
        for rounds in (1, 2):
            state, _ = fit(hidden, SITES, rounds, directory=tmp_path, progress=False)
        with pytest.raises(fc.CohortError, match="this run's 4 clients"):
            hidden.next(state, SITES[:3])
    assert_same(hidden.client_weights(state, 0), run(visible, SITES, 2).weights)


def test_scaffold_says_what_train_must_take_and_give():
    with pytest.raises(TypeError, match="config, correction"):
        scaffold(train, named(np.zeros(4)))
    with pytest.raises(TypeError) as caught:
        run(scaffold(lambda w, data, config, correction: (w, 1), {"w": 0.0}), [0], 1)
    assert "total_step_size" in caught.value.__notes__[-1]
    with pytest.raises(fc.BoundsError, match="total_step_size"):
        run(scaffold(lambda w, data, config, correction: (w, 1, 0.0), {"w": 0.0}), [0], 1)


def test_on_skewed_digits_with_many_local_steps_scaffold_beats_averaging():
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    x, y = x[:600] / 16, y[:600]
    sites = partition((x, y), 5, labels=y, concentration=0.05, min_examples=40)

    def chances(w, x):
        odds = np.exp(x @ w)
        return odds / odds.sum(axis=1, keepdims=True)

    def corrected(weights, data, config, correction):
        w, (x, y) = weights["w"], data
        for _ in range(50):
            slope = x.T @ (chances(w, x) - np.eye(10)[y]) / len(y) + 0.01 * w
            w = w - 0.2 * (slope + correction["w"])
        return {"w": w}, len(y), 50 * 0.2

    def plain(weights, data):
        return corrected(weights, data, {}, {"w": 0})[:2]

    def pooled_loss(process):
        with encrypted():
            w = run(process, sites, 12).weights["w"]
        return -np.log(chances(w, x)[np.arange(len(y)), y]).mean() + 0.005 * np.sum(w * w)

    first = {"w": np.zeros((64, 10))}
    with_scaffold = pooled_loss(scaffold(corrected, first))
    with_averaging = pooled_loss(federated_averaging(plain, first))
    assert with_scaffold < 0.9 * with_averaging


@pytest.mark.parametrize("build", [federated_averaging, scaffold])
def test_an_algorithms_plain_functions_are_the_round(build):
    local = train_corrected if build is scaffold else train
    process = build(local, named(np.zeros(4)), optimizer=Adam(0.1))
    algorithm = process._recipe.algorithm
    codec = algorithm.layout.codec()
    shared = algorithm.shared.pack(algorithm.shared.initial)
    kept = [algorithm.kept.pack(algorithm.kept.initial) for _ in SITES]
    for round in range(1, ROUNDS + 1):
        updates = []
        for data, own in zip(SITES, kept, strict=True):
            variables = shared | own
            pairs = zip(
                algorithm.argument_codecs, algorithm.train_arguments(variables), strict=True
            )
            extra = [each.decode(vectors) for each, vectors in pairs]
            weights, _, *returned = local(codec.decode(variables), data, *[{}] * len(extra), *extra)
            results = dict(zip(algorithm.returns, np.array(returned), strict=True))
            update, renewed = algorithm.site_update(variables, codec.encode(weights) | results)
            updates.append(update)
            own.update(renewed)
        counts = COUNTS if algorithm.weighs_by_examples else None
        means = {k: np.average([each[k] for each in updates], 0, counts) for k in algorithm.updated}
        shared = algorithm.server_step(shared, means, np.float64(round), np.float64(1))
    np.testing.assert_allclose(joined(codec.decode(shared)), trained("clear", process), rtol=1e-10)


@pytest.mark.parametrize("optimizer", [SGD(0.5, 0.9), Adam(), Yogi(), Adagrad()])
def test_a_built_in_step_uses_only_exactly_rounded_arithmetic(optimizer):
    used = set()

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs):
            used.add(ufunc.__name__)
            return np.asarray(ufunc(*map(np.asarray, inputs))).view(Watched)

    one = np.ones(1).view(Watched)
    optimizer.step(one, dict.fromkeys(optimizer.slots, one), one * 77, one)
    exact = {"add", "subtract", "multiply", "divide", "sqrt", "sign", "floor", "greater"}
    assert "multiply" in used and used <= exact
