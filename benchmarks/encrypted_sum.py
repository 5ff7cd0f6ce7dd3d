"""An encrypted sum of float32 through fedcomp's public API, beside TenSEAL.

Run `python -m benchmarks.encrypted_sum`. Each side is timed from arrays to their sum, with key
generation and serialising, and fedcomp with compiling. Errors are measured against the float64
sum of the inputs before any rounding.
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedcomp as fc
from benchmarks.measure import ROOT, Usage, describe_machine, measured, peer_python

PEER = "TenSEAL, CKKS"
PEER_TOLERANCE = 1e-6
BITS = (22, 16)


@dataclasses.dataclass(frozen=True)
class Run:
    usage: Usage
    bytes_a_value: float
    largest_error: float


def run_fedcomp(inputs: np.ndarray, bits: int) -> Run:
    step = 2.0 ** (1 - bits)
    policy = fc.Encryption(bounds={"values": fc.Bounds(-1, 1, step=step)})

    @fc.federated_computation(
        fc.FederatedType(fc.TensorType(np.float32, inputs.shape[1:]), fc.CLIENTS)
    )
    def total(values):
        return fc.federated_sum(values)

    with (
        measured() as usage,
        fc.local_context(fc.fhe_pipeline(policy)),
        fc.record() as transcript,
    ):
        result = total(list(inputs))

    rounded = np.rint(inputs.astype(np.float64) / step) * step
    if not np.array_equal(result, rounded.sum(axis=0).astype(np.float32)):
        sys.exit(f"fedcomp's sum at {bits} bits is not the exact sum of the rounded inputs.")
    uploads = [m for m in transcript if m.receiver == "server" and m.sender != "keyholder"]
    if len({m.sender for m in uploads}) != len(inputs) or not all(m.encrypted for m in uploads):
        sys.exit("The transcript does not show an encrypted upload from each client.")
    return Run(usage, sum(m.nbytes for m in uploads) / inputs.size, largest_error(result, inputs))


def run_tenseal(inputs: np.ndarray) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "inputs.npy"), Path(folder, "outcome.npz")
        np.save(source, inputs)
        command = [peer_python("tenseal"), "-m", "benchmarks.peers.tenseal_sum", source, target]
        # TenSEAL prints a warning for each vector that takes more than one ciphertext.
        subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
        with np.load(target) as outcome:
            usage = Usage(float(outcome["cpu"]), float(outcome["wall"]))
            error = largest_error(outcome["result"], inputs)
            uploaded = int(outcome["uploaded"])
    if not error < PEER_TOLERANCE:
        sys.exit(f"TenSEAL's sum is off by {error:.1e}.")
    return Run(usage, uploaded / inputs.size, error)


def largest_error(result: np.ndarray, inputs: np.ndarray) -> float:
    return float(np.abs(result - inputs.sum(axis=0, dtype=np.float64)).max())


def print_table(runs: dict[str, list[Run]]) -> None:
    def medians(name: str) -> list[float]:
        rows = [(r.usage.cpu_seconds, r.usage.wall_seconds, r.bytes_a_value) for r in runs[name]]
        return [statistics.median(column) for column in zip(*rows, strict=True)]

    print(f"{'':18}  CPU s  Wall s  Bytes a value  Largest error  Times less CPU, wall, bytes")
    for name in runs:
        cpu, wall, size = ours = medians(name)
        error = max(run.largest_error for run in runs[name])
        ratios = ", ".join(f"{a / b:.1f}" for a, b in zip(medians(PEER), ours, strict=True))
        row = f"{name:18} {cpu:6.2f} {wall:7.2f} {size:14.2f} {error:14.1e}"
        print(row if name == PEER else f"{row}  {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--values", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.clients < 3 or options.values < 1 or options.repeats < 1:
        parser.error("it takes at least 3 clients, 1 value and 1 repeat")
    shape = (options.clients, options.values)
    inputs = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    print(f"{shape[0]:,} clients x {shape[1]:,} float32 in [-1, 1], median of {options.repeats}")
    print(describe_machine(), flush=True)
    runs: dict[str, list[Run]] = {}
    # In turns, so that a change in the machine's load falls on every side.
    for _ in range(options.repeats):
        runs.setdefault(PEER, []).append(run_tenseal(inputs))
        for bits in BITS:
            runs.setdefault(f"fedcomp, {bits} bits", []).append(run_fedcomp(inputs, bits))
    print_table(runs)


if __name__ == "__main__":
    main()
