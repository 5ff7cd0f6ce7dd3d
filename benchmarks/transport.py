"""A deployment on loopback: a call's latency, a huge upload, and memory over sites and rounds.

Run `python -m benchmarks.transport [TABLE ...] [--write]`. Every party is a process.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedcomp as fc
from benchmarks.cases.vectors import checked_error, make_inputs
from benchmarks.measure import peak_megabytes
from benchmarks.pages import command_line, report
from tests.deployment.harness import Deployment

MB = 1e6
_MILLION = 1_000_000


def widened_sum(size: int) -> Any:
    """Each site adds its number to a broadcast vector, keeps that, and uploads it encrypted."""

    @fc.numpy_computation
    def shift(vector, own):
        return vector + own

    @fc.federated_computation(
        fc.FederatedType(fc.TensorType(np.int32, [size]), fc.SERVER),
        fc.FederatedType(np.int32, fc.CLIENTS),
    )
    def summed(vector, own):
        shifted = fc.federated_map(shift, (fc.federated_broadcast(vector), own))
        return fc.federated_sum(shifted), shifted

    return summed


@contextlib.contextmanager
def deployed(count: int, keyholders: int = 1, **policy: Any) -> Iterator[Deployment]:
    """Every site holds the number 1, and the same million floats."""
    sites = [f"S{index:02}" for index in range(count)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(folder, sites, keyholders) as deployment,
    ):
        np.save(path := Path(folder, "one.npy"), np.int32(1))
        np.save(floats := Path(folder, "floats.npy"), make_inputs(1, _MILLION)[0])
        deployment.set_policy(*deployment.keyholders, *sites, **policy)
        deployment.start_all({site: {"x": path, "floats": floats} for site in sites})
        yield deployment


def call(summed: Any, vector: Any, sites: list[str]) -> None:
    found, _ = summed(vector, fc.SiteData("x", sites=sites))
    if not np.array_equal(found, (vector + 1) * len(sites)):
        raise AssertionError("The sum is wrong.")


def _serve(kit: Path, sites: list[str], size: int, repeats: int) -> tuple[float, float, int]:
    warnings.simplefilter("ignore", fc.CostWarning)
    pipeline = fc.fhe_pipeline(fc.Encryption(min_clients=min(3, len(sites))))
    summed, vector, times = widened_sum(size), np.arange(size, dtype=np.int32) % 1000, []
    with fc.remote_context(kit, pipeline, progress=lambda line: None):
        call(widened_sum(1), np.zeros(1, np.int32), sites)  # The parties join.
        for _ in range(repeats):
            started = time.perf_counter()
            with fc.record() as transcript:
                call(summed, vector, sites)
            times.append(time.perf_counter() - started)
    upload = max(message.nbytes for message in transcript if message.sender in sites)
    return statistics.median(times), peak_megabytes(children=False), upload


def in_server_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A new one, so that the peak of its memory is that of these calls."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def serve(deployment: Deployment, sites: int, size: int, uploads: int = 2, repeats: int = 1) -> str:
    deployment.set_policy("server", uploads=uploads)
    arguments = deployment.kit("server"), [*deployment.sites[:sites]], size, repeats
    seconds, peak, upload = in_server_process(_serve, *arguments)
    return (
        f"| {sites} | {size:,} | {upload / MB:.{2 if upload < MB else 0}f} MB | {uploads} "
        f"| {seconds:.{3 if seconds < 1 else 1}f} s | {peak:.0f} MB |"
    )


def calls() -> Iterator[str]:
    yield "| Sites | Numbers summed | Each upload | `uploads` | One call | Server's peak memory |"
    yield "| ---: | ---: | ---: | ---: | ---: | ---: |"
    with deployed(16) as deployment:
        yield serve(deployment, 4, 1, repeats=50)
        for sites, uploads in ((4, 2), (8, 2), (16, 2), (16, 16)):
            yield serve(deployment, sites, 1_000_000, uploads)
    with deployed(1, min_clients=1) as deployment:
        yield serve(deployment, 1, 50_000_000)


def rounds() -> Iterator[str]:
    yield "| After round | Server | A site | Key holder |"
    yield "| ---: | ---: | ---: | ---: |"
    size = 250_000  # 1 MB.
    summed, vector = widened_sum(size), np.zeros(size, np.int32)
    with deployed(5) as deployment, deployment.context(fc.fhe_pipeline()):
        pids = [None, deployment.processes["S00"].pid, deployment.processes["keyholder"].pid]
        for number in range(1, 201):
            call(summed, vector, [*deployment.sites[: 3 + number % 3]])
            if number in (20, 110, 200):
                states = (
                    f"{own.memory_info().rss / MB:.0f} MB, {own.num_threads()} threads"
                    for own in map(psutil.Process, pids)
                )
                yield f"| {number} | {' | '.join(states)} |"


def _serve_floats(kit: Path, sites: list[str], sums: str) -> tuple[float, float]:
    """Sums each site's own million 22-bit values. Returns the median time, and the peak memory."""
    warnings.simplefilter("ignore", fc.CostWarning)
    step, vector = 2.0**-21, make_inputs(1, _MILLION)[0]
    policy = fc.Encryption(sums=sums, bounds={"values": fc.Bounds(-1, 1, step=step)})
    vectors = fc.FederatedType(fc.TensorType(np.float32, [_MILLION]), fc.CLIENTS)
    total, times = fc.federated_computation(lambda values: fc.federated_sum(values), vectors), []
    with fc.remote_context(kit, fc.fhe_pipeline(policy), progress=lambda line: None):
        for _ in range(6):
            started = time.perf_counter()
            found = total(fc.SiteData("floats", sites=sites))
            times.append(time.perf_counter() - started)
            checked_error(found / len(sites), vector[np.newaxis], step)
    return statistics.median(times[1:]), peak_megabytes(children=False)


def schemes() -> Iterator[str]:
    yield "| `sums` | Sites | One call | Server's peak memory |"
    yield "| --- | ---: | ---: | ---: |"
    with deployed(40, keyholders=3) as deployment:
        for sums, count in (("bfv", 8), ("masks", 8), ("masks", 4), ("masks", 40)):
            arguments = deployment.kit("server"), [*deployment.sites[:count]], sums
            seconds, peak = in_server_process(_serve_floats, *arguments)
            yield f"| {sums} | {count} | {seconds:.2f} s | {peak:.0f} MB |"


# Each table's page, and the function that makes it.
TABLES: dict[str, tuple[str, Callable[[], Iterator[str]]]] = {
    "calls": calls,
    "rounds": rounds,
    "schemes": schemes,
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
    arguments = parser.parse_args()
    if unknown := {*arguments.tables} - {*TABLES}:
        parser.error(f"there is no table named {min(unknown)}")
    warnings.simplefilter("ignore", fc.CostWarning)
    for name in arguments.tables or TABLES:
        report(TABLES[name](), name, write=arguments.write)


if __name__ == "__main__":
    main()
