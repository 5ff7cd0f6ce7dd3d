"""`fedcomp provision DIR --address HOST:PORT --sites A B C`."""

from __future__ import annotations

import argparse
import shlex
import warnings
from pathlib import Path

from fedcomp.cli.serving import add_days
from fedcomp.core.formatting import counted, printable
from fedcomp.deployment.trust import kit
from fedcomp.deployment.trust.certificates import expiry_in
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.deployment.trust.roster import show_fingerprint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="gets one kit for each party")
    parser.add_argument(
        "--address", required=True, metavar="HOST:PORT", help="where the parties reach the server"
    )
    parser.add_argument("--sites", required=True, nargs="+", metavar="NAME", help="their names")
    parser.add_argument(
        "--keyholders", type=int, default=1, metavar="K", help="how many key holders (default: 1)"
    )
    add_days(parser)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    if arguments.keyholders < 1:
        arguments.usage_error("--keyholders is at least 1")
    expires = expiry_in(arguments.days)
    roster = kit.provision(
        folder, arguments.address, arguments.sites, expires, arguments.keyholders
    )

    def path(name: str) -> str:
        return printable(shlex.quote(str(folder / name)))

    keyholders, sites = (
        counted(arguments.keyholders, "key holder"),
        counted(len(roster.sites), "site"),
    )
    print(f"Made kits for the server, {keyholders} and {sites}.")
    print(f"Roster: {show_fingerprint(roster.fingerprint)}\n\nStart these, in any order:")
    for name in roster.keyholders:
        print(f"  fedcomp keyholder {path(name)}")
    for name in roster.sites:
        print(f"  fedcomp site {path(name)} --data NAME=FILE")
    if roster.is_trial:
        print(f"  fedcomp stats --kit {path('server')} --data NAME")
    else:
        print(f"  fedcomp run STUDY --kit {path('server')} --out DIR")
        print(
            f"\nThe address is not loopback, so each site's {kit.POLICY} allows no data yet, and "
            "requires approval."
        )
    warnings.warn(
        "These kits are for a trial: whoever ran this command has seen every party's private key, "
        "and could pose as any of them. For real data, each party runs `fedcomp identity`.",
        stacklevel=1,
    )
    if len(roster.sites) < SitePolicy().min_clients:
        warnings.warn(
            f"Each policy.toml wants {SitePolicy().min_clients} sites in an aggregate, so nothing "
            "will be opened until min_clients is lowered in all of them.",
            stacklevel=1,
        )
