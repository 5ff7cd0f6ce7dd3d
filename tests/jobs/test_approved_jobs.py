"""Jobs at three site processes and two key holders, with an honest server and a cheating one."""

import asyncio
import json
import re
import shutil

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.engine import summing
from fedcomp.deployment.messages import Answer, RunStep
from fedcomp.jobs import bundle, words
from fedcomp.jobs.file import read_job
from fedcomp.plans.payloads import Opaque
from fedcomp.plans.roles import Role
from fedcomp.wire import encode_plan
from tests.approval.cheating import (
    EnoughError,
    falsifying,
    last,
    never,
    opens_a_total,
    shifted,
    switched_off,
)
from tests.approval.holding import recording
from tests.jobs import support
from tests.jobs.support import CODE, SITES, Clinics, write_job

# Two sums begin a run. A round then has one for its ranges, and one for its update.
FIRST_UPDATE = 3


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "off").touch()
    with Clinics(folder, "tests.deployment.cheating_parties") as made:
        made.set_policy(*SITES, *made.keyholders, min_clients=2)
        made.start_parties(CONTROLS=str(folder))
        yield made


@pytest.fixture
def approved(hospitals, tmp_path, request):
    """Gives a job of this test's own, so that it finds no checkpoints."""

    def approve(code=CODE, job={}, **tables):  # noqa: B006
        job = {"title": request.node.name, "seed": 1, **job}
        path = hospitals.approve(write_job(tmp_path, code, job=job, **tables), "--acknowledge")
        for site in SITES:
            hospitals.events(site)
        return path

    return approve


@pytest.fixture
def run(hospitals, tmp_path):
    def run_job():
        try:
            return hospitals.run(tmp_path / "job.json")[1]
        except EnoughError as enough:
            return enough.args[0]

    return run_job


def simulated(hospitals, path):
    return support.run(path, path.parent / "simulated", files=hospitals.files)


def test_a_job_from_review_to_verify(hospitals, tmp_path):
    path = write_job(
        tmp_path, job={"seed": 5}, outputs={"models": [1, 3]}, optimizer={"kind": "yogi"}
    )
    out, digest = tmp_path / "out", read_job(path).digest[:12]
    run = ("run", path, "--kit", hospitals.kit("server"), "--out", out)
    assert "yet to approve the job: A, B, C" in hospitals.command(*run, code=1)
    assert f"{digest}, last sent" in hospitals.command("review", hospitals.kit("B"))
    assert 'note("imported")' in hospitals.at("B", "review", digest)
    for inexact in ("last", digest):
        assert "whole fingerprint" in hospitals.at("B", "approve", inexact, "--acknowledge", code=1)
    assert "It sets `seed`" in hospitals.at("B", "approve", read_job(path).digest, code=1)
    hospitals.approve(read_job(path).digest, "--acknowledge")
    assert digest not in hospitals.command("review", hospitals.kit("B"))
    assert hospitals.events("B") == []

    assert "model-1.npz, model-3.npz" in hospitals.command(*run)
    assert hospitals.events("B") == ["imported", *["trained"] * 3]
    text = (out / "results.json").read_text()
    content = json.loads(text)
    assert {**simulated(hospitals, path)[0], "signed": content["signed"]} == content
    assert content["history"][2]["eval_loss"] < content["history"][0]["loss"]
    log = hospitals.command("audit", hospitals.kit("A"))
    assert f"approved job {digest}" in log and "Released model-3.npz" in log

    verify = ("verify", out, "--roster", hospitals.kit("A") / "roster.json")
    assert "Every site of the job signed: A, B, C" in hospitals.command(*verify)
    content["history"][1]["loss"] *= 0.99
    (out / "results.json").write_text(json.dumps(content))
    assert "history[1].loss should be" in hospitals.command(*verify, code=1)
    (out / "results.json").write_text(text)
    shutil.copy(out / "model-1.npz", out / "model-3.npz")
    assert "model-3.npz is not the model" in hospitals.command(*verify, code=1)

    hospitals.command("approve", hospitals.kit("C"), "--revoke", digest)
    assert "yet to approve the job: C." in hospitals.command(*run, code=1)


def with_first_weights(folder, value):
    np.savez(folder / "first.npz", bias=np.full(1200, value, np.float32))
    return {"weights": "first.npz"}


@pytest.mark.parametrize("edit", ["code", "settings", "weights"])
def test_an_edit_needs_approving_again(hospitals, approved, tmp_path, run, edit):
    path = approved(job=with_first_weights(tmp_path, 1))
    if edit == "code":
        (tmp_path / "lines.py").write_text(CODE.replace("0, 0.1", "0, 0.2"))
    elif edit == "settings":
        path.write_text(path.read_text().replace("0.3", "0.4"))
    else:
        with_first_weights(tmp_path, 2)
    with pytest.raises(fc.ExecutionError, match="yet to approve the job: A, B, C"):
        run()
    assert hospitals.events("A") == []
    added = {
        "code": "lines.py: +.*0, 0.2",
        "settings": r"\[config\] rate",
        "weights": r"\[attached",
    }
    assert re.search(f"added: {added[edit]}", hospitals.at("A", "review", "last"))


def test_a_substituted_model(approved, refused, tmp_path, monkeypatch):
    approved(job={**with_first_weights(tmp_path, 1), "rounds": 1})
    (other := tmp_path / "other").mkdir()
    with_first_weights(other, 100)
    monkeypatch.setattr(bundle, "contents_of", lambda *_: [(other / "first.npz").read_bytes()])
    assert refused("not those that it lists", "listed files", by=SITES)["bias"].min() > 50


@pytest.mark.slow
def test_a_metric_that_is_nan_at_one_site_does_not_stop_the_job(hospitals, approved):
    code = CODE.replace("np.square(errors).mean()", "np.nan if len(errors) == 17 else 1.0")
    declined = [hospitals.audit(site, "declined") for site in SITES]
    content, _ = hospitals.run(path := approved(code))
    assert [each["loss"] for each in content["history"]] == [None] * 3
    assert {**simulated(hospitals, path)[0], "signed": content["signed"]} == content
    assert [hospitals.audit(site, "declined") for site in SITES] == declined


def test_a_shifted_total(hospitals, approved, refused, relay):
    _, true = simulated(hospitals, approved(job={"rounds": 1}))
    falsifying(relay, SITES, FIRST_UPDATE, shifted(5, 2**20))
    found = refused("not the sum of what", "tags", by=SITES)
    assert np.flatnonzero(found["bias"] != true["bias"]).tolist() == [5]


@pytest.mark.slow
def test_a_smaller_cohort(approved, refused, relay):
    """The policies here allow sums of two sites, but the job is over three."""

    async def until_uploaded(send, name, task):
        if task.plan and name in SITES:
            return last(await send(attrs.evolve(task, invited=2))) if name == "A" else await never()
        return await send(attrs.evolve(task, invited=2) if task.plan else task)

    approved()
    relay(until_uploaded)
    assert refused("The call asks 2 sites", "invited", by="A").values


@pytest.mark.slow
def test_a_sum_without_one_sites_upload(approved, refused, relay):
    async def without_c(send, name, task):
        if task.plan and name not in SITES:
            plan = fc.ir.lower(summing.pipeline(2, "masks")(summing.total_of(1024)))
            task = attrs.evolve(task, plan=encode_plan(plan.views[Role.KEYHOLDER]))
        if not task.receipts:
            return await send(task)
        if name != "keyholder":
            await never()
        [(key, seeds)] = task.values.items()
        others = Opaque(seeds.kind, tuple(each for each in seeds.parts if each[-1:] != b"C"))
        receipts = tuple(each for each in task.receipts if each.site != "C")
        return last(await send(attrs.evolve(task, values={key: others}, receipts=receipts)))

    approved()
    relay(without_c)
    assert refused("demands exactly", "cohort", by="keyholder").values


@pytest.mark.slow
def test_a_model_before_all_have_signed(approved, refused, relay):
    async def early(send, name, task):
        if task.run.step != RunStep.PUBLISH:
            return await send(task)
        fetch = attrs.evolve(task, run=RunStep(task.run.run, RunStep.FETCH))
        return await send(fetch) if name == "A" else Answer()

    approved(job={"rounds": 1})
    relay(early)
    refused("no such file to release", by="A")


@pytest.mark.slow
def test_the_server_holds_no_summed_update(hospitals, approved, run, monkeypatch):
    totals, unpack, path = [], words.unpack, approved(outputs={"models": [3]})
    monkeypatch.setattr(
        words, "unpack", lambda total, out: (totals.append(total), unpack(total, out))
    )
    simulated(hospitals, path)
    wanted = np.unique(totals)
    # A masked word is stored with each site's lower bound taken off.
    wanted = np.concatenate([wanted, wanted + len(SITES) * summing.LARGEST_WORD])

    def found():
        with recording(monkeypatch) as held:
            run()
        held = b"".join(held)
        views = (np.frombuffer(held, np.int64, (len(held) - at) // 8, at) for at in range(8))
        return sum(np.isin(wanted, view).sum() for view in views)

    assert len(wanted) > 3 * 2 * 2900
    assert found() == 0
    approved(job={"title": "The control"})
    with switched_off(hospitals, "masks"):
        assert found() >= len(wanted) / 2


class KilledError(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("party", ["server", "B", "keyholder2"])
def test_a_job_resumes_after_a_party_is_killed(hospitals, approved, relay, run, party):
    """In the second round, once A has the total and has trained on, and before B has it."""
    path, sums, ahead = (
        approved(job={"local": ["bias"]}, optimizer={"kind": "adam"}),
        [],
        asyncio.Event(),
    )

    async def interrupt(send, name, task):
        sums.extend([task.call] if task.call and task.call not in sums else [])
        if sums[FIRST_UPDATE + 2 :][:1] == [task.call] and opens_a_total(name, task):
            if name == "A":
                answer = await send(task)
                ahead.set()
                return answer
            await ahead.wait()
            if party in hospitals.processes:
                hospitals.kill(party)
            raise KilledError
        return await send(task)

    relay(interrupt)
    with pytest.raises(KilledError):
        run()
    assert [hospitals.events(site).count("trained") for site in SITES] == [3, 2, 2]
    if party != "server":
        hospitals.restart(party)
    content, _ = hospitals.run(path)
    assert [hospitals.events(site).count("trained") for site in SITES] == [0, 1, 1]
    assert {**simulated(hospitals, path)[0], "signed": content["signed"]} == content
    [kept] = hospitals.kit("B").glob(f"state/jobs/{content['job']}/*/site-model.npz")
    assert np.load(kept)["bias"].any()


@pytest.mark.slow
def test_a_job_that_is_run_again_gives_no_second_model(hospitals, approved):
    """Its training is random, so each new model would tell the analyst more."""
    path = approved(job={"seed": None}, config={"noise": 0.1})
    first, second = (hospitals.run(path)[0] for _ in range(2))
    assert first["signed"]["figures"] == second["signed"]["figures"]
    assert hospitals.events("C").count("trained") == 3
    shutil.rmtree(hospitals.kit("C") / "state/jobs" / first["job"])
    with pytest.raises(fc.ExecutionError, match="lost its checkpoints .* B has 4, C has 0"):
        hospitals.run(path)


@pytest.mark.slow
def test_sites_that_start_from_different_weights_stop_before_they_train(hospitals, approved, run):
    approved(CODE.replace("random.normal(0, 0.1", "np.random.default_rng().normal(0, 0.1"))
    with pytest.raises(fc.ExecutionError, match="different starting weights"):
        run()
    approved(CODE.replace("random.normal(0, 0.1", "np.random.default_rng(1).normal(0, 0.1"))
    with pytest.raises(fc.ExecutionError, match="At A, B, C, the code starts from other weights"):
        run()
    assert "trained" not in hospitals.events("A")


@pytest.mark.slow
def test_a_failure_logs_its_line_and_none_of_the_data(hospitals, approved, run):
    approved(CODE.replace('note("trained")', "int(f\"patient {data['y'][0]}\")"))
    with pytest.raises(fc.ExecutionError, match="declined"):
        run()
    reasons = {
        hospitals.audit(site, "declined")[-1]["reason"]
        for site in SITES
        if hospitals.audit(site, "declined")
    }
    assert "The job failed at lines.py:32 with ValueError." in reasons


@pytest.mark.slow
def test_a_site_with_an_open_policy_still_needs_to_approve_and_new_data_start_anew(tmp_path):
    with Clinics(tmp_path) as clinics:
        clinics.set_policy(*SITES, require_approval=False)
        clinics.start_parties()
        path = write_job(tmp_path / "job", job={"rounds": 1})
        with pytest.raises(fc.ExecutionError, match="yet to approve the job: A, B, C"):
            clinics.run(path)
        assert clinics.run(clinics.approve(path), sums="bfv")[0]["history"][0]["num_examples"] == 51
        np.savez(clinics.files["C"], **support.rows_of(3))
        with pytest.raises(fc.ExecutionError, match="C has changed its data"):
            clinics.run(path)
        clinics.at("C", "approve", path)
        with pytest.raises(fc.ExecutionError, match="A must approve the job again"):
            clinics.run(path)
        assert clinics.run(clinics.approve(path))[0]["history"][0]["num_examples"] == 58
