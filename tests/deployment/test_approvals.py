"""Approving a plan, with the source of its Python functions."""

import datetime
import importlib
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fedcomp as fc
from fedcomp.cli.main import main
from fedcomp.deployment.proxies import SiteProxy
from fedcomp.deployment.trust import certificates, code
from fedcomp.deployment.trust.approvals import Approvals, PlanApproval
from tests.deployment import programs
from tests.deployment.harness import ROOT, Deployment, environment
from tests.deployment.programs import VALUES, expected
from tests.deployment.test_services import X, first_task, refusal_of, view
from tests.deployment.test_workers import result_at
from tests.deployment.workloads import mapped

FIRST_FORMAT = Path(__file__).parent / "fixtures" / "approvals_v1"
FUNCTION = "trial_model.steps:scale"
STEPS = """
import numpy as np
import fedcomp as fc

@fc.python_computation(np.int64, result=np.int64)
def scale(value):
    from . import settings
    import trial_helper
    return value * settings.FACTOR + trial_helper.OFFSET
"""


def install(folder, factor=2, offset=0):
    """An edit keeps each file's size and time, which is all that Python's bytecode cache checks."""
    texts = {
        "trial_model/__init__.py": "",
        "trial_model/steps.py": STEPS,
        "trial_model/settings.py": f"FACTOR = {factor}\n",
        "trial_model/unused.py": "raise SystemExit\n",
        "trial_helper.py": f"OFFSET = {offset}\n",
    }
    (folder / "trial_model").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (10**9, 10**9))
    return folder


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "source"))
    yield tmp_path / "source"
    for name in [name for name in sys.modules if name.startswith("trial_")]:
        del sys.modules[name]


@pytest.fixture
def scale(source):
    return importlib.import_module("trial_model.steps").scale


@pytest.fixture
def approve(capsys):
    def run(kit, *arguments, status=0):
        found = main(["approve", str(kit), *arguments])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def test_source_is_what_a_function_imports_and_is_found_without_running_it(source):
    modules = code.modules_of(FUNCTION)
    assert [*modules] == [
        "trial_helper",
        "trial_model",
        "trial_model.settings",
        "trial_model.steps",
    ]
    assert "trial_model" not in sys.modules
    (source / "trial_model/steps.py").write_bytes(
        b"\xef\xbb\xbf" + STEPS.encode().replace(b"\n", b"\r\n")
    )
    assert code.version_of(code.modules_of(FUNCTION)) == code.version_of(modules)


def test_threads_can_find_source_at_once(source):
    class Garbage:
        """Lets another thread run in the middle of a parse, and leaves more garbage behind."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-4)
            if not is_done:
                Garbage()

    def find(depth):
        return find(depth - 1) if depth else [*code.modules_of(f"long_{next(numbers)}:f")]

    for number in range(8):
        (source / f"long_{number}.py").write_text("import trial_helper\n" + "x = [1, 2]\n" * 500)
    importlib.invalidate_caches()
    is_done, numbers = False, iter(range(8))
    Garbage()
    try:
        with ThreadPoolExecutor(8) as pool:
            found = [*pool.map(find, range(8))]
    finally:
        is_done = True
    assert sorted(found) == [[f"long_{number}", "trial_helper"] for number in range(8)]


def test_an_edit_needs_approving_again_at_a_running_site(parties, source, scale, approve):
    parties.set_policy("A", python_functions=[FUNCTION], approved_plans=[])
    site, kit, plan = parties.service("A"), parties.kit("A"), view(mapped(scale))
    assert "has not approved it" in refusal_of(parties, "A", first_task(plan))
    assert str(source / "trial_helper.py") in approve(kit, "--plan", "last")
    assert result_at(site, plan) == 2 * VALUES["A"]
    for edit, module in (((3, 0), "trial_model.settings"), ((3, 1), "trial_helper")):
        install(source, *edit)
        assert f"source of {module} has changed" in refusal_of(parties, "A", first_task(plan))
        approve(kit, "--plan", plan.digest.hex()[:8], "--days", "2")
        assert result_at(site, plan) == edit[0] * VALUES["A"] + edit[1]
    assert plan.digest.hex()[:16] in approve(kit, "--list")
    with pytest.MonkeyPatch.context() as patch:
        later = certificates.expiry_in(3)
        patch.setattr(certificates, "now", lambda: later)
        assert "expired on" in refusal_of(parties, "A", first_task(plan))
    approve(kit, "--revoke", plan.digest.hex()[:8])
    assert "has not approved it" in refusal_of(parties, "A", first_task(plan))
    assert "Nothing is approved" in approve(kit, "--list")
    assert "No approvals match" in approve(kit, "--revoke", "abcd", status=1)


def test_a_plain_fingerprint_works_as_before_and_the_site_says_so(parties, source, scale, approve):
    plan = view(mapped(scale))
    parties.set_policy("A", python_functions=[FUNCTION], approved_plans=[plan.digest.hex()])
    site = parties.service("A")
    assert "does not cover the source of Python functions" in parties.log("A")
    install(source, factor=5)
    assert result_at(site, plan) == 5 * VALUES["A"]
    revoking = approve(parties.kit("A"), "--revoke", plan.digest.hex(), status=1)
    assert "First take it out of" in revoking


def test_a_plan_that_the_policy_forbids_cannot_be_approved(parties, scale, approve):
    parties.service("A")
    refusal_of(parties, "A", first_task(view(mapped(scale))))
    assert "not in python_functions" in approve(parties.kit("A"), "--plan", "last", status=1)
    assert Approvals(parties.kit("A")).all() == []


def test_sites_with_different_versions_give_no_sum(tmp_path, scale, monkeypatch):
    summed = fc.federated_computation(programs.at_clients)(
        lambda values: fc.federated_sum(fc.federated_map(scale, values))
    )
    with Deployment(tmp_path) as deployment:
        deployment.set_policy(*deployment.sites, python_functions=[FUNCTION])
        deployment.start("keyholder")
        for site, data in programs.write_values(tmp_path, deployment.sites).items():
            paths = [install(tmp_path / site), ROOT, environment()["PYTHONPATH"]]
            deployment.start(site, data, env={"PYTHONPATH": os.pathsep.join(map(str, paths))})
        with deployment.context(fc.fhe_pipeline()):
            assert summed(X) == 2 * expected("A", "B", "C")
            install(tmp_path / "B", factor=3)
            with pytest.raises(fc.ExecutionError, match=f"different versions of {FUNCTION}.*B has"):
                summed(X)
            monkeypatch.setattr(SiteProxy, "_check_versions", lambda *_: None)
            with pytest.raises(fc.ExecutionError, match="The key holder declined"):
                summed(X)
            assert "or run different code" in deployment.log("keyholder")
            for site in "AC":
                install(tmp_path / site, factor=3)
            assert summed(X) == 3 * expected("A", "B", "C")


def test_an_approval_of_the_first_format_still_loads_and_a_damaged_one_does_not(tmp_path):
    approvals = Approvals(shutil.copytree(FIRST_FORMAT, tmp_path / "kit"))
    assert approvals.find(PlanApproval, "ab" * 32) == PlanApproval(
        fingerprint="ab" * 32,
        approved=datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        expires=datetime.datetime(2021, 1, 1, tzinfo=datetime.UTC),
        sources={"study.model": code.Module("", "x = 1\n").digest},
    )
    [path] = approvals.matching("abab")
    text = path.read_text()
    for old, new, cause in (
        ('"version": 1', '"version": 3', "it has version 3"),
        ('"sources"', '"source"', "source"),
        ('"ab', '"cd', "another approval's"),
        ("+00:00", "", "no zone"),
        (text, "[]", "not a valid approval"),
    ):
        path.write_text(text.replace(old, new))
        with pytest.raises(fc.FormatError, match=cause):
            approvals.find(PlanApproval, "ab" * 32)
