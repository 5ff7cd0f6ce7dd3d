"""Penalised fits and cross-validation, against scikit-learn and R's glmnet 4.1.6."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import linear_model, metrics
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

import fedcomp as fc
from fedcomp.analytics.methods.regress.penalised import quadratic
from fedcomp.analytics.methods.regress.penalised.folds import Folds
from fedcomp.cli.main import main
from tests.analytics.support import deal, patients, warned
from tests.analytics.trials import by_centre, cgd, quick, trial

DIABETES = load_diabetes(as_frame=True, scaled=False).frame
CANCER = load_breast_cancer(as_frame=True).frame
LIVER = "age + sex + log(bili) + albumin + edema + protime + platelet"
INFECTIONS = "infections ~ treat + age + sex + offset(log(days))"
EXACT = {"tol": 1e-12, "max_iter": 100_000}


def liver():
    return quick(by_centre(trial("pbc"), "site"))


def coefficients(result):
    return np.array([term["coef"] for term in result["terms"].values()])


def fit_all(frame, **options):
    """Also gives the standardised features, the label, and the folds that the sites drew."""
    sites, drawn, dealt = deal(frame), {}, Folds._dealt

    def noting(self, rows):
        drawn[self.count, rows.site] = dealt(self, rows)
        return drawn[self.count, rows.site]

    with mock.patch.object(Folds, "_dealt", noting):
        result = quick(sites).regress("target", [*frame.columns.drop("target")], **options)
    assert result["who_saw_what"]["calls"] <= 40
    pooled, count = pd.concat(sites.values()), result.get("cross_validation", {}).get("folds")
    folds = count and np.concatenate([drawn[count, site] for site in sites])
    return result, scale(pooled.drop(columns="target")), pooled.target.to_numpy(), folds


def assert_equals_in_sds(result, frame, model):
    found = coefficients(result)[1:] * frame.drop(columns="target").std(ddof=0).to_numpy()
    np.testing.assert_allclose(found, model.coef_.ravel(), atol=1e-5)
    assert ((found == 0) == (model.coef_.ravel() == 0)).all()


@pytest.mark.parametrize("mix", [1, 0.3])
def test_a_linear_fit_equals_scikit_learns(mix):
    result, x, y, _ = fit_all(DIABETES, penalty="elasticnet", mix=mix, strength=0.5)
    model = linear_model.ElasticNet(0.5, l1_ratio=mix, **EXACT).fit(x, y)
    assert_equals_in_sds(result, DIABETES, model)


@pytest.mark.parametrize(("penalty", "mix"), [("lasso", 1), ("elasticnet", 0.5), ("ridge", 0)])
def test_a_logistic_fit_of_thirty_correlated_terms_equals_scikit_learns(penalty, mix):
    result, x, y, _ = fit_all(CANCER, penalty=penalty, strength=0.03)
    options = {"C": 1 / (0.03 * len(y)), "l1_ratio": mix, "solver": "saga", "random_state": 0}
    model = linear_model.LogisticRegression(**options, tol=1e-9, max_iter=100_000).fit(x, y)
    assert_equals_in_sds(result, CANCER, model)
    for term in result["terms"].values():
        assert [term[key] for key in ("se", "low", "high", "p", "odds_low")] == [None] * 5
    assert not {"lr_test", "auc", "log_likelihood"} & {*result} and not result["covariance"]


@pytest.mark.parametrize(
    ("study", "formula", "options", "wanted"),
    [
        (
            lambda: quick(deal(DIABETES)),
            "target ~ age + sex + bmi + bp + s1 + s2 + s3 + s4 + s5 + s6",
            {"penalty": "lasso", "strength": 1},
            "-235.5446 0 -18.67617 5.626745 1.019786 -0.1399798 0 -0.8222226 0 46.80139 0.2230953",
        ),
        (
            liver,
            f"died ~ {LIVER}",
            {"penalty": "elasticnet", "strength": 0.05},
            "-6.708191 0.02912751 0.07531956 0.7489706 -0.1430465 0.6543322 0.4365813 0",
        ),
        (
            lambda: quick(deal(cgd())),
            INFECTIONS,
            {"penalty": "lasso", "strength": 0.04, "model": "poisson"},
            "-5.558303 -0.9009155 -0.02074446 0",
        ),
        (
            liver,
            f"Surv(time, died) ~ {LIVER} + strata(site)",
            {"penalty": "lasso", "strength": 0.04, "ties": "breslow"},
            # With the columns scaled beforehand, and epsnr = 1e-15: else glmnet stops short.
            "0.024990225 0 0.75272487 -0.6399169 0.81198949 0.24413061 -1.8836428e-05",
        ),
    ],
)
def test_fits_equal_glmnets(study, formula, options, wanted):
    found = coefficients(study().regress(formula, **options))
    np.testing.assert_allclose(found, np.array(wanted.split(), float), rtol=1e-5)


def test_the_choice_of_a_strength_equals_glmnets():
    options = {"strength": [0.001, 0.1, 0.05, 0.02, 0.01], "folds": "site", "one_se": True}
    penalty = liver().regress(f"died ~ {LIVER}", penalty="lasso", **options)["penalty"]
    points = pd.DataFrame(penalty["path"]["points"])
    np.testing.assert_allclose(
        points.deviance, [1.094119, 0.99825, 0.96366, 0.9597906, 0.9619346], 1e-5
    )
    np.testing.assert_allclose(
        points.se, [0.0204809, 0.01423666, 0.01744426, 0.02248296, 0.02880466], 1e-4
    )
    assert [*points.terms] == [3, 4, 6, 6, 7]
    assert (penalty["path"]["best"], penalty["strength"]) == (0.01, 0.02)


def test_a_whole_path_equals_scikit_learns_on_the_same_folds():
    result, x, y, folds = fit_all(DIABETES, penalty="lasso", folds=5)
    points = pd.DataFrame(result["penalty"]["path"]["points"])
    assert len(points) > 30 and points.terms[0] == 0 < points.terms[1]
    model = linear_model.LassoCV(alphas=points.strength, cv=PredefinedSplit(folds), **EXACT)
    errors = np.average(model.fit(x, y).mse_path_, axis=1, weights=np.bincount(folds))
    np.testing.assert_allclose(points.deviance, errors, 1e-5)
    assert result["penalty"]["strength"] == model.alpha_
    assert_equals_in_sds(result, DIABETES, model)
    predicted = cross_val_predict(linear_model.Lasso(model.alpha_, **EXACT), x, y, cv=model.cv)
    found = result["cross_validation"]
    wanted = {
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r_squared": metrics.r2_score(y, predicted),
    }
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, 1e-5)
    line = {"slope": np.polyfit(predicted, y, 1)[0], "intercept": np.mean(y - predicted)}
    assert found["calibration"] == pytest.approx(line, abs=1e-4)
    assert "a little optimistic" in str(result)


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"folds": 10}, {"C": np.inf}),
        ({"folds": "site"}, {"C": np.inf}),
        ({"folds": 5, "penalty": "ridge", "strength": 0.01}, {}),
    ],
)
def test_out_of_fold_risks_equal_scikit_learns_on_the_same_folds(options, model):
    result, x, y, folds = fit_all(CANCER.iloc[:, [1, 3, 4, 5, 8, -1]], **options)
    odds = np.zeros(len(y))
    for train, test in PredefinedSplit(folds).split():
        settings = {"C": 100 / len(train), "solver": "newton-cholesky", **model, **EXACT}
        fitted = linear_model.LogisticRegression(**settings).fit(x[train], y[train])
        odds[test] = fitted.decision_function(x[test])
    found, risks = result["cross_validation"], 1 / (1 + np.exp(-odds))
    assert found["deviance"] == pytest.approx(2 * metrics.log_loss(y, risks), 1e-5)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, risks), 1e-5)
    assert abs(found["auc"] - metrics.roc_auc_score(y, risks)) <= found["auc_error"] < 0.005
    binomial = sm.families.Binomial()
    line = {
        "slope": sm.GLM(y, sm.add_constant(odds), binomial).fit().params[1],
        "intercept": sm.GLM(y, np.ones(len(y)), binomial, offset=odds).fit().params[0],
    }
    assert found["calibration"] == pytest.approx(line, abs=1e-4)
    assert "optimistic" not in str(result)
    assert ("by_site" in found) == (options["folds"] == "site")
    for fold, site in enumerate(found.get("by_site", {}).values()):
        pair = y[folds == fold], risks[folds == fold]
        wanted = [len(pair[0]), 2 * metrics.log_loss(*pair), metrics.roc_auc_score(*pair)]
        assert [*site.values()] == pytest.approx(wanted, 1e-5)


@pytest.mark.slow
def test_the_default_search_on_nearly_separable_data_takes_few_sums():
    result, *_ = fit_all(CANCER, penalty="lasso", folds=5)
    path = result["penalty"]["path"]
    assert path["points"][-1]["strength"] < path["best"] <= path["one_se"]
    given, *_ = fit_all(CANCER, penalty="lasso", strength=path["best"])
    np.testing.assert_allclose(coefficients(result), coefficients(given), 1e-6)


@pytest.mark.slow
def test_counts_and_times_are_cross_validated_as_statsmodels_and_r_do():
    sites, deviance = deal(cgd()), 0
    pooled = pd.concat(sites.values())
    for rows in sites.values():
        rest, family = pooled.drop(rows.index), sm.families.Poisson()
        model = sm.GLM.from_formula(
            "infections ~ treat + age + sex", rest, family=family, exposure=rest.days
        )
        deviance += family.deviance(rows.infections, model.fit().predict(rows, exposure=rows.days))
    result = quick(sites).regress(INFECTIONS, model="poisson", folds="site")
    assert result["cross_validation"]["deviance"] == pytest.approx(deviance / len(pooled), 1e-5)
    result = liver().regress(f"Surv(time, died) ~ {LIVER} + strata(site)", folds="site")
    assert result["cross_validation"]["deviance"] == pytest.approx(2.735482, 1e-5)


def test_each_sites_own_intercept_is_not_shrunk():
    pooled = DIABETES.assign(target=DIABETES.target + 50 * (np.arange(len(DIABETES)) % 3))
    formula = "target ~ bmi + bp + s5 + s4 + site"
    result = quick(deal(pooled)).regress(formula, penalty="lasso", strength=3)
    x = pooled[["bmi", "bp", "s5", "s4"]]
    table = (x / x.std(ddof=0)).assign(y=pooled.target)
    table -= table.groupby(np.arange(len(table)) % 3).transform("mean")
    model = linear_model.Lasso(3, **EXACT).fit(table.drop(columns="y"), table.y)
    np.testing.assert_allclose(coefficients(result) * x.std(ddof=0), model.coef_, atol=1e-6)


def test_the_solver_meets_the_conditions_for_a_minimum_and_no_problem_moves_another():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 30, 1)) + 10 ** rng.uniform(-3, 0, (40, 1, 1)) * rng.normal(
        size=(40, 30, 12)
    )
    hessian = np.einsum("bni,bnj->ijb", x, x) / 30
    pull = np.einsum("bni,bn->ib", x, rng.normal(size=(40, 30))) / 30
    lasso = np.outer(np.arange(12) > 0, 10 ** rng.uniform(-5, -1, 40))
    at = quadratic.minimise(hessian, pull, lasso, np.zeros((12, 40)))
    gradient = pull - np.einsum("ijb,jb->ib", hessian, at)
    assert (np.abs(gradient) <= lasso + 1e-9).all()
    np.testing.assert_allclose(gradient[at != 0], (lasso * np.sign(at))[at != 0], atol=1e-9)
    alone = quadratic.minimise(hessian[..., :1], pull[:, :1], lasso[:, :1], np.zeros((12, 1)))
    assert (alone == at[:, :1]).all()


def with_events(count):
    return patients().assign(died=lambda rows: 1 * (rows.index < count))


def test_no_fold_has_few_events():
    result = quick(deal(with_events(36))).regress("died ~ age + arm", penalty="lasso")
    assert result["penalty"]["path"]["folds"] == 5
    for options in ({}, {"penalty": "lasso", "strength": 0.01}):
        result = quick(deal(with_events(36))).regress("died ~ age + arm", folds=10, **options)
        assert "cross_validation" not in result and warned(result, "Use fewer folds")
    with pytest.raises(fc.FedcompError, match="fewer than 5 patients.*Give --strength"):
        quick(deal(with_events(12))).regress("died ~ age + arm", penalty="lasso")


def test_a_patients_rows_are_in_one_fold():
    once = patients(60)
    twice = pd.concat([once, once]).rename_axis("patient").reset_index()
    sites = {f"s{site}": rows for site, rows in twice.groupby(twice.patient % 3)}
    dealt, seen = Folds._dealt, []

    def noting(self, rows):
        seen.append(dealt(self, rows))
        return seen[-1]

    with mock.patch.object(Folds, "_dealt", noting):
        quick(sites, {"id": "patient"}).regress("died ~ age", folds=3)
    assert seen and all((folds[:20] == folds[20:]).all() for folds in seen)


def test_a_thin_site_is_left_out_with_another():
    frame = patients()
    sites = {**deal(frame[3:]), "a": frame[:3]}
    result = quick(sites).regress("died ~ age", folds="site")
    assert [*result["cross_validation"]["by_site"]] == ["a and s0", "s1", "s2"]


def test_a_term_that_only_one_site_informs_is_not_cross_validated():
    sites = deal(patients())
    sites["s0"] = sites["s0"].assign(arm=lambda rows: rows.arm.replace("low", "other"))
    result = quick(sites).regress("died ~ age + arm", folds="site")
    assert "cross_validation" not in result and warned(result, "arm=other is in only one fold")
    sites = {
        n: rows.assign(beds=i + 0.5, staff=i * i + 0.5) for i, (n, rows) in enumerate(sites.items())
    }
    result = quick(sites).regress("died ~ age + beds + staff", folds="site")
    assert "cross_validation" not in result and warned(result, "collinear")


def test_separation_without_one_fold_leaves_the_auc_and_no_deviance():
    frame = patients()
    rare = [*frame.index[frame.died == 0][:20], frame.index[frame.died == 1][0]]
    result = quick(deal(frame.assign(rare=1 * frame.index.isin(rare)))).regress(
        "died ~ age + rare", folds=5
    )
    found = result["cross_validation"]
    assert found["deviance"] is None and "calibration" not in found and 0.6 < found["auc"] < 0.8
    assert warned(result, "separate the outcomes") and result["who_saw_what"]["calls"] <= 40


def test_a_lasso_that_keeps_one_trait_does_not_give_away_its_few_survivors():
    frame = patients().assign(trait=lambda rows: 1 * (rows.index < 60))
    frame["died"] = 1 * np.where(frame.trait, frame.index > 1, frame.index % 5 == 0)
    study = quick(deal(frame))
    assert study.regress("died ~ trait + age", penalty="ridge", strength=0.1)["terms"]["trait"][
        "coef"
    ]
    result = study.regress("died ~ trait + age", penalty="lasso", strength=0.1, folds=3)
    assert [*coefficients(result)] == [None] * 3 and "cross_validation" not in result


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"folds": 1}, "from 2 to 20, or site"),
        ({"folds": 2.5}, "a whole number or text"),
        ({"strength": 1}, "need --penalty"),
        ({"penalty": "lasso", "mix": 0.5}, "for --penalty elasticnet"),
        ({"penalty": "elasticnet", "mix": 2}, "from 0 to 1"),
        ({"penalty": "lasso", "strength": 0}, "positive numbers"),
        ({"penalty": "lasso", "strength": 1, "one_se": True}, "only one is given"),
        ({"penalty": "lasso", "se": "HC0"}, "takes no --se"),
        ({"folds": 5, "se": "cluster:dose"}, "would split the clusters of dose"),
        ({"folds": 5, "weights": "age"}, "takes no --weights"),
        ({"folds": 5, "model": "ordinal"}, "takes a linear, logistic"),
        ({"folds": 5, "formula": "died ~ age + (1 | site)"}, "no random effects"),
        ({"penalty": "lasso", "formula": "Surv(age, died) ~ arm"}, r"needs strata\(site\)"),
    ],
)
def test_what_is_not_supported_is_refused(options, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        quick(deal(patients())).regress(**{"formula": "died ~ age", **options})


@pytest.mark.slow
def test_the_command_reports_the_path(tmp_path, capsys):
    for site, rows in deal(patients()).items():
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    words = ["regress", *map(str, tmp_path.glob("*.csv")), "--formula", "died ~ age + arm + sex"]
    words += ["--penalty", "lasso", "--strength", "0.1,0.02,0.001", "--folds", "3"]
    assert main([*words, "--report", str(tmp_path / "report.html"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["penalty"]["path"]["points"]) == 3
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Choice of the strength" in page and "no intervals or P values" in page
    assert "Characteristics" in page and "Odds ratio (95% CI)" not in page
