"""Reading a job's file, and its review. Neither runs any of its code."""

import json
import shutil

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.cli.main import main
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.jobs.checkpoints import Checkpoints, state_folder
from fedcomp.jobs.file import parse_job, read_job
from fedcomp.learning import load_site_budget, set_site_budget
from tests.jobs.support import CODE, Clinics, rows_of, write_job
from tests.processes import ROOT

VERSION_1 = ROOT / "tests/jobs/fixtures/v1"
PRIVATE = {
    "privacy": {"epsilon": 3, "delta": 1e-5, "clip_norm": 1},
    "outputs": {"metrics": None, "evaluation": None},
}


def test_what_version_1_stored_is_still_read(tmp_path, capsys):
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    job, [approval] = read_job(folder / "job.toml"), Approvals(folder).all()
    assert job.digest == approval.fingerprint == parse_job(approval.document).digest
    assert (job.rounds, job.models, job.optimizer) == (2, (2,), fc.learning.SGD(1, 0.5))
    assert main(["verify", str(folder / "out"), "--roster", str(folder / "roster.json")]) == 0
    assert job.digest in capsys.readouterr().out
    fields, arrays = Checkpoints(folder / "checkpoints").load(3)
    assert fields["models"] == json.loads((folder / "out/results.json").read_text())["models"]
    assert {*arrays} == {"weights/stepped0", "velocity/stepped0", "sent/evaluated"}


def test_a_copy_from_windows_is_the_same_job(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    for name in ("job.toml", "risk.py"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    assert read_job(folder / "job.toml").digest == read_job(VERSION_1 / "job.toml").digest


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"job": {"version": 2}}, "has version 2, and this release reads `version = 1`"),
        ({"job": {"round": 2}}, "Did you mean 'rounds'"),
        ({"job": {"rounds": 0}}, "`rounds` is a whole number"),
        ({"job": {"sites": ["A", "A", "B"]}}, "each site once"),
        ({"job": {"train": "os:system"}}, "is not in the job's `code`"),
        ({"job": {"code": ["../lines.py"]}}, "in or below its own folder"),
        ({"job": {"code": ["lines.py", "absent.py"]}}, "no such file"),
        ({"job": {"files": ["model.pt"]}}, "should end in one of"),
        ({"job": {"files": ["a.Dist-Info/entry_points.txt"]}}, "libraries run what"),
        ({"job": {"evaluate": None}}, "go together"),
        ({"inputs": {"x": "float"}}, "the type of one row"),
        ({"optimizer": {"kind": "adam", "momentum": 0.5}}, "unknown key 'momentum'"),
        ({"schedule": {"rate": [1, 2]}}, "rate needs a value for each round"),
        ({"outputs": {"models": [4]}}, "from 1 to 3"),
        ({"privacy": PRIVATE["privacy"]}, "no noise would be on them"),
        ({"privacy": {}}, r"`epsilon` in \[privacy\]"),
        ({**PRIVATE, "job": {"seed": 0, "evaluate": None}}, "Leave out `seed`"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, tables, message):
    with pytest.raises(fc.FedcompError, match=message):
        read_job(write_job(tmp_path, **tables))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"lines.py": "# coding: utf-7\n# +AAo-print(1)"}, "another encoding"),
        ({"lines.py": "# A comment\rprint(1)"}, "not plain lines"),
        ({"lines.py": "def ("}, "cannot be read as Python"),
        ({"json.py": ""}, "Python has a module named json"),
        ({"/tmp/a.py": ""}, "in or below"),
        ({"a/../../b.py": ""}, "in or below"),
        ({"lines.pyc": ""}, "should end in"),
    ],
)
def test_source_that_would_not_run_as_it_reads_is_refused(tmp_path, source, message):
    document = read_job(write_job(tmp_path)).document
    with pytest.raises(fc.FedcompError, match=message):
        parse_job({**document, "source": {**document["source"], **source}})


def test_a_folder_stands_for_its_files(tmp_path):
    for name in (
        "parts/__init__.py",
        "parts/a.py",
        "parts/.git/b.py",
        "parts/words.txt",
        "parts/c.pt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    job = read_job(write_job(tmp_path, job={"code": ["lines.py", "parts/"], "files": ["parts"]}))
    assert [*job.source, *job.attached] == [
        "lines.py",
        "parts/__init__.py",
        "parts/a.py",
        "parts/words.txt",
    ]


@pytest.fixture
def clinics(tmp_path):
    return Clinics(tmp_path)


def reviewed(clinics, code=CODE, *options, exit_code=0, **tables):
    path = write_job(clinics.folder / "job", code, **tables)
    return " ".join(clinics.at("A", "review", path, *options, code=exit_code).split())


def test_a_review_shows_the_source_and_runs_none_of_it(clinics, tmp_path):
    code = CODE + f"\nPath({str(tmp_path / 'ran')!r}).touch()  # <script>\u202e\n"
    text = reviewed(clinics, code, "--report", tmp_path / "page.html")
    for part in (
        "No flags",
        "It imports: numpy, pathlib, posix.",
        "all 10 rows",
        "It adds no noise",
    ):
        assert part in text
    assert "The model after round 3" in text and "32: note(" in text and "\\u202e" in text
    assert "&lt;script&gt;" in (tmp_path / "page.html").read_text()
    clinics.at("A", "approve", tmp_path / "job/job.json")
    assert not (tmp_path / "ran").exists()


def test_the_examples_draw_no_flag(clinics):
    arrays = {"age": np.ones(9), "stay": np.ones(9), "text": np.array(["a"] * 9, "S")}
    np.savez(clinics.files["A"], **arrays, readmitted=np.ones(9), label=np.ones(9))
    for name, clinics.data in {"logistic": "patients", "lora": "messages"}.items():
        assert "No flags" in clinics.at("A", "review", ROOT / "examples/jobs" / name / "job.toml")


def test_code_that_reaches_out_is_flagged(clinics):
    text = reviewed(clinics, CODE + "def f(model):\n import urllib.request\n eval(model.eval())")
    assert "`urllib` at line 51, which can reach the network" in text
    assert "2 flags" in text and "`eval` at line 52, which can run code" in text


def test_a_job_that_does_not_fit_cannot_be_approved(clinics):
    assert "It has: x, y" in reviewed(clinics, exit_code=1, inputs={"z": "int32"})
    assert "min_clients is 2" in reviewed(clinics, exit_code=1, job={"sites": ["A", "B"]})
    clinics.set_policy("A", columns=["x"])
    assert "'y', which is not in the policy's" in reviewed(clinics, exit_code=1)
    clinics.at("A", "approve", clinics.folder / "job/job.json", code=1)


@pytest.mark.parametrize("as_table", [False, True])
def test_the_review_says_whether_a_patient_or_a_row_is_protected(clinics, as_table):
    def review(ids, **job):
        np.savez(clinics.files["A"], **rows_of(0), patient=ids)
        return reviewed(clinics, **PRIVATE, job={"evaluate": None, **job})

    def review_table(ids, **job):
        clinics.files["A"] = clinics.folder / "A.csv"
        clinics.files["A"].write_text("patient,y\n" + "".join(f"p{each},1\n" for each in ids))
        return reviewed(clinics, **PRIVATE, inputs={"x": None}, job={"evaluate": None, **job})

    review = review_table if as_table else review
    assert "a patient may have several" in review(np.arange(10))
    text = review(np.arange(10), id="patient")
    assert "protects each patient" in text and "No flags" in text
    text = review(np.arange(10) // 3, id="patient")
    assert "1 flag" in text and "a row, not a patient, and a patient has up to 3 rows" in text


def test_a_site_has_one_budget(clinics, tmp_path, monkeypatch):
    path, state = (
        write_job(tmp_path / "job", **PRIVATE, job={"evaluate": None}),
        clinics.kit("A") / "state",
    )
    clinics.at("A", "approve", path, "--budget", "10")
    loose = {**PRIVATE, "privacy": {**PRIVATE["privacy"], "delta": 0.1}}
    assert "Its delta of 0.1" in reviewed(clinics, **loose, job={"evaluate": None})
    clinics.at("A", "approve", path, "--budget", "12", "--acknowledge")
    assert (load_site_budget(state).epsilon, load_site_budget(state).delta) == (12, 1e-5)
    assert "with no [privacy] this job escapes it" in reviewed(clinics)
    set_site_budget(tmp_path / "other", 99, 1e-5)
    monkeypatch.setenv("FEDCOMP_SITE_STATE", str(tmp_path / "other"))
    with pytest.raises(fc.InvalidValueError, match="A site has one budget"):
        state_folder(clinics.kit("A"))
