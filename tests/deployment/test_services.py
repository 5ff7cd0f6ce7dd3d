"""What a site and the key holder do with tasks that no honest server would send."""

import asyncio
import secrets
import sys
import threading
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.compiler.lower import lower
from fedcomp.deployment.messages import Refusal, Task
from fedcomp.deployment.parties import review, vetting
from fedcomp.deployment.parties import site as site_module
from fedcomp.deployment.proxies import TaskSender
from fedcomp.deployment.trust import kept
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.kit import AUDIT_LOG
from fedcomp.deployment.trust.policy import KeyHolderPolicy, SitePolicy
from fedcomp.executors.threads import run_blocking
from fedcomp.local.composite import Routine
from fedcomp.local.python import PythonProgram
from fedcomp.plans import basic
from fedcomp.plans.payloads import Bundle, Opaque
from fedcomp.plans.plan import Action, Placeholder, Ref, Round
from fedcomp.plans.roles import Phase, Role
from fedcomp.protocols.clear import CLEAR
from fedcomp.wire import encode_plan
from tests.deployment import programs
from tests.deployment.harness import PATIENCE
from tests.deployment.programs import doubled, expected, total

X = fc.SiteData("x")
INT64 = fc.TensorType(np.int64)
COMMANDS = {command.name: command for command in (*basic.COMMANDS, *CLEAR.commands)}
LENIENT = SitePolicy(allow_clear=True, encrypted_maps=True, min_clients=1)


def view(computation, role=Role.CLIENT, **policy):
    return lower(fc.fhe_pipeline(fc.Encryption(**policy))(computation)).views[role]


def edited(plan, change, number=1, phase=Phase.CLIENTS):
    """`change` maps one phase's list of actions to another."""
    phases = list(plan.rounds[number].phases)
    phases[phase] = tuple(change(list(phases[phase])))
    rounds = (*plan.rounds[:number], Round(tuple(phases)), *plan.rounds[number + 1 :])
    return attrs.evolve(plan, rounds=rounds)


def check_keyholder_plan(plan):
    vetting.check_keyholder_plan(plan, KeyHolderPolicy())


def result_of(plan, command, index=0):
    return Ref(next(a for _, _, a in plan.actions() if a.command.name == command).results[index])


def step(command, target, *args, results=("extra",), **kwargs):
    return Action(COMMANDS[command], target, args, tuple(kwargs.items()), results)


def running(program):
    """A site's plan that runs `program` on its data and keeps the result."""

    def swap(actions):
        return [attrs.evolve(a, target=program) if a.command.name == "run" else a for a in actions]

    return edited(view(doubled), swap)


def first_task(plan, data=X, **changes):
    task = Task(secrets.token_hex(16), 1, encode_plan(plan), {"input0": data}, invited=4)
    return attrs.evolve(task, **changes)


def refusal_of(parties, name, task):
    """Returns the reason in the party's own log."""
    answer = run_blocking(parties.services[name].handle(task))
    assert answer.refusal
    assert (answer.values, answer.receipt, answer.description) == ({}, None, None)
    assert name == "keyholder" or answer.refusal is Refusal.DECLINED
    return parties.audit(name)[-1]["reason"]


@pytest.fixture
def site(parties):
    return parties.service("A")


@fc.federated_computation(programs.at_clients, programs.at_server)
def count_over(values, limit):
    over = fc.numpy_computation(lambda value, limit: (value > limit).astype(np.int32))
    return fc.federated_sum(fc.federated_map(over, (values, fc.federated_broadcast(limit))))


def circuit_view(role):
    bounds = dict.fromkeys(["values", "limit"], fc.Bounds(0, 7))
    return view(count_over, role, hide_from_clients=["limit"], bounds=bounds, separate_maps=False)


def test_data_cannot_pass_for_a_ciphertext():
    plan = view(total)
    vetting.check_site_plan(plan, SitePolicy())
    data, upload = result_of(plan, "load"), result_of(plan, "encrypt_sum")
    identity = Routine((INT64,), (), (), (0,))
    tricks = {
        "sends no ciphertext, but int64": [step("send", "ciphertext", data)],
        "Only load takes a placeholder": [step("send", "ciphertext", Placeholder(0))],
        "defined twice": [step("run", identity, data, results=(upload.id,))],
        "keyword arguments": [step("send", "ciphertext", upload, also=data)],
        "no such command": [step("start_clear_sum", INT64)],
        "No such thing is sent": [step("receive", "ciphertext")],
    }
    for reason, extra in tricks.items():
        with pytest.raises(fc.FormatError, match=reason):
            vetting.check_site_plan(edited(plan, lambda a, e=extra: a + e), SitePolicy())
    with pytest.raises(fc.PrivacyError, match="in the clear"):
        vetting.check_site_plan(
            edited(plan, lambda a: [*a, step("send", INT64, data)]), SitePolicy()
        )


def test_a_site_cannot_be_made_to_echo_a_ciphertext():
    echo = [step("receive", "ciphertext", results=("got",)), step("send", "ciphertext", Ref("got"))]
    with pytest.raises(fc.FormatError, match="send a received ciphertext"):
        vetting.check_site_plan(edited(circuit_view(Role.CLIENT), lambda a: a + echo), LENIENT)


def test_no_policy_lets_a_key_or_a_hidden_sum_out():
    circuit, hidden = circuit_view(Role.CLIENT), view(programs.total_of_gaps, hide_sums=True)
    vetting.check_site_plan(circuit, LENIENT)
    vetting.check_site_plan(hidden, LENIENT)
    key, identity = result_of(circuit, "unseal_circuit_key"), Routine((INT64,), (), (), (0,))
    for extra in (step("send", INT64, key), step("run", identity, key)):
        with pytest.raises(fc.FormatError, match="secret key"):
            vetting.check_site_plan(edited(circuit, lambda a, e=extra: [*a, e]), LENIENT)
    leak = step("send", "ciphertext", result_of(hidden, "unseal_sum"))
    with pytest.raises(fc.FormatError, match="but a masked sum"):
        vetting.check_site_plan(edited(hidden, lambda a: [*a, leak], 2), LENIENT)
    with pytest.raises(fc.PrivacyError, match="encrypted_maps is false"):
        vetting.check_site_plan(circuit, SitePolicy())
    with pytest.raises(fc.FormatError, match="steps of the"):
        vetting.check_site_plan(lower(fc.fhe_pipeline()(total)), LENIENT)


def test_the_key_holder_sends_no_key_and_opens_only_sums_and_each_once():
    plan, circuit = view(total, Role.KEYHOLDER), circuit_view(Role.KEYHOLDER)
    check_keyholder_plan(plan)
    check_keyholder_plan(circuit)
    leak = step("send", "public key", result_of(plan, "make_sum_key"))
    with pytest.raises(fc.FormatError, match="but a secret key"):
        check_keyholder_plan(edited(plan, lambda a: [*a, leak], 0, Phase.KEYHOLDER))
    [opening] = [a for _, _, a in plan.actions() if a.command.name == "open_sum"]
    again = attrs.evolve(opening, results=("extra",))
    with pytest.raises(fc.FormatError, match="twice"):
        check_keyholder_plan(edited(plan, lambda a: [*a, again], 1, Phase.KEYHOLDER))

    def unsummed(actions):
        for action in actions:
            if hasattr(action.target, "spec"):
                spec = attrs.evolve(action.target.spec, sum_dtypes=None)
                action = attrs.evolve(action, target=attrs.evolve(action.target, spec=spec))
            yield action

    for number in (0, 1):
        circuit = edited(circuit, unsummed, number, Phase.KEYHOLDER)
    with pytest.raises(fc.FormatError, match="one site's result"):
        check_keyholder_plan(circuit)


def test_an_unlisted_function_is_refused_before_its_import(parties, site, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("def f(x):\n    return x\n")
    monkeypatch.syspath_prepend(tmp_path)
    function = PythonProgram("never_imported:f", 0, fc.StructType([INT64]), INT64)
    for program in (function, Routine((INT64,), (), ((function, (0,)),), (1,))):
        assert "not in python_functions" in refusal_of(parties, "A", first_task(running(program)))
    assert "never_imported" not in sys.modules


def test_a_graph_that_reads_a_file_is_refused_and_one_that_computes_runs(parties, site, tmp_path):
    tf = pytest.importorskip("tensorflow")
    (tmp_path / "private.txt").write_text("12345")

    def program_of(function):
        graph = fc.tf_computation(np.int64)(function)
        mapped = fc.federated_computation(programs.at_clients)(lambda x: fc.federated_map(graph, x))
        return view(mapped)

    honest = program_of(lambda x: x * 3)
    reader = program_of(
        lambda x: x + tf.strings.to_number(tf.io.read_file(str(tmp_path / "private.txt")), tf.int64)
    )
    task = first_task(honest)
    assert not run_blocking(site.handle(task)).refusal
    assert site.results.read(f"{task.call}/0", INT64) == [3 * programs.VALUES["A"]]
    assert "ReadFile" in refusal_of(parties, "A", first_task(reader))
    assert len(parties.audit("A", "accepted")) == 1


def test_names_resolve_to_registered_data_and_results_only(parties, site, tmp_path):
    np.save(tmp_path / "other.npy", np.int64(5))
    for name in (str(tmp_path / "other.npy"), "other.npy", "../keys.pem", "x/0"):
        assert "holds no" in refusal_of(parties, "A", first_task(view(doubled), fc.SiteData(name)))
    assert site.results.names == []


def test_a_result_cannot_shadow_a_data_set_or_replace_a_result(parties, site):
    assert "32 hexadecimal" in refusal_of(parties, "A", first_task(view(doubled), call="x"))
    task = first_task(view(doubled))
    assert not run_blocking(site.handle(task)).refusal
    again = attrs.evolve(task, values={"input0": fc.SiteData(f"{task.call}/0")})
    assert "begun already" in refusal_of(parties, "A", again)
    run_blocking(site.release("x"))
    assert site.results.read("x", INT64) == [programs.VALUES["A"]]
    assert site.results.read(f"{task.call}/0", INT64) == [2 * programs.VALUES["A"]]
    parties.stop("A")
    parties.service("A")
    assert "begun already" in refusal_of(parties, "A", task)


def test_the_server_cannot_stand_in_for_a_sites_data(parties, site):
    """Zeros for all sites but one would turn any approved sum into that site's value."""
    zero = Bundle([np.array(0, np.int64)])
    assert "in place of this site's" in refusal_of(parties, "A", first_task(view(doubled), zero))
    assert parties.audit("A", "accepted") == []


def test_a_site_that_may_send_in_the_clear_decrypts_no_circuits_result():
    """All sites share a circuit's key, so the result could be another site's upload."""
    plan = view(doubled, maps="all", bounds={"values": fc.Bounds(0, 7)})
    vetting.check_site_plan(plan, attrs.evolve(LENIENT, allow_clear=False))
    with pytest.raises(fc.PrivacyError, match="another site's value"):
        vetting.check_site_plan(plan, LENIENT)


def test_a_misstated_cohort_is_refused(parties, site):
    assert "roster has 4" in refusal_of(parties, "A", first_task(view(total), invited=2**20))
    assert "min_clients is 3" in refusal_of(parties, "A", first_task(view(total), invited=2))


def test_damaged_and_unknown_tasks_are_declined(parties, site):
    task = first_task(view(doubled))
    assert "not known here" in refusal_of(parties, "A", attrs.evolve(task, plan=None))
    assert refusal_of(parties, "A", attrs.evolve(task, plan=task.plan[:-9]))
    assert "nothing to do" in refusal_of(parties, "A", first_task(view(doubled), round=7))
    odd = first_task(view(doubled), Opaque("ciphertext", (b"",)))
    assert "neither a value nor SiteData" in refusal_of(parties, "A", odd)


def test_a_plan_runs_once_its_fingerprint_is_approved(parties):
    parties.set_policy("A", approved_plans=[])
    kit = parties.service("A").kit
    assert "not in approved_plans" in refusal_of(parties, "A", first_task(view(doubled)))
    fingerprint = review.find_plan(kit, "last").digest.hex()
    parties.stop("A")
    parties.set_policy("A", approved_plans=[fingerprint.upper()])
    assert not run_blocking(parties.service("A").handle(first_task(view(doubled)))).refusal
    assert "not in approved_plans" in refusal_of(parties, "A", first_task(view(total)))


def test_a_policy_that_only_names_its_data_gives_nothing(parties):
    (parties.kit("A") / "policy.toml").write_text('data = ["x"]\nshare_names = true')
    parties.service("A")
    assert "has not approved it" in refusal_of(parties, "A", first_task(view(total)))
    assert "no approval covers" in refusal_of(parties, "A", Task(describe=fc.SiteData("x")))


def test_a_review_says_what_leaves_the_site(tmp_path):
    def describe(plan, policy):
        return review.describe_plan(plan, policy, Approvals(tmp_path))

    assert "The policy refuses it" in describe(view(total), SitePolicy())
    encrypted = describe(view(total), SitePolicy(require_approval=False))
    assert "The policy accepts it." in encrypted
    assert "encrypts int64 for a sum" in encrypted
    assert "CLEAR" not in encrypted
    clear = describe(view(programs.largest, allow_clear="federated_max"), SitePolicy())
    assert "The policy refuses it" in clear
    assert "sends int64 to the server IN THE CLEAR" in clear
    python = describe(view(programs.sum_after(programs.unlisted)), SitePolicy())
    assert "runs the Python function tests.deployment.programs:unlisted" in python
    [program] = view(doubled).programs
    labelled = running(attrs.evolve(program, name="x\x1b[2J\nThe policy accepts it."))
    shown = describe(labelled, SitePolicy(approved_plans=[]))
    assert "\x1b" not in shown
    assert "The policy accepts it." not in shown.split("\n")
    assert "multiply" in shown


def test_kept_plans_are_few(parties, site, monkeypatch):
    monkeypatch.setattr(kept, "_KEPT_FILES", 2)
    for least in range(3, 8):
        plan = attrs.evolve(view(doubled), min_clients=least)
        run_blocking(site.handle(first_task(plan)))
    assert len(review.kept_plans(site.kit).newest_first()) == 2
    assert review.find_plan(site.kit, plan.digest.hex()[:8]) == plan


def test_a_plan_is_kept_each_time_that_it_runs(parties, site, monkeypatch):
    first, second = (attrs.evolve(view(doubled), min_clients=least) for least in (3, 4))
    for limit in (kept._KEPT_BYTES, 1):
        monkeypatch.setattr(kept, "_KEPT_BYTES", limit)
        for plan in (first, second, first):
            assert not run_blocking(site.handle(first_task(plan))).refusal
            assert review.find_plan(site.kit, "last") == plan
        for path in review.kept_plans(site.kit).newest_first():
            path.unlink()


def test_nothing_is_released_that_cannot_be_recorded(parties):
    site = parties.service("A")
    (parties.kit("A") / AUDIT_LOG).unlink()
    for task in (first_task(view(doubled)), Task(describe=X)):
        assert run_blocking(site.handle(task)).refusal is Refusal.DECLINED
    assert "audit log was deleted" in parties.log("A")
    with pytest.raises(fc.ExecutionError, match="audit log was deleted"):
        parties.stop("A")


def test_padding_delays_answers_and_refusals_alike(parties, monkeypatch):
    clock, waits = iter([0, 3, 100, 114]), []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(site_module, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(
        site_module, "asyncio", SimpleNamespace(**{**vars(asyncio), "sleep": sleep})
    )
    parties.set_policy("A", pad_seconds=10)
    assert not run_blocking(parties.service("A").handle(first_task(view(doubled)))).refusal
    assert refusal_of(parties, "A", first_task(view(doubled), fc.SiteData("y")))
    assert waits == [7, 6]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda now, old: (*now[:3], now[0]), "named twice"),
        (lambda now, old: (*now[:3], attrs.evolve(now[0], site="D")), "did not sign"),
        (lambda now, old: (*now[:3], attrs.evolve(now[0], site="E")), "did not sign"),
        (lambda now, old: (*now[:3], attrs.evolve(now[3], min_clients=1)), "did not sign"),
        (lambda now, old: (*now[:3], old["call"][3]), "did not sign"),
        (lambda now, old: (*now[:3], old["round"][3]), "did not sign"),
        (lambda now, old: now[:3], "another cohort"),
    ],
)
def test_the_key_holder_wants_each_named_site_to_have_signed(parties, monkeypatch, change, reason):
    original, seen = TaskSender.ask, []

    async def ask(self, name, task, *rest):
        if name == "keyholder" and task.receipts:
            seen.append(task.receipts)
            if len(seen) == 4:
                receipts = change(task.receipts, {"call": seen[1], "round": seen[2]})
                task = attrs.evolve(task, receipts=receipts)
        return await original(self, name, task, *rest)

    monkeypatch.setattr(TaskSender, "ask", ask)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert programs.total_of_gaps(X) == 3 * expected()
        with pytest.raises(fc.ExecutionError, match="The key holder declined"):
            programs.total_of_gaps(X)
    assert reason in parties.log("keyholder")
    assert len(parties.audit("keyholder", "opened")) == 3


def test_an_opening_that_fails_is_spent_and_allows_no_second_try(parties, monkeypatch):
    """Each try would tell the server something about the key, at no cost in openings."""
    original, answers = TaskSender.ask, []

    async def ask(self, name, task, *rest):
        if task.receipts:
            damaged = {n: Opaque(v.kind, (v.parts[0][:-1],)) for n, v in task.values.items()}
            answers.append(await original(self, name, attrs.evolve(task, values=damaged), *rest))
        return await original(self, name, task, *rest)

    monkeypatch.setattr(TaskSender, "ask", ask)
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.ExecutionError, match="declined"):
        total(X)
    assert [answer.refusal for answer in answers] == [Refusal.DECLINED]
    assert len(parties.audit("keyholder", "opened")) == 1


def test_an_opening_is_answered_once_and_its_call_never_begins_again(parties, monkeypatch):
    original, tasks = TaskSender.ask, []

    async def ask(self, name, task, *rest):
        answer = await original(self, name, task, *rest)
        if name == "keyholder":
            tasks.append(task)
            if task.round == 1:
                retried = await original(self, name, task, *rest)
                assert [v.parts for v in retried.values.values()] == [
                    v.parts for v in answer.values.values()
                ]
                other = {n: Opaque(v.kind, (v.parts[0][::-1],)) for n, v in task.values.items()}
                changed = await original(self, name, attrs.evolve(task, values=other), *rest)
                assert changed.refusal
        return answer

    monkeypatch.setattr(TaskSender, "ask", ask)
    parties.join()
    with parties.context(fc.fhe_pipeline()):
        assert total(X) == expected()
    assert "opened already, with other contents" in parties.log("keyholder")
    assert len(parties.audit("keyholder", "opened")) == 1
    parties.stop("keyholder")
    parties.service("keyholder")
    assert "with this id already" in refusal_of(parties, "keyholder", tasks[0])


def test_a_second_request_cannot_overtake_the_record_of_an_opening(parties, monkeypatch):
    parties.join()
    log, original = parties.services["keyholder"].audit, TaskSender.ask
    append, writing, overtaken, answers = log.append_all, threading.Event(), threading.Event(), []

    def slow_and_full(event, entries):
        if event != "opened":
            return append(event, entries)
        writing.set()
        overtaken.wait(PATIENCE)
        raise OSError("No space left on device")

    async def ask(self, name, task, *rest):
        first = asyncio.create_task(original(self, name, task, *rest))
        if task.receipts:
            await asyncio.to_thread(writing.wait, PATIENCE)
            answers.append(await original(self, name, task, *rest))
            overtaken.set()
        return await first

    monkeypatch.setattr(log, "append_all", slow_and_full)
    monkeypatch.setattr(TaskSender, "ask", ask)
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.ExecutionError, match="declined"):
        total(X)
    assert [(answer.refusal, answer.values) for answer in answers] == [(Refusal.DECLINED, {})]


def test_the_key_holder_has_its_own_min_clients(parties):
    parties.set_policy("keyholder", min_clients=5)
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.raises(fc.CohortError, match="just 4 sites"):
        total(X)
    assert "min_clients of the key holder is 5" in parties.log("keyholder")
