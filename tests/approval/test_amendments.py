"""A study's later life, with real processes and the officers' own commands."""

import json
import re
import tomllib

import pandas as pd
import pytest

import fedcomp as fc
from tests.approval.support import SITES, TUTORIAL, Hospitals

pytestmark = pytest.mark.slow


def test_the_tutorial_is_amended_and_then_gains_a_patient(tmp_path):
    def review(site, *words):
        data = f"cgd={hospitals.files[site]}"
        return " ".join(
            hospitals.command("review", hospitals.kit(site), *words, "--data", data).split()
        )

    def run():
        return json.loads(hospitals.run(study).figures)

    study = tomllib.loads(TUTORIAL.read_text("utf-8"))
    with Hospitals(tmp_path) as hospitals:
        hospitals.approve(TUTORIAL)
        hospitals.start_parties()

        del study["analyses"]["infection"]
        study["columns"]["treat"]["label"] = "Arm"
        first = run()
        assert [*first["analyses"]] == ["baseline", "cox"]
        assert "withheld" not in first["analyses"]["cox"] and '"Arm"' in json.dumps(first)
        assert "It needs no new approval" in review("US", "last")
        assert "No study waits" in review("US")

        before = study["analyses"]["cox"]["formula"]
        study["analyses"]["cox"]["formula"] = formula = before.replace("+ age", "+ sex + age")
        with pytest.raises(fc.ExecutionError, match="yet to approve"):
            run()
        for site in SITES:
            [fingerprint] = re.findall(r"\* (\w{12}), last sent", review(site))
            differences = review(site, fingerprint).split("only this differs: ")[1]
            assert differences.startswith(
                "* The analysis 'cox' has changed "
                f'- formula: "{formula}" (it was "{before}") '
                '- added: the column sex - added: for sex, categories: ["male", "female"] '
                "* The analysis 'infection' is deleted No flags"
            )
            hospitals.approve(fingerprint, site)
        second = run()
        assert "sex=female" in second["analyses"]["cox"]["terms"]
        assert second["analyses"]["baseline"] == first["analyses"]["baseline"]

        rows = pd.read_csv(hospitals.files["NIH"])
        added = rows[rows.age >= 2][:1].assign(patient=999)
        pd.concat([rows, added]).to_csv(hospitals.files["NIH"], index=False)
        study["study"]["title"] = "Another study altogether"
        hospitals.approve(study)
        third = run()
        assert all("fewer than 5" in each["withheld"] for each in third["analyses"].values())
        assert {step["rows"] for step in third["flow"]} == {None}

        hospitals.approve(study, *SITES[1:], options=["--override-history"])
        assert run() == third
        hospitals.approve(study, SITES[0], options=["--override-history"])
        assert run()["analyses"]["cox"]["rows"] == second["analyses"]["cox"]["rows"] + 1
