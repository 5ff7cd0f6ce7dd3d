"""`fedcomp check FILE...`."""

from __future__ import annotations

import argparse
from pathlib import Path

import attrs

import fedcomp as fc
from fedcomp.analytics.study.file import load_study_file
from fedcomp.cli.analysis import add_data_arguments, carry_out, show, site_files, write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--write-schema", type=Path, metavar="FILE", help="also draft a schema, in a new file"
    )
    add_data_arguments(parser)
    parser.add_argument("--schema", metavar="FILE", help="read the tables as this schema says")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> None:
    sites, target = site_files(arguments), arguments.write_schema
    if target and (target.exists() or not target.parent.is_dir()):
        raise fc.InvalidValueError(
            f"Cannot write {target}: name a new file in a folder that exists."
        )
    if sites and arguments.schema:
        # A site's operator has the study file, and only their own tables.
        file = load_study_file(arguments.schema)
        if file.header and len(sites) < len(file.header.sites or ()):
            header = attrs.evolve(file.header, sites=None, min_clients=None)
            arguments.schema = attrs.evolve(file, header=header)
    if sites and arguments.min_clients is None and len(sites) < 3:
        arguments.min_clients = len(sites)  # Whoever has the files may look at one or two.
    result = carry_out(arguments, sites, lambda study: study.check())
    show(arguments, result)
    if not result["readable"]:
        raise fc.FormatError("A table cannot be read, so the sites were not compared.")
    if target:
        write_whole(target, result["schema"])
