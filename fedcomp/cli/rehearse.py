"""`fedcomp rehearse STUDY --out DIR`."""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path

import fedcomp as fc
from fedcomp.analytics.rehearsal.running import DATA, rehearse
from fedcomp.cli import jobs
from fedcomp.cli.analysis import positive, progress_bar, show
from fedcomp.core.formatting import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help="the study file, or a job's")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for the made-up files, their report, and the data dictionary",
    )
    parser.add_argument(
        "--rows", type=positive, metavar="N", help="about how many patients each site includes"
    )
    parser.add_argument(
        "--seed", type=positive, default=0, metavar="N", help="make up other patients"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> None:
    if jobs.is_job_file(Path(arguments.study)):
        return jobs.rehearse(arguments)
    out = arguments.out
    with progress_bar() as progress:
        done = rehearse(
            arguments.study, out, seed=arguments.seed, rows=arguments.rows, progress=progress
        )
    show(arguments, done.result)
    for text in done.slips:
        warnings.warn(text, stacklevel=1)
    names = ", ".join(path.name for path in done.written if path.parent == out)
    print(printable(f"Written in {out}: {DATA}/, {names}"), file=sys.stderr)
    if done.mistakes:
        listed = "".join(f"\n- {text}" for text in done.mistakes)
        raise fc.InvalidValueError(
            f"The rehearsal found {counted(len(done.mistakes), 'problem')}.{listed}"
        )
