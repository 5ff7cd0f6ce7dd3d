"""Counts under each scheme, beside another checkout of fedcomp and beside bare library calls.

Run `python -m benchmarks.counts --beside FOLDER`, where the folder has the other checkout.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import ROOT, in_new_process, medians
from benchmarks.pages import command_line, report

CASES = (
    (10_000, 1, "masks"),
    (2_000, 1, "bfv"),
    (8, 1_000_000, "bfv"),
    (100_000, 1, "clear"),
    (20, 4_000_000, "clear"),
)


def _seconds(checkout: Path, *case: object) -> float:
    path = {"PYTHONPATH": os.pathsep.join(map(str, [checkout, ROOT / "benchmarks" / "cases"]))}
    return in_new_process("one_call", *case, launcher=[sys.executable, "-P"], environment=path)[
        "cpu"
    ]


def table(other: Path, repeats: int) -> Iterator[str]:
    yield "| `sums` | Clients | Values | CPU, s | The other's | Ours ÷ the other's | Bare calls |"
    yield "| --- " * 7 + "|"
    for clients, size, sums in CASES:
        turns = []
        for _ in range(repeats):
            sides = {"ours": ROOT, "other": other}
            turns.append({name: _seconds(at, clients, size, sums) for name, at in sides.items()})
            if sums == "masks":
                floor = in_new_process("benchmarks.cases.masked_floor", clients, size, 1)
                turns[-1]["floor"] = floor["cpu"]
        ours, theirs, *floors = medians(turns).values()
        yield (
            f"| {sums} | {clients:,} | {size:,} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} "
            f"| {''.join(f'{each:.2f}' for each in floors)} |"
        )


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--beside", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    lines = table(options.beside.resolve(), options.repeats)
    report(lines, "counts", write=options.write)
