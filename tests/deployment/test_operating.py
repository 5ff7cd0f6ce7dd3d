"""What an operator does: checks a set-up, protects keys, reads the log, installs the service."""

import errno
import itertools
import json
import os
import shlex
import shutil
import stat
import subprocess

import pytest

import fedcomp as fc
from fedcomp.cli.main import _parser
from fedcomp.deployment.trust import audit, passphrases
from fedcomp.deployment.trust.kit import AUDIT_LOG, Kit, read_certificate
from fedcomp.deployment.trust.roster import Roster
from fedcomp.expressions.parsing import parse
from fedcomp.tables.view import View
from tests.deployment.harness import ROOT
from tests.deployment.programs import expected, total
from tests.deployment.test_kits import ADDRESS, run, trial  # noqa: F401

# ruff: noqa: F811

PASSPHRASE = "correct horse, cafe\u0301"


def test_check_fails_on_what_a_call_would_fail_on(run, trial, tmp_path, monkeypatch):
    site = trial / "A"
    (tmp_path / "bad.npz").write_bytes(b"PK\3\4 cut short")
    assert "not a NumPy file" in run("site", site, "--data", "x=bad.npz", "--check", code=1)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "needs_more.py").write_text("import absent_library\n")
    (tmp_path / "raises.py").write_text("1 / 0\n")
    (tmp_path / "fine.py").write_text("size = 3\ndef train(x):\n    return x\n")
    for function, cause in {
        "absent:train": "no module named 'absent'",
        "needs_more:train": "No module named 'absent_library'",
        "raises:train": "ZeroDivisionError",
        "fine:other": "has no attribute 'other'",
        "fine:size": "is no function",
    }.items():
        (site / "policy.toml").write_text(f'python_functions = ["{function}"]')
        assert cause in run("site", site, "--check", code=1)
    (site / "policy.toml").write_text('python_functions = ["fine:train"]')
    assert "Function: fine:train, version " in run("site", site, "--check")


@pytest.mark.parametrize(("role", "name"), [("site", "A"), ("keyholder", "keyholder")])
def test_check_fails_if_the_log_cannot_be_written(run, trial, monkeypatch, role, name):
    def unprivileged(path, flags, *rest, **keywords):
        if path == log and flags & os.O_WRONLY:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(path, flags, *rest, **keywords)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    log, real_open = trial / name / AUDIT_LOG, os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "audit.jsonl: No space left" in run(role, trial / name, "--check", code=1)
    log.touch(0o400)
    if os.geteuid() == 0:  # Permissions do not bind root.
        monkeypatch.setattr(os, "open", unprivileged)
    assert "audit.jsonl: Permission denied" in run(role, trial / name, "--check", code=1)


@pytest.mark.parametrize("other", ["St  Gallen", "st   gallen", "Ｓt Gallen"])
def test_names_that_tls_or_people_would_confuse_are_refused(run, tmp_path, other):
    printed = run("provision", "t", "--address", ADDRESS, "--sites", "St Gallen", other, code=1)
    assert "differ only in spacing" in printed
    assert list(tmp_path.iterdir()) == []


def test_a_stored_roster_with_such_names_opens_with_a_warning_and_can_be_mended(run, trial):
    for kit, name in (("one", "St Gallen"), ("two", "St  Gallen")):
        run("identity", kit, "--role", "site", "--name", name)
    path = trial / "A" / "roster.json"
    assert "differ only in spacing" in run("roster", "add", path, "one", "two", code=1)
    pair = [read_certificate(trial.parent / kit / "certificate.pem") for kit in ("one", "two")]
    Roster(ADDRESS, [*Roster.load(path).parties, *pair], is_stored=True).save(path)
    assert "differ only in spacing" in run("site", trial / "A", "--check")
    assert "differ only" not in run("roster", "remove", path, "St  Gallen")


def test_keys_under_a_passphrase(run, trial, tmp_path, monkeypatch):
    site, file = trial / "A", tmp_path / "passphrase"
    public, plain = Kit.load(site, "site").keys.public, (site / "keys.pem").read_text()
    file.write_text("too short\n")
    assert "at least 12" in run("identity", site, "--passphrase-file", file, code=1)
    file.write_text(PASSPHRASE, "utf-8")
    run("identity", site, "--passphrase-file", file)
    protected = (site / "keys.pem").read_text()
    assert protected.count("BEGIN ENCRYPTED PRIVATE KEY") == 3
    assert set(plain.split("\n")) & set(protected.split("\n")) == {""}
    assert "is under a passphrase" in run("site", site, "--check", code=1)
    monkeypatch.setenv(passphrases.PASSPHRASE_FILE, str(file))
    file.write_text("another passphrase")
    assert "not the passphrase" in run("site", site, "--check", code=1)
    file.write_text("correct horse, caf\u00e9\r\n", "utf-16")
    run("identity", site, "--no-passphrase")
    assert (site / "keys.pem").read_text() == plain
    assert Kit.load(site, "site").keys.public == public


def test_protected_keys_of_the_second_format_still_open(tmp_path, monkeypatch):
    fixtures = ROOT / "tests" / "deployment" / "fixtures"
    folder = shutil.copytree(fixtures / "kit_v1", tmp_path / "kit")
    shutil.copy(fixtures / "keys_v2.pem", folder / "keys.pem")
    (folder / "keys.pem").chmod(0o600)
    monkeypatch.setattr(passphrases.sys, "stdin", type("Terminal", (), {"isatty": lambda: True}))
    monkeypatch.setattr(passphrases.getpass, "getpass", lambda prompt: PASSPHRASE)
    assert Kit.load(folder, "site").keys.tls.private_numbers().private_value == 1


@pytest.mark.parametrize(
    "command",
    [
        ["provision", "new/kits", "--address", ADDRESS, "--sites", "A", "B", "C"],
        ["provision", "empty", "--address", ADDRESS, "--sites", "A", "B", "C"],
        ["identity", "new/kit", "--role", "site", "--name", "B"],
        ["identity", "empty", "--role", "site", "--name", "B"],
        ["identity", "old", "--renew"],
        ["identity", "old", "--no-passphrase"],
    ],
    ids=lambda command: " ".join(command[:3]),
)
def test_a_full_disk_leaves_the_old_kit_or_nothing(command, run, tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(files_written) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "empty").mkdir()
    run("identity", "old", "--role", "site", "--name", "A")
    before = contents()
    monkeypatch.setattr(os, "fsync", fsync)
    last = 19 if command[0] == "provision" else 2 if "--role" in command else 0
    for room in sorted({0, last // 2, last}):  # noqa: B007
        files_written = itertools.count()
        assert "No space left" in run(*command, code=1)
        assert contents() == before
    files_written, room = itertools.count(), last + 1
    run(*command)


def test_the_audit_says_all_that_was_asked_and_released(run, parties):
    columns = [f"measurement_{index}" for index in range(40)]
    view = View(terms=tuple(map(parse, columns)), keep=(parse("age >= 18"), parse("id == 1234")))
    parties.set_policy("D", approved_plans=[])
    parties.join()
    with parties.context(fc.fhe_pipeline()), pytest.warns(fc.DropoutWarning):
        for _ in range(2):
            assert total(fc.SiteData("x", view=view.to_json())) == expected("A", "B", "C")
    printed, [released, _] = run("audit", parties.kit("A")), parties.audit("A", "released")
    for words in (
        f"Accepted round 1 of call {released['call']}, which asks 4 sites.",
        "only rows where (age >= 18) and (id == 1234)",
        f"for each row that has them all: {'; '.join(columns)}",
        "encrypts int64 for a sum",
        f"Released {released['encrypted_bytes']:,} encrypted bytes and nothing in the clear",
        "in the same way as at line 2",
        "the same steps as at line 2",
    ):
        assert words in printed
    assert "has not approved it" in run("audit", parties.kit("D"))
    opened = run("audit", parties.kit("keyholder"))
    assert "Opened the aggregate k0 (BFV) over 3 sites" in opened
    assert f"A signed for the upload {released['upload']}." in opened

    # The release did not log a round's steps, which then come from the plan in the kit.
    earlier = audit.AuditLog(path := parties.kit("A") / "earlier.jsonl")
    entry = parties.audit("A", "accepted")[0]
    earlier.append(
        "accepted", **{k: entry[k] for k in ("call", "round", "plan", "invited", "data")}
    )
    earlier.close()
    assert "encrypts int64 for a sum" in run("audit", path)


def test_the_audit_hides_no_field_and_lets_no_text_pass_for_an_entry(run, tmp_path):
    log = audit.AuditLog(path := tmp_path / AUDIT_LOG)
    names = json.dumps({"columns": [{"name": "sex", "levels": ["f", "m"]}]})
    log.append("declined", call="", round=0, reason="no\x1b[2J\n2. Stopped.", extra="kept")
    log.append("described", data=[{"name": "x", "view": "{\n3. Stopped."}], names=names)
    log.append("released", call=7)
    log.close()
    printed = run("audit", path)
    assert [line[0] for line in printed.splitlines() if line[0] != " "] == ["1", "2", "3", "3"]
    assert "\x1b" not in printed
    for words in ('extra: "kept"', 'sex: levels ["f", "m"]', "call: 7"):
        assert words in printed


@pytest.mark.parametrize("role", ["site", "keyholder"])
def test_the_systemd_units_are_valid_and_run_a_real_command(tmp_path, role):
    text = (ROOT / "deploy" / f"fedcomp-{role}.service").read_text()
    program, *arguments = shlex.split(text.split("ExecStart=")[1].split("\n")[0])
    assert _parser(arguments).parse_args(arguments).command == role
    assert "%d" not in text  # It needs systemd 251, and the docs promise 247.
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = tmp_path / f"fedcomp-{role}.service"
    unit.write_text(text.replace(program, shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr
