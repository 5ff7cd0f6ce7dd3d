"""Several key holders, over real TLS: losing one, a wrong release, and a site's exact cohort."""

import asyncio

import attrs
import pytest

import fedcomp as fc
from fedcomp.cli.main import main
from fedcomp.deployment.proxies import KeyHolderProxy
from fedcomp.deployment.trust.roster import Roster
from fedcomp.plans.payloads import Opaque
from tests.deployment.programs import expected, total, total_of_gaps
from tests.deployment.threaded import Threaded
from tests.executors.spies import Tampering

X = fc.SiteData("x")


@pytest.fixture(params=["bfv", "masks"])
def sums(request):
    return request.param


@pytest.fixture
def parties(tmp_path):
    with Threaded(tmp_path, keyholders=3) as made:
        yield made


def pipeline(sums, **policy):
    return fc.fhe_pipeline(fc.Encryption(sums=sums, **policy))


@pytest.mark.parametrize("hide_sums", [False, True])
def test_every_key_holder_releases_and_logs_each_sum(parties, sums, hide_sums):
    parties.join()
    with parties.context(pipeline(sums, hide_sums=hide_sums)), fc.record() as deployed:
        assert total_of_gaps(X) == 3 * expected()
    for name in parties.keyholders:
        assert [[*entry["sites"]] for entry in parties.audit(name, "opened")] == [[*"ABCD"]] * 2
    with fc.local_context(pipeline(sums, hide_sums=hide_sums), keyholders=3), fc.record() as local:
        total_of_gaps([1, 2, 3, 4])

    def shown(transcript):
        """A sealed seed ends with its site's name, so sizes differ a little."""
        return sorted((m.round, m.contents, round(m.nbytes, -3)) for m in transcript)

    assert [row[:2] for row in shown(deployed)] == [row[:2] for row in shown(local)]
    assert all(abs(a[2] - b[2]) <= 1000 for a, b in zip(shown(deployed), shown(local), strict=True))


def test_a_dropout_in_the_first_round_is_left_out(parties, sums):
    parties.set_policy("D", min_clients=5)
    parties.join()
    with parties.context(pipeline(sums)), fc.collect_dropouts() as lost:
        assert total_of_gaps(X) == 2 * expected(*"ABC")
    assert [*lost] == ["D"]


@pytest.mark.parametrize(("sums", "name"), [("bfv", "keyholder"), ("masks", "keyholder3")])
@pytest.mark.parametrize("step", range(6))
def test_a_key_holder_that_restarts_at_any_step(parties, monkeypatch, sums, name, step):
    """The steps are before and after each of its three tasks. It loses all that was in memory."""
    original, steps, calls = KeyHolderProxy.execute, iter(range(6)), []

    async def maybe_restart(proxy, call):
        calls.append(call)
        if proxy.name == name and call == calls[0] and next(steps, None) == step:
            await asyncio.to_thread(lambda: (parties.stop(name), parties.join(name)))

    async def execute(self, request):
        await maybe_restart(self, request.call.id)
        reply = await original(self, request)
        await maybe_restart(self, request.call.id)
        return reply

    monkeypatch.setattr(KeyHolderProxy, "execute", execute)
    parties.join()
    with parties.context(pipeline(sums)):
        if step in (0, 5):
            assert total_of_gaps(X) == 3 * expected()
        else:
            named = "[Tt]he key holder declined|keyholder lost" if name == "keyholder" else name
            with pytest.raises(fc.ExecutionError, match=named):
                total_of_gaps(X)
        assert total(X) == expected()


def test_an_absent_key_holder_is_named(parties, sums):
    parties.join("keyholder", "keyholder3", *"ABCD")
    with (
        parties.context(pipeline(sums), wait=0.3),
        pytest.raises(fc.DeadlineError, match="keyholder2"),
    ):
        total(X)


@pytest.mark.parametrize("name", ["keyholder", "keyholder2"])
@pytest.mark.parametrize("fault", ["flipped", "short", "another call's", "doubled"])
def test_a_wrong_release_is_an_error(sums, name, fault):
    earlier = []

    def change(payload):
        [release] = payload.parts
        earlier.append(release)
        if len(earlier) == 1:
            return payload
        flipped = release[:-1] + bytes([release[-1] ^ 1])
        wrong = {"flipped": [flipped], "short": [release[:-8]], "doubled": [release, release]}
        return Opaque(payload.kind, tuple(wrong.get(fault, earlier[:1])))

    wrap = Tampering(name, "masked sum" if sums == "bfv" else "release", change)
    with fc.local_context(pipeline(sums), keyholders=3, wrap=wrap):
        assert total([1, 2, 3]) == 6
        with pytest.raises(fc.CryptoError):
            total([1, 2, 3])


def test_a_retry_draws_no_new_noise(parties, monkeypatch, sums):
    original, retried = KeyHolderProxy.execute, []

    async def execute(self, request):
        reply = await original(self, request)
        if request.round:
            again = await original(self, request)
            retried.append([[v.parts for v in each.values.values()] for each in (reply, again)])
        return reply

    monkeypatch.setattr(KeyHolderProxy, "execute", execute)
    parties.join()
    with parties.context(pipeline(sums, noise=1e6, bounds={"values": fc.Bounds(0, 2**32)})):
        assert abs(total(X) - expected()) < 2e7
    assert [first == again for first, again in retried] == [True] * 3


def test_a_site_can_demand_an_exact_cohort(parties, sums):
    parties.set_policy("A", cohort=[*"ABC"])
    parties.join()
    with parties.context(pipeline(sums)):
        assert total(fc.SiteData("x", sites=[*"ABC"])) == expected(*"ABC")
        assert total(fc.SiteData("x", sites=[*"BCD"])) == expected(*"BCD")
        for sites in ("ABCD", "ABD"):
            with pytest.raises(fc.CohortError, match="A demands exactly A, B, C"):
                total(fc.SiteData("x", sites=[*sites]))
    assert len(parties.audit("keyholder2", "opened")) == 2


def test_the_server_cannot_strip_a_sites_demand(parties, monkeypatch, sums):
    original = KeyHolderProxy.execute

    async def execute(self, request):
        self.receipts.update({n: attrs.evolve(r, cohort=()) for n, r in self.receipts.items()})
        return await original(self, request)

    monkeypatch.setattr(KeyHolderProxy, "execute", execute)
    parties.set_policy("A", cohort=[*"ABC"])
    parties.join()
    with parties.context(pipeline(sums)), pytest.raises(fc.ExecutionError, match="declined"):
        total(X)
    assert not [entry for name in parties.keyholders for entry in parties.audit(name, "opened")]


@pytest.mark.parametrize(
    ("cohort", "reason"), [("ABE", "'E', who is no site"), ("BCD", "this site")]
)
def test_a_cohort_that_cannot_be_is_refused_at_the_start(parties, cohort, reason):
    parties.set_policy("A", cohort=[*cohort])
    with pytest.raises(ValueError, match=reason):
        parties.service("A")


def test_provision_makes_a_kit_for_each(tmp_path):
    words = ["provision", str(tmp_path), "--address", "127.0.0.1:1", "--sites", "A", "B", "C"]
    assert main([*words, "--keyholders", "2"]) == 0
    roster = Roster.load(tmp_path / "keyholder2" / "roster.json")
    assert roster.keyholders == ("keyholder", "keyholder2")
