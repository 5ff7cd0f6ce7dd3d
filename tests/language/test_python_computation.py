import numpy as np
import pytest

import fedcomp as fc
from tests.programs import encrypted, over_clients


def mapped(function, member=np.int32):
    return over_clients(lambda values: fc.federated_map(function, values), member)


def test_it_gets_containers_and_arrays_of_its_own():
    @fc.python_computation({"w": (np.float32, [None])}, np.int32, result=(np.float32, [None]))
    def shifted(model, amount):
        model["w"] += amount
        return model["w"]

    weights = np.zeros(2, np.float32)
    assert shifted({"w": weights}, amount=2).tolist() == [2, 2]
    assert weights.tolist() == [0, 0]


def test_a_wrong_result_names_the_expected_and_actual_types():
    @fc.python_computation(np.int32, result={"loss": np.float32})
    def train(x):
        return {"lose": 1.0}

    expected = "result of train should be <loss=float32>, but is one with the fields lose"
    with pytest.raises(fc.TypeMismatchError, match=expected):
        mapped(train)([1])


def test_closures_of_one_name_are_not_confused():
    def scaler(factor):
        return fc.python_computation(lambda x: x * factor, np.int32, result=np.int32)

    assert [mapped(scaler(factor))([1]) for factor in (2, 3, 2)] == [[2], [3], [2]]


def test_a_reused_buffer_does_not_change_earlier_clients_results():
    buffer = np.zeros(1, np.int32)

    @fc.python_computation(np.int32, result=(np.int32, [1]))
    def fill(x):
        buffer[0] = x
        return buffer

    assert np.concatenate(mapped(fill)([1, 2, 3])).tolist() == [1, 2, 3]


def test_it_may_call_computations_which_stay_at_its_party():
    double = fc.numpy_computation(lambda x: x * 2, np.int32)
    inner = fc.python_computation(lambda x: double(x), np.int32, result=np.int32)
    summed = over_clients(lambda v: fc.federated_sum(fc.federated_map(inner, v)), np.int32)
    with encrypted(bounds={"values": fc.Bounds(0, 9)}):
        assert summed([1, 2, 3]) == 12


@pytest.mark.parametrize("error", [SystemExit(0), StopIteration()])
def test_an_exception_that_would_stop_the_loop_fails_only_the_call(error):
    def leave(x):
        raise error

    with pytest.raises(RuntimeError, match=type(error).__name__):
        fc.python_computation(leave, np.int32, result=np.int32)(1)
    assert fc.python_computation(lambda x: x, np.int32, result=np.int32)(1) == 1


def test_a_simulation_shows_a_clients_whole_error():
    check = fc.python_computation(lambda x: {1: 1}[int(x)], np.int32, result=np.int32)
    with pytest.raises(KeyError) as caught:
        mapped(check)([1, 2])
    assert caught.value.__notes__ == ["(at client1)"]


def test_one_function_with_two_containers_is_not_confused():
    def is_list(pair):
        return isinstance(pair, list)

    for spec, expected in (([np.int32] * 2, True), ((np.int32,) * 2, False)):
        check = fc.python_computation(is_list, spec, result=np.bool_)
        assert mapped(check, (np.int32, np.int32))([(1, 2)]) == [expected]
