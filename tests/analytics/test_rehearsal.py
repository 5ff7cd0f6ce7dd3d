import csv
import json
import re
import subprocess
import sys
import tomllib
import zipfile

import attrs
import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fedcomp as fc
from fedcomp.analytics import Study, save_onnx
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.count.method import CountRows
from fedcomp.analytics.methods.count.results import Counted
from fedcomp.analytics.methods.interface import Declaration, Method
from fedcomp.analytics.paper.layout import REHEARSAL
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import ask
from fedcomp.analytics.rehearsal import reading, running
from fedcomp.analytics.rehearsal.cohort import make_up
from fedcomp.analytics.rehearsal.files import files_of
from fedcomp.analytics.report import as_text
from fedcomp.analytics.study.file import load_study_file
from fedcomp.cli.main import main
from tests.processes import ROOT

DEMANDING = ROOT / "tests/analytics/inputs/demanding.toml"
OMOP = ROOT / "examples/omop/study.toml"
HEADER = {"data": "patients", "sites": ["A", "B", "C"]}
COUNT = {"older": {"kind": "count", "where": "age > 50"}}


@attrs.frozen(kw_only=True)
class Rare(Method):
    kind = "rare"
    result_type = Counted
    document = staticmethod(CountRows.document)

    condition: str = options.expression("what to count", required=True)

    def declare(self, scope):
        return Declaration(words="counts", queries=[Counts], needs=[scope.variable(self.condition)])

    def run(self, bound):
        [[count]] = yield from ask(Counts(bound.patients, [bound.declaration.needs[0].node]))
        if count < 30:
            raise fc.InvalidValueError("There are too few.")
        return Counted(where=self.condition, count=count)


def every_study():
    for folder in ("examples", "tests"):
        for path in sorted((ROOT / folder).rglob("*.toml")):
            if "analyses" in tomllib.loads(path.read_text("utf-8")) and path != DEMANDING:
                marks = [pytest.mark.slow] if path == OMOP else []
                yield pytest.param(path, id=str(path.relative_to(ROOT)), marks=marks)
    for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")]):
        blocks = re.findall(r"^```toml\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        for number, block in enumerate(blocks):
            if "analyses" in (study := tomllib.loads(block)):
                yield pytest.param(study, id=f"{page.name}-{number}")


def made_up(study, folder, seed=0):
    plan = reading.plan_alone(load_study_file(study))
    files = files_of(plan, make_up(plan, seed))
    running._write(folder, files.contents)
    return {site: folder / path for site, path in files.sites.items()}


def save_model(path, classes):
    rows = pd.DataFrame(np.random.default_rng(0).normal(50, 10, (90, 2)), columns=["age", "sbp"])
    save_onnx(LogisticRegression().fit(rows, np.resize(classes, 90)), path)


def findings(**study):
    return running.findings(plan_study({"study": HEADER, **study}))


@pytest.fixture(scope="module")
def demanding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    return folder, running.rehearse(DEMANDING, folder)


@pytest.mark.parametrize("study", [*every_study()])
def test_every_study_rehearses_and_its_files_pass_check(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "risk.onnx" in str(study):
        save_model("risk.onnx", [0, 1])
    sites = Study(made_up(study, tmp_path), schema=study, sums="masks")
    analyses = sites.run()["analyses"]
    withheld = {name: own["withheld"] for name, own in analyses.items() if "withheld" in own}
    assert withheld == {}
    assert sites.check()["findings"] == []


def test_a_demanding_study_runs_whole(demanding):
    folder, done = demanding
    assert (done.mistakes, done.slips) == ([], [])
    flow = done.result["flow"]
    assert all(step["excluded"] >= 10 for step in flow[1:]) and flow[-1]["rows"] >= 600
    for name in ("curve", "cox", "weighted", "standardised", "obese"):
        assert "*" not in as_text(done.result.documents[name])
    checked = Study(sorted((folder / "data").iterdir()), schema=DEMANDING, sums="masks").check()
    # The study gives Graz no code for one level of sex, so its real file would stand out too.
    assert {each["column"] for each in checked["findings"]} == {"sex"}


def test_each_site_writes_its_own_way(demanding):
    data = demanding[0] / "data"
    bern = pd.read_csv(data / "Bern.csv")
    graz = pd.read_csv(data / "Graz.csv", sep=";", encoding="cp1252", dtype=str)
    assert set(bern.arm) == {0, 1, 9, -9} and bern["Record no"].is_unique
    assert set(graz.Geschlecht) == {"w", "männlich", "-9"} and "score" not in graz
    assert {"0", "k.A."} <= set(graz.chol)
    chol = graz.chol[~graz.chol.isin(["0", "k.A.", "-9"])].str.replace(",", ".").astype(float)
    assert chol.between(50 / 38.67, 700 / 38.67).all()
    assert (bern.score[bern.score != -9] % 0.5 == 0).all()
    assert bern.crp.str.startswith("<").any() and bern.crp.str.startswith(">").any()
    assert set(bern.status) >= {1, 2} and set(bern.relapsed) - {-9} == {0, 1}
    assert (bern.infections[bern.infections != -9] % 1 == 0).all()
    assert bern.enrolled.str.fullmatch(r"\d\d/\d\d/\d{4}").all()
    lyon = (data / "Lyon.csv").read_text("utf-8").splitlines()
    assert lyon[1:3] == ["", ""] and lyon[-2:] == 2 * [REHEARSAL]


def test_every_output_is_marked(demanding):
    folder, done = demanding
    for path in done.written:
        if path.parent.name == "data":
            assert b"made-up" in path.read_bytes().splitlines()[5]
        elif path.suffix in (".docx", ".xlsx") and path.stem != "dictionary":
            with zipfile.ZipFile(path) as packed:
                pages = [n for n in packed.namelist() if re.search(r"/(sheet|header)\d+\.xml$", n)]
                assert pages and all(REHEARSAL.encode() in packed.read(n) for n in pages)
        elif path.suffix in (".html", ".svg", ".tex") and path.stem != "dictionary":
            assert REHEARSAL in path.read_text("utf-8")
    for name in ("results.json", "record.json"):
        assert json.loads((folder / name).read_text("utf-8"))["rehearsal"] is True
    assert REHEARSAL in done.result.to_csv() and done.result.to_frame("cox").rehearsal.all()


def test_verify_refuses_a_rehearsal(demanding, tmp_path, capsys):
    sites = ["Bern", "Graz", "Lyon", "Wien"]
    assert main(["provision", str(tmp_path), "--address", "127.0.0.1:8443", "--sites", *sites]) == 0
    [roster, *_] = tmp_path.rglob("roster.json")
    assert main(["verify", str(demanding[0]), "--roster", str(roster)]) == 1
    assert "no signatures" in capsys.readouterr().err


def test_the_dictionary_says_what_to_export(demanding):
    folder, done = demanding
    [table] = done.dictionary.tables
    rows = {row.label: list(row.cells) for row in table.rows}
    assert rows["chol"] == [
        "Cholesterol (mg/dl)",
        "number",
        "50 to 700",
        "0, -9",
        "table1, cox, weighted",
    ]
    assert rows["arm"][1:3] == ["category", "0 or 9 = placebo; 1 = drug"]
    assert rows["enrolled"][1:3] == ["date", "in the format %d/%m/%Y"]
    assert rows["infections"][2] == "a count" and rows["pregnant"][2:] == [
        "0 or 1",
        "-9",
        "the criteria",
    ]
    assert not {"notes", "bmi", "age"} & rows.keys()
    page = (folder / "dictionary.html").read_text("utf-8")
    assert "<b>" not in page and "in the file as Geschlecht; w = female; männlich = male" in page
    assert "multiplies by 38.67" in page and "not needed" in page
    book = openpyxl.load_workbook(folder / "dictionary.xlsx")
    cells = [cell for sheet in book for row in sheet for cell in row]
    assert {"=1+1", "-9"} <= {c.value for c in cells} and all(c.data_type != "f" for c in cells)
    with (folder / "dictionary.csv").open(encoding="utf-8-sig") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def test_a_study_of_several_tables_gets_a_folder_for_each_site(tmp_path):
    study = {
        "id": "patient",
        "include": ["tests >= 4"],
        "study": HEADER,
        "columns": {"enrolled": {"type": "date"}, "hiv": {"levels": {"no": 0, "yes": 1}}},
        "tables": {"labs": {"id": "person"}},
        "derive": {
            "tests": {"from": "labs", "take": "count", "where": 'starts_with(test, "hba")'},
            "hiv": {"from": "labs", "take": "any", "where": 'test == "hiv" and result == "pos"'},
            "crp": {
                "from": "labs",
                "take": "last",
                "value": "result",
                "order": "taken",
                "where": 'test == "crp" and taken <= enrolled and taken >= enrolled - 30',
            },
        },
        "analyses": {"model": {"kind": "regress", "formula": "hiv ~ log(crp) + tests"}},
    }
    done = running.rehearse(study, tmp_path)
    assert done.mistakes == []
    rows = 0
    for site in HEADER["sites"]:
        patients = pd.read_csv(tmp_path / "data" / site / "patients.csv", parse_dates=["enrolled"])
        labs = pd.read_csv(tmp_path / "data" / site / "labs.csv", parse_dates=["taken"])
        labs = labs.merge(patients, left_on="person", right_on="patient")
        tests = labs[labs.test.str.startswith("hba")].person.value_counts()
        recent = labs[(labs.test == "crp") & (labs.enrolled - labs.taken).dt.days.between(0, 30)]
        rows += len(set(recent.person) & set(tests[tests >= 4].index))
    assert done.result["analyses"]["model"]["rows"] == rows > 100
    labs = {row.label: row.cells[1:3] for row in done.dictionary.tables[1].rows}
    assert labs["test"] == ["text", "the study looks for hba…, hiv, crp"]
    assert (labs["taken"][0], labs["result"][0]) == ("date", "number or text")


def test_without_a_study_table_the_uses_say_what_a_column_is(tmp_path):
    study = {
        "names": ["sex", "smoker", "seen", "left", "stage", "died", "unused"],
        "include": ['seen >= "2020-01-01"', "smoker != never"],
        "analyses": {
            "curve": {"kind": "survival", "time": "days(seen, left)", "event": "died", "by": "sex"},
            "model": {
                "kind": "regress",
                "formula": "died ~ C(stage)",
                "where": 'sex == "female"',
                "reference": {"stage": 1},
            },
        },
    }
    sites = made_up(study, tmp_path)
    analyses = Study(sites, schema=study, sums="masks").run()["analyses"]
    assert [*sites] == ["site1", "site2", "site3"]
    assert [*analyses["curve"]["groups"]] == ["female", "other"] and "terms" in analyses["model"]


def test_an_outside_method_rehearses_by_its_declaration():
    study = {
        "study": {**HEADER, "methods": ["tests.analytics.test_rehearsal:Rare"]},
        "analyses": {"rare": {"kind": "rare", "condition": "a / b > 40 and c == 7"}},
    }
    assert running.findings(plan_study(study, study["study"]["methods"])) == []


def test_a_model_is_validated_on_its_own_classes(tmp_path):
    save_model(tmp_path / "model.onnx", [2, 5, 7])
    analysis = {"kind": "validate", "model": "model.onnx", "label": "y"}
    study = tmp_path / "study.json"
    study.write_text(json.dumps({"study": HEADER, "analyses": {"a": analysis}}))
    result = Study(made_up(study, tmp_path), schema=study, sums="masks").run()["analyses"]["a"]
    assert result["classes"] == [2, 5, 7] and result["rows"] == 600


@pytest.mark.slow
def test_the_files_depend_on_the_seed_alone(tmp_path, monkeypatch):
    def files(name, seed):
        return [
            path.read_bytes() for path in made_up(OMOP, tmp_path / name, seed)["east"].glob("*")
        ]

    code = (
        f"import sys, pathlib, {__name__} as t; t.made_up(sys.argv[1], pathlib.Path(sys.argv[2]))"
    )
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    subprocess.run([sys.executable, "-c", code, OMOP, tmp_path / "child"], check=True, cwd=ROOT)
    there = [path.read_bytes() for path in (tmp_path / "child/east").glob("*")]
    assert sorted(there) == sorted(files("here", 0)) != sorted(files("other", 1))


def test_the_mistakes_in_the_text_come_all_at_once(tmp_path):
    study = {
        "study": HEADER,
        "sites": {"D": {"decimal": ","}},
        "derive": {"band": "cut(age, [65, 50])"},
        "columns": {"sex": {"levels": ["F", "M"]}},
        "analyses": {
            "a": {"kind": "count", "where": "sex == male"},
            "b": {"kind": "regress", "formula": "y ~ x", "modle": "poisson"},
            "c": {"kind": "stats", "columns": ["band"]},
            "d": {"kind": "stats", "by": "band", "columns": ["y"]},
        },
    }
    with pytest.raises(fc.InvalidValueError) as caught:
        running.rehearse(study, tmp_path)
    for cause in ("overrides for 'D'", "3 mistakes", "no level 'male'", "'modle'", "the lowest"):
        assert str(caught.value).count(cause) == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "study, cause",
    [
        ({"include": ["age > 65", "age < 18"], "analyses": COUNT}, "the criterion 'age < 18'"),
        (
            {
                "columns": {"age": {"bounds": [0, 120]}},
                "analyses": {"a": {"kind": "stats", "columns": ["x"], "where": "age > 200"}},
            },
            "analyses.a: No patient could be made up who meets its `where`",
        ),
        (
            {
                "columns": {"y": {"bounds": [2, 9]}},
                "analyses": {"a": {"kind": "regress", "formula": "y ~ x", "model": "logistic"}},
            },
            "needs a label of 0 and 1",
        ),
        (
            {"columns": {"d": {"type": "date"}}, "include": 'd > "9999-12-30"', "analyses": COUNT},
            "the criterion 'd > ",
        ),
        ({"sites": {"A": {"absent": ["age"]}}, "analyses": COUNT}, "at least 3 contributing sites"),
        (
            {"columns": {"weight": {}}, "include": "wieght > 3", "analyses": COUNT},
            "Did you mean 'weight'?",
        ),
        ({"derive": {"idle": "days(a, b)"}, "analyses": COUNT}, "days() takes dates"),
    ],
)
def test_the_mistakes_that_only_a_run_shows(study, cause):
    [found] = findings(**study)
    assert cause in found


def test_a_review_shows_what_a_rehearsal_finds(tmp_path, capsys):
    study = {"study": HEADER, "include": ["age > 65", "age < 18"], "analyses": COUNT}
    (tmp_path / "study.json").write_text(json.dumps(study))
    pd.DataFrame({"age": range(30, 60)}).to_csv(tmp_path / "a.csv", index=False)
    main(["provision", str(tmp_path), "--address", "127.0.0.1:8443", "--sites", "A", "B", "C"])
    data = f"patients={tmp_path / 'a.csv'}"
    main(["review", str(tmp_path / "A"), str(tmp_path / "study.json"), "--data", data])
    [found] = findings(**study)
    assert found in " ".join(capsys.readouterr().out.split())


def test_the_command_writes_the_rest_and_fails(tmp_path, capsys):
    impossible = {"kind": "stats", "columns": ["x"], "where": "x > 2 and x < 1"}
    study = tmp_path / "study.json"
    study.write_text(json.dumps({"study": HEADER, "analyses": {**COUNT, "a": impossible}}))
    assert main(["rehearse", str(study), "--out", str(tmp_path), "--rows", "50"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith(REHEARSAL) and "found 1 problem.\n- analyses.a: No patient" in err
    assert 100 < sum(len(pd.read_csv(path)) for path in tmp_path.glob("data/*")) < 200


def test_it_replaces_only_its_own_files(tmp_path):
    def rehearse(*sites):
        running.rehearse({"study": {**HEADER, "sites": [*sites]}, "analyses": COUNT}, tmp_path)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    rehearse("A", "B", "../C")
    rehearse("A", "B", "D")
    assert sorted(path.name for path in tmp_path.rglob("?.csv")) == ["A.csv", "B.csv", "D.csv"]
    assert len([*(tmp_path / "data").iterdir()]) == 3
    for name in ("data/A.csv", "data/real.csv", "dictionary.csv", "results.json", "rehearsal.json"):
        path, before = tmp_path / name, contents()
        path.write_text('{"age": 61}')
        edited = contents()
        with pytest.raises(fc.InvalidValueError, match="it may be real"):
            rehearse("A", "B", "C")
        assert contents() == edited
        path.write_bytes(before[path]) if path in before else path.unlink()
