from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.tables import Schema, formats, load_schema, stores
from tests.tables.support import described, levels, numbers, reader_of, warnings_of, written


def vector(dtype):
    return fc.TensorType(dtype, [None])


def read(data, spec, **options):
    return fc.open_source(data, **options).read(fc.to_type(spec), "")


def test_a_computation_reads_named_columns_at_each_site(tmp_path):
    @fc.federated_computation(fc.FederatedType({"age": vector(np.float32)}, fc.CLIENTS))
    def total(table):
        return fc.federated_sum(fc.federated_map(fc.numpy_computation(np.sum), table.age))

    tables = {"a": [1, 2], "b": [3, 4], "c": [5, 6], "small": [100]}
    sites = {
        site: {"t": fc.open_source(pd.DataFrame({"Age": own}), site=site, min_rows=2)}
        for site, own in tables.items()
    }
    with fc.local_context(fc.fhe_pipeline(), sites=sites), pytest.warns(fc.DropoutWarning) as seen:
        assert total(fc.SiteData("t")) == 21
    assert seen[0].message.clients == ("small",)


def test_plain_reads_keep_strings_and_large_integers(tmp_path):
    path = written(tmp_path, "zip,id,flag,x\n007,9007199254740993,TRUE,\n12,1,false,2\n")
    spec = {"zip": vector(str), "id": vector(np.int64), "flag": vector(bool), "x": vector(float)}
    zips, ids, flags, x = read(path, spec)
    assert (zips.tolist(), ids.tolist()) == ([b"007", b"12"], [2**53 + 1, 1])
    assert flags.tolist() == [True, False] and np.isnan(x[0]) and x.dtype == np.float32
    for name, dtype in [("x", np.int32), ("id", np.int32), ("zip", bool)]:
        with pytest.raises(fc.TypeMismatchError, match=name):
            read(path, {name: vector(dtype)})


def test_plain_tensors_scalars_and_batches(tmp_path):
    for text in ("71.5", "71.5\n", "reading\n71.5\n"):
        assert read(written(tmp_path, text), np.float32, min_rows=5) == [71.5]
    path = written(tmp_path, "a,b\n" + "".join(f"{i},{-i}\n" for i in range(40)))
    assert read(path, (np.int32, [None, 2]))[0].tolist() == [[i, -i] for i in range(40)]
    [batches] = read(path, fc.SequenceType({"b": vector(np.int32)}))
    assert [len(b) for (b,) in batches] == [32, 8] and batches[1][0][-1] == -39
    [rows] = read(path, fc.SequenceType({"a": np.int32}))
    assert [int(a) for (a,) in rows] == list(range(40))
    for spec in (np.float32, vector(np.float32), (vector(np.int32), vector(np.int32))):
        with pytest.raises(fc.TypeMismatchError):
            read(path, spec)


def test_numpy_files_are_read_by_key_and_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((3, 2)), y=np.arange(3))
    np.save(tmp_path / "a.npy", np.arange(3.0))
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    spec = {"y": vector(np.int32), "x": fc.TensorType(np.float32, [None, 2])}
    y, x = read(tmp_path / "a.npz", spec)
    assert (y.tolist(), x.shape, x.dtype) == ([0, 1, 2], (3, 2), np.float32)
    assert read(tmp_path / "a.npy", vector(np.float64))[0].tolist() == [0, 1, 2]
    with pytest.raises(fc.DropoutError):
        read(tmp_path / "a.npz", spec, min_rows=4)
    with pytest.raises(fc.TypeMismatchError, match="It has: x, y"):
        read(tmp_path / "a.npz", {"z": np.float32})
    with pytest.raises(fc.FormatError, match="never loaded"):
        read(tmp_path / "objects.npy", vector(np.float32))


def test_a_file_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    parses = []
    monkeypatch.setattr(stores, "read_file", lambda *a: parses.append(a) or formats.read_file(*a))
    opened = fc.open_source(written(tmp_path, "x,y\n1,2\n"))
    assert [opened.reader(Schema({"id": name})).numbers(name).item() for name in "xyx"] == [1, 2, 1]
    assert len(parses) == 1
    written(tmp_path, "x,y\n10,2\n")
    assert opened.reader(Schema()).numbers("x").item() == 10


def test_a_patient_on_several_rows_is_a_warning_until_the_schema_names_the_id(tmp_path):
    rows = "".join(f"{i},,{40 + i},\n{i},bp,,{120 + i}\n{i},bp,,{140 - i}\n" for i in range(60))
    path = written(tmp_path, "record_id,redcap_repeat_instrument,age,sbp\n" + rows)
    [warning] = warnings_of(path)
    assert "180 rows for 60 values" in warning and 'id = "record_id"' in warning
    assert warnings_of(path, {"id": "record_id"}) == []


def test_describe_keeps_identifiers_free_text_and_rare_levels_back():
    frame = pd.DataFrame(
        {
            "id": [f"P{i // 2}" for i in range(60)],
            "diagnosis": ["flu"] * 58 + ["kuru"] * 2,
            "age": range(60),
            "none": [None] * 60,
        }
    )
    assert described(frame, min_rows=3) == {
        "id": {"type": "text"},
        "diagnosis": {"type": "category", "levels": ["flu"]},
        "age": {"type": "number"},
        "none": {"type": "empty"},
    }
    assert described(frame, {"columns": {"age": {"type": "category"}}})["age"] == {"type": "text"}
    assert described(pd.DataFrame({"who": ["Ann", "Bo", "Cy"]}))["who"]["levels"] == []


def test_a_schema_recodes_one_site(tmp_path):
    text = """
        missing = [-9]
        [columns.sex]
        levels = { female = 0, male = 1 }
        [columns.chol]
        missing = [0]
        bounds = [50, 700]
        [sites.B.columns]
        sex = { from = "Geschlecht", levels = { male = "m", female = ["w", "f"] } }
        chol = { missing = ["k.A."] }
    """
    schema = load_schema(written(tmp_path, text.encode("utf-16"), "s.toml")).document
    a = written(tmp_path, "sex,chol\n1.0,0\n0,200\n-9,-9\n", "a.csv")
    b = written(tmp_path, "Geschlecht,chol\nM,k.a.\nw,200\nf,\n", "b.csv")
    assert (levels(a, "sex", schema), levels(b, "sex", schema, site="B")) == (
        [1, 0, None],
        [1, 0, 0],
    )
    assert numbers(a, "chol", schema) == numbers(b, "chol", schema, site="B") == [None, 200, None]
    with pytest.raises(fc.FormatError, match="line 2, column 'chol': a value outside"):
        numbers(written(tmp_path, "sex,chol\n2,701\n"), "chol", schema)
    with pytest.raises(fc.FormatError, match="line 2, column 'sex': a category that the schema"):
        levels(written(tmp_path, "sex,chol\n2,701\n"), "sex", schema)


def test_listed_levels_may_look_missing_or_differ_in_case(tmp_path):
    path = written(tmp_path, "region,gene,n\nNA,Aa,1\n1,aa,2\n?,AA,3\n")
    schema = {"columns": {"region": {"levels": [1, "NA"]}, "gene": {"levels": ["AA", "Aa", "aa"]}}}
    assert levels(path, "region", schema) == [1, 0, None]
    assert levels(path, "gene", schema) == [1, 2, 0]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"colums": {}}, "Did you mean 'columns'"),
        ({"columns": {"x": {"bounds": [2, 1]}}}, "low above its high"),
        ({"columns": {"x": {"levels": [1, 1.0]}}}, "no code twice"),
        ({"columns": {"x": {"levels": [1], "reference": 2}}}, "not one of its levels"),
        ({"columns": {"x": {"levels": [0], "missing": [0]}}}, "both a level and missing"),
        ({"columns": {"x": {"step": float("nan")}}}, "finite number"),
        ({"sites": {"A": {"columns": {"x": {"levels": [1]}}}}}, "levels that columns.x lacks"),
        ({"sites": {"A": {"sites": {}}}}, "unknown key 'sites'"),
        ({"names": ["a", "A"]}, "a name twice"),
    ],
)
def test_a_faulty_schema_is_refused(schema, message):
    with pytest.raises(fc.InvalidValueError, match=message):
        Schema(schema)


def test_the_references_schema_is_valid(tmp_path):
    page = (Path(__file__).absolute().parents[2] / "docs" / "tables.md").read_text("utf-8")
    schema = load_schema(written(tmp_path, page.split("```toml")[1].split("```")[0], "s.toml"))
    path = written(tmp_path, "Alter;Geschlecht;chol\n50;w;k.A.\n60;m;200,5\n")
    document = {key: value for key, value in schema.document.items() if key != "names"}
    assert levels(path, "sex", document, site="zurich") == [0, 1]
    assert levels(path, "cp", document, site="zurich") == [None, None]
    assert numbers(path, "chol", document, site="zurich") == [None, 200.5]


@pytest.mark.parametrize("header", ["name,sex,age\n", ""])
@pytest.mark.parametrize("names", [["F"], ["M"], ["M", "40"], ["F", "43"]])
def test_no_choice_of_names_makes_a_patients_row_the_header(tmp_path, header, names):
    rows = "".join(f"Patient{row},{'MF'[row % 2]},{40 + row}\n" for row in range(40))
    (path := tmp_path / "patients.csv").write_text(header + rows)
    with pytest.raises(fc.FormatError):
        reader_of(path, {"names": names})


def test_a_reader_follows_the_file_and_takes_the_sites_own_names(tmp_path):
    schema = Schema({"sites": {"north": {"columns": {"age": {"from": "Alter"}}}}})
    path = written(tmp_path, "Alter,alter\n40,1\n50,2\n")
    data = fc.open_source(path, site="north", min_rows=2)
    assert (data.site, data.min_rows) == ("north", 2)
    reader = data.reader(schema)
    assert reader is data.reader(schema) and reader.numbers("age").tolist() == [40, 50]
    path.write_text("Alter,alter\n60,1\n70,2\n80,3\n")
    assert data.reader(schema).numbers("age").tolist() == [60, 70, 80]
    data.reader(Schema({})).numbers("alter")
    assert [notice.column for notice in data.take_warnings()] == ["alter"]
    assert data.take_warnings() == []
