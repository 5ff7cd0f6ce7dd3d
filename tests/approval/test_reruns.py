"""What an approval binds, so that two runs cannot be subtracted. No party is started."""

import json

import attrs
import pytest

import fedcomp as fc
from fedcomp.approval.admission import admit
from fedcomp.deployment.messages import Refusal, RefusedError
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.tables import open_source
from tests.approval.support import SITES, Hospitals, study_with

OLDER, YOUNGER = (study_with(n={"kind": "count", "where": w}) for w in ("age > 15", "age < 8"))
POLICY = SitePolicy(data=("cgd",))


@pytest.fixture
def hospitals(tmp_path):
    return Hospitals(tmp_path)


def start(hospitals, study, policy_of_nih=POLICY):
    """Has US pin what NIH commits to."""

    def admitted(site, policy):
        kit = Kit.load(hospitals.kit(site), "site")
        return admit(kit, policy, json.dumps({"study": study}).encode())

    of_nih = admitted("NIH", policy_of_nih).commit_to(
        open_source(hospitals.files["NIH"]).fingerprint()
    )
    admitted("US", POLICY).pin({**dict.fromkeys(SITES, b"unchanged"), "NIH": of_nih})


def test_a_rerun_after_a_site_changed_its_min_rows(hospitals):
    hospitals.grant(OLDER, "US", "NIH")
    start(hospitals, OLDER)
    start(hospitals, OLDER)
    with pytest.raises(fc.ExecutionError, match="The data of NIH has changed"):
        start(hospitals, OLDER, attrs.evolve(POLICY, min_rows=50))


def test_a_second_study_after_a_site_changed_its_data(hospitals):
    unchanged = study_with(n={"kind": "count", "where": "age < 9"})
    for study in (OLDER, YOUNGER, unchanged):
        hospitals.grant(study, "US", "NIH")
    start(hospitals, OLDER)
    start(hospitals, unchanged)
    path = hospitals.files["NIH"]
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))
    hospitals.grant(YOUNGER, "NIH")
    with pytest.raises(fc.ExecutionError, match="NIH has changed since another study or job"):
        start(hospitals, YOUNGER)
    hospitals.grant(YOUNGER, "US")
    start(hospitals, YOUNGER)


def test_only_a_method_that_the_policy_lists_is_imported(hospitals):
    study = {**OLDER, "study": {**OLDER["study"], "methods": ["absent.module:Method"]}}
    with pytest.raises(RefusedError, match="not in this site's `methods`") as refused:
        admit(Kit.load(hospitals.kit("US"), "site"), POLICY, json.dumps({"study": study}).encode())
    assert refused.value.refusal is Refusal.AGAINST_POLICY
    hospitals.set_policy("US", methods=["absent.module:Method"])
    assert "cannot be loaded" in hospitals.command("site", hospitals.kit("US"), "--check", code=1)


def test_a_list_of_approved_plans_requires_approval_of_studies_too(hospitals):
    policy = attrs.evolve(POLICY, require_approval=False, approved_plans=[])
    with pytest.raises(RefusedError, match="is not approved"):
        admit(Kit.load(hospitals.kit("US"), "site"), policy, json.dumps({"study": OLDER}).encode())


def test_a_study_cannot_mark_a_patient_by_calling_the_id_missing(hospitals):
    header, first, *_ = (line.split(",") for line in hospitals.files["US"].read_text().splitlines())
    rule = {"missing": [first[header.index("patient")]]}
    marking = {**OLDER, "columns": {**OLDER["columns"], "patient": rule}}
    assert "Every row needs its patient's id" in hospitals.approve(marking, "US", code=1)
