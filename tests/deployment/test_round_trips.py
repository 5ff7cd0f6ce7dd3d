"""How often a sum crosses the network, and the keys that are made ahead for it."""

import asyncio
import collections

import attrs
import pytest

import fedcomp as fc
from fedcomp.deployment import ahead
from fedcomp.deployment.attendance import Attendance
from fedcomp.deployment.proxies import SiteProxy, TaskSender
from fedcomp.deployment.transport import hub
from fedcomp.plans.payloads import Opaque
from tests.deployment import programs
from tests.deployment.harness import wait_until
from tests.deployment.programs import expected, total
from tests.deployment.timing import RoundTrips, gather

X = fc.SiteData("x")
MASKS = fc.fhe_pipeline(fc.Encryption(sums="masks"))


@pytest.mark.parametrize("sums", ["bfv", "masks"])
def test_a_sum_takes_two_round_trips_once_its_keys_are_made_ahead(parties, monkeypatch, sums):
    trips, policy = RoundTrips(monkeypatch), fc.Encryption(sums=sums)
    parties.join()
    with parties.context(fc.fhe_pipeline(policy)):
        for count in (3, 2, 2):
            assert total(X) == expected()
            assert trips.take() == count


def test_the_sites_work_while_the_next_keys_are_made(parties, monkeypatch):
    make, execute, uploaded = ahead._MakingKeysAhead._make, SiteProxy.execute, asyncio.Event()

    async def make_later(self, request):
        await uploaded.wait()
        await make(self, request)

    async def upload(self, request):
        reply = await execute(self, request)
        uploaded.set()
        return reply

    monkeypatch.setattr(ahead._MakingKeysAhead, "_make", make_later)
    monkeypatch.setattr(SiteProxy, "execute", upload)
    parties.join()
    with parties.context(MASKS):
        assert [total(X), total(X)] == [expected()] * 2


def test_a_large_upload_or_task_takes_one_more(parties, monkeypatch):
    trips = RoundTrips(monkeypatch)
    monkeypatch.setattr(hub.framing, "CHUNK_BYTES", 2**10)
    parties.join()
    with parties.context(MASKS):
        assert total(X) == expected()
    assert trips.take() > 3


@pytest.fixture
def given(monkeypatch):
    """What each call gave A: its id, and its key."""
    execute, found = SiteProxy.execute, []

    async def noting(self, request):
        if self.name == "A" and request.round == 1:
            [key] = [value for value in request.values.values() if isinstance(value, Opaque)]
            found.append((request.call.id, key))
        return await execute(self, request)

    monkeypatch.setattr(SiteProxy, "execute", noting)
    return found


def test_no_key_or_id_serves_two_calls_even_at_once(parties, given):
    async def together():
        return await asyncio.gather(*(context.run(total, X) for _ in range(4)))

    parties.join()
    with parties.context(MASKS) as context:
        assert [total(X), *asyncio.run(together()), total(X)] == [expected()] * 6
        keyholder = parties.services["keyholder"]
        wait_until(lambda: len(keyholder._calls) == 1, "spares pile up")
    assert len({call for call, _ in given}) == len({key.parts[0] for _, key in given}) == 6
    opened = collections.Counter(entry["call"] for entry in parties.audit("keyholder", "opened"))
    assert opened == dict.fromkeys([call for call, _ in given], 1)
    wait_until(lambda: not keyholder._calls, "a spare outlives its server")


def test_a_site_refuses_a_key_that_was_made_ahead_for_another_call(parties, monkeypatch):
    execute = SiteProxy.execute

    async def swapping(self, request):
        if self.name == "D":
            [spare] = context.executor_factory._server._sender.ahead._spares.values()
            [key] = spare.keys["keyholder"].values.values()
            values = {k: key if isinstance(v, Opaque) else v for k, v in request.values.items()}
            request = attrs.evolve(request, values=values)
        return await execute(self, request)

    parties.join()
    with parties.context(MASKS) as context:
        assert total(fc.SiteData("x", sites=["A", "B", "C"])) == expected("A", "B", "C")
        monkeypatch.setattr(SiteProxy, "execute", swapping)
        with pytest.warns(fc.DropoutWarning, match="D declined"):
            assert total(X) == expected("A", "B", "C")
    assert "not signed by keyholder" in parties.log("D")


def test_keys_made_ahead_are_not_used_for_another_plan_or_after_a_restart(parties, monkeypatch):
    trips = RoundTrips(monkeypatch)
    parties.join()
    with parties.context(MASKS) as context:
        assert total(X) == expected()
        assert programs.total_of_gaps(X) == 3 * expected()
        trips.take()
        parties.stop("keyholder")
        parties.join("keyholder")
        wait_until(lambda: gather(context).joins["keyholder"] == 2, "it never came back")
        assert total(X) == expected()
        assert trips.take() == 3


def test_keys_made_ahead_are_not_used_while_their_key_holder_is_away(parties, monkeypatch):
    """A run does not wait for the parties before each sum, so it may not have rejoined yet."""
    ask, away = TaskSender.ask, ["keyholder"]

    async def at_once(*_):
        return {}

    async def coming_back(self, name, *rest):
        if away:
            await asyncio.to_thread(parties.join, away.pop())
        return await ask(self, name, *rest)

    parties.join()
    with parties.context(MASKS) as context:
        assert total(X) == expected()
        parties.stop("keyholder")
        wait_until(lambda: not gather(context).is_connected("keyholder"), "it never left")
        monkeypatch.setattr(Attendance, "gather", at_once)
        monkeypatch.setattr(TaskSender, "ask", coming_back)
        assert total(X) == expected()


def test_a_task_that_the_server_gave_up_leaves_no_result_behind(parties, monkeypatch):
    """The task comes with its order, so a site can finish before it learns that nobody waits."""
    work, site = hub.Hub.Work, parties.service("A")

    async def too_late(self, frames, context):
        await asyncio.to_thread(wait_until, lambda: parties.audit("A", "released"), "no answer")
        self._tickets.clear()
        await work(self, frames, context)

    monkeypatch.setattr(hub.Hub, "Work", too_late)
    monkeypatch.setattr(hub.Hub, "release", lambda *_: None)
    parties.connect("A")
    with parties.context(MASKS) as context:

        async def call():
            running = asyncio.create_task(
                context.run(programs.doubled, fc.SiteData("x", sites="A"))
            )
            await asyncio.to_thread(
                wait_until,
                lambda: parties.audit("A", "released") and not site.results.names,
                "the result stays",
            )
            running.cancel()

        asyncio.run(call())
