"""Studies whose results would give one patient's values, often by accident.

Of the made-up patients, one at Lyon is 96, one at Bern is 88, and one at Graz lacks `crp`.
"""

import numpy as np
import pandas as pd
import pytest

from tests.analytics.test_crafted_studies import POOLED, SITES, run
from tests.approval.crafted import count, curve, model, stats, study


def analyses(document, sites=SITES):
    return [*run(document, sites)["analyses"].values()]


def with_column(**columns):
    return {site: rows.assign(**columns) for site, rows in SITES.items()}


@pytest.mark.parametrize("joint", [" and ", None])
def test_including_nobody_looks_like_including_one_patient(joint):
    def published(hiv):
        parts = ["age > 95", f"hiv == {hiv}"]
        result = run(study(model("sbp ~ height"), include=[joint.join(parts)] if joint else parts))
        flow = [(step["rows"], step["excluded"]) for step in result["flow"]]
        return flow, result["analyses"], result["warnings"]

    assert published(0) == published(1)


@pytest.mark.parametrize(
    "alias",
    [
        {"columns": {"bp": {"from": "sbp"}}},
        {"sites": {site: {"columns": {"bp": {"from": "sbp"}}} for site in SITES}},
    ],
)
def test_two_names_for_a_column_have_the_same_patients(alias):
    first, second = analyses(study(model("sbp ~ age"), model("bp ~ crp"), **alias))
    assert first["rows"] == second["rows"] == 359


@pytest.mark.parametrize("step", [1, -1])
def test_a_model_of_one_arm_has_the_patients_of_that_arm_in_the_table(step):
    [arm] = POOLED.arm[POOLED.crp.isna()]
    of_arm = {"kind": "regress", "formula": "sbp ~ crp", "where": f"arm == {arm}"}
    table = {"kind": "stats", "columns": ["sbp", "age"], "by": "arm"}
    table, of_arm, of_all = analyses(study(*[table, of_arm, model("sbp ~ age")][::step]))[::step]
    rows, shown = POOLED.dropna(subset="crp"), table["columns"]["sbp"]
    assert shown["groups"][arm]["count"] == of_arm["rows"] == sum(rows.arm == arm)
    assert shown["groups"][arm]["mean"] == pytest.approx(rows.sbp[rows.arm == arm].mean())
    assert shown["count"] == of_all["rows"] == 359


def test_a_subgroup_that_is_a_tables_group_but_for_one_patient_is_withheld():
    [arm] = POOLED.arm[POOLED.age > 95]
    nearly = {"kind": "stats", "columns": ["sbp"], "where": f"arm == {arm} and age <= 95"}
    assert (
        "withheld" in analyses(study({"kind": "stats", "columns": ["sbp"], "by": "arm"}, nearly))[1]
    )


def test_the_second_name_of_a_column_hides_no_set():
    document = study(
        stats("sbp"), stats("bp", where="not missing(crp)"), columns={"bp": {"from": "sbp"}}
    )
    assert "differ from those of a" in analyses(document)[1]["withheld"]


def lab_study(*columns):
    """The oldest patient's second `sbp` is higher, and the only one that is taken after a year."""
    sites = {}
    for site, rows in SITES.items():
        early = pd.DataFrame({"patient": rows.patient, "test": "sbp", "result": rows.sbp, "day": 1})
        late = early[rows.age == 96].assign(result=190, day=400)
        other = early.assign(test="crp", result=rows.crp)
        sites[site] = {"patients": rows, "labs": pd.concat([early, late, other])}
    greatest = {"from": "labs", "take": "max", "value": "result"}
    derive = {
        "in_a_year": {**greatest, "where": 'test == "sbp" and day < 365'},
        "in_two": {**greatest, "where": 'test == "sbp" and day < 730'},
        "lab_crp": {**greatest, "where": 'test == "crp"'},
    }
    return analyses(study(stats(*columns), tables={"labs": {}}, derive=derive), sites)[0]


def test_two_windows_on_a_measurement_that_differ_for_one_patient():
    assert "sets one patient apart" in lab_study("in_a_year", "in_two")["withheld"]
    columns = lab_study("in_a_year", "lab_crp")["columns"].values()
    assert [column["count"] for column in columns] == [360, 359]


@pytest.mark.parametrize(
    "first",
    [
        model("sbp ~ I(age >= 88) + height"),
        model("sbp ~ band + height"),
        stats("sbp", by="age >= 88"),
        stats("sbp", where="age < 88"),
    ],
)
def test_a_cut_point_that_is_moved_past_one_patient(first):
    second = model("sbp ~ I(age > 88) + height")
    found = analyses(study(first, second, derive={"band": "cut(age, [60, 88])"}))
    assert "withheld" not in found[0] and "split the patients alike" in found[1]["withheld"]


def test_subgroups_that_differ_by_two_patients():
    [found] = analyses(study(model("sbp ~ arm + height", subgroups=["age >= 82", "age > 82"])))
    assert "split the patients alike" in found["withheld"]


def test_cut_points_that_are_apart_or_about_other_columns():
    formulas = ["sbp ~ I(age >= 88)", "sbp ~ I(age >= 80)", "height ~ I(age > 88) + hiv"]
    document = study(*map(model, formulas), model("sbp ~ I(age > 80)", where="hiv == 0"))
    assert not any("withheld" in each for each in analyses(document))


def test_a_count_is_known_in_other_units():
    document = study(
        count("age >= 88"),
        count("months > 1056"),
        count("months >= 1056"),
        curve("days", at=[365]),
        curve("days / 7", at=[54]),
        derive={"months": "age * 12"},
    )
    *counts, days, weeks = analyses(document)
    assert [each["count"] for each in counts] == [7, None, 7]
    assert 0 < np.sum(POOLED.days.between(366, 378) & (POOLED.died == 1)) < 5
    assert days["groups"]["all"]["at"]["365"] and weeks["groups"]["all"]["at"]["54"] is None


def test_a_hidden_number_of_values_is_in_no_correlation_or_test():
    table = stats("age", "sbp", correlations=True, by="cut(height, [165, 175])")
    [found] = analyses(study(table, columns={"age": {"missing": [96]}}))
    age, pairs = found["columns"]["age"], found["correlations"]
    assert age["count"] is None and not age["tests"] and found["columns"]["sbp"]["tests"]
    assert pairs["rows"] == [[None, None], [None, 360]] and pairs["r"][0][1] is not None


def test_one_patient_on_placebo_who_had_a_dose():
    def dose(rows):
        return np.where((rows.arm == "drug") | (rows.patient == 1226), rows.height / 2, 0)

    [found] = analyses(study(stats("dose", "sbp", by="arm")), with_column(dose=dose))
    dose, sbp = found["columns"].values()
    assert [group["mean"] for group in dose["groups"].values()] == [None, None]
    assert dose["mean"] and all(group["mean"] for group in sbp["groups"].values())


def test_the_balance_of_a_term_that_one_treated_patient_has():
    def packs(rows):
        smokes = (rows.arm == "placebo") & (rows.age % 5 == 0)
        return np.where(smokes, rows.height / 4, 2.5 * (rows.age == 96))

    document = study(model("died ~ arm", iptw="arm ~ packs + sbp"))
    balance = analyses(document, with_column(packs=packs))[0]["iptw"]["balance"]
    assert balance["packs"]["before"]["treated"] is None and balance["sbp"]["before"]["treated"]


def test_a_thin_cell_of_an_adjusted_interaction():
    assert np.sum((POOLED.hiv == 1) & (POOLED.age <= 43)) == 2
    thin, ample = analyses(
        study(model("sbp ~ hiv * I(age > 43) + height"), model("sbp ~ hiv * sex + height"))
    )
    assert thin["terms"]["hiv"]["coef"] is None and ample["terms"]["hiv"]["coef"]


def test_a_site_gives_no_estimate_that_rests_on_one_of_its_patients():
    sites = {**SITES, "Lyon": SITES["Lyon"].assign(hiv=lambda rows: 1 * (rows.age == 96))}
    document = study(model("sbp ~ hiv + sex", by_site=True, site_estimates=True))
    hiv, sex = analyses(document, sites)[0]["heterogeneity"]["terms"].values()
    assert hiv is None and all(sex["by_site"].values())


def test_no_knot_is_among_the_oldest_few():
    [found] = analyses(study(model("sbp ~ rcs(age, 5)", where="age >= 80")))
    assert found["variables"]["age"]["knots"][-1] == pytest.approx(np.sort(POOLED.age)[-5])
