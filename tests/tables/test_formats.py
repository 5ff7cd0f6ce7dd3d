import gzip
import re
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import xlsxwriter
import xlwt

import fedcomp as fc
from fedcomp.tables import table
from tests.processes import ROOT
from tests.tables.saving import WRITERS, saved
from tests.tables.support import (
    PATIENTS,
    assert_is_patients,
    counts,
    described,
    levels,
    numbers,
    warnings_of,
    written,
)


@pytest.mark.parametrize("extension", WRITERS)
def test_one_table_in_every_format_gives_one_result(tmp_path, extension):
    assert_is_patients(saved(PATIENTS, tmp_path, extension))


@pytest.mark.parametrize("extension", [name for name in WRITERS if name != "csv"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, extension):
    saved(pd.concat([PATIENTS] * 40, ignore_index=True), tmp_path, extension)
    path = tmp_path / f"site.{extension}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    with pytest.raises(fc.FormatError, match="damaged|malformed"):
        numbers(f"{path}#patients" if extension == "sqlite" else path, "age")


@pytest.mark.parametrize("separator", [",", ";"])
def test_the_quick_cast_reads_what_the_rules_read(tmp_path, monkeypatch, separator):
    odd = ["+1", " 2 ", "1e3", "0x10", "1_0", "1d2", "NA", "nan", "-nan", "5.", "١", "True", "1.5"]
    odd += ["0.1234567890123456789", "1e-320", "1e999", "1,5", "-", "18446744073709551616"]
    rows = [[f"c{i}" for i in range(len(odd))], ["7"] * len(odd), [f'"{cell}"' for cell in odd]]
    path = written(tmp_path, "".join(separator.join(row) + "\n" for row in rows))

    def outcome(name):
        try:
            return numbers(path, name, {"rows": [2, 3]})
        except fc.FormatError as error:
            return str(error)

    quick = list(map(outcome, rows[0]))
    monkeypatch.setattr(table, "plain_numbers", lambda *_: None)
    assert list(map(outcome, rows[0])) == quick
    assert_is_patients(saved(PATIENTS, tmp_path, "csv"))


@pytest.mark.parametrize("extension", ["sav", "dta"])
def test_value_labels_and_missing_codes(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    labels = {"smoker": {1: "never", 2: "former", 3: "current"}, "pain": {0: "none", 10: "worst"}}
    gone = 9 if extension == "sav" else "a"
    frame = pd.DataFrame({"smoker": [3, 1, gone, 2, 1], "pain": [0, 4, 10, gone, 5]})
    if extension == "sav":
        codes = {"missing_ranges": dict.fromkeys(frame, [9])}  # noqa: RUF024
    else:
        codes = {"missing_user_values": dict.fromkeys(frame, ["a"])}  # noqa: RUF024
    WRITERS[extension](frame, path, variable_value_labels=labels, **codes)
    assert list(counts(path, "smoker").items()) == [("never", 2), ("former", 1), ("current", 1)]
    assert described(path)["smoker"]["levels"] == ["never", "former", "current"]
    assert numbers(path, "smoker") == [3, 1, None, 2, 1]
    for listed in ({"no": [1, 2], "yes": 3}, {"no": ["never", "former"], "yes": "current"}):
        schema = {"columns": {"smoker": {"levels": listed}}}
        assert levels(path, "smoker", schema) == [1, 0, None, 0, 0]
    assert numbers(path, "pain") == [0, 4, 10, None, 5]
    [warning] = warnings_of(path)
    assert "'pain': only some values have labels" in warning


def test_statas_floats_are_the_decimals_that_were_typed(tmp_path):
    frame = pd.DataFrame({"x": np.float32([0.1, 72.3])})
    frame.to_stata(tmp_path / "a.dta", write_index=False)
    assert numbers(tmp_path / "a.dta", "x") == [0.1, 72.3]


def test_spss_portable_files(tmp_path):
    pyreadstat.write_por(PATIENTS[["age"]], tmp_path / "a.por")
    assert numbers(tmp_path / "a.por", "age") == PATIENTS.age.tolist()


def book_of(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


SMOKERS = [["sex", "smoker"], *[["f", "yes"], ["m", "no"], ["m", "yes"], ["f", "no"]] * 3]


def test_formulas_that_were_never_calculated_are_refused(tmp_path):
    for result in (0, 20.8):
        with xlsxwriter.Workbook(path := tmp_path / f"{result}.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["kg", "bmi"])
            sheet.write(1, 0, 60)
            sheet.write_formula(1, 1, "=A2/1.7^2", None, result)
    assert numbers(path, "bmi") == [20.8]
    with pytest.raises(fc.FormatError, match="row 2: .*never calculated"):
        numbers(tmp_path / "0.xlsx", "bmi")


def test_a_hidden_sheet_is_read_only_if_the_operator_names_it(tmp_path):
    book = book_of(SMOKERS)
    old = book.create_sheet("old")
    for row in [["smoker", "age"], ["yes", 30], ["yes", 31]]:
        old.append(row)
    old.sheet_state = "hidden"
    book.save(path := tmp_path / "a.xlsx")
    assert (
        counts(path, "smoker") == counts(path, "smoker", {"sheet": "Sheet"}) == {"no": 6, "yes": 6}
    )
    assert counts(f"{path}#old", "smoker") == {"yes": 2}
    with pytest.raises(fc.FormatError, match="has the sheets 'Sheet'. Choose"):
        counts(path, "smoker", {"sheet": "old"})
    with pytest.raises(fc.FormatError, match="the schema has another"):
        counts(f"{path}#old", "smoker", {"sheet": "Sheet"})
    old.sheet_state = "visible"
    book.save(path)
    assert "'Sheet' has no numbers, and is taken for notes" in warnings_of(path)[0]


def test_two_titles_and_a_far_format_are_not_the_table(tmp_path):
    book = book_of([["Ward list"], [None, "draft"], *SMOKERS])
    book.active["XFD1048576"].number_format = "0.0"
    book.save(path := tmp_path / "a.xlsx")
    assert list(described(path)) == ["sex", "smoker"] and len(levels(path, "sex", SEXES)) == 12


SEXES = {"columns": {"sex": {"levels": ["f", "m"]}}}


def rewritten(path, part, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in parts.items():
            archive.writestr(name, change(data) if name == part else data)
    return path


def test_a_merged_cell_belongs_to_each_row_beside_it(tmp_path):
    rows = [["arm", "age"], ["drug", 40], [None, 41], [None, 42], ["placebo", 43], [None, None]]
    book = book_of(rows)
    for cells in ("A2:A4", "A5:A6", "B5:B6"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    old = xlwt.Workbook()
    sheet = old.add_sheet("s")
    sheet.write_merge(1, 3, 0, 0, "drug")
    for row, column, cell in [
        (0, 0, "arm"),
        (4, 0, "placebo"),
        *((i, 1, rows[i][1]) for i in range(5)),
    ]:
        sheet.write(row, column, cell)
    old.save(tmp_path / "a.xls")
    frame = pd.DataFrame(rows[1:5], columns=rows[0]).ffill().assign(n=range(4))
    frame.set_index(["arm", "n"]).to_excel(tmp_path / "a.ods", engine="odf")
    for name in ("a.xlsx", "a.xls", "a.ods"):
        assert counts(tmp_path / name, "arm") == {"drug": 3, "placebo": 1}


def test_errors_in_xls_and_ods_are_not_missing_values(tmp_path):
    old = xlwt.Workbook()
    sheet = old.add_sheet("s")
    for row, cell in enumerate(["x", 1, 2]):
        sheet.write(row, 0, cell)
    sheet.row(3).set_cell_error(0, "#DIV/0!")
    old.save(tmp_path / "a.xls")
    error = (
        b'<table:table-cell xmlns:c="urn:org:documentfoundation:names:experimental:calc:xmlns:'
        b'calcext:1.0" office:value-type="string" office:string-value="" c:value-type="error">'
    )
    path = saved(pd.DataFrame({"x": [1, 2, 77]}), tmp_path, "ods")
    rewritten(
        path, "content.xml", lambda xml: re.sub(rb'<table:table-cell [^>]*"77"[^>]*>', error, xml)
    )
    for data in (tmp_path / "a.xls", path):
        with pytest.raises(fc.FormatError, match="row 4, column 'x': text"):
            numbers(data, "x")


CAPPED = """
import resource, sys
import fedcomp as fc, pandas, pyarrow.parquet, python_calamine
from fedcomp.tables import Schema
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for path in sys.argv[1:]:
    try:
        fc.open_source(path).reader(Schema())
    except fc.FormatError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    small = pd.DataFrame({"x": [1]})
    rows = b"<row><c><v>1</v></c></row>" * 1_200_000 + b"</sheetData>"
    tall = saved(small, tmp_path, "xlsx")
    rewritten(tall, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b"</sheetData>", rows))
    far = book_of([["x"], [1]])
    far.active["CA1048576"] = 1
    far.save(tmp_path / "far.xlsx")
    repeated = b'<table:table-row table:number-rows-repeated="90000000">'
    ods = saved(small, tmp_path, "ods")
    rewritten(ods, "content.xml", lambda xml: xml.replace(b"<table:table-row>", repeated))
    pd.DataFrame({"x": np.zeros(10**7 + 1, np.int8)}).to_parquet(tmp_path / "a.parquet")
    long_lines = gzip.compress((b"1" * (2**20 - 1) + b"\n") * 8, 1) * 129
    expected = {
        tall: "1,048,576 rows of a sheet",
        tmp_path / "far.xlsx": "16,777,216 cells",
        ods: "1,048,576 rows of a sheet",
        tmp_path / "a.parquet": "10,000,000 rows",
        written(tmp_path, gzip.compress(b"1\n" * 10**6) * 500, "a.gz"): "10,000,000 rows",
        written(tmp_path, long_lines, "b.gz"): "1,073,741,824 bytes",
        written(tmp_path, gzip.compress(b"," * 10**7) * 50, "c.gz"): "bytes a line",
        written(tmp_path, ("a," * 5000 + "a\n") * 600): "5,000 columns",
    }
    command = [sys.executable, "-c", CAPPED, *expected]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    for line, limit in zip(lines, expected.values(), strict=True):
        assert "has more than the" in line and limit in line
