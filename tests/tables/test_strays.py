"""Rows that are not patients, and patients that must not be taken for such rows."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from tests.tables.support import counts, described, numbers, warnings_of, written

AGES = list(range(40, 50))
PATIENTS = "id,age,sbp\n" + "".join(f"P{age - 40},{age},{age + 80}\n" for age in AGES)
UNNAMED = "age,sbp\n" + "".join(f"{age},{age + 80}\n" for age in AGES)
ANSWERS = "yes,f\nno,f\nyes,m\nno,m\n" * 3


def following_the_advice(path, read):
    """Applies each refusal's `rows`, as a user would, until the file is read."""
    schema = {}
    for _ in range(4):
        try:
            result = read(path, schema)
        except fc.FormatError as error:
            assert re.search(r"site.csv, line \d+ looks like", str(error))
            schema = {"rows": ast.literal_eval(re.search(r"rows = (\[.*?\])", str(error))[1])}
        else:
            assert schema, "The file was never refused."
            return result
    raise AssertionError("The advice did not help.")


@pytest.mark.parametrize(
    "text",
    [
        PATIENTS + "Total (n=10),445,1245\n",
        PATIENTS + "Mean,44.5,124.5\nSD,3.03,3.03\nMin,40,120\nMax,49,129\n",
        PATIENTS + "Yhteensä,445,1245\n",
        PATIENTS + "合計,445,\n",
        PATIENTS + "\nMediana,44.5,124.5\n",
        PATIENTS + "n,10,10\n",
        PATIENTS + "Größter,49,129\n",
        PATIENTS + "Stale,396,1116\n",
        PATIENTS + "All,445,124.5\n",
        PATIENTS + "Mean (SD),44.5 (3.0),124.5 (3.0)\n",
        PATIENTS + ",445,1245\n",
        PATIENTS + ",44.5,124.5\n",
        PATIENTS + "Source: ward list,,\nChecked in May,,\n",
        PATIENTS.replace("P0,", "Alle,445,1245\nP0,"),
        PATIENTS.replace("P0,", ",years,mm Hg\nP0,"),
        PATIENTS.replace("P", "") + "Razem,445,1245\n",
        UNNAMED + "445,1245\n",
        UNNAMED + "44.5,124.5\n",
    ],
)
def test_a_summary_or_note_is_refused_whatever_its_words(tmp_path, text):
    path = written(tmp_path, text)
    assert following_the_advice(path, lambda path, schema: numbers(path, "age", schema)) == AGES


def test_rows_of_labels_under_the_header_are_refused(tmp_path):
    labels = 'Do you smoke?,Your sex\n"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"\n'
    path = written(tmp_path, "Q1,Q2\n" + labels + ANSWERS)
    found = following_the_advice(path, lambda path, schema: counts(path, "Q1", schema))
    assert found == {"no": 6, "yes": 6}


def test_subtotals_far_from_the_end_are_refused(tmp_path):
    ward = PATIENTS.partition("\n")[2] + "Zwischensumme,445,1245\n"
    with pytest.raises(fc.FormatError, match="line 12 looks like a row of totals"):
        numbers(written(tmp_path, "id,age,sbp\n" + 5 * ward), "age")


@pytest.mark.parametrize("label", ["Subtotal", ""])
@pytest.mark.parametrize("key", ["P{}".format, str, lambda i: f"{hash((i, 1)):x}"])
def test_a_first_subtotal_after_thousands_of_rows_is_refused(tmp_path, key, label):
    rows = [f"{key(i)},{i % 2},{40 + i % 5}\n" for i in range(2600)]
    rows.insert(2500, f"{label},1250,105000\n")
    with pytest.raises(fc.FormatError, match="line 2502 looks like a row of totals"):
        numbers(written(tmp_path, "id,died,age\n" + "".join(rows)), "age")


def test_a_subtotal_of_zeros_is_a_warning(tmp_path):
    rows = [f"P{i},{i // 30},{i // 40}\n" for i in range(60)]
    rows.insert(20, "Subtotal,0,0\n")
    [warning] = warnings_of(written(tmp_path, "id,died,stroke\n" + "".join(rows)))
    assert "line 22 looks like a row of totals" in warning


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Q1,Q2\nsmoker,gender\n" + ANSWERS, 2),
        (PATIENTS + "Second ward,,\n" + 2 * PATIENTS.partition("\n")[2], 12),
    ],
)
def test_a_doubtful_row_is_a_warning(tmp_path, text, line):
    schema = {"id": "id"} if text.startswith("id") else None
    [warning] = warnings_of(written(tmp_path, text), schema)
    assert f"line {line} looks like a label" in warning and "counted as a patient" in warning


def test_a_total_in_a_dataframe_is_a_warning(tmp_path):
    [warning] = warnings_of(pd.read_csv(written(tmp_path, PATIENTS + "Suma,445,1245\n")))
    assert "row 11 looks like a row of totals" in warning


def test_total_and_subtotal_can_be_levels(tmp_path):
    rows = "".join(f"{('Total', 'Subtotal')[i % 2]},{50 + i}\n" for i in range(12))
    path = written(tmp_path, "gastrectomy,age\n" + rows)
    for schema in (None, {"columns": {"gastrectomy": {"levels": ["Total", "Subtotal"]}}}):
        assert counts(path, "gastrectomy", schema) == {"Total": 6, "Subtotal": 6}


def test_the_schema_can_vouch_for_a_row_and_is_told_when_the_file_outgrows_it(tmp_path):
    path = written(tmp_path, PATIENTS + "Anon,49,129\n")
    assert numbers(path, "age", {"rows": [2, 12]}) == [*AGES, 49]
    assert warnings_of(path, {"rows": [2, 12]}) == []
    assert "line 9: the data seem to go on" in warnings_of(path, {"rows": [2, 8]})[0]
    path = written(tmp_path, PATIENTS)
    assert "line 11: the data seem to go on" in warnings_of(path, {"rows": [2, -2]})[0]
    with pytest.raises(fc.FormatError, match=r"line 12 looks like .*rows = \[2, 11\]"):
        numbers(written(tmp_path, PATIENTS + "Sum,445,1245\n"), "age", {"rows": [2, 1000]})


def test_a_few_chosen_rows_share_no_levels(tmp_path):
    path = written(tmp_path, "town,n\n" + "".join(f"T{'x' * (i // 2)},1\n" for i in range(60)))
    assert described(path, {"rows": [4, 5]})["town"] == {"type": "text"}


def test_ordinary_tables_are_neither_refused_nor_doubted(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(150):
        n = rng.choice([3, 6, 12, 40, 150])
        columns = {
            "id": [f"P{i}" for i in range(n)],
            "arm": np.sort(rng.choice(["Drug A", "placebo", "Total"], n)),
            "age": rng.integers(40, 60, n),
            "sbp": rng.normal(130, 15, n).round(1),
            "died": rng.integers(0, 2, n),
            "visits": rng.poisson(1, n),
            "crp": np.where(rng.random(n) < 0.3, np.nan, rng.lognormal(1, 1, n).round()),
        }
        chosen = rng.permutation(list(columns))[: rng.integers(2, 6)]
        path = written(tmp_path, pd.DataFrame(columns)[chosen].to_csv(index=False))
        assert warnings_of(path) == [], path.read_text()
