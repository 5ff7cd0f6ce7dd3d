"""Real sites train boosted trees over gRPC, and then validate them."""

import json

import pytest

from fedcomp.analytics import Study
from fedcomp.cli.main import main
from tests.analytics.support import deal, drawing_as, patients
from tests.deployment.harness import Deployment

pytestmark = pytest.mark.slow


def test_an_approved_study_gives_the_local_model(tmp_path, capsys):
    files = {site: tmp_path / f"{site}.csv" for site in ("s0", "s1", "s2")}
    for site, rows in deal(patients(900)).items():
        rows.to_csv(files[site], index=False)
    path, out = tmp_path / "study.json", tmp_path / "results"

    def command(*words, code=0):
        assert main([*map(str, words)]) == code, capsys.readouterr()
        return " ".join(capsys.readouterr().out.split())

    def approved(analysis):
        header = {"data": "patients", "sites": [*files]}
        columns = {"arm": {"levels": ["placebo", "low", "high"]}}
        document = {"study": header, "columns": columns, "analyses": {"risk": analysis}}
        path.write_text(json.dumps(document))
        for site, file in files.items():
            words = ["approve", deployment.kit(site), path, "--data", f"patients={file}"]
            command(*words, code=1)
            command(*words, "--acknowledge")
        review = command("review", *words[1:])
        return review, Study.remote(deployment.kit("server"), schema=path, sums="masks").run()

    with Deployment(tmp_path / "deployment", files) as deployment:
        deployment.set_policy(*files, require_approval=True, min_cell=5)
        deployment.start_all({site: {"patients": file} for site, file in files.items()})
        settings = {"label": "died", "features": ["age", "dose", "arm"], "trees": 20}
        review, result = approved({"kind": "boost", **settings})
        assert "a model remembers its data" in review and "some will hold one patient" in review
        with drawing_as(deployment):
            local = Study(files, schema=path, sums="masks").run()
        found, expected = (each["analyses"]["risk"] for each in (result, local))
        # Each new kit holds out another 90 patients, whose AUC varies too much to test.
        assert found["training_loss"][-1] < 0.92 * found["training_loss"][0]
        for key in "model", "held_out", "training_loss", "held_out_loss", "importance":
            assert found[key] == expected[key]
        result.save(out)
        verifying = ["verify", out, "--roster", deployment.kit("server") / "roster.json"]
        command(*verifying)
        found["model"]["base"] = 0.25
        (out / "results.json").write_text(result.to_json())
        command(*verifying, code=1)
        model = "results/model-risk.json"
        _, validated = approved({"kind": "validate", "model": model, "label": "died"})
    expected = Study(files, sums="masks").validate(local, "died")
    assert validated["analyses"]["risk"]["confusion"] == expected["confusion"]
