"""Crowds, copies, slow links, proxies and replies that are too large."""

import asyncio
import base64
import os
import shutil

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.transport import agent, framing, hub
from fedcomp.deployment.transport.agent import Agent
from fedcomp.deployment.transport.proxy import Proxy
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from tests.deployment import programs
from tests.deployment.harness import free_address, wait_until
from tests.deployment.programs import expected, total
from tests.deployment.relays import relay
from tests.deployment.threaded import Number
from tests.deployment.timing import gather

X = fc.SiteData("x")
MASKS = fc.fhe_pipeline(fc.Encryption(sums="masks"))


def test_100_calls_at_once_wait_their_turn(parties):
    async def together():
        return await asyncio.gather(*(context.run(total, X) for _ in range(100)))

    parties.join()
    with parties.context(MASKS) as context:
        assert asyncio.run(together()) == [expected()] * 100


@pytest.mark.parametrize("name", ["D", "keyholder"])
def test_a_reply_larger_than_its_layout_is_refused_unread(parties, monkeypatch, name):
    class Pads(Agent):
        async def _upload(self, stream, packed, reply):
            packed.header.answer.blob_sizes.append(packed.sizes[0] + 10**5)
            packed.add(bytes(packed.sizes[0] + 10**5))
            await super()._upload(stream, packed, reply)

    def watching(read, sizes):
        largest.append(sum(sizes))
        return read_blobs(read, sizes)

    read_blobs, largest = framing.read_blobs, []
    monkeypatch.setattr(framing, "read_blobs", watching)
    parties.join(name, agent=Pads)
    parties.join()
    reason = f"{name} broke the protocol. Its reply holds .* and the plan allows"
    with parties.context(MASKS):
        if name == "D":
            with pytest.warns(fc.DropoutWarning, match=reason):
                assert total(X) == expected("A", "B", "C")
        else:
            with pytest.raises(fc.DropoutError, match=reason):
                total(X)
    assert max(largest) < 10**5


def test_a_broadcast_over_max_memory_is_refused_unread(parties):
    add = fc.numpy_computation(lambda value, model: value + model.sum())

    @fc.federated_computation(
        programs.at_clients, fc.FederatedType(fc.TensorType(np.int64, [10**6]), fc.SERVER)
    )
    def shifted(values, model):
        return fc.federated_sum(fc.federated_map(add, (values, fc.federated_broadcast(model))))

    parties.set_policy("D", max_memory="4 MB")
    parties.join()
    with parties.context(MASKS), pytest.warns(fc.DropoutWarning, match="leaves out D"):
        assert shifted(X, np.zeros(10**6, np.int64)) == expected("A", "B", "C")
    assert "message holds 8.0 MB, and max_memory is 4.0 MB" in parties.log("D")


def test_a_full_disk_spends_no_openings(parties, monkeypatch):
    def half_written(descriptor, data):
        is_log = descriptor == parties.services["keyholder"].audit._file
        return write(descriptor, data[:-5] if is_log else data)

    parties.set_policy("keyholder", max_openings=1)
    parties.join()
    write, log = os.write, parties.kit("keyholder") / "audit.jsonl"
    before = log.read_bytes()
    with parties.context(MASKS):
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", half_written)
            for _ in range(3):
                with pytest.raises(fc.ExecutionError, match="declined; its own log"):
                    total(X)
        assert log.read_bytes() == before
        assert total(X) == expected()
        with pytest.raises(fc.ExecutionError, match="max_openings"):
            total(X)


def test_two_copies_of_a_kit_are_both_turned_away_until_one_stops(parties, tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "_REFUSED_RETRY", 0.1)
    kit, told_analyst, told_copy = Kit.load(parties.kit("D"), "site"), [], []
    copy = Kit.load(shutil.copytree(kit.folder, tmp_path / "copy"), "site")
    parties.join()
    with parties.context(MASKS, wait=0.2, progress=told_analyst.append) as context:
        gather(context, *parties.services)
        data = {"x": Number(7)}
        parties.services["copy"] = Site(copy, copy.policy(SitePolicy), data, told_copy.append)
        parties.connect("copy")
        reason = "Two processes are running with copies of the kit of D"
        for told in (told_analyst, told_copy, parties._said["D"]):
            wait_until(lambda told=told: reason in "".join(told), "someone was not told")
        with pytest.warns(fc.DropoutWarning, match=reason):
            assert total(X) == expected("A", "B", "C")
        parties.stop("copy")
        monkeypatch.setattr(hub, "_COPY_SECONDS", 0.3)
        gather(context, "D")
        assert total(X) == expected()


def test_a_new_process_replaces_one_that_no_longer_answers(parties, tmp_path, monkeypatch):
    class Hung(Agent):
        async def _work(self, stub, order):
            pass

        async def _join(self):
            if "Another process joined" in self._status:
                await asyncio.Event().wait()
            await super()._join()

    monkeypatch.setattr(hub, "_PROBE_SECONDS", 0.1)
    parties.join("D", agent=Hung)
    parties.join()
    with parties.context(MASKS) as context:
        server = gather(context, *parties.services)
        parties._running["hung"] = parties._running["D"]
        parties.connect("D")
        wait_until(lambda: server.joins["D"] == 2, "the new process never joined")
        assert total(X) == expected()
    parties.disconnect("hung")


@pytest.mark.filterwarnings("ignore::fedcomp.CostWarning")
def test_an_upload_finishes_though_a_relay_holds_it_for_longer_than_the_keepalive(parties):
    """The upload has 3.2 MB, and so the pulses behind it wait for over 3 keepalives."""
    with relay(parties.address, up=10**6) as slow:
        parties.join("D", agent=lambda service: Agent(service, slow.address))
        parties.join()
        with parties.context(MASKS, keepalive=1):
            assert set(programs.wide_total(X)) == {expected()}
    assert parties.audit("D", "released")[-1]["encrypted_bytes"] > 3 * 10**6


def test_a_party_gives_up_on_a_silent_server_and_joins_again(parties, monkeypatch):
    monkeypatch.setattr(agent, "_SERVER_SILENCE_SECONDS", 0.5)
    parties.join("A")
    with parties.context(MASKS) as context:
        server = gather(context, "A")
        wait_until(lambda: server.joins["A"] > 1, "A never gave up")
    assert "The server has gone silent" in parties.log("A")


def test_a_proxy_is_used_when_asked_for_whatever_the_environment_says(parties, monkeypatch):
    with relay(free_address(), answer=lambda lines: 200) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        parties.join("B", "C", "D", "keyholder", agent=lambda party: Agent(party, proxy.target))
        with parties.context(MASKS, listen=proxy.target) as context:
            gather(context, *parties.services)
            assert proxy.requests == []
            for name in ("no_grpc_proxy", "no_proxy"):
                monkeypatch.setenv(name, "127.0.0.1")
            parties.join("A", agent=lambda service: Agent(service, proxy=Proxy(proxy.address)))
            assert total(X) == expected()
    assert {request[0].split()[1] for request in proxy.requests} == {parties.address}


def test_a_proxy_takes_a_login_and_its_refusals_are_shown(parties, tmp_path):
    password, login = "p@ss:wörd/1", tmp_path / "login"
    login.write_text(f"ada:{password}\r\n", "utf-8")
    wanted = base64.b64encode(f"ada:{password}".encode()).decode()

    def answer(lines):
        return 200 if any(line.endswith(f"Basic {wanted}") for line in lines) else 407

    with (
        relay(parties.address, answer=answer) as proxy,
        relay(proxy.target, answer=lambda _: 403) as shut,
    ):
        proxies = {
            "keyholder": Proxy.parse(proxy.address, login),
            "A": Proxy.parse(f"http://ada:p%40ss:w%C3%B6rd%2F1@{proxy.address}/"),
            "B": Proxy.parse(proxy.address),
            "C": Proxy.parse(f"ada:guess@{proxy.address}"),
            "D": Proxy.parse(shut.address),
        }
        parties.join(agent=lambda service: Agent(service, proxy=proxies[service.kit.name]))
        with parties.context(MASKS) as context:
            gather(context, "keyholder", "A")
            said = {"B": "407. It needs --proxy-login", "C": "refuses this login", "D": "HTTP 403"}
            for name, text in said.items():
                wait_until(
                    lambda n=name, t=text: t in parties.log(n), lambda n=name: parties.log(n)
                )
    assert "guess" not in parties.log("C") + repr(proxies)
