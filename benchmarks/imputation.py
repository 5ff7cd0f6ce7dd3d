"""Times multiple imputation of a logistic model, beside R's mice on the pooled rows.

    python -m benchmarks.imputation [--rows 1000 10000] [--imputations 20] [--without-mice]

Both make ten cycles. The run fails if an estimate is wrong.
"""

from __future__ import annotations

import resource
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

EFFECTS = {"a": 0.5, "b": -0.3, "c": 0.1, "d": 0.0, "e": 0.2, "flag": 0.6}
WITH_GAPS = ("a", "b", "c", "flag")
FORMULA = f"y ~ {' + '.join(EFFECTS)}"
MICE = """
suppressMessages(library(mice))
rows <- transform(read.csv(file("stdin")), flag = factor(flag))
seconds <- system.time({{
  methods <- c("norm", "logreg", "polyreg", "polr")
  sets <- mice(rows, m = {count}, maxit = 10, defaultMethod = methods, print = FALSE)
  pool(with(sets, glm({formula}, family = binomial)))
}})
cat(seconds[["user.self"]] + seconds[["sys.self"]])
"""


def patients(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    shared = rng.normal(size=rows)
    frame = pd.DataFrame({name: shared / 2 + rng.normal(size=rows) for name in EFFECTS})
    frame["flag"] = 1.0 * (frame["flag"] > 0)
    frame["y"] = 1 * (rng.logistic(size=rows) < frame @ pd.Series(EFFECTS))
    return frame.assign(**{name: frame[name].mask(rng.random(rows) < 0.15) for name in WITH_GAPS})


def seconds_of_mice(frame: pd.DataFrame, count: int) -> float:
    command = ["Rscript", "-e", MICE.format(count=count, formula=FORMULA)]
    rows = frame.to_csv(index=False)
    return float(
        subprocess.run(command, input=rows, text=True, stdout=subprocess.PIPE, check=True).stdout
    )


def table(sizes: list[int], count: int, with_mice: bool) -> Iterator[str]:
    yield from markdown([["Rows", "Imputations", "fedcomp", "Peak memory", "Sums", "mice"]])
    for rows in sizes:
        frame = patients(rows)
        study, start = Study([frame.iloc[site::3] for site in range(3)]), time.process_time()
        result = study.regress(FORMULA, impute=count)
        seconds, terms = time.process_time() - start, result["terms"]
        if any(abs(terms[n]["coef"] - true) > 5 * terms[n]["se"] for n, true in EFFECTS.items()):
            sys.exit("An estimate is wrong.")
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        mice = f"{seconds_of_mice(frame, count):.1f} s" if with_mice else "not run"
        sums = result["who_saw_what"]["calls"]
        yield f"| {rows:,} | {count} | {seconds:.1f} s | {memory:.1f} GB | {sums} | {mice} |"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--imputations", type=int, default=20)
    parser.add_argument("--without-mice", action="store_true")
    options = parser.parse_args()
    with_mice = bool(shutil.which("Rscript")) and not options.without_mice
    lines = table(sorted(options.rows), options.imputations, with_mice)
    with threadpool_limits(1):
        report(lines, "imputation", write=options.write)


if __name__ == "__main__":
    main()
