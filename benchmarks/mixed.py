"""Times logistic mixed models on up to a million rows at four sites, beside R's pooled glmer.

    python -m benchmarks.mixed [--rows 100000 1000000] [--without-r]

The run fails if an estimate is wrong, if the cost grows faster than the rows, or if it is over half
that of glmer. That fits only the first size, and is skipped if R or lme4 is absent.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.pages import command_line, markdown, report
from fedcomp.analytics import Study

EFFECTS = {"a": 0.5, "b": -0.3, "c": 0.1}
SITES, ROWS_A_PATIENT = 4, 10
# The outcome that varies between each kind of group.
FORMULAS = {
    group: f"{outcome} ~ {' + '.join(EFFECTS)} + (1 | {group})"
    for outcome, group in (("ill", "id"), ("died", "site"))
}
GLMER = f"""
if (requireNamespace("lme4", quietly = TRUE)) {{
  rows <- read.csv(file("stdin"))
  cat(sum(system.time(lme4::glmer({FORMULAS["id"]}, rows, binomial))[1:2]))
}}
"""


def patients(rows: int) -> pd.DataFrame:
    rng, ids = np.random.default_rng(0), np.arange(rows) // ROWS_A_PATIENT
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in EFFECTS})
    risk = frame @ pd.Series(EFFECTS) - 1 - rng.logistic(size=rows)
    ill = risk + rng.normal(size=ids[-1] + 1)[ids] > 0
    died = risk + np.linspace(-0.5, 0.5, SITES)[ids % SITES] > 0
    return frame.assign(id=ids, site=ids % SITES, ill=1 * ill, died=1 * died)


def seconds_of_fedcomp(frame: pd.DataFrame, formula: str) -> float:
    sites = {f"s{site}": rows.drop(columns="site") for site, rows in frame.groupby("site")}
    start = time.process_time()
    terms = Study(sites, schema={"id": "id"}).regress(formula)["terms"]
    seconds = time.process_time() - start
    if any(
        abs(terms[name]["coef"] - true) > 5 * terms[name]["se"] for name, true in EFFECTS.items()
    ):
        sys.exit(f"{formula}: an estimate is wrong.")
    return seconds


def seconds_of_glmer(frame: pd.DataFrame) -> float | None:
    """With its defaults, and without the time that it takes to read the rows."""
    if not shutil.which("Rscript"):
        return None
    command, rows = ["Rscript", "-e", GLMER.strip()], frame.to_csv(index=False)
    printed = subprocess.run(command, input=rows, capture_output=True, text=True, check=True).stdout
    return float(printed) if printed else None


def table(sizes: list[int], with_r: bool) -> Iterator[str]:
    yield from markdown([["Rows", *(f"By {group}" for group in FORMULAS), "`glmer`, by id"]])
    seconds_of_fedcomp(patients(1000), FORMULAS["id"])  # So that no import is timed.
    first: dict[str, float] = {}
    for rows in sizes:
        frame = patients(rows)
        ours = {group: seconds_of_fedcomp(frame, formula) for group, formula in FORMULAS.items()}
        theirs = seconds_of_glmer(frame) if with_r and rows == sizes[0] else None
        cells = [f"{each:.1f} s" if each else "not run" for each in (*ours.values(), theirs)]
        yield f"| {rows:,} | {' | '.join(cells)} |"
        if any(ours[g] / rows > first.setdefault(g, ours[g] / rows) for g in FORMULAS):
            sys.exit("The cost grows faster than the rows.")
        if theirs and ours["id"] > theirs / 2:
            sys.exit("The cost is over half that of glmer.")


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--without-r", action="store_true", help="glmer takes minutes on a million rows"
    )
    options = parser.parse_args()
    lines = table(sorted(options.rows), not options.without_r)
    with threadpool_limits(1):
        report(lines, "mixed", write=options.write)


if __name__ == "__main__":
    main()
