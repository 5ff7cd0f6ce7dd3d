"""Models that real sites run over gRPC, in their workers."""

import json

import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import confusion_matrix, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fedcomp as fc
from fedcomp.analytics import Study, save_onnx
from fedcomp.cli.main import main
from tests.analytics.predictors import MINE, MIXED, THEIRS, WHOLE, encoded, with_weights
from tests.analytics.support import deal
from tests.analytics.trials import FILES, FOLDER, NAMES
from tests.deployment.harness import Deployment

pytestmark = pytest.mark.slow


def approve(deployment, path, files, capsys):
    for site, file in files.items():
        arguments = [deployment.kit(site), path, "--data", f"patients={file}", "--acknowledge"]
        assert main(["approve", *map(str, arguments)]) == 0, capsys.readouterr()


def study_file(folder, sites, label, min_cell=5, **rest):
    header = {"data": "patients", "sites": [*sites], "min_cell": min_cell}
    analysis = {"kind": "validate", "model": "risk.onnx", "label": label, "by_site": True}
    document = {"study": header, "analyses": {"external": analysis}, **rest}
    (folder / "study.json").write_text(json.dumps(document))
    return folder / "study.json"


@pytest.fixture
def files(tmp_path):
    for site, rows in deal(THEIRS).items():
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    return {site: tmp_path / f"{site}.csv" for site in deal(THEIRS)}


def test_an_approval_binds_the_bytes_of_a_large_model(tmp_path, files, capsys):
    many = pd.concat(map(with_weights, range(10, 25)))
    model = RandomForestClassifier(random_state=0).fit(many[WHOLE], many.died)
    save_onnx(model, tmp_path / "risk.onnx")
    assert (tmp_path / "risk.onnx").stat().st_size > 2**24  # More than a message holds.
    path = study_file(tmp_path, files, "died")
    with Deployment(tmp_path / "deployment", files) as deployment:
        deployment.set_policy(*files, require_approval=True, min_cell=5)
        deployment.start_all({site: {"patients": file} for site, file in files.items()})
        study = Study.remote(deployment.kit("server"), schema=path)
        with pytest.raises(fc.ExecutionError, match="yet to approve"):
            study.run()
        approve(deployment, "last", files, capsys)
        result = study.run()
        found, expected = result["analyses"]["external"], model.predict(THEIRS[WHOLE])
        assert found["confusion"] == confusion_matrix(THEIRS.died, expected).tolist()
        arguments = [deployment.kit("s0"), path, "--data", f"patients={files['s0']}"]
        assert main(["review", *map(str, arguments)]) == 0
        assert found["model_digest"] in capsys.readouterr().out
        result.save(tmp_path / "results")
        arguments = [tmp_path / "results", "--roster", deployment.kit("server") / "roster.json"]
        assert main(["verify", *map(str, arguments)]) == 0, capsys.readouterr()
        save_onnx(LogisticRegression().fit(MINE[WHOLE], MINE.died), tmp_path / "risk.onnx")
        with pytest.raises(fc.ExecutionError, match="yet to approve"):
            study.run()


def test_open_sites_take_a_hidden_threshold_and_a_hidden_regressor(tmp_path, files):
    model = encoded(Ridge()).fit(MINE[MIXED], MINE.weight)
    with Deployment(tmp_path / "deployment", files) as deployment:
        deployment.start_all({site: {"patients": file} for site, file in files.items()})
        study = Study.remote(deployment.kit("server"), "patients")
        assert study.count("weight>71.3", hide_threshold=True)["count"] == sum(THEIRS.weight > 71.3)
        error = root_mean_squared_error(THEIRS.weight, model.predict(THEIRS[MIXED]))
        for hide in (False, True):
            assert study.validate(model, "weight", hide_model=hide)["rmse"] == pytest.approx(error)


@pytest.mark.skipif(not FOLDER.is_dir(), reason="the heart files are absent")
@pytest.mark.parametrize("min_cell", [1, 5])
def test_clevelands_model_at_the_other_hospitals_equals_r(tmp_path, capsys, min_cell):
    files = {site: file for site, file in FILES.items() if site != "cleveland"}
    mine = pd.read_csv(FILES["cleveland"], names=NAMES, na_values="?")
    columns = make_column_transformer(
        (OneHotEncoder(drop="first"), ["cp"]), remainder="passthrough"
    )
    model = make_pipeline(columns, LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12))
    model.fit(mine[["age", "sex", "cp", "thalach", "exang", "oldpeak"]], mine.num > 0)
    save_onnx(model, tmp_path / "risk.onnx")
    path = study_file(tmp_path, files, "num > 0", min_cell, names=NAMES)
    with Deployment(tmp_path / "deployment", files) as deployment:
        deployment.set_policy(*files, require_approval=True, min_cell=min_cell)
        deployment.start_all({site: {"patients": file} for site, file in files.items()})
        approve(deployment, path, files, capsys)
        found = Study.remote(deployment.kit("server"), schema=path).run()["analyses"]["external"]
    line = found["calibration"]
    assert found["rows"] == 554
    figures = [line["slope"], line["intercept"], found["brier"]]
    assert figures == pytest.approx([0.837767, 0.169024, 0.142431], abs=1e-6)
    room = 1e-6 if min_cell == 1 else 1e-3
    assert [found["auc"], found["auc_se"]] == pytest.approx([0.869571, 0.015442], abs=room)
