"""A large text file's numbers take a quicker way, which must read every cell as the other does."""

import pytest

import fedcomp as fc
from fedcomp.tables import delimited
from tests.tables.support import numbers, written

CELLS = [
    *("", " ", "NA", "na", "nan", "-nan", "null", "?", ".", "inf", "-Infinity", "1e999", "1e-400"),
    *("-0", "+1", " 1", "1 ", "\t1", "1\xa0", "007", "1.", ".5", "1e5", "1E+05", "1e", "1d5"),
    *("0x10", "1_000", "1 000", "1'000", '"1,5"', '"1,000.5"', '"2.5"', '" 2.5"', '""', "1.2.3"),
    *("−1", "１２", "<5", "12 mg", "5%", "1/2", "2020-01-02", "true", "-", "9007199254740993"),
]


def outcome(path, name):
    try:
        return numbers(path, name)
    except fc.FormatError as error:
        return error.message


@pytest.mark.parametrize("cell", CELLS)
def test_an_odd_cell_far_down_is_read_as_in_a_small_file(tmp_path, monkeypatch, cell):
    rows = [f"{index}.25,{index % 7},{index % 5}.5" for index in range(1500)]
    rows[1400] = f"1.5,{cell},2.5"
    path = written(tmp_path, "\n".join(["a,b,c", *rows]))
    wanted = [outcome(path, name) for name in "abc"]
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(delimited, "_HELD_NUMBERS", 3000)
    assert [outcome(path, name) for name in "abc"] == wanted


def test_plain_numbers_are_never_held_as_text(tmp_path, monkeypatch):
    path = written(tmp_path, "a,b\n" + "".join(f"{i}.25,{i % 7 or 'NA'}\n" for i in range(1500)))
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(delimited._Parser, "column", lambda *_: pytest.fail("parsed as text"))
    assert numbers(path, "b") == [index % 7 or None for index in range(1500)]


@pytest.mark.parametrize("extra", [256, 65536])
def test_a_row_with_many_cells_too_many_is_found(tmp_path, extra):
    rows = ["1,2"] * 600 + ["1,2" + ",3" * extra]
    with pytest.raises(fc.FormatError, match=r"line 602|more than the 5,000 columns"):
        numbers(written(tmp_path, "\n".join(["a,b", *rows])), "a")


def test_separators_in_quotation_marks_do_not_make_up_for_a_lacking_cell(tmp_path):
    rows = [f'"Zoë {index}","é, ""{index}""",{index}' for index in range(600)]
    assert numbers(written(tmp_path, "\n".join(["a,b,c", *rows])), "c") == [*range(600)]
    rows[590] = '"Zoë, 590",590'
    with pytest.raises(fc.FormatError, match="line 592: 2 cells"):
        numbers(written(tmp_path, "\n".join(["a,b,c", *rows])), "c")
