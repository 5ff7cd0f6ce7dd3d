"""Figures from R's survival 3.5.3 on the pooled rows: coxph, cox.zph, concordance and finegray."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.models.pooled_baseline import RiskSums
from tests.analytics.follow_up import asked, cohort, study

HEART = "Surv(start, stop, event) ~ age + surgery + transplant"
PBC = "Surv(time, status == 2) ~ age + factor(edema) + log(bili)"
# The cohort, the formula and any competing event. Then the last term's estimate and error, the
# concordance, and the test of proportional hazards for each term and for all.
FITS = {
    ("heart", HEART, None): (
        (0.0160956053, 0.3085858042),
        0.5998008,
        [0.89537708, 0.09683511, 0.12826653, 1.37925280],
    ),
    ("heart", f"{HEART} + strata(site)", None): (
        (0.00015842058, 0.3134872857),
        0.6045884,
        [0.77898107, 0.07275810, 0.06454180, 1.20464588],
    ),
    ("cgd", "Surv(tstart, tstop, status) ~ treat + strata(hos.cat)", None): (
        (-1.0979371799, 0.3022087653),
        0.6487342,
        [0.49649096, 0.49649096],
    ),
    ("mgus2", "Surv(first, last, death) ~ sex + hgb", None): (
        (-0.14727420829, 0.01711185784),
        0.5926055,
        [0.26527206, 37.06513173, 42.70353204],
    ),
    (
        "rotterdam",
        "Surv(dtime, death) ~ age + meno + size + grade + nodes + hormon + chemo",
        None,
    ): (
        (0.04013220909, 0.08179239427),
        0.6894248,
        [14.226296, 4.5346885, 4.9460133, 2.7540366, 3.9337125, 0.6600844, 2.1441334, 26.645083],
    ),
    ("pbc", f"{PBC} + strata(site)", None): (
        (0.9526429198, 0.08344094508),
        0.8303880,
        [0.08561438, 3.41203042, 0.04172062, 3.55802767],
    ),
    # coxph(..., finegray(...), weights = fgwt, cluster = id)
    ("mgus2", "Surv(months, cause == 1) ~ age + sex", "cause == 2"): (
        (-0.2597567914, 0.1856346948),
    ),
    ("pbc", "Surv(time, status == 2) ~ age + log(bili)", "status == 1"): (
        (0.94979164361, 0.09217047107),
    ),
    ("pbc", "Surv(time, status == 1) ~ age + log(bili) + strata(site)", "status == 2"): (
        (0.3739762231, 0.1525697767),
    ),
}


@pytest.mark.parametrize("min_cell", [1, 5])
@pytest.mark.parametrize(("name", "formula", "competing"), FITS)
def test_fits_equal_rs_or_are_near_them_where_times_are_grouped(name, formula, competing, min_cell):
    result = study(name, min_cell, id="id").regress(formula, competing=competing)
    ((coef, se), *checks), term = FITS[name, formula, competing], [*result["terms"].values()][-1]
    is_exact = min_cell == 1 or "site" in formula
    assert result["approximate"] != is_exact and result["who_saw_what"]["calls"] <= 25
    assert term["coef"] == pytest.approx(coef, abs=se * (1e-6 if is_exact else 0.1))
    assert term["se"] == pytest.approx(se, rel=1e-6 if is_exact else 0.02)
    if checks:
        tests = [*result["ph_test"]["terms"].values(), result["ph_test"]]
        found = np.sqrt([test["statistic"] for test in tests])
        assert found == pytest.approx(np.sqrt(checks[1]), abs=1e-6 if is_exact else 0.1)
        gap = 1e-6 if "site" in formula else (0.1 if is_exact else 1) / result["events"]
        assert result["concordance"] == pytest.approx(checks[0], abs=gap)
    text = result.to_text()
    assert "Test of proportional hazards" in text and "Concordance 0." in text
    assert ("Subdistribution hazard ratio (95% CI)" in text) == bool(competing)


def test_a_time_made_from_several_columns_needs_enough_events_for_one_baseline():
    formula = "Surv(time + 0 * age, status == 2) ~ age + factor(edema) + log(bili)"
    term = study("pbc").regress(formula)["terms"]["log(bili)"]
    assert term["coef"] == pytest.approx(0.9371869557, abs=0.1 * 0.08072466)
    with pytest.raises(fc.InvalidValueError, match=r"Add strata\(site\)"):
        study(cohort("pbc").query("status != 1").head(60)).regress(formula)


def test_with_weights_the_test_of_proportional_hazards_is_robust():
    """From the dfbeta of log(bili):clock at no effect, in rows that survSplit cut at each event."""
    result = study("pbc", 1).regress("Surv(time, status == 2) ~ log(bili)", weights="w")
    assert result["ph_test"]["statistic"] == pytest.approx(0.06502064138)


def test_concordance_has_the_pairs_across_sites_whose_patients_differ():
    rows = cohort("rotterdam")
    formula = "Surv(dtime, death) ~ age + meno + size + grade + nodes + hormon + chemo"
    result = study(rows.assign(id=np.digitize(rows.nodes, [1, 4]))).regress(formula)
    assert result["concordance"] == pytest.approx(0.6894248, abs=0.004)


def test_a_competing_event_counts_in_the_concordance_for_good():
    rows = cohort("pbc").assign(id=0)
    formula = "Surv(time, status == 2) ~ bili + strata(site)"
    result = study(rows, 1, study={"min_clients": 1}).regress(formula, competing="status == 1")
    time, status, bili = rows[["time", "status", "bili"]].to_numpy().T
    later = (time > time[:, None]) | ((time == time[:, None]) & (status != 2)) | (status == 1)
    order = np.sign(bili[:, None] - bili)[later & (status == 2)[:, None]]
    assert result["concordance"] == pytest.approx((1 + order.mean()) / 2)


def test_opened_risk_sets_differ_by_enough_patients_though_rows_stop_and_start():
    rows = cohort("heart")
    pooled = asked(lambda: study(rows, id="id").regress(HEART), RiskSums)[0].pooled
    entry, exit = (
        pooled.cells.cell_of[pooled.piece_in[0, np.searchsorted(pooled.edges, times), is_event]]
        for times, is_event in ((rows.start, 0), (rows.stop, rows.event))
    )
    later = (set(rows.id[(entry < c) & (c <= exit)]) for c in range(1, len(pooled.cells) + 1))
    sets = [set(rows.id), *later]
    assert len(sets) > 10 and min(len(a - b) for a, b in zip(sets, sets[1:])) >= 5  # noqa: B905, RUF007


def test_no_sum_of_a_fine_gray_model_is_of_a_few_of_either_kind():
    rows, formula = cohort("pbc"), "Surv(time, status == 2) ~ age"
    pooled = asked(lambda: study(rows).regress(formula, competing="status == 1"), RiskSums)[
        0
    ].pooled
    pieces = pooled.piece_in[0, np.searchsorted(pooled.edges, rows.time), 1 * (rows.status == 2)]
    sizes = rows.groupby([pooled.cells.run_of[pooled.cells.cell_of[pieces]], rows.status == 1])
    assert sizes.size().min() >= 5 and sizes.ngroups > 8


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("Surv(age * 3, time, status == 2) ~ sex", {}, "is not before time"),
        ("Surv(0, age, time, status == 2) ~ sex", {}, r"Surv\(start, stop, event\)"),
        (PBC, {"model": "finegray"}, "go together"),
        (PBC, {"model": "cox", "competing": "status == 1"}, "go together"),
        (PBC, {"competing": "status > 0"}, "meet both"),
        (PBC, {"competing": "status"}, "has other values"),
        (PBC, {"competing": "status == 1", "se": "model"}, "Use HC0"),
        (PBC, {"competing": "status == 1 and time < 750"}, "fewer than 5"),
        ("Surv(age / 9, time, status == 2) ~ sex", {"competing": "status == 1"}, "the outcome is"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused(formula, options, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        study("pbc").regress(formula, **options)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("Surv(age, status == 2) ~ older + bili + strata(site)", "cox"),
        ("grade ~ older + bili", "ordinal"),
        ("grade ~ older + bili", "multinomial"),
    ],
)
def test_a_fit_that_runs_away_names_its_term(formula, model):
    rows = cohort("pbc").assign(older=lambda r: r.age, grade=lambda r: np.digitize(r.age, [45, 55]))
    with pytest.raises(
        fc.InvalidValueError, match=r"estimate of older was still|Separation: older"
    ):
        study(rows).regress(formula, model=model)


def test_separation_with_one_baseline_is_found_in_few_sums():
    rows = cohort("heart").assign(
        spared=lambda r: 1 * (r.groupby("id").event.transform("max") == 0)
    )
    result = study(rows).regress("Surv(start, stop, event) ~ age + spared")
    assert result["terms"]["spared"]["problem"] == "separation" and "ph_test" not in result
    assert result["who_saw_what"]["calls"] <= 40


def test_a_fit_whose_order_within_the_groups_matters_is_withheld():
    """With groups twice as large this one hardly moves, but it is 0.14 errors from the exact."""
    with pytest.raises(fc.InvalidValueError, match="from the exact one"):
        study("veteran").regress("Surv(time, status) ~ trt + karno + celltype + age")
