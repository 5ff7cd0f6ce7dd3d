"""A command's declaration is all that the checker, the budget and the log know of it."""

import numpy as np
import pytest

import fedcomp as fc
from examples import paillier
from examples.paillier import CIPHERTEXT, SECRET_KEY
from fedcomp.deployment.parties import review
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.protocols import SUMMANDS, TOTALS, Effect, Kind, Phase, Role, Running, command
from tests.deployment import programs
from tests.deployment.threaded import Threaded

X = fc.SiteData("x")


@command(
    Role.KEYHOLDER,
    takes=[SECRET_KEY, CIPHERTEXT.received],
    gives=[TOTALS],
    effects=Effect.OPENS,
    says="decrypts, and negates",
)
def reveal_negated(frame, spec, key, message):
    return [np.asarray(-total) for total in paillier.decrypt.code(frame, spec, key, message)]


class Negated(paillier.PaillierSums):
    name, title = "negated", "Negated Paillier"
    commands = (*paillier.PaillierSums.commands[:3], reveal_negated)

    def schedule(self, plan, job):
        spec, keyholder = job.spec, plan.turn(1, Phase.KEYHOLDER)
        secret, public = plan.turn(0, Phase.KEYHOLDER).add(paillier.make_key, spec)
        public = plan.turn(0, Phase.KEYHOLDER).send(public)
        server, clients = plan.turn(1, Phase.PREPARE), plan.turn(1, Phase.CLIENTS)
        [running] = server.add(paillier.start, spec, public)
        [upload] = clients.add(paillier.encrypt, spec, server.send(public), *job.values)
        total = plan.turn(1, Phase.FINISH).send(*plan.fold(1, running, [clients.send(upload)]))
        return [keyholder.send(*keyholder.add(reveal_negated, spec, secret, total, **job.opening))]


fc.protocols.register(Negated())
PIPELINE = fc.fhe_pipeline(fc.Encryption(sums="negated"))
LISTED = [f"{__name__}:Negated"]


def test_a_new_opening_command_is_budgeted_logged_and_held_to_the_cohort(tmp_path):
    with Threaded(tmp_path) as parties:
        parties.set_policy("keyholder", *programs.VALUES, protocols=LISTED)
        parties.set_policy("keyholder", max_openings=1, min_clients=4)
        parties.join()
        with parties.context(PIPELINE):
            with pytest.raises(fc.CohortError, match="just 3 sites"):
                programs.total(fc.SiteData("x", sites=["A", "B", "C"]))
            assert programs.total(X) == -programs.expected()
            with pytest.raises(fc.ExecutionError, match="max_openings"):
                programs.total(X)
        [opened] = parties.audit("keyholder", "opened")
    assert (opened["scheme"], [*opened["sites"]]) == ("Negated Paillier", [*programs.VALUES])


def test_being_registered_does_not_make_a_protocol_listed(tmp_path):
    view = fc.ir.lower(PIPELINE.compile(programs.total)).views[Role.CLIENT]

    def described(**policy):
        return review.describe_plan(
            view, SitePolicy(require_approval=False, **policy), Approvals(tmp_path)
        )

    assert "which is not in `protocols`" in described()
    assert "which is not in `protocols`" in described(protocols=["examples.paillier:PaillierSums"])
    shown = described(protocols=LISTED)
    assert "The policy accepts it." in shown
    assert "encrypts int64 for a sum, under the key holder's Paillier key" in shown


@pytest.mark.parametrize(
    ("role", "declared", "reason"),
    [
        (Role.KEYHOLDER, {"takes": [SECRET_KEY, CIPHERTEXT.received], "gives": [TOTALS]}, "OPENS"),
        (Role.KEYHOLDER, {"takes": [SECRET_KEY], "gives": [Kind("hint")]}, "OPENS"),
        (Role.KEYHOLDER, {"takes": [CIPHERTEXT.received], "gives": [TOTALS]}, "OPENS"),
        (Role.CLIENT, {"takes": [SECRET_KEY, CIPHERTEXT.received], "gives": [TOTALS]}, "OPENS"),
        (Role.CLIENT, {"takes": [SUMMANDS], "gives": [CIPHERTEXT]}, "UPLOADS"),
        (Role.SERVER, {"gives": [TOTALS], "effects": Effect.OPENS}, "opens nothing"),
        (Role.SERVER, {"gives": [CIPHERTEXT], "effects": Effect.UPLOADS}, "Only a client"),
        (Role.SERVER, {"gives": [TOTALS], "effects": Effect.MERGES}, "MERGES"),
    ],
)
def test_a_command_with_an_undeclared_or_false_effect_is_refused(role, declared, reason):
    with pytest.raises(fc.PrivacyError, match=reason):
        command(role, says="", **declared)(lambda frame, spec: [])


def test_an_aggregate_that_does_not_declare_merges_is_not_added_up_in_parts():
    from fedcomp.executors.dask.division import sums_in

    whole = command(
        Role.SERVER,
        takes=paillier.start.takes,
        gives=[Running([CIPHERTEXT], [CIPHERTEXT])],
        says="",
    )(paillier.start.code)
    counts = []
    for start in (paillier.start, whole):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(paillier, "start", start)
            counts.append(len(sums_in(fc.ir.lower(PIPELINE.compile(programs.total)), 1)))
    assert counts == [1, 0]


def test_a_secret_never_leaves_whatever_its_declaration_says(monkeypatch):
    def make_key(frame, spec):
        secret, _ = real.code(frame, spec)
        return secret, secret

    real = paillier.make_key
    leaky = command(Role.KEYHOLDER, gives=real.gives, says="")(make_key)
    monkeypatch.setattr(paillier, "make_key", leaky)
    with fc.local_context(PIPELINE), pytest.raises(fc.PrivacyError, match="may not leave"):
        programs.total([1, 2, 3])


def test_names_are_checked():
    with pytest.raises(ValueError, match="`sums` is one of 'bfv'"):
        fc.Encryption(sums="tfhe")
    for name in ("bfv", "clear", "Bad name", "paillier"):
        with pytest.raises(ValueError, match="named"):
            fc.protocols.register(type("Other", (Negated,), {"name": name})())
