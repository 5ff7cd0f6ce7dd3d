"""A small job in NumPy, and real sites to run it at."""

import json

import numpy as np

from fedcomp.jobs.file import read_job
from fedcomp.jobs.running import run_job
from tests.approval.support import Hospitals
from tests.deployment.harness import Deployment

SITES = ("A", "B", "C")
# Least squares, with enough weights to be summed in steps. It notes each import and each round.
CODE = """
import numpy as np
from posix import environ
from pathlib import Path

WATCHED = environ.get(b"WATCHED", b"").decode()


def note(event):
    if WATCHED:
        with Path(WATCHED).open("a") as file:
            print(event, file=file)


note("imported")


def start(random, outputs=1200):
    return {
        "kernel": random.normal(0, 0.1, (4, outputs)).astype(np.float32),
        "bias": np.zeros(outputs, np.float32),
        "running_mean": np.zeros(4, np.float32),
        "batches": np.int64(0),
    }


def errors_of(weights, data):
    return data["x"] @ weights["kernel"] + weights["bias"] - data["y"][:, None]


def train(weights, data, config):
    note("trained")
    errors = errors_of(weights, data)
    weights["kernel"] -= config["rate"] * data["x"].T @ errors / len(errors)
    weights["bias"] -= config["rate"] * errors.mean(axis=0)
    weights["bias"] += np.random.default_rng().normal(0, config.get("noise", 0), errors.shape[1])
    weights["running_mean"], weights["batches"] = data["x"].mean(axis=0), weights["batches"] + 1
    return weights, len(errors), {"loss": np.square(errors).mean()}


def corrected(weights, data, config, correction):
    weights, count, metrics = train(weights, data, config)
    for name, drift in correction.items():
        weights[name] -= config["rate"] * drift
    return weights, count, config["rate"], metrics


def evaluate(weights, data):
    return {"loss": np.square(errors_of(weights, data)).mean()}, len(data["y"])
"""
DOCUMENT = {
    "job": {
        "version": 1,
        "title": "Lines",
        "sites": SITES,
        "data": "rows",
        "code": ["lines.py"],
        "start": "lines:start",
        "train": "lines:train",
        "evaluate": "lines:evaluate",
        "rounds": 3,
    },
    "inputs": {"x": "float32[4]", "y": "float32"},
    "config": {"rate": 0.3},
    "outputs": {"metrics": ["loss"], "evaluation": ["loss"]},
}


def write_job(folder, code=CODE, **tables):
    """Each of `tables` changes the keys that it has. None takes a key out."""
    folder.mkdir(parents=True, exist_ok=True)
    document = {
        name: {**DOCUMENT.get(name, {}), **tables.get(name, {})} for name in DOCUMENT | tables
    }
    document = {n: {k: v for k, v in t.items() if v is not None} for n, t in document.items()}
    (folder / "lines.py").write_text(code)
    (path := folder / "job.json").write_text(json.dumps(document))
    return path


def rows_of(index):
    random = np.random.default_rng(index)
    x = random.normal(index, 1, (10 + 7 * index, 4)).astype(np.float32) / 3
    return {"x": x, "y": x @ np.float32([1, -2, 0.5, 3]) + 1}


def write_rows(folder):
    for index, site in enumerate(SITES):
        np.savez(folder / f"{site}.npz", **rows_of(index))
    return {site: folder / f"{site}.npz" for site in SITES}


def run(path, out=None, **options):
    """Returns the results, and the last model."""
    content = run_job(read_job(path), path.parent, out := out or path.parent / "out", **options)
    with np.load(out / content["models"][-1]["file"]) as model:
        return content, {name: model[name] for name in model if name != "fedcomp.json"}


class Clinics(Deployment):
    def __init__(self, folder, module="fedcomp", files=None, data="rows"):
        super().__init__(folder, SITES, 2, module)
        self.files, self.data = files or write_rows(self.folder), data
        self.set_policy(*SITES, require_approval=True)

    command = Hospitals.command

    def start_parties(self, **env):
        for name in self.keyholders:
            self.start(name, env=env)
        for site, path in self.files.items():
            watched = {"WATCHED": str(self.folder / f"{site}.events")}
            self.start(site, {self.data: path}, env=env | watched)
        self.wait_ready(*self.keyholders, *SITES)

    def events(self, site):
        """What the job's code has done there since this was last asked."""
        (path := self.folder / f"{site}.events").touch()
        events = path.read_text().split()
        path.unlink()
        return events

    def at(self, site, command, job, *options, code=0):
        data = f"{self.data}={self.files[site]}"
        return self.command(command, self.kit(site), job, "--data", data, *options, code=code)

    def approve(self, job, *options):
        for site in SITES:
            self.at(site, "approve", job, *options)
        return job

    def run(self, path, **options):
        return run(path, kit=self.kit("server"), **options)
