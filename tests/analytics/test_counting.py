import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.expressions import parse
from fedcomp.tables.source import TableSource
from tests.analytics.support import patients, study, warned

FRAME = patients()


def test_counts_equal_the_pooled_ones():
    result = study(FRAME).count("age ≥ 65 and sex = 'm' or dose<0.5")
    rows = FRAME[FRAME.dose.notna() | (FRAME.age >= 65) & (FRAME.sex == "m")]
    assert result["count"] == len(rows.query("age >= 65 and sex == 'm' or dose < 0.5"))
    assert (result["rows"], result["rows_dropped"]) == (len(rows), 300 - len(rows))


@pytest.mark.parametrize("operator", [">=", "<"])
def test_a_small_count_or_remainder_is_suppressed(operator):
    result = study(FRAME).count(f"dose{operator}{FRAME.dose.max()!r}")
    assert result["count"] is None and warned(result, "--min-cell 1")


def test_sites_get_the_same_plan_and_views_whatever_the_hidden_threshold(monkeypatch):
    seen, read, plan = [], TableSource.read, fc.ExecutionContext.plan

    def noting_plan(context, computation):
        made = plan(context, computation)
        seen[-1].add(made.digest)
        return made

    monkeypatch.setattr(TableSource, "read", lambda *a: seen[-1].add(a[2]) or read(*a))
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
        with pytest.raises(fc.InvalidValueError, match="at most 1,024 points"):
            study(FRAME).count("dose>1", hide_threshold=True, grid=grid)
    with pytest.raises(fc.InvalidValueError, match="one column of numbers"):
        study(FRAME).count("dose>1 and age>3", hide_threshold=True)


def test_names_may_hold_spaces_and_quoted_operators():
    [[first, second]] = parse('blood pressure (mmHg) <> -1e3 && `a>b`=="x or y"').clauses
    assert (first.column, first.operator, first.value) == ("blood pressure (mmHg)", "!=", "-1e3")
    assert (second.column, second.value) == ("a>b", "x or y")
    assert parse("alive and well") == "alive and well"


@pytest.mark.parametrize("text", ["", ">1", "a>", "1<a<2", "a>1 and", "a>1 and b", "a=>1", "a>'1"])
def test_a_malformed_condition_is_refused(text):
    with pytest.raises(fc.InvalidValueError, match="Cannot read"):
        parse(text)


def test_a_condition_is_never_run_as_python(tmp_path):
    with pytest.raises(fc.InvalidValueError, match="should be a number"):
        study(FRAME).count(f"age>open({str(tmp_path / 'made')!r},'w').write('1')")
    assert not list(tmp_path.iterdir())
