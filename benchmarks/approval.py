"""The tutorial's study at four site and two key holder processes, all approving.

Run `python -m benchmarks.approval [--write]`.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator

import psutil

from benchmarks.pages import command_line, report
from tests.approval.support import SITES, TUTORIAL, Hospitals

_RUNS = 3


def _cpu_seconds() -> float:
    """Of this process, which is the server, and all below it, with the workers that have ended."""
    server = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (server, *server.children(recursive=True)))


def table() -> Iterator[str]:
    yield "| `sums` | Sums | Each site uploads | CPU time of all parties |"
    yield "| --- | ---: | ---: | ---: |"
    with tempfile.TemporaryDirectory() as folder, Hospitals(folder) as hospitals:
        hospitals.grant(TUTORIAL)
        hospitals.start_parties()
        for sums in ("bfv", "masks"):
            times = []
            for _ in range(1 + _RUNS):  # In the first, every party loads its code.
                started = _cpu_seconds()
                ran = hospitals.run(TUTORIAL, sums)
                times.append(_cpu_seconds() - started)
            each, seconds = ran.upload_bytes / len(SITES) / 1e6, statistics.median(times[1:])
            yield f"| {sums} | {ran.calls} | {each:.2f} MB | {seconds:.1f} s |"


if __name__ == "__main__":
    parser = command_line(__doc__)
    report(table(), "approval", write=parser.parse_args().write)
