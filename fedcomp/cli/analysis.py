"""What the commands that analyse share: where the data is, and where the result goes."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import fedcomp as fc
from fedcomp.analytics import Result, Study
from fedcomp.analytics.engine.local import name_sites
from fedcomp.analytics.paper.provenance import is_earlier_csv
from fedcomp.analytics.rules.limits import MIN_CELL, MIN_CLIENTS
from fedcomp.core.files import replacing
from fedcomp.tables.database import is_url


def names(text: str) -> list[str]:
    listed = [name.strip() for name in text.split(",")]
    if not all(listed):
        raise argparse.ArgumentTypeError(f"expected names with commas between, not {text!r}")
    return listed


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, at least 1, not {text!r}")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser, trains: bool = False) -> None:
    add_data_arguments(parser)
    parser.add_argument("--schema", metavar="FILE", help="a schema or study file, in TOML or JSON")
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON instead of tables")
    output.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page")
    output.add_argument("--csv", type=Path, metavar="FILE.csv", help="also write the tables")
    parser.set_defaults(save_model=None)
    if trains:
        text = "write the model, in XGBoost's format"
        output.add_argument("--save-model", type=Path, metavar="FILE.json", help=text)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    data = parser.add_argument_group("data")
    data.add_argument("files", nargs="*", metavar="FILE", help="one table a site, or SITE=FILE")
    data.add_argument("--kit", help="the server's kit, to run on a deployment instead of files")
    data.add_argument("--data", metavar="NAME", help="with --kit, the sites' name for their table")
    text = "how sums are protected: bfv or masks (default: bfv, and masks for a job)"
    data.add_argument("--sums", metavar="SCHEME", help=text)
    limits = parser.add_argument_group("disclosure control")
    for flag, text in (
        ("clients", f"sites that a result must rest on (default: {MIN_CLIENTS})"),
        ("rows", "usable rows that a file needs to take part (default: 1)"),
        ("cell", f"the smallest count that is reported (default: {MIN_CELL})"),
    ):
        limits.add_argument(f"--min-{flag}", type=positive, metavar="N", help=text)


def _sites(files: list[str]) -> dict[str, str]:
    pairs = [
        ("", file)
        if os.path.exists(file) or is_url(file) or "=" not in file
        else file.split("=", 1)
        for file in files
    ]
    paths = [path for _, path in pairs]
    sites = {
        given or own: path for (given, path), own in zip(pairs, name_sites(paths), strict=True)
    }
    if len(sites) != len(files):
        raise fc.InvalidValueError("Two sites have the same name.")
    return sites


def _check_outputs(arguments: argparse.Namespace, inputs: list[str]) -> None:
    """Fails before the work, and never writes over a site's file."""
    taken = [Path(path) for own in inputs for path in (own, own.rpartition("#")[0]) if path]
    for path in filter(None, [arguments.report, arguments.csv, arguments.save_model]):
        if path.is_dir() or not path.parent.is_dir():
            raise fc.InvalidValueError(f"Cannot write {path}: name a file in a folder that exists.")
        if any(path.resolve() == other.resolve() for other in taken):
            raise fc.InvalidValueError(f"{path} is already in use by this command. Name another.")
        taken.append(path)
    if arguments.report and arguments.report.suffix.lower() not in (".html", ".htm"):
        arguments.usage_error(f"--report takes a name ending in .html, not {arguments.report}")
    if arguments.save_model and arguments.save_model.suffix != ".json":
        arguments.usage_error("--save-model takes a name ending in .json")
    # In `--csv *.csv`, the shell puts the first site's file where the output's name belongs.
    path = arguments.csv
    if path and path.is_file() and path.stat().st_size and not is_earlier_csv(path):
        raise fc.InvalidValueError(
            f"{path} exists, and is not an earlier result. Name another file."
        )


def site_files(arguments: argparse.Namespace) -> dict[str, str]:
    lacks_data = arguments.kit and not (arguments.data or arguments.schema)
    if (
        bool(arguments.files) == bool(arguments.kit)
        or lacks_data
        or (arguments.data and not arguments.kit)
    ):
        arguments.usage_error("give one FILE for each site, or else --kit and --data")
    if arguments.kit and arguments.min_rows:
        arguments.usage_error("with --kit, each site sets its own min_rows")
    return _sites(arguments.files)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(bar_format="{elapsed} {desc}", leave=False) as bar:
        yield bar.set_description_str


def carry_out(
    arguments: argparse.Namespace, sites: dict[str, str], analyse: Callable[[Study], Result]
) -> Result:
    with progress_bar() as progress:
        options = {
            "schema": arguments.schema,
            "min_clients": arguments.min_clients,
            "min_cell": arguments.min_cell,
            "sums": arguments.sums,
            "progress": progress,
        }
        if arguments.kit:
            study = Study.remote(arguments.kit, arguments.data, **options)
        else:
            study = Study(sites, min_rows=arguments.min_rows, **options)
        return analyse(study)


def show(arguments: argparse.Namespace, result: Result) -> None:
    shown = result.to_json() if arguments.json else result.to_text(warnings=False)
    encoding = sys.stdout.encoding or "utf-8"  # It may lack the letters of a level's name.
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    for text in result["warnings"]:
        warnings.warn(text, stacklevel=1)


def write_whole(path: Path, text: str, encoding: str = "utf-8") -> None:
    with replacing(path) as file:
        file.write(text.encode(encoding))


def run_analysis(arguments: argparse.Namespace, analyse: Callable[[Study], Result]) -> None:
    sites = site_files(arguments)
    _check_outputs(arguments, [*sites.values(), arguments.schema or ""])
    result = carry_out(arguments, sites, analyse)
    show(arguments, result)
    if arguments.save_model:
        result.save_model(arguments.save_model)
    if arguments.report:
        write_whole(arguments.report, result.to_html())
    if arguments.csv:
        # Excel takes a file with no mark for Windows-1252.
        write_whole(arguments.csv, result.to_csv(), "utf-8-sig")
