"""A model that stays at the server. Its own predictions on the pooled rows are the reference."""

import functools

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, ensemble, linear_model, metrics, neighbors, preprocessing
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

import fedcomp as fc
from fedcomp.analytics.estimators.fitted import Fitted
from fedcomp.analytics.hidden import circuit, grid
from fedcomp.analytics.hidden.models import matrix_of, predicted
from fedcomp.analytics.hidden.quantising import quantise
from fedcomp.analytics.hidden.reading import read_model
from fedcomp.analytics.hidden.steps import Steps
from fedcomp.analytics.hidden.visit import Visit
from fedcomp.compiler.chains import chains_of
from fedcomp.language.flattening import flatten
from tests.analytics import support
from tests.analytics.predictors import MINE, MIXED, THEIRS, encoded, scaled
from tests.analytics.support import warned
from tests.crypto.tfhe.support import run_without_noise

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CANCER = datasets.load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
X, Y = CANCER.drop(columns="target"), CANCER["target"]
IRIS = datasets.load_iris(as_frame=True).frame.sample(frac=1, random_state=0)

study = functools.partial(support.study, sums="masks")


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, OpenMP's threads spend seconds waiting for each other."""
    with threadpool_limits(1):
        yield


def mlp(*layers, **options):
    return scaled(
        MLPClassifier(layers, max_iter=60, learning_rate_init=0.02, random_state=0, **options)
    )


def forest(trees, depth):
    return ensemble.RandomForestClassifier(trees, max_depth=depth, random_state=0)


def tree(depth):
    return DecisionTreeClassifier(max_depth=depth, random_state=0)


class Cautious(LogisticRegression):
    def predict(self, x):
        return (self.predict_proba(x)[:, 1] > 0.49).astype(int)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (ensemble.RandomForestRegressor(2), {}, "cannot be hidden"),
        (neighbors.KNeighborsClassifier(), {}, "cannot be hidden"),
        (scaled(preprocessing.Normalizer(), tree(2)), {}, "a step that is not linear"),
        (scaled(PCA(2), tree(2)), {}, "each feature by itself"),
        (scaled(Cautious()), {}, "does not predict as its parameters say"),
        (tree(2), {"sample": np.ones((4, 2))}, "with 30 columns"),
        (tree(2), {"by_site": True}, "takes no by_site"),
        (forest(30, 3), {}, "30 trees of depth 2 or 18 trees of depth 3 would"),
        (mlp(40), {}, "32 would fit"),
        (mlp(4, activation="tanh"), {}, "relu"),
    ],
)
def test_what_cannot_be_hidden_is_refused_before_any_site_is_asked(model, options, reason):
    steps = []
    with pytest.raises(fc.FedcompError, match=reason):
        sites = study(CANCER, progress=steps.append)
        sites.validate(model.fit(X, Y), "target", hide_model=True, **options)
    assert steps == []


def test_a_model_that_rounding_ruins_is_refused():
    """Its class is the sign of a tiny difference between two features."""
    rng = np.random.default_rng(0)
    before, change = rng.normal(100, 20, 600), rng.normal(0, 0.01, 600)
    frame = pd.DataFrame({"before": before, "after": before + change, "y": change > 0})
    model = linear_model.RidgeClassifier(1e-9).fit(frame[["before", "after"]], frame.y)
    steps = []
    sites = study(frame, progress=steps.append)
    with pytest.raises(fc.InvalidValueError, match="round it too much: on the sample"):
        sites.validate(model, "y", hide_model=True, sample=frame)
    assert steps == []
    with pytest.raises(fc.InvalidValueError, match="round it too much: on made-up rows"):
        sites.validate(model, "y", hide_model=True)
    assert not any("stays at the server" in step for step in steps)


def quantised_for(model, x):
    fitted = Fitted(model)
    spreads = dict(enumerate(map(grid.spread_in, fitted.rows_of(x).T)))
    return quantise(fitted, read_model(fitted, Steps(fitted)), spreads, len(x), False)


@pytest.mark.parametrize(
    ("model", "frame", "bootstraps"),
    [
        (scaled(LogisticRegression()), CANCER, 5),
        (tree(3), CANCER, 18),
        (forest(3, 2), CANCER, 24),
        (ensemble.GradientBoostingClassifier(n_estimators=4, max_depth=2), CANCER, 31),
        (mlp(3, 2), CANCER, 104),
        (scaled(LogisticRegression()), IRIS, 24),
        (tree(2), IRIS, 30),
    ],
    ids=["logistic", "tree", "forest", "boosted", "mlp", "three classes", "tree of three"],
)
def test_the_circuit_is_the_quantised_model_which_is_near_the_original(model, frame, bootstraps):
    x, y = frame.drop(columns="target"), frame["target"].to_numpy()
    quantised = quantised_for(model.fit(x, y), x)
    assert abs(np.mean(quantised.predict(x) == y) - model.score(x, y)) < 0.015
    policy = fc.Encryption(hide_from_clients=["model"], max_rows=600, sums="masks")
    compiled = fc.fhe_pipeline(policy).compile(circuit.computation_for(quantised, 0))
    [made] = [chain.spec.circuit(3) for chain in chains_of(flatten(compiled)) if chain.each]
    x, y = x[:100], y[:100]
    columns = matrix_of(quantised.columns, x.to_numpy())
    points = grid.to_points(columns, quantised.grid.public, quantised.grid.reach)
    clients = [[points[part], y[part]] for part in (slice(0), slice(30), slice(30, None))]
    [found] = run_without_noise(made, clients, quantised.parameters)
    assert found.tolist() == metrics.confusion_matrix(y, quantised.predict(x)).tolist()
    assert made.layout.each.bootstraps == bootstraps


@pytest.mark.parametrize("make", [lambda: tree(3), lambda: forest(2, 2), lambda: mlp(3)])
def test_two_models_of_one_shape_give_the_sites_the_same_program(make):
    other = 1 - Y * (X["mean radius"] < 13)
    first, second = (quantised_for(m, X) for m in (make().fit(X, Y), make().fit(X * 3, other)))
    assert not np.array_equal(first.parameters[0], second.parameters[0])
    assert first.columns == second.columns and np.array_equal(first.grid.public, second.grid.public)
    assert circuit.computation_for(first, 0) == circuit.computation_for(second, 0)


@pytest.fixture
def in_the_clear(monkeypatch):
    """Runs the same computation on the same views, with no keys, which take seconds a row."""
    call = Visit.call

    def unhidden(self, *arguments, hide_from_clients, **policy):
        return call(self, *arguments, **policy)

    monkeypatch.setattr(Visit, "call", unhidden)


GAPPY = THEIRS.assign(arm=THEIRS.arm.mask(THEIRS.age % 7 == 0).mask(THEIRS.age % 11 == 0, "new"))
BOOSTED = {"max_depth": 2, "learning_rate": 0.5}


@pytest.mark.parametrize(
    "last",
    [
        LogisticRegression(),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.3),
        tree(5),
        ensemble.HistGradientBoostingClassifier(max_iter=8, **BOOSTED),
        XGBClassifier(n_estimators=8, n_jobs=1, **BOOSTED),
    ],
    ids=["logistic", "threshold", "tree", "histograms", "xgboost"],
)
def test_one_hot_columns_gaps_and_an_unknown_level(in_the_clear, last):
    model = encoded(last, handle_unknown="ignore").fit(MINE[MIXED], MINE.died)
    result = study(GAPPY).validate(model, "died", hide_model=True)
    rounded = result.quantised.predict(GAPPY)
    assert result["confusion"] == metrics.confusion_matrix(GAPPY.died, rounded).tolist()
    assert np.mean(rounded != model.predict(GAPPY[MIXED])) < 0.02


def test_boosted_trees_send_gaps_their_own_way():
    frame = MINE.assign(died=MINE.died | MINE.dose.isna())
    x = frame[["age", "dose"]]
    for model in (
        ensemble.HistGradientBoostingClassifier(max_iter=4, **BOOSTED),
        XGBClassifier(n_estimators=4, n_jobs=1, **BOOSTED),
    ):
        differs = quantised_for(model.fit(x, frame.died), x).predict(x) != model.predict(x)
        assert differs.mean() < 0.01 and not differs[frame.dose.isna()].any()


def test_a_stump_on_a_skewed_marker_finds_all_of_a_rare_class(in_the_clear):
    marker = np.random.default_rng(0).lognormal(0, 2, 600)
    frame = pd.DataFrame({"marker": marker, "y": marker > np.quantile(marker, 0.98)})
    model = tree(1).fit(frame[["marker"]], frame.y)
    result = study(frame, min_cell=1).validate(model, "y", hide_model=True)
    assert result["confusion"] == [[588, 0], [0, 12]]
    assert max(result["quantisation"]["changed_by_class"]) < 0.02
    assert study(frame).validate(model, "y", hide_model=True)["sensitivity"] == 1


def test_the_rules_apply_to_a_hidden_models_counts(in_the_clear):
    frame = CANCER[["worst radius", "worst texture", "target"]][:90]
    model = scaled(LogisticRegression()).fit(frame.drop(columns="target"), frame.target)
    whole = study(frame, min_cell=1).validate(model, "target", hide_model=True)["confusion"]
    result = study(frame).validate(model, "target", hide_model=True)
    assert 0 < np.min(whole) < 5 and result["accuracy"] is None and warned(result, "suppressed")
    shown = np.array(result["confusion"], float)
    assert np.isnan(shown).sum() >= 2 and np.isnan(shown[np.array(whole) < 5]).all()


def test_the_diagonal_of_a_hidden_models_matrix_does_not_give_its_few_errors(in_the_clear):
    x = np.r_[np.linspace(-3, -1, 30), np.linspace(1, 3, 30)]
    frame = pd.DataFrame({"x": x, "y": (x > 0).astype(int)})
    model = scaled(LogisticRegression()).fit(frame[["x"]], frame.y)
    frame.loc[[10, 50], "y"] = [1, 0]
    result = study(frame).validate(model, "y", hide_model=True)
    assert result["confusion"] == [[None, None], [None, None]]


def test_a_hidden_linear_regressor_gives_its_own_error():
    model = encoded(linear_model.Ridge(), handle_unknown="ignore").fit(MINE[MIXED], MINE.weight)
    result = study(GAPPY).validate(model, "weight", hide_model=True)
    y, own = GAPPY.weight, model.predict(GAPPY[MIXED])
    wanted = [metrics.root_mean_squared_error(y, own), metrics.r2_score(y, own), np.mean(y - own)]
    found = [result[key] for key in ("rmse", "r_squared", "mean_error")]
    assert found == pytest.approx(wanted, abs=1e-6)
    assert result["who_saw_what"]["uploads_in_the_clear"] == 0


@pytest.mark.slow
def test_a_hidden_model_with_real_keys():
    frame = CANCER[["worst radius", "worst texture", "target"]][:30].set_axis([*"rty"], axis=1)
    # One patient's rare flag is 5 standard deviations out, and must not be clipped away.
    frame["rare"] = (np.arange(30) == 4) * 1.0
    x, y = frame.drop(columns="y"), frame["y"]
    model = scaled(LogisticRegression()).fit(x, y)
    result = study(frame, min_cell=1).validate(model, "y", hide_model=True, auc_cuts=1, sample=x)
    quantised, report = result.quantised, result["quantisation"]
    assert result["confusion"] == metrics.confusion_matrix(y, quantised.predict(x)).tolist()
    assert result["accuracy"] == model.score(x, y)
    scores = quantised.whole_scores(x.to_numpy())
    assert abs(result["auc"] - metrics.roc_auc_score(y, scores[:, 0])) <= result["auc_error"] < 0.1
    shifts = np.abs(scores[:, 0] * quantised.unit - model.decision_function(x))
    assert report["largest_score_shift"] == pytest.approx(shifts.max()) and shifts.max() < 0.1
    assert report["changed_predictions"] == np.mean(predicted(scores) != model.predict(x))
    assert (report["sites_learn"], report["clipped_values"]) == ("a linear model", 0)
    assert result["who_saw_what"]["uploads_in_the_clear"] == 0
    assert "colludes with no site" in result.to_html()
