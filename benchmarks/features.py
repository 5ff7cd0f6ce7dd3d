"""Times every feature through each interface, on a small and a large input, beside its peer.

    python -m benchmarks.features [NAME ...] [--rows 100000] [--write]

The table is sorted by the widest gap, so that it says what to make quicker next.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import threadpoolctl

import fedcomp as fc
from benchmarks.cases.analyses import ANALYSES, MODEL, SITES, run_peer, write_model, write_sites
from benchmarks.cases.computations import (
    COMPUTATIONS,
    PYTHON_FUNCTIONS,
    Call,
    make_inputs,
    write_inputs,
)
from benchmarks.dask_cluster import loopback_client
from benchmarks.large_site import run_python
from benchmarks.measure import measured
from benchmarks.pages import command_line, markdown, report
from fedcomp.analytics import Study
from tests.deployment.harness import Deployment

# Other processes' CPU time is counted in hundredths of a second.
_LEAST_SECONDS = 0.5
# A first call that takes this many seconds counts as it is.
_NOT_JUST_LOADING = 15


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
    return f"{ratio:.2g}" if ratio < 10 else f"{float(f'{ratio:.2g}'):,.0f}"


def later_seconds(work: Callable[[], object], first: Callable[[], object] | None = None) -> float:
    """The mean CPU time of every process, over the calls after the first."""
    with measured() as usage:
        (first or work)()
    if usage.cpu_seconds >= _NOT_JUST_LOADING:
        return usage.cpu_seconds
    calls, started = 0, time.perf_counter()
    with measured() as usage:
        while not calls or time.perf_counter() < started + _LEAST_SECONDS:
            work()
            calls += 1
    return usage.cpu_seconds / calls


def _analyse(study: Study, kind: str, **options: Any) -> None:
    getattr(study, kind)(**options)


def _command(options: Mapping[str, Any]) -> list[str]:
    flags = (
        f"--{key}={','.join(value) if isinstance(value, list) else value}"
        for key, value in options.items()
        if key != "kind"
    )
    return ["-m", "fedcomp", options["kind"], *flags]


@contextlib.contextmanager
def _serving(folder: Path, data: Sequence[Mapping[str, Path]]) -> Iterator[Path]:
    with Deployment(folder, SITES, 2) as deployment:
        permitting = dict.fromkeys(["share_names", "allow_clear", "encrypted_maps"], True)
        deployment.set_policy(*SITES, min_clients=1, **permitting)  # As a clear plan has it.
        deployment.set_policy(*SITES, python_functions=PYTHON_FUNCTIONS)
        deployment.start_all(dict(zip(SITES, data, strict=True)))
        yield deployment.kit("server")


def time_analyses(names: Sequence[str], rows: int | None) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as folder:
        files = write_sites(Path(folder), rows)
        write_model(files[0])
        paths = [*map(str, files)]
        with _serving(Path(folder), [{"table": file} for file in files]) as kit:
            for name in names:
                options, peer, _ = ANALYSES[name]
                if options.get("model") == MODEL:
                    options = options | {"model": str(Path(folder, MODEL))}
                pooled = later_seconds(functools.partial(run_peer, name, files))
                in_python = later_seconds(lambda o=options: _analyse(Study(files), **o))
                remotely = later_seconds(
                    lambda o=options: _analyse(Study.remote(kit, "table"), **o)
                )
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


def _checked(call: Call, wanted: Any, tolerance: float, context: Any, given: Any) -> float:
    def check() -> None:
        if np.abs(call(given) - wanted).max() > tolerance:
            raise SystemExit("A result is wrong.")

    with context:
        return later_seconds(lambda: call(given), first=check)


def time_computations(names: Sequence[str], size: int) -> Iterator[Timing]:
    inputs = make_inputs(len(SITES), size)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = [write_inputs(folder, inputs, place) for place in range(len(SITES))]
        kit = stack.enter_context(_serving(folder, files))
        client = stack.enter_context(loopback_client())
        for name in names:
            case = COMPUTATIONS[name]
            values, pipeline = inputs[case.data], case.pipeline()
            plain = later_seconds(functools.partial(case.plain, values))
            ways = {
                "Python": (fc.local_context(pipeline), case.simulated(values)),
                "gRPC": (
                    fc.remote_context(kit, pipeline, progress=lambda _: None),
                    fc.SiteData(case.data),
                ),
                "Dask": (fc.dask_context(client, pipeline), case.simulated(values)),
            }
            work = case.call_for(size), case.plain(values), case.tolerance
            seconds = {way: (_checked(*work, *each), plain) for way, each in ways.items()}
            yield Timing(name, f"{len(SITES)} × {size:,}", "NumPy", seconds)


def _table(timings: Sequence[Timing]) -> list[str]:
    interfaces = [*timings[0].seconds]
    rows = (each.cells(interfaces) for each in sorted(timings, key=lambda each: -each.gap))
    return markdown([["Feature", "Input", "Beside", *interfaces], *rows])


def tables(names: Sequence[str], rows: int) -> Iterator[str]:
    analyses = [name for name in names if name in ANALYSES]
    computations = [name for name in names if name in COMPUTATIONS]
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if analyses:
            yield from _table([t for size in (None, rows) for t in time_analyses(analyses, size)])
            yield ""
        if computations:
            sizes = (1000, 10 * rows)
            yield from _table([t for size in sizes for t in time_computations(computations, size)])


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*ANALYSES, *COMPUTATIONS])
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    report(tables(options.names, options.rows), "features", write=options.write)


if __name__ == "__main__":
    main()
