"""`fedcomp setup tfhe`: installs Concrete in an environment of its own."""

from __future__ import annotations

import argparse
import sys

from fedcomp.circuits.installation import set_up_concrete


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=["tfhe"], help="tfhe is for circuits")
    parser.add_argument(
        "--python",
        metavar="PATH",
        help="install afresh, with this Python 3.11 or 3.12 (default: this one, or one on PATH)",
    )
    parser.epilog = "It installs under $FEDCOMP_HOME, or else ~/.local/share/fedcomp."


def run(arguments: argparse.Namespace) -> None:
    print("Setting up Concrete. The first time, this takes about a minute.", file=sys.stderr)
    folder = set_up_concrete(arguments.python)
    print(f"Concrete is in {folder}, and ran an encrypted circuit.")
    print("Its licence grants no patent rights, and Zama asks for a licence for commercial use.")
