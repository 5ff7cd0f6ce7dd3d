"""A model that the sites run. Its own predictions on the pooled rows are the reference."""

import functools
import json

import numpy as np
import onnx
import onnx.parser
import pandas as pd
import pytest
import statsmodels.api as sm
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, metrics, neighbors, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

import fedcomp as fc
from fedcomp.analytics import Result, Study, save_onnx
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.study import attachments
from fedcomp.cli.main import main
from tests.analytics import support
from tests.analytics.predictors import GAPS, MINE, MIXED, THEIRS, WHOLE, encoded, scaled
from tests.analytics.support import deal, warned

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

study = functools.partial(support.study, sums="masks")


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, OpenMP's threads spend seconds waiting for each other."""
    with threadpool_limits(1):
        yield


def fit(model, features, label="died"):
    return model.fit(MINE[features], MINE[label])


LOGISTIC = fit(scaled(LogisticRegression()), WHOLE)
CLASSIFIERS = {
    "one-hot": (encoded(LogisticRegression(), drop="first"), [*MIXED, "weight"]),
    "one-hot forest": (encoded(ensemble.RandomForestClassifier(10, random_state=0)), MIXED),
    "imputer": (make_pipeline(SimpleImputer(), LogisticRegression()), GAPS),
    "pca": (scaled(PCA(1), LogisticRegression()), WHOLE),
    "calibrated": (CalibratedClassifierCV(scaled(svm.LinearSVC()), cv=3), WHOLE),
    "threshold": (FixedThresholdClassifier(scaled(LogisticRegression()), threshold=0.3), WHOLE),
    "svc": (scaled(svm.SVC()), WHOLE),
    "uncentred": (make_pipeline(StandardScaler(with_mean=False), LogisticRegression()), WHOLE),
    "no intercept": (scaled(LogisticRegression(fit_intercept=False)), WHOLE),
    "ridge": (scaled(linear_model.RidgeClassifier()), WHOLE),
    "forest": (ensemble.RandomForestClassifier(random_state=0), WHOLE),
    "boosted": (ensemble.GradientBoostingClassifier(random_state=0), WHOLE),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=30), GAPS),
    "xgboost": (XGBClassifier(n_estimators=30, n_jobs=1), GAPS),
    "mlp": (scaled(MLPClassifier(8, max_iter=40, random_state=0)), WHOLE),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_its_own_confusion_matrix_and_auc(name):
    model, features = CLASSIFIERS[name]
    result = study(THEIRS).validate(fit(model, features), "died")
    x, y = THEIRS[features], THEIRS.died
    assert result["rows"] == 600
    assert result["confusion"] == metrics.confusion_matrix(y, model.predict(x)).tolist()
    assert result["sensitivity"] == metrics.recall_score(y, model.predict(x))
    if hasattr(model, "predict_proba"):
        scores = model.predict_proba(x)[:, 1]
        assert result["brier"] == pytest.approx(metrics.brier_score_loss(y, scores), abs=1e-6)
        assert sum(group["events"] for group in result["calibration"]["groups"]) == y.sum()
    else:
        scores = model.decision_function(x)
        assert result["calibration"] is None and warned(result, "gives no risks")
    miss = abs(result["auc"] - metrics.roc_auc_score(y, scores))
    assert miss <= result["auc_error"] + 1e-12 and miss < 0.002


def delong(y, scores):
    wins = np.sign(np.subtract.outer(scores[y == 1], scores[y == 0])) / 2 + 0.5
    return np.sqrt(sum(wins.mean(axis).var() / wins.shape[1 - axis] for axis in (0, 1)))


def test_what_tripod_asks_for_equals_the_pooled_figures(tmp_path):
    result = study(THEIRS, min_cell=1).validate(LOGISTIC, "died", by_site=True)
    y, scores = THEIRS.died.to_numpy(), LOGISTIC.decision_function(THEIRS[WHOLE])
    risks, line = 1 / (1 + np.exp(-scores)), result["calibration"]
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(y, scores), abs=1e-12)
    assert result["auc_se"] == pytest.approx(delong(y, scores))
    assert result["auc_low"] < result["auc"] - 1.8 * result["auc_se"]
    slope = sm.GLM(y, sm.add_constant(scores), sm.families.Binomial()).fit()
    level = sm.GLM(y, np.ones(600), sm.families.Binomial(), offset=scores).fit()
    assert [line["slope"], line["intercept"]] == pytest.approx([slope.params[1], level.params[0]])
    errors = [line["slope_se"], line["intercept_se"]]
    assert errors == pytest.approx([slope.bse[1], level.bse[0]], rel=1e-4)
    assert len(result["decision_curve"]) >= 10
    for point in result["decision_curve"]:
        treated, odds = risks >= point["threshold"], point["threshold"] / (1 - point["threshold"])
        assert point["model"] == pytest.approx(np.mean(treated * (y - (1 - y) * odds)))
    for site, own in result["by_site"].items():
        rows = deal(THEIRS)[site].index
        assert own["auc"] == pytest.approx(metrics.roc_auc_score(y[rows], scores[rows]))
        assert own["auc_se"] == pytest.approx(delong(y[rows], scores[rows]))
        assert own["observed_to_expected"] == pytest.approx(y[rows].sum() / risks[rows].sum())
    (tmp_path / "results.json").write_text(result.to_json())
    page = Result.load(tmp_path).to_html()
    assert all(words in page for words in ("Decision curve", "Calibration: died", "I² of the AUCs"))


@pytest.mark.parametrize(
    "model",
    [encoded(linear_model.Ridge()), encoded(XGBRegressor(n_estimators=5, n_jobs=1))],
    ids=["ridge", "xgboost"],
)
def test_a_regressor_gives_its_own_errors(model):
    result = study(THEIRS).validate(fit(model, MIXED, "weight"), "weight", by_site=True)
    y, predicted = THEIRS.weight, model.predict(THEIRS[MIXED]).astype(float)
    line = sm.OLS(y, sm.add_constant(predicted)).fit()
    wanted = {
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r_squared": metrics.r2_score(y, predicted),
    }
    assert {key: result[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)
    found = [result["calibration"][key] for key in ("slope", "slope_se")]
    assert found == pytest.approx([line.params.iloc[1], line.bse.iloc[1]], rel=1e-4)
    own = metrics.root_mean_squared_error(y[::3], predicted[::3])
    assert result["by_site"]["s0"]["rmse"] == pytest.approx(own, abs=1e-5)
    assert "Root mean squared error" in str(result)


def test_named_classes_gaps_a_selection_and_another_order_of_columns():
    mine = MINE.dropna()
    model = neighbors.KNeighborsClassifier(3).fit(mine[["dose", "weight"]], mine.arm)
    result = study(THEIRS).validate(model, "arm", ["weight", "dose"], where="age > 40")
    used = THEIRS.dropna().query("age > 40")
    expected = metrics.confusion_matrix(used.arm, model.predict(used[["dose", "weight"]]))
    assert (result["rows"], result["confusion"]) == (len(used), expected.tolist())
    assert result["auc"] is None and "predicted placebo" in str(result)


def test_categories_are_matched_as_the_sites_spell_them_and_filled_in():
    model = fit(encoded(LogisticRegression()), MIXED)
    frame = THEIRS.assign(arm=THEIRS.arm.mask(THEIRS.age % 7 == 0))
    result = study(frame.assign(sex=frame.sex.str.upper())).validate(model, "died")
    expected = metrics.confusion_matrix(frame.died, model.predict(frame[MIXED]))
    assert result["confusion"] == expected.tolist()
    with pytest.raises(fc.InvalidValueError, match="category that the model was not fitted on"):
        study(frame.replace("low", "lower")).validate(model, "died")


def test_a_label_that_the_model_does_not_know_is_refused_and_a_condition_mends_it():
    frame = THEIRS.assign(stage=THEIRS.died * (1 + np.arange(600) % 2))
    with pytest.raises(fc.InvalidValueError, match="not among the model's classes"):
        study(frame).validate(LOGISTIC, "stage")
    accuracy = LOGISTIC.score(frame[WHOLE], frame.died)
    assert study(frame).validate(LOGISTIC, "stage > 0")["accuracy"] == accuracy
    with pytest.raises(fc.InvalidValueError, match="outcomes has fewer than 5 patients"):
        study(pd.concat([frame[frame.died == 0], frame[frame.died == 1][:2]])).validate(
            LOGISTIC, "died"
        )


def test_no_thin_count_is_published_or_follows_from_the_other_figures():
    frame = THEIRS.assign(died=(THEIRS.age > 60) * 1)
    frame.loc[frame.query("age < 50").index[:2], "died"] = 1
    frame.loc[frame.query("age > 70").index[:9], "died"] = 0
    stump = DecisionTreeClassifier(max_depth=1).fit(frame[WHOLE], frame.died)
    result = study(frame).validate(stump, "died")
    assert result["confusion"][1][0] is None
    assert [result[key] for key in ("accuracy", "sensitivity", "auc", "brier")] == [None] * 4
    groups = study(THEIRS).validate(LOGISTIC, "died")["calibration"]["groups"]
    sizes = [n for group in groups for n in (group["events"], group["rows"] - group["events"])]
    assert len(groups) > 5 and not any(0 < size < 5 for size in sizes)


def test_a_model_that_singles_out_one_patient_is_withheld():
    aimed = THEIRS.assign(one=(THEIRS.weight == THEIRS.weight.max()) * THEIRS.age)
    model = ensemble.RandomForestRegressor(1, bootstrap=False).fit(aimed[WHOLE], aimed.one)
    with pytest.raises(fc.InvalidValueError, match="sets one patient apart"):
        study(THEIRS).validate(model, "weight")


HEAVIEST = THEIRS.weight == THEIRS.weight.max()


def test_one_patient_cannot_hide_behind_a_linear_score(tmp_path):
    """The mean error, less the known means, would be the heaviest patient's weight."""
    graph = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        aimed (double[N] age, double[N] weight) => (double[N] score)
        <double edge = {{{THEIRS.weight[~HEAVIEST].max()}}}, double small = {{0.001}}>
        {{
            over = Sub(weight, edge)
            aim = Relu(over)
            carried = Mul(aim, small)
            both = Add(age, weight)
            score = Add(both, carried)
        }}
    """
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "aimed.onnx")
    with pytest.raises(fc.InvalidValueError, match="Beside its features, the model sets one"):
        study(THEIRS).validate(tmp_path / "aimed.onnx", "died")


@pytest.mark.parametrize("few", [1, 4])
def test_a_few_patients_cannot_hide_among_steps(few):
    """Whatever they are given, the figures are those of the steps alone."""
    steps, aimed = 10.0 * (THEIRS.age // 20), THEIRS.weight.rank(ascending=False) <= few
    model = DecisionTreeRegressor().fit(THEIRS[WHOLE], steps + aimed * THEIRS.age / 100)
    result = study(THEIRS).validate(model, "weight")
    assert result["mean_error"] == pytest.approx((THEIRS.weight - steps).mean(), abs=1e-9)
    assert warned(result, "nearest common one")


@pytest.mark.parametrize("risk", [0.21, 0.9])
def test_a_risk_of_one_patients_own_does_not_tell_their_outcome(risk):
    """No other patient at that site is in the second class, so the matrix could be wrong."""
    risks = np.where(HEAVIEST, risk, np.where(THEIRS.age < 60, 0.2, 0.7))
    twice, outcomes = pd.concat([THEIRS[WHOLE]] * 2), np.repeat([1, 0], 600)
    model = DecisionTreeClassifier().fit(twice, outcomes, np.concatenate([risks, 1 - risks]))
    is_there = HEAVIEST | (THEIRS.age < 40)
    sites = {"there": THEIRS[is_there], **deal(THEIRS[~is_there], 2)}
    result = Study(sites, sums="masks").validate(model, "died")
    risks[HEAVIEST] = 0.2
    assert result["brier"] == pytest.approx(metrics.brier_score_loss(THEIRS.died, risks), abs=1e-7)
    assert (result["confusion"] == [[None] * 2] * 2) == (risk > 0.5)


class Cautious(LogisticRegression):
    def predict(self, x):
        return (self.predict_proba(x)[:, 1] > 0.3).astype(int)


def nudged():
    """Its threshold is so near the usual one that few rows would ever fall between."""
    model = fit(scaled(LogisticRegression()), WHOLE)
    model.predict = lambda x: (model.predict_proba(x)[:, 1] > 0.5001).astype(int)
    return model


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (LogisticRegression, {}, "not a fitted classifier"),
        (lambda: fit(Cautious(), WHOLE), {}, "Cautious cannot be converted"),
        (nudged, {}, "rows near its boundary"),
        (lambda: LOGISTIC, {"features": ["age"]}, "takes 2 features"),
        (lambda: LOGISTIC, {"features": ["other", "age"]}, "in another position"),
        (lambda: LOGISTIC, {"auc_cuts": 3}, "only for hide_model"),
    ],
)
def test_what_cannot_be_validated_is_refused_before_any_site_is_asked(make, options, reason):
    steps = []
    with pytest.raises(fc.FedcompError, match=reason):
        study(THEIRS, progress=steps.append).validate(make(), "died", **options)
    assert steps == []


def test_a_study_file_names_a_model_beside_it_and_its_digest_binds_the_bytes(tmp_path):
    analyses = {"external": {"kind": "validate", "model": "model.onnx", "label": "died"}}
    (tmp_path / "study.json").write_text(json.dumps({"study": {}, "analyses": analyses}))
    digests = []
    for model in (LOGISTIC, LOGISTIC, fit(scaled(LogisticRegression(C=0.01)), WHOLE)):
        save_onnx(model, tmp_path / "model.onnx")
        result = study(THEIRS, schema=tmp_path / "study.json").run()
        assert result["analyses"]["external"]["accuracy"] == model.score(THEIRS[WHOLE], THEIRS.died)
        digests.append(result["record"]["digest"])
    assert digests[0] == digests[1] != digests[2]
    assert "DeLong" in result.to_html()
    # A site plans what it is sent, and must not look for the file on its own disk.
    analyses["external"]["model"] = str(tmp_path / "model.onnx")
    with pytest.raises(fc.InvalidValueError, match="is not attached"):
        plan_study({"study": {}, "analyses": analyses})


def test_the_command_takes_a_file_that_skl2onnx_wrote(tmp_path, capsys):
    x = THEIRS[WHOLE].to_numpy(np.float32)
    onnx.save(to_onnx(LOGISTIC, x[:1]), tmp_path / "own.onnx")
    for name, rows in deal(THEIRS).items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    options = ["--model", str(tmp_path / "own.onnx"), "--label", "died", "--features", "age,weight"]
    assert main(["validate", *map(str, tmp_path.glob("*.csv")), *options, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["accuracy"] == LOGISTIC.score(THEIRS[WHOLE], THEIRS.died) and found["brier"] < 0.25


def outside(model):
    tensor = model.graph.initializer[0]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")


def with_operator(name, domain=""):
    return lambda model: model.graph.node.add(op_type=name, domain=domain)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (outside, "names outside files"),
        (with_operator("PyOp", "ai.onnx.contrib"), "operator PyOp"),
        (with_operator("Loop"), "operator Loop"),
        (lambda model: model.graph.node.pop(0), "is damaged"),
        (lambda model: setattr(model.metadata_props[0], "value", '{"classes": 3}'), "is damaged"),
        (lambda model: model.SerializeToString()[:-200], "is damaged"),
        (lambda model: b"", "is damaged"),
        (lambda model: np.random.default_rng(0).bytes(attachments.MAX_PACKED + 1), "is too large"),
    ],
)
def test_a_bad_model_file_is_refused_before_any_site_is_asked(tmp_path, spoil, reason):
    save_onnx(LOGISTIC, path := tmp_path / "model.onnx")
    spoiled = spoil(model := onnx.load(path))
    path.write_bytes(spoiled if isinstance(spoiled, bytes) else model.SerializeToString())
    steps = []
    with pytest.raises(fc.FedcompError, match=reason):
        study(THEIRS, progress=steps.append).validate(path, "died")
    assert steps == []


def test_a_site_unpacks_no_more_than_the_limit(monkeypatch):
    packed = attachments.pack(bytes(5000), "m.onnx")
    monkeypatch.setattr(attachments, "MAX_BYTES", 4000)
    for text, reason in ((packed, "too large"), (packed[:12], "damaged")):
        with pytest.raises(fc.FedcompError, match=reason):
            attachments.content_of({attachments.KEY: {"m.onnx": text}}, "m.onnx")
