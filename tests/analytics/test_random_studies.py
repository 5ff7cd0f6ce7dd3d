"""Random honest studies, with rare levels, subgroups and missing values.

A reader's knowledge is worked out here with none of fedcomp's code. Each published count is a
vector over every combination of levels, and a count follows from them if it lies in their span.
"""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

from tests.analytics.support import warned
from tests.analytics.trials import quick
from tests.approval.support import SITES, Hospitals

LEVELS = {
    "arm": ["a", "b", "c"],
    "stage": ["I", "II", "III", "IV"],
    "sex": ["f", "m"],
    "died": ["no", "yes"],
}
# Stage alone can be blank.
CELLS = pd.DataFrame(
    itertools.product(*(own + [None] * (name == "stage") for name, own in LEVELS.items())),
    columns=[*LEVELS],
)
CONDITIONS = [f'{name} == "{level}"' for name, own in LEVELS.items() for level in own]


def random_study(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(60, 260)
    rows = pd.DataFrame(
        {n: rng.choice(own, size, p=rng.dirichlet([2] * len(own))) for n, own in LEVELS.items()}
    )
    rows["stage"] = rng.choice(LEVELS["stage"], size, p=rng.permutation([0.5, 0.35, 0.12, 0.03]))
    rows.loc[rng.random(size) < rng.choice([0, 0.02, 0.15]), "stage"] = None
    rows["age"] = rng.normal(60, 10, size).round()
    analyses = {}
    for index in range(3):
        by, *others = rng.permutation([*LEVELS]).tolist()
        analyses[f"table{index}"] = {"kind": "stats", "by": by, "columns": [*others[:2], "age"]}
        if index:
            analyses[f"table{index}"]["where"] = str(rng.choice(CONDITIONS))
        where = " and ".join(rng.choice(CONDITIONS, rng.integers(1, 3), replace=False))
        analyses[f"count{index}"] = {"kind": "count", "where": where}
    analyses["model"] = {"kind": "regress", "formula": "died ~ age + arm + sex"}
    study = {
        "study": {"data": "cgd", "sites": [*SITES]},
        "columns": {name: {"levels": own} for name, own in LEVELS.items()},
        "analyses": analyses,
    }
    return rows, study


def dealt(rows):
    return {site: rows.iloc[index :: len(SITES)] for index, site in enumerate(SITES)}


def published_counts(study, results):
    """Each as a condition and its count. The rules say if they left out a few with no stage."""
    for name, options in study["analyses"].items():
        if "withheld" in (result := results[name]):
            continue

        def without_few(condition, subject="the analysis", result=result):
            are_out = warned(result, f"patients are left out of {subject},")
            return f"{condition} and kept" if are_out else condition

        where = without_few(options.get("where", "arm == arm"))
        if options["kind"] == "count":
            yield where, result["count"]
        if options["kind"] == "regress":
            yield from [(where, result["rows"]), (f'{where} and died == "yes"', result["events"])]
        if options["kind"] != "stats":
            continue
        by = options["by"]
        groups = {level: f'{where} and {by} == "{level}"' for level in LEVELS[by]}
        everyone = f"{where} and {by}.notna()"
        yield everyone, result["rows"]
        yield from ((groups[level], own["rows"]) for level, own in result["groups"].items())
        for column, entry in result["columns"].items():
            lines = [(everyone, entry), *((groups[g], own) for g, own in entry["groups"].items())]
            for among, line in ((without_few(among, column), line) for among, line in lines):
                yield among if column == "age" else f"{among} and {column}.notna()", line["count"]
                for level, own in (line.get("levels") or {}).items():
                    yield f'{among} and {column} == "{level}"', own["count"]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))]
)
def test_no_thin_count_is_published_or_follows_by_subtraction(seed):
    rows, study = random_study(seed)
    results = quick(dealt(rows), study).run()["analyses"]
    sizes = (
        CELLS.merge(rows.assign(n=1), how="left")
        .groupby([*LEVELS], dropna=False, sort=False)
        .n.sum()
        .to_numpy()
    )
    shown = [(cells, n) for cells, n in published_counts(study, results) if n is not None]
    counts = [count for _, count in shown]
    assert not any(0 < count < 5 for count in counts)
    # Those few are left out everywhere, or only in the group that a subgroup's analysis is of.
    for group in ["arm == arm", *CONDITIONS]:
        cells = CELLS.assign(kept=CELLS.stage.notna() | ~CELLS.eval(group))
        known = [cells.eval(condition, engine="python").to_numpy() for condition, _ in shown]
        if (np.array(known) @ sizes).tolist() == counts:
            break
    else:
        pytest.fail("The published counts are not the true ones.")
    assert len(known) > 10
    basis = linalg.orth(np.array(known, float).T)
    marks = {condition: CELLS.eval(condition).to_numpy() for condition in CONDITIONS}
    for parts in (p for n in (1, 2, 3) for p in itertools.combinations(CONDITIONS, n)):
        cells = np.all([marks[part] for part in parts], axis=0)
        if 0 < sizes @ cells < 5:
            assert not np.allclose(basis @ (basis.T @ cells), cells), parts


@pytest.mark.slow
def test_real_sites_sign_the_figures_of_a_local_run(tmp_path):
    with Hospitals(tmp_path) as hospitals:
        hospitals.set_policy(*SITES, require_approval=False)
        hospitals.start_parties()
        for seed in range(4):
            rows, study = random_study(seed)
            for site, own in dealt(rows).items():
                own.to_csv(hospitals.files[site], index=False)
            figures = hospitals.run(study).figures
            assert figures == hospitals.local_figures(study)
            assert json.loads(figures)["analyses"]["table0"]["rows"]
