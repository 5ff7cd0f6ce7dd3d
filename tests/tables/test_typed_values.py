"""Dates, durations, long codes and labels, in the formats that store them as numbers."""

import datetime
import decimal
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import fedcomp as fc
from tests.processes import ROOT
from tests.tables.saving import WRITERS, saved
from tests.tables.support import counts, described, numbers, reader_of, warnings_of, written

# 1 July 2020, in days since 1970, 1960 and 1582.
DAY, SAS_DAY, SPSS_DAY = 18444, 22097, 159872
SECONDS = 86400


def formatted(folder, extension, form, values):
    frame = pd.DataFrame({"x": np.array(values, float), "age": 50.0})
    WRITERS[extension](frame, path := folder / f"a.{extension}", variable_format={"x": form})
    return path


@pytest.mark.parametrize(
    ("extension", "forms", "stored", "expected"),
    [
        ("dta", "%td %tdDD/NN/CCYY %dM_d,_CY %-td", SAS_DAY, DAY),
        ("dta", "%tc %tcCCYY-NN-DD_HH:MM %tC", (SAS_DAY + 0.25) * SECONDS * 1000, DAY + 0.25),
        ("dta", "%tm %tmMon_CCYY", 60 * 12 + 6, DAY),
        ("dta", "%tq", 60 * 4 + 2, DAY),
        ("dta", "%th", 60 * 2 + 1, DAY),
        ("dta", "%tw", 60 * 52 + 26, DAY),
        ("sav", "MOYR8 QYR8 WKYR10 JDATE7 SDATE10 EDATE10 DATETIME20", SPSS_DAY * SECONDS, DAY),
        ("xpt", "YYMMDDC10. MONYY7. DATE9. WORDDATE. E8601DA. YEAR4. DDMMYYP10.", SAS_DAY, DAY),
        ("xpt", "DTDATE9. DATETIME20. E8601DT19. DTMONYY7.", (SAS_DAY + 0.5) * SECONDS, DAY + 0.5),
    ],
)
def test_dates_whatever_their_display_format(tmp_path, extension, forms, stored, expected):
    for form in forms.split():
        path = formatted(tmp_path, extension, form, [stored, np.nan])
        assert numbers(path, "x") == [expected, None], form
        assert described(path)["x"] == {"type": "date"}


@pytest.mark.parametrize(
    ("extension", "form"), [("dta", "%ty"), ("dta", "%9.0g"), ("sav", "MONTH9"), ("xpt", "BEST12.")]
)
def test_other_formats_show_numbers(tmp_path, extension, form):
    assert described(formatted(tmp_path, extension, form, [7, 8]))["x"] == {"type": "number"}


def test_durations_are_days_and_say_so(tmp_path):
    hours = np.array([6, 30, 54])
    frame = pd.DataFrame({"x": pd.to_timedelta(hours, unit="h"), "age": 50})
    for data in (
        formatted(tmp_path, "sav", "TIME8", 3600 * hours),
        formatted(tmp_path, "xpt", "HHMM5.", 3600 * hours),
        formatted(tmp_path, "dta", "%tcHH:MM", 3_600_000 * hours),
        saved(frame, tmp_path, "parquet"),
        frame,
        frame.astype(object),
    ):
        assert numbers(data, "x", {"columns": {"x": {"scale": 24}}}) == [6, 30, 54]
        reader = reader_of(data)
        assert reader.numbers("x").tolist() == [0.25, 1.25, 2.25]
        assert [n.is_warning for n in reader.notices if "read in days" in n.text] == [True]


def test_an_open_ended_date_is_refused_until_it_is_declared_missing(tmp_path):
    moments = [datetime.datetime(2020, 7, 1), datetime.datetime(9999, 12, 31, 23, 59, 59)]
    table = pa.table({"x": pa.array(moments, pa.timestamp("us")), "age": [50, 50]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    for data in (
        formatted(tmp_path, "xpt", "DATE9.", [SAS_DAY, 2936549]),
        tmp_path / "a.parquet",
        written(tmp_path, "x,age\n01.07.2020,50\n31.12.9999,50\n"),
    ):
        assert numbers(data, "age") == [50, 50]
        with pytest.raises(fc.FormatError, match="column 'x': a date such as 9999-12-31"):
            numbers(data, "x")
        assert numbers(data, "x", {"columns": {"x": {"missing": ["9999-12-31"]}}}) == [DAY, None]


def test_1900_stands_for_unknown_only_far_from_other_dates(tmp_path):
    with pytest.raises(fc.FormatError, match="line 3, .*stands for one that is unknown"):
        numbers(written(tmp_path, "x,n\n1950-01-01,1\n1900-01-01,1\n"), "x")
    assert numbers(written(tmp_path, "x,n\n1901-01-01,1\n1900-01-01,1\n"), "x") == [-25202, -25567]


def test_a_date_past_the_year_9999_leaves_the_other_columns_readable(tmp_path):
    path = formatted(tmp_path, "sav", "DATE11", [SPSS_DAY * SECONDS, 1e12, 1e300])
    assert numbers(path, "age") == [50] * 3 and described(path)["x"] == {"type": "date"}
    with pytest.raises(fc.FormatError, match=r"row 2 \(and 1 more\), column 'x'"):
        numbers(path, "x")


@pytest.mark.parametrize("sign", [1, -1])
def test_codes_of_18_digits_stay_apart_and_are_spelled_alike(tmp_path, sign):
    codes = [sign * 900000000000000001, None, sign * 900000000000000002]
    frame = pd.DataFrame({"x": pd.array(codes, "Int64"), "n": [4, 9, 5]})
    decimals = [code and decimal.Decimal(f"{code}.00") for code in codes]
    pq.write_table(pa.table({"x": codes}), tmp_path / "int.parquet")
    pq.write_table(pa.table({"x": decimals}), tmp_path / "decimal.parquet")
    files = [tmp_path / "int.parquet", tmp_path / "decimal.parquet"]
    files += [saved(frame, tmp_path, extension) for extension in ("csv", "sqlite")]
    for data in (*files, frame, frame.assign(x=decimals), frame.astype({"x": "category"})):
        assert counts(data, "x") == {str(codes[0]): 1, str(codes[2]): 1}
    with pytest.raises(fc.FormatError, match="lost its last digits"):
        counts(frame.astype(float), "x")


def test_parquet_keeps_an_index_and_the_order_of_levels(tmp_path):
    stage = pd.Categorical(["low", "high", None], ["low", "high"], ordered=True)
    frame = pd.DataFrame({"stage": stage}, pd.RangeIndex(10, 16, 2, name="n"))
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert numbers(path, "n") == [10, 12, 14] and list(counts(path, "stage")) == ["low", "high"]
    frame.set_axis([5, 3, 9]).to_parquet(path)
    assert list(described(path)) == ["stage"]


def test_pandas_rarer_types(tmp_path):
    months = pd.DataFrame({"x": pd.period_range("2020-01", periods=2, freq="M")})
    for data in (months, saved(months, tmp_path, "parquet")):
        assert counts(data, "x") == {"2020-01": 1, "2020-02": 1}
    assert numbers(pd.DataFrame({"x": pd.arrays.SparseArray([1, np.nan])}), "x") == [1, None]
    assert counts(pd.DataFrame({"x": ["a\ud800"]}, dtype=object), "x") == {"a?": 1}


def test_an_unreadable_catalog_is_named_and_a_changed_one_changes_the_fingerprint(tmp_path):
    source = fc.open_source(path := formatted(tmp_path, "xpt", "BEST12.", [1, 2]))
    prints = [source.fingerprint()]
    for content in ("one", "another"):
        written(tmp_path, content, "formats.sas7bcat")
        prints.append(source.fingerprint())
    assert len(set(prints)) == 3
    with pytest.raises(fc.FormatError, match="formats.sas7bcat, which has the value labels"):
        numbers(path, "x")


def test_a_real_sas_catalog(tmp_path):
    """The files are from the tests of R's haven, and are not ours to include."""
    folder = Path(ROOT, "..", "shared", "tables", "sas_catalog")
    if not folder.is_dir():
        pytest.skip("There is no real SAS catalog here.")
    path = Path(shutil.copytree(folder, tmp_path / "sas")) / "survey.sas7bdat"
    assert counts(path, "workshop") == {"R": 4, "SAS": 4}
    assert described(path)["gender"]["levels"] == ["Female", "Male"] and warnings_of(path) == []


def test_a_catalogs_keys_may_end_in_a_dot(tmp_path, monkeypatch):
    path = formatted(tmp_path, "xpt", "ARM8.", [1, 2, 1])
    written(tmp_path, "", "formats.sas7bcat")
    about = pyreadstat.metadata_container(value_labels={"ARM.": {1.0: "drug", 2.0: "placebo"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda _: (None, about))
    assert counts(path, "x") == {"drug": 2, "placebo": 1}
