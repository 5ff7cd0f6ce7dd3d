import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.executors.interface import Layer
from tests.programs import at_clients, count_over, encrypted, over_clients, total


def test_a_plain_call_works_inside_a_running_loop():
    async def notebook_cell():
        with encrypted():
            return count_over([68.0, 71.5, 75.0], 70.0)

    assert asyncio.run(notebook_cell()) == 2


def test_a_ticker_keeps_ticking_beside_an_awaited_call():
    started, ticked = threading.Event(), threading.Event()

    @fc.python_computation(np.int32, result=np.int32)
    def wait_for_ticks(x):
        started.set()
        assert ticked.wait(60), "the call blocked the event loop"
        return x

    summed = over_clients(lambda v: fc.federated_sum(fc.federated_map(wait_for_ticks, v)), np.int32)

    async def ticker():
        ticks = 0
        while ticks < 5:
            await asyncio.sleep(0.01)
            ticks += started.is_set()
        ticked.set()

    async def main():
        with encrypted() as context:
            return await asyncio.gather(context.run(summed, values=[1, 2, 3]), ticker())

    assert asyncio.run(main()) == [6, None]


def test_concurrent_calls_keep_their_own_results_and_transcripts():
    async def call(context, size):
        with fc.record() as transcript:
            result = await context.run(total, [size] * size)
        return result, sum(message.sender.startswith("client") for message in transcript)

    async def main():
        with encrypted() as context:
            return await asyncio.gather(*(call(context, size) for size in range(3, 12)))

    assert asyncio.run(main()) == [(size * size, size) for size in range(3, 12)]


def test_a_cancelled_call_leaves_the_context_usable():
    started, leave = threading.Event(), threading.Event()
    stall = fc.python_computation(
        lambda x: started.set() or int(leave.wait(60)), np.int32, result=np.int32
    )

    async def main():
        with encrypted() as context:
            call = asyncio.create_task(context.run(stall, 1))
            await asyncio.to_thread(started.wait, 60)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            result = await context.run(total, [1, 2, 3])
            leave.set()
            return result

    assert asyncio.run(main()) == 6


def test_async_with_chooses_each_tasks_context_and_closes_it(monkeypatch):
    context, closed_in = encrypted(), []
    monkeypatch.setattr(context, "close", lambda: closed_in.append(threading.current_thread()))

    async def inside(context):
        async with context as entered:
            await asyncio.sleep(0)
            return is_encrypted(), await entered.run(is_encrypted)

    async def main():
        found = await asyncio.gather(inside(context), inside(fc.local_context()))
        return found, is_encrypted(), await context.run(is_encrypted)

    assert asyncio.run(main()) == ([(True, True), (False, False)], False, True)
    assert len(closed_in) == 1 and closed_in != [threading.current_thread()]


def test_cancelling_an_awaited_function_stops_its_call_and_any_later_one():
    started, leave, steps = threading.Event(), threading.Event(), []
    stall = fc.python_computation(
        lambda x: started.set() or int(leave.wait(60)), np.int32, result=np.int32
    )

    def rounds():
        try:
            steps.append(stall(1))
        finally:
            try:
                steps.append(total([1, 2, 3]))
            finally:
                steps.append("ended")

    async def main():
        async with encrypted() as context:
            call = asyncio.create_task(context.run(rounds))
            await asyncio.to_thread(started.wait, 60)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            assert steps == ["ended"]
            leave.set()
            with pytest.raises(TypeError, match="Await an async function"):
                await context.run(main)
            with pytest.raises(fc.CohortError):
                await context.run(lambda: total([1]))
            return await context.run(lambda values: total(values), values=[1, 2, 3])

    assert asyncio.run(main()) == 6


def is_encrypted():
    with fc.record() as transcript:
        total([1, 2, 3])
    return all(message.encrypted for message in transcript)


def test_contexts_nest_and_can_be_entered_again():
    context = encrypted()
    for _ in range(2):
        with context:
            with fc.local_context():
                assert not is_encrypted()
            assert is_encrypted()
        assert not is_encrypted()


def test_the_default_context_serves_every_thread():
    fc.set_default_context(encrypted())
    try:
        seen = []
        thread = threading.Thread(target=lambda: seen.append(is_encrypted()))
        thread.start()
        thread.join()
        assert seen == [True]
    finally:
        fc.set_default_context(fc.local_context())


def test_a_factory_of_ones_own_gets_the_cohort_and_is_cleaned_up():
    events, inner = [], fc.local_context().executor_factory

    class Noting(fc.ExecutorFactory):
        def create_executor(self, cardinalities):
            events.append(dict(cardinalities))
            return inner.create_executor(cardinalities)

        def clean_up_executors(self):
            events.append("clean")

    with fc.ExecutionContext(executor_fn=Noting(), compiler_fn=fc.fhe_pipeline()):
        assert total([1, 2, 3]) == 6
    assert events == [{fc.CLIENTS: 3}, "clean"]


def test_threads_caches_and_uploads_do_not_pile_up():
    uploads = []

    def watch(name, target):
        class Watcher(Layer):
            async def execute(self, request):
                reply = await self.target.execute(request)
                uploads.extend(weakref.ref(value) for value in reply.values.values())
                return reply

        return Watcher(target) if name.startswith("client") else target

    before = set(threading.enumerate())
    with fc.local_context(fc.fhe_pipeline(), wrap=watch, threads=2) as context:
        for size in range(3, 30):
            assert total([1] * size) == size
        gc.collect()
        assert len(uploads) > 400 and sum(upload() is not None for upload in uploads) <= 2
        assert len(set(threading.enumerate()) - before) <= 4
        assert len(context.executor_factory._rosters) <= 4
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"fedcomp-loop"}


def hanging(client, in_round):
    def wrap(name, target):
        class Hanging(Layer):
            async def execute(self, request):
                if request.round == in_round:
                    raise fc.DeadlineError(f"{name} did not answer.")
                return await self.target.execute(request)

        return Hanging(target) if name == client else target

    return wrap


def test_a_client_that_hangs_is_named_and_its_late_reply_goes_nowhere():
    resume, finished = threading.Event(), threading.Event()

    @fc.python_computation(np.float32, result=np.float32)
    def slow_for_100(x):
        if x == 100:
            resume.wait(60)
            finished.set()
        return x

    mean = over_clients(lambda v: fc.federated_mean(fc.federated_map(slow_for_100, v)), np.float32)
    with fc.local_context(fc.fhe_pipeline(), timeout=3):
        with pytest.warns(fc.DropoutWarning, match="client1 did not answer within 3") as warned:
            assert mean([1, 100, 2, 6]) == 3
        assert (warned[0].message.clients, warned[0].filename) == (("client1",), __file__)
        resume.set()
        assert finished.wait(60)
        assert mean([1, 1, 1, 1]) == 1


def test_collected_dropouts_are_those_of_this_thread_alone():
    def declining(name, target):
        class Declines(Layer):
            async def execute(self, request):
                raise fc.DropoutError("client1 declined.")

        return Declines(target) if name == "client1" else target

    def in_another_thread():
        with fc.collect_dropouts() as theirs, fc.local_context(wrap=declining):
            return total([1, 10, 2]), theirs

    with fc.collect_dropouts() as mine, ThreadPoolExecutor() as pool:
        assert pool.submit(in_another_thread).result() == (3, {"client1": "client1 declined."})
    assert mine == {}
    with fc.collect_dropouts(), fc.local_context(wrap=declining):
        outliving = contextvars.copy_context()
    with pytest.warns(fc.DropoutWarning, match="client1"):
        assert outliving.run(total, [1, 10, 2]) == 3


def test_a_dropout_that_leaves_too_few_clients_fails_the_call():
    with fc.local_context(fc.fhe_pipeline(), wrap=hanging("client2", 1)), fc.record() as transcript:
        with pytest.raises(fc.CohortError, match="(?s)min_clients.*client2"):
            total([1, 2, 3])
        assert "keyholder" not in [message.receiver for message in transcript]


@fc.federated_computation(at_clients(np.int32))
def shares(values):
    whole = fc.federated_broadcast(fc.federated_sum(values))
    rest = fc.federated_map(fc.numpy_computation(lambda x, whole: whole - x), (values, whole))
    return rest, fc.federated_sum(rest)


def test_the_cohort_is_fixed_by_the_first_round():
    with fc.local_context(fc.fhe_pipeline(), wrap=hanging("client1", 1)):
        with pytest.warns(fc.DropoutWarning):
            assert shares([1, 50, 2, 3]) == ([5, None, 4, 3], 12)
    with fc.local_context(fc.fhe_pipeline(), wrap=hanging("client1", 2)):
        with pytest.raises(fc.DropoutError, match="earlier aggregates hold client1"):
            shares([1, 50, 2, 3])


def test_site_data_needs_sites():
    with pytest.raises(ValueError, match="no sites"):
        total(fc.SiteData("patients"))
