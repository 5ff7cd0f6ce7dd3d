"""`fedcomp run STUDY FILE... --out DIR`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import fedcomp as fc
from fedcomp.analytics.report.folder import OUTPUT_NAME, check_folder
from fedcomp.cli import jobs
from fedcomp.cli.analysis import add_data_arguments, carry_out, names, show, site_files
from fedcomp.core.formatting import printable
from fedcomp.jobs.file import read_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schema", metavar="STUDY", help="the study file, or a job's")
    add_data_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for the report, tables and figures"
    )
    parser.add_argument(
        "--only", type=names, action="extend", metavar="A,B", help="give only these analyses"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _refuse_to_replace(inputs: list[str], folder: Path) -> None:
    # A workbook may be given with its sheet, as FILE#SHEET.
    for path in [Path(name) for given in inputs for name in (given, given.rpartition("#")[0])]:
        for form in (path.parent.resolve() / path.name, path.resolve()):
            if form.parent == folder.resolve() and OUTPUT_NAME.fullmatch(form.name.lower()):
                raise fc.InvalidValueError(
                    f"{path} is an input of this command. Name another --out."
                )


def run(arguments: argparse.Namespace) -> int:
    sites = site_files(arguments)
    if jobs.is_job_file(path := Path(arguments.schema)):
        return jobs.run(read_job(path), sites, arguments)
    _refuse_to_replace([arguments.schema, *sites.values()], arguments.out)
    check_folder(arguments.out)
    result = carry_out(arguments, sites, lambda study: study.run(arguments.only))
    try:
        written = result.save(arguments.out)
    finally:
        # The work is not lost if the disk is full.
        show(arguments, result)
    listed = ", ".join(path.name for path in written)
    print(printable(f"Written in {arguments.out}: {listed}"), file=sys.stderr)
    return int(any("withheld" in each for each in result["analyses"].values()))
