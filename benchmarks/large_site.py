"""Times `stats`, `regress` and `count` with one site of up to a million rows and 50 columns.

    python -m benchmarks.large_site [--rows 250000 500000 1000000]

Each command runs in a process of its own, from CSV text to result. Two small sites make up the
cohort. The run fails if an answer is wrong, or if cost per row grows by half.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT
from benchmarks.pages import command_line, markdown, report

COLUMNS = [f"x{index}" for index in range(49)]
SMALL_ROWS, CHUNK_ROWS = 100, 10_000
COMMANDS = {
    "stats": ["stats"],
    "regress": ["regress", "--label", "y", "--features", ",".join(COLUMNS)],
    "count": ["count", "--where", "x0>110", "--hide-threshold"],
}


def write_site(path: Path, rows: int, seed: int) -> np.ndarray:
    """Returns the first column. In chunks, since a child's peak memory starts at its parent's."""
    rng, first = np.random.default_rng(seed), []
    with path.open("w") as file:
        file.write(",".join([*COLUMNS, "y"]) + "\n")
        for start in range(0, rows, CHUNK_ROWS):
            x = np.round(rng.normal(100, 15, (min(CHUNK_ROWS, rows - start), len(COLUMNS))), 3)
            y = rng.logistic(size=len(x)) < (x[:, 0] - 100) / 20
            np.savetxt(file, np.column_stack([x, y]), "%.7g", ",")
            first.append(x[:, 0].copy())
    return np.concatenate(first)


def run(arguments: list[str]) -> tuple[dict, float, float]:
    """Returns the result, CPU seconds and peak gigabytes."""
    output, seconds, peak = run_python(["-m", "fedcomp", *arguments, "--json"])
    return json.loads(output), seconds, peak


def run_python(arguments: list[str], checkout: Path = ROOT) -> tuple[bytes, float, float]:
    command = [sys.executable, *arguments]
    # Idle BLAS threads spin, which would count as work.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=checkout, env=environment
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments[:3])} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, usage.ru_utime + usage.ru_stime, peak / 1e9


def is_right(name: str, result: dict, x0: np.ndarray) -> bool:
    if name == "count":
        return result["count"] == np.sum(x0 > 110)
    if name == "regress":
        return abs(result["terms"]["x0"]["coef"] - 1 / 20) < 5 * result["terms"]["x0"]["se"]
    found = [result["columns"]["x0"][key] for key in ("count", "mean", "std", "median")]
    return np.allclose(found, [len(x0), x0.mean(), x0.std(ddof=1), np.median(x0)], 1e-10, 0)


def table(sizes: list[int]) -> Iterator[str]:
    yield from markdown([["Rows", *(f"`{name}`" for name in COMMANDS)]])
    first: dict[str, np.ndarray] = {}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in ("large", "b", "c")]
        for rows in sizes:
            counts = zip(files, (rows, SMALL_ROWS, SMALL_ROWS), strict=True)
            x0 = np.concatenate([write_site(f, n, seed) for seed, (f, n) in enumerate(counts)])
            cells, faults = [], []
            for name, arguments in COMMANDS.items():
                result, seconds, peak = run([*arguments, *map(str, files)])
                cells.append(f"{seconds:.0f} s, {peak:.2f} GB")
                if not is_right(name, result, x0):
                    faults.append(f"The answer of {name} is wrong.")
                per_row = np.array([seconds, peak]) / rows
                if np.any(per_row > 1.5 * first.setdefault(name, per_row)):
                    faults.append(f"The cost of {name} grows faster than the rows.")
            yield f"| {rows:,} | {' | '.join(cells)} |"
            if faults:
                sys.exit("\n".join(faults))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 500_000, 1_000_000])
    options = parser.parse_args()
    report(table(sorted(options.rows)), "large_site", write=options.write)


if __name__ == "__main__":
    main()
