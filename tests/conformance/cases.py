"""Small federated programs whose behaviour was recorded on TensorFlow Federated 0.87.

Each `case_*` function takes the library module and returns `(computation, args)`.
An exception inside the function is a rejection at definition; one raised by
`computation(*args)` is a rejection at call.
"""

import dataclasses
from collections import OrderedDict, namedtuple

import attrs
import numpy as np
import tensorflow as tf

INT32_MAX = 2**31 - 1

Point = namedtuple("Point", ["x", "y"])


@attrs.define
class Model:
    weights: object
    bias: object


@dataclasses.dataclass
class Totals:
    count: object
    total: object


def clients(fc, member, **options):
    return fc.FederatedType(member, fc.CLIENTS, **options)


def server(fc, member):
    return fc.FederatedType(member, fc.SERVER)


def over_clients(fc, intrinsic, member):
    """Return a computation that applies one intrinsic to client values."""

    @fc.federated_computation(clients(fc, member))
    def apply(values):
        return intrinsic(values)

    return apply


def weighted_mean(fc, member, weight):
    @fc.federated_computation(clients(fc, member), clients(fc, weight))
    def mean(values, weights):
        return fc.federated_mean(values, weights)

    return mean


def adder(fc, dtype):
    return fc.tf_computation(lambda a, b: a + b, dtype, dtype)


def f32(values):
    return np.array(values, np.float32)


# Local computations


def case_tf_scalar(fc):
    return fc.tf_computation(lambda x: x + 0.5, np.float32), (1.25,)


def case_tf_no_argument(fc):
    return fc.tf_computation(lambda: tf.constant([1, 2, 3])), ()


def case_tf_unknown_dimension(fc):
    @fc.tf_computation(fc.TensorType(np.float32, [None, 2]))
    def summarise(rows):
        return rows * 2.0, tf.reduce_sum(rows, axis=0), tf.shape(rows)[0]

    return summarise, (f32([[1, 2], [3, 4], [5, 6]]),)


def case_tf_polymorphic(fc):
    return fc.tf_computation(lambda a, b: a * b), (f32([1, 2]), np.float32(3))


def case_tf_function_control_flow(fc):
    @fc.tf_computation(np.int32)
    @tf.function
    def collatz_steps(n):
        steps = 0
        while n > 1:
            n = n // 2 if tf.equal(n % 2, 0) else 3 * n + 1
            steps += 1
        return steps

    return collatz_steps, (27,)


def case_tf_equality_operator(fc):
    return fc.tf_computation(lambda x: tf.cast(x == 3, tf.int32), np.int32), (3,)


def case_tf_local_variable(fc):
    @fc.tf_computation(np.float32)
    def bump(x):
        total = tf.Variable(10.0)
        with tf.control_dependencies([total.assign_add(x)]):
            return total.read_value()

    bump(1.0)  # The variable must start afresh on the next call.
    return bump, (2.0,)


def case_tf_strings(fc):
    @fc.tf_computation(fc.TensorType(np.str_, [None]))
    def join(words):
        return tf.strings.reduce_join(words, separator=" "), tf.strings.length(words)

    return join, (["good", "morning"],)


def case_tf_non_ascii_strings(fc):
    words = fc.TensorType(np.str_, [None])
    return fc.tf_computation(lambda w: tf.reverse(w, [0]), words), (["grüß", "dich"],)


# Structs and Python containers


def case_struct_nested_named(fc):
    spec = OrderedDict(
        layer=OrderedDict(w=fc.TensorType(np.float32, [2]), b=np.float32),
        step=np.int64,
    )

    @fc.federated_computation(spec)
    def pick(state):
        return OrderedDict(w=state.layer.w, rest=(state["layer"]["b"], state[1]))

    return pick, ({"layer": {"w": [1.0, 2.0], "b": 0.5}, "step": 3},)


def case_struct_dict_keys_reordered(fc):
    spec = OrderedDict(income=np.int32, costs=np.int32)
    profit = fc.tf_computation(lambda r: r["income"] - r["costs"], spec)
    return profit, ({"costs": 3, "income": 10},)


def case_struct_dict_keys_misspelt(fc):
    spec = OrderedDict(income=np.int32, costs=np.int32)
    profit = fc.tf_computation(lambda r: r["income"] - r["costs"], spec)
    return profit, ({"income": 10, "cots": 3},)


def case_struct_attrs(fc):
    spec = Model(fc.TensorType(np.float32, [2]), np.float32)
    models = [Model(f32([1, 2]), 1.0), Model(f32([3, 6]), 2.0)]
    return over_clients(fc, fc.federated_mean, spec), (models,)


def case_struct_dataclass_result(fc):
    @fc.tf_computation(fc.TensorType(np.float32, [None]))
    def totals(values):
        return Totals(tf.size(values), tf.reduce_sum(values))

    return totals, ([1.0, 2.0, 4.0],)


def case_struct_unpack_and_slice(fc):
    @fc.federated_computation(fc.to_type((np.int32, np.float32, np.bool_)))
    def shuffle(triple):
        first, _, last = triple
        return last, first, triple[1:]

    return shuffle, ((1, 2.0, True),)


def case_struct_spread_over_parameters(fc):
    spec = fc.StructType([("a", np.int32), ("b", np.int32)])
    return fc.tf_computation(lambda a, b: a - b, spec), (10, 3)


def case_struct_empty(fc):
    return fc.federated_computation(lambda: fc.federated_value((), fc.SERVER)), ()


def case_struct_field_of_federated_value(fc):
    @fc.federated_computation(clients(fc, OrderedDict(n=np.int32, loss=np.float32)))
    def report(metrics):
        return OrderedDict(n=fc.federated_sum(metrics.n), loss=fc.federated_mean(metrics["loss"]))

    return report, ([{"n": 2, "loss": 0.5}, {"n": 5, "loss": 1.5}],)


# Composition


def case_constant_string(fc):
    return fc.federated_computation(lambda: "good morning"), ()


def case_call_with_keywords(fc):
    subtract = fc.tf_computation(lambda a, b: a - b, np.int32, np.int32)
    return fc.federated_computation(lambda x: subtract(b=x, a=100), np.int32), (1,)


def case_polymorphic_federated(fc):
    @fc.federated_computation
    def total(values):
        return fc.federated_sum(values)

    @fc.federated_computation(clients(fc, np.int32), clients(fc, np.float32))
    def both(counts, amounts):
        return total(counts), total(amounts)

    return both, ([1, 2], [0.5, 0.25])


def case_closure_over_python_value(fc):
    scale = f32([10, 100])
    rescale = fc.tf_computation(lambda x: x * scale, np.float32)
    return over_clients(fc, lambda v: fc.federated_map(rescale, v), np.float32), ([1.0, 2.0],)


def case_closure_over_outer_parameter(fc):
    add = adder(fc, np.int32)

    @fc.federated_computation(np.int32, clients(fc, np.int32))
    def shift(offset, values):
        @fc.federated_computation(np.int32)
        def shift_one(value):
            return add(value, offset)

        return fc.federated_map(shift_one, values)

    return shift, (100, [1, 2, 3])


def case_function_typed_parameter(fc):
    @fc.federated_computation(fc.FunctionType(np.int32, np.int32), np.int32)
    def twice(function, x):
        return function(function(x))

    triple = fc.tf_computation(lambda x: x * 3, np.int32)
    return fc.federated_computation(lambda x: twice(triple, x), np.int32), (2,)


def case_shared_value_is_computed_once(fc):
    draw = fc.tf_computation(lambda: tf.random.uniform([]))
    equal = fc.tf_computation(lambda a, b: tf.equal(a, b), np.float32, np.float32)

    @fc.federated_computation
    def compare():
        sample = fc.federated_eval(draw, fc.SERVER)
        return fc.federated_map(equal, (sample, sample))

    return compare, ()


# Placement


def case_value_at_both_placements(fc):
    @fc.federated_computation(clients(fc, np.float32))
    def count(values):
        one = fc.federated_value(1, fc.CLIENTS)
        return one, fc.federated_sum(one), fc.federated_value(2.5, fc.SERVER)

    return count, ([0.0, 0.0, 0.0],)


def case_eval_at_clients(fc):
    seven = fc.tf_computation(lambda: tf.constant(7))
    return over_clients(fc, lambda _: fc.federated_eval(seven, fc.CLIENTS), np.int32), ([0, 0],)


def case_broadcast(fc):
    @fc.federated_computation(server(fc, np.int32), clients(fc, np.int32))
    def send(value, population):
        return fc.federated_broadcast(value)

    return send, (5, [0, 0, 0])


def case_broadcast_without_client_argument(fc):
    @fc.federated_computation(server(fc, np.int32))
    def echo(value):
        return fc.federated_sum(fc.federated_broadcast(value))

    return echo, (5,)


def case_all_equal_argument(fc):
    add = adder(fc, np.int32)

    @fc.federated_computation(clients(fc, np.int32, all_equal=True), clients(fc, np.int32))
    def shift(offset, values):
        return fc.federated_map(add, (offset, values))

    return shift, (10, [1, 2])


def case_map_at_server(fc):
    square = fc.tf_computation(lambda x: x * x, np.float64)
    return fc.federated_computation(
        lambda x: fc.federated_map(square, x), server(fc, np.float64)
    ), (1.5,)


def case_map_implicit_zip_by_name(fc):
    divide = fc.tf_computation(lambda top, low: top / low, np.float32, np.float32)

    @fc.federated_computation(clients(fc, np.float32), clients(fc, np.float32))
    def ratios(a, b):
        return fc.federated_map(divide, OrderedDict(top=a, low=b))

    return ratios, ([1.0, 9.0], [4.0, 3.0])


def case_map_strings(fc):
    shout = fc.tf_computation(lambda s: tf.strings.upper(s) + "!", np.str_)
    return over_clients(fc, lambda v: fc.federated_map(shout, v), np.str_), (["ab", b"cd", ""],)


def case_map_no_clients(fc):
    double = fc.tf_computation(lambda x: x * 2, np.int32)
    return over_clients(fc, lambda v: fc.federated_map(double, v), np.int32), ([],)


def case_zip_nested_at_clients(fc):
    @fc.federated_computation(clients(fc, np.int32), clients(fc, np.bool_))
    def pair(ids, flags):
        return fc.federated_zip(OrderedDict(id=ids, extra=(flags, ids)))

    return pair, ([1, 2], [True, False])


def case_select(fc):
    table_type = fc.TensorType(np.float32, [4, 2])
    row = fc.tf_computation(lambda t, key: tf.gather(t, key), table_type, np.int32)

    @fc.federated_computation(clients(fc, fc.TensorType(np.int32, [2])), server(fc, table_type))
    def fetch(keys, table):
        return fc.federated_select(keys, fc.federated_value(3, fc.SERVER), table, row)

    return fetch, ([[0, 3], [2, 2]], f32([[0, 1], [2, 3], [4, 5], [6, 7]]))


# Aggregation


def case_sum_int32(fc):
    return over_clients(fc, fc.federated_sum, np.int32), ([4, -9, 2],)


def case_sum_tiny_and_huge_floats(fc):
    vector = fc.TensorType(np.float32, [2])
    return over_clients(fc, fc.federated_sum, vector), ([f32([1e-20, 1e30]), f32([2e-20, 3e30])],)


def case_sum_no_clients(fc):
    return over_clients(fc, fc.federated_sum, fc.TensorType(np.int32, [2])), ([],)


def case_sum_non_finite(fc):
    return over_clients(fc, fc.federated_sum, fc.TensorType(np.float32, [3])), (
        [f32([np.nan, np.inf, 1]), f32([1, 1, 1])],
    )


def case_sum_int32_overflow(fc):
    return over_clients(fc, fc.federated_sum, np.int32), ([INT32_MAX, 1],)


def case_reject_sum_unknown_dimension(fc):
    vector = fc.TensorType(np.int32, [None])
    return over_clients(fc, fc.federated_sum, vector), ([[1, 2], [3, 4]],)


def case_mean(fc):
    return over_clients(fc, fc.federated_mean, np.float32), ([68.5, 70.3, 69.8],)


def case_mean_no_clients(fc):
    return over_clients(fc, fc.federated_mean, np.float32), ([],)


def case_mean_weighted_struct(fc):
    spec = OrderedDict(w=fc.TensorType(np.float32, [2]), b=np.float32)
    values = [{"w": [1.0, 2.0], "b": 0.0}, {"w": [5.0, 6.0], "b": 8.0}]
    return weighted_mean(fc, spec, np.float32), (values, [3.0, 1.0])


def case_mean_all_weights_zero(fc):
    return weighted_mean(fc, np.float32, np.float32), ([1.0, 2.0], [0.0, 0.0])


def case_min_and_max(fc):
    def extremes(values):
        return fc.federated_min(values), fc.federated_max(values)

    spec = OrderedDict(v=fc.TensorType(np.float32, [2]), n=np.int32)
    values = [{"v": [1.0, -2.0], "n": -7}, {"v": [0.5, -1.0], "n": -3}]
    return over_clients(fc, extremes, spec), (values,)


def case_max_no_clients(fc):
    return over_clients(fc, fc.federated_max, np.int32), ([],)


def case_aggregate_mean_by_hand(fc):
    state = OrderedDict(total=np.float32, count=np.int32)

    @fc.tf_computation(state, np.float32)
    def accumulate(acc, x):
        return OrderedDict(total=acc["total"] + x, count=acc["count"] + 1)

    @fc.tf_computation(state, state)
    def merge(a, b):
        return tf.nest.map_structure(tf.add, a, b)

    @fc.tf_computation(state)
    def report(acc):
        return acc["total"] / tf.cast(acc["count"], tf.float32)

    def mean(values):
        zero = OrderedDict(total=0.0, count=0)
        return fc.federated_aggregate(values, zero, accumulate, merge, report)

    return over_clients(fc, mean, np.float32), ([1.0, 2.0, 6.0],)


def case_aggregate_growing_accumulator(fc):
    vector = fc.TensorType(np.int32, [None])
    append = fc.tf_computation(lambda a, x: tf.concat([a, [x]], 0), vector, np.int32)
    merge = fc.tf_computation(lambda a, b: tf.concat([a, b], 0), vector, vector)
    report = fc.tf_computation(lambda a: tf.sort(a), vector)

    def collect(values):
        zero = np.zeros([0], np.int32)
        return fc.federated_aggregate(values, zero, append, merge, report)

    return over_clients(fc, collect, np.int32), ([3, 1, 2],)


def case_secure_sum(fc):
    vector = fc.TensorType(np.int32, [2])
    return over_clients(fc, lambda v: fc.federated_secure_sum(v, 10), vector), (
        [[10, 0], [9, 1], [8, 2]],
    )


def case_secure_sum_bitwidth(fc):
    return over_clients(fc, lambda v: fc.federated_secure_sum_bitwidth(v, 4), np.int32), (
        [15, 15, 15],
    )


# Sequences


def case_sequence_sum(fc):
    return fc.federated_computation(
        lambda items: fc.sequence_sum(items), fc.SequenceType(np.int32)
    ), ([1, 2, 3],)


def case_sequence_map(fc):
    halve = fc.tf_computation(lambda x: x / 2.0, np.float32)
    return fc.federated_computation(
        lambda items: fc.sequence_map(halve, items), fc.SequenceType(np.float32)
    ), ([1.0, 3.0],)


def case_sequence_reduce_at_clients(fc):
    add = adder(fc, np.int32)

    @fc.federated_computation(fc.SequenceType(np.int32))
    def local_total(items):
        return fc.sequence_reduce(items, 0, add)

    return over_clients(
        fc, lambda v: fc.federated_map(local_total, v), fc.SequenceType(np.int32)
    ), ([[1, 2], [], [5]],)


def case_sequence_map_of_placed_value(fc):
    square = fc.tf_computation(lambda x: x * x, np.int32)
    return over_clients(fc, lambda v: fc.sequence_map(square, v), fc.SequenceType(np.int32)), (
        [[1, 2], [3]],
    )


def case_dataset_argument(fc):
    @fc.tf_computation(fc.SequenceType(np.int64))
    def sum_of_even_squares(numbers):
        even = numbers.filter(lambda n: tf.equal(n % 2, 0))
        squares = even.map(lambda n: n * n)
        return squares.reduce(np.int64(0), lambda acc, n: acc + n)

    return sum_of_even_squares, (tf.data.Dataset.range(7),)


def case_dataset_result(fc):
    return fc.tf_computation(lambda n: tf.data.Dataset.range(n).batch(2), np.int64), (5,)


# Whole programs


def case_temperature_threshold(fc):
    @fc.tf_computation(np.float32, np.float32)
    def greater(reading, threshold):
        return tf.cast(reading > threshold, tf.int32)

    @fc.federated_computation(clients(fc, np.float32), server(fc, np.float32))
    def count_hot(readings, threshold):
        flags = fc.federated_map(greater, [readings, fc.federated_broadcast(threshold)])
        return fc.federated_sum(flags)

    return count_hot, ([18.0, 25.0, 25.5, 31.0], 25.0)


def case_gradient_descent_rounds(fc):
    model_type = OrderedDict(w=fc.TensorType(np.float32, [2]), b=np.float32)
    batch_type = OrderedDict(
        x=fc.TensorType(np.float32, [None, 2]), y=fc.TensorType(np.float32, [None])
    )
    data_type = fc.SequenceType(batch_type)

    @fc.tf_computation(model_type, batch_type, np.float32)
    def descend(model, batch, rate):
        with tf.GradientTape() as tape:
            tape.watch(model)
            error = tf.linalg.matvec(batch["x"], model["w"]) + model["b"] - batch["y"]
            loss = tf.reduce_mean(error**2)
        gradient = tape.gradient(loss, model)
        return tf.nest.map_structure(lambda p, g: p - rate * g, model, gradient)

    @fc.tf_computation(data_type)
    def count_examples(data):
        return data.reduce(0.0, lambda n, b: n + tf.cast(tf.size(b["y"]), tf.float32))

    # The rate travels in the accumulator, because TFF loses captured names.
    @fc.federated_computation(OrderedDict(model=model_type, rate=np.float32), batch_type)
    def step(state, batch):
        model = descend(state.model, batch, state.rate)
        return OrderedDict(model=model, rate=state.rate)

    @fc.federated_computation(model_type, np.float32, data_type)
    def train_locally(model, rate, data):
        return fc.sequence_reduce(data, OrderedDict(model=model, rate=rate), step).model

    @fc.federated_computation(
        server(fc, model_type), server(fc, np.float32), clients(fc, data_type)
    )
    def one_round(model, rate, data):
        inputs = (fc.federated_broadcast(model), fc.federated_broadcast(rate), data)
        trained = fc.federated_map(train_locally, inputs)
        return fc.federated_mean(trained, fc.federated_map(count_examples, data))

    data = [
        [
            OrderedDict(x=f32([[1, 0], [0, 1]]), y=f32([3, 2])),
            OrderedDict(x=f32([[1, 1]]), y=f32([4])),
        ],
        [OrderedDict(x=f32([[2, 1], [-1, 0]]), y=f32([6, -1]))],
    ]
    model = OrderedDict(w=f32([0, 0]), b=0.0)
    for _ in range(2):  # Each result is fed back in; the third round is recorded.
        model = one_round(model, 0.1, data)
    return one_round, (model, 0.1, data)


# Arguments that do not quite match the declared type


def case_argument_int_for_float(fc):
    return over_clients(fc, fc.federated_sum, np.float32), ([1, 2],)


def case_argument_float64_for_float32(fc):
    vector = fc.TensorType(np.float32, [2])
    return over_clients(fc, fc.federated_sum, vector), ([np.ones(2), np.ones(2)],)


def case_argument_array_as_client_list(fc):
    return over_clients(fc, fc.federated_sum, np.float32), (f32([1, 2, 3]),)


def case_reject_argument_float_for_int(fc):
    return over_clients(fc, fc.federated_sum, np.int32), ([1.9, 2.9],)


def case_reject_argument_int_out_of_range(fc):
    return over_clients(fc, fc.federated_sum, np.int32), ([np.int64(2**32 + 5)],)


def case_reject_argument_extra_dict_key(fc):
    first = fc.tf_computation(lambda r: r["a"], OrderedDict(a=np.int32, b=np.int32))
    return first, ({"a": 1, "b": 2, "typo": 3},)


# Mistakes


def case_reject_python_if_on_federated_value(fc):
    @fc.federated_computation(server(fc, np.bool_))
    def choose(flag):
        return fc.federated_value(1 if flag else 0, fc.SERVER)

    return choose, (False,)


def case_python_equality_on_traced_value(fc):
    return fc.federated_computation(lambda x: 1 if x == 3 else 0, np.int32), (3,)


def case_reject_python_if_in_tf(fc):
    return fc.tf_computation(lambda x: 1 if x > 0 else 0, np.int32), (3,)


def case_reject_sum_of_server_value(fc):
    return fc.federated_computation(lambda x: fc.federated_sum(x), server(fc, np.int32)), (1,)


def case_reject_broadcast_of_client_value(fc):
    return over_clients(fc, fc.federated_broadcast, np.int32), ([1],)


def case_reject_map_over_mixed_placements(fc):
    add = adder(fc, np.int32)

    @fc.federated_computation(clients(fc, np.int32), server(fc, np.int32))
    def forgot_broadcast(values, offset):
        return fc.federated_map(add, (values, offset))

    return forgot_broadcast, ([1], 2)


def case_reject_local_call_on_placed_value(fc):
    double = fc.tf_computation(lambda x: x * 2, np.int32)
    return over_clients(fc, double, np.int32), ([1],)


def case_reject_placed_type_in_tf(fc):
    return fc.tf_computation(lambda x: x, clients(fc, np.int32)), ([1],)


def case_reject_sum_of_strings(fc):
    return over_clients(fc, fc.federated_sum, np.str_), (["a", "b"],)


def case_reject_mean_of_integers(fc):
    return over_clients(fc, fc.federated_mean, np.int32), ([1, 2],)


def case_reject_secure_sum_of_floats(fc):
    return over_clients(fc, lambda v: fc.federated_secure_sum(v, 1.0), np.float32), ([0.5],)


def case_reject_unknown_field(fc):
    return fc.federated_computation(lambda p: p.z, Point(np.int32, np.int32)), (Point(1, 2),)


def case_reject_missing_return(fc):
    @fc.federated_computation(clients(fc, np.int32))
    def forgot_return(values):
        fc.federated_sum(values)

    return forgot_return, ([1],)


def case_reject_different_client_counts(fc):
    return weighted_mean(fc, np.float32, np.float32), ([1.0, 2.0, 3.0], [1.0, 1.0])


def case_reject_scalar_for_client_list(fc):
    return over_clients(fc, fc.federated_sum, np.int32), (5,)


def case_reject_missing_argument(fc):
    return adder(fc, np.int32), (1,)


def case_reject_secure_sum_above_bound(fc):
    return over_clients(fc, lambda v: fc.federated_secure_sum(v, 10), np.int32), ([3, 11],)


def case_reject_secure_sum_above_bitwidth(fc):
    return over_clients(fc, lambda v: fc.federated_secure_sum_bitwidth(v, 4), np.int32), (
        [100, 100],
    )
