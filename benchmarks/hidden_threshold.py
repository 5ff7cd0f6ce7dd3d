"""The count of readings over a hidden threshold, through the public API and directly in Concrete.

Run `python -m benchmarks.hidden_threshold`. CPU is that of all parties and their processes. The
first call includes starting Concrete, compiling and making keys; the second reuses them.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import fedcomp as fc
from benchmarks.measure import ROOT, measured
from benchmarks.pages import report


@fc.numpy_computation
def exceeds(reading, limit):
    return (reading > limit).astype(np.int32)


@fc.federated_computation(
    fc.FederatedType(np.int32, fc.CLIENTS), fc.FederatedType(np.int32, fc.SERVER)
)
def count_over(readings, threshold):
    limit = fc.federated_broadcast(threshold)
    return fc.federated_sum(fc.federated_map(exceeds, (readings, limit)))


def run_fedcomp(bits: int, readings: list[int], threshold: int) -> dict[str, float]:
    bounds = fc.Bounds(0, 2**bits - 1)
    policy = fc.Encryption(
        hide_from_clients=["threshold"], bounds={"readings": bounds, "threshold": bounds}
    )
    with fc.local_context(fc.fhe_pipeline(policy)):
        with measured() as first, fc.record() as transcript:
            count_over(readings, threshold)
        with measured() as again:
            count = count_over(readings, threshold)
    sent: dict[str, list[int]] = {}
    for message in transcript:
        if message.receiver == "server":
            sent.setdefault(message.sender, []).append(message.nbytes)
    # The key holder's largest message also holds the sealed seeds, so this errs on the high side.
    key_bytes = max(sent.pop("keyholder"))
    return {
        "count": int(count),
        "first": first.cpu_seconds,
        "again": again.cpu_seconds,
        "key_bytes": key_bytes,
        "upload_bytes": max(map(sum, sent.values())),
    }


def run_concrete(bits: int, readings: list[int], threshold: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:  # Concrete leaves its compiled code behind.
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.peers.concrete_threshold"],
            input=json.dumps({"bits": bits, "readings": readings, "threshold": threshold}),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            cwd=ROOT,
            # As in fedcomp's worker, so that neither side is charged for idle threads.
            env={"OMP_WAIT_POLICY": "passive", **os.environ, "TMPDIR": scratch},
        )
    return json.loads(done.stdout)


def table(widths: list[int], cohorts: list[int]) -> Iterator[str]:
    yield (
        "| Bits | Clients | Keys, MB (Concrete) | Upload, bytes "
        "| First call, CPU s (Concrete) | Ratio | Next call, CPU s (Concrete) | Ratio |"
    )
    yield "| --- " * 8 + "|"
    for bits in widths:
        for clients in cohorts:
            threshold = 2**bits // 3
            readings = np.random.default_rng(0).integers(0, 2**bits, clients).tolist()
            readings[:2] = threshold, threshold + 1
            ours, theirs = (run(bits, readings, threshold) for run in (run_fedcomp, run_concrete))
            if not ours["count"] == theirs["count"] == sum(x > threshold for x in readings):
                sys.exit(f"A count is wrong at {bits} bits and {clients} clients.")
            cells = [
                *(str(bits), f"{clients:,}"),
                f"{ours['key_bytes'] / 1e6:.0f} ({theirs['key_bytes'] / 1e6:.0f})",
                f"{ours['upload_bytes']:,}",
            ]
            for call in ("first", "again"):
                cells += [
                    f"{ours[call]:.1f} ({theirs[call]:.1f})",
                    f"{ours[call] / theirs[call]:.2f}",
                ]
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--write", action="store_true", help="renew docs/performance.md")
    options = parser.parse_args()
    lines = table(options.bits, options.clients)
    report(lines, "performance.md", "hidden_threshold", write=options.write)


if __name__ == "__main__":
    main()
