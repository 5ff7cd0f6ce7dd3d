import json
from pathlib import Path

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.plans import basic
from fedcomp.plans.checker import check_plan
from fedcomp.plans.plan import Action, Placeholder, Plan, Ref, Round
from fedcomp.plans.roles import Phase, Role
from fedcomp.protocols import bfv_sum, private_select, separable_map, tfhe_map
from fedcomp.protocols.clear import CLEAR
from fedcomp.wire import decode_plan, encode_plan, envelope, table
from tests.compiler.random_programs import BOUNDS, POLICIES, random_case
from tests.wire import programs

PLANS = programs.plans()
INT32, FLOAT32 = fc.TensorType(np.int32), fc.TensorType(np.float32)


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_and_its_views_come_back_the_same(name):
    for plan in (PLANS[name], *PLANS[name].views.values()):
        decoded = decode_plan(encode_plan(plan))
        assert decoded.digest == plan.digest and str(decoded) == str(plan)
        assert [a.at for *_, a in decoded.actions()] == [a.at for *_, a in plan.actions()]


@pytest.mark.parametrize("options", [{}, *POLICIES], ids=str)
def test_the_plans_of_random_programs_are_well_formed(options):
    pipeline, lowered = fc.fhe_pipeline(fc.Encryption(bounds=BOUNDS, **options)), 0
    for seed in range(10):
        try:
            plan = fc.ir.lower(pipeline(random_case(seed)[0]))
        except fc.CompileError:
            continue
        lowered += 1
        for each in (plan, *plan.views.values()):
            check_plan(each)
    assert lowered


def test_the_plans_use_every_command():
    protocols = (
        CLEAR,
        *(each.PROTOCOL for each in (bfv_sum, private_select, separable_map, tfhe_map)),
    )
    declared = {*basic.COMMANDS, *(c for protocol in protocols for c in protocol.commands)}
    assert {command for plan in PLANS.values() for command in plan.commands} >= declared


def test_plans_have_the_fingerprints_of_the_first_release():
    """Sites list these in approved_plans. The whole plan's digest covers each role's view."""
    released = json.loads(
        Path(__file__).with_name("fixtures").joinpath("fingerprints_v1.json").read_text()
    )
    found = {name: PLANS[name].digest.hex() for name in PLANS.keys() & released}
    for name in released.keys() - PLANS.keys():
        index, seed = map(int, name.split()[1:])
        policy = fc.Encryption(bounds=BOUNDS, separate_maps=False, **[{}, *POLICIES][index])
        pipeline = fc.fhe_pipeline(policy)
        found[name] = fc.ir.lower(pipeline(random_case(seed)[0])).digest.hex()
    assert found == released


def unchecked_bytes(plan):
    writer = table.Writer()
    writer.put(plan)
    return envelope.wrap(envelope.Kind.PLAN, writer.table.SerializeToString(), writer.data)


def test_the_format_holds_any_operand_in_any_position():
    operands = (np.array([1.5]), Ref("v0"), Placeholder(0))
    kwargs = tuple(zip("abcde", (*operands, "text", -1), strict=True))
    plan = Plan(None, INT32, (Round(((Action(basic.run, None, operands, kwargs, ("r",)),),)),), 0)
    assert table.Reader(*envelope.unwrap(unchecked_bytes(plan))[1:]).read() == plan


def edited(plan, command, edit):
    """Replaces the first action of that command with the actions that `edit` gives."""
    old = next(action for *_, action in plan.actions() if action.command.name == command)

    def replace(actions):
        return tuple(new for each in actions for new in (edit(each) if each is old else [each]))

    rounds = tuple(Round(tuple(map(replace, each.phases))) for each in plan.rounds)
    return attrs.evolve(plan, rounds=rounds)


def setting(**changes):
    return lambda action: [attrs.evolve(action, **changes)]


def last_operand(operand):
    return lambda action: [attrs.evolve(action, args=(*action.args[:-1], operand))]


def sending_the_secret(action):
    return [action, Action(basic.send, "secret key", (Ref(action.results[0]),), (), ("leak",))]


def disguising_the_secret(action):
    return [action, Action(basic.send, "public key", (Ref(action.results[0]),), (), ("leak",))]


OTHER_SUM = next(a.target for *_, a in PLANS["sums_bfv"].actions() if a.command.name == "open_sum")
FAULTS = [
    ("encrypt_sum", setting(command=bfv_sum.open_sum), "client has no such command"),
    ("finish", setting(command=basic.accumulate), "no such command in this phase"),
    ("run", setting(target=INT32), "target cannot be a TensorType"),
    ("run", setting(args=()), "takes 2 operands"),
    ("run", setting(results=("a", "b")), "gives 1 results"),
    ("run", setting(kwargs=(("frame", 1),)), "keyword arguments"),
    ("run", lambda action: [action, action], "defined twice"),
    ("run", lambda action: [], "client does not hold"),
    ("run", last_operand(Ref("v1")), "client does not hold v1"),
    ("run", last_operand(np.array(1, np.int32)), "takes float32, not int32"),
    ("run", last_operand(Placeholder(0)), "Only load takes a placeholder"),
    ("encrypt_sum", last_operand(np.zeros(2, np.int32)), r"takes int32, not int32\[2\]"),
    ("load", setting(args=(Placeholder(2),)), "one of 2 inputs"),
    ("load", setting(args=(Placeholder(0),)), "Its slot is {float32}@CLIENTS"),
    ("load", setting(target=INT32), "Its slot is float32@SERVER"),
    ("store", setting(kwargs=(("slot", 1),)), "has 1 results"),
    ("store", setting(kwargs=(("slot", -1),)), "none negative"),
    ("store", lambda action: [action, action], "stored twice"),
    ("store", lambda action: [], "Nothing stores result 0"),
    ("open_sum", setting(kwargs=(("aggregate", "k0"),)), "min_clients: int"),
    ("open_sum", setting(kwargs=(("aggregate", "k0"), ("min_clients", np.array(3)))), "keyword"),
    ("open_sum", setting(target=OTHER_SUM), "of another sum"),
    ("accumulate", lambda action: [action, action], "count each client twice"),
    ("accumulate", lambda action: [], "Nothing was added"),
    ("accumulate", last_operand(np.array(1)), "takes a ciphertext, not int64"),
    ("receive", lambda action: [], "Nobody receives|does not hold"),
    ("receive", setting(target=FLOAT32), "sends nothing of that id and kind"),
    ("make_sum_key", sending_the_secret, "No secret key is sent"),
    ("make_sum_key", disguising_the_secret, "It sends no public key"),
]


@pytest.mark.parametrize(("command", "edit", "reason"), FAULTS)
def test_an_ill_formed_plan_is_refused(command, edit, reason):
    data = unchecked_bytes(edited(PLANS["count_over_bfv"], command, edit))
    with pytest.raises(fc.FormatError, match=f"not well formed.*({reason})"):
        decode_plan(data)


@pytest.mark.parametrize("other", [attrs.evolve(basic.run, name="system"), tfhe_map.open_circuit])
def test_a_command_is_looked_up_in_its_targets_protocol(other):
    plan = edited(PLANS["count_over_bfv"], "open_sum", setting(command=other))
    with pytest.raises(fc.FormatError, match="no such command"):
        decode_plan(unchecked_bytes(plan))
    with pytest.raises(fc.FormatError, match="not well formed"):
        check_plan(plan)


def test_a_view_is_checked_on_its_own():
    view = PLANS["count_over_bfv"].views[Role.CLIENT]
    with pytest.raises(fc.FormatError, match="takes float32, not int32"):
        check_plan(edited(view, "receive", setting(target=INT32)))
    with pytest.raises(fc.FormatError, match="It sends no ciphertext"):
        check_plan(edited(view, "send", setting(args=(Ref("v0"),))))


def test_a_round_has_five_phases():
    plan = Plan(None, fc.StructType([]), (Round(((),) * (len(Phase) - 1)),), 0)
    with pytest.raises(fc.FormatError, match="5 phases"):
        decode_plan(unchecked_bytes(plan))


def test_a_decoded_plan_does_not_change_with_its_buffer():
    data = bytearray(encode_plan(PLANS["sums"]))
    plan = decode_plan(data)
    data[:] = bytes(len(data))
    assert str(plan) == str(PLANS["sums"])
