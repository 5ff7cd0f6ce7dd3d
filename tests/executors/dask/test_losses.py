"""Workers that die in the middle of a call, and calls that are cancelled."""

import asyncio
import os
import secrets
import signal
import time

import numpy as np
import pytest

import fedcomp as fc
from tests.executors.dask.cluster import assert_scheduler_comes_to_hold, eventually, on_dask
from tests.programs import at_clients, over_clients, total


@pytest.fixture(autouse=True)
def two_workers(client):
    yield
    client.wait_for_workers(2)


def dying_once(marker, others=()):
    """Kills the worker that first calls it, and the workers whose ids are `others`."""

    def die():
        if not marker.exists():
            marker.touch()
            for pid in [*{*others} - {os.getpid()}, os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    return die


def test_a_worker_killed_in_a_task_costs_a_retry_and_no_double_count(client, tmp_path):
    die, log = dying_once(tmp_path / "died"), tmp_path / "log"

    @fc.python_computation(np.int32, result=np.int32)
    def work(index):
        with log.open("a") as lines:
            print(index, file=lines)
        if index == 6:
            die()
        return 4**index  # A digit for each client, which shows how often it was counted.

    add = over_clients(lambda v: fc.federated_sum(fc.federated_map(work, v)), np.int32)
    with on_dask(client, fc.Encryption(), clients_per_task=4):
        assert np.base_repr(add(range(12)), 4) == "1" * 12
    assert log.read_text().split().count("4") == 2


def two_rounds(first, die):
    """Each client sends a value; then, knowing the sum, it sends that value again."""
    draw = fc.python_computation(first, np.int64, result=np.int64)

    @fc.python_computation(np.int64, np.int64, result=np.int64)
    def again(own, _):
        die()
        return own

    @fc.federated_computation(at_clients(np.int64))
    def twice(values):
        own = fc.federated_map(draw, values)
        once = fc.federated_sum(own)
        return once, fc.federated_sum(fc.federated_map(again, (own, fc.federated_broadcast(once))))

    return twice


@pytest.fixture
def losing_all_state(client, tmp_path):
    """Both workers must go, since Dask may have copied the state from one to the other."""
    return dying_once(tmp_path / "died", list(client.run(os.getpid).values()))


def test_state_lost_between_rounds_is_made_again(client, tmp_path, losing_all_state):
    log = tmp_path / "log"

    def square(value):
        with log.open("a") as lines:
            print(value, file=lines)
        return value**2

    with on_dask(client, clients_per_task=3):
        assert two_rounds(square, losing_all_state)([1, 2, 3]) == (14, 14)
    assert log.read_text().split() == ["1", "2", "3"] * 2


def test_lost_state_that_comes_out_differently_is_an_error(client, losing_all_state):
    twice = two_rounds(lambda _: secrets.randbits(48), losing_all_state)
    with on_dask(client, clients_per_task=3):
        with pytest.raises(fc.ExecutionError, match="other values than those already aggregated"):
            twice([1, 2, 3])
        first, second = twice([1, 2, 3])
    assert first == second


def test_data_that_cannot_be_made_again_is_an_error(client):
    kept, gone = client.scatter([101, 102])
    client.cancel(gone)
    with on_dask(client), pytest.raises(fc.ExecutionError, match="data of client1, was cancelled"):
        total([kept, gone])
    kept.release()  # The traceback would hold it until the next collection.


def test_cancelling_stops_a_running_task_and_frees_every_future(client, tmp_path):
    @fc.python_computation(np.int32, result=np.int32)
    def slow(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.05)
        return index

    async def cancel(context):
        add = over_clients(lambda v: fc.federated_sum(fc.federated_map(slow, v)), np.int32)
        call = asyncio.create_task(context.run(add, range(6000)))
        await asyncio.to_thread(eventually, lambda: any(tmp_path.iterdir()))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    with on_dask(client, clients_per_task=1000) as context:
        asyncio.run(cancel(context))
        assert_scheduler_comes_to_hold(client)
        assert total([1, 2, 3]) == 6  # Each worker has one thread, so the slow tasks have ended.
    assert len(list(tmp_path.iterdir())) < 1000
