import numpy as np
import pytest

from fedcomp.cli.main import main

SCHEMA = """
[columns]
age = { bounds = [0, 120] }
sex = { levels = ["f", "m"] }
seen = { type = "date" }
height = { type = "number" }
"""


@pytest.fixture
def check(tmp_path, capsys):
    kits, address = str(tmp_path / "kits"), "127.0.0.1:1"
    assert main(["provision", kits, "--address", address, "--sites", "A", "B", "C"]) == 0

    def run(data, *options):
        capsys.readouterr()
        status = main(
            ["site", str(tmp_path / "kits/A"), "--data", f"t={data}", "--check", *options]
        )
        return status, "".join(capsys.readouterr())

    return run


def test_every_problem_is_listed_at_once(tmp_path, check):
    rows = "age,sex,seen,crp\n150,f,2020-01-01,1\n40,x,2020-01-02,<5\n41,m\n42,f,soon,3\n"
    (data := tmp_path / "a.csv").write_text(rows + "43,m,2020-01-03,4\n")
    (schema := tmp_path / "s.toml").write_text(SCHEMA)
    status, shown = check(data, "--schema", str(schema))
    assert status == 1 and "6 problems" in shown
    for cause in ("2 cells", "bounds", "schema lacks", "not a date", "below_limit", "'height'"):
        assert cause in shown


def test_a_studys_derived_column_need_not_be_in_the_file(tmp_path, check):
    (data := tmp_path / "a.csv").write_text("age\n40\n41\n")
    study = tmp_path / "study.toml"
    study.write_text('derive.months = "12 * age"\ncolumns.months.label = "Age (months)"\n')
    assert check(data, "--schema", str(study))[0] == 0


def test_with_no_schema_only_a_file_that_cannot_be_parsed_fails(tmp_path, check):
    (data := tmp_path / "a.csv").write_text("age,crp\n40,<5\n41,6\n")
    status, shown = check(data)
    assert status == 0 and "2 rows" in shown and "Warning: " in shown
    data.write_text("71.5\n")
    np.save(tmp_path / "a.npy", np.arange(3))
    assert check(data)[0] == check(tmp_path / "a.npy")[0] == 0
    for name, cause in [("a.csv", "quotation mark"), ("a.npy", "not a NumPy file")]:
        (tmp_path / name).write_text('age\n"40\n')
        status, shown = check(tmp_path / name)
        assert status == 1 and cause in shown


def test_a_databases_password_is_not_printed(tmp_path, check):
    status, shown = check(f"postgresql+psycopg://me:hunter2@/db?host={tmp_path}#t")
    assert status == 1 and "cannot be read" in shown and "hunter2" not in shown
