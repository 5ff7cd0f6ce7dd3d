"""Real sites draw their folds from their own secrets, and all come to the same fit."""

import json

import pytest

from tests.analytics.support import drawing_as
from tests.approval.support import SITES, Hospitals, study_with

pytestmark = pytest.mark.slow

MODEL = {"kind": "regress", "formula": "infected ~ treat + age + inherit"}
STUDY = study_with(
    lasso={**MODEL, "penalty": "lasso", "folds": 5}, by_site={**MODEL, "folds": "site"}
)


def test_an_approved_lasso_and_leaving_out_sites_equal_the_local_ones(tmp_path):
    with Hospitals(tmp_path) as hospitals:
        hospitals.start_parties()
        review = " ".join(hospitals.approve(STUDY, "US", code=1).split())
        assert "'by_site' can give one site's own figures" in review
        assert "'lasso' can give" not in review
        hospitals.grant(STUDY)
        out, kit = tmp_path / "out", hospitals.kit("server")
        ran = hospitals.run(STUDY)
        with drawing_as(hospitals):
            assert ran.figures == hospitals.local_figures(STUDY)
        assert ran.figures != hospitals.local_figures(STUDY)
        path = hospitals.file_of(STUDY)
        hospitals.command("run", path, "--kit", kit, "--sums", "masks", "--out", out)
        printed = hospitals.command("verify", out, "--roster", kit / "roster.json")
        assert f"Every site of the study signed: {', '.join(SITES)}." in printed
        hospitals.command("report", out, "--out", tmp_path / "again")
    first = json.loads(ran.figures)["analyses"]["lasso"]
    again = json.loads((out / "results.json").read_text("utf-8"))["analyses"]
    assert json.dumps(again["lasso"]["penalty"]["path"]["points"][9]["deviance"]) in json.dumps(
        first
    )
    assert again["by_site"]["cross_validation"]["by_site"]
    assert (tmp_path / "again/report.html").read_bytes() == (out / "report.html").read_bytes()
