"""Measures CPU time and memory on a local Dask cluster, and scales them to larger runs.

Run from the repository's root: python -m benchmarks.dask_cluster
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import dask
import distributed
import numpy as np
import psutil

import fedcomp as fc
from benchmarks.measure import in_new_process
from benchmarks.pages import command_line, markdown, report
from fedcomp.core.formatting import format_bytes

MILLION, BILLION = 10**6, 10**9
_CPU, _MEMORY = ("Workers' CPU", "Driver's CPU"), ("A worker's memory", "Driver's memory")
MODEL_CLIENTS, MODEL_TASKS = 100, 10
CLIENTS_A_TASK = 1000
ENCRYPTED_COUNT = fc.Encryption()
ENCRYPTED_UPDATES = fc.Encryption(bounds={"updates": fc.Bounds(-8, 8, step=2**-18)})


@fc.numpy_computation
def exceeds(reading: Any, limit: Any) -> Any:
    return (reading > limit).astype(np.int32)


@fc.federated_computation(
    fc.FederatedType(np.float32, fc.CLIENTS), fc.FederatedType(np.float32, fc.SERVER)
)
def count_over(readings: Any, threshold: Any) -> Any:
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(exceeds, (readings, limit)))


def sum_of(values: int) -> Any:
    spec = fc.FederatedType((np.float32, [values]), fc.CLIENTS)
    return fc.federated_computation(lambda updates: fc.federated_sum(updates), spec)


@dataclasses.dataclass
class Cost:
    """The driver's process also runs Dask's scheduler. Memory is the peak above the start."""

    driver_cpu: float
    workers_cpu: float
    driver_bytes: int
    worker_bytes: int


def cost_of(client: Any, work: Callable[[], None]) -> Cost:
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]

    def cpu() -> Any:
        return np.array([sum(process.cpu_times()[:2]) for process in processes])

    def memory() -> Any:
        return np.array([process.memory_info().rss for process in processes])

    def watch() -> None:
        while not done.wait(0.05):
            np.maximum(peak, memory(), out=peak)

    start, peak, before, done = memory(), memory(), cpu(), threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    used, grown = cpu() - before, peak - start
    return Cost(used[0], used[1:].sum(), int(grown[0]), int(grown[1:].max()))


def count(client: Any, clients: int, policy: fc.Encryption | None) -> Cost:
    readings = np.random.default_rng(0).uniform(50, 90, clients).astype(np.float32)

    def work() -> None:
        assert count_over(readings, 70) == (readings > 70).sum()

    with fc.dask_context(client, policy and fc.fhe_pipeline(policy)):
        return cost_of(client, work)


def add_updates(client: Any, clients: int, values: int, clients_per_task: int) -> Cost:
    add = sum_of(values)
    updates = [dask.delayed(np.full)(values, i % 4, np.float32) for i in range(clients)]

    def work() -> None:
        assert (add(updates) == sum(i % 4 for i in range(clients))).all()

    pipeline = fc.fhe_pipeline(ENCRYPTED_UPDATES)
    with fc.dask_context(client, pipeline, clients_per_task=clients_per_task):
        return cost_of(client, work)


def upload_bytes(computation: Any, policy: fc.Encryption, clients: int) -> int:
    return int(fc.explain(computation, policy, num_clients=clients).aggregates[0].upload_bytes)


def estimates(counted: Cost, few_tasks: Cost, many_tasks: Cost) -> list[tuple[str, ...]]:
    """Costs are taken as linear in an upload's bytes, which grow with the cohort."""
    growth = upload_bytes(count_over, ENCRYPTED_COUNT, MILLION) / upload_bytes(
        count_over, ENCRYPTED_COUNT, 4096
    )
    clients = MILLION / 4096
    measured_bytes = upload_bytes(sum_of(MILLION), ENCRYPTED_UPDATES, 8)
    a_task = max(0.0, many_tasks.driver_cpu - few_tasks.driver_cpu) / 6
    a_call = max(0.0, few_tasks.driver_cpu - 2 * a_task)

    def sums(label: str, clients: int, values: int, tasks: int) -> tuple[str, ...]:
        upload = upload_bytes(sum_of(MILLION), ENCRYPTED_UPDATES, clients) * values // MILLION
        scale = upload / measured_bytes
        return (
            label,
            duration(few_tasks.workers_cpu / 8 * clients * scale),
            duration((a_call + a_task * tasks) * scale),
            format_bytes(upload),
            format_bytes(int(few_tasks.worker_bytes * scale)),
            format_bytes(int(few_tasks.driver_bytes * scale)),
        )

    return [
        ("Estimated", *_CPU, "One upload", *_MEMORY),
        (
            "Encrypted count, 1,000,000 clients",
            duration(counted.workers_cpu * clients * growth),
            duration(counted.driver_cpu * clients),
            format_bytes(upload_bytes(count_over, ENCRYPTED_COUNT, MILLION)),
            "",
            "",
        ),
        sums(
            f"1,000,000 clients × 1M values, {CLIENTS_A_TASK:,} clients a task",
            MILLION,
            MILLION,
            MILLION // CLIENTS_A_TASK,
        ),
        sums(
            f"{MODEL_CLIENTS} clients × 1,000M values, {MODEL_TASKS} tasks",
            MODEL_CLIENTS,
            BILLION,
            MODEL_TASKS,
        ),
    ]


def duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    return f"{seconds / size:.3g} {unit}"


@contextlib.contextmanager
def loopback_client() -> Iterator[distributed.Client]:
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            n_workers=2,
            threads_per_worker=1,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def on_new_cluster(case: Callable[..., Cost], *arguments: Any) -> Cost:
    with loopback_client() as client:
        add_updates(client, 8, 10, 1)  # Every process does its imports.
        return case(client, *arguments)


COUNTED = "Encrypted count, 4,096 clients"
FEW_TASKS, MANY_TASKS = "Encrypted sum, 8 × 1M, 2 tasks", "Encrypted sum, 8 × 1M, 8 tasks"
CASES: dict[str, tuple[Any, ...]] = {
    "Clear count, 1,000,000 clients": (count, MILLION, None),
    COUNTED: (count, 4096, ENCRYPTED_COUNT),
    FEW_TASKS: (add_updates, 8, MILLION, 4),
    MANY_TASKS: (add_updates, 8, MILLION, 1),
    "Encrypted sum, 20 × 50,000, 2 clients a task": (add_updates, 20, 50_000, 2),
    "Encrypted sum, 200 × 50,000, 2 clients a task": (add_updates, 200, 50_000, 2),
}


def tables() -> Iterator[str]:
    # A process keeps the memory that it has used, which would hide the next case's peak.
    costs = {label: Cost(**in_new_process("benchmarks.dask_cluster", label)) for label in CASES}
    rows = [("Measured", *_CPU, *_MEMORY)]
    for label, cost in costs.items():
        times = map(duration, (cost.workers_cpu, cost.driver_cpu))
        rows.append((label, *times, *map(format_bytes, (cost.worker_bytes, cost.driver_bytes))))
    yield from markdown(rows)
    yield ""
    yield from markdown(estimates(costs[COUNTED], costs[FEW_TASKS], costs[MANY_TASKS]))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        print(json.dumps(dataclasses.asdict(on_new_cluster(*CASES[options.case]))))
    else:
        report(tables(), "dask_cluster", write=options.write)


if __name__ == "__main__":
    main()
