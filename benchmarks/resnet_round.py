"""What a round of training costs apart from `train`, for ResNet-18's weights over four sites.

    python -m benchmarks.resnet_round [--write]

Each run has a process of its own, and over gRPC so has each party. Fails unless masks give the
clear run's model, for at most 1.5 times its CPU and 4.2 bytes a weight, and memory grows by at
most six copies of the model at a site, and seven at the server.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedcomp as fc
from benchmarks.measure import in_new_process, measured
from benchmarks.pages import command_line, markdown, report
from tests.deployment.harness import Deployment

SITES = ("A", "B", "C", "D")
ROUNDS = {"simulation": 16, "gRPC": 5}
LIMITS = {"cpu": 1.5, "server": 7, "site": 6, "bytes": 4.2}
NOISE = np.random.default_rng(0).standard_normal(2**16 + 1, np.float32) / 1000


def resnet18() -> dict[str, Any]:
    """Random values in the shapes of torchvision's state dict."""
    random, weights = np.random.default_rng(0), {}

    def add(name: str, *shape: int) -> None:
        weights[name] = random.standard_normal(shape, np.float32) / 20

    def add_convolution(name: str, outputs: int, inputs: int, size: int) -> None:
        add(f"{name}.conv.weight", outputs, inputs, size, size)
        for part in ("weight", "bias", "running_mean", "running_var"):
            add(f"{name}.bn.{part}", outputs)
        weights[f"{name}.bn.num_batches_tracked"] = np.int64(0)

    add_convolution("stem", 64, 3, 7)
    for inputs, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        for index in range(4):
            add_convolution(f"layer{width}.{index}", width, width if index else inputs, 3)
        if inputs != width:
            add_convolution(f"layer{width}.downsample", width, inputs, 1)
    add("fc.weight", 1000, 512)
    add("fc.bias", 1000)
    return weights


def train(weights: dict[str, Any], site: Any) -> tuple[Any, ...]:
    """Moves every weight in place, so that it adds nothing to the memory, and times itself."""
    started = time.thread_time()
    for array in weights.values():
        if array.ndim:
            flat = array.reshape(-1)
            for start in range(0, flat.size, NOISE.size):
                part = flat[start : start + NOISE.size]
                part += NOISE[: part.size] * np.float32(site + 1)
    return weights, 1000 * (int(site) + 1), {"train_seconds": time.thread_time() - started}


@contextlib.contextmanager
def parties(where: str, sums: str) -> Iterator[Any]:
    """Enters a context, and gives the clients' data."""
    pipeline = None if sums == "clear" else fc.fhe_pipeline(fc.Encryption(sums=sums))
    if where == "simulation":
        with fc.local_context(pipeline):
            yield list(range(len(SITES)))
        return
    with tempfile.TemporaryDirectory() as folder, Deployment(folder, SITES) as deployment:
        files = {site: Path(folder, f"{site}.npy") for site in SITES}
        for index, path in enumerate(files.values()):
            np.save(path, np.int64(index))
        allowed = {"python_functions": ["benchmarks.resnet_round:train"], "min_clients": 1}
        deployment.set_policy(*SITES, **allowed, allow_clear=pipeline is None)
        deployment.start_all({site: {"number": files[site]} for site in SITES})
        with deployment.context(pipeline, progress=lambda line: None):
            yield fc.SiteData("number")


def resident_bytes(party: psutil.Process) -> int:
    """A site's includes its workers. The other parties are children of the server."""
    members = [party] if party.pid == os.getpid() else [party, *party.children(recursive=True)]
    return sum(status(member.pid, "VmRSS") for member in members)


def status(pid: int, field: str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def highest_while(work: Callable[[], Any], parties: list[psutil.Process]) -> list[int]:
    """A party of one process has the kernel's figure. A site's processes are sampled together."""
    members = [[party, *party.children(recursive=True)] for party in parties[1:]]
    for party in parties:
        Path(f"/proc/{party.pid}/clear_refs").write_text("5")  # Resets its peak.
    highest = [0] * len(members)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(contextvars.copy_context().run, work)
        while not done.done():
            now = (sum(status(member.pid, "VmRSS") for member in each) for each in members)
            highest = [*map(max, highest, now)]
            time.sleep(0.001)
        done.result()
    return [*map(max, [0, *highest], (status(party.pid, "VmHWM") for party in parties))]


def measure(where: str, sums: str) -> dict[str, Any]:
    from benchmarks.resnet_round import train  # Under the name that a site can import.

    def process_of(weights: dict[str, Any]) -> Any:
        metrics = {"train_seconds": fc.learning.Summed(dtype=float)}
        return fc.learning.federated_averaging(train, weights, metrics=metrics, data_type=np.int64)

    def one_round() -> None:
        nonlocal state
        state, _ = process.next(state, data)

    with parties(where, sums) as data:
        process = process_of({"tiny": np.zeros(5000, np.float32)})
        state = process.initialize()
        one_round()
        everyone = [psutil.Process(), *psutil.Process().children()]
        idle = [*map(resident_bytes, everyone)]
        process = process_of(resnet18())
        state, seconds = process.initialize(), []
        size = sum(array.size for array in state.variables.values())
        for _ in range(ROUNDS[where]):
            with measured() as usage:
                one_round()
            seconds.append(usage.cpu_seconds - state.metrics["train_seconds"])
        peaks = np.max([highest_while(one_round, everyone) for _ in range(3)], axis=0)
    copies = (peaks - idle) / (4 * size)
    model = hashlib.sha256(b"".join(array.tobytes() for array in state.weights.values()))
    return {
        "median": statistics.median(seconds[1:]),
        # The kernel's time for new pages varies severalfold, and only ever adds to a round's cost.
        "cpu": min(seconds[1:]),
        "idle": sum(idle) / 1e6,
        "server": copies[0],
        "site": max(copies[1:], default=0),
        "bytes": state.metrics["upload_bytes"] / len(SITES) / size,
        "model": model.hexdigest(),
    }


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--only", nargs=2, metavar=("WHERE", "SUMS"), help="print one run as JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*options.only)))
        return 0
    heads = (
        "Least CPU, s",
        "Median",
        "Idle, MB",
        "Copies, server",
        "Copies, site",
        "Bytes a weight",
    )
    table, ratios, faults = [("Run", *heads)], [], []
    for where in ROUNDS:
        runs = {}
        for sums in ("clear", "masks"):
            run = runs[sums] = in_new_process("benchmarks.resnet_round", "--only", where, sums)
            cells = "{cpu:.2f} {median:.2f} {idle:.0f} {server:.1f} {site:.1f} {bytes:.2f}"
            table.append((f"{where}, {sums}", *cells.format(**run).replace(" 0.0 ", " - ").split()))
        masks = runs["masks"]
        cost = {"cpu": masks["cpu"] / runs["clear"]["cpu"], "bytes": masks["bytes"]}
        if where == "gRPC":  # In a simulation, one process is every party.
            cost |= {party: masks[party] for party in ("server", "site")}
        ratios.append(f"- Masks over clear, {where}: {cost['cpu']:.2f} times the CPU.")
        faults += [
            f"{where}: {name} is over its limit" for name in cost if cost[name] > LIMITS[name]
        ]
        if masks["model"] != runs["clear"]["model"]:
            faults.append(f"{where}: the models differ")
    report([*markdown(table), "", *ratios], "resnet_round", write=options.write)
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
