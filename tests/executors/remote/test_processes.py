"""Four sites and a key holder, each a process, through calls and then through faults."""

import asyncio
import json
import runpy
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.executors.remote.proxies import KeyHolderProxy, SiteProxy
from fedcomp.executors.remote.transport import framing
from fedcomp.executors.remote.transport.hub import Hub
from fedcomp.executors.remote.trust.kit import Kit
from tests.deployment import PATIENCE, ROOT, Deployment, environment, wait_until
from tests.executors.remote import programs
from tests.executors.remote.programs import VALUES, expected, sum_after, total

HEART = ROOT.parent / "shared" / "data" / "heart"
HOSPITALS = dict(zip(VALUES, ("cleveland", "hungarian", "switzerland", "va"), strict=True))
READINGS = dict(zip(VALUES, (68.0, 71.5, 75.0, 70.0), strict=True))
X = fc.SiteData("x")
FOREVER = 3_600_000


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    data = programs.write_values(folder)
    for site, own in data.items():
        own["reading"] = folder / f"{site}.csv"
        own["reading"].write_text(f"{READINGS[site]}\n")
        if HEART.exists():
            own["heart"] = HEART / f"processed.{HOSPITALS[site]}.data"
    with Deployment(folder, VALUES) as deployment:
        deployment.marker = folder / "marker"
        deployment.set_policy(*VALUES, python_functions=programs.LISTED)
        deployment.start_all(data, env={"MARKER": str(deployment.marker)})
        yield deployment


@pytest.fixture
def deployment(running):
    """Every party is running, whatever the last test did to it."""
    running.restart(*({"keyholder", *VALUES} - {*running.processes}))
    running.marker.unlink(missing_ok=True)
    return running


@pytest.fixture
def context(deployment):
    with deployment.context(fc.fhe_pipeline()) as context:
        yield context


def without(site, call):
    """Returns the result of a call that must name `site` as its one dropout, and the reason."""
    with pytest.warns(fc.DropoutWarning) as caught:
        result = call()
    [warning] = [each.message for each in caught if each.category is fc.DropoutWarning]
    assert warning.clients == (site,)
    return result, str(warning)


def once_marked(deployment, action):
    """Does `action` in the background, once a site's function is running."""

    def wait_and_act():
        wait_until(deployment.marker.exists, "no site ran the function")
        action()

    thread = threading.Thread(target=wait_and_act)
    thread.start()
    return thread


def test_a_sum_is_exact_and_recorded_as_encrypted(context):
    with fc.record() as transcript:
        assert total(X) == expected()
    assert sorted(m.sender for m in transcript if m.sender in VALUES) == [*VALUES]
    assert all(message.encrypted for message in transcript)


@pytest.mark.skipif(not HEART.exists(), reason="the heart files are not here")
def test_the_heart_files_give_the_pooled_answers(deployment, tmp_path):
    names = [
        "age",
        "sex",
        "cp",
        "trestbps",
        "chol",
        "fbs",
        "restecg",
        "thalach",
        "exang",
        "oldpeak",
        "slope",
        "ca",
        "thal",
        "num",
    ]
    schema = tmp_path / "schema.toml"
    schema.write_text(f"names = {json.dumps(names)}")
    command = ["stats", "--kit", deployment.kit("server"), "--data", "heart", "--schema", schema]
    done = subprocess.run(
        [sys.executable, "-m", "fedcomp", *map(str, command), "--json"],
        capture_output=True,
        text=True,
        env=environment(),
    )
    assert done.returncode == 0, done.stderr
    columns = json.loads(done.stdout)["columns"]
    pooled = {
        "age": (920, 53.510870, 9.424685),
        "trestbps": (861, 132.132404, 19.066070),
        "chol": (890, 199.130337, 110.780810),
        "oldpeak": (858, 0.878788, 1.091226),
    }
    for name, figures in pooled.items():
        found = [columns[name][key] for key in ("count", "mean", "std")]
        assert found == pytest.approx(figures, abs=1e-6)


def test_the_hidden_threshold_example_runs(deployment):
    example = runpy.run_path(str(ROOT / "examples" / "hidden_threshold.py"))
    with deployment.context(fc.fhe_pipeline(example["policy"])), fc.record() as transcript:
        assert example["count_over"](fc.SiteData("reading"), 70.0) == 2
    assert all(m.encrypted for m in transcript if {m.sender, m.receiver} & {*VALUES})
    assert deployment.audit("keyholder", "opened")[-1]["scheme"] == "TFHE"


def test_a_hidden_sum_goes_sealed_to_the_sites(deployment):
    policy = fc.Encryption(hide_sums=True)
    with deployment.context(fc.fhe_pipeline(policy)), fc.record() as transcript:
        assert programs.total_of_gaps(X) == 3 * expected()
    assert all(message.encrypted for message in transcript)
    opened = [m.round for m in transcript if "masked sum" in m.contents]
    assert opened == [2]


def test_the_server_receives_no_value_key_or_error_text(deployment, context, monkeypatch):
    received = bytearray()
    original = framing.expect

    def recording(frame, kind):
        frame = original(frame, kind)
        received.extend(frame.chunk or frame.SerializeToString())
        return frame

    monkeypatch.setattr(framing, "expect", recording)
    result, reason = without("B", lambda: sum_after(programs.raise_at)(X, VALUES["B"], 0))
    assert result == expected("A", "C", "D")
    assert reason == "The result leaves out B. B declined; its own log says why."
    assert f"KeyError at {programs.__file__}" in deployment.log("B")
    assert programs.SECRET_TEXT in deployment.audit("B", "declined")[-1]["reason"]

    secrets = [programs.SECRET_TEXT.encode(), b"KeyError", b"programs.py", b"PRIVATE KEY"]
    for value in VALUES.values():
        secrets += [np.int64(value).tobytes(), np.float64(value).tobytes(), b"%d" % value]
    for name in ("keyholder", *VALUES):
        keys = Kit.load(deployment.kit(name), "site" if name in VALUES else name).keys
        secrets += [keys.signing.private_bytes_raw(), keys.unsealing.private_bytes_raw()]
        secrets.append(keys.tls.private_numbers().private_value.to_bytes(32))
    assert received.count(b"FCBFV") == 5  # The public key, three uploads and the masked sum.
    assert [secret for secret in secrets if secret in received] == []


def test_a_wrong_structure_is_explained_at_the_site_alone(deployment, context):
    result, _ = without("C", lambda: sum_after(programs.misshape_at)(X, VALUES["C"], 0))
    assert result == expected("A", "B", "D")
    assert "should be int64, but is one of shape [2]" in deployment.log("C")


def test_an_unlisted_function_is_refused_and_never_run(deployment, context):
    with pytest.raises(fc.CohortError, match="A declined"):
        sum_after(programs.unlisted)(X, VALUES["A"], 0)
    assert "programs:unlisted', which is not in python_functions" in deployment.log("A")
    assert not deployment.marker.exists()


def test_a_plan_in_the_clear_is_refused_whatever_the_analyst_allows(deployment):
    released = len(deployment.audit("A", "released"))
    lenient = fc.fhe_pipeline(fc.Encryption(allow_clear=["federated_max"]))
    for compiler, computation in ((None, total), (lenient, programs.largest)):
        with deployment.context(compiler), pytest.raises(fc.CohortError, match="A declined"):
            computation(X)
        assert "allow_clear is false" in deployment.audit("A")[-1]["reason"]
    assert len(deployment.audit("A", "released")) == released


def test_a_site_that_holds_the_gil_past_the_keepalive_stays_in(deployment):
    with deployment.context(fc.fhe_pipeline(), keepalive=0.5):
        assert sum_after(programs.hold_gil_at)(X, VALUES["A"], 2500) == expected()


def test_a_frozen_site_is_dropped_by_the_keepalive(deployment):
    with deployment.context(fc.fhe_pipeline(), keepalive=0.7):
        assert total(X) == expected()
        deployment.processes["D"].send_signal(signal.SIGSTOP)
        try:
            result, reason = without("D", lambda: total(X))
        finally:
            deployment.processes["D"].send_signal(signal.SIGCONT)
        assert result == expected("A", "B", "C")
        assert "D lost its connection" in reason
        assert total(X) == expected()


def test_a_hung_site_is_left_out_and_its_late_reply_enters_no_later_call(deployment):
    with deployment.context(fc.fhe_pipeline(), timeout=2):
        result, reason = without("B", lambda: sum_after(programs.sleep_at)(X, VALUES["B"], 2300))
        assert result == expected("A", "C", "D")
        assert "B did not answer within 2 seconds" in reason
        kept = programs.doubled(X)
        deadline = time.monotonic() + 0.6  # B's function returns meanwhile.
        while time.monotonic() < deadline:
            assert total(kept) == 2 * expected()


def test_cancelling_a_call_reaches_the_site(deployment, context):
    async def cancel_midway():
        slow = sum_after(programs.sleep_at)
        call = asyncio.create_task(context.run(slow, X, VALUES["C"], 1500))
        await asyncio.to_thread(wait_until, deployment.marker.exists, "C never began")
        call.cancel()
        await asyncio.wait([call])

    opened = len(deployment.audit("keyholder", "opened"))
    asyncio.run(cancel_midway())
    deployment.wait_for_log("C", "The server cancelled call")
    assert total(X) == expected()
    assert len(deployment.audit("keyholder", "opened")) == opened + 1


def test_a_site_killed_before_its_upload_is_left_out_and_rejoins(deployment, context):
    killer = once_marked(deployment, lambda: deployment.kill("A"))
    result, reason = without("A", lambda: sum_after(programs.sleep_at)(X, VALUES["A"], FOREVER))
    killer.join()
    assert result == expected("B", "C", "D")
    assert "A lost its connection" in reason
    deployment.restart("A")
    assert total(X) == expected()


def test_a_site_killed_during_its_upload_is_not_counted(deployment, context, monkeypatch):
    original, chunks = Hub._talk, []

    class KillsMidway:
        def __init__(self, stream):
            self.write, self._read = stream.write, stream.read

        async def read(self):
            frame = await self._read()
            chunks.append(getattr(frame, "chunk", b""))
            if len(chunks) == 3:
                deployment.kill("B")
                await asyncio.sleep(PATIENCE)  # Until the server notices.
            return frame

    async def talk(self, job, *rest):
        if job.name == "B":
            stream, job.stream = await job.stream, asyncio.Future()
            job.stream.set_result(KillsMidway(stream))
        return await original(self, job, *rest)

    monkeypatch.setattr(Hub, "_talk", talk)
    result, reason = without("B", lambda: programs.wide_total(X))
    np.testing.assert_array_equal(result, np.full(programs.WIDE, expected("A", "C", "D")))
    assert "B lost its connection" in reason
    assert 0 < len(b"".join(chunks)) < deployment.audit("B", "released")[-1]["encrypted_bytes"]


def test_a_site_killed_after_its_upload_is_counted(deployment, context, monkeypatch):
    kill_after_upload(deployment, monkeypatch, "C")
    assert total(X) == expected()
    assert "C" not in deployment.processes


def test_a_site_lost_after_the_first_round_fails_the_call(deployment, context, monkeypatch):
    kill_after_upload(deployment, monkeypatch, "D")
    opened = len(deployment.audit("keyholder", "opened"))
    with pytest.raises(fc.DropoutError, match="earlier aggregates hold D's values"):
        programs.total_of_gaps(X)
    assert len(deployment.audit("keyholder", "opened")) == opened + 1


def kill_after_upload(deployment, monkeypatch, site):
    original = SiteProxy.execute

    async def execute(self, request):
        reply = await original(self, request)
        if self.name == site:
            deployment.kill(site)
        return reply

    monkeypatch.setattr(SiteProxy, "execute", execute)


def test_a_killed_key_holder_fails_the_call_and_a_new_one_serves(deployment, monkeypatch):
    original = KeyHolderProxy.execute

    async def execute(self, request):
        if request.round == 1:
            deployment.kill("keyholder")
        return await original(self, request)

    with deployment.context(fc.fhe_pipeline()):
        with monkeypatch.context() as patch:
            patch.setattr(KeyHolderProxy, "execute", execute)
            with pytest.raises(fc.ExecutionError, match="keyholder lost its connection"):
                total(X)
        deployment.restart("keyholder")
        assert total(X) == expected()


_SERVER = """
import sys
import fedcomp as fc
from tests.executors.remote.programs import VALUES, sleep_at, sum_after

fc.set_default_context(fc.remote_context(sys.argv[1], fc.fhe_pipeline()))
print(sum_after(sleep_at)(fc.SiteData("x"), VALUES["B"], int(sys.argv[2])))
"""


def test_a_killed_server_can_be_run_again(deployment):
    command = [sys.executable, "-c", _SERVER, str(deployment.kit("server"))]
    with subprocess.Popen([*command, "1000"], env=environment()) as first:
        try:
            wait_until(deployment.marker.exists, "B never began")
        finally:
            first.kill()
    again = subprocess.run([*command, "0"], env=environment(), capture_output=True, timeout=120)
    assert (again.returncode, int(again.stdout)) == (0, expected())
    assert b"Traceback" not in again.stderr


def test_a_restarted_site_has_lost_its_results_and_is_named(deployment, context):
    kept = programs.doubled(X)
    deployment.restart("B")
    result, _ = without("B", lambda: total(kept))
    assert result == 2 * expected("A", "C", "D")
    assert "holds no result named" in deployment.log("B")


def test_sigterm_stops_every_party_cleanly_even_at_work(deployment, context):
    codes = {}
    stopper = once_marked(deployment, lambda: codes.update(deployment.stop()))
    with pytest.raises((fc.ExecutionError, fc.CohortError)):
        sum_after(programs.sleep_at)(X, VALUES["A"], FOREVER)
    stopper.join()
    assert codes == dict.fromkeys(["keyholder", *VALUES], 0)
    for name in codes:
        assert deployment.audit(name)[-1]["event"] == "stopped"
        assert "Traceback" not in deployment.log(name)
