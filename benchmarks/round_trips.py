"""The round trips of an approved Table 1 and logistic model: counted, and timed on a slow link.

Run `python -m benchmarks.round_trips [--write]`.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator

import pytest

from benchmarks.pages import command_line, report
from tests.approval.support import Hospitals
from tests.approval.test_round_trips import TABLE_AND_MODEL
from tests.deployment.relays import relay
from tests.deployment.timing import RoundTrips


def table(round_trip: float) -> Iterator[str]:
    slow = f"With {round_trip:g} s a round trip"
    yield f"| `sums` | Sums | Round trips counted | Wall, s | {slow} | Round trips by the clock |"
    yield "| --- " + "| ---: " * 5 + "|"
    with (
        tempfile.TemporaryDirectory() as folder,
        Hospitals(folder) as hospitals,
        relay(hospitals.address) as link,
        pytest.MonkeyPatch.context() as patch,
    ):
        trips, dial = RoundTrips(patch), ["--address", link.address]
        hospitals.grant(TABLE_AND_MODEL)
        for name in (*hospitals.keyholders, *hospitals.sites):
            data = {"cgd": hospitals.files[name]} if name in hospitals.files else {}
            hospitals.start(name, data, arguments=dial)
        for sums in ("bfv", "masks"):
            times = []
            for link.delay in (0, 0, round_trip / 2):  # In the first, every party loads its code.
                started = time.perf_counter()
                ran = hospitals.run(TABLE_AND_MODEL, sums)
                times.append(time.perf_counter() - started)
                count = trips.take()
            _, near, far = times
            added = (far - near) / round_trip
            yield f"| {sums} | {ran.calls} | {count} | {near:.1f} | {far:.1f} | {added:.0f} |"


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=float, default=0.4, help="that a round trip takes")
    options = parser.parse_args()
    report(table(options.seconds), "round trips", write=options.write)
