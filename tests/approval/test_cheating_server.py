"""A server that departs from an approved study, against real sites and key holders.

Each departure is refused, and then goes through once its guard is switched off.
"""

import datetime
import functools
import json
import time

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.crypto import sealing
from fedcomp.deployment import proxies, server_run
from fedcomp.deployment.messages import Answer, Refusal, RunStep
from fedcomp.deployment.runs import handshake
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.kit import Kit
from fedcomp.protocols import registry
from fedcomp.wire import decode_plan, encode_plan
from tests.approval.cheating import (
    EnoughError,
    falsifying,
    last,
    never,
    opens_a_total,
    shifted,
    switched_off,
    with_parts,
    with_total,
)
from tests.approval.support import SITES, Hospitals, study_with
from tests.approval.unmasked import Unmasked
from tests.deployment.cheating_server import opening_to_the_server

COUNTS = study_with(
    older={"kind": "count", "where": "age > 15"}, younger={"kind": "count", "where": "age < 8"}
)


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cheating")
    (folder / "off").touch()
    with Hospitals(folder, "tests.deployment.cheating_parties") as made:
        made.set_policy(*SITES, *made.keyholders, protocols=["tests.approval.unmasked:Unmasked"])
        made.start_parties(CONTROLS=str(folder))
        made.grant(COUNTS)
        yield made


@pytest.fixture
def run(hospitals):
    def run_study(study=COUNTS, **options):
        try:
            return json.loads(hospitals.run(study, **options).figures)
        except EnoughError as enough:
            return enough.args[0]

    return run_study


def swapped(words, first, second):
    words[[first, second]] = words[[second, first]]
    return words


@pytest.fixture(scope="module")
def counts(hospitals):
    """The true counts, the number of the sum that has them, and their places in it."""
    figures, totals, _ = hospitals.local_sums(COUNTS)
    hospitals.run(COUNTS)  # Every later run has this one in its history, and so as many sums.
    true = counts_in(json.loads(figures))
    [number] = [index for index, total in enumerate(totals) if {*true} <= {*total.tolist()}]
    for_history = hospitals.run(COUNTS).calls - len(totals)
    return true, number + for_history, [totals[number].tolist().index(count) for count in true]


def counts_in(figures):
    return [analysis["count"] for analysis in figures["analyses"].values()]


@pytest.mark.parametrize("sums", ["bfv", "masks"])
def test_asking_the_key_holders_for_a_release_in_the_clear(refused, relay, run, sums):
    async def unsealed(send, name, task):
        if name != "keyholder":
            return await (never() if (name, task.round) == ("keyholder2", 1) else send(task))
        if task.plan:
            edited = opening_to_the_server(decode_plan(task.plan))
            task = attrs.evolve(task, plan=encode_plan(edited))
        return last(await send(task)) if task.round == 1 else await send(task)

    relay(unsealed)
    answer = refused("may not leave", "readers", by="keyholder", attack=lambda: run(sums=sums))
    assert answer.values["leak"].kind in ("release", "masked sum")


def test_asking_the_sites_for_a_sum_that_the_server_reads(refused, relay, monkeypatch):
    def total_of(length):
        share = fc.FederatedType(fc.TensorType(np.int64, [length]), fc.CLIENTS)
        return fc.federated_computation(share)(lambda shares: fc.federated_sum(shares))

    async def only_us(send, name, task):
        if task.run.step != RunStep.SUM or name not in SITES:
            return await send(task)
        return last(await send(task)) if name == "US" else await never()

    monkeypatch.setattr(
        summing, "plan_of_sum", lambda length, *_: fc.ir.lower(fc.fhe_pipeline()(total_of(length)))
    )
    relay(only_us)
    assert refused("not the one sum that a run makes", "own plan").values


def test_a_protocol_without_masks(refused, run, monkeypatch):
    monkeypatch.setitem(registry._registered, "unmasked", Unmasked())
    options = {"attack": lambda: run(sums="unmasked"), "told": "US declined: its policy"}
    assert refused("needs masks on every upload", "masked", **options)["analyses"]


def test_a_shifted_total(refused, relay, counts):
    (older, younger), number, places = counts
    falsifying(relay, SITES, number, shifted(places[0], 1))
    assert counts_in(refused("not the sum of what", "tags", by=SITES)) == [older + 1, younger]


def test_a_reordered_total(refused, relay, counts):
    """Under masks its words would be random. With the masks off, only the tag is left."""
    (older, younger), number, places = counts
    falsifying(relay, SITES, number, lambda words: swapped(words, *places))
    found = refused("not the sum of what", "tags", by=SITES, without=["masks"])
    assert counts_in(found) == [younger, older]


def test_a_total_replayed_from_an_earlier_run(hospitals, refused, relay, run, counts):
    recorded = []
    falsifying(relay, SITES, counts[1], lambda words: recorded.append(words) or recorded[0])
    with switched_off(hospitals, "masks"):
        assert counts_in(run()) == counts[0]
    assert refused("not the sum of what", "tags", by=SITES, without=["masks"])["analyses"]


def test_a_whole_opening_replayed_from_an_earlier_run(refused, relay, run):
    recorded = {}

    async def replay(send, name, task):
        if name == "US" and opens_a_total(name, task):
            task = attrs.evolve(task, values=recorded.setdefault("values", task.values))
            return last(await send(task))
        return await send(task)

    relay(replay)
    run()
    refused("not signed by keyholder")


def test_every_false_total_looks_the_same_and_ends_the_run(hospitals, relay, run):
    """One shift leaves the total in range, and the other does not."""
    seen = []

    async def guess(send, name, task):
        if name != "US" or not opens_a_total(name, task):
            return await send(task)
        started = time.monotonic()
        answer = await send(with_total(task, shifted(0, shift)))
        seen.append((attrs.astuple(answer), time.monotonic() - started >= 1))
        raise EnoughError([await send(task), await send(attrs.evolve(task, run=None))])

    relay(guess)
    reasons = set()
    for shift in (1, 2**62):  # noqa: B007
        assert [answer.refusal for answer in run()] == [Refusal.DECLINED] * 2
        reasons.add(hospitals.audit("US", "declined")[-2]["reason"])
    assert seen == [(attrs.astuple(Answer(refusal=Refusal.DECLINED)), True)] * 2
    assert len(reasons) == 2


def test_different_totals_for_different_sites(hospitals, refused, relay, counts):
    """Even with no tags, sites that were told different things release nothing."""
    falsifying(relay, ["US"], counts[1], shifted(counts[2][0], 7))
    refused("not the sum of what")
    published = len(hospitals.audit("NIH", "published"))
    with pytest.raises(fc.CryptoError, match="did not sign"):  # The server's own check.
        refused("did not sign these results", "all signed", without=["tags"], by="NIH")
    assert len(hospitals.audit("NIH", "published")) == published + 1


def test_different_studies_for_different_sites(hospitals, refused, relay, run, monkeypatch):
    """Each is approved. If the sites did not compare them, their sums would still stay closed."""
    other = study_with(**{**COUNTS["analyses"], "older": {"kind": "count", "where": "age > 25"}})
    hospitals.grant(other, "US")

    async def differently(send, name, task):
        if name == "US" and task.run.step == RunStep.HELLO:
            request = {**json.loads(task.run.parts[0]), "study": other}
            task = with_parts(task, [json.dumps(request).encode(), b""])
        return last(await send(task)) if task.run.step == RunStep.PUBLISH else await send(task)

    relay(differently)
    with pytest.raises(fc.CryptoError, match="would not run the same study"):
        run()
    monkeypatch.setattr(server_run, "_agree", lambda hellos: True)
    refused("signed for another study")
    without = ["same study", "all signed"]
    assert refused(
        "were given different", "contexts agree", without=without, by=hospitals.keyholders
    )


def test_a_substituted_run_key(hospitals, refused, relay):
    spy = sealing.Identity("US").for_one_run()
    roster = Kit.load(hospitals.kit("server"), "server").roster.members

    async def substitute(send, name, task):
        if (name, task.run.step) != ("keyholder", RunStep.DEAL):
            return await send(task)
        *hellos, of_us = map(handshake.Hello.parse, task.run.parts)
        hellos.append(of_us._replace(key=spy.member.seal_key))
        parts = [hello.to_bytes() for hello in hellos]
        if (answer := await send(with_parts(task, parts))).refusal:
            return answer
        keys = (attrs.evolve(roster.clients_by_name[h.site], seal_key=h.key) for h in hellos)
        forged, purpose = attrs.evolve(roster, clients=(*keys,)), (task.run.run, parts)
        box, *_, grant = answer.run.parts
        sender = roster.keyholders[0]
        raise EnoughError(
            sealing.unseal(spy, sender, forged, handshake._purpose(*purpose), box, grant)[0]
        )

    relay(substitute)
    assert len(refused("did not sign for it", "signed hellos", by="keyholder")) == 32


def test_key_holders_that_are_not_told_of_the_run_and_would_seal_to_lasting_keys(refused, relay):
    async def as_any_call(send, name, task):
        if task.run.step == RunStep.SUM and name not in SITES:
            return await send(attrs.evolve(task, run=None))
        return await send(task) if task.run.step != RunStep.SUM or name == "US" else await never()

    relay(as_any_call)
    refused("not signed by keyholder")


def test_a_substituted_tag_secret(hospitals, refused, relay):
    """The server has the first key holder's keys, and makes the second's secret too."""
    kit, forged = Kit.load(hospitals.kit("keyholder"), "keyholder"), {}

    async def substitute(send, name, task):
        if (step := task.run).step != RunStep.START:
            return await send(task)
        hellos = step.parts[:4]
        if step.run not in forged:
            parsed = tuple(map(handshake.Hello.parse, hellos))
            roster = handshake.roster_of_run(kit.roster.members, step.run, parsed)
            forged[step.run] = handshake.deal_secret(kit.identity, roster, step.run, hellos)
        box, grants = forged[step.run]
        return await send(with_parts(task, [*step.parts[:-2], box, grants[name]]))

    relay(substitute)
    assert refused("not signed by keyholder2", "signed secrets")["analyses"]


def test_a_missing_signature(refused, relay):
    async def drop_one(send, name, task):
        if task.run.step == RunStep.PUBLISH:
            task = with_parts(task, [b"", *task.run.parts[1:]])
        return await send(task)

    relay(drop_one)
    assert refused("'Amsterdam' did not sign these results", "all signed")["analyses"]


@pytest.mark.parametrize(
    ("trick", "reason"),
    [("early results", "no results to release"), ("extra sum", "no share to add up")],
)
def test_steps_out_of_order(refused, relay, trick, reason):
    first = {}

    async def out_of_order(send, name, task):
        if name == "US" and task.plan:
            first.setdefault("call", task)
            if trick == "early results":
                task = attrs.evolve(task, run=RunStep(task.run.run, RunStep.PUBLISH))
        if name == "US" and task.run.step == RunStep.PUBLISH and trick == "extra sum":
            task = attrs.evolve(first["call"], call="0" * 32)
        return await send(task)

    relay(out_of_order)
    refused(reason)


def test_an_edited_study(run):
    edited = study_with(**{**COUNTS["analyses"], "older": {"kind": "count", "where": "age > 16"}})
    with pytest.raises(fc.ExecutionError, match="yet to approve the study: Amsterdam, Europe, N"):
        run(edited)


def test_a_cohort_without_one_site(refused, relay, monkeypatch):
    async def until_opened(send, name, task):
        answer = await send(task)
        return last(answer) if (name, task.round) == ("keyholder", 1) else answer

    others = [site for site in SITES if site != "NIH"]
    monkeypatch.setattr(server_run, "SiteData", lambda name, sites: fc.SiteData(name, sites=others))
    relay(until_opened)
    refused("The call asks 3 sites", "invited", "cohort", by=SITES)


def test_a_site_whose_upload_is_dropped(refused, relay, monkeypatch):
    original = proxies.SiteProxy.execute

    async def execute(self, request):
        if self.name == "NIH":
            raise fc.DropoutError("NIH is said to be away.")
        return await original(self, request)

    async def until_opened(send, name, task):
        if name == "keyholder2" and task.round == 1:
            await never()
        answer = await send(task)
        return last(answer) if (name, task.round) == ("keyholder", 1) else answer

    monkeypatch.setattr(proxies.SiteProxy, "execute", execute)
    relay(until_opened)
    refused("demands exactly", "cohort", by="keyholder")


def test_a_site_that_does_not_require_approval(hospitals, refused, relay, run, monkeypatch):
    async def until_started(send, name, task):
        answer = await send(task)
        return last(answer) if (name, task.run.step) == ("US", RunStep.START) else answer

    relay(until_started)
    hospitals.set_policy("NIH", require_approval=False)
    hospitals.restart("NIH")
    try:
        with pytest.raises(fc.ExecutionError, match="and these do not: NIH"):
            run()
        monkeypatch.setattr(server_run, "_check_all_or_none_require_approval", lambda *_: None)
        assert refused("NIH does not set require_approval", "requires approval", without=["pins"])
    finally:
        hospitals.set_policy("NIH", require_approval=True)
        hospitals.restart("NIH")


def test_an_expired_approval(hospitals, refused):
    approvals = Approvals(hospitals.kit("US"))
    before = approvals.all()
    for approval in before:
        approvals.add(attrs.evolve(approval, expires=approval.approved - datetime.timedelta(1)))
    assert refused("expired on", "expiry", told="^US approved the study, but .* expired")
    for approval in before:
        approvals.add(approval)


def test_an_approval_that_is_revoked_during_a_run(hospitals, refused, relay, run):
    async def revoke(send, name, task):
        if name == "US" and task.run.step == RunStep.PUBLISH:
            hospitals.command("approve", hospitals.kit("US"), "--revoke", plan_study(COUNTS).digest)
        return await send(task)

    def attack():
        hospitals.grant(COUNTS, "US")
        return run()

    relay(revoke)
    assert refused("was withdrawn", "in force", attack=attack, told="^US has not approved")
    with pytest.raises(fc.ExecutionError, match=r"yet to approve the study: US\."):
        run()
    hospitals.grant(COUNTS, "US")


def test_a_rerun_after_one_sites_data_changed(hospitals, refused, run):
    """The history would withhold these runs too, so it is overridden."""

    def older(result):
        return result["analyses"]["older"]["count"]

    grant = functools.partial(hospitals.grant, COUNTS, overrides_history=True)
    grant()
    before, path = older(run()), hospitals.files["NIH"]
    header, *rows = path.read_text().splitlines()
    patient = dict(zip(header.split(","), rows[0].split(","), strict=True))
    added = [{**patient, "patient": str(900 + each), "age": "40"} for each in range(10)]
    path.write_text("\n".join([header, *rows, *(",".join(each.values()) for each in added)]))
    told = "^NIH has changed its data"
    changed = refused("not as it was when", "same data", "pins", by="NIH", told=told)
    assert older(changed) == before + 10
    grant("NIH")
    told = "US must approve the study again"
    assert older(refused("The data of NIH has changed", "pins", told=told)) == before + 10
    grant()
    assert older(run()) == before + 10
