import statistics

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedcomp as fc
from fedcomp.analytics import Study
from tests.analytics.support import deal, patients, study, warned

FRAME = patients()


def assert_describes(entry, values):
    present = values.dropna().tolist()
    assert (entry["count"], entry["missing"]) == (len(present), len(values) - len(present))
    std = statistics.stdev(present)
    assert entry["mean"] == pytest.approx(statistics.mean(present), rel=1e-15, abs=1e-11 * std)
    assert entry["std"] == pytest.approx(std, rel=1e-10, abs=0)
    wanted = np.quantile(present, [0.25, 0.5, 0.75])
    found = np.array([entry["q1"], entry["median"], entry["q3"]])
    assert np.all(
        np.abs(found - wanted) <= entry["quantile_error"] + 2 * np.spacing(np.abs(wanted))
    )
    assert entry["quantile_error"] <= 1e-6 * (wanted[2] - wanted[0])


@pytest.fixture(scope="module")
def by_arm():
    with fc.record() as transcript:
        result = study(FRAME).stats(by="arm", histograms=True, correlations=True)
    return result, transcript


def test_table_1_equals_the_pooled_one(by_arm):
    columns = by_arm[0]["columns"]
    assert list(columns) == ["age", "dose", "sex", "died"]
    for name in ("age", "dose"):
        assert_describes(columns[name], FRAME[name])
        for arm, rows in FRAME.groupby("arm"):
            assert_describes(columns[name]["groups"][arm], rows[name])
    assert columns["age"]["quantile_error"] == 0
    for arm, rows in FRAME.groupby("arm"):
        men = columns["sex"]["groups"][arm]["levels"]["m"]
        assert men == {
            "count": sum(rows.sex == "m"),
            "percent": pytest.approx(100 * np.mean(rows.sex == "m")),
        }


def test_no_site_sends_a_value_in_the_clear(by_arm):
    result, transcript = by_arm
    uploads = [message for message in transcript if message.is_upload]
    assert all(message.encrypted for message in uploads)
    assert len(uploads) == result["who_saw_what"]["uploads"] == 3 * result["who_saw_what"]["calls"]
    assert "Names of columns and categories were shared openly" in result.to_text()


def test_tests_of_three_groups_equal_scipys(by_arm):
    columns, groups = by_arm[0]["columns"], [rows for _, rows in FRAME.groupby("arm")]
    anova, ranks = columns["age"]["tests"]
    assert anova["p"] == pytest.approx(stats.f_oneway(*(g.age for g in groups)).pvalue)
    assert ranks["p"] == pytest.approx(stats.kruskal(*(g.age for g in groups)).pvalue)
    rough = columns["dose"]["tests"][1]
    assert ranks["exact_ranks"] and not rough["exact_ranks"]
    assert rough["p"] == pytest.approx(
        stats.kruskal(*(g.dose.dropna() for g in groups)).pvalue, abs=0.01
    )
    wanted = stats.chi2_contingency(pd.crosstab(FRAME.arm, FRAME.sex)).pvalue
    assert columns["sex"]["tests"][0]["p"] == pytest.approx(wanted)


def test_tests_of_two_groups_equal_scipys():
    frame = FRAME.assign(rare=np.where(FRAME.index < 6, "yes", "no"))
    result = study(frame, min_cell=1).stats(["age", "rare"], by="died>0")
    assert list(result["groups"]) == ["died<=0", "died>0"]
    ages = [rows.age for _, rows in frame.groupby("died")]
    wanted = [
        stats.ttest_ind(*ages, equal_var=False),
        stats.mannwhitneyu(*ages, use_continuity=False),
        stats.fisher_exact(pd.crosstab(frame.died, frame.rare)),
    ]
    found = [test["p"] for column in result["columns"].values() for test in column["tests"]]
    assert found == pytest.approx([test.pvalue for test in wanted], rel=1e-9, abs=0)


def test_histograms_and_correlations_equal_the_pooled_ones(by_arm):
    for name in ("age", "dose", "died"):
        bins = by_arm[0]["columns"][name]["histogram"]
        assert sum(own["count"] for own in bins) == FRAME[name].count()
        for own in bins:
            low = -np.inf if own["low"] is None else own["low"]
            high = np.inf if own["high"] is None else own["high"]
            assert own["count"] == FRAME[name].between(low, high, "left").sum()
            assert not 0 < own["count"] < 5
    assert [own["low"] for own in bins] == [-0.5, 0.5]
    found = by_arm[0]["correlations"]
    np.testing.assert_allclose(found["r"], FRAME[found["columns"]].corr(), atol=1e-10)


def test_moments_and_quartiles_stay_accurate_at_any_scale():
    noise = np.random.default_rng(1).normal(size=60)
    frame = pd.DataFrame(
        {
            "offset": 1e9 + 1e-3 * noise,
            "last bits": 1e9 + np.spacing(1e9) * np.rint(noise),
            "tiny": 1e-120 * noise,
            "huge": -1e90 * np.abs(noise),
            "outlier": np.append(noise[1:], 1e15),
            "constant": 0.1,
            "zero": 0.0,
            "mostly zero": np.where(noise > 0.8, np.pi, 0),
        }
    )
    for name, entry in study(frame).stats()["columns"].items():
        assert_describes(entry, frame[name])


def test_a_spike_at_zero_is_warned_of_and_honest_zeros_are_not():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(
        {
            "chol": np.where(rng.random(200) < 0.2, 0, rng.normal(240, 50, 200)),
            "code": rng.integers(0, 3, 200),
            "visits": rng.geometric(0.2, 200) - 1,
            "flag": rng.choice([0, 100], 200),
            "edema": rng.choice([0, 0.5, 1], 200, p=[0.8, 0.14, 0.06]),
        }
    )
    [warning] = study(frame).stats()["warnings"]
    assert warning.startswith("chol has a suspicious spike at zero")


def test_sites_may_spell_names_and_levels_their_own_way_or_lack_a_column():
    sites = deal(FRAME[["age", "sex"]].assign(id=[f"P{i}" for i in range(300)]), 4)
    sites["s1"] = sites["s1"].assign(sex=lambda own: own.sex.str.upper()).rename(columns=str.upper)
    sites["s2"] = sites["s2"].drop(columns="age")
    result = Study(sites).stats()
    assert list(result["columns"]) == ["age", "sex"] and result["columns"]["age"]["missing"] == 75
    assert result["columns"]["sex"]["levels"]["F"]["count"] == sum(FRAME.sex == "f")
    assert warned(result, "s2 has no column 'age'") and warned(result, "id is left out")
    with pytest.raises(fc.InvalidValueError, match="no column 'agee' at s0.*Did you mean 'age'"):
        Study(sites).stats(["agee"])
    sites["s2"] = sites["s2"].assign(age="unknown")
    with pytest.raises(fc.InvalidValueError, match="age holds numbers at s0 and text at s2"):
        Study(sites).stats()


def test_a_rare_level_is_never_named_and_never_dropped_in_silence():
    frame = FRAME[["age", "sex"]].copy()
    frame.loc[0, "sex"] = "secret"
    result = study(frame, min_cell=1).stats(["sex"])
    assert result["columns"]["sex"]["levels"]["(other)"]["count"] == 1
    assert "secret" not in result.to_json()
    for analysis in (
        lambda own: own.stats(by="sex"),
        lambda own: own.regress("age", ["sex"]),
        lambda own: own.regress("sex", ["age"], reference={"sex": "f"}),
    ):
        with pytest.raises(fc.InvalidValueError, match="too rare for any site to name"):
            analysis(study(frame))


def test_a_file_that_changes_during_an_analysis_is_read_as_it_was_at_first(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in "abcd"]
    for path in paths:
        path.write_text("x\n1.5\n2.5\n")
    edited = Study(
        paths, progress=lambda step: "sum" in step and paths[0].write_text("x\n1.5\n10.5\n")
    )
    assert [edited.stats()["columns"]["x"]["mean"] for _ in range(2)] == [2, 3]


def test_a_skewed_column_keeps_its_ranks_apart():
    rng = np.random.default_rng(0)
    frame = FRAME[["sex"]].assign(load=np.exp(3 * rng.normal(size=300) + (FRAME.sex == "f")))
    ranks = study(frame).stats(by="sex")["columns"]["load"]["tests"][1]
    wanted = stats.kruskal(*(rows.load for _, rows in frame.groupby("sex")))
    assert ranks["statistic"] == pytest.approx(wanted.statistic, rel=0.01)


def test_an_outlier_does_not_round_the_printed_median_away():
    frame = pd.DataFrame({"x": [0.4, 0.5, 0.6] * 10 + [1e6]})
    assert "0.50 (0.40 to 0.60)" in study(frame).stats().to_text()


def test_rules_for_a_column_that_no_site_has_are_warned_of():
    columns = {"dosis": {"missing": [0]}, "Age": {"missing": [0]}}
    schema = {"columns": columns, "sites": {"s0": {"columns": {"doze": {"missing": [1]}}}}}
    assert study(FRAME, schema=schema).count("dose>1")["warnings"] == [
        f"The schema has rules for {name!r}, which no site has. Did you mean 'dose'?"
        for name in ("dosis", "doze")
    ]
