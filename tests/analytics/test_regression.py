import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.datasets import load_breast_cancer, load_diabetes

import fedcomp as fc
from fedcomp.analytics import Study
from tests.analytics.support import assert_matches, deal, patients, study, warned

FRAME = patients()


def logit(y, x):
    return sm.Logit(y.astype(float), sm.add_constant(x.astype(float))).fit(disp=0, tol=1e-12)


def test_logistic_regression_equals_statsmodels_on_the_breast_cancer_data():
    frame = load_breast_cancer(as_frame=True).frame
    features = list(frame.columns[:10])
    result, wanted = study(frame).regress("target", features), logit(frame.target, frame[features])
    assert_matches(result, wanted)
    assert (result["model"], result["rows"], result["events"]) == ("logistic", 569, 357)
    assert result["log_likelihood"] == pytest.approx(wanted.llf)


def test_linear_regression_equals_statsmodels_on_the_diabetes_data():
    frame = load_diabetes(as_frame=True, scaled=False).frame
    features = list(frame.columns[:10])
    result = study(frame).regress("target", features)
    wanted = sm.OLS(frame.target, sm.add_constant(frame[features])).fit()
    assert_matches(result, wanted)
    assert result["r_squared"] == pytest.approx(wanted.rsquared)


def test_categories_references_units_and_site_effects():
    result = study(FRAME).regress(
        "died==1",
        ["age", "dose", "arm"],
        reference={"arm": "placebo", "site": "s1"},
        per={"age": 10},
        site_effects=True,
    )
    rows = FRAME.assign(site=[f"s{i % 3}" for i in range(300)], age=FRAME.age / 10).dropna()
    design = pd.get_dummies(rows[["age", "dose", "arm", "site"]], prefix_sep="=")
    design = design.drop(columns=["arm=placebo", "site=s1"])
    assert list(result["terms"]) == ["intercept", *design.columns]
    assert_matches(result, logit(rows.died, design))
    assert (result["rows"], result["rows_dropped"]) == (len(rows), 300 - len(rows))
    assert any("each site's own" in item for item in result["who_saw_what"]["server"])


def test_large_offsets_and_tiny_residuals_lose_no_digits():
    rng = np.random.default_rng(0)
    x = np.rint(rng.normal(size=90) * 1024) / 1024
    frame = pd.DataFrame({"x": 1e9 + x, "y": 3 * x + 1e-7 * rng.normal(size=90), "exact": 2 * x})
    term = study(frame).regress("y", ["x"])["terms"]["x"]
    wanted = sm.OLS(frame.y, sm.add_constant(x)).fit()
    assert term["coef"] == pytest.approx(wanted.params.iloc[1], rel=1e-12)
    assert term["se"] == pytest.approx(wanted.bse.iloc[1], rel=1e-6, abs=0)
    exact = study(frame).regress("exact", ["x"])
    assert exact["terms"]["x"]["coef"] == pytest.approx(2) and warned(
        exact, "fit the label exactly"
    )


def test_collinear_and_constant_terms_are_named_and_the_rest_fitted():
    frame = FRAME.dropna().assign(both=lambda own: 0.1 * own.age - own.dose, one=1.0)
    result = study(frame).regress("died", ["age", "dose", "both", "one"])
    assert warned(result, "both is collinear with age, dose") and warned(result, "one is constant")
    terms = dict(result["terms"])
    assert terms.pop("both")["problem"] == terms.pop("one")["problem"] == "collinear"
    assert_matches({"terms": terms}, logit(frame.died, frame[["age", "dose"]]))


def test_separation_is_named():
    frame = FRAME.assign(marker=((FRAME.died == 1) & (FRAME.index < 40)).astype(int))
    result = study(frame).regress("died", ["age", "marker"])
    assert warned(result, "Separation: marker predicts")
    terms = dict(result["terms"])
    assert terms.pop("marker")["coef"] is None
    rest = frame[frame.marker == 0]
    assert_matches({"terms": terms}, logit(rest.died, rest[["age"]]))
    with pytest.raises(fc.InvalidValueError, match="Separation: score predicts"):
        study(FRAME.assign(score=FRAME.age + 0.5)).regress("age>60", ["dose", "score"])


def test_a_term_that_rests_on_a_few_patients_is_suppressed():
    frame = FRAME.assign(rare=(FRAME.index < 2).astype(int))
    result = study(frame).regress("age", ["died", "rare"])
    assert result["terms"]["rare"]["coef"] is None and warned(result, "rare is suppressed")
    with pytest.raises(fc.InvalidValueError, match="One of the two outcomes has fewer than 5"):
        study(frame).regress("rare", ["age"])


def test_a_model_on_one_patient_each_from_two_hospitals_is_refused():
    sites = deal(FRAME.dropna())
    for name in ("s1", "s2"):
        sites[name] = sites[name].assign(dose=lambda own: own.dose.head(1))
    with pytest.raises(
        fc.CohortError, match="at least 3 contributing sites.*more than one patient"
    ):
        Study(sites).regress("died", ["dose"])
    sites |= {name: sites[name].assign(dose=np.nan) for name in ("s1", "s2")}
    sites |= {f"t{name}": own for name, own in deal(FRAME, 2).items()}
    with fc.collect_dropouts():  # A caller's own block must not hide them from the result.
        result = Study(sites).regress("died", ["dose"])
    assert result["sites_left_out"] == ["s1", "s2"] and warned(result, "leaves out s1, s2")


@pytest.mark.parametrize(
    ("label", "features", "options", "message"),
    [
        ("age", ["age"], {}, "in the model twice"),
        ("arm", ["age"], {}, "Say which is the event"),
        ("arm==none", ["age"], {}, "It has: high, low, placebo"),
        ("age>1,5", ["dose"], {}, "should be a number"),
        ("age>old", ["dose"], {}, "no column 'old'"),
        ("age>200", ["dose"], {}, "the same in every complete row"),
        ("age", ["dose"], {"model": "logistic"}, "a label of 0 and 1"),
        ("age", ["arm"], {"per": {"arm": 2}}, "numeric feature"),
        ("age", ["dose"], {"reference": {"arm": "low"}}, "arm is neither"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused(label, features, options, message):
    with pytest.raises(fc.InvalidValueError, match=message):
        study(FRAME).regress(label, features, **options)


def test_the_event_is_the_level_that_is_not_the_reference():
    result = study(FRAME).regress("sex", ["age"], reference={"sex": "m"})
    assert (result["label"], result["references"]) == ("sex==f", {})
    assert_matches(result, logit(FRAME.sex == "f", FRAME[["age"]]))


def test_a_reference_that_separates_is_named():
    result = study(FRAME.assign(died=FRAME.died * (FRAME.arm != "high"))).regress(
        "died", ["age", "arm"]
    )
    assert warned(result, "Separation: arm (perhaps only its reference, high)")


def test_a_wild_value_is_not_taken_for_separation():
    frame = FRAME.dropna().copy()
    frame.loc[frame.died.idxmax(), "dose"] = 99_999_999
    with pytest.raises(fc.InvalidValueError, match="dose has values so far from the rest"):
        study(frame).regress("died", ["age", "dose"])
