"""The options of `regress`, under the default limits, against R 4.5 and statsmodels."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.outliers_influence import variance_inflation_factor
from statsmodels.tools.numdiff import approx_fprime

import fedcomp as fc
from fedcomp.analytics import Result
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.cli.main import main
from tests.analytics.support import deal, patients, warned
from tests.analytics.test_families import GRADES, column, graded
from tests.analytics.test_ordinary_studies import study_of, trial
from tests.analytics.trials import assert_terms, by_centre, quick
from tests.approval.support import SITES, Hospitals

ADJUSTED = "y ~ t + risk + age + gender"
STUDY = {
    "study": {"sites": ["a", "b", "c"]},
    "columns": {"arm": {"levels": ["placebo", "drug"]}},
    "analyses": {
        "plain": {"kind": "regress", "formula": "died ~ arm + age"},
        "weighted": {"kind": "regress", "formula": "Surv(days, died) ~ arm", "iptw": "arm ~ age"},
    },
}


def logistic(formula, rows, **options):
    robust = {"cov_type": "HC0"} if options else {}
    return smf.glm(formula, rows, family=sm.families.Binomial(), **options).fit(tol=1e-14, **robust)


def pair(estimate):
    return [estimate["coef"], estimate["se"]]


def reopened(result, folder):
    """The text of the saved results, on one line, once their page has been drawn."""
    (folder / "results.json").write_text(result.to_json())
    again = Result.load(folder)
    assert "<table" in again.to_html()
    return " ".join(again.to_text().split())


def test_an_option_counts_for_an_approval_only_once_it_is_given():
    def digest(**options):
        weighted = STUDY["analyses"]["weighted"] | options.pop("weighted", {})
        analyses = {"plain": STUDY["analyses"]["plain"] | options, "weighted": weighted}
        return plan_study({**STUDY, "analyses": analyses}).digest

    before_the_options = "3829db138cc8eb751aedc8431d452378ec9d7bc5abc9c451de526186cc2f0744"
    assert digest() == digest(crude=False, subgroups=[]) == before_the_options
    changes = [{}, {"crude": True}, {"weights": "age"}, {"weights": "w"}]
    changes += [{"subgroups": [text]} for text in ("age>60", "age>61")]
    changes += [{"weighted": own} for own in ({"estimand": "att"}, {"trim": 0.01}, {"trim": 0.02})]
    changes += [{"marginal": "arm"}, {"marginal": "age"}]
    assert len({digest(**change) for change in changes}) == len(changes)


def test_likelihood_ratio_and_inflation_of_a_logistic_model(tmp_path):
    result = study_of("indo_rct", ADJUSTED).regress(ADJUSTED)
    wanted = smf.logit(ADJUSTED, trial("indo_rct")).fit(disp=0)
    test = result["lr_test"]
    assert [test["statistic"], test["dof"], test["p"]] == pytest.approx(
        [wanted.llr, 4, wanted.llr_pvalue]
    )
    inflation = [term.get("vif") for term in result["terms"].values()]
    assert inflation == pytest.approx([None, 1.010947541, 1.058671796, 1.038937512, 1.019978217])
    assert "Largest variance inflation 1.06 (risk)" in reopened(result, tmp_path)


def test_likelihood_ratio_and_inflation_of_a_cox_model():
    formula = "Surv(time, died) ~ age + log(bili) + albumin + strata(site)"
    result = study_of("pbc", formula).regress(formula)
    assert result["lr_test"]["statistic"] == pytest.approx(208.7670376)
    assert column(result, "vif") == pytest.approx([1.019376634, 1.047896235, 1.036932691])


def test_likelihood_ratio_and_inflation_of_a_linear_model_within_sites():
    rows = graded().dropna()
    result = quick(by_centre(rows, "site")).regress("age ~ dose + died + site")
    wanted = smf.ols("age ~ site + dose + died", rows).fit()
    statistic, _, dof = wanted.compare_lr_test(smf.ols("age ~ site", rows).fit())
    assert [result["lr_test"][key] for key in ("statistic", "dof")] == pytest.approx(
        [statistic, dof]
    )
    means = rows.groupby("site")[["dose", "died"]].transform("mean").to_numpy()
    inflation = variance_inflation_factor(wanted.model.exog[:, 3:] - means, 0)
    assert column(result, "vif") == pytest.approx([inflation] * 2)


@pytest.mark.parametrize("model", ["ordinal", "multinomial", "negbin"])
@pytest.mark.parametrize("sites", ["", " + site"])
def test_the_likelihood_ratio_is_against_a_fit_without_the_terms(model, sites):
    rows = graded().assign(one=1)
    if model == "negbin":
        rows["code"] *= np.random.default_rng(0).poisson(3, len(rows))
    study = quick(by_centre(rows, "site"))
    result = study.regress(f"code ~ age{sites}", model=model)
    null = study.regress("code ~ one", model=model, site_effects=True) if sites else None
    if null:
        smaller = null["log_likelihood"]
    elif model == "negbin":
        smaller = smf.negativebinomial("code ~ 1", rows).fit(disp=0, gtol=1e-7).llf
    else:
        smaller = np.log(rows.code.map(rows.code.value_counts(normalize=True))).sum()
    assert result["lr_test"]["statistic"] == pytest.approx(2 * (result["log_likelihood"] - smaller))


def weighted(sigma=1.0):
    rows = patients()
    return rows.assign(w=40 * np.random.default_rng(5).lognormal(0, sigma, len(rows)))


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_sampling_weights_have_robust_errors_and_no_likelihood_ratio(tmp_path):
    rows = weighted()
    result = quick(deal(rows)).regress("died ~ arm + age", weights="w", crude=True)
    wanted = logistic("died ~ arm + age", rows, var_weights=rows.w)
    assert_terms(result, wanted.params, wanted.bse)
    crude = logistic("died ~ age", rows, var_weights=rows.w)
    assert pair(result["crude"]["age"]) == pytest.approx([crude.params.age, crude.bse.age])
    overall = wanted.wald_test(np.eye(4)[1:], scalar=True).statistic
    assert "lr_test" not in result and result["wald_test"]["statistic"] == pytest.approx(overall)
    assert "weighted by w, as sampling weights" in reopened(result, tmp_path)


@pytest.mark.parametrize("model", ["ordinal", "multinomial", "negbin"])
def test_whole_weights_give_the_estimates_of_repeated_rows(model):
    rows = graded(150).assign(w=lambda rows: 1 + rows.index % 4)
    if model == "negbin":
        rows["code"] *= np.random.default_rng(0).poisson(3, len(rows))
    result = quick(deal(rows)).regress("code ~ age", model=model, weights="w")
    repeated = quick(deal(rows.loc[rows.index.repeat(rows.w)])).regress("code ~ age", model=model)
    assert column(result, "coef") == pytest.approx(column(repeated, "coef"))


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (lambda r: r.w.where(r.index != 7, 1e5), "Nearly all the weight"),
        (lambda r: r.w.where((r.sex == "f") | (r.index < 6), 1e-3), "Nearly all the weight"),
        (lambda r: 1.0 + (r.index == 7), "equal but for fewer than 5"),
        (lambda r: r.w.where(r.sex == "f", 2.5 - (r.index < 6)), "equal but for fewer than 5"),
        (lambda r: r.w.where(r.index != 7, 0), "Weights are positive"),
    ],
)
def test_weights_cannot_single_out_a_few_patients(weights, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        quick(deal(weighted().assign(w=weights))).regress("age ~ sex", weights="w")


def test_crude_estimates_are_on_the_same_patients_and_share_their_sums(tmp_path):
    rows = patients()
    result = quick(deal(rows)).regress("died ~ arm + age * dose", crude=True, per={"age": 10})
    assert [*result["crude"]] == ["arm=low", "arm=placebo", "age", "dose"]
    arm, age = (logistic(f"died ~ {term}", rows.dropna()) for term in ("arm", "I(age / 10)"))
    assert pair(result["crude"]["arm=low"]) == pytest.approx([arm.params.iloc[1], arm.bse.iloc[1]])
    assert pair(result["crude"]["age"]) == pytest.approx([age.params.iloc[1], age.bse.iloc[1]])
    assert result["who_saw_what"]["calls"] <= 13
    assert "Crude odds ratio" in reopened(result, tmp_path)
    assert result.to_frame().crude_coef.count() == 4


def test_a_crude_estimate_does_not_give_away_a_thin_cell():
    rows = patients()
    rows = rows.drop(rows.query("arm == 'high' and died == 1").index[3:])
    result = quick(deal(rows)).regress("died ~ arm + age", crude=True)
    assert [own["coef"] is None for own in result["crude"].values()] == [True, True, False]
    assert None not in column(result, "coef") and warned(result, "Figures are suppressed")


def test_subgroups_equal_r(tmp_path):
    result = study_of("indo_rct", "y t gender").regress("y ~ t", subgroups=["gender"])
    found = result["subgroups"]["gender"]
    ratios = [level["odds_ratio"] for level in found["levels"].values()]
    assert [*ratios, found["p"]] == pytest.approx([0.453989, 0.672316, 0.520537], abs=1e-6)
    assert found["levels"]["2_male"]["arms"]["1"] == {"rows": 66, "events": 7}
    assert "2_male 7/66 9/60 0.67 (0.23 to 1.93)" in reopened(result, tmp_path)
    [document] = result.documents.values()
    assert "Subgroups: t" in [each.title for each in document.figures]


def test_adjusted_subgroups_keep_the_patients_who_lack_the_column(tmp_path):
    rows = patients(600)
    study = quick(deal(rows))
    result = study.regress("died ~ arm + age + sex", subgroups=["dose>1", "sex"])
    assert result["terms"] == study.regress("died ~ arm + age + sex")["terms"]
    assert result["who_saw_what"]["calls"] <= 15
    rows["part"] = np.where(rows.dose.isna(), 2, rows.dose > 1)
    wanted = logistic("died ~ arm * C(part) + age + sex", rows)
    found = result["subgroups"]["dose>1"]
    assert [*found["levels"]] == ["dose<=1", "dose>1", "(missing)"]
    effect = wanted.t_test("arm[T.placebo] + arm[T.placebo]:C(part)[T.1] = 0")
    own = found["levels"]["dose>1"]["terms"]["arm=placebo"]
    assert pair(own) == pytest.approx([effect.effect.item(), effect.sd.item()])
    test = "arm[T.low]:C(part)[T.1] = 0, arm[T.placebo]:C(part)[T.1] = 0"
    assert found["p"] == pytest.approx(wanted.wald_test(test, scalar=True).pvalue)
    assert "Subgroups: arm: placebo" in reopened(result, tmp_path)


def test_subgroups_of_a_number_in_a_cox_model():
    formula = "Surv(time, died) ~ age + log(bili) + strata(site)"
    result = study_of("pbc", formula, "sex").regress(formula, subgroups="sex", per={"age": 10})
    wanted = smf.phreg(
        "time ~ sex + np.log(bili) + sex:I(age / 10)",
        trial("pbc"),
        "died",
        strata="site",
        ties="efron",
    ).fit()
    found = [pair(level) for level in result["subgroups"]["sex"]["levels"].values()]
    np.testing.assert_allclose(found, np.array([wanted.params, wanted.bse]).T[-2:], rtol=1e-6)


def test_a_thin_subgroup_does_not_follow_from_the_whole_and_the_others():
    rows = patients(600).assign(t=lambda rows: 1 * (rows.sex == "m"))
    rows = rows.drop(rows.query("arm == 'high' and t == 1 and died == 1").index[3:])
    result = quick(deal(rows)).regress("died ~ t", subgroups=["arm"])
    levels = result["subgroups"]["arm"]["levels"]
    hidden = [name for name, level in levels.items() if level["coef"] is None]
    assert result["terms"]["t"]["coef"] is not None and len(hidden) == 2 and "high" in hidden
    assert [levels[name]["arms"]["1"].get("events") for name in hidden] == [None, None]
    assert result["subgroups"]["arm"]["p"] is None


@pytest.mark.parametrize(("outcome", "few"), [("dose", "t == 0"), ("died", "t == 1 and died == 1")])
def test_an_adjusted_subgroup_needs_enough_patients_and_events_in_each_arm(outcome, few):
    rows = patients(600).assign(t=lambda rows: 1 * (rows.sex == "m"))
    rows = rows.drop(rows.query(f"arm == 'high' and {few}").index[3:])
    result = quick(deal(rows)).regress(f"{outcome} ~ t + age", subgroups=["arm"])
    found = result["subgroups"]["arm"]
    assert [level["coef"] is None for level in found["levels"].values()] == [True, False, False]
    assert found["interaction"]["dof"] == 1


def test_standardised_risks_equal_r(tmp_path):
    result = study_of("indo_rct", ADJUSTED).regress(ADJUSTED, marginal="t")
    found = [result["marginal"][key] for key in ("difference", "se", "ratio")]
    assert found == pytest.approx([-0.083124, 0.027048, 0.518579], abs=1e-6)
    assert "-8.3 (-13.6 to -3.0) 0.52" in reopened(result, tmp_path).replace("−", "-")


@pytest.mark.parametrize(
    ("model", "formula", "family"),
    [
        ("logistic", "died ~ arm * age + site", sm.families.Binomial()),
        ("linear", "age ~ arm * sex + died + site", sm.families.Gaussian()),
        ("poisson", "code ~ arm + age", sm.families.Poisson()),
    ],
)
def test_standardised_means_equal_the_delta_method_on_the_pooled_fit(model, formula, family):
    rows = graded()
    study = quick(by_centre(rows, "site"))
    found = study.regress(formula, model=model, marginal="arm", reference={"arm": "placebo"})
    wanted, found = smf.glm(formula, rows, family=family).fit(tol=1e-14), found["marginal"]

    copies = pd.concat([rows.assign(arm=arm) for arm in found["means"]], ignore_index=True)
    designs = smf.glm(formula, copies).exog.reshape(3, len(rows), -1)

    def means(params):
        return family.link.inverse(designs @ params).mean(axis=1)

    at, covariance = wanted.params.to_numpy(), wanted.cov_params().to_numpy()
    middle, slopes = means(at), approx_fprime(at, means, 1e-6, centered=True)
    assert [*found["means"]] == ["placebo", "high", "low"]
    contrasts = [slopes[2], slopes[2] - slopes[0], slopes[2] / middle[2] - slopes[0] / middle[0]]
    own, against = found["means"]["low"], found["contrasts"]["low"]
    assert [own["mean"], against["ratio"]] == pytest.approx([middle[2], middle[2] / middle[0]])
    assert [own["se"], against["se"], against["log_ratio_se"]] == pytest.approx(
        [np.sqrt(each @ covariance @ each) for each in contrasts], rel=1e-5
    )


def test_standardised_risks_do_not_give_away_a_thin_cell():
    rows = patients()
    rows = rows.drop(rows.query("arm == 'high' and died == 1").index[3:])
    assert "marginal" not in quick(deal(rows)).regress("died ~ arm", marginal="arm")


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("died ~ arm * age", {"subgroups": "sex"}, "in no interaction"),
        ("died ~ arm + age", {"subgroups": "age"}, "age is a number"),
        ("died ~ arm + age", {"subgroups": "arm"}, "no subgroup"),
        ("died ~ arm + age", {"marginal": "age"}, "age is a number"),
        ("died ~ arm + age", {"marginal": "sex"}, "one of the model's terms"),
        ("Surv(age, died) ~ arm", {"marginal": "arm"}, "is for a linear"),
        ("died ~ arm + site", {"marginal": "arm", "se": "HC0"}, "--site-effects"),
        ("died ~ arm", {"weights": "age", "se": "model"}, "own errors are wrong"),
        ("died ~ arm", {"trim": 0.01}, "need --iptw"),
        ("died ~ sex", {"iptw": "sex==m ~ age", "trim": 5}, "between 0 and 0.5"),
    ],
)
def test_an_option_that_does_not_suit_the_model_says_why(formula, options, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        quick(deal(patients())).regress(formula, **options)


def confounded():
    """With each row's chance of its own arm."""
    rows = patients(900)
    rows["t"] = 1 * (np.random.default_rng(2).logistic(size=900) < (rows.age - 60) / 8)
    chance = logistic("t ~ age", rows).predict()
    return rows, np.where(rows.t, chance, 1 - chance)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_the_effect_on_the_treated_with_its_risks_and_an_unweighted_crude_estimate(tmp_path):
    rows, chance = confounded()
    result = quick(deal(rows)).regress(
        "died ~ t", iptw="t ~ age", estimand="att", marginal="t", crude=True
    )
    weights = np.where(rows.t, 1, 1 / chance - 1)
    wanted, crude = logistic("died ~ t", rows, var_weights=weights), logistic("died ~ t", rows)
    assert_terms(result, wanted.params, wanted.bse)
    assert pair(result["crude"]["t"]) == pytest.approx([crude.params.t, crude.bse.t])
    treated = rows[rows.t == 1]
    assert result["marginal"]["means"]["1"]["mean"] == pytest.approx(treated.died.mean())
    gap = treated.age.mean() - np.average(rows.age, weights=weights * (1 - rows.t))
    smd = result["iptw"]["balance"]["age"]["after"]["smd"]
    assert smd == pytest.approx(abs(gap) / treated.age.std())
    assert "for the effect on the treated" in reopened(result, tmp_path)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_extreme_weights_are_told_of_and_trimmed_on_the_command_line(tmp_path, capsys):
    rows, chance = confounded()
    assert warned(quick(deal(rows)).regress("died ~ t", iptw="t ~ age"), "over 10 times")
    for site, own in deal(rows).items():
        own.to_csv(tmp_path / f"{site}.csv", index=False)
    flags = ["--formula", "died ~ t", "--iptw", "t ~ age", "--trim", "0.125", "--sums", "masks"]
    main(["regress", *map(str, tmp_path.glob("*.csv")), *flags, "--json"])
    result = json.loads(capsys.readouterr().out)
    wanted = logistic("died ~ t", rows, var_weights=np.minimum(1 / chance, 8))
    assert_terms(result, wanted.params, wanted.bse)
    assert [arm["cap"] for arm in result["iptw"]["arms"].values()] == [8, 8]
    assert not warned(result, "over 10 times")


def test_a_cap_changes_no_weights_or_those_of_enough_patients(tmp_path):
    rows, chance = confounded()
    result = quick(deal(rows)).regress("died ~ t", iptw="t ~ age", trim=1.001 * chance.min())
    caps = [arm["cap"] for arm in result["iptw"]["arms"].values()]
    changed = [np.sum(1 / chance[rows.t == arm] > cap) for arm, cap in enumerate(caps)]
    assert min(changed) == 0 and max(changed) >= 5 and warned(result, "capped lower than --trim")
    assert "Weights were capped at" in reopened(result, tmp_path)


EVERY_OPTION = {
    "study": {"data": "cgd", "sites": [*SITES]},
    "columns": {
        "arm": {"levels": ["placebo", "low", "high"]},
        "sex": {"levels": ["f", "m"]},
        "grade": {"levels": GRADES},
    },
    "analyses": {
        name: {"kind": "regress", **options}
        for name, options in {
            "visits": {"formula": "visits ~ arm + age + site", "model": "negbin"},
            "ordinal": {"formula": "grade ~ arm + age", "model": "ordinal", "weights": "w"},
            "multinomial": {"formula": "grade ~ arm + age", "model": "multinomial", "crude": True},
            "risks": {"formula": "died == 1 ~ arm + age", "marginal": "arm", "subgroups": ["sex"]},
            "treated": {
                "formula": "died == 1 ~ sex",
                "iptw": "sex ~ age",
                "estimand": "att",
                "trim": 0.05,
            },
        }.items()
    },
}


@pytest.mark.slow
def test_an_approved_study_over_grpc_gives_the_local_figures(tmp_path):
    rng = np.random.default_rng(0)
    rows = graded().assign(visits=rng.negative_binomial(2, 0.4, 400), w=rng.uniform(1, 3, 400))
    with Hospitals(tmp_path) as hospitals:
        for path, own in zip(
            hospitals.files.values(), deal(rows, len(SITES)).values(), strict=True
        ):
            own.to_csv(path, index=False)
        file = hospitals.file_of(EVERY_OPTION)
        review = ["review", hospitals.kit("US"), file, "--data", f"cgd={hospitals.files['US']}"]
        assert "numbers of patients in subgroups" in " ".join(hospitals.command(*review).split())
        hospitals.approve(file)
        hospitals.start_parties()
        hospitals.command("run", file, "--kit", hospitals.kit("server"), "--out", tmp_path / "out")
        local = quick(hospitals.files, EVERY_OPTION).run()["analyses"]
    for name, found in Result.load(tmp_path / "out")["analyses"].items():
        assert None not in column(found, "coef")
        for key in ("terms", "theta", "thresholds", "crude", "subgroups", "marginal", "iptw"):
            assert found.get(key) == local[name].get(key)
