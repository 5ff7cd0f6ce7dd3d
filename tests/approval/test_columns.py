"""The policy's `columns`: each way to read `id` works without the list, and is refused with it."""

import json

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics import Study
from fedcomp.approval.admission import admit
from fedcomp.deployment.parties import vetting
from fedcomp.deployment.parties.site import Site
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.expressions.nodes import Name, call
from fedcomp.tables import Schema, open_source
from fedcomp.tables.view import View
from tests.deployment.threaded import Threaded

LISTED = ("age", "smoker")
TABLE = pd.DataFrame(
    {"id": range(1230, 1242), "age": range(40, 52), "smoker": ["yes", "no"] * 6, "hiv": [*"+-" * 6]}
)
ID = Name("id")
VECTOR = fc.TensorType(np.float64, [None])
MATRIX = fc.TensorType(np.float64, [None, None])


def of_term(name, schema=None):
    return View(Schema(schema), terms=(Name(name) if isinstance(name, str) else name,))


VIEWS = {
    "number": of_term("id"),
    "spelling": of_term(" I_D"),
    "expression": of_term(call("+", Name("age"), ID)),
    "keep": View(terms=(Name("age"),), keep=(call("==", ID, 1234),)),
    "from": of_term("age", {"columns": {"age": {"from": "id"}}}),
    "at one site": of_term("age", {"sites": {"A": {"columns": {"age": {"from": "id"}}}}}),
    "by position": of_term("age", {"names": ["age", "b", "c", "d"], "rows": [2]}),
}


@pytest.fixture
def path(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def read(path, request, columns=LISTED):
    return open_source(path, site="A", columns=columns).read(MATRIX, request.to_json())[0]


@pytest.mark.parametrize("way", VIEWS)
def test_no_part_of_a_view_reads_another_column(path, way):
    assert read(path, VIEWS[way], None).size
    with pytest.raises(fc.PrivacyError, match="`columns`"):
        read(path, VIEWS[way])


def test_a_listed_column_is_read_under_any_name(path):
    schema = {"names": [*TABLE], "columns": {"years": {"from": "AGE"}}}
    assert read(path, of_term("years", schema)).ravel().tolist() == [*TABLE.age]


def test_a_column_that_differs_only_in_case_is_another(path):
    TABLE.rename(columns={"id": "AGE"}).to_csv(path, index=False)
    assert read(path, of_term("age"))[0] == 40
    with pytest.raises(fc.PrivacyError):
        read(path, of_term("AGE"))


def test_a_file_with_no_header_cannot_be_named_by_the_analyst(path):
    TABLE[["id", "age"]].to_csv(path, index=False, header=False)
    request = of_term("age", {"names": ["age", "b"]})
    assert read(path, request, None)[0] == 1230
    with pytest.raises(fc.FormatError, match="no header"):
        read(path, request)


def test_the_list_holds_on_every_sheet(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        TABLE[["age"]].to_excel(book, sheet_name="first", index=False)
        TABLE.to_excel(book, sheet_name="second", index=False)
    assert read(path, of_term("age", {"sheet": "second"}))[0] == 40
    with pytest.raises(fc.PrivacyError):
        read(path, of_term("id", {"sheet": "second"}))


def test_a_total_that_is_labelled_in_another_column_is_still_no_patient(path):
    path.write_text(f"{path.read_text()}Total,{TABLE.age.sum()},,\n")
    for schema in ({}, {"missing": ["Total"]}):
        with pytest.raises(fc.FormatError, match="line 14 looks like"):
            read(path, of_term("age", schema))


@pytest.mark.parametrize("names_only", [False, True])
def test_only_listed_columns_are_described(path, names_only):
    def names(**request):
        text = View(names_only=names_only, **request).to_json()
        found = json.loads(open_source(path, columns=LISTED).describe(text))
        return [column["name"] for column in found["columns"]]

    assert names() == ["age", "smoker"]
    assert names(columns=("hiv", "age")) == ["age"]
    assert names(columns=("smoker",), schema=Schema({"columns": {"smoker": {"from": "hiv"}}})) == []


def test_plain_reads_and_arrays(path, tmp_path):
    numbers = TABLE[["id", "age"]]
    numbers.to_csv(path, index=False)
    np.savez(tmp_path / "a.npz", **numbers)
    np.save(tmp_path / "a.npy", numbers)
    for data in (path, tmp_path / "a.npz"):
        source = open_source(data, columns=LISTED)
        assert source.read(fc.to_type({"age": VECTOR}), "")[0].tolist() == [*TABLE.age]
        for spec in ({"id": VECTOR}, fc.SequenceType({"id": VECTOR})):
            with pytest.raises(fc.PrivacyError):
                source.read(fc.to_type(spec), "")
    for data in (path, tmp_path / "a.npy"):
        with pytest.raises(fc.PrivacyError):
            open_source(data, columns=LISTED).read(MATRIX, "")
    assert open_source(path, columns=("id", "age")).read(MATRIX, "")[0].shape == (12, 2)


def test_a_site_says_what_it_leaves_open():
    assert "columns is not set" in vetting.policy_notices(SitePolicy())[-1]
    assert vetting.policy_notices(SitePolicy(columns=LISTED, require_approval=True)) == []


def test_a_policy_can_forbid_a_question_about_one_patient(path, tmp_path):
    def count(where):
        schema = {"columns": {"smoker": {"levels": ["yes", "no"]}}}
        schema["columns"] |= {"id": {"type": "number"}, "age": {"type": "number"}}
        options = {"sums": "masks", "min_cell": 1, "min_clients": 4}
        study = Study.remote(parties.kit("server"), "x", schema=schema, **options)
        return study.count(where)["count"]

    def serving(kit, policy, _, say):
        return Site(kit, policy, {"x": str(path)}, say, admit)

    def restart_a(**settings):
        parties.stop("A")
        parties.set_policy("A", **settings)
        parties.join("A", kind=serving)

    def refusal():
        with pytest.raises(fc.ExecutionError, match="^A declined|yet to approve the study: A"):
            count(question)
        return parties.audit("A", "declined")[-1]["reason"]

    question = "id==1234 and smoker==yes"
    with Threaded(tmp_path) as parties:
        parties.join(*parties.keyholders)
        parties.join(kind=serving)
        assert count(question) == 4  # Each site has the same file.
        restart_a(columns=LISTED)
        assert count("age>=50 and smoker==yes") == 4
        assert "'id', which is not in the policy's `columns`" in refusal()
        restart_a(columns=None, min_cell=10)
        assert "min_cell is 1, and this site's is 10" in refusal()
        restart_a(min_cell=1, require_approval=True)
        assert "is not approved" in refusal()
