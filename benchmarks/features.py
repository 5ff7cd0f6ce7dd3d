"""Times every feature through each interface, on a small and a large input, beside its peer.

    python -m benchmarks.features [NAME ...] [--rows 100000] [--write]

The table is sorted by the widest gap, so that it says what to make quicker next.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import threadpoolctl

from benchmarks.cases.analyses import ANALYSES, SITES, run_peer, write_sites
from benchmarks.large_site import run_python
from benchmarks.measure import measured
from benchmarks.pages import markdown, report
from fedcomp.analytics import Study
from fedcomp.analytics.methods import registry
from tests.deployment.harness import Deployment


@attrs.frozen
class Timing:
    feature: str
    size: str
    beside: str
    # For each interface, fedcomp's CPU seconds and the peer's.
    seconds: Mapping[str, tuple[float, float]]

    @property
    def gap(self) -> float:
        return max(ours / theirs for ours, theirs in self.seconds.values())

    def cells(self, interfaces: Sequence[str]) -> list[str]:
        pairs = (self.seconds[each] for each in interfaces)
        times = (f"{ours:.2g} s ({_rounded(ours / theirs)})" for ours, theirs in pairs)
        return [self.feature, self.size, self.beside, *times]


def _rounded(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 10 else f"{ratio:,.0f}"


def later_seconds(work: Callable[[], object]) -> float:
    """Of every process. The first call loads the code, which takes little beside a long one."""
    with measured() as usage:
        work()
    if usage.cpu_seconds < 5:
        with measured() as usage:
            work()
    return usage.cpu_seconds


def _command(options: Mapping[str, Any]) -> list[str]:
    flags = (
        f"--{key}={','.join(value) if isinstance(value, list) else value}"
        for key, value in options.items()
        if key != "kind"
    )
    return ["-m", "fedcomp", options["kind"], *flags]


@contextlib.contextmanager
def _serving(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    with Deployment(folder, SITES, 2) as deployment:
        deployment.set_policy(*SITES, share_names=True)
        deployment.start_all({file.stem: {"table": file} for file in files})
        yield deployment.kit("server")


def time_analyses(names: Sequence[str], rows: int | None) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as folder:
        files = write_sites(Path(folder), rows)
        paths = [*map(str, files)]
        with _serving(Path(folder), files) as kit:
            for name in names:
                options, peer, _ = ANALYSES[name]
                method = registry.from_table(options, (), name)
                pooled = later_seconds(functools.partial(run_peer, name, files))
                in_python = later_seconds(lambda m=method: Study(files).analyse(m))
                remotely = later_seconds(lambda m=method: Study.remote(kit, "table").analyse(m))
                command = run_python([*_command(options), *paths])[1]
                script = run_python(
                    ["-W", "ignore", "-m", "benchmarks.cases.analyses", name, *paths]
                )
                seconds = {
                    "Python": (in_python, pooled),
                    "Command": (command, script[1]),
                    "gRPC": (remotely, pooled),
                }
                yield Timing(name, f"{rows or 2982:,} rows", peer, seconds)


def _table(timings: Sequence[Timing]) -> list[str]:
    if not timings:
        return []
    interfaces = [*timings[0].seconds]
    rows = (each.cells(interfaces) for each in sorted(timings, key=lambda each: -each.gap))
    return markdown([["Feature", "Input", "Beside", *interfaces], *rows])


def tables(names: Sequence[str], rows: int) -> Iterator[str]:
    analyses = [name for name in names if name in ANALYSES]
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        yield from _table([t for size in (None, rows) for t in time_analyses(analyses, size)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*ANALYSES])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--write", action="store_true", help="renew docs/performance.md")
    options = parser.parse_args()
    report(tables(options.names, options.rows), "performance.md", "features", write=options.write)


if __name__ == "__main__":
    main()
