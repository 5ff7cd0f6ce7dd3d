"""The UCI heart-disease files of four hospitals, which are not in the repository."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from fedcomp.cli.main import main
from tests.analytics.support import assert_matches
from tests.analytics.trials import FILES, FOLDER, NAMES
from tests.deployment.harness import Deployment

MODEL = "age,sex,cp,trestbps,chol,thalach,exang,oldpeak"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the heart files are absent")


@pytest.fixture(scope="module", params=["files", "grpc"])
def where(request, tmp_path_factory):
    if request.param == "files":
        yield [f"{site}={file}" for site, file in FILES.items()]
        return
    with Deployment(tmp_path_factory.mktemp("deployment"), FILES) as deployment:
        deployment.start_all({site: {"heart": file} for site, file in FILES.items()})
        yield ["--kit", str(deployment.kit("server")), "--data", "heart"]


@pytest.fixture
def run(where, tmp_path, capsys):
    def run(*arguments, columns=None, status=0):
        schema = tmp_path / "schema.json"
        schema.write_text(json.dumps({"names": NAMES, "columns": columns or {}}))
        found = main([*arguments, *where, "--schema", str(schema), "--json"])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else json.loads(printed.out)

    return run


def pooled():
    return pd.concat([pd.read_csv(f, names=NAMES, na_values="?") for f in FILES.values()])


def test_statistics(run):
    result = run("stats")
    for name, count, mean, std in [
        ("age", 920, 53.510870, 9.424685),
        ("trestbps", 861, 132.132404, 19.066070),
        ("chol", 890, 199.130337, 110.780810),
        ("oldpeak", 858, 0.878788, 1.091226),
    ]:
        column = result["columns"][name]
        assert (column["count"], column["mean"], column["std"]) == pytest.approx(
            (count, mean, std), abs=5e-7
        )
        assert (column["median"], column["quantile_error"]) == (pooled()[name].median(), 0)
    assert result["sites"] == list(FILES)
    assert [own.split()[0] for own in result["warnings"] if "spike" in own] == ["chol"]


def test_hidden_threshold(run):
    assert run("count", "--where", "trestbps>140", "--hide-threshold")["count"] == 209


def test_the_first_ten_columns(run):
    result = run("regress", "--label", "num>0", "--features", ",".join(NAMES[:10]))
    assert (result["rows"], round(result["accuracy"], 4)) == (740, 0.8068)
    rows = pooled()[[*NAMES[:10], "num"]].dropna()
    design = sm.add_constant(rows[NAMES[:10]])
    assert_matches(result, sm.Logit(rows.num > 0, design).fit(disp=0, tol=1e-12))


@pytest.mark.parametrize(("missing", "odds"), [([], [0.82, 0.75, 0.90]), ([0], [1.25, 1.04, 1.50])])
def test_zeros_reverse_cholesterols_odds_ratio(run, missing, odds):
    columns = {name: {"missing": missing} for name in ("chol", "trestbps")}
    options = ["--features", MODEL, "--categorical", "cp", "--per", "chol=50"]
    result = run("regress", "--label", "num>0", *options, columns=columns)
    term = result["terms"]["chol"]
    assert np.round([term["odds_ratio"], term["odds_low"], term["odds_high"]], 2).tolist() == odds
    assert result["sites_left_out"] == ["switzerland"] * len(missing)
    assert any("spike" in own for own in result["warnings"]) == (not missing)


def test_one_patient_each_from_two_hospitals_is_refused(run):
    error = run("regress", "--label", "num>0", "--features", ",".join(NAMES[:13]), status=1)
    assert "Refused: the analysis needs at least 3 contributing sites" in error
    assert "There is none at switzerland." in error
