"""Against geeglm in R's geepack 1.3.9, on the pooled rows, with epsilon = 1e-11."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.notices import WithheldError
from tests.analytics.clustered import assert_equals_r, fit, pooled, visits
from tests.analytics.support import warned

# Coefficients, errors, and the correlation.
CASES = {
    ("dietox", "Weight ~ Time + Cu", "linear"): (
        [15.422374, 6.9425204, -0.83543964, 1.773496],
        [1.0250354, 0.07961244, 1.5643403, 1.8766381],
        0.7749972,
    ),
    ("epil", "y ~ lbase + trt + V4", "poisson"): (
        [1.8018191, 1.1777821, -0.098355847, -0.1597696],
        [0.15297071, 0.14893239, 0.19536847, 0.065140754],
        0.41469784,
    ),
    ("ohio", "resp ~ age * smoke + site", "logistic"): (
        [-0.14124365, 0.31402274, 0.07083842],
        [0.058199294, 0.18779555, 0.088280588],
        0.35450543,
    ),
}


@pytest.mark.parametrize(("data", "formula", "model"), CASES)
def test_equals_geepack(data, formula, model):
    shuffled = pooled(data).sample(frac=1, random_state=0)
    least = 1 if data == "dietox" else None  # Three pigs missed a weighing.
    result = fit(shuffled, formula, model=model, gee="exchangeable", min_cell=least)
    *terms, correlation = CASES[data, formula, model]
    assert_equals_r(result, *terms)
    assert result["correlation"] == pytest.approx(correlation, rel=1e-5)
    assert result["wald_test"]["dof"] == 3 and not warned(result, "Poisson model allows")


def test_ids_that_repeat_between_sites_are_different_patients():
    formula = "outcome ~ treat + baseline + center + sex + age"
    result = fit("respiratory", formula, gee="exchangeable")
    placebo = result["terms"]["treat=P"]
    found = placebo["coef"], placebo["se"], result["correlation"]
    assert found == pytest.approx((-1.265356, 0.346679, 0.328528), abs=1e-6)
    assert result["clusters"] == 111 and not warned(result, "With only")
    assert "exchangeable working correlation (0.329)" in " ".join(str(result).split())


def test_independence_with_clusters_from_a_column():
    rows = pooled("dietox").rename(columns={"id": "pig"})
    result = fit(rows, "Weight ~ Time + Cu", gee="independence", se="cluster:pig")
    coefficients = [15.415625, 6.9471834, -0.85899972, 1.7576668]
    assert_equals_r(result, coefficients, [1.0261916, 0.079994907, 1.5656032, 1.8817748])
    assert "correlation" not in result and result["se"] == "cluster:pig"


def test_few_clusters():
    assert warned(fit(visits(12), "y ~ x", gee="exchangeable"), "With only 12 clusters of id")


def test_a_correlation_over_one_is_held_at_its_boundary():
    rows = visits(sd=30)
    is_ordinary = rows.groupby("id").y.transform("mean").abs() < 20
    result = fit(rows[~(is_ordinary & rows.id.duplicated())], "y ~ x", gee="exchangeable")
    assert result["correlation"] == pytest.approx(0.9999)
    assert result["terms"]["x"]["coef"] == pytest.approx(0.5, abs=0.2)
    assert warned(result, "The correlation within id is on its boundary")


def test_a_correlation_that_the_largest_cluster_cannot_have():
    rows = visits(200, 2, sd=0)
    rows = rows.assign(y=np.repeat(rows.y[::2].values, 2) * np.resize([1, -1], 400))
    rows.loc[rows.id.isin([0, 3, 6]), "id"] = 0
    with pytest.raises(fc.InvalidValueError, match="for id did not converge: its correlation is"):
        fit(rows, "y ~ x", gee="exchangeable")


def test_a_correlation_that_would_describe_a_few_patients_is_withheld():
    rows = visits()
    with pytest.raises(WithheldError, match="id with several rows have fewer than 5 patients"):
        fit(rows[(rows.id < 2) | ~rows.id.duplicated()], "y ~ x", gee="exchangeable")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (visits().drop(columns="id"), {}, "Name the `id` in a schema"),
        (visits(), {"se": "HC3"}, "has clustered errors"),
        (visits(), {"se": "cluster:site"}, r"use \(1 \| site\)"),
        (visits(each=1), {}, "no group of id with several rows"),
        (visits(), {"model": "ordinal"}, "is linear, logistic or poisson"),
        (visits(), {"iptw": "arm ~ x"}, "takes no --iptw"),
    ],
)
def test_what_is_not_fitted(rows, options, message):
    with pytest.raises(fc.InvalidValueError, match=message):
        fit(rows, "ill ~ x", gee="exchangeable", **options)
