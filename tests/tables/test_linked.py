"""Columns derived from a site's other tables."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.tables import Schema, delimited, limits, load_schema, open_source
from fedcomp.tables.inspection import inspect
from tests.tables.saving import WRITERS, saved
from tests.tables.support import written

DATES = {"enrolled": {"type": "date"}}
LABS = {"id": "person_id", "columns": {"taken": {"type": "date"}}}
PATIENTS = "patient,enrolled,age\n1,2020-03-01,50\n2,2020-06-01,60\n3,,70\n"
RESULTS = """person_id,test,result,taken
1,crp,5,2020-01-01
1,CRP,7,2020-02-01
1,crp,9,2020-04-01
2,hiv,negative,2020-01-01
2,hba1c,<4,2020-01-01
3,crp,2,2020-01-01
9,crp,broken,2020-01-01
"""
CRP = {"from": "labs", "take": "last", "value": "result", "order": "taken"}
CRP["where"] = 'test == "crp" and taken <= enrolled'


def study(derive, labs=LABS, **more):
    document = {"id": "patient", "columns": DATES, "tables": {"labs": labs}, "derive": derive}
    return load_schema({**document, **more})


def site(folder, patients=PATIENTS, results=RESULTS, **options):
    written(folder, patients, "patients.csv")
    written(folder, results, "labs.csv")
    return open_source(folder, main="patients", **options)


def values(source, schema, name="x"):
    return [None if np.isnan(value) else value for value in source.reader(schema).numbers(name)]


def count(where):
    return {"x": {"from": "labs", "take": "count", "where": where}}


# Each condition as a study file has it, and in SQL.
CONDITIONS = {
    "true": "1",
    'test == "crp"': "l.test = 'crp'",
    'test != "crp"': "l.test != 'crp'",
    'test not in ["crp", "hba1c"]': "l.test NOT IN ('crp', 'hba1c')",
    'starts_with(test, ["hb", "x"])': "(l.test LIKE 'hb%' OR l.test LIKE 'x%')",
    "missing(test)": "l.test IS NULL",
    "result in [1, 2.5, -1]": "l.result IN (1, 2.5, -1)",
    "taken <= enrolled": "l.taken <= p.enrolled",
    "days(enrolled, taken) > -3": "julianday(l.taken) - julianday(p.enrolled) > -3",
    'taken >= "2020-01-04"': "l.taken >= '2020-01-04'",
    "(result > main.age or missing(enrolled))": "(l.result > p.age OR p.enrolled IS NULL)",
    "not (result < 2)": "NOT (l.result < 2)",
}
ROWS = "FROM labs l WHERE l.person_id = p.patient AND {}"
ORDERED = f"SELECT result {ROWS} AND result IS NOT NULL AND taken IS NOT NULL ORDER BY "
QUERIES = {
    "first": ORDERED + "taken, result LIMIT 1",
    "last": ORDERED + "taken DESC, result DESC LIMIT 1",
    **{take: f"SELECT {take}(result) {ROWS}" for take in ("min", "max", "sum")},
    "mean": f"SELECT avg(result) {ROWS}",
    "count": f"SELECT count(*) {ROWS}",
    "any": f"SELECT count(*) > 0 {ROWS}",
}


def made_up(rng):
    def some(options, size):
        return pd.Series(rng.choice(options, size)).where(rng.random(size) > 0.15)

    days = [f"2020-01-0{day}" for day in range(1, 8)]
    ids = [f"P{i}" for i in range(14)] if rng.random() < 0.5 else list(range(14))
    patients = {"patient": rng.choice(ids[:12], 16), "enrolled": some(days, 16)}
    labs = {"person_id": some(ids, 150), "test": some(["crp", "hba1c", "hb", "ldl"], 150)}
    labs |= {"result": some([-1, 0, 1, 2.5, 3.1, 7], 150), "taken": some(days, 150)}
    return pd.DataFrame({**patients, "age": some([1, 3], 16)}), pd.DataFrame(labs)


@pytest.mark.parametrize("seed", range(12))
def test_derived_columns_equal_sqlites_answers(tmp_path, monkeypatch, seed):
    # So that a patient's rows, and ties among them, fall into several parts.
    monkeypatch.setattr(delimited, "SAMPLE_ROWS", 20)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 400)
    monkeypatch.setattr(delimited, "_PART_BLOCKS", 2)
    monkeypatch.setattr(limits, "PART_ROWS", 60)
    monkeypatch.setattr(limits, "PART_CELLS", 1000)
    rng = np.random.default_rng(seed)
    patients, labs = made_up(rng)
    derive, expected = {}, {}
    with closing(sqlite3.connect(":memory:")) as database:
        patients.to_sql("patients", database, index=False)
        labs.to_sql("labs", database, index=False)
        for index, take in enumerate(2 * list(QUERIES)):
            chosen = rng.choice(list(CONDITIONS), rng.integers(1, 4))
            entry = {"from": "labs", "take": take, "where": " and ".join(chosen)}
            entry |= {} if take in ("count", "any") else {"value": "result"}
            derive[f"x{index}"] = entry | ({"order": "taken"} if take in ("first", "last") else {})
            query = QUERIES[take].format(" AND ".join(map(CONDITIONS.get, chosen)))
            rows = database.execute(f"SELECT ({query}) FROM patients p ORDER BY rowid")
            expected[f"x{index}"] = np.array([row[0] for row in rows], float)
    shuffled = labs.sample(frac=1, random_state=seed).reset_index(drop=True)
    tables = {"patients": saved(patients, tmp_path, "csv", "patients")}
    tables["labs"] = saved(shuffled, tmp_path, ["csv", "parquet", "sqlite"][seed % 3], "labs")
    reader = open_source(tables, main="patients").reader(study(derive))
    for name, wanted in expected.items():
        np.testing.assert_allclose(reader.numbers(name), wanted, 1e-14, 1e-14, err_msg=derive[name])


@pytest.mark.parametrize("extension", WRITERS)
def test_the_other_table_in_every_format(tmp_path, extension):
    labs = pd.DataFrame({"person_id": [1, 1, 2], "test": "crp", "result": [5.5, 7.5, 3.0]})
    labs["taken"] = pd.to_datetime(["2020-01-01", "2020-03-01", "2020-06-02"])
    tables = {"main": written(tmp_path, PATIENTS), "labs": saved(labs, tmp_path, extension, "labs")}
    assert values(open_source(tables, main="main"), study({"x": CRP})) == [7.5, None, None]


def test_only_the_chosen_rows_need_be_numbers_and_one_fault_spares_the_other_columns(tmp_path):
    lowest = {"from": "labs", "take": "min", "value": "result", "where": 'test == "hba1c"'}
    source, schema = site(tmp_path), study({"x": CRP, "y": lowest})
    with pytest.raises(fc.FormatError, match="labs.csv, line 6, column 'result': a value below"):
        values(source, schema, "y")
    assert values(source, schema) == [7, None, None]
    assert values(source, study(count('result > 4 and test == "crp"'))) == [3, 0, 0]
    halves = {**LABS, "columns": {"result": {"below_limit": "half"}}}
    assert values(source, study({"x": lowest}, halves)) == [None, 2, None]


def test_a_window_may_follow_a_derived_date_and_a_table_is_read_once_for_each_step(
    tmp_path, monkeypatch
):
    start = {"from": "labs", "take": "min", "value": "taken"}
    derive = {"start": start, "end": "main_start + 31", "main_start": "start", "other": "age * 2"}
    derive |= count("taken > start and taken <= end") | {"n": {"from": "labs", "take": "count"}}
    source, schema, passes = site(tmp_path), study(derive), []
    assert list(schema.document["derive"]) == ["start", "end", "main_start", "x", "n"]
    reader = source.reader(schema)
    monkeypatch.setattr(delimited, "_within_limits", lambda *_: passes.append(1))
    assert reader.numbers("x").tolist() == [1, 0, 0] and reader.numbers("n").tolist() == [3, 2, 1]
    assert reader.is_date("start") and reader.numbers("start").tolist() == [18262] * 3
    assert len(passes) == 2 and reader.names() == ["patient", "enrolled", "age", "start", "x", "n"]


def test_categories_flags_and_a_sites_own_codes(tmp_path):
    labs = {**LABS, "columns": {**LABS["columns"], "test": {"levels": ["crp", "hiv", "hba1c"]}}}
    derive = {"x": {"from": "labs", "take": "last", "value": "test", "order": "taken"}}
    derive["y"] = {"from": "labs", "take": "any", "where": 'test == "hiv"'}
    own = {"person_id": {"from": "Nr"}, "test": {"levels": {"crp": 1, "hiv": 2, "hba1c": 3}}}
    schema = study(
        derive,
        labs,
        missing=[0],
        columns={**DATES, "y": {"levels": {"no": False, "yes": True}}},
        sites={"B": {"tables": {"labs": {"columns": own}}}, "C": {"absent": ["x"]}},
    )
    coded = RESULTS.replace("person_id", "Nr").lower()
    for code, test in enumerate(["crp", "hiv", "hba1c"], 1):
        coded = coded.replace(test, str(code))
    for name, results in (("A", RESULTS), ("B", coded)):
        reader = site(tmp_path, results=results, site=name).reader(schema)
        assert reader.is_category("x") and reader.levels("x").codes.tolist() == [0, 2, 0]
        assert reader.levels("y").codes.tolist() == [0, 1, 0]
    assert site(tmp_path, site="C").reader(schema).levels("x").codes.tolist() == [-1] * 3


def test_codes_keep_their_zeros_and_digits(tmp_path):
    codes = ["250.0", "250.00", "0389", "389", "900000000000000001", "900000000000000002", "E11.9"]
    source = site(tmp_path, results="person_id,code\n" + "".join(f"1,{code}\n" for code in codes))
    for where, expected in [
        ('starts_with(code, "250.0")', 2),
        ('starts_with(code, "03", "e11")', 2),
        ('code == "0389"', 1),
        ("code in [900000000000000001]", 1),
        ('starts_with(code, "E11.") and not starts_with(code, "E1..")', 1),
    ]:
        assert values(source, study(count(where))) == [expected, 0, 0], where


def test_what_may_surprise_is_a_warning(tmp_path):
    source = site(tmp_path, results=RESULTS + "1,crp,8,2020-02-01\n1,ldl,1,\n")
    derive = {"x": CRP, "y": {**CRP, "where": 'test == "ldl"'}}
    assert values(source, study(derive)) == [8, None, None]
    tie, nothing, unordered = (notice.text for notice in source.take_warnings())
    assert "tie in `order` for 1 patient" in tie and "no row was chosen" in nothing
    assert "1 row with a value and no `order`" in unordered


@pytest.mark.parametrize(
    ("results", "where", "message"),
    [
        ("person_id,x\n1,1\n002,1\n", "true", "line 3, .*only in its case or its leading zeros"),
        ("person_id,x\nP1,1\nP2,1\n", "true", "No id in .*labs.csv is one in"),
        ("person_id,x\n1,1\n2\n3,1\n", "true", "line 3: 1 cell"),
        ("person_id,x\n1,1\n", "age > 1", "write main.age"),
        ("person_id,enrolled,n\n1,2020-01-01,1\n", "missing(enrolled)", "labs.enrolled or main."),
    ],
)
def test_what_would_be_a_wrong_count_is_refused(tmp_path, results, where, message):
    with pytest.raises(fc.FormatError, match=message):
        values(site(tmp_path, results=results), study(count(where)))


def test_a_patient_with_no_id_has_no_count_and_an_empty_table_gives_zeros(tmp_path):
    source = site(tmp_path, PATIENTS + ",,80\n", "person_id,test\n")
    assert values(source, study(count('test == "crp"'))) == [0, 0, 0, None]


def test_a_footer_is_left_out_of_a_table_that_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 400)
    source = site(tmp_path, results="person_id,n\n" + "1,5\n" * 4000 + "\n(4000 rows)\n")
    assert values(source, study(count("n == 5"), {**LABS, "rows": [3, -2]})) == [3999, 0, 0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({**CRP, "from": "lab"}, "should name a table"),
        ({**CRP, "take": "median"}, "one of 'first'"),
        ({**CRP, "take": "max"}, "has no `order`"),
        ({"from": "labs", "take": "mean"}, "needs `value`"),
        ({"from": "labs", "take": "sum", "value": "taken"}, "A date has no sum"),
        ({**CRP, "where": "main.x > 1"}, "derived from itself"),
        ({**CRP, "where": "taken > 2020"}, "Compare a date with a date"),
        ({**CRP, "where": "taken"}, "no condition"),
        ({**CRP, "where": "starts_with(test)"}, "Write starts_with"),
        ({**CRP, "where": 'test < "b"'}, "Compare text with a column"),
        ({**CRP, "where": 7}, "in quotes"),
        ({**CRP, "value": "person_id"}, "identifies patients"),
        ({**CRP, "value": "result + (main.age > 95) / 1000"}, "Name a column of labs"),
        ({**CRP, "order": "main.age"}, "Name a column of labs"),
        ({**CRP, "value": "alias"}, "identifies patients"),
        ({**CRP, "where": "main.patient == 1008"}, "identifies patients"),
    ],
)
def test_a_faulty_entry_is_refused_with_no_data(entry, message):
    labs = {**LABS, "columns": {**LABS["columns"], "alias": {"from": "PERSON ID"}}}
    with pytest.raises(fc.InvalidValueError, match=message):
        study({"x": entry}, labs)


def test_a_review_can_say_what_a_column_reads():
    schema = Schema(study({"crp": CRP}).at("A").document)
    link = schema.link("CRP")
    assert link.reads == {"labs": ("result", "taken", "test"), "main": ("enrolled",)}
    assert link.describe() == (
        "the last result by taken (the greatest, if several tie) among the patient's rows in labs "
        'where test == "crp" and taken <= enrolled'
    )
    assert schema.rule("crp").type == "number" and schema.tables["labs"].id == "person_id"


def test_the_policys_columns_cover_every_table(tmp_path):
    listed = ["patient", "enrolled", "labs.person_id", "labs.test", "labs.result", "labs.taken"]
    assert values(site(tmp_path, columns=listed), study({"x": CRP})) == [7, None, None]
    for name in listed:
        fewer = [*(other for other in listed if other != name), "result"]
        with pytest.raises(fc.PrivacyError, match=f"'{name}' is not in the policy"):
            values(site(tmp_path, columns=fewer), study({"x": CRP}))
    with pytest.raises(fc.PrivacyError, match="by their position"):
        values(site(tmp_path, columns=listed), study(count("true"), {"names": ["patient"]}))


def test_a_change_in_any_table_is_noticed(tmp_path):
    source, schema = site(tmp_path), study({"x": CRP})
    assert values(source, schema)[0] == 7 and source.reader(schema) is source.reader(schema)
    before = source.fingerprint()
    written(tmp_path, RESULTS + "1,crp,8,2020-02-02\n", "labs.csv")
    assert values(source, schema)[0] == 8
    assert before != source.fingerprint()
    assert source.fingerprint()[:32] == open_source(tmp_path / "patients.csv").fingerprint()


def test_a_folder_says_which_table_it_lacks(tmp_path):
    with pytest.raises(fc.FormatError, match="has no table 'labs'.*--data labs=FILE"):
        values(open_source(written(tmp_path, PATIENTS, "patients.csv")), study({"x": CRP}))
    site(tmp_path)
    with pytest.raises(fc.InvalidValueError, match="has 2 tables. Name the one with the patients"):
        open_source(tmp_path)
    written(tmp_path, RESULTS, "labs.tsv")
    with pytest.raises(fc.FormatError, match="2 files that could be 'labs'"):
        values(site(tmp_path), study({"x": CRP}))


def test_checking_a_site_checks_its_other_tables(tmp_path):
    highest = {"from": "labs", "take": "max", "value": "result"}
    found = inspect(site(tmp_path), study({"x": CRP, "y": highest}), "site")
    [problem] = found.problems
    assert problem.column == "y" and "labs.csv, line 6" in problem.text
    assert any("labs.csv has 7 rows, 6 of a patient" in choice for choice in found.choices)
