"""Runs of a small program, over TLS, with connections that break and parties that fail."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import socket
import struct

import pytest

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.deployment.messages import Answer, Refusal
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.runs import signatures
from fedcomp.deployment.transport import framing
from fedcomp.deployment.transport.agent import Agent
from fedcomp.deployment.transport.hub import Hub
from fedcomp.deployment.trust.kit import Kit
from fedcomp.wire.schema import transport_pb2 as pb
from tests.deployment import counting
from tests.deployment.harness import wait_until
from tests.deployment.relays import relay
from tests.deployment.threaded import Threaded

VALUES = {"A": [700_001, 700_002], "B": [700_006], "C": [700_008, 700_009, 700_010]}
SQUARES, TOTAL = {"squares": 70}, 4_200_036


@pytest.fixture
def parties(tmp_path):
    def site(kit, policy, _, say):
        (path := tmp_path / f"{kit.name}.csv").write_text(
            "\n".join(["value", *map(str, VALUES[kit.name])])
        )
        return Site(kit, policy, {"x": str(path)}, say, counting.Admitted)

    with Threaded(tmp_path, keyholders=2) as made:
        made.join(*VALUES, kind=site)
        made.join(*made.keyholders)
        yield made


def squares(context, **options):
    return json.loads(counting.run(context, **options).results)


@pytest.mark.parametrize(("sums", "width"), [("bfv", 2), ("masks", 1020)])
def test_a_run_gives_results_that_every_site_signed(parties, sums, width):
    seen = []
    with parties.context(None) as context:
        published = counting.run(context, sums, width, on_sum=lambda *step: seen.append(step))
    assert (json.loads(published.results), seen) == (SQUARES, [(1, ()), (2, ("mean",))])
    roster = Kit.load(parties.kit("server"), "server").roster
    assert signatures.verify(published.results, published.signed, roster).sites == (*VALUES,)
    events = [entry["event"] for entry in parties.audit("A")]
    assert (events[:2], events[-2:]) == (["started", "study"], ["released", "published"])
    wait_until(lambda: not parties.services["keyholder"]._repeats.runs, "The run was kept.")


def test_an_error_in_the_program_puts_no_total_in_a_log(parties):
    with parties.context(None) as context:
        with pytest.raises(fc.ExecutionError, match="[ABC] declined; its own log says why"):
            squares(context, fails=True)
        assert squares(context) == SQUARES
    logs = "".join(parties.log(site) + json.dumps(parties.audit(site)) for site in VALUES)
    assert "KeyError at" in logs
    assert str(TOTAL) not in logs


def reset(connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("victim", ["B", "keyholder2"])
@pytest.mark.parametrize("is_done", [False, True])
def test_a_connection_that_is_reset_in_every_step(parties, victim, is_done):
    """It breaks once the party has the task, or once it has done it. Each is done only once."""
    calls = itertools.count()

    class Reset(Agent):
        async def _answer(self, header, blobs):
            if (is_due := next(calls) % 2 == 0) and not is_done:
                reset(middle.connections)
            answer = await super()._answer(header, blobs)
            if is_due and is_done:
                reset(middle.connections)
            return answer

    with relay(parties.address) as middle, parties.context(None) as context:
        parties.disconnect(victim)
        parties.connect(victim, lambda service: Reset(service, middle.address))
        assert squares(context) == SQUARES
        assert context.executor_factory._server._hub.joins[victim] >= 5
    assert len(parties.audit("B", "released")) == 4
    assert len(parties.audit("keyholder2", "opened")) == 2
    assert not parties.audit(victim, "declined")


@pytest.mark.parametrize(("width", "has_streams"), [(2, False), (10_000, True)])
def test_only_a_large_answer_takes_a_stream(parties, monkeypatch, width, has_streams):
    streams, work = [], Hub.Work

    async def counting_streams(self, frames, context):
        streams.append(context)
        await work(self, frames, context)

    monkeypatch.setattr(Hub, "Work", counting_streams)
    with parties.context(None) as context:
        assert squares(context, sums="bfv", width=width) == SQUARES
    assert bool(streams) == has_streams


def test_a_report_counts_only_from_the_party_that_was_asked(parties):
    agents, refusal = {}, framing.pack_answer(Answer(refusal=Refusal.DECLINED)).frames()

    class Leaky(Agent):
        async def _take_step(self, stub, order):
            agents[self._kit.name] = self
            if self._kit.name == "B" and "A" in agents:
                agents["A"]._reports.put_nowait(pb.Report(task=order.task, frames=refusal))
                await asyncio.sleep(0.02)
            await super()._take_step(stub, order)

    with parties.context(None) as context:
        for site in "AB":
            parties.disconnect(site)
            parties.connect(site, Leaky)
        assert squares(context) == SQUARES
    assert agents.keys() == {"A", "B"}


@pytest.mark.parametrize("words", [1, 4080, 4081, 60_000])
def test_a_padded_share_fills_whole_ciphertexts(words):
    length = summing.padded_length(words)
    [spec] = summing.plan_of_sum(length, 3, "bfv").specs
    assert words <= length <= sum(spec.layout(4, 2).shape.words) <= length + 16


@pytest.mark.parametrize("victim", ["B", "keyholder2"])
def test_a_party_whose_disk_fills_up(parties, monkeypatch, victim):
    log, write = parties.services[victim].audit._file, os.write

    def write_unless_full(file, data):
        if file == log:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    with parties.context(None) as context:
        with pytest.raises(fc.ExecutionError, match=f"{victim} cannot write.* disk may be full"):
            squares(context, on_sum=lambda *_: monkeypatch.setattr(os, "write", write_unless_full))
        monkeypatch.undo()
        assert squares(context) == SQUARES


def test_a_site_that_forgets_the_run_between_two_sums(parties):
    def forget(number, _):
        if number == 2:
            parties.services["B"].runs.keep_only(())

    with parties.context(None) as context:
        with pytest.raises(fc.ExecutionError, match="^B no longer knows the run.* restarted"):
            squares(context, on_sum=forget)
        assert squares(context) == SQUARES


def test_the_wait_for_a_site_shows_who_is_ready(parties):
    parties.stop("C")
    said = []
    with parties.context(None, wait=4, progress=said.append) as context:
        with pytest.raises(fc.DropoutError, match="C did not connect.*\nReady to run.*: A, B"):
            squares(context)
    assert "Ready to run the study: A, B." in said


def test_the_sites_that_have_a_data_set(parties):
    parties.join("D")
    with parties.context(None) as context:
        sites, left_out = context._sites_with("x", 3)
    assert (sites, left_out) == ((*VALUES,), {"D": "D has not registered a table of that name."})
