"""Twenty patients lack `crp`, which is enough, but only one of them is on placebo."""

import numpy as np
import pandas as pd
import pytest

from tests.analytics.support import deal, warned
from tests.analytics.trials import quick


def patients(on_placebo=1):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "arm": np.resize(["active", "placebo"], 300),
            "age": rng.integers(40, 80, 300),
            "sbp": rng.normal(140, 15, 300).round(),
            "crp": rng.lognormal(1, 0.5, 300).round(1),
            "died": rng.integers(0, 2, 300),
        }
    )
    lacking = [*range(0, 2 * (20 - on_placebo), 2), *range(1, 2 * on_placebo, 2)]
    frame.loc[lacking, "crp"] = np.nan
    return frame.assign(coded=1 + (frame.arm == "placebo"))


FRAME = patients()
COMPLETE_ON_PLACEBO = FRAME.dropna().query("arm == 'placebo'")


def table(*columns, by="arm", **options):
    return {"kind": "stats", "columns": columns, **({"by": by} if by else {}), **options}


def model(formula, **options):
    return {"kind": "regress", "formula": formula, **options}


def run(*analyses, frame=FRAME, **more):
    study = {
        "study": {"data": "trial", "sites": ["s0", "s1", "s2"]},
        "columns": {"arm": {"levels": ["active", "placebo"]}},
        "analyses": dict(zip("abc", analyses, strict=False)),
        **more,
    }
    return [*quick(deal(frame), study).run()["analyses"].values()]


def sizes(result, column):
    return [group["count"] for group in result["columns"][column]["groups"].values()]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("column", ["sbp", "age"])
def test_a_tables_group_has_the_patients_of_that_level_in_a_linear_model(column, step):
    analyses = [table(column), model("sbp ~ arm + age + crp", primary=True)]
    shown, fitted = run(*analyses[::step])[::step]
    assert fitted["rows"] == 280 and sizes(shown, column) == [150, 149]
    mean = shown["columns"][column]["groups"]["placebo"]["mean"]
    assert mean == pytest.approx(COMPLETE_ON_PLACEBO[column].mean())
    assert warned(shown, f"left out of {column}")


def test_the_term_may_be_the_groups_codes():
    shown, _ = run(table("sbp", by="coded == 2"), model("sbp ~ coded + crp"))
    assert sizes(shown, "sbp") == [150, 149]


def test_a_site_that_has_few_in_the_group_still_counts_them():
    frame = FRAME.drop(FRAME.index[(FRAME.index % 3 == 1) & (FRAME.arm == "placebo")][3:])
    sites = {f"s{index}": frame[frame.index % 3 == index] for index in range(3)}
    study = {
        "study": {"data": "trial", "sites": [*sites]},
        "columns": {"arm": {"levels": ["active", "placebo"]}},
        "analyses": {"a": table("sbp"), "b": model("sbp ~ arm + crp")},
    }
    shown = quick(sites, study, min_rows=10).run()["analyses"]["a"]
    assert sizes(shown, "sbp") == [150, sum(frame.arm == "placebo") - 1]


def test_a_change_and_its_baseline_have_the_same_patients_in_a_group():
    [shown] = run(table("sbp", "change"), derive={"change": "sbp - 10 * crp"})
    assert sizes(shown, "sbp") == [150, 149] and sizes(shown, "change") == [131, 149]


def test_a_crude_model_has_the_adjusted_ones_patients_in_each_arm():
    crude, adjusted = run(model("sbp ~ arm"), model("sbp ~ arm + crp"))
    assert (crude["rows"], adjusted["rows"]) == (299, 280)


def test_a_primary_model_loses_nobody():
    crude, adjusted = run(model("sbp ~ arm", primary=True), model("sbp ~ arm + crp"))
    assert crude["rows"] == 300 and "in a group of arm, and both sum sbp" in adjusted["withheld"]


def test_table_1_is_not_withheld_for_the_sake_of_a_later_model():
    """On active, two lack `crp` and two others `dose`. Table 1 cannot agree with both models."""
    frame = patients(on_placebo=10).assign(dose=FRAME.sbp[::-1].to_numpy())
    frame.loc[[*range(2, 18, 2)], "crp"] = FRAME.crp.mean()
    frame.loc[[100, 102], "dose"] = frame.loc[[*range(101, 121, 2)], "dose"] = np.nan
    analyses = (
        table("age"),
        model("crp ~ arm + age", primary=True),
        model("dose ~ age + arm + died"),
    )
    shown, primary, later = run(*analyses, frame=frame)
    assert sizes(shown, "age") == [148, 150] and primary["rows"] == 288
    assert "If b were not primary" in later["withheld"]


def test_a_models_own_table_is_compared_with_table_1():
    frame = FRAME.assign(died=1 * (FRAME.arm == "placebo"))
    shown, _ = run(table("sbp", by="died == 1"), model("died ~ sbp + crp", table=True), frame=frame)
    assert sizes(shown, "sbp") == [150, 149]


def test_a_subgroups_table_hides_only_the_group_that_is_nearly_whole():
    frame = FRAME.assign(kept=1 * FRAME.crp.notna())
    whole, part = run(table("sbp"), table("sbp", where="kept == 1"), frame=frame)
    means = [each["columns"]["sbp"]["groups"]["placebo"]["mean"] for each in (whole, part)]
    assert means == [pytest.approx(FRAME.sbp[FRAME.arm == "placebo"].mean()), None]


@pytest.mark.parametrize(
    "formula, frame",
    [
        ("sbp ~ arm + crp", patients(on_placebo=10)),
        ("sbp ~ age + crp", FRAME),
        ("died ~ arm + sbp + crp", FRAME),
    ],
)
def test_the_table_loses_nobody_to_a_model_that_gives_no_thin_sum(formula, frame):
    shown, fitted = run(table("sbp"), model(formula), frame=frame)
    assert sizes(shown, "sbp") == [150, 150] and fitted["rows"] == 280


def test_large_models_of_two_outcomes_keep_their_own_patients():
    terms = "arm + age + died + I(age ** 2) + I(age * died)"
    analyses = (model(f"{outcome} ~ {terms}", primary=True) for outcome in ("sbp", "crp"))
    _, first, second = run(table("coded"), *analyses)
    assert (first["rows"], second["rows"]) == (300, 280)


def test_the_errors_of_two_small_models_give_no_ones_value():
    def age_on_placebo(result):
        sizes = [each["rows"] for each in result["variables"]["arm"]["sizes"].values()]
        first, arm, age = (t["se"] / result["residual_std"] for t in result["terms"].values())
        on_active = np.sqrt(first**2 - 1 / sizes[0]) / age
        return sizes[1] * (on_active + np.sqrt(arm**2 - 1 / sizes[0] - 1 / sizes[1]) / age)

    both = run(model("sbp ~ arm + age"), model("crp ~ arm + age"))
    assert [*map(age_on_placebo, both)] == pytest.approx([COMPLETE_ON_PLACEBO.age.sum()] * 2)


VISITS = FRAME.assign(
    visits=np.random.default_rng(1).poisson(np.where(FRAME.arm == "placebo", 9, 4)),
    rare=(1.0 * (FRAME.index > 297) + 0 * FRAME.crp),
)


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_a_lasso_counts_as_a_table_by_each_category(family):
    lasso = model("visits ~ arm + crp", model=family, penalty="lasso", strength=[0.5])
    shown, fitted = run(table("visits"), lasso, frame=VISITS)
    assert fitted["terms"]["crp"]["coef"] == 0 and sizes(shown, "visits") == [150, 149]
    shown, _ = run(table("visits", by=None, where="arm == 'placebo'"), lasso, frame=VISITS)
    assert shown["columns"]["visits"]["count"] == 149


def test_a_model_of_counts_may_be_left_with_one_category():
    poisson = model("visits ~ arm + rare", model="poisson")
    shown, fitted = run(table("visits"), poisson, frame=VISITS)
    assert fitted["terms"]["rare"]["coef"] is None and sizes(shown, "visits") == [150, 149]
    poisson = model("visits ~ arm + age + crp", model="poisson")
    assert sizes(run(table("age"), poisson, frame=VISITS)[0], "age") == [150, 150]


def test_a_small_models_errors_do_not_count_those_who_have_two_traits():
    def fit(both, **options):
        smoker, hiv = FRAME.index < 40, FRAME.index.isin(range(40 - both, 62 - both))
        sites = deal(FRAME.assign(smoker=1 * smoker, hiv=1 * hiv))
        return quick(sites, **options).regress("sbp ~ smoker + hiv")

    def telling(result):
        return [result["terms"]["hiv"]["vif"], result["terms"]["hiv"]["se"], result["r_squared"]]

    exact, ruled = fit(2, min_cell=1), fit(2)
    vif = exact["terms"]["hiv"]["vif"]
    assert (40 * 22 - np.sqrt((1 - 1 / vif) * 40 * 260 * 22 * 278)) / 300 == pytest.approx(2)
    assert telling(ruled) == telling(fit(3)) and "lr_test" not in ruled
    assert warned(ruled, "standard errors and test statistics are rounded")
    for name, term in ruled["terms"].items():
        assert term["coef"] == exact["terms"][name]["coef"]
        assert term["se"] == pytest.approx(exact["terms"][name]["se"], rel=0.0125)
    assert np.diag(ruled["covariance"])[2] == ruled["terms"]["hiv"]["se"] ** 2
    assert telling(fit(5)) == telling(fit(5, min_cell=1))


def test_a_linear_models_covariance_is_given_within_each_term():
    frame = FRAME.assign(stage=np.resize(["a", "b", "c", "c", "a"], 300))
    ruled, whole = (
        np.array(quick(deal(frame), min_cell=k).regress("sbp ~ stage + age")["covariance"], float)
        for k in (5, 1)
    )
    of_one_term = np.equal.outer(*[[0, 1, 1, 2]] * 2)
    np.testing.assert_array_equal(ruled, np.where(of_one_term, whole, np.nan))
    assert np.isfinite(whole).all()


def test_crude_estimates_count_as_tables_by_each_term():
    models = (model(f"sbp ~ arm + {term}", crude=True, table=True) for term in ("age", "crp"))
    assert [each["rows"] for each in run(*models)] == [299, 280]


def test_one_terms_effects_in_subgroups_count_as_a_table_by_them():
    frame = FRAME.assign(dose=np.where(FRAME.crp.isna(), np.nan, FRAME.died))
    shown, _ = run(table("sbp"), model("sbp ~ dose", subgroups=["arm"]), frame=frame)
    assert sizes(shown, "sbp") == [150, 149]


def test_few_in_a_group_whom_a_site_holds_back_withhold_the_later_analysis():
    small = FRAME[200:212].assign(arm=["placebo"] * 3 + ["active"] * 9)
    small["crp"] = [1.0, np.nan, np.nan, 2.0, 3.0, *[np.nan] * 7]
    sites = {**deal(patients(on_placebo=0)), "s3": small}
    study = {
        "study": {"data": "trial", "sites": [*sites]},
        "columns": {"arm": {"levels": ["active", "placebo"]}},
        "analyses": {"a": table("sbp"), "b": model("sbp ~ arm + crp")},
    }
    shown, fitted = quick(sites, study, min_rows=5).run()["analyses"].values()
    assert sizes(shown, "sbp") == [159, 153] and "in a group of arm" in fitted["withheld"]


def test_the_balance_of_weighted_curves_is_by_arm_whatever_their_groups():
    curves = {"kind": "survival", "time": "sbp", "event": "died", "iptw": "arm ~ age + crp"}
    shown, _ = run(table("age"), {**curves, "by": "age > 60"})
    assert sizes(shown, "age") == [150, 149]
