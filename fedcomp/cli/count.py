"""`fedcomp count FILE... --where CONDITION`."""

from __future__ import annotations

import argparse

from fedcomp.cli.analysis import add_common_arguments, run_analysis


def _grid(text: str) -> tuple[float, float, float]:
    try:
        low, high, step = map(float, text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected LOW:HIGH:STEP, not {text!r}") from None
    return low, high, step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--where", required=True, metavar="CONDITION", help="such as 'age>=65'")
    parser.add_argument(
        "--hide-threshold",
        action="store_true",
        help="keep the threshold and the operator from the sites, by comparing under FHE",
    )
    parser.add_argument(
        "--grid",
        type=_grid,
        metavar="LOW:HIGH:STEP",
        help="the public thresholds that the hidden one is among (default: the schema's bounds "
        "and step, or else round numbers about the pooled mean)",
    )
    add_common_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    run_analysis(
        arguments,
        lambda study: study.count(
            arguments.where, hide_threshold=arguments.hide_threshold, grid=arguments.grid
        ),
    )
