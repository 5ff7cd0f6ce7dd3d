"""`fedcomp verify RESULTS --roster FILE`."""

from __future__ import annotations

import argparse
from pathlib import Path

from fedcomp.analytics import Result
from fedcomp.approval.verifying import verify_job, verify_results
from fedcomp.core.formatting import printable
from fedcomp.deployment.trust.roster import Roster, show_fingerprint
from fedcomp.jobs.results import read_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", help="a run's results.json or its folder, or a command's JSON"
    )
    parser.add_argument(
        "--roster",
        type=Path,
        required=True,
        metavar="FILE",
        help="the roster that the sites had installed, from someone other than the analyst",
    )
    parser.add_argument(
        "--method",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="import this method from outside fedcomp, which the study uses",
    )


def run(arguments: argparse.Namespace) -> None:
    roster = Roster.load(arguments.roster)
    if found := read_results(path := Path(arguments.results)):
        kind, signed = "job", verify_job(found, path if path.is_dir() else path.parent, roster)
        covered = "That covers the job with its code, its metrics, and the weights of its models."
    else:
        content = Result.load(arguments.results, arguments.method).content
        kind, signed = "study", verify_results(content, roster, arguments.method)
        covered = (
            "That covers the study and its figures. It does not cover the date, the analyst's own "
            "notes and warnings, or the other files, which `fedcomp report` writes again."
        )
    print(printable(f"Verified. Every site of the {kind} signed: {', '.join(signed.sites)}."))
    print(f"{kind.capitalize()}: {signed.study}\nRun: {signed.run}")
    print(f"Roster: {show_fingerprint(signed.roster)}\n{covered}")
