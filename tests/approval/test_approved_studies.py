"""Four sites and two key holders, as real processes, approve studies and run them."""

import json
import re
import shutil
import signal

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.engine import remote
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.approval.received import find
from fedcomp.core.errors import NamesNotSharedError
from fedcomp.deployment.proxies import TaskSender
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.pins import Pins
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.tables.view import View
from tests.approval.support import SITES, TUTORIAL, Hospitals, study_with
from tests.deployment.harness import ROOT
from tests.processes import run_python

pytestmark = pytest.mark.slow

COUNT = study_with(older={"kind": "count", "where": "age > 15"})
DYING_SERVER = """
import itertools, json, os, signal, sys
from fedcomp.analytics import Study
from fedcomp.deployment.proxies import TaskSender

kit, study, party, step = sys.argv[1:]
original, asked = TaskSender.ask, itertools.count(1)

async def ask(self, name, *rest):
    if name == party and next(asked) == int(step):
        os.kill(os.getpid(), signal.SIGKILL)
    return await original(self, name, *rest)

TaskSender.ask = ask
Study.remote(kit, schema=json.loads(study), sums="masks").run()
"""


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    with Hospitals(tmp_path_factory.mktemp("approved")) as made:
        made.start_parties()
        yield made


def test_the_tutorials_study_waits_for_every_site_and_then_equals_the_local_one(hospitals):
    def received(site, name):
        return find(Kit.load(hospitals.kit(site), "site"), SitePolicy(), name).document

    everyone = "yet to approve the study: Amsterdam, Europe, NIH, US"
    with pytest.raises(fc.ExecutionError, match=everyone):
        hospitals.run(TUTORIAL)
    hospitals.grant(received("Amsterdam", "last"), "Amsterdam")
    hospitals.grant(TUTORIAL, "NIH")
    half = r"yet to approve the study: Europe, US\..*\nReady to run the study: Amsterdam, NIH\."
    with pytest.raises(fc.ExecutionError, match=half) as error:
        hospitals.run(TUTORIAL)
    assert not [entry for site in SITES for entry in hospitals.audit(site, "released")]
    named = re.search(r"review KIT (\w+)", str(error.value))[1]
    hospitals.grant(received("US", named), "Europe", "US")
    shown = []
    ran = hospitals.run(TUTORIAL, progress=shown.append)
    assert ran.figures == hospitals.local_figures(TUTORIAL)
    assert f"Ready to run the study: {', '.join(SITES)}." in shown
    assert "[..........] 0 of 3 done, at sum 1: baseline, infection, cox" in shown
    assert any(re.fullmatch(r"\[#+\.+\] [12] of 3 done, at sum \d+: .+", line) for line in shown)
    digest = ran.signed["study"]
    assert {entry["study"] for entry in hospitals.audit("US", "accepted")} == {digest}
    in_words = hospitals.command("audit", hospitals.kit("US"))
    assert f"of the approved study {digest}" in in_words
    assert "Released the results of the run" in in_words


def test_a_site_with_no_matching_patient_stays_in_the_cohort_under_bfv(hospitals):
    study = {**COUNT, "include": ["site != 'NIH'"]}
    hospitals.grant(study)
    assert hospitals.run(study, "bfv").figures == hospitals.local_figures(study)
    assert [*hospitals.audit("keyholder2", "opened")[-1]["sites"]] == [*SITES]


def test_new_labels_and_fewer_analyses_need_no_new_approval(hospitals):
    """One site has approved the shorter study too, and all must still run the same one."""
    part = study_with(under_10={"kind": "count", "where": "age < 10"})
    whole = study_with(**part["analyses"], over_25={"kind": "count", "where": "age > 25"})
    hospitals.grant(whole)
    hospitals.grant(part, "NIH")
    asked = study_with(under_10={"kind": "count", "where": "age<10", "title": "Children"})
    ran = hospitals.run(asked)
    analyses = json.loads(ran.figures)["analyses"]
    assert ([*analyses], analyses["under_10"]["title"]) == (["under_10"], "Children")
    assert ran.signed["study"] == plan_study(whole).digest
    only = ["over_25"]
    assert hospitals.run(whole, only=only).figures == hospitals.local_figures(whole, only)


def test_nothing_else_runs(hospitals):
    hospitals.grant(COUNT)
    with pytest.raises(fc.ExecutionError, match="US declined: its policy does not allow") as error:
        hospitals.run({**COUNT, "study": {**COUNT["study"], "min_cell": 1}})
    assert "min_cell is 1, and this site's is 5" in hospitals.last_refusal("US")
    assert "lower" not in str(error.value)

    @fc.federated_computation(fc.FederatedType(fc.TensorType(np.float64, [3]), fc.CLIENTS))
    def total(values):
        return fc.federated_sum(values)

    with remote.connected(hospitals.kit("server"), print) as sites:
        with pytest.raises(NamesNotSharedError):
            sites.describe(fc.SiteData("cgd", view=View().to_json()))
        assert "which no approval covers" in hospitals.last_refusal("US")
        with sites.context_for(fc.fhe_pipeline()), pytest.raises(fc.CohortError):
            total(fc.SiteData("cgd"))
        assert "has not approved it" in hospitals.last_refusal("US")
        assert sites.choose_sites("cgd", 3) == (SITES, {})
        with pytest.raises(fc.CohortError, match="US has not registered a table of that name"):
            sites.choose_sites("other", 3)


def test_a_site_that_cannot_read_what_the_whole_study_needs_is_named(hospitals):
    study = {
        **COUNT,
        "include": ["age >= 2", "height > 0"],
        "sites": {"NIH": {"columns": {"height": {"from": "sex"}}}},
    }
    hospitals.grant(study)
    with pytest.raises(fc.ExecutionError, match=r"^NIH could not read"):
        hospitals.run(study)
    assert "failed here" in hospitals.log("NIH")


def steps_of(hospitals, monkeypatch, party, at=None, act=None):
    """Runs the study, calling `act` before the party's task number `at`. Returns its tasks."""
    original, asked = TaskSender.ask, []

    async def ask(self, name, task, *rest):
        if name == party:
            if len(asked) == at:
                act()
            asked.append((task.run.step, task.round))
        return await original(self, name, task, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(TaskSender, "ask", ask)
        assert hospitals.run(COUNT).figures == hospitals.local_figures(COUNT)
    return asked


@pytest.mark.parametrize("victim", ["NIH", "keyholder", "keyholder2"])
def test_killing_a_party_at_each_kind_of_step_names_it_and_the_next_run_works(
    hospitals, monkeypatch, victim
):
    hospitals.grant(COUNT)
    hospitals.run(COUNT)  # A first run has no history to check, and so takes a sum less.
    steps = steps_of(hospitals, monkeypatch, victim)
    for step in dict.fromkeys(steps):
        hospitals.set_policy("server", keepalive=3)
        with pytest.raises(fc.DropoutError, match=f"^{victim} lost its connection.* been killed"):
            steps_of(
                hospitals, monkeypatch, victim, steps.index(step), lambda: hospitals.kill(victim)
            )
        hospitals.set_policy("server", keepalive=20)
        hospitals.restart(victim)
    assert steps_of(hospitals, monkeypatch, victim) == steps


def test_a_party_that_is_killed_and_comes_back_in_time(hospitals, monkeypatch):
    def restarting(party, at, watched=None):
        def restart():
            hospitals.kill(party)
            hospitals.restart(party)

        return steps_of(hospitals, monkeypatch, watched or party, at, restart)

    hospitals.grant(COUNT)
    # While the sites open a total, it holds only keys for the next sum, which it can make again.
    assert restarting("keyholder", 3, watched="NIH")[3:5] == [("sum", 2), ("sum", 1)]
    for party, at in [("keyholder", 3), ("NIH", 3)]:
        with pytest.raises(fc.ExecutionError, match=f"{party} no longer knows the run.* restarted"):
            restarting(party, at)


@pytest.mark.parametrize(("party", "step"), [("NIH", 2), ("keyholder2", 3), ("US", 4)])
def test_a_study_runs_again_after_the_server_was_killed_in_it(hospitals, party, step):
    hospitals.grant(COUNT)
    done = run_python("-c", DYING_SERVER, hospitals.kit("server"), json.dumps(COUNT), party, step)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert hospitals.run(COUNT).figures == hospitals.local_figures(COUNT)


def test_what_a_site_will_not_approve(tmp_path):
    hospitals = Hospitals(tmp_path)

    def refusal(study=COUNT, *options):
        return hospitals.approve(study, "US", options=options, code=1)

    def with_header(**changes):
        return {**COUNT, "study": {**COUNT["study"], **changes}}

    assert "is not one of the study's" in refusal(with_header(sites=SITES[:3]))
    assert "no site on the roster" in refusal(with_header(sites=[*SITES, "Mars"]))
    assert "names its `sites`" in refusal({key: COUNT[key] for key in COUNT.keys() - {"study"}})
    assert "patient" in refusal(study_with(one={"kind": "count", "where": "patient == 12"}))
    assert "pulse" in refusal(study_with(one={"kind": "count", "where": "pulse > 60"}))
    hospitals.set_policy("US", min_cell=6)
    assert "min_cell is 5, and this site's is 6" in refusal()
    hospitals.set_policy("US", min_cell=5)
    hospitals.approve(COUNT, "US")
    assert "--other-cohort" in refusal(with_header(sites=SITES[1:]))
    hospitals.approve(with_header(sites=SITES[1:]), "US", options=["--other-cohort"])
    assert len(Approvals(hospitals.kit("US")).all()) == 2


def test_version_1_of_an_approval_and_of_its_pins_loads(tmp_path):
    shutil.copytree(ROOT / "tests" / "approval" / "fixtures" / "v1", tmp_path / "approvals")
    [approval] = Approvals(tmp_path).all()
    assert (approval.data, approval.sites, approval.document["id"]) == ("cgd", SITES, "patient")
    assert Pins(tmp_path).cohorts_of("cgd") == [SITES]
    with pytest.raises(fc.PrivacyError, match="changed since this study first ran"):
        Pins(tmp_path).pin(approval, dict.fromkeys(SITES, "other"))
