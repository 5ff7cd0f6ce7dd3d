"""360 made-up patients at three sites. One is 96 years old, and one lacks `crp`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedcomp.cli.main import main
from tests.analytics.support import deal, warned
from tests.analytics.trials import quick

FOLDER = Path(__file__).parent / "inputs" / "studies"
SITES = {name: pd.read_csv(FOLDER / f"{name}.csv") for name in ("Bern", "Graz", "Lyon")}
POOLED = pd.concat(SITES.values())


def document(name, *replacement):
    text = (FOLDER / f"{name}.toml").read_text()
    return tomllib.loads(text.replace(*replacement) if replacement else text)


def run(study, sites=SITES):
    return quick(sites, study).run()


def with_analyses(derive=(), **analyses):
    return {**document("count"), "derive": dict(derive), "analyses": analyses}


def published(result):
    """Without what repeats the study's own words."""
    text = json.dumps({key: result[key] for key in ("flow", "analyses", "warnings")})
    return text.replace("hiv==0", "hiv==1").replace("hiv == 0", "hiv == 1")


def test_an_innocent_study_runs_whole_and_its_models_have_the_same_patients():
    result = run(document("innocent"))
    first, second = (result["analyses"][name] for name in ("model1", "model2"))
    assert not any("withheld" in each for each in result["analyses"].values())
    assert first["rows"] == second["rows"] == len(POOLED.dropna()) == 345
    assert warned(first, "because they lack a value that model2 needs")
    assert result["analyses"]["table1"]["columns"]["crp"]["missing"] == 1
    assert result["who_saw_what"]["calls"] <= 20


def test_nested_models_have_the_same_patients():
    assert len({each["rows"] for each in run(document("nested"))["analyses"].values()}) == 1


def test_a_primary_analysis_loses_no_patient():
    study = document("nested")
    study["analyses"]["a"]["primary"] = True
    first, second = run(study)["analyses"].values()
    assert first["rows"] == POOLED.weight.count() and "differ from those of a" in second["withheld"]


@pytest.mark.parametrize("name", ["count", "criterion"])
def test_a_condition_on_one_patient_gives_the_same_whether_it_holds_or_not(name):
    other = ("hiv == 1", "hiv == 0") if name == "count" else ("hiv == 0", "hiv == 1")
    results = [run(document(name)), run(document(name, *other))]
    if name == "count":
        assert published(results[0]) == published(results[1])
        assert results[0]["analyses"]["a"]["count"] is None
    for result in results if name == "criterion" else ():
        assert result["flow"][0]["rows"] is result["flow"][1]["excluded"] is None
        assert result["analyses"]["a"]["rows_excluded"] is None


@pytest.mark.parametrize(
    ("name", "withheld"), [("subgroups", "b"), ("sparse_mean", "a"), ("capped", "a")]
)
def test_a_study_that_sets_the_oldest_patient_apart_is_withheld(name, withheld):
    assert list(run(document(name))["analyses"][withheld]) == ["withheld"]


@pytest.mark.parametrize(
    "formula",
    [
        "height + (age > 95) * sbp / 10000",
        "height + floor(age / 96) * sbp",
        "sbp * exp(5 * (age - 96))",
        "coalesce(crp, sbp)",
    ],
)
def test_a_value_hidden_in_a_mean_is_withheld(formula):
    study = with_analyses({"x": formula}, a={"kind": "stats", "columns": ["x"]})
    assert "sets one patient apart" in run(study)["analyses"]["a"]["withheld"]


def test_a_derived_copy_that_lacks_one_patient_has_the_same_patients_as_its_column():
    study = with_analyses({"x": "sbp + 0 * crp"}, a={"kind": "stats", "columns": ["sbp", "x"]})
    sbp, copy = run(study)["analyses"]["a"]["columns"].values()
    assert (sbp["count"], sbp["mean"]) == (copy["count"], copy["mean"])


def test_no_time_shows_what_was_packed_into_it():
    [group] = run(document("tie_break"))["analyses"]["a"]["groups"].values()
    times = [point["time"] for point in group["curve"]]
    times += [group[f"median{end}"] for end in ("", "_low", "_high")]
    assert len(times) > 20 and all(time == float(f"{time:.3g}") for time in times)


@pytest.mark.parametrize(
    "late", ["stage == IV", "not (stage in [I, II, III])", 'if_else(stage != "IV", 0, 1) > 0']
)
def test_a_count_is_known_under_any_name(late):
    stages = ["IV"] * 33 + ["I", "II", "III"] * 60
    arms = ["drug"] * 3 + ["placebo"] * 30 + ["drug", "placebo"] * 90
    study = {
        "derive": {"late": late},
        "columns": {"stage": {"levels": ["I", "II", "III", "IV"]}},
        "analyses": {
            "table": {"kind": "stats", "by": "arm", "columns": ["stage"]},
            "count": {"kind": "count", "where": 'late and arm == "placebo"'},
            "other": {"kind": "count", "where": "late"},
        },
    }
    found = run(study, deal(pd.DataFrame({"stage": stages, "arm": arms})))["analyses"]
    groups = found["table"]["columns"]["stage"]["groups"].values()
    assert [group["levels"]["IV"]["count"] for group in groups] == [None, None]
    assert (found["count"]["count"], found["other"]["count"]) == (None, 33)


def test_counts_whose_remainder_is_thin_are_not_all_given():
    ages = np.sort(POOLED.age)
    low = next(age for age in ages[20:] if 0 < np.sum(ages == age) < 5)
    wheres = {"young": f"age < {low}", "old": f"age >= {low + 1}", "older": f"age > {low}"}
    study = with_analyses(**{name: {"kind": "count", "where": w} for name, w in wheres.items()})
    counts = [each["count"] for each in run(study)["analyses"].values()]
    assert counts == [np.sum(ages < low), None, None]


def test_a_code_for_missing_is_not_a_blank():
    study = with_analyses(a={"kind": "stats", "columns": ["age", "crp"], "by": "hiv == 1"})
    study["columns"]["age"] = {"missing": [96]}
    age, crp = run(study)["analyses"]["a"]["columns"].values()
    assert crp["missing"] == 1
    assert age["missing"] is age["count"] is None and age["mean"] is not None
    assert 1 not in [group["missing"] for group in age["groups"].values()]


def test_the_other_analyses_are_written_and_the_command_fails(tmp_path):
    files = [str(FOLDER / f"{site}.csv") for site in SITES]
    command = ["run", str(FOLDER / "subgroups.toml"), *files, "--out", str(tmp_path)]
    assert main(command) == 1
    found = json.loads((tmp_path / "results.json").read_text())["analyses"]
    assert found["a"]["rows"] == sum(POOLED.age >= 65) and "withheld" in found["b"]


def test_asking_for_one_analysis_at_a_time_gives_no_more():
    study = quick(SITES, document("subgroups"))
    assert list(study.run(["b"])["analyses"]) == ["b"]
    assert "withheld" in study.run(["b"])["analyses"]["b"]
