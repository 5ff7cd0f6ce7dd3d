import collections
import dataclasses
import traceback

import numpy as np
import pytest

import fedcomp as fc
from tests.programs import at_clients, at_server, over_clients, total


@pytest.mark.parametrize("decorator", [fc.federated_computation, fc.numpy_computation])
def test_the_users_own_error_comes_through_with_their_line(decorator):
    def look_up(x):
        return {}["age"]

    with pytest.raises(KeyError, match="age") as caught:
        decorator(look_up, np.int32)
    assert type(caught.value) is KeyError
    assert traceback.extract_tb(caught.tb)[-1].line == 'return {}["age"]'


def test_a_value_used_twice_is_computed_once():
    @fc.numpy_computation(np.int32)
    def quadruple(x):
        y = x * 2
        return y + y

    assert [op.name for op in quadruple.as_function().program.ops].count("multiply") == 1
    assert quadruple(3) == 12


def test_an_error_gives_the_line_the_cause_and_the_fix():
    def run_round(model):
        return fc.federated_sum(model)

    with pytest.raises(fc.PlacementError) as caught:
        fc.federated_computation(run_round, at_server((np.float32, [10])))
    assert str(caught.value) == (
        f"test_tracing.py:{run_round.__code__.co_firstlineno + 1}, in run_round\n"
        "    return fc.federated_sum(model)\n"
        "federated_sum adds up one value per client, but its argument is float32[10]@SERVER.\n"
        "Pass a value placed at CLIENTS, such as the result of a federated_map over client data."
    )


DOUBLE = fc.numpy_computation(lambda x: x * 2, np.int32)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda c, s: c + 1, "numpy_computation"),
        (lambda c, s: 1 if s else 0, "np.where"),
        (lambda c, s: np.sum(c), "numpy_computation"),
        (lambda c, s: c[0], "has no fields"),
        (lambda c, s: DOUBLE(c), "use federated_map"),
        (lambda c, s: total(3), "should be {int32}@CLIENTS"),
        (lambda c, s: fc.federated_map(lambda x: x, c), "Decorate it"),
        (lambda c, s: fc.federated_map(DOUBLE, 3), "federated_value"),
        (lambda c, s: fc.federated_zip((c, s)), "federated_broadcast"),
        (lambda c, s: fc.federated_map(total, c), "Call it directly"),
        (lambda c, s: fc.federated_mean(c), "takes floats"),
        (lambda c, s: fc.federated_value(1, "SERVER"), "CLIENTS or SERVER"),
        (lambda c, s: fc.bounded(c, (0, 1)), "should be a Bounds"),
        (lambda c, s: fc.sequence_sum(c), "takes a sequence"),
    ],
)
def test_mistakes_name_the_users_line_and_no_internal_variable(body, advice):
    with pytest.raises(fc.FedcompError) as caught:
        fc.federated_computation(body, at_clients(np.int32), at_server(np.int32))
    assert advice in caught.value.message
    assert "%" not in caught.value.message
    assert (caught.value.at.file, caught.value.at.line) == (
        "test_tracing.py",
        body.__code__.co_firstlineno,
    )


def test_an_intrinsic_needs_a_trace():
    with pytest.raises(fc.TracingError, match="body of a @federated_computation"):
        fc.federated_sum([1, 2])


def test_values_and_closures_do_not_outlive_their_trace():
    leaked = []

    @fc.federated_computation(np.int32)
    def first(x):
        leaked.extend([x, fc.federated_computation(lambda: x)])
        return x

    for use in (lambda x: leaked[0], lambda x: leaked[1]()):
        with pytest.raises(fc.TracingError, match="has ended"):
            fc.federated_computation(use, np.int32)
    with pytest.raises(fc.CompileError, match="called only there"):
        leaked[1]()


def test_a_closure_and_its_parent_may_name_a_parameter_alike():
    subtract = fc.numpy_computation(lambda a, b: a - b)

    @fc.federated_computation(np.int32)
    def outer(x):
        captured = x
        return fc.federated_computation(lambda x: subtract(x, captured), np.int32)(100)

    assert outer(1) == 99


def test_fields_of_placed_values_are_matched_by_name():
    profit = fc.numpy_computation(
        lambda r: r["income"] - r["costs"], {"income": np.int32, "costs": np.int32}
    )
    mapped = over_clients(
        lambda v: fc.federated_map(profit, v), {"costs": np.int32, "income": np.int32}
    )
    assert mapped([{"income": 10, "costs": 3}]) == [7]


def test_a_named_struct_is_spread_over_parameters_by_name():
    spec = {"costs": np.int32, "income": np.int32}
    for decorator in (fc.numpy_computation, fc.federated_computation):
        pair = decorator(lambda income, costs: (income, costs), spec)
        assert pair(income=10, costs=3) == pair({"costs": 3, "income": 10}) == (10, 3)
        assert pair(10, 3) == (10, 3)


def test_a_struct_of_placed_values_is_zipped_for_a_call():
    both = over_clients(fc.federated_sum, (np.int32, np.int32))
    assert over_clients(lambda v: both((v, v)), np.int32)([1, 2]) == (3, 3)


def test_each_computation_returns_its_own_containers():
    Point = collections.namedtuple("Point", "x y")
    Record = dataclasses.make_dataclass("Record", ["x", "y"], frozen=True)
    with fc.local_context(fc.fhe_pipeline()):
        for kind in (Point, Record, dict):
            summed = over_clients(fc.federated_sum, kind(x=np.int32, y=np.int32))
            result = summed([kind(x=1, y=2)] * 3)
            assert (type(result), result) == (kind, kind(x=3, y=6))


def test_types_may_be_annotations():
    @fc.numpy_computation
    def scale(x: fc.TensorType(np.float32, [2]), factor: np.float32):
        return x * factor

    assert str(scale.type_signature) == "(<x=float32[2],factor=float32> -> float32[2])"


def test_a_local_computation_may_call_another_and_bound_a_value():
    @fc.numpy_computation(np.int32)
    def capped(x):
        return fc.bounded(DOUBLE(x), fc.Bounds(0, 5, clip=True))

    assert [capped(2), capped(3)] == [4, 5]


def test_bounded_takes_a_structure_of_bounds_and_plain_values():
    bounds = {"b": None, "a": fc.Bounds(0, 1, step=0.5)}
    spec = {"a": np.float32, "b": np.float32}
    value = {"a": 0.625, "b": 7.25}
    assert over_clients(lambda v: fc.bounded(v, bounds), spec)([value]) == [{"a": 0.5, "b": 7.25}]
    assert fc.bounded(value, bounds) == {"a": 0.5, "b": 7.25}


def test_computations_may_be_arguments_and_results():
    @fc.federated_computation(fc.FunctionType(np.int32, np.int32), np.int32)
    def twice(function, x):
        return function(function(x))

    @fc.federated_computation(np.int32)
    def adder(amount):
        add = fc.numpy_computation(lambda a, b: a + b)
        return fc.federated_computation(lambda x: add(x, amount), np.int32)

    assert twice(DOUBLE, 3) == 12
    assert twice(adder(5), 1) == 11


def test_folds_may_capture_values():
    multiply_add = fc.numpy_computation(lambda state, x, weight: state + x * weight)
    add = fc.numpy_computation(lambda a, b: a + b)

    @fc.federated_computation(np.int32, at_clients(fc.SequenceType(np.int32)))
    def weighted(weight, rows):
        step = fc.federated_computation(lambda state, x: multiply_add(state, x, weight))
        each = fc.sequence_reduce(rows, 0, step)
        return each, fc.federated_aggregate(each, 0, step, add, DOUBLE)

    assert weighted(10, [[1, 2], [], [3]]) == ([30, 0, 30], 1200)


def test_a_secure_sums_limit_may_be_an_argument():
    @fc.federated_computation(at_clients(np.int32), np.int32)
    def limited(values, limit):
        return fc.federated_secure_sum(values, limit)

    assert limited([3, 4], 4) == 7
    for values in ([3, 5], [-1, 2]):
        with pytest.raises(fc.BoundsError):
            limited(values, 4)


def test_a_broadcast_needs_no_cohort_but_a_sum_does():
    assert fc.federated_computation(fc.federated_broadcast, at_server(np.int32))(5) == 5
    count = fc.federated_computation(lambda: fc.federated_sum(fc.federated_value(1, fc.CLIENTS)))
    with pytest.raises(fc.CohortError, match="num_clients"):
        count()
    with fc.local_context(num_clients=4):
        assert count() == 4
        with pytest.raises(fc.CohortError, match="num_clients=4"):
            total([1, 2])


@pytest.mark.parametrize("clients", [{"a": 1}, {1, 2}, "12", 3])
def test_clients_values_come_as_a_list(clients):
    with pytest.raises(fc.TypeMismatchError, match="one value for each client"):
        total(clients)


def test_loops_over_sequences_nest_at_the_clients():
    add = fc.numpy_computation(lambda a, b: a + b)
    numbers = fc.SequenceType(np.int32)

    @fc.federated_computation(numbers, numbers)
    def train(epochs, data):
        one_epoch = fc.federated_computation(lambda model, _: fc.sequence_reduce(data, model, add))
        return fc.sequence_reduce(epochs, 0, one_epoch)

    mapped = over_clients(lambda v: fc.federated_map(train, v), (numbers, numbers))
    assert mapped([([0, 1, 2], [1, 10]), ([0], [5])]) == [33, 5]


def test_a_folds_state_is_matched_by_name():
    step = fc.numpy_computation(lambda state, x: {"n": state["n"] + 1, "sum": state["sum"] + x})
    reduced = fc.federated_computation(
        lambda items: fc.sequence_reduce(items, {"sum": 0, "n": 0}, step), fc.SequenceType(np.int32)
    )
    assert reduced([10, 20]) == {"sum": 30, "n": 2}
