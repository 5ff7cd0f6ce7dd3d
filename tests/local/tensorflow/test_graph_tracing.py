import dataclasses
import pickle
import traceback
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
import tensorflow as tf

from fedcomp.core.errors import InvalidValueError, TracingError, TypeMismatchError
from fedcomp.core.types import SequenceType, TensorType
from fedcomp.local import tensor
from fedcomp.local.tensorflow import call_program, check_operations, is_traced
from tests.local.tensorflow import tracing_helpers
from tests.local.tensorflow.tracing_helpers import received

VECTOR = TensorType(np.float32, [None])


def traced(function, *types):
    """Everything in this file is pure computation, so a site must accept it."""
    result = tracing_helpers.Traced(function, *types)
    check_operations(result.program)
    return result


@attrs.define
class Row:
    weight: object
    age: object = attrs.field(converter=lambda age: age)

    def product(self):
        return self.weight * tf.cast(self.age, tf.float32)


@dataclasses.dataclass
class Pair:
    second: object
    first: object


def test_results_nest_tensors_variables_and_constants():
    f = traced(lambda x: {"z": x == 3, "a": [tf.Variable(2.0), 7, "hi", x]}, np.int32)
    assert str(f.result) == "<z=bool,a=<float32,int32,str,int32>>"
    assert f(3) == {"z": True, "a": [2.0, 7, b"hi", 3]}
    assert traced(lambda: ())() == ()


def test_unknown_sizes_and_strings():
    f = traced(lambda w: (tf.strings.length(w), w + "\0"), TensorType(np.str_, [None]))
    assert str(f.result) == "<int32[?],str[?]>"
    assert [part.tolist() for part in f(["é", ""])] == [[2, 0], ["é\0".encode(), b"\0"]]
    assert f([])[1].shape == (0,)


@pytest.mark.parametrize("result", [None, (1, None)])
def test_none_is_refused(result):
    with pytest.raises(InvalidValueError, match="returned None"):
        traced(lambda: result)


def test_ragged_result_is_refused():
    with pytest.raises(TypeMismatchError, match="to_tensor"):
        traced(tf.strings.split, TensorType(np.str_, [None]))


def test_control_flow_and_its_gradient():
    @tf.function
    def power(x, n):
        result = 1.0
        for _ in tf.range(n):
            result = result * x if x > 0 else result
        return result

    def slope(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = power(x, n)
        return y, tape.gradient(y, x)

    assert traced(slope, np.float32, np.int32)(2.0, 3) == (8.0, 12.0)


def test_python_if_names_the_line_and_the_fix():
    with pytest.raises(TracingError, match=r"(?s)test_graph_tracing.py.*1 if x > 0.*tf\.where"):
        traced(lambda x: 1 if x > 0 else 0, np.int32)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_users_exception_passes_through(wrap):
    class MissingColumnError(Exception):
        def __init__(self, column, table):
            super().__init__(column, table)

    def broken(x):
        raise MissingColumnError("age", "patients")

    with pytest.raises(MissingColumnError) as caught:
        traced(wrap(broken), np.int32)
    assert traceback.extract_tb(caught.tb)[-1].name.endswith("broken")


def test_local_variables_start_afresh_in_concurrent_calls():
    def count(start):
        total, other = tf.Variable(start), tf.Variable(start)

        @tf.function
        def add():
            for _ in tf.range(200):
                total.assign_add(1)

        add()
        return total, other

    f = traced(count, np.int32)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(f, range(40))) == [(n + 200, n) for n in range(40)]


def test_captures_are_frozen_and_never_written():
    weight, table = tf.Variable(2.0), tf.range(1000.0)
    f = traced(lambda x: weight.assign_add(x) * table[3], np.float32)
    weight.assign(100.0)
    assert [f(1.0), f(1.0), weight.numpy()] == [9.0, 9.0, 100.0]


def test_local_variable_in_a_datasets_functions():
    def total(data):
        running = tf.Variable(10)
        return data.reduce(0, lambda _, x: running.assign_add(x)), data.map(lambda x: x * running)

    f = traced(total, SequenceType(np.int32))
    assert [f([1, 2]), f([1])] == [(13, [13, 26]), (11, [11])]


def test_variable_made_lazily_in_a_loop_outlasts_the_loop_body():
    made = []

    def step(_, x):
        if not made:
            made.append(tf.Variable(lambda: tf.zeros((), tf.int32)))
        return made[0].assign_add(x)

    f = traced(lambda data: data.reduce(0, step), SequenceType(np.int32))
    assert [f([1, 2, 3]), f([1, 2, 3])] == [6, 6]


def test_lookup_tables_made_inside_and_outside():
    def table():
        words = tf.lookup.KeyValueTensorInitializer(["b", "a"], [1, 2])
        return tf.lookup.StaticHashTable(words, -1)

    outside = table()
    for index in (lambda word: table().lookup(word), outside.lookup, tf.function(outside.lookup)):
        f = traced(index, np.str_)
        assert [f("a"), f("b"), f("c")] == [2, 1, -1]


def test_captured_dataset_and_generator_are_refused():
    data, generator = tf.data.Dataset.range(3), tf.random.Generator.from_seed(1)
    with pytest.raises(TracingError, match="Pass the dataset as an argument"):
        traced(lambda: data.reduce(0, lambda n, _: n + 1))
    for draw in (generator.normal, tf.function(generator.normal)):
        with pytest.raises(TracingError, match="same numbers on every call"):
            traced(lambda draw=draw: draw([]))


def test_randomness_is_fresh_and_ignores_the_global_seed():
    def draw():
        own = tf.random.Generator.from_non_deterministic_state()
        order = tf.data.Dataset.range(30).shuffle(30).batch(30).get_single_element()
        return tf.random.normal([4]), tf.random.normal([4]), own.normal([4]), order

    f = traced(draw)
    tf.random.set_seed(1)
    try:
        assert traced(draw).program == f.program
    finally:
        tf.random.set_seed(None)
    assert len({part.tobytes() for part in (*f(), *f())}) == 8


@pytest.mark.parametrize(
    ("element", "rows"),
    [
        ({"z": np.int32, "a": np.str_}, [{"z": 1, "a": b"x"}, {"z": 2, "a": b""}]),
        (OrderedDict(z=(np.int32, np.int32), a=np.int32), [{"z": (1, 2), "a": 3}]),
        (Row(np.float32, np.int32), [Row(0.5, 4)]),
        (Pair(np.int32, {"b": np.int32, "a": np.int32}), [Pair(1, {"b": 2, "a": 3})]),
        ((np.int32,), [(1,), (2,)]),
        (np.int32, []),
    ],
)
def test_datasets_keep_their_containers_and_order(element, rows):
    f = traced(lambda data: data.take(5), SequenceType(element))
    assert f.result == SequenceType(element)
    assert f(rows) == rows


def test_dataset_elements_reach_user_code_by_name():
    rows = traced(lambda data: data.map(lambda r: r.product()), SequenceType(Row(np.float32, int)))
    assert rows([Row(0.5, 4)]) == [2.0]
    lists = traced(lambda data: data.map(lambda a, b: a - b), SequenceType([np.int32, np.int32]))
    assert lists([[5, 3]]) == [2]
    named = traced(lambda data: data.map(lambda r: r["z"]), SequenceType({"z": int, "a": int}))
    assert named([{"a": 1, "z": 2}]) == [2]


@pytest.mark.parametrize("shape", [[None, None], None])
def test_dataset_elements_may_differ_in_shape(shape):
    rows = [np.ones((2, 3)), np.ones((0, 2)), np.arange(4.0).reshape(4, 1)]
    result = traced(lambda data: data, SequenceType(TensorType(np.float64, shape)))(rows)
    assert [(a.shape, a.tolist()) for a in result] == [(a.shape, a.tolist()) for a in rows]


def test_loops_over_a_dataset():
    @tf.function
    def total(data):
        result = next(iter(data))
        for batch in data.batch(2):
            result += tf.reduce_sum(batch)
        return result

    assert traced(total, SequenceType(np.int32))([10, 2, 3]) == 25


def test_endless_dataset_is_refused():
    with pytest.raises(InvalidValueError, match="no end"):
        traced(lambda: tf.data.Dataset.range(2).repeat())()


def test_run_time_errors_name_the_line_and_hold_no_data():
    f = traced(lambda s: tf.strings.to_number(s), np.str_)
    with pytest.raises(InvalidValueError, match=r"(?s)to_number\(s\).*StringToNumber") as caught:
        f("Alice")
    assert "Alice" not in str(caught.value)
    assert caught.value.__context__ is None


def test_an_assertion_runs_though_nothing_reads_it():
    def positive(x):
        tf.debugging.assert_positive(x)
        return x

    f = traced(positive, np.int32)
    assert f(1) == 1
    with pytest.raises(InvalidValueError, match="assertion failed"):
        f(-1)


def test_division_by_a_constant_is_not_rewritten():
    x = np.arange(1000, dtype=np.float32)
    for wrap in (lambda f: f, tf.function):
        np.testing.assert_array_equal(traced(wrap(lambda x: x / 10.0), VECTOR)(x), x / 10)


def test_programs_with_different_functions_do_not_mix():
    programs = [
        traced(lambda data, n=n: data.reduce(0, lambda a, x: a + n * x), SequenceType(np.int32))
        for n in (1, 2)
    ]
    assert [f([5]) for f in programs] == [5, 10]


def test_a_program_that_has_run_can_go_to_a_worker_process():
    f = traced(lambda x: x + 1, np.int32)
    f(1)
    copy = pickle.loads(pickle.dumps(f.program))  # noqa: S301
    assert copy.run([np.array(1, np.int32)]) == [2]


def test_is_traced():
    assert all(map(is_traced, [tf.constant(1), tf.Variable(1), tf.data.Dataset.range(1)]))
    assert not any(map(is_traced, [1, np.ones(1), [tf.constant(1)]]))


def test_calling_a_graph_keeps_gradients_and_fresh_variables():
    inner = traced(lambda x: tf.function(tf.square)(x) + tf.Variable(1.0).assign_add(1.0), VECTOR)

    def outer(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call_program(inner.program, call_program(received(inner.program), [x]))[0]
        return y, tape.gradient(y, x)

    f = traced(outer, VECTOR)
    assert [part.tolist() for part in f([1.0])] == [[11.0], [12.0]]
    assert traced(outer, VECTOR).program == f.program


def test_a_custom_gradient_is_never_silently_replaced():
    @tf.custom_gradient
    def flipped(x):
        return tf.identity(x), lambda upstream: -upstream

    def slope(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    assert traced(lambda x: slope(flipped, x), np.float32)(1.0) == -1.0
    inner = traced(flipped, np.float32).program
    with pytest.raises(LookupError, match="No gradient defined"):
        traced(lambda x: slope(lambda x: call_program(inner, [x])[0], x), np.float32)


def test_calling_a_graph_with_datasets_and_leaves():
    inner = traced(lambda a, b: a.concatenate(b), *[SequenceType({"z": int, "a": int})] * 2)
    constant = [[np.array(3, np.int32), np.array(4, np.int32)]]
    f = traced(lambda a: call_program(inner.program, [a, constant])[0], inner.result)
    assert f([{"z": 1, "a": 2}]) == [{"z": 1, "a": 2}, {"z": 3, "a": 4}]


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (np.int32, lambda x, y: (x // y, x % y, x << y, x >> y, x @ y, x[y % 6 - 6], ~x ^ y)),
        (np.int32, lambda x, y: (np.where(x < y, x, -y)[::-2], (x > 0).max(), (x > y).argmin())),
        (np.float32, lambda x, y: (x // (y / 10), x % y, np.trunc(x / 2), (x / y).max(), x.sum())),
        (np.float32, lambda x, y: (x.reshape(2, 3).T @ y[:2], np.sqrt(x).argmax(), np.log2(y))),
    ],
)
def test_calling_a_tensor_program_keeps_numpys_meaning(dtype, function):
    spec = TensorType(dtype, [6])
    program, _ = tensor.trace(lambda leaves: function(*leaves), [spec, spec], "inner")
    inputs = [np.array([1, -7, 7, 0, -5, 9], dtype), np.array([1, 2, -2, 0, 40, 0], dtype)]
    f = traced(lambda x, y: call_program(program, [x, y]), spec, spec)
    assert f.program.output_types == program.output_types
    for actual, expected in zip(f(*inputs), program.run(inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
