import io
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from fedcomp.cli.main import main
from tests.processes import run_python

FILES = {
    "a.csv": "x,y\n1,10\n2,\n3,30\n",
    "b.csv": "Y;X\n40,5;4\n50;5\n",
    "c.csv": "x,y\n6,1\n7,2\n",
}
BASE_INSTALL = """
import sys
for name in ("scipy", "sklearn", "tensorflow", "concrete", "pyarrow", "openpyxl", "grpc"):
    sys.modules[name] = None
from fedcomp.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def test_small_files_get_count_mean_and_std_in_the_base_install(tmp_path):
    done = run_python("-c", BASE_INSTALL, "stats", *FILES, "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    x, y = json.loads(done.stdout, parse_constant=pytest.fail)["columns"].values()
    assert (x["count"], x["mean"], x["std"]) == (7, 4, pytest.approx((28 / 6) ** 0.5))
    assert (y["count"], y["missing"], y["mean"], y["median"]) == (6, 1, 22.25, None)
    assert "Quartiles of fewer than 10 values are suppressed" in done.stderr


def test_a_result_needs_three_sites_with_more_than_one_patient(capsys):
    assert main(["stats", "a.csv", "b.csv"]) == 1
    assert "at least 3 sites (min_clients)" in capsys.readouterr().err
    assert main(["stats", "a.csv", "b.csv", "--min-clients", "2"]) == 0
    assert re.search(r"^x, mean \(SD\) +3\.0 \(1\.6\)", capsys.readouterr().out, re.M)
    Path("c.csv").write_text("x,y\n6,1\n")
    assert main(["stats", *FILES]) == 1
    assert "more than one patient" in capsys.readouterr().err
    assert main(["stats", *FILES, "--min-cell", "1"]) == 0


def test_files_of_one_name_are_named_by_their_folders(capsys):
    for name, text in FILES.items():
        Path(name[0]).mkdir()
        Path(name[0], "data.csv").write_text(text)
    assert main(["stats", "a/data.csv", "b/data.csv", "Bern=c/data.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sites"] == ["Bern", "a", "b"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["./a.csv"], "given twice"),
        (["d.csv"], "d.csv: No such file"),
        (["."], "has 3 tables"),
        (["--schema", "a.csv"], "not a schema"),
        (["--schema", "empty.toml"], "is empty"),
        (["--schema", "s.toml"], "overrides for 'zurich', which is not a site"),
        (["--csv", "a.csv"], "already in use"),
        (["--csv", "s.toml"], "not an earlier result"),
        (["--report", "no/r.html"], "a folder that exists"),
    ],
)
def test_a_mistake_gets_a_message_and_harms_no_file(capsys, more, message):
    Path("s.toml").write_text("[sites.zurich]\n")
    Path("empty.toml").touch()
    assert main(["stats", *FILES, *more]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert Path("a.csv").read_text() == FILES["a.csv"]


@pytest.mark.parametrize(
    "arguments",
    [
        "stats",
        "stats a.csv --kit k --data d",
        "stats --kit k",
        "stats --kit k --data d --min-rows 1",
        "stats a.csv --min-cell 0",
        "stats --report a.csv b.csv c.csv",
        "regress a.csv --label x",
        "regress a.csv --label x --features y --per y",
        "count a.csv --where x>1 --grid 1:2",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        main(shlex.split(arguments))
    assert caught.value.code == 2


def test_a_terminal_without_a_names_letters_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["count", "Zürich=a.csv", "b.csv", "c.csv", "--where", "x>0"]) == 0
    assert rb"Z\xfcrich" in sys.stdout.buffer.getvalue()


def test_a_csv_can_be_written_again():
    for _ in range(2):
        assert main(["stats", *FILES, "--csv", "out.csv"]) == 0
    assert '"x, mean (SD)","4.0 (2.2)"' in Path("out.csv").read_text("utf-8-sig")


def test_an_infinite_number_gets_one_plain_error_under_python_m(tmp_path):
    Path("c.csv").write_text("x,y\n6,1\ninf,2\n7,3\n8,5\n9,4\n")
    done = run_python("-m", "fedcomp", "stats", *FILES, cwd=tmp_path)
    assert done.stderr.startswith("fedcomp: error: c.csv, line 3, column 'x': a number that is inf")
