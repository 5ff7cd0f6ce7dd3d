"""A remote context in everyday use: waiting, results at the sites, large messages, policies."""

import asyncio
import copy
import gc
import json
import threading

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.deployment import attendance
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.proxies import KeyHolderProxy
from fedcomp.deployment.transport import framing, hub
from fedcomp.deployment.transport.agent import Agent
from fedcomp.executors.eager import EagerExecutor
from tests.deployment import programs
from tests.deployment.harness import wait_until
from tests.deployment.programs import VALUES, doubled, expected, total
from tests.deployment.timing import gather, hurry

X = fc.SiteData("x")


@pytest.fixture
def context(parties):
    parties.join()
    with parties.context(fc.fhe_pipeline()) as context:
        yield context


def held(parties):
    return {len(parties.services[site].results.names) for site in VALUES}


class Deaf(Agent):
    """Stays connected, and never takes a task."""

    async def _work(self, stub, order):
        pass


def test_the_server_shows_whom_it_waits_for(parties):
    lines = []

    def progress(line):
        lines.append(line)
        if "D" not in parties.services:
            threading.Thread(target=parties.join, args=["D"]).start()

    parties.join("keyholder", "A", "B", "C")
    with parties.context(fc.fhe_pipeline(), progress=progress) as context:
        gather(context, *parties.services)
        assert total(X) == expected()
    assert lines[0].startswith(f"Waiting at {parties.address} for D (4 of 5 parties are here)")
    assert lines[-1] == "All 5 parties are here."


def test_an_absent_site_is_waited_for_once_and_named_each_time(parties, monkeypatch):
    monkeypatch.setattr(attendance, "_QUIET_SECONDS", -1)
    lines = []
    parties.join("keyholder", "A", "B", "C")
    with parties.context(fc.fhe_pipeline(), wait=1, progress=lines.append) as context:
        gather(context, *parties.services)
        for _ in range(2):
            with pytest.warns(fc.DropoutWarning, match="D did not connect"), fc.record() as sent:
                assert total(X) == expected("A", "B", "C")
    assert len(lines) == 1
    assert "D" not in {message.receiver for message in sent}


def test_too_few_parties_are_an_error_that_names_them(parties):
    parties.join("A", "B", "C")
    with parties.context(fc.fhe_pipeline(), wait=0.1, quorum=4) as context:
        with pytest.raises(fc.DeadlineError, match="keyholder did not connect"):
            total(X)
        parties.join("keyholder")
        gather(context, *parties.services)
        with pytest.raises(fc.CohortError, match=r"(?s)at least 4 \(the quorum\).*D did not"):
            total(X)
    with (
        parties.context(fc.fhe_pipeline(fc.Encryption(min_clients=5))),
        pytest.raises(fc.CohortError, match="4 sites to ask, and needs at least 5"),
    ):
        total(X)


def test_results_stay_at_the_sites_while_they_are_needed(parties, context):
    with fc.record() as transcript:
        kept = copy.deepcopy({"state": doubled(doubled(X))})
    gc.collect()
    assert isinstance(kept["state"], fc.SiteData)
    assert len(transcript) == 0
    assert total(kept["state"]) == 4 * expected()
    assert held(parties) == {1}
    stale = fc.SiteData(kept.pop("state").name)
    wait_until(lambda: held(parties) == {0}, "the result was never released")
    with pytest.raises(fc.InvalidValueError, match="no longer hold this result"):
        total(stale)


def test_closing_releases_results_and_the_context_works_again(parties, context):
    kept = doubled(X)
    context.close()
    wait_until(lambda: held(parties) == {0}, "the result was never released")
    with pytest.raises(fc.InvalidValueError, match="no longer hold this result"):
        total(kept)
    assert total(X) == expected()


def test_results_outlast_a_broken_connection_unless_released_meanwhile(parties, context):
    kept, dropped = doubled(X), doubled(X)
    parties.disconnect("A")
    del dropped
    parties.connect("A")
    wait_until(lambda: held(parties) == {1}, "A never caught up")
    assert total(kept) == 2 * expected()


def test_a_site_left_out_of_a_call_is_left_out_of_its_results(parties):
    """D stores its result, and is cut off before it can answer or be told to forget it."""

    @fc.federated_computation(programs.at_clients)
    def both(values):
        return fc.federated_sum(values), doubled(values)

    class CutOff(Agent):
        async def _upload(self, stream, packed, reply):
            parties._running["D"].cancel()
            await asyncio.Event().wait()

    parties.join("D", agent=CutOff)
    parties.join()
    with parties.context(fc.fhe_pipeline()) as context:
        with pytest.warns(fc.DropoutWarning, match="D lost its connection"):
            first, kept = both(X)
        parties.disconnect("D")
        parties.connect("D")
        gather(context, "D")
        with pytest.warns(fc.DropoutWarning, match="D was not in the call that made"):
            assert total(kept) == 2 * first == 2 * expected("A", "B", "C")
        wait_until(lambda: not parties.services["D"].results.names, "D keeps its result")
        assert total(X) == expected()


def test_an_argument_changed_in_place_is_sent_as_it_now_is(parties, monkeypatch):
    """The error's traceback keeps alive the task that D never took."""

    @fc.federated_computation(programs.at_clients, programs.at_server)
    def total_below(values, top):
        gaps = fc.federated_map(programs.subtract, (fc.federated_broadcast(top), values))
        return fc.federated_sum(gaps)

    parties.join("D", agent=Deaf)
    parties.join()
    hurry(monkeypatch, "D", timeout=0.05)
    top = np.array(0, np.int64)
    gc.disable()
    try:
        with parties.context(fc.fhe_pipeline()):
            for _ in range(3):
                top += 10**10
                with pytest.warns(fc.DropoutWarning, match="D did not answer"):
                    assert total_below(X, top) == 3 * top - expected("A", "B", "C")
    finally:
        gc.enable()


def test_a_key_holder_that_hangs_fails_the_call(parties):
    parties.join("keyholder", agent=Deaf)
    parties.join()
    with (
        parties.context(fc.fhe_pipeline(), timeout=0.05),
        pytest.raises(fc.DeadlineError, match="keyholder did not answer within 0.05 seconds"),
    ):
        total(X)


def test_a_call_survives_a_connection_that_breaks_between_its_rounds(parties, context, monkeypatch):
    original = KeyHolderProxy.execute

    async def execute(self, request):
        if request.round == 1:
            await asyncio.to_thread(parties.disconnect, "B")
            threading.Timer(0.2, parties.connect, ["B"]).start()
        return await original(self, request)

    monkeypatch.setattr(KeyHolderProxy, "execute", execute)
    monkeypatch.setattr(hub, "_REJOIN_SECONDS", 60)
    assert programs.total_of_gaps(X) == 3 * expected()


def test_many_calls_leave_nothing_behind(parties, context):
    state = X
    for _ in range(10):
        state = doubled(state)
    assert total(state) == 2**10 * expected()
    server = gather(context)
    wait_until(lambda: held(parties) == {1}, "old results were never released")
    # The key holder has begun the next call.
    wait_until(lambda: sum(len(s._calls) for s in parties.services.values()) == 1, "calls stay")
    assert not server._tickets
    assert not any(session.jobs for session in server._sessions.values())


def test_calls_can_overlap(context):
    async def together():
        kept = await context.run(doubled, X)
        return await asyncio.gather(*(context.run(total, data) for data in (X, kept, X, kept)))

    assert asyncio.run(together()) == [expected(), 2 * expected()] * 2


def test_a_call_can_ask_some_of_the_sites(parties):
    parties.join("keyholder", "A", "B", "D")
    with parties.context(fc.fhe_pipeline()):
        kept = doubled(fc.SiteData("x", sites=["A", "B", "D"]))
        assert total(kept) == 2 * expected("A", "B", "D")


def test_closing_ends_a_call_that_is_waiting(parties):
    context = parties.context(fc.fhe_pipeline(), progress=lambda line: waiting.set())
    waiting = threading.Event()
    closer = threading.Thread(target=lambda: waiting.wait() and context.close())
    closer.start()
    with pytest.raises(fc.ExecutionError, match="closed during the call"), context:
        total(X)
    closer.join()


def test_arguments_that_cannot_be_meant_are_refused_without_waiting(parties):
    with parties.context(fc.fhe_pipeline()):
        with pytest.raises(fc.TypeMismatchError, match="no list with one value for each client"):
            total([1, 2, 3, 4])
        for path in ("/etc/passwd", "../A.npz", ""):
            with pytest.raises(fc.InvalidValueError, match="A name is not a path"):
                total(fc.SiteData(path))
    for setting in ({"timeout": 0}, {"quorum": 2.5}, {"wait": float("nan")}, {"listen": "unix:1"}):
        with pytest.raises(fc.InvalidValueError, match=f"`{next(iter(setting))}` cannot be used"):
            parties.context(None, **setting)
    with pytest.raises(fc.InvalidValueError, match="kit of a site, not of a server"):
        fc.remote_context(parties.kit("A"), None)


def test_a_second_server_cannot_share_the_port(parties, context):
    assert total(X) == expected()
    with (
        parties.context(fc.fhe_pipeline()),
        pytest.raises(fc.ExecutionError, match="cannot listen"),
    ):
        total(X)


def test_sites_work_at_once_while_the_server_holds_two_uploads(parties, monkeypatch):
    """No site answers until all have computed, and no upload is folded until two are in."""
    computed, holding, most = threading.Barrier(len(VALUES)), 0, 0
    read_blobs, execute_now = framing.read_blobs, EagerExecutor.execute_now

    class Together(Site):
        async def handle(self, task):
            answer = await super().handle(task)
            await self.pool.run(lambda: computed.wait(60))
            return answer

    async def counting(read, sizes):
        nonlocal holding, most
        if sum(sizes) > 8 * framing.CHUNK_BYTES and read.__qualname__.startswith("Hub"):
            holding += 1
            most = max(most, holding)
        return await read_blobs(read, sizes)

    def folding(self, request):
        nonlocal holding
        reply = execute_now(self, request)
        if request.phase.name == "FOLD":
            wait_until(lambda: most >= 2, "the uploads came one at a time")
            holding -= 1
        return reply

    monkeypatch.setattr(framing, "read_blobs", counting)
    monkeypatch.setattr(EagerExecutor, "execute_now", folding)
    parties.join(*VALUES, kind=Together)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        np.testing.assert_array_equal(programs.wide_total(X), np.full(programs.WIDE, expected()))
    assert most == 2


def test_clear_values_of_any_form_and_size_cross_where_a_site_allows_it(parties):
    size = 2**21 + 1  # Over the limit on one gRPC message.
    model = fc.to_type({"w": fc.TensorType(np.int64, [size]), "none": fc.TensorType(np.int8, [0])})

    @fc.numpy_computation
    def shift(shared, own, offset):
        return shared["w"] + own + offset

    @fc.federated_computation(
        fc.FederatedType(model, fc.SERVER),
        programs.at_clients,
        fc.FederatedType(np.int64, fc.CLIENTS, all_equal=True),
    )
    def highest(shared, own, offset):
        return fc.federated_max(
            fc.federated_map(shift, (fc.federated_broadcast(shared), own, offset))
        )

    parties.set_policy(*VALUES, allow_clear=True)
    parties.join()
    with parties.context(fc.fhe_pipeline(fc.Encryption(allow_clear=["federated_max"]))):
        found = highest({"w": np.arange(size), "none": np.zeros(0, np.int8)}, X, 5)
    np.testing.assert_array_equal(found, np.arange(size) + VALUES["D"] + 5)
    assert parties.audit("A", "released")[-1]["clear_bytes"] == 8 * size


def test_names_are_shared_only_by_sites_that_allow_it_and_are_audited(parties):
    parties.set_policy("C", share_names=False)
    parties.join(*VALUES)
    with parties.context(fc.fhe_pipeline()) as context:
        with pytest.warns(fc.DropoutWarning, match="leave out C. C declined"):
            described = context.describe(fc.SiteData("x", view="{}"))
        with pytest.raises(fc.ExecutionError, match="No site gave the column names of 'y'"):
            context.describe(fc.SiteData("y"))
    assert list(described) == ["A", "B", "D"]
    assert json.loads(described["A"]) == {"columns": ["value"]}
    [entry] = parties.audit("A", "described")
    assert (entry["data"], entry["names"]) == ([{"name": "x", "view": "{}"}], described["A"])
    assert "share_names is false" in parties.audit("C", "declined")[0]["reason"]


def test_a_sites_min_clients_holds_even_when_others_drop_out(parties):
    """A agrees to a plan that promises 4. The server then goes on with 3."""
    parties.set_policy("A", min_clients=4)
    parties.set_policy("D", approved_plans=[])
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.CohortError, match="A declined"):
        total(X)
    assert "min_clients is 3, and this site's is 4" in parties.log("A")

    with parties.context(fc.fhe_pipeline(fc.Encryption(min_clients=4))) as context:
        honest = context.plan(total)
        lenient = parties.context(fc.fhe_pipeline()).plan(total)
        lenient.views.update({role: honest.views[role] for role in [Site.role]})
        context.plan = lambda computation: lenient
        with pytest.raises(fc.CohortError, match="opens no aggregate of just 3 sites"):
            total(X)
    assert "the min_clients of A is 4" in parties.log("keyholder")
    assert parties.audit("keyholder", "opened") == []


def test_the_limit_on_openings_outlasts_a_restart(parties):
    parties.set_policy("keyholder", max_openings=2)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
        with pytest.raises(fc.ExecutionError, match="would pass its max_openings"):
            programs.total_of_gaps(X)
        assert len(parties.audit("A", "released")) == 1  # It was refused before any work.
        assert total(X) == expected()
    parties.stop("keyholder")
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.ExecutionError, match="max_open"):
        total(X)
    uploads = [entry["upload"] for entry in parties.audit("A", "released")]
    assert [entry["sites"]["A"] for entry in parties.audit("keyholder", "opened")] == uploads
