"""Multiple imputation at real sites, whose draws come from their own secrets."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.analytics.support import drawing_as
from tests.approval.support import Hospitals, study_with

pytestmark = pytest.mark.slow

STUDY = study_with(
    cox={
        "kind": "regress",
        "formula": "Surv(days, infected) ~ treat + log(weight) + inherit + strata(site)",
        "impute": 4,
        "auxiliary": ["age"],
    }
)


def test_an_approved_study_gives_the_local_figures_every_time(tmp_path):
    with Hospitals(tmp_path) as hospitals:
        for site, path in hospitals.files.items():
            rows = pd.read_csv(path)
            rows.loc[::4, "weight"] = np.nan
            rows.assign(inherit=rows.inherit if site != "NIH" else None).to_csv(path, index=False)
        study, data = hospitals.file_of(STUDY), f"cgd={hospitals.files['US']}"
        review = hospitals.command("review", hospitals.kit("US"), study, "--data", data)
        assert "after imputing missing values 4 times" in " ".join(review.split())
        hospitals.approve(STUDY)
        hospitals.start_parties()
        ran = hospitals.run(STUDY)
        with drawing_as(hospitals):
            assert ran.figures == hospitals.local_figures(STUDY)
        assert ran.figures != hospitals.local_figures(STUDY) and ran.calls <= 200

        out, server = tmp_path / "out", hospitals.kit("server")
        hospitals.command("run", study, "--kit", server, "--out", out)
        hospitals.command("verify", out, "--roster", hospitals.kit("US") / "roster.json")
    again = json.loads((out / "results.json").read_text("utf-8"))["analyses"]["cox"]
    first = json.loads(ran.figures)["analyses"]["cox"]
    assert again["covariance"] == first["covariance"] and again["imputation"] == first["imputation"]
    assert list(again["imputation"]["columns"]) == ["inherit", "log(weight)"]
    assert again["sites_left_out"] == [] and 0 < again["terms"]["log(weight)"]["fmi"] < 1
