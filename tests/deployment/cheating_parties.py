"""Runs a real site or key holder whose guards a test can switch off, for its controls.

`python -m tests.deployment.cheating_parties site KIT ...` is `fedcomp site KIT ...`, except that
each guard named in the file `$CONTROLS/off` does nothing. A key holder also leaves its secrets in
that folder, for the tests in which it sides with the server.
"""

import hashlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import seal
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcomp.cli.main import main
from fedcomp.crypto import hybrid, sealing, tags
from fedcomp.crypto.bfv import keys as bfv_keys
from fedcomp.crypto.masks import seeds, streams
from fedcomp.crypto.sealing import Roster
from fedcomp.deployment.messages import RunReply
from fedcomp.deployment.parties import site
from fedcomp.deployment.parties.keyholder import KeyHolder
from fedcomp.deployment.runs import handshake, signatures, site_run, site_runs
from fedcomp.deployment.trust import pins
from fedcomp.deployment.trust.approvals import Approval, StudyApproval
from fedcomp.executors import eager
from fedcomp.jobs import bundle
from fedcomp.plans.party import Store
from fedcomp.protocols import masking


def is_off(guard):
    return guard in Path(os.environ["CONTROLS"], "off").read_text().split("\n")


def unless(guard, owner, name, replacement):
    """While `guard` is off, `replacement(original, ...)` stands in for `owner.name`."""
    original = getattr(owner, name)

    def switch(*arguments, **keywords):
        if is_off(guard):
            return replacement(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, switch)


def nothing(original, *arguments):
    return None


def answer_again(original, executor, call, request):
    notes = call.notes
    held = notes.setdefault(f"before {request.round}", dict(call.values))
    call.values.update(held)
    return eager.perform(executor.party, request, call.values, notes)


def any_cohort(original, keyholder, call, task, openings):
    call.cohort = ()
    original(keyholder, call, task, openings)


def whatever_keys(original, frame, parts):
    names = [member.name for member in frame.party.roster.keyholders]
    return dict(zip(names, parts[:: masking.KEY_PARTS], strict=False))


def changing_keys(original, frame, parts):
    frame.notes.pop("mask keys", None)
    return original(frame, parts)


def one_seed_for_all(original, frame, shape, parts, **keywords):
    seed, fresh = streams.new_seed(), streams.new_seed
    streams.new_seed = lambda: seed
    try:
        return [seed], original(frame, shape, parts, **keywords)[1]
    finally:
        streams.new_seed = fresh


def plain(frame):
    """The roster without the call's id."""
    return Roster(frame.party.roster.keyholders, frame.party.roster.clients)


def leak_secrets(name):
    folder = Path(os.environ["CONTROLS"])

    def generator(size, label, build):
        def generate():
            lasting = hashlib.sha512(f"{name} {label}".encode()).digest()
            raw = lasting[:size] if is_off("key for one call") else os.urandom(size)
            (folder / f"{name}.{label}").write_bytes(raw)
            return build(raw)

        return SimpleNamespace(generate=generate)

    hybrid.MLKEM768PrivateKey = generator(64, "lattice", MLKEM768PrivateKey.from_seed_bytes)
    hybrid.X25519PrivateKey = generator(32, "curve", X25519PrivateKey.from_private_bytes)

    def key_generator(context):
        made = seal.KeyGenerator(context)
        made.secret_key().save(str(folder / f"{name}.bfv"))
        return made

    bfv_keys.seal = SimpleNamespace(**{**vars(seal), "KeyGenerator": key_generator})


def install():
    unless("masks", streams, "add_masks", nothing)
    unless("one seed from each", seeds, "_check_one_from_each", nothing)
    unless("contexts agree", seeds, "_check_claims_agree", nothing)
    unless("once", seeds.CallKey, "_spend", nothing)
    unless("once", eager.EagerExecutor, "_answer_once", answer_again)
    unless("once", KeyHolder, "_check_cohort", any_cohort)
    unless("signed keys", masking, "_checked_keys", whatever_keys)
    unless("same keys", masking, "_checked_keys", changing_keys)
    unless("a seed for each", masking, "new_seeds", one_seed_for_all)
    unless("origin", Store, "origin", lambda original, store, name: b"")
    unless("readers", masking, "addressed", lambda real, *a, for_sites: real(*a, for_sites=False))
    unless(
        "call",
        masking,
        "_occasion",
        lambda real, *a: real(*a)._replace(roster=plain(a[0]), call=""),
    )
    unless("call", seeds, "_check_signature", nothing)
    unless("noise", masking, "_occasion", lambda real, *a: real(*a)._replace(spec=b"", packing=b""))
    suite = seeds._SUITE
    seeds._SUITE = SimpleNamespace(encrypt=suite.encrypt, decrypt=suite.decrypt)
    for name in ("encrypt", "decrypt"):
        unless("info", seeds._SUITE, name, lambda real, data, key, info: real(data, key, b""))
    unless("own plan", site_run, "_check_plan", nothing)
    unless("own plan", site_run.SiteRun, "end_call", lambda *_: RunReply())
    unless("tags", tags, "check_total", nothing)
    unless("invited", site_run, "_check_invited", nothing)
    unless("signed hellos", handshake.Hello, "is_valid", lambda *_: True)
    unless("same study", handshake, "_check_same_program", nothing)
    unless("all signed", signatures.Statement, "check", nothing)
    unless("masked", site_runs, "_check_masks_every_upload", nothing)
    unless("cohort", site, "Receipt", lambda real, *a, cohort: real(*a))
    unless("signed secrets", sealing, "_verify", nothing)
    unless("requires approval", handshake, "_check_requires_approval", nothing)
    unless("same data", StudyApproval, "check_data", nothing)
    unless("pins", pins, "_check_unchanged", nothing)
    unless("expiry", Approval, "check_in_force", nothing)
    unless("in force", site_run.SiteRun, "check_in_force", nothing)
    unless("listed files", bundle, "_check_contents", nothing)
    unless("dying", masking, "release", lambda *_: os._exit(9))


if __name__ == "__main__":
    install()
    if sys.argv[1] == "keyholder":
        leak_secrets(Path(sys.argv[2]).name)
    sys.exit(main())
