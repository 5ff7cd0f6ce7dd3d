"""`fedcomp review`, with kits and files but no running party."""

import html
import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.approval import received
from fedcomp.deployment.trust.kit import Kit
from fedcomp.tables import Schema, open_source
from tests.approval.support import TUTORIAL, Hospitals, study_with

COUNT = study_with(older={"kind": "count", "where": "age > 15"})


@pytest.fixture
def hospitals(tmp_path):
    return Hospitals(tmp_path)


def review(hospitals, study, *options, code=0):
    study = hospitals.file_of(study) if isinstance(study, dict) else study
    data = f"cgd={hospitals.files['US']}"
    printed = hospitals.command(
        "review", hospitals.kit("US"), study, "--data", data, *options, code=code
    )
    return " ".join(printed.split())


def section(text, title):
    return re.split(r" -{9,} ", text.split(f"{title} {'-' * len(title)} ")[1])[0]


def test_the_tutorials_study(hospitals):
    text, table = review(hospitals, TUTORIAL), pd.read_csv(hospitals.files["US"])
    read = re.findall(r"\* ([a-z]+)", section(text, "What it reads"))
    assert " ".join(read) == "age days height infected inherit patient sex treat weight bmi"
    assert text.startswith("Review of a study, for US No flags")
    assert f"in the file: {len(table)} rows" in text
    assert f"after age >= 2: {(table.age >= 2).sum()} rows" in text
    assert "'infection' follows the time until an event" in section(text, "What the analyst gets")
    seen = section(text, "What the sites see")
    assert "The times of events and of censoring, by group (infection, cox)" in seen
    assert "each site's own estimates" not in seen.lower()
    assert hospitals.command("approve", hospitals.kit("US"), "--list") == "Nothing is approved.\n"


def test_flags_come_first_and_approving_needs_them_acknowledged(hospitals):
    study = study_with(n={"kind": "count", "where": "age > 34 and sex == 'male'"})
    flag = "In the analysis 'n', `age > 34` is true for 3 of 58 patients here."
    assert review(hospitals, study).startswith(f"Review of a study, for US 1 flag ------ * {flag}")
    refusal = hospitals.approve(study, "US", code=1)
    assert flag in refusal and "--acknowledge" in refusal
    assert hospitals.command("approve", hospitals.kit("US"), "--list") == "Nothing is approved.\n"
    assert flag in hospitals.approve(study, "US", options=["--acknowledge"])


def test_a_small_site_is_told_that_flags_cannot_serve_it(hospitals):
    pd.read_csv(hospitals.files["US"])[:4].to_csv(hospitals.files["US"], index=False)
    assert "Read its conditions yourself" in review(hospitals, COUNT)


def test_what_holds_at_one_site_is_listed(hospitals):
    study = {**COUNT, "sites": {"NIH": {"rows": [2, 3], "columns": {"age": {"scale": 0.5}}}}}
    found = section(review(hospitals, study), "What it reads")
    assert "Only at NIH - only the file's lines from and to: [2, 3]" in found
    assert "age: values are multiplied by: 0.5" in found


@pytest.mark.parametrize(
    ("analysis", "header", "words"),
    [
        ({"kind": "count", "where": "sex == 'other'"}, {}, "has no level 'other'"),
        ({"kind": "regress", "formula": "age ~ age"}, {}, "in the model twice"),
        ({"kind": "stats", "by": "age"}, {}, "list its `levels`"),
        ({"kind": "stats", "colums": ["age"]}, {}, "colums"),
        ({"kind": "stats"}, {"sites": ["NIH", "US"]}, "2 sites, and its min_clients is 3"),
    ],
)
def test_a_mistake_that_needs_no_data(hospitals, analysis, header, words):
    study = study_with(a=analysis)
    study["study"] |= header
    assert words in review(hospitals, study, code=1)
    assert words in hospitals.approve(study, "US", code=1)


def changed(**tables):
    study = tomllib.loads(TUTORIAL.read_text("utf-8"))
    for name, values in tables.items():
        study[name] = study.get(name, {}) | values if isinstance(values, dict) else values
    return study


@pytest.mark.parametrize(
    ("study", "difference"),
    [
        (
            changed(study={"min_cell": 6}),
            "For the whole study - min_cell: 6 (it was 5)",
        ),
        (
            changed(include=["age >= 3", "not missing(days)"]),
            "For the whole study - added: includes only age >= 3 - removed: includes only age >= 2",
        ),
        (
            changed(derive={"bmi": "weight / height"}),
            "The analysis 'baseline' has changed - the column bmi = weight / height (it was = "
            "weight / (height / 100) ** 2)",
        ),
        (
            changed(sites={"NIH": {"columns": {"weight": {"scale": 2}}}}),
            "The analysis 'baseline' has changed - added: for weight at NIH, values are multiplied "
            "by: 2",
        ),
        (
            changed(analyses={"n": {"kind": "count", "where": "age > 15"}}, study={"title": "B"}),
            "New: The analysis 'n' counts the rows that meet a condition - from: age>15 - where: "
            '"age > 15"',
        ),
    ],
)
def test_an_amendment_shows_first_what_differs_and_no_more(hospitals, study, difference):
    hospitals.approve(TUTORIAL, "US")
    text = review(hospitals, study)
    assert text.startswith("Review of a study, for US What differs from the approved study")
    assert f"only this differs: * {difference} No flags" in text


def test_the_studies_that_wait(hospitals):
    def waiting(*options):
        return " ".join(hospitals.command("review", hospitals.kit("US"), *options).split())

    assert waiting() == "No study waits for review at US."
    kit, amendment = Kit.load(hospitals.kit("US"), "site"), changed(study={"min_cell": 6})
    other = {**COUNT, "study": {**COUNT["study"], "title": "Other"}}
    first, second, third = (plan_study(each) for each in (TUTORIAL, amendment, other))
    for study in (first, second, third):
        received.keep(kit, study)
    hospitals.approve(TUTORIAL, "US")
    listed = re.findall(r"\* (\w{12}), .*? - (.*?\.)", waiting())
    assert listed == [
        (third.digest[:12], "It is new."),
        (second.digest[:12], f"It amends the study {first.digest[:12]}."),
    ]
    assert "It needs no new approval" in review(hospitals, TUTORIAL)
    pd.read_csv(hospitals.files["US"])[1:].to_csv(hospitals.files["US"], index=False)
    assert "is not as it was" in waiting("--data", f"cgd={hospitals.files['US']}")
    assert "It needs approving again" in review(hospitals, TUTORIAL)


def test_it_exits_with_1_where_approving_would_fail(hospitals):
    lacking = study_with(n={"kind": "count", "where": "crp > 5"})
    assert "has no column 'crp'" in review(hospitals, lacking, code=1)
    hospitals.approve(COUNT, "US")
    fewer = {**COUNT, "study": {**COUNT["study"], "sites": ["Europe", "NIH", "US"]}}
    assert "--other-cohort" in review(hospitals, fewer, code=1)
    hospitals.set_policy("US", min_cell=10)
    assert "min_cell is 5, and this site's is 10" in review(hospitals, COUNT, code=1)


def test_a_study_is_held_to_the_policys_columns_under_the_files_names(hospitals):
    hospitals.set_policy("US", columns=["Patient", "age", "days"])
    review(hospitals, COUNT)
    renamed = {**COUNT, "sites": {"US": {"columns": {"age": {"from": "weight"}}}}}
    objection = "the column 'weight', which is not in the policy's `columns`"
    assert objection in review(hospitals, renamed, code=1)
    assert objection in hospitals.approve(renamed, "US", code=1)


def test_a_received_study_is_found_by_its_fingerprint_or_as_the_last(hospitals):
    kit = Kit.load(hospitals.kit("US"), "site")
    received.keep(kit, study := plan_study(COUNT))
    for name in ("last", study.digest[:8]):
        assert f"Fingerprint: {study.digest}" in review(hospitals, name)


def test_the_analysts_text_stays_text(hospitals, tmp_path):
    words = "<script>alert(1)</script><img src=x>"
    study = study_with(**{words: {"kind": "count", "where": "age > 15", "title": "\x1b[2J\u202e"}})
    study["study"]["title"] = study["columns"]["age"]["label"] = words
    text = review(hospitals, study, "--report", tmp_path / "review.html")
    page = (tmp_path / "review.html").read_text("utf-8")
    assert text.count(words) == page.count(html.escape(words)) == text.count("<script") > 3
    assert not re.search("<script|<img|\x1b|\u202e", page)
    assert not re.search("\x1b|\u202e", text)


def test_the_page_replaces_no_input(hospitals):
    before = hospitals.files["US"].read_bytes()
    with pytest.raises(SystemExit):
        review(hospitals, COUNT, "--report", hospitals.files["US"])
    assert hospitals.files["US"].read_bytes() == before


def with_twin(path):
    """The study reads `age`, and the policy lists this other column."""
    pd.read_csv(path).assign(AGE=1).to_csv(path, index=False)
    return {}


def with_a_total_that_the_schema_calls_missing(path):
    table = pd.read_csv(path)[["sex", "patient", "age", "days"]]
    ages = table["age"]
    # Only its label marks this row out: alone, an extreme is no sign of a summary.
    total = pd.DataFrame([{"sex": "Total", "patient": table["patient"].max(), "age": ages.max()}])
    pd.concat([table, total.assign(days=table["days"].max())]).to_csv(path, index=False)
    return {"missing": ["Total"]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_twin, "'age' is not in the policy's `columns`"),
        (with_a_total_that_the_schema_calls_missing, "looks like a row of totals"),
    ],
)
def test_what_a_run_would_decline_under_the_policys_columns_is_not_approved(
    hospitals, change, words
):
    # Nothing but the analysis reads `age`.
    study = {**COUNT, "include": [], **change(hospitals.files["US"])}
    review(hospitals, study)
    columns = ["patient", "AGE", "days"]
    hospitals.set_policy("US", columns=columns)
    as_run = open_source(hospitals.files["US"], columns=columns)
    with pytest.raises(fc.FedcompError, match=words):
        as_run.reader(Schema({"missing": study.get("missing", [])})).numbers("age")
    assert words in review(hospitals, study, code=1)
    assert words in hospitals.approve(study, "US", code=1)


def test_a_file_of_arrays_is_not_approved(hospitals, tmp_path):
    hospitals.files["US"] = tmp_path / "US.npz"
    np.savez(hospitals.files["US"], age=np.arange(9), days=np.arange(9), patient=np.arange(9))
    assert "Only a table" in hospitals.approve(COUNT, "US", code=1)


def test_a_study_that_arrives_after_the_review_is_not_approved_in_its_place(hospitals):
    kit = Kit.load(hospitals.kit("US"), "site")
    meant, other = (
        plan_study(study_with(n={"kind": "count", "where": f"age > {age}"})) for age in (10, 15)
    )
    received.keep(kit, meant)
    hospitals.command("review", kit.folder, "last", "--data", f"cgd={hospitals.files['US']}")
    received.keep(kit, other)
    for name in ("last", other.digest[:12]):
        assert "has not been reviewed here" in hospitals.approve(name, "US", code=1)
    assert meant.digest in hospitals.approve(meant.digest[:12], "US")
    assert other.digest in hospitals.approve(other.digest, "US")
