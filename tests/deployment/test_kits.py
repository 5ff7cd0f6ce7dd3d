"""The files of a kit, and the commands that make and read them."""

import json
import pickle
import shutil
from pathlib import Path

import attrs
import pytest

import fedcomp as fc
from fedcomp.cli.main import main
from fedcomp.deployment.trust import audit
from fedcomp.deployment.trust.certificates import PrivateKeys, expiry_in
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import (
    KeyHolderPolicy,
    ServerPolicy,
    SitePolicy,
    format_policy,
    load_policy,
)
from fedcomp.deployment.trust.roster import Roster, check_address

ADDRESS = "127.0.0.1:8443"
FIRST_FORMAT = Path(__file__).parent / "fixtures" / "kit_v1"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, checks its exit code, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        try:
            found = main([*map(str, arguments)])
        except SystemExit as stopped:
            found = stopped.code
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    return run


@pytest.fixture
def trial(run, tmp_path):
    run("provision", "trial", "--address", ADDRESS, "--sites", "A", "B", "Zürich")
    return tmp_path / "trial"


def test_a_kit_of_the_first_format_still_loads(run, tmp_path):
    folder = shutil.copytree(FIRST_FORMAT, tmp_path / "kit")
    (folder / "keys.pem").chmod(0o600)
    kit = Kit.load(folder, "site")
    assert kit.keys.tls.private_numbers().private_value == 1
    assert kit.roster.fingerprint.startswith("a39a3e6adc85aa621dc8f467fdd581be")
    assert kit.policy(SitePolicy) == SitePolicy(
        data=["heart"],
        min_clients=4,
        python_functions=["study.model:train"],
        approved_plans=["ab" * 32],
        require_approval=False,  # Its roster's address is loopback.
        min_cell=1,
    )
    assert "2 lines, chain unbroken, ending with 0edb9252fe1d4dae" in run("audit", folder)


def test_each_kit_has_its_own_keys_for_its_owner_alone(run, trial):
    keys = [path for path in trial.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()]
    assert [path.name for path in keys] == ["keys.pem"] * 5
    assert len({path.read_bytes() for path in keys}) == 5
    assert {(p.stat().st_mode & 0o777, p.parent.stat().st_mode & 0o777) for p in keys} == {
        (0o600, 0o700)
    }
    kit = Kit.load(trial / "Zürich", "site")
    assert str(kit.keys.tls.private_numbers().private_value) not in repr(kit)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(kit.keys)
    (trial / "A" / "keys.pem").chmod(0o640)
    assert "chmod 600" in run("site", trial / "A", "--check", code=1)


def test_keys_are_never_overwritten(run, trial):
    before = {path: path.read_bytes() for path in trial.rglob("*") if path.is_file()}
    assert "never overwritten" in run(
        "provision", trial, "--address", ADDRESS, "--sites", "N", code=1
    )
    assert "never overwritten" in run("identity", trial / "A", "--role", "server", code=1)
    assert before == {path: path.read_bytes() for path in trial.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "sites",
    [["../A"], ["A/B"], [".."], [""], ["Server"], ["A", "a"], ["x" * 65], ["A\x1b"], ["A\n"]],
)
def test_a_bad_name_makes_no_kit(run, tmp_path, sites):
    assert "\x1b" not in run("provision", "trial", "--address", ADDRESS, "--sites", *sites, code=1)
    assert list(tmp_path.iterdir()) == []


def test_addresses_are_a_host_and_a_port():
    for address in ("localhost:1", "[::1]:65535", "study.example.org:443"):
        assert check_address(address) == address
    for address in ("host", "host:0", "host:65536", "https://host:1", "unix:1", "[:]:1", "::1:80"):
        with pytest.raises(fc.InvalidValueError, match="HOST:PORT"):
            check_address(address)


def test_a_roster_is_installed_only_with_its_fingerprint_and_the_partys_own_keys(run, trial):
    run("identity", "new", "--role", "site", "--name", "N")
    run("identity", "fake", "--role", "site", "--name", "N")
    assert "no roster yet" in run("site", "new", "--check", code=1)
    path = Path(shutil.copy(trial / "A" / "roster.json", "roster.json"))

    def install(fingerprint=None, code=1):
        agreed = fingerprint or Roster.load(path).fingerprint
        return run("roster", "install", path, "new", "--fingerprint", agreed, code=code)

    first = Roster.load(path).fingerprint
    assert "N is not on the roster" in install()
    run("roster", "add", path, "fake/certificate.pem")
    assert "lists other keys for N" in install()
    assert "--replace" in run("roster", "add", path, "new/certificate.pem", code=1)
    assert "holds private keys" in run("roster", "add", path, "new/keys.pem", code=1)
    run("roster", "add", path, "new/certificate.pem", "--replace")
    assert "does not have that fingerprint" in install(first)
    assert not Path("new/roster.json").exists()
    install(code=0)
    assert Kit.load("new", "site").policy(SitePolicy) == SitePolicy()
    assert "Add it to `data`" in run("site", "new", "--data", f"x={path}", "--check", code=1)
    assert "at least one key holder" in run("roster", "remove", path, "keyholder", code=1)
    run("roster", "remove", path, "N")
    assert Roster.load(path).fingerprint == first


def test_a_renewal_takes_effect_with_the_next_roster(run, trial):
    run("identity", trial / "A", "--renew", "--days", "10")
    assert "Note: The certificate" not in run("site", trial / "A", "--check")
    run("roster", "add", trial / "A", trial / "A", "--replace")
    assert "Note: The certificate of A expires on" in run("site", trial / "A", "--check")


def test_a_roster_that_was_tampered_with_is_refused(trial):
    path = trial / "A" / "roster.json"
    text, roster = path.read_text("utf-8"), Roster.load(path)
    document = json.loads(text)
    server, keyholder, site, *rest = document["parties"]
    pem = site["certificate"]
    flipped = pem[:200] + "AB"[pem[200] == "A"] + pem[201:]
    twin = Kit.load(trial / "A", "site").keys.certify("Twin", "site", expiry_in(1))
    cases = {
        "with the certificate of the site": [server, {**site, "role": "keyholder"}, *rest],
        "at least one key holder": [server, site],
        "A twice": [server, keyholder, site, site],
        "damaged": [server, keyholder, {**site, "certificate": flipped}],
        "the same key": [
            server,
            keyholder,
            site,
            {**site, "name": "Twin", "certificate": twin.pem},
        ],
        "needs a name": [server, keyholder, None],
    }
    texts = {reason: json.dumps({**document, "parties": each}) for reason, each in cases.items()}
    texts["format version 2"] = json.dumps({**document, "version": 2})
    texts["key is repeated"] = text.replace('"address"', '"address": "other:1", "address"')
    texts["not a roster"] = "[" * 100_000
    for reason, changed in texts.items():
        path.write_text(changed, "utf-8")
        with pytest.raises(fc.FormatError, match=reason):
            Roster.load(path)
    other = PrivateKeys.generate().certify("A", "site", expiry_in(1))
    swapped = Roster(ADDRESS, [other if p.name == "A" else p for p in roster.parties])
    moved = attrs.evolve(roster, address="127.0.0.1:1")
    assert len({roster.fingerprint, swapped.fingerprint, moved.fingerprint}) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_files_read_the_same_as_other_systems_save_them(trial, encoding, line_end):
    before = Kit.load(trial / "Zürich", "site")
    policy = before.policy(SitePolicy)
    for path in (trial / "Zürich").iterdir():
        path.write_bytes(path.read_text("utf-8").replace("\n", line_end).encode(encoding))
    after = Kit.load(trial / "Zürich", "site")
    assert (after.roster.fingerprint, after.policy(SitePolicy)) == (
        before.roster.fingerprint,
        policy,
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("min_client = 5", "Did you mean min_clients"),
        ("[site]\nmin_clients = 5", "unknown setting, 'site'"),
        ('allow_clear = "false"', "true or false, without quotes"),
        ("min_clients = true", "whole number"),
        ("min_clients = 0", "at least 1"),
        ("min_rows = 2.5", "whole number"),
        ("pad_seconds = nan", "number of seconds"),
        ('data = "heart"', "list of quoted texts"),
        ('data = ["/srv/heart.csv"]', "not a path"),
        ("data = [“heart”]", "straight quotes"),
        ('python_functions = ["study.*"]', "not an import name"),
        ('approved_plans = ["abcd"]', "not a fingerprint"),
        ("allow_clear = false\nallow_clear = true", "line 2"),
        ("version = 3", "this release reads 1 to 2"),
        ("version = 1\nrequire_approval = 0", "true or false"),
    ],
)
def test_a_policy_is_never_guessed_at(tmp_path, text, reason):
    (path := tmp_path / "policy.toml").write_text(text, "utf-8")
    with pytest.raises(fc.FormatError, match=f"policy.toml.*{reason}"):
        load_policy(path, SitePolicy)


RELEASED = "version = 1\nmin_rows = 5\nrequire_approval = false\nmin_cell = 1"


@pytest.mark.parametrize(
    ("address", "text", "expected", "notice"),
    [
        (
            "h.example:1",
            RELEASED,
            (True, 5, None),
            "with require_approval = true and min_cell = 5.",
        ),
        ("10.0.0.1:1", "version = 1", (True, 5, None), "set version = 2"),
        ("h.example:1", "version = 1\nmin_cell = 3\nmin_rows = 6", (True, 3, 6), "= true. To"),
        ("h.example:1", "version = 1\nmin_cell = 9\nrequire_approval = true", (True, 9, None), ""),
        ("h.example:1", RELEASED.replace("version = 1", "version = 2"), (False, 1, 5), ""),
        (ADDRESS, RELEASED, (False, 1, None), ""),
        ("[::1]:1", RELEASED, (False, 1, None), ""),
        ("localhost:1", "version = 1", (False, 1, None), ""),
        (ADDRESS, 'data = ["patients"]', (True, 5, None), ""),
    ],
)
def test_what_an_earlier_release_wrote_was_nobodys_choice(run, address, text, expected, notice):
    run("provision", "kits", "--address", address, "--sites", "A", "B", "C")
    Path("kits/A/policy.toml").write_text(text)
    policy = Kit.load("kits/A", "site").policy(SitePolicy)
    assert (policy.require_approval, policy.min_cell, policy.min_rows) == expected
    printed = run("site", "kits/A", "--check")
    assert notice in printed
    assert ("has version = 1" in printed) == bool(notice)


def test_only_kits_for_loopback_are_open(run, trial):
    assert not Kit.load(trial / "A", "site").policy(SitePolicy).require_approval
    printed = run("provision", "real", "--address", "h.example:1", "--sites", "A", "B", "C")
    assert "requires approval" in printed
    assert Kit.load("real/A", "site").policy(SitePolicy) == SitePolicy()


def test_a_written_policy_reads_back(tmp_path):
    site = SitePolicy(data=["größe"], approved_plans=[], pad_seconds=0.5)
    for policy in (site, SitePolicy(), KeyHolderPolicy(max_openings=0), ServerPolicy(listen="h:1")):
        (path := tmp_path / "policy.toml").write_text(format_policy(policy), "utf-8")
        assert load_policy(path, type(policy)) == policy


def test_a_site_names_what_is_wrong_before_it_joins(run, trial):
    site = trial / "A"
    assert "NAME=FILE" in run("site", site, "--data", "heart.csv", code=2)
    assert "twice" in run("site", site, "--data", "x=a.csv", "x=b.csv", code=2)
    assert "absent.csv: No such file" in run("site", site, "--data", "x=absent.csv", code=1)
    assert "not a kit" in run("site", trial, code=1)
    assert "kit of a site, not of a keyholder" in run("keyholder", site, code=1)
    assert "No plans" in run("site", site, "--show-plan", "last", code=1)
    assert "max_openings is not set" in run("keyholder", trial / "keyholder", "--check")
    (site / "policy.toml").unlink()
    assert "policy.toml: No such file" in run("site", site, code=1)
    assert not (site / "audit.jsonl").exists()


def write_log(path, *events):
    log = audit.AuditLog(path)
    for event in events:
        log.append(event, reason="\x1b[2J\nforged")
    log.close()
    return log.head


def test_a_changed_audit_log_is_noticed(run, tmp_path):
    path = tmp_path / "audit.jsonl"
    early = write_log(path, "one", "two")
    last = write_log(path, "three")
    printed = run("audit", path, "--brief", "--expect", early)
    assert (len(printed.splitlines()), "\x1b" in printed) == (4, False)
    assert path.stat().st_mode & 0o777 == 0o600
    one, two, three = path.read_bytes().splitlines(keepends=True)
    for lines in ([one, three], [two, three], [one, two.replace(b"two", b"owt"), three]):
        path.write_bytes(b"".join(lines))
        assert "was changed at line" in run("audit", path, code=1)
        with pytest.raises(fc.FormatError, match="was changed"):
            audit.AuditLog(path)
    path.write_bytes(one + two)
    assert "cut short or rewritten" in run("audit", path, "--expect", last, code=1)


def test_an_audit_log_goes_on_after_a_crash_and_has_one_writer(tmp_path):
    path = tmp_path / "audit.jsonl"
    write_log(path, "one")
    path.write_bytes(path.read_bytes() + b'{"time": "20')
    write_log(path, "two")
    assert [entry["event"] for entry, _, _ in audit.read_log(path)] == ["one", "two"]
    log = audit.AuditLog(path)
    with pytest.raises(fc.ExecutionError, match="Another process"):
        audit.AuditLog(path)
    log.close()
