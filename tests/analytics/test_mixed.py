"""Mixed models, against R's lme4 1.1.31 on the pooled rows.

R's fits were by bobyqa with rhoend = 1e-9, and glmer's with tolPwrss = 1e-13, and with nAGQ = 25
where there is one random effect. Likelihood ratios are from fits by maximum likelihood.
"""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import fedcomp as fc
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.methods.regress.mixed import search
from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.rehearsal import running
from fedcomp.cli.main import main
from tests.analytics.clustered import assert_equals_r, fit, pooled, visits
from tests.analytics.support import warned
from tests.analytics.trials import by_centre, quick

slow = pytest.mark.slow
HEADER = {"data": "visits", "sites": ["s0", "s1", "s2"]}


def case(data, formula, coefficients, errors, spread, ratio, model=None, marks=()):
    """`spread` has each group's SDs and correlation, and then any residual SD."""
    wanted = coefficients, errors, spread, ratio
    return pytest.param(data, formula, model, wanted, id=f"{data}: {formula}", marks=marks)


CASES = [
    case(
        "indo_rct",
        "y ~ t + risk + (1 | site)",
        [-2.9580291, -0.75663648, 0.57328834],
        [0.51778048, 0.26027853, 0.13955489],
        [0.53770672],
        24.813088,
    ),
    case(
        "opt",
        "Birthweight ~ Group + (1 | Clinic)",
        [3177.3003, 35.875945],
        [46.583376, 47.902936],
        [63.591426, 681.22818],
        0.56120664,
    ),
    case(
        "pbcseq",
        "log(bili) ~ years * trt + (1 + years | id)",
        [0.56303218, 0.17975703, -0.13324754, -0.004409397],
        [0.08255345, 0.017821531, 0.11610933, 0.024905104],
        [0.99859795, 0.1722144, 0.41684209, 0.34893169],
        151.08592,
    ),
    case(
        "Contraception",
        "use == 'Y' ~ age + urban + livch + (1 | district)",
        [-1.6901521, -0.0266, 0.7324134, 1.1093289, 1.3765277, 1.3456013],
        [0.14772544, 0.0078870058, 0.11948161, 0.15801149, 0.17479891, 0.17960289],
        [0.46421712],
        120.75143,
        marks=slow,
    ),
    case(
        "Contraception",
        "use == 'Y' ~ age + urban + (1 + urban | district)",
        [-0.7204462, 0.0092542083, 0.74159076],
        [0.10322433, 0.0055072901, 0.16882957],
        [0.59613537, 0.8191565, -0.8124372],
        19.992727,
    ),
    case(
        "Contraception",
        "use == 'Y' ~ age + urban + site + (1 | district)",
        [0.0090368336, 0.65491143],
        [0.0054062845, 0.11540513],
        [0.42368442],
        34.318229,
        marks=slow,
    ),
    case(
        "epil",
        "y ~ lbase * trt + V4 + (1 | id)",
        [1.8450139, 0.89025578, -0.35563876, -0.1597696, 0.26847549],
        [0.10737885, 0.13402932, 0.15038213, 0.054583708, 0.20080801],
        [0.51576161],
        69.506238,
        "poisson",
    ),
    case(
        "epil",
        "y ~ lbase + trt + period + (1 + period | id)",
        [1.9122694, 1.0115928, -0.3299233, -0.050533318],
        [0.13692706, 0.10052023, 0.15072262, 0.033037058],
        [0.65887609, 0.14772046, -0.61549402],
        61.432363,
        "poisson",
        slow,
    ),
    case(
        "sleepstudy",
        "Reaction ~ Days + (Days | id)",
        [251.4051, 10.467286],
        [6.8245558, 1.5457889],
        [24.740448, 5.9221333, 0.065551343, 25.591816],
        23.536537,
        marks=slow,
    ),
    case(
        "egsingle",
        "math ~ year + female + (1 | site) + (1 | id)",
        [-0.59654953, 0.76926224, -0.21533319],
        [0.15919362, 0.016186853, 0.11529841],
        [0.33720486, 0.72747415, 0.60381082],
        991.18027,
    ),
    case(
        "egsingle",
        "math ~ year + female + (1 + year | id) + (1 + year | site)",
        [-0.59869758, 0.8001987, -0.19735434],
        [0.14400104, 0.058957184, 0.11011258],
        [0.29906093, 0.13856717, 0.79555602, 0.70426077, 0.063931155, 1, 0.56783265],
        24.979803,
        marks=slow,
    ),
    case(
        "egsingle",
        "math ~ year + female + site + (1 | id)",
        [0.76925225, -0.20635988],
        [0.016190603, 0.11552357],
        [0.72749694, 0.60380524],
        991.61975,
    ),
]


def spread_of(result):
    for group in result["random"].values():
        yield group["sd"]
        for slope in group.get("slopes", {}).values():
            yield from (slope["sd"], *slope["correlations"].values())
    yield from [result["residual_std"]] if result["model"] == "linear" else []


@pytest.mark.parametrize(("data", "formula", "model", "wanted"), CASES)
def test_equals_lme4(data, formula, model, wanted):
    result, (coefficients, errors, spread, ratio) = fit(data, formula, model=model), wanted
    assert_equals_r(result, coefficients, errors)
    assert [*spread_of(result)] == pytest.approx(spread, rel=1e-4)
    assert result["lr_test"]["statistic"] == pytest.approx(ratio, rel=1e-6)
    assert result["lr_test"]["dof"] == len(set(result["terms"]) - {"intercept"})
    assert all(term["vif"] > 0.999 for name, term in result["terms"].items() if name != "intercept")
    assert warned(result, "on its boundary") == (1 in spread)


def test_regions_within_sites_with_an_offset():
    formula = "deaths ~ uvb + offset(log(expected)) + (1 | site) + (1 | region)"
    result = fit("Mmmec", formula, model="poisson")
    assert [*spread_of(result)] == pytest.approx([0.3702457, 0.21975326], rel=1e-5)
    assert result["log_likelihood"] == pytest.approx(-1095.3424)
    assert result["terms"]["uvb"]["coef"] == pytest.approx(-0.028216093, rel=1e-5)
    # glmer's rough Hessian gives 0.0113855. This is optimHess of the same likelihood, written out.
    assert result["terms"]["uvb"]["se"] == pytest.approx(0.01139582, rel=1e-5)
    assert result["estimation"] == "Laplace"
    assert warned(result, "With only 9 groups of site")
    assert warned(result, "Each value of region at each site counts as a group.")


def test_large_groups_need_fewer_points_for_the_same_likelihood():
    rows = visits(patients=6, each=1500, sd=0.3)
    result = fit(rows.rename(columns={"id": "ward"}), "ill ~ x + (1 | ward)")
    (intercept, slope), sd = (t["coef"] for t in result["terms"].values()), next(spread_of(result))
    total, effects = 0.0, np.linspace(-2, 2, 401)
    for _, group in rows.groupby("id"):
        margins = np.add.outer(effects, intercept + slope * group.x.values) * (
            2 * group.ill.values - 1
        )
        logs = special.log_expit(margins).sum(axis=1) + stats.norm.logpdf(effects, 0, sd)
        total += logs.max() + np.log(integrate.trapezoid(np.exp(logs - logs.max()), effects))
    assert result["log_likelihood"] == pytest.approx(total, abs=1e-7)


def test_a_balanced_design_gives_the_analysis_of_variance():
    rows = visits(sd=30)
    result, means = fit(rows, "y ~ (1 | id)"), rows.groupby("id").y
    within = means.var().mean()
    between = means.mean().var() - within / 4
    assert [*spread_of(result)] == pytest.approx(np.sqrt([between, within]), rel=1e-6)
    assert result["random"]["id"]["icc"] == pytest.approx(between / (between + within))
    assert result["random"]["id"]["groups"] == 60 and "lr_test" not in result


def test_correlations_within_sites_and_patients():
    result = fit(
        visits().assign(ill=lambda r: r.ill | (r.site == "s0") & (r.x > -0.5)),
        "ill ~ x + (1 | site) + (1 | id)",
    )
    site, patient = np.square([*spread_of(result)])
    found = [group["icc"] for group in result["random"].values()]
    assert site > 0.01
    assert found == pytest.approx(
        np.array([site, site + patient]) / (site + patient + np.pi**2 / 3)
    )
    assert warned(result, "few rows in each group of id")


@pytest.mark.parametrize("outcome", ["y", "ill"])
def test_a_variance_of_zero_gives_the_ordinary_fit(outcome):
    alike = visits().drop(columns="id")
    rows = pd.concat(alike.assign(site=site) for site in HEADER["sites"])
    result, plain = fit(rows, f"{outcome} ~ x + (1 | site)"), fit(rows, f"{outcome} ~ x")
    assert_equals_r(result, *([t[key] for t in plain["terms"].values()] for key in ("coef", "se")))
    assert result["random"] == {"site": {"groups": 3, "sd": 0, "icc": 0, "on_boundary": True}}
    assert warned(result, "A variance of (1 | site) is on its boundary")


def test_a_slope_varies_where_the_intercept_hardly_does():
    """The effects change places during the search."""
    rows = visits(sd=0, seed=3)
    rows["y"] += rows.x * np.random.default_rng(0).normal(0, 2, 60)[rows.id]
    result = fit(rows, "y ~ x + (1 + x | id)", per={"x": 10})
    assert [*spread_of(result)] == pytest.approx(
        [0.2222638, 15.85676, 0.1749397, 0.8759946], rel=1e-4
    )


def test_a_site_with_its_own_intercept_and_no_events_adds_nothing():
    """R's fit is to the other sites."""
    rows = visits(90)
    result = fit(rows.assign(ill=rows.ill * (rows.site != "s0")), "ill ~ x + site + (1 | id)")
    assert_equals_r(result, [0.555853], [0.175015])


def test_a_fit_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 2)
    with pytest.raises(fc.InvalidValueError, match=r"fit of \(1 \+ x \| id\) did not converge"):
        fit(visits(), "y ~ x + (1 + x | id)")


def test_groups_from_a_derived_column_and_a_site_without_rows():
    rows = visits().rename(columns={"id": "ward"})
    rows = pd.concat([rows, rows.head(20).assign(site="s3", y=np.nan)])
    schema = {"derive": {"wing": "floor(ward / 2)"}}
    derived = fit(rows, "y ~ x + (1 | wing)", schema)
    recorded = fit(rows.assign(wing=rows.ward // 2), "y ~ x + (1 | wing)")
    assert derived["random"]["wing"] == pytest.approx(recorded["random"]["wing"])


@slow
@pytest.mark.parametrize("ending", ["+ (1 | site) + (1 | id)", ""])
def test_after_imputation(ending):
    rows, options = visits(120), {} if ending else {"gee": "exchangeable"}
    lacking = rows.assign(x=rows.x.mask(rows.index % 7 == 0))
    whole = fit(rows, f"y ~ x + arm {ending}", **options)
    imputed = fit(lacking, f"y ~ x + arm {ending}", most_sums=200, impute=5, **options)
    found, wanted = imputed["terms"]["x"], whole["terms"]["x"]
    assert imputed["rows"] == 480 and found["se"] > wanted["se"]
    assert found["coef"] == pytest.approx(wanted["coef"], abs=wanted["se"])
    found, wanted = (
        r["random"]["id"]["icc"] if ending else r["correlation"] for r in (imputed, whole)
    )
    assert found == pytest.approx(wanted, abs=0.05) and "imputation" in str(imputed)


def test_repeated_rows_that_the_groups_ignore_are_pointed_out():
    assert warned(fit(visits(), "y ~ x + (1 | site)"), "Group the rows with (1 | id).")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | id) + (1 | arm)", {}, "one random term for the sites, and one for groups"),
        ("y ~ x + (1 | site) + (x | site)", {}, "one random term for the sites"),
        ("y ~ x + site + (1 | site)", {}, "either a term or random"),
        ("y ~ arm + (1 + x | id)", {}, "x has a random slope, so make it a term"),
        ("y ~ x + arm + (1 + arm | id)", {}, "no group of id within which arm varies"),
        ("arm ~ x + (1 | id)", {}, "no group of id within which arm varies"),
        ("y ~ x + (1 | x)", {}, "no group of x with several rows"),
        ("y ~ rcs(x, 5) + (rcs(x, 5) | id)", {}, "has 4 slopes. The most is 3"),
        ("y ~ rcs(x, 4) + (rcs(x, 4) | id)", {}, "as many effects as there are rows"),
        ("y ~ x + (1 | site) + (1 | centre)", {}, "Each site has one group of centre"),
        ("ill ~ x + cured + (1 | id)", {}, "Separation: cured predicts"),
        ("Surv(y, ill) ~ x + (1 | id)", {}, "is linear, logistic or poisson"),
        ("ill ~ x + (1 | id)", {"model": "negbin"}, "is linear, logistic or poisson"),
        ("y ~ x + (1 | id)", {"se": "HC0"}, "takes no --se"),
        ("y ~ x + (1 | id)", {"gee": "exchangeable"}, "takes no --gee"),
        ("y ~ x + (1 | id)", {"penalty": "lasso"}, "takes no"),
        ("y ~ x + (1 | id)", {"weights": "x"}, "takes no --weights"),
    ],
)
def test_what_is_not_fitted(formula, options, message):
    rows = visits().assign(centre=1, cured=lambda r: 1 * ((r.ill == 0) & (r.id < 20)))
    with pytest.raises(fc.InvalidValueError, match=message):
        fit(rows, formula, **options)


def test_a_variance_that_would_describe_a_few_patients_is_withheld():
    rows = visits()
    two_return = rows[(rows.id < 2) | ~rows.id.duplicated()]
    with pytest.raises(WithheldError, match="id with several rows have fewer than 5 patients"):
        fit(two_return, "y ~ x + (1 | id)")
    with pytest.raises(WithheldError, match="within which x varies have fewer than 5 patients"):
        fit(rows.assign(x=rows.x.where(rows.id < 2, rows.id)), "y ~ x + (1 + x | id)")
    with pytest.raises(WithheldError, match="groups of mark set fewer than 5 patients apart"):
        fit(rows.assign(mark=1 * (rows.id == 7)), "y ~ x + (1 | mark)")


@pytest.mark.parametrize("ending, options", [("+ (1 | id)", {}), ("", {"gee": "exchangeable"})])
def test_estimates_are_rounded_if_only_a_few_patients_missed_a_visit(ending, options):
    formula, rows = f"y ~ arm {ending}", visits()
    ruled, exact = (fit(rows.drop(0), formula, min_cell=k, **options) for k in (5, 1))
    assert warned(ruled, "estimates are rounded")
    for term, wanted in zip(ruled["terms"].values(), exact["terms"].values(), strict=True):
        assert term["coef"] == round(term["coef"], 2) != wanted["coef"]
        assert term["coef"] == pytest.approx(wanted["coef"], abs=wanted["se"] / 8)
    assert not warned(fit(rows.drop(range(0, 40, 4)), formula, **options), "are rounded")


def test_a_model_that_gives_back_a_thin_cell_hides_its_variances_too():
    rows = visits(200, 1).drop(columns="id").assign(ill=lambda r: r.ill * (r.arm | (r.index < 4)))
    assert 0 < rows.ill[rows.arm == 0].sum() < 5
    result = fit(rows, "ill ~ arm + (1 | site)")
    assert result["terms"]["arm"]["coef"] is None and result["log_likelihood"] is None
    assert result["random"]["site"] == {"groups": 3, "sd": None, "icc": None, "on_boundary": None}
    assert "site: intercept 3 * *" in " ".join(str(result).split())


def study_of(*formulas, **more):
    analyses = {f"m{n}": {"kind": "regress", "formula": f} for n, f in enumerate(formulas)}
    return {"id": "id", "study": HEADER, "analyses": analyses, **more}


def test_an_approval_covers_the_random_effects():
    endings = ["", "+ (1 | site)", "+ (1 | id)", "+ (1 + x | id)", "+ (1 | ward)", "+ (x|id)"]
    digests = [plan_study(study_of(f"y ~ x {ending}")).digest for ending in endings]
    assert len(set(digests)) == 5 and digests[3] == digests[5]


@slow
def test_each_kind_rehearses(tmp_path):
    study = study_of(
        "y ~ x + (1 | site) + (1 + x | id)",
        "y > 50 ~ x + (1 | site)",
        "y ~ x + (1 | ward)",
        "y ~ x + (1 | doctor)",
        "y ~ x + (1 | wing)",
        columns={"doctor": {"type": "number"}, "wing": {"levels": ["east", "west", "north"]}},
    )
    study["analyses"] |= {
        "counts": {"kind": "regress", "formula": "falls ~ x + (1 | id)", "model": "poisson"},
        "gee": {"kind": "regress", "formula": "y > 50 ~ x", "gee": "exchangeable"},
    }
    (path := tmp_path / "study.json").write_text(json.dumps(study))
    done = running.rehearse(path, tmp_path / "out")
    assert (done.mistakes, done.slips) == ([], [])
    assert all(each["terms"]["x"]["se"] > 0 for each in done.result["analyses"].values())


@slow
def test_a_curve_rehearses_beside_repeated_rows():
    study = study_of("y ~ x + (1 | id)")
    curve = {"kind": "survival", "time": "days", "event": "died", "where": "visit == 1"}
    study["analyses"]["curve"] = curve
    assert not any(running.findings(plan_study(study)))


def test_the_command_prints_the_random_effects(tmp_path, capsys):
    for site, rows in by_centre(pooled("sleepstudy"), "site").items():
        rows.rename(columns={"id": "who"}).to_csv(tmp_path / f"{site}.csv", index=False)
    files, formula = map(str, sorted(tmp_path.iterdir())), "Reaction ~ Days + (1 + Days | who)"
    assert main(["regress", *files, "--formula", formula, "--sums", "masks"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Linear mixed model: Reaction" in printed
    assert "Each who (18 groups) had a random intercept and slope for Days." in printed
    assert "who: intercept 18 24.7 0.683 Days 5.92 0.07" in printed


def test_estimates_are_rounded_if_only_one_patient_of_an_arm_missed_a_visit():
    rows = visits()
    firsts = rows.drop_duplicates("id")
    many, one = (arm.index for _, arm in firsts.groupby("arm"))
    assert warned(fit(rows.drop([*many[:9], one[0]]), "y ~ arm + (1 | id)"), "are rounded")
    assert not warned(fit(rows.drop([*many[:9], *one[:5]]), "y ~ arm + (1 | id)"), "are rounded")


def test_a_few_sites_intercepts_do_not_give_a_thin_sites_mean():
    rows = pd.DataFrame({"sbp": np.random.default_rng(0).normal(140, 15, 243)})
    sites = {"a": rows[:3], "b": rows[3:63], "c": rows[63:123], "d": rows[123:183]}
    with pytest.raises(WithheldError, match="solved for each one's mean"):
        quick(sites).regress("sbp ~ 1 + (1 | site)")
    assert quick(sites, min_rows=5).regress("sbp ~ 1 + (1 | site)")["rows"] == 180
    assert quick({**sites, "e": rows[183:]}).regress("sbp ~ 1 + (1 | site)")["rows"] == 243
