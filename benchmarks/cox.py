"""Times Cox models with one site of up to a million rows.

    python -m benchmarks.cox [--rows 100000 1000000]

The run fails if an estimate is wrong, or if cost per row grows by half.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.pages import command_line, markdown, report
from fedcomp.analytics import Study

EFFECTS = {"a": 0.5, "b": -0.3, "c": 0.1, "d": 0.0, "e": 0.2}
BASELINES = {"`strata(site)`": " + strata(site)", "One baseline": ""}


def site(rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in EFFECTS})
    death = rng.exponential(1000 / np.exp(frame @ pd.Series(EFFECTS)))
    end = rng.uniform(0, 2000, rows)
    return frame.assign(days=np.minimum(death, end), died=1 * (death < end))


def table(sizes: list[int]) -> Iterator[str]:
    yield from markdown([["Rows", *BASELINES]])
    first: dict[str, float] = {}
    for rows in sizes:
        study, cells = Study([site(n, seed) for seed, n in enumerate((rows, 100, 100))]), []
        for name, strata in BASELINES.items():
            start = time.process_time()
            terms = study.regress(f"Surv(days, died) ~ {' + '.join(EFFECTS)}{strata}")["terms"]
            seconds = time.process_time() - start
            cells.append(f"{seconds:.0f} s")
            if any(
                abs(terms[n]["coef"] - true) > 5 * terms[n]["se"] for n, true in EFFECTS.items()
            ):
                sys.exit(f"{name}: an estimate is wrong.")
            if seconds / rows > 1.5 * first.setdefault(name, seconds / rows):
                sys.exit(f"{name}: the cost grows faster than the rows.")
        yield f"| {rows:,} | {' | '.join(cells)} |"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with threadpool_limits(1):
        report(table(sorted(options.rows)), "cox", write=options.write)


if __name__ == "__main__":
    main()
