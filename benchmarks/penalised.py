"""A lasso whose strength is chosen by leaving out each of five sites, beside scikit-learn's.

Run `python -m benchmarks.penalised`. It fails unless both choose one strength and agree to 1e-4.
The CPU time is that of all the parties in one process, with masks.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from benchmarks.pages import command_line, report
from benchmarks.shared_model import least_cpu
from fedcomp.analytics import Study

ROWS, TERMS, SITES = 50_000, 20, 5
FOLDS = PredefinedSplit(np.arange(ROWS) % SITES)


def linear(x, y, strengths):
    model = LassoCV(alphas=strengths, cv=FOLDS, tol=1e-7).fit(x, y)
    return model.alpha_, model.coef_


def logistic(x, y, strengths):
    """LogisticRegressionCV holds C, and not the strength, the same for the folds and the whole."""

    def fit(model, rows, strength):
        return model.set_params(C=1 / (strength * len(rows))).fit(x[rows], y[rows])

    losses = np.zeros(len(strengths))
    for train, test in FOLDS.split():
        model = LogisticRegression(l1_ratio=1, solver="saga", warm_start=True, random_state=0)
        for place, strength in enumerate(strengths):
            losses[place] += log_loss(y[test], fit(model, train, strength).predict_proba(x[test]))
    best = strengths[np.argmin(losses)]
    return best, fit(model.set_params(tol=1e-7), np.arange(ROWS), best).coef_[0]


def costs(failures: list[str]) -> Iterator[str]:
    yield "| Model | Strengths | Sums | CPU s | scikit-learn, CPU s | Largest difference |"
    yield "| --- " * 6 + "|"
    rng = np.random.default_rng(0)
    x = scale(rng.normal(size=(ROWS, TERMS)) + rng.normal(size=(ROWS, 1)))
    signal, names = x[:, :5] @ [0.5, -0.4, 0.3, 0.1, -0.05], [f"x{n}" for n in range(TERMS)]
    noisy = signal + rng.logistic(size=ROWS)
    for title, y, peer in (("Linear", noisy, linear), ("Logistic", 1 * (noisy > 1), logistic)):
        frame = pd.DataFrame(x, columns=names).assign(y=y)
        study = Study({f"s{n}": frame[n::SITES] for n in range(SITES)}, sums="masks")
        options = {"label": "y", "features": names, "penalty": "lasso", "folds": "site"}
        result, ours = least_cpu(lambda s=study, o=options: s.regress(**o), repeats=1)
        strengths = [point["strength"] for point in result["penalty"]["path"]["points"]]
        (best, wanted), theirs = least_cpu(peer, x, y, strengths, repeats=1)
        miss = np.abs([result["terms"][name]["coef"] for name in names] - wanted).max()
        if best != result["penalty"]["strength"] or miss > 1e-4:
            failures.append(f"The {title.lower()} lasso differs.")
        sums = result["who_saw_what"]["calls"]
        yield f"| {title} | {len(strengths)} | {sums} | {ours:.1f} | {theirs:.1f} | {miss:.0e} |"


def main() -> None:
    parser = command_line(__doc__)
    write, failures = parser.parse_args().write, []
    with threadpool_limits(1):
        report(costs(failures), "penalised", write=write)
    sys.exit(" ".join(failures) or None)


if __name__ == "__main__":
    main()
