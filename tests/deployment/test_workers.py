"""Where a site runs plans, what they can see there, and what stops them."""

import asyncio
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import fedcomp as fc
from examples import paillier
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.workers import site_workers
from fedcomp.deployment.workers import worker as worker_module
from fedcomp.deployment.workers.process import Memory, Template, WorkerProcess
from fedcomp.deployment.workers.site_workers import SiteWorkers
from fedcomp.executors.threads import run_blocking
from fedcomp.local.composite import Routine
from tests.deployment import workloads
from tests.deployment.harness import wait_until
from tests.deployment.programs import VALUES, at_clients, doubled, expected, total
from tests.deployment.test_services import INT64, X, first_task, refusal_of, running, view
from tests.deployment.timing import hurry
from tests.deployment.workloads import mapped

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def site_with(parties):
    def start(kind=None, **settings):
        parties.set_policy("A", python_functions=workloads.LISTED, **settings)
        return parties.service("A", kind)

    return start


def result_at(site, plan, spec=INT64, data=X):
    task = first_task(plan, data)
    assert not run_blocking(site.handle(task)).refusal, site.say.__self__[-1]
    return site.results.read(f"{task.call}/0", spec)[0]


def call(site, function):
    return result_at(site, view(mapped(function)))


def program_of(function):
    return view(mapped(function)).programs[0]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_function_runs_in_a_kept_process_with_no_keys(site_with):
    site = site_with()
    assert workloads.keys_in_memory(0) > 0
    assert call(site, workloads.keys_in_memory) == 0
    assert call(site, workloads.process_id) == call(site, workloads.process_id) != os.getpid()
    assert call(site, workloads.count_calls) == 1
    assert result_at(site, view(doubled)) == 2 * VALUES["A"]
    assert call(site, workloads.count_calls) == 2


def test_a_crash_costs_one_call_and_the_next_worker_draws_other_numbers(parties, site_with):
    site = site_with()
    first = call(site, workloads.draw)
    reason = refusal_of(parties, "A", first_task(view(mapped(workloads.crash))))
    assert "ended unexpectedly (Abort" in reason
    assert call(site, workloads.draw) != first


@linux_only
def test_a_plan_that_times_out_three_times_leaves_nothing_running(parties, tmp_path, monkeypatch):
    monkeypatch.setenv("PIDS", str(pids := tmp_path / "pids"))
    pids.touch()
    parties.set_policy("A", python_functions=workloads.LISTED)
    parties.join("A")
    spin, alone = mapped(workloads.spin), fc.SiteData("x", sites=["A"])

    async def cancel_once_running(lines):
        running = asyncio.create_task(context.run(spin, alone))
        await asyncio.to_thread(wait_until, lambda: pids.read_text().count("\n") == lines, "no run")
        assert all(map(is_alive, pids.read_text().split()[-2:]))
        running.cancel()
        await asyncio.wait([running])

    with parties.context(fc.fhe_pipeline(fc.Encryption(min_clients=1))) as context:
        for attempt in (1, 2):
            asyncio.run(cancel_once_running(attempt))
        hurry(monkeypatch, "A", timeout=0.5)
        with pytest.raises(fc.CohortError, match="A did not answer"):
            spin(alone)
    wait_until(lambda: not any(map(is_alive, pids.read_text().split())), "work goes on")


def test_max_seconds_stops_a_call_and_does_not_count_its_wait(parties, site_with, monkeypatch):
    monkeypatch.setenv("PIDS", os.devnull)
    site = site_with(max_seconds=0.3)
    reason = refusal_of(parties, "A", first_task(view(mapped(workloads.spin))))
    assert reason == "The call was stopped at max_seconds, which is 0.3."

    async def wait_for_a_turn():
        async with site._plain_turn:
            waiting = asyncio.create_task(anext(take_a_turn()))
            await asyncio.sleep(0.4)
        return await waiting

    async def take_a_turn():
        async with site._working_on(None):
            await asyncio.sleep(0)
        yield "served"

    assert run_blocking(wait_for_a_turn()) == "served"


@fc.numpy_computation
def _fill_50_gb(value):
    return (np.broadcast_to(value, (50 * 10**9 // 8,)) + value).max()


@linux_only
def test_a_program_that_asks_for_50_gb_is_refused(parties, site_with):
    site = site_with()
    for function in (workloads.take_50_gb, _fill_50_gb):
        reason = refusal_of(parties, "A", first_task(view(mapped(function))))
        assert reason == "The call needs more memory than max_memory, which is 16.0 GB."
    assert result_at(site, view(doubled)) == 2 * VALUES["A"]


def widened(size):
    return fc.numpy_computation(lambda value: np.broadcast_to(value, (size,)))


@linux_only
def test_results_that_each_fit_cannot_add_up_past_max_memory(parties, site_with):
    site, plan = site_with(max_memory="100 MB"), view(mapped(widened(3 * 10**6)))
    tasks = [first_task(plan) for _ in range(5)]
    refused = [bool(run_blocking(site.handle(task)).refusal) for task in tasks]
    assert refused == [False] * 4 + [True]
    assert "more memory than max_memory" in parties.log("A")
    run_blocking(site.release(tasks[0].call))
    assert not run_blocking(site.handle(first_task(plan))).refusal


@pytest.mark.filterwarnings("ignore::fedcomp.CostWarning")
@pytest.mark.parametrize("sums", ["bfv", "masks"])
def test_a_sum_of_50_gb_is_refused_by_its_layout(parties, sums):
    wide = widened(50 * 10**9 // 8)
    huge = fc.federated_computation(at_clients)(
        lambda values: fc.federated_sum(fc.federated_map(wide, values))
    )
    parties.join()
    reason = refusal_of(parties, "A", first_task(view(huge, sums=sums)))
    assert "The plan's aggregates need" in reason
    assert parties.audit("A", "accepted") == []
    with parties.context(fc.fhe_pipeline(fc.Encryption(sums=sums))):
        with pytest.raises(fc.ExecutionError, match="would pass its max_memory"):
            huge(X)
        assert total(X) == expected()


def test_a_file_is_parsed_and_sent_once_until_it_changes(site_with, tmp_path, monkeypatch):
    path, crossed = tmp_path / "ages.csv", []
    path.write_text("age\n" + "50\n" * 6)
    site = site_with(lambda kit, policy, _, say: Site(kit, policy, {"x": str(path)}, say))
    rows = fc.FederatedType(fc.to_type({"age": fc.TensorType(np.int64, [None])}), fc.CLIENTS)
    add_up = fc.numpy_computation(lambda table: table["age"].sum())
    plan = view(fc.federated_computation(rows)(lambda tables: fc.federated_map(add_up, tables)))
    encode, decode = worker_module.leaf_pieces, worker_module.decode_leaf
    monkeypatch.setattr(worker_module, "leaf_pieces", lambda x: crossed.append(x) or encode(x))
    monkeypatch.setattr(
        worker_module, "decode_leaf", lambda b: crossed.append(decode(b)) or decode(b)
    )
    assert [result_at(site, plan) for _ in range(3)] == [300] * 3
    path.write_text("age\n" + "60\n" * 7)
    assert result_at(site, plan) == 420
    assert [leaf.size for leaf in crossed] == [6, 1, 1, 1, 7, 1]


class TestGraphs:
    """They share one template, since loading TensorFlow takes seconds."""

    PATIENT = 0x5EC12E7DA7A5EC12

    @pytest.fixture
    def tf(self):
        return pytest.importorskip("tensorflow")

    def test_a_graph_finds_no_earlier_calls_data_in_freed_memory(self, tf, monkeypatch):
        columns = [fc.TensorType(np.int64, [None])] * 2
        honest = fc.tf_computation(columns)(lambda table: tf.reduce_max(tf.concat(list(table), 0)))

        @fc.tf_computation(np.int64)
        def snoop(almost):
            found = [tf.raw_ops.FakeParam(dtype=tf.int64, shape=[10**5]) for _ in columns]
            return tf.reduce_sum(tf.cast(tf.equal(tf.concat(found, 0), almost + 1), tf.int64))

        tables = fc.FederatedType(fc.to_type(columns), fc.CLIENTS)
        first = view(fc.federated_computation(tables)(lambda x: fc.federated_map(honest, x)))
        second = view(mapped(snoop))

        def words_found(workers):
            for plan, inputs in (
                (first, [np.full(10**5, self.PATIENT) for _ in columns]),
                (second, [np.array(self.PATIENT - 1)]),
            ):
                with workers.round_of(plan, {}):
                    [result] = site_workers.run(plan.programs[0], inputs)
            return result

        workers = SiteWorkers(16 * 10**9)
        assert words_found(workers) == 0
        # The control: one worker for both calls.
        kept = site_workers.Worker(site_workers.FOR_GRAPHS, workers._memory)
        stop, kept.stop = kept.stop, lambda: None
        monkeypatch.setattr(site_workers, "Worker", lambda *_: kept)
        try:
            assert words_found(workers) > 0
        finally:
            stop()

    def test_each_calls_graph_draws_other_numbers(self, tf, site_with):
        draw = fc.tf_computation(np.int64)(lambda _: tf.random.uniform([], 0, 2**62, tf.int64))
        site = site_with()
        assert call(site, draw) != call(site, draw)

    @linux_only
    def test_a_graph_that_asks_for_50_gb_is_refused(self, tf, parties, site_with):
        @fc.tf_computation(np.int64)
        def fill(value):
            return tf.reduce_max(tf.fill([50 * 10**9 // 8 + value * 0], value))

        site_with()
        assert "more memory than max" in refusal_of(parties, "A", first_task(view(mapped(fill))))

    def test_a_graph_and_a_function_in_one_program_run_apart(self, tf, site_with):
        triple = program_of(fc.tf_computation(np.int64)(lambda value: value * 3))
        calls = ((program_of(workloads.count_calls), (0,)), (triple, (1,)))
        site, plan = site_with(), running(Routine((INT64,), (), calls, (2,)))
        assert [result_at(site, plan) for _ in range(2)] == [3, 6]

    def test_a_graphs_process_is_not_given_the_environments_secrets(self, monkeypatch):
        for name in ("PGPASSWORD", "FEDCOMP_PASSPHRASE_FILE", "TF_NUM_INTRAOP_THREADS"):
            monkeypatch.setenv(name, "1")
        for_graphs, plain = site_workers.FOR_GRAPHS.environment(), site_workers.PLAIN.environment()
        assert ("TF_NUM_INTRAOP_THREADS" in for_graphs, "PGPASSWORD" in for_graphs) == (True, False)
        assert ("PGPASSWORD" in plain, "FEDCOMP_PASSPHRASE_FILE" in plain) == (True, False)


def test_a_worker_reads_a_plan_with_a_protocol_from_outside(parties):
    parties.set_policy("keyholder", *VALUES, protocols=["examples.paillier:PaillierSums"])
    parties.join()
    with parties.context(fc.fhe_pipeline(paillier.policy)):
        summed = fc.federated_computation(at_clients)(lambda x: fc.federated_sum(doubled(x)))
        assert summed(X) == 2 * expected()


def test_a_template_imports_a_module_once_for_all_its_workers(tmp_path, monkeypatch):
    notes = tmp_path / "imports"
    (tmp_path / "noting.py").write_text(
        f"with open({str(notes)!r}, 'a') as file:\n    file.write('+')\nbegin = print\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    template = Template(for_graphs=False)
    for _ in range(2):
        process = WorkerProcess(template, Memory(2**30), {}, ["noting", "no_such_module"])
        process.ask("check_function", name="noting:begin")
        process.stop()
    assert notes.read_text() == "+"
