"""Keeps the figures in docs/performance.md those of the latest run."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence

from benchmarks.measure import ROOT, describe_machine

PAGE = ROOT / "docs" / "performance.md"


def command_line(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--write", action="store_true", help="renew docs/performance.md")
    return parser


def markdown(rows: Sequence[Sequence[str]]) -> list[str]:
    head, *body = rows
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]


def renew(name: str, text: str) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    renewed, found = marked.subn(lambda _: f"{text}\n", PAGE.read_text("utf-8"), count=1)
    if not found:
        raise SystemExit(f"{PAGE.name} needs a place marked <!-- {name} -->.")
    PAGE.write_text(renewed, "utf-8")


def report(lines: Iterable[str], name: str, *, write: bool) -> None:
    """Prints the machine and each line as it comes. With `write`, renews the page with them."""
    shown = [f"{describe_machine()}.\n"]
    print(shown[0], flush=True)
    for line in lines:
        shown.append(line)
        print(line, flush=True)
    if write:
        renew(name, "\n".join(shown))
