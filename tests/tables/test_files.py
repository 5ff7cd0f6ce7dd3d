import csv
import decimal
import io
import random
import sys
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import fedcomp as fc
from fedcomp.tables import delimited, spelling
from fedcomp.tables.cells import Cells, are_among, tidied, to_numbers
from tests.tables.support import described, levels, numbers, written

CLEAN = (
    "age,blood pressure,city\n63,145.5,Zürich\n41,,Genève\n56,1200.25,Zürich\n70,-0.125,Genève\n"
)
SEMICOLONS = CLEAN.replace(",", ";")
GERMAN = SEMICOLONS.replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN))
CITIES = {"columns": {"city": {"levels": ["Genève", "Zürich"]}}}

FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join(
        ",".join(f'"{cell}"' for cell in line.split(";")) + "\n" for line in GERMAN.splitlines()
    ),
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "true minus": CLEAN.replace("-", "−"),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": GERMAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "Heart study\n" + CLEAN,
    "padded title": "Heart study;;\nSite:;Zürich;\n;;\n" + GERMAN,
    "title as wide as the table": "Heart study, Zürich, exported today\n\n" + CLEAN,
    "title with a line break": '"Heart\nstudy"\n' + CLEAN,
    "excel's separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators in rows only": CLEAN.replace("\n", ",\n").replace("city,", "city"),
    "repeated header": CLEAN.replace("56,", "age,blood pressure,city\n56,"),
    "another order": FRAME[["city", "blood pressure", "age"]].to_csv(index=False),
    "row numbers": FRAME.to_csv(),
    "names in another case": CLEAN.replace("age,blood pressure", " AGE ,Blood_Pressure"),
    "spaces": CLEAN.replace(",", " , "),
    "levels in another case": CLEAN.replace("Zürich", "ZÜRICH.", 1),
    **{f"missing as {m}": CLEAN.replace(",,", f",{m},") for m in ("NA", "?", "n/a", " Null ", ".")},
}


def assert_is_clean(data):
    assert numbers(data, "age") == [63, 41, 56, 70]
    assert numbers(data, "blood pressure") == [145.5, None, 1200.25, -0.125]
    assert levels(data, "city", CITIES) == [1, 0, 1, 0]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_text_gives_the_clean_files_values(tmp_path, form):
    assert_is_clean(written(tmp_path, FORMS[form]))


def test_dataframes_parquet_and_workbooks_give_the_clean_files_values(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"Read me": ["Exported for the study"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
        book.sheets["data"]["A1"] = "Heart study"
    frames = [FRAME, FRAME.convert_dtypes(), FRAME.astype(object), FRAME.set_index("age")]
    for data in [tmp_path / "a.parquet", tmp_path / "a.xlsx", *frames]:
        assert_is_clean(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n\nsecret,3\n4,5\n", r"site.csv, line 4, column 'x': text where a number"),
        ('x,y\n1,"a\nb"\nsecret,c\n', r"line 4, column 'x': text"),
        ("x,y\n1,2\n3\n4,5\n", "line 3: 1 cell, where the table has 2 columns"),
        ("x,y\n1,2\n3,5,4\n6,7\n8,9\n", "line 3: 3 cells"),
        ("x,y\n1,5,2\n3,5,4\n", "line 2: 3 cells"),
        ('x,y\n1,"secret\n3,4\n', "line 2: a quotation mark is not closed"),
        ("x;y\n1,234;1\n2,345;2\n", "line 2 .*decimals or thousands"),
        ("x;y\n1.234;1\n987;2\n", "line 2, .*decimals or thousands"),
        ("x\ty\n1.234\t1\n987\t2\n", "line 2, .*decimals or thousands"),
        ("x;y\n1,5;1\n2.5;2\n", "line 3, .*points and decimal commas are mixed"),
        ("x,y\n1,2\ninf,3\n", "line 3, .*infinite"),
        ("id,x\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("id,x\na,1\nb,2\nSubtotal,3\nc,3\nd,4\n", "line 4 looks like a row of totals"),
        ("1,secret\n3,b\n5,c\n", "line 1: found no header"),
        ("secret,63,k.A.,145\na,50,200,130\nb,70,210,150\n", "found no header"),
        ("secret,-\na,5\nb,6\n", "found no header"),
        ("secret;233;2,3;0\na;286;1,5;2\nb;250;3,5;0\n", "found no header"),
        ("secret,a\nb,a\nc,d\n", "found no header"),
        ("x,x\n1,2\n", "2 columns that could be 'x'"),
        ("xx,y\n1,2\n", "no column 'x'. Did you mean 'xx'"),
        ("\n \n", "is empty"),
        ("x,y\n1\0secret,2\n", "is not text"),
        # Whichever has an even length also decodes as UTF-16.
        ("x,y\n81,Größe\n68,secret\0\n", "is not text"),
        ("x,y\n81,Größe\n68,secrets\0\n", "is not text"),
        (b"PK\x03\x04secret", "not an xlsx workbook"),
        (b"PAR1secret", "damaged Parquet"),
    ],
)
def test_what_is_ambiguous_names_file_line_and_cause_but_no_cell(tmp_path, content, message):
    with pytest.raises(fc.FormatError, match=message) as caught:
        numbers(written(tmp_path, content), "x")
    assert "secret" not in str(caught.value)


def test_a_stray_word_never_makes_a_column_text(tmp_path):
    with pytest.raises(fc.FormatError, match="line 3, column 'x'"):
        described(written(tmp_path, "x,y\n1,2\npending,3\n4,5\n"))


def test_a_word_or_another_mark_far_down_a_file_is_noticed(tmp_path):
    rows = "x;y;z\n" + "1,5;2;3,5\n" * 2000
    assert numbers(written(tmp_path, rows + "1;2,25;1\n"), "y")[-1] == 2.25
    with pytest.raises(fc.FormatError, match="line 2002, .*mixed"):
        numbers(written(tmp_path, rows + "1;2;0.5\n"), "z")


def test_the_schema_or_another_column_settles_the_decimal_mark(tmp_path):
    path = written(tmp_path, "x;y\n1,234;1\n2,345;2\n")
    assert numbers(path, "x", {"decimal": ","}) == [1.234, 2.345]
    assert numbers(path, "x", {"decimal": "."}) == [1234, 2345]
    assert numbers(written(tmp_path, "x;y\n1.234;0,5\n"), "x") == [1234]
    assert numbers(written(tmp_path, "x,y\n1.234,5\n"), "x") == [1.234]
    assert numbers(written(tmp_path, "x\n1,5\n2\n"), "x") == [1.5, 2]


def test_total_can_be_a_category(tmp_path):
    assert numbers(written(tmp_path, "hip,x\ntotal,1\npartial,2\ntotal,3\n"), "x") == [1, 2, 3]


def test_decimals_are_read_to_the_last_bit(tmp_path):
    texts = ["1000000000.0012345", "0.1234567890123456789", "2.2250738585072014e-308"]
    assert numbers(written(tmp_path, "\n".join(["x", *texts])), "x") == list(map(float, texts))


@pytest.mark.parametrize("top", ["", "Study\n\n", "y,x\n", "Study\nX, Y\n"])
def test_names_serve_a_file_with_or_without_a_header(tmp_path, top):
    values = numbers(written(tmp_path, top + "?,2\n3,4\n"), "x", {"names": ["x", "y"]})
    assert values == ([2, 4] if top == "y,x\n" else [None, 3])


def test_names_serve_a_file_with_decimal_commas_and_never_lose_its_rows(tmp_path):
    schema = {"names": ["age", "x", "num"]}
    assert numbers(written(tmp_path, "63;2,3;0\n67;1,5;2\n"), "x", schema) == [2.3, 1.5]
    with pytest.raises(fc.FormatError, match="line 1: 1 cell"):
        numbers(written(tmp_path, "63 2.3 0\n67 1.5 2\n"), "x", schema)


@pytest.mark.parametrize("header", ["0,1,2,x", "2019,2021,age,x"])
def test_numbers_can_be_names(tmp_path, header):
    assert numbers(written(tmp_path, f"{header}\n0,1,2,3\n1,0,2,4\n"), "x") == [3, 4]


def test_a_missing_code_can_have_a_decimal_comma(tmp_path):
    path = written(tmp_path, "x;y\n99,9;1\n1,5;2\n")
    assert numbers(path, "x", {"missing": ["99,9"]}) == [None, 1.5]


def test_float32_and_decimal_columns_give_the_numbers_that_were_written(tmp_path):
    values = [0.1, -9.9, None, 0, 123456.7]
    frame = pd.DataFrame({"x": pd.array(values, "Float32"), "note": "1,5"})
    frame.assign(y=decimal.Decimal("1.234")).to_parquet(tmp_path / "a.parquet")
    for data in (tmp_path / "a.parquet", frame.astype({"x": "float32"})):
        assert numbers(data, "x") == values
    assert numbers(tmp_path / "a.parquet", "y") == [1.234] * 5
    thirds = pd.DataFrame({"x": [1 / 3, 2 / 3]}, dtype="float32")
    assert numbers(thirds, "x") == thirds.x.tolist()


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{index}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks_hide_no_error_formula_or_second_table(tmp_path):
    path = tmp_path / "a.xlsx"
    assert numbers(workbook(path, [["x"], [1], ["#N/A"], ["2,5"]]), "x") == [1, None, 2.5]
    with pytest.raises(fc.FormatError, match="row 3, column 'x': text"):
        numbers(workbook(path, [["x"], [1], ["#DIV/0!"]]), "x")
    with pytest.raises(fc.FormatError, match="row 3: a formula has no saved value"):
        numbers(workbook(path, [["x"], [1], ["=A2*2"]]), "x")
    with pytest.raises(fc.FormatError, match="Choose one, as in .*a.xlsx#s0"):
        numbers(workbook(path, [["x"], [1], [2]], [["x"], [3], [4]]), "x")
    assert numbers(f"{path}#s1", "x") == [3, 4]


def test_a_missing_or_broken_extra_says_what_to_install(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "a.parquet")
    # As pyarrow 26 does beside NumPy 1.26: it is installed, and refuses to import.
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(fc.MissingExtraError, match="pyarrow<26"):
        numbers(tmp_path / "a.parquet", "age")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(fc.MissingExtraError, match="'files' extra"):
        numbers(tmp_path / "a.parquet", "age")


def test_what_first_appears_megabytes_down_a_file_is_noticed(tmp_path):
    rows = "x,city,note\n" + f"1,Genf,{'a' * 500}\n" * 9000 + '2,Zürich,"a,\nb"\nsecret,Genf,c\n'
    path = written(tmp_path, rows.encode("cp1252"))
    schema = {"columns": {"city": {"levels": ["Genf", "Zürich"]}}}
    assert levels(path, "city", schema)[-3:] == [0, 1, 0]
    with pytest.raises(fc.FormatError, match="line 9004, column 'x'"):
        numbers(path, "x")


def test_text_in_no_known_encoding_is_refused_until_the_schema_names_it(tmp_path):
    for encoding in ("utf-16-be", "utf-16-le"):
        path = written(tmp_path, CLEAN.encode(encoding))
        with pytest.raises(fc.FormatError, match="is not text .*`encoding`"):
            numbers(path, "age")
        assert numbers(path, "age", {"encoding": encoding}) == [63, 41, 56, 70]


def test_rows_with_odd_quotes_and_line_ends_are_read_as_pythons_csv_reads_them(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(delimited, "SAMPLE_ROWS", 8)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 60)
    cells = [
        "a",
        "",
        " a",
        "x^b",
        "5'10\"",
        'a"b"c',
        '"a,b"',
        '"a\nb"',
        '"a""\n\n,"',
        '""',
        ' "a, b"',
        "é",
    ]
    spec = fc.to_type({name: fc.TensorType(str, [None]) for name in "ac"})
    for seed in range(10):
        rng, text = random.Random(seed), "a,n,c\n" + "u,7,v\n" * 8
        for _ in range(40):
            end = rng.choice(["", "", "", ",", ",,", "\n", "\n,,", "\na,n,c"])
            text += f"{rng.choice(cells)},7,{rng.choice(cells)}{end}\n"
        parsed = csv.reader(io.StringIO(text), skipinitialspace=True)
        rows = [row for row in parsed if row[1:2] == ["7"]]
        found = fc.open_source(written(tmp_path, text)).read(spec, "")
        assert [*zip(*found, strict=True)] == [(r[0].encode(), r[2].encode()) for r in rows]
        line = text.count("\n") + 1
        with pytest.raises(fc.FormatError, match=f"line {line}, column 'n'"):
            numbers(written(tmp_path, text + "u,word,v\n" + "u,7,v\n" * 20), "n")


def test_many_values_at_once_follow_the_rules_for_one():
    rng = random.Random(0)
    parts = [*"0011259..,, '-−eE+aT１\u200b", "000", "true", "NA", "1234567890123456"]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 5))) for _ in range(5000)]
    cells = Cells.of(pl.Series(texts))
    tidy = tidied(cells.texts)
    assert cells.at(range(len(texts))) == texts
    assert tidy.to_list() == list(map(spelling.tidy, cells.texts))
    assert are_among(tidy, spelling.MISSING).tolist() == list(map(spelling.is_missing, tidy))
    for mark in ".,":
        expected = np.array([spelling.to_number(text, mark) for text in tidy], float)
        np.testing.assert_array_equal(to_numbers(tidy, mark), expected)
        assert cells.levels(mark).to_list() == [spelling.level_of(t, mark) for t in cells.texts]


@pytest.mark.parametrize(
    "note", ["a" * 10**6, '"' + ("a," * 499 + "a\n") * 1000 + '"'], ids=["plain", "quoted"]
)
def test_one_long_note_takes_memory_in_proportion(tmp_path, note):
    path = written(tmp_path, "note,x\n" + "b,1\n" * 1000 + f"{note},2\n" + "b,1\n" * 999)
    tracemalloc.start()
    try:
        assert sum(numbers(path, "x")) == 2001
        assert tracemalloc.get_traced_memory()[1] < 50 * len(note)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("above", [0, 3, 5000])
def test_a_line_just_over_the_limit_is_refused(tmp_path, above):
    start = "x,note\n" + "1,a\n" * above
    assert numbers(written(tmp_path, f"{start}2,{'a' * (2**22 - 2)}\n3,a\n"), "x")[-2:] == [2, 3]
    for end in ("\n3,a\n", ""):
        with pytest.raises(fc.FormatError, match="4,194,304 bytes a line"):
            numbers(written(tmp_path, f"{start}2,{'a' * (2**22 + 10)}{end}"), "x")


def test_a_header_of_years(tmp_path):
    years = ",".join(map(str, range(2000, 2008)))
    assert numbers(written(tmp_path, f"{years}\n" + "1,9,3,4,5,6,7,2\n" * 2), "2001") == [9, 9]
    with pytest.raises(fc.FormatError, match="found no header"):
        numbers(written(tmp_path, f"{years}\n" * 3), "2001")
