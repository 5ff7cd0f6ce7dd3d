import json
import tomllib

import numpy as np
import pandas as pd
import pytest

from tests.approval.support import Hospitals
from tests.processes import ROOT

pytestmark = pytest.mark.slow

STUDY = ROOT / "tests/analytics/inputs/follow_up.toml"


def patients(seed, size=150):
    rng = np.random.default_rng(seed)
    age, days = rng.integers(30, 90, size), rng.exponential(400, size).round() + 20
    return pd.DataFrame(
        {
            "age": age,
            "arm": np.where(rng.logistic(60, 30, size) < age, "new", "usual"),
            "days": days,
            "joined": rng.integers(0, 20, size),
            "cause": rng.choice(["censored", "relapse", "death"], size),
            "stands_for": rng.uniform(1, 3, size).round(2),
        }
    )


def test_approved_sites_give_the_local_figures_and_they_verify(tmp_path):
    study, out = tomllib.loads(STUDY.read_text("utf-8")), tmp_path / "out"
    with Hospitals(tmp_path) as hospitals:
        for seed, path in enumerate(hospitals.files.values()):
            patients(seed).to_csv(path, index=False)
        hospitals.approve(STUDY)
        hospitals.start_parties()
        kit = ["--kit", hospitals.kit("server"), "--sums", "masks"]
        hospitals.command("run", STUDY, *kit, "--out", out)
        assert hospitals.run(study).figures == hospitals.local_figures(study)
    results = out / "results.json"
    hospitals.command("verify", results, "--roster", hospitals.kit("US") / "roster.json")
    analyses = json.loads(results.read_text())["analyses"]
    assert analyses["incidence"]["groups"]["new"]["incidence"]["200"] > 0
    assert analyses["fine_gray"]["ph_test"]["dof"] == 2
