"""Parties that are not who they say, or that break the protocol, over real TLS."""

import asyncio
import datetime

import attrs
import grpc
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.crypto import bfv, sealing
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.proxies import SiteProxy
from fedcomp.deployment.transport import tls
from fedcomp.deployment.transport.agent import Agent
from fedcomp.deployment.trust import certificates
from fedcomp.deployment.trust.certificates import PrivateKeys, expiry_in
from fedcomp.deployment.trust.kit import ROSTER, Kit
from fedcomp.deployment.trust.receipts import upload_digest
from fedcomp.deployment.trust.roster import Roster
from fedcomp.deployment.trust.scope import key_scope
from fedcomp.plans.payloads import Opaque, PerParty
from fedcomp.wire.schema import transport_pb2 as pb
from fedcomp.wire.schema.transport_pb2_grpc import FederationStub
from tests.deployment import programs
from tests.deployment.harness import wait_until
from tests.deployment.programs import VALUES, expected, total
from tests.deployment.timing import gather, hurry

X = fc.SiteData("x")
ABC = fc.SiteData("x", sites=["A", "B", "C"])


def kit_of(parties, name):
    return Kit.load(parties.kit(name), "site" if name in VALUES else name)


def install(parties, roster, names):
    for name in names:
        roster.save(parties.kit(name) / ROSTER)


def replaced(roster, certificate):
    kept = [party for party in roster.parties if party.name != certificate.name]
    return Roster(roster.address, [*kept, certificate])


def try_to_join(kit, credentials=None, **hello):
    """Returns the status that a connection ends with, or OK if it is welcomed."""
    credentials = credentials or tls.channel_credentials(kit)
    hello = pb.Hello(**{"protocol": tls.PROTOCOL, "roster": kit.roster.fingerprint, **hello})
    with grpc.secure_channel(kit.roster.address, credentials, tls.channel_options()) as channel:
        try:
            assert next(FederationStub(channel).Join(hello, timeout=60)).HasField("welcome")
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.fixture
def listening(parties):
    """The server is up, with every party but D."""
    parties.join("keyholder", "A", "B", "C")
    with parties.context(fc.fhe_pipeline()):
        assert total(ABC) == expected("A", "B", "C")
        yield parties


def left_out(parties, reason, computation=total):
    with parties.context(fc.fhe_pipeline()), pytest.warns(fc.DropoutWarning, match=reason):
        return computation(X)


def test_only_the_rosters_own_certificates_get_in(listening):
    own = kit_of(listening, "D")
    assert try_to_join(own) is grpc.StatusCode.OK
    stranger = PrivateKeys.generate()
    forged = [
        (stranger, "E", "site"),
        (stranger, "D", "site"),
        (own.keys, "A", "site"),
        (own.keys, "keyholder", "keyholder"),
        (own.keys, "D", "site"),  # Renewed, and not yet on the roster.
    ]
    for keys, name, role in forged:
        kit = attrs.evolve(own, keys=keys, certificate=keys.certify(name, role, expiry_in(900)))
        assert try_to_join(kit) in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)
    anonymous = grpc.ssl_channel_credentials(own.roster.by_name["server"].pem.encode())
    assert try_to_join(own, anonymous) is grpc.StatusCode.UNAVAILABLE
    assert try_to_join(kit_of(listening, "server")) is grpc.StatusCode.UNAVAILABLE
    assert try_to_join(own, protocol=tls.PROTOCOL + 1) is grpc.StatusCode.FAILED_PRECONDITION
    assert total(ABC) == expected("A", "B", "C")


def test_an_expired_certificate_is_refused_and_named(parties):
    own = kit_of(parties, "D")
    expired = own.keys.certify("D", "site", certificates.now() - datetime.timedelta(days=2))
    roster = replaced(own.roster, expired)
    install(parties, roster, ["server", "keyholder", *VALUES])
    with pytest.raises(fc.CryptoError, match="certificate of D expired on .*--renew"):
        kit_of(parties, "D")
    parties.join("keyholder", "A", "B", "C")
    with pytest.warns(UserWarning, match="certificate of D expired"):
        context = parties.context(fc.fhe_pipeline())
    with context:
        with pytest.warns(fc.DropoutWarning, match="certificate of D expired"):
            assert total(X) == expected("A", "B", "C")
        stale = attrs.evolve(own, certificate=expired, roster=roster)
        assert try_to_join(stale) is grpc.StatusCode.UNAVAILABLE


def test_a_certificate_that_expires_while_connected_stops_working(parties, monkeypatch):
    own = kit_of(parties, "D")
    roster = replaced(own.roster, own.keys.certify("D", "site", expiry_in(40)))
    install(parties, roster, ["server", "keyholder", *VALUES])
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
        later = expiry_in(41)
        monkeypatch.setattr(certificates, "now", lambda: later)
        with pytest.warns(fc.DropoutWarning, match="certificate of D expired"):
            assert total(X) == expected("A", "B", "C")


@pytest.mark.parametrize(("expired", "checker"), [("keyholder", "A"), ("D", "keyholder")])
def test_parties_check_each_others_expiry_whatever_the_server_does(parties, expired, checker):
    """Only `checker` reads the true date, as if the others had set their clocks back."""
    own = kit_of(parties, expired)
    short = own.keys.certify(expired, own.certificate.role, expiry_in(40))
    install(parties, replaced(own.roster, short), ["server", "keyholder", *VALUES])
    kit = kit_of(parties, checker)
    kit.roster.by_name[expired] = attrs.evolve(short, expires=short.starts)
    parties.join(checker, kit=kit)
    parties.join()
    with (
        parties.context(fc.fhe_pipeline(), quorum=4),
        pytest.raises((fc.CohortError, fc.ExecutionError), match="declined"),
    ):
        total(X)
    assert f"certificate of {expired} expired" in parties.log(checker)
    assert parties.audit(checker, "released") == parties.audit("keyholder", "opened") == []


def test_a_removed_site_is_shut_out_and_an_old_roster_is_named(parties):
    old = kit_of(parties, "D")
    roster = Roster(old.roster.address, [p for p in old.roster.parties if p.name != "D"])
    install(parties, roster, ["server", "keyholder", "A", "B"])
    parties.join()
    with parties.context(fc.fhe_pipeline(), wait=0) as context:
        server = gather(context, "keyholder", "A", "B")
        wait_until(lambda: "C" in server.refused, "C never tried")
        with pytest.raises(fc.CohortError, match="C was turned away.*roster is not the server's"):
            total(X)
        assert try_to_join(old, roster=roster.fingerprint) is grpc.StatusCode.UNAVAILABLE
        wait_until(lambda: "its roster has D's certificate" in parties.log("D"), "D has no hint")
        wait_until(lambda: "roster is not the server's" in parties.log("C"), "C has no hint")


def test_no_site_joins_a_server_outside_its_roster(parties):
    server, keys = kit_of(parties, "server"), PrivateKeys.generate()
    certificate = keys.certify("server", "server", expiry_in(365))
    context = parties.context(fc.fhe_pipeline(), wait=0.3)
    context.executor_factory.kit = attrs.evolve(server, keys=keys, certificate=certificate)
    parties.join("A")
    with context:
        with pytest.raises(fc.DeadlineError, match="A did not connect"):
            total(X)
        wait_until(lambda: "not the roster's server" in parties.log("A"), lambda: parties.log("A"))
    assert "Joined" not in parties.log("A")


@pytest.mark.parametrize("victim", ["B", "keyholder"])
def test_a_site_cannot_take_anothers_task_even_with_its_ticket(parties, victim):
    thief, statuses = kit_of(parties, "A"), []

    def claim(kit, ticket):
        credentials = tls.channel_credentials(kit)
        with grpc.secure_channel(parties.address, credentials, tls.channel_options()) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                next(FederationStub(channel).Work(iter([pb.Frame(claim=ticket)]), timeout=60))
            statuses.append(refusal.value.code())

    class Leaky(Agent):
        async def _work(self, stub, order):
            tickets.append(order.task)
            await asyncio.to_thread(claim, thief, order.task)
            await super()._work(stub, order)

    tickets = []
    parties.join(victim, agent=Leaky)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
        claim(kit_of(parties, victim), tickets[0])  # Nor can its owner use a ticket twice.
    assert statuses == [grpc.StatusCode.PERMISSION_DENIED] * (len(tickets) + 1)


def test_a_public_key_swapped_by_the_server_is_refused(parties, monkeypatch):
    original, forger = SiteProxy.execute, kit_of(parties, "A")

    async def swap(self, request):
        [(name, genuine)] = [(n, v) for n, v in request.values.items() if isinstance(v, Opaque)]
        [action] = [a for _, _, a in request.call.plan.actions() if a.command.name == "encrypt_sum"]
        spec = action.target.layout(request.call.invited).key_spec
        public = bfv.SecretKeys.generate(spec).public_bytes
        signed = sealing.sign(
            forger.identity,
            key_scope(forger.roster.members, request.call.id, request.call.plan, reuse_keys=False),
            ("sum key", spec),
            public,
        )
        signature = genuine.parts[1] if self.name in "AB" else signed
        values = {**request.values, name: Opaque(genuine.kind, (public, signature))}
        return await original(self, attrs.evolve(request, values=values))

    monkeypatch.setattr(SiteProxy, "execute", swap)
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.CohortError, match="has 0 clients"):
        total(X)
    for site in VALUES:
        assert "not signed by keyholder" in parties.log(site)
        assert parties.audit(site, "released") == []


def test_a_key_serves_one_call_unless_the_site_allows_more(parties, monkeypatch):
    original, keys, replayed = SiteProxy.execute, [], {}

    async def execute(self, request):
        [name] = [name for name, value in request.values.items() if isinstance(value, Opaque)]
        if self.name == "A":
            keys.append(request.values[name])
        values = {**request.values, name: replayed.get(self.name, request.values[name])}
        return await original(self, attrs.evolve(request, values=values))

    monkeypatch.setattr(SiteProxy, "execute", execute)
    parties.set_policy("A", "B", "C", reuse_keys=True)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
        replayed["D"] = keys[0]
        with pytest.warns(fc.DropoutWarning, match="D declined"):
            assert total(X) == expected("A", "B", "C")
    assert "not signed by keyholder" in parties.log("D")
    parties.set_policy("server", reuse_keys=True)
    for _ in range(2):
        assert left_out(parties, "D declined") == expected("A", "B", "C")
    assert "reuse_keys is false" in parties.log("D")
    first, second, third, fourth = (key.parts[0] for key in keys)
    assert first != second != third == fourth


def test_a_replayed_upload_is_not_counted(parties):
    class Replays(Site):
        first = None

        async def handle(self, task):
            self.first = self.first or await super().handle(task)
            return self.first

    parties.join("D", kind=Replays)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
        with pytest.warns(fc.DropoutWarning, match="D sent an upload that it did not sign"):
            assert total(X) == expected("A", "B", "C")


def test_a_doubled_upload_is_not_counted(parties):
    class Doubles(Agent):
        async def _upload(self, stream, packed, reply):
            packed.blobs *= 2
            await super()._upload(stream, packed, reply)

    parties.join("D", agent=Doubles)
    parties.join()
    assert left_out(parties, "D broke the protocol") == expected("A", "B", "C")


def test_an_upload_that_stalls_gives_up_its_place(parties, monkeypatch):
    class Stalls(Agent):
        async def _upload(self, stream, packed, reply):
            await stream.write(packed.header)
            await asyncio.Event().wait()

    parties.set_policy("server", uploads=1)
    hurry(monkeypatch, "D", keepalive=0.1)
    parties.join("D", agent=Stalls)
    parties.join()
    found = left_out(parties, "upload of D stalled", programs.wide_total)
    assert set(found) == {expected("A", "B", "C")}


def tampering(change, resign=False):
    class Tampers(Site):
        async def handle(self, task):
            answer = await super().handle(task)
            values, receipt = change(dict(answer.values)), answer.receipt
            if resign:
                receipt = attrs.evolve(receipt, upload=upload_digest(values))
                receipt = receipt.signed(self.kit.identity, self.kit.roster.members, task.call)
            return attrs.evolve(answer, values=values, receipt=receipt)

    return Tampers


def cut_short(values):
    return {name: Opaque(value.kind, (value.parts[0][:-1],)) for name, value in values.items()}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda values: {}, "other values than the plan's"),
        (lambda values: {**values, "input1": np.zeros(1)}, "other values than the plan's"),
        (lambda values: {n: PerParty({"A": v}) for n, v in values.items()}, "never sends"),
        (cut_short, "did not sign"),
    ],
)
def test_an_answer_of_the_wrong_form_is_a_dropout(parties, change, reason):
    parties.join("D", kind=tampering(change))
    parties.join()
    assert left_out(parties, reason) == expected("A", "B", "C")


def test_a_damaged_ciphertext_fails_the_call_and_names_its_site(parties):
    parties.join("D", kind=tampering(cut_short, resign=True))
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.CryptoError, match="upload of D"):
        total(X)
