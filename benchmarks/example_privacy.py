"""DP-SGD on Fashion-MNIST over three sites at an epsilon of 8, by fedcomp and by plain Opacus.

    apt-get install dataset-fashion-mnist
    .venv-torch/bin/python -m benchmarks.example_privacy

Fails unless fedcomp's accuracy is within two points of Opacus's, and Opacus's accountant gives the
epsilon that each site recorded, to within 1%.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcomp as fc
from benchmarks.images import options_and_splits
from benchmarks.measure import measured
from benchmarks.pages import markdown, report

SITES, BATCH_SIZE = ("A", "B", "C"), 256
EPSILON, DELTA, CLIP_NORM = 8.0, 1e-5, 1.0


def network() -> Any:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def sgd(parameters: Any) -> Any:
    return torch.optim.SGD(parameters, lr=1.0)


trainer = fc.learning.torch_trainer(
    network, optimizer=sgd, batch_size=BATCH_SIZE, metrics="accuracy"
)


def by_fedcomp(sites: list[Any], rounds: int) -> tuple[Any, float, float]:
    """Returns the weights, a site's noise multiplier, and how far the two accountants differ."""
    with tempfile.TemporaryDirectory() as ledger:
        privacy = fc.learning.ExamplePrivacy(EPSILON, DELTA, CLIP_NORM, ledger=ledger)
        process = fc.learning.federated_averaging(trainer, privacy=privacy)
        with fc.local_context(fc.fhe_pipeline(fc.Encryption(sums="masks"))):
            named = dict(zip(SITES, sites, strict=True))
            state, _ = fc.learning.fit(process, named, rounds, progress=False)
        budgets = [fc.learning.load_site_budget(Path(ledger, site)) for site in SITES]
    gaps, accountant = [], opacus.accountants.RDPAccountant()
    for budget in budgets:
        accountant.history = [
            (s.noise_multiplier, s.sampling_rate, s.steps) for s in budget.spendings
        ]
        gaps.append(abs(accountant.get_epsilon(DELTA) / budget.spent - 1))
    return state.weights, budgets[0].spendings[0].noise_multiplier, max(gaps)


def by_opacus(sites: list[Any], rounds: int) -> tuple[Any, float]:
    """Each site has a PrivacyEngine with its default accountant. The sites are equal in size."""
    engines = []
    for site in sites:
        model, dataset = network(), TensorDataset(*map(torch.as_tensor, site))
        engines.append(
            opacus.PrivacyEngine().make_private_with_epsilon(
                module=model,
                optimizer=sgd(model.parameters()),
                data_loader=DataLoader(dataset, BATCH_SIZE),
                target_epsilon=EPSILON,
                target_delta=DELTA,
                epochs=rounds,
                max_grad_norm=CLIP_NORM,
            )
        )
    torch.seed()
    for _ in range(rounds):
        for model, optimizer, loader in engines:
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        states = [model.state_dict() for model, _, _ in engines]
        mean = {name: torch.stack([each[name] for each in states]).mean(0) for name in states[0]}
        for model, _, _ in engines:
            model.load_state_dict(mean)
    weights = {name.removeprefix("_module."): tensor.numpy() for name, tensor in mean.items()}
    return weights, optimizer.noise_multiplier


def prepared(images: Any, labels: Any) -> tuple[Any, Any]:
    return (images.transpose(0, 3, 1, 2) / np.float32(80) - 0.9), labels.astype(np.int64)


def main() -> int:
    warnings.filterwarnings("ignore", category=UserWarning)
    options, examples, test = options_and_splits(__doc__, rounds=8)
    sites = fc.learning.partition(prepared(*examples), len(SITES))
    with measured() as our_usage:
        ours, our_noise, gap = by_fedcomp(sites, options.rounds)
    with measured() as their_usage:
        theirs, their_noise = by_opacus(sites, options.rounds)
    table, accuracies = [("Run", "Accuracy", "Noise multiplier", "CPU, s")], []
    for name, weights, noise, usage in [
        ("fedcomp, under masks", ours, our_noise, our_usage),
        ("Opacus, in the clear", theirs, their_noise, their_usage),
    ]:
        accuracies.append(trainer.evaluate(weights, prepared(*test))[0]["accuracy"])
        table.append((name, f"{accuracies[-1]:.2%}", f"{noise:.3f}", f"{usage.cpu_seconds:.0f}"))
    agreement = f"Opacus's Rényi accountant gives each site's recorded epsilon to within {gap:.2%}."
    report([*markdown(table), "", agreement], "example_privacy", write=options.write)
    return int(accuracies[0] < accuracies[1] - 0.02 or gap > 0.01)


if __name__ == "__main__":
    sys.exit(main())
