import socket

import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

import fedcomp as fc
from fedcomp.analytics import Study
from tests.analytics.support import deal, patients, warned
from tests.analytics.trials import assert_terms, cancer, cgd
from tests.deployment.harness import Deployment

pytestmark = pytest.mark.slow

FRAME = patients()
SCHEMA = {
    "columns": {
        "age": {"type": "number"},
        "died": {"type": "number"},
        "arm": {"levels": ["placebo", "low", "high"]},
    }
}


def site_of(frame, centre):
    return [f"s{number % 3}" for number in frame.groupby(centre).ngroup()]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Sites that share no names. One has a word among its doses."""
    folder, sites = tmp_path_factory.mktemp("deployment"), deal(FRAME)
    sites["s0"] = sites["s0"].assign(dose="secret")
    tables = {"trial": sites}
    for data, frame, centre in (("lung", cancer(), "centre"), ("cgd", cgd(), "center")):
        tables[data] = dict(list(frame.groupby(site_of(frame, centre))))
    files = {site: {data: folder / f"{data}-{site}.csv" for data in tables} for site in sites}
    for site, paths in files.items():
        for data, path in paths.items():
            tables[data][site].to_csv(path, index=False)
    with Deployment(folder, sites) as running:
        running.set_policy(*sites, share_names=False)
        running.start_all(files)
        yield running


def remote(deployment, schema):
    return Study.remote(deployment.kit("server"), "trial", schema=schema)


def test_a_full_schema_needs_no_names_from_the_sites(deployment):
    options = {"label": "age", "features": ["died", "arm"], "site_effects": True}
    result = remote(deployment, SCHEMA).regress(**options)
    assert result["terms"] == Study(deal(FRAME), schema=SCHEMA).regress(**options)["terms"]
    assert result["warnings"] == [] and "share_names" not in deployment.log("s1")
    assert not result["who_saw_what"]["names_in_the_clear"]


def test_stats_falls_back_on_the_schemas_columns(deployment):
    result = remote(deployment, SCHEMA).stats()
    assert list(result["columns"]) == list(SCHEMA["columns"]) and warned(result, "No site shares")
    with pytest.raises(fc.InvalidValueError, match="--schema"):
        remote(deployment, None).stats()


def test_a_sites_fault_stays_in_its_own_log(deployment):
    with pytest.raises(fc.InvalidValueError, match="s0 could not read") as caught:
        remote(deployment, {"columns": {"dose": {"type": "number"}}}).count("dose>1")
    assert "line 2" in deployment.log("s0") and "line 2" not in str(caught.value)
    assert "secret" not in deployment.log("s0")


def test_a_busy_port_is_not_taken_for_sites_that_share_no_names(deployment):
    host, port = deployment.address.rsplit(":", 1)
    with socket.create_server((host, int(port))), pytest.raises(fc.ExecutionError, match=port):
        remote(deployment, SCHEMA).stats()


def lung_study(deployment):
    schema = {
        "study": {"data": "lung", "sites": ["s0", "s1", "s2"], "min_cell": 1},
        "columns": {"sex": {"levels": ["1", "2"]}},
    }
    return Study.remote(deployment.kit("server"), schema=schema, sums="masks")


@pytest.mark.parametrize(
    ("ties", "strata"), [("efron", ""), ("breslow", ""), ("efron", "+ strata(site)")]
)
def test_cox_on_real_centres_equals_the_pooled_fit(deployment, ties, strata):
    formula = "Surv(time, status == 2) ~ age + sex + ph.ecog" + strata
    rows = cancer().assign(site=site_of(cancer(), "centre")).dropna(subset="ph.ecog")
    terms, groups = rows[["age", "sex", "ph.ecog"]], rows.site.to_numpy() if strata else None
    wanted = sm.PHReg(rows.time, terms, rows.status - 1, strata=groups, ties=ties).fit()
    assert_terms(lung_study(deployment).regress(formula, ties=ties), wanted.params, wanted.bse)


def test_linear_and_logistic_models_on_real_centres_equal_the_pooled_fits(deployment):
    study, rows = lung_study(deployment), cancer().assign(died=lambda rows: rows.status - 1)
    wanted = smf.ols("time ~ C(sex) + age", rows).fit(cov_type="HC3")
    result = study.regress("time ~ sex + age", model="linear", se="HC3")
    assert_terms(result, wanted.params, wanted.bse)
    wanted = smf.logit("died ~ C(sex) + age", rows).fit(disp=0)
    result = study.regress("I(status == 2) ~ sex + age", model="logistic")
    assert_terms(result, wanted.params, wanted.bse)


def test_kaplan_meier_on_real_centres_equals_the_pooled_curves(deployment):
    rows = cancer()
    result = lung_study(deployment).survival("time", "status == 2", by="sex")
    for sex, group in rows.groupby("sex"):
        wanted = SurvfuncRight(group.time, group.status - 1).quantile(0.5)
        assert result["groups"][str(sex)]["median"] == pytest.approx(wanted)
    statistic, p = survdiff(rows.time, rows.status - 1, rows.sex)
    assert result["logrank"] == pytest.approx({"statistic": statistic, "p": p, "dof": 1})


def test_poisson_on_real_centres_equals_the_pooled_fit(deployment):
    schema = {"study": {"data": "cgd"}, "columns": {"treat": {"levels": ["placebo", "rIFN-g"]}}}
    study = Study.remote(deployment.kit("server"), schema=schema)
    result = study.regress("infections ~ treat + age + offset(log(days))", model="poisson")
    wanted = smf.poisson("infections ~ treat + age", cgd(), exposure=cgd().days).fit(disp=0)
    assert_terms(result, wanted.params, wanted.bse)
