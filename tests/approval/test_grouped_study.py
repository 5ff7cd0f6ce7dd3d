"""Mixed models and GEE, at real sites that have approved them."""

import json

import pytest

from fedcomp.analytics.engine.planning import plan_study
from fedcomp.approval.contents import what_the_sites_see
from tests.analytics.clustered import pooled, visits
from tests.analytics.trials import by_centre, quick
from tests.approval.support import SITES, Hospitals
from tests.approval.test_flags import flags

MODELS = {
    "logistic": {"formula": "y > 4 ~ trt + V4 + (1 | id)"},
    "linear": {"formula": "log(y + 1) ~ trt + V4 + (1 | site) + (1 | id)"},
    "slopes": {"formula": "log(y + 1) ~ trt + period + (1 + period | id)"},
    "poisson": {"formula": "y ~ trt + V4 + (1 | site)", "model": "poisson"},
    "gee": {"formula": "y ~ trt + V4", "model": "poisson", "gee": "exchangeable"},
}
STUDY = {
    "id": "id",
    "study": {"title": "Seizures", "data": "cgd", "sites": [*SITES]},
    "columns": {"trt": {"levels": ["placebo", "progabide"]}},
    "analyses": {name: {"kind": "regress", **model} for name, model in MODELS.items()},
}


def test_the_review_says_what_the_steps_open_and_flags_a_small_site():
    sites, analysis = (
        by_centre(visits(90, 1), "site"),
        {"kind": "regress", "formula": "y ~ x + (1 | site)"},
    )
    study = {
        "id": "id",
        "study": {"data": "visits", "sites": [*sites]},
        "analyses": {"m0": analysis},
    }
    assert "the groups are a few sites" in str(what_the_sites_see(plan_study(study)))
    assert ["each site's own mean" in flag for flag in flags(study, sites)] == [True] * 3
    study["study"]["sites"] += ["s8", "s9"]
    assert flags(study, sites) == []
    [flag] = flags(study, {**sites, "s1": sites["s1"].head(3)})
    assert "'m0' has only 3 patients here" in flag


@pytest.mark.slow
def test_they_equal_the_local_fits_and_can_be_verified_and_reported(tmp_path):
    rows, out = pooled("epil").drop(columns="site"), tmp_path / "out"
    with Hospitals(tmp_path) as hospitals:
        for index, site in enumerate(SITES):
            here = rows[rows.id % len(SITES) == index]
            here.assign(id=here.id // len(SITES)).to_csv(hospitals.files[site], index=False)
        hospitals.start_parties()
        hospitals.grant(STUDY)
        kit, study = hospitals.kit("server"), hospitals.file_of(STUDY)
        hospitals.command("run", study, "--kit", kit, "--out", out, "--sums", "masks")
        hospitals.command("verify", out / "results.json", "--roster", kit / "roster.json")
        hospitals.command("report", out / "results.json", "--out", tmp_path / "again")
    found = json.loads((out / "results.json").read_text("utf-8"))["analyses"]
    local = quick(hospitals.files, STUDY).run()["analyses"]
    for name in MODELS:
        assert found[name]["terms"]["trt=progabide"]["se"] > 0
        for key in ("terms", "random", "correlation", "lr_test"):
            assert found[name].get(key) == local[name].get(key)
    assert found["slopes"]["random"]["id"]["groups"] == found["gee"]["clusters"] == 59
    for folder in (out, tmp_path / "again"):
        page = (folder / "report.html").read_text("utf-8")
        assert page.count("Random effects: ") >= 4 and "exchangeable working correlation" in page
