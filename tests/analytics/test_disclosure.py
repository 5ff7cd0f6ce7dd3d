import numpy as np
import pandas as pd
from scipy.optimize import linprog

from fedcomp.analytics import Study
from fedcomp.analytics.quantiles import merged_bins
from fedcomp.analytics.suppression import protect_table
from tests.analytics.support import deal, patients, study, warned

FRAME = patients()


def test_small_cells_and_their_complements_are_suppressed():
    frame = pd.DataFrame({"blood": ["A"] * 30 + ["B"] * 20 + ["AB"] * 3, "x": range(53)})
    schema = {"columns": {"blood": {"levels": ["A", "B", "AB", "O"]}}}
    result = study(frame, schema=schema).stats()
    levels = result["columns"]["blood"]["levels"]
    assert [own["count"] for own in levels.values()] == [30, None, None, 0]
    assert levels["AB"]["percent"] is None and warned(result, "--min-cell 1")
    grouped = study(frame, schema=schema).stats(by="blood")
    assert [own["rows"] for own in grouped["groups"].values()] == [30, None, None, 0]
    column = grouped["columns"]["x"]
    assert [own["mean"] for own in column["groups"].values()] == [14.5, None, None, None]
    assert column["tests"] == [] and column["mean"] == 26


def test_a_column_or_group_that_rests_on_too_few_sites_is_not_summed():
    sites = {name: own.assign(ward=name) for name, own in deal(FRAME[["age", "dose"]]).items()}
    sites["s0"] = sites["s0"].assign(dose=[1.0] + [None] * 99)
    result = Study(sites).stats(["age", "dose"], correlations=True)
    assert result["columns"]["dose"]["mean"] is None and warned(result, "--min-clients 2 shows it")
    assert result["correlations"]["columns"] == ["age"]
    groups = Study(sites).stats(["age"], by="ward")["columns"]["age"]["groups"]
    assert all(own["suppressed"] and own["mean"] is None for own in groups.values())


def largest(counts, hidden, cells):
    """The most that `cells` can add up to, for a reader who knows the shown counts and totals."""
    blocks, levels = counts.shape
    by_block = np.kron(np.eye(blocks), np.ones(levels))
    by_level = np.kron([-1] + [1] * (blocks - 1), np.eye(levels))
    sums = np.vstack([by_block, by_level])
    bounds = [(0, None) if h else (n, n) for h, n in zip(hidden.flat, counts.flat, strict=True)]
    return -linprog(-1.0 * cells.ravel(), A_eq=sums, b_eq=sums @ counts.ravel(), bounds=bounds).fun


def test_no_small_count_can_be_worked_out_from_the_rest_of_a_table():
    rng = np.random.default_rng(3)
    # Hiding the small cells leaves two in each line, yet the lines together give the 1 away.
    tables = [np.array([[3, 3, 1, 40], [3, 3, 40, 40], [40, 40, 3, 3], [40, 40, 3, 3]])]
    tables += [rng.choice([0, 1, 3, 8, 12, 40], rng.integers(2, 6, 2)) for _ in range(60)]
    for groups in (own for own in tables if own.sum(axis=1).min() >= 5):
        counts = np.vstack([groups.sum(axis=0), groups])
        hidden = protect_table(counts, np.zeros(len(counts), bool), 5)
        for index in np.flatnonzero((counts > 0) & (counts < 5)):
            cell = np.arange(counts.size) == index
            assert largest(counts, hidden, cell) > counts.flat[index] + 0.5


def test_the_total_less_the_shown_groups_gives_no_small_count():
    counts = np.array([[60, 31], [25, 15], [20, 15], [8, 1], [7, 0]])
    closed = np.array([False, False, False, True, True])
    hidden = protect_table(np.where(closed[:, None], 0, counts), closed, 5)
    assert largest(counts, hidden, np.outer(closed, [False, True])) > 1.5


def test_no_zero_says_which_group_a_rare_levels_patients_are_in():
    counts = np.array([[60, 2], [30, 2], [30, 0]])
    assert protect_table(counts, np.zeros(3, bool), 5)[:, 1].all()


def test_the_total_less_the_shown_groups_gives_no_single_sites_mean():
    frame = FRAME[["age"]].assign(ward=np.where(FRAME.index < 200, "large", "small"))
    frame.loc[0:29:3, "ward"], frame.loc[30:59:3, "ward"] = "own 1", "own 2"
    groups = study(frame).stats(by="ward")["columns"]["age"]["groups"]
    assert [name for name, own in groups.items() if own["mean"]] == ["large"]


def test_the_end_bins_do_not_place_the_most_extreme_patients():
    assert merged_bins([0, 1, 2, 3, 4, 5], [0, 1, 9, 20, 0, 2, 0], 5) == [
        {"low": None, "high": 2, "count": 10},
        {"low": 2, "high": None, "count": 22},
    ]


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
