"""Hidden models on the 569 breast-cancer patients, at three sites of different sizes.

Run `python -m benchmarks.hidden_model`. It fails unless each confusion matrix is exactly the
quantised model's, and its accuracy is within 1% of the original's. CPU is that of all parties and
their processes.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import fedcomp as fc
from benchmarks.measure import measured
from benchmarks.pages import command_line, report
from fedcomp.analytics import Study
from tests.deployment.harness import Deployment

PATIENTS = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
X, Y = PATIENTS.drop(columns="target"), PATIENTS["target"]
SITES = {"north": PATIENTS[:290], "east": PATIENTS[290:470], "south": PATIENTS[470:]}
REACH = 36  # Of the features and weights, as `validate` chooses for 30 features.


def over_grpc(model):
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder), SITES) as running:
        for name, rows in SITES.items():
            rows.to_csv(Path(folder, f"{name}.csv"), index=False)
        running.start_all({name: {"patients": Path(folder, f"{name}.csv")} for name in SITES})
        schema = {"columns": {name: {"type": "number"} for name in PATIENTS}}
        study = Study.remote(running.kit("server"), "patients", schema=schema, min_cell=1)
        with measured() as usage:
            return study.validate(model, "target", hide_model=True), usage


def simulated(model):
    with measured() as usage:
        return Study(SITES, min_cell=1).validate(model, "target", hide_model=True), usage


MODELS = {
    "logistic": ("Logistic, over gRPC", LogisticRegression(), over_grpc),
    "tree": ("Tree of depth 3", DecisionTreeClassifier(max_depth=3, random_state=0), simulated),
}


def validations(names: list[str]) -> Iterator[str]:
    yield "| Model | Confusion matrix | Accuracy (original) | CPU s, in all |"
    yield "| --- " * 4 + "|"
    for title, classifier, run in map(MODELS.get, names):
        model = make_pipeline(StandardScaler(), classifier).fit(X, Y)
        result, usage = run(model)
        expected, accuracy = confusion_matrix(Y, result.quantised.predict(X)), model.score(X, Y)
        if result["confusion"] != expected.tolist() or abs(result["accuracy"] - accuracy) > 0.01:
            sys.exit(f"{title} is wrong: {result['confusion']}, not {expected.tolist()}.")
        accuracies = f"{result['accuracy']:.3f} ({accuracy:.3f})"
        yield f"| {title} | {result['confusion']} | {accuracies} | {usage.cpu_seconds:.0f} |"


@fc.numpy_computation
def confusion(x, label, weights, bias):
    flagged = x @ weights + bias > 0
    cells = [~flagged & ~label, flagged & ~label, ~flagged & label, flagged & label]
    return np.stack([np.sum(cell) for cell in cells])


def scoring(rows: int | None):
    @fc.federated_computation(
        fc.FederatedType(fc.TensorType(np.int32, [rows, 30]), fc.CLIENTS),
        fc.FederatedType(fc.TensorType(np.bool_, [rows]), fc.CLIENTS),
        fc.FederatedType(fc.TensorType(np.int32, [30]), fc.SERVER),
        fc.FederatedType(np.int32, fc.SERVER),
    )
    def score(x, label, weights, bias):
        model = fc.federated_broadcast(weights), fc.federated_broadcast(bias)
        return fc.federated_sum(fc.federated_map(confusion, (x, label, *model)))

    return score


def costs() -> Iterator[str]:
    """Each figure is for a call that finds its keys made."""
    yield "| Rows of each of 3 sites | Declared size | CPU s | CPU ms a row |"
    yield "| --- " * 4 + "|"
    rng, values = np.random.default_rng(0), fc.Bounds(-REACH, REACH)
    bounds = {"x": values, "weights": values, "bias": fc.Bounds(-10 * REACH**2, 10 * REACH**2)}
    policy = fc.Encryption(hide_from_clients=["weights", "bias"], bounds=bounds, max_rows=600)
    weights = rng.integers(-REACH, REACH + 1, 30, np.int32)
    for declared, sizes in ((8, [8, 8]), (None, [0, 16, 160])):
        score = scoring(declared)
        with fc.local_context(fc.fhe_pipeline(policy)):
            for call, rows in enumerate(sizes):
                x = rng.integers(-REACH, REACH + 1, (3, rows, 30), np.int32)
                label = rng.random((3, rows)) < 0.5
                with measured() as usage:
                    found = score(list(x), list(label), weights, 100)
                cells = 2 * label + (x @ weights + 100 > 0)
                if found.tolist() != np.bincount(cells.ravel(), minlength=4).tolist():
                    sys.exit(f"The confusion matrix of {rows} rows a site is wrong.")
                if call:
                    cpu = usage.cpu_seconds
                    yield f"| {rows} | `{declared}` | {cpu:.1f} | {1000 * cpu / (3 * rows):.0f} |"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", choices=[*MODELS, "costs"], help="run one part, and print it")
    options = parser.parse_args()
    write = options.write and not options.only
    if options.only != "costs":
        names = [options.only] if options.only else list(MODELS)
        report(validations(names), "hidden_models", write=write)
    if options.only in (None, "costs"):
        report(costs(), "cost_of_a_row", write=write)


if __name__ == "__main__":
    main()
