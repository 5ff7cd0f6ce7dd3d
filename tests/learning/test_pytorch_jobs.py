"""A job with privacy for each example, at site processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import load_site_budget
from tests.deployment.harness import wait_until
from tests.jobs import support
from tests.jobs.support import SITES, Clinics, write_job

pytest.importorskip("torch")
pytest.importorskip("opacus")

# While the file `stall` exists, B waits in the middle of its third round, which is charged by then.
CODE = """
import time
from pathlib import Path
from posix import environ

import torch

import fedcomp as fc

WATCHED, rounds = Path(environ.get(b"WATCHED", b"none").decode()), []


def loss(outputs, targets):
    while WATCHED.stem == "B" and len(rounds) == 3 and WATCHED.with_name("stall").exists():
        WATCHED.touch()
        time.sleep(0.05)
    return torch.nn.functional.cross_entropy(outputs, targets)


def optimizer(parameters):
    rounds.append(None)
    return torch.optim.SGD(parameters, lr=1.0)


@fc.learning.torch_trainer(loss=loss, optimizer=optimizer, batch_size=100)
def train():
    layer = torch.nn.Linear(4, 2)
    torch.nn.init.zeros_(layer.weight)
    return layer
"""


def private_job(folder, title):
    return write_job(
        folder / title,
        CODE,
        job={"title": title, "start": None, "evaluate": None},
        inputs={"y": "int64"},
        config={"rate": None},
        privacy={"epsilon": 4, "delta": 1e-5, "clip_norm": 1},
        outputs={"metrics": None, "evaluation": None},
    )


def test_a_killed_site_spends_no_more_and_keeps_its_budget_across_jobs(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 300, 4)).astype(np.float32)
    y, files = (x[..., 0] > 0).astype(int), {site: tmp_path / f"{site}.npz" for site in SITES}
    for index, path in enumerate(files.values()):
        np.savez(path, x=x[index], y=y[index])
    (tmp_path / "stall").touch()
    with Clinics(tmp_path, files=files) as clinics, ThreadPoolExecutor(1) as pool:
        clinics.start_parties(OMP_NUM_THREADS="1")
        first = clinics.approve(private_job(tmp_path, "first"))
        running = pool.submit(clinics.run, first)
        wait_until(lambda: running.done() or (tmp_path / "B.events").exists(), "B to stall")
        assert len(load_site_budget(clinics.kit("B") / "state").spendings) == 3
        clinics.kill("B")
        with pytest.raises(fc.FedcompError, match="B"):
            running.result()
        (tmp_path / "stall").unlink()
        clinics.restart("B")
        content, model = clinics.run(first)
        assert np.mean((x @ model["weight"].T + model["bias"]).argmax(-1) == y) > 0.8
        assert clinics.run(first)[0]["models"] == content["models"]
        for site in SITES:
            budget = load_site_budget(clinics.kit(site) / "state")
            assert len(budget.spendings) == 3 and 3.98 < budget.spent <= 4

        second = clinics.approve(private_job(tmp_path, "second"))
        assert "of its budget of 4" in " ".join(clinics.at("A", "review", second).split())
        with pytest.raises(fc.ExecutionError, match="declined"):
            clinics.run(second)
        assert any("past its budget of 4" in clinics.log(site) for site in SITES)
        clinics.approve(second, "--budget", "7")
        assert clinics.run(second)[0]["privacy"]["epsilon"] == 4
        assert 4 < load_site_budget(clinics.kit("C") / "state").spent <= 7


def test_two_runs_from_the_same_weights_have_different_noise(tmp_path):
    files = dict.fromkeys(SITES, tmp_path / "rows.npz")
    # With one batch, each step takes every row. With no inputs, only noise moves the kernel.
    np.savez(files["A"], x=np.zeros((20, 4), np.float32), y=np.arange(20) % 2)
    path = private_job(tmp_path, "noise")
    first, second = (support.run(path, files=files)[1]["weight"] for _ in range(2))
    assert first.all() and (first != second).all()
