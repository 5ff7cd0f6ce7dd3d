"""The discrete Gaussian against its formula, and against OpenDP's exact sampler."""

import math

import numpy as np
import pytest
from scipy import stats

from fedcomp.core import noise
from fedcomp.core.errors import InvalidValueError

SCALES = [0.4, 1.0, 3.7, 63.9, 64.0, 1000.5, 2.0**20, 1.37e12, noise.MAX_SCALE]


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(noise.ssl, "RAND_bytes", np.random.default_rng(0).bytes)


def fit_to_formula(draws, scale):
    """The p-value of each whole number's count, with those that are rare taken together."""
    points = np.arange(-math.ceil(12 * scale), math.ceil(12 * scale) + 1)
    expected = np.exp(-0.5 * (points / scale) ** 2)
    expected *= draws.size / expected.sum()
    counts, common = np.bincount(draws - points[0], minlength=points.size), expected > 10
    pooled = ([*each[common], each[~common].sum()] for each in (counts, expected))
    return stats.chisquare(*pooled).pvalue


@pytest.mark.parametrize("scale", SCALES[:6])
def test_each_number_has_its_chance(seeded, scale):
    assert fit_to_formula(noise.discrete_gaussian(scale, 10**6), scale) > 0.001


def test_that_comparison_sees_a_rounded_normal():
    rounded = np.rint(np.random.default_rng(0).normal(0, 3.7, 10**7)).astype(int)
    assert fit_to_formula(rounded, 3.7) < 1e-9


@pytest.mark.parametrize("scale", SCALES[6:])
def test_a_wide_one_is_normal_and_its_low_bits_are_even(seeded, scale):
    draws = noise.discrete_gaussian(scale, 300_000)
    assert stats.kstest(draws / scale, "norm").pvalue > 0.001
    assert stats.chisquare(np.bincount(draws % 256)).pvalue > 0.001
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("scale", [1e-30, 0.08, *SCALES])
def test_the_cells_cover_the_curve_and_the_sure_ones_lie_under_it(scale):
    """Sampling cannot show a fault in the far tail. This checks it, column by column."""
    grid = noise._Grid(scale)
    assert grid.firsts.size == 2**16 and grid.firsts.min() <= -12 * scale
    assert grid.firsts.max() + grid.width > 12 * scale
    for first in range(grid.firsts.min(), grid.firsts.max() + 1, grid.width):
        ends = (first, first + grid.width - 1)
        low, high = sorted(grid.peak * math.exp(-0.5 * (end / scale) ** 2) for end in ends)
        sure = np.count_nonzero(grid.firsts[: grid.sure] == first)
        floors = grid.floors[(grid.firsts[grid.sure :] == first) & (grid.floors <= grid.peak)]
        assert sure <= low and floors.tolist() == list(range(sure, sure + floors.size))
        assert sure + floors.size > high


@pytest.mark.parametrize("scale", [0.7, 20.0, 2.0**20])
def test_it_agrees_with_opendp(seeded, scale):
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    theirs = np.array(dp.m.make_gaussian(*space, scale)([0] * 20_000))
    edges = np.unique(np.rint(scale * np.linspace(-2.5, 2.5, 21)))
    table = [
        np.bincount(np.digitize(draws, edges + 0.5), minlength=edges.size + 1)
        for draws in (theirs, noise.discrete_gaussian(scale, 10**6))
    ]
    assert stats.chi2_contingency(table).pvalue > 1e-9  # OpenDP cannot be seeded.


def test_exact_arithmetic_alone_gives_the_same_draws(monkeypatch):
    grid, runs = noise._Grid(300.0), []
    for doubt in (noise._DOUBT, math.inf):
        monkeypatch.setattr(noise, "_DOUBT", doubt)
        monkeypatch.setattr(noise.ssl, "RAND_bytes", np.random.default_rng(0).bytes)
        runs.append(grid.draw(30_000).tolist())
    assert runs[0] == runs[1]


def test_a_point_on_the_curve_is_settled_by_more_bits():
    grid = noise._Grid(3.0)
    height, share = divmod(grid.peak * math.exp(-0.5 * (5 / 3) ** 2) * 2**32, 1)
    kept = sum(grid._is_exactly_under(5, int(height)) for _ in range(1000))
    assert 0.05 < share < 0.95 and stats.binomtest(kept, 1000, share).pvalue > 1e-9


def test_draws_never_repeat():
    first, second = (noise.discrete_gaussian(2.0**48, 1000) for _ in range(2))
    assert not np.any(first == second)


@pytest.mark.parametrize("scale", [0, 5e-324, 1e-30])
def test_a_tiny_scale_gives_zeros(scale):
    assert noise.discrete_gaussian(scale, 5).tolist() == [0] * 5


@pytest.mark.parametrize("scale", [-1, math.nan, math.inf, 2.0**49])
def test_a_scale_out_of_range_is_refused(scale):
    with pytest.raises(InvalidValueError, match="from 0 to 2"):
        noise.discrete_gaussian(scale, 1)
