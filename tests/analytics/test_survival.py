"""Figures from R's survival 3.5.3 and cmprsk, on the pooled rows. A docstring gives the call."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics.methods.survival.weighting import CurveErrors, RunWeights
from fedcomp.analytics.queries.search import Times
from tests.analytics.follow_up import asked, cohort, study
from tests.analytics.support import warned

PROPENSITY = "hormon ~ age + meno + size + grade + nodes + pgr + er + chemo"
PBC, OLD = cohort("pbc"), cohort("mgus2").query("age >= 60")


def figures(result, key):
    found = [group[key] for group in result["groups"].values()]
    return [x for each in found for x in (each.values() if isinstance(each, dict) else [each])]


def assert_near(result, key, errors_key, wanted, errors, share=None):
    """To six digits, or else within that `share` of a standard error."""
    gaps = np.abs(np.subtract(figures(result, key), wanted))
    assert (gaps <= (share or 1e-4) * np.array(errors)).all()
    assert figures(result, errors_key) == pytest.approx(errors, rel=0.01 if share else 1e-5)


def test_restricted_means_and_their_difference():
    """summary(survfit(Surv(time, status == 2) ~ sex), rmean = T)"""
    result = study("cancer").survival("time", "status == 2", by="sex", rmst=365)
    assert_near(result, "rmst", "rmst_se", [241.4951, 297.4654], [10.35823, 10.79132])
    gap = result["groups"]["2"]["rmst_difference"]
    assert (gap["coef"], gap["se"]) == pytest.approx((55.9703, np.hypot(10.35823, 10.79132)), 1e-5)
    assert "56.0 (26.7 to 85.3)" in result.to_text()
    result = study("pbc", 1).survival("time", "status == 2", by="sex", rmst=2500)
    assert_near(result, "rmst", "rmst_se", [2004.318005, 1840.150292], [41.799692, 121.113258])


def test_a_restricted_mean_a_few_events_from_a_known_point_is_rounded_and_none_outruns_the_data():
    result = study("pbc").survival("time", "status == 2", by="sex", rmst=2500, at=2000)
    assert figures(result, "rmst") == [pytest.approx(2004.318005), 1840]
    assert warned(result, "is rounded")
    for until, words in ((9000, "ends earlier"), (45, "had an event, or were left")):
        result = study("pbc").survival("time", "status == 2", rmst=until)
        assert figures(result, "rmst") == [None] and warned(result, words)


def test_cumulative_incidence():
    """survfit(Surv(time, factor(cause)) ~ 1, conf.type = "log-log")"""
    result = study("mgus2").survival("months", "cause == 1", competing="cause == 2", at=240)
    assert_near(result, "incidence", "incidence_se", [0.099814], [0.00978485])
    assert figures(result, "competing") == [860] and "Cumulative incidence" in result.to_html()
    options = {"competing": "status == 2", "at": [2000, 3000], "rmst": 2500}
    result = study("pbc", 1).survival("time", "status == 1", **options)
    wanted = [0.04457392629, 0.06989840245], [0.01063079636, 0.01453333959]
    assert_near(result, "incidence", "incidence_se", *wanted)
    assert figures(result, "incidence_low") == pytest.approx([0.02691680869, 0.04499994148])
    assert_near(result, "at", "at_se", [0.6534439724, 0.5148880509], [0.02456748, 0.02977772])
    assert_near(result, "rmst", "rmst_se", [1929.2905565], [40.02867521])


def test_grays_test():
    """cuminc(time, cause, group)$Tests"""
    result = study("mgus2").survival("months", "cause == 1", competing="cause == 2", by="sex")
    assert result["logrank"]["statistic"] == pytest.approx(1.194507825)
    result = study("pbc", 1).survival("time", "status == 2", competing="status == 1", by="edema")
    assert result["logrank"]["statistic"] == pytest.approx(69.247126308)
    assert "Gray's test: χ² = 69.25 on 2 df" in result.to_text()


def test_the_two_curves_together_show_no_few_events_of_either_cause():
    group = study("pbc").survival("time", "status == 2", competing="status == 1")["groups"]["all"]
    for key, causes in (("incidence_curve", [2]), ("curve", [1, 2])):
        times = [point["time"] for point in group[key]]
        assert len(times) > 3
        for cause in causes:
            steps = np.histogram(PBC.time[PBC.status == cause] - 0.5, [*times, np.inf])[0]
            assert ((steps == 0) | (steps >= 5)).all()


def test_a_group_with_a_few_competing_events_has_no_curve():
    result = study("pbc").survival("time", "status == 2", competing="status == 1", by="edema")
    assert figures(result, "suppressed") == [False, True, False] and result["logrank"] is None
    assert result["groups"]["0.5"]["incidence_curve"] is None


def test_delayed_entry():
    """survfit(Surv(first, last, death) ~ sex, subset = age >= 60)"""
    wanted = [0.3727079710, 0.1482343769, 0.4338809691, 0.1188017820]
    errors = [0.08752205342, 0.03642386029, 0.04135742553, 0.01546185787]
    options = {"by": "sex", "at": [900, 1020]}
    result = study(OLD).survival("last", "death", entry="first", **options)
    assert_near(result, "at", "at_se", wanted, errors)
    assert figures(result, "median") == [823, 874] and result["exact"]
    women = OLD[OLD.sex == "F"]
    ticks = {tick["time"]: tick["rows"] for tick in result["groups"]["F"]["at_risk"]}
    assert ticks[900] == sum((women["first"] <= 900) & (women["last"] >= 900))
    binned = study(OLD).survival("12 * age + futime", "death", entry="12 * age", **options)
    assert_near(binned, "at", "at_se", wanted, errors, 0.1)
    assert not binned["exact"]


def test_an_event_among_the_first_few_to_enter_gets_a_warning():
    result = study("mgus2").survival("last", "death", entry="first", by="sex")
    assert warned(result, "very few had entered")


@pytest.mark.parametrize(("min_cell", "share"), [(1, None), (5, 0.1)])
def test_propensity_weighted_curves(min_cell, share):
    """survfit(..., weights = w, robust = TRUE), and coxph(..., ties = "breslow")$rscore"""
    options = {"iptw": PROPENSITY, "at": 1826, "rmst": 1826}
    result = study("rotterdam", min_cell).survival("dtime", "death", **options)
    assert_near(result, "at", "at_se", [0.7352222, 0.7727693], [0.009475104, 0.03274289], share)
    # The errors are from the fit's influence.surv: summary()'s own take weights for counts.
    assert_near(result, "rmst", "rmst_se", [1605.0187, 1666.2992], [9.3405021, 25.024583], share)
    assert result["logrank"]["statistic"] ** 0.5 == pytest.approx(2.015460, abs=share or 1e-6)
    assert result["exact"] == (min_cell == 1) and "Balance before and after" in result.to_text()


def test_weights_with_a_competing_event_and_with_delayed_entry():
    options = {"competing": "status == 2", "at": 2000, "weights": "w"}
    for min_cell, share in ((1, None), (5, 0.1)):
        result = study("pbc", min_cell).survival("time", "status == 1", **options)
        assert_near(result, "incidence", "incidence_se", [0.03657603], [0.008864895], share)
    options = {"entry": "first", "by": "sex", "at": 900, "weights": "w"}
    for min_cell, share in ((1, None), (5, 0.01)):
        result = study(OLD, min_cell).survival("last", "death", **options)
        assert_near(result, "at", "at_se", [0.4011308, 0.5119946], [0.1016399, 0.04096854], share)
    with pytest.raises(fc.InvalidValueError, match="depends on their own weights"):
        study("mgus2").survival("last", "death", **options)


@pytest.mark.parametrize("censored", [3, 300])
def test_no_sum_of_weights_is_of_a_few_patients(censored):
    rows = pd.concat([PBC[PBC.status == 2], PBC[PBC.status != 2].head(censored)])
    rows, options = rows.assign(died=rows.status // 2), {"weights": "w", "at": [1000, 1010]}
    queries = asked(lambda: study(rows).survival("time", "died", **options), RunWeights)
    places = np.searchsorted(queries[0].group.edges, rows.time)
    sizes = np.bincount(queries[0].run_of[np.where(rows.status == 2, 0, 2), places])
    assert sizes[sizes > 0].min() >= 5 and np.count_nonzero(sizes) > 25


def test_a_curves_errors_do_not_give_the_weight_of_one_who_is_censored_between_runs():
    def totals(weights):
        rows = pd.DataFrame({"time": range(1, 61), "died": [0] + 39 * [1] + 20 * [0], "w": weights})
        with mock.patch.object(
            CurveErrors, "decode", autospec=True, side_effect=CurveErrors.decode
        ) as decode:
            study(rows.assign(id=rows.time)).survival("time", "died", weights="w")
        return decode.call_args.args[1][0]

    # The first and the next to be censored are in one run, whose sum a swap keeps.
    weights = np.random.default_rng(0).lognormal(0, 0.5, 60)
    swapped = weights[[40, *range(1, 40), 0, *range(41, 60)]]
    assert totals(weights) == pytest.approx(totals(swapped))


@pytest.mark.parametrize(
    ("weights", "words"),
    [(1 + 1e6 * (PBC.id == 7), "Nearly all the weight"), (1 + (PBC.id < 3) / 100, "equal but for")],
)
def test_weights_that_pick_out_a_few_patients_are_withheld(weights, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        study(PBC.assign(w=weights)).survival("time", "status == 2", weights="w")


@pytest.mark.parametrize("kind", ["survival", "regress"])
def test_a_time_made_from_several_columns_is_opened_only_in_bins(kind):
    values = np.sort(PBC.time + PBC.age)

    def analyse():
        if kind == "regress":
            return study("pbc").regress("Surv(time + age, status == 2) ~ log(bili)")
        return study("pbc").survival("time + age", "status == 2", by="sex")

    edges = np.unique(np.concatenate([query.edges for query in asked(analyse, Times)]))
    sizes = np.histogram(values, edges)[0]
    assert sizes[sizes > 0].mean() > 7 and np.diff(edges)[sizes > 0].min() >= 1


def test_binned_times_give_nearly_the_exact_figures():
    result = study("pbc").survival("time + 0 * age", "status == 2", at=2000, rmst=2500, by="sex")
    assert_near(result, "at", "at_se", [0.709848, 0.54106], [0.024958, 0.081734], 0.1)
    assert_near(result, "rmst", "rmst_se", [2004.318, 1840.150], [41.7997, 121.113], 0.1)
    assert warned(result, "made from several columns, so the sites open them only in bins")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"competing": "status > 0"}, "meet both"),
        ({"competing": "status"}, "has other values"),
        ({"entry": "age * 3"}, "is not before time"),
        ({"entry": "0 - age"}, "negative values"),
        ({"entry": "sex"}, "is a category"),
        ({"rmst": 0}, "a time after 0"),
        ({"weights": "edema"}, "Weights are positive"),
        ({"weights": "w", "iptw": "trt == 1 ~ age"}, "not both"),
        ({"iptw": "stage ~ age"}, "other values than 0 and 1"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(fc.InvalidValueError, match=words):
        study("pbc").survival("time", "status == 2", **options)
