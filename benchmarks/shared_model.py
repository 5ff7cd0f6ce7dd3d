"""What a shared model costs a site on 100,000 rows, beside the model's own `predict`.

Run `python -m benchmarks.shared_model`. It fails unless each model gives its own predictions.
Loading a model is paid once for each study, so it is shown apart.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from benchmarks.pages import command_line, report
from fedcomp.analytics.estimators.converting import to_onnx
from fedcomp.analytics.estimators.fitted import Fitted
from fedcomp.analytics.methods.validate.onnx_model import read_model

ROWS, FITTED_ON = 100_000, 2000
NUMBERS = [f"x{place}" for place in range(20)]


def models():
    columns = make_column_transformer((OneHotEncoder(), ["arm"]), (StandardScaler(), NUMBERS))
    yield "Logistic", make_pipeline(StandardScaler(), linear_model.LogisticRegression()), NUMBERS
    yield "One-hot, logistic", make_pipeline(columns, linear_model.LogisticRegression()), None
    yield "Default forest", ensemble.RandomForestClassifier(random_state=0), NUMBERS
    yield "Gradient boosting", ensemble.GradientBoostingClassifier(), NUMBERS
    yield "Histogram boosting", ensemble.HistGradientBoostingClassifier(), NUMBERS
    yield "XGBoost", XGBClassifier(n_jobs=1), NUMBERS
    yield "MLP", make_pipeline(StandardScaler(), MLPClassifier(early_stopping=True)), NUMBERS


def least_cpu(work, *arguments, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work(*arguments)
        times.append(time.process_time() - start)
    return result, min(times)


def load(content, columns):
    model = read_model.__wrapped__(content, "model")
    model.predict([column[:1] for column in columns])
    return model


def costs(failures: list[str]) -> Iterator[str]:
    yield "| Model | `predict`, CPU s | At a site | Ratio | Loading |"
    yield "| --- " * 5 + "|"
    x, y = make_classification(ROWS + FITTED_ON, len(NUMBERS), n_informative=10, random_state=0)
    frame = pd.DataFrame(x.round(3), columns=NUMBERS)
    frame["arm"] = np.random.default_rng(0).choice(["placebo", "low", "high"], len(frame))
    for title, model, names in models():
        table = frame[names or frame.columns]
        fitted, table = Fitted(model.fit(table[:FITTED_ON], y[:FITTED_ON])), table[FITTED_ON:]
        columns = [np.ascontiguousarray(c) for c in fitted.columns(fitted.rows_of(table))]
        copy, loading = least_cpu(load, to_onnx(fitted), columns, repeats=1)
        (expected, own), (found, ours) = (
            least_cpu(model.predict, table),
            least_cpu(copy.predict, columns),
        )
        if wrong := np.count_nonzero(found.values != expected):
            failures.append(f"{title} differs on {wrong} rows.")
        yield f"| {title} | {own:.3f} | {ours:.3f} | {ours / own:.1f} | {loading:.2f} |"


def main() -> None:
    parser = command_line(__doc__)
    write, failures = parser.parse_args().write, []
    with threadpool_limits(1):
        report(costs(failures), "shared_models", write=write)
    sys.exit(" ".join(failures) or None)


if __name__ == "__main__":
    main()
