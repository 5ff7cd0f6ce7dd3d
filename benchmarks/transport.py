"""A deployment on loopback: a call's latency, a huge upload, and memory over sites and rounds.

Run `python -m benchmarks.transport [CASE ...]`. Every party is a process, with default settings.
"""

from __future__ import annotations

import argparse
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
from benchmarks.measure import describe_machine, peak_megabytes
from tests.deployment import Deployment

MB = 1e6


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
def deployed(count: int, **policy: Any) -> Iterator[Deployment]:
    """Every site holds the number 1."""
    sites = [f"S{index:02}" for index in range(count)]
    with tempfile.TemporaryDirectory() as folder, Deployment(folder, sites) as deployment:
        np.save(path := Path(folder, "one.npy"), np.int32(1))
        deployment.set_policy("keyholder", *sites, **policy)
        deployment.start_all({site: {"x": path} for site in sites})
        yield deployment


def call(summed: Any, vector: Any, sites: list[str]) -> None:
    found, _ = summed(vector, fc.SiteData("x", sites=sites))
    if not np.array_equal(found, (vector + 1) * len(sites)):
        raise AssertionError("The sum is wrong.")


def _serve_once(kit: Path, sites: list[str], size: int, least: int) -> tuple[float, float, int]:
    warnings.simplefilter("ignore", fc.CostWarning)
    pipeline = fc.fhe_pipeline(fc.Encryption(min_clients=least))
    with fc.remote_context(kit, pipeline, progress=lambda line: None):
        call(widened_sum(1), np.zeros(1, np.int32), sites)
        started = time.perf_counter()
        with fc.record() as transcript:
            call(widened_sum(size), np.arange(size, dtype=np.int32) % 1000, sites)
        seconds = time.perf_counter() - started
    upload = max(message.nbytes for message in transcript if message.sender in sites)
    return seconds, peak_megabytes(children=False), upload


def serve_once(deployment: Deployment, sites: int, size: int, least: int = 3) -> Any:
    """Returns one call's seconds, a new server process's peak MB, and an upload's bytes."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        arguments = deployment.kit("server"), [*deployment.sites[:sites]], size, least
        return pool.submit(_serve_once, *arguments).result()


def latency() -> None:
    summed, times = widened_sum(1), []
    with deployed(4) as deployment, deployment.context(fc.fhe_pipeline()):
        for _ in range(51):
            started = time.perf_counter()
            call(summed, np.zeros(1, np.int32), [*deployment.sites])
            times.append(time.perf_counter() - started)
    print(f"One encrypted sum over 4 sites: median {statistics.median(times[1:]) * 1000:.0f} ms")


def huge_upload() -> None:
    with deployed(1, min_clients=1) as deployment:
        seconds, peak, upload = serve_once(deployment, 1, 50_000_000, least=1)
    print(f"An upload of {upload / MB:.0f} MB: {seconds:.0f} s, server's peak {peak:.0f} MB")


def many_sites() -> None:
    with deployed(16) as deployment:
        for sites, uploads in ((4, 2), (8, 2), (16, 2), (16, 16)):
            deployment.set_policy("server", uploads=uploads)
            seconds, peak, upload = serve_once(deployment, sites, 1_000_000)
            print(
                f"{sites} sites, {upload / MB:.0f} MB each, uploads = {uploads}: {seconds:.1f} s, "
                f"server's peak {peak:.0f} MB"
            )


def many_rounds() -> None:
    size = 250_000  # 1 MB.
    summed, vector = widened_sum(size), np.zeros(size, np.int32)
    with deployed(5) as deployment, deployment.context(fc.fhe_pipeline()):
        processes = {
            "server": psutil.Process(),
            "site": psutil.Process(deployment.processes["S00"].pid),
            "key holder": psutil.Process(deployment.processes["keyholder"].pid),
        }
        for number in range(1, 201):
            call(summed, vector, [*deployment.sites[: 3 + number % 3]])
            if number in (20, 110, 200):
                states = (
                    f"{name} {own.memory_info().rss / MB:.0f} MB, {own.num_threads()} threads"
                    for name, own in processes.items()
                )
                print(f"After {number} rounds of 1 MB over 3 to 5 sites: {'; '.join(states)}")


CASES: dict[str, Callable[[], None]] = {
    case.__name__: case for case in (latency, huge_upload, many_sites, many_rounds)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or [*CASES]
    if unknown := set(names) - {*CASES}:
        parser.error(f"there is no case named {min(unknown)}")
    warnings.simplefilter("ignore", fc.CostWarning)
    for name in names:
        CASES[name]()
    print(describe_machine())


if __name__ == "__main__":
    main()
