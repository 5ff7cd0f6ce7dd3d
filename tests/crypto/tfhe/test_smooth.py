"""Smooth functions of scores that are too wide for a table."""

import re

import numpy as np
import pytest

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import CompileError
from fedcomp.crypto import tfhe
from tests.crypto.tfhe.support import Federation, check_without_noise, operand, spec_of


def sigmoid(score):
    return 1 / (1 + np.exp(-score))


def scoring(function, steps=(1 / 8, 1 / 16), width=8, rows=None, **options):
    """By default the score has 16,385 possible values, from -64 to 64."""
    shape = (None, width) if rows else (width,)
    x = operand("client", np.float32, -4, 4, steps[0], shape, "x")
    w = operand("hidden", np.float32, -2, 2, steps[1], (width,), "w")
    spec = spec_of(lambda x, w: np.sum(function(x @ w)), x, w, **options)
    if not rows:
        return spec
    return tfhe.RowsSpec(spec.each, spec.each_operands, spec.sum_dtypes, None, (), True, rows, 1)


def features(steps, width=8):
    """Rows whose scores cover the steep part closely, and reach both ends. Then the weights."""
    generator, weights = np.random.default_rng(0), np.full(width, 2.0)
    weights[0] = 0.0625
    small = generator.uniform(-1, 1, (300, width)) * generator.uniform(0, 2, (300, 1)) ** 2
    rows = np.concatenate([small, np.full((1, width), 4), np.full((1, width), -4)])
    pairs = zip((rows, weights), (4, 2), steps, strict=True)
    return [Bounds(-n, n, step=step).apply(x.astype(np.float32)) for x, n, step in pairs]


@pytest.mark.parametrize(
    ("function", "steps", "width", "spread"),
    [
        (sigmoid, (1 / 8, 1 / 16), 8, 1),
        (sigmoid, (2**-6, 2**-8), 30, 1),
        (sigmoid, (0.1, 0.1), 8, 1),
        (lambda s: 3 - 2 * np.tanh(s / 2 - 9), (1 / 8, 1 / 16), 8, 4),
        (lambda s: np.tanh(s + 63), (1 / 8, 1 / 16), 8, 2),
        (lambda s: sigmoid(s) * (1 - sigmoid(s)), (1 / 8, 1 / 16), 8, 0.25),
        (lambda s: np.log1p(np.exp(s / 8)), (2**-6, 2**-8), 8, 8),
    ],
)
def test_it_is_within_its_bound_and_that_within_a_hundredth(function, steps, width, spread):
    circuit = tfhe.lower(scoring(function, steps, width, summed=False), 3)
    assert 0 < circuit.error_bounds[0] < 0.0105 * spread
    rows, weights = features(steps, width)
    for sign in (1, -1):
        check_without_noise(circuit, [[row] for row in rows], [sign * weights])
    check_without_noise(circuit, [[row] for row in rows[-2:]], [np.full(width, 2)])


def test_it_runs_over_the_default_number_of_rows():
    circuit = tfhe.lower(scoring(sigmoid, rows=4000), 3)
    rows, weights = features((1 / 8, 1 / 16))
    [total] = check_without_noise(circuit, [[rows], [rows[:0]]], [weights])
    assert total == pytest.approx(sigmoid(rows @ weights).sum(), rel=0.01)


def test_a_comparison_beside_it_stays_exact():
    spec = scoring(sigmoid)
    both = spec_of(
        lambda x, w: (sigmoid(x @ w), sigmoid(x @ w) > 0.7), *spec.each_operands, summed=False
    )
    circuit, (rows, weights) = tfhe.lower(both, 3), features((1 / 8, 1 / 16))
    assert circuit.error_bounds[1] == 0
    check_without_noise(circuit, [[row] for row in rows], [weights])


@pytest.mark.slow
def test_it_runs_with_real_keys(worker):
    rows, weights = features((1 / 8, 1 / 16))
    federation = Federation(tfhe.lower(scoring(sigmoid), 3), worker, worker)
    federation.check([[row] for row in rows[[0, 1, -1]]], [weights])


@pytest.mark.parametrize(
    ("function", "steps", "rows"),
    [
        (sigmoid, (None, None), None),
        (sigmoid, (None, None), 4000),
        (sigmoid, (1 / 8, 1 / 16), 100_000),
        (lambda s: np.sin(9 * s), (1 / 8, 1 / 16), None),
        (lambda s: np.sin(9 * s), (1 / 8, 1 / 16), 100_000),
    ],
)
def test_the_advice_of_a_refusal_works(function, steps, rows):
    with pytest.raises(CompileError, match="It would fit with") as caught:
        tfhe.lower(scoring(function, steps, rows=rows), 3)
    advice = caught.value.message
    advised = dict(re.findall(r"([xw]) in Bounds\(.*?step=([\d.e-]+)\)", advice))
    steps = [float(advised[k]) if k in advised else old for k, old in zip("xw", steps, strict=True)]
    if fewer := re.search(r"max_rows(?:=| of )(\d+)", advice):
        rows = int(fewer[1])
    assert tfhe.lower(scoring(function, steps, rows=rows), 3).layout.each.bootstraps
