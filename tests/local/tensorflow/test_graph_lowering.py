"""Each lowered program is compared with TensorFlow's own run of the graph."""

import numpy as np
import pytest
import tensorflow as tf

from fedcomp.core.errors import CompileError, InvalidValueError
from fedcomp.core.types import SequenceType, TensorType
from fedcomp.local.tensorflow.array_rules import ARRAY_RULES
from fedcomp.local.tensorflow.math_rules import MATH_RULES
from tests.local.tensorflow.tracing_helpers import Traced, received

raw = tf.raw_ops


def numbers(x, y):
    return [
        *(x + y, x - y, x * y, -x, abs(x), tf.sign(x), tf.square(x), tf.add_n([x, y, x])),
        *(x < y, x <= y, x > y, x >= y, x == y, x != y, raw.Add(x=x, y=y), tf.round(x)),
        *(tf.minimum(x, y), tf.maximum(x, y), tf.clip_by_value(x, -2, 3), tf.nn.relu(x)),
        *(tf.where(x > 0, x, y[0]), tf.compat.v1.where(x[:, 0] > 0, x, y), tf.nn.relu6(x)),
        *(x // 3, x // -3, x % 3, x % -3, tf.truncatediv(x, -3), tf.truncatemod(x, -3), x / 4),
        *(tf.cast(x, bool), tf.cast(x, tf.float64), tf.cast(x > y, tf.uint8)),
        *(tf.reduce_min(x, 0), tf.reduce_max(x, -1, keepdims=True), tf.reduce_sum(x, [])),
        *(tf.argmax(x, 1), tf.argmin(x, 0, tf.int32), raw.ZerosLike(x=x)),
        raw.ClipByValue(t=x, clip_value_min=-2, clip_value_max=3),
    ]


def sums(x, y):
    return [
        *(tf.reduce_sum(x), tf.reduce_prod(x, 0), tf.reduce_mean(x, [1]), tf.reduce_mean(x)),
        *(tf.cumsum(x, 1), tf.cumsum(x, -1, exclusive=True, reverse=True), x**2),
        *(tf.matmul(x, y, transpose_b=True), tf.linalg.matvec(x, y[0]), tf.tensordot(x, y, 2)),
        *(tf.matmul(x[None], y[None], adjoint_a=True), tf.nn.bias_add(x, y[0])),
        raw.BatchMatMul(x=x[None], y=y[None], adj_y=True),
        raw.BatchMatMulV3(x=x[None], y=y[None], Tout=x.dtype, adj_y=True),
        tf.math.squared_difference(x, y),
        raw.Bucketize(input=x, boundaries=[-1.5, 0, 2]),
        *(raw.Div(x=x, y=-2), raw.Mod(x=x, y=4)),
    ]


def bits(x, y):
    b = tf.bitwise
    return [
        *(x & y, x | y, x ^ y, ~x, b.left_shift(x, y), b.right_shift(x, y), x // 7, x * y + x),
        *((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0), tf.cast(x, tf.int8)),
        *(tf.reduce_all(x > 0, 0), tf.reduce_any(x > y), tf.reduce_all(x[:0] > 0, 0)),
        *(tf.reduce_mean(x, 1), tf.reduce_sum(x)),
    ]


def roundings(x, y):
    m = tf.math
    return [
        *(tf.floor(x), m.ceil(x), m.rint(x), x // 0.1, x / y, x // y, x % y, m.is_nan(x / y)),
        *(m.is_inf(x / y), m.is_finite(x / y), m.divide_no_nan(x, y), tf.cast(x, tf.int32)),
        tf.cast(x / 7, tf.float16),
    ]


def curves(x, y):
    m = tf.math
    return [
        *(tf.exp(x), m.expm1(x), m.log(x), m.log1p(x), tf.sqrt(x), m.rsqrt(x), m.reciprocal(x)),
        *(tf.sin(x), tf.cos(x), tf.atan(x), tf.tanh(x), tf.sigmoid(x), m.softplus(x)),
        *(tf.nn.elu(x), tf.nn.leaky_relu(x), tf.nn.softmax(x), tf.nn.log_softmax(x), abs(x) ** y),
    ]


def arrays(x, y):
    whole = tf.cast(y, tf.int32)
    return [
        *(x[1], x[-1, ::-2], x[..., None, 1:3], x[None, :, -9:9], x[2:0:-1, 3], tf.transpose(x)),
        *(tf.reshape(x, [-1, tf.shape(x)[0]]), tf.squeeze(x[:1]), tf.expand_dims(x, -1)),
        *(tf.concat([x, y], -1), tf.stack([x, y], -1), *tf.unstack(x, axis=1), *tf.split(x, 2, 1)),
        *(*tf.split(x, [1, -1]), tf.slice(x, [1, 1], [-1, 2]), tf.reverse(x, [-1])),
        *(tf.gather(x, whole % 4, axis=1), tf.gather(x, [2, 0]), tf.tile(x, [2, 3])),
        *(tf.one_hot(whole, 3), tf.one_hot(whole, 3, 5, -1, axis=1), tf.pad(x, [[1, 0], [0, 2]])),
        *(tf.pad(x, [[0, 1], [1, 1]], constant_values=7), tf.broadcast_to(x[0], [2, 4])),
        *(tf.fill([2], x[0, 0]), tf.range(1, raw.Size(input=x), 5), raw.Rank(input=x)),
        *(*tf.shape_n([x, y]), raw.OnesLike(x=x), tf.ensure_shape(x, [None, 4])),
    ]


def calls(x, y):
    total = tf.Variable(x)

    @tf.function
    def add(value):
        return total.assign_add(value), tf.stop_gradient(value) * WEIGHTS

    before = total.read_value()
    return [before, *add(y), *add(x), total.assign_sub(y), tf.gather(WEIGHTS, [3, 1])]


def unknown_sizes(x, y):
    return [
        *(tf.shape(x), tf.size(x), tf.reduce_mean(x, 0), tf.reduce_any(x > 0), x[:, 1:] * 2),
        tf.reshape(x, [-1, tf.shape(x)[1] // 2]),
        raw.ZerosLike(x=x),
        tf.concat([x, y], 0),
    ]


WEIGHTS = tf.Variable([1.0, 2.0, 3.0, 4.0])
EXACT, CLOSE = 0, 2e-6
CASES = [
    (numbers, np.int32, [3, 4], EXACT),
    (numbers, np.float32, [3, 4], EXACT),
    (sums, np.int32, [3, 4], EXACT),
    (sums, np.float64, [3, 4], CLOSE),
    (bits, np.int32, [3, 4], EXACT),
    (bits, np.uint8, [3, 4], EXACT),
    (roundings, np.float32, [3, 4], EXACT),
    (roundings, np.float64, [3, 4], EXACT),
    (curves, np.float32, [3, 4], CLOSE),
    (arrays, np.float32, [3, 4], EXACT),
    (calls, np.float32, [3, 4], EXACT),
    (unknown_sizes, np.float32, [None, 4], CLOSE),
]


def sample(random, dtype, shape, function):
    """Small numbers meet in ties and halves; the ends of a dtype show how it wraps."""
    small = random.integers(-12, 13, shape)
    if np.dtype(dtype).kind == "f":
        return (small / 2).astype(dtype)
    limits = np.iinfo(dtype)
    ends = random.choice([limits.min, limits.max], shape)
    chance = 0 if function is sums else 0.2
    return np.where(random.random(shape) < chance, ends, small).astype(dtype)


@pytest.fixture(scope="module")
def programs():
    return [
        Traced(function, *[TensorType(dtype, shape)] * 2).program
        for function, dtype, shape, _ in CASES
    ]


@pytest.mark.parametrize(
    "index", range(len(CASES)), ids=[f"{case[0].__name__}-{case[1].__name__}" for case in CASES]
)
def test_lowered_program_agrees_with_tensorflow(programs, index):
    function, dtype, shape, tolerance = CASES[index]
    program = received(programs[index])
    lowered = program.to_tensor_program()
    assert lowered.output_types == program.output_types
    random = np.random.default_rng(index)
    for _ in range(10):
        sizes = [random.integers(4) if size is None else size for size in shape]
        inputs = [sample(random, dtype, sizes, function) for _ in range(2)]
        pairs = zip(lowered.run(inputs), program.run(inputs), strict=True)
        for number, (actual, expected) in enumerate(pairs):
            label = f"result {number}"
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
            if tolerance:
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=label)
            else:
                np.testing.assert_array_equal(actual, expected, label)


def test_every_rule_is_compared(programs):
    compared = frozenset().union(*(program.operations() for program in programs))
    assert {*MATH_RULES, *ARRAY_RULES} - compared == set()


def test_threshold_lowers_to_two_operations_and_is_cached():
    program = Traced(
        lambda x, y: tf.cast(tf.greater(x, y), tf.int32), tf.float32, tf.float32
    ).program
    assert [op.name for op in program.to_tensor_program().ops] == ["less", "cast"]
    assert program.to_tensor_program() is program.to_tensor_program()


def test_negative_index_fails_as_in_tensorflow():
    program = Traced(lambda i: tf.gather([1, 2, 3], i), np.int32).program
    for each in (program, program.to_tensor_program()):
        with pytest.raises(InvalidValueError):
            each.run([np.array(-1, np.int32)])


def checked(x):
    tf.debugging.assert_positive(x)
    return x


@pytest.mark.parametrize(
    ("function", "spec", "obstacle"),
    [
        (lambda x: tf.math.erf(x), np.float32, r"(?s)tf\.math\.erf\(x\).*'Erf'"),
        (lambda x: x + tf.random.normal([]), np.float32, "'RandomStandardNormal'"),
        (lambda x: tf.cond(x > 0, lambda: x, lambda: -x), np.float32, "'StatelessIf'"),
        (lambda x: 7 // x, np.int32, "'FloorDiv' by an integer that may be zero"),
        (lambda x: tf.zeros([x]), np.int32, "'Fill' with a shape"),
        (lambda x: x + "!", np.str_, "'Add' of str and str"),
        (lambda x: x, SequenceType(np.int32), "a dataset"),
        (checked, np.int32, "Assert|If"),
    ],
)
def test_refusal_names_the_operation(function, spec, obstacle):
    with pytest.raises(CompileError, match=obstacle):
        Traced(function, spec).program.to_tensor_program()
