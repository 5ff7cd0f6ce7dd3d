"""A server that departs from an approved study, against real sites and key holders.

Each attack is refused, and then goes through once its guard is switched off.
"""

import contextlib
import datetime

import attrs
import numpy as np
import pytest
from fedcomp.crypto.masks.tags import Tagging
from fedcomp.deployment.studies import handshake

import fedcomp as fc
from fedcomp.analytics import Study, channel
from fedcomp.deployment import factory, proxies, server_run
from fedcomp.deployment.messages import StudyStep
from fedcomp.deployment.proxies import TaskSender
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.kit import Kit
from tests.approval.support import SITES, Hospitals, study_with

COUNTS = study_with(
    older={"kind": "count", "where": "age > 15"}, younger={"kind": "count", "where": "age < 8"}
)
MODEL = study_with(model={"kind": "regress", "formula": "infected ~ age", "model": "logistic"})


class EnoughError(Exception):
    """Ends a run once the sites have answered the request that matters."""


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cheating")
    (folder / "off").touch()
    with Hospitals(folder, "tests.deployment.cheating_parties") as made:
        made.start_parties(CONTROLS=str(folder))
        made.approve(COUNTS)
        made.approve(MODEL)
        yield made


@pytest.fixture
def run(hospitals):
    def run_study(study=COUNTS):
        with contextlib.suppress(EnoughError):
            return Study.remote(hospitals.kit("server"), schema=study, sums="masks").run()

    return run_study


@pytest.fixture
def refused(hospitals, run):
    def check(reason, *guards, attack=run, by="US"):
        before = len(hospitals.audit(by, "declined"))
        with pytest.raises(fc.FedcompError):
            attack()
        reasons = [entry["reason"] for entry in hospitals.audit(by, "declined")[before:]]
        assert any(reason in each for each in reasons), reasons
        (hospitals.folder / "off").write_text("\n".join(guards))
        try:
            return attack()
        finally:
            (hospitals.folder / "off").write_text("")

    return check


@pytest.fixture
def with_calls(monkeypatch, run):
    """Runs a study in which `change(send, earlier, request)` makes each call. It ends the run."""

    def attack_with(change, study=COUNTS):
        def attack():
            original, earlier = channel._ContextChannel.call, []

            def call(self, request):
                answer = change(lambda each: original(self, each), earlier, request)
                earlier.append(request)
                return answer

            with monkeypatch.context() as patch:
                patch.setattr(channel._ContextChannel, "call", call)
                return run(study)

        return attack

    return attack_with


@pytest.fixture
def change_tasks(monkeypatch):
    def install(change):
        original = TaskSender.ask

        async def ask(self, name, task, *rest):
            return await original(self, name, change(name, task) if task.study else task, *rest)

        monkeypatch.setattr(TaskSender, "ask", ask)

    return install


def with_parts(task, parts):
    return attrs.evolve(task, study=attrs.evolve(task.study, parts=tuple(parts)))


def last_call(send, request):
    send(request)
    raise EnoughError


def test_an_edited_study(refused, run, monkeypatch):
    edited = study_with(**{**COUNTS["analyses"], "older": {"kind": "count", "where": "age > 16"}})
    with pytest.raises(fc.ExecutionError, match="yet to approve"):
        run(edited)
    approved, begin = run()["record"]["digest"], channel._ContextChannel.begin
    monkeypatch.setattr(  # So the server claims the approved study, and runs its own.
        channel._ContextChannel,
        "begin",
        lambda self, text, _, sites: begin(self, text.replace(b"> 16", b"> 15"), approved, sites),
    )
    assert refused("not what the study asks for next", "replay", attack=lambda: run(edited))


@pytest.mark.parametrize("trick", ["repeated", "reordered", "extra"])
def test_another_call_than_the_next(refused, with_calls, trick):
    honest = []
    with_calls(lambda send, earlier, request: honest.append(request) or send(request))()

    def change(send, earlier, request):
        if trick == "extra" and len(earlier) == len(honest) - 1:
            send(request)
            last_call(send, request)
        elif trick != "extra" and len(earlier) == 1:
            last_call(send, honest[0] if trick == "repeated" else honest[-1])
        return send(request)

    reason = "made all of its calls" if trick == "extra" else "the study"
    refused(reason, "replay", attack=with_calls(change))


def test_a_broadcast_value_changed_by_one_bit(refused, with_calls):
    def change(send, earlier, request):
        [values] = request.arguments
        if len(values) == 5:  # A step of Newton's method, whose fourth value is the coefficients.
            flipped = np.array(values[3], np.float64)
            flipped[:1].view(np.uint64)[0] ^= np.uint64(1)
            last_call(send, attrs.evolve(request, arguments=((*values[:3], flipped, values[4]),)))
        return send(request)

    refused("broadcast values are not what", "replay", attack=with_calls(change, MODEL))


def two_calls(send, earlier, request):
    return last_call(send, request) if earlier else send(request)


def test_a_false_total(refused, with_calls, monkeypatch):
    original = Tagging.to_message

    def one_more(self, totals):
        return original(self, [[totals[0][0] + 1, *totals[0][1:]], *totals[1:]])

    monkeypatch.setattr(Tagging, "to_message", one_more)
    refused("not the sum of the study's sites", "tags", attack=with_calls(two_calls))


def test_a_total_replayed_from_an_earlier_run(refused, with_calls, change_tasks):
    recorded = []

    def replay(name, task):
        if task.study.step != StudyStep.CALL or not task.study.parts:
            return task
        recorded.append(task.study.parts)
        return with_parts(task, recorded[0])

    change_tasks(replay)
    with_calls(two_calls)()
    refused("not the sum of the study's sites", "tags", attack=with_calls(two_calls))


def test_a_substituted_tag_secret(hospitals, refused, change_tasks):
    """The server has the first key holder's keys, and makes the second's secret too."""
    kit, forged = Kit.load(hospitals.kit("keyholder"), "keyholder"), {}

    def substitute(name, task):
        step = task.study
        if step.step != StudyStep.START:
            return task
        hellos = [handshake.Hello.parse(part) for part in step.parts[:4]]
        if step.run not in forged:
            forged[step.run] = handshake.deal_secret(
                kit.identity, kit.roster.members, step.run, hellos
            )
        box, grants = forged[step.run]
        return with_parts(task, [*step.parts[:-2], box, grants[SITES.index(name)]])

    change_tasks(substitute)
    assert refused("not signed by keyholder2", "signed secrets")


def test_a_cohort_without_one_site(refused, with_calls, monkeypatch):
    def without_nih(send, earlier, request):
        last_call(send, attrs.evolve(request, data=attrs.evolve(request.data, sites=others)))

    others, start = [site for site in SITES if site != "NIH"], server_run.ServerRun._start

    async def start_then_forget(self, hellos):
        await start(self, hellos)
        self.sites = tuple(others)

    monkeypatch.setattr(server_run.ServerRun, "_start", start_then_forget)
    refused("The call asks 3 sites", "invited", "cohort", attack=with_calls(without_nih))


def test_a_site_whose_upload_is_dropped(refused, with_calls, monkeypatch):
    original = proxies.SiteProxy.execute

    async def execute(self, request):
        if self.name == "NIH":
            raise fc.DropoutError("NIH is said to be away.")
        return await original(self, request)

    monkeypatch.setattr(proxies.SiteProxy, "execute", execute)
    monkeypatch.setattr(factory._Server, "_quorum", 1)
    attack = with_calls(lambda send, earlier, request: last_call(send, request))
    refused("demands exactly", "cohort", attack=attack, by="keyholder")


def test_a_site_that_does_not_require_approval(hospitals, refused, run, monkeypatch):
    hospitals.set_policy("NIH", require_approval=False)
    hospitals.restart("NIH")
    try:
        with pytest.raises(fc.ExecutionError, match="and these do not: NIH"):
            run()
        monkeypatch.setattr(server_run, "_check_all_require_approval", lambda *_: None)
        assert refused("NIH does not set require_approval", "requires approval")
    finally:
        hospitals.set_policy("NIH", require_approval=True)
        hospitals.restart("NIH")


def test_a_rerun_after_one_sites_data_changed(hospitals, refused, run):
    def older(result):
        return result["analyses"]["older"]["count"]

    before, path = older(run()), hospitals.files["NIH"]
    header, *rows = path.read_text().splitlines()
    patient = dict(zip(header.split(","), rows[0].split(","), strict=True))
    path.write_text(
        "\n".join([header, *rows, ",".join({**patient, "patient": "999", "age": "40"}.values())])
    )
    assert older(refused("not as it was when", "same data", by="NIH")) == before + 1
    hospitals.approve(COUNTS, "NIH")
    assert older(refused("The data of NIH has changed", "pins")) == before + 1
    assert "it has run before" in hospitals.approve(COUNTS)
    hospitals.approve(MODEL)
    assert older(run()) == before + 1


def test_an_expired_approval(hospitals, refused, run):
    approvals = Approvals(hospitals.kit("US"))
    for approval in approvals.all():
        approvals.add(attrs.evolve(approval, expires=approval.approved - datetime.timedelta(1)))
    assert refused("expired on", "expiry")
    hospitals.approve(COUNTS, "US")
    hospitals.approve(MODEL, "US")


def test_an_approval_that_is_revoked_during_a_run(hospitals, refused, run, with_calls):
    digest = run()["record"]["digest"]

    def revoke(send, earlier, request):
        if earlier:
            hospitals.command("approve", hospitals.kit("US"), "--revoke", digest)
        return two_calls(send, earlier, request)

    def attack():
        hospitals.approve(COUNTS)
        with_calls(revoke)()

    refused("was withdrawn", "in force", attack=attack)
    with pytest.raises(fc.ExecutionError, match=r"yet to approve the study: US\."):
        run()
    hospitals.approve(COUNTS)
