"""What privacy noise adds to a round of training, for ResNet-18's weights over four sites.

    python -m benchmarks.noisy_round [--write]

The aim is that a round with noise takes at most three times the CPU of one without.
"""

from __future__ import annotations

import json

import numpy as np

import fedcomp as fc
from benchmarks.measure import in_new_process, measured
from benchmarks.pages import command_line, markdown, report
from benchmarks.resnet_round import SITES, resnet18, train

ROUNDS, AIM = 4, 3
SETTINGS = [("bfv", 1), ("masks", 1), ("masks", 3)]


def untimed_train(weights, site):
    return train(weights, site)[:2]


def least_cpu(sums: str, keyholders: int, noise_by: str) -> float:
    weights = {name: array for name, array in resnet18().items() if ".bn." not in name}
    privacy = None
    if noise_by != "nobody":
        privacy = fc.learning.DifferentialPrivacy(1.0, 1.0, noise_by=noise_by)
    process = fc.learning.federated_averaging(
        untimed_train, weights, privacy=privacy, data_type=np.int64
    )
    state, seconds = process.initialize(), []
    with fc.local_context(fc.fhe_pipeline(fc.Encryption(sums=sums)), keyholders=keyholders):
        for _ in range(ROUNDS):
            with measured() as usage:
                state, _ = process.next(state, list(range(len(SITES))))
            seconds.append(usage.cpu_seconds)
    return min(seconds)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", nargs=3, metavar=("SUMS", "KEYHOLDERS", "NOISE_BY"))
    options = parser.parse_args()
    if options.only:
        sums, keyholders, noise_by = options.only
        print(json.dumps({"cpu": least_cpu(sums, int(keyholders), noise_by)}))
        return
    table = [("Sums", "Key holders", "No noise, s", "From the server, s", "From key holders, s")]
    worst = 0.0
    for sums, keyholders in SETTINGS:
        plain, *noisy = (
            in_new_process("benchmarks.noisy_round", "--only", sums, keyholders, noise_by)["cpu"]
            for noise_by in ("nobody", "server", "keyholders")
        )
        cells = [f"{cpu:.2f} ({cpu / plain:.1f} times)" for cpu in noisy]
        table.append((sums, str(keyholders), f"{plain:.2f}", *cells))
        worst = max(worst, max(noisy) / plain)
    missed = ["", f"The aim of at most {AIM} times is missed."] if worst > AIM else []
    report([*markdown(table), *missed], "noisy_round", write=options.write)


if __name__ == "__main__":
    main()
