"""Four sites and a key holder, each a process, through calls and then through faults."""

import asyncio
import json
import runpy
import signal
import subprocess
import sys
import threading

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.deployment.proxies import KeyHolderProxy, SiteProxy
from fedcomp.deployment.transport.hub import Hub
from fedcomp.deployment.trust.kit import Kit
from fedcomp.plans.frame import Frame
from fedcomp.plans.party import Party
from fedcomp.plans.roles import Role
from fedcomp.protocols import sealed, tfhe_map
from fedcomp.wire.schema import transport_pb2 as pb
from tests.deployment import programs
from tests.deployment.harness import PATIENCE, ROOT, Deployment, environment, wait_until
from tests.deployment.programs import VALUES, expected, sum_after, total
from tests.deployment.timing import hurry

pytestmark = pytest.mark.slow

HEART = ROOT.parent / "shared" / "data" / "heart"
HOSPITALS = dict(zip(VALUES, ("cleveland", "hungarian", "switzerland", "va"), strict=True))
READINGS = dict(zip(VALUES, (68.0, 71.5, 75.0, 70.0), strict=True))
X = fc.SiteData("x")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    data = programs.write_values(folder)
    for site, own in data.items():
        own["reading"] = folder / f"{site}.csv"
        own["reading"].write_text(f"{READINGS[site]}\n")
        own["ages"] = folder / f"{site}-ages.csv"
        own["ages"].write_text("age\n" + "50\n" * (4 if site == "D" else 5))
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
    yield running
    running.marker.unlink(missing_ok=True)


@pytest.fixture
def context(deployment):
    with deployment.context(fc.fhe_pipeline()) as context:
        yield context


@pytest.fixture
def received(monkeypatch):
    """Every message that gRPC hands the server, with its metadata."""
    messages, join, work = [], Hub.Join, Hub.Work

    class Recording:
        def __init__(self, context):
            self._context = context
            messages.append(repr(context.invocation_metadata()).encode())

        def __getattr__(self, name):
            return getattr(self._context, name)

        async def read(self):
            if isinstance(frame := await self._context.read(), pb.Frame):
                messages.append(frame.chunk or frame.SerializeToString())
            return frame

    async def recording_join(self, hello, context):
        messages.append(hello.SerializeToString())
        await join(self, hello, Recording(context))

    async def recording_work(self, frames, context):
        await work(self, frames, Recording(context))

    monkeypatch.setattr(Hub, "Join", recording_join)
    monkeypatch.setattr(Hub, "Work", recording_work)
    return messages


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
    names = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
    schema = tmp_path / "schema.toml"
    schema.write_text(f"names = {json.dumps(names.split())}")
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


def test_the_hidden_threshold_example_runs_and_its_key_crosses_sealed(
    deployment, received, monkeypatch
):
    original, requests = SiteProxy.execute, {}

    def execute(self, request):
        requests[self.name] = request
        return original(self, request)

    monkeypatch.setattr(SiteProxy, "execute", execute)
    example = runpy.run_path(str(ROOT / "examples" / "hidden_threshold.py"))
    for scheme in ("BFV inner products", "TFHE"):
        policy = attrs.evolve(example["policy"], separate_maps=scheme != "TFHE")
        with deployment.context(fc.fhe_pipeline(policy)), fc.record() as transcript:
            assert example["count_over"](fc.SiteData("reading"), 70.0) == 2
        assert all(m.encrypted for m in transcript if {m.sender, m.receiver} & {*VALUES})
        assert deployment.audit("keyholder", "opened")[-1]["scheme"] == scheme

    kit, request = Kit.load(deployment.kit("A"), "site"), requests["A"]
    site = Party("A", Role.CLIENT, None, None, kit.identity, kit.roster.members)
    [action] = [
        a for _, _, a in request.call.plan.actions() if a.command.name == "unseal_circuit_key"
    ]
    frame = Frame(site, request.call, request.round, action)
    box, grant = (request.values[ref.id] for ref in action.args)
    [secret] = sealed.unseal(frame, tfhe_map._purpose(frame, action.target), box, grant)
    # A tag and a SHA-256 come first, and the specs' JSON last.
    seed, everything = secret[4 + 32 : secret.index(b'{"circuit"')], b"".join(received)
    assert len(seed) == 32
    assert box.parts[0] in everything
    assert seed not in everything


def test_an_encrypted_maps_results_go_back_to_their_own_sites(deployment):
    readings = fc.FederatedType(np.float32, fc.CLIENTS)
    shift = fc.numpy_computation(lambda value: value - np.float32(60))
    multiply = fc.numpy_computation(lambda left, right: left * right)

    @fc.federated_computation(readings)
    def shifted(values):
        return fc.federated_map(shift, values)

    @fc.federated_computation(readings, readings)
    def dot(left, right):
        return fc.federated_sum(fc.federated_map(multiply, (left, right)))

    policy = fc.Encryption(maps="all", bounds={"values": fc.Bounds(64, 79.5, step=0.5)})
    under_fhe, summed = fc.fhe_pipeline(policy), fc.fhe_pipeline()
    with deployment.context(lambda c: (under_fhe if c == shifted else summed)(c)) as context:
        assert tfhe_map.decrypt_at_client in context.plan(shifted).commands
        found = dot(shifted(fc.SiteData("reading")), fc.SiteData("reading"))
    assert found == sum((value - 60) * value for value in READINGS.values())


def test_a_site_with_too_few_rows_declines_without_saying_so(deployment, context):
    rows = fc.to_type({"age": fc.TensorType(np.float64, [None])})
    add_up = fc.numpy_computation(lambda table: table["age"].sum())

    @fc.federated_computation(fc.FederatedType(rows, fc.CLIENTS))
    def years(tables):
        return fc.federated_sum(fc.federated_map(add_up, tables))

    result, reason = without("D", lambda: years(fc.SiteData("ages")))
    assert (result, "rows" in reason) == (3 * 5 * 50, False)
    assert "min_rows of 5" in deployment.log("D")


def test_a_hidden_sum_goes_sealed_to_the_sites(deployment):
    policy = fc.Encryption(hide_sums=True)
    with deployment.context(fc.fhe_pipeline(policy)), fc.record() as transcript:
        assert programs.total_of_gaps(X) == 3 * expected()
    assert all(message.encrypted for message in transcript)
    opened = [m.round for m in transcript if "masked sum" in m.contents]
    assert opened == [2]


def test_the_server_receives_no_value_key_or_error_text(deployment, context, received):
    with fc.record() as transcript:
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
    everything = b"".join(received)
    assert [secret for secret in secrets if secret in everything] == []
    # The public keys of this call and the next, three uploads and the masked sum leave no room
    # for a secret key of BFV.
    assert everything.count(b"FCBFV") == 6
    sent = [m for m in transcript if m.receiver == "server"]
    assert 0 < len(everything) - sum(m.nbytes for m in (*sent, sent[0])) < 4096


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
    with deployment.context(fc.fhe_pipeline(), keepalive=3):
        assert sum_after(programs.hold_gil_at)(X, VALUES["A"], 7000) == expected()


def test_a_frozen_site_is_dropped_by_the_keepalive(deployment):
    with deployment.context(fc.fhe_pipeline(), keepalive=3):
        assert total(X) == expected()
        deployment.processes["D"].send_signal(signal.SIGSTOP)
        try:
            result, reason = without("D", lambda: total(X))
        finally:
            deployment.processes["D"].send_signal(signal.SIGCONT)
        assert result == expected("A", "B", "C")
        assert "D lost its connection" in reason
        assert total(X) == expected()


def test_a_hung_site_is_left_out_and_its_late_reply_enters_no_later_call(
    deployment, context, monkeypatch
):
    averaged = sum_after(programs.hang_at, programs.mean)
    assert averaged(X, 0, 0) == expected() / 4
    with monkeypatch.context() as patch:
        hurry(patch, "B", timeout=1)
        result, reason = without("B", lambda: averaged(X, VALUES["B"], 0))
        assert result == expected("A", "C", "D") / 3
        assert "B did not answer within 1 seconds" in reason
        with pytest.raises(fc.CohortError, match=r"(?s)at least 3.*B did not answer"):
            averaged(fc.SiteData("x", sites=["A", "B", "C"]), VALUES["B"], 0)
    kept, original = programs.doubled(X), SiteProxy.execute

    def execute(self, request):
        deployment.marker.unlink(missing_ok=True)  # So B's function returns during this call.
        return original(self, request)

    monkeypatch.setattr(SiteProxy, "execute", execute)
    assert averaged(kept, 0, 0) == 2 * expected() / 4


def test_cancelling_a_call_reaches_the_site(deployment, context):
    async def cancel_midway():
        slow = sum_after(programs.hang_at)
        call = asyncio.create_task(context.run(slow, X, VALUES["C"], 0))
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
    result, reason = without("A", lambda: sum_after(programs.hang_at)(X, VALUES["A"], 0))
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
from tests.deployment.programs import hang_at, sum_after

fc.set_default_context(fc.remote_context(sys.argv[1], fc.fhe_pipeline()))
print(sum_after(hang_at)(fc.SiteData("x"), int(sys.argv[2]), 0))
"""


def test_a_killed_server_can_be_run_again(deployment):
    command = [sys.executable, "-c", _SERVER, str(deployment.kit("server"))]
    with subprocess.Popen([*command, str(VALUES["B"])], env=environment()) as first:
        try:
            wait_until(deployment.marker.exists, "B never began")
        finally:
            first.kill()
    deployment.marker.unlink()
    again = subprocess.run(
        [*command, "0"], env=environment(), capture_output=True, timeout=PATIENCE
    )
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
        sum_after(programs.hang_at)(X, VALUES["A"], 0)
    stopper.join()
    assert codes == dict.fromkeys(["keyholder", *VALUES], 0)
    for name in codes:
        assert deployment.audit(name)[-1]["event"] == "stopped"
        assert "Traceback" not in deployment.log(name)
