"""Runs every benchmark in turn, or those named, and renews docs/performance.md."""

from __future__ import annotations

import argparse
import compileall
import subprocess
import sys
import tempfile
import time

from benchmarks.measure import ROOT

RELEASE = "8af5bb8"
NAMES = (
    *("headline", "features", "reading", "counts", "round_trips", "approval", "transport"),
    *("large_site", "long_tables", "cox", "mixed", "imputation", "penalised", "boosting"),
    *("shared_model", "dask_cluster", "many_tensors", "resnet_round", "approved_job"),
    *("noisy_round", "fashion_mnist", "example_privacy", "hidden_threshold", "hidden_model"),
)
_BESIDE_THE_RELEASE = ("reading", "counts")


def _succeeds(name: str) -> bool:
    python = ROOT / ".venv-torch/bin/python" if name == "example_privacy" else sys.executable
    command = [python, "-m", f"benchmarks.{name}", "--write"]
    with tempfile.TemporaryDirectory() as release:
        if name in _BESIDE_THE_RELEASE:
            source = subprocess.check_output(["git", "archive", RELEASE, "fedcomp"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", release], input=source, check=True)
            compileall.compile_dir(release, quiet=1)
            command += ["--beside", release]
        return subprocess.run(command, cwd=ROOT).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := {*names} - {*NAMES}:
        parser.error(f"there is no benchmark named {min(unknown)}")
    compileall.compile_dir(ROOT / "fedcomp", quiet=1)  # As an installed package is.
    failed = []
    for name in names:
        print(f"\n== {name}, at {time.strftime('%H:%M:%S')}", flush=True)
        if not _succeeds(name):
            failed.append(name)
    if failed:
        sys.exit(f"These failed, or missed an aim: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
