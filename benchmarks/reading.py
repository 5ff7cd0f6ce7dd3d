"""Compares `stats` and `regress` with pandas and statsmodels on the pooled files.

    python -m benchmarks.reading [--rows 250000] [--runs 3] [--write]

Each figure is the least CPU time of whole processes, from CSV text to result. The targets are
at most twice pandas' time, 1.2 times statsmodels', and ten times the cost for ten times the rows.
A missed target is printed under the table. It fails nothing, since timings vary with the load.
"""

from __future__ import annotations

import compileall
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.large_site import COMMANDS, SMALL_ROWS, run_python, write_site
from benchmarks.measure import ROOT
from benchmarks.pages import command_line, markdown, report

_POOL = "import sys, pandas as pd; rows = pd.concat(map(pd.read_csv, sys.argv[1:])); "
_LOGIT = "import statsmodels.api as sm; sm.Logit(rows.pop('y'), sm.add_constant(rows)).fit().bse"
PEERS = {
    "stats": ("pandas' `describe`", _POOL + "rows.describe()", 2.0),
    "regress": ("statsmodels' `Logit`", _POOL + _LOGIT, 1.2),
}


def least_seconds(arguments: list[str], files: list[Path], runs: int) -> float:
    return min(run_python([*arguments, *map(str, files)])[1] for _ in range(runs))


def table(rows: int, runs: int) -> Iterator[str]:
    header = ["Command", f"{rows // 10:,} rows", f"{rows:,} rows", "Without fedcomp", "Ratio"]
    yield from markdown([header])
    missed = []
    compileall.compile_dir(ROOT / "fedcomp", quiet=1)  # As an installed package is, and pandas.
    with tempfile.TemporaryDirectory() as folder:
        tenth, large, *small = (Path(folder, f"{name}.csv") for name in ("tenth", "a", "b", "c"))
        sizes = zip((tenth, large, *small), (rows // 10, rows, SMALL_ROWS, SMALL_ROWS), strict=True)
        for seed, (path, count) in enumerate(sizes):
            write_site(path, count, seed)
        for name, (peer, program, most) in PEERS.items():
            command = ["-m", "fedcomp", *COMMANDS[name]]
            few, many = (least_seconds(command, [path, *small], runs) for path in (tenth, large))
            plain = least_seconds(["-c", program], [large, *small], runs)
            times = f"{few:.1f} s | {many:.1f} s | {peer}: {plain:.1f} s"
            yield f"| `{name}` | {times} | {many / plain:.2f} |"
            if many > most * plain:
                missed.append(f"`{name}` misses its target, a ratio of {most:g}.")
            if many > 10 * few:
                missed.append(f"`{name}` misses its target, a cost that grows no faster than rows.")
    if missed:
        yield "\n" + " ".join(missed)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    report(table(options.rows, options.runs), "reading", write=options.write)


if __name__ == "__main__":
    main()
