"""Approvals, pins, a policy and a kept plan that release 0.2.0 wrote, after one run of a study."""

import json
import shutil

import pytest

import fedcomp as fc
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.cli.main import main
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.wire import decode_plan
from tests.approval.support import grant, run_study
from tests.deployment.harness import ROOT, Deployment

RELEASED = ROOT / "tests" / "approval" / "fixtures" / "released"
STUDY = RELEASED / "study.toml"


def test_a_plan_with_tagged_sums_keeps_its_fingerprint():
    [path] = RELEASED.glob("*.plan")
    assert decode_plan(path.read_bytes()).digest.hex() == path.stem


def test_revoking_a_study_also_revokes_its_approval_by_the_release(tmp_path):
    with Deployment(tmp_path, "ABCD") as sites:
        kit = sites.kit("A")
    shutil.copytree(RELEASED / "A" / "approvals", kit / "approvals")
    grant(kit, STUDY, RELEASED / "A" / "patients.csv")
    assert len(Approvals(kit).all()) == 2
    assert main(["approve", str(kit), "--revoke", plan_study(STUDY).digest]) == 0
    assert not Approvals(kit).all()


@pytest.mark.slow
def test_an_approved_study_runs_again_on_the_same_rows_until_all_override_the_history(tmp_path):
    """Site D has 3 rows, which that release withheld. Adding them now would give them away."""

    def older():
        return json.loads(run_study(sites, STUDY).figures)["analyses"]["older"]

    def approve(*names, **options):
        for name in names:
            grant(sites.kit(name), STUDY, RELEASED / name / "patients.csv", **options)

    with Deployment(tmp_path, "ABCD") as sites:
        for name in sites.sites:
            shutil.copy(RELEASED / "policy.toml", sites.kit(name))
            folder = shutil.copytree(RELEASED / name / "approvals", sites.kit(name) / "approvals")
            for path in folder.rglob("*.json"):  # So that the test passes in any year.
                assert path.stem != f"study-{plan_study(STUDY).digest}"
                path.write_text(
                    path.read_text().replace('"2026-', '"2006-').replace('"2036-', '"2936-')
                )
        sites.start_all({n: {"patients": RELEASED / n / "patients.csv"} for n in sites.sites})
        assert older()["count"] == 20
        approve("D")
        with pytest.raises(fc.ExecutionError, match="A must approve the study again"):
            older()
        approve("A", "B", "C")
        assert "same patients but for fewer than 5" in older()["withheld"]
        approve(*"ABCD", overrides_history=True)
        assert older()["count"] == 23
