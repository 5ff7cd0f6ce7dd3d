import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics import Study
from tests.analytics.support import deal, patients, study, warned
from tests.analytics.trials import quick

FRAME = patients()


def test_small_cells_and_their_complements_are_suppressed():
    frame = pd.DataFrame({"blood": ["A"] * 30 + ["B"] * 20 + ["AB"] * 3, "x": range(53)})
    schema = {"columns": {"blood": {"levels": ["A", "B", "AB", "O"]}}}
    result = study(frame, schema=schema).stats()
    levels = result["columns"]["blood"]["levels"]
    assert [own["count"] for own in levels.values()] == [30, None, None, 0]
    assert levels["AB"]["percent"] is None and warned(result, "fewer than 5")
    grouped = study(frame, schema=schema).stats(by="blood")
    assert [own["rows"] for own in grouped["groups"].values()] == [30, None, None, 0]
    column = grouped["columns"]["x"]
    assert [own["mean"] for own in column["groups"].values()] == [14.5, None, None, None]
    assert column["tests"] == [] and column["mean"] == 26


def test_a_column_that_rests_on_too_few_sites_is_not_summed():
    sites = deal(FRAME[["age", "dose"]])
    sites["s0"] = sites["s0"].assign(dose=[1.0] + [None] * 99)
    result = Study(sites).stats(["age", "dose"], correlations=True)
    assert result["columns"]["dose"]["mean"] is None and warned(result, "fewer than 3 sites")
    assert result["correlations"]["columns"] == ["age"]


@pytest.mark.parametrize("usual", [0, 50, 0.3, -7.5])
def test_a_column_that_is_the_same_for_all_but_two_patients_describes_nobody(usual):
    given = study(FRAME.assign(x=usual + 20.1 * (FRAME.index < 2)))
    assert given.stats(["x"])["columns"]["x"]["mean"] is None
    assert given.regress("age ~ x + sex")["terms"]["x"]["coef"] is None
    many = FRAME.assign(x=usual + 20.1 * (FRAME.index < 9))
    assert study(many).stats(["x"])["columns"]["x"]["mean"] == pytest.approx(many.x.mean())


def table_of(cells):
    """What Table 1 shows of a table of groups by levels, with the total as its first line."""
    places = np.repeat(np.argwhere(np.ones_like(cells)), np.ravel(cells), axis=0)
    columns = {name: {"levels": [*range(n)]} for name, n in zip("gx", np.shape(cells), strict=True)}
    result = quick(deal(pd.DataFrame(places, columns=[*"gx"])), {"columns": columns})
    column = result.stats(["x"], by="g")["columns"]["x"]
    lines = [column, *column["groups"].values()]
    return [[level["count"] for level in line["levels"].values()] for line in lines]


def test_lines_that_each_hide_two_cells_do_not_together_give_one_away():
    shown = table_of([[3, 3, 1, 40], [3, 3, 40, 40], [40, 40, 3, 3], [40, 40, 3, 3]])
    assert sum(count == 40 for line in shown for count in line) < 7


def test_a_subgroup_in_which_nobody_lacks_a_value_does_not_give_its_hidden_level_away():
    stages = ["I"] * 30 + ["II"] * 20 + ["III"] * 2 + ["I", "II", "III", None] * 10
    rows = pd.DataFrame({"stage": stages, "sex": ["m"] * 52 + ["f"] * 40, "age": range(92)})
    given = quick(deal(rows), {"columns": {"stage": {"levels": ["I", "II", "III"]}}})
    levels = given.stats(["stage"], where="sex == m")["columns"]["stage"]["levels"]
    assert [level["count"] for level in levels.values()] == [30, None, None]
    groups = given.stats(["age"], by="stage", where="sex == m")["groups"]
    assert [group["rows"] for group in groups.values()] == [30, None, None]


def test_levels_that_the_sites_named_are_known_to_add_up_to_the_total():
    rows = patients(600).assign(t=lambda rows: 1 * (rows.sex == "m"))
    rows = rows.drop(rows.query("arm == 'high' and t == 1 and died == 1").index[3:])
    table = quick(deal(rows)).stats(["arm"], by="t==1 and died==1")["columns"]["arm"]
    for group in table["groups"].values():
        assert [level["count"] for level in group["levels"].values()].count(None) == 2
    groups = quick(deal(rows)).stats(["age"], by="arm", where="t==1 and died==1")["groups"]
    assert [group["rows"] for group in groups.values()].count(None) == 2


def test_an_ordered_category_of_words_is_no_number():
    rows = FRAME.assign(arm=pd.Categorical(FRAME.arm, ["placebo", "low", "high"], ordered=True))
    with pytest.raises(fc.InvalidValueError, match="arm"):
        quick(deal(rows)).regress("age ~ I(2 * arm)")


def test_a_derived_category_is_shown_whole_where_no_row_lacks_its_inputs():
    document = {"derive": {"band": "cut(age * dose, [60])"}, "include": ["not missing(dose)"]}
    table = quick(deal(FRAME), document).stats(["band"], where="age > 40")
    rows = FRAME[FRAME.age > 40].dropna()
    wanted = [sum(rows.age * rows.dose < 60), sum(rows.age * rows.dose >= 60)]
    assert [level["count"] for level in table["columns"]["band"]["levels"].values()] == wanted


def test_no_zero_says_which_group_a_rare_levels_patients_are_in():
    assert [line[1] for line in table_of([[30, 2], [30, 0]])] == [None] * 3


@pytest.mark.parametrize("sign", [1, -1])
def test_the_end_bins_do_not_place_the_most_extreme_patients(sign):
    values = sign * np.append(np.random.default_rng(0).normal(size=80), [40.5, 77.7])
    bins = study(pd.DataFrame({"x": values})).stats(histograms=True)["columns"]["x"]["histogram"]
    assert bins[0]["low"] is bins[-1]["high"] is None and min(own["count"] for own in bins) >= 5
    assert max(abs(own["high"]) for own in bins[:-1]) < 5


def test_table_1_hides_the_figures_that_give_a_codes_small_count_away():
    deaths = FRAME.died.cumsum() * FRAME.died
    frame = FRAME.assign(rare=1 + deaths.between(1, 3), common=FRAME.index % 2)
    result = study(frame).regress("died", ["common", "rare"], table=True)
    rare, common = result["columns"]["rare"], result["columns"]["common"]
    for entry in (rare, *rare["groups"].values()):
        assert entry["suppressed"] and entry["mean"] is entry["std"] is entry["median"] is None
    assert (rare["tests"], rare["histogram"], common["mean"]) == ([], None, 0.5)
    # All three died, which "separation" would tell.
    assert result["terms"]["rare"]["problem"] == "suppressed"
    assert "eparation" not in result.to_html() + result.to_csv() + result.to_json()
