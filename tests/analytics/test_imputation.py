"""Multiple imputation: its arithmetic, its draws, and its agreement with R's mice."""

import contextlib
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import fedcomp as fc
from fedcomp.analytics import Result
from fedcomp.analytics.engine import run, summing
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.methods import inference
from fedcomp.analytics.methods.regress.imputed import rubin, sites
from fedcomp.analytics.methods.regress.imputed.draws import SharedDraws
from fedcomp.analytics.methods.regress.imputed.hazard import Hazard
from fedcomp.analytics.queries import rows as rows_module
from fedcomp.analytics.queries.filling import OnFilled
from fedcomp.analytics.queries.search import Times
from fedcomp.analytics.rehearsal.running import rehearse
from fedcomp.expressions.nodes import to_text
from tests.analytics.support import deal, warned
from tests.analytics.trials import by_centre, quick, trial

HEADER = {"data": "patients", "sites": ["s0", "s1", "s2"]}
TWO_MAY_HAVE_IT = {"study": {"min_clients": 2}, "columns": {"g": {"levels": [*"abc"]}}}


@pytest.fixture(autouse=True)
def plain_sums():
    """There are dozens to an analysis. tests/approval has them encrypted."""
    with mock.patch.object(summing, "total_of", lambda length, for_sites=True: sum):
        yield


def cohort(rows=450, seed=0):
    """Nothing is missing."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rows)
    x = 0.6 * z + 0.8 * rng.normal(size=rows)
    choice = np.argmax(rng.gumbel(size=(rows, 3)) + np.c_[0 * z, z, -x / 2], axis=1)
    mean = 0.5 * z + 0.8 * x + np.array([0, 1, -0.7])[choice]
    death, end = rng.exponential(np.exp(-mean / 2)), rng.exponential(1, rows)
    return pd.DataFrame(
        {
            "z": z,
            "x": x,
            "g": np.array(["a", "b", "c"])[choice],
            "t": 1.0 * (rng.random(rows) < expit(z / 2)),
            "y": mean + rng.normal(size=rows),
            "d": 1.0 * (rng.random(rows) < expit(mean)),
            "time": np.minimum(death, end).round(3),
            "event": 1 * (death < end),
        }
    )


def lacking(frame, **chances):
    rng = np.random.default_rng(99)
    gaps = {name: rng.random(len(frame)) < chance for name, chance in chances.items()}
    return frame.assign(**{name: frame[name].mask(gaps[name]) for name in gaps})


def regress(frame, formula, schema=None, impute=5, **options):
    return quick(deal(frame), schema).regress(formula, impute=impute, **options)


@contextlib.contextmanager
def completions():
    """Collects each imputation's columns, with the sites' rows one after another."""
    parts, at_site = {}, sites.Completed.at_site

    def noting(self, rows):
        columns = at_site(self, rows)
        named = {to_text(node).removeprefix("level(").rstrip(")"): v for node, v in columns.items()}
        parts.setdefault(self.index, {})[rows.site] = pd.DataFrame(named)
        return columns

    frames = []
    with mock.patch.object(sites.Completed, "at_site", noting):
        yield frames
    frames += [pd.concat(each.values(), ignore_index=True) for each in parts.values()]


def coefs(result):
    return np.array([term["coef"] for term in result["terms"].values()])


def errors(result):
    return np.array([term["se"] for term in result["terms"].values()])


def assert_recovers(frame, gappy, formula, schema=None, auxiliary=(), **options):
    """Each estimate is near that from the rows before they lost values."""
    whole = quick(deal(frame), schema).regress(formula, **options)
    found = regress(gappy, formula, schema, auxiliary=auxiliary, **options)
    assert found["rows"] == len(frame) and found["imputations"] == 5
    assert (np.abs(coefs(found) - coefs(whole)) < 2.5 * errors(found)).all()
    assert (errors(found) < 2.5 * errors(whole)).all()
    return found, whole


def test_rubins_rules_equal_mices_pool_scalar():
    estimates, errors = np.array([[1.2, 1.5, 0.9, 1.1, 1.6], [0.3, 0.32, 0.29, 0.31, 0.35]])
    found = rubin.pool(estimates, errors, 40)
    wanted = (1.26, 0.19862, 8.661146601873, 0.586964518032)
    assert (found.value, found.se**2, found.dof, found.fmi) == pytest.approx(wanted, rel=1e-10)


def test_statistics_are_combined_by_d2():
    squares = np.array([24.957, 18.051, 18.812, 17.362, 21.234, 18.615, 19.84])
    found = rubin.combined_test([inference.Test(statistic=each, dof=4) for each in squares], 1e12)
    increase = 8 / 7 * np.var(np.sqrt(squares), ddof=1)
    assert found.statistic == pytest.approx(
        (squares.mean() / 4 - 8 / 6 * increase) / (1 + increase)
    )
    assert found.dof_below == pytest.approx(4 ** (-3 / 7) * 6 * (1 + 1 / increase) ** 2)


def test_shared_draws_have_their_distributions_and_never_change():
    draws = SharedDraws([1, 2, 3, 4])
    assert stats.kstest(draws.normal(20_000), "norm").pvalue > 0.01
    for dof in (2, 7, 10**6):
        assert stats.kstest(draws.chi_squared(20_000, dof), "chi2", [dof]).pvalue > 0.01
    assert SharedDraws([5]).chi_squared(1, 9)[0].hex() == "0x1.b55e44402f51dp+3"


def test_the_result_is_rubins_of_statsmodels_fits_to_the_completed_rows():
    frame, formula = lacking(cohort(), x=0.3, g=0.2, y=0.1), "y ~ g + z * x"
    with completions() as completed:
        result = regress(frame, formula, impute=6)
    fits = [smf.ols("y ~ C(g) + z * x", each).fit() for each in completed]
    estimates = np.array([fit.params for fit in fits])
    within, between = np.mean([fit.cov_params() for fit in fits], 0), 7 / 6 * np.cov(estimates.T)
    mean, se = estimates.mean(0), np.sqrt(np.diag(within + between))
    share, complete = np.diag(between) / se**2, fits[0].df_resid
    dof = 1 / (share**2 / 5 + (complete + 3) / ((complete + 1) * complete * (1 - share)))
    wanted = {
        "coef": mean,
        "se": se,
        "high": mean + stats.t.ppf(0.975, dof) * se,
        "fmi": share + (1 - share) * 2 / (dof + 3),
    }
    for key, values in wanted.items():
        np.testing.assert_allclose([term[key] for term in result["terms"].values()], values, 1e-7)
    inverse = np.linalg.inv(within[1:3, 1:3])
    increase = np.trace(between[1:3, 1:3] @ inverse) / 2
    statistic = mean[1:3] @ inverse @ mean[1:3] / (2 * (1 + increase))
    large = 4 + 6 * (1 + 0.8 / increase) ** 2
    dof = 1 / (1 / large + (complete + 3) * (1 + increase) / ((complete + 1) * complete))
    test = result["joint_tests"]["g"]
    assert [test["statistic"], test["p"]] == pytest.approx(
        [statistic, stats.f.sf(statistic, 2, dof)], rel=1e-6, abs=0
    )
    assert "lr_test" not in result and "log_likelihood" not in result
    assert result["wald_test"]["dof"] == 5 and warned(result, "understate its curve")
    sizes = {level: size["rows"] for level, size in result["variables"]["g"]["sizes"].items()}
    assert sizes == frame.g.value_counts().to_dict()
    columns = result["imputation"]["columns"]
    assert {name: column["rows"] for name, column in columns.items()} == dict(
        frame[["x", "g", "y"]].isna().sum()
    )


def test_values_keep_their_range_and_recorded_ones_stay():
    frame = cohort().assign(crp=lambda f: np.exp(f.x), visits=lambda f: np.rint(np.exp(f.z + 1)))
    frame = lacking(frame, crp=0.3, visits=0.3, t=0.3)
    frame.loc[::3, "crp"] = np.nan
    with completions() as completed:
        regress(frame, "y ~ crp + log(crp) + visits + t", TWO_MAY_HAVE_IT)
    recorded = pd.concat(deal(frame).values(), ignore_index=True)
    for each in completed:
        for name in ("crp", "visits", "t"):
            assert each[name].between(recorded[name].min(), recorded[name].max()).all()
            assert recorded[name].fillna(each[name]).equals(each[name])
        assert (each.visits % 1 == 0).all() and set(each.t) == {0, 1}
    assert not completed[0].crp.equals(completed[1].crp)


def test_a_number_and_a_category_that_are_missing_by_the_outcome():
    frame = cohort(4500)
    gappy = lacking(frame, x=expit(frame.y - 1), g=expit(-frame.y - 1))
    _, whole = assert_recovers(frame, gappy, "y ~ z + x + g")
    complete = quick(deal(gappy)).regress("y ~ z + x + g")
    assert abs(coefs(complete) - coefs(whole))[2] > 5 * errors(complete)[2]


def test_two_sites_cannot_take_their_own_sums_from_an_imputation_models():
    frame = cohort().assign(x=lambda f: f.x.mask(f.index % 3 == 1))
    with pytest.raises(fc.FedcompError, match="x needs values at 3 sites"):
        regress(frame, "y ~ z + x")
    assert quick(deal(frame, 6)).regress("y ~ z + x", impute=2)["rows"] == len(frame)


@pytest.mark.parametrize(
    "formula, options, named",
    [
        ("y ~ x + I(x ** 2) + g", {}, ["x"]),
        ("y ~ z * g + x", {}, ["g"]),
        ("y ~ x + g", {"subgroups": ["t"]}, ["x"]),
        ("y ~ exp(x) + g + z * t", {}, []),
    ],
)
def test_each_imputed_column_in_a_curve_or_an_interaction_gets_a_notice(formula, options, named):
    result = regress(lacking(cohort(), x=0.3, g=0.3), formula, impute=2, **options)
    assert [text.split()[0] for text in result["warnings"] if "understate" in text] == named


def test_a_skewed_number_is_not_biased_by_its_range():
    frame = cohort(4500).assign(x=lambda f: np.exp(f.x))
    frame["y"] = frame.z + frame.x / 2 + np.random.default_rng(1).normal(size=len(frame))
    assert_recovers(frame, lacking(frame, x=expit(frame.z - 0.5)), "y ~ z + x")


@pytest.mark.parametrize("formula", ["d ~ z + x + g", "y ~ z + x + site"])
def test_a_column_that_one_site_lacks_altogether(formula):
    frame = cohort(1500)
    if "site" in formula:
        place = np.arange(len(frame)) % 3
        frame = frame.assign(x=frame.x + place, y=frame.y - 2 * place)
    gappy = frame.assign(x=frame.x.mask(frame.index % 3 == 1), g=frame.g.mask(frame.index % 3 == 2))
    found, _ = assert_recovers(frame, gappy, formula, schema=TWO_MAY_HAVE_IT)
    assert found["sites_left_out"] == [] and found["terms"]["x"]["fmi"] > 0.1
    assert found["imputation"]["by_site"] == ("site" in formula)


def test_an_auxiliary_column_corrects_what_the_model_cannot():
    frame = cohort(3000)
    frame["earlier"] = frame.y + np.random.default_rng(1).normal(0, 0.5, len(frame))
    gappy = lacking(frame, y=expit(2 * frame.earlier * frame.t - 1), earlier=0.02)
    whole = quick(deal(frame)).regress("y ~ t")["terms"]["t"]["coef"]
    without, found = (regress(gappy, "y ~ t", auxiliary=more) for more in ([], ["earlier"]))
    assert abs(without["terms"]["t"]["coef"] - whole) > 0.5
    assert found["terms"]["t"]["coef"] == pytest.approx(whole, abs=0.07)
    assert list(found["terms"]) == ["intercept", "t"]


def visits():
    rng, patient = np.random.default_rng(3), np.arange(1800) // 12 * 3 + np.arange(1800) % 3
    base, level, effect = rng.normal(size=(3, 450))[:, patient]
    dose = level + base / 2 + rng.normal(size=1800)
    y = base + dose + 1.5 * effect + rng.normal(size=1800)
    frame = pd.DataFrame({"id": patient, "base": base, "dose": dose, "y": y})
    frame["visit"] = frame.groupby("id").cumcount()
    return frame, lacking(frame, dose=0.35).assign(base=frame.base.mask(patient % 4 == 0))


@pytest.mark.parametrize(
    ("more", "options"), [("", {}), (" + (1 | id)", {}), ("", {"gee": "exchangeable"})]
)
def test_patients_with_several_rows(more, options):
    frame, gappy = visits()
    with completions() as completed:
        formula = "y ~ base + dose" + more
        found, whole = assert_recovers(frame, gappy, formula, {"id": "id"}, ["visit"], **options)
    patients = pd.concat(deal(frame).values(), ignore_index=True).id
    assert (completed[0].base.groupby(patients).nunique() == 1).all()
    if more:
        assert found["random"]["id"]["sd"] == pytest.approx(whole["random"]["id"]["sd"], rel=0.08)
    if options:
        assert found["correlation"] == pytest.approx(whole["correlation"], abs=0.04)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("Surv(time, event) ~ x + t", {}),
        ("Surv(time / 3, time + 1, event) ~ x + t + strata(site)", {}),
        ("Surv(time, event * d) ~ x + t", {"competing": "event > d"}),
        ("d ~ t + rcs(x, 3) + z", {"crude": True, "marginal": "t", "subgroups": ["g"]}),
        ("y ~ t", {"iptw": "t ~ x + z"}),
        ("g ~ x + t", {"model": "multinomial"}),
        ("cut(y, [-1, 1]) ~ x + t", {"model": "ordinal"}),
    ],
)
def test_other_models_and_options(formula, options):
    frame = cohort(600)
    found, whole = assert_recovers(frame, lacking(frame, x=0.25, t=0.2), formula, **options)
    assert found["who_saw_what"]["calls"] <= 200 and "Imputed values" in found.to_text()
    if "marginal" in options:
        pairs = [
            [(r["marginal"]["difference"], r["marginal"]["se"]) for r in (found, whole)],
            [(r["crude"]["t"]["coef"], r["crude"]["t"]["se"]) for r in (found, whole)],
            [
                [r["subgroups"]["g"]["levels"]["a"][k] for k in ("coef", "se")]
                for r in (found, whole)
            ],
        ]
        for (value, se), (wanted, least) in pairs:
            assert abs(value - wanted) < 2 * se and least < se < 2 * least
        assert 0 < found["subgroups"]["g"]["p"] < 1
    if "ph_test" in whole:
        assert found["concordance"] == pytest.approx(whole["concordance"], abs=0.02)
        assert found["ph_test"]["name"] == found["ph_test"]["terms"]["x"]["name"] == "F"
    if "thresholds" in whole:
        assert (np.array(found["thresholds_se"]) > whole["thresholds_se"]).all()


def test_a_term_that_asks_what_is_missing_keeps_its_recorded_values():
    frame = lacking(cohort().assign(spare=lambda f: f.x + 1), x=0.4, spare=0.5, t=0.2)
    with completions() as completed:
        regress(frame, "y ~ coalesce(x, spare) + missing(t) + t")
    recorded = pd.concat(deal(frame).values(), ignore_index=True)
    either, imputed = recorded.x.fillna(recorded.spare), completed[0]["coalesce(x, spare"]
    assert either.fillna(imputed).equals(imputed) and imputed.notna().all()
    assert (completed[0]["missing(t"] == recorded.t.isna()).all()


def test_a_row_whose_term_is_undefined_is_left_out():
    frame = lacking(cohort().assign(crp=lambda f: np.exp(f.x).mask(f.index < 9, 0)), crp=0.3)
    result = regress(frame, "y ~ log(crp)")
    assert result["rows_dropped"] == (frame.crp == 0).sum() >= 5
    assert result["imputation"]["columns"]["log(crp)"]["rows"] == frame.crp.isna().sum()


def test_with_nothing_missing_it_is_the_ordinary_fit():
    result = regress(cohort(), "y ~ x + g")
    assert result["terms"] == quick(deal(cohort())).regress("y ~ x + g")["terms"]
    assert result["imputations"] == 0 and warned(result, "nothing was imputed")


def test_a_large_table_holds_one_completed_copy_at_a_time_for_the_same_figures():
    frame = lacking(cohort(), x=0.3, g=0.2)
    first = regress(frame, "d ~ x + g", impute=3)
    alive, most, filled = weakref.WeakSet(), [], rows_module.Rows.filled

    def noting(self, filling):
        alive.add(found := filled(self, filling))
        most.append(len(alive))
        return found

    with (
        mock.patch.object(rows_module, "_MOST_FILLED_ROWS", 0),
        mock.patch.object(rows_module.Rows, "filled", noting),
    ):
        assert regress(frame, "d ~ x + g", impute=3)["terms"] == first["terms"]
    assert max(most) == len(HEADER["sites"])


def test_the_few_who_lack_a_column_are_left_out_of_every_analysis():
    frame = lacking(cohort(), g=0.2)
    frame.loc[[4, 8], "x"] = np.nan
    analyses = {
        "imputed": {"kind": "regress", "formula": "y ~ z + x + g", "impute": 3},
        "crude": {"kind": "regress", "formula": "d ~ z"},
    }
    study = {"study": HEADER, "columns": {"g": {"levels": [*"abc"]}}, "analyses": analyses}
    found = quick(deal(frame), study).run()["analyses"]
    assert found["imputed"]["rows"] == found["crude"]["rows"] == len(frame) - 2
    assert list(found["imputed"]["imputation"]["columns"]) == ["g"]
    assert warned(found["imputed"], "The few patients who lack x are left out")


def test_no_two_imputations_sums_differ_by_a_few_patients():
    frame = cohort()
    frame.loc[:59, "x"] = frame.loc[:61, "z"] = np.nan
    fitted_to, at_site = {}, sites.ImputationSums.at_site

    def noting(self, rows):
        key = to_text(self.target.node), rows.site
        fitted_to[key] = int(rows.meet(self.target.training).sum())
        return at_site(self, rows)

    with mock.patch.object(sites.ImputationSums, "at_site", noting):
        assert regress(frame, "y ~ x + z", impute=2)["rows"] == len(frame)
    assert sum(rows for (name, _), rows in fitted_to.items() if name == "x") == len(frame) - 62


def test_nobody_is_imputed_into_a_rare_level():
    frame = lacking(cohort(), g=0.4)
    frame.loc[frame.g.dropna().index[:4], "g"] = "rare"
    with completions() as completed:
        result = regress(frame, "y ~ g", {"columns": {"g": {"levels": [*"abc", "rare"]}}})
    assert [(each.g == 3).sum() for each in completed] == [4] * 5
    assert list(result["terms"]) == ["intercept", "g=b", "g=c or rare"]


def test_a_term_that_sets_a_patient_apart_is_still_withheld():
    frame = lacking(cohort(), x=0.2)
    frame.loc[frame.z.idxmax(), ["z", "x"]] = [9, 1]
    with pytest.raises(fc.InvalidValueError, match="sets one patient apart"):
        regress(frame, "y ~ I(x + (z > 8) * t / 1000 + (z > 8))")


def test_filled_rows_permit_only_what_was_declared():
    with (
        mock.patch("fedcomp.analytics.models.fitting.queries_of", return_value=[]),
        pytest.raises(fc.PrivacyError, match="did not declare the query Products"),
    ):
        regress(lacking(cohort(), x=0.2), "y ~ x", impute=2)


@pytest.mark.parametrize("strata", ["", " + strata(site)"])
@pytest.mark.parametrize("entry", ["", "start, "])
def test_the_hazard_is_nelson_and_aalens(entry, strata):
    frame = lacking(cohort(150), x=0.2).assign(time=lambda f: f.time.round(1) + 0.5)
    frame["start"] = (frame.time * frame.d / 2).round(1)
    found, at_site = {}, Hazard.at_site

    def noting(self, rows):
        return found.setdefault(rows.site, at_site(self, rows))

    with mock.patch.object(Hazard, "at_site", noting):
        regress(frame, f"Surv({entry}time, event) ~ x{strata}", impute=2)
    for site, rows in deal(frame).items():
        everyone = rows if strata else frame
        moments = everyone.time[everyone.event == 1].round(9).to_numpy()

        def at_risk(among, moments=moments):
            start, stop = among[["start", "time"]].round(9).to_numpy().T[..., None]
            return (start * bool(entry) < moments) & (moments <= stop)

        np.testing.assert_allclose(found[site], at_risk(rows) @ (1 / at_risk(everyone).sum(axis=0)))


def test_the_hazard_opens_times_only_if_the_fit_has_one_baseline():
    def searches(formula):
        """For each sum, the searches of the imputation models and of the fits."""
        found, advance = [], run._Run.advance

        def noting(self, total):
            shares, asked = advance(self, total), [each.query for each in self.batch]
            of_fits = [query.query for query in asked if isinstance(query, OnFilled)]
            found.append([sum(isinstance(q, Times) for q in each) for each in (asked, of_fits)])
            return shares

        with mock.patch.object(run._Run, "advance", noting):
            regress(lacking(cohort(), x=0.2), formula, impute=4)
        return np.max(found, axis=0)

    before, in_fits = searches("Surv(time, event) ~ x")
    assert before == 1 and 0 < in_fits < 4
    assert searches("Surv(time, event) ~ x + strata(site)")[0] == 0


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"impute": 1}, "whole number from 2 to 200"),
        ("y ~ x", {"impute": None, "auxiliary": ["z"]}, "--auxiliary needs --impute"),
        ("y ~ x", {"by_site": True}, "--impute takes no --by-site"),
        ("y ~ x + z + seldom", {}, "Too few patients have seldom"),
        ("y ~ local", {}, "local needs values at 3 sites"),
        ("y ~ C(grade) + z:I(grade > 1)", {}, "grade is read both as a category and as a number"),
        ("y ~ log(over - x)", {}, "undefined for some imputed values"),
    ],
)
def test_refusals(formula, options, message):
    frame = cohort().assign(
        seldom=lambda f: f.t.where(f.index < 9) + f.x,
        local=lambda f: f.x.where(f.index % 3 == 0),
        grade=lambda f: (f.t + f.d).where(f.index > 50),
        over=lambda f: f.x + np.exp(2 * f.z),
    )
    with pytest.raises(fc.FedcompError, match=message):
        regress(lacking(frame, x=0.3), formula, **options)


def test_an_auxiliary_column_that_the_model_reads_anyway_needs_approval():
    analysis = {"kind": "regress", "formula": "Surv(time, event) ~ x", "impute": 5}
    studies = [
        {"study": HEADER, "analyses": {"model": analysis | {"auxiliary": more}}}
        for more in ([], ["time"])
    ]
    assert len({plan_study(study).digest for study in studies}) == 2


def test_the_report_and_its_round_trip(tmp_path):
    analysis = {"kind": "regress", "formula": "d ~ x + g", "impute": 3, "auxiliary": ["z"]}
    columns = {"g": {"levels": [*"abc"]}, "x": {"label": "Marker"}}
    study = {"study": HEADER, "columns": columns, "analyses": {"model": analysis}}
    frame = lacking(cohort(), x=0.3, g=0.2)
    result = quick(deal(frame), study).run()
    result.save(tmp_path)
    assert Result.load(tmp_path / "results.json").to_text() == result.to_text()
    page, missing = result.to_html(), frame.x.isna().sum()
    assert f"{missing} ({100 * missing / len(frame):.1f}%)" in page
    assert "Missing values of g and Marker were taken to be missing at random" in page
    assert "z, as an auxiliary variable" in page and "the complete records, had" not in page


def test_it_rehearses_with_gaps(tmp_path):
    formula = "Surv(days, died) ~ arm + log(crp) + I(weight / height ** 2) + strata(site)"
    analyses = {
        "imputed": {"kind": "regress", "formula": formula, "impute": 2, "auxiliary": ["age"]},
        "complete": {"kind": "regress", "formula": formula},
    }
    columns = {"arm": {"levels": ["placebo", "drug"]}}
    done = rehearse({"study": HEADER, "columns": columns, "analyses": analyses}, tmp_path)
    imputed, complete = done.result["analyses"].values()
    assert (done.mistakes, done.slips) == ([], [])
    assert {"arm", "log(crp)", "weight"} <= set(imputed["imputation"]["columns"])
    assert imputed["rows"] > complete["rows"]


def assert_near_mice(result, wanted):
    """mice 3.15 made 100 imputations, by `norm` and `logreg`. It gives each term's figures."""
    coef, se, fmi = np.array(wanted).T
    noise = se * np.sqrt(fmi * (1 / 100 + 1 / result["imputations"]))
    assert (np.abs(coefs(result) - coef) < 3 * noise + 0.05 * se).all()
    np.testing.assert_allclose(errors(result), se, rtol=0.1)


@pytest.mark.slow
def test_a_cox_model_of_pbc_is_near_mice():
    formula = "Surv(time, died) ~ age + log(bili) + log(chol) + log(copper) + hepato + platelet"
    result = quick(by_centre(trial("pbc"), "site")).regress(formula, impute=40)
    wanted = [
        (0.0375765, 0.00796682, 0.074),
        (0.856618, 0.119858, 0.160),
        (-0.156656, 0.261438, 0.315),
        (0.360966, 0.140132, 0.290),
        (0.440360, 0.224990, 0.282),
        (-0.00113586, 0.000887975, 0.084),
    ]
    assert result["rows"] == 418
    assert_near_mice(result, wanted)


@pytest.mark.slow
def test_a_linear_model_of_opt_is_near_mice():
    """mice was told to `squeeze` its values into the recorded range."""
    formula = "Birthweight ~ Group + Age + BMI + Use_Tob + Education"
    study = quick(by_centre(trial("opt"), "site"))
    result = study.regress(formula, impute=40, auxiliary=["GA_at_outcome"])
    wanted = [
        (2980.13, 163.791, 0.039),
        (35.9472, 54.2888, 0.004),
        (4.90204, 5.00820, 0.005),
        (1.87798, 4.07477, 0.095),
        (-221.522, 102.033, 0.319),
        (41.3711, 73.5072, 0.011),
        (-45.4627, 68.2074, 0.006),
    ]
    assert result["rows"] == 823
    assert_near_mice(result, wanted)


@pytest.mark.slow
def test_the_heart_files_are_near_mice():
    formula = "y ~ age + sex + cp + trestbps + chol + thalach + exang + oldpeak"
    result = quick(by_centre(trial("heart"), "site")).regress(formula, impute=40)
    term = result["terms"]["thalach"]
    assert (term["coef"], term["se"]) == pytest.approx((-0.0169, 0.0041), abs=4e-4)
    assert result["rows"] == 920 and result["who_saw_what"]["calls"] <= 200


def covered(seed, rows=240):
    """Whether each interval holds its coefficient. A site lacks `t`, and `x` is missing by `y`."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rows)
    t = 1.0 * (rng.random(rows) < expit(z / 2))
    x = (z + t) / 2 + rng.normal(size=rows)
    y = 1 + z + x + t + 1.5 * rng.normal(size=rows)
    x[rng.random(rows) < expit(y / 2 - 1.5)] = t[::3] = np.nan
    frame = pd.DataFrame({"y": y, "z": z, "x": x, "t": t})
    result = regress(frame, "y ~ z + x + t", {"study": {**HEADER, "min_clients": 2}})
    return [term["low"] < 1 < term["high"] for term in result["terms"].values()]


@pytest.mark.slow
def test_intervals_cover():
    found = np.array([covered(seed) for seed in range(400)])
    assert 0.93 <= found.mean() <= 0.97
    assert (np.abs(found.mean(axis=0) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / len(found))).all()
