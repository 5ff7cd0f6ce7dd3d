"""Keeps the figures in the docs those of the latest run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from benchmarks.measure import ROOT, describe_machine


def markdown(rows: Sequence[Sequence[str]]) -> list[str]:
    head, *body = rows
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]


def renew(page: str, name: str, text: str) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` in a page of docs/."""
    path = ROOT / "docs" / page
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    renewed, found = marked.subn(lambda _: f"{text}\n", path.read_text("utf-8"), count=1)
    if not found:
        raise SystemExit(f"{page} needs a place marked <!-- {name} -->.")
    path.write_text(renewed, "utf-8")


def report(lines: Iterable[str], page: str, name: str, *, write: bool) -> None:
    """Prints the machine and each line as it comes. With `write`, renews the page with them."""
    shown = [f"{describe_machine()}.\n"]
    print(shown[0], flush=True)
    for line in lines:
        shown.append(line)
        print(line, flush=True)
    if write:
        renew(page, name, "\n".join(shown))
