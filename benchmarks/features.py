"""Times every feature through each interface, on a small and a large input, beside its peer.

    python -m benchmarks.features [NAME ...] [--rows 100000] [--write]

The table is sorted by the widest gap, so that it says what to make quicker next.
"""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import distributed
import numpy as np
import threadpoolctl

import fedcomp as fc
from benchmarks.cases.analyses import ANALYSES, SITES, run_peer, write_sites
from benchmarks.cases.computations import COMPUTATIONS, LIMIT, Case, make_vectors
from benchmarks.large_site import run_python
from benchmarks.measure import measured
from benchmarks.pages import command_line, markdown, report
from fedcomp.analytics import Study
from fedcomp.analytics.methods import registry
from tests.deployment.harness import Deployment

# Other processes' CPU time is counted in hundredths of a second.
_LEAST_SECONDS = 0.5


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


def later_seconds(work: Callable[[], object], *, again_after: float = math.inf) -> float:
    """Of every process. A first call that takes `again_after` seconds is not just loading code."""
    with measured() as usage:
        work()
    if usage.cpu_seconds >= again_after:
        return usage.cpu_seconds
    calls, started = 0, time.perf_counter()
    with measured() as usage:
        while not calls or time.perf_counter() < started + _LEAST_SECONDS:
            work()
            calls += 1
    return usage.cpu_seconds / calls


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
        permitting = dict.fromkeys(["share_names", "allow_clear", "encrypted_maps"], True)
        deployment.set_policy(*SITES, min_clients=1, **permitting)  # As a clear plan has it.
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
                pooled = later_seconds(functools.partial(run_peer, name, files), again_after=10)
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


def _call(case: Case, vectors: np.ndarray, context: Any, given: Any) -> float:
    computation, wanted = case.computation(vectors.shape[1]), case.plain(vectors)
    with context:
        if not np.array_equal(computation(given, LIMIT), wanted):
            raise SystemExit("A result is wrong.")
        return later_seconds(lambda: computation(given, LIMIT), again_after=0.5)


def time_computations(names: Sequence[str], size: int) -> Iterator[Timing]:
    vectors, loopback = make_vectors(len(SITES), size), "127.0.0.1"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = [folder / f"{site}.npy" for site in SITES]
        for file, vector in zip(files, vectors, strict=True):
            np.save(file, vector)
        kit = stack.enter_context(_serving(folder, files))
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host=loopback,
            protocol="tcp://",
            dashboard_address=f"{loopback}:0",
        )
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        for name in names:
            case = COMPUTATIONS[name]
            call, pipeline = functools.partial(_call, case, vectors), case.pipeline()
            plain = later_seconds(functools.partial(case.plain, vectors))
            here = call(fc.local_context(pipeline), [*vectors])
            remote = fc.remote_context(kit, pipeline, progress=lambda _: None)
            seconds = {
                "Python": (here, plain),
                "gRPC": (call(remote, fc.SiteData("table")), plain),
                "Dask": (call(fc.dask_context(client, pipeline), [*vectors]), plain),
            }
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
