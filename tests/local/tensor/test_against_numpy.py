"""Each traced expression must give the dtype, shape and values that NumPy gives."""

import contextlib
import itertools
import operator
import warnings

import numpy as np
import pytest

from fedcomp.core.errors import FedcompError
from fedcomp.core.types import TensorType
from fedcomp.core.values import unnest
from fedcomp.local.tensor import trace
from fedcomp.local.tensor.numpy_rules import elementwise

DTYPES = [bool, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float32, float]


@contextlib.contextmanager
def nep_50(switch):
    """NumPy 1.26 can be switched to the promotion rules of NumPy 2."""
    legacy = switch and np.__version__.startswith("1.")
    if legacy:
        np._set_promotion_state("weak")
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        if legacy:
            np._set_promotion_state("legacy")


def sample(dtype, shape, seed=0):
    values = np.random.default_rng(seed).uniform(-6, 6, shape)
    kind = np.dtype(dtype).kind
    return np.asarray(values > 0 if kind == "b" else abs(values) if kind == "u" else values, dtype)


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array(
            [0, -0.0, 0.5, -2.5, 3, info.max, info.tiny, np.inf, -np.inf, np.nan], dtype
        )
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, info.max, info.max - 1, info.min, info.min // 50], dtype)


def leaves(result):
    return unnest(result, lambda leaf: TensorType(bool))[1]


def check(function, *arrays, types=None, switch=True):
    """Returns False if NumPy refuses the arguments, and so does the trace or its run."""
    types = types or [TensorType(a.dtype, a.shape) for a in arrays]

    def traced():
        program, _ = trace(lambda inputs: function(*inputs), types, "f")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return program, program.run(arrays)

    try:
        with nep_50(switch):
            expected = leaves(function(*(a.copy()[()] for a in arrays)))
    except (TypeError, ValueError, OverflowError, IndexError):
        with pytest.raises(FedcompError):
            traced()
        return False
    program, actual = traced()
    for got, spec, want in zip(actual, program.output_types, expected, strict=True):
        where = f"on {[str(each) for each in types]}\n{program.pretty()}"
        assert got.dtype == spec.dtype and spec.admits_shape(got.shape), where
        assert type(want) is int or got.dtype == np.asarray(want).dtype, where
        assert got.shape == np.shape(want), where
        if got.dtype.kind in "fc":
            slack = 8 * float(np.finfo(got.dtype).eps)
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(got, want, slack, slack, err_msg=where)
        else:
            np.testing.assert_array_equal(got, want, err_msg=where)
    return True


UFUNCS = sorted(
    {*elementwise._UFUNCS, *elementwise._COMPARISONS, *elementwise._LOGICAL}
    - {np.matmul, np.reciprocal},
    key=lambda ufunc: ufunc.__name__,
)
PAIRS = [(dtype, dtype) for dtype in DTYPES] + [
    (bool, np.int8),
    (np.int8, np.uint8),
    (np.int64, np.uint64),
    (np.uint64, np.int8),
    (np.int32, np.float32),
    (np.float16, np.uint8),
]


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_at_the_edges_of_each_dtype(ufunc):
    if ufunc.nin == 1:
        assert sum(check(ufunc, edges(dtype)) for dtype in DTYPES)
    else:
        assert sum(check(ufunc, edges(x)[:, None], edges(y)) for x, y in PAIRS)


@pytest.mark.parametrize(
    "name",
    "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne".split(),  # noqa: SIM905
)
def test_operators_with_constants_on_either_side(name):
    apply = getattr(operator, name)
    constants = [True, 2, 0.5, np.float64(1.5), np.int16(3), np.array([1, 2, 3], np.int8)]
    agreed = 0
    for dtype, c in itertools.product([np.uint8, np.int32, np.float32], constants):
        if name == "pow" and isinstance(c, np.generic):
            continue  # NumPy's short cuts for these changed dtype between versions.
        agreed += check(lambda x, c=c: (apply(x, c), apply(c, x)), abs(sample(dtype, 3)))
    assert agreed >= 6


# x is [4, 3], v is [3], s is a scalar and i holds indices.
ANY_ROWS = """
-x, +x, abs(x)
~x
x ** 2, s * 2.0, s + 1, x * s
divmod(x, 2)
x.T, x.transpose(), x.transpose(1, 0), x.transpose((0, 1)), np.transpose(x, (-1, 0))
x.ndim, x.size, np.size(x, 0), np.ndim(x), x.shape[1], np.shape(x)[1], len(v)
x.sum() / x.size, x * (np.size(x, 0) - 1), x / np.sqrt(x.size)
x < x.size * 100
x.astype(np.int16), x.astype(float), x.astype(bool), x.astype("float32"), x.copy(), np.copy(x)
x.clip(1, 3), x.clip(max=2), np.clip(x, 0.5, None), np.clip(x, v, 4), np.clip(2, x, 5)
x.T @ x, x @ v, v @ x.T, v @ v, x.dot(v), np.dot(x, np.ones((3, 2))), np.ones(3, np.int8) @ x.T
np.dot(s, x), np.inner(x, x), np.outer(x, v), np.multiply.outer(x, v), np.tensordot(x, v, 1)
np.dot(x, np.arange(12).reshape(2, 3, 2)), np.tensordot(x, x, (0, 0))
x.flatten(), x.ravel(), x.ravel("F"), x.reshape(-1, 2), x.reshape((2, -1)), np.reshape(x, 12)
x.reshape(2, 6, order="F"), s.reshape(1, 1)
(x * 1.0).round(), (x * 1.0).round(1), np.round(x * 7, -1), np.around(x * 1, 2), round(s * 1.5, 1)
x.sum(), x.sum(0), x.sum(-1, keepdims=True), x.sum((0, 1), np.float32), x.sum(()), s.sum()
x.sum(where=x > 1), x.prod(1), np.prod(v), np.prod(x, 0, where=x > 1), np.add.reduce(x)
x.mean(), x.mean(0), np.mean(x, 1, keepdims=True), x.mean(dtype=float), x.mean(0, where=x > 1)
x.var(), x.var(0, ddof=1), x.std(1), np.std(x, ddof=1, keepdims=True), v.var(ddof=5)
np.average(x), np.average(x, 1, [1, 2, 3]), np.average(x, weights=x * 0 + 2)
x.min(), x.max(0), np.amin(x, 1), np.amax(x, keepdims=True), np.maximum.reduce(x, 1)
np.ptp(x, 0)
x.any(), x.all(0), np.any(x > 9, 1), np.all(x, keepdims=True), x[:0].any(), x[:0].all()
x.argmax(), x.argmin(0), np.argmax(x, -1, keepdims=True), np.argmin(x, keepdims=True)
x.cumsum(), x.cumsum(0), np.cumsum(x, 1, np.float32), np.add.accumulate(x)
np.count_nonzero(x), np.count_nonzero(x > 1, axis=0)
np.where(x > 1, x, v), np.where(x, 1, 0), np.where(x > 0, x, 0.5), np.where([1, 0, 1], x, 2)
np.select([x > 3, x > 0], [x, v], s)
np.concatenate([x, x]), np.concatenate([x, x > 0], -1), np.concatenate([v, [1.5]])
np.concatenate([x, v], None), np.append(v, s), np.append(x, [v], 0)
np.stack([x, x]), np.stack([v, np.ones(3)], -1), np.stack([s, s]), x + [s, s, s]
np.hstack([v, s]), np.hstack([x, x]), np.vstack([x, v]), np.column_stack([x, x[:, 0]])
np.expand_dims(x, 1), np.expand_dims(x, (0, -1)), x[:, :1].squeeze(1), np.squeeze(v[None])
np.broadcast_to(v, (2, 3)), np.atleast_1d(s), np.atleast_2d(v), np.flip(x), np.flip(x, 1)
x.swapaxes(0, 1), np.moveaxis(x[None], 0, -1), np.split(x, [1, 3]), np.split(x, 3, 1)
np.zeros_like(x), np.ones_like(x, np.int8), np.full_like(x, 2.5), np.zeros_like(s)
np.tile(x, 2), np.tile(v, (2, 0)), np.roll(x, -4, 1), x.repeat([1, 0, 2], 1)
np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=s), np.diff(v, append=v)
np.linalg.norm(x), np.linalg.norm(x, axis=1), np.linalg.norm(x, "fro", keepdims=True)
[np.linalg.norm(v, order) for order in (0, 1, 2, 3, np.inf, -np.inf)]
np.digitize(x, [-1, 0, 2]), np.digitize(x, [2, 1, 0], True), np.digitize(x, [])
np.digitize(x, s + np.arange(3)), np.digitize(x, s - np.arange(3), right=True)
np.searchsorted([0, 1, 1, 3], x), (s + np.arange(3)).searchsorted(x, "right")
np.histogram(x, [-2, 0, 1, 4]), np.histogram(x * 1, 4, (0, 4)), np.histogram(x, s + np.arange(3))
np.histogram(x, [0, 2, 5], weights=x * 0 + 2)
np.isin(x, [1, 2]), np.isin(x, v, invert=True), np.isclose(x, v), np.polyval([2, 0, 1], x)
x[0], x[-1, 1], x[1:], x[::-2, 1:], x[None, ..., 0], x[...], x[:, None], x[5:2], s[None], list(v)
x[[0, -1]], x[:, [2, 0]], x[np.array([[0], [1]])], x[:, np.array([True, False, True])], x[[]]
x[i], x[:, i], x[i[0]], x[i[0], 1:], v[i], x[1, i], x[None][0, :, i], x[..., None][:, i, 0]
np.take(x, i), x.take(i, 1), np.take(v, [0, 0]), v.take(i * 5, mode="clip")
v.take(i * 5, mode="wrap"), np.choose(abs(i), [5, 6, 7]), np.asarray([1.5, 2, 3], like=i)[i]
np.array([s, s], like=x), np.asarray(x, np.float32, like=x), x.astype(np.result_type(x, np.int16))
np.add(x, 1, dtype=float), np.reciprocal(x * 1.5), np.diag(v)
""".strip().splitlines()
FIXED_ROWS = """
len(x), x.shape, list(x), x.squeeze(), np.roll(x, 5), np.repeat(x, 2), np.split(x, 2)
x[[0, 1], [2, -1]], x[i, i], x[i[:, None], [0, 1]], x[np.eye(4, 3, dtype=bool)]
x[:, None][i, :, i], x[None][:, i, ..., i], x.reshape(2, 2, 3)[:, [1, 0, 1], i]
x.reshape(1, 2, 2, 3)[:, [1, 0, 1], :, i], x.reshape(2, 2, 3)[[[0], [1]], None, 1, i]
x.diagonal(), np.diagonal(x, -2), np.diag(x), x.trace(1), np.tril(x), np.triu(x, 1)
np.tensordot(x, x), np.tensordot(v, v, 0)
""".strip().splitlines()


def check_expression(expression, dtype, rows):
    function = eval(f"lambda x, v, s, i: ({expression})")  # noqa: S307 (our own text, above)
    arrays = [sample(dtype, shape, seed) for seed, shape in enumerate([(4, 3), 3, ()])]
    arrays.append(np.array([2, -1, 0], np.int32))
    types = [TensorType(dtype, (rows, 3)), *(TensorType(a.dtype, a.shape) for a in arrays[1:])]
    # The switch misses np.where and comparisons, where on arrays the old rules agree with the new.
    switch = not expression.startswith(("np.where", "x < "))
    return check(function, *arrays, types=types, switch=switch)


@pytest.mark.parametrize("expression", ANY_ROWS + FIXED_ROWS)
def test_methods_and_functions(expression):
    dtypes = [bool, np.uint8, np.int32, np.float16, np.float32]
    assert sum(check_expression(expression, dtype, 4) for dtype in dtypes) >= 2


@pytest.mark.parametrize("expression", ANY_ROWS)
def test_an_unknown_number_of_rows(expression):
    assert sum(check_expression(expression, dtype, None) for dtype in [np.int8, np.float32])


def test_missing_and_infinite_values():
    def function(x):
        return (
            [np.nansum(x, 0), np.nanmean(x, 0), np.nanvar(x, 0, ddof=1), np.nanstd(x, 1)],
            [np.nan_to_num(x), np.nan_to_num(x, nan=2, posinf=3), np.isclose(x, x, equal_nan=True)],
            [
                np.digitize(x, [0, 2]),
                np.searchsorted([0, 2, np.nan], x),
                np.histogram(x, [0, 1, 2]),
            ],
            [x.max(0), x.argmin(0), x.clip(0, 1), x.any(0), np.zeros_like(x), x**0.5],
        )

    x = np.array([[1, np.nan, np.inf, np.nan], [2, 4, -np.inf, np.nan]], np.float32)
    assert check(function, x)
    assert check(function, x, types=[TensorType(np.float32, (None, 4))])


def test_an_unknown_number_of_axes():
    def function(x):
        return x * 2, x.sum(), x.mean(), x.ravel(), x.argmax(), np.ones_like(x)

    assert check(function, sample(np.float32, (2, 3)), types=[TensorType(np.float32, None)])


def test_complex_numbers():
    def function(z, x):
        return z * x + 1j, x * 2j, z.mean(), z @ z, z == x, np.where(x > 0, z, x)

    assert check(function, np.array([1 + 2j, 3j], np.complex64), sample(np.float32, 2))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
@pytest.mark.parametrize("number", [-1, 300, -300, 2**63, -(2**70), 2**64])
def test_comparing_with_a_python_integer_that_does_not_fit(dtype, number):
    operators = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]

    def function(x):
        return [apply(x, number) for apply in operators] + [np.less(number, x)]

    x = edges(dtype)
    program, _ = trace(lambda inputs: function(*inputs), [TensorType(dtype, [None])], "f")
    np.testing.assert_array_equal(program.run([x]), function(x.astype(object)))


def test_in_place_operators_reach_aliases_and_keep_the_dtype():
    def function(x, s):
        y = x * 2
        alias, before, total, start = y, y.copy(), s, s
        y += np.array([0.1, 0.2, 0.3])
        y **= 2
        y[0] * y.T  # Views that are gone do not stand in the way.
        y -= x.mean()
        total += 0.5
        count = 0
        count += x
        return y, alias, before, total, start, count

    assert check(function, sample(np.float32, 3), sample(np.int32, ()))
