"""Parses the command line, runs one command, and turns errors into messages and exit codes."""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence

from absl import flags, logging
from absl.flags import argparse_flags

import fedcomp
from fedcomp.core.collector import collector_paused
from fedcomp.core.errors import FedcompError
from fedcomp.core.formatting import printable

# Each is a module here with `add_arguments(parser)` and `run(arguments)`, imported when used.
# One that has no module is a kind of analysis, whose fields give its flags.
COMMANDS = {
    "setup": "install Concrete, which circuits need, in an environment of its own",
    "demo": "run encrypted statistics and a hidden-threshold count on simulated hospitals",
    "check": "show how sites' tables are read, find where they disagree, and draft a schema",
    "stats": "describe the pooled columns of several sites' files, under encryption",
    "regress": "fit a linear, logistic, Cox or other regression model to several sites' files",
    "survival": "give Kaplan-Meier curves and the log-rank test of several sites' files",
    "rehearse": "try a study or a job on made-up data",
    "run": "run every analysis of a study, or a training job, and write the results",
    "report": "write the report, tables and figures of saved results again",
    "verify": "check that every site of a study or a job signed its results",
    "boost": "train gradient-boosted trees on several sites' files",
    "validate": "say how well a fitted model predicts on several sites' files",
    "count": "count the rows that meet a condition, which can stay hidden from the sites",
    "explain": "say who learns what from a computation, at what cost and error",
    "provision": "make every party's kit, for a trial of a deployment",
    "identity": "make one party's keys and certificate, or renew the certificate",
    "roster": "make, change, show or install the list of a deployment's parties",
    "site": "serve this site's data to a deployment, under its own policy",
    "review": "say what a study or a job would read and reveal, and whether it can be approved",
    "approve": "approve a study, a job or a plan at a site, or list or revoke its approvals",
    "keyholder": "make a deployment's keys and open its aggregates",
    "audit": "print a site's or key holder's audit log, and check that it is unchanged",
}

FAILED = 1
INTERRUPTED = 130
_BROKEN_PIPE = 141


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = argparse_flags.ArgumentParser(  # type: ignore[no-untyped-call, unused-ignore]
        prog="fedcomp",
        description="Computes on data that cannot be pooled, under homomorphic encryption.",
        epilog="Exit codes: 0 done, 1 refused or failed, 2 wrong usage, 130 interrupted. "
        "--verbosity=1 before the command adds logs and tracebacks.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fedcomp {fedcomp.__version__}")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, parser_class=argparse.ArgumentParser
    )
    for name, summary in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv:
            if importlib.util.find_spec(f"fedcomp.cli.{name}"):
                module = importlib.import_module(f"fedcomp.cli.{name}")
                module.add_arguments(own)
            else:
                module = importlib.import_module("fedcomp.cli.method")
                module.add_arguments(own, name)
            own.set_defaults(run=module.run, usage_error=own.error)
    return parser


def _start() -> argparse.Namespace:
    """For a process that is the command. What it imports lasts, so is not searched for garbage."""
    with collector_paused():
        arguments = _parser(sys.argv[1:]).parse_args()
        gc.freeze()
    return arguments


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _complain("warning", str(message))


def _complain(kind: str, text: str) -> None:
    lines = "\n".join(printable(line) for line in text.split("\n"))
    print(f"fedcomp: {kind}: {lines}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments = _start() if argv is None else _parser(argv).parse_args(argv)
            flags.FLAGS.mark_as_parsed()
            logging.use_absl_handler()  # type: ignore[no-untyped-call, unused-ignore]
            status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("\nfedcomp: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python would otherwise complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (FedcompError, OSError) as error:
        logging.debug("The error's traceback:", exc_info=True)  # type: ignore[no-untyped-call, unused-ignore]
        _complain("error", "\n".join([_describe(error), *getattr(error, "__notes__", [])]))
        return FAILED


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if (
        isinstance(error, FedcompError)
        and error.at
        and error.at.file in ("fedcomp", "<frozen runpy>")
    ):
        return error.message  # The command's own launcher is not a line of the user's.
    return str(error)
