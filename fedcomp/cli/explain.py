"""`fedcomp explain FILE.py:NAME`."""

from __future__ import annotations

import argparse
import contextlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import fedcomp as fc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="FILE.py:NAME",
        help="a computation in a Python file; the file is run, as an import would run it",
    )
    parser.add_argument(
        "--policy",
        metavar="NAME",
        help="an Encryption in the same file (default: its only one, or else Encryption())",
    )
    parser.add_argument("--clients", type=int, metavar="N", help="the cohort's size (default: 10)")
    parser.add_argument("--ir", action="store_true", help="also print the compiled program")
    parser.add_argument("--plan", action="store_true", help="also print each party's actions")


def run(arguments: argparse.Namespace) -> None:
    file, _, name = arguments.target.rpartition(":")
    if not file or not name:
        arguments.usage_error(f"expected FILE.py:NAME, not {arguments.target!r}")
    names = _run_file(Path(file))
    computation = _find(names, name, fc.Computation, "computation with declared types", file)
    policy_name = arguments.policy or _only_policy(names, file)
    policy = policy_name and _find(names, policy_name, fc.Encryption, "Encryption", file)
    explanation = fc.explain(computation, policy or None, num_clients=arguments.clients)
    print(f"Policy: {policy_name or 'the default, Encryption()'}\n{explanation}")
    compiled = fc.fhe_pipeline(policy or None).compile(computation)
    if arguments.ir:
        print(f"\nCompiled program\n{compiled}")
    if arguments.plan:
        print(f"\nPlan\n{fc.ir.lower(compiled)}")


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise fc.InvalidValueError(f"{path} is not a file.")
    sys.path.insert(0, str(path.parent.resolve()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name=path.stem)
    except fc.FedcompError:
        raise
    except (Exception, SystemExit) as error:
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}:{own[-1].lineno}" if own else str(path)
        raise fc.InvalidValueError(f"{where} raised {type(error).__name__}: {error}") from error


def _only_policy(names: dict[str, Any], file: str) -> str:
    policies = [name for name, value in names.items() if isinstance(value, fc.Encryption)]
    if len(policies) > 1:
        raise fc.InvalidValueError(
            f"{file} has several policies: {', '.join(policies)}. Choose one with --policy."
        )
    return policies[0] if policies else ""


def _find(names: dict[str, Any], name: str, kind: type, noun: str, file: str) -> Any:
    if not isinstance(names.get(name), kind):
        known = ", ".join(key for key, value in names.items() if isinstance(value, kind))
        raise fc.InvalidValueError(f"{file} has no {noun} named {name}. It has: {known or 'none'}.")
    return names[name]
