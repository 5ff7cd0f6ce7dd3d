"""`fedcomp report RESULTS --out DIR [--schema STUDY]`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import fedcomp as fc
from fedcomp.analytics import Result
from fedcomp.analytics.engine.publishing import STUDY
from fedcomp.analytics.study.file import load_study_file
from fedcomp.core.formatting import printable
from fedcomp.tables.schema import read_document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", help="a run's results.json, or its folder")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for the report, tables and figures"
    )
    parser.add_argument(
        "--schema", metavar="STUDY", help="a study file with new titles, labels or formatting"
    )


def run(arguments: argparse.Namespace) -> None:
    study = read_document(arguments.schema)[0]
    header = load_study_file({"study": study.get("study", {})}).header
    result = Result.load(arguments.results, header.methods if header else ())
    if result["analysis"] != STUDY:
        raise fc.InvalidValueError(
            f"{arguments.results} holds one command's result. `report` takes those of `run`."
        )
    if arguments.schema:
        result = result.relabelled(study)
    names = ", ".join(path.name for path in result.save(arguments.out))
    for text in result["warnings"]:
        print(f"fedcomp: warning: {printable(text)}", file=sys.stderr)
    print(printable(f"Written in {arguments.out}: {names}"), file=sys.stderr)
