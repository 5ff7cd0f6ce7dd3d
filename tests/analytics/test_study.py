import json
import os
import subprocess
import sys
import tomllib
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics import Study
from fedcomp.analytics.engine import run
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.models.pooled_baseline import RiskSums
from fedcomp.analytics.queries.agreement import Distribution
from fedcomp.cli.main import main
from fedcomp.tables import open_source
from tests.analytics.support import deal, patients, study, warned
from tests.analytics.trials import by_centre, cancer, quick
from tests.processes import ROOT

TEXT = """
id = "patient"
include = ["age >= 35", "not missing(dose)"]

[study]
title = "A trial"
sites = ["s0", "s1", "s2"]

[derive]
treated = "arm != placebo"
band = "cut(age, [50, 65])"

[columns]
arm = { levels = ["placebo", "low", "high"] }
sex = { levels = ["f", "m"], label = "Sex" }

[analyses]
table = { kind = "stats", by = "treated", columns = ["age", "band", "died"], where = "visit == 1" }
curves = { kind = "survival", time = "days", event = "died", by = "sex", where = "visit == 1" }
pooled = { kind = "regress", formula = "Surv(days, died) ~ treated + age", se = "cluster:patient" }
odds = { kind = "regress", formula = "died ~ treated + sex", iptw = "treated ~ rcs(age, 3)" }
rates = { kind = "regress", formula = "died ~ age + offset(log(days))", model = "poisson" }
spread = { kind = "regress", formula = "dose ~ age", by-site = true, where = "sex == f" }
"""
STUDY = tomllib.loads(TEXT)
FRAME = patients(900).assign(patient=np.arange(900) // 6 * 3 + np.arange(900) % 3)
FRAME["visit"] = 1 + FRAME.index // 3 % 2
FRAME["days"] = np.ceil(np.random.default_rng(3).exponential(1500 / FRAME.age))
USED = FRAME[FRAME.age >= 35].dropna()


@pytest.fixture
def queries(monkeypatch):
    """All that the sites are asked."""
    asked, answer = [], run.answers_to

    def noting(batch, *rest):
        asked.extend(each.query for each in batch)
        return answer(batch, *rest)

    monkeypatch.setattr(run, "answers_to", noting)
    return asked


@pytest.fixture(scope="module")
def ran():
    """The result, and each batch of queries with its total."""
    with mock.patch.object(run, "answers_to", wraps=run.answers_to) as answer:
        result = quick(deal(FRAME), STUDY).run()
    return result, [(call.args[0], call.args[2]) for call in answer.call_args_list]


def test_the_flow_adds_up_and_the_record_names_the_study(ran):
    result = ran[0]
    assert [step["rows"] for step in result["flow"]] == [900, len(USED)]
    assert FRAME.patient.nunique() - FRAME[FRAME.age >= 35].patient.nunique() < 5
    by_rows = {key: STUDY[key] for key in STUDY.keys() - {"id"}}
    flow = quick(deal(FRAME), {**by_rows, "analyses": {"a": {"kind": "stats"}}}).run()["flow"]
    assert [step["rows"] for step in flow] == [900, sum(FRAME.age >= 35), len(USED)]
    assert result["flow"][-1]["patients"] == USED.patient.nunique()
    for each in result["analyses"].values():
        assert sum(each[f"rows{key}"] for key in ("", "_excluded", "_dropped", "_withheld")) == 900
    assert result["record"]["digest"] == plan_of(TEXT).digest


def test_standardised_differences():
    table = quick(deal(FRAME), STUDY).stats(
        ["age", "band", "died"], by="treated", where="visit == 1", smd=True
    )
    columns, first = table["columns"], USED[USED.visit == 1]
    control, treated = (rows for _, rows in first.groupby(first.arm != "placebo"))
    for name, ddof in (("age", 1), ("died", 0)):
        a, b = control[name], treated[name]
        spread = np.sqrt((a.var(ddof=ddof) + b.var(ddof=ddof)) / 2)
        assert columns[name]["smd"] == pytest.approx(abs(a.mean() - b.mean()) / spread)
    assert list(columns["band"]["levels"]) == ["<50", "50 to <65", "65+"]


def plan_of(text):
    return plan_study(tomllib.loads(text.replace("[study]", '[study]\ndata = "table"')))


def test_a_study_says_what_it_reads_and_its_digest_follows_its_meaning():
    found = plan_of(TEXT)
    assert found.columns == ("age", "arm", "days", "died", "dose", "patient", "sex", "visit")
    respaced = TEXT.replace("age >= 35", "(age>=35.0)").replace(" ~ ", "~").replace("x == f", "x=f")
    assert plan_of(f"# A comment\n{respaced}").digest == found.digest
    for old, new in (("35", "36"), ("== f", "== m"), ("+ age", "+ dose"), ('"s2"', '"s3"')):
        assert plan_of(TEXT.replace(old, new)).digest != found.digest


def test_levels_that_are_equal_as_numbers_give_different_digests():
    text = TEXT.replace('"f", "m"', '"0389", "389"')
    first, second = (plan_of(text.replace("== f", f"== {code}")) for code in ("0389", "389"))
    assert first.digest != second.digest


def replay(path):
    """Prints what one site asks for and would sign, given the totals that are stored at `path`."""
    site = run.SiteRun(plan_of(TEXT), open_source(deal(FRAME)["s1"], site="s1"), min_rows=1)
    for total in (None, *np.load(path).values()):
        found = site.step(total)
        print(found if isinstance(found, bytes) else found.digest)


def test_the_totals_alone_give_the_same_bits_under_another_blas_kernel(ran, tmp_path, capsys):
    """FEDCOMP_OTHER_PYTHON can name an interpreter with another NumPy."""
    np.savez(path := tmp_path / "totals.npz", *(total for _, total in ran[1]))
    code = "import sys, tests.analytics.test_study as t; t.replay(sys.argv[1])"
    command = [os.environ.get("FEDCOMP_OTHER_PYTHON", sys.executable), "-c", code, path]
    settings = {"OPENBLAS_CORETYPE": "Nehalem", "PYTHONHASHSEED": "7"}
    done = subprocess.run(command, env=os.environ | settings, cwd=ROOT, capture_output=True)
    replay(path)
    assert done.stdout.decode() == capsys.readouterr().out, done.stderr
    assert b'"analyses"' in done.stdout and b'"withheld":"' not in done.stdout


def test_no_risk_set_differs_from_the_next_by_a_few_patients(ran):
    queries = (each.query for batch, _ in ran[1] for each in batch)
    pooled = next(query.pooled for query in queries if isinstance(query, RiskSums))
    pieces = pooled.piece_in[0, np.searchsorted(pooled.edges, USED.days), USED.died]
    sizes = USED.groupby(pooled.cells.cell_of[pieces]).patient.nunique()
    assert len(sizes) == len(pooled.cells) >= 10 and sizes.min() >= 5


FEW = FRAME.patient < 3


@pytest.mark.parametrize(
    ("formula", "flag"),
    [
        ("died ~ age + flag", 1 * FEW),
        ("died ~ age + flag", 1 * ~FEW),
        ("died ~ age + flag", 3.5 + FEW),
        (
            "age ~ sex * flag",
            1 * (FEW & (FRAME.sex == "m") | (FRAME.sex == "f") & (FRAME.age > 60)),
        ),
    ],
)
def test_a_term_that_tells_three_patients_apart_is_left_out_though_they_have_six_rows(
    formula, flag
):
    schema = {key: STUDY[key] for key in ("id", "study", "columns")}
    *kept, last = quick(deal(FRAME.assign(flag=flag)), schema).regress(formula)["terms"].values()
    assert last["coef"] is None and all(term["coef"] for term in kept)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("died ~ sex + flag", "set one patient apart"), ("died ~ I(patient == 7)", "identifies")],
)
def test_a_model_that_sets_one_patient_apart_gives_nothing(formula, message):
    flag = 1 * ((FRAME.sex == "f") ^ (FRAME.index == 7))
    schema = {key: STUDY[key] for key in ("id", "study", "columns")}
    with pytest.raises(fc.InvalidValueError, match=message):
        quick(deal(FRAME.assign(flag=flag)), schema).regress(formula)


def test_limits_count_patients_and_cover_the_rows_that_where_leaves_out():
    sites = deal(FRAME.assign(flag=1 * FEW))
    guarded = quick(sites, {"id": "patient", "study": {}})
    assert quick(sites).count("flag == 1")["count"] == 6
    assert guarded.count("flag == 1")["count"] is None
    assert guarded.stats(["flag"])["columns"]["flag"]["mean"] is None
    assert guarded.stats(["flag"], by="flag == 1")["groups"]["flag==1"]["rows"] is None
    assert guarded.regress("died ~ age", where="flag == 0")["rows_excluded"] is None


def binned_columns(queries, frame, schema, **options):
    quick(deal(frame), {"id": "patient", "study": {}, **schema}).stats(
        where="visit == 1", **options
    )
    return {q.variable.name for q in queries if isinstance(q, Distribution) and q.with_bins}


def test_comparing_the_sites_opens_no_histogram_of_a_few_patients(queries):
    frame = FRAME.assign(rare=FRAME.age.where(FEW))
    assert binned_columns(queries, frame, {}, columns=["age", "rare"]) == {"age", "visit"}


def test_the_id_is_neither_binned_under_another_name_nor_given_levels(queries):
    renamed = {"columns": {"age": {}, "code": {"from": "patient"}}}
    assert binned_columns(queries, FRAME, renamed) == {"age", "visit"}
    coded = {"columns": {"patient": {"levels": {"him": [7], "rest": [1, 2]}}}}
    with pytest.raises(fc.InvalidValueError, match="identifies patients, so it has no levels"):
        binned_columns(queries, FRAME, coded)


def test_the_command_writes_the_results_and_a_site_with_no_patient_stays(tmp_path, capsys):
    sites = {**deal(FRAME), "s3": FRAME.head(9).assign(age=20)}
    for name, frame in sites.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    text = TEXT.replace('"s2"]', '"s2", "s3"]').split("pooled =")[0]
    text += 'cox = { kind = "regress", formula = "Surv(days, died) ~ age + strata(site)" }'
    (tmp_path / "study.toml").write_text(text)
    files = [str(path) for path in tmp_path.glob("*.csv")]
    assert main(["run", str(tmp_path / "study.toml"), *files, "--out", str(tmp_path / "out")]) == 0
    found = json.loads((tmp_path / "out" / "results.json").read_text())["analyses"]
    assert found["cox"]["sites"] == ["s0", "s1", "s2"] and "Hazard ratio" in capsys.readouterr().out
    without = quick(
        by_centre(USED.assign(centre=(USED.index % 3).map(str))), {"id": "patient"}
    ).regress("Surv(days, died) ~ age + strata(site)")
    assert found["cox"]["terms"]["age"] == pytest.approx(without["terms"]["age"])
    options = [
        "--time",
        "days",
        "--event",
        "died",
        "--by",
        "sex",
        "--where",
        "visit == 1",
        "--json",
    ]
    assert main(["survival", *files, "--schema", str(tmp_path / "study.toml"), *options]) == 0
    assert json.loads(capsys.readouterr().out)["groups"] == found["curves"]["groups"]


def test_rows_used_dropped_and_withheld_add_up():
    rows = cancer()[["centre", "age", "meal.cal"]]
    result = Study(by_centre(rows), min_rows=6).stats(["meal.cal"])
    size = rows.groupby("centre").age.transform("size")
    values = rows.groupby("centre")["meal.cal"].transform("count")
    assert (result["rows"], result["rows_withheld"]) == (sum(size >= 6), sum(size < 6))
    column, meals = result["columns"]["meal.cal"], rows["meal.cal"][size >= 6]
    assert column["missing"] == meals.isna().sum()
    assert column["withheld"] == meals[values < 6].count() > 0


def test_rare_ones_tiny_shares_and_lost_digits():
    index = np.arange(15000)
    columns = {"four": 1 * (index < 4), "six": 1 * (index < 6), "big": 2**62 + index % 90}
    columns["wild"] = np.append([1e30, -1e30], index[2:] % 7)
    result = quick(deal(pd.DataFrame(columns))).stats()
    four = result["columns"]["four"]
    assert four["mean"] is four["levels"]["1"]["count"] is None
    assert "6 (<0.1)" in result.to_text(), result.to_text()
    assert warned(result, "big is so large") and warned(result, "The mean of wild is known only")


def test_an_odds_ratio_does_not_give_a_suppressed_cell_away():
    survivors = (1 - FRAME.died).cumsum() * (1 - FRAME.died)
    frame = FRAME.assign(smoker=1 * (survivors.between(1, 2) | (FRAME.died * FRAME.age > 80)))
    analyses = {
        "table": {"kind": "stats", "by": "died", "columns": ["smoker"]},
        "model": {"kind": "regress", "formula": "died ~ smoker"},
    }
    both = quick(deal(frame), {"analyses": analyses})
    for result in (both.regress("died ~ smoker", table=True), both.run()["analyses"]["model"]):
        assert [term["coef"] for term in result["terms"].values()] == [None, None]
        assert result["covariance"] == [[None, None]] * 2 and result["log_likelihood"] is None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"analyses": {"a": {"kind": "stats", "colums": []}}}, "Did you mean 'columns'"),
        ({"analyses": {"a": {"kind": "stats", "smd": "yes"}}}, "analyses.a: `smd` is true or"),
        ({"derive": {"bmi": "w / (h"}}, "In derive.bmi, at character 7"),
        ({"include": ["patient != 7"]}, "identifies patients"),
        ({"study": {"sites": ["s0", "s1", "x"]}}, "The study's sites are s0, s1, x"),
    ],
)
def test_a_mistake_in_a_study_file_is_named(edit, message):
    with pytest.raises(fc.InvalidValueError, match=message):
        study(FRAME, schema=STUDY | edit).run()
