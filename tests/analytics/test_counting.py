import json

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.engine.session import Session
from fedcomp.analytics.queries.sorting import present_in_order
from fedcomp.cli.main import main
from fedcomp.tables.source import TableSource
from tests.analytics.support import deal, patients, study, warned

FRAME = patients()


def test_counts_equal_the_pooled_ones():
    result = study(FRAME).count("age ≥ 65 and sex = 'm' or dose<0.5")
    rows = FRAME[FRAME.dose.notna() | (FRAME.age >= 65) & (FRAME.sex == "m")]
    assert result["count"] == len(rows.query("age >= 65 and sex == 'm' or dose < 0.5"))
    assert (result["rows"], result["rows_dropped"]) == (len(rows), 300 - len(rows))


@pytest.mark.parametrize("operator", [">=", "<"])
def test_a_small_count_or_remainder_is_suppressed(operator):
    result = study(FRAME).count(f"dose{operator}{FRAME.dose.max()!r}")
    assert result["count"] is None and warned(result, "fewer than 5 patients")


def test_sites_get_the_same_plan_and_views_whatever_the_hidden_threshold(monkeypatch):
    seen, read, plan, run = [], TableSource.read, fc.ExecutionContext.plan, Session.run

    def noting_plan(context, computation):
        made = plan(context, computation)
        seen[-1].add(made.digest)
        return made

    monkeypatch.setattr(TableSource, "read", lambda *a: seen[-1].add(a[2]) or read(*a))
    monkeypatch.setattr(Session, "run", lambda *a: seen[-1].add(str(a[1].document)) or run(*a))
    monkeypatch.setattr(fc.ExecutionContext, "plan", noting_plan)
    # 64.5 is off the grid, and exact all the same, since every age is on it.
    for where in ("age>64.5", "age<=40 or age==77"):
        seen.append(set())
        with fc.record() as transcript:
            result = study(FRAME).count(where, hide_threshold=True, grid=(0, 100, 1))
        assert result["count"] == len(FRAME.query(where))
        to_sites = [message for message in transcript if message.receiver == "s0"]
        assert to_sites[-1].encrypted and "mask key" in to_sites[-1].contents
    assert seen[0] == seen[1]


def test_a_hidden_threshold_between_grid_points_is_refused_rather_than_rounded():
    with pytest.raises(fc.InvalidValueError, match="--grid LOW:HIGH:STEP with 1.25"):
        study(FRAME).count("dose>1.25", hide_threshold=True, grid=(0, 5, 0.5))
    for grid in [(0, 1e9, 1), (1, 0, 1), (0, np.nan, 1)]:
        with pytest.raises(fc.InvalidValueError, match="at most 1,048,576 points"):
            study(FRAME).count("dose>1", hide_threshold=True, grid=grid)
    with pytest.raises(fc.InvalidValueError, match="one column of numbers"):
        study(FRAME).count("dose>1 and age>3", hide_threshold=True)


def test_the_default_grid_covers_the_data_and_the_files_criteria_apply():
    frame = FRAME.assign(dose=FRAME.dose.round(1))
    schema = {"include": ["sex == 'f'"], "derive": {"twice": "2 * dose"}}
    result = study(frame, schema=schema).count("twice<=0.6", hide_threshold=True)
    women = frame.query("sex == 'f'").dropna()
    assert (result["count"], result["rows"]) == ((women.dose <= 0.3).sum(), len(women))
    assert result["grid"]["low"] < 0 and "hidden from the sites" in str(result)
    assert not any("no total" in line for line in result["who_saw_what"]["server"])


def test_a_hidden_count_of_few_patients_is_suppressed_however_many_rows_they_have():
    frame = FRAME.assign(id=np.arange(300))
    frame.loc[:29:3, ["id", "age"]] = 0, 99
    sites = study(frame, schema={"id": "id"})
    result = sites.count("age>95", hide_threshold=True, grid=(0, 100, 5))
    assert result["count"] is None and result["suppressed"]
    assert sites.count("age>60", hide_threshold=True, grid=(0, 100, 5))["count"] == sum(
        frame.age > 60
    )


@pytest.mark.slow
def test_a_grid_of_a_million_points():
    frame = FRAME.assign(dose=FRAME.dose.round(5))
    threshold = frame.dose.sort_values().iloc[100]
    result = study(frame).count(f"dose<={threshold}", hide_threshold=True, grid=(0, 10.48575, 1e-5))
    assert (result["count"], result["grid"]["points"]) == (101, 2**20)


def test_the_command_hides_a_threshold(tmp_path, capsys):
    for name, rows in deal(FRAME).items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    options = ["--where", "age>=65", "--hide-threshold", "--grid", "0:100:5", "--json"]
    assert main(["count", *map(str, tmp_path.iterdir()), *options]) == 0
    assert json.loads(capsys.readouterr().out)["count"] == sum(FRAME.age >= 65)


def test_a_study_that_the_sites_are_sent_hides_no_threshold():
    analyses = {"old": {"kind": "count", "where": "age>65", "hide_threshold": True}}
    with pytest.raises(fc.InvalidValueError, match="none of them hides a threshold"):
        study(FRAME, schema={"analyses": analyses}).run()
    with pytest.raises(fc.InvalidValueError, match="states all that it asks"):
        study(FRAME, schema={"study": {}}).count("age>65", hide_threshold=True)


@pytest.mark.parametrize("hide", [False, True])
def test_a_condition_is_never_run_as_python(tmp_path, hide):
    where = f"age>open({str(tmp_path / 'made')!r},'w').write('1')"
    with pytest.raises(fc.InvalidValueError):
        study(FRAME).count(where, hide_threshold=hide)
    assert not list(tmp_path.iterdir())


def test_many_values_are_put_in_order_without_the_missing():
    values = np.random.default_rng(0).normal(size=5000)
    values[::7], values[1::7] = np.nan, -np.nan
    np.testing.assert_array_equal(present_in_order(values), np.sort(values[~np.isnan(values)]))
