"""`fedcomp verify`, on results that real sites signed."""

import copy
import functools
import json
import operator

import pytest

from fedcomp.approval.verifying import verify_results
from fedcomp.core.errors import FedcompError
from fedcomp.deployment.runs.signatures import Statement
from fedcomp.deployment.trust.kit import Kit
from tests.approval.support import SITES, TUTORIAL, Hospitals

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """They require no approval, and sign all the same."""
    with Hospitals(tmp_path_factory.mktemp("verify")) as made:
        made.set_policy(*SITES, require_approval=False)
        made.start_parties()
        kit = ["--kit", made.kit("server"), "--sums", "masks"]
        made.command("run", TUTORIAL, *kit, "--out", made.folder / "out")
        printed = made.command("stats", *kit, "--data", "cgd", "--columns", "age,sex", "--json")
        made.single = json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]
    made.results = json.loads((made.folder / "out" / "results.json").read_text())
    return made


@pytest.fixture
def verify(hospitals, tmp_path):
    def run(content, code=1, roster=None):
        roster = roster or hospitals.kit("US") / "roster.json"
        (path := tmp_path / "results.json").write_text(json.dumps(content))
        return hospitals.command("verify", path, "--roster", roster, code=code)

    return run


def places(value, place=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*place, key))
    else:
        yield place, value


def edited(content, place, value):
    content = copy.deepcopy(content)
    functools.reduce(operator.getitem, place[:-1], content)[place[-1]] = value
    return content


def test_the_results_of_a_study_and_of_one_command_verify(hospitals, verify):
    roster = hospitals.kit("US") / "roster.json"
    printed = hospitals.command("verify", hospitals.folder / "out", "--roster", roster)
    assert f"Every site of the study signed: {', '.join(SITES)}." in printed
    assert "Verified" in verify(hospitals.single, 0)
    assert "unreviewed study" in hospitals.command("audit", hospitals.kit("US"))


@pytest.mark.parametrize("which", ["results", "single"])
def test_an_edit_to_any_number_or_name_fails(hospitals, which):
    content, roster = getattr(hospitals, which), Kit.load(hospitals.kit("US"), "site").roster
    unsigned = {"who_saw_what", "options", "date", "warnings", "notices"}
    tried = {}
    for place, value in places(content):
        kind = tuple(key for key in place if isinstance(key, str))
        is_signed = unsigned.isdisjoint(place) and place[:2] != ("record", "version")
        if is_signed and place[:3] != ("record", "study", "study") and place != ("analysis",):
            tried.setdefault(kind, (place, value))
    assert len(tried) > 30
    for place, value in tried.values():
        other = value + "0" if isinstance(value, str) else 1.001 * (value or 0.5)
        with pytest.raises(FedcompError):
            verify_results(edited(content, place, other), roster)
            pytest.fail(f"{place} can be changed")


def test_other_changes_fail(hospitals, verify, tmp_path):
    results, signed = hospitals.results, hospitals.results["signed"]
    p_value = next(place for place, _ in places(results) if place[-1] == "p")
    assert ".p should be" in verify(edited(results, p_value, 0.049))
    fewer = {name: each for name, each in results["analyses"].items() if name != "cox"}
    assert "analyses.cox was removed" in verify({**results, "analyses": fewer})
    terms = dict(reversed(results["analyses"]["cox"]["terms"].items()))
    assert "another order" in verify(edited(results, ("analyses", "cox", "terms"), terms))
    assert "no signatures" in verify({key: results[key] for key in results.keys() - {"signed"}})
    assert "damaged" in verify({**results, "signed": {**signed, "signatures": 1}})
    three = {site: signed["signatures"][site] for site in SITES[:3]}
    assert "did not sign" in verify(edited(results, ("signed", "signatures"), three))
    assert "No site signed" in verify(edited(results, ("signed", "signatures"), {}))
    other = Hospitals(tmp_path / "other").kit("US") / "roster.json"
    assert "another roster" in verify(results, roster=other)


def test_one_site_cannot_sign_for_the_study(hospitals, verify):
    signed, kit = hospitals.results["signed"], Kit.load(hospitals.kit("US"), "site")
    fields = {key: signed[key] for key in ("run", "salt", "roster", "study", "request")}
    alone = Statement(**fields, sites=["US"]).on(signed["figures"].encode())
    signatures = {"US": kit.identity.signing_key.sign(alone).hex()}
    forged = edited(hospitals.results, ("signed", "signatures"), signatures)
    assert "not those of the study" in verify(forged)
