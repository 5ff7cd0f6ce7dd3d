"""A torch_trainer's options and accuracy, against plain PyTorch. `make test-torch` runs these."""

import random

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import federated_averaging, scaffold, torch_trainer
from tests.learning.support import run

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(22, 4)).astype(np.float32)
LABELS = RANDOM.integers(3, size=22)
BATCHES = [(X[start : start + 4], LABELS[start : start + 4]) for start in range(0, 22, 4)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def assert_trained_like(trainer, model, data=BATCHES, config=None, atol=1e-6):
    weights = trainer(trainer.initial_weights(), data, config)[0]
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(weights[name], tensor, atol=atol)


def loss_of(model, x, y):
    return functional.cross_entropy(model(torch.as_tensor(x)), torch.as_tensor(y))


def test_opacus_noise_in_your_own_optimiser_cannot_be_repeated():
    opacus = pytest.importorskip("opacus")

    def private(parameters):
        inner = torch.optim.SGD(parameters, lr=1.0)
        options = {"noise_multiplier": 100, "max_grad_norm": 1, "expected_batch_size": 4}
        return opacus.optimizers.DPOptimizer(inner, **options)

    def first_call():
        trainer = torch_trainer(lambda: opacus.GradSampleModule(network()), optimizer=private)
        return trainer(trainer.initial_weights(), BATCHES[:1])[0]["_module.0.weight"].ravel()

    assert abs(np.corrcoef(first_call(), first_call())[0, 1]) < 0.9
    with fc.learning.repeatable():
        np.testing.assert_array_equal(first_call(), first_call())


def test_every_global_generator_is_reseeded_in_full_and_then_restored():
    drawn = []

    def seeded():
        random.seed(0)
        np.random.seed(0)
        return network()

    def note(data):
        from_its_seed = torch.Generator().manual_seed(torch.initial_seed())
        draws = torch.rand(2).tolist()
        assert draws != torch.rand(2, generator=from_its_seed).tolist(), (
            "32 bits would give it away"
        )
        drawn.append((random.random(), np.random.random(), draws))
        return data

    for _ in range(2):
        trainer = torch_trainer(seeded, dataset=note)
        trainer(dict(torch_trainer(network).initial_weights()), BATCHES)
        assert random.random() == random.Random(0).random()
    assert all(first != second for first, second in zip(*drawn, strict=True))


def test_the_configs_rate_keeps_the_ratio_of_parameter_groups():
    def two_rates(parameters, first=0.1):
        groups = [{"params": parameters[:2], "lr": first}, {"params": parameters[2:]}]
        return torch.optim.SGD(groups, lr=first * 5)

    model = network()
    optimizer = two_rates(list(model.parameters()), 0.02)
    loss_of(model, *BATCHES[0]).backward()
    optimizer.step()
    trainer = torch_trainer(network, optimizer=two_rates)
    assert_trained_like(trainer, model, BATCHES[:1], {"learning_rate": 0.02})


def test_a_schedule_clipping_and_accumulation_are_those_of_a_plain_loop():
    def cosine(optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    schedule = cosine(optimizer, 4)
    for rows in [slice(0, 16), slice(16, 22)] * 2:
        optimizer.zero_grad()
        loss_of(model, X[rows], LABELS[rows]).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
        schedule.step()
    options = {"scheduler": cosine, "max_grad_norm": 0.2, "accumulate": 4, "epochs": 2}
    assert_trained_like(torch_trainer(network, **options), model, config={"learning_rate": 0.5})


def test_scaffold_adds_up_a_schedules_rates_and_refuses_clipping():
    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    trainer = torch_trainer(network, scheduler=halving, accumulate=2)
    assert trainer(trainer.initial_weights(), BATCHES, {}, {})[2] == pytest.approx(0.0175)
    with pytest.raises(ValueError, match="no clipping"):
        run(scaffold(torch_trainer(network, max_grad_norm=1.0)), [BATCHES], 1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_computes_narrowly_and_keeps_the_weights_wide(precision):
    dtypes = set()

    def watched():
        model = network()
        model[0].register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
        return model

    narrow, wide = torch_trainer(watched, precision=precision), torch_trainer(network)
    first, config = wide.initial_weights(), {"learning_rate": 0.1}
    found, expected = (each(first, BATCHES, config)[0]["0.weight"] for each in (narrow, wide))
    assert dtypes == {getattr(torch, precision)} and found.dtype == np.float32
    assert 0 < np.abs(found - expected).max() < 0.03 * np.abs(expected - first["0.weight"]).max()


@pytest.mark.parametrize("nested", [False, True])
def test_a_norm_with_no_parameters_is_frozen_with_its_backbone(nested):
    def partly_frozen():
        backbone = [nn.Linear(4, 8).requires_grad_(False), nn.BatchNorm1d(8, affine=False)]
        head = [nn.Linear(8, 3), nn.BatchNorm1d(3, affine=False)]
        return nn.Sequential(*([nn.Sequential(*backbone)] if nested else backbone), *head)

    trainer = torch_trainer(partly_frozen)
    first = trainer.initial_weights()
    inner, outer = (name for name in first if name.endswith("running_mean"))
    federated = run(federated_averaging(trainer), [BATCHES], 1).weights
    for weights in (federated, trainer(first, BATCHES)[0]):
        assert not weights[inner].any() and weights[outer].all()


def accuracy_of(outputs, targets, loss=None):
    """Of a model whose outputs are its inputs."""

    def identity():
        layer = nn.PReLU()
        nn.init.ones_(layer.weight)
        return layer

    trainer = torch_trainer(identity, loss=loss, metrics="accuracy", batch_size=2)
    return trainer.evaluate(trainer.initial_weights(), (outputs, targets))[0]["accuracy"]


def logarithms(outputs, targets):
    return -(targets * (outputs + 1e-7).log() + (1 - targets) * (1 - outputs + 1e-7).log()).mean()


CHANCES = [nn.BCELoss(), functional.mse_loss, functional.l1_loss, logarithms]
LOGITS = [
    nn.BCEWithLogitsLoss(),
    nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10.0)),
    lambda outputs, targets: functional.binary_cross_entropy(outputs.sigmoid(), targets),
    lambda outputs, targets: (1 - outputs * (2 * targets - 1)).relu().mean(),
]


@pytest.mark.parametrize("shape", [(6, 1), (6,), (2, 3)])
@pytest.mark.parametrize("loss", [*CHANCES, *LOGITS])
def test_accuracy_of_one_or_several_binary_labels_goes_by_the_loss(loss, shape):
    outputs = np.float32([0.1, 0.3, 0.4, 0.6, 0.9, 0.2]).reshape(shape)
    targets = np.float32([0, 0, 0, 1, 1, 1]).reshape(shape)
    assert accuracy_of(outputs, targets, loss) == (5 / 6 if loss in CHANCES else 3 / 6)


def test_accuracy_of_one_hot_targets_and_of_signs():
    scores, one_hot = np.float32([[3, 2, 1], [1, 3, 2], [3, 1, 2]]), np.eye(3, dtype="f")
    assert accuracy_of(scores, one_hot, functional.cross_entropy) == 2 / 3
    assert accuracy_of(scores / 6, one_hot, nn.BCELoss()) == 2 / 3
    assert accuracy_of(np.float32([-0.2, 0.2]), np.float32([-1, 1]), functional.mse_loss) == 1


@pytest.mark.parametrize("classes", [4, 5])
def test_accuracy_of_tokens_counts_each_and_skips_the_ignored(classes):
    labels = np.array([[0, 1, 2, 3], [3, 1, -100, -100], [2, -100, -100, -100]])
    scores = np.eye(classes, dtype="f")[[[0, 1, 2, 0], [3, 1, 0, 0], [1, 0, 0, 0]]]

    def last(outputs, targets):
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def next_token(outputs, targets):
        return last(outputs[:, :-1], targets[:, 1:])

    assert accuracy_of(scores, labels, last) == 5 / 7
    assert accuracy_of(scores.swapaxes(1, 2), labels) == 5 / 7
    assert accuracy_of(np.roll(scores, -1, 1)[:2], labels[:2], next_token) == 3 / 4


def test_accuracy_of_hugging_faces_next_token_and_token_classifiers():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=6, n_embd=16, n_layer=1, n_head=2, num_labels=6)
    tokens = (np.arange(6) + np.arange(6)[:, None]) % 6
    for kind in (transformers.GPT2LMHeadModel, transformers.GPT2ForTokenClassification):
        torch.manual_seed(0)
        trainer = torch_trainer(
            lambda kind=kind: kind(config), optimizer=torch.optim.Adam, metrics="accuracy"
        )
        data = {"input_ids": tokens, "labels": tokens}
        with fc.learning.repeatable():
            weights = trainer(
                trainer.initial_weights(), data, {"epochs": 60, "learning_rate": 0.02}
            )
        assert trainer.evaluate(weights[0], data)[0]["accuracy"] == 1
