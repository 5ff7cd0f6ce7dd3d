"""The operations that run in the clear, against NumPy, on fixed and variable-length data."""

import warnings

import numpy as np
import pytest

from fedcomp.core.errors import FedcompError, InvalidValueError
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.core.values import unnest
from fedcomp.local.tensor import OPS, Builder, output_ranges, run_batched, trace
from fedcomp.local.tensor.kernels import KERNELS
from tests.local.tensor.clear_cases import EXPRESSIONS, data, function_of, variable_types

DATA = {
    "ties": data(np.float64, 6),
    "integers": data(np.int32, 7),
    "nan": data(np.float32, 5, nan=True),
    "one row": data(np.float64, 1),
    "empty": data(np.float64, 0),
}
# Here NumPy's own answer is an accident of its code, or the docs list the difference.
DIFFERENT = {
    "empty": (
        "x.reshape(n, -1)",  # NumPy cannot infer a -1 beside a size of zero.
        "np.median(x, 1)",  # Likewise.
        "np.nanquantile",  # NumPy loses the axis of the quantiles.
        "np.bincount(i, v[1:])",  # NumPy forgets the weights' dtype.
        "np.cov(x.T, fweights",  # The weights sum to zero.
    ),
    "one row": (
        "x[(v > 0)[1:]]",  # NumPy lets an empty mask have any length.
        'np.einsum("ij,ij->", x, x.T)',  # A size of 1 that is unknown until run.
    ),
}
CASES = [
    (expression, name)
    for expression in EXPRESSIONS
    for name in DATA
    if not expression.startswith(DIFFERENT.get(name, ()))
]


def traced(function, types):
    return trace(lambda inputs: function(*inputs), types, "f")[0]


def by_numpy(function, arrays):
    """Returns None if NumPy refuses."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            result = function(*(array.copy() for array in arrays))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    return unnest(result, lambda leaf: TensorType(bool))[1]


def check_ranges(program, arrays, results):
    given = [Range(array.dtype.type(-3), array.dtype.type(3), 1) for array in arrays]
    for known, result in zip(output_ranges(program, given), results, strict=True):
        fits = (known.low <= result) & (result <= known.high) & (result % known.step == 0)
        assert np.all(fits | ~np.isfinite(result)), (known, result)


@pytest.mark.parametrize(("expression", "name"), CASES)
def test_against_numpy(expression, name):
    function, arrays = function_of(expression), DATA[name]
    expected = by_numpy(function, arrays)
    for types in ([TensorType(x.dtype, x.shape) for x in arrays], variable_types(arrays)):
        if expected is None:
            with pytest.raises(FedcompError):
                traced(function, types).run(arrays)
            continue
        program = traced(function, types)
        results = program.run(arrays)
        for got, spec, want in zip(results, program.output_types, expected, strict=True):
            assert got.dtype == spec.dtype and spec.admits_shape(got.shape)
            assert type(want) is int or got.dtype == np.asarray(want).dtype
            assert got.shape == np.shape(want)
            slack = 1e-5 if arrays[0].dtype == np.float32 else 1e-12
            np.testing.assert_allclose(got, want, slack, slack)
        if name in ("integers", "nan"):
            with np.errstate(all="ignore"):
                check_ranges(program, arrays, results)


def test_the_expressions_reach_every_kernel_and_batches_agree():
    clients, seen = [data(np.float64, 6, seed=seed) for seed in range(2)], set()
    types = [TensorType(x.dtype, x.shape) for x in clients[0]]
    for function in map(function_of, EXPRESSIONS):
        if all(by_numpy(function, arrays) for arrays in clients):
            program = traced(function, types)
            seen.update(op.name for op in program.ops)
            if all(spec.is_static for spec in program.value_types):
                rows = run_batched(
                    program, list(map(np.stack, zip(*clients, strict=True))), [1] * 3
                )
                for got, want in zip(rows, program.run(clients[1]), strict=True):
                    np.testing.assert_array_equal(got[1], want)
    elsewhere = {n for n, op in KERNELS.items() if op.draw or isinstance(op.evaluate, np.ufunc)}
    assert set(KERNELS) - seen - elsewhere <= {"reshape_to_sizes"}


def test_sizes_stay_known_where_a_sum_over_clients_needs_them():
    def function(x, v, i):
        return (
            np.bincount(i, minlength=5),
            (x - 1)[:, None].reshape(x.shape[0], -1).sum(0),
            np.einsum("ij,ik->jk", x, x),
            np.cov(x, rowvar=False),
            np.quantile(x, [0.1, 0.9], 0),
            np.histogram2d(v, v, 2, [[0, 1], [0, 1]])[0],
            x[v > 0].sum(0),
        )

    shapes = [spec.shape for spec in traced(function, variable_types(DATA["ties"])).output_types]
    assert shapes == [(5,), (3,), (3, 3), (3, 3), (2, 3), (2, 2), (3,)]


def test_strings_sort_and_count():
    program = traced(lambda x: np.unique(x, return_counts=True), [TensorType(str, [None])])
    assert [x.tolist() for x in program.run([["b", "a", "b"]])] == [[b"a", b"b"], [1, 2]]


@pytest.mark.parametrize(
    ("function", "values", "words"),
    [
        (lambda x: np.bincount(x, minlength=3), [7777], "below minlength"),
        (lambda x: np.bincount(x, minlength=3), [2**63 - 1], "below minlength"),
        (lambda x: np.bincount(x), [2**63 - 1], "negative|minlength"),
        (lambda x: np.arange(x[0], like=x), [2**63 - 1], "too large"),
        (lambda x: np.ones(x[0], like=x), [-7777], "negative"),
        (lambda x: np.linalg.inv(np.outer(x, x)), [7777, 0], "singular"),
        (lambda x: np.linalg.svd(np.outer(x, x) / 0), [7777, 1, 2], "infinity"),
    ],
)
def test_a_failure_names_the_cause_and_shows_no_data(function, values, words):
    with pytest.raises(InvalidValueError, match=words) as caught:
        traced(function, [TensorType(np.int64, [None])]).run([values])
    assert "7777" not in caught.value.message and "lambda x" in caught.value.at.source


def test_nothing_shows_what_memory_held():
    def function(x):
        return np.empty_like(x), np.empty(50, like=x), np.pad(x * 0, 50, "empty")

    program = traced(function, [TensorType(np.float64, [None])])
    assert not any(result.any() for result in program.run([np.ones(50)]))
    builder = Builder()
    x = builder.input(TensorType(np.float64, [3]))
    with pytest.raises(InvalidValueError, match="invalid mode"):
        builder.add("pad", [x], widths=[(9, 9)], mode="empty")
    assert not any("empty" in name for name in OPS)
