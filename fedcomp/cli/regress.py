"""`fedcomp regress FILE... --label LABEL --features A,B`."""

from __future__ import annotations

import argparse

from fedcomp.analytics.regression import MODELS
from fedcomp.cli.analysis import add_categorical, add_common_arguments, names, run_analysis


def _pair(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, not {text!r}")
    return name, value


def _unit(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected COLUMN=NUMBER, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", required=True, help="the outcome: a column, or a condition such as 'num>0'")
    add("--features", required=True, type=names, action="extend", metavar="A,B", help="the terms")
    add("--model", choices=MODELS, help="default: logistic for a label of 0 and 1, else linear")
    add_categorical(parser)
    add(
        "--reference",
        type=_pair,
        action="append",
        default=[],
        metavar="COLUMN=LEVEL",
        help="the level that the others are compared with (default: the first)",
    )
    add(
        "--per",
        type=_unit,
        action="append",
        default=[],
        metavar="COLUMN=N",
        help="give the effect of N units, as in age=10",
    )
    add(
        "--site-effects",
        action="store_true",
        help="add a term for each site; the server then learns each site's own sums",
    )
    add_common_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    run_analysis(
        arguments,
        lambda study: study.regress(
            arguments.label,
            arguments.features,
            model=arguments.model,
            categorical=arguments.categorical,
            reference=dict(arguments.reference),
            per=dict(arguments.per),
            site_effects=arguments.site_effects,
            table=bool(arguments.report),
        ),
    )
