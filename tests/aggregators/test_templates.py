import numpy as np
import pytest

import fedcomp as fc
from fedcomp.templates import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
)
from tests.programs import at_clients, at_server, encrypted

COUNT, COUNTS = at_server(np.int32), at_clients(np.int32)
add = fc.numpy_computation(lambda a, b: a + b)
zero = fc.federated_computation(lambda: fc.federated_value(0, fc.SERVER))


def step(function, *types):
    return fc.federated_computation(function, *types)


@fc.federated_computation(COUNT, COUNTS)
def running_total(state, values):
    total = fc.federated_sum(values)
    return MeasuredProcessOutput(fc.federated_map(add, (state, total)), total, state)


@fc.federated_computation(COUNT, COUNT)
def plus_previous(state, value):
    return MeasuredProcessOutput(value, fc.federated_map(add, (state, value)), state)


def test_the_state_is_the_whole_parameter_or_its_first_field():
    pair = fc.numpy_computation(lambda: (0, 1))
    fibonacci = IterativeProcess(pair, fc.numpy_computation(lambda a, b: (b, a + b), int, int))
    state = fibonacci.initialize()
    for _ in range(10):
        state = fibonacci.next(state)
    assert state == (55, 89)
    assert str(fibonacci.state_type) == "<a=int32,b=int32>"
    assert IterativeProcess(zero, running_total).state_type == COUNT
    with pytest.raises(TypeError, match="first of several"):
        IterativeProcess(pair, fibonacci.next, next_is_multi_arg=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IterativeProcess(lambda: 0, running_total), "must be a computation"),
        (lambda: IterativeProcess(zero, add), "declared parameter types"),
        (lambda: IterativeProcess(running_total, running_total), "must take no argument"),
        (lambda: IterativeProcess(zero, zero), "It takes no argument"),
        (lambda: IterativeProcess(zero, step(lambda x: x, COUNTS)), "must take the state"),
        (lambda: IterativeProcess(zero, step(lambda s, x: x, COUNT, COUNTS)), "return the state"),
        (lambda: MeasuredProcess(zero, step(lambda s: (s, s, s), COUNT)), "MeasuredProcessOutput"),
        (lambda: AggregationProcess(zero, plus_previous), "placed at CLIENTS"),
        (
            lambda: AggregationProcess(
                zero, step(lambda s, x: MeasuredProcessOutput(s, x, s), COUNT, COUNTS)
            ),
            "`result` of this AggregationProcess must be placed at SERVER",
        ),
        (lambda: EstimationProcess(zero, running_total, zero), "report_fn must take the state"),
        (lambda: fc.templates.chain_measured_processes({}), "no processes"),
        (lambda: fc.templates.chain_measured_processes({"a": zero}), "not a MeasuredProcess"),
    ],
)
def test_computations_that_do_not_fit_are_refused(make, message):
    with pytest.raises(fc.FedcompError, match=message):
        make()


def test_an_estimate_can_be_mapped():
    process = EstimationProcess(zero, running_total, step(lambda state: state, COUNT))
    doubled = process.map(step(lambda x: fc.federated_map(add, (x, x)), COUNT))
    assert doubled.report(doubled.next(doubled.initialize(), [1, 2]).state) == 6


def test_processes_compose_in_series_and_side_by_side():
    parts = {
        "sum": AggregationProcess(zero, running_total),
        "echo": MeasuredProcess(zero, plus_previous),
    }
    assert not parts["sum"].is_weighted
    chain = fc.templates.chain_measured_processes(parts)
    with encrypted():
        first = chain.next(chain.initialize(), [1, 2, 3])
        second = chain.next(first.state, [10, 20, 30])
    assert second == ({"sum": 66, "echo": 60}, 66, {"sum": 6, "echo": 6})
    both = fc.templates.concatenate_measured_processes(parts)
    output = both.next({"sum": 1, "echo": 5}, {"sum": [1, 2], "echo": 7})
    assert output == ({"sum": 4, "echo": 7}, {"sum": 3, "echo": 12}, {"sum": 1, "echo": 5})
