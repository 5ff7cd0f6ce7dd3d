import numpy as np
import pytest

import fedcomp as fc
from fedcomp.executors import batched
from tests.programs import at_clients, at_server, count_over, over_clients, total, weighted_mean


@pytest.fixture
def batches(monkeypatch):
    """Makes batches small, and lists the sizes of those that run."""
    sizes, perform = [], batched.Batch.perform

    def noting(batch, request):
        sizes.append(len(request.clients))
        return perform(batch, request)

    monkeypatch.setattr(batched, "_ELEMENTS_AT_ONCE", 120)
    monkeypatch.setattr(batched.Batch, "perform", noting)
    return sizes


@fc.federated_computation(at_clients({"x": (np.int64, [3]), "n": np.int8}), at_server(np.int64))
def two_rounds(rows, offset):
    shift = fc.numpy_computation(lambda x, by: x * 2 - by.sum())
    shifted = fc.federated_map(shift, (rows.x, fc.federated_broadcast(offset)))
    first = fc.federated_broadcast(fc.federated_sum(shifted))
    second = fc.federated_map(shift, (shifted, first))
    count = fc.federated_sum(fc.federated_value(1, fc.CLIENTS))
    return second, first, fc.federated_sum(second), fc.federated_max(rows.n), count


def test_batches_give_what_single_clients_give(batches):
    rng = np.random.default_rng(0)
    rows = [{"x": rng.integers(-(2**40), 2**40, 3), "n": n} for n in range(81)]
    together = two_rounds(rows, 5)
    assert sorted(batches) == [1, 1, 40, 40, 40, 40]
    with fc.record() as transcript:
        apart = two_rounds(rows, 5)
    assert len(batches) == 6 and len({message.sender for message in transcript}) == 82
    np.testing.assert_equal(together, apart)


def test_lists_and_arrays_of_numbers(batches):
    readings = np.random.default_rng(0).uniform(0, 40, 500).astype(np.float32)
    for given in (readings, readings.tolist(), list(readings)):
        assert count_over(given, 25.0) == np.sum(readings > 25)
    assert weighted_mean(readings, readings) == pytest.approx(
        np.average(readings, weights=readings)
    )
    assert sum(batches) == 4 * 500


def test_a_list_of_small_arrays_is_checked_as_each_array_is():
    add, pairs = over_clients(fc.federated_sum, (np.int32, [2])), [np.int32([1, 2])] * 39
    assert add([*pairs, np.int32([1, 3])]).tolist() == [40, 81]
    for odd in (np.int32([1]), np.int32([[1, 2]]), np.array([True, False]), np.int64([0, 2**31])):
        with pytest.raises(TypeError, match=r"\[39\] should be int32\[2\]"):
            add([*pairs, odd])


def test_errors_are_those_of_single_clients(batches):
    with pytest.raises(OverflowError):
        total([2**26] * 40)
    with pytest.raises(TypeError, match=r"values\[39\]"):
        total([1] * 39 + [2**31])
    with pytest.raises(fc.BoundsError):
        over_clients(lambda v: fc.bounded(v, fc.Bounds(0, 1)), np.int32)([1] * 39 + [2])
    assert batches == [40, 40]


def test_an_opaque_program_runs_for_each_client(batches):
    calls = []
    note = fc.python_computation(lambda x: calls.append(x) or x, np.int32, result=np.int32)
    assert over_clients(lambda v: fc.federated_map(note, v), np.int32)(range(40)) == calls
    assert len(calls) == 40 and not batches
