"""Runs the comparisons of docs/performance.md, and renews its tables, its plot and their JSON."""

from __future__ import annotations

import argparse
import json

from benchmarks import clear, encrypted_sum, plot, scaling
from benchmarks.measure import ROOT, describe_machine
from benchmarks.pages import renew

_PARTS = {"encrypted_sum": encrypted_sum, "clear": clear, "scaling": scaling}


def _other_benchmarks() -> list[str]:
    names = {path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py")}
    runnable = (n for n in names if "__main__" in (ROOT / "benchmarks" / f"{n}.py").read_text())
    return sorted({*runnable} - {*_PARTS, "plot"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("it takes at least 1 repeat")
    results = {"machine": describe_machine(), "repeats": repeats}
    texts = {"machine": f"{results['machine']}. Each figure is the median of {repeats}."}
    print(texts["machine"], flush=True)
    for name, part in _PARTS.items():
        results[name] = part.run(repeats)
        texts[name] = part.table(results[name])
        print(f"\n{texts[name]}", flush=True)
    plot.RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    plot.draw(results, plot.PICTURE)
    for name, text in texts.items():
        renew(name, text)
    print("\nRenewed docs/performance.md, .json and .png. These take longer, and run on their own:")
    for name in _other_benchmarks():
        print(f"  .venv/bin/python -m benchmarks.{name} --write")


if __name__ == "__main__":
    main()
