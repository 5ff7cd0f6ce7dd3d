"""The count of 8-bit readings over a hidden threshold, through the public API, beside three others.

Run `python -m benchmarks.hidden_threshold`. CPU is that of all parties and their processes. Each
way runs in a new process. Its first call includes compiling, and for a circuit also making keys.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import fedcomp as fc
from benchmarks.measure import ROOT, in_new_process, measured
from benchmarks.pages import command_line, report

BITS, THRESHOLD = 8, 85
SITES, SITE_ROWS = 3, 10_000
NEXT_CALLS = 9
CIRCUIT_MAX_ROWS = 15_000  # All 30,000 are just past what one circuit can add up.


@fc.numpy_computation
def count_rows(readings, limit):
    return np.sum(readings > limit)


def readings_of(clients: int, rows: int) -> np.ndarray:
    """With no rows, each client has one number."""
    shape = (clients, rows) if rows else clients
    readings = np.random.default_rng(0).integers(0, 2**BITS, shape, np.int32)
    readings.flat[:2] = THRESHOLD, THRESHOLD + 1
    return readings


def check(count: int, readings: np.ndarray) -> None:
    if count != np.sum(readings > THRESHOLD):
        sys.exit("A count is wrong.")


def run_fedcomp(way: str, clients: int, rows: int) -> dict[str, float]:
    @fc.federated_computation(
        fc.FederatedType(fc.TensorType(np.int32, [None] if rows else []), fc.CLIENTS),
        fc.FederatedType(np.int32, fc.SERVER),
    )
    def count_over(readings, threshold):
        limit = fc.federated_broadcast(threshold)
        return fc.federated_sum(fc.federated_map(count_rows, (readings, limit)))

    options = {
        "hidden": {"hide_from_clients": ["threshold"]},
        "circuit": {
            "hide_from_clients": ["threshold"],
            "separate_maps": False,
            "max_rows": CIRCUIT_MAX_ROWS,
        },
        "public": {},
    }
    bounds = dict.fromkeys(["readings", "threshold"], fc.Bounds(0, 2**BITS - 1))
    readings, seconds = readings_of(clients, rows), []
    with fc.local_context(fc.fhe_pipeline(fc.Encryption(bounds=bounds, **options[way]))):
        for _ in range(2 if way == "circuit" else 1 + NEXT_CALLS):
            with measured() as usage:
                count = count_over(list(readings), THRESHOLD)
            check(count, readings)
            seconds.append(usage.cpu_seconds)
    return {"first": seconds[0], "again": statistics.median(seconds[1:])}


def run_concrete(clients: int) -> dict[str, float]:
    readings = readings_of(clients, 0)
    with tempfile.TemporaryDirectory() as scratch:  # Concrete leaves its compiled code behind.
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.peers.concrete_threshold"],
            input=json.dumps({"bits": BITS, "readings": readings.tolist(), "threshold": THRESHOLD}),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            cwd=ROOT,
            # As in fedcomp's worker, so that neither side is charged for idle threads.
            env={"OMP_WAIT_POLICY": "passive", **os.environ, "TMPDIR": scratch},
        )
    found = json.loads(done.stdout)
    check(found["count"], readings)
    return found


def timed(way: str, clients: int, rows: int) -> dict[str, float]:
    return in_new_process("benchmarks.hidden_threshold", "--one", way, clients, rows)


def row(work: str, beside: str, ours: dict[str, float], theirs: dict[str, float]) -> str:
    cells = [work, beside]
    for call in ("first", "again"):
        ratio = theirs[call] / ours[call]
        words = f"{ratio:,.0f} times less" if ratio > 2 else f"{1 / ratio:.1f} times as much"
        cells += [f"{ours[call]:.3g} ({theirs[call]:,.4g})", words]
    return f"| {' | '.join(cells)} |"


def table(clients: int, circuit_rows: int) -> Iterator[str]:
    yield "| Work | Beside | First call, CPU s (theirs) | Ratio | Next call, CPU s | Ratio |"
    yield "| --- " * 6 + "|"
    ours, theirs = timed("hidden", clients, 0), run_concrete(clients)
    yield row(f"{clients:,} clients", "Concrete used directly", ours, theirs)

    # A circuit does the same work for each row.
    part, beside = timed("circuit", SITES, circuit_rows), "fedcomp's circuit"
    whole = part["again"] * SITE_ROWS / circuit_rows
    theirs = {"first": part["first"] - part["again"] + whole, "again": whole}
    beside += f", scaled up from {SITES * circuit_rows:,} rows"
    yield row(
        f"{SITES} sites of {SITE_ROWS:,} rows", beside, timed("hidden", SITES, SITE_ROWS), theirs
    )

    ours, theirs = (timed(way, SITES, -(-(10**6) // SITES)) for way in ("hidden", "public"))
    yield row(f"{SITES} sites, a million rows", "a public threshold", ours, theirs)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--circuit-rows", type=int, default=160, help="for each site")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        way, clients, rows = options.one
        print(json.dumps(run_fedcomp(way, int(clients), int(rows))))
    else:
        lines = table(options.clients, options.circuit_rows)
        report(lines, "hidden_threshold", write=options.write)


if __name__ == "__main__":
    main()
