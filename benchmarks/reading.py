"""Compares `stats` and `regress` with pandas, Polars and statsmodels on the pooled files.

    python -m benchmarks.reading [--rows 250000] [--runs 3] [--beside CHECKOUT] [--write]

Each figure is the least CPU time of whole processes, from CSV text to result. `--beside` adds
another checkout of fedcomp on 300 rows, where start-up is most of the work. A missed aim is
printed under the table. It fails nothing, since timings vary with the load.
"""

from __future__ import annotations

import compileall
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.large_site import COMMANDS, SMALL_ROWS, run_python, write_site
from benchmarks.measure import ROOT
from benchmarks.pages import command_line, markdown, report

_POOL = "import sys, {0}; rows = {0}.concat(map({0}.read_csv, sys.argv[1:])); "
PANDAS = _POOL.format("pandas") + "rows.describe()"
POLARS = _POOL.format("polars") + "rows.describe()"
LOGIT = _POOL.format("pandas") + (
    "import statsmodels.api as sm; sm.Logit(rows.pop('y'), sm.add_constant(rows)).fit().bse"
)
# What sites that keep their rows must load and work out, with nothing checked or encrypted.
BARE_CALLS = """
import asyncio, sys, numpy as np, polars, seal, cryptography.hazmat.primitives.ciphers.aead
for path in sys.argv[1:]:
    for column in polars.read_csv(path):
        values = column.cast(float).sort().to_numpy()
        values.mean(), values.std(), values.searchsorted(np.linspace(0, 200, 1000))
"""


class Process(NamedTuple):
    arguments: tuple[str, ...]
    checkout: Path = ROOT


class Comparison(NamedTuple):
    work: str
    ours: Process
    peer: str
    theirs: Process
    aim: float | None = None


def comparisons(folder: Path, rows: int, beside: Path | None) -> Iterator[Comparison]:
    paths = [str(folder / f"{name}.csv") for name in "abcd"]
    for seed, path in enumerate(paths):
        write_site(Path(path), SMALL_ROWS if seed else rows, seed)
    large, small = paths[:3], paths[1:]

    def command(name: str, files: list[str], checkout: Path = ROOT) -> Process:
        return Process(("-m", "fedcomp", *COMMANDS[name], *files), checkout)

    def program(text: str, files: list[str]) -> Process:
        return Process(("-c", text, *files))

    stats = f"`stats`, {rows:,} rows", command("stats", large)
    yield Comparison(*stats, "pandas' `describe`", program(PANDAS, large), 1)
    yield Comparison(*stats, "Polars' `describe`", program(POLARS, large), 1.5)
    yield Comparison(*stats, "bare calls", program(BARE_CALLS, large))
    regress = f"`regress`, {rows:,} rows", command("regress", large)
    yield Comparison(*regress, "statsmodels' `Logit`", program(LOGIT, large), 0.7)
    stats = f"`stats`, {len(small) * SMALL_ROWS} rows", command("stats", small)
    if beside:
        yield Comparison(*stats, "the other checkout", command("stats", small, beside), 0.5)
    yield Comparison(*stats, "pandas' `describe`", program(PANDAS, small))
    yield Comparison(*stats, "bare calls", program(BARE_CALLS, small))


def table(rows: int, runs: int, beside: Path | None) -> Iterator[str]:
    for checkout in filter(None, [ROOT, beside]):  # As an installed package is, and pandas.
        compileall.compile_dir(checkout / "fedcomp", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        compared = list(comparisons(Path(folder), rows, beside))
        times = {process: [] for each in compared for process in (each.ours, each.theirs)}
        for _ in range(runs):  # In turns, so that a change in the load falls on all alike.
            for process, seconds in times.items():
                seconds.append(run_python([*process.arguments], process.checkout)[1])
    lines, missed = [["Work", "fedcomp", "Beside", "Its time", "Ratio", "Aim"]], []
    for each in compared:
        ours, theirs = min(times[each.ours]), min(times[each.theirs])
        figures = f"{theirs:.2f} s", f"{ours / theirs:.2f}", f"{each.aim:g}" if each.aim else ""
        lines.append([each.work, f"{ours:.2f} s", each.peer, *figures])
        if each.aim and ours > each.aim * theirs:
            missed.append(f"{each.work}, beside {each.peer}")
    yield from markdown(lines)
    if missed:
        yield f"\nShort of the aim: {'; '.join(missed)}."


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="such as the last release")
    options = parser.parse_args()
    beside = options.beside and options.beside.resolve()
    report(table(options.rows, options.runs, beside), "reading", write=options.write)


if __name__ == "__main__":
    main()
