"""An approved job beside `fit` over gRPC, for ResNet-18's weights at four sites.

    python -m benchmarks.approved_job [--rounds N] [--repeats N] [--write]

Both use masks, save a checkpoint in each round, and have a `train` that takes next to no time.
The aims are at most 1.5 times as long for the job, and six copies of the model at any party.
"""

from __future__ import annotations

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedcomp as fc
from benchmarks import resnet_round
from benchmarks.measure import in_new_process, measured
from benchmarks.pages import command_line, markdown, report
from benchmarks.resnet_round import SITES, resnet18, status
from fedcomp.cli.main import main as command
from fedcomp.jobs.file import read_job
from fedcomp.jobs.running import run_job
from tests.deployment.harness import Deployment

MOST_TIME, MOST_COPIES = 1.5, 6
NAMES = {"fit": "`fit` over gRPC", "job": "an approved job"}


def train(weights: dict[str, Any], data: Any) -> tuple[Any, ...]:
    return resnet_round.train(weights, data["site"][0])[:2]


def prepare_fit(deployment: Deployment, folder: Path, rounds: int) -> Callable[[], Any]:
    from benchmarks.approved_job import train  # Under the name that a site can import.

    def run() -> Any:
        process = fc.learning.federated_averaging(
            train, dict(np.load(folder / "first.npz")), data_type={"site": (np.int64, [None])}
        )
        pipeline = fc.fhe_pipeline(fc.Encryption(sums="masks"))
        with deployment.context(pipeline, progress=lambda line: None):
            state, _ = fc.learning.fit(process, fc.SiteData("x"), rounds, directory=folder / "out")
        return state.variables["weights/fc.bias"]

    return run


def prepare_job(deployment: Deployment, folder: Path, rounds: int) -> Callable[[], Any]:
    (folder / "model.py").write_text("from benchmarks.approved_job import train\n")
    header = {"version": 1, "title": folder.name, "sites": SITES, "data": "x", "rounds": rounds}
    header |= {"code": ["model.py"], "train": "model:train", "weights": "first.npz"}
    (path := folder / "job.json").write_text(
        json.dumps({"job": header, "inputs": {"site": "int64"}})
    )
    for site in SITES:
        data = f"x={deployment.folder / site}.npz"
        if command(["approve", str(deployment.kit(site)), str(path), "--data", data]):
            sys.exit("The job was not approved.")

    def run() -> Any:
        run_job(read_job(path), folder, folder / "out", kit=deployment.kit("server"))
        return np.load(folder / "out" / f"model-{rounds}.npz")["fc.bias"]

    return run


def peaks_while(work: Callable[[], Any], parties: list[psutil.Process]) -> Any:
    """The kernel's figure for each party's process, or more if a sample with its workers is."""
    for party in parties:
        Path(f"/proc/{party.pid}/clear_refs").write_text("5")
    highest = [0] * len(parties)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        while not done.done():
            with contextlib.suppress(OSError, IndexError, psutil.Error):  # A worker has ended.
                members = [[party, *party.children(recursive=True)] for party in parties[1:]]
                for _ in range(50):
                    now = (sum(status(each.pid, "VmRSS") for each in some) for some in members)
                    highest = [*map(max, highest, [0, *now])]
                    time.sleep(0.003)
        done.result()
    return np.maximum(highest, [status(party.pid, "VmHWM") for party in parties])


def measure(way: str, rounds: int, repeats: int) -> dict[str, Any]:
    prepare = {"fit": prepare_fit, "job": prepare_job}[way]
    with tempfile.TemporaryDirectory() as scratch, Deployment(scratch, SITES) as deployment:

        def prepared(name: str, weights: dict[str, Any], rounds: int) -> Callable[[], Any]:
            (folder := Path(scratch, name)).mkdir()
            np.savez(folder / "first.npz", **weights)
            return prepare(deployment, folder, rounds)

        for index, site in enumerate(SITES):
            np.savez(Path(scratch, f"{site}.npz"), site=np.full(5, index))
        deployment.set_policy(*SITES, python_functions=["benchmarks.approved_job:train"])
        deployment.start_all({site: {"x": Path(scratch, f"{site}.npz")} for site in SITES})
        parties = [
            psutil.Process(),
            *(psutil.Process(p.pid) for p in deployment.processes.values()),
        ]
        idle = peaks_while(prepared("tiny", {"fc.bias": np.zeros(5000, np.float32)}, 2), parties)
        peaks = peaks_while(prepared("memory", resnet18(), 2), parties)
        usages = []
        for repeat in range(repeats):
            run = prepared(f"time{repeat}", resnet18(), rounds)
            with measured() as usage:
                bias = run()
            usages.append(usage)
    server, keyholder, *sites = (peaks - idle) / sum(a.nbytes for a in resnet18().values())
    return {
        "wall": min(usage.wall_seconds for usage in usages),
        "cpu": min(usage.cpu_seconds for usage in usages),
        "copies": {"server": server, "site": max(sites), "keyholder": keyholder},
        "bias": bias.tolist(),
    }


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1, help="of which the quickest counts")
    parser.add_argument("--only", choices=NAMES, help="print one of the two as JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.rounds, options.repeats)))
        return 0
    sizes = ("--rounds", options.rounds, "--repeats", options.repeats)
    runs = {way: in_new_process("benchmarks.approved_job", "--only", way, *sizes) for way in NAMES}
    heads = ("Wall, s", "CPU, s", "Copies, server", "Copies, site", "Copies, key holder")
    table = [(f"{options.rounds} rounds", *heads)]
    for way, run in runs.items():
        figures = (run["wall"], run["cpu"], *run["copies"].values())
        table.append((NAMES[way], *(f"{figure:.1f}" for figure in figures)))
    fit, job = runs.values()
    ratio = job["wall"] / fit["wall"]
    if not np.allclose(fit["bias"], job["bias"], atol=1e-6):
        sys.exit("The models differ.")
    notes = [f"The job takes {ratio:.2f} times the wall time."]
    if ratio > MOST_TIME:
        notes.append(f"That misses the aim of {MOST_TIME}.")
    if max(job["copies"].values()) > MOST_COPIES:
        notes.append(f"It misses the aim of at most {MOST_COPIES} copies.")
    report([*markdown(table), "", " ".join(notes)], "approved_job", write=options.write)
    return 0


if __name__ == "__main__":
    sys.exit(main())
