"""The CPU time to compile a struct of many tensors. Run `python -m benchmarks.many_tensors`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import ROOT, in_new_process
from benchmarks.pages import command_line, report

_WORK = {"sum": "Bounded sum", "mean": "Weighted mean", "map": "Sum after a map of each tensor"}


def _seconds(checkout: Path, work: str, tensors: int) -> float:
    # With -P, the working folder does not come before PYTHONPATH.
    environment = {"PYTHONPATH": f"{checkout}:{ROOT / 'benchmarks' / 'cases'}"}
    launcher = (sys.executable, "-P")
    result = in_new_process("compiling", work, tensors, launcher=launcher, environment=environment)
    return float(result["cpu"])


def table(tensors: int, beside: Path | None) -> Iterator[str]:
    yield "| Work | Tensors | CPU, s |" + (f" CPU of `{beside.name}`, s |" if beside else "")
    yield "| --- " * (4 if beside else 3) + "|"
    for work, title in _WORK.items():
        checkouts = [ROOT, beside.resolve()] if beside else [ROOT]
        cells = [f"{_seconds(checkout, work, tensors):.1f}" for checkout in checkouts]
        yield f"| {title} | {tensors:,} | {' | '.join(cells)} |"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--tensors", type=int, default=10_000)
    parser.add_argument("--beside", type=Path, help="another checkout of fedcomp to measure")
    options = parser.parse_args()
    lines = table(options.tensors, options.beside)
    report(lines, "many_tensors", write=options.write)


if __name__ == "__main__":
    main()
