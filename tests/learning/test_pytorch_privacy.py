"""ExamplePrivacy, against Opacus and by hand. `make test-torch` runs these."""

import importlib
import re
import runpy

import numpy as np
import pytest
from scipy import stats

import fedcomp as fc
from fedcomp.learning import (
    ExamplePrivacy,
    federated_averaging,
    fit,
    load_site_budget,
    set_site_budget,
    torch_models,
    torch_trainer,
)
from fedcomp.learning.torch_modules import Network
from fedcomp.learning.torch_privacy import NoisyGradient, poisson_sample
from fedcomp.plans.roles import Role
from tests.deployment.harness import Deployment
from tests.learning.support import encrypted, run
from tests.processes import ROOT

torch, opacus = pytest.importorskip("torch"), pytest.importorskip("opacus")
nn, functional = torch.nn, torch.nn.functional

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(900, 4)).astype(np.float32)
LABELS = (X[:, 0] + X[:, 1] > 0).astype(np.int64)
SITES = {name: {"x": X[at::3], "y": LABELS[at::3]} for at, name in enumerate("ABC")}
DATA_TYPE = {"x": (np.float32, [None, 4]), "y": (np.int64, [None])}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


@torch_trainer(optimizer=sgd, batch_size=50, metrics=["loss", "accuracy"])
def classifier():
    return network()


def private(trainer, epsilon=4, clip_norm=1.0, ledger=None, rounds=1, **options):
    privacy = ExamplePrivacy(epsilon, 1e-5, clip_norm, rounds=rounds, ledger=ledger)
    return federated_averaging(trainer, privacy=privacy, **options)


def change_in_one_round(trainer, data, **options):
    first, after = trainer.initial_weights(), run(private(trainer, **options), [data], 1).weights
    return np.concatenate([(after[name] - first[name]).ravel() for name in first])


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(torch_models, "charge", lambda *_: 0.0)


def test_it_learns_and_each_sites_account_is_opacus_own(tmp_path):
    process = private(classifier, rounds=None)
    with encrypted():
        state, history = fit(process, SITES, 3, directory=tmp_path, progress=False)
        assert "an epsilon of 4," in " ".join(str(process.explain()).split())
    assert classifier.evaluate(state.weights, (X, LABELS))[0]["accuracy"] > 0.85
    assert (history[-1]["loss"], history[-1]["epsilon"], history[-1]["clients"]) == (None, 4, 3)
    budget, accountant = (
        load_site_budget(tmp_path / "budgets/B"),
        opacus.accountants.RDPAccountant(),
    )
    accountant.history = [(s.noise_multiplier, s.sampling_rate, s.steps) for s in budget.spendings]
    assert [step[1:] for step in accountant.history] == [(1 / 6, 6)] * 3
    assert 3.98 < budget.spent <= 4
    assert accountant.get_epsilon(1e-5) == pytest.approx(budget.spent, rel=0.005)
    with pytest.raises(fc.PrivacyError, match="Too little is left"):
        fit(private(classifier, rounds=None), SITES, 5, directory=tmp_path, progress=False)


@pytest.mark.parametrize("batching", [{"batch_size": 20}, {"batch_size": 1, "accumulate": 20}])
@pytest.mark.parametrize("loss", [None, functional.cross_entropy])
def test_a_step_without_its_noise_is_opacus_step(no_noise, batching, loss):
    model = opacus.GradSampleModule(network())
    options = {"noise_multiplier": 0, "max_grad_norm": 0.9, "expected_batch_size": 20}
    optimizer = opacus.optimizers.DPOptimizer(sgd(model.parameters()), **options)
    functional.cross_entropy(model(torch.tensor(X[:20])), torch.tensor(LABELS[:20])).backward()
    optimizer.step()
    expected = -np.concatenate([parameter.grad.ravel() for parameter in model.parameters()])
    trainer = torch_trainer(network, optimizer=sgd, loss=loss, **batching)
    found = change_in_one_round(trainer, (X[:20], LABELS[:20]), clip_norm=0.9)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("odd_row", [[1e4, -1e4, 0, 0], [np.nan] * 4, [3e38] * 4])
def test_one_row_moves_the_sum_by_at_most_the_clip_norm(no_noise, odd_row):
    """A weighted loss divides by its batch's weights, through which a row would move the rest."""
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 1000.0]))
    trainer = torch_trainer(lambda: network()[::2], optimizer=sgd, loss=loss, batch_size=100)
    x, y = np.float32([*X[:30], odd_row]), np.array([0] * 30 + [1])
    sums = [n * change_in_one_round(trainer, (x[:n], y[:n]), clip_norm=0.5) for n in (30, 31)]
    assert np.linalg.norm(sums[0]) > 2 and np.linalg.norm(sums[1] - sums[0]) <= 0.5001


def clipped_sum(gradients):
    """Of rows that each stand for one example's gradient, at a clip norm of 1."""
    model = Network(lambda: nn.Linear(gradients.shape[1], 1, bias=False), "cpu")
    total = NoisyGradient(model, 1.0)
    total._add([gradients])
    return total._sums[0].double()


def test_a_large_layers_gradient_is_within_the_clip_norm():
    """In float32, PyTorch finds this norm to be 0.8% less than it is."""
    assert 0.99 < clipped_sum(torch.full((1, 10**7), 0.1)).norm() <= 1


def test_a_large_batchs_rounding_does_not_add_to_what_one_row_moves():
    rows = torch.tensor([0.3, 0.7, 0.2, 0.9]).repeat(10**6, 1)
    moves = [(clipped_sum(rows[:n]) - clipped_sum(rows[1:n])).norm() for n in (10**4, 10**5, 10**6)]
    assert 0.99 < min(moves) <= max(moves) <= 1


def test_the_noise_has_the_size_that_was_charged_and_never_repeats(tmp_path):
    trainer = torch_trainer(
        lambda: nn.Linear(4, 2000), optimizer=sgd, loss=lambda outputs, _: 0 * outputs.sum()
    )
    with fc.learning.repeatable():
        first, second = (
            10 * change_in_one_round(trainer, (X[:10], LABELS[:10]), clip_norm=2, ledger=ledger)
            for ledger in (tmp_path, None)
        )
    [spending] = load_site_budget(tmp_path / "client0").spendings
    # The source cannot be seeded. These fail by chance less than once in 10**8 runs.
    assert stats.kstest(first, stats.norm(0, 2 * spending.noise_multiplier).cdf).pvalue > 1e-9
    assert abs(first.std() / (2 * spending.noise_multiplier) - 1) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.07


def test_each_row_is_drawn_by_itself():
    sizes = [len(poisson_sample(1000, 10)) for _ in range(2000)]
    assert abs(np.mean(sizes) - 100) < 1.5 and 70 < np.var(sizes) < 110
    assert poisson_sample(5, 1) == [0, 1, 2, 3, 4]


def test_a_ledger_holds_simulated_sites_to_one_budget_across_runs(tmp_path):
    run(private(classifier, ledger=tmp_path), SITES, 1)
    with pytest.raises(fc.PrivacyError, match="past its budget of 4"):
        run(private(classifier, ledger=tmp_path), SITES, 1)
    with pytest.raises(fc.PrivacyError, match="for 1 rounds, and not for 2"):
        run(private(classifier), SITES, 2)
    with pytest.raises(fc.InvalidValueError, match="its `rounds`"):
        run(private(classifier, rounds=None), SITES, 1)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("seen", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.seen += x.sum(0)
        return super().forward(x)


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(1, 2, batch_first=True)

    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


def rows_of_halves():
    halves = [nn.Unflatten(1, (2, 2)), nn.Flatten(0, 1), nn.Linear(2, 1)]
    return nn.Sequential(*halves, nn.Unflatten(0, (-1, 2)), nn.Flatten())


@pytest.mark.parametrize(
    ("build", "data", "words"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), SITES["A"], "mixes"),
        (lambda: Remembering(), SITES["A"], "'seen' changes"),
        (lambda: nn.Embedding(2, 2, max_norm=1), (LABELS, LABELS), "max_norm"),
        (rows_of_halves, SITES["A"], "one example at a time"),
        (network, [SITES["A"]], "list of batches"),
    ],
)
def test_what_would_break_the_guarantee_is_refused(build, data, words):
    with pytest.raises(fc.FedcompError, match=words):
        run(private(torch_trainer(build, batch_size=50)), [data], 1)


def test_ordinary_models_and_data_are_not_refused():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
    tokens = {"input_ids": RANDOM.integers(9, size=(12, 5)), "labels": LABELS[:12]}
    dataset = torch.utils.data.TensorDataset(torch.tensor(X[:60]), torch.tensor(LABELS[:60]))

    def frozen_norm():
        return nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), network())

    for trainer, data in [
        (torch_trainer(lambda: transformers.BertForSequenceClassification(config)), tokens),
        (torch_trainer(frozen_norm, precision="bfloat16", proximal=0.1), dataset),
        (torch_trainer(lambda: Recurrent()), dataset),
        (torch_trainer(lambda: nn.EmbeddingBag(9, 2)), (tokens["input_ids"], LABELS[:12])),
        (torch_trainer(rows_of_halves, batch_size=1), torch.utils.data.DataLoader(dataset)),
    ]:
        change = change_in_one_round(trainer, data)
        assert np.isfinite(change).all() and change.any()
        assert trainer(trainer.initial_weights(), data)[1] in (12, 60), "no hook is left behind"


def test_real_sites_keep_and_enforce_their_own_budgets(tmp_path):
    rows, pipeline = fc.SiteData("rows"), fc.fhe_pipeline(fc.Encryption(sums="masks"))

    def process(epsilon):
        return private(classifier, epsilon, rounds=2, data_type=DATA_TYPE)

    plans = [
        plan for e in (2, 50) for plan in process(e).plans(fc.local_context(pipeline)).values()
    ]
    with Deployment(tmp_path, list(SITES)) as deployment:
        deployment.set_policy(
            *SITES,
            python_functions=[f"{__name__}:classifier.private"],
            approved_plans=[plan.views[Role.CLIENT].digest.hex() for plan in plans],
        )
        deployment.start("keyholder")
        for site, data in SITES.items():
            np.savez(tmp_path / f"{site}.npz", **data)
            set_site_budget(tmp_path / site, 3, 1e-5)
            environment = {"FEDCOMP_SITE_STATE": str(tmp_path / site), "OMP_NUM_THREADS": "1"}
            deployment.start(site, {"rows": tmp_path / f"{site}.npz"}, env=environment)
        deployment.wait_ready("keyholder", *SITES)
        with deployment.context(pipeline):
            for refused, reason in [
                (federated_averaging(classifier, data_type=DATA_TYPE), "python_functions"),
                (process(2.5), "not in approved_plans"),
                (process(50), "past its budget of 3"),
            ]:
                with pytest.raises(fc.CohortError, match="declined"):
                    run(refused, rows, 1)
                assert reason in deployment.audit("A", "declined")[-1]["reason"]
            for _ in range(2):
                state, _ = fit(process(2), rows, 2, progress=False)
            with pytest.raises(fc.CohortError, match="declined"):
                run(process(2), rows, 1)
    assert classifier.evaluate(state.weights, (X, LABELS))[0]["accuracy"] > 0.7
    assert all(2.2 < load_site_budget(tmp_path / site).spent <= 3 for site in SITES)


def test_the_tutorials_section_runs(tmp_path):
    pytest.importorskip("sklearn")
    [section] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/learning.md").read_text("utf-8"), re.S)
    (tmp_path / "section.py").write_text(section)
    sites, test = importlib.import_module("examples.learning.digits").load()
    names = runpy.run_path(str(tmp_path / "section.py"), {"fc": fc, "sites": sites, "test": test})
    assert names["state"].round == 10
